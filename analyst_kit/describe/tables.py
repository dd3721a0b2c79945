"""Formats the tables of a database, or the single table of a Parquet file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from . import secret
from .values import masked
from .wording import OUTLINE_ROWS, Signature, format_row, typed_columns


class Table(NamedTuple):
    """A table to be shown. `first_rows` is a function, so that rows are fetched on demand."""

    name: str
    title: str  # the table's kind, name and row count
    columns: list[tuple[str, str]]
    first_rows: Callable[[], Sequence[Sequence[object]]]
    keys: str = ""

    def heading(self) -> str:
        columns = f", {typed_columns(self.columns)}" if self.columns else ""
        return self.title + columns + self.keys


def describe_all(tables: Iterable[Table]) -> Iterator[str]:
    """Yield each table's heading, followed by its first rows."""
    for table in tables:
        yield table.heading()
        yield from (f"  {format_row(values)}" for values in table.first_rows())


def outline_all(file_name: str, tables: Iterable[Table]) -> Iterator[str | Signature]:
    """Yield every table's heading, and then each table's first rows, less what may be secret.

    The headings come first because the end of an outline may not fit.
    """
    seen = []
    for table in tables:
        yield Signature([name for name, _ in table.columns])
        yield table.heading()
        seen.append(table)
    for table in seen:
        label = f"in {table.name!r}" if len(seen) > 1 else "first rows"
        rows = table.first_rows()[:OUTLINE_ROWS]
        names = [name for name, _ in table.columns][: max(map(len, rows), default=0)]
        if secret.is_in_title(f"{file_name} {table.name}"):
            yield f"{label}: {secret.WITHHELD}"
        elif rows:
            safe = [[masked(str(cell)) for cell in row] for row in secret.shown_cells(names, rows)]
            yield f"{label}: {' / '.join(map(format_row, safe))}"
