"""Prepares a query's rows for a script's DataFrame, in the types that pandas users expect."""

from tempfile import TemporaryFile
from typing import IO

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
from describe.wording import cut

from .column_types import ColumnType, Conventions, is_known_zone, schema_of
from .connection import Connection
from .query import declare
from .replies import Problem, Reply
from .spooling import Spool
from .summary import Column

DIGITS_OF_A_FLOAT = 15
# PostgreSQL types that are converted as if they were another type.
READ_AS = {"real": "double precision", "date": "timestamp without time zone"}
KEPT_AS_DECIMAL = (
    "Caution: a float would lose digits of {names}, so the values are Decimal objects."
    " If those digits do not matter, use astype(float), or cast to float8 in SQL."
)
KEPT_AS_TEXT = (
    "Caution: the values of {names} are text, because of one such as infinity, a BC date or a"
    " number of over 38 digits. Filter or replace that value in SQL."
)
SHOWN_IN_UTC = (
    "Caution: the times in {names} are in UTC, because Python does not know the database's time"
    " zone, {zone}. For local times, cast to timestamp in SQL."
)


class FrameColumn(ColumnType):
    """A column's type in a DataFrame. `type` is final after `prefer_float`."""

    def __init__(self, position: int, column: Column, conventions: Conventions) -> None:
        # Named by position, since a DataFrame's columns may share a name.
        super().__init__(Column(str(position), READ_AS.get(column.type, column.type)), conventions)
        self.column = column
        self.is_numeric = pa.types.is_decimal(self.type)
        self.float_loses_digits = False

    def observe(self, values: pa.Array) -> None:
        super().observe(values)
        if self.is_numeric and not self.float_loses_digits:
            self.float_loses_digits = self.has_too_many_digits(self.plain_text(values))

    def has_too_many_digits(self, numbers: pa.Array) -> bool:
        """Return whether any number has more significant digits than a float can hold.

        If the column declares a scale, every decimal place counts. Otherwise only two count, since
        PostgreSQL gives an average or a quotient some 16 places that mean nothing.
        """
        long = numbers.filter(pc.greater(pc.binary_length(numbers), DIGITS_OF_A_FLOAT))
        if len(long) == 0:
            return False
        if self.column.type == "numeric":
            long = pc.replace_substring_regex(long, r"(\.\d\d)\d+$", r"\1")
        long = pc.replace_substring_regex(long, r"\.(\d*?)0*$", r"\1")
        digits = pc.binary_length(pc.ascii_ltrim(long, "-0"))
        return bool(pc.max(digits).as_py() > DIGITS_OF_A_FLOAT)

    def prefer_float(self) -> None:
        if self.is_numeric and not self.float_loses_digits:
            self.type = pa.float64()


class Frame:
    """A query's whole result, spooled to disk so that it can be sent after disconnecting."""

    def __init__(self, connection: Connection, sql: str) -> None:
        columns = declare(connection, sql)
        if not columns:
            raise Problem("query", "The result has no columns.")
        conventions = Conventions.of(connection, columns)
        self.zone = conventions.zone
        self.types = [FrameColumn(place, each, conventions) for place, each in enumerate(columns)]
        self.spool = Spool(TemporaryFile(), self.types)  # noqa: SIM115, as it lasts until the exit
        self.spool.fill(connection, sql)
        for each in self.types:
            each.prefer_float()

    def reply(self) -> Reply:
        names = [each.column.name for each in self.types]
        cautions = [*self.spool.policy_cautions, *self.cautions()]
        return {"text": "\n".join(cautions), "columns": names, "count": self.spool.count}

    def cautions(self) -> list[str]:
        timestamps = [each for each in self.types if each.has_zone]
        affected = {
            KEPT_AS_DECIMAL: [each for each in self.types if pa.types.is_decimal(each.type)],
            KEPT_AS_TEXT: [each for each in self.types if each.fell_back_to_text],
            SHOWN_IN_UTC: timestamps if timestamps and not is_known_zone(self.zone) else [],
        }
        return [
            caution.format(names=names_of(columns), zone=self.zone)
            for caution, columns in affected.items()
            if columns
        ]

    def write_to(self, stream: IO[bytes]) -> None:
        schema = schema_of(self.types)
        with pa.ipc.new_stream(stream, schema) as writer:
            for batch in self.spool.batches(schema):
                writer.write(batch)


def names_of(columns: list[FrameColumn]) -> str:
    return cut(", ".join(repr(each.column.name) for each in columns), 300)
