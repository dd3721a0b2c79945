"""Who gets in."""

import subprocess

import pytest
from starlette.requests import Request

from offline import BIN
from offline_model import bash, script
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


def test_the_rules_cover_every_route_but_the_health_check(server):
    for method, path in [("POST", "/chat"), ("GET", "/"), ("GET", "/files"), ("DELETE", "/files/sales.csv")]:
        answer = server.call(method, path, headers={"Host": "other.example"})
        assert answer.refusal() == (403, "forbidden") and "ANALYST_TOKEN" in answer.json()["message"]
    assert server.call("GET", "/healthz", headers={"Host": "other.example"}).status == 200


def test_with_a_token(start):
    server = start(ANALYST_TOKEN="open-sesame")
    asks = {
        "Origin": FRONT_END,
        "Access-Control-Request-Method": "PUT",
        "Access-Control-Request-Headers": "authorization",
    }
    assert server.call("OPTIONS", "/files/a", headers=asks).status == 200
    refused = server.call("GET", "/files", headers={"Origin": FRONT_END})
    assert (refused.refusal(), refused.headers["access-control-allow-origin"]) == ((401, "unauthorized"), FRONT_END)
    assert "is not the server's" in server.call("GET", "/", headers={"Authorization": "Bearer x"}).json()["message"]
    server.headers = {"Authorization": "Bearer open-sesame"}
    assert server.chat(script(bash("env | grep -c open-sesam[e]; true"))).results == ["0"]


def test_a_public_address_needs_a_token(lab):
    command = [BIN / "analyst-stream", "--host", "0.0.0.0"]
    done = subprocess.run(command, env=lab.environment(), capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "ANALYST_TOKEN" in line and "ANALYST_ALLOW_ANONYMOUS" in line
