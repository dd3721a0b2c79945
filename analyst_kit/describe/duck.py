"""Reads a DuckDB database, and has the DuckDB helpers that the other formats' readers use."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb
from _analyst_kit.duckdb.quoting import quoted

from . import tables
from .wording import (
    LONGEST_ROW,
    MOST_LISTED,
    SAMPLE_ROWS,
    Signature,
    counted,
    format_row,
    typed_columns,
)

TABLES = "select schema_name, table_name from duckdb_tables() order by all"


def describe(path: Path, scratch: Path) -> Iterator[str]:
    with connect(scratch, path) as database:
        yield summary(database)
        yield from tables.describe_all(tables_in(database))


def outline(path: Path, scratch: Path) -> Iterator[str | Signature]:
    with connect(scratch, path) as database:
        yield summary(database)
        yield from tables.outline_all(path.name, tables_in(database))


def summary(database: duckdb.DuckDBPyConnection) -> str:
    return f"DuckDB, {counted(count_rows(database.sql(TABLES)), 'table')}"


def tables_in(database: duckdb.DuckDBPyConnection) -> Iterator[tables.Table]:
    for parts in database.sql(TABLES).fetchall():
        name = ".".join(parts).removeprefix("main.")
        relation = database.sql(f"from {'.'.join(map(quoted, parts))}")
        yield table_of(relation, name, f"table {name!r}")


def connect(scratch: Path, path: Path | None = None) -> duckdb.DuckDBPyConnection:
    """Open a DuckDB file read-only, or a database in memory, with limits on its resources."""
    database = duckdb.connect(
        path.absolute() if path else ":memory:",
        read_only=bool(path),
        config={
            "temp_directory": str(scratch / "spills"),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": "512MB",
            "threads": 2,  # each thread has buffers of its own
        },
    )
    database.execute("set enable_progress_bar = false")
    return database


def safe_link(path: Path, scratch: Path) -> str:
    """Make a plainly named link to the file in `scratch`, and return the link's path.

    In the real path, DuckDB would take `*` and `[` for a pattern, and `a=b/` for a partition.
    """
    link = scratch / ("file.gz" if path.suffix.lower() == ".gz" else "file")
    link.symlink_to(path.absolute())
    return str(link)


def table_of(relation: duckdb.DuckDBPyRelation, name: str, title: str) -> tables.Table:
    """Make a `Table` of a DuckDB relation, with its count of rows added to the title."""
    title = f"{title}, {counted(count_rows(relation), 'row')}"
    return tables.Table(name, title, columns_of(relation), lambda: first_rows(relation))


def count_rows(relation: duckdb.DuckDBPyRelation) -> int:
    return int(relation.aggregate("count(*)").fetchall()[0][0])


def columns_and_first_rows(relation: duckdb.DuckDBPyRelation) -> Iterator[str]:
    yield typed_columns(columns_of(relation))
    yield from map(format_row, first_rows(relation))


def columns_of(relation: duckdb.DuckDBPyRelation) -> list[tuple[str, str]]:
    return list(zip(relation.columns, map(str, relation.types), strict=True))


def first_rows(relation: duckdb.DuckDBPyRelation) -> Sequence[Sequence[object]]:
    """Return a relation's first rows as text, with long values cut.

    Each column takes memory, so the columns beyond those that are listed are not read.
    """
    places = range(1, min(len(relation.columns), MOST_LISTED) + 1)
    as_text = (f"left(coalesce(#{place}::varchar, 'NULL'), {LONGEST_ROW})" for place in places)
    try:
        return relation.project(", ".join(as_text)).limit(SAMPLE_ROWS).fetchall()
    except duckdb.OutOfMemoryException:
        return [["(too large to show)"]]
