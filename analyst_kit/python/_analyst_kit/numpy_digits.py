"""numpy prints an array with every digit that matters, unless the script has said how."""

from __future__ import annotations

from .digits import all_digits, is_whole

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

UNTOUCHED = (8, "maxprec", False, "-")  # precision, floatmode, suppress and sign


def apply(numpy: ModuleType) -> None:
    # The public `formatter` option would win over a script's own `precision`.
    printing = numpy._core.arrayprint
    native_format = printing.FloatingFormat

    def choose_format(shown: Any, *settings: Any, **options: Any) -> Any:
        native = native_format(shown, *settings, **options)
        if settings != UNTOUCHED:
            return native
        values = numpy.asarray(shown).ravel()
        return native if all(is_whole(native(each), each) for each in values) else all_digits

    printing.FloatingFormat = choose_format
