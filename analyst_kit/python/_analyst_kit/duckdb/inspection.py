"""Scans CSV or JSON files, to find the options with which DuckDB reads every row correctly.

DuckDB takes each column's type from a sample and rounds later values to fit, and it may take an
apostrophe for a quote. Its own remedy, `sample_size = -1`, is ten times slower than a plain read.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypedDict

import duckdb

from .columns import FileTable, cautions_about_zeros, corrected_types
from .layout import caution_about, sniff
from .quoting import Options, literal, struct
from .reader import ReaderCall, rows
from .small_files import needs_no_help

SOME_TYPES = ("types", "dtypes", "column_types")
NUMBERS = ("bigint", "double")
SHORT_SAMPLE = {"sample_size": "2048"}  # enough to find the header
DOUBLE_QUOTE, APOSTROPHE, NO_QUOTE = ({"quote": literal(mark)} for mark in ('"', "'", ""))


class Findings(TypedDict):
    """The result of scanning a call's files, as plain data that can be stored as JSON."""

    options: Options  # to add to the call
    misread: list[str]  # what DuckDB gets wrong without those options, each as a phrase
    cautions: list[str]  # whole lines, about problems that no option fixes reliably
    # The layout that DuckDB guessed; a call that only restates it has the same findings.
    guesses: Options


def no_findings() -> Findings:
    return {"options": {}, "misread": [], "cautions": [], "guesses": {}}


def inspect_files(cursor: Any, call: ReaderCall, paths: list[str]) -> Findings:
    """Scan a call's files, `paths`, and return the options and cautions that the call needs."""
    if call.kind == "json":
        with suppress(duckdb.Error):  # the script's own query will fail too
            return inspect_json(cursor, call)
        return no_findings()
    if "sample_size" in call.given:  # the script chose its own sampling, so check only the layout
        call = call._replace(given={**call.given, **SHORT_SAMPLE})
    findings = inspect_csv(cursor, call, paths)
    quote = {name: value for name, value in findings["options"].items() if name == "quote"}
    with suppress(duckdb.Error):
        for path in paths:
            if len(paths) > 1 and needs_no_help("csv", path):
                continue
            layout = sniff(cursor, call, path, quote)
            if caution := caution_about(layout, path):
                findings["cautions"].append(caution)
                break
            if len(paths) == 1:
                findings["guesses"] = layout.as_options()
    return findings


def inspect_csv(cursor: Any, call: ReaderCall, paths: list[str]) -> Findings:
    """Try each quote character, and return the findings for the first that works.

    A quote character works if every row parses and the column names stay the same.
    """
    guessed, quotes = "", []
    if call.lacks_quote():
        quotes = [DOUBLE_QUOTE, NO_QUOTE]
        with suppress(duckdb.Error):
            guessed = sniff(cursor, call, paths[0], {}).quote
    if guessed == "'" and apostrophes_keep_all_rows(cursor, call):
        quotes.insert(0, APOSTROPHE)
    for quote in [*quotes, {}]:
        with suppress(duckdb.Error):  # if all fail, the script's own query will too
            columns = call.columns(cursor, quote)
            unaided = call.columns(cursor, SHORT_SAMPLE) if quote else columns
            if list(columns) == list(unaided):
                findings = inspect_csv_types(cursor, call, quote, columns, unaided)
                if guessed == "'" and quote in (DOUBLE_QUOTE, NO_QUOTE):
                    findings["misread"].append("rows with an apostrophe")
                return findings
    return no_findings()


def apostrophes_keep_all_rows(cursor: Any, call: ReaderCall) -> bool:
    """Return whether quoting with apostrophes gives at least as many rows as double quotes do.

    Fewer rows would mean that an unclosed apostrophe has joined some rows.
    """
    counts = (f"(SELECT count(*) FROM {call.sql(quote)})" for quote in (APOSTROPHE, DOUBLE_QUOTE))
    with suppress(duckdb.Error):
        return bool(rows(cursor, f"SELECT {' >= '.join(counts)}")[0][0])
    return False


def inspect_csv_types(
    cursor: Any, call: ReaderCall, quote: Options, columns: dict[str, Any], unaided: dict[str, Any]
) -> Findings:
    """Return the findings that correct wrongly guessed CSV types, and keep the script's own.

    `columns` are DuckDB's guesses with `quote`, and `unaided` are those with its own quote.
    It reads every row, and so raises DuckDB's error if `quote` does not suit the files.
    """
    option = next((name for name in SOME_TYPES if name in call.given), "types")
    own = rows(cursor, f"SELECT {call.given.get(option, '[]')}")[0][0]
    own = own if isinstance(own, dict) else dict(zip(columns, own, strict=False))
    typed = {name.lower() for name in (own if call.lacks_types() else columns)}
    guessed = {name: kind for name, kind in columns.items() if name.lower() not in typed}

    def source(types: Options) -> str:
        return call.sql({**quote, option: struct({**own, **types})} if types else quote)

    texts = [name for name, kind in guessed.items() if kind.id == "varchar"]
    if "thousands" not in call.given:  # with it, DuckDB takes many columns of numbers for text
        texts = [name for name in texts if unaided[name].id in NUMBERS]
    table = FileTable(cursor, guessed, source, False, call.given, may_be_numbers=texts)
    traits = table.scan()
    wider = table.column_types(corrected_types(traits))
    return {
        "options": {**quote, option: struct({**own, **wider})} if wider else dict(quote),
        "misread": misread_columns(wider),
        "cautions": list(cautions_about_zeros(traits)),
        "guesses": {},
    }


def inspect_json(cursor: Any, call: ReaderCall) -> Findings:
    """Return the findings that correct wrongly guessed JSON types, if there are any."""

    def source(types: Options) -> str:
        return call.sql({"columns": struct(types), "ignore_errors": "true"})

    def succeeds(query: str) -> bool:
        try:
            return bool(rows(cursor, query))
        except duckdb.Error:
            return False

    table = FileTable(cursor, call.columns(cursor, {}), source, True, call.given)
    if not (corrections := corrected_types(table.scan())):
        return no_findings()
    misread = misread_columns(table.column_types(corrections))
    # DuckDB refuses a key that its sample lacks, but with `columns` it would drop that key.
    whole_reading = f"SELECT count(COLUMNS(*)) FROM {call.sql({'ignore_errors': 'false'})}"
    if any(leaf.type == "null" for leaf in corrections) or not succeeds(whole_reading):
        table = table._replace(columns=call.columns(cursor, call.full_scan_options()))
        corrections = corrected_types(table.scan())
    options = {"columns": struct({**table.columns, **table.column_types(corrections)})}
    # With `columns`, DuckDB no longer guesses how dates are spelled.
    if not succeeds(f"FROM {call.sql(options)} LIMIT 2048"):
        options = call.full_scan_options()
    return {"options": options, "misread": misread, "cautions": [], "guesses": {}}


def misread_columns(types: dict[str, str]) -> list[str]:
    return [f"the column {name!r}, which needs {kind}" for name, kind in types.items()]
