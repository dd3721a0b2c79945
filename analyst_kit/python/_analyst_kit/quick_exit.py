"""Spares a script the last garbage collections, when they would do nothing but free memory.

With pandas loaded they take a sixth of a short script's time. They also write out the files that
were never closed and run `__del__`, so any sign of such work leaves the exit as it is.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DESCRIPTORS = "/proc/self/fd"
STANDARD_DESCRIPTORS = ("0", "1", "2")
IN_MEMORY = (io.BytesIO, io.StringIO)
FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
GENERATOR = type(each for each in "")


def install() -> None:
    atexit.register(skip_collections_if_idle)  # the first to be registered is the last to run


def skip_collections_if_idle() -> None:
    try:
        if not (has_descriptor_for_writing() or has_finalizer_with_work()):
            gc.freeze()
    except Exception:  # it cannot be told, as where there is no /proc
        return


def has_descriptor_for_writing() -> bool:
    """The only sign of a native writer, such as SQLite's, DuckDB's or Arrow's."""
    for name in os.listdir(DESCRIPTORS):
        path = f"{DESCRIPTORS}/{name}"
        # The listing's own descriptor has gone. A link's mode is the one it was opened with.
        is_extra = name not in STANDARD_DESCRIPTORS and os.path.lexists(path)
        if is_extra and os.lstat(path).st_mode & stat.S_IWUSR:
            return True
    return False


def has_finalizer_with_work() -> bool:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    return any(has_work(each) for each in objects if type(each) in kinds)


def has_work(finalizable: Any) -> bool:
    kind = type(finalizable)
    if kind in FILES:
        if finalizable.closed or is_standard_output(finalizable):
            return False
        return bool(finalizable.writable())
    if kind is GENERATOR:  # it may have stopped inside a `try` or a `with`
        return bool(finalizable.gi_frame and finalizable.gi_code.co_exceptiontable)
    return kind not in IN_MEMORY


def is_standard_output(file: object) -> bool:
    """Python flushes those itself."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        if file in (stream, stream.buffer, getattr(stream.buffer, "raw", None)):
            return True
    return False
