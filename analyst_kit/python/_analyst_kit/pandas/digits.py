"""Makes pandas print every digit that matters, unless the script has chosen a format."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..digits import all_digits, shows_all_digits

DECIMALS = 6
LARGE = 1e6  # above this, pandas may turn to an exponent


class DefaultPrecision(int):
    """Marks the kit's default precision, to tell it from an equal number that a script set."""


def apply(pandas: ModuleType) -> None:
    # The public `display.float_format` would win over a script's own `display.precision`.
    pandas.set_option("display.precision", DefaultPrecision(DECIMALS))
    pandas.set_option("styler.format.precision", DefaultPrecision(DECIMALS))  # for `styler`
    display = pandas.options.display
    formatter = pandas.io.formats.format._GenericArrayFormatter
    native_init = formatter.__init__

    def init(self: Any, *arguments: Any, **options: Any) -> None:
        native_init(self, *arguments, **options)
        own = (self.formatter, self.float_format, display.chop_threshold)
        if any(own) or not isinstance(display.precision, DefaultPrecision):
            return
        may_have_floats = self.values.dtype.kind in "fO" and hasattr(self.values, "flat")
        if may_have_floats and any(map(loses_digits, self.values.flat)):
            space = " " if self.leading_space else ""
            self.float_format = lambda x: space + all_digits(x).replace(".", self.decimal)

    def loses_digits(value: Any) -> bool:
        if not pandas.api.types.is_float(value):
            return False
        is_large = LARGE < abs(float(value)) < float("inf")
        return is_large or not shows_all_digits(f"{value:.{DECIMALS}f}", value)

    formatter.__init__ = init
