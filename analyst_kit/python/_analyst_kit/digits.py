"""Formats a float where a library's own format would drop digits that matter."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = ".15g"  # any further digit is the noise of arithmetic, as in 0.1 + 0.2
CENTS_BEYOND_FORMAT = 1e13
LONG = 2**53  # above this, a float cannot represent every integer


def all_digits(number: Any) -> str:
    """Format a number with up to 15 significant digits, or to the cent if it is very large."""
    value = float(str(number))  # via str, so that a float32 gains no false digits
    if abs(value) >= CENTS_BEYOND_FORMAT:
        return repr(round(value, 2))
    return repr(float(format(value, FORMAT)))


def shows_all_digits(printed: str, number: Any) -> bool:
    """Return whether the text `printed` keeps every digit of `number` that `all_digits` would."""
    return repr(float(printed)) == all_digits(number)
