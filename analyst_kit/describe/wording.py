"""Formats counts, lists and values, in the same way for every file format."""

import json
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SAMPLE_ROWS = 3
OUTLINE_ROWS = 2
MOST_LISTED = 100
LONGEST_VALUE = 80
LONGEST_ROW = 500
LONGEST_HEADER = 2200
SECONDS_TO_PROFILE = 30  # of the 90 that `describe` has for a file


class Signature(NamedTuple):
    """The layout of a file, such as its column names, which the files of a series should share.

    A reader yields it among an outline's lines. It is compared, and never shown.
    """

    parts: Sequence[object]


class SpareLine(str):
    """An optional last line of an outline. When room is short, profiles take priority over it."""


class Unreadable(Exception):
    """A file cannot be read. The message is the kit's own, and quotes nothing from the file."""


def describe_deadline() -> float:
    """Return the monotonic time at which `describe` must stop profiling a file's rows."""
    return time.monotonic() + SECONDS_TO_PROFILE


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def cut(text: str, most: int) -> str:
    """Shorten text to `most` characters, and add an ellipsis if any were dropped."""
    return text if len(text) <= most else f"{text[:most]}…"


def comma_list(items: Sequence[str]) -> str:
    """Join the first items with commas, and say how many more there are."""
    left_out = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f", and {left_out:,} more" if left_out > 0 else "")


def typed_columns(columns: Sequence[tuple[str, str]]) -> str:
    """Count the columns, and list each name with its type. Quotes show any space round a name."""
    pairs = [f"{cut(name, 200)!r} {cut(kind, 600)}".rstrip() for name, kind in columns]
    return f"{counted(len(pairs), 'column')}: {comma_list(pairs)}"


def format_row(values: Iterable[object], most: int = LONGEST_ROW) -> str:
    return cut(" | ".join(cut(str(value), LONGEST_VALUE) for value in values), most)


def cause(error: BaseException) -> str:
    """Return the first line of an error's message, shortened, or else the name of its class."""
    first_line = str(error).strip().partition("\n")[0]
    return cut(first_line.rstrip("."), 300) or type(error).__name__


def printable(text: str) -> str:
    """Escape each character that would not show, such as a tab, a newline or a no-break space."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def quoted(name_or_line: str | bytes) -> str:
    """Quote text as a JSON string, escaping `<`, invisible characters and invalid bytes."""
    text = os.fsencode(name_or_line).decode(errors="backslashreplace")
    escaped = tagless(json.dumps(text, ensure_ascii=False))
    if escaped.isprintable():
        return escaped
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in escaped)


def tagless(text: str) -> str:
    """Escape each `<`, so that text from a file cannot close a tag in the prompt."""
    return text.replace("<", "\\u003c")
