"""Makes tabulate, and so `to_markdown`, print every digit that matters, unless given `floatfmt`."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from ..digits import FORMAT, shows_all_digits


def apply(library: ModuleType) -> None:
    native_normalize, native_format = library._normalize_tabular_data, library._format
    # Change the default in place, since warnings would point at a wrapper round `tabulate`.
    headers, tablefmt, _, *others = library.tabulate.__defaults__
    library.tabulate.__defaults__ = (headers, tablefmt, FORMAT, *others)

    def normalize(table: Any, *arguments: Any, **options: Any) -> Any:
        has_default_format = sys._getframe(1).f_locals.get("floatfmt") is FORMAT
        table = floats_as_text(table) if has_default_format else table
        return native_normalize(table, *arguments, **options)

    def format_cell(value: Any, kind: type, floatfmt: str, *arguments: Any, **options: Any) -> Any:
        """Format a cell, and fall back to `str` if the column's format would lose its digits."""
        printed = native_format(value, kind, floatfmt, *arguments, **options)
        with suppress(ValueError):  # the cell is empty, or no plain number
            if kind is float and floatfmt is FORMAT:
                return (
                    printed
                    if shows_all_digits(printed, value) and "e+" not in printed
                    else str(value)
                )
        return printed

    vars(library).update(_normalize_tabular_data=normalize, _format=format_cell)


def floats_as_text(table: Any) -> Any:
    """Convert a pandas table to text if tabulate would read it as one array of floats.

    That array would round long ids, and pad float32 values with false digits.
    """
    is_of_floats = hasattr(table, "iloc") and table.to_numpy().dtype.kind == "f"
    return table.astype(str) if is_of_floats else table
