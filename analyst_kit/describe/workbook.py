"""A workbook: each sheet's size, header, first rows and cautions."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from . import grid, secret, text, text_table
from .grid import Row, Top
from .sheets import Book, Sheet
from .wording import (
    LONGEST_HEADER,
    LONGEST_ROW,
    OUTLINE_ROWS,
    Header,
    counted,
    listed,
    row,
)
from .xlsx_cautions import letters

FIRST_ROWS = 6
OUTLINE_TITLES = 2
TYPE_NAMES = {"str": "text", "int": "number", "float": "number", "Unread": "unreadable"}
REALLY_TEXT = "not a workbook: it is text with the extension .xls"
NOT_LOOKED_FOR = (
    "not looked for in this format: hidden rows and columns, error cells, formulas with no value"
    " and percentages"
)


class Contents(NamedTuple):
    heading: str
    top: Top
    last: Row
    types: dict[int, Counter[str]]  # in each column, below the header

    def line(self, shown: Row) -> str:
        """From the first column that has anything."""
        margin = min([*self.types, *map(first_filled, [*self.top.titles, self.top.header])])
        most = LONGEST_HEADER if shown is self.top.header else LONGEST_ROW
        return f"{shown.number}: {row(map(written, shown.cells[margin:]), most).rstrip(' |')}"


def describe(path: Path, scratch: Path) -> Iterator[str]:
    if is_text(path):
        yield really_text(path)
        yield from text_table.describe(path, scratch)
        return
    with Book(path) as book:
        yield summary(book)
        for sheet in book.sheets():
            contents = read(sheet)
            yield from headings(sheet, contents)
            if contents:
                yield from (f"  {line}" for line in rows_and_types(contents))


def outline(path: Path, scratch: Path) -> Iterator[str | Header]:
    """Every sheet's header comes before any other rows, since the end may not fit."""
    if is_text(path):
        yield really_text(path)
        yield from text_table.outline(path, scratch)
        return
    later = []
    with Book(path) as book:
        yield summary(book)
        for sheet in book.sheets():
            contents = read(sheet)
            yield from headings(sheet, contents)
            if not contents:
                continue
            top = contents.top
            others = [*top.titles[:OUTLINE_TITLES], *top.subheadings[:1], *top.data[:OUTLINE_ROWS]]
            title = f"{path.name} {sheet.name}"
            has_secret = top.has_secret(title, [top.header, *others])
            yield top.signature()
            if not has_secret or top.has_harmless_header(title):
                yield f"  row {contents.line(top.header)}"
            if has_secret:
                yield f"  {secret.WITHHELD}"
            else:
                later += [f"{sheet.name!r} row {contents.line(each)}" for each in others]
    yield from later


def is_text(path: Path) -> bool:
    """Banks and web pages export such files. With another extension, it would hide damage."""
    if path.suffix.lower() != ".xls":
        return False
    with text.opened(path) as file:
        return "\0" not in file.read(text.START_CHARACTERS)


def really_text(path: Path) -> str:
    is_markup = text.start_of(path).lines[0].lstrip().startswith("<")
    return REALLY_TEXT + (", in HTML or XML" if is_markup else "")


def summary(book: Book) -> str:
    names = listed([repr(name) for name in book.names])
    limit = "" if book.has_cautions else f" ({NOT_LOOKED_FOR})"
    return f"workbook, {counted(len(book.names), 'sheet')}: {names}{limit}"


def headings(sheet: Sheet, contents: Contents | None) -> Iterator[str]:
    hidden = " (hidden)" if sheet.is_hidden else ""
    yield f"sheet {sheet.name!r}{hidden}: {contents.heading if contents else 'empty'}"
    if sheet.cautions:
        yield f"  caution: {'; '.join(sheet.cautions)}"


def read(sheet: Sheet) -> Contents | None:
    first = list(islice(sheet.rows, grid.ROWS_SEARCHED))
    if not first:
        return None
    top = grid.top_of(first)
    count = len(top.subheadings)
    last = top.header
    types: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for last in chain(top.data, sheet.rows if sheet.is_countable else []):
        count += 1
        for column, cell in enumerate(last.cells):
            if cell != "":
                types[column][type(cell).__name__] += 1

    left = letters(min([*types, *map(first_filled, first)]))
    if not sheet.is_countable:
        heading = f"from column {left}, header on row {top.header.number}, too large to count"
        return Contents(heading, top, top.header, types)
    right = letters(max([*types, *(len(grid.texts(each)) - 1 for each in first)]))
    heading = f"{left}{first[0].number}:{right}{last.number}, {top.counted(count, 'row')}"
    if last is not top.header and grid.is_like_a_footer(last, top):
        heading += f", of which row {last.number} may be a total or a note"
    return Contents(heading, top, last, types)


def rows_and_types(contents: Contents) -> Iterator[str]:
    top = contents.top
    first = [*top.titles, top.header, *top.subheadings, *top.data][:FIRST_ROWS]
    shown = [*first, top.header, *top.subheadings[-1:], *top.data[:OUTLINE_ROWS], contents.last]
    by_number = {each.number: each for each in shown}
    yield from (contents.line(by_number[number]) for number in sorted(by_number))
    if top.data:
        types = sorted(contents.types.items())
        tallies = [f"{letters(column)} {tally(kinds)}" for column, kinds in types]
        yield f"from row {top.data[0].number}: {listed(tallies)}"


def first_filled(row: Row) -> int:
    return next(column for column, cell in enumerate(row.cells) if cell != "")


def written(cell: object) -> str:
    """Text is quoted, so that a number that was stored as text shows."""
    if cell == "":
        return ""
    return repr(cell) if isinstance(cell, str) else str(cell).removesuffix(".0")


def tally(types: Counter[str]) -> str:
    names: Counter[str] = Counter()
    for kind, count in types.items():
        names[TYPE_NAMES.get(kind, kind)] += count
    return " + ".join(f"{count:,} {name}" for name, count in names.most_common())
