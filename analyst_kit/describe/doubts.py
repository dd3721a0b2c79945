"""Defines and loads doubts: what a text table may silently lose when read with default options.

Doubts are plain JSON data, and importing this module loads no library. The catalogue stores each
profiled file's doubts in `$ANALYST_DOUBTS_FOLDER`, along with the findings of DuckDB's scan.
Commands only read that folder.
"""

import json
import os
from contextlib import suppress
from typing import Any, Literal, NotRequired, Required, TypedDict, cast

FOLDER_VARIABLE = "ANALYST_DOUBTS_FOLDER"
FINDINGS_PREFIX = "duckdb-"

DateOrder = Literal["day first", "month first", "year first"]
Kind = Literal[
    # Of a column.
    "missing_codes",  # words such as NA or None, which pandas reads as missing
    "leading_zeros",  # as in 007, but not in 09
    "long_ids",  # whole numbers with more digits than a float holds
    "number_separators",  # a thousands separator, or a decimal comma
    "number_signs",  # a currency or percent sign, brackets, or spaces between thousands
    "date_order",  # dates in digits that do not begin with a four-digit year
    "stray_words",  # a few words among numbers or dates
    "missing_figures",  # a code such as NA among numbers, which DuckDB takes for a word
    # Of the rows.
    "titles",  # lines above the header
    "row_width",  # more or fewer fields than the header has
    "open_quote",  # a quote that is never closed, and so swallows the rows below it
    "total_row",
    "second_header",  # the header again, a row of units, or the top of another table
]


class Doubt(TypedDict, total=False):
    """One doubt. Its `text` and `examples` are safe to show: they never hold a secret."""

    kind: Required[Kind]
    text: Required[str]  # a phrase that states the doubt
    rows: Required[int]  # how many rows it concerns
    examples: list[str]  # some of a column's values or of a row's cells, unless private
    lines: list[int]  # for a doubt about rows: the first few line numbers, counted from 1
    fields: int  # row_width: how many fields the odd rows have
    decimal: str  # number_separators: "." or ",", or "" if the column has both styles
    thousands: str  # number_separators: "." or ",", or "" if there is none
    is_sure: bool  # number_separators: whether the file proves `decimal` and `thousands`
    orders: list[DateOrder]  # date_order: the orders that fit every date
    date_format: str  # date_order: for `strptime`, if one order fits
    date_formats: list[str]  # date_order: for the first date, in each order that may be right
    has_short_years: bool  # date_order


class ColumnDoubts(TypedDict):
    name: str  # as the header has it, or "" if it has none that can be shown
    place: int  # from 0
    type: str  # what it mostly holds: "numbers", "dates" or "text"
    doubts: list[Doubt]


class FileDoubts(TypedDict):
    """A text table's layout and doubts, from every row. A clean file's two lists are empty."""

    separator: str  # "" for a single column
    header_line: int  # from 1, or 0 if the file seems to have no header
    fields: int  # in the header
    names: list[str]  # of every column, as in `ColumnDoubts`; none if they may be secrets
    rows: int  # below the header, less those that are blank or have no separator
    of_columns: list[ColumnDoubts]  # the doubtful columns only
    of_rows: list[Doubt]
    pandas_options: list[str]  # the arguments that the catalogue advises for `read_csv`, as code
    duckdb_options: list[str]  # the same for DuckDB's `read_csv`, as SQL
    is_excerpt: NotRequired[Literal[True]]  # only the file's start and end were profiled


def stored_doubts(path: str | os.PathLike[str]) -> FileDoubts | None:
    """Return the doubts that the catalogue stored for the file as it is now, or else None."""
    return cast(FileDoubts | None, load(path, ""))


def stored_findings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the stored findings of DuckDB's scan of this version of the file, or {}.

    They are keyed by the kind of reader: "csv" or "json".
    """
    return load(path, FINDINGS_PREFIX) or {}


def load(path: str | os.PathLike[str], prefix: str) -> Any:
    with suppress(KeyError, OSError, ValueError):
        stored = os.path.join(os.environ[FOLDER_VARIABLE], prefix + stored_name(os.stat(path)))
        with open(stored, "rb") as file:
            return json.load(file)
    return None


def find_doubts(path: str | os.PathLike[str]) -> FileDoubts | None:
    """Profile every row of the file now, with Arrow, and return its doubts.

    Return None if the file is no text table, or if its rows cannot be read to the end.
    """
    from .text_table import doubts_of

    return doubts_of(path)


def stored_name(status: os.stat_result) -> str:
    """Return the name under which a file's doubts are stored. Any change to the file changes it."""
    return f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}.json"
