"""Keeps the folder from which commands read each text table's doubts, and DuckDB's findings."""

import json
import os
from contextlib import suppress
from typing import Any, Literal

from describe.doubts import FINDINGS_PREFIX, FOLDER_VARIABLE, stored_name
from describe.reading import Report

from .cache import write_whole

# The readers that return a record for commands: the profile its doubts, and the scan its findings.
Source = Literal["profile", "findings"]
PREFIXES: dict[Source, str] = {"profile": "", "findings": FINDINGS_PREFIX}


def store(source: Source, status: os.stat_result, record: dict[str, Any] | None) -> None:
    """Write a file's record, even if it is None, so that the file is not read again."""
    if FOLDER_VARIABLE in os.environ:
        write_whole(record_path(source, status), json.dumps(record))


def lacks(source: Source, status: os.stat_result) -> bool:
    """Return whether the doubts folder is set and has no such record of this file yet."""
    return FOLDER_VARIABLE in os.environ and not os.path.exists(record_path(source, status))


def record_path(source: Source, status: os.stat_result) -> str:
    return os.path.join(os.environ[FOLDER_VARIABLE], PREFIXES[source] + stored_name(status))


def sync(profiles: dict[str, Report], files: dict[str, os.stat_result]) -> None:
    """Write these profiles' doubts if they are missing, and delete every stale record."""
    for path, report in profiles.items():
        if report.record and lacks("profile", files[path]):
            store("profile", files[path], report.record)
    with suppress(KeyError, OSError):
        folder = os.environ[FOLDER_VARIABLE]
        current = set(map(stored_name, files.values()))
        for name in os.listdir(folder):
            if name.removeprefix(FINDINGS_PREFIX) not in current:
                os.unlink(os.path.join(folder, name))
