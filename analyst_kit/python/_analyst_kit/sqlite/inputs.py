"""Lets sqlite3 open a WAL-mode input in a read-only folder, where no -shm file can be made.

The script gets a stand-in: a copy, or the file itself opened without locks. While another program
has the database open, the -shm file exists, and no stand-in is needed.
"""

from __future__ import annotations

import atexit
import os
import sqlite3
import sys
from contextlib import closing

from ..places import is_read_only_input, temp_folder
from .wal import file_versions, read_only_uri, snapshot_uri

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType, TracebackType
    from typing import Any

CANNOT_MAKE_A_FILE = ("SQLITE_CANTOPEN", "SQLITE_READONLY_DIRECTORY")
# Another program has made the -shm file, and has yet to fill it.
CANNOT_FILL_A_FILE = ("SQLITE_READONLY_RECOVERY", "SQLITE_READONLY_CANTINIT")
# A copy is safe from a program that starts to write later, so a small file always gets one.
LARGE_BYTES = 16 << 20
ATTEMPTS = 20
ATTACH_NOTE = (
    "ATTACH cannot open a read-only input in WAL mode, though connect() can. If this is one, attach"
    " a copy in $TMPDIR, made with sqlite3.connect(input).backup(sqlite3.connect(copy))."
)

native_connect = sqlite3.connect
native_excepthook = sys.excepthook
unlocked: dict[str, str] = {}  # each file that is read in place, and its version when first opened


def apply(library: ModuleType) -> None:
    vars(library)["connect"] = library.dbapi2.connect = connect
    sys.excepthook = report_with_advice
    atexit.register(caution_of_changes)


def report_with_advice(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Print an uncaught exception, adding advice if ATTACH may have failed on a WAL input.

    SQLite opens an attached file by itself, so no stand-in can take that file's place.
    """
    if getattr(error, "sqlite_errorname", None) in CANNOT_MAKE_A_FILE:
        error.add_note(ATTACH_NOTE)
    native_excepthook(kind, error, traceback)


def caution_of_changes() -> None:
    """Print a caution for each database that changed while it was being read without locks."""
    for path, version in unlocked.items():
        if file_versions(path).get("") != version:
            print(
                f"Caution: {path} changed while it was open, so its figures may be wrong."
                " Run this again.",
                file=sys.stderr,
            )


def connect(database: Any, *arguments: Any, **options: Any) -> Any:
    """Connect as `sqlite3.connect` does, but to a stand-in if SQLite cannot read the input."""
    connection = native_connect(database, *arguments, **options)
    path = path_of(os.fsdecode(database))
    if not is_read_only_input(path):
        return connection
    for _ in range(ATTEMPTS):
        if not needs_stand_in(connection):
            return connection
        if uri := in_place_uri(path) or snapshot_uri(path, temp_folder()):
            connection.close()
            return native_connect(uri, *arguments, **{**options, "uri": True})
    connection.close()
    raise sqlite3.OperationalError(f"{path} changed each time that it was copied")


def name_for_the_shell(path: str) -> str:
    """Return what the `sqlite3` shell should open for `path`: the path, or the URI of a copy.

    The shell is never given a lock-free URI, since it could not caution that the file had changed.
    """
    if not is_read_only_input(path):
        return path
    with closing(native_connect(path)) as connection:
        return (needs_stand_in(connection) and snapshot_uri(path, temp_folder())) or path


def path_of(name: str) -> str:
    """Return the file path in a database's name, which may be a `file:` URI."""
    if not name.startswith("file:"):
        return name
    from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(name).path)


def needs_stand_in(connection: sqlite3.Connection) -> bool:
    """Return whether reading fails because SQLite cannot make or fill the -shm file."""
    try:
        sqlite3.Cursor(connection).execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error as error:  # the script's first query will meet any other error
        return getattr(error, "sqlite_errorname", None) in CANNOT_MAKE_A_FILE + CANNOT_FILL_A_FILE
    return False


def in_place_uri(path: str) -> str | None:
    """Return a URI that reads a large database without a copy, or None if it needs a copy.

    A small database needs one, and so does a database with rows in its -wal. The URI takes no lock,
    so the file's version is noted, to be checked at exit.
    """
    path = os.path.realpath(path)
    files = file_versions(path)
    if "-wal" in files or os.path.getsize(path) <= LARGE_BYTES:
        return None
    unlocked.setdefault(path, files[""])
    return f"{read_only_uri(path)}&immutable=1"
