"""tabulate, and so `to_markdown`, prints every digit that matters, unless given a `floatfmt`."""

from __future__ import annotations

from functools import wraps
from types import ModuleType
from typing import Any

from .digits import FORMAT


def apply(library: ModuleType) -> None:
    native = library.tabulate

    @wraps(native)
    def tabulate(tabular_data: Any, *arguments: Any, **options: Any) -> Any:
        has_floatfmt = "floatfmt" in options or len(arguments) > 2
        if has_floatfmt:
            return native(tabular_data, *arguments, **options)
        return native(with_own_digits(tabular_data), *arguments, floatfmt=FORMAT, **options)

    vars(library)["tabulate"] = tabulate


def with_own_digits(table: Any) -> Any:
    """As text, a frame's long ids are not made floats, nor its float32 padded with noise."""
    is_of_floats = hasattr(table, "iloc") and table.to_numpy().dtype.kind == "f"
    return table.astype(str) if is_of_floats else table
