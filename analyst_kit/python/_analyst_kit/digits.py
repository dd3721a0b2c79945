"""How a float is printed when a library's own way would drop digits that matter."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = ".15g"  # any further digit is the noise of arithmetic, as in 0.1 + 0.2
CENTS_BEYOND_FORMAT = 1e13


def all_digits(number: Any) -> str:
    value = float(str(number))  # a float32 has fewer digits than the float that it would make
    if abs(value) >= CENTS_BEYOND_FORMAT:
        return repr(round(value, 2))
    return repr(float(format(value, FORMAT)))


def is_whole(printed: str, number: Any) -> bool:
    return repr(float(printed)) == all_digits(number)
