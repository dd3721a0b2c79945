"""Each file's outline: from an earlier run if the file is unchanged, and otherwise read afresh."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from describe.formats import format_of
from describe.reading import MACHINE_FAULT, TOO_SLOW, Reading, Task, read_each

MOST_CHARACTERS = 6000
# Every file has a short turn first, so that a slow one holds up no other for long.
SECONDS_IN_EACH_ROUND = (1, 15)
QUICK_FORMATS = ("text_table", "script")  # they import no library


class Outlines:
    def __init__(
        self, files: dict[str, os.stat_result], urgent: list[str], others: list[str]
    ) -> None:
        self._files = files
        self._store = os.path.join(os.environ.get("TMPDIR") or "/tmp", "outlines.json")
        self._urgent = set(urgent)
        self._wanted = {*urgent, *others}
        self.known: dict[str, Reading] = {}
        stored = self._load()
        for path in self._wanted:
            version, *reading = stored.get(path, [None])
            if not format_of(path) or not files[path].st_size:
                self.known[path] = Reading([])
            elif version == self._version(path):
                self.known[path] = Reading(*reading)

    def read_the_rest(self) -> Iterator[None]:
        """Yields after each file, and now and then during a slow one."""
        for seconds in SECONDS_IN_EACH_ROUND:
            paths = sorted(self._wanted - self.known.keys(), key=self._turn)
            has_more_time = seconds != SECONDS_IN_EACH_ROUND[-1]
            for done in read_each(paths, Task("outline", MOST_CHARACTERS, seconds)):
                if done:
                    path, reading = done
                    gets_another_turn = has_more_time and reading.failure == TOO_SLOW
                    if self._is_same_file(path) and not gets_another_turn:
                        self.known[path] = reading._replace(error="")
                yield
            if paths:
                self._save()

    def _turn(self, path: str) -> tuple[bool, bool, int, str]:
        needs_library = format_of(path) not in QUICK_FORMATS
        return path not in self._urgent, needs_library, self._files[path].st_size, path

    def _is_same_file(self, path: str) -> bool:
        """A link that took its place since the walk could lead anywhere."""
        with suppress(OSError):
            return os.path.samestat(os.lstat(path), self._files[path])
        return False

    def _version(self, path: str) -> list[int]:
        """SQLite keeps its newest rows in a -wal, whose ctime moves whenever root reads it."""
        file = self._files[path]
        version = [file.st_ino, file.st_size, file.st_ctime_ns]
        if log := self._files.get(f"{path}-wal"):
            version += [log.st_ino, log.st_size, log.st_mtime_ns]
        return version

    def _load(self) -> dict[str, list[Any]]:
        with suppress(OSError, ValueError), open(self._store) as file:
            return dict(json.load(file))
        return {}

    def _save(self) -> None:
        """A file that is cut short does not parse, and so costs only a fresh reading."""
        stored = {
            path: [self._version(path), *reading]
            for path, reading in self.known.items()
            if reading.failure != MACHINE_FAULT
        }
        with suppress(OSError), open(self._store, "w") as file:
            file.write(json.dumps(stored))
