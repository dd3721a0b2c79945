"""The catalogue program: it chooses the files to outline, and prints the catalogue as it fills."""

import heapq
import json
import signal
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from . import page, series, walk
from .entries import Entry, entries_for
from .outlines import Outlines

MOST_GROUPS = 200  # more than the text has room for
MOST_MEMBERS = 5000  # of all series together
NEWEST_FILES = 20  # outlined wherever they are, since a follow-up is told of new files
PAUSE_SECONDS = 0.1
# No folder has this ctime, so the server runs the program again for the next question.
OUT_OF_DATE = {"./": 0}


class Catalogue:
    """The inputs that get an entry, grouped into series, and their outlines so far."""

    def __init__(self, inputs: walk.Inputs) -> None:
        self._inputs = inputs
        paths = inputs.paths_to_list()
        groups = series.group_into_series(paths)
        newest = heapq.nlargest(NEWEST_FILES, paths, key=self._changed_at)
        self._listed = groups[:MOST_GROUPS]
        self._unlisted = [each for each in groups[MOST_GROUPS:] if not {*newest}.isdisjoint(each)]
        self._is_complete = inputs.is_complete and len(groups) <= MOST_GROUPS
        firsts = [group[0] for group in self._listed + self._unlisted]
        # Read short series first, each from its last file, where a changed header is likeliest.
        members = chain.from_iterable(group[:0:-1] for group in sorted(self._listed, key=len))
        self.outlines = Outlines(inputs.files, firsts + newest, list(islice(members, MOST_MEMBERS)))

    def _changed_at(self, path: str) -> int:
        return self._inputs.files[path].st_ctime_ns

    def snapshot(self) -> dict[str, object]:
        """Return the message with the catalogue's text and entries, using the outlines so far."""
        listed = self._entries(self._listed)
        every = listed + self._entries(self._unlisted)
        fit = partial(page.catalogue_text, listed, is_complete=self._is_complete)
        return {
            "text": fit(page.MOST_CHARACTERS),
            "short_text": fit(page.MOST_IN_SHORT),
            "entries": {entry.path: page.entry_text(entry) for entry in every},
        }

    def _entries(self, groups: list[list[str]]) -> list[Entry]:
        return [
            each for group in groups for each in entries_for(group, self._inputs, self.outlines)
        ]


class Printer:
    """Prints the catalogue, and prints it again whenever it has grown."""

    def __init__(self, inputs: walk.Inputs, catalogue: Catalogue) -> None:
        self._inputs = inputs
        self._catalogue = catalogue
        self._changes_sent = -1
        self._next_time = 0.0
        self._is_current = True

    def follow(self, reading: Iterator[None]) -> None:
        """Run `reading` to its end, printing the catalogue at intervals and afterwards."""
        for _ in reading:
            if self._is_current and self._catalogue.outlines.refused:
                # Landlock may refuse a file that is newer than the sandbox. A new run can read it.
                send({"stamps": self._inputs.stamps() | OUT_OF_DATE})
                self._is_current = False
            if time.monotonic() >= self._next_time:
                self.print_if_changed()
        self.print_if_changed()

    def print_if_changed(self) -> None:
        if self._catalogue.outlines.changes != self._changes_sent:
            send(self._catalogue.snapshot())
            self._changes_sent = self._catalogue.outlines.changes
            self._next_time = time.monotonic() + PAUSE_SECONDS


def main(hidden_paths: list[str]) -> None:
    """Print the stamps, a first catalogue, and then a fuller catalogue as the files are read."""
    inputs = walk.settled_inputs(hidden_paths)
    send({"stamps": inputs.stamps()})
    catalogue = Catalogue(inputs)
    printer = Printer(inputs, catalogue)
    printer.print_if_changed()
    printer.follow(catalogue.outlines.read_while_awaited())
    send({"settled": True})
    printer.follow(catalogue.outlines.read_the_rest())
    catalogue.outlines.wait_for_arrivals()
    printer.print_if_changed()


def send(message: dict[str, object]) -> None:
    """Print a message to the server, as one line of JSON."""
    print(json.dumps(message), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly if the server has gone
    main(sys.argv[1:])
