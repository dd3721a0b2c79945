"""How many rows a text table has, and of what types."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import duckdb

from . import duck, grid, text
from .grid import Row, Top
from .text_table import filled_rows
from .wording import cause, counted, typed_columns

LARGE_CHARACTERS = 100_000_000  # DuckDB is several times quicker, but takes no odd line
TYPED_CELLS = 200_000


def counts(path: Path, scratch: Path, whole: text.Whole, separator: str, top: Top) -> list[str]:
    """The count, and then what may make it wrong."""
    if whole.characters > LARGE_CHARACTERS:
        return [quick_count(path, scratch, separator, top)]
    widths: Counter[int] = Counter()
    first_lines: dict[int, int] = {}
    last = top.header
    try:
        for last in rows_below(path, separator, top):
            widths[len(last.cells)] += 1
            first_lines.setdefault(len(last.cells), last.number)
    except csv.Error as error:
        return [f"rows not counted ({cause(error)})"]

    width = len(top.header.cells)
    notes = []
    if width > 1 and (lone := widths.pop(1, 0)):
        notes.append(f"not counted: {counted(lone, 'line')} with no separator")
        notes[-1] += f", the first on line {first_lines[1]}"
    for other in sorted(widths.keys() - {width})[:3]:
        odd = f"{counted(widths[other], 'row')} with {other} fields and not {width}"
        notes.append(f"{odd}, the first on line {first_lines[other]}")
    if is_left_open(str(last.cells[-1]), whole):
        notes.append(f"the row on line {last.number} runs to the end: is a quote left open?")
    elif last is not top.header and len(last.cells) > 1 and grid.is_like_a_footer(last, top):
        notes.append(f"line {last.number} is counted, but may be a total or a note")
    return [top.counted(widths.total(), "line"), *notes]


def rows_below(path: Path, separator: str, top: Top) -> Iterator[Row]:
    with text.opened(path) as file:
        yield from islice(filled_rows(file, separator), len(top.titles) + 1, None)


def is_left_open(last_field: str, whole: text.Whole) -> bool:
    return "\n" in last_field and whole.end.endswith(last_field[-text.CHUNK_CHARACTERS :])


def quick_count(path: Path, scratch: Path, separator: str, top: Top) -> str:
    query = """select count(*) from read_csv(?, auto_detect = false, header = false,
        quote = '"', escape = '"', delim = ?, skip = ?, columns = ?)"""
    untyped = {f"c{place}": "VARCHAR" for place in range(len(top.header.cells))}
    values = [duck.plain_link(path, scratch), separator, top.header.number, untyped]
    with duck.connect(scratch) as database:
        try:
            (rows,) = database.execute(query, values).fetchall()[0]
        except duckdb.Error as error:
            return f"rows not counted in a file this large ({cause(error)})"
    return f"{top.counted(rows, 'line')} (in a file this large, rows of bare separators count)"


def column_types(path: Path, scratch: Path, separator: str, top: Top) -> Iterator[str]:
    """DuckDB gets a tidy copy of the first rows, so that only their types are its guess."""
    width = len(top.header.cells)
    most = TYPED_CELLS // width + 1
    first = len(top.subheadings)
    try:
        rows = list(islice(rows_below(path, separator, top), first, first + most))
    except csv.Error:
        return
    tidy = [[*row.cells, *[""] * width][:width] for row in rows if len(row.cells) >= min(width, 2)]
    with (scratch / "tidy").open("w", errors="replace", newline="") as copy:
        csv.writer(copy).writerows([range(width), *tidy])
    query = """select Columns from sniff_csv(?, delim = ',', quote = '"', escape = '"',
        comment = '', header = true, skip = 0, sample_size = -1)"""
    with duck.connect(scratch) as database:
        try:
            (columns,) = database.execute(query, [copy.name]).fetchall()[0]
        except duckdb.Error:  # as for a very long field. The lines still name the columns.
            return
    names = range(1, width + 1) if top.may_be_headless else top.header.cells
    pairs = zip(names, columns, strict=True)
    yield typed_columns([(text.escaped(str(name)), column["type"]) for name, column in pairs])
    if len(rows) == most:
        yield "(types are from the first rows only)"
