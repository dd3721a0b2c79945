"""Cautions when blanks make pandas read a column of long ids as floats, which lose digits."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..cautions import caution_once
from ..digits import LONG
from .frames import as_part_of_pandas

TOO_LONG_FOR_AN_ID = 1e20
# With SQL and JSON, pandas makes the floats before it applies a dtype.
TEXT_ADVICE = "pass dtype='Int64' or str for that column"
SQL_ADVICE = "pass dtype_backend='numpy_nullable'"
JSON_ADVICE = "parse it with the json module, then use pd.DataFrame(records, dtype=object)"


def apply(pandas: ModuleType) -> None:
    readers = pandas.io.parsers.readers
    json_reader = pandas.io.json._json.JsonReader
    native_read = readers.TextFileReader.read  # a workbook's cells go through it too
    native_read_large = readers._read_csv_parallel  # it does not call the method above
    native_from_rows = pandas.io.sql._convert_arrays_to_dataframe
    native_from_json = json_reader._get_object_parser

    @as_part_of_pandas
    def read(self: Any, nrows: int | None = None) -> Any:
        return caution_about_ids(
            native_read(self, nrows), TEXT_ADVICE, self.orig_options.get("dtype")
        )

    @as_part_of_pandas
    def read_large(path: str, options: dict[str, Any], *arguments: Any) -> Any:
        table = native_read_large(path, options, *arguments)
        return caution_about_ids(table, TEXT_ADVICE, options.get("dtype"))

    @as_part_of_pandas
    def from_rows(*arguments: Any, **options: Any) -> Any:
        return caution_about_ids(native_from_rows(*arguments, **options), SQL_ADVICE)

    @as_part_of_pandas
    def from_json(self: Any, json: str) -> Any:
        return caution_about_ids(native_from_json(self, json), JSON_ADVICE)

    readers.TextFileReader.read = read
    readers._read_csv_parallel = read_large
    pandas.io.sql._convert_arrays_to_dataframe = from_rows
    json_reader._get_object_parser = from_json


def caution_about_ids(table: Any, advice: str, own_types: Any = None) -> Any:
    """Print a caution if long ids in the table were rounded, and return the table unchanged.

    Columns whose type the script chose, in `own_types`, get no caution.
    """
    has_one_own_type = own_types is not None and not isinstance(own_types, dict)
    if has_one_own_type or not hasattr(table, "columns"):
        return table
    names = [name for name in rounded_columns(table) if name not in (own_types or {})]
    line = (
        f"Caution: blanks made floats of the long integers in {', '.join(map(repr, names))},"
        f" so their last digits may be wrong. If they are ids, {advice}."
    )
    if names:
        caution_once(line, about=f"long ids in {names}")  # pyarrow's check may have reported them
    return table


def rounded_columns(table: Any) -> Iterator[object]:
    """Yield the name of each float column or index level that looks like long ids with blanks."""
    levels = map(table.index.get_level_values, range(table.index.nlevels))
    for column in (*levels, *(column for _, column in table.items())):
        if column.dtype == "float64" and are_long_ids_and_blanks(column.to_numpy()):
            yield column.name


def are_long_ids_and_blanks(values: Any) -> bool:
    """Return whether the floats are blanks and whole numbers, the largest too long to be exact."""
    is_blank = values != values
    if not is_blank.any():
        return False
    sizes = abs(values[~is_blank])
    is_long = LONG <= sizes.max(initial=0) < TOO_LONG_FOR_AN_ID
    return bool(is_long and (sizes == sizes.round()).all())
