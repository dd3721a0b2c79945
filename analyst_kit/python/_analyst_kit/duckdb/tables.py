"""Makes DuckDB print an ordinary table whole, since the model sees only what is printed."""

from __future__ import annotations

from types import ModuleType
from typing import Any

MOST_ROWS = 100
WIDEST = 2000


def apply(duckdb: ModuleType) -> None:
    # There is no setting for this. `print`, `repr` and `show` all end in this method.
    results = duckdb._duckdb.RelationResult
    draw = results.to_box

    def to_box(
        result: object, max_width: int | None = None, max_rows: int | None = None, **options: Any
    ) -> Any:
        width = WIDEST if max_width is None else max_width
        if max_rows is None:
            box = draw(result, width, MOST_ROWS, **options)
            footer = box.rpartition("┘")[2]
            if f"{MOST_ROWS} shown" not in footer:
                return box
        return draw(result, width, max_rows, **options)

    results.to_box = to_box
