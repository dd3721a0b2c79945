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
MOST_NAMES_AT_THE_TOP = 50_000  # where a crowd of exports must not hide the main tables
MOST_NAMES_IN_A_FOLDER = 20_000
NAMES_KEPT_FOR_A_FOLDER = 10  # so that a crowded one does not hide its neighbours
TICK_NS = 20_000_000  # changes that are closer in time than this may get the same ctime
RESULTS = "out"
NOTES = "analyst.md"


class Inputs(NamedTuple):
    """Nearest the top first."""

    folders: dict[str, os.stat_result]
    files: dict[str, os.stat_result]
    is_all: bool

    def listed(self) -> list[str]:
        """The rows in a -wal are told under its database."""
        return [path for path in self.files if not is_beside_a_database(path, "-wal", self.files)]

    def stamps(self) -> dict[str, int]:
        found = chain(self.folders.items(), self.files.items())
        return {path: status.st_ctime_ns for path, status in found}


def settled_inputs(hidden_paths: list[str]) -> Inputs:
    """Taken late enough that any later change moves a stamp."""
    started = time.time_ns()
    inputs = find_inputs(hidden_paths)
    if any(started - TICK_NS < stamp <= time.time_ns() for stamp in inputs.stamps().values()):
        time.sleep(TICK_NS / 1e9)
        return find_inputs(hidden_paths)
    return inputs


def find_inputs(hidden_paths: list[str]) -> Inputs:
    # By identity, since any of them may be a link.
    hidden = {identity(os.stat(path)) for path in (*hidden_paths, RESULTS) if is_there(path)}
    folders: dict[str, os.stat_result] = {}
    files: dict[str, os.stat_result] = {}
    queue = [("", os.stat("."))]
    names_left = MOST_NAMES
    is_all = True
    for place, (folder, folder_status) in enumerate(islice(queue, MOST_FOLDERS)):  # it grows
        folders[folder or "./"] = folder_status
        waiting = min(len(queue), MOST_FOLDERS) - place - 1
        share = max(names_left - waiting * NAMES_KEPT_FOR_A_FOLDER, NAMES_KEPT_FOR_A_FOLDER)
        most = min(share, MOST_NAMES_IN_A_FOLDER) if folder else MOST_NAMES_AT_THE_TOP
        names = names_in(folder, most + 1)
        is_all &= len(names) <= most
        names_left -= len(names)
        for path, status in visible(folder, sorted(names[:most]), hidden):
            if stat.S_ISDIR(status.st_mode):
                queue.append((f"{path}/", status))
            elif stat.S_ISREG(status.st_mode) and not is_beside_a_database(path, "-shm", files):
                files[path] = status
    return Inputs(folders, files, is_all and len(queue) <= MOST_FOLDERS)


def is_beside_a_database(path: str, ending: str, files: Container[str]) -> bool:
    """SQLite's -shm holds no data, and changes whenever anybody reads."""
    return path.endswith(ending) and path.removesuffix(ending) in files


def is_there(path: str) -> bool:
    """A file that is named like the folder of results is an input."""
    return os.path.isdir(path) if path == RESULTS else os.path.exists(path)


def names_in(folder: str, most: int) -> list[str]:
    with suppress(OSError), os.scandir(folder or ".") as entries:
        return [entry.name for entry in islice(entries, most)]
    return []


def visible(
    folder: str, names: list[str], hidden: set[tuple[int, int]]
) -> list[tuple[str, os.stat_result]]:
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
    """By its mode too, since root reads through any, and its confined commands do not."""
    needed = os.R_OK | os.X_OK if stat.S_ISDIR(status.st_mode) else os.R_OK
    if not os.access(path, needed):
        return False
    if status.st_uid == os.getuid():
        needed <<= 6
    elif status.st_gid in (os.getgid(), *os.getgroups()):
        needed <<= 3
    return status.st_mode & needed == needed
