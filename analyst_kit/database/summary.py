"""A result as the model sees it: the count, the columns and the first rows."""

import json
from dataclasses import dataclass
from itertools import accumulate

from describe.wording import counted, cut, printable

from .connection import Row

MOST_ROWS = 50
LONGEST_VALUE = 200
LONGEST_ROW = 1000
CHARACTERS_FOR_COLUMNS = 1500
CHARACTERS_FOR_ROWS = 3000


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # as in "numeric(12,2)"


def format_row(row: Row) -> str:
    return cut(" | ".join(map(format_value, row)), LONGEST_ROW)


def format_value(value: str | None) -> str:
    """Format a value for the model, in quotes only if it could otherwise be misread."""
    if value is None:
        return "NULL"
    value = cut(value, LONGEST_VALUE)
    if value in ("", "NULL") or value != value.strip(' "') or "|" in value:
        value = json.dumps(value, ensure_ascii=False)
    return printable(value)


def summary(count: int, columns: list[Column], lines: list[str], *, is_exact: bool = True) -> str:
    typed = [f"{format_value(column.name)} {printable(column.type)}" for column in columns]
    named = first_that_fit(typed, CHARACTERS_FOR_COLUMNS)
    if left_out := len(typed) - len(named):
        named.append(f"and {left_out:,} more")
    rows = counted(count, "row") if is_exact else f"at least {counted(count, 'row')}"
    text = [f"{rows}, {counted(len(columns), 'column')}: {' | '.join(named)}"]
    text += (lines := first_that_fit(lines, CHARACTERS_FOR_ROWS))
    if not is_exact:
        text.append("(The rest are not shown, and counting stopped early. Use count(*) for that.)")
    elif count > len(lines):
        text.append(f"({counted(count - len(lines), 'more row')} not shown.)")
    return "\n".join(text)


def first_that_fit(items: list[str], characters: int, separator: str = " | ") -> list[str]:
    """Return the leading items that fit in `characters`, counting a separator after each."""
    ends = accumulate(len(item) + len(separator) for item in items)
    return [item for item, end in zip(items, ends, strict=True) if end <= characters]
