"""Applies the kit's settings to each DuckDB database once, as it opens."""

from __future__ import annotations

import os
from _thread import allocate_lock
from contextlib import suppress
from types import ModuleType
from typing import Any

from ..places import is_read_only_input
from .saved import note_saved_views
from .settings import CONNECTION_SETTINGS, database_settings

# Applied last, since they block other settings.
LOCKS = ("enable_external_access", "lock_configuration")


def apply(duckdb: ModuleType) -> None:
    connections = Connections(duckdb)
    for name in ("connect", "default_connection", "set_default_connection"):
        setattr(duckdb, name, getattr(connections, name))
    # `duckdb.sql` and the other functions that are written in Python get their connection here.
    duckdb._duckdb.default_connection = connections.default_connection


class Connections:
    """Replacements for DuckDB's functions that open a connection, which add the kit's settings."""

    def __init__(self, duckdb: ModuleType) -> None:
        self._connect = duckdb.connect
        self._get_default = duckdb.default_connection
        self._set_default = duckdb.set_default_connection
        self._error = duckdb.Error
        self._known_default: object = None
        self._opening = lock = allocate_lock()
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    def connect(
        self, database: object = ":memory:", read_only: bool | None = None, config: Any = None
    ) -> Any:
        """Open a connection with the kit's settings, read-only by default if the file is an input.

        The settings go in by SET, since DuckDB refuses a second connection whose `config` differs.
        """
        chosen = {name.lower(): value for name, value in (config or {}).items()}
        if read_only is None:
            read_only = "access_mode" not in chosen and is_read_only_input(str(database))
        if str(database).lower() == ":default:":
            self.default_connection()
            return self._connect(database, read_only, chosen)
        locks = {name: chosen.pop(name) for name in LOCKS if name in chosen}
        with self._opening:
            connection = self._connect(database, read_only, chosen)
            is_first = connection.sql("FROM duckdb_connection_count()").fetchall() == [(1,)]
            shared = database_settings(except_for=chosen) if is_first else {}
            self._set(connection, {**shared, **CONNECTION_SETTINGS, **locks})
        if os.path.isfile(str(database)):
            note_saved_views(connection)
        return connection

    def default_connection(self) -> Any:
        """Return the default connection, applying the kit's settings if the connection is new.

        DuckDB opens that connection on first use, and again after a script closes it.
        """
        with self._opening:
            connection = self._get_default()
            if connection is not self._known_default:
                self._set(connection, {**database_settings(), **CONNECTION_SETTINGS})
                self._known_default = connection
        return connection

    def set_default_connection(self, connection: object) -> None:
        """Make a script's connection the default, and leave its settings as they are."""
        self._set_default(connection)
        self._known_default = connection

    def _set(self, connection: Any, settings: dict[str, str]) -> None:
        for name, value in settings.items():
            with suppress(self._error):  # an earlier connection has locked the database
                connection.sql(f"SET {name} = $1", params=[value])
