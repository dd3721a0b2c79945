"""Gets each file's outline and profile from the cache, or by reading the quickest files first."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate

from describe.formats import WITH_PROFILES, format_of
from describe.reading import MACHINE_FAULT, REFUSED, TOO_SLOW, Report, Task, read_each

from . import doubts
from .cache import Cache, Part

MOST_CHARACTERS = 6000
# Every file gets a short time limit first, so that a slow file does not delay the others.
QUICK_SECONDS = 1
MOST_SECONDS: dict[Part, int] = {"outline": 15, "profile": 900}
# Limits on the profiles that a question waits for: each file's size, total size, and count.
SMALL_BYTES = 5_000_000
MOST_SMALL_BYTES = 20_000_000
MOST_SMALL_FILES = 40
QUIET_SECONDS = 10  # a file modified more recently than this may still be being written
SCANNED_FORMATS = ("text_table", "json_text")  # by DuckDB, for the commands
SCANNED_FIRST_BYTES = 500_000_000  # larger files are scanned after the profiles
SCANNED_BYTES = 10_000_000_000  # larger files are not scanned, since they would time out
QUICK_FORMATS = ("text_table", "script")  # their outlines import no library


class Outlines:
    """Reads and holds the outlines of the given files, and the profiles of the `urgent` files.

    Urgent files are read first. `known` has the finished outlines, and `profiles` the finished
    profiles. Each method that reads yields after each file, and at intervals during a slow file, so
    that the caller can print.
    """

    def __init__(
        self, files: dict[str, os.stat_result], urgent: list[str], others: list[str]
    ) -> None:
        self._files = files
        self._urgent = dict.fromkeys(urgent)
        self._wanted = {*urgent, *others}
        self._cache = Cache(files)
        self.known = self._cache.reports["outline"]
        self.profiles = self._cache.reports["profile"]
        self.refused: set[str] = set()  # these stay unread until the next run
        # Files that seem damaged but may still be being written, with their withheld reports.
        self.arriving: dict[str, tuple[Part, Report]] = {}
        self.changes = 0  # counts updates, so that the printer knows when to print
        for path in self._wanted:
            if not format_of(path) or not files[path].st_size:
                self.known[path] = Report([])
        doubts.sync(self.profiles, files)

    def lacks_profile(self, path: str) -> bool:
        """Return whether the file should get a profile and does not have one yet."""
        is_due = self._has_data(path) and path in self._urgent and format_of(path) in WITH_PROFILES
        return is_due and path not in self.profiles

    def read_while_awaited(self) -> Iterator[None]:
        """Read what a question should wait for: outlines, and the profiles of small files.

        Files that an earlier run found slow are left for later, so that they delay only one
        question.
        """
        slow_before = set(self._cache.slow)
        yield from self._read("outline", self._without_outline(slow_before), QUICK_SECONDS)
        yield from self._read("profile", self._small_without_profile(), QUICK_SECONDS)
        yield from self._read("outline", self._without_outline(slow_before))

    def read_the_rest(self) -> Iterator[None]:
        """Read the slow and the large files, and store what scripts need of each table."""
        yield from self._read("outline", self._without_outline(()))
        os.nice(10)  # the agent's commands come first
        # Scans are quicker than profiles, so they go first. Most profiled files then have findings.
        yield from self._store("findings", self._to_scan(self._urgent, SCANNED_FIRST_BYTES))
        by_size = sorted(self._without_profile(), key=lambda path: self._files[path].st_size)
        yield from self._read("profile", by_size)
        # The catalogue shows no profile of a series' other members, but scripts need their doubts.
        members = sorted(self._wanted.difference(self._urgent))
        tables = [path for path in members if format_of(path) == "text_table"]
        yield from self._store("profile", tables)
        yield from self._store("findings", self._to_scan(self._wanted, SCANNED_BYTES))

    def wait_for_arrivals(self) -> None:
        """Wait for files that seemed damaged to go quiet, and record the failure if unchanged."""
        if not self.arriving:
            return
        time.sleep(max(seconds_until_quiet(self._files[path]) for path in self.arriving))
        for path in list(self.arriving):
            status = self._status_if_same_file(path)
            if status and status.st_ctime_ns == self._files[path].st_ctime_ns:
                part, report = self.arriving.pop(path)
                self._keep(part, path, report)
        self._cache.save()

    def _without_outline(self, left_out: Iterable[str]) -> list[str]:
        paths = self._wanted.difference(self.known, self.refused, self.arriving, left_out)
        return sorted(paths, key=self._priority)

    def _priority(self, path: str) -> tuple[bool, bool, int, str]:
        """Return the sort key for reading: urgent files, then quick formats, then small files."""
        needs_library = format_of(path) not in QUICK_FORMATS
        return path not in self._urgent, needs_library, self._files[path].st_size, path

    def _has_data(self, path: str) -> bool:
        outline = self.known.get(path)
        return outline is not None and bool(outline.lines) and not outline.failure

    def _without_profile(self) -> list[str]:
        held_up = {*self.refused, *self.arriving}
        return [path for path in self._urgent if self.lacks_profile(path) and path not in held_up]

    def _to_scan(self, paths: Iterable[str], most_bytes: int) -> list[str]:
        """Return the files of up to `most_bytes` that DuckDB's scan applies to, smallest first."""
        sizes = {path: self._files[path].st_size for path in paths}
        scanned = [path for path in sizes if format_of(path) in SCANNED_FORMATS]
        in_reach = [path for path in scanned if sizes[path] <= most_bytes]
        return sorted(in_reach, key=sizes.__getitem__)

    def _store(self, source: doubts.Source, paths: list[str]) -> Iterator[None]:
        """Make and store the record that scripts need of each file, unless it is stored already."""
        readable = filter(self._has_data, paths)
        due = [path for path in readable if doubts.lacks(source, self._files[path])]
        for done in read_each(due, Task(source, MOST_CHARACTERS, MOST_SECONDS["profile"])):
            if done:
                path, report = done
                is_final = report.failure not in (REFUSED, MACHINE_FAULT)
                if is_final and self._status_if_same_file(path):
                    doubts.store(source, self._files[path], report.record)
            yield

    def _small_without_profile(self) -> list[str]:
        sizes = {path: self._files[path].st_size for path in self._without_profile()}
        small = [
            path for path in sizes if sizes[path] <= SMALL_BYTES and path not in self._cache.slow
        ]
        totals = accumulate(sizes[path] for path in small[:MOST_SMALL_FILES])
        return [
            path for path, total in zip(small, totals, strict=False) if total <= MOST_SMALL_BYTES
        ]

    def _read(self, part: Part, paths: list[str], seconds: int = 0) -> Iterator[None]:
        """Read each file's outline or profile, within `seconds`, or `MOST_SECONDS` if that is 0."""
        for done in read_each(paths, Task(part, MOST_CHARACTERS, seconds or MOST_SECONDS[part])):
            if done:
                self._accept(part, *done, has_more_time=bool(seconds))
            yield
        if paths:
            self._cache.save()

    def _accept(self, part: Part, path: str, report: Report, *, has_more_time: bool) -> None:
        if report.failure == REFUSED:
            self.refused.add(path)
        elif report.failure == TOO_SLOW and has_more_time:
            self._cache.slow.add(path)
            self._cache.save()
        elif not (status := self._status_if_same_file(path)):
            return
        elif "damaged" in report.failure and seconds_until_quiet(status):
            self.arriving[path] = part, report
            self.changes += 1
        else:
            self._keep(part, path, report)

    def _keep(self, part: Part, path: str, report: Report) -> None:
        self._cache.reports[part][path] = report._replace(error="")
        self.changes += 1
        if report.record:
            doubts.store("profile", self._files[path], report.record)
        self._cache.save_if_due()

    def _status_if_same_file(self, path: str) -> os.stat_result | None:
        """Return the status of `path` now, if it still names the file that the walk found.

        A link that has taken the file's place could lead anywhere, so its report is not kept.
        """
        with suppress(OSError):
            status = os.lstat(path)
            return status if os.path.samestat(status, self._files[path]) else None
        return None


def seconds_until_quiet(status: os.stat_result) -> float:
    """Return how much longer the file must stay unchanged to count as fully written."""
    return max(QUIET_SECONDS - abs(time.time() - status.st_mtime), 0)
