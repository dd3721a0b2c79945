"""Caches the reports on unchanged files, and the list of slow files, from one run to the next."""

import json
import os
import time
from contextlib import suppress
from typing import Any, Literal

from describe.reading import MACHINE_FAULT, Report

Part = Literal["outline", "profile"]
SECONDS_BETWEEN_SAVES = 0.5


class Cache:
    """The outlines and profiles that are known, by path. Its file is in the temp folder."""

    def __init__(self, files: dict[str, os.stat_result]) -> None:
        self._files = files
        self._path = os.path.join(os.environ.get("TMPDIR") or "/tmp", "outlines.json")
        self._saved_at = time.monotonic()
        stored = self._load()
        self.reports: dict[Part, dict[str, Report]] = {
            "outline": self._current(stored.get("outline", {})),
            "profile": self._current(stored.get("profile", {})),
        }
        # A slow file that has grown is still slow, even though its reports are out of date.
        self.slow = {
            path
            for path, (inode, size, *_) in stored.get("slow", {}).items()
            if path in files and files[path].st_ino == inode and files[path].st_size >= size
        }

    def _current(self, stored: dict[str, list[Any]]) -> dict[str, Report]:
        return {
            path: Report(*report)
            for path, (version, *report) in stored.items()
            if path in self._files and version == self._version(path)
        }

    def _version(self, path: str) -> list[int]:
        """Return the numbers that change when the file, or its SQLite -wal file, changes.

        The -wal's mtime is used, because its ctime changes whenever root reads the database.
        """
        file = self._files[path]
        version = [file.st_ino, file.st_size, file.st_ctime_ns]
        if log := self._files.get(f"{path}-wal"):
            version += [log.st_ino, log.st_size, log.st_mtime_ns]
        return version

    def _load(self) -> dict[str, dict[str, list[Any]]]:
        with suppress(OSError, ValueError), open(self._path) as file:
            return dict(json.load(file))
        return {}

    def save_if_due(self) -> None:
        """Save at intervals, since the server ends a run whose inputs have changed."""
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """Write the cache, except for failures that were the machine's fault."""
        stored: dict[str, object] = {"slow": {path: self._version(path) for path in self.slow}}
        for part, reports in self.reports.items():
            stored[part] = {
                path: [self._version(path), *report]
                for path, report in reports.items()
                if report.failure != MACHINE_FAULT
            }
        write_whole(self._path, json.dumps(stored))
        self._saved_at = time.monotonic()


def write_whole(path: str, text: str) -> None:
    """Replace a file's text atomically, or leave the file unchanged if writing fails."""
    draft = f"{path}.draft"
    with suppress(OSError):
        with open(draft, "w") as file:
            file.write(text)
        os.replace(draft, path)
