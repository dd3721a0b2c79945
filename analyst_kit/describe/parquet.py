"""Reads a Parquet file."""

from collections.abc import Iterator
from math import inf
from pathlib import Path

from . import duck, saved_query, tables
from .wording import Signature, describe_deadline


def describe(path: Path, scratch: Path) -> Iterator[str]:
    deadline = describe_deadline()
    heading, *rows = tables.describe_all(table_in(path, scratch))
    yield from (heading, *saved_query.origin_of(path), *rows)
    yield from profile(path, scratch, deadline)


def outline(path: Path, scratch: Path) -> Iterator[str | Signature]:
    return tables.outline_all(path.name, table_in(path, scratch))


def profile(path: Path, scratch: Path, deadline: float = inf) -> Iterator[str]:
    from .parquet_rows import source_of  # it needs Arrow, which an outline does without
    from .profile.table import profile_of

    with path.open("rb") as file:
        yield from profile_of(source_of(file, path.name), deadline).section("")


def table_in(path: Path, scratch: Path) -> list[tables.Table]:
    relation = duck.connect(scratch).read_parquet(duck.safe_link(path, scratch))
    return [duck.table_of(relation, path.name, "Parquet")]
