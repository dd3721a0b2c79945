"""Cautions when blanks make floats of long ids, as an Arrow table becomes a pandas table."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..pandas.ids import caution_about_ids

ADVICE = (
    "read them as 'Int64', with pandas' dtype_backend='numpy_nullable'"
    " or with to_pandas(types_mapper=pd.ArrowDtype)"
)


def apply(conversions: ModuleType) -> None:
    native = conversions.table_to_dataframe

    def to_dataframe(options: Any, table: Any, *arguments: Any, **others: Any) -> Any:
        is_integer = conversions.pa.types.is_integer
        never_integers = {field.name: None for field in table.schema if not is_integer(field.type)}
        frame = native(options, table, *arguments, **others)
        return caution_about_ids(frame, ADVICE, never_integers)

    vars(conversions)["table_to_dataframe"] = to_dataframe
