"""Profiles one sheet of a workbook, and says how pandas should read it."""

from collections.abc import Iterator
from itertools import chain, islice

from . import grid
from .grid import Row
from .profile import options
from .profile.batches import batches_of
from .profile.table import Source, profile_of
from .sheets import Sheet, plain_value
from .xlsx_cautions import UnreadableCell

ENGINE = "engine='calamine'"


def profile_lines(sheet: Sheet, file_name: str, deadline: float) -> Iterator[str]:
    """Yield the sheet's profile, made from its rows until they end or the `deadline` comes."""
    first = list(islice(sheet.rows, grid.ROWS_SEARCHED))
    if not first:
        return
    top = grid.find_top(first)
    width = max(len(grid.cell_texts(row)) for row in first)
    header = [] if top.may_be_headless else [str(plain_value(cell)) for cell in top.header.cells]
    names = [*header, *[""] * width][:width]
    rows = chain(first[len(top.titles) + bool(header) :], sheet.rows)
    batches = batches_of(map(as_pandas_reads, rows), width)
    profile = profile_of(Source(f"{file_name} {sheet.name}", names, batches, top), deadline)

    empty_rows = profile.last_line - top.header.number - profile.rows + top.may_be_headless
    layout = options.Layout(top.header.number - 1, top.may_be_headless, empty_rows)
    needed = options.pandas_options(profile, layout)
    call = f"pd.read_excel(f, {', '.join([repr(sheet.name), ENGINE, *needed])})"
    advice = [options.advice(call, profile, layout)] if needed or empty_rows else []
    yield from profile.section(repr(sheet.name), advice)


def as_pandas_reads(row: Row) -> Row:
    """Return the row with whole floats as ints, and error cells and valueless formulas blank.

    The sheet's caution already reports those cells.
    """
    cells = ["" if type(cell) is UnreadableCell else plain_value(cell) for cell in row.cells]
    return Row(row.number, cells)
