"""Saves all of a query's rows as Parquet, for the Query tool's `save_as`."""

import os
from collections import Counter
from datetime import UTC, datetime
from tempfile import TemporaryFile

import pyarrow as pa  # type: ignore[import-untyped]
from describe.saved_query import SQL_KEY, TIME_KEY
from describe.wording import cut
from pyarrow import parquet

from .column_types import ColumnType, Conventions, is_known_zone, schema_of
from .connection import Connection
from .query import declare
from .replies import Problem
from .spooling import LimitedWriter, Spool, half_of_free_space
from .summary import Column, format_row, format_value, summary

HELD_AS_DECIMAL = (
    "pandas will hold these as exact Decimal objects, which do not plot or mix with floats until"
    " you use astype(float): {names}"
)
SAVED_AS_TEXT = (
    "Saved as text, for a value such as infinity, NaN, a BC date or a number of over 38 digits:"
    " {names}"
)
IN_THE_DATABASES_ZONE = (
    "In the file, times with a time zone are in {zone}. pandas keeps that zone, and DuckDB needs"
    " set timezone = '{zone}'."
)
IN_UTC = (
    "In the file, times with a time zone are in UTC, because Python does not know the database's"
    " zone, {zone}. For local times, cast to timestamp in SQL."
)


def save(connection: Connection, sql: str, descriptor: int) -> str:
    """Write the query's rows to the descriptor as Parquet, and return a summary of them."""
    columns = declare(connection, sql)
    check_names(columns)
    conventions = Conventions.of(connection, columns)
    types = [ColumnType(column, conventions) for column in columns]
    origin = {SQL_KEY: sql, TIME_KEY: datetime.now(UTC).isoformat(timespec="seconds")}
    with TemporaryFile() as file, open(descriptor, "wb") as output:
        room = half_of_free_space(output)
        spool = Spool(file, types)
        spool.fill(connection, sql)
        if os.fstat(file.fileno()).st_dev == os.fstat(descriptor).st_dev:
            room -= file.tell()
        schema = schema_of(types)
        schema = schema.with_metadata(schema.metadata | origin)
        with parquet.ParquetWriter(LimitedWriter(output, room), schema) as writer:
            for batch in spool.batches(schema):
                writer.write(batch)
    lines = [format_row(tuple(row.values())) for row in spool.first_rows.to_pylist()]
    preview = summary(spool.count, columns, lines)
    extent = spool.policy_cautions or ["All rows were saved."]
    return "\n".join([preview, *extent, *notes_on(types, conventions.zone)])


def check_names(columns: list[Column]) -> None:
    if not columns:
        raise Problem("query", "The result has no columns, so there is nothing to save.")
    ((name, count),) = Counter(column.name for column in columns).most_common(1)
    if count > 1:
        fault = f"{count} columns have the same name, {format_value(name)}."
        raise Problem("query", f"{fault} Give each its own name with AS.")


def notes_on(types: list[ColumnType], zone: str) -> list[str]:
    """Return notes on the saved columns that have a time zone, are decimals or became text."""
    zone_note = IN_THE_DATABASES_ZONE if is_known_zone(zone) else IN_UTC
    affected = {
        zone_note: [each for each in types if each.has_zone],
        HELD_AS_DECIMAL: [each for each in types if pa.types.is_decimal(each.type)],
        SAVED_AS_TEXT: [each for each in types if each.fell_back_to_text],
    }
    return [
        note.format(names=names_of(columns), zone=zone)
        for note, columns in affected.items()
        if columns
    ]


def names_of(columns: list[ColumnType]) -> str:
    return cut(", ".join(format_value(each.name) for each in columns), 300)
