"""Reads a few pages of a table that has no statistics, for its values and its row count."""

from typing import Any

from describe.values import MOST_VALUES

from .catalogs import FOREIGN, VIEW, Column, Seen, Table, oid_array
from .check_lists import allowed_values

SAMPLE_BYTES = 256 * 1024
MOST_MEMBERS = 200  # a query plans and locks every partition
LONGEST_VALUE = 1024  # ANALYZE too takes any longer value to be unique

# Sampling by page bounds the work, which LIMIT would not do if a policy hid most rows. A fixed seed
# picks the same pages each time.
PERCENT = """(
    select least(100, 100.0 * {sample_bytes} / greatest(1, sum(pg_relation_size(member))))
    from unnest({members}) member)"""
QUERY = """
select {oid}, json_build_array({percent}, count(*), array[{columns}]::json[])
from {table} as sample tablesample system ({percent}) repeatable (0)"""
COLUMN = """json_build_array(count(sample.{name}), (
    array_agg(distinct left(sample.{name}::text, {length}) collate "C")
    filter (where sample.{name} is not null))[:{count}])"""


def wanted(tables: list[Table]) -> list[Table]:
    """Return the tables that lack a count or a column's statistics, and are cheap to sample."""
    lacking = [table for table in tables if table.rows is None or unknown_columns(table)]
    return [table for table in lacking if is_cheap_to_sample(table)]


def is_cheap_to_sample(table: Table) -> bool:
    is_stored_here = all(member.kind not in (VIEW, FOREIGN) for member in table.members)
    return is_stored_here and table.is_populated and len(table.members) <= MOST_MEMBERS


def unknown_columns(table: Table) -> list[Column]:
    unseen = [column for column in table.columns if column.is_text and column.seen is None]
    return [column for column in unseen if not allowed_values(column)]


def query_for(tables: list[Table]) -> str:
    return " union all ".join(map(sample_of, tables))


def sample_of(table: Table) -> str:
    members = oid_array(member.oid for member in table.members)
    percent = PERCENT.format(sample_bytes=SAMPLE_BYTES, members=members)
    columns = ", ".join(
        COLUMN.format(name=column.name, length=LONGEST_VALUE + 1, count=MOST_VALUES + 1)
        for column in unknown_columns(table)
    )
    return QUERY.format(oid=table.oid, table=table.name, percent=percent, columns=columns)


def add(table: Table, found: list[Any]) -> None:
    percent, rows, columns = found
    is_of_all_rows = percent == 100
    if not table.is_filtered and (is_of_all_rows or (rows and table.rows is None)):
        table.rows = round(rows * 100 / percent)
    for column, (filled_rows, texts) in zip(unknown_columns(table), columns, strict=True):
        values = frozenset(texts or ())
        has_long_values = any(len(value) > LONGEST_VALUE for value in values)
        distinct = filled_rows if has_long_values else len(values)
        column.seen = Seen(values, distinct, filled_rows, is_of_all_rows)
