"""Makes `fetchone()` work on a relation, and lets a query run while earlier rows are unread.

DuckDB refuses other work on a connection whose result is still open. So the unread rows are fetched
into a buffer, from which `fetchone`, `fetchmany` and `fetchall` later return them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import duckdb

# DuckDB looks for a query's Python variables in the first frame that is not of its own modules.
__name__ = "duckdb._analyst_rows"

Row = tuple[Any, ...]
Call = Callable[..., Any]

MOST_CELLS = 10_000_000  # the buffer's limit; beyond it, the next query gets DuckDB's own error
Connection = duckdb.DuckDBPyConnection
native_fetchone, native_fetchmany = Connection.fetchone, Connection.fetchmany
native_fetchall = Connection.fetchall
NEW_RESULT = ("execute", "executemany")
AS_COLUMNS = ("df", "fetchdf", "fetch_df", "fetch_df_chunk", "fetchnumpy", "tf", "torch")
OTHER_WORK = ("_submit", "_prepare_script", "_create_view", "append", "create_function", "register")

# Each connection's buffer: the rows of `execute` that were unread when other work began.
unread: WeakKeyDictionary[Connection, deque[Row]] = WeakKeyDictionary()
results: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def apply(library: ModuleType) -> None:
    for names, wrap in (
        (NEW_RESULT, forgetting_unread),
        ((*AS_COLUMNS, "_result_as_arrow"), refusing_unread),
        (OTHER_WORK, keeping_unread),
    ):
        for name in names:
            setattr(Connection, name, wrap(getattr(Connection, name)))
    for fetch in (fetchone, fetchmany, fetchall):
        setattr(Connection, fetch.__name__, fetch)
    library.DuckDBPyRelation.fetchone = next_row

    # The module's functions of these names are native, and would bypass the wrapped methods.
    for name in {*NEW_RESULT, *AS_COLUMNS, *OTHER_WORK, "fetchone", "fetchmany", "fetchall"}:
        if name != "df" and not name.startswith("_"):
            setattr(library, name, on_default_connection(name))
    library._relation._FETCH_DF = on_default_connection("df")


def on_default_connection(name: str) -> Call:
    """Return a module-level function that calls the named method of the default connection."""

    def call(*arguments: Any, connection: Connection | None = None, **options: Any) -> Any:
        return getattr(connection or duckdb.default_connection(), name)(*arguments, **options)

    return call


def keeping_unread(work: Call) -> Call:
    """Wrap a method so that, if an open result blocks it, it buffers the rows and retries."""

    @wraps(work)
    def call(connection: Connection, /, *arguments: Any, **options: Any) -> Any:
        try:
            return work(connection, *arguments, **options)
        except duckdb.ResourceInUseException:
            if not connection.description:
                raise
        rows = unread.setdefault(connection, deque())
        room = MOST_CELLS // len(connection.description) - len(rows)
        rows.extend(native_fetchmany(connection, max(room, 1)))
        rows.extend(native_fetchmany(connection, 1))  # only an empty fetch ends a result
        return work(connection, *arguments, **options)

    return call


def forgetting_unread(execute: Call) -> Call:
    """Wrap a method that starts a new result, so that it discards the last result's buffer."""

    @wraps(execute)
    def call(connection: Connection, /, *arguments: Any, **options: Any) -> Any:
        unread.pop(connection, None)
        return execute(connection, *arguments, **options)

    return call


def refusing_unread(fetch: Call) -> Call:
    """Wrap a fetch such as `df`, to raise an error if it would miss rows that are buffered."""

    @wraps(fetch)
    def call(connection: Connection, /, *arguments: Any, **options: Any) -> Any:
        if unread.get(connection):
            raise duckdb.InvalidInputException(
                "Another query has run since execute(), so only fetchone(), fetchmany() and"
                " fetchall() can give its rows. Fetch them first, or use a cursor()."
            )
        return fetch(connection, *arguments, **options)

    return call


def fetchone(connection: Connection) -> Row | None:
    """Fetch the next row, from the buffer of unread rows if that has any."""
    rows = unread.get(connection)
    return rows.popleft() if rows else native_fetchone(connection)


def fetchmany(connection: Connection, size: int = 1) -> list[Row]:
    """Fetch up to `size` rows, first from the buffer of unread rows and then from DuckDB."""
    if not (rows := unread.get(connection)):
        return native_fetchmany(connection, size)
    first = [rows.popleft() for _ in range(min(size, len(rows)))]
    return first if len(first) == size else first + native_fetchmany(connection, size - len(first))


def fetchall(connection: Connection) -> list[Row]:
    """Fetch all remaining rows, first from the buffer of unread rows and then from DuckDB."""
    return [*unread.pop(connection, ()), *native_fetchall(connection)]


def next_row(relation: Any) -> Row | None:
    """Return a relation's next row, or None at the end. The first call runs the query."""
    if relation not in results:
        results[relation] = relation._submit()
    return next(iter(results[relation].fetchmany(1)), None)
