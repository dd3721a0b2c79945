"""Checks that a query is a single SELECT, and finds its columns."""

import json

from .connection import Connection, first_value, raise_if_failed, run_one_statement
from .replies import Problem
from .summary import Column


def declare(connection: Connection, sql: str) -> list[Column]:
    """Declare a cursor for the query, and return its columns.

    This validates the SQL, since a cursor accepts only a single SELECT. The cursor never runs,
    because it would get no parallel plan.
    """
    if "\0" in sql:  # libpq would drop all that follows
        raise Problem("query", "SQL cannot hold a NUL character.")
    run_one_statement(connection, f"declare result no scroll cursor for {sql}")
    shape = raise_if_failed(connection.pgconn.describe_portal(b"result"))
    numbers = range(shape.nfields)
    calls = ", ".join(f"format_type({shape.ftype(n)}, {shape.fmod(n)})" for n in numbers)
    types = json.loads(first_value(connection, f"select to_json(array[{calls}]::text[])"))
    return [Column((shape.fname(n) or b"").decode(), types[n]) for n in numbers]
