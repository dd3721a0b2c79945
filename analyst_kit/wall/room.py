"""A command may take half of a disk's free space, so that one which never stops fills none."""

import os
import resource
import time

SMALLEST_LIMIT = 1 << 20  # on a full disk, a command can still say so
LARGEST_LIMIT = 1 << 62
OVERRUN = "The command was stopped, because its files took half of the disk's free space.\n"


class Room:
    def __init__(self, folders: list[str]) -> None:
        self._began = time.time() - 1  # a file system's clock may be coarse
        self._look_below = {folder: [each / 2 for each in free_in(folder)] for folder in folders}

    def limit_each_file(self) -> None:
        """One file can grow faster than `is_overrun` is asked."""
        halves = [size for size, _ in self._look_below.values()]
        earlier, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        limit = int(max(min([*halves, LARGEST_LIMIT]), SMALLEST_LIMIT))
        if earlier == resource.RLIM_INFINITY or earlier > limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the signal for that would dump one

    def is_overrun(self) -> bool:
        """Its files are counted only as space runs short, which may be another's doing."""
        for folder, marks in self._look_below.items():
            for kind, left in enumerate(free_in(folder)):
                if left < marks[kind]:
                    marks[kind] = left * 0.9
                    if self._taken_beside(folder)[kind] > left:
                        return True
        return False

    def _taken_beside(self, folder: str) -> tuple[int, int]:
        """The bytes and the files that are new on its disk, in all of the command's folders."""
        disk = os.stat(folder).st_dev
        found = (status for top in self._look_below for status in statuses_in(top))
        new = [each for each in found if each.st_dev == disk and each.st_ctime >= self._began]
        return sum(each.st_blocks * 512 for each in new), len(new)


def free_in(folder: str) -> tuple[float, float]:
    """Bytes, and files."""
    try:
        disk = os.statvfs(folder)
    except OSError:  # a client has deleted it
        return float("inf"), float("inf")
    return disk.f_bavail * disk.f_frsize, disk.f_favail


def statuses_in(top: str) -> list[os.stat_result]:
    statuses = []
    folders = [top]
    while folders:
        try:
            for entry in os.scandir(folders.pop()):
                statuses.append(entry.stat(follow_symlinks=False))
                folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except OSError:  # files come and go under us
            continue
    return statuses
