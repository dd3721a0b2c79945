"""Finds a text table's doubts at a bounded cost, for a script that cannot wait for a profile."""

import json
import lzma
import os
import zlib
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from _analyst_kit.places import temp_folder

from . import text
from .doubts import Doubt, FileDoubts, find_doubts

MOST_BYTES = 5_000_000  # in an excerpt, which also has the table's last lines
MOST_WHOLE_BYTES = 100_000_000  # of longer files that one script profiles whole, in about 5 s
END_BYTES = 20_000
LAST_LINES = 5
TOTAL_AT_THE_END = "a total near the end is counted as a row"
# These errors are suppressed, so that the script's own library reports the bad file.
FAULTS_OF_THE_FILE = (OSError, EOFError, UnicodeError, BadZipFile, lzma.LZMAError, zlib.error)

sizes_read_whole: list[int] = []


def doubts_of_file(name: str) -> FileDoubts | None:
    """Return the doubts of the whole file, or of its start and end if it is too large."""
    path = Path(name)
    with suppress(*FAULTS_OF_THE_FILE):
        if path.suffix.lower() == ".zip":
            return doubts_of_archive(path)
        is_packed = path.suffix.lower() in text.UNPACKERS
        if not is_packed and admit_whole(path.stat().st_size):
            return find_doubts(path)
        with text.open_text(path) as file:
            start = file.read(MOST_BYTES)
            is_whole = not file.read(1)
        return doubts_of_text(path.stem, start, "" if is_packed else last_lines(path), is_whole)
    return None


def admit_whole(size: int) -> bool:
    """Return whether a file of this size may be profiled whole, and count it towards the limit."""
    if size <= MOST_BYTES:
        return True
    if is_admitted := sum(sizes_read_whole) + size <= MOST_WHOLE_BYTES:
        sizes_read_whole.append(size)
    return is_admitted


def doubts_of_archive(path: Path) -> FileDoubts | None:
    """Return the doubts of a zip file's only member, or None unless it has exactly one.

    pandas reads only such zip files.
    """
    with ZipFile(path) as archive:
        if len(archive.namelist()) != 1:
            return None
        with archive.open(archive.namelist()[0]) as member:
            return doubts_of_stream(member, path.stem)


def doubts_of_stream(stream: IO[Any], name: str = "table") -> FileDoubts | None:
    """Return the doubts of an open file's unread part, and restore the file's position."""
    with suppress(*FAULTS_OF_THE_FILE):
        position = stream.tell()
        try:
            start = stream.read(MOST_BYTES)
            is_whole = not stream.read(1)
        finally:
            stream.seek(position)
        if isinstance(start, bytes):
            start = start.decode(json.detect_encoding(start), errors="surrogateescape")
        return doubts_of_text(name, start, "", is_whole)
    return None


def last_lines(path: Path) -> str:
    """Return the file's last lines, or "" if they have an unbalanced quote or a NUL byte.

    Such lines may be parts of rows, or be in UTF-16 or UTF-32.
    """
    with path.open("rb") as file:
        file.seek(-END_BYTES, os.SEEK_END)
        lines = file.read().splitlines(keepends=True)[1:][-LAST_LINES:]
    if any(line.count(b'"') % 2 or b"\0" in line for line in lines):
        return ""
    return b"".join(lines).decode(errors="surrogateescape")


def doubts_of_text(name: str, start: str, end: str, is_whole: bool) -> FileDoubts | None:
    """Write a table's start and end to a temporary file, and return that file's doubts.

    The copy is called `name`, since a file's name helps to decide whether it holds secrets.
    """
    if not is_whole:
        start = start[: start.rfind("\n") + 1]
    with TemporaryDirectory(dir=temp_folder()) as folder:
        copy = Path(folder, f"{name}.csv")
        copy.write_bytes((start if is_whole else start + end).encode(errors="surrogateescape"))
        doubts = find_doubts(copy)
    return doubts if is_whole or not doubts else as_excerpt(doubts, start.count("\n"))


def as_excerpt(doubts: FileDoubts, lines_in_start: int) -> FileDoubts:
    """Mark the doubts as coming from an excerpt, and drop those that the excerpt distorts.

    Cutting the file can leave a quote open, and makes line numbers after the cut wrong.
    """
    of_rows = []
    for doubt in doubts["of_rows"]:
        if doubt["lines"][0] < lines_in_start and doubt["kind"] != "open_quote":
            of_rows.append(doubt)
        elif doubt["kind"] == "total_row":
            at_the_end = Doubt(kind="total_row", text=TOTAL_AT_THE_END, rows=1, lines=[])
            of_rows.append(doubt | at_the_end)
    # A number of titles to skip holds for the whole file, but a list of lines does not.
    options = [each for each in doubts["pandas_options"] if not each.startswith("skiprows=[")]
    return {**doubts, "of_rows": of_rows, "pandas_options": options, "is_excerpt": True}
