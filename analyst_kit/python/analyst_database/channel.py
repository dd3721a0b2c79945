"""Queues a query with the database helper. The kit's `database` package describes the protocol."""

import errno
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from .inheritance import DESCRIPTOR_VARIABLE

PATH_VARIABLE = "ANALYST_DATABASE_SOCKET"
NO_DATABASE = "There is no database to query: the server was started without ANALYST_DATABASE_URL."
INTERRUPTED = (
    "The query was interrupted, or its helper could not be reached ({}). Run the command again."
)
ROWS, TABLES = b"r", b"t"
WAIT, BUSY, GO = b"w", b"b", b"g"
ANSWER_SECONDS = 30.0  # longer than a server takes to replace a frozen helper
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 1.0


@contextmanager
def link_to_a_worker(path: str, kind: bytes) -> Iterator[socket.socket]:
    """Queue a query, wait without limit for a worker, and yield the socket that leads to it."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        link, helpers_end = socket.socketpair()
        try:
            link.settimeout(None)  # whatever default the script has set
            if wait_for_turn(path, kind, link, helpers_end):
                yield link
                return
        finally:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # this cancels, even if a fork holds a copy
            link.close()
            helpers_end.close()
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def wait_for_turn(path: str, kind: bytes, link: socket.socket, helpers_end: socket.socket) -> bool:
    """Return True when a worker is ready, or False if the query must be asked for again."""
    with open_channel(path) as channel:
        try:
            socket.send_fds(channel, [kind], [helpers_end.fileno()])
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS):  # the helper is behind
                return False
            raise
        answer = next_answer(link, channel, ANSWER_SECONDS)
        helpers_end.close()  # closing it sooner can make macOS discard it in transit
        if answer == BUSY:
            return False
        if answer == WAIT and next_answer(link, channel, None) == GO:
            return True
    raise ConnectionResetError


def next_answer(link: socket.socket, channel: socket.socket, seconds: float | None) -> bytes:
    """Return the link's next byte, or nothing if the time runs out or either socket closes."""
    either = select.poll()
    either.register(link, select.POLLIN)
    either.register(channel, select.POLLIN)
    ready = dict(either.poll(seconds and seconds * 1000))
    return link.recv(1) if link.fileno() in ready else b""


def open_channel(path: str) -> socket.socket:
    """Return a copy of the command's channel, which is inherited if there is a sandbox."""
    descriptor = int(os.environ.get(DESCRIPTOR_VARIABLE) or connect(path))
    channel = socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        if channel.getpeername() != path:  # it was closed, and its number was used again
            raise ConnectionResetError
    except OSError:
        channel.close()
        raise
    channel.settimeout(ANSWER_SECONDS)
    return channel


@cache
def connect(path: str) -> int:
    """Connect once for the whole process, so that the helper queues its queries as one script's."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(ANSWER_SECONDS)
        channel.connect(path)
        return channel.detach()
