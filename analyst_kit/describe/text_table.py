"""Reads a text file: its lines as they stand, and the table that they hold."""

import csv
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import grid, secret, text
from .doubts import FileDoubts
from .grid import Row, TableTop
from .text_layout import find_separator, find_top
from .values import masked, masked_name
from .wording import (
    LONGEST_HEADER,
    LONGEST_ROW,
    OUTLINE_ROWS,
    Signature,
    SpareLine,
    Unreadable,
    counted,
    cut,
    describe_deadline,
)

FIRST_LINES = 5
LAST_LINES = 2
SURE_TABLES = (".csv", ".tsv", ".tab", ".psv", ".gz", ".bz2", ".xz")


def describe(path: Path, scratch: Path) -> Iterator[str]:
    from .text_profile import TextProfile  # it needs Arrow, which an outline does without

    deadline = describe_deadline()
    lines = text.start_of(path).lines
    whole = text.summarize(path)
    yield f"text, {whole.encoding}, {counted(whole.lines, 'line')}"
    separator = find_separator(lines)
    top = find_top(lines, separator)
    found = top and TextProfile(path, separator, top, deadline)
    yield from found.row_lines() if found else []
    numbers = line_numbers_to_show(lines, top)
    for number in numbers:
        line = text.escape_bad_bytes(lines[number - 1])
        yield f"{number}: {cut(line, length_limit(number, top))}"
    # A total or a footnote would be here. The first piece of `end` may be part of a line.
    last = whole.end.removesuffix("\n").rsplit("\n", LAST_LINES)[1:]
    for number, line in enumerate(last, whole.lines - len(last) + 1):
        if number > numbers[-1]:
            yield f"{number}: {cut(text.escape_bad_bytes(line), LONGEST_ROW)}"
    yield from found.column_lines() if found else []


def outline(path: Path, scratch: Path) -> Iterator[str | Signature]:
    """Yield a text table's first lines, less whatever in them may be a secret."""
    encoding, lines = text.start_of(path)
    if not (layout := layout_to_offer(path, lines)):
        return
    separator, top = layout
    yield top.signature()
    yield Signature([separator, encoding.startswith(("utf-16", "utf-32"))])
    if encoding != "utf-8":
        yield f"encoding: {encoding}"
    is_withheld = top.has_secret_in_unknown_column(path.name)
    if is_withheld:
        numbers = [top.header.number] if top.has_harmless_header(path.name) else []
        shown = {number: lines[number - 1] for number in numbers}
    else:
        shown = lines_without_secrets(lines, separator, top, path.name)
    last_needed = [top.header, *top.data[:1]][-1].number
    for before, (number, line) in zip([0, *shown], shown.items(), strict=False):
        place = "" if number == before + 1 else f"line {number}: "
        is_header = number == top.header.number and not top.may_be_headless
        safe = masked_name(line) if is_header else masked(line)
        said = place + text.quoted_line(safe, length_limit(number, top))
        yield SpareLine(said) if number > last_needed else said
    if is_withheld:
        yield secret.WITHHELD


def profile(path: Path, scratch: Path) -> Iterator[str | FileDoubts]:
    from .text_profile import TextProfile

    if layout := layout_to_offer(path, text.start_of(path).lines):
        found = TextProfile(path, *layout)
        count, *details = [*found.row_lines(), *found.column_lines()]
        if doubts := found.doubts():
            yield doubts
        yield f"profile: {count}"
        yield from (f"  {line}" for line in details)


def doubts_of(name: str | os.PathLike[str]) -> FileDoubts | None:
    """Return a file's doubts, whatever its extension, or None if it is not a text table."""
    from .text_profile import TextProfile

    path = Path(name)
    with suppress(Unreadable, UnicodeError):
        lines = text.start_of(path).lines
        separator = find_separator(lines)
        if top := find_top(lines, separator):
            return TextProfile(path, separator, top).doubts()
    return None


def layout_to_offer(path: Path, lines: list[str]) -> tuple[str, TableTop] | None:
    """Return the file's separator and top rows, or None if the catalogue should show nothing.

    A file with an extension such as .txt is shown only if it is clearly a table.
    """
    separator = find_separator(lines)
    if not (top := find_top(lines, separator)):
        return None
    if path.suffix.lower() in SURE_TABLES:
        return separator, top
    # Two columns with a secret may be a list of credentials, with no header.
    may_be_a_login = len(top.header.cells) <= 2 and top.has_secret(path.name)
    return (separator, top) if is_plainly_a_table(top) and not may_be_a_login else None


def lines_without_secrets(
    lines: list[str], separator: str, top: TableTop, title: str
) -> dict[int, str]:
    """Return the lines to show, by line number, with any secret cells replaced by a marker."""
    numbers = line_numbers_to_show(lines, top)
    if not top.has_secret(title):
        return {number: lines[number - 1] for number in numbers}
    rows = [row for row in (*top.subheadings, *top.data) if row.number in numbers]
    above = {number: lines[number - 1] for number in numbers if number <= top.header.number}
    return above | {row.number: as_line(row, separator) for row in top.without_secrets(rows)}


def as_line(row: Row, separator: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=separator, lineterminator="\n").writerow(row.cells)
    return line.getvalue().removesuffix("\n")


def is_plainly_a_table(top: TableTop) -> bool:
    """Return whether the text has short column names over regular rows.

    Prose and settings can have a comma on every line too, but not under such names.
    """
    names = grid.cell_texts(top.header)
    are_bare = all(len(name.split()) <= 4 and not {*name} & {*":=<"} for name in names)
    alike = [row for row in top.data if len(row.cells) >= len(names)]
    has_figures = any(map(grid.has_figures, alike))
    is_regular = len(names) > 1 and 2 * len(alike) > len(top.data)
    return are_bare and is_regular and (has_figures or len(names) > 2 or len(alike) > 2)


def line_numbers_to_show(lines: list[str], top: TableTop | None) -> list[int]:
    """Return the numbers of the first lines, the header and the first rows of data."""
    numbers = set(range(1, min(FIRST_LINES, len(lines)) + 1))
    if top:
        numbers |= {row.number for row in [top.header, *top.data[:OUTLINE_ROWS]]}
    return sorted(numbers)


def length_limit(number: int, top: TableTop | None) -> int:
    """Return how many characters of this line to show. The header gets more than other lines."""
    return LONGEST_HEADER if top and number == top.header.number else LONGEST_ROW
