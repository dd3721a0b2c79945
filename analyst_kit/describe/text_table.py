"""A text file: its first and last lines as they stand, and the table that DuckDB finds in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb

from . import duck, text
from .wording import LONGEST_HEADER, LONGEST_ROW, cause, counted, cut, typed_columns

FIRST_LINES = 6
LAST_LINES = 2
SNIFFED_LINES = 20_480
WIDE_ENCODINGS = ("utf-16", "utf-32")
NO_SEPARATOR = "DuckDB finds no separator that fits every line"
# Left to guess, DuckDB takes ' for a quote and # for a comment, and so loses rows.
DIALECT = """quote = '"', comment = ''"""


@dataclass
class Layout:
    separator: str
    escape: str
    title_lines: int
    has_header: bool
    columns: list[tuple[str, str]]


class NoTable(Exception):
    """DuckDB's reading is not to be trusted."""


def describe(path: Path, scratch: Path) -> Iterator[str]:
    content = text.read(path)
    yield f"text, {content.encoding}, {counted(content.lines, 'line')}"
    try:
        yield from table_in(path, content, scratch)
        longest = LONGEST_ROW
    except NoTable as reason:
        yield f"rows not counted: {reason}"
        longest = LONGEST_HEADER  # only the lines can name the columns now
    yield from numbered_lines(content, longest)


def table_in(path: Path, content: text.Text, scratch: Path) -> Iterator[str]:
    start = text.save_start(content, scratch)
    with duck.connect(scratch) as database:
        layout = sniff(database, start)
        if content.is_whole:
            rows = row_count(database, start, layout)
        elif content.encoding.startswith(WIDE_ENCODINGS) or path.suffix.lower() in (".bz2", ".xz"):
            rows = "rows not counted in a large file of this encoding or compression"
        else:
            rows = row_count(database, duck.plain_link(path, scratch), layout)

    header = f"header on line {layout.title_lines + 1}" if layout.has_header else "no header"
    yield f"as DuckDB reads it: separator {layout.separator!r}, {header}, {rows}"
    yield typed_columns(layout.columns)
    if content.lines > SNIFFED_LINES or not content.is_whole:
        yield "(types are from the first rows only)"


def numbered_lines(content: text.Text, longest: int) -> Iterator[str]:
    first = content.start.split("\n", FIRST_LINES)[: min(FIRST_LINES, content.lines)]
    for number, line in enumerate(first, 1):
        yield f"{number}: {cut(line, longest)}"
    # A total or a footnote would be here. The first piece of `end` may be part of a line.
    last = content.end.removesuffix("\n").rsplit("\n", LAST_LINES)[1:]
    for number, line in enumerate(last, content.lines - len(last) + 1):
        if number > FIRST_LINES:
            yield f"{number}: {cut(line, LONGEST_ROW)}"


def sniff(database: duckdb.DuckDBPyConnection, file: str) -> Layout:
    query = f"""select Delimiter, Escape, SkipRows, HasHeader, Columns
        from sniff_csv(?, {DIALECT}, sample_size = {SNIFFED_LINES})"""
    try:
        found = database.execute(query, [file]).fetchall()[0]
    except duckdb.Error as error:
        raise NoTable(NO_SEPARATOR) from error
    separator, escape, title_lines, has_header, typed = found
    columns = [(column["name"], column["type"]) for column in typed]

    # DuckDB passes over any number of lines to find some that are alike.
    has_lost_lines = title_lines >= FIRST_LINES or (title_lines and not has_header)
    if len(columns) == 1 or has_lost_lines:
        raise NoTable(NO_SEPARATOR)
    # A spreadsheet pads a title with separators, and DuckDB makes up names for the gaps.
    if has_header and re.fullmatch("column0*1", columns[1][0]):
        raise NoTable(f"line {title_lines + 1} has gaps, and may be a title")
    return Layout(separator, escape.replace("(empty)", '"'), title_lines, has_header, columns)


def row_count(database: duckdb.DuckDBPyConnection, file: str, layout: Layout) -> str:
    query = f"""select count(*) from read_csv(?, {DIALECT}, auto_detect = false,
        delim = ?, escape = ?, skip = ?, header = ?, columns = ?)"""
    untyped = {f"c{place}": "VARCHAR" for place in range(len(layout.columns))}
    values = [file, layout.separator, layout.escape, layout.title_lines, layout.has_header, untyped]
    try:
        return counted(database.execute(query, values).fetchall()[0][0], "row")
    except duckdb.Error as error:
        return f"rows not counted ({cause(error)})"
