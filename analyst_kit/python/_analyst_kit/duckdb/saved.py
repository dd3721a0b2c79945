"""Remembers the views and table macros that a process has made or has found in a database file."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import duckdb

SAVED_DEFINITIONS = """
    WITH files AS (FROM duckdb_databases() WHERE path IS NOT NULL)
    SELECT view_name, sql FROM duckdb_views() SEMI JOIN files USING (database_name)
    UNION ALL
    SELECT function_name, macro_definition FROM duckdb_functions()
    SEMI JOIN files USING (database_name) WHERE function_type = 'table_macro'
"""


class View(NamedTuple):
    """A view or a table macro."""

    sql: str  # its query, or the statement that made it
    # The misreadings that the view's options prevent; None if the options suit any file.
    mended: list[str] | None


known_views: dict[str, View] = {}  # by name, in lower case


def note_saved_views(connection: Any) -> None:
    """Remember the views and table macros of each database file that is open."""
    with suppress(duckdb.Error), connection.cursor() as cursor:
        for name, sql in cursor.execute(SAVED_DEFINITIONS).fetchall():
            known_views[name.lower()] = View(sql, [])
