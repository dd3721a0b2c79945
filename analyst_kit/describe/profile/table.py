"""Builds a table's profile from its batches, and formats the profile as text."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from .. import grid
from ..doubts import Doubt
from ..grid import Row, TableTop
from ..values import masked_name
from ..wording import counted, cut
from .batches import MOST_COLUMNS, Batch
from .columns import Column, Conventions, conclude, type_of
from .odd_rows import OddRows, SecondHeader
from .tally import Tally

LONGEST_NAME = 80


class Source(NamedTuple):
    """A table to be profiled.

    Only a text table or a sheet has a `top`, and is checked for totals and second headers.
    """

    title: str  # the file's and table's names, which may suggest secrets
    names: Sequence[str]
    batches: Iterable[Batch]
    top: TableTop | None = None
    separator: str = ""  # the field separator, for a text table
    # Call after reading the batches: whether the file's quoting shows that NA means missing.
    is_na_missing: Callable[[], bool] = bool


class Profile(NamedTuple):
    """What the rows of one table hold."""

    rows: int
    is_whole: bool  # False if not every row was read
    columns: list[Column]
    columns_left_out: int
    row_doubts: Sequence[Doubt] = ()
    totals: Sequence[Row] = ()
    second_headers: Sequence[SecondHeader] = ()
    last_line: int = 0

    def extent(self) -> str:
        """Return a phrase for the rows profiled: "its 90 rows" or "only the first 90 rows"."""
        return f"{'its' if self.is_whole else 'only the first'} {counted(self.rows, 'row')}"

    def section(self, name: str, advice: Iterable[str] = ()) -> Iterator[str]:
        """Yield a heading for the named table, and under it the doubts, advice and columns."""
        doubts = [doubt["text"] for doubt in self.row_doubts]
        if lines := [*doubts, *advice, *self.column_lines()]:
            yield f"profile of {f'{name}, from ' if name else ''}{self.extent()}:"
            yield from (f"  {line}" for line in lines)

    def column_lines(self) -> Iterator[str]:
        """Yield a line for each column. Doubtful columns come first, since the end may be cut."""
        in_use = [each for each in self.columns if each.name or type_of(each.tally) != "empty"]
        for column in sorted(in_use, key=lambda column: not column.doubts):
            phrases = [column.summary, *storage_phrases(column)]
            phrases += [doubt["text"] for doubt in column.doubts]
            yield f"{label_of(column)}: {'; '.join(phrases)}"
        if self.columns_left_out:
            yield f"and {counted(self.columns_left_out, 'more column')}"


def profile_of(source: Source, deadline: float = inf) -> Profile:
    """Tally the table's rows, until they end or the monotonic clock reaches `deadline`."""
    top = source.top
    names = source.names[:MOST_COLUMNS]
    tallies = [Tally() for _ in names]
    odd_rows = top and OddRows(top, source.title, "line" if source.separator else "row")
    rows = 0
    is_whole = True
    for batch in source.batches:
        if rows and time.monotonic() > deadline:
            is_whole = False
            break
        words = [tally.add(column) for tally, column in zip(tallies, batch.columns, strict=True)]
        for tally, typed in zip(tallies, batch.typed_cells, strict=False):
            tally.typed_cells = (tally.typed_cells or 0) + typed
        if odd_rows:
            odd_rows.add(batch, words)
        rows += len(batch.numbers)

    title = " ".join([source.title, *headings_above(top)])
    conventions = Conventions.of(tallies, source.separator, is_na_missing=source.is_na_missing())
    columns = conclude(title, names, tallies, conventions) if rows else []
    profile = Profile(rows, is_whole, columns, len(source.names) - len(tallies))
    if not (top and odd_rows):
        return profile
    # If the header may be a row of secrets, its names can neither be shown nor be trusted to flag
    # secret columns.
    has_secret = top.has_secret(source.title)
    are_names_safe = not has_secret or top.has_harmless_header(source.title)
    totals = odd_rows.totals(columns)
    return profile._replace(
        columns=columns if are_names_safe else [],
        row_doubts=[*odd_rows.doubts(totals, may_quote=not has_secret)],
        totals=totals,
        second_headers=[odd_rows.headers[number] for number in sorted(odd_rows.headers)],
        last_line=odd_rows.last_line,
    )


def headings_above(top: TableTop | None) -> list[str]:
    """Return the text of the titles above the header, any of which may be the true header."""
    return [cell for row in top.titles for cell in grid.cell_texts(row)] if top else []


def label_of(column: Column) -> str:
    if not column.name:
        return f"column {column.place + 1}"
    return repr(cut(masked_name(column.name), LONGEST_NAME))


def storage_phrases(column: Column) -> Iterator[str]:
    """Yield a phrase if a format that has types stores some of a column's numbers as text."""
    tally = column.tally
    if column.style and tally.typed_cells is not None:
        as_text = tally.number_rows - tally.typed_cells
        if as_text > 0:
            yield f"{'all' if as_text == tally.number_rows else f'{as_text:,}'} stored as text"
