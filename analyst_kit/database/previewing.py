"""Runs a query for its first rows and its count, for the Query tool without `save_as`."""

import math
import re
import time

import psycopg

from . import policies
from .connection import Connection, Row, end
from .copying import is_copying, next_batch, start_copy
from .query import declare
from .summary import LONGEST_VALUE, MOST_ROWS, format_row, summary

# Counting means receiving every row, so counting stops at either of these limits.
SECONDS_TO_COUNT = 2.0  # from when the first rows are complete
MOST_BYTES_COUNTED = 32_000_000
SECONDS_FOR_A_BATCH = 0.1
ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}


def preview(connection: Connection, sql: str) -> str:
    """Run the query, and return its row count, its columns and its first rows as text."""
    columns = declare(connection, sql)
    tally = Tally()
    is_exact = tally.read(connection, sql)
    cautions = policies.cautions(connection, sql)
    end(connection)
    lines = tally.lines if columns else []
    return "\n".join([summary(tally.count, columns, lines, is_exact=is_exact), *cautions])


class Tally:
    """The first rows of a result, and the count of those received."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.count = self.received_bytes = 0
        self.deadline = math.inf

    def read(self, connection: Connection, sql: str) -> bool:
        """Run a query that `declare` has accepted, and return whether all its rows were counted."""
        connection.execute("savepoint counting")  # a cancellation aborts back to here
        start_copy(connection, sql, "text")
        is_cancelled = False
        try:
            while is_copying(connection):
                if self.received_bytes > MOST_BYTES_COUNTED or time.monotonic() > self.deadline:
                    is_cancelled = True
                    connection.cancel_safe()
                self.add(next_batch(connection, seconds=SECONDS_FOR_A_BATCH))
        except psycopg.errors.QueryCanceled:
            if not is_cancelled:
                raise
            connection.execute("rollback to savepoint counting")
            return False
        return True

    def add(self, batch: bytearray) -> None:
        self.count += batch.count(b"\n")
        self.received_bytes += len(batch)
        if wanted := MOST_ROWS - len(self.lines):
            *lines, _ = batch.split(b"\n", wanted)
            self.lines += [format_row(parse_row(line)) for line in lines]
            if len(self.lines) == MOST_ROWS:
                self.deadline = time.monotonic() + SECONDS_TO_COUNT


def parse_row(line: bytearray) -> Row:
    """Parse a line of COPY's text format, keeping only the start of a long value."""
    starts = (field[: 5 * LONGEST_VALUE].decode(errors="ignore") for field in line.split(b"\t"))
    return tuple(None if start == r"\N" else unescaped(start) for start in starts)


def unescaped(field: str) -> str:
    return re.sub(r"\\(.)", lambda escape: ESCAPES[escape[1]], field)
