"""Opens a read-only SQLite file in WAL mode, for which SQLite would have to make a -shm file.

While another program has it open, that file is there, and SQLite's own locks give a snapshot.
"""

from __future__ import annotations

import atexit
import os
import sqlite3
import sys
from contextlib import closing

from .places import is_input, temp_folder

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
unlocked: dict[str, str] = {}  # each file that is read in place, and its mark when first opened


def apply(library: ModuleType) -> None:
    vars(library)["connect"] = library.dbapi2.connect = connect
    sys.excepthook = report_with_cure
    atexit.register(caution_of_changes)


def report_with_cure(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """SQLite opens an attached file by itself, so no stand-in can take its place."""
    if getattr(error, "sqlite_errorname", None) in CANNOT_MAKE_A_FILE:
        error.add_note(ATTACH_NOTE)
    native_excepthook(kind, error, traceback)


def caution_of_changes() -> None:
    for path, mark in unlocked.items():
        if state(path).get("") != mark:
            print(
                f"Caution: {path} changed while it was open, so its figures may be wrong."
                " Run this again.",
                file=sys.stderr,
            )


def connect(database: Any, *arguments: Any, **options: Any) -> Any:
    connection = native_connect(database, *arguments, **options)
    path = path_of(os.fsdecode(database))
    if not is_input(path):
        return connection
    for _ in range(ATTEMPTS):
        if not needs_stand_in(connection):
            return connection
        if uri := in_place(path) or copy_of(path):
            connection.close()
            return native_connect(uri, *arguments, **{**options, "uri": True})
    connection.close()
    raise sqlite3.OperationalError(f"{path} changed each time that it was copied")


def name_for_the_shell(path: str) -> str:
    """What the `sqlite3` program should open in its place. It could give no caution."""
    if not is_input(path):
        return path
    with closing(native_connect(path)) as connection:
        return (needs_stand_in(connection) and copy_of(path)) or path


def path_of(name: str) -> str:
    if not name.startswith("file:"):
        return name
    from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(name).path)


def needs_stand_in(connection: sqlite3.Connection) -> bool:
    try:
        sqlite3.Cursor(connection).execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error as error:  # any other is for the script's first query to meet
        return getattr(error, "sqlite_errorname", None) in CANNOT_MAKE_A_FILE + CANNOT_FILL_A_FILE
    return False


def in_place(path: str) -> str | None:
    """A URI for a large file that holds all its rows. It takes no lock, so a writer can tear it."""
    from urllib.parse import quote

    path = os.path.realpath(path)
    files = state(path)
    if "-wal" in files or os.path.getsize(path) <= LARGE_BYTES:
        return None
    unlocked.setdefault(path, files[""])
    return f"file:{quote(os.fsencode(path))}?mode=ro&immutable=1"


def copy_of(path: str) -> str | None:
    """A URI that gives all its rows and takes no write. None if the file changed meanwhile."""
    from urllib.parse import quote

    path = os.path.realpath(path)
    files = state(path)
    folder = os.path.join(temp_folder(), "-".join(["sqlite", *files.values()]))
    if not os.path.isdir(folder):
        copy_if_unchanged(path, files, folder)
    return f"file:{quote(os.fsencode(folder))}/copy?mode=ro" if os.path.isdir(folder) else None


def state(path: str) -> dict[str, str]:
    """A mark of the version of each of its files that has content, by the name's ending."""
    marks = {}
    for ending in ("", "-wal"):
        try:
            found = os.stat(path + ending)
        except FileNotFoundError:
            continue
        if found.st_size:
            # SQLite under root gives a -wal its owner again on opening it, which moves its ctime.
            changed = found.st_mtime_ns if ending else found.st_ctime_ns
            marks[ending] = f"{found.st_ino:x}.{found.st_size:x}.{changed:x}"
    return marks


def copy_if_unchanged(path: str, files: dict[str, str], folder: str) -> None:
    import shutil

    draft = f"{folder}.{os.urandom(8).hex()}"
    os.mkdir(draft)
    try:
        for ending in files:
            shutil.copyfile(path + ending, f"{draft}/copy{ending}")
        if state(path) == files:
            os.rename(draft, folder)
    except OSError:
        # No fault if a writer took its -wal away, or another command made the copy first.
        if state(path) == files and not os.path.isdir(folder):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
