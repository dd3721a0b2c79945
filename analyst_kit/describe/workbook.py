"""Reads a workbook: each sheet's size, header, first rows, cautions and profile."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from math import inf
from pathlib import Path
from typing import NamedTuple

from . import grid, secret, text, text_table
from .doubts import FileDoubts
from .grid import Row, TableTop
from .sheets import Book, Sheet, plain_value
from .values import masked, masked_name
from .wording import (
    LONGEST_HEADER,
    LONGEST_ROW,
    OUTLINE_ROWS,
    Signature,
    comma_list,
    counted,
    describe_deadline,
    format_row,
)
from .xlsx_cautions import column_letters

FIRST_ROWS = 6
OUTLINE_TITLES = 2
REALLY_TEXT = "not a workbook: it is text with the extension .xls"
NOT_LOOKED_FOR = (
    "not looked for in this format: hidden rows and columns, error cells, formulas with no value"
    " and percentages"
)


class SheetContents(NamedTuple):
    """What one pass over a sheet found: its extent, and its first and last rows."""

    heading: str
    top: TableTop
    last: Row
    margin: int  # the first column that is in use

    def format_line(self, shown: Row, mask: Callable[[str], str] = str) -> str:
        """Format a row with its number, from the margin on. `mask` is applied to each cell."""
        most = LONGEST_HEADER if shown is self.top.header else LONGEST_ROW
        cells = format_row((mask(format_cell(cell)) for cell in shown.cells[self.margin :]), most)
        return f"{shown.number}: {cells.rstrip(' |')}"


def describe(path: Path, scratch: Path) -> Iterator[str]:
    if is_text_named_xls(path):
        yield text_file_notice(path)
        yield from text_table.describe(path, scratch)
        return
    from .sheet_profile import profile_lines  # it needs Arrow, which an outline does without

    deadline = describe_deadline()
    with Book(path) as book:
        yield summary(book)
        for sheet in book.sheets():
            contents = read_sheet(sheet)
            yield from sheet_heading(sheet, contents)
            if contents:
                yield from (f"  {line}" for line in first_and_last_rows(contents))
        for sheet in book.sheets():
            if sheet.is_countable:
                yield from profile_lines(sheet, path.name, deadline)


def outline(path: Path, scratch: Path) -> Iterator[str | Signature]:
    """Yield each sheet's size, cautions and header, and then the sheets' first rows.

    The headers come first because the end of an outline may not fit.
    """
    if is_text_named_xls(path):
        yield text_file_notice(path)
        yield from text_table.outline(path, scratch)
        return
    later = []
    with Book(path) as book:
        yield summary(book)
        for sheet in book.sheets():
            contents = read_sheet(sheet)
            yield from sheet_heading(sheet, contents)
            if not contents:
                continue
            top = contents.top
            title = f"{path.name} {sheet.name}"
            is_withheld = top.has_secret_in_unknown_column(title)
            yield top.signature()
            if not is_withheld or top.has_harmless_header(title):
                mask = masked if top.may_be_headless else masked_name
                yield f"  row {contents.format_line(top.header, mask)}"
            if is_withheld:
                yield f"  {secret.WITHHELD}"
            else:
                lines = [contents.format_line(each, masked) for each in rows_to_offer(top)]
                later += [f"{sheet.name!r} row {line}" for line in lines]
    yield from later


def profile(path: Path, scratch: Path) -> Iterator[str | FileDoubts]:
    from .sheet_profile import profile_lines

    if is_text_named_xls(path):
        yield from text_table.profile(path, scratch)
        return
    with Book(path) as book:
        for sheet in book.sheets():
            yield from profile_lines(sheet, path.name, inf)


def rows_to_offer(top: TableTop) -> list[Row]:
    """Return a sheet's first titles and rows, with a marker in each cell that may be a secret."""
    below = [*top.subheadings[:1], *top.data[:OUTLINE_ROWS]]
    return [*top.titles[:OUTLINE_TITLES], *top.without_secrets(below)]


def is_text_named_xls(path: Path) -> bool:
    """Return whether an .xls file is really text, as banks and web pages export it.

    Text under another workbook extension is more likely damage, and is reported as such.
    """
    if path.suffix.lower() != ".xls":
        return False
    with text.open_text(path) as file:
        return "\0" not in file.read(text.START_CHARACTERS)


def text_file_notice(path: Path) -> str:
    is_markup = text.start_of(path).lines[0].lstrip().startswith("<")
    return REALLY_TEXT + (", in HTML or XML" if is_markup else "")


def summary(book: Book) -> str:
    names = comma_list([repr(name) for name in book.names])
    limit = "" if book.has_cautions else f" ({NOT_LOOKED_FOR})"
    return f"workbook, {counted(len(book.names), 'sheet')}: {names}{limit}"


def sheet_heading(sheet: Sheet, contents: SheetContents | None) -> Iterator[str]:
    hidden = " (hidden)" if sheet.is_hidden else ""
    yield f"sheet {sheet.name!r}{hidden}: {contents.heading if contents else 'empty'}"
    if sheet.cautions:
        yield f"  caution: {'; '.join(sheet.cautions)}"


def read_sheet(sheet: Sheet) -> SheetContents | None:
    """Find a sheet's header and its extent, and count its rows. Return None if it is empty."""
    first = list(islice(sheet.rows, grid.ROWS_SEARCHED))
    if not first:
        return None
    top = grid.find_top(first)
    count = -len(top.titles) - 1
    left, right = len(first[0].cells), 0
    for last in chain(first, sheet.rows if sheet.is_countable else []):
        count += 1
        left = min(left, first_filled_column(last))
        right = max(right, last_filled_column(last))

    start = column_letters(left)
    if not sheet.is_countable:
        heading = f"from column {start}, header on row {top.header.number}, too large to count"
        return SheetContents(heading, top, top.header, left)
    extent = f"{start}{first[0].number}:{column_letters(right)}{last.number}"
    return SheetContents(f"{extent}, {top.format_count(count, 'row')}", top, last, left)


def first_and_last_rows(contents: SheetContents) -> Iterator[str]:
    top = contents.top
    first = [*top.titles, top.header, *top.subheadings, *top.data][:FIRST_ROWS]
    shown = [*first, top.header, *top.subheadings[-1:], *top.data[:OUTLINE_ROWS], contents.last]
    by_number = {each.number: each for each in shown}
    return (contents.format_line(by_number[number]) for number in sorted(by_number))


def first_filled_column(row: Row) -> int:
    return next(column for column, cell in enumerate(row.cells) if cell != "")


def last_filled_column(row: Row) -> int:
    return next(column for column in reversed(range(len(row.cells))) if row.cells[column] != "")


def format_cell(cell: object) -> str:
    """Format a cell for display. Text is quoted, so that a number stored as text shows."""
    if cell == "":
        return ""
    return repr(cell) if isinstance(cell, str) else str(plain_value(cell))
