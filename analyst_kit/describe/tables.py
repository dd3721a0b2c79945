"""How the tables of a database, or the one of a Parquet file, are written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from . import secret
from .wording import OUTLINE_ROWS, Header, row, typed_columns


class Table(NamedTuple):
    name: str
    title: str  # its kind, name and count
    columns: list[tuple[str, str]]
    first_rows: Callable[[], Sequence[Sequence[object]]]
    keys: str = ""

    def heading(self) -> str:
        columns = f", {typed_columns(self.columns)}" if self.columns else ""
        return self.title + columns + self.keys


def describe_all(tables: Iterable[Table]) -> Iterator[str]:
    for table in tables:
        yield table.heading()
        yield from (f"  {row(values)}" for values in table.first_rows())


def outline_all(file_name: str, tables: Iterable[Table]) -> Iterator[str | Header]:
    """Every table's columns come before any rows, since the end may not fit."""
    seen = []
    for table in tables:
        yield Header([name for name, _ in table.columns])
        yield table.heading()
        seen.append(table)
    for table in seen:
        label = f"in {table.name!r}" if len(seen) > 1 else "first rows"
        rows = table.first_rows()[:OUTLINE_ROWS]
        names = [name for name, _ in table.columns]
        if secret.is_in_table(f"{file_name} {table.name}", names, rows):
            yield f"{label}: {secret.WITHHELD}"
        elif rows:
            yield f"{label}: {' / '.join(map(row, rows))}"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
