"""Groups the files whose names differ only in digits, in the order of their numbers."""

import re
from collections.abc import Iterable, Sequence

FEWEST_ALIKE = 5  # fewer, such as four quarters, are each worth a look
DIGITS = re.compile("[0-9]+")
YEAR = re.compile("(19|20)[0-9]{2}")


def grouped(paths: Iterable[str]) -> list[list[str]]:
    """A file that is in no series is a group by itself."""
    by_shape: dict[str, list[str]] = {}
    for path in paths:
        by_shape.setdefault(DIGITS.sub("0", path), []).append(path)
    groups = []
    for alike in by_shape.values():
        ordered = in_order(alike) if len(alike) > 1 else alike
        groups += [ordered] if len(alike) >= FEWEST_ALIKE else [[path] for path in ordered]
    return groups


def in_order(paths: list[str]) -> list[str]:
    """A year counts most, wherever it stands."""
    columns = sorted(numbers_by_place(paths), key=lambda column: not are_years(column))
    keys = zip(*(map(int, column) for column in columns), paths, strict=True)
    return [key[-1] for key in sorted(keys)]


def has_sure_order(paths: list[str]) -> bool:
    """Not so for 01-02-2026 or 01022026, where either the day or the month may come first."""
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
    return list(zip(*map(DIGITS.findall, paths), strict=True))


def are_years(column: Sequence[str]) -> bool:
    return all(map(YEAR.fullmatch, column))


def is_one_number(column: Sequence[str]) -> bool:
    """And not a date with no separators, unless its year comes first."""
    numbers = set(map(int, column))
    has_no_gap = max(numbers) - min(numbers) < len(numbers)
    is_short = all(len(digits) < 4 for digits in column)
    return has_no_gap or is_short or all(map(YEAR.match, column))
