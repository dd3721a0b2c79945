"""Tells the model, on standard error, that a result may be wrong."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

printed: set[str] = set()


def caution_once(line: str, about: str = "") -> None:
    """Print a caution to standard error, unless it has been printed already.

    Cautions with the same `about` count as the same caution, whatever their text.
    """
    if (about or line) not in printed:
        printed.add(about or line)
        print(line, file=sys.stderr)


@contextmanager
def never_failing() -> Iterator[None]:
    """Catch any error in one of the kit's checks and print one line, so the script goes on."""
    try:
        yield
    except Exception as error:
        caution_once(f"The analyst's check of a table's reading failed: {error!r}")
