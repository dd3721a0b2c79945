"""Reads the SQL and the time that the Query tool's `save_as` leaves in a Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from .wording import cut

SQL_KEY = b"analyst_stream.sql"
TIME_KEY = b"analyst_stream.queried_at"
LONGEST_SQL = 3000


def origin_of(path: Path) -> Iterator[str]:
    """Yield a line that says when the file was saved and from what SQL, if it holds them."""
    from pyarrow import parquet  # type: ignore[import-untyped]  # an outline must not wait for it

    with path.open("rb") as file:
        metadata = parquet.read_metadata(file).metadata or {}
    if SQL_KEY in metadata and TIME_KEY in metadata:
        sql, time = (metadata[key].decode(errors="replace") for key in (SQL_KEY, TIME_KEY))
        yield f"saved from the database at {cut(time, 40)}, by: {cut(sql.strip(), LONGEST_SQL)}"
