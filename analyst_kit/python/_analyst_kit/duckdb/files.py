"""Gets the findings for a `read_csv` or `read_json` call, scanning each file version only once."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

import duckdb

from ..cautions import never_failing
from ..doubts import profiles
from ..scans import file_version, scan_once
from .inspection import Findings, inspect_files, no_findings
from .quoting import Options, literal
from .reader import FILES_TO_SAMPLE, ReaderCall, rows
from .small_files import needs_no_help
from .tokens import Token

PLAIN_PATH = re.compile(r"'([^'*?\[]+)'")
# With these options, the quick check of a file's bytes cannot predict how DuckDB reads it.
NEED_INSPECTION = {"compression", "thousands"}

remembered: dict[str, Findings] = {}


def inspect_file(connection: Any, kind: str, path: str) -> Findings:
    """Scan one CSV or JSON file, and return the findings for a call that has no options."""
    return inspect_files(connection, ReaderCall(kind, literal(path), {}), [path])


def recall_plain(kind: str, paths: list[str]) -> Findings | None:
    """Return this process's or the catalogue's findings for a call with no options, or None."""
    known = remembered.get(key_of(kind, paths, {}))
    if not known and len(paths) == 1:
        with never_failing():
            known = profiles.from_describe("doubts").stored_findings(paths[0]).get(kind)
    return known


def paths_of(connection: Any, call: ReaderCall) -> list[str]:
    """Return the paths of the call's files, or none if they are missing or not known yet."""
    plain = PLAIN_PATH.fullmatch(call.files)
    if plain and os.path.isfile(plain[1]):
        return [plain[1]]
    with suppress(duckdb.Error), connection.cursor() as cursor:
        return [path for (path,) in rows(cursor, f"FROM glob({call.files})")]
    return []


def caution_about_doubts(
    connection: Any, call: ReaderCall, paths: list[str], added: Options, statement: list[Token]
) -> None:
    """Print a caution for each doubt of the call's files that will harm the statement's result."""
    with never_failing():
        found = {path: profiles.doubts_of_file(path) for path in paths}
        doubtful = {
            path: each for path, each in found.items() if each and profiles.is_doubtful(each)
        }
        if not doubtful:
            return
        from .doubts import Read

        call = call._replace(given=call.chosen_options())
        # If DuckDB refuses the call, the script's own query will say so.
        with suppress(duckdb.Error), connection.cursor() as cursor:
            read = Read(cursor, call, added, statement, call.columns(cursor, added))
            for path, doubts in doubtful.items():
                read.check(path, doubts)


def findings_for(connection: Any, call: ReaderCall, paths: list[str]) -> Findings:
    """Return a call's findings, including the options it needs to read every row correctly."""
    if not (call.guesses_layout() or call.lacks_types()):
        return no_findings()
    plain = PLAIN_PATH.fullmatch(call.files)
    if plain and not NEED_INSPECTION & call.given.keys() and needs_no_help(call.kind, plain[1]):
        return no_findings()
    if not paths:  # missing, or named by a variable or by a macro's argument
        is_missing = call.files.startswith(("'", "['"))
        return {**no_findings(), "options": {} if is_missing else call.full_scan_options()}
    if any(os.path.exists(path) and not os.path.isfile(path) for path in paths):
        return no_findings()  # a pipe can be read only once
    # A cursor leaves the script's transaction and its unread rows alone.
    with connection.cursor() as cursor:
        findings = recall_or_inspect(cursor, call._replace(given=call.chosen_options()), paths)
    if call.given.get("sample_size") != "-1":
        return findings
    every_file = call.not_given({FILES_TO_SAMPLE[call.kind]: "-1"})
    return {**findings, "options": {**findings["options"], **every_file}}


def recall_or_inspect(cursor: Any, call: ReaderCall, paths: list[str]) -> Findings:
    """Return the cached findings for this call, or else inspect the files and cache the result."""
    plain = recall_plain(call.kind, paths)
    given = {(name, value.lower()) for name, value in call.given.items()}
    if plain and given <= plain["guesses"].items():
        return plain
    key = key_of(call.kind, paths, call.given)
    if key not in remembered:
        remembered[key] = scan_once(
            paths,
            settings=(call.kind, sorted(call.given.items())),
            scan=lambda: inspect_files(cursor, call, paths),
            keep_if=lambda found: bool(found["options"]),  # a scan that failed has no options
        )
    return remembered[key]


def options_for_later(connection: Any, call: ReaderCall, now: Options) -> Options:
    """Return the options for a call that runs later, when its files may have changed.

    These are normally the options for a full scan. If a full scan would give the current CSV files
    other columns or types than the options `now` do, `now` is returned instead. For example, a full
    scan makes text of a column with one `09`. Any quote in `now` is always kept.
    """
    later = {**call.full_scan_options(), **{name: now[name] for name in now.keys() & {"quote"}}}
    with suppress(duckdb.Error), connection.cursor() as cursor:
        if call.kind == "csv" and call.columns(cursor, later) != call.columns(cursor, now):
            return dict(now)
    return later


def key_of(kind: str, paths: list[str], options: Options) -> str:
    return repr((kind, sorted(options.items()), [file_version(path) for path in paths]))
