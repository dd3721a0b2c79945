"""Ranks tables, and decides how much of each to show when the schema does not fit."""

from collections.abc import Callable, Iterable
from math import log2, log10

from describe.wording import quoted

from ..summary import first_that_fit
from .catalogs import VIEW, Table
from .entries import brief_entry_for, entry_for, rounded

SHARE_FOR_NAMES = 3 / 4
SHARE_FOR_THE_FOREMOST = 1 / 3  # of the room left after the names
# A table also gets a point for each factor of ten in its row count.
POINTS_FOR_ANY_ROWS = 2
POINTS_FOR_A_FOREIGN_KEY = 1  # a backup or an imported table seldom has one
POINTS_FOR_A_COMMENT = 4
POINTS_FOR_A_REFERRER = 2  # and again each time that their number doubles


def importance(table: Table) -> float:
    """Score a table by its size, the tables that refer to it, and its comments."""
    points = POINTS_FOR_A_REFERRER * log2(1 + table.referrers)
    points += POINTS_FOR_A_COMMENT * table.is_commented
    if table.rows:
        points += POINTS_FOR_ANY_ROWS + log10(rounded(table.rows))
        points += POINTS_FOR_A_FOREIGN_KEY * table.has_foreign_key
    return points


def ranked(tables: list[Table]) -> list[Table]:
    """Sort tables with the most important first. A view comes before a table that is empty."""
    return sorted(tables, key=lambda table: (-importance(table), table.kind != VIEW, table.name))


def fitted(tables: list[Table], room: int) -> dict[str, str]:
    """Return the entries that fit in `room` characters, keyed by table name.

    Room goes first to the tables' names, then to whole entries for the top tables, then to brief
    entries for all tables with any importance. What is left goes to more whole entries, in order of
    rank, and last to the names that did not fit at first.
    """
    tables = ranked(tables)
    names = leading([quoted(table.name) for table in tables], int(room * SHARE_FOR_NAMES))
    entries = {table.name: name for table, name in zip(tables, names, strict=False)}
    detailed = [table for table in tables if table.columns and table.name in entries]
    important = [table for table in detailed if importance(table) > 0]
    room -= size_of(names)
    room -= lengthen(entries, important, entry_for, int(room * SHARE_FOR_THE_FOREMOST))
    room -= lengthen(entries, important, brief_entry_for, room)
    room -= lengthen(entries, detailed, entry_for, room)
    for table in tables[len(names) :]:
        room -= size_of([quoted(table.name)])
        if room >= 0:
            entries[table.name] = quoted(table.name)
    return entries


def lengthen(
    entries: dict[str, str], tables: list[Table], write: Callable[[Table], str], room: int
) -> int:
    """Give each table in turn a longer entry if that fits, and return the characters used."""
    used = 0
    for table in tables:
        entry = write(table)
        growth = len(entry) - len(entries[table.name])
        if 0 < growth <= room - used:
            entries[table.name] = entry
            used += growth
    return used


def leading(lines: list[str], room: int) -> list[str]:
    """Return the first lines that fit in `room` characters."""
    return first_that_fit(lines, room, separator="\n")


def size_of(lines: Iterable[str]) -> int:
    return sum(len(line) + len("\n") for line in lines)
