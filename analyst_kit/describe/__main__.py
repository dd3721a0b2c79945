"""The `describe` command: it prints what each file holds, or why the file cannot be read."""

import os
import signal
import stat
import sys

from . import database
from .reading import Report, Task, read_each
from .wording import counted, printable

USAGE = """usage: describe FILE...
       describe --database PART...
Says what is in a workbook, Parquet, SQLite, DuckDB, an archive, a PDF, JSON or a text table.
With --database, gives the whole entry of each PostgreSQL table whose name contains a part."""

CHARACTERS_IN_ALL = 20_000  # the engine shows little of an output of over 30,000
CHARACTERS_FOR_ONE = 8_000
SECONDS_FOR_ONE = 90  # a command has 120
MOST_FILES = 30


def main(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if arguments[:1] == ["--database"]:
        return database.main(arguments[1:])
    names = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not names:
        print(USAGE, file=sys.stderr)
        return 2

    names, left_out = names[:MOST_FILES], names[MOST_FILES:]
    were_read = print_reports(names)
    if left_out:
        print_line(f"Not described: {counted(len(left_out), 'more file')}, from {left_out[0]} on.")
    return 0 if were_read and not left_out else 1


def print_reports(names: list[str]) -> bool:
    """Print each file's description in order, and return whether all were read to the end."""
    allowance = min(CHARACTERS_FOR_ONE, CHARACTERS_IN_ALL // len(names))
    obstacles = {name: obstacle_to_reading(name) for name in names}
    readable = [name for name in names if not obstacles[name]]
    reports = filter(None, read_each(readable, Task("describe", allowance, SECONDS_FOR_ONE)))
    were_read = readable == names
    for name in names:
        if obstacles[name]:
            print_line(f"{name}: cannot be read: {obstacles[name]}")
        else:
            _, report = next(reports)
            print_report(name, report)
            were_read &= not report.failure
    next(reports, None)  # so that the reader removes its temp folder
    return were_read


def print_report(name: str, report: Report) -> None:
    """Print a file's description, or why reading failed and the file's first bytes."""
    reason = report.error or report.failure
    if not report.lines:
        print_line(f"{name}: cannot be read: {reason}. It begins {first_bytes(name)!r}")
        return
    summary, *details = report.lines
    print_line(f"{name} ({counted(os.path.getsize(name), 'byte')}): {summary}")
    for line in details:
        print_line(f"  {line}")
    if reason:
        print_line(f"  the rest cannot be read: {reason}")


def obstacle_to_reading(name: str) -> str:
    """Return why the path cannot be described, or "" if it is a readable, non-empty file."""
    try:
        mode = os.stat(name).st_mode
        if stat.S_ISDIR(mode):
            return "it is a folder, so name the files in it"
        if not stat.S_ISREG(mode):
            return "it is not a regular file"
        return "" if first_bytes(name) else "it is empty"
    except OSError as error:
        return str(error.strerror)


def first_bytes(name: str) -> bytes:
    """Return the file's first bytes, from which the model can tell its real format."""
    with open(name, "rb") as file:
        return file.read(60)


def print_line(line: str) -> None:
    print(printable(line), flush=True)


# So that `describe ... | head` and an interrupt end it with no traceback.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.exit(main(sys.argv[1:]))
