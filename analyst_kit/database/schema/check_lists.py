"""Reads the CHECK constraints that allow a column only a list of values."""

import csv
import re

from .catalogs import Column, Table, oid_array

# Printing a condition locks its table. Unvalidated and NO INHERIT constraints are skipped, since
# older rows or a child table's rows may violate them.
QUERY = """
select conrelid, json_agg(json_build_array(attname, pg_get_expr(conbin, conrelid)) order by conname)
from pg_constraint
join pg_attribute on (attrelid, attnum) = (conrelid, conkey[1])
join pg_class class on class.oid = conrelid
where conrelid = any({oids}) and contype = 'c' and cardinality(conkey) = 1
  and convalidated and not (connoinherit and relhassubclass)
group by conrelid"""

QUOTED_NAME = r'"(?:[^"]|"")*"'
NAME = rf"(?:{QUOTED_NAME}|[\w$]+)"
CAST = rf"::{NAME}(?:\.{NAME})?(?: varying| precision)?(?:\([\d,]+\))?(?:\[\])?"
TOKEN = re.compile(
    rf"(?P<ignored>{CAST}|[\s()\[\],])|'(?P<text>(?:[^']|'')*)'|(?P<number>\d[\d.]*)|{NAME}|."
)
# A condition's shape has `c` for the column and `v` for a value.
ALTERNATIVE = r"(?:c = v|c = ANY ARRAY(?: v)+|c IS NULL)"
LIST = re.compile(rf"{ALTERNATIVE}(?: OR {ALTERNATIVE})*")
KEYWORDS = ("=", "ANY", "ARRAY", "IS", "NULL", "OR")


def query_for(tables: list[Table]) -> str:
    return QUERY.format(oids=oid_array(table.oid for table in tables))


def add(table: Table, found: list[list[str]]) -> None:
    for column in table.columns:
        column.checks += [condition for name, condition in found if name == column.bare_name]


def allowed_values(column: Column) -> list[str]:
    """Return the values that all of a column's CHECK lists allow, or none if it has no list."""
    lists = [values for check in column.checks if (values := listed_in(check, column.name))]
    return [value for value in lists[0] if all(value in each for each in lists)] if lists else []


def listed_in(condition: str, column_name: str) -> list[str]:
    """Return the values that a CHECK condition allows, or [] if it is not a plain list of values.

    `condition` is the text that PostgreSQL prints for the constraint.
    """
    shape, values = [], []
    for token in TOKEN.finditer(condition):
        if token.lastgroup in ("text", "number"):
            shape.append("v")
            values.append(token[token.lastgroup].replace("''", "'"))
        elif token[0] in (column_name, "VALUE"):  # VALUE is the column in a domain's CHECK
            shape.append("c")
        elif not token["ignored"]:
            shape.append(token[0] if token[0] in KEYWORDS else "?")
    if shape == ["c", "=", "ANY", "v"]:  # an array in one literal, such as '{a,"b c"}'
        return next(csv.reader([values[0][1:-1]], escapechar="\\"), [])
    return list(dict.fromkeys(values)) if LIST.fullmatch(" ".join(shape)) else []
