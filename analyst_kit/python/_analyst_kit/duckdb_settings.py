"""Gives each DuckDB database settings that are safe on a shared machine, once, as it opens."""

from __future__ import annotations

import os
from _thread import allocate_lock
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from .places import is_input, temp_folder

CONNECTION_SETTINGS = {"enable_progress_bar": "false"}
LOCKS = ("enable_external_access", "lock_configuration")  # nothing can be set after these
SYNONYMS = {"max_memory": "memory_limit"}


def database_settings(but: Iterable[str] = ()) -> dict[str, str]:
    settings = {
        # DuckDB's own is in the workspace, with files named for the pid. Behind bubblewrap all
        # commands have one pid, so they would read each other's blocks and get wrong sums.
        "temp_directory": os.path.join(temp_folder(), f"duckdb-{os.urandom(8).hex()}"),
        "memory_limit": "33%",  # of the container's limit, if there is one
        "autoinstall_known_extensions": "false",
    }
    chosen = {SYNONYMS.get(name, name) for name in but}
    return {name: value for name, value in settings.items() if name not in chosen}


class Connections:
    """Stands in for DuckDB's ways to get a connection."""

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
        """With SET, since DuckDB refuses a second connection to a file if its `config` differs."""
        chosen = {name.lower(): value for name, value in (config or {}).items()}
        if read_only is None:
            read_only = "access_mode" not in chosen and is_input(str(database))
        if str(database).lower() == ":default:":
            self.default_connection()
            return self._connect(database, read_only, chosen)
        locks = {name: chosen.pop(name) for name in LOCKS if name in chosen}
        with self._opening:
            connection = self._connect(database, read_only, chosen)
            is_first = connection.sql("FROM duckdb_connection_count()").fetchall() == [(1,)]
            shared = database_settings(but=chosen) if is_first else {}
            self._set(connection, {**shared, **CONNECTION_SETTINGS, **locks})
        return connection

    def default_connection(self) -> Any:
        """DuckDB opens it on first use, and again after it was closed."""
        with self._opening:
            connection = self._get_default()
            if connection is not self._known_default:
                self._set(connection, {**database_settings(), **CONNECTION_SETTINGS})
                self._known_default = connection
        return connection

    def set_default_connection(self, connection: object) -> None:
        self._set_default(connection)
        self._known_default = connection

    def _set(self, connection: Any, settings: dict[str, str]) -> None:
        for name, value in settings.items():
            with suppress(self._error):  # an earlier connection has locked the database
                connection.sql(f"SET {name} = $1", params=[value])


def apply(duckdb: ModuleType) -> None:
    members = vars(duckdb)
    native_function = type(duckdb.execute)
    connections = Connections(duckdb)
    for name in ("connect", "default_connection", "set_default_connection"):
        members[name] = getattr(connections, name)
    # `duckdb.sql` and the other functions that are written in Python ask here.
    duckdb._duckdb.default_connection = connections.default_connection

    # The native ones, such as `duckdb.execute`, do not. A wrapper would hide the caller's
    # variables from their queries, so the connection is made ready as they are looked up.
    natives = {name: each for name, each in members.items() if type(each) is native_function}
    for name in natives:
        del members[name]

    def look_up(name: str) -> object:
        if name not in natives:
            raise AttributeError(f"module 'duckdb' has no attribute {name!r}")
        connections.default_connection()
        return natives[name]

    members["__getattr__"] = look_up
    members["__dir__"] = lambda: [*members, *natives]
