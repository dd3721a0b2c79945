"""Streams a query's rows with COPY, which is several times as fast as fetching them."""

import selectors
from collections.abc import Iterator

import psycopg

from .connection import Connection
from .query import checked
from .replies import ROW_TOO_LARGE, Problem

BATCH_BYTES = 4_000_000
LARGEST_ROW = 30_000_000  # Arrow needs ten times as much, and aborts if it cannot have it
MOST_BYTES = 2_000_000_000
BEFORE, AFTER = "copy (", "\n) to stdout (format csv)"  # the line break ends a last comment


def csv_batches(connection: Connection, sql: str) -> Iterator[bytearray]:
    """Only for SQL that `declare` has accepted: a whole SELECT cannot close the bracket."""
    statement = BEFORE + without_semicolon(connection, sql) + AFTER
    checked(connection.pgconn.exec_params(statement.encode(), []))
    received = 0
    while batch := next_batch(connection):
        received += len(batch)
        if received > MOST_BYTES:
            limit = f"{MOST_BYTES / 1e9:g} GB as text"
            raise Problem("query", f"The result is past the limit of {limit}. Aggregate or filter.")
        yield batch


def without_semicolon(connection: Connection, sql: str) -> str:
    """A semicolon may be in a string, or have a comment after it. PostgreSQL points at the last."""
    sql = sql.rstrip("; \t\r\n")
    if ";" not in sql:
        return sql
    try:
        with connection.transaction():  # a savepoint
            checked(connection.pgconn.prepare(b"", (BEFORE + sql + AFTER).encode()))
    except psycopg.errors.SyntaxError as error:
        offset = int(error.diag.statement_position or 0) - 1 - len(BEFORE)
        if not sql.startswith(";", offset):
            raise
        return sql[:offset]
    return sql


def next_batch(connection: Connection) -> bytearray:
    """Whole rows, or none after the last."""
    batch, pgconn = bytearray(), connection.pgconn
    if pgconn.transaction_status != psycopg.pq.TransactionStatus.ACTIVE:
        return batch
    next_row = pgconn.get_copy_data
    with selectors.DefaultSelector() as selector:
        selector.register(pgconn.socket, selectors.EVENT_READ)
        while len(batch) < BATCH_BYTES:
            size, row = next_row(1)  # 1 is not to block, which would stop the other threads too
            if size > LARGEST_ROW:
                raise ROW_TOO_LARGE
            if size > 0:
                batch += row
            elif size == 0:
                selector.select(0.1)  # not for ever: TLS may hold bytes that the socket does not
                pgconn.consume_input()
            else:
                while result := pgconn.get_result():
                    checked(result)
                break
    return batch
