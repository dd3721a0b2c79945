"""Splits SQL into tokens, and finds its statements, arguments and names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import duckdb
from duckdb._expression import text_tokens

TAKE_NO_FUNCTION = ("desc", "describe", "show", "summarize", "table")
BEFORE_A_TABLE = {*TAKE_NO_FUNCTION, "from", "join", "pivot", "unpivot", "using", "(", ":"}


class Token(NamedTuple):
    """A word or symbol of SQL, and its position in the text."""

    start: int
    end: int
    word: str  # in lower case
    depth: int  # of brackets; a bracket counts as outside its pair
    is_after_from: bool  # within the same brackets


def tokens_of(text: str) -> Iterator[Token]:
    """Split SQL into tokens, without its comments."""
    found, depth = text_tokens(text), 0
    after_from: set[int] = set()
    ends = [start for start, _ in found[1:]] + [len(text)]
    for (start, kind), end in zip(found, ends, strict=False):
        spelling = text[start:end].rstrip()
        word = spelling.lower()
        depth -= word in (")", "]", "}")
        if kind != duckdb.token_type.comment:
            yield Token(start, start + len(spelling), word, depth, depth in after_from)
        if word in ("from", "using"):
            after_from.add(depth)
        if word in ("(", "[", "{"):
            depth += 1
            after_from.discard(depth)


def split(tokens: list[Token], separator: str, depth: int) -> list[list[Token]]:
    """Split the tokens at each separator that is at this depth of brackets."""
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if (token.word, token.depth) == (separator, depth):
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part]


def in_brackets(tokens: list[Token]) -> list[Token]:
    """Return the tokens between the opening bracket `tokens[0]` and its closing bracket."""
    closing = (at for at, token in enumerate(tokens) if at and token.depth <= tokens[0].depth)
    return tokens[1 : next(closing, 0)]


def may_precede_a_table(token: Token) -> bool:
    """Return whether a table's name could follow this token.

    This cheap test saves asking DuckDB's parser about each name in a long list.
    """
    return token.word in BEFORE_A_TABLE or (token.word == "," and token.is_after_from)


def dotted_name(tokens: list[Token], start: int) -> list[Token]:
    """Return the tokens of the name that begins at `start`, such as `a.b.c`, dots included."""
    end = start + 1
    while end + 1 < len(tokens) and tokens[end].word == ".":
        end += 2
    return tokens[start:end]
