"""A SQLite database, read without writing a byte in it or beside it."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from .wording import SAMPLE_ROWS, counted, listed, row, typed_columns

TABLES = r"""select name, type from sqlite_master
    where type in ('table', 'view') and name not like 'sqlite\_%' escape '\' order by type, name"""


def describe(path: Path, scratch: Path) -> Iterator[str]:
    with closing(sqlite3.connect(harmless_uri(path.resolve(), scratch), uri=True)) as database:
        database.text_factory = lambda text: text.decode(errors="backslashreplace")
        tables = database.execute(TABLES).fetchall()
        names = listed([repr(name) for name, _ in tables]) or "none"
        yield f"SQLite, tables and views: {names}"
        for name, kind in tables:
            try:
                yield from describe_table(database, name, kind)
            except sqlite3.OperationalError as error:  # a stale view, or a module that we lack
                yield f"{kind} {name!r} cannot be read: {error}"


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


def describe_table(database: sqlite3.Connection, name: str, kind: str) -> Iterator[str]:
    query = "select name, type from pragma_table_xinfo(?) where hidden != 1"
    columns = typed_columns(database.execute(query, [name]).fetchall())
    if kind == "view":  # its query could take any time, so it is not run
        yield f"view {name!r}: {columns}"
        return
    quoted = '"' + name.replace('"', '""') + '"'
    (rows,) = database.execute(f"select count(*) from {quoted}").fetchone()
    yield f"table {name!r}: {counted(rows, 'row')}, {columns}"
    for values in database.execute(f"select * from {quoted} limit {SAMPLE_ROWS}"):
        yield f"  {row(map(repr, values))}"
