"""Finds the rows of a text table or a sheet that are not data: totals and second headers."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import isclose
from typing import NamedTuple

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

from .. import grid
from ..doubts import Doubt
from ..grid import Row, TableTop
from ..text import escape_bad_bytes
from ..values import is_private, masked, quoted_value
from ..wording import cut
from .batches import Batch, text_array
from .columns import Column
from .shapes import MISSING_CODES
from .tally import Tally

MOST_KEPT = 2000  # of each kind of row
MOST_GAPS = 200  # in one batch
MOST_LINES_NAMED = 10
MOST_NAMES_SHOWN = 5
FEWEST_VALUES_FOR_A_SUM = 6  # with fewer, a value often equals the others' sum by chance
LONGEST_LITERAL = 50
NOTHING = r"\b\B"  # a pattern that never matches
TOTAL_WORDS = "totals?|totale|totaal|totalt|sum|summe|summa|gesamt|gesamtsumme|insgesamt|合計|合计"
TOTAL_LABEL = f"(grand|sub)?[- ]?({TOTAL_WORDS})( général| general)? ?:?"
# Matches "Total sales" and "North Total", but also "Total Fitness", so the sums are checked too.
MAY_BE_A_TOTAL = f"{TOTAL_LABEL}( .*)?|.* total"


class SecondHeader(NamedTuple):
    row: Row
    line_above: int  # the line of the last data row before this header
    starts_a_table: bool  # if not, the same table goes on below it


class OddRows:
    """Sets aside, from each batch, the rows that may be totals or headers."""

    def __init__(self, top: TableTop, title: str, unit: str) -> None:
        self._top = top
        self._title = title
        self._unit = unit  # "line" or "row"
        self._names = [] if top.may_be_headless else as_names(top.header)
        self._labelled: dict[int, Row] = {}
        self._last = Row(top.header.number, [])
        self.headers: dict[int, SecondHeader] = {}

    @property
    def last_line(self) -> int:
        return self._last.number

    def add(self, batch: Batch, words: Sequence[pa.Array]) -> None:
        """Record a batch's possible totals and headers.

        `words` has the distinct words of each of the batch's columns.
        """
        for index in rows_matching(batch, words, [MAY_BE_A_TOTAL] * len(words)):
            if len(self._labelled) < MOST_KEPT:
                self._labelled[batch.numbers[index]] = batch.row(index)
        lines = [self._last.number, *batch.numbers]
        first = [] if self._last.cells else [0]
        for index in (*first, *rows_matching(batch, words, [*map(literal, self._names)])):
            self._note_if_header(batch.row(index), lines[index], is_after_gap=False)
        for index, gap in self._rows_after_gaps(batch, lines):
            self._note_if_header(batch.row(index), lines[gap], is_after_gap=True)
        self._last = batch.row(len(batch.numbers) - 1)

    def _rows_after_gaps(self, batch: Batch, lines: list[int]) -> Iterator[tuple[int, int]]:
        """Yield two indexes for each gap in the line numbers, such as a blank line leaves.

        The first is of the row that may be a new header, past any title. The second is of the row
        directly after the gap.
        """
        if lines[-1] - lines[0] == len(batch.numbers):
            return
        gaps = [index for index, (above, line) in enumerate(pairwise(lines)) if line - above > 1]
        if 2 * len(gaps) > len(lines):  # the file is double-spaced
            return
        for gap in gaps[:MOST_GAPS]:
            near = range(len(batch.numbers))[gap : gap + 3]
            yield next((each for each in near if grid.filled_cells(batch.row(each)) > 1), gap), gap

    def _note_if_header(self, row: Row, line_above: int, *, is_after_gap: bool) -> None:
        if self._names and as_names(row) == self._names[: len(row.cells)]:
            is_header, starts_a_table = True, False
        elif line_above == self._top.header.number:
            is_header, starts_a_table = self._is_row_of_units(row), False
        else:
            is_header, starts_a_table = self._is_top_of_a_table(row, is_after_gap), True
        if is_header and len(self.headers) < MOST_KEPT:
            self.headers[row.number] = SecondHeader(row, line_above, starts_a_table)

    def _is_row_of_units(self, row: Row) -> bool:
        """Return whether the row below the header holds units, and not incomplete data."""
        over_figures = self._text_over_figures(row)
        units = {*filter(has_letters, over_figures)}
        return bool(over_figures) and (has_no_label(row) or len(units) > 1)

    def _is_top_of_a_table(self, row: Row, is_after_gap: bool) -> bool:
        """Return whether a row with no figure has at least two of the signs of a header."""
        pairs = zip(as_names(row), self._names, strict=False)
        signs = [
            any(cell and cell == name for cell, name in pairs),
            is_after_gap and grid.filled_cells(row) > 1,
            any(map(has_letters, self._text_over_figures(row))),
        ]
        return sum(signs) > 1 and not grid.has_figures(row)

    def _text_over_figures(self, row: Row) -> list[str]:
        """Return the row's text in the numeric columns, or [] if the row has any figure.

        A column counts as numeric if the first data row has a figure in it.
        """
        if grid.has_figures(row) or not self._top.data:
            return []
        pairs = zip(grid.cell_texts(row), grid.cell_texts(self._top.data[0]), strict=False)
        over_figures = [cell for cell, under in pairs if grid.FIGURE.fullmatch(under)]
        return [cell for cell in over_figures if cell not in MISSING_CODES]

    def totals(self, columns: list[Column]) -> list[Row]:
        """Return the total rows: those labelled as totals, or equal to the sum of the others."""
        labelled = [row for row in self._labelled.values() if has_numbers(row, columns)]
        sure = [row for row in labelled if is_labelled_as_a_total(row, columns)]
        sure_lines = {row.number for row in sure}
        unsure = [row for row in labelled if row.number not in sure_lines]
        if unsure and any(adds_up(unsure, sure, column) for column in columns):
            return labelled
        if sure or not self._last.cells:
            return sure
        is_marked = self._last in unsure or has_no_label(self._last)
        varied = [each for each in columns if len(each.tally.values) >= FEWEST_VALUES_FOR_A_SUM]
        is_total = any(
            adds_up([self._last], [], each) for each in (columns if is_marked else varied)
        )
        return [self._last] if is_total else []

    def doubts(self, totals: list[Row], *, may_quote: bool) -> Iterator[Doubt]:
        """Yield a doubt for the totals, and a doubt for the second headers."""
        if totals:
            labels = [label_of(totals[-1])] if may_quote else []
            labels = [label for label in labels if re.fullmatch(f"(?i){MAY_BE_A_TOTAL}", label)]
            text = f"a total{self._quote(labels)} is counted as a row"
            yield self._doubt(Doubt(kind="total_row", text=text, rows=len(totals)), totals, labels)
        if rows := [self.headers[number].row for number in sorted(self.headers)]:
            names = [*filter(None, grid.cell_texts(rows[0]))] if may_quote else []
            names = names[:MOST_NAMES_SHOWN]
            text = f"a second header{self._quote(names)} is counted as a row"
            yield self._doubt(Doubt(kind="second_header", text=text, rows=len(rows)), rows, names)

    def _quote(self, cells: list[str]) -> str:
        if not cells or is_private(self._title, "", cells):
            return ""
        return f" ({', '.join(map(quoted_value, cells))})"

    def _doubt(self, doubt: Doubt, rows: list[Row], cells: list[str]) -> Doubt:
        """Add the rows' line numbers to a doubt, and `cells` as examples if they may be shown."""
        if self._quote(cells):
            doubt["examples"] = [cut(masked(cell), LONGEST_LITERAL) for cell in cells]
        doubt["lines"] = sorted(row.number for row in rows)[:MOST_LINES_NAMED]
        places = ", ".join(map(str, doubt["lines"]))
        if len(rows) > MOST_LINES_NAMED:
            places += ", …"
        doubt["text"] += f", on {self._unit}{'s' if len(rows) > 1 else ''} {places}"
        return doubt


