"""Reads a text file through, in little memory, for what is certain without parsing it."""

import bz2
import gzip
import json
import lzma
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
NOT_UTF8 = "not UTF-8 (such bytes are shown as \\xNN)"
START_CHARACTERS = 16_000_000
CHUNK_CHARACTERS = 250_000


@dataclass
class Text:
    encoding: str
    start: str  # with bytes that are not UTF-8 escaped, and every line ended by \n
    is_whole: bool  # the start is all there is
    end: str
    lines: int


def read(path: Path) -> Text:
    opener = OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))  # UTF-8, unless they are a wider Unicode's
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        start = file.read(START_CHARACTERS)
        if "\0" in start[:CHUNK_CHARACTERS]:
            raise ValueError("it is not text, and its extension names no other format")
        start += file.readline(CHUNK_CHARACTERS)
        is_whole = True
        is_valid = is_unicode(start)
        line_ends = start.count("\n")
        end = start[-CHUNK_CHARACTERS:]
        while chunk := file.read(CHUNK_CHARACTERS):
            is_whole = False
            is_valid = is_valid and is_unicode(chunk)
            line_ends += chunk.count("\n")
            end = end[-CHUNK_CHARACTERS:] + chunk
    has_open_line = bool(end) and not end.endswith("\n")
    return Text(
        encoding=encoding if is_valid else NOT_UTF8,
        start=escaped(start),
        is_whole=is_whole,
        end=escaped(end),
        lines=line_ends + has_open_line,
    )


def is_unicode(chunk: str) -> bool:
    try:
        chunk.encode()
    except UnicodeEncodeError:
        return False
    return True


def escaped(chunk: str) -> str:
    return chunk.encode(errors="surrogateescape").decode(errors="backslashreplace")


def save_start(text: Text, scratch: Path) -> str:
    """A file that DuckDB can read, whatever the encoding, compression and line ends were."""
    copy = scratch / "start"
    copy.write_text(text.start, "utf-8")
    return str(copy)
