"""A result as the model sees it: the count, the columns and the first rows."""

import json
from dataclasses import dataclass
from itertools import accumulate

from describe.wording import counted, cut, printable

from .connection import Row

LONGEST_VALUE = 200
LONGEST_ROW = 1000
CHARACTERS_FOR_COLUMNS = 1500
CHARACTERS_FOR_ROWS = 3000


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # as in "numeric(12,2)"


def line_for(row: Row) -> str:
    return cut(" | ".join(map(shown, row)), LONGEST_ROW)


def shown(value: str | None) -> str:
    """Quoted only where it could be misread."""
    if value is None:
        return "NULL"
    value = cut(value, LONGEST_VALUE)
    if value in ("", "NULL") or value != value.strip(' "') or "|" in value:
        value = json.dumps(value, ensure_ascii=False)
    return printable(value)


def summary(count: int, columns: list[Column], lines: list[str]) -> str:
    typed = [f"{shown(column.name)} {printable(column.type)}" for column in columns]
    named = fitting(typed, CHARACTERS_FOR_COLUMNS)
    if left_out := len(typed) - len(named):
        named.append(f"and {left_out:,} more")
    text = [f"{counted(count, 'row')}, {counted(len(columns), 'column')}: {' | '.join(named)}"]
    text += (lines := fitting(lines, CHARACTERS_FOR_ROWS))
    if count > len(lines):
        text.append(f"({counted(count - len(lines), 'more row')} not shown.)")
    return "\n".join(text)


def fitting(items: list[str], characters: int) -> list[str]:
    """The first ones, with room for a separator after each."""
    ends = accumulate(len(item) + len(" | ") for item in items)
    return [item for item, end in zip(items, ends, strict=True) if end <= characters]
