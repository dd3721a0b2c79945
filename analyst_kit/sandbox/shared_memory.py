"""Removes what a killed script left in /dev/shm, which a Landlock sandbox shares with the machine.

Nothing says who made a file there. So a file goes only if it has the name that Python's libraries
give theirs, was made while the command ran, and is open in no process.
"""

import os

SHARED_MEMORY = "/dev/shm"  # multiprocessing keeps its locks there
LIBRARY_PREFIXES = ("sem.mp-", "sem.loky-", "psm_", "pym-", "__KMP_REGISTERED_LIB_")
CLOCK_TICK_SECONDS = 0.02  # a file's time can lag by this much


def remove_leftovers(since: float) -> None:
    """Remove the libraries' files that were made after the time `since` and are no longer open."""
    names = os.listdir(SHARED_MEMORY) if os.access(SHARED_MEMORY, os.R_OK) else []
    for name in names:
        if name.startswith(LIBRARY_PREFIXES):
            try:
                remove_if_unused(f"{SHARED_MEMORY}/{name}", since)
            except OSError:  # it is in use, is another user's, or has just gone
                continue


def remove_if_unused(path: str, since: float) -> None:
    import fcntl  # here, since most commands leave nothing

    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if status.st_uid == os.getuid() and status.st_ctime > since - CLOCK_TICK_SECONDS:
            # The kernel gives a write lease only on a file that nobody else has open or mapped.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(path)
    finally:
        os.close(descriptor)
