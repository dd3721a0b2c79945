"""The rules on tokens, hosts and origins, applied to requests with no server."""

import pytest
from starlette.requests import Request

from service import Settings, check_access

FRONT_END = "http://localhost:3000"


def verdict(settings, peer="127.0.0.1", version="1.1", **headers):
    raw = [
        (name.replace("_", "-").encode(), value.encode()) for name, value in ({"host": "localhost"} | headers).items()
    ]
    scope = {"type": "http", "http_version": version, "client": peer and (peer, 1), "headers": raw}
    refusal = check_access(Request(scope), settings)
    return refusal and refusal.code


@pytest.mark.parametrize(
    "request_", [{}, {"host": "LOCALHOST:8000"}, {"host": "[::1]:8000", "peer": "::1"}, {"peer": "::ffff:127.0.0.1"}]
)
def test_a_plainly_local_request_needs_no_token(request_):
    assert verdict(Settings(), **request_) is None


@pytest.mark.parametrize(
    "request_",
    [
        {"peer": "192.0.2.1"},
        {"peer": None},
        {"host": "rebound.example"},
        {"host": "localhost.example"},
        {"host": "[oops"},
        {"version": "1.0"},
        {"forwarded": "for=127.0.0.1"},
        {"x_forwarded_for": "127.0.0.1"},
    ],
)
def test_any_other_needs_a_token_or_the_operators_say_so(request_):
    assert verdict(Settings(), **request_) == "forbidden"
    assert verdict(Settings(allow_anonymous=True), **request_) is None
    assert verdict(Settings(token="t"), authorization="bearer t", **request_) is None


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame", "sesame"])
def test_a_token_is_required_even_of_local_and_anonymous_callers(given):
    assert verdict(Settings(token="sesame", allow_anonymous=True), authorization=given) == "unauthorized"


@pytest.mark.parametrize("settings", [Settings(), Settings(allow_anonymous=True), Settings(token="t")])
@pytest.mark.parametrize("origin", ["https://other.example", "null", f"{FRONT_END}0"])
def test_another_sites_page_is_always_refused(settings, origin):
    assert verdict(settings, origin=origin, authorization="Bearer t") == "forbidden"
