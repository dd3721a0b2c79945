"""Checks each `read_csv`, and each later conversion to dates, against the file's doubts."""

from __future__ import annotations

import os
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..cautions import never_failing
from ..doubts import profiles
from .frames import as_part_of_pandas

if TYPE_CHECKING:
    from .doubts import Read

BY_POSITION = ("errors", "dayfirst", "yearfirst", "utc", "format")  # of `to_datetime`

reads_with_dates: dict[str, Read] = {}  # by path


def apply(pandas: ModuleType) -> None:
    readers = pandas.io.parsers.readers
    native_read, native_next_chunk = readers._read, readers.TextFileReader.read
    native_to_datetime, native_astype = pandas.to_datetime, pandas.Series.astype

    @as_part_of_pandas
    def read(source: Any, options: dict[str, Any]) -> Any:
        doubtful = None
        with never_failing():
            doubtful = doubtful_read(source, options)
        result = native_read(source, options)
        if isinstance(result, readers.TextFileReader):
            result._doubtful_read = doubtful
            return result
        return checked(result, doubtful)

    @as_part_of_pandas
    def next_chunk(self: Any, nrows: int | None = None) -> Any:
        return checked(native_next_chunk(self, nrows), getattr(self, "_doubtful_read", None))

    @wraps(native_to_datetime)
    @as_part_of_pandas
    def to_datetime(arg: Any, *arguments: Any, **options: Any) -> Any:
        result = native_to_datetime(arg, *arguments, **options)
        if reads_with_dates:
            check_conversion(arg, dict(zip(BY_POSITION, arguments, strict=False), **options))
        return result

    @wraps(native_astype)
    @as_part_of_pandas
    def astype(self: Any, *arguments: Any, **options: Any) -> Any:
        result = native_astype(self, *arguments, **options)
        if reads_with_dates and result.dtype.kind == "M":
            check_conversion(self, {"format": "mixed"})  # it reads each date by itself
        return result

    readers._read = read
    readers.TextFileReader.read = next_chunk
    vars(pandas)["to_datetime"] = to_datetime
    pandas.Series.astype = astype


def doubtful_read(source: Any, options: dict[str, Any]) -> Read | None:
    """Return a `Read` that will check this `read_csv` call, or None if the source has no doubts."""
    if options.get("engine") == "python-fwf":
        return None
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(os.fsdecode(source))
        doubts = profiles.doubts_of_file(path)
    else:
        path, doubts = profiles.path_of(source), profiles.doubts_of_stream(source)
    if not (doubts and profiles.is_doubtful(doubts)):
        return None
    from .doubts import Read

    return Read(path, doubts, options)


def check_conversion(values: Any, options: dict[str, Any]) -> None:
    """Check a conversion to dates against the latest read that the values may have come from."""
    with never_failing():
        for read in reversed(list(reads_with_dates.values())):
            if read.check_conversion(values, options):
                return


def checked(table: Any, read: Read | None) -> Any:
    """Print any cautions about how the table was read, and return the table unchanged."""
    if read:
        with never_failing():
            read.check(table)
            if read.dates:
                reads_with_dates.pop(read.path, None)  # the latest goes last
                reads_with_dates[read.path] = read
    return table
