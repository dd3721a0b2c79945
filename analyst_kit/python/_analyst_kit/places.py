"""Tells where the kit is, and where a command may write."""

import errno
import os

KIT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS)


def temp_folder() -> str:
    return os.environ.get("TMPDIR") or "/tmp"


def is_read_only_input(path: str) -> bool:
    """Return whether `path` is a file in a folder that this command cannot write to.

    Under Landlock only an attempt can tell, so this creates and removes a file in the folder. It
    never opens `path`, since closing any descriptor of a file drops this process's locks on it.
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
