"""Keeps pandas from shifting the columns when each row but the header ends in a separator.

pandas mistakes such rows for R's format, in which each row starts with a row name.
"""

from __future__ import annotations

import csv
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from .frames import as_part_of_pandas

# Options that read each field as raw text, keeping the script's layout options.
AS_TEXT = {
    "chunksize": 10_000, "converters": None, "dtype": object, "index_col": None, "na_filter": False,
    "parse_dates": False, "skipfooter": 0, "usecols": None,
}  # fmt: skip
FIRST_ROW_WITH_QUOTES = {"dialect": None, "index_col": False, "nrows": 1, "quoting": csv.QUOTE_NONE}
CAUTION = (
    "Caution: the rows have more fields than the header, so pandas shifted the columns."
    " Unless each row starts with a row name, pass {}."
)

Chunks = Callable[..., Iterator[Any]]  # reads the source again, with these options


def apply(pandas: ModuleType) -> None:
    reader: Any = pandas.io.parsers.TextFileReader
    native = reader._make_engine
    plain_reader = type("PlainReader", (reader,), {"_make_engine": native})

    def read_again(source: Any, start: int, **options: Any) -> Iterator[Any]:
        rewind(source, start)
        with plain_reader(source, **options) as chunks:
            yield from chunks

    @as_part_of_pandas
    def make_engine(self: Any, source: Any, engine: str = "c") -> Any:
        start = start_position(source)
        parser = native(self, source, engine)
        if engine not in ("c", "python") or isinstance(source, list) or not parser._implicit_index:
            return parser
        if start is None:
            caution_about_shift(self.options["header"])
            return parser
        self.handles.close()
        lenient = {"engine": engine, "on_bad_lines": parser.BadLineHandleMethod.BLHM_SKIP}
        chunks = partial(read_again, source, start, **{**self.orig_options, **AS_TEXT, **lenient})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first parser has given the header's warnings
            self.options.update(options_for_surplus(chunks, self.options, engine))
            rewind(source, start)
            return native(self, source, engine)

    reader._make_engine = make_engine


def start_position(source: Any) -> int | None:
    """Return the offset from which a path or file can be read again, or None if it cannot be."""
    if isinstance(source, (str, os.PathLike)):
        return 0 if os.path.isfile(os.path.expanduser(source)) else None
    try:
        return int(source.tell()) if source.seekable() else None
    except (AttributeError, OSError, ValueError):
        return None


def rewind(source: Any, start: int) -> None:
    if hasattr(source, "seek"):
        source.seek(start)


def options_for_surplus(chunks: Chunks, options: dict[str, Any], engine: str) -> dict[str, Any]:
    """Return the parser options that drop an empty extra field. Print a caution if in doubt."""
    with suppress(ValueError, csv.Error, StopIteration):  # the script may not want the faulty rows
        is_filled = surplus_fillings(chunks)
        if is_filled == {True}:  # as in a file from R
            return {}
        rows = next(chunks())
        has_one_header = rows.columns.nlevels == 1  # with more, pandas refuses the options below
        if is_filled == {False} and has_one_header and not may_have_row_names(rows, chunks):
            # With index_col=False alone, pandas would warn of a loss of data.
            every_column = {"usecols": list(range(len(rows.columns)))}
            usecols = every_column if options["usecols"] is None else {}
            if options["index_col"] is None:
                return {"index_col": False, **usecols}
            if usecols and engine == "c":
                return usecols
    caution_about_shift(options["header"])
    return {}


def caution_about_shift(header: Any) -> None:
    """Print the caution, with a cure that suits the script's `header`."""
    cure = "index_col=False"
    if hasattr(header, "__len__") and len(header) > 1:  # pandas refuses that option with these
        first, *others = map(int, header)
        cure = f"header={first}, skiprows={others}, {cure}"
    print(CAUTION.format(cure), file=sys.stderr)


def surplus_fillings(chunks: Chunks) -> set[bool]:
    """Return which states the fields beyond the header's occur in: True (filled), False (empty)."""
    is_filled: set[bool] = set()
    for chunk in chunks():
        surplus = chunk.iloc[:, -chunk.index.nlevels :].fillna("")
        is_filled |= {bool(field.strip()) for field in set(surplus.to_numpy().flat)}
        if len(is_filled) > 1:
            break
    return is_filled


def may_have_row_names(rows: Any, chunks: Chunks) -> bool:
    """Return whether the rows start as R starts them: with 1, 2, 3, or with unique quoted names."""
    if list(rows.index.map(str)) == [str(number + 1) for number in range(len(rows))]:
        return True
    if rows.index.nlevels > 1 or not rows.index.is_unique:
        return False
    (first_row,) = chunks(**FIRST_ROW_WITH_QUOTES)
    return bool(first_row.iloc[0, 0].startswith('"'))
