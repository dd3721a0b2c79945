"""How counts, lists and values are written, whatever the format."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SAMPLE_ROWS = 3
OUTLINE_ROWS = 2
MOST_LISTED = 100
LONGEST_VALUE = 80
LONGEST_ROW = 500
LONGEST_HEADER = 2200


class Header(NamedTuple):
    """Yielded among an outline's lines, and not shown: what the files of a series should share."""

    parts: Sequence[object]


class Unreadable(Exception):
    """A cause in our own words, which has nothing from the file or the machine."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def listed(items: Sequence[str]) -> str:
    left_out = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f", and {left_out:,} more" if left_out > 0 else "")


def typed_columns(columns: Sequence[tuple[str, str]]) -> str:
    """Names are quoted, so that a space at the end of one shows."""
    pairs = [f"{cut(name, 200)!r} {cut(kind, 600)}".rstrip() for name, kind in columns]
    return f"{counted(len(pairs), 'column')}: {listed(pairs)}"


def row(values: Iterable[object], most: int = LONGEST_ROW) -> str:
    return cut(" | ".join(cut(str(value), LONGEST_VALUE) for value in values), most)


def cause(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return cut(first_line.rstrip("."), 300) or type(error).__name__


def printable(text: str) -> str:
    """One line, in which a tab, a line break or a no-break space shows as its escape."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def quoted(name_or_line: str | bytes) -> str:
    """As a JSON string that can close no tag, and hides no character."""
    text = os.fsencode(name_or_line).decode(errors="backslashreplace")
    escaped = tagless(json.dumps(text, ensure_ascii=False))
    if escaped.isprintable():
        return escaped
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in escaped)


def tagless(text: str) -> str:
    return text.replace("<", "\\u003c")
