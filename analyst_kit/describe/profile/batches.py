"""Turns rows of Python values into Arrow columns."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, repeat, zip_longest
from operator import is_not
from types import NoneType
from typing import NamedTuple

import pyarrow as pa  # type: ignore[import-untyped]

from ..grid import Row

MOST_COLUMNS = 500
MOST_CELLS = 100_000  # in one batch of Python values


class Batch(NamedTuple):
    """Some of a table's rows, by column."""

    columns: list[pa.Array]
    numbers: Sequence[int]  # each row's line in the file, or its row in the sheet
    typed_cells: Sequence[int] = ()  # for each column, how many cells are not stored as text

    def row(self, index: int) -> Row:
        return Row(self.numbers[index], [column[index].as_py() for column in self.columns])


def batches_of(rows: Iterable[Row], width: int) -> Iterator[Batch]:
    """Yield the rows of a sheet or a database in batches, with each cell as text."""
    width = min(width, MOST_COLUMNS)
    rows = iter(rows)
    while some := list(islice(rows, MOST_CELLS // width)):
        columns = transposed(some, width)
        numbers = [row.number for row in some]
        yield Batch([*map(text_array, columns)], numbers, [*map(count_typed, columns)])


def count_typed(cells: Sequence[object]) -> int:
    """Count the cells that are neither text nor null."""
    types = Counter(map(type, cells))
    return len(cells) - types[str] - types[NoneType]


def transposed(rows: list[Row], width: int) -> list[Sequence[object]]:
    """Return the rows' first `width` columns. A cell that a row lacks is blank."""
    columns = zip_longest(*(row.cells for row in rows), fillvalue="")
    filled: list[Sequence[object]] = list(islice(columns, width))
    return filled + [[""] * len(rows)] * (width - len(filled))


def text_array(cells: Sequence[object]) -> pa.Array:
    """Build an Arrow array of the cells as text, with their nulls, from its buffers."""
    encoded = [*map(str.encode, map(str, cells))]
    offsets = array("q", accumulate(map(len, encoded), initial=0))
    flags = pa.py_buffer(bytes(map(is_not, cells, repeat(None))))
    validity = pa.Array.from_buffers(pa.uint8(), len(cells), [None, flags]).cast(pa.bool_())
    buffers = [validity.buffers()[1], pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(cells), buffers)
