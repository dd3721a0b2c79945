"""Streams a query's rows with COPY, which is faster than a cursor and gets parallel plans."""

import math
import selectors
import time
from collections.abc import Iterator

import psycopg

from .connection import Connection, raise_if_failed, run_one_statement
from .replies import ROW_TOO_LARGE, Problem

BATCH_BYTES = 4_000_000
LARGEST_ROW = 30_000_000  # Arrow needs ten times a row's size in memory, or it aborts
MOST_BYTES = 2_000_000_000
BEFORE, AFTER = "copy (", "\n) to stdout"  # the line break ends a trailing comment


def csv_batches(connection: Connection, sql: str) -> Iterator[bytearray]:
    """Run a query that `declare` has accepted, and yield its rows as CSV in batches."""
    start_copy(connection, sql, "csv")
    received = 0
    while batch := next_batch(connection, largest_row=LARGEST_ROW):
        received += len(batch)
        if received > MOST_BYTES:
            limit = f"{MOST_BYTES / 1e9:g} GB as text"
            raise Problem("query", f"The result is past the limit of {limit}. Aggregate or filter.")
        yield batch


def start_copy(connection: Connection, sql: str, format_name: str) -> None:
    """Start a COPY that streams the query's rows in the given format.

    `declare` must have accepted the SQL first. Anything but a whole SELECT could close COPY's
    bracket and add options of its own.
    """
    select = without_semicolon(connection, sql)
    run_one_statement(connection, f"{BEFORE}{select}{AFTER} (format {format_name})")


def is_copying(connection: Connection) -> bool:
    return connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE


def without_semicolon(connection: Connection, sql: str) -> str:
    """Remove the semicolon that ends the statement, which COPY's brackets do not allow.

    A semicolon can also be inside a string, or have a comment after it. So PostgreSQL parses the
    statement, and its syntax error gives the position.
    """
    sql = sql.rstrip("; \t\r\n")
    if ";" not in sql:
        return sql
    try:
        with connection.transaction():  # a savepoint
            raise_if_failed(connection.pgconn.prepare(b"", (BEFORE + sql + AFTER).encode()))
    except psycopg.errors.SyntaxError as error:
        offset = int(error.diag.statement_position or 0) - 1 - len(BEFORE)
        if not sql.startswith(";", offset):
            raise
        return sql[:offset]
    return sql


def next_batch(
    connection: Connection, *, seconds: float = math.inf, largest_row: float = math.inf
) -> bytearray:
    """Read about `BATCH_BYTES` of whole rows, or those that come within `seconds`."""
    batch, pgconn = bytearray(), connection.pgconn
    if not is_copying(connection):
        return batch
    deadline = time.monotonic() + seconds
    next_row = pgconn.get_copy_data
    with selectors.DefaultSelector() as selector:
        selector.register(pgconn.socket, selectors.EVENT_READ)
        while len(batch) < BATCH_BYTES:
            size, row = next_row(1)  # 1 means do not block, which would stall every thread
            if size > largest_row:
                raise ROW_TOO_LARGE
            if size > 0:
                batch += row
            elif size < 0:
                # Read every result, to free the connection.
                for result in list(iter(pgconn.get_result, None)):
                    raise_if_failed(result)
                break
            elif time.monotonic() > deadline:
                break
            else:
                # Time out, since TLS may have buffered data that select cannot see.
                selector.select(0.1)
                pgconn.consume_input()
    return batch
