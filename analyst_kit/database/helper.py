"""The helper's loop: accepts commands, queues their queries fairly, and starts workers.

The loop has one thread, so that it can fork, and it never waits for a client. It reads no SQL
either, so a waiting query costs it a descriptor and next to no memory.
"""

import json
import os
import resource
import selectors
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import forking
from .channels import Channel, Query
from .forking import Worker
from .protocol import BUSY, SCHEMA, WAIT

HEARTBEAT_SECONDS = 1.0
SCHEMA_SECONDS = 5
MOST_CHANNELS = 256
MOST_QUERIES_OF_A_COMMAND = 14  # running or waiting; the client retries any beyond this
MOST_OPEN_FILES = 4096  # enough for all those channels and their links


class ServerGone(Exception):
    pass


class Helper:
    def __init__(self, url: str, seconds: float, at_once: int, listener: int, channel: int) -> None:
        self.url, self.seconds, self.at_once = url, seconds, at_once
        self.listener = socket.socket(fileno=listener)
        self.channels: set[Channel] = set()
        self.waiting: list[Query] = []  # the oldest first
        self.running: dict[Query, Worker] = {}
        self.selector = selectors.PollSelector()
        self.listener.setblocking(False)
        self.watch(self.listener, self.accept)
        self.add_channel(Channel(socket.socket(fileno=channel), belongs_to_server=True))

    def watch(self, source: socket.socket, on_readable: Callable[[], None]) -> None:
        self.selector.register(source, selectors.EVENT_READ, on_readable)

    def serve(self) -> None:
        next_heartbeat = 0.0
        while True:
            if time.monotonic() >= next_heartbeat:
                self.heartbeat()
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
            for key, _ in self.selector.select(next_heartbeat - time.monotonic()):
                # An earlier event may have closed it.
                if self.selector.get_map().get(key.fd) is key:
                    key.data()
            while query := self.next_in_turn():
                self.start(query)

    def heartbeat(self) -> None:
        """Print a heartbeat for the server, kill overdue workers, and touch the output files."""
        try:
            os.write(sys.stdout.fileno(), b"\n")
        except BrokenPipeError:
            raise ServerGone from None
        for worker in self.running.values():
            worker.kill_if_overdue()
        for query in (*self.waiting, *self.running):
            if query.output is not None:
                with suppress(OSError):
                    os.utime(query.output)  # servers remove a draft that has long been untouched

    def accept(self) -> None:
        with suppress(OSError):
            connection, _ = self.listener.accept()
            if len(self.channels) < MOST_CHANNELS:
                self.add_channel(Channel(connection))
            else:
                connection.close()

    def add_channel(self, channel: Channel) -> None:
        channel.socket.setblocking(False)
        self.channels.add(channel)
        self.watch(channel.socket, lambda: self.receive(channel))

    def receive(self, channel: Channel) -> None:
        query = channel.receive()
        if query is None:
            self.close_channel(channel)
        elif channel.belongs_to_server or len(self.queries_of(channel)) < MOST_QUERIES_OF_A_COMMAND:
            query.tell(WAIT)
            self.waiting.append(query)
            self.watch(query.link, lambda: self.cancel(query))
        else:
            query.tell(BUSY)
            query.close()

    def queries_of(self, channel: Channel) -> list[Query]:
        return [query for query in (*self.waiting, *self.running) if query.channel is channel]

    def close_channel(self, channel: Channel) -> None:
        if channel.belongs_to_server:
            raise ServerGone
        for query in self.queries_of(channel):
            self.cancel(query)
        self.channels.remove(channel)
        self.selector.unregister(channel.socket)
        channel.socket.close()

    def cancel(self, query: Query) -> None:
        if query in self.running:
            query.stop()
        else:
            self.leave_queue(query)
            query.close()

    def leave_queue(self, query: Query) -> None:
        self.waiting.remove(query)
        self.selector.unregister(query.link)

    def next_in_turn(self) -> Query | None:
        """Return the query to start now, if any.

        The schema query always starts at once. Otherwise a free slot goes to the channel with the
        fewest running queries, and in a tie to the channel that was served longest ago. So a script
        with a backlog cannot starve the others.
        """
        if schema := next((query for query in self.waiting if query.kind == SCHEMA), None):
            return schema
        places = Counter(query.channel for query in self.running if query.kind != SCHEMA)
        if not self.waiting or places.total() >= self.at_once:
            return None
        return min(self.waiting, key=lambda each: (places[each.channel], each.channel.last_served))

    def start(self, query: Query) -> None:
        self.leave_queue(query)
        query.channel.last_served = time.monotonic()
        seconds = SCHEMA_SECONDS if query.kind == SCHEMA else self.seconds
        try:
            worker = self.running[query] = Worker(query, self.url, seconds)
        except OSError:  # the machine is out of processes or memory
            query.close()
        else:
            self.watch(worker.lifeline, lambda: self.finish(query))

    def finish(self, query: Query) -> None:
        worker = self.running.pop(query)
        self.selector.unregister(worker.lifeline)
        worker.reap()
        query.close()


def remove_dead_sockets(own: Path) -> None:
    """Remove stale sockets that killed servers have left in the same folder as `own`.

    Only names that match `own` up to its last hyphen are checked. A socket is stale if it refuses a
    connection.
    """
    for path in own.parent.glob(f"{own.name.rpartition('-')[0]}-*"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            status = path.lstat()
            is_new = time.time() - status.st_mtime < 1  # its server may be about to listen
            if path != own and path.is_socket() and status.st_uid == os.getuid() and not is_new:
                probe.setblocking(False)
                try:
                    probe.connect(str(path))
                except ConnectionRefusedError:
                    path.unlink()


def main() -> None:
    # The kernel sends SIGHUP and wakes a frozen helper whose server dies. Survive it, to clean up.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # the hard limit is lower
        resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_OPEN_FILES, hard_limit))
    helper = Helper(**json.loads(sys.stdin.buffer.readline()))
    path = Path(helper.listener.getsockname())
    remove_dead_sockets(path)
    forking.preload(helper.url)
    try:
        helper.serve()
    except ServerGone:
        path.unlink(missing_ok=True)
