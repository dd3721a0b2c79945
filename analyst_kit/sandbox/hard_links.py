"""Finds results that are hard links to files which a command may not change.

A command cannot make such a link, but an operator or a release with no sandbox can. A write to the
result would then change the other file too, which may be an input.
"""

import os
import stat
import sys

from .policy import Policy
from .walk import entries_in

COPY_LINKS = os.path.join(os.path.dirname(__file__), "copy_links.py")
Inode = tuple[int, int]


def separating_first(policy: Policy, command: list[str]) -> list[str]:
    """Return the command, with a step before it that copies such results, if there are any."""
    inodes = [str(inode) for _, inode in shared_with_outsiders(policy)]
    if not inodes:
        return command
    return [sys.executable, "-IS", COPY_LINKS, *policy.results, ",".join(inodes), *command]


def shared_with_outsiders(policy: Policy) -> list[Inode]:
    """Return the results' inodes that have more names than the writable folders hold."""
    names_elsewhere = {
        (status.st_dev, status.st_ino): status.st_nlink
        for folder in policy.results
        for _, status in entries_in(folder)
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1
    }
    for folder in policy.write if names_elsewhere else ():
        for _, status in entries_in(folder):
            if (inode := (status.st_dev, status.st_ino)) in names_elsewhere:
                names_elsewhere[inode] -= 1
    return [inode for inode, count in names_elsewhere.items() if count > 0]
