"""What counts as waiting for a client, on stand-ins for uvicorn's connections."""

from types import SimpleNamespace
from unittest.mock import Mock

from service import Connections


def test_an_open_request_on_http_2_is_not_a_silent_connection():
    transport = Mock(get_write_buffer_size=lambda: 0, get_extra_info=lambda _: None)
    request = SimpleNamespace(response_complete=False, scope={"path": "/chat"})
    assert Connections()._wait_on(SimpleNamespace(transport=transport, cycles={1: request})) is None
    assert Connections()._wait_on(SimpleNamespace(transport=transport, cycles={})).limit_seconds == 30
