"""Cautions when DuckDB hands long integers to pandas or numpy as floats, which lose digits."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from ..cautions import caution_once
from ..digits import LONG

BECOME_FLOATS = ("hugeint", "decimal")
FETCHES = ("df", "fetchdf", "fetch_df", "fetch_df_chunk", "fetchnumpy")


def apply(duckdb: ModuleType) -> None:
    for owner in (duckdb.DuckDBPyConnection, duckdb._duckdb.RelationResult):
        for name in vars(owner).keys() & FETCHES:
            setattr(owner, name, with_id_check(getattr(owner, name)))


def with_id_check(fetch: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a fetch such as `df`, to caution about columns whose long numbers became floats."""

    @wraps(fetch)
    def call(result: Any, /, *arguments: Any, **options: Any) -> Any:
        types = [column[1] for column in result.description or []]
        table = fetch(result, *arguments, **options)
        for name, kind in zip(() if table is None else table, types, strict=False):
            if kind.id in BECOME_FLOATS and (abs(table[name]) >= LONG).any():
                caution_once(
                    f"Caution: the long numbers in {name!r} became floats, so their last digits may"
                    " be wrong. If they are ids, cast that column to VARCHAR in the query."
                )
        return table

    return call
