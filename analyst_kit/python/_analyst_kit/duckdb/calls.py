"""Wraps DuckDB's methods, so that SQL which may name a file is rewritten before it runs."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

import duckdb

from .saved import known_views

# DuckDB looks for a query's Python variables in the first frame that is not of its own modules.
__name__ = "duckdb._analyst_calls"

Call = Callable[..., Any]

MAY_NAME_A_FILE = re.compile(
    r"(?i)csv|tsv|json|\b(attach|copy|query|query_table|file_search_path)\b"
)
MAY_BRING_A_VIEW = re.compile(r"(?i)\b(attach|view|macro|function)\b")


def apply(library: ModuleType) -> None:
    connection = library.DuckDBPyConnection
    connection.execute = with_rewriting(connection.execute, "parameters")
    connection.executemany = with_rewriting_for_many(connection.executemany)
    # Every query that a relation runs goes through these methods.
    for name in ("_prepare_script", "_bind", "_submit"):
        setattr(connection, name, with_rewriting(getattr(connection, name), "values"))
    create_view = connection._create_view

    def create_rewritten_view(self: Any, name: str, query: str, **options: Any) -> None:
        from .views import note_view

        create_view(self, name, rewrite(self, query, None), **options)
        note_view(self, name, query)

    connection._create_view = create_rewritten_view


def with_rewriting(run: Call, values_keyword: str) -> Call:
    """Wrap a connection's method to rewrite its query first, using the parameters' values.

    `values_keyword` is the name of the method's argument that holds those values.
    """

    @wraps(run)
    def call(connection: Any, /, query: Any, *arguments: Any, **options: Any) -> Any:
        values = arguments[0] if arguments else options.get(values_keyword)
        result = run(connection, rewrite(connection, query, values), *arguments, **options)
        follow_views(connection, query)
        return result

    return call


def with_rewriting_for_many(run: Call) -> Call:
    """Wrap `executemany` to rewrite its query first, without the parameters' values.

    The same query must serve every set of values.
    """

    @wraps(run)
    def call(connection: Any, /, query: Any, *arguments: Any, **options: Any) -> Any:
        return run(connection, rewrite(connection, query, None), *arguments, **options)

    return call


def rewrite(connection: Any, query: Any, values: Any) -> Any:
    """Return the query with the options that its files need, or unchanged if they need none."""
    if not MAY_NAME_A_FILE.search(text := text_of(query)):
        return query
    from .sql import Script

    rewritten = Script(connection, text, values).rewrite()
    return query if rewritten == text else rewritten


def follow_views(connection: Any, query: Any) -> None:
    """Record any views that the query created, and check any known views that it used."""
    text = text_of(query).lower()
    if MAY_BRING_A_VIEW.search(text) or any(name in text for name in list(known_views)):
        from .views import follow

        with suppress(duckdb.Error):  # the query has run, and a check of it must not fail it
            follow(connection, text_of(query))


def text_of(query: Any) -> str:
    """Return a query's SQL, or "" if it is of a type that DuckDB will refuse."""
    text = query.query if isinstance(query, duckdb.Statement) else query
    return text if isinstance(text, str) else ""
