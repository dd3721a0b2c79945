"""tabulate, and so `to_markdown`, prints every digit that matters, unless given a `floatfmt`."""

from __future__ import annotations

from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

from .digits import FORMAT, is_whole


def apply(library: ModuleType) -> None:
    native, native_format = library.tabulate, library._format

    @wraps(native)
    def tabulate(tabular_data: Any, *arguments: Any, **options: Any) -> Any:
        has_floatfmt = "floatfmt" in options or len(arguments) > 2
        if has_floatfmt:
            return native(tabular_data, *arguments, **options)
        return native(with_own_digits(tabular_data), *arguments, floatfmt=FORMAT, **options)

    def format_cell(value: Any, kind: type, floatfmt: str, *arguments: Any, **options: Any) -> Any:
        """No one format suits every cell in a column of floats."""
        printed = native_format(value, kind, floatfmt, *arguments, **options)
        with suppress(ValueError):  # the cell is empty, or no plain number
            if kind is float and floatfmt is FORMAT:
                return printed if is_whole(printed, value) and "e+" not in printed else str(value)
        return printed

    vars(library).update(tabulate=tabulate, _format=format_cell)


def with_own_digits(table: Any) -> Any:
    """As text, a frame's long ids are not made floats, nor its float32 padded with noise."""
    is_of_floats = hasattr(table, "iloc") and table.to_numpy().dtype.kind == "f"
    return table.astype(str) if is_of_floats else table
