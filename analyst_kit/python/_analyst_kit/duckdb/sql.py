"""Rewrites SQL: it finds where a file is named, and adds the options that the file needs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import duckdb
from duckdb._relation import _literal_text, _markers

from ..cautions import caution_once
from ..places import is_read_only_input
from .files import caution_about_doubts, findings_for, options_for_later, paths_of
from .quoting import (
    ADDED,
    ALREADY_REWRITTEN,
    Options,
    literal,
    quoted,
    trailing_arguments,
    unquoted,
)
from .reader import ReaderCall
from .tokens import (
    TAKE_NO_FUNCTION,
    Token,
    dotted_name,
    in_brackets,
    may_precede_a_table,
    split,
    tokens_of,
)

READER = re.compile(r'"?(?:(?:read|sniff)_(csv)|read_(?:nd)?(json))(?:_auto)?"?')
# The names that DuckDB takes for a file where a table may stand.
FILE_NAME = re.compile(r".+\.(?:(csv|tsv)|(?:nd|geo)?jsonl?)(?:\.gz|\.zst)?", re.IGNORECASE)
DEFINITION = r"\s+(?i:as\s*(\(|select\b|from\b))"  # what follows the name of a new table
# After such a statement, the files or variables may differ from what they are now.
MAY_CHANGE_FILES = re.compile(r"copy .* to |export |set variable ")
# A database file saves these, so they may run after the files that they name have changed.
MAY_BE_SAVED = re.compile(r"create (or replace )?(view|macro|function) ")
SETS_SEARCH_PATH = re.compile(r"(set|pragma) (\w+ )?.?file_search_path")
RUN_THEIR_ARGUMENT = ("query", "query_table")
CAUTION = (
    "Caution: if query() or query_table() is given a CSV or JSON file here, it may round late"
    " decimals or lose rows. Use read_csv() or read_json() for a file."
)


class Edit(NamedTuple):
    """New text for the span of SQL from `start` to `end`."""

    start: int
    end: int
    text: str


class Script:
    """SQL text of one or more statements, with the values of its parameters.

    `can_inspect_files` is false if the files may change before a statement reads them. That
    statement then gets the slow options of `options_for_later`. `may_have_written` is true after a
    statement such as COPY TO, so that what a writable file holds now says nothing.
    """

    # Set for all scripts, since the cursor that inspects files does not see `file_search_path`.
    has_search_path = False

    def __init__(
        self,
        connection: Any,
        text: str,
        values: Any,
        can_inspect_files: bool = True,
        may_have_written: bool = False,
    ) -> None:
        self.connection, self.text, self.values = connection, text, values
        self.can_inspect_files = can_inspect_files
        self.may_have_written = may_have_written
        self.statement: list[Token] = []  # the statement being rewritten
        self.misread: list[str] = []  # the misreadings that the added options prevent

    @cached_property
    def markers(self) -> tuple[Any, ...]:
        """The positions of the parameters, such as `?` and `$name`, in the text."""
        return _markers(self.text)

    def rewrite(self) -> str:
        """Return the SQL with the options that its files need, and inputs attached read-only."""
        edits: list[Edit] = []
        for statement in split(list(tokens_of(self.text)), ";", depth=0):
            words = " ".join(token.word for token in statement)
            if may_be_saved(self.connection, words):
                self.can_inspect_files = False
            self.statement = statement
            edits += self.edits_of(statement)
            if MAY_CHANGE_FILES.match(words):
                self.can_inspect_files = False
                self.may_have_written = True
            if SETS_SEARCH_PATH.match(words):
                Script.has_search_path = True
        return apply_edits(self.text, edits)

    def edits_of(self, tokens: list[Token]) -> Iterator[Edit]:
        """Yield the edits for each place where one statement names a file."""
        if tokens[0].word == "attach":
            yield from self.edit_attach(tokens)
        if tokens[0].word == "copy":
            yield from self.edit_copy(tokens)
        for index, token in enumerate(tokens[1:], 1):
            before = tokens[index - 1]
            reader = READER.fullmatch(before.word)
            if reader and token.word == "(":
                yield from self.edit_reader_call(reader[1] or reader[2], tokens[index:])
            elif before.word in RUN_THEIR_ARGUMENT and token.word == "(":
                if may_precede_a_table(tokens[index - 2]):
                    is_in_macro = any(each.word in ("macro", "function") for each in tokens[:5])
                    yield from self.edit_inner_query(
                        before, in_brackets(tokens[index:]), is_in_macro
                    )
            elif may_precede_a_table(before):
                yield from self.edit_file_name(before, dotted_name(tokens, index))

    def edit_reader_call(self, kind: str, tokens: list[Token]) -> Iterator[Edit]:
        """Yield the edits that add options to a call of `read_csv` or `read_json`.

        The tokens start at the bracket after the function's name.
        """
        inside = in_brackets(tokens)
        arguments = split(inside, ",", tokens[0].depth + 1)
        if not arguments:
            return
        end = arguments[-1][-1].end
        if self.text.startswith((ALREADY_REWRITTEN, ADDED), end):
            return
        options = (in_brackets(each) if each[0].word == "(" else each for each in arguments[1:])
        named = {each[0].word.strip('"'): each[2:] for each in options if each[2:]}
        given = {name: self.source_with_values(value) for name, value in named.items()}
        added = self.options_to_add(kind, self.source_with_values(arguments[0]), given)
        if added:
            for name in added.keys() & named.keys():
                old = named[name]
                yield Edit(old[0].start, old[-1].end, overriding(self.source(old), added.pop(name)))
            yield Edit(end, end, trailing_arguments(added))

    def edit_inner_query(
        self, function: Token, inside: list[Token], in_macro: bool
    ) -> Iterator[Edit]:
        """Yield the edit that rewrites the SQL which `query()` or `query_table()` would run.

        If the argument's value is not known yet, print a caution instead.
        """
        if not inside:
            return
        try:
            with self.connection.cursor() as cursor:
                (values,) = cursor.execute(f"SELECT {self.source_with_values(inside)}").fetchall()
        except (duckdb.Error, ValueError):
            is_bare_name = len(inside) == 1 and inside[0].word.strip('"').isidentifier()
            if is_bare_name and not in_macro:
                return
            values = (None,)
        if values[0] is None:  # a variable, a macro's argument or a parameter with no value yet
            caution_once(CAUTION)
            return
        text = str(values[0]) if function.word == "query" else union_of_files(*values)
        inner = Script(self.connection, text, None, self.can_inspect_files, self.may_have_written)
        rewritten = inner.rewrite()
        if rewritten != text:
            argument = overriding(f"row({self.source(inside)})", literal(rewritten))
            yield Edit(function.start, inside[-1].end, f"query({argument}")

    def edit_file_name(self, before: Token, tokens: list[Token]) -> Iterator[Edit]:
        """Yield the edit that turns `FROM 'a.csv'` and the like into a reader call with options."""
        parts = tuple(unquoted(self.source([token])) for token in tokens[::2])
        name = ".".join(parts)
        if not (file := FILE_NAME.fullmatch(name)):
            return

        def as_text(text: str) -> Edit:
            if before.word not in TAKE_NO_FUNCTION:
                return Edit(tokens[0].start, tokens[-1].end, f" {text} ")
            start = before.start if before.word == "table" else tokens[0].start
            return Edit(start, tokens[-1].end, f" FROM {text} ")

        # These words are valid only after a table, so this tests that a table may stand here.
        if not self.parses(as_text("f() WITH ORDINALITY")):
            return
        is_defined_here = re.search(re.escape(self.source(tokens)) + DEFINITION, self.text)
        if is_defined_here or self.connection._table_kind(parts) != "none":
            return
        kind = "csv" if file[1] else "json"
        if added := self.options_to_add(kind, literal(name), {}):
            call = f"read_{kind}({literal(name)}{trailing_arguments(added)})"
            with_alias = as_text(f"{call} AS {quoted(alias_of(name))}")
            yield with_alias if self.parses(with_alias) else as_text(call)

    def edit_copy(self, tokens: list[Token]) -> Iterator[Edit]:
        """Yield the edit that adds a QUOTE option to `COPY ... FROM` a CSV file that needs it.

        The target table gives the types and the width, so only the quote can be guessed wrongly.
        """
        outer = [token.word if token.depth == 0 else "" for token in tokens[:-1]]
        if "from" not in outer[2:]:
            return
        at = outer.index("from") + 1
        if tokens[at].word[0] not in "'\"?$":  # an expression, whose end is not known
            return
        file = tokens[at : at + (2 if tokens[at].word == "$" else 1)]
        words = {unquoted(token.word) for token in tokens[at + len(file) :]}
        path = self.source_with_values(file)
        if words & {"quote", "parquet", "json"} or re.search(r"(?i)\.(parquet|\w*json)", path):
            return
        given = {"all_varchar": "true"}
        if quote := self.options_to_add("csv", path, given, with_cautions=False).get("quote"):
            yield with_option(tokens, at + len(file), f"QUOTE {quote}", or_else=" {}")

    def edit_attach(self, tokens: list[Token]) -> Iterator[Edit]:
        """Yield the edit that adds READ_ONLY to an ATTACH of an input, unless it states a mode."""
        path = next((self.source([each]) for each in tokens if each.word.startswith("'")), "")
        has_mode = any(token.word in ("read_only", "readonly", "read_write") for token in tokens)
        if not has_mode and is_read_only_input(unquoted(path)):
            yield with_option(tokens, 1, "READ_ONLY", or_else=" ({})")

    def options_to_add(
        self, kind: str, files: str, given: Options, with_cautions: bool = True
    ) -> Options:
        """Return the options to add to a reader call, and print any cautions about its files."""
        call = ReaderCall(kind, files, given)
        paths = paths_of(self.connection, call)
        may_be_overwritten = self.may_have_written and not all(map(is_read_only_input, paths))
        if self.has_search_path or may_be_overwritten:
            return call.full_scan_options()
        findings = findings_for(self.connection, call, paths)
        self.misread += findings["misread"]
        if with_cautions:
            for line in findings["cautions"]:
                caution_once(line)
            if kind == "csv" and not any(token.word == "sniff_csv" for token in self.statement):
                caution_about_doubts(
                    self.connection, call, paths, findings["options"], self.statement
                )
        if self.can_inspect_files:
            return dict(findings["options"])
        return options_for_later(self.connection, call, findings["options"])

    def parses(self, edit: Edit) -> bool:
        """Return whether the SQL would be valid syntax after this edit."""
        try:
            self.connection._statement_count(apply_edits(self.text, [edit]))
        except duckdb.Error:
            return False
        return True

    def source(self, tokens: list[Token]) -> str:
        """Return the text that the tokens span."""
        return self.text[tokens[0].start : tokens[-1].end]

    def source_with_values(self, tokens: list[Token]) -> str:
        """Return the text that the tokens span, with each parameter replaced by its value."""
        start, end = tokens[0].start, tokens[-1].end
        markers = tuple(each for each in self.markers if start <= each.start < end)
        try:
            return _literal_text(self.text[:end], markers, self.values)[start:]
        except (LookupError, StopIteration, TypeError, ValueError, duckdb.Error):  # no value yet
            return self.source(tokens)


def may_be_saved(connection: Any, words: str) -> bool:
    """Return whether a statement makes a view or macro while a writable database file is open."""
    if not MAY_BE_SAVED.match(words):
        return False
    query = "FROM duckdb_databases() WHERE path IS NOT NULL AND NOT readonly"
    with connection.cursor() as cursor:
        return bool(cursor.execute(query).fetchall())


def union_of_files(tables: object, by_name: object = False, *_: object) -> str:
    """Return the SQL that `query_table` runs for these arguments, or "" if none is a file."""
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


def alias_of(path: str) -> str:
    """Return the table name that DuckDB gives a file, such as `sales` for `in/sales.csv`."""
    is_pattern = any(mark in path for mark in "*?[")
    return path if is_pattern else path.rpartition("/")[2].lstrip(".").partition(".")[0]


def overriding(old: str, new: str) -> str:
    """Return a SQL expression that has the value of `new`, and still contains `old`.

    The old text may hold a parameter, and DuckDB expects as many parameters as there are values.
    """
    return f"struct_extract({{'old': {old}, 'new': {new}}}, 'new')"


def with_option(tokens: list[Token], start: int, option: str, or_else: str) -> Edit:
    """Return the edit that adds `option` to the first bracketed list from token `start` on.

    If there is no such list, the option is appended to the statement. `or_else` is the template for
    that case, such as " ({})", with `{}` standing for the option.
    """
    if bracket := next((token for token in tokens[start:] if token.word == "("), None):
        return Edit(bracket.end, bracket.end, f"{option}, ")
    return Edit(tokens[-1].end, tokens[-1].end, or_else.format(option))


def apply_edits(text: str, edits: list[Edit]) -> str:
    for edit in sorted(edits, reverse=True):
        text = text[: edit.start] + edit.text + text[edit.end :]
    return text
