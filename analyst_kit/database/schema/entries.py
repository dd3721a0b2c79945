"""Formats a table's schema entry as one line, escaped so that it cannot break a line or a tag."""

import re
from functools import cache

from describe import secret
from describe.values import (
    EMAIL_ADDRESS,
    MOST_VALUES,
    are_few,
    is_private,
    may_be_listed,
    quoted_value,
)
from describe.wording import comma_list, counted, cut, printable, quoted, tagless

from .catalogs import FOREIGN, MATERIALIZED_VIEW, PARTITIONED, VIEW, Column, Key, Table
from .check_lists import allowed_values

LONGEST_COMMENT = 300
LONGEST_BRIEF_COMMENT = 80
KINDS = {VIEW: "view", MATERIALIZED_VIEW: "materialized view", FOREIGN: "foreign table"}
SHORT_TYPES = {
    r"integer": "int",
    r"boolean": "bool",
    r"double precision": "float8",
    r"character varying(\(\d+\))?": "varchar",
    r"character(?=\()": "char",
    r"(time|timestamp)(\(\d\))? without time zone": r"\1",
    r"(time|timestamp)(\(\d\))? with time zone": r"\1tz",
}
NUMBER = re.compile(r"-?\d{1,10}(\.\d{1,10})?")


@cache  # `fitting` calls this repeatedly, and the table no longer changes by then
def entry_for(table: Table, longest_comment: int = LONGEST_COMMENT) -> str:
    """Return a table's whole entry."""
    columns = [
        definition(table, column) + remarks(column, longest_comment) for column in table.columns
    ]
    return line_for(table, columns) + comment_clause(table.comment, longest_comment)


@cache
def brief_entry_for(table: Table) -> str:
    """Return a table's entry with no remarks on its columns, and only the start of its comment."""
    line = line_for(table, [definition(table, column) for column in table.columns])
    line += comment_clause(table.comment, LONGEST_BRIEF_COMMENT)
    return f"{line} …" if any(column.comment for column in table.columns) else line


def line_for(table: Table, columns: list[str]) -> str:
    keys = [key_clause(key) for key in sorted(table.keys) if len(key.columns) > 1]
    body = f"{', '.join(facts_of(table))} ({', '.join([*columns, *keys])})"
    return f"{quoted(table.name)} {tagless(printable(body.lstrip()))}"


def facts_of(table: Table) -> list[str]:
    facts = [KINDS[table.kind]] if table.kind in KINDS else []
    if not table.is_populated:
        facts.append("not yet populated")
    elif table.rows is not None:
        facts.append(f"~{counted(rounded(table.rows), 'row')}" if table.rows else "empty")
    if table.folded:
        # Omit the number of partitions, which may change each day.
        facts.append("partitioned" if table.kind == PARTITIONED else "with its child tables")
    if table.parents:
        facts.append(f"also counted in {' and '.join(table.parents)}")
    if table.is_filtered:
        facts.append("row-level security may hide rows")
    return facts


def rounded(rows: int) -> int:
    """Round to two digits, so that the schema does not change with every new row."""
    return round(rows, 2 - len(str(rows)))


def definition(table: Table, column: Column) -> str:
    """Return a column's name and type, with its keys and values."""
    keys = [key for key in sorted(table.keys) if key.columns == (column.name,)]
    references = "".join(reference(key) for key in keys if key.target)
    uniqueness = [key.kind for key in keys if not key.target][:1]  # "primary key" sorts first
    parts = [column.name, type_of(column) + references, *uniqueness, values_clause(table, column)]
    return " ".join(filter(None, parts))


def type_of(column: Column) -> str:
    if column.labels:
        return "enum[]" if column.type.endswith("[]") else "enum"
    for long, short in SHORT_TYPES.items():
        if found := re.match(rf"{long}(?!\w)", column.type):
            return found.expand(short) + column.type[found.end() :]
    return column.type


def key_clause(key: Key) -> str:
    columns = f"({', '.join(key.columns)})"
    return columns + reference(key) if key.target else f"{key.kind} {columns}"


def reference(key: Key) -> str:
    return f"->{key.target}" + (f"({', '.join(key.target_columns)})" if key.target_columns else "")


def values_clause(table: Table, column: Column) -> str:
    """Return the values that a column allows or has, or "" if they may not be shown."""
    if column.labels:
        # A label such as 'password' is a part of the schema, and no more secret than a name.
        has_address = any(map(EMAIL_ADDRESS.search, column.labels))
        return "" if has_address else listed([quoted_value(each) for each in column.labels])
    if allowed := allowed_values(column):
        if is_private(table.name, column.bare_name, allowed):
            return ""
        return f"in {listed([literal(column, each) for each in allowed])}"
    return seen_clause(table, column)


def seen_clause(table: Table, column: Column) -> str:
    seen = column.seen
    if not seen or not are_few(seen.distinct, seen.filled_rows):
        return ""
    if not may_be_listed(table.name, column.bare_name, seen.values, seen.filled_rows):
        return ""
    if column.bare_name in values_of_secret_settings(table):
        return ""
    literals = [literal(column, each) for each in sorted(seen.values)]
    is_complete = seen.is_of_all_rows and len(seen.values) >= seen.distinct
    return f"has {listed(literals if is_complete else [*literals, '…'])}"


@cache
def values_of_secret_settings(table: Table) -> set[str]:
    """Return the names of the columns that may hold secret values in a key-value table.

    An example is `value`, when a `name` column beside it contains "api_key".
    """
    names = [column.bare_name for column in table.columns]
    words = [known_words(column) for column in table.columns]
    places = secret.values_of_settings(names, lambda place: words[place] or [])
    found = {names[place] for place in places}
    if None in words:  # any of the unknown words may name a secret
        found |= {name for name in names if secret.VALUE_COLUMN.search(secret.words_of(name))}
    return found


def known_words(column: Column) -> list[str] | None:
    """Return a column's known values, or None for text whose values are too many or unknown."""
    if column.seen and len(column.seen.values) == column.seen.distinct <= MOST_VALUES:
        return list(column.seen.values)
    return column.labels or allowed_values(column) or (None if column.is_text else [])


def literal(column: Column, value: str) -> str:
    if not column.is_text and NUMBER.fullmatch(value):
        return value
    is_padded = column.type.startswith(("character(", "bpchar"))
    return quoted_value(value.rstrip(" ") if is_padded else value)


def listed(literals: list[str]) -> str:
    return f"({comma_list(literals)})"


def remarks(column: Column, longest_comment: int) -> str:
    domain = f" domain {column.domain}" if column.domain else ""
    return domain + comment_clause(column.comment, longest_comment)


def comment_clause(comment: str | None, longest: int) -> str:
    return f" {quoted(cut(comment, longest))}" if comment else ""
