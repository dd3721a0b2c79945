"""Saves all rows as Parquet.

The last row can change a column's type, and a Parquet file has one schema. So the rows wait, as
compressed text in a temporary file, until all have been seen.
"""

import io
import os
from collections import Counter
from tempfile import TemporaryFile
from typing import IO

import pyarrow as pa  # type: ignore[import-untyped]
from describe.wording import cut
from pyarrow import csv, parquet

from .column_types import MOMENT, ColumnType, schema_of
from .connection import Connection, end
from .copying import csv_batches
from .query import MOST_ROWS, declare
from .replies import Problem
from .summary import Column, line_for, shown, summary

MOST_PLAIN_COLUMNS = 20
PARSING = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
SPOOLING = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
UNSPOOLING = pa.ipc.IpcReadOptions(use_threads=False)
NO_ROOM = Problem(
    "query", "The disk is too full: the result needs more than half of its free space."
)


class Rationed(io.RawIOBase):
    """Writes to a file, up to so many bytes."""

    def __init__(self, file: IO[bytes], room: int) -> None:
        self.file, self.room = file, room

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.room -= len(data)
        if self.room < 0:
            raise NO_ROOM
        return self.file.write(data)


def save(connection: Connection, sql: str, descriptor: int) -> str:
    columns = declare(connection, sql)
    check_names(columns)
    types = [ColumnType(column) for column in columns]
    as_text = pa.schema([(column.name, pa.string()) for column in columns])
    count, lines = 0, list[str]()
    with TemporaryFile() as spool, open(descriptor, "wb") as output:
        spool_room, output_room = half_of_free_space(spool), half_of_free_space(output)
        with pa.ipc.new_stream(Rationed(spool, spool_room), as_text, options=SPOOLING) as writer:
            for batch in csv_batches(connection, sql):
                table = table_of(batch, as_text)
                for column_type, values in zip(types, table.columns, strict=True):
                    column_type.observe(values)
                writer.write(table)
                count += table.num_rows
                lines = lines or first_lines(table)
        end(connection)
        if os.fstat(spool.fileno()).st_dev == os.fstat(descriptor).st_dev:
            output_room -= spool.tell()
        spool.seek(0)
        write_parquet(spool, types, Rationed(output, output_room))
    return "\n".join([summary(count, columns, lines), "All rows were saved.", *cautions(types)])


def check_names(columns: list[Column]) -> None:
    if not columns:
        raise Problem("query", "The result has no columns, so there is nothing to save.")
    ((name, count),) = Counter(column.name for column in columns).most_common(1)
    if count > 1:
        cure = "Give each its own name with AS."
        raise Problem("query", f"{count} columns have the same name, {shown(name)}. {cure}")


def half_of_free_space(file: IO[bytes]) -> int:
    disk = os.fstatvfs(file.fileno())
    return disk.f_bavail * disk.f_frsize // 2


def table_of(batch: bytearray, as_text: pa.Schema) -> pa.Table:
    batch[:0] = b"\n"  # a line to skip, or Arrow would drop a first value's byte order mark
    reading = csv.ReadOptions(
        column_names=as_text.names, skip_rows=1, block_size=len(batch), use_threads=False
    )
    # For each column of plain text, Arrow reserves room for the whole batch.
    kind = (
        pa.string() if len(as_text) <= MOST_PLAIN_COLUMNS else pa.dictionary(pa.int32(), "string")
    )
    converting = csv.ConvertOptions(
        column_types=dict.fromkeys(as_text.names, kind),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    return csv.read_csv(pa.py_buffer(batch), reading, PARSING, converting).cast(as_text)


def first_lines(table: pa.Table) -> list[str]:
    return [line_for(tuple(row.values())) for row in table.slice(0, MOST_ROWS).to_pylist()]


def write_parquet(spool: IO[bytes], types: list[ColumnType], output: Rationed) -> None:
    schema = schema_of(types)
    with parquet.ParquetWriter(output, schema) as writer:
        for batch in pa.ipc.open_stream(spool, options=UNSPOOLING):
            arrays = [each.cast(values) for each, values in zip(types, batch.columns, strict=True)]
            writer.write(pa.record_batch(arrays, schema))


def cautions(types: list[ColumnType]) -> list[str]:
    lines = []
    if any(each.type == MOMENT for each in types):
        lines.append("In the file, times with a time zone are in UTC.")
    if names := ", ".join(shown(each.name) for each in types if each.fell_back_to_text):
        why = "for a value such as infinity, NaN, a BC date or a number of over 38 digits"
        lines.append(f"Saved as text, {why}: {cut(names, 300)}")
    return lines
