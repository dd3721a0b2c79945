"""Reads a SQLite database, without writing a byte in it or beside it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import starmap
from math import inf
from operator import methodcaller
from pathlib import Path

from _analyst_kit.duckdb.quoting import quoted
from _analyst_kit.sqlite.wal import snapshot_uri

from . import tables
from .grid import Row
from .tables import Table
from .wording import SAMPLE_ROWS, Signature, comma_list, counted, describe_deadline

TABLES = r"""select name, type from sqlite_master
    where type in ('table', 'view') and name not like 'sqlite\_%' escape '\' order by type, name"""
COLUMNS = "select name, type from pragma_table_xinfo(?) where hidden != 1"
FOREIGN_KEYS = 'select "from", "table", "to" from pragma_foreign_key_list(?) order by id desc, seq'
MOST_BYTES_COUNTED = 2_000_000_000  # in an outline, since a count reads the whole table


def describe(path: Path, scratch: Path) -> Iterator[str]:
    deadline = describe_deadline()
    with closing(connect(path, scratch)) as database:
        yield summary(database)
        yield from tables.describe_all(tables_in(database, with_counts=True))
        yield from profile_tables(database, path.name, deadline)


def outline(path: Path, scratch: Path) -> Iterator[str | Signature]:
    with closing(connect(path, scratch)) as database:
        yield summary(database)
        with_counts = path.stat().st_size <= MOST_BYTES_COUNTED
        yield from tables.outline_all(path.name, tables_in(database, with_counts=with_counts))


def profile(path: Path, scratch: Path) -> Iterator[str]:
    with closing(connect(path, scratch)) as database:
        yield from profile_tables(database, path.name, inf)


def profile_tables(database: sqlite3.Connection, file_name: str, deadline: float) -> Iterator[str]:
    """Yield the profile of each table that can be read. A view's query is not run."""
    from .profile.batches import batches_of  # these need Arrow, which an outline does without
    from .profile.table import Source, profile_of

    for name, kind in database.execute(TABLES).fetchall():
        with suppress(sqlite3.OperationalError):  # the table's heading already reports the error
            if kind == "table":
                names = [column for column, _ in database.execute(COLUMNS, [name])]
                batches = batches_of(rows_of(database, name, names), len(names))
                source = Source(f"{file_name} {name}", names, batches)
                yield from profile_of(source, deadline).section(repr(name))


def rows_of(database: sqlite3.Connection, name: str, columns: list[str]) -> Iterator[Row]:
    """Return a table's rows, with a marker in place of each blob."""
    cells = [f"iif(typeof({each}) = 'blob', '(bytes)', {each})" for each in map(quoted, columns)]
    found = database.execute(f"select {', '.join(cells)} from {quoted(name)}")
    return starmap(Row, enumerate(found, 1))


def connect(path: Path, scratch: Path) -> sqlite3.Connection:
    database = sqlite3.connect(uri_for_reading(path.resolve(), scratch), uri=True)
    database.text_factory = methodcaller("decode", "utf-8", "backslashreplace")
    return database


def uri_for_reading(path: Path, scratch: Path) -> str:
    """Return a URI that reads all the database's rows without changing any file beside it.

    In WAL mode, even `mode=ro` makes or changes files, and fails on a read-only mount.
    """
    wal, index, journal = (Path(f"{path}-{ending}") for ending in ("wal", "shm", "journal"))
    if not wal.exists():
        # `immutable` ignores side files, so it is unsafe if a journal shows an unfinished write.
        return f"{path.as_uri()}?mode=ro" + ("" if journal.exists() else "&immutable=1")
    if index.exists():
        return f"{path.as_uri()}?mode=ro&readonly_shm=1"
    # SQLite must create a -shm file to read this -wal, so use a copy. Start over if the database
    # changes during the copy.
    return snapshot_uri(str(path), str(scratch)) or uri_for_reading(path, scratch)


def summary(database: sqlite3.Connection) -> str:
    names = comma_list([repr(name) for name, _ in database.execute(TABLES)]) or "none"
    return f"SQLite, tables and views: {names}"


def tables_in(database: sqlite3.Connection, *, with_counts: bool) -> Iterator[Table]:
    for name, kind in database.execute(TABLES).fetchall():
        try:
            yield table_of(database, name, kind, with_count=with_counts)
        except sqlite3.OperationalError:
            why = "it needs a table or a module that is missing"
            yield Table(name, f"{kind} {name!r} cannot be read: {why}", [], list)


def table_of(database: sqlite3.Connection, name: str, kind: str, *, with_count: bool) -> Table:
    """Read a table's columns, first rows and foreign keys, or only the columns of a view."""
    title = f"{kind} {name!r}"
    columns = database.execute(COLUMNS, [name]).fetchall()
    if kind == "view":  # its query could take any time, so it is not run
        return Table(name, title, columns, list)
    source = quoted(name)
    if with_count:
        (count,) = database.execute(f"select count(*) from {source}").fetchone()
        title += f", {counted(count, 'row')}"
    first = database.execute(f"select * from {source} limit {SAMPLE_ROWS}")
    rows = [[format_value(value) for value in values] for values in first]
    keys = "".join(
        f"; {column!r} references {parent!r}" + (f" ({target!r})" if target else "")
        for column, parent, target in database.execute(FOREIGN_KEYS, [name])
    )
    return Table(name, title, columns, lambda: rows, keys)


def format_value(value: object) -> str:
    """Format a SQLite value for display. Text is quoted, since any column may hold text."""
    if isinstance(value, bytes):
        return f"({counted(len(value), 'byte')})"
    return "NULL" if value is None else repr(value)
