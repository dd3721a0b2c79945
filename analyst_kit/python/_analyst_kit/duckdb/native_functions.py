"""Sets up DuckDB's default connection before a native function such as `duckdb.execute` uses it.

Those functions bypass `connections`. A wrapper would hide the caller's variables from their
queries, so the connection is set up when a script looks the function up on the module.
"""

from __future__ import annotations

from types import ModuleType


def apply(duckdb: ModuleType) -> None:
    members = vars(duckdb)
    native_function = type(duckdb.execute)
    set_up_default_connection = duckdb.default_connection
    natives = {name: each for name, each in members.items() if type(each) is native_function}
    for name in natives:
        del members[name]

    def look_up(name: str) -> object:
        if name not in natives:
            raise AttributeError(f"module 'duckdb' has no attribute {name!r}")
        set_up_default_connection()
        return natives[name]

    members["__getattr__"] = look_up
    members["__dir__"] = lambda: [*members, *natives]
