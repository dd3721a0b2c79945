"""Tests that run at once do not reach each other's servers."""

import socket

import pytest

from tests.support.lab import free_port
from tests.support.offline import listening

pytestmark = pytest.mark.extended


def test_no_two_tests_are_given_the_same_port():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)


def test_a_free_port_is_silent_until_a_server_takes_it():
    port = free_port()
    assert not listening(port)
    with socket.create_server(("127.0.0.1", port)):
        assert listening(port)
