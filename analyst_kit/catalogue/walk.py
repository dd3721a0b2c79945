"""Finds the inputs: the regular files that a command may read, less results and notes."""

import os
import stat
import time
from collections.abc import Container
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

MOST_FOLDERS = 5000
MOST_NAMES = 100_000
MOST_NAMES_AT_THE_TOP = 50_000  # higher, so that many exports cannot hide the main tables
MOST_NAMES_IN_A_FOLDER = 20_000
NAMES_KEPT_FOR_A_FOLDER = 10  # reserved for each queued folder, so that none is crowded out
TICK_NS = 20_000_000  # changes that are closer in time than this may get the same ctime
RESULTS = "out"
NOTES = "analyst.md"


class Inputs(NamedTuple):
    """The folders and files that the walk found, nearest the top first.

    `is_complete` is false if a limit on the walk left some out.
    """

    folders: dict[str, os.stat_result]
    files: dict[str, os.stat_result]
    is_complete: bool

    def paths_to_list(self) -> list[str]:
        """Return the files' paths, less SQLite's -wal files, which count with their database."""
        return [path for path in self.files if not is_beside_a_database(path, "-wal", self.files)]

    def stamps(self) -> dict[str, int]:
        """Return the ctime of each folder, then of each file, for the server to detect changes."""
        found = chain(self.folders.items(), self.files.items())
        return {path: status.st_ctime_ns for path, status in found}


def settled_inputs(hidden_paths: list[str]) -> Inputs:
    """Find the inputs, and find them again after a pause if any has only just changed.

    Two changes within one tick of the clock get the same ctime, so the second would be missed.
    """
    started = time.time_ns()
    inputs = find_inputs(hidden_paths)
    if any(started - TICK_NS < stamp <= time.time_ns() for stamp in inputs.stamps().values()):
        time.sleep(TICK_NS / 1e9)
        return find_inputs(hidden_paths)
    return inputs


def find_inputs(hidden_paths: list[str]) -> Inputs:
    """Walk the current folder breadth first, within the limits on folders and names."""
    # Compared by inode, since a hidden path may be a link.
    hidden = {identity(os.stat(path)) for path in (*hidden_paths, RESULTS) if needs_hiding(path)}
    folders: dict[str, os.stat_result] = {}
    files: dict[str, os.stat_result] = {}
    queue = [("", os.stat("."))]
    names_left = MOST_NAMES
    is_complete = True
    for place, (folder, folder_status) in enumerate(islice(queue, MOST_FOLDERS)):  # queue grows
        folders[folder or "./"] = folder_status
        waiting = min(len(queue), MOST_FOLDERS) - place - 1
        share = max(names_left - waiting * NAMES_KEPT_FOR_A_FOLDER, NAMES_KEPT_FOR_A_FOLDER)
        most = min(share, MOST_NAMES_IN_A_FOLDER) if folder else MOST_NAMES_AT_THE_TOP
        names = names_in(folder, most + 1)
        is_complete &= len(names) <= most
        names_left -= len(names)
        for path, status in visible_entries(folder, sorted(names[:most]), hidden):
            if stat.S_ISDIR(status.st_mode):
                queue.append((f"{path}/", status))
            # SQLite's -shm file holds no data, and changes whenever anybody reads the database.
            elif stat.S_ISREG(status.st_mode) and not is_beside_a_database(path, "-shm", files):
                files[path] = status
    return Inputs(folders, files, is_complete and len(queue) <= MOST_FOLDERS)


def is_beside_a_database(path: str, ending: str, files: Container[str]) -> bool:
    """Return whether `path` is the name of one of `files` plus `ending`, such as `a.db-wal`."""
    return path.endswith(ending) and path.removesuffix(ending) in files


def needs_hiding(path: str) -> bool:
    """Return whether a path to be hidden exists. `out` is hidden only if it is a folder."""
    return os.path.isdir(path) if path == RESULTS else os.path.exists(path)


def names_in(folder: str, most: int) -> list[str]:
    """List up to `most` names in a folder, or none if the folder cannot be read."""
    with suppress(OSError), os.scandir(folder or ".") as entries:
        return [entry.name for entry in islice(entries, most)]
    return []


def visible_entries(
    folder: str, names: list[str], hidden: set[tuple[int, int]]
) -> list[tuple[str, os.stat_result]]:
    """Return each name's path and status, less dotted, hidden and unreadable files and notes."""
    found = []
    for name in names:
        path = folder + name
        if name.startswith(".") or path.lower() == NOTES:
            continue
        with suppress(OSError):
            status = os.lstat(path)
            if identity(status) not in hidden and may_read(path, status):
                found.append((path, status))
    return found


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def may_read(path: str, status: os.stat_result) -> bool:
    """Return whether a sandboxed command could read the file, or list and enter the folder.

    The mode bits are checked too: `os.access` lets root read anything, and the sandbox does not.
    """
    needed = os.R_OK | os.X_OK if stat.S_ISDIR(status.st_mode) else os.R_OK
    if not os.access(path, needed):
        return False
    if status.st_uid == os.getuid():
        needed <<= 6
    elif status.st_gid in (os.getgid(), *os.getgroups()):
        needed <<= 3
    return status.st_mode & needed == needed
