"""With a separator at the end of each row but the header, each column keeps its own name.

pandas takes such rows for R's, which start with a row name, and so shifts every column.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

# Reads each field as it stands, in the layout that the script gave.
AS_TEXT = {
    "chunksize": 10_000, "converters": None, "dtype": object, "index_col": None, "na_filter": False,
    "parse_dates": False, "skipfooter": 0, "usecols": None,
}  # fmt: skip
CAUTION = (
    "Caution: the rows have more fields than the header, so pandas shifted the columns."
    " Unless each row starts with a row name, pass index_col=False."
)


def apply(pandas: ModuleType) -> None:
    reader: Any = pandas.io.parsers.TextFileReader
    native = reader._make_engine
    plain_reader = type("PlainReader", (reader,), {"_make_engine": native})

    def make_engine(self: Any, source: Any, engine: str = "c") -> Any:
        start = position(source)
        parser = native(self, source, engine)
        if engine not in ("c", "python") or isinstance(source, list) or not parser._implicit_index:
            return parser
        if start is None:
            print(CAUTION, file=sys.stderr)
            return parser
        self.handles.close()
        rewind(source, start)
        lenient = {"engine": engine, "on_bad_lines": parser.BadLineHandleMethod.BLHM_SKIP}
        with plain_reader(source, **{**self.orig_options, **AS_TEXT, **lenient}) as chunks:
            width = width_if_surplus_is_empty(chunks)
        rewind(source, start)
        if width:
            self.options.update(without_surplus(self.options, engine, width))
        return native(self, source, engine)

    reader._make_engine = make_engine


def position(source: Any) -> int | None:
    """Where it can be read from again, if it can."""
    if isinstance(source, (str, os.PathLike)):
        return 0 if os.path.isfile(os.path.expanduser(source)) else None
    try:
        return int(source.tell()) if source.seekable() else None
    except (AttributeError, OSError, ValueError):
        return None


def rewind(source: Any, start: int) -> None:
    if hasattr(source, "seek"):
        source.seek(start)


def width_if_surplus_is_empty(chunks: Any) -> int | None:
    """The header's width, if no row has anything past it. R's rows all have."""
    width, is_filled = None, set()
    for chunk in chunks:
        surplus = chunk.iloc[:, -chunk.index.nlevels :].fillna("")
        is_filled |= {bool(field.strip()) for field in set(surplus.to_numpy().flat)}
        if len(is_filled) > 1:
            print(CAUTION, file=sys.stderr)
            return None
        width = len(chunk.columns)
    return None if any(is_filled) else width


def without_surplus(options: dict[str, Any], engine: str, width: int) -> dict[str, Any]:
    if options["index_col"] is None:
        return {"index_col": False}
    if options["usecols"] is None and engine == "c":
        return {"usecols": list(range(width))}
    print(CAUTION, file=sys.stderr)
    return {}
