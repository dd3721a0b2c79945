"""Makes pandas print an ordinary table whole, since the model sees only what is printed."""

from types import ModuleType

DISPLAY = {
    "max_rows": 100,  # a longer table shows only ten rows
    "max_columns": 100,
    "max_colwidth": 1000,
    "width": 10_000,  # a row stays on one line
}


def apply(pandas: ModuleType) -> None:
    for name, value in DISPLAY.items():
        pandas.set_option(f"display.{name}", value)
