"""Passes each statement that may name a file through `duckdb_sql`, on its way to DuckDB."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import duckdb

# DuckDB looks for a query's Python variables in the first frame that is not of its own modules.
__name__ = "duckdb._analyst_calls"

Call = Callable[..., Any]

MAY_NAME_A_FILE = re.compile(
    r"(?i)csv|tsv|json|\b(attach|copy|query|query_table|file_search_path)\b"
)


def apply(library: ModuleType) -> None:
    connection = library.DuckDBPyConnection
    connection.execute = mending(connection.execute, "parameters")
    connection.executemany = mending_for_many(connection.executemany)
    # All that a relation asks of the database goes through these.
    for name in ("_prepare_script", "_bind", "_submit"):
        setattr(connection, name, mending(getattr(connection, name), "values"))
    create_view = connection._create_view
    connection._create_view = lambda self, name, query, **options: create_view(
        self, name, mended(self, query, None), **options
    )


def mending(run: Call, values_keyword: str) -> Call:
    @wraps(run)
    def call(connection: Any, /, query: Any, *arguments: Any, **options: Any) -> Any:
        values = arguments[0] if arguments else options.get(values_keyword)
        return run(connection, mended(connection, query, values), *arguments, **options)

    return call


def mending_for_many(run: Call) -> Call:
    """One text must do for each set of values, so it is mended with none."""

    @wraps(run)
    def call(connection: Any, /, query: Any, *arguments: Any, **options: Any) -> Any:
        return run(connection, mended(connection, query, None), *arguments, **options)

    return call


def mended(connection: Any, query: Any, values: Any) -> Any:
    text = query.query if isinstance(query, duckdb.Statement) else query
    if not (isinstance(text, str) and MAY_NAME_A_FILE.search(text)):
        return query
    from .duckdb_sql import Script

    better = Script(connection, text, values).mended()
    return query if better == text else better
