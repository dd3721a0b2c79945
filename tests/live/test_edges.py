"""Freezes, bad disks and mistaken settings."""

import json
import signal
import time

import psutil
import pytest

from tests.support.lab import eventually
from tests.support.offline_model import bash, script

pytestmark = pytest.mark.extended

FINE = script({"text": "Fine."})


def test_a_stop_for_a_frozen_replica_is_refused_in_time_and_stands(lab, start):
    frozen = start()
    other = start(patch={"service.STOPPING_SECONDS": 0.2})
    exchange = frozen.ask(script(bash("sleep 99")))
    session_id = exchange.until("session_start")["session_id"]
    frozen.process.send_signal(signal.SIGSTOP)
    refusal = other.stop_turn(session_id)
    frozen.process.send_signal(signal.SIGCONT)
    assert refusal.refusal() == (503, "busy") and "stop stands" in refusal.json()["message"]
    assert exchange.story().outcome == "stopped"


def test_a_server_that_is_frozen_as_a_turn_begins_does_not_ask_again(lab, start):
    server = start(
        patch={"translator.STUCK_SECONDS": 1.5, "translator.Engine._send": "freezing_the_server"},
        ANALYST_WARM_ENGINES=1,
    )
    eventually(lambda: server.health()["idle"])
    exchange = server.ask(FINE)
    eventually(lambda: lab.model_requests() and psutil.Process(server.process.pid).status() == "stopped")
    time.sleep(1.6)
    server.process.send_signal(signal.SIGCONT)
    assert (exchange.story().prose, len(lab.model_requests())) == ("Fine.", 1)


def test_a_damaged_engine_file_is_named_until_it_is_emptied(lab, start):
    (lab.home / ".claude.json").write_text('{"half')
    server = start()
    assert ".claude.json" in server.health()["problem"]
    ending = server.chat(FINE).ending
    assert ending["code"] == "engine_failed" and ".claude.json" in ending["message"]
    assert [line["level"] for line in server.logged("turn")] == ["warning"]
    (lab.home / ".claude.json").write_text("")
    assert server.chat(FINE).prose == "Fine." and server.logged("turn")[-1]["level"] == "info"
    assert server.health()["problem"] is None


def test_a_follow_up_whose_engine_cannot_start_makes_health_try_one(lab, start):
    server = start(patch={"translator.engine_options": "broken_while_flagged"})
    session_id = server.chat(FINE).session_id
    (lab.root / "broken").touch()
    assert server.chat(FINE, session_id=session_id).outcome == "engine_failed"
    assert "cannot start" in eventually(lambda: server.health()["problem"])


@pytest.mark.usefixtures("mounts")
def test_health_knows_that_there_are_no_inodes(lab, start):
    (lab.root / "config").mkdir()
    mount = f"mount -t tmpfs -o nr_inodes=40 none {lab.root}/config"
    server = start(mount=mount, CLAUDE_CONFIG_DIR=lab.root / "config")
    assert server.health()["problem"] is None
    with pytest.raises(OSError, match="No space"):
        [(server.sees(lab.root / "config") / str(number)).touch() for number in range(40)]
    assert "No space left" in server.health()["problem"]


@pytest.mark.usefixtures("mounts")
def test_on_read_only_disks_the_start_warns_and_a_deletion_loses_nothing(lab, start):
    session_id = start().chat(FINE).session_id
    (record,) = lab.home.glob(f".claude/analyst-stream/*/{session_id}")
    mount = " && ".join(f"mount --bind -o ro {path} {path}" for path in (lab.workspace, record))
    server = start(mount=mount)
    assert server.logged("workspace_read_only") and not lab.servers[0].logged("workspace_read_only")
    assert server.call("DELETE", f"/sessions/{session_id}").refusal() == (507, "disk_full")
    assert (server.history(session_id).prose, server.history(session_id).outcomes) == ("Fine.", ["complete"])


@pytest.mark.parametrize("warm", [0, 1])
def test_nothing_names_a_deleted_conversation(lab, start, warm):
    server = start(CLAUDE_CONFIG_DIR=lab.root / "config", ANALYST_WARM_ENGINES=warm)
    session_id = server.chat(script(bash("seq 20000")), key="key").session_id
    assert server.call("DELETE", f"/sessions/{session_id}").status == 204
    files = {path: path.read_bytes() if path.is_file() else b"" for path in (lab.root / "config").rglob("*")}
    assert [path for path, content in files.items() if session_id.encode() in bytes(path) + content] == []
    assert json.loads(files[lab.root / "config/.claude.json"])


def test_a_moved_workspace_and_the_engines_name_for_the_model_get_warnings(lab, start):
    first = start(WEB_CONCURRENCY=2)
    first.chat(FINE)
    same = start(ANTHROPIC_MODEL="a", ANALYST_MODEL="b")
    assert not any(
        each.logged(name) for each in (first, same) for name in ("conversations_elsewhere", "unknown_setting")
    )
    moved = start(ANTHROPIC_MODEL="a", ANALYST_WORKSPACE=lab.workspace.rename(lab.root / "new"))
    assert "put it back" in moved.logged("conversations_elsewhere")[0]["detail"]
    assert "ANALYST_MODEL" in moved.logged("unknown_setting")[0]["detail"]


@pytest.mark.parametrize(("handler", "outcome"), [("heeding_sighup", "shutting_down"), ("under_nohup", "complete")])
def test_sighup_is_a_shutdown_unless_it_was_ignored(lab, start, handler, outcome):
    server = start(ANALYST_SHUTDOWN_SECONDS=0, patch={"service.main": handler})
    exchange = server.ask(script({"text": "a b c d e f", "pace": 0.1}))
    exchange.until("text_delta")
    server.process.send_signal(signal.SIGHUP)
    assert exchange.story().outcome == outcome
