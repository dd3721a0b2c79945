"""A SQLite database, read without writing a byte in it or beside it."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from . import tables
from .tables import Table
from .wording import SAMPLE_ROWS, Header, counted, listed

TABLES = r"""select name, type from sqlite_master
    where type in ('table', 'view') and name not like 'sqlite\_%' escape '\' order by type, name"""
COLUMNS = "select name, type from pragma_table_xinfo(?) where hidden != 1"
FOREIGN_KEYS = 'select "from", "table", "to" from pragma_foreign_key_list(?) order by id desc, seq'
MOST_BYTES_COUNTED = 2_000_000_000  # in an outline, since a count reads the whole table


def describe(path: Path, scratch: Path) -> Iterator[str]:
    with closing(connect(path, scratch)) as database:
        yield summary(database)
        yield from tables.describe_all(tables_in(database, with_counts=True))


def outline(path: Path, scratch: Path) -> Iterator[str | Header]:
    with closing(connect(path, scratch)) as database:
        yield summary(database)
        with_counts = path.stat().st_size <= MOST_BYTES_COUNTED
        yield from tables.outline_all(path.name, tables_in(database, with_counts=with_counts))


def connect(path: Path, scratch: Path) -> sqlite3.Connection:
    database = sqlite3.connect(harmless_uri(path.resolve(), scratch), uri=True)
    database.text_factory = lambda text: text.decode(errors="backslashreplace")
    return database


def harmless_uri(path: Path, scratch: Path) -> str:
    """In WAL mode, even `mode=ro` makes or changes files, and fails on a read-only mount."""
    wal, index, journal = (Path(f"{path}-{ending}") for ending in ("wal", "shm", "journal"))
    if not wal.exists():
        # `immutable` looks at no other file, so it would miss rows in a -wal, or a write cut short.
        return f"{path.as_uri()}?mode=ro" + ("" if journal.exists() else "&immutable=1")
    if index.exists():
        return f"{path.as_uri()}?mode=ro&readonly_shm=1"
    # SQLite must make an index to read this -wal, so it gets a copy.
    shutil.copyfile(path, scratch / "copy")
    shutil.copyfile(wal, scratch / "copy-wal")
    return (scratch / "copy").absolute().as_uri()


def summary(database: sqlite3.Connection) -> str:
    names = listed([repr(name) for name, _ in database.execute(TABLES)]) or "none"
    return f"SQLite, tables and views: {names}"


def tables_in(database: sqlite3.Connection, *, with_counts: bool) -> Iterator[Table]:
    for name, kind in database.execute(TABLES).fetchall():
        try:
            yield table_of(database, name, kind, with_count=with_counts)
        except sqlite3.OperationalError:
            why = "it needs a table or a module that is missing"
            yield Table(name, f"{kind} {name!r} cannot be read: {why}", [], list)


def table_of(database: sqlite3.Connection, name: str, kind: str, *, with_count: bool) -> Table:
    title = f"{kind} {name!r}"
    columns = database.execute(COLUMNS, [name]).fetchall()
    if kind == "view":  # its query could take any time, so it is not run
        return Table(name, title, columns, list)
    source = tables.identifier(name)
    if with_count:
        (count,) = database.execute(f"select count(*) from {source}").fetchone()
        title += f", {counted(count, 'row')}"
    first = database.execute(f"select * from {source} limit {SAMPLE_ROWS}")
    rows = [[written(value) for value in values] for values in first]
    keys = "".join(
        f"; {column!r} references {parent!r}" + (f" ({target!r})" if target else "")
        for column, parent, target in database.execute(FOREIGN_KEYS, [name])
    )
    return Table(name, title, columns, lambda: rows, keys)


def written(value: object) -> str:
    """Text is quoted, since a column of any type may hold it."""
    if isinstance(value, bytes):
        return f"({counted(len(value), 'byte')})"
    return "NULL" if value is None else repr(value)
