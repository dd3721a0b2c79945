"""Has PostgreSQL vet a query, and shows its first rows."""

import json

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from .connection import Connection, end, value_of
from .replies import Problem
from .summary import Column, line_for, summary

FETCHES = (1, 4, 45)  # small ones first, so that few rows are sent if they are huge
MOST_ROWS = sum(FETCHES)
MOST_FETCHED = 200_000


def declare(connection: Connection, sql: str) -> list[Column]:
    """Open the cursor `result`, which runs nothing yet. PostgreSQL takes one SELECT and no more."""
    if "\0" in sql:  # libpq would drop all that follows
        raise Problem("query", "SQL cannot hold a NUL character.")
    # The extended protocol, which exec_params uses, is what refuses a second statement.
    declaration = f"declare result no scroll cursor for {sql}".encode()
    checked(connection.pgconn.exec_params(declaration, []))
    shape = checked(connection.pgconn.describe_portal(b"result"))
    numbers = range(shape.nfields)
    calls = ", ".join(f"format_type({shape.ftype(n)}, {shape.fmod(n)})" for n in numbers)
    types = json.loads(value_of(connection, f"select to_json(array[{calls}]::text[])"))
    return [Column((shape.fname(n) or b"").decode(), types[n]) for n in numbers]


def checked(result: PGresult) -> PGresult:
    if result.status != ExecStatus.FATAL_ERROR:
        return result
    if result.error_field(DiagnosticField.SQLSTATE):
        raise psycopg.errors.error_from_result(result)
    raise psycopg.OperationalError(result.get_error_message())


def preview(connection: Connection, sql: str) -> str:
    columns = declare(connection, sql)
    lines = first_lines(connection) if columns else []
    count = len(lines) + skip_the_rest(connection)
    end(connection)
    return summary(count, columns, lines)


def first_lines(connection: Connection) -> list[str]:
    lines, fetched = [], 0
    for count in FETCHES:
        for row in connection.cursor().stream(f"fetch {count} from result"):
            lines.append(line_for(row))
            fetched += sum(len(value or "") for value in row)
        if fetched > MOST_FETCHED:
            break
    return lines


def skip_the_rest(connection: Connection) -> int:
    """The database counts them, and sends none."""
    return connection.execute("move all from result").rowcount
