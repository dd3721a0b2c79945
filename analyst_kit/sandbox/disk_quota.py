"""A command may take half of a disk's free space, so that one which never stops fills none."""

import os
import resource
import time

from .walk import entries_in

SMALLEST_LIMIT = 1 << 20  # on a full disk, a command can still say so
LARGEST_LIMIT = 1 << 62
OVERRUN = "The command was stopped, because its files took half of the disk's free space.\n"


class DiskQuota:
    """Tells when a command has taken half of the free space of a disk that it may write on."""

    def __init__(self, folders: list[str]) -> None:
        self._began = time.time() - 1  # a file system's clock may be coarse
        self._recount_thresholds = {
            folder: [each / 2 for each in free_in(folder)] for folder in folders
        }

    def limit_each_file(self) -> None:
        """Limit the size of any one file, which can grow faster than `is_overrun` is polled."""
        halves = [size for size, _ in self._recount_thresholds.values()]
        earlier, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        limit = int(max(min([*halves, LARGEST_LIMIT]), SMALLEST_LIMIT))
        if earlier == resource.RLIM_INFINITY or earlier > limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the signal for that would dump one

    def is_overrun(self) -> bool:
        """Return whether the command's new files take more space or inodes than a disk has left.

        They are counted only as space runs short, which may be another program's doing.
        """
        for folder, thresholds in self._recount_thresholds.items():
            for kind, left in enumerate(free_in(folder)):
                if left < thresholds[kind]:
                    thresholds[kind] = left * 0.9
                    if self._usage_on_disk_of(folder)[kind] > left:
                        return True
        return False

    def _usage_on_disk_of(self, folder: str) -> tuple[int, int]:
        """Return the bytes and the number of the command's new files on the folder's disk."""
        disk = os.stat(folder).st_dev
        found = (status for top in self._recount_thresholds for _, status in entries_in(top))
        new = {  # by inode, since hard links share their blocks
            each.st_ino: each.st_blocks * 512
            for each in found
            if each.st_dev == disk and each.st_ctime >= self._began
        }
        return sum(new.values()), len(new)


def free_in(folder: str) -> tuple[float, float]:
    """Return the free bytes and the free inodes of the folder's disk."""
    try:
        disk = os.statvfs(folder)
    except OSError:  # a client has deleted it
        return float("inf"), float("inf")
    return disk.f_bavail * disk.f_frsize, disk.f_favail
