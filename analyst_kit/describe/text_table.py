"""A text file: its lines as they stand, and the table that the csv module finds in them."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from . import grid, secret, text
from .grid import Row, Top
from .wording import LONGEST_HEADER, LONGEST_ROW, OUTLINE_ROWS, Header, counted, cut

SEPARATORS = ["\t", ";", "|", ","]  # a comma is last, since it may be a decimal one
NO_SEPARATOR = "\x1f"  # the csv module must have one, even for a single column
ONE_COLUMN = "one column, unless spaces separate them"
SNIFFED_LINES = 3
FIRST_LINES = 5
LAST_LINES = 2
SURE_TABLES = (".csv", ".tsv", ".tab", ".psv", ".gz", ".bz2", ".xz")

csv.field_size_limit(10_000_000)


def describe(path: Path, scratch: Path) -> Iterator[str]:
    from . import text_rows  # it needs DuckDB, which an outline does without

    lines = text.start_of(path).lines
    whole = text.read_through(path)
    yield f"text, {whole.encoding}, {counted(whole.lines, 'line')}"
    separator = separator_of(lines)
    top = top_of(lines, separator)
    if top:
        said = ONE_COLUMN if separator == NO_SEPARATOR else f"separator {separator!r}"
        count, *notes = text_rows.counts(path, scratch, whole, separator, top)
        yield f"{said}, {count}"
        yield from notes
        yield from text_rows.column_types(path, scratch, separator, top)
    numbers = numbers_to_show(lines, top)
    for number in numbers:
        yield f"{number}: {cut(text.escaped(lines[number - 1]), longest(number, top))}"
    # A total or a footnote would be here. The first piece of `end` may be part of a line.
    last = whole.end.removesuffix("\n").rsplit("\n", LAST_LINES)[1:]
    for number, line in enumerate(last, whole.lines - len(last) + 1):
        if number > numbers[-1]:
            yield f"{number}: {cut(text.escaped(line), LONGEST_ROW)}"


def outline(path: Path, scratch: Path) -> Iterator[str | Header]:
    encoding, lines = text.start_of(path)
    separator = separator_of(lines)
    top = top_of(lines, separator)
    if not top or not (path.suffix.lower() in SURE_TABLES or is_plainly_a_table(top)):
        return
    numbers = numbers_to_show(lines, top)
    shown = [row for row in (*top.subheadings, *top.data) if row.number <= numbers[-1]]
    has_secret = top.has_secret(path.name, [top.header, *shown])
    # Two columns with a secret may be a login's settings, whose first line is no header.
    if has_secret and path.suffix.lower() not in SURE_TABLES and len(top.header.cells) <= 2:
        return
    yield top.signature()
    yield Header([separator, encoding.startswith(("utf-16", "utf-32"))])
    if encoding != "utf-8":
        yield f"encoding: {encoding}"
    if has_secret:
        numbers = [top.header.number] if top.has_harmless_header(path.name) else []
    for before, number in zip([0, *numbers], numbers, strict=False):
        place = "" if number == before + 1 else f"line {number}: "
        yield place + text.quoted_line(lines[number - 1], longest(number, top))
    if has_secret:
        yield secret.WITHHELD


def separator_of(lines: list[str]) -> str:
    """The sniffer wants every line alike, so it gets a few at a time until it is past any title."""
    sniffer = csv.Sniffer()
    sniffer.preferred = SEPARATORS
    filled = [line for line in lines if line.strip()][: grid.ROWS_SEARCHED]
    for first, line in enumerate(filled):
        if not any(separator in line for separator in SEPARATORS):
            continue
        sample = "\n".join(filled[first : first + SNIFFED_LINES])
        with suppress(csv.Error):
            separator = sniffer.sniff(sample, "".join(SEPARATORS)).delimiter
            if grid.has_columns([len(row.cells) for row in filled_rows(filled, separator)]):
                return separator
    return NO_SEPARATOR


def filled_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = 1
    for cells in reader:
        if "".join(cells).strip():
            yield Row(number, cells)
        number = reader.line_num + 1


def top_of(lines: list[str], separator: str) -> Top | None:
    rows = list(islice(filled_rows(lines, separator), grid.ROWS_SEARCHED))
    return grid.top_of(rows) if rows else None


def is_plainly_a_table(top: Top) -> bool:
    """Prose and settings can have a comma on every line too, but not under bare names."""
    names = grid.texts(top.header)
    are_bare = all(len(name.split()) <= 4 and not {*name} & {*":=<"} for name in names)
    alike = [row for row in top.data if len(row.cells) >= len(names)]
    has_figures = any(map(grid.has_figures, alike))
    is_regular = len(names) > 1 and 2 * len(alike) > len(top.data)
    return are_bare and is_regular and (has_figures or len(names) > 2 or len(alike) > 2)


def numbers_to_show(lines: list[str], top: Top | None) -> list[int]:
    """The first lines, the header and some data, however far down those are."""
    numbers = set(range(1, min(FIRST_LINES, len(lines)) + 1))
    if top:
        numbers |= {row.number for row in [top.header, *top.data[:OUTLINE_ROWS]]}
    return sorted(numbers)


def longest(number: int, top: Top | None) -> int:
    return LONGEST_HEADER if top and number == top.header.number else LONGEST_ROW
