"""Chooses the files to outline, and prints the catalogue as it fills."""

import heapq
import json
import signal
import sys
import time
from itertools import chain, islice

from . import page, series, walk
from .entries import Entry, entries_for
from .outlines import Outlines

MOST_GROUPS = 200  # more than the text has room for
MOST_MEMBERS = 5000  # of all series together
NEWEST_FILES = 20  # outlined wherever they are, for a follow-up that is told of them
PAUSE_SECONDS = 0.1


class Catalogue:
    def __init__(self, inputs: walk.Inputs) -> None:
        self._inputs = inputs
        paths = inputs.listed()
        groups = series.grouped(paths)
        newest = heapq.nlargest(NEWEST_FILES, paths, key=self._changed_at)
        self._listed = groups[:MOST_GROUPS]
        self._unlisted = [each for each in groups[MOST_GROUPS:] if not {*newest}.isdisjoint(each)]
        self._is_all = inputs.is_all and len(groups) <= MOST_GROUPS
        firsts = [group[0] for group in self._listed + self._unlisted]
        # Short series first, and each from its end, where a new header is likeliest.
        members = chain.from_iterable(group[:0:-1] for group in sorted(self._listed, key=len))
        self.outlines = Outlines(inputs.files, firsts + newest, list(islice(members, MOST_MEMBERS)))

    def _changed_at(self, path: str) -> int:
        return self._inputs.files[path].st_ctime_ns

    def as_it_stands(self) -> dict[str, object]:
        listed = self._entries(self._listed)
        every = listed + self._entries(self._unlisted)
        return {
            "text": page.text_of(listed, is_all=self._is_all),
            "entries": {entry.path: page.by_itself(entry) for entry in every},
        }

    def _entries(self, groups: list[list[str]]) -> list[Entry]:
        return [
            each for group in groups for each in entries_for(group, self._inputs, self.outlines)
        ]


def main(hidden_paths: list[str]) -> None:
    inputs = walk.settled_inputs(hidden_paths)
    say({"stamps": inputs.stamps()})
    catalogue = Catalogue(inputs)
    outlines = catalogue.outlines
    say(catalogue.as_it_stands())
    said_of = len(outlines.known)
    next_time = time.monotonic() + PAUSE_SECONDS
    for _ in outlines.read_the_rest():
        if len(outlines.known) > said_of and time.monotonic() >= next_time:
            say(catalogue.as_it_stands())
            said_of = len(outlines.known)
            next_time = time.monotonic() + PAUSE_SECONDS
    if len(outlines.known) > said_of:
        say(catalogue.as_it_stands())


def say(message: dict[str, object]) -> None:
    print(json.dumps(message), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that it ends quietly with its server
    main(sys.argv[1:])
