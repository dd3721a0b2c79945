"""A Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from . import duck
from .wording import counted


def describe(path: Path, scratch: Path) -> Iterator[str]:
    with duck.connect(scratch) as database:
        table = database.read_parquet(duck.plain_link(path, scratch))
        yield f"Parquet, {counted(duck.count_rows(table), 'row')}"
        yield from duck.columns_and_first_rows(table)
