"""Prints what each file holds, or why it cannot be read, and keeps the output short."""

import os
import signal
import stat
import sys

from .reading import Reading, Task, read_each
from .wording import counted, printable

USAGE = """usage: describe FILE...
Says what is in a workbook, Parquet, SQLite, DuckDB, an archive, a PDF, JSON or a text table."""

CHARACTERS_IN_ALL = 20_000  # the engine shows little of an output of over 30,000
CHARACTERS_FOR_ONE = 8_000
SECONDS_FOR_ONE = 90  # a command has 120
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
    were_read = report_all(names)
    if left_out:
        say(f"Not described: {counted(len(left_out), 'more file')}, from {left_out[0]} on.")
    return 0 if were_read and not left_out else 1


def report_all(names: list[str]) -> bool:
    """True if each was read to its end."""
    allowance = min(CHARACTERS_FOR_ONE, CHARACTERS_IN_ALL // len(names))
    obstacles = {name: obstacle_to_reading(name) for name in names}
    readable = [name for name in names if not obstacles[name]]
    readings = filter(None, read_each(readable, Task("describe", allowance, SECONDS_FOR_ONE)))
    were_read = readable == names
    for name in names:
        if obstacles[name]:
            say(f"{name}: cannot be read: {obstacles[name]}")
        else:
            _, reading = next(readings)
            report(name, reading)
            were_read &= not reading.failure
    next(readings, None)  # so that it clears up
    return were_read


def report(name: str, reading: Reading) -> None:
    reason = reading.error or reading.failure
    if not reading.lines:
        say(f"{name}: cannot be read: {reason}. It begins {first_bytes(name)!r}")
        return
    summary, *details = reading.lines
    say(f"{name} ({counted(os.path.getsize(name), 'byte')}): {summary}")
    for line in details:
        say(f"  {line}")
    if reason:
        say(f"  the rest cannot be read: {reason}")


def obstacle_to_reading(name: str) -> str:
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
    """Enough for the model to tell what a file with the wrong extension really is."""
    with open(name, "rb") as file:
        return file.read(60)


def say(line: str) -> None:
    print(printable(line), flush=True)


# So that `describe ... | head` and an interrupt end it with no traceback.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.exit(main(sys.argv[1:]))
