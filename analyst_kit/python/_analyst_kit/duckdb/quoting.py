"""Writes names, values and options as SQL."""

from __future__ import annotations

import re
from typing import Any

Options = dict[str, str]  # the values are SQL

ADDED = "/* added */"  # starts the options that are not the script's
ALREADY_REWRITTEN = "/* whole file */"  # ends the arguments of a reader that needs nothing more


def literal(text: str) -> str:
    """Quote text as a SQL string."""
    return "'" + text.replace("'", "''") + "'"


def quoted(name: str) -> str:
    """Quote a name as a SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def unquoted(word: str) -> str:
    mark = word[:1]
    return word[1:-1].replace(mark * 2, mark) if mark in ("'", '"') else word


def struct(types: dict[str, Any]) -> str:
    """Write column names and their types as a SQL struct, such as `{'paid': 'DOUBLE'}`."""
    fields = (f"{literal(name)}: {literal(str(kind))}" for name, kind in types.items())
    return "{" + ", ".join(fields) + "}"


def trailing_arguments(options: Options) -> str:
    """Write options as a call's last arguments, with a comment that prevents a second rewrite."""
    arguments = "".join(f", {name} = {value}" for name, value in options.items())
    return ADDED + arguments + ALREADY_REWRITTEN


def without_trailing_arguments(sql: str) -> str:
    """Remove from SQL all that `trailing_arguments` has written."""
    return re.sub(f"(?s){re.escape(ADDED)}.*?{re.escape(ALREADY_REWRITTEN)}", "", sql)
