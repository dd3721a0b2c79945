"""Copies a SQLite database with its write-ahead log, for a script or the `describe` command.

To read a database in WAL mode, SQLite must make a -shm file beside it. Beside a copy, it can.
"""

from __future__ import annotations

import os


def read_only_uri(path: str) -> str:
    from urllib.parse import quote

    return f"file:{quote(os.fsencode(path))}?mode=ro"


def snapshot_uri(path: str, parent: str) -> str | None:
    """Copy a database and its -wal to a folder in `parent`, and return the copy's read-only URI.

    An earlier copy of the same version is reused. Returns None if the database changed meanwhile.
    """
    path = os.path.realpath(path)
    files = file_versions(path)
    folder = os.path.join(parent, "-".join(["sqlite", *files.values()]))
    if not os.path.isdir(folder):
        copy_if_unchanged(path, files, folder)
    return read_only_uri(f"{folder}/copy") if os.path.isdir(folder) else None


def file_versions(path: str) -> dict[str, str]:
    """Return a version string for the database, under "", and for its log, under "-wal".

    A file that is missing or empty is left out.
    """
    versions = {}
    for ending in ("", "-wal"):
        try:
            found = os.stat(path + ending)
        except FileNotFoundError:
            continue
        if found.st_size:
            # As root, SQLite chowns a -wal on opening it, which changes its ctime, so use the
            # mtime.
            changed = found.st_mtime_ns if ending else found.st_ctime_ns
            versions[ending] = f"{found.st_ino:x}.{found.st_size:x}.{changed:x}"
    return versions


def copy_if_unchanged(path: str, files: dict[str, str], folder: str) -> None:
    """Copy a database's files to a new `folder`, unless their versions stop matching `files`."""
    import shutil

    draft = f"{folder}.{os.urandom(8).hex()}"
    os.mkdir(draft)
    try:
        for ending in files:
            shutil.copyfile(path + ending, f"{draft}/copy{ending}")
        if file_versions(path) == files:
            os.rename(draft, folder)
    except OSError:
        # Not an error if a writer removed its -wal, or another command made the copy first.
        if file_versions(path) == files and not os.path.isdir(folder):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
