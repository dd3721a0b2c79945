"""Reads a text file in any encoding or compression, without parsing its contents."""

import json
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

from .wording import Unreadable, quoted

UNPACKERS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
NOT_UTF8 = "not UTF-8 (such bytes are shown as \\xNN)"
NOT_TEXT = "it is not text, and its extension names no other format"
PADDING = "\0" * 16  # a single NUL can be a stray in a database's export
START_CHARACTERS = 65_536
CHUNK_CHARACTERS = 250_000


class TextStart(NamedTuple):
    """A text file's encoding and first lines."""

    encoding: str
    lines: list[str]  # whole lines, unless the first is longer than START_CHARACTERS


class TextSummary(NamedTuple):
    """A text file's encoding, its number of lines, and the text that it ends with."""

    encoding: str
    lines: int
    end: str


def open_text(path: Path) -> IO[str]:
    """Open a text file, decompressing it and detecting its Unicode encoding.

    Line endings are normalized, and a byte that is not valid is read as a surrogate.
    """
    library: Any = import_module(UNPACKERS.get(path.suffix.lower(), "io"))
    with library.open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))  # UTF-8, UTF-16 or UTF-32
    text: IO[str] = library.open(path, "rt", encoding=encoding, errors="surrogateescape")
    return text


def start_of(path: Path) -> TextStart:
    """Read the file's encoding and first lines. Raise `Unreadable` if the file is binary."""
    with open_text(path) as file:
        start = file.read(START_CHARACTERS)
    text = start.partition(PADDING)[0]
    lines = text.removesuffix("\n").split("\n")
    if "\0" in start[: len(lines[0]) + 1] or ("\0" in start and not is_unicode(text)):
        raise Unreadable(NOT_TEXT)
    if len(start) == START_CHARACTERS and len(lines) > 1 and not text.endswith("\n"):
        lines.pop()
    return TextStart(encoding_of(file, is_unicode(text)), lines)


def summarize(path: Path) -> TextSummary:
    """Read the whole file in chunks, to count its lines and check its encoding."""
    is_valid = True
    line_ends = 0
    end = ""
    with open_text(path) as file:
        while chunk := file.read(CHUNK_CHARACTERS):
            if not end and PADDING in chunk:
                raise Unreadable(NOT_TEXT)
            is_valid = is_valid and is_unicode(chunk)
            line_ends += chunk.count("\n")
            end = end[-CHUNK_CHARACTERS:] + chunk
        has_open_line = bool(end) and not end.endswith("\n")
        return TextSummary(encoding_of(file, is_valid), line_ends + has_open_line, end)


def encoding_of(file: Any, is_valid: bool) -> str:
    return str(file.encoding) if is_valid else NOT_UTF8


def is_unicode(chunk: str) -> bool:
    """Return whether the text was decoded without any invalid byte."""
    try:
        chunk.encode()
    except UnicodeEncodeError:
        return False
    return True


def escape_bad_bytes(chunk: str) -> str:
    """Replace each byte that could not be decoded with its hexadecimal escape."""
    return chunk.encode(errors="surrogateescape").decode(errors="backslashreplace")


def quoted_line(line: str, most: int) -> str:
    """Quote the first `most` characters of a line, and say so if the rest was cut."""
    return quoted(line[:most]) + (" (cut)" if len(line) > most else "")
