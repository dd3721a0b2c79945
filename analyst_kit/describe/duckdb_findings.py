"""Scans a CSV or JSON file in advance, so that a script's first DuckDB query can skip the scan."""

from collections.abc import Iterator
from pathlib import Path

from _analyst_kit.duckdb.small_files import needs_no_help

from .formats import format_of

KINDS = {"text_table": "csv", "json_text": "json"}
# With several threads, DuckDB keeps buffers that it has read, so memory grows with the file.
SETTINGS = {"threads": "1", "memory_limit": "400MB", "autoinstall_known_extensions": "false"}


def findings(path: Path, scratch: Path) -> Iterator[dict[str, object]]:
    """Yield the scan's findings, keyed by "csv" or "json", unless the file needs no scan."""
    kind = KINDS[format_of(path.name) or "text_table"]
    name = str(path.absolute())
    is_a_pattern = not {*name}.isdisjoint("*?[")  # DuckDB would expand these, and read other files
    if is_a_pattern or needs_no_help(kind, name):
        return
    import duckdb
    from _analyst_kit.duckdb.files import inspect_file

    with duckdb.connect(config={**SETTINGS, "temp_directory": str(scratch)}) as connection:
        found = inspect_file(connection, kind, name)
        # A failed scan also has no options. Read the file, so that an error such as a lack of
        # memory is raised and not stored as a clean result.
        if not found["options"]:
            connection.execute(f"SELECT count(COLUMNS(*)) FROM read_{kind}(?)", [name]).fetchall()
    yield {kind: found}