def rows_matching(batch: Batch, words: Sequence[pa.Array], patterns: Sequence[str]) -> list[int]:
    """Return the indexes of the first rows in which a cell matches its column's pattern."""
    found: set[int] = set()
    for column, distinct, pattern in zip(batch.columns, words, patterns, strict=False):
        whole = rf'(?i)^[\s"\x{{feff}}]*(?:{pattern})[\s"]*$'
        if len(distinct) and pc.match_substring_regex(distinct, whole).true_count:
            indexes = pc.indices_nonzero(pc.match_substring_regex(column, whole))
            found.update(indexes[:MOST_KEPT].to_pylist())
    return sorted(found)[:MOST_KEPT]


def as_names(row: Row) -> list[str]:
    """Return the row's cells normalized, so that two copies of a header compare equal."""
    # Files that were joined end to end each bring their own byte order mark.
    cells = (cell.lstrip("\ufeff").strip('"') for cell in grid.cell_texts(row))
    return [escape_bad_bytes(cell).lower() for cell in cells]


def literal(name: str) -> str:
    """Return a pattern for RE2 that matches the name, or a long name's start."""
    if not name:
        return NOTHING
    start = "".join(f"\\x{{{ord(each):x}}}" for each in name[:LONGEST_LITERAL])
    return f"{start}.*" if len(name) > LONGEST_LITERAL else start


def has_letters(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def label_of(row: Row) -> str:
    """Return the row's first cell that is not blank."""
    return next(filter(None, grid.cell_texts(row)), "")


def has_no_label(row: Row) -> bool:
    return not str(row.cells[0]).strip()


def is_labelled_as_a_total(row: Row, columns: list[Column]) -> bool:
    """Return whether the row's label is just a word like "Total", in a column that varies."""
    label = label_of(row)
    if not re.fullmatch(f"(?i){TOTAL_LABEL}", label):
        return False
    return len(columns[grid.cell_texts(row).index(label)].tally.values) > 1


def has_numbers(row: Row, columns: list[Column]) -> bool:
    return any(each.style and re.search(r"\d", str(row.cells[each.place])) for each in columns)


def adds_up(rows: list[Row], other_totals: list[Row], column: Column) -> bool:
    """Return whether `rows` have the same sum in this column as the data rows do.

    The data rows are all rows except `rows` and `other_totals`.
    """
    if not (style := column.style):
        return False
    own, others = Tally(), Tally()
    own.add(text_array([row.cells[column.place] for row in rows]))
    if other_totals:
        others.add(text_array([row.cells[column.place] for row in other_totals]))
    whole, part, left_out = map(style.span, (column.tally, own, others))
    data_rows = whole.rows - part.rows - left_out.rows
    data_total = whole.total - part.total - left_out.total
    is_equal = isclose(part.total, data_total, rel_tol=1e-9, abs_tol=0.005)
    return is_equal and abs(data_total) >= 1 and data_rows >= 2 * part.rows
