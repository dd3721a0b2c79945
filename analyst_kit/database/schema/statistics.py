"""Finds the values of text columns in the planner's statistics, without reading any table."""

from collections import defaultdict
from typing import NamedTuple

from describe.values import MOST_VALUES

from .catalogs import Member, Seen, Table

MOST_MEMBERS = 100  # the largest of a table's partitions stand for the rest

# pg_stats has only what the role may read. A value that is not among the most common may be in the
# histogram. OFFSET keeps the planner to one look-up by index for each table.
QUERY = """
select root, json_agg(json_build_array(
    attname, inherited, known.rows, null_frac, round(distinct_values),
    case when round(distinct_values) <= {most_values}
         then most_common_vals::text::text[] || histogram_bounds::text::text[] end))
from (values {members}) member (root, oid, own_rows, all_rows)
join pg_class class on class.oid = member.oid
join pg_namespace space on space.oid = relnamespace
cross join lateral (
    select * from pg_stats where (schemaname, tablename) = (nspname, relname) offset 0
) stats
cross join lateral (select case when inherited then all_rows else own_rows end as rows) known
cross join lateral (
    select case when n_distinct < 0 then -n_distinct * known.rows else n_distinct end
) estimate (distinct_values)
where known.rows > 0 and (
    select typcategory = 'S' from pg_attribute attribute join pg_type type on type.oid = atttypid
    where (attrelid, attribute.attname) = (class.oid, stats.attname))
group by root"""


class Statistic(NamedTuple):
    """What ANALYZE found in a column of one relation."""

    column: str
    is_of_descendants_too: bool
    rows: int
    null_fraction: float
    distinct: int
    values: list[str] | None  # None if there are too many


def wanted(tables: list[Table]) -> list[Table]:
    """Return the tables that have current statistics and are not filtered by row-level security.

    A partition's statistics would reveal rows that its parent's policy hides.
    """
    counted = [table for table in tables if any(member.is_counted for member in table.members)]
    return [table for table in counted if not table.is_filtered]


def query_for(tables: list[Table]) -> str:
    members = [row_for(table, member) for table in tables for member in members_to_ask(table)]
    return QUERY.format(members=", ".join(members), most_values=MOST_VALUES)


def members_to_ask(table: Table) -> list[Member]:
    def precedence(member: Member) -> tuple[bool, int, int]:
        return member.oid != table.oid, -member.rows, member.oid

    return sorted(table.members, key=precedence)[:MOST_MEMBERS]


def row_for(table: Table, member: Member) -> str:
    """Return a member's row for the query's VALUES list.

    A row count of 0 makes the query skip statistics that are stale or do not apply.
    """
    own_rows = member.rows if member.is_counted else 0
    all_rows = table.rows if member.oid == table.oid and table.rows else 0
    return f"({table.oid}, {member.oid}::oid, {own_rows}, {all_rows})"


def add(table: Table, found: list[list[object]]) -> None:
    by_column = defaultdict(list)
    for statistic in map(Statistic._make, found):
        by_column[statistic.column].append(statistic)
    for column in table.columns:
        if statistics := by_column.get(column.bare_name):
            column.seen = merged(statistics, table.rows or 0)


def merged(statistics: list[Statistic], rows: int) -> Seen:
    """Combine a column's statistics from a table and its partitions or child tables.

    The partitions' counts are preferred if they cover every row, since autovacuum analyzes each
    partition but never the parent.
    """
    of_parts = [each for each in statistics if not each.is_of_descendants_too]
    of_whole = [each for each in statistics if each.is_of_descendants_too]
    parts_cover_all = sum(each.rows for each in of_parts) >= rows
    chosen = of_parts if parts_cover_all or not of_whole else of_whole
    values = frozenset(value for each in statistics for value in each.values or ())
    return Seen(
        values,
        distinct=max(len(values), *(each.distinct for each in statistics)),
        filled_rows=round(sum(each.rows * (1 - each.null_fraction) for each in chosen)),
        is_of_all_rows=parts_cover_all or bool(of_whole),
    )
