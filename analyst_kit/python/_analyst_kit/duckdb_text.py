"""How names, values and options are spelled in SQL."""

from __future__ import annotations

from typing import Any

Options = dict[str, str]  # the values are SQL

MENDED = "/* whole file */"  # ends the arguments of a reader that needs nothing more


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def unquoted(word: str) -> str:
    mark = word[:1]
    return word[1:-1].replace(mark * 2, mark) if mark in ("'", '"') else word


def struct(types: dict[str, Any]) -> str:
    fields = (f"{literal(name)}: {literal(str(kind))}" for name, kind in types.items())
    return "{" + ", ".join(fields) + "}"


def last_arguments(options: Options) -> str:
    return "".join(f", {name} = {value}" for name, value in options.items()) + MENDED
