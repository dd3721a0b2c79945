"""Which options make DuckDB's reading of CSV or JSON true of every row.

DuckDB takes each column's type from a sample and rounds what follows to fit, and it may take an
apostrophe for a quote. Its own cure, `sample_size = -1`, is ten times slower than a plain read.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

import duckdb

from .duckdb_columns import SAMPLED_ROWS, Table
from .duckdb_text import Options, last_arguments, literal, struct

SMALL_BYTES = 4 << 20
PLAIN_PATH = re.compile(r"'([^'*?\[]+)(?<!\.gz)(?<!\.zst)'", re.IGNORECASE)
LONG_INTEGER = re.compile(rb"\d{19}")
# With any of these, the script has chosen the types or how to find them.
OWN_TYPING = {"all_varchar", "auto_detect", "auto_type_candidates", "columns", "sample_size"}
SOME_TYPES = ("types", "dtypes", "column_types")
AS_IF_NOT_GIVEN = {"all_varchar": ("false", "0"), "auto_detect": ("true", "1")}
NOT_OF_THE_FILE = {"filename", "hive_partitioning", "hive_types", "hive_types_autocast"}
FILES_TO_SAMPLE = {"csv": "files_to_sniff", "json": "maximum_sample_files"}

SHORT_SAMPLE = {"sample_size": "2048"}  # enough to find the header
LINE_SIZES = {"buffer_size", "max_line_size", "maximum_line_size"}
# Each look at a compressed file unpacks one buffer. This holds the longest line that is allowed.
SMALL_BUFFER = {"buffer_size": str(2 << 20)}

known: dict[str, Options] = {}


class Reading(NamedTuple):
    kind: str  # csv or json
    files: str
    given: Options

    def needed(self, connection: Any) -> Options:
        if not (self.lacks_quote() or self.lacks_types()) or self.is_all_in_the_sample():
            return {}
        # A cursor leaves the script's transaction and its unread rows alone.
        with connection.cursor() as cursor:
            paths = []
            with suppress(duckdb.Error):
                paths = [path for (path,) in rows(cursor, f"FROM glob({self.files})")]
            if not paths:  # missing, or named by a variable or by a macro's argument
                return {} if self.files.startswith(("'", "['")) else self.exact()
            if any(os.path.exists(path) and not os.path.isfile(path) for path in paths):
                return {}  # a pipe can be read only once
            own = {name: self.given[name] for name in self.given.keys() - NOT_OF_THE_FILE}
            if "sample_size" in own:  # only the quote is in question
                own.update(SHORT_SAMPLE)
            key = repr((self.kind, sorted(own.items()), [version(path) for path in paths]))
            if key not in known:
                known[key] = self._replace(given=own).examined(cursor)
        if self.given.get("sample_size") == "-1":
            return {**known[key], **self.not_given({FILES_TO_SAMPLE[self.kind]: "-1"})}
        return dict(known[key])

    def exact(self) -> Options:
        """The slow cure, for files that cannot be looked at beforehand."""
        quote = {"quote": literal('"')} if self.lacks_quote() else {}
        sample = {"sample_size": "-1", FILES_TO_SAMPLE[self.kind]: "-1"}
        return self.not_given({**quote, **(sample if self.lacks_types() else {})})

    def not_given(self, options: Options) -> Options:
        return {name: value for name, value in options.items() if name not in self.given}

    def chosen(self) -> set[str]:
        pairs = ((name, value.lower().strip("'")) for name, value in self.given.items())
        return {name for name, value in pairs if value not in AS_IF_NOT_GIVEN.get(name, ())}

    def lacks_quote(self) -> bool:
        return self.kind == "csv" and not self.chosen() & {"quote", "auto_detect"}

    def lacks_types(self) -> bool:
        return not self.chosen() & OWN_TYPING

    def is_all_in_the_sample(self) -> bool:
        """And has nothing that DuckDB misreads even there. This spares an ordinary file a pass."""
        plain = PLAIN_PATH.fullmatch(self.files)
        if not plain or "compression" in self.given:
            return False
        if not os.path.isfile(plain[1]) or os.path.getsize(plain[1]) > SMALL_BYTES:
            return False
        try:
            with open(plain[1], "rb") as file:
                data = file.read()
        except OSError:  # DuckDB will say so
            return True
        lines = max(data.count(b"\n"), data.count(b"\r"))
        if self.kind == "csv":
            return lines < SAMPLED_ROWS and b"'" not in data
        return lines + data.count(b",") < SAMPLED_ROWS and not LONG_INTEGER.search(data)

    def examined(self, cursor: Any) -> Options:
        """Tries each quote that leaves the columns their names, and last DuckDB's own choice."""
        if self.kind == "json":
            with suppress(duckdb.Error):  # the script's own query will fail too
                return self.json_typing(cursor)
            return {}
        quotes = [{"quote": literal(mark)} for mark in ('"', "")] if self.lacks_quote() else []
        for quote in [*quotes, {}]:
            with suppress(duckdb.Error):  # if all fail, the script's own query will too
                columns = self.columns(cursor, quote)
                if not quote or list(columns) == list(self.columns(cursor, SHORT_SAMPLE)):
                    return {**quote, **self.csv_typing(cursor, columns, quote)}
        return {}

    def csv_typing(self, cursor: Any, columns: dict[str, Any], quote: Options) -> Options:
        """Reads the whole of the files, and so fails if the quote does not suit them."""
        option = next((name for name in SOME_TYPES if name in self.given), "types")
        own = rows(cursor, f"SELECT {self.given.get(option, '[]')}")[0][0]
        own = own if isinstance(own, dict) else dict(zip(columns, own, strict=False))
        typed = {name.lower() for name in (own if self.lacks_types() else columns)}
        guessed = {name: kind for name, kind in columns.items() if name.lower() not in typed}

        def source(types: Options) -> str:
            return self.call({**quote, option: struct({**own, **types})} if types else quote)

        table = Table(cursor, guessed, source, False, self.given)
        wider = table.retyped(table.cures())
        return {option: struct({**own, **wider})} if wider else {}

    def json_typing(self, cursor: Any) -> Options:
        def source(types: Options) -> str:
            return self.call({"columns": struct(types), "ignore_errors": "true"})

        def succeeds(query: str) -> bool:
            try:
                return bool(rows(cursor, query))
            except duckdb.Error:
                return False

        table = Table(cursor, self.columns(cursor, {}), source, True, self.given)
        if not (cures := table.cures()):
            return {}
        # DuckDB refuses a key that its sample lacks, but with `columns` it would drop that key.
        whole_reading = f"SELECT count(COLUMNS(*)) FROM {self.call({'ignore_errors': 'false'})}"
        if any(leaf.type == "null" for leaf in cures) or not succeeds(whole_reading):
            table = table._replace(columns=self.columns(cursor, self.exact()))
            cures = table.cures()
        cure = {"columns": struct({**table.columns, **table.retyped(cures)})}
        # With `columns`, it no longer guesses how dates are spelled.
        return cure if succeeds(f"FROM {self.call(cure)} LIMIT 2048") else self.exact()

    def columns(self, cursor: Any, options: Options) -> dict[str, Any]:
        table = cursor.sql(f"FROM {self.call(options)}")
        return dict(zip(table.columns, table.types, strict=True))

    def call(self, options: Options) -> str:
        buffer = SMALL_BUFFER if self.kind == "csv" and not LINE_SIZES & self.given.keys() else {}
        options = {**buffer, **self.given, "hive_partitioning": "false", **options}
        return f"read_{self.kind}({self.files}{last_arguments(options)})"


def rows(cursor: Any, query: str) -> list[Any]:
    return list(cursor.execute(query).fetchall())


def version(path: str) -> object:
    if not os.path.exists(path):  # in a file system that the script has registered
        return path
    found = os.stat(path)
    return os.path.abspath(path), found.st_ino, found.st_size, found.st_ctime_ns
