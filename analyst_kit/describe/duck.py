"""DuckDB, as the formats that it reads share it."""

from collections.abc import Iterator
from pathlib import Path

import duckdb

from .wording import SAMPLE_ROWS, row, typed_columns


def connect(scratch: Path) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "temp_directory": str(scratch / "spills"),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": "512MB",
            "threads": 2,  # each has buffers of its own
        }
    )
    database.execute("set enable_progress_bar = false")
    return database


def plain_link(path: Path, scratch: Path) -> str:
    """Another name for the file. DuckDB takes `*` and `[` for a pattern, and `a=b/` for data."""
    link = scratch / ("file.gz" if path.suffix.lower() == ".gz" else "file")
    link.symlink_to(path.absolute())
    return str(link)


def count_rows(table: duckdb.DuckDBPyRelation) -> int:
    return int(table.aggregate("count(*)").fetchall()[0][0])


def columns_and_first_rows(table: duckdb.DuckDBPyRelation) -> Iterator[str]:
    yield typed_columns(list(zip(table.columns, map(str, table.types), strict=True)))
    as_text = table.limit(SAMPLE_ROWS).project("coalesce(columns(*)::varchar, 'NULL')")
    yield from map(row, as_text.fetchall())
