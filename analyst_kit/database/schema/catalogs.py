"""Reads tables, columns and keys from the system catalogs, which needs no lock on any table."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..connection import Connection, first_value
from ..policies import HIDES_ROWS

SETTINGS = """
set local jit = off;
set local max_parallel_workers_per_gather = 0;
set local standard_conforming_strings = on"""
# Statistics are stale once a table has this many times the rows that ANALYZE found. A factor of 2
# is too low, since rows loaded just before an ANALYZE are counted twice.
OUTGROWN = 3
TABLE, PARTITIONED, VIEW, MATERIALIZED_VIEW, FOREIGN = "r", "p", "v", "m", "f"


class Member(NamedTuple):
    """A relation that holds some of a table's rows: the table itself, a partition or a child."""

    oid: int
    name: str
    kind: str
    counted_rows: float  # by the last ANALYZE, VACUUM or new index; 0 or less if there was none
    live_rows: int  # by the server's running count, which a crash resets and a replica lacks
    is_folded: bool  # shown as part of the table's entry, with no entry of its own

    @property
    def is_counted(self) -> bool:
        return self.counted_rows > 0 and self.live_rows <= OUTGROWN * self.counted_rows

    @property
    def rows(self) -> int:
        if self.kind == PARTITIONED:
            return 0
        return round(self.counted_rows) if self.is_counted else self.live_rows


class Key(NamedTuple):
    kind: str  # "primary key", "unique" or "foreign key"
    columns: tuple[str, ...]
    target: str
    target_columns: tuple[str, ...]  # empty if they are the target's primary key


class Seen(NamedTuple):
    """A column's values and counts, as seen in the planner's statistics or in a sample."""

    values: frozenset[str]
    distinct: int
    filled_rows: int
    is_of_all_rows: bool


@dataclass
class Column:
    name: str  # quoted if SQL requires it
    bare_name: str
    type: str  # for a domain, its base type
    is_text: bool
    domain: str | None
    labels: list[str] | None  # of an enum, or of an array's enum
    checks: list[str]  # the conditions of the CHECKs that are about this column alone
    comment: str | None
    seen: Seen | None = None


@dataclass(eq=False)
class Table:
    oid: int
    name: str  # quoted and qualified if SQL requires it
    schema: str
    bare_name: str
    is_on_search_path: bool
    kind: str
    is_populated: bool
    is_filtered: bool  # a policy may hide rows from the role
    comment: str | None
    is_commented: bool  # the table or any of its columns has a comment
    referrers: int  # how many tables have a foreign key to this table
    has_foreign_key: bool
    parents: list[str]
    members: list[Member]
    rows: int | None = None  # None if unknown
    columns: list[Column] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.members = [Member(*each) for each in self.members]
        self.rows = sum(member.rows for member in self.members) or None

    @property
    def folded(self) -> list[Member]:
        return [member for member in self.members if member.is_folded]

    def matches(self, part: str) -> bool:
        """Return whether `part` occurs in the table's name, or in a folded child table's name."""
        names = [self.name, *(member.name for member in self.folded)]
        if "." in part:
            names.append(f"{self.schema}.{self.bare_name}")
        part = plain(part)
        return any(part in plain(name) for name in names)

    def is_named(self, name: str) -> bool:
        return plain(name) in (plain(self.bare_name), plain(f"{self.schema}.{self.bare_name}"))


def plain(name: str) -> str:
    return name.replace('"', "").casefold()


def list_tables(connection: Connection) -> list[Table]:
    """Return every table and view that the role can read, without columns or keys yet."""
    connection.execute(SETTINGS)
    return [Table(**each) for each in fetch(connection, "tables.sql", hides_rows=HIDES_ROWS)]


def add_columns(connection: Connection, tables: list[Table]) -> None:
    """Load the tables' columns and keys, including the keys of their folded child tables."""
    by_oid = {table.oid: table for table in tables}
    for oid, column in fetch(connection, "columns.sql", oids=oid_array(by_oid)):
        by_oid[oid].columns.append(Column(**column))
    by_oid |= {member.oid: table for table in tables for member in table.folded}
    for oid, kind, own, target, other in fetch(connection, "keys.sql", oids=oid_array(by_oid)):
        table, key = by_oid[oid], Key(kind, tuple(own), target, tuple(other))
        if key not in table.keys and set(own) <= {column.name for column in table.columns}:
            table.keys.append(key)


def fetch(connection: Connection, file_name: str, **fragments: str) -> Any:
    """Run the query in a file of this folder, and return the JSON array that it gives."""
    return json.loads(first_value(connection, sql_in(file_name).format(**fragments)) or "[]")


def sql_in(file_name: str) -> str:
    return Path(__file__).with_name(file_name).read_text()


def oid_array(oids: Iterable[int]) -> str:
    return "'{" + ",".join(map(str, oids)) + "}'::oid[]"
