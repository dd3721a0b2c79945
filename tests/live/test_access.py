"""Access control: tokens, hosts and origins."""

from tests.support.offline_model import bash, script

FRONT_END = "http://localhost:3000"


def test_the_rules_cover_every_route_but_the_health_check(server):
    files = "GET /files, GET /files/sales.csv, PUT /files/sales.csv, DELETE /files/sales.csv"
    sessions = "GET /sessions, GET /sessions/x, DELETE /sessions/x, GET /sessions/x/events, POST /sessions/x/stop"
    for method, path in map(str.split, f"POST /chat, GET /, {files}, {sessions}".split(",")):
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
    line = lab.refusal_to_start("--host", "0.0.0.0")
    assert "ANALYST_TOKEN" in line and "ANALYST_ALLOW_ANONYMOUS" in line


def test_under_a_root_path_only_the_health_check_is_open(start):
    server = start("--root-path=/files/analyst", patch={"service.main": "by_uvicorns_command"}, ANALYST_TOKEN="sesame")
    assert [server.call("GET", path).status for path in ("/healthz", "/files/healthz", "/")] == [200, 401, 401]
    server.headers = {"Authorization": "Bearer sesame"}
    assert server.call("GET", "/files/stores.csv").body.startswith(b"store_id")


def test_a_page_may_send_every_method_that_a_route_takes(server):
    for method in ("GET", "HEAD", "POST", "PUT", "DELETE"):
        asks = {"Origin": FRONT_END, "Access-Control-Request-Method": method}
        assert server.call("OPTIONS", "/files/a", headers=asks).status == 200
