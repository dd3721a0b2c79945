"""Finds the Arrow type that holds all of a column's values exactly, and casts their text to it."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime, time

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

from .summary import Column

TEXT = pa.string()
MOMENT = pa.timestamp("us", "UTC")
MOST_DIGITS = 38  # DuckDB reads a wider decimal as a float
NOT_FINITE = pa.array(["NaN", "Infinity", "-Infinity"])

# Any other type is text. Small integers are widened, since pandas lets them overflow in silence.
TYPES = {
    "smallint": pa.int64(),
    "integer": pa.int64(),
    "bigint": pa.int64(),
    "real": pa.float32(),
    "double precision": pa.float64(),
    "numeric": pa.decimal128(MOST_DIGITS, 0),
    "boolean": pa.bool_(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "time without time zone": pa.time64("us"),
    "timestamp without time zone": pa.timestamp("us"),
    "timestamp with time zone": MOMENT,
}
# Without these, pandas turns integers beside a NULL into floats.
NULLABLE_IN_PANDAS = {pa.int64(): "Int64", pa.bool_(): "boolean"}


class ColumnType:
    """`type` is final once it has observed every batch."""

    def __init__(self, column: Column) -> None:
        self.name = column.name
        self.type = self.usual = TYPES.get(re.sub(r"\(.*\)", "", column.type), TEXT)
        self.has_nulls = False
        self.whole_digits = 0
        if declared := re.fullmatch(r"numeric\((\d+),(\d+)\)", column.type):
            precision, scale = map(int, declared.groups())
            if scale <= precision <= MOST_DIGITS:
                self.type = pa.decimal128(precision, scale)

    @property
    def fell_back_to_text(self) -> bool:
        return bool(self.type == TEXT != self.usual)

    def observe(self, values: pa.Array) -> None:
        self.has_nulls |= values.null_count > 0
        if pa.types.is_decimal(self.type):
            self.widen_for(values)
        elif pa.types.is_temporal(self.type):
            try:
                self.cast(values)
            except (ValueError, OverflowError):  # infinity, BC, a year of five digits, or 24:00
                self.type = TEXT

    def widen_for(self, numbers: pa.Array) -> None:
        if pc.any(pc.is_in(numbers, NOT_FINITE)).as_py():
            self.type = TEXT
        elif self.type.precision == MOST_DIGITS:  # any less was declared, so all values fit
            significant = pc.ascii_ltrim(numbers, "-0")
            length, point = pc.binary_length(significant), pc.find_substring(significant, ".")
            whole = pc.if_else(pc.less(point, 0), length, point)
            self.whole_digits = max(self.whole_digits, pc.max(whole).as_py() or 0)
            point_and_fraction = pc.max(pc.subtract(length, whole)).as_py() or 0
            scale = max(self.type.scale, point_and_fraction - 1)
            fits = self.whole_digits + scale <= MOST_DIGITS
            self.type = pa.decimal128(MOST_DIGITS, scale) if fits else TEXT

    def cast(self, values: pa.Array) -> pa.Array:
        if self.type == pa.bool_():
            return pc.equal(values, "t")
        if self.type == pa.binary():
            return self.parsed(values, lambda text: bytes.fromhex(text.removeprefix("\\x")))
        if pa.types.is_time(self.type):
            return self.parsed(values, time_of_day)
        try:
            return values.cast(self.type)
        except pa.ArrowInvalid:
            if self.type != MOMENT:
                raise
            # Arrow reads no offset with seconds, which most zones had a century ago.
            return self.parsed(values, moment)

    def parsed(self, values: pa.Array, parse: Callable[[str], object]) -> pa.Array:
        texts = values.to_pylist()
        return pa.array([None if text is None else parse(text) for text in texts], self.type)


def time_of_day(text: str) -> time:
    if text.startswith("24"):  # newer Pythons read it as 00:00
        raise ValueError(text)
    return time.fromisoformat(text)


def moment(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def schema_of(columns: list[ColumnType]) -> pa.Schema:
    hints = [
        {"name": each.name, "field_name": each.name, "pandas_type": str(each.type)}
        | {"numpy_type": NULLABLE_IN_PANDAS[each.type], "metadata": None}
        for each in columns
        if each.has_nulls and each.type in NULLABLE_IN_PANDAS
    ]
    for_pandas = json.dumps({"index_columns": [], "columns": hints})
    return pa.schema([(each.name, each.type) for each in columns], {"pandas": for_pandas})
