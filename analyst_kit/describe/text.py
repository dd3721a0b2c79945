"""A text file, whatever its encoding and compression, and what is certain without parsing it."""

import json
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

from .wording import Unreadable, quoted

UNPACKERS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
NOT_UTF8 = "not UTF-8 (such bytes are shown as \\xNN)"
NOT_TEXT = "it is not text, and its extension names no other format"
PADDING = "\0" * 16  # one by itself can be a stray in a database's export
START_CHARACTERS = 65_536
CHUNK_CHARACTERS = 250_000


class Start(NamedTuple):
    encoding: str
    lines: list[str]  # whole ones, unless the first is longer than the start


class Whole(NamedTuple):
    encoding: str
    characters: int
    lines: int
    end: str


def opened(path: Path) -> IO[str]:
    """Every line ends in \\n, and a byte that is not UTF-8 is a surrogate."""
    library: Any = import_module(UNPACKERS.get(path.suffix.lower(), "io"))
    with library.open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))  # UTF-8, unless they are a wider Unicode's
    text: IO[str] = library.open(path, "rt", encoding=encoding, errors="surrogateescape")
    return text


def start_of(path: Path) -> Start:
    with opened(path) as file:
        start = file.read(START_CHARACTERS)
    text = start.partition(PADDING)[0]
    lines = text.removesuffix("\n").split("\n")
    if "\0" in start[: len(lines[0]) + 1] or ("\0" in start and not is_unicode(text)):
        raise Unreadable(NOT_TEXT)
    if len(start) == START_CHARACTERS and len(lines) > 1 and not text.endswith("\n"):
        lines.pop()
    return Start(encoding_of(file, is_unicode(text)), lines)


def read_through(path: Path) -> Whole:
    """In little memory."""
    is_valid = True
    characters = line_ends = 0
    end = ""
    with opened(path) as file:
        while chunk := file.read(CHUNK_CHARACTERS):
            if not characters and PADDING in chunk:
                raise Unreadable(NOT_TEXT)
            is_valid = is_valid and is_unicode(chunk)
            characters += len(chunk)
            line_ends += chunk.count("\n")
            end = end[-CHUNK_CHARACTERS:] + chunk
        has_open_line = bool(end) and not end.endswith("\n")
        return Whole(encoding_of(file, is_valid), characters, line_ends + has_open_line, end)


def encoding_of(file: Any, is_valid: bool) -> str:
    return str(file.encoding) if is_valid else NOT_UTF8


def is_unicode(chunk: str) -> bool:
    try:
        chunk.encode()
    except UnicodeEncodeError:
        return False
    return True


def escaped(chunk: str) -> str:
    return chunk.encode(errors="surrogateescape").decode(errors="backslashreplace")


def quoted_line(line: str, most: int) -> str:
    return quoted(line[:most]) + (" (cut)" if len(line) > most else "")
