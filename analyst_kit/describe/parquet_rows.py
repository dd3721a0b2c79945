"""Streams the columns of a Parquet file that can have a profile."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from .profile.batches import MOST_COLUMNS, Batch
from .profile.table import Source

CELLS_IN_A_BATCH = 1_000_000
MOST_ROWS = 65_536
BUFFER_BYTES = 250_000  # with no buffer, Arrow reads a whole row group at once
TEXT = (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)
FIGURES = (
    pa.types.is_integer, pa.types.is_float32, pa.types.is_float64, pa.types.is_decimal,
    pa.types.is_date, pa.types.is_timestamp, pa.types.is_boolean, pa.types.is_null,
)  # fmt: skip


def source_of(file: IO[bytes], title: str) -> Source:
    """Return a `Source` for the file's text, number, date and boolean columns.

    Lists, structs, bytes and columns with duplicate names are left out.
    """
    parquet = pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
    schema = parquet.schema_arrow
    names = [
        field.name
        for field in schema
        if any(is_kind(value_type(field.type)) for is_kind in TEXT + FIGURES)
        and len(schema.get_all_field_indices(field.name)) == 1
    ]
    return Source(title, names, batches_in(parquet, names[:MOST_COLUMNS]) if names else [])


def batches_in(parquet: pq.ParquetFile, names: list[str]) -> Iterator[Batch]:
    size = min(CELLS_IN_A_BATCH // len(names), MOST_ROWS)
    for batch in parquet.iter_batches(size, columns=names, use_threads=False):
        columns = [plain(batch.column(name)) for name in names]
        typed = [0 if is_text(each) else len(each) - each.null_count for each in columns]
        yield Batch(columns, range(batch.num_rows), typed)


def value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_text(column: pa.Array) -> bool:
    return any(is_kind(column.type) for is_kind in TEXT)


def plain(column: pa.Array) -> pa.Array:
    """Decode a dictionary column and cast text to `large_string`, so Arrow can count values."""
    column = column.cast(value_type(column.type))
    return column.cast(pa.large_string()) if is_text(column) else column
