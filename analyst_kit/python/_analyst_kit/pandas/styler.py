"""Keeps pandas' Styler, and so `to_latex`, from printing a small number as 0.000000.

Such a table is made for people, so other figures keep their six decimals. A script's own precision
wins.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..digits import shows_all_digits
from .digits import DefaultPrecision

SMALL = 0.001  # below this, six decimals hold fewer than four digits


def apply(rendering: ModuleType) -> None:
    native = rendering._default_formatter

    def format_cell(value: Any, precision: int, thousands: bool = False) -> Any:
        printed = native(value, precision, thousands)
        if not (isinstance(precision, DefaultPrecision) and rendering.is_float(value)):
            return printed
        loses_digits = abs(value) < SMALL and not shows_all_digits(printed, value)
        return f"{value:.{precision}g}" if loses_digits else printed

    vars(rendering)["_default_formatter"] = format_cell
