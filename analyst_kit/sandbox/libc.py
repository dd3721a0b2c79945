"""The calls of Linux that Python lacks."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, function: str, *arguments: object) -> int:
    """Call a function of libc, and raise an `OSError` that begins with `name` if it fails."""
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*widened)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name} failed: {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", "prctl", option, value, 0, 0, 0)
