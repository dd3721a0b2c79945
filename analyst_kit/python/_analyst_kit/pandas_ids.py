"""Cautions that a blank has made floats of a column of long ids, which so lose digits."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

LONG = 2.0**53  # from here on, a float does not have every integer
TOO_LONG_FOR_AN_ID = 1e20
# With SQL and JSON, pandas makes the floats before it applies a dtype.
TEXT_CURE = "pass dtype='Int64' or str for that column"
SQL_CURE = "pass dtype_backend='numpy_nullable'"
JSON_CURE = "parse it with the json module, then use pd.DataFrame(records, dtype=object)"

said: set[str] = set()


def apply(pandas: ModuleType) -> None:
    readers = pandas.io.parsers.readers
    json_reader = pandas.io.json._json.JsonReader
    native_read = readers.TextFileReader.read  # a workbook's cells go through it too
    native_read_large = readers._read_csv_parallel
    native_from_rows = pandas.io.sql._convert_arrays_to_dataframe
    native_from_json = json_reader._get_object_parser

    def read(self: Any, nrows: int | None = None) -> Any:
        return checked(native_read(self, nrows), TEXT_CURE, self.orig_options.get("dtype"))

    def read_large(path: str, options: dict[str, Any], *arguments: Any) -> Any:
        table = native_read_large(path, options, *arguments)
        return checked(table, TEXT_CURE, options.get("dtype"))

    def from_rows(*arguments: Any, **options: Any) -> Any:
        return checked(native_from_rows(*arguments, **options), SQL_CURE)

    def from_json(self: Any, json: str) -> Any:
        return checked(native_from_json(self, json), JSON_CURE)

    readers.TextFileReader.read = read
    readers._read_csv_parallel = read_large
    pandas.io.sql._convert_arrays_to_dataframe = from_rows
    json_reader._get_object_parser = from_json


def checked(table: Any, cure: str, own_types: Any = None) -> Any:
    has_one_own_type = own_types is not None and not isinstance(own_types, dict)
    if has_one_own_type or not hasattr(table, "columns"):
        return table
    names = [name for name in rounded_columns(table) if name not in (own_types or {})]
    line = (
        f"Caution: blanks made floats of the long integers in {', '.join(map(repr, names))},"
        f" so their last digits may be wrong. If they are ids, {cure}."
    )
    if names and line not in said:
        said.add(line)
        print(line, file=sys.stderr)
    return table


def rounded_columns(table: Any) -> Iterator[object]:
    levels = map(table.index.get_level_values, range(table.index.nlevels))
    for column in (*levels, *(column for _, column in table.items())):
        if column.dtype == "float64" and are_long_ids_and_blanks(column.to_numpy()):
            yield column.name


def are_long_ids_and_blanks(values: Any) -> bool:
    is_blank = values != values
    if not is_blank.any():
        return False
    sizes = abs(values[~is_blank])
    is_long = LONG <= sizes.max(initial=0) < TOO_LONG_FOR_AN_ID
    return bool(is_long and (sizes == sizes.round()).all())
