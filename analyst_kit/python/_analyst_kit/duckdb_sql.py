"""Finds where SQL names a file, and adds the options that the file needs."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

import duckdb
from duckdb._expression import text_tokens
from duckdb._relation import _literal_text, _markers

from .duckdb_files import Reading
from .duckdb_text import MENDED, Options, last_arguments, literal, quoted, unquoted
from .places import is_input

READER = re.compile(r'"?(?:(?:read|sniff)_(csv)|read_(?:nd)?(json))(?:_auto)?"?')
# The names that DuckDB takes for a file where a table may stand.
FILE_NAME = re.compile(r".+\.(?:(csv|tsv)|(?:nd|geo)?jsonl?)(?:\.gz|\.zst)?", re.IGNORECASE)
TAKE_NO_FUNCTION = ("desc", "describe", "show", "summarize", "table")
BEFORE_A_TABLE = {*TAKE_NO_FUNCTION, "from", "join", "pivot", "unpivot", "using", "(", ":"}
DEFINITION = r"\s+(?i:as\s*(\(|select\b|from\b))"  # what follows the name of a new table
# After one of these, a script's files or variables may not be what they are now.
MAY_CHANGE_FILES = re.compile(r"copy .* to |export |set variable ")
# In a database file, these outlast the script, and so the version of a file that they name.
MAY_BE_SAVED = re.compile(r"create (or replace )?(view|macro|function) ")
SETS_SEARCH_PATH = re.compile(r"(set|pragma) (\w+ )?.?file_search_path")
RUN_THEIR_ARGUMENT = ("query", "query_table")
CAUTION = (
    "Caution: if query() or query_table() is given a CSV or JSON file here, it may round late"
    " decimals or lose rows. Use read_csv() or read_json() for a file."
)


class Token(NamedTuple):
    start: int
    end: int
    word: str  # in lower case
    depth: int  # of brackets; a bracket counts as outside its pair
    is_after_from: bool  # within the same brackets


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Script:
    has_search_path = False  # it outlasts its script, and the cursor that looks at files lacks it

    def __init__(self, connection: Any, text: str, values: Any, foreseeable: bool = True) -> None:
        self.connection, self.text, self.values = connection, text, values
        self.is_foreseeable = foreseeable

    @cached_property
    def markers(self) -> tuple[Any, ...]:
        return _markers(self.text)

    def mended(self) -> str:
        edits: list[Edit] = []
        for statement in split(list(tokens_of(self.text)), ";", depth=0):
            words = " ".join(token.word for token in statement)
            if MAY_BE_SAVED.match(words) and self.has_database_file():
                self.is_foreseeable = False
            edits += self.edits_of(statement)
            if MAY_CHANGE_FILES.match(words):
                self.is_foreseeable = False
            if SETS_SEARCH_PATH.match(words):
                Script.has_search_path = True
        return edited(self.text, edits)

    def edits_of(self, tokens: list[Token]) -> Iterator[Edit]:
        if tokens[0].word == "attach":
            yield from self.attach(tokens)
        if tokens[0].word == "copy":
            yield from self.copy(tokens)
        for index, token in enumerate(tokens[1:], 1):
            before = tokens[index - 1]
            reader = READER.fullmatch(before.word)
            if reader and token.word == "(":
                yield from self.call(reader[1] or reader[2], tokens[index:])
            elif before.word in RUN_THEIR_ARGUMENT and token.word == "(":
                if may_precede_a_table(tokens[index - 2]):
                    is_in_macro = any(each.word in ("macro", "function") for each in tokens[:5])
                    yield from self.inner_query(before, in_brackets(tokens[index:]), is_in_macro)
            elif may_precede_a_table(before):
                yield from self.table(before, dotted_name(tokens, index))

    def call(self, kind: str, tokens: list[Token]) -> Iterator[Edit]:
        """The tokens start at the bracket after a reader's name."""
        inside = in_brackets(tokens)
        arguments = split(inside, ",", tokens[0].depth + 1)
        if not arguments or self.text.startswith(MENDED, inside[-1].end):
            return
        named = {each[0].word.strip('"'): each[2:] for each in arguments[1:] if each[2:]}
        given = {name: self.filled_in(value) for name, value in named.items()}
        added = self.needed(kind, self.filled_in(arguments[0]), given)
        if added:
            for name in added.keys() & named.keys():
                old = named[name]
                yield Edit(old[0].start, old[-1].end, replacing(self.source(old), added.pop(name)))
            yield Edit(inside[-1].end, inside[-1].end, last_arguments(added))

    def inner_query(self, function: Token, inside: list[Token], in_macro: bool) -> Iterator[Edit]:
        if not inside:
            return
        try:
            with self.connection.cursor() as cursor:
                (values,) = cursor.execute(f"SELECT {self.filled_in(inside)}").fetchall()
        except (duckdb.Error, ValueError):
            is_bare_name = len(inside) == 1 and inside[0].word.strip('"').isidentifier()
            if is_bare_name and not in_macro:
                return
            values = (None,)
        if values[0] is None:  # a variable, a macro's argument or a parameter with no value yet
            caution_once()
            return
        text = str(values[0]) if function.word == "query" else union_of_files(*values)
        better = Script(self.connection, text, None, self.is_foreseeable).mended()
        if better != text:
            argument = replacing(f"row({self.source(inside)})", literal(better))
            yield Edit(function.start, inside[-1].end, f"query({argument}")

    def table(self, before: Token, tokens: list[Token]) -> Iterator[Edit]:
        parts = tuple(unquoted(self.source([token])) for token in tokens[::2])
        name = ".".join(parts)
        if not (file := FILE_NAME.fullmatch(name)):
            return

        def as_text(text: str) -> Edit:
            if before.word not in TAKE_NO_FUNCTION:
                return Edit(tokens[0].start, tokens[-1].end, f" {text} ")
            start = before.start if before.word == "table" else tokens[0].start
            return Edit(start, tokens[-1].end, f" FROM {text} ")

        # These words can follow a table, and no value or name.
        if not self.parses(as_text("f() WITH ORDINALITY")):
            return
        is_defined_here = re.search(re.escape(self.source(tokens)) + DEFINITION, self.text)
        if is_defined_here or self.connection._table_kind(parts) != "none":
            return
        kind = "csv" if file[1] else "json"
        if added := self.needed(kind, literal(name), {}):
            call = f"read_{kind}({literal(name)}{last_arguments(added)})"
            with_alias = as_text(f"{call} AS {quoted(alias_of(name))}")
            yield with_alias if self.parses(with_alias) else as_text(call)

    def copy(self, tokens: list[Token]) -> Iterator[Edit]:
        """The table gives the types, so only the quote can be wrong."""
        outer = [token.word if token.depth == 0 else "" for token in tokens[:-1]]
        if "from" not in outer[2:]:
            return
        at = outer.index("from") + 1
        if tokens[at].word[0] not in "'\"?$":  # an expression, whose end is not known
            return
        file = tokens[at : at + (2 if tokens[at].word == "$" else 1)]
        words = {unquoted(token.word) for token in tokens[at + len(file) :]}
        path = self.filled_in(file)
        if words & {"quote", "parquet", "json"} or re.search(r"(?i)\.(parquet|\w*json)", path):
            return
        if quote := self.needed("csv", path, {"all_varchar": "true"}).get("quote"):
            yield with_option(tokens, at + len(file), f"QUOTE {quote}", or_else=" {}")

    def attach(self, tokens: list[Token]) -> Iterator[Edit]:
        path = next((self.source([each]) for each in tokens if each.word.startswith("'")), "")
        has_mode = any(token.word in ("read_only", "readonly", "read_write") for token in tokens)
        if not has_mode and is_input(unquoted(path)):
            yield with_option(tokens, 1, "READ_ONLY", or_else=" ({})")

    def needed(self, kind: str, files: str, given: Options) -> Options:
        reading = Reading(kind, files, given)
        can_look = self.is_foreseeable and not self.has_search_path
        return reading.needed(self.connection) if can_look else reading.exact()

    def has_database_file(self) -> bool:
        query = "FROM duckdb_databases() WHERE path IS NOT NULL AND NOT readonly"
        with self.connection.cursor() as cursor:
            return bool(cursor.execute(query).fetchall())

    def parses(self, edit: Edit) -> bool:
        try:
            self.connection._statement_count(edited(self.text, [edit]))
        except duckdb.Error:
            return False
        return True

    def source(self, tokens: list[Token]) -> str:
        return self.text[tokens[0].start : tokens[-1].end]

    def filled_in(self, tokens: list[Token]) -> str:
        """Their text, with each parameter's value in its place."""
        start, end = tokens[0].start, tokens[-1].end
        markers = tuple(each for each in self.markers if start <= each.start < end)
        try:
            return _literal_text(self.text[:end], markers, self.values)[start:]
        except (LookupError, StopIteration, TypeError, ValueError, duckdb.Error):  # it has none
            return self.source(tokens)


