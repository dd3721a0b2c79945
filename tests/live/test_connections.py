"""Clients that stall, one at a time and in a crowd."""

import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.support.lab import eventually
from tests.support.offline_model import script

STALLS = [
    b"",
    b"GET /healthz HTTP/1.1\r\nho",
    b"POST /chat HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{",
    b"PUT /files/a HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{",
    b"PUT /files/.a HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{",
    b"GET /files/large HTTP/1.1\r\nhost: localhost\r\n\r\n",
]


@pytest.fixture
def stall(lab):
    with (lab.workspace / "large").open("wb") as file:
        file.truncate(100_000_000)
    with ExitStack() as stack:

        def stall(server, opening):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", server.port))
            client.sendall(opening)
            return client

        yield stall


def test_every_kind_of_stall_is_closed(lab, start, stall):
    server = start(patch={"service.SILENCE_SECONDS": 1, "service.LINGER_SECONDS": 0.1})
    clients = [stall(server, opening) for opening in STALLS]
    assert [client.recv(12)[9:] for client in clients] == [b"", b"", b"408", b"408", b"422", b"200"]
    eventually(lambda: not server.client_ports())
    assert not list(lab.workspace.glob(".upload-*"))


@pytest.mark.extended
def test_a_crowd_that_takes_every_descriptor_is_shed_with_little_logged(start, stall):
    server = start(
        patch={"service.SILENCE_SECONDS": 600, "service.main": "with_200_descriptors"}, ANALYST_WARM_ENGINES=1
    )
    eventually(lambda: server.health()["idle"])
    server.has_planted_bug = True  # asyncio reports a failed accept with a traceback
    for number in range(300):
        stall(server, STALLS[number % len(STALLS)])
    eventually(lambda: server.call("GET", "/healthz").status == 200)  # behind the crowd, so all of that was let in
    eventually(lambda: psutil.Process(server.process.pid).num_fds() <= 150)
    assert server.chat(script()).outcome == "complete"
    assert len(server.log()) < 200_000 and not server.logged("bug")


@pytest.mark.extended
def test_a_slow_and_steady_download_is_not_a_stall(start, stall):
    server = start(patch={"service.SILENCE_SECONDS": 1})
    client = stall(server, STALLS[-1])
    for _ in range(150):  # for three times the limit, and far less than the kernel holds
        assert client.recv(2000)
        time.sleep(0.02)
    assert client.getsockname()[1] in server.client_ports()
