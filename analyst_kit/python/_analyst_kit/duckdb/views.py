"""Cautions when a query uses a view or macro that misreads its files.

The kit adds its options to a view when the view is created. So a view created elsewhere has none,
and a view whose files have since changed may need different options.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ..cautions import caution_once
from .quoting import unquoted, without_trailing_arguments
from .saved import View, known_views, note_saved_views
from .sql import Script, may_be_saved
from .tokens import Token, dotted_name, may_precede_a_table, split, tokens_of

MOST_PARTS = 3  # database.schema.view
DEFINES = re.compile(r"create (or replace )?(temp\w* )?(view|macro|function) ")


def note_view(connection: Any, name: str, sql: str) -> None:
    """Record a newly created view, and which misreadings of its current files are prevented."""
    sql = without_trailing_arguments(sql)  # so that its files are inspected again
    known_views[name.lower()] = View(sql, misread_by(connection, sql))


def follow(connection: Any, text: str) -> None:
    """Record the views that this SQL created, and caution about any it used that misread files."""
    for tokens in split(list(tokens_of(text)), ";", depth=0):
        words = " ".join(token.word for token in tokens)
        if tokens[0].word == "attach":
            note_saved_views(connection)
        elif DEFINES.match(words):
            name, sql = defined_name(tokens), text[tokens[0].start : tokens[-1].end]
            if name in known_views and " if not exists " in words:
                continue
            if may_be_saved(connection, words):
                known_views[name] = View(sql, None)
            else:
                note_view(connection, name, sql)
        else:
            for name in views_used(connection, tokens, set()):
                caution_if_misread(connection, name)


def caution_if_misread(connection: Any, name: str) -> None:
    """Print a caution if the view's files need options that it does not have."""
    sql, mended = known_views[name]
    if mended is None:
        return
    if misread := [each for each in misread_by(connection, sql) if each not in mended]:
        caution_once(
            f"Caution: {name} was defined elsewhere or before its files changed, and misreads"
            f" {' and '.join(misread)}. Query the files directly, or define it again."
        )


def misread_by(connection: Any, sql: str) -> list[str]:
    """Return what DuckDB would misread if it ran a view's query as it stands."""
    with connection.cursor() as cursor:  # the script may not have fetched its rows yet
        script = Script(cursor, query_of(sql), None)
        script.rewrite()
    return script.misread


def views_used(connection: Any, tokens: list[Token], seen: set[str]) -> Iterator[str]:
    """Yield the name of each known view that the tokens read, directly or through another."""
    for index, before in enumerate(tokens[:-1]):
        if before.word == "(" or not may_precede_a_table(before):
            continue
        parts = tuple(unquoted(token.word) for token in dotted_name(tokens, index + 1)[::2])
        name = parts[-1]
        if name in known_views and name not in seen and may_be_a_view(connection, parts):
            seen.add(name)
            yield name
            yield from views_used(connection, list(tokens_of(known_views[name].sql)), seen)


def may_be_a_view(connection: Any, name: tuple[str, ...]) -> bool:
    """Return whether the name may refer to a view, and not to a table or a struct's field."""
    with connection.cursor() as cursor:
        return len(name) <= MOST_PARTS and cursor._table_kind(name) != "table"


def defined_name(tokens: list[Token]) -> str:
    """Return the name in a statement that creates a view or a macro, without its schema."""
    end = next(index for index, token in enumerate(tokens) if token.word in ("as", "("))
    return unquoted(tokens[end - 1].word)


def query_of(sql: str) -> str:
    """Return a view's or macro's query, without any leading `CREATE ... AS`."""
    tokens = list(tokens_of(sql))
    if tokens[0].word != "create":
        return sql
    at = next(at for at, token in enumerate(tokens) if (token.word, token.depth) == ("as", 0))
    is_table_macro = tokens[at + 1].word == "table"
    return sql[tokens[at + is_table_macro].end :]
