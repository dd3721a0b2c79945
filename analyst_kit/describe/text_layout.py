"""Finds a text table's separator and header, and splits its lines into rows."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from . import grid
from .grid import Row, TableTop

SEPARATORS = ["\t", ";", "|", ","]  # a comma is last, since it may be a decimal one
NO_SEPARATOR = "\x1f"  # the csv module needs a separator, even for a single column
SNIFFED_LINES = 3


def find_separator(lines: list[str]) -> str:
    """Return the separator that splits the lines into columns, or `NO_SEPARATOR`.

    The sniffer wants every line alike, so it gets a few lines at a time until it is past any title.
    """
    sniffer = csv.Sniffer()
    sniffer.preferred = SEPARATORS
    filled = [line for line in lines if line.strip()][: grid.ROWS_SEARCHED]
    for first, line in enumerate(filled):
        if not any(separator in line for separator in SEPARATORS):
            continue
        sample = "\n".join(filled[first : first + SNIFFED_LINES])
        with suppress(csv.Error):
            separator = sniffer.sniff(sample, "".join(SEPARATORS)).delimiter
            if grid.has_columns([len(row.cells) for row in filled_rows(filled, separator)]):
                return separator
    return NO_SEPARATOR


def filled_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Parse the lines as CSV, and yield each non-empty row with the number of its first line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = 1
    for cells in reader:
        if "".join(cells).strip():
            yield Row(number, cells)
        number = reader.line_num + 1


def find_top(lines: list[str], separator: str) -> TableTop | None:
    """Parse the first lines and find the header among them. Return None if all are empty."""
    rows = list(islice(filled_rows(lines, separator), grid.ROWS_SEARCHED))
    return grid.find_top(rows) if rows else None
