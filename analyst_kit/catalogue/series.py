"""Finds series: files whose names differ only in digits, such as one export for each day."""

import re
from collections.abc import Iterable, Sequence

FEWEST_ALIKE = 5  # fewer files, such as four quarters, each get their own entry
DIGITS = re.compile("[0-9]+")
YEAR = re.compile("(19|20)[0-9]{2}")


def group_into_series(paths: Iterable[str]) -> list[list[str]]:
    """Group the paths into series, each sorted. A file in no series is a group by itself."""
    by_shape: dict[str, list[str]] = {}
    for path in paths:
        by_shape.setdefault(DIGITS.sub("0", path), []).append(path)
    groups = []
    for alike in by_shape.values():
        ordered = sort_by_numbers(alike) if len(alike) > 1 else alike
        groups += [ordered] if len(alike) >= FEWEST_ALIKE else [[path] for path in ordered]
    return groups


def sort_by_numbers(paths: list[str]) -> list[str]:
    """Sort a series by the numbers in its names: years first, then from left to right."""
    columns = sorted(numbers_by_place(paths), key=lambda column: not are_years(column))
    keys = zip(*(map(int, column) for column in columns), paths, strict=True)
    return [key[-1] for key in sorted(keys)]


def has_sure_order(paths: list[str]) -> bool:
    """Return whether the numbers in the names put the series in an unambiguous order.

    They do not in 01-02-2026 or 01022026, where either the day or the month may come first.
    """
    columns = numbers_by_place(paths)
    varying = [
        place
        for place, column in enumerate(columns)
        if len(set(column)) > 1 and not are_years(column)
    ]
    if not all(is_one_number(columns[place]) for place in varying):
        return False
    return len(varying) <= 1 or any(map(are_years, columns[: varying[0]]))


def numbers_by_place(paths: list[str]) -> list[Sequence[str]]:
    """Return the first run of digits of every path, then the second of every path, and so on."""
    return list(zip(*map(DIGITS.findall, paths), strict=True))


def are_years(column: Sequence[str]) -> bool:
    return all(map(YEAR.fullmatch, column))


def is_one_number(column: Sequence[str]) -> bool:
    """Return whether these runs of digits sort correctly as plain numbers.

    Counters and dates that begin with the year do. A date such as 01022026 does not.
    """
    numbers = set(map(int, column))
    has_no_gap = max(numbers) - min(numbers) < len(numbers)
    is_short = all(len(digits) < 4 for digits in column)
    return has_no_gap or is_short or all(map(YEAR.match, column))
