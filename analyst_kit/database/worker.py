"""A worker's life: receives one request on its link, runs it, and sends the reply."""

import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from threading import Thread
from typing import NamedTuple, NoReturn

from .protocol import GO, SCHEMA
from .replies import NO_DRIVER, Problem, Reply

LARGEST_REQUEST = 8_000_000
STALL_SECONDS = 10.0  # how long a client may take to send its request, or go without reading
STOPPING_SECONDS = 3.0  # longer than a cancellation may take
TOO_LARGE = Problem(
    "query", f"The SQL and its parameters are past the limit of {LARGEST_REQUEST / 1e6:g} MB."
)
BAD_REQUEST = Problem("query", "The request is not a line of JSON with `sql`.")


class Job(NamedTuple):
    """The job that the helper sends to a worker. Only `kind` is chosen by the client."""

    kind: str
    url: str
    seconds: float
    link: int
    output: int | None


def main() -> NoReturn:
    job = Job(*json.loads(sys.stdin.buffer.readline()))
    link = socket.socket(fileno=job.link)
    link.settimeout(STALL_SECONDS)
    try:
        serve(job, link)
    except Problem as problem:
        send(link, problem.reply())
    finally:
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
        # After any other error, the client has gone or learns of it from the closed link.
        os._exit(0)  # do not wait for a thread that is still connecting or writing


def serve(job: Job, link: socket.socket) -> None:
    sql = receive_sql(link, is_for_schema=job.kind.encode() == SCHEMA)
    try:
        from .request import Request
    except ImportError:
        raise NO_DRIVER from None
    if not find_spec("pyarrow"):  # slow to import, and not every query needs it
        raise NO_DRIVER
    request = Request(job.kind.encode(), job.url, job.seconds, sql, job.output)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: request.stop())
    Thread(target=stop_when_abandoned, args=[link, request.stop]).start()
    reply = request.answer()
    if reply.get("problem") == "unreachable":
        report_reachability(reply["text"])
    elif request.connection:
        report_reachability("")
    send(link, reply)
    if request.frame and "problem" not in reply:
        with link.makefile("wb") as stream:
            request.frame.write_to(stream)


def receive_sql(link: socket.socket, *, is_for_schema: bool) -> str:
    exit_in(STALL_SECONDS)  # a total limit, since the link's timeout restarts with each byte
    link.sendall(GO)
    with link.makefile("rb") as stream:
        line = stream.readline(LARGEST_REQUEST + 1)
    exit_in(0)
    if len(line) > LARGEST_REQUEST:
        raise TOO_LARGE
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"sql": str(sql)}:
                return sql
            case {"sql": None} if is_for_schema:
                return ""
    raise BAD_REQUEST


def stop_when_abandoned(link: socket.socket, stop: Callable[[], None]) -> None:
    """Wait until the link or the lifeline closes, then cancel the query and set an exit timer."""
    either = select.poll()
    either.register(link, select.POLLIN)
    either.register(sys.stdin, select.POLLIN)
    either.poll()
    exit_in(STOPPING_SECONDS)
    stop()


def exit_in(seconds: float) -> None:
    """Set a timer that kills this process after `seconds`, or cancel the timer if given 0."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def report_reachability(reason: str) -> None:
    """Tell the server why the database is unreachable. An empty reason says that it was reached."""
    with suppress(BrokenPipeError):  # the server has gone
        os.write(sys.stdout.fileno(), json.dumps(reason).encode() + b"\n")


def send(link: socket.socket, reply: Reply) -> None:
    link.sendall(json.dumps(reply).encode() + b"\n")
