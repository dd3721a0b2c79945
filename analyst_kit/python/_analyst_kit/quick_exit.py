"""Skips Python's garbage collections at exit, when they would do nothing but free memory.

With pandas loaded, these collections take a sixth of a short script's time. But they also flush
unclosed files and run `__del__`, so they are skipped only if there is no sign of such work.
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
# The standard three, and a command's channel to the database helper.
INHERITED_DESCRIPTORS = ("0", "1", "2", os.environ.get("ANALYST_DATABASE_DESCRIPTOR"))
IN_MEMORY = (io.BytesIO, io.StringIO)
FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
GENERATOR = type(each for each in "")


def install() -> None:
    atexit.register(skip_collections_if_idle)  # the first to be registered is the last to run


def skip_collections_if_idle() -> None:
    """Call `gc.freeze` to skip the exit's collections, unless a file or finalizer needs them."""
    try:
        if not (has_descriptor_for_writing() or has_finalizer_with_work()):
            gc.freeze()
    except Exception:  # when in doubt, as where there is no /proc, exit as usual
        return


def has_descriptor_for_writing() -> bool:
    """Return whether a descriptor other than the inherited ones is open for writing.

    That is the only sign of a writer in native code, such as SQLite's, DuckDB's or Arrow's.
    """
    for name in os.listdir(DESCRIPTORS):
        path = f"{DESCRIPTORS}/{name}"
        # The listing's own descriptor has gone. A link's mode shows how its file was opened.
        is_extra = name not in INHERITED_DESCRIPTORS and os.path.lexists(path)
        if is_extra and os.lstat(path).st_mode & stat.S_IWUSR:
            return True
    return False


def has_finalizer_with_work() -> bool:
    """Return whether any live object has a `__del__` that may do more than free memory."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    return any(has_work(each) for each in objects if type(each) in kinds)


def has_work(finalizable: Any) -> bool:
    """Return whether finalizing this object may have an effect, such as flushing a file."""
    kind = type(finalizable)
    if kind in FILES:
        if finalizable.closed or is_standard_output(finalizable):
            return False
        return bool(finalizable.writable())
    if kind is GENERATOR:  # it may have stopped inside a `try` or a `with`
        return bool(finalizable.gi_frame and finalizable.gi_code.co_exceptiontable)
    return kind not in IN_MEMORY


def is_standard_output(file: object) -> bool:
    """Return whether `file` is a layer of stdout or stderr, which Python flushes by itself."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        if file in (stream, stream.buffer, getattr(stream.buffer, "raw", None)):
            return True
    return False
