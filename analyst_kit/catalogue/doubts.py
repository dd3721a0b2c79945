"""Keeps the folder from which commands read each text table's doubts, and DuckDB's findings."""

import json
import os
from contextlib import suppress
from typing import Any

from describe.doubts import FINDINGS_PREFIX, FOLDER_VARIABLE, stored_name
from describe.reading import Report

from .cache import write_whole


def store(status: os.stat_result, doubts: dict[str, Any] | None) -> None:
    """Write a file's doubts to the doubts folder, if there are doubts and the folder is set."""
    if doubts and (folder := os.environ.get(FOLDER_VARIABLE)):
        write_whole(os.path.join(folder, stored_name(status)), json.dumps(doubts))


def store_findings(status: os.stat_result, findings: dict[str, Any] | None) -> None:
    """Write a file's findings, even if they are None, so that the file is not scanned again."""
    write_whole(findings_path(status), json.dumps(findings))


def lacks_findings(status: os.stat_result) -> bool:
    """Return whether the doubts folder is set and has no findings for this file yet."""
    return FOLDER_VARIABLE in os.environ and not os.path.exists(findings_path(status))


def findings_path(status: os.stat_result) -> str:
    return os.path.join(os.environ[FOLDER_VARIABLE], FINDINGS_PREFIX + stored_name(status))


def store_only(profiles: dict[str, Report], files: dict[str, os.stat_result]) -> None:
    """Sync the doubts folder: write these profiles' doubts, and delete whatever is stale."""
    with suppress(KeyError, OSError):
        folder = os.environ[FOLDER_VARIABLE]
        present = set(os.listdir(folder))
        wanted = {stored_name(files[path]): path for path in profiles}
        for name in wanted.keys() - present:
            store(files[wanted[name]], profiles[wanted[name]].record)
        findings = {FINDINGS_PREFIX + stored_name(status) for status in files.values()}
        for name in present - wanted.keys() - findings:
            os.unlink(os.path.join(folder, name))
