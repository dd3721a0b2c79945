"""Checks a small file's bytes, to tell whether DuckDB reads it correctly with no added options."""

from __future__ import annotations

import os
import re

from .columns import SAMPLED_ROWS

SMALL_BYTES = 4 << 20
COMPRESSED = (".gz", ".zst")
SEPARATORS = (b",", b";", b"\t", b"|")
LONG_INTEGER = re.compile(rb"\d{19}")
TWO_YEARS = re.compile(rb"(19|20)\d\d\W+(19|20)\d\d")


def needs_no_help(kind: str, path: str) -> bool:
    """Return whether the file fits in DuckDB's sample, and has nothing that misleads DuckDB."""
    is_plain = os.path.isfile(path) and not path.lower().endswith(COMPRESSED)
    if not is_plain or os.path.getsize(path) > SMALL_BYTES:
        return False
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:  # DuckDB will report the error itself
        return True
    lines = max(data.count(b"\n"), data.count(b"\r"))
    if kind == "json":
        return lines + data.count(b",") < SAMPLED_ROWS and not LONG_INTEGER.search(data)
    return lines < SAMPLED_ROWS and b"'" not in data and is_regular_table(data)


def is_regular_table(data: bytes) -> bool:
    """Return whether all rows have one width, with no `#` and no years in the header."""
    header = data.partition(b"\n")[0]
    if b"#" in data or TWO_YEARS.search(header):
        return False
    separator = max(SEPARATORS, key=header.count)
    outside_quotes = b"".join(data.strip(b"\r\n").split(b'"')[::2])
    others = bytes(set(range(256)) - set(separator + b"\n"))
    return len(set(outside_quotes.translate(None, others).split(b"\n"))) == 1
