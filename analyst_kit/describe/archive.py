"""Reads a zip or tar archive: its files, and how the first text tables begin. Unpacks nothing."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from .wording import LONGEST_ROW, SAMPLE_ROWS, counted, cut

TEXT_EXTENSIONS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
MOST_NAMED = 40
MOST_OPENED = 5


def describe(path: Path, scratch: Path) -> Iterator[str]:
    return describe_archive(path, MOST_OPENED)


def outline(path: Path, scratch: Path) -> Iterator[str]:
    return describe_archive(path, most_opened=0)


def describe_archive(path: Path, most_opened: int) -> Iterator[str]:
    """Yield an archive's listing, with the first lines of up to `most_opened` text files."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
            files = [(entry.filename, entry.file_size) for entry in entries]
            yield from list_files(files, zipped.open, most_opened)
    else:
        with tarfile.open(path) as tar:
            files = [(member.name, member.size) for member in tar if member.isfile()]
            yield from list_files(files, tar.extractfile, most_opened)


def list_files(
    files: list[tuple[str, int]], open_file: Callable[[str], IO[bytes] | None], most_opened: int
) -> Iterator[str]:
    """Yield the total size, each file's name and size, and how the first text files begin."""
    unpacked = counted(sum(size for _, size in files), "byte")
    yield f"archive, {counted(len(files), 'file')}, {unpacked} unpacked"
    tables = [name for name, _ in files if name.lower().endswith(TEXT_EXTENSIONS)][:most_opened]
    for name, size in files[:MOST_NAMED]:
        yield f"{name!r} ({counted(size, 'byte')})"
        if name in tables:
            try:
                yield from first_lines(open_file(name))
            except RuntimeError as error:  # a password, or a compression that Python lacks
                yield f"  cannot be read: {error}"
    if len(files) > MOST_NAMED:
        yield f"and {len(files) - MOST_NAMED:,} more, of which the last is {files[-1][0]!r}"


def first_lines(file: IO[bytes] | None) -> Iterator[str]:
    assert file is not None  # tar gives None only for what is not a regular file
    with file:
        start = file.read(SAMPLE_ROWS * LONGEST_ROW)
    for number, line in enumerate(start.splitlines()[:SAMPLE_ROWS], 1):
        yield f"  {number}: {cut(line.decode(errors='backslashreplace'), LONGEST_ROW)}"
