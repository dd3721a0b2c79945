"""Gets a text table's doubts from the catalogue's store, or else by profiling the file now."""

from __future__ import annotations

import io
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..places import KIT
from ..scans import scan_once

if TYPE_CHECKING:
    from describe.doubts import FileDoubts

DESCRIBE = "_analyst_describe"
MOST_IN_A_FOLDER = 40  # files profiled on the spot, so that a loop over thousands stays quick

profiled: Counter[str] = Counter()  # by folder


def from_describe(name: str) -> Any:
    """Import a module of `describe` under a private name, since a script may have its own."""
    if DESCRIBE not in sys.modules:
        package = ModuleType(DESCRIBE)
        package.__path__ = [os.path.join(KIT, "describe")]
        sys.modules[DESCRIBE] = package
    return import_module(f"{DESCRIBE}.{name}")


def doubts_of_file(path: str) -> FileDoubts | None:
    """Return the doubts of the file's current version, or None if they are unavailable."""
    if not os.path.isfile(path):  # a pipe can be read only once
        return None
    store = from_describe("doubts")
    stored: FileDoubts | None = store.stored_doubts(path)
    return stored or found_in_file(os.path.abspath(path), store.stored_name(os.stat(path)))


@cache
def found_in_file(path: str, version: str) -> FileDoubts | None:
    def profile() -> FileDoubts | None:
        return on_the_spot(os.path.dirname(path), lambda excerpts: excerpts.doubts_of_file(path))

    return scan_once([path], "doubts", profile, keep_if=covers_every_row)


def covers_every_row(doubts: FileDoubts | None) -> bool:
    return doubts is not None and "is_excerpt" not in doubts


def doubts_of_stream(stream: Any) -> FileDoubts | None:
    """Return the doubts of an open file's unread part, without moving the file's position."""
    try:
        if not (isinstance(stream, io.IOBase) and stream.seekable() and stream.readable()):
            return None
        is_at_start = stream.tell() == 0
    except (AttributeError, OSError, ValueError):  # it is closed, or is being iterated over
        return None
    if is_at_start and (path := path_of(stream)):
        return doubts_of_file(path)
    return on_the_spot("", lambda excerpts: excerpts.doubts_of_stream(stream))


def path_of(stream: Any) -> str:
    """Return the path of the file that the stream reads, or "" if there is none."""
    with suppress(AttributeError, OSError, TypeError, ValueError):
        if os.path.samestat(os.stat(stream.name), os.fstat(stream.fileno())):
            return os.fsdecode(stream.name)
    return ""


def on_the_spot(folder: str, profile: Callable[[Any], FileDoubts | None]) -> FileDoubts | None:
    """Call `profile` with the `describe.excerpts` module, and return the doubts that it finds.

    Return None instead once `MOST_IN_A_FOLDER` files of this folder have been profiled.
    """
    folder = re.sub(r"\d+", "", folder)  # folders that differ only in digits share one limit
    profiled[folder] += 1
    return profile(from_describe("excerpts")) if profiled[folder] <= MOST_IN_A_FOLDER else None


def is_doubtful(doubts: FileDoubts) -> bool:
    return bool(doubts["of_columns"] or doubts["of_rows"])
