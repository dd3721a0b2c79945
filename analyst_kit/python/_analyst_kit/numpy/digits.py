"""Makes numpy print every digit that matters, unless the script has chosen a format."""

from __future__ import annotations

from ..digits import all_digits, shows_all_digits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

DEFAULT_SETTINGS = (8, "maxprec", False, "-")  # precision, floatmode, suppress and sign


def apply(numpy: ModuleType) -> None:
    # The public `formatter` option would win over a script's own `precision`.
    printing = numpy._core.arrayprint
    native_format = printing.FloatingFormat

    def choose_format(shown: Any, *settings: Any, **options: Any) -> Any:
        native = native_format(shown, *settings, **options)
        if settings != DEFAULT_SETTINGS:
            return native
        values = numpy.asarray(shown).ravel()
        return (
            native if all(shows_all_digits(native(each), each) for each in values) else all_digits
        )

    printing.FloatingFormat = choose_format
