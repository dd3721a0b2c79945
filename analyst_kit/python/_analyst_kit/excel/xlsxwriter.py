"""Makes XlsxWriter store a formula's real result of 0 as 0.0, since it writes 0 for no result."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

WRITERS = ("write_formula", "write_array_formula", "write_dynamic_array_formula")


def apply(xlsxwriter: ModuleType) -> None:
    sheet = xlsxwriter.worksheet.Worksheet
    for name in WRITERS:
        setattr(sheet, name, with_marked_zero(getattr(sheet, name)))


def with_marked_zero(write: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that writes a formula, so that a result of 0 is passed as 0.0.

    The result is either the `value` keyword or the last positional argument.
    """

    @wraps(write)
    def call(sheet: Any, /, *arguments: Any, **options: Any) -> Any:
        if is_integer_zero(options.get("value")):
            options["value"] = 0.0
        elif arguments and not options and is_integer_zero(arguments[-1]):
            arguments = (*arguments[:-1], 0.0)
        return write(sheet, *arguments, **options)

    return call


def is_integer_zero(value: object) -> bool:
    return not isinstance(value, str) and str(value) == "0"
