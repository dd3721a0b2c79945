"""How a float is printed when a library's own way would drop digits that matter."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = ".15g"  # any further digit is the noise of arithmetic, as in 0.1 + 0.2


def all_digits(number: Any) -> str:
    value = float(str(number))  # a float32 has fewer digits than the float that it would make
    return repr(value if abs(value) >= 1e15 else float(format(value, FORMAT)))


def is_whole(printed: str, number: Any) -> bool:
    return repr(float(printed)) == all_digits(number)