@cache
def caution_once() -> None:
    print(CAUTION, file=sys.stderr)


def union_of_files(tables: object, by_name: object = False, *_: object) -> str:
    """What `query_table` runs, or nothing if it is given no file."""
    names = list(map(str, tables if isinstance(tables, list) else [tables]))
    if not any(map(FILE_NAME.fullmatch, names)):
        return ""
    queries = (
        f"FROM {literal(name)}"
        if FILE_NAME.fullmatch(name)
        else f"FROM query_table({literal(name)})"
        for name in names
    )
    return (" UNION ALL BY NAME " if by_name else " UNION ALL ").join(queries)


def tokens_of(text: str) -> Iterator[Token]:
    found, depth = text_tokens(text), 0
    after_from: set[int] = set()
    ends = [start for start, _ in found[1:]] + [len(text)]
    for (start, kind), end in zip(found, ends, strict=False):
        spelled = text[start:end].rstrip()
        word = spelled.lower()
        depth -= word in (")", "]", "}")
        if kind != duckdb.token_type.comment:
            yield Token(start, start + len(spelled), word, depth, depth in after_from)
        if word in ("from", "using"):
            after_from.add(depth)
        if word in ("(", "[", "{"):
            depth += 1
            after_from.discard(depth)


def split(tokens: list[Token], separator: str, depth: int) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if (token.word, token.depth) == (separator, depth):
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part]


