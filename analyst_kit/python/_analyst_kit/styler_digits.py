"""pandas' Styler, and so `to_latex`, keeps a small figure, unless the script has said how.

Such a table is made for people, so other figures keep their six decimals.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .digits import is_whole
from .pandas_digits import Untouched

SMALL = 0.001  # below this, six decimals hold fewer than four digits


def apply(rendering: ModuleType) -> None:
    native = rendering._default_formatter

    def format_cell(value: Any, precision: int, thousands: bool = False) -> Any:
        printed = native(value, precision, thousands)
        if not (isinstance(precision, Untouched) and rendering.is_float(value)):
            return printed
        loses_digits = abs(value) < SMALL and not is_whole(printed, value)
        return f"{value:.{precision}g}" if loses_digits else printed

    vars(rendering)["_default_formatter"] = format_cell
