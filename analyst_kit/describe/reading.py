"""Runs the readers in a child, so that a file which hangs or crashes one costs only itself."""

import errno
import json
import os
import resource
import select
import signal
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Literal, NamedTuple, NoReturn

from .formats import format_of
from .wording import Header, Unreadable, cause, cut, printable

MOST_BYTES = 850_000_000  # the libraries' code comes on top, and the sum stays under 1 GB
BYTES_KEPT = 400_000_000  # a child that has used more leaves the next file to a new one
PEAK_UNIT = 1 if os.uname().sysname == "Darwin" else 1024
PAUSE_SECONDS = 0.1
TOO_SLOW = "it takes too long"
TOO_LARGE = "it is damaged, or needs too much memory"
MACHINE_FAULT = "the machine failed to read it"
PASSING_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOENT, errno.ESTALE, errno.EMFILE)
LEFT_OUT = "(The rest is left out, to keep this short.)"


class Task(NamedTuple):
    function: Literal["describe", "outline"]
    characters: int  # for each file
    seconds: int


class Reading(NamedTuple):
    lines: list[str]  # as far as the reader got
    header: int = 0  # a checksum, the same for files that one script could read alike
    failure: str = ""  # in our own words
    error: str = ""  # in a library's


def read_each(names: Sequence[str], task: Task) -> Iterator[tuple[str, Reading] | None]:
    """In order. While a file keeps it waiting, it yields None now and then."""
    done = 0
    while done < len(names):
        for reading in read_some(names[done:], task):
            yield reading and (names[done], reading)
            done += reading is not None


def read_some(names: Sequence[str], task: Task) -> Iterator[Reading | None]:
    """As many as one child gets through, with the one that it dies of."""
    # With no `dir`, tempfile's last resort is the current folder.
    temp = os.environ.get("TMPDIR") or "/tmp"
    with TemporaryDirectory(dir=temp, ignore_cleanup_errors=True) as scratch:
        receiving, sending = os.pipe()
        child = os.fork()
        if child == 0:
            os.close(receiving)
            serve(names, task, Path(scratch), sending)
        os.close(sending)
        lines: list[str] = []
        files_left = len(names)
        for message in messages_from(receiving):
            if message is None:
                yield None
            elif isinstance(message, str):
                lines.append(message)
            else:
                yield Reading(lines, **message)
                lines = []
                files_left -= 1
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status and files_left:
        yield Reading(lines, failure=TOO_SLOW if status == -signal.SIGALRM else TOO_LARGE)


def messages_from(descriptor: int) -> Iterator[Any]:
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


def serve(names: Sequence[str], task: Task, scratch: Path, descriptor: int) -> NoReturn:
    """The child. It sends each line as a string, and ends each file with an object."""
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


def limit_this_process() -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for output in (1, 2):  # libraries complain there, and Rust does as it aborts
        os.dup2(nowhere, output)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each reserves memory, which the limit counts
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit stands, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))


def send_lines(path: Path, task: Task, scratch: Path, pipe: IO[str]) -> dict[str, object]:
    header = 0
    room = task.characters
    try:
        # Imported only now, since each library takes longer to import than a small file to read.
        reader = import_module(f".{format_of(path.name) or 'text_table'}", __package__)
        signal.alarm(task.seconds)
        scratch.mkdir(exist_ok=True)  # the temp folder may have been emptied
        with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own:
            for line in getattr(reader, task.function)(path, Path(own)):
                if isinstance(line, Header):
                    header = zlib.crc32(ascii(line).encode(), header)
                elif room <= 0:
                    print(json.dumps(LEFT_OUT), file=pipe)
                    break
                else:
                    shown = cut(printable(line), room)
                    print(json.dumps(shown), file=pipe)
                    room -= len(shown) + len("  \n")
    except Unreadable as error:
        return {"failure": str(error)}
    except MemoryError:
        return {"failure": TOO_LARGE}
    except ModuleNotFoundError as error:
        return {"failure": "the library for it is not installed", "error": cause(error)}
    except BaseException as error:  # a panic in calamine is no Exception
        if isinstance(error, OSError) and error.errno in PASSING_FAULTS:
            return {"failure": MACHINE_FAULT, "error": cause(error)}
        return {"failure": "it may be damaged, or of another format", "error": cause(error)}
    return {"header": header}
