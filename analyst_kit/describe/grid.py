"""Where the header is among the first rows of a text table or a sheet."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import secret
from .wording import Header, counted

ROWS_SEARCHED = 60
FIGURE = re.compile(r"[-+(]?[$€£]?\.?\d[-+\d.,:/ %)eET]*")  # a number, a date or a time
TOTAL = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt)\b", re.IGNORECASE)
PERIOD = re.compile(r"(19|20)\d\d(\.0)?|(19|20)\d\d[-/].*")


class Row(NamedTuple):
    number: int  # its line in the file, or its row in the sheet
    cells: Sequence[object]


class Top(NamedTuple):
    """A table's first filled rows, in their parts."""

    titles: list[Row]
    header: Row
    subheadings: list[Row]  # text over columns of figures, such as units
    data: list[Row]
    may_be_headless: bool

    def counted(self, rows_below_header: int, unit: str) -> str:
        """Where the header is not sure, both counts."""
        place = f"{unit} {self.header.number}"
        below = counted(rows_below_header, "row")
        if self.may_be_headless:
            rows = counted(rows_below_header + 1, "row")
            return f"{rows} from {place}, or {below} if that is a header"
        said = f"header on {place}, {below}"
        if self.subheadings:
            fewer = counted(rows_below_header - len(self.subheadings), "row")
            said += f", or {fewer} if the header runs to {unit} {self.subheadings[-1].number}"
        return said

    def signature(self) -> Header:
        names = texts(self.header)
        return Header([self.header.number, len(names) if self.may_be_headless else names])

    def has_secret(self, title: str, shown: Sequence[Row]) -> bool:
        """Any heading may name the columns, and one that is not shown counts too."""
        headings = [*self.titles, self.header, *self.subheadings]
        return any(
            secret.is_in_table(
                title, heading.cells, [row.cells for row in shown if row.number > heading.number]
            )
            for heading in headings
        )

    def has_harmless_header(self, title: str) -> bool:
        """In a table with a secret, where a row of data must not be shown for a header."""
        is_below_the_true_one = any(
            filled_cells(title) > 1 and secret.names_one(texts(title)) for title in self.titles
        )
        names = texts(self.header)
        is_bare_pair = len(names) <= 2 and not secret.names_one(names)
        may_be_a_login = is_bare_pair and secret.is_in_title(title)
        is_in_doubt = self.may_be_headless or is_below_the_true_one or may_be_a_login
        return not is_in_doubt and secret.are_only_names(names)


def top_of(rows: list[Row]) -> Top:
    """Of at least one filled row."""
    place = header_place(rows)
    header, below = rows[place], rows[place + 1 :]
    start = next((index for index, row in enumerate(below) if has_figures(row)), 0)
    if not all(has_words_over(row, below[start]) for row in below[:start]):
        start = 0
    return Top(rows[:place], header, below[:start], below[start:], is_like_data(header, below))


def header_place(rows: list[Row]) -> int:
    """A title is narrower than the table, and a header may leave its corner empty."""
    shapes = [(len(cells), sum(map(bool, cells))) for cells in map(texts, rows)]
    if not has_columns([filled for _, filled in shapes]):
        return 0
    usual_width = middle(width for width, filled in shapes if filled > 1)
    usually_filled = middle(filled for _, filled in shapes if filled > 1)
    fewest = max(usually_filled - 1, 2)
    is_full = [width >= usual_width and filled >= fewest for width, filled in shapes]
    place = is_full.index(True) if any(is_full) else 0
    if place == 0 or not is_like_data(rows[place], rows[place + 1 :]):
        return place
    above = rows[place - 1]  # a header that names only some of the columns
    return place - 1 if len(texts(above)) > 1 and not has_figures(above) else place


def has_columns(widths: list[int]) -> bool:
    """Titles and notes may outnumber a short table's rows, but one wide row makes no table."""
    wide = sum(width > 1 for width in widths)
    return wide >= min(len(widths), 2) and 4 * wide >= len(widths)


def is_like_data(row: Row, below: list[Row]) -> bool:
    """It has figures, and they are not years or dates that head columns of something else."""
    figures = {column: text for column, text in enumerate(texts(row)) if FIGURE.fullmatch(text)}
    if not all(PERIOD.fullmatch(text) for text in figures.values()):
        return True
    under = [text for each in below for column, text in enumerate(texts(each)) if column in figures]
    return bool(under) and all(PERIOD.fullmatch(text) for text in under if text)


def is_like_a_footer(last: Row, top: Top) -> bool:
    filled = [text for text in texts(last) if text]
    return bool(TOTAL.match(filled[0])) or len(filled) == 1 < filled_cells(top.header)


def has_words_over(row: Row, data: Row) -> bool:
    pairs = zip(texts(row), texts(data), strict=False)
    return any(text and FIGURE.fullmatch(under) for text, under in pairs)


def has_figures(row: Row) -> bool:
    return any(FIGURE.fullmatch(text) for text in texts(row))


def filled_cells(row: Row) -> int:
    return sum(map(bool, texts(row)))


def texts(row: Row) -> list[str]:
    """As far as its last filled cell."""
    cells = [str(cell).strip() for cell in row.cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def middle(numbers: Iterable[int]) -> int:
    """The higher median. `statistics` takes longer to import than a small table to outline."""
    ordered = sorted(numbers)
    return ordered[len(ordered) // 2]
