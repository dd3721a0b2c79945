"""A Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from . import duck, tables
from .wording import Header


def describe(path: Path, scratch: Path) -> Iterator[str]:
    return tables.describe_all(table_in(path, scratch))


def outline(path: Path, scratch: Path) -> Iterator[str | Header]:
    return tables.outline_all(path.name, table_in(path, scratch))


def table_in(path: Path, scratch: Path) -> list[tables.Table]:
    relation = duck.connect(scratch).read_parquet(duck.plain_link(path, scratch))
    return [duck.table_of(relation, path.name, "Parquet")]
