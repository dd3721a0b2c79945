"""Saves the result of a slow scan in `$TMPDIR`, so that a conversation's later commands skip it."""

from __future__ import annotations

import marshal  # built in, so a workspace's json.py cannot take its place
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

QUICK_BYTES = 5_000_000  # a scan of no more than this is not worth saving


def scan_once(
    paths: list[str],
    settings: object,
    scan: Callable[[], Result],
    keep_if: Callable[[Result], bool],
) -> Result:
    """Return the result of `scan`, or a saved one for the same versions of the files and settings.

    A result must be of built-in types, and is saved only if `keep_if` accepts it.
    """
    is_slow = all(map(os.path.isfile, paths)) and sum(map(os.path.getsize, paths)) > QUICK_BYTES
    if not (is_slow and (folder := os.environ.get("TMPDIR"))):
        return scan()
    key = ascii((settings, [file_version(path) for path in paths]))
    digest = hash(int.from_bytes(key.encode(), "big"))  # a string's own hash differs by process
    saved = os.path.join(folder, f".scan-{digest:x}")
    with suppress(OSError, EOFError, TypeError, ValueError), open(saved, "rb") as file:
        saved_key, saved_result = marshal.load(file)
        if saved_key == key:
            return cast(Result, saved_result)
    result = scan()
    if keep_if(result):
        with suppress(OSError), open(saved, "wb") as output:
            marshal.dump((key, cast(Any, result)), output)
    return result


def file_version(path: str) -> object:
    """Return a value that changes whenever the file does, for use in a cache key."""
    if not os.path.exists(path):  # in a file system that the script has registered with DuckDB
        return path
    found = os.stat(path)
    return os.path.abspath(path), found.st_ino, found.st_size, found.st_ctime_ns
