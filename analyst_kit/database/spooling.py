"""Keeps a query's rows in a temporary file, as compressed text, until all have been read.

Spooling is needed because even the last row can change a column's type, while a Parquet file or an
Arrow stream must declare its schema first.
"""

import io
import os
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import csv

from . import policies
from .column_types import ColumnType
from .connection import Connection, end
from .copying import csv_batches
from .replies import Problem
from .summary import MOST_ROWS

MOST_PLAIN_COLUMNS = 20
PARSING = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
SPOOLING = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
UNSPOOLING = pa.ipc.IpcReadOptions(use_threads=False)
NO_ROOM = Problem(
    "query", "The disk is too full: the result needs more than half of its free space."
)


class LimitedWriter(io.RawIOBase):
    """A writer that raises `NO_ROOM` rather than put more than `room` bytes in its file."""

    def __init__(self, file: IO[bytes], room: int) -> None:
        self.file, self.room = file, room

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.room -= len(data)
        if self.room < 0:
            raise NO_ROOM
        return self.file.write(data)


class Spool:
    """The rows of one query, in a temporary file, and the types that their columns need."""

    def __init__(self, file: IO[bytes], types: Sequence[ColumnType]) -> None:
        self.file, self.types = file, types
        self.as_text = pa.schema([(each.name, pa.string()) for each in types])
        self.first_rows = self.as_text.empty_table()
        self.count = 0
        self.policy_cautions: list[str] = []

    def fill(self, connection: Connection, sql: str) -> None:
        """Run a query that `declare` has accepted, store its rows, and end the transaction."""
        limited = LimitedWriter(self.file, half_of_free_space(self.file))
        with pa.ipc.new_stream(limited, self.as_text, options=SPOOLING) as writer:
            for batch in csv_batches(connection, sql):
                table = parse_csv(batch, self.as_text)
                for column_type, values in zip(self.types, table.columns, strict=True):
                    column_type.observe(values)
                writer.write(table)
                if not self.count:
                    self.first_rows = table.slice(0, MOST_ROWS)
                self.count += table.num_rows
        self.policy_cautions = policies.cautions(connection, sql)
        end(connection)

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Read the rows back, with each column cast to its final type."""
        self.file.seek(0)
        for batch in pa.ipc.open_stream(self.file, options=UNSPOOLING):
            columns = zip(self.types, batch.columns, strict=True)
            yield pa.record_batch([each.cast(values) for each, values in columns], schema)


def half_of_free_space(file: IO[bytes]) -> int:
    disk = os.fstatvfs(file.fileno())
    return disk.f_bavail * disk.f_frsize // 2


def parse_csv(batch: bytearray, as_text: pa.Schema) -> pa.Table:
    """Parse a batch of CSV into columns of text, keeping NULL apart from the empty string."""
    batch[:0] = b"\n"  # a line to skip, or Arrow would drop a first value's byte order mark
    reading = csv.ReadOptions(
        column_names=as_text.names, skip_rows=1, block_size=len(batch), use_threads=False
    )
    # Arrow reserves a whole batch's size for each string column, so wide results use dictionaries.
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
