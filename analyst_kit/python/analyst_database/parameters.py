"""Writes a query's parameters into its SQL, as literals.

The helper reads rows with COPY, which takes no parameters. A literal here has only letters, digits
and escapes between its quotes. So a value cannot end a string or a comment, even if the SQL has a
placeholder inside one.
"""

import re
from collections.abc import Iterable, Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd  # type: ignore[import-untyped]

Parameters = Iterable[Any] | Mapping[str, Any]

PLACEHOLDER = re.compile(r"%(?:\((?P<name>[^)]+)\))?(?P<letter>.?)", re.DOTALL)
ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
LISTS = (list, tuple, set, frozenset, range, np.ndarray, pd.Series, pd.Index)
ARRAYS = (*LISTS, pd.api.extensions.ExtensionArray)
ONLY_TWO_STYLES = "With parameters, a placeholder is %s or %(name)s, and a plain % is written %%."


def bind(sql: str, parameters: Parameters) -> str:
    """Replace each `%s` or `%(name)s` with its value, and `%%` with `%`."""
    placeholders = [each for each in PLACEHOLDER.finditer(sql) if each[0] != "%%"]
    if any(each["letter"] != "s" for each in placeholders):
        raise ValueError(ONLY_TWO_STYLES)
    values = iter(values_for([each["name"] for each in placeholders], parameters))
    return PLACEHOLDER.sub(lambda each: "%" if each[0] == "%%" else literal(next(values)), sql)


def values_for(names: list[str | None], parameters: Parameters) -> list[Any]:
    """Return a value for each placeholder, given its name. A `%s` has the name None."""
    if isinstance(parameters, Mapping):
        if None in names:
            raise TypeError("%s takes a list of parameters. With a dict, write %(name)s.")
        if missing := [name for name in names if name not in parameters]:
            raise ValueError(f"The parameter {missing[0]!r} is missing.")
        return [parameters[name] for name in names if name]
    if isinstance(parameters, (str, bytes, Set)) or not isinstance(parameters, Iterable):
        raise TypeError("The parameters must be a list or a dict, as in query(sql, [value]).")
    if any(names):
        raise TypeError("%(name)s takes a dict of parameters. With a list, write %s.")
    values = list(parameters)
    if len(values) != len(names):
        raise ValueError(f"The SQL has {len(names)} placeholders for {len(values)} parameters.")
    return values


def literal(value: Any) -> str:
    value = native(value)
    if value is None:
        return " NULL "
    if isinstance(value, str):
        return f" E'{value.translate(ESCAPES)}' "  # untyped, so it can stand for a date or an enum
    if isinstance(value, ARRAYS):
        return array_literal([native(each) for each in value])
    text, type_name = text_and_type(value)
    return f"{literal(text)}::{type_name} "


def array_literal(items: list[Any]) -> str:
    if not all(each is None or isinstance(each, str) for each in items):
        return f" array[{','.join(map(literal, items))}] "
    # ARRAY[] would have the type text[], which cannot be compared with a date or an enum.
    escaped = (each and re.sub(r'["\\]', r"\\\g<0>", each) for each in items)
    elements = ",".join("NULL" if each is None else f'"{each}"' for each in escaped)
    return literal(f"{{{elements}}}")


def native(value: Any) -> Any:
    """Convert a numpy scalar to a standard value, and pandas' NA or NaT to None."""
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    elif isinstance(value, np.timedelta64):
        value = pd.Timedelta(value)
    elif isinstance(value, np.generic):
        value = value.item()
    return None if value is pd.NA or value is pd.NaT else value


def text_and_type(value: object) -> tuple[str, str]:
    match value:
        case bool():
            return str(value), "bool"
        case int():
            bits = value.bit_length()
            return str(int(value)), "int4" if bits < 32 else "int8" if bits < 64 else "numeric"
        case float():
            return str(value), "float8"
        case Decimal():
            return str(value), "numeric"
        case datetime():
            return value.isoformat(), "timestamptz" if value.tzinfo else "timestamp"
        case date():
            return value.isoformat(), "date"
        case time():
            return value.isoformat(), "timetz" if value.tzinfo else "time"
        case timedelta():
            return f"{value.days} days {value.seconds:+}.{value.microseconds:06} s", "interval"
        case bytes() | bytearray():
            return f"\\x{value.hex()}", "bytea"
        case UUID():
            return str(value), "uuid"
    raise TypeError(f"A parameter cannot be a {type(value).__name__}. Pass it as text.")
