"""The nginx block in docs/deploy.md, in front of real replicas."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.support.client import Client
from tests.support.lab import eventually, free_port
from tests.support.manual import example, program
from tests.support.offline import listening
from tests.support.offline_model import bash, script

pytestmark = pytest.mark.extended


@contextmanager
def nginx(lab, *replicas, gzip="off"):
    """Run nginx with the documented block in front of the replicas, and yield a client for it.

    The surrounding configuration compresses everything, to show that the block turns compression off.
    """
    block, port = example("docs/deploy.md", "nginx", "nginx"), free_port()
    for printed, actual in zip((8080, 8001, 8002), (port, replicas[0].port, replicas[-1].port), strict=True):
        block = block.replace(f":{printed};", f":{actual};")
    block = block.replace("gzip off;", f"gzip {gzip};")
    temp = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (lab.root / "nginx.conf").write_text(f"{main} http {{ access_log off; gzip on; gzip_types *; {temp}\n{block} }}")
    with subprocess.Popen([program("nginx"), "-p", lab.root, "-c", "nginx.conf", "-e", "stderr"], env={}) as process:
        try:
            eventually(lambda: listening(port))
            yield Client(port, {"Host": "analyst.example:8080"})
        finally:
            process.terminate()


def test_two_replicas_behind_nginx(lab, start):
    program("nginx")
    replicas = [start(ANALYST_WARM_ENGINES=1, ANALYST_TOKEN="sesame") for _ in range(2)]
    with nginx(lab, *replicas) as front:
        assert front.call("GET", "/files").refusal() == (401, "unauthorized")
        front.headers["Authorization"] = "Bearer sesame"
        assert b"http://analyst.example:8080/chat" in front.call("GET", "/").body

        content = bytes(range(256)) * 20_000
        assert front.call("PUT", "/files/large.bin", content).status == 201
        assert front.call("GET", "/files/large.bin").body == content

        # The turn cannot end until this client has seen it begin, so the events are live.
        exchange = front.ask(script(bash("until [ -e gate ]; do sleep 0.05; done"), text="One."))
        exchange.until("tool_use_start")
        (lab.workspace / "gate").touch()
        session_id = exchange.story().session_id
        for text in ("Two.", "Three.", "Four."):
            story = front.chat(script({"recall": True}, text=text), session_id=session_id)
        assert story.ending["reply"] == "One. | Two. | Three. | Four."
        assert [len(replica.logged("turn")) for replica in replicas] == [2, 2]

        question = script(bash("sleep 55"))
        session_id = front.ask(question, key="key", detach=True, stream=False).finish().json()["session_id"]
        readers = [front.rejoin(session_id), front.rejoin(session_id), front.ask(question, key="key")]
        for reader in readers:
            reader.until("tool_use_start")
        ending = front.stop_turn(session_id).json()
        assert [reader.story().ending for reader in readers] == [ending] * 3 and ending["code"] == "stopped"

        exchange = front.ask(script(bash("sleep 55")))
        eventually(lambda: lab.processes("sleep 55"))
        exchange.hang_up()
        eventually(lambda: not lab.processes("sleep 55"))


def test_a_service_with_no_token_refuses_what_nginx_sends(server, shared_lab):
    with nginx(shared_lab, server) as front:
        assert front.call("GET", "/files", headers={"Host": "localhost"}).refusal() == (403, "forbidden")


@pytest.mark.parametrize(("gzip", "status"), [("off", 204), ("on", 412)])
def test_if_match_holds_only_without_gzip(lab, start, gzip, status):
    program("nginx")
    with nginx(lab, start(ANALYST_TOKEN="sesame"), gzip=gzip) as front:
        front.headers |= {"Authorization": "Bearer sesame", "Accept-Encoding": "gzip"}
        etag = front.call("GET", "/files/stores.csv").response.getheader("ETag")
        assert front.call("PUT", "/files/stores.csv", b"a,b\n", {"If-Match": etag}).status == status
