"""Detects when DuckDB's guess at a CSV file's layout silently loses rows or columns.

DuckDB expects rows of one width. To get that, it may skip everything before the widest rows, treat
lines as comments, or read whole lines as one column.
"""

from __future__ import annotations

import os
import re
from itertools import pairwise
from typing import Any, NamedTuple

from .quoting import Options, literal
from .reader import ReaderCall, rows

SEPARATORS = (",", ";", "\t", "|")
SEPARATOR_OPTIONS = ("delim", "delimiter", "sep", "separator")
# Left out when sniffing: they do not affect the layout, and some hide DuckDB's header guess.
NOT_OF_THE_LAYOUT = {
    "all_varchar", "column_names", "column_types", "dtypes", "header", "names", "normalize_names",
    "types",
}  # fmt: skip
OF_THE_TEXT = ("compression", "encoding", "max_line_size", "maximum_line_size")
AS_LINES = {
    "auto_detect": "false", "columns": "{'line': 'VARCHAR'}", "delim": "''", "header": "false",
    "quote": "''", "strict_mode": "false",
}  # fmt: skip
OF_WORDS = ("VARCHAR", "BOOLEAN")
MOST_TITLES_WITH_FIELDS = 10
YEAR = re.compile(r"\b(?:19|20)\d\d\b")


class Layout(NamedTuple):
    """DuckDB's guesses at one CSV file's layout."""

    cursor: Any
    call: ReaderCall  # the script's call, narrowed to this file
    separator: str
    quote: str
    comment: str
    skipped: int
    has_header: bool
    columns: list[dict[str, str]]  # each has a name and a type

    def as_options(self) -> Options:
        """Return the options that would only restate these guesses."""
        separators = dict.fromkeys(SEPARATOR_OPTIONS, literal(self.separator))
        return {**separators, "header": str(self.has_header).lower(), "skip": str(self.skipped)}

    def doubt(self) -> str:
        """Return what these guesses may lose and how to fix that, or "" if they lose nothing."""
        return self.skipped_rows() or self.unsplit_rows() or self.comments() or self.years()

    def skipped_rows(self) -> str:
        """Return a warning if DuckDB skips first lines that may be data, or else ""."""
        if not self.skipped or "skip" in self.call.given:
            return ""
        lines = self.first_lines(self.skipped + 2)
        with_fields = sum(self.is_row(line) for line in lines[: self.skipped])
        # If every column is text, DuckDB takes any row for a header.
        is_header_clear = any(column["type"] not in OF_WORDS for column in self.columns)
        allowed = MOST_TITLES_WITH_FIELDS if is_header_clear else 0
        if self.has_header and with_fields <= allowed and len(lines) > self.skipped + 1:
            return ""
        return (
            f"DuckDB skipped all before line {self.skipped + 1}, which has more fields"
            f" ({len(self.columns)}). To keep every row, pass null_padding=true, and check the"
            f" last columns. If those lines are titles, pass skip={self.skipped}."
        )

    def unsplit_rows(self) -> str:
        """Return a warning if DuckDB read whole lines as a single column, or else ""."""
        name = self.columns[0]["name"]
        separator = max(SEPARATORS, key=name.count)
        is_chosen = separator == self.separator or self.call.given.keys() & SEPARATOR_OPTIONS
        if len(self.columns) > 1 or separator not in name or is_chosen:
            return ""
        return (
            f"the rows differ in width, so DuckDB read whole lines as the column {name[:40]!r}."
            f" Pass delim={separator!r}, null_padding=true, and check the odd rows."
        )

    def comments(self) -> str:
        """Return a warning if DuckDB treats lines that look like data as comments, or else ""."""
        if not self.comment or "comment" in self.call.given:
            return ""
        is_marked = f"contains(line, {literal(self.comment)})"
        is_prose = f"starts_with(line, {literal(self.comment + ' ')})"
        width = f"len(split(line, {literal(self.separator)}))"
        test = f"{is_marked} AND NOT {is_prose} AND {width} = {len(self.columns)}"
        ((count,),) = rows(self.cursor, f"SELECT count(*) FROM {self.lines()} WHERE {test}")
        if not count:
            return ""
        return (
            f"DuckDB took {self.comment} for the start of a comment, and dropped or cut {count} of"
            f" the rows. If they are data, pass comment=''; if not, comment={self.comment!r}."
        )

    def years(self) -> str:
        """Return a warning if DuckDB reads a header of consecutive years as data, or else ""."""
        if self.has_header or "header" in self.call.given:
            return ""
        fields = "".join(self.first_lines(self.skipped + 1)[-1:]).split(self.separator)
        years = [int(found[0]) for each in fields if (found := YEAR.fullmatch(each.strip('" ')))]
        if len(years) < 2 or any(abs(later - year) != 1 for year, later in pairwise(years)):
            return ""
        return (
            f"DuckDB read the row with {years[0]} and {years[1]} as data. If it names the columns,"
            " pass header=true."
        )

    def is_row(self, line: str) -> bool:
        """Return whether a line has several fields, and is no comment."""
        return self.separator in line and not (self.comment and line.startswith(self.comment))

    def first_lines(self, count: int) -> list[str]:
        return [line or "" for (line,) in rows(self.cursor, f"FROM {self.lines()} LIMIT {count}")]

    def lines(self) -> str:
        """Return the SQL that reads the file's whole lines, as the column `line`."""
        given = {name: value for name, value in self.call.given.items() if name in OF_THE_TEXT}
        return self.call._replace(given=given).sql(AS_LINES)


def sniff(cursor: Any, call: ReaderCall, path: str, options: Options) -> Layout:
    """Run DuckDB's `sniff_csv` on the file at `path`, and return the layout that it detects.

    The sniffer gets the call's own layout options, with `options` added.
    """
    given = {name: value for name, value in call.given.items() if name not in NOT_OF_THE_LAYOUT}
    alone = ReaderCall("csv", literal(path), given)
    query = (
        "SELECT Delimiter, Quote, replace(Comment, '(empty)', ''), SkipRows, HasHeader, Columns"
        f" FROM {alone.sql(options, 'sniff')}"
    )
    return Layout(cursor, call._replace(files=alone.files), *rows(cursor, query)[0])


def caution_about(layout: Layout, path: str) -> str:
    """Return a caution about what DuckDB's layout loses of this file, or "" if nothing is lost."""
    doubt = layout.doubt()
    return doubt and f"Caution: in {os.path.basename(path)}, {doubt}"
