"""Finds the header among the first rows of a text table or a sheet."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import secret
from .wording import Signature, counted

ROWS_SEARCHED = 60
MOST_TITLES_WITH_CELLS = 10
ROWS_SHOWN = 4  # at most, in an outline
FIGURE = re.compile(r"[-+(]?[$€£]?\.?\d[-+\d.,:/ %)eET]*")  # a number, a date or a time
PERIOD = re.compile(r"(19|20)\d\d(\.0)?|(19|20)\d\d[-/].*")


class Row(NamedTuple):
    number: int  # its line in the file, or its row in the sheet
    cells: Sequence[object]


class TableTop(NamedTuple):
    """A table's first non-empty rows, divided into titles, header, subheadings and data."""

    titles: list[Row]
    header: Row
    subheadings: list[Row]  # text over columns of figures, such as units
    data: list[Row]
    may_be_headless: bool

    def format_count(self, rows_below_header: int, unit: str) -> str:
        """Return a phrase for where the header is and how many rows follow it.

        If the header is in doubt, the phrase has both counts. `unit` is "line" for a text file, and
        "row" for a sheet.
        """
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

    def has_sure_titles(self) -> bool:
        """Return whether the rows above the header are surely titles, and not narrower data."""
        with_cells = sum(filled_cells(row) > 1 for row in self.titles)
        allowed = MOST_TITLES_WITH_CELLS if any(map(has_figures, self.data)) else 0
        return bool(self.titles) and with_cells <= allowed and not self.may_be_headless

    def signature(self) -> Signature:
        """Return the header's position and names, by which the files of a series are compared."""
        names = cell_texts(self.header)
        return Signature([self.header.number, len(names) if self.may_be_headless else names])

    def has_secret(self, title: str) -> bool:
        """Return whether the first rows may hold a secret, going by `title` and the headings.

        The header is a guess, so each title and subheading is also tried as the column names.
        """
        headings = [*self.titles, self.header, *self.subheadings]
        shown = [*headings, *self.data[:ROWS_SHOWN]]
        return any(
            secret.is_in_table(
                title, heading.cells, [row.cells for row in shown if row.number > heading.number]
            )
            for heading in headings
        )

    def has_secret_in_unknown_column(self, title: str) -> bool:
        """Return whether the table may hold a secret that the header cannot tie to a column."""
        if secret.is_in_title(title) or not self.has_harmless_header(title):
            return self.has_secret(title)
        names = [cell for row in (*self.titles, *self.subheadings) for cell in cell_texts(row)]
        return secret.any_names_a_secret(names) and self.has_secret(title)

    def without_secrets(self, rows: list[Row]) -> list[Row]:
        """Return rows from below the header, with a marker in each cell that may be a secret."""
        cells = secret.shown_cells(self.header.cells, [row.cells for row in rows])
        return [Row(row.number, safe) for row, safe in zip(rows, cells, strict=True)]

    def has_harmless_header(self, title: str) -> bool:
        """Return whether the header is safe to show, even though the table holds a secret.

        It is unsafe if the row that was taken for the header could really be data.
        """
        is_below_the_true_one = any(
            filled_cells(title) > 1 and secret.any_names_a_secret(cell_texts(title))
            for title in self.titles
        )
        names = cell_texts(self.header)
        is_bare_pair = len(names) <= 2 and not secret.any_names_a_secret(names)
        may_be_a_login = is_bare_pair and secret.is_in_title(title)
        is_in_doubt = self.may_be_headless or is_below_the_true_one or may_be_a_login
        return not is_in_doubt and secret.are_only_names(names)


def find_top(rows: list[Row]) -> TableTop:
    """Divide a table's first rows, at least one, into titles, header, subheadings and data."""
    place = header_index(rows)
    header, below = rows[place], rows[place + 1 :]
    start = next((index for index, row in enumerate(below) if has_figures(row)), 0)
    if not all(has_words_over(row, below[start]) for row in below[:start]):
        start = 0
    return TableTop(rows[:place], header, below[:start], below[start:], is_like_data(header, below))


def header_index(rows: list[Row]) -> int:
    """Return the index of the row most likely to be the header: the first of the usual width.

    A title is narrower than the table, and a header may leave its first cell empty.
    """
    shapes = [(len(cells), sum(map(bool, cells))) for cells in map(cell_texts, rows)]
    if not has_columns([filled for _, filled in shapes]):
        return 0
    usual_width = median_high(width for width, filled in shapes if filled > 1)
    usually_filled = median_high(filled for _, filled in shapes if filled > 1)
    # A row with one filled cell is a title, unless the table has no figures to go by.
    fewest = max(usually_filled - 1, 2 if any(map(has_figures, rows)) else 1)
    is_full = [width >= usual_width and filled >= fewest for width, filled in shapes]
    place = is_full.index(True) if any(is_full) else 0
    if place == 0 or not is_like_data(rows[place], rows[place + 1 :]):
        return place
    # The header may name only some of the columns, or the rows may widen further down.
    above = place - 1
    while above > 0 and filled_cells(rows[above]) > 1 and has_figures(rows[above]):
        above -= 1
    return above if len(cell_texts(rows[above])) > 1 and not has_figures(rows[above]) else place


def has_columns(widths: list[int]) -> bool:
    """Return whether enough rows have several cells for these rows to be a table.

    Titles and notes may outnumber a short table's rows, but one wide row makes no table.
    """
    wide = sum(width > 1 for width in widths)
    return wide >= min(len(widths), 2) and 4 * wide >= len(widths)


def is_like_data(row: Row, below: list[Row]) -> bool:
    """Return whether a row looks like data rather than a header, because it has figures.

    Years and dates do not count as figures if the columns below them hold something else. A pivot
    table's header, which has a blank first cell above the row labels, is never data.
    """
    has_blank_corner = not cell_texts(row)[0] and all(cell_texts(each)[0] for each in below)
    if below and has_blank_corner:
        return False
    figures = {
        column: text for column, text in enumerate(cell_texts(row)) if FIGURE.fullmatch(text)
    }
    if not all(PERIOD.fullmatch(text) for text in figures.values()):
        return True
    under = [
        text for each in below for column, text in enumerate(cell_texts(each)) if column in figures
    ]
    return bool(under) and all(PERIOD.fullmatch(text) for text in under if text)


def has_words_over(row: Row, data: Row) -> bool:
    """Return whether `row` has text in a column where the row `data` has a figure."""
    pairs = zip(cell_texts(row), cell_texts(data), strict=False)
    return any(text and FIGURE.fullmatch(under) for text, under in pairs)


def has_figures(row: Row) -> bool:
    return any(FIGURE.fullmatch(text) for text in cell_texts(row))


def filled_cells(row: Row) -> int:
    """Count the row's non-empty cells."""
    return sum(map(bool, cell_texts(row)))


def cell_texts(row: Row) -> list[str]:
    """Return the row's cells as stripped text, less the empty cells at the end."""
    cells = [str(cell).strip() for cell in row.cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def median_high(numbers: Iterable[int]) -> int:
    """Return the higher median, without `statistics`, which is slow to import."""
    ordered = sorted(numbers)
    return ordered[len(ordered) // 2]