def in_brackets(tokens: list[Token]) -> list[Token]:
    """What the first token encloses."""
    closing = (at for at, token in enumerate(tokens) if at and token.depth <= tokens[0].depth)
    return tokens[1 : next(closing, 0)]


def may_precede_a_table(token: Token) -> bool:
    """This spares the parser a question about each name in a long list."""
    return token.word in BEFORE_A_TABLE or (token.word == "," and token.is_after_from)


def dotted_name(tokens: list[Token], start: int) -> list[Token]:
    end = start + 1
    while end + 1 < len(tokens) and tokens[end].word == ".":
        end += 2
    return tokens[start:end]


def alias_of(path: str) -> str:
    """The name by which DuckDB lets a query refer to the file."""
    is_pattern = any(mark in path for mark in "*?[")
    return path if is_pattern else path.rpartition("/")[2].lstrip(".").partition(".")[0]


def replacing(old: str, new: str) -> str:
    """The old value stays in the text, since it may hold a parameter."""
    return f"struct_extract({{'old': {old}, 'new': {new}}}, 'new')"


def with_option(tokens: list[Token], start: int, option: str, or_else: str) -> Edit:
    """Puts it first in the list of options from `start` on, or else at the statement's end."""
    if bracket := next((token for token in tokens[start:] if token.word == "("), None):
        return Edit(bracket.end, bracket.end, f"{option}, ")
    return Edit(tokens[-1].end, tokens[-1].end, or_else.format(option))


def edited(text: str, edits: list[Edit]) -> str:
    for edit in sorted(edits, reverse=True):
        text = text[: edit.start] + edit.text + text[edit.end :]
    return text
