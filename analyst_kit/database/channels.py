"""Receives query requests on a channel, and validates each one, since clients are untrusted."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass

from .protocol import PREVIEW, ROWS, SAVE, SCHEMA, TABLES

# How many descriptors come with each kind of query.
FROM_A_COMMAND = {ROWS: 1, TABLES: 1}
FROM_THE_SERVER = {PREVIEW: 1, SAVE: 2, SCHEMA: 1}
MOST_DESCRIPTORS = 512  # all that one message can hold, since macOS leaks any that do not fit


@dataclass(eq=False)
class Channel:
    socket: socket.socket
    belongs_to_server: bool = False
    last_served: float = 0  # when one of this channel's queries last started

    def receive(self) -> "Query | None":
        """Return the next query. Return None if the channel has closed, or has sent junk."""
        kinds = FROM_THE_SERVER if self.belongs_to_server else FROM_A_COMMAND
        try:
            kind, descriptors, _, _ = socket.recv_fds(self.socket, 1, MOST_DESCRIPTORS)
        except OSError:
            return None
        if len(descriptors) == kinds.get(kind) and is_link(descriptors[0]):
            return Query(self, kind, socket.socket(fileno=descriptors[0]), *descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
        return None


@dataclass(eq=False)
class Query:
    channel: Channel
    kind: bytes
    link: socket.socket
    output: int | None = None  # the descriptor of the file to save the rows in

    def tell(self, answer: bytes) -> None:
        """Send the client a byte of status, or drop the byte if the link is full or closed."""
        with suppress(OSError):
            self.link.send(answer, socket.MSG_DONTWAIT)

    def stop(self) -> None:
        """Make the query's worker see its link as closed, so that the worker cancels."""
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)  # a script's fork may hold a copy of this end
        self.link.close()
        if self.output is not None:
            os.close(self.output)


def is_link(descriptor: int) -> bool:
    """Return whether a descriptor is one end of a Unix stream socket pair.

    The ends of a pair have no address, unlike those of a connection to the helper or to a service.
    """
    try:
        link = socket.socket(fileno=descriptor)
    except OSError:
        return False
    try:
        is_unix_stream = (link.family, link.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        return is_unix_stream and not link.getsockname() and not peer_address(link)
    finally:
        link.detach()


def peer_address(link: socket.socket) -> object:
    with suppress(OSError):  # macOS forgets the peer as soon as the client cancels
        return link.getpeername()
    return None
