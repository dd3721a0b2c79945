"""Runs the readers in a child process, so that a file which hangs or crashes fails alone."""

import errno
import json
import os
import resource
import select
import signal
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Literal, NamedTuple, NoReturn

from _analyst_kit.places import temp_folder

from .formats import format_of
from .wording import Signature, SpareLine, Unreadable, cause, cut, printable

MOST_BYTES = 850_000_000  # the libraries' code comes on top, and the sum stays under 1 GB
BYTES_KEPT = 400_000_000  # a child whose peak memory passes this is replaced after its file
PEAK_UNIT = 1 if os.uname().sysname == "Darwin" else 1024
PAUSE_SECONDS = 0.1
TOO_SLOW = "it takes too long"
TOO_LARGE = "it is damaged, or needs too much memory"
DAMAGED = "it may be damaged, unfinished or of another format"
MACHINE_FAULT = "the machine failed to read it"
REFUSED = "permission to open it was refused"
DATABASE_SIDE_FILES = ("-wal", "-shm", "-journal", ".wal")
TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOENT, errno.ESTALE, errno.EMFILE)
LEFT_OUT = "(The rest is left out, to keep this short.)"


class Task(NamedTuple):
    """Which function to call in each format's module, and its limits for one file."""

    function: Literal["describe", "outline", "profile", "findings"]
    characters: int  # for each file
    seconds: int


class Report(NamedTuple):
    """The lines that a format's reader produced for one file, and its failure if it had one."""

    lines: list[str]  # as far as the reader got
    signature: int = 0  # a checksum of the layout, equal for files that are laid out alike
    failure: str = ""  # the reason, in the kit's own words
    error: str = ""  # the library's message, which may quote the file
    spare_lines: int = 0  # how many of the last lines are each a `SpareLine`
    record: dict[str, Any] | None = None  # for commands: a text table's doubts, or findings


def read_each(names: Sequence[str], task: Task) -> Iterator[tuple[str, Report] | None]:
    """Read the files in order, and yield each name with its report.

    During a slow file it yields None at intervals, so that the caller can do other work.
    """
    done = 0
    while done < len(names):
        for report in read_in_one_child(names[done:], task):
            yield report and (names[done], report)
            done += report is not None


def read_in_one_child(names: Sequence[str], task: Task) -> Iterator[Report | None]:
    """Fork a child to read the files, and yield its reports, or None while waiting for a report.

    The child may exit before the last file. If it dies, its current file is reported as failed.
    """
    # With no `dir`, tempfile's last resort is the current folder.
    with TemporaryDirectory(dir=temp_folder(), ignore_cleanup_errors=True) as scratch:
        receiving, sending = os.pipe()
        parent = os.getpid()
        child = os.fork()
        if child == 0:
            os.close(receiving)
            threading.Thread(target=exit_after, args=[parent], daemon=True).start()
            run_child(names, task, Path(scratch), sending)
        os.close(sending)
        lines: list[str] = []
        files_left = len(names)
        for message in messages_from(receiving):
            if message is None:
                yield None
            elif isinstance(message, str):
                lines.append(message)
            else:
                yield Report(lines, **message)
                lines = []
                files_left -= 1
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status and files_left:
        yield Report(lines, failure=TOO_SLOW if status == -signal.SIGALRM else TOO_LARGE)


def messages_from(descriptor: int) -> Iterator[Any]:
    """Yield each JSON line from a pipe until it closes, and None after each quiet interval."""
    unfinished = b""
    with open(descriptor, "rb", buffering=0) as pipe:
        while True:
            if not select.select([pipe], [], [], PAUSE_SECONDS)[0]:
                yield None
            elif received := pipe.read(65_536):
                *whole, unfinished = (unfinished + received).split(b"\n")
                yield from map(json.loads, whole)
            else:
                return


def run_child(names: Sequence[str], task: Task, scratch: Path, descriptor: int) -> NoReturn:
    """Read the files in the forked child, write the results to `descriptor`, and exit.

    Each line of a report is sent as a JSON string, and a JSON object ends each file.
    """
    try:
        limit_this_process()
        with open(descriptor, "w", buffering=1) as pipe:
            for name in names:
                ending = send_lines(Path(name), task, scratch, pipe)
                signal.alarm(0)
                print(json.dumps(ending), file=pipe)
                if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * PEAK_UNIT > BYTES_KEPT:
                    break
        os._exit(0)
    finally:
        os._exit(1)


def exit_after(parent: int) -> NoReturn:
    """End this process once its parent has gone, since a profile could run on for minutes."""
    while os.getppid() == parent:
        time.sleep(PAUSE_SECONDS)
    os._exit(1)


def limit_this_process() -> None:
    """Discard this process's output, cap its memory, and turn off core dumps."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for output in (1, 2):  # libraries print warnings there, and Rust prints its panics
        os.dup2(nowhere, output)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each thread reserves memory, which the limit counts
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # and so does Arrow's own allocator
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit stands, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))


def send_lines(path: Path, task: Task, scratch: Path, pipe: IO[str]) -> dict[str, object]:
    """Run the file's reader, and write its lines to the pipe, up to the task's limits.

    Returns the other fields of the `Report`, or the reason for a failure.
    """
    signature = spare_lines = 0
    record = None
    room = task.characters
    try:
        # Import lazily, since importing a library takes longer than reading a small file.
        module = "duckdb_findings" if task.function == "findings" else format_of(path.name)
        reader = import_module(f".{module or 'text_table'}", __package__)
        if task.function == "profile":
            import_module(".profile.table", __package__)
        signal.alarm(task.seconds)
        scratch.mkdir(exist_ok=True)  # the temp folder may have been emptied
        with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own:
            for line in getattr(reader, task.function)(path, Path(own)):
                if isinstance(line, Signature):
                    signature = zlib.crc32(ascii(line).encode(), signature)
                elif isinstance(line, dict):
                    record = line
                elif room <= 0:
                    print(json.dumps(LEFT_OUT), file=pipe)
                    spare_lines = 0
                    break
                else:
                    shown = cut(printable(line), room)
                    print(json.dumps(shown), file=pipe)
                    room -= len(shown) + len("  \n")
                    spare_lines += isinstance(line, SpareLine)
    except Unreadable as error:
        return {"failure": str(error)}
    except MemoryError:
        return {"failure": TOO_LARGE}
    except ModuleNotFoundError as error:
        return {"failure": "the library for it is not installed", "error": cause(error)}
    except BaseException as error:  # a panic in calamine is no Exception
        if isinstance(error, PermissionError) or is_refused(path):
            return {"failure": REFUSED, "error": cause(error)}
        if isinstance(error, OSError) and error.errno in TRANSIENT_ERRORS:
            return {"failure": MACHINE_FAULT, "error": cause(error)}
        return {"failure": DAMAGED, "error": cause(error)}
    return {"signature": signature, "spare_lines": spare_lines, "record": record}


def is_refused(path: Path) -> bool:
    """Return whether permission to open the file, or a database's side file, is denied.

    SQLite and DuckDB raise errors of their own for that, which look like those for damage.
    """
    for ending in ("", *DATABASE_SIDE_FILES):
        try:
            os.close(os.open(f"{path}{ending}", os.O_RDONLY | os.O_NONBLOCK))
        except PermissionError:
            return True
        except OSError:
            continue
    return False
