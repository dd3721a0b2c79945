"""Chooses an Arrow type that holds a column's values exactly, and casts their text to that type."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, time
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

from .connection import Connection, first_value, time_zone
from .summary import Column

TEXT = pa.string()
TIMESTAMPTZ = "timestamp with time zone"
MOST_DIGITS = 38  # DuckDB reads a wider decimal as a float
NOT_FINITE = pa.array(["NaN", "Infinity", "-Infinity"])

# Any other type is text. Small integers are widened, since pandas lets them overflow silently.
TYPES = {
    "smallint": pa.int64(),
    "integer": pa.int64(),
    "bigint": pa.int64(),
    "real": pa.float32(),
    "double precision": pa.float64(),
    "numeric": pa.decimal128(MOST_DIGITS, 0),
    "money": pa.decimal128(MOST_DIGITS, 0),
    "boolean": pa.bool_(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "time without time zone": pa.time64("us"),
    "timestamp without time zone": pa.timestamp("us"),
    TIMESTAMPTZ: pa.timestamp("us", "UTC"),
}
# Without these dtypes, pandas turns an integer column that has a NULL into floats.
NULLABLE_IN_PANDAS = {pa.int64(): "Int64", pa.bool_(): "boolean"}


class Conventions(NamedTuple):
    """The database settings needed to interpret values: the time zone and the scale of `money`."""

    zone: str
    money_scale: int

    @classmethod
    def of(cls, connection: Connection, columns: Sequence[Column]) -> "Conventions":
        has_money = any(column.type == "money" for column in columns)
        money_scale = first_value(connection, "select scale(0::money::numeric)") if has_money else 0
        return cls(time_zone(connection), int(money_scale))


class ColumnType:
    """The Arrow type of a column. `type` is final once `observe` has seen every batch."""

    def __init__(self, column: Column, conventions: Conventions) -> None:
        self.name, self.money_scale = column.name, conventions.money_scale
        self.sql_type = re.sub(r"\(.*\)", "", column.type)
        self.type = self.usual_type = TYPES.get(self.sql_type, TEXT)
        if self.sql_type == TIMESTAMPTZ and is_known_zone(conventions.zone):
            self.type = pa.timestamp("us", conventions.zone)
        self.has_nulls = False
        self.whole_digits = 0
        if declared := re.fullmatch(r"numeric\((\d+),(\d+)\)", column.type):
            precision, scale = map(int, declared.groups())
            if scale <= precision <= MOST_DIGITS:
                self.type = pa.decimal128(precision, scale)

    @property
    def fell_back_to_text(self) -> bool:
        return bool(self.type == TEXT != self.usual_type)

    @property
    def has_zone(self) -> bool:
        return self.sql_type == TIMESTAMPTZ and not self.fell_back_to_text

    def observe(self, values: pa.Array) -> None:
        """Inspect a batch of values, and change the column's type if they do not fit exactly."""
        self.has_nulls |= values.null_count > 0
        if pa.types.is_decimal(self.type):
            self.widen_for(self.plain_text(values))
        elif pa.types.is_temporal(self.type):
            try:
                self.cast(values)
            except (ValueError, OverflowError):  # infinity, BC, a year of five digits, or 24:00
                self.type = TEXT

    def widen_for(self, numbers: pa.Array) -> None:
        """Raise the decimal's scale to fit these numbers, or fall back to text."""
        if pc.any(pc.is_in(numbers, NOT_FINITE)).as_py():
            self.type = TEXT
        elif self.type.precision == MOST_DIGITS:  # a declared precision always fits
            significant = pc.ascii_ltrim(numbers, "-0")
            length, point = pc.binary_length(significant), pc.find_substring(significant, ".")
            whole = pc.if_else(pc.less(point, 0), length, point)
            self.whole_digits = max(self.whole_digits, pc.max(whole).as_py() or 0)
            point_and_fraction = pc.max(pc.subtract(length, whole)).as_py() or 0
            scale = max(self.type.scale, point_and_fraction - 1)
            fits = self.whole_digits + scale <= MOST_DIGITS
            self.type = pa.decimal128(MOST_DIGITS, scale) if fits else TEXT

    def plain_text(self, values: pa.Array) -> pa.Array:
        """Remove the formatting of `money`, and the padding of `char(n)`."""
        if self.sql_type == "money":
            return money_as_number(values, self.money_scale)
        if self.sql_type in ("character", "bpchar"):
            return pc.ascii_rtrim(values, " ")
        return values

    def cast(self, values: pa.Array) -> pa.Array:
        values = self.plain_text(values)
        if self.type == pa.bool_():
            return pc.equal(values, "t")
        if self.type == pa.binary():
            return self.parse_each(values, lambda text: bytes.fromhex(text.removeprefix("\\x")))
        if pa.types.is_time(self.type):
            return self.parse_each(values, parse_time)
        try:
            return values.cast(self.type)
        except pa.ArrowInvalid:
            if not self.has_zone:
                raise
            # Arrow cannot parse a UTC offset with seconds, which most zones had a century ago.
            return self.parse_each(values, parse_timestamp)

    def parse_each(self, values: pa.Array, parse: Callable[[str], object]) -> pa.Array:
        texts = values.to_pylist()
        return pa.array([None if text is None else parse(text) for text in texts], self.type)


def money_as_number(amounts: pa.Array, scale: int) -> pa.Array:
    """Turn amounts in any locale's format, such as `($1,200.50)`, into the text of numbers."""
    digits = pc.replace_substring_regex(amounts, r"\D", "")
    if scale:
        digits = pc.binary_replace_slice(digits, -scale, -scale, ".")
    is_negative = pc.match_substring_regex(amounts, "[-(]")
    return pc.if_else(is_negative, pc.binary_replace_slice(digits, 0, 0, "-"), digits)


def is_known_zone(name: str) -> bool:
    """Return whether Python has a time zone of that name. PostgreSQL also takes POSIX rules."""
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return False
    return True


def parse_time(text: str) -> time:
    if text.startswith("24"):  # newer Pythons read 24:00 as 00:00
        raise ValueError(text)
    return time.fromisoformat(text)


def parse_timestamp(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def schema_of(columns: Sequence[ColumnType]) -> pa.Schema:
    """Return the Arrow schema, with hints that make pandas use nullable types where needed."""
    hints = [
        {"name": each.name, "field_name": each.name, "pandas_type": str(each.type)}
        | {"numpy_type": NULLABLE_IN_PANDAS[each.type], "metadata": None}
        for each in columns
        if each.has_nulls and each.type in NULLABLE_IN_PANDAS
    ]
    for_pandas = json.dumps({"index_columns": [], "columns": hints})
    return pa.schema([(each.name, each.type) for each in columns], {"pandas": for_pandas})
