"""Where a command may write."""

import errno
import os

REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS)


def temp_folder() -> str:
    return os.environ.get("TMPDIR") or "/tmp"


def is_input(path: str) -> bool:
    """Whether it is a file in a folder that cannot be written.

    Behind Landlock only a try tells. It is not the file that is tried, since closing that would
    drop the locks which this process holds on it.
    """
    if not os.path.isfile(path):
        return False
    trial = os.path.join(os.path.dirname(os.path.realpath(path)), f".{os.urandom(8).hex()}")
    try:
        os.close(os.open(trial, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    except OSError as error:
        return error.errno in REFUSALS
    os.unlink(trial)
    return False
