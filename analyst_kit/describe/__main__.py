"""Hands each file to the module for its extension, and keeps the output short."""

import os
import signal
import stat
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from .wording import cause, counted, cut, printable

USAGE = """usage: describe FILE...
Says what is in a workbook, Parquet, SQLite, an archive, a PDF, JSON or a text table."""

# Any other extension is text.
EXTENSIONS = {
    "workbook": ".xlsx .xlsm .xlsb .xls .ods",
    "parquet": ".parquet .parq .pq",
    "sqlite": ".sqlite .sqlite3 .db .db3",
    "archive": ".zip .tar .tgz .tbz2 .txz .tar.gz .tar.bz2 .tar.xz",
    "pdf": ".pdf",
    "json_text": ".json .jsonl .ndjson .geojson .json.gz .jsonl.gz .ndjson.gz",
}
CHARACTERS_IN_ALL = 20_000  # the engine shows little of an output of over 30,000
CHARACTERS_FOR_ONE = 8_000
MOST_FILES = 30


def main(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    names = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not names:
        print(USAGE, file=sys.stderr)
        return 2

    names, left_out = names[:MOST_FILES], names[MOST_FILES:]
    allowance = min(CHARACTERS_FOR_ONE, CHARACTERS_IN_ALL // len(names))
    were_read = [report(name, allowance) for name in names]
    if left_out:
        say(f"Not described: {counted(len(left_out), 'more file')}, from {left_out[0]} on.")
    return 0 if all(were_read) and not left_out else 1


def report(name: str, allowance: int) -> bool:
    """Print what the file holds, or why it cannot be read. True for the first."""
    path = Path(name)
    try:
        size = size_of_readable(path)
    except OSError as error:
        say(f"{name}: cannot be read: {error.strerror or error}")
        return False
    try:
        summary, *details = description(path, allowance)
    except BaseException as error:  # a panic in calamine is no Exception
        say(f"{name}: cannot be read: {cause(error)}. It begins {first_bytes(path)!r}")
        return False
    say(f"{name} ({counted(size, 'byte')}): {summary}")
    for line in details:
        say(f"  {line}")
    return True


def size_of_readable(path: Path) -> int:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise OSError("it is a folder, so name the files in it")
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    if not first_bytes(path):
        raise OSError("it is empty")
    return status.st_size


def first_bytes(path: Path) -> bytes:
    """Enough for the model to tell what a file with the wrong extension really is."""
    with path.open("rb") as file:
        return file.read(60)


def description(path: Path, allowance: int) -> list[str]:
    # Imported only now, since each library takes longer to import than a small file to read.
    reader = import_module(f".{format_of(path)}", __package__)
    # With no `dir`, tempfile's last resort is the current folder.
    with TemporaryDirectory(dir=os.environ.get("TMPDIR") or "/tmp") as scratch:
        return list(within(allowance, reader.describe(path, Path(scratch))))


def format_of(path: Path) -> str:
    for module, extensions in EXTENSIONS.items():
        if path.name.lower().endswith(tuple(extensions.split())):
            return module
    return "text_table"


def within(allowance: int, lines: Iterable[str]) -> Iterator[str]:
    for line in map(printable, lines):
        yield cut(line, allowance)
        allowance -= len(line) + len("  \n")
        if allowance <= 0:
            yield "(The rest is left out, to keep this short.)"
            return


def say(line: str) -> None:
    print(printable(line), flush=True)


# So that `describe ... | head` and an interrupt end it with no traceback.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.exit(main(sys.argv[1:]))
