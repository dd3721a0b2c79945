"""Clients that leave, a full house, and a server that is told to stop."""

import os
import signal
import socket
import time

import psutil
import pytest

import service
import translator
from tests.support.lab import eventually
from tests.support.offline_model import bash, script, tool


def held(lab, server, gate="gate", **fields):
    """Begin a turn that sits in a tool until the file `gate` appears."""
    exchange = server.ask(script(bash(f"touch .at-{gate}; until [ -e {gate} ]; do sleep 0.05; done")), **fields)
    eventually((lab.workspace / f".at-{gate}").exists)
    return exchange


def queued(server, message):
    waiting = server.health()["waiting"]
    exchange = server.ask(message)
    eventually(lambda: server.health()["waiting"] > waiting)
    return exchange


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_in_a_tool_stops_the_command_and_the_agent(server, shared_lab, stream):
    exchange = server.ask(script(bash("sleep 77"), bash("touch too-late")), stream=stream)
    eventually(lambda: shared_lab.processes("sleep 77"))
    exchange.hang_up()
    eventually(lambda: not shared_lab.processes("sleep 77") and server.health()["running"] == 0)
    line = server.logged("turn")[-1]
    assert (line["outcome"], line["tool_calls"], line["cost_usd"]) == ("client_left", 1, 0.001)
    assert not (shared_lab.workspace / "too-late").exists()


@pytest.mark.parametrize("warm", [0, 1])
@pytest.mark.extended
def test_hanging_up_at_any_moment_frees_the_slot(lab, start, warm):
    server = start(ANALYST_WARM_ENGINES=warm, ANALYST_MAX_CONCURRENCY=1)
    moments = [None, "session_start", "text_delta"]
    for count, moment in enumerate(moments, 1):
        eventually(lambda: server.health()["idle"] >= warm)
        exchange = server.ask(script({"text": "Wait. ", **bash("sleep 66")}))
        assert exchange.response.status == 200
        if moment:
            exchange.until(moment)
        exchange.hang_up()
        eventually(lambda: server.outcomes() == ["client_left"] * count)  # noqa: B023
        eventually(lambda: not lab.processes("sleep 66"))
    assert server.chat(script()).outcome == "complete"


@pytest.mark.parametrize("patience", [3, 0], ids=["engine leaves", "engine killed"])
@pytest.mark.extended
def test_a_client_that_stops_reading_is_dropped(start, patience):
    server = start(patch={"service.STALL_SECONDS": 0.5, "translator.EXIT_SECONDS": patience})
    exchange = server.ask(script({"text": "é" * 2000 + " ", "repeat": 1500, **bash("sleep 99")}))
    exchange.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    eventually(lambda: server.outcomes() == ["client_left"], 40)
    assert exchange.socket.getsockname()[1] not in server.client_ports() and "ERROR" not in server.log()
    exchange.hang_up()


@pytest.mark.extended
def test_a_turn_stopped_in_a_flood_of_text_waits_for_its_engine(start):
    patch = {"service.RunningTurn._publish": "timing_out_at_the_word_stop"}
    server = start(patch=patch)
    ending = server.chat(script(bash("true"), {"text": "word " * 50 + "stop " + "word " * 2000})).ending
    assert ending["code"] == "timeout" and ending["total_cost_usd"] > 0 and not server.engines()


@pytest.mark.extended
def test_an_engine_that_is_slow_to_stop_still_reports_its_cost(lab, start):
    patch = {"claude_agent_sdk.ClaudeSDKClient.interrupt": "flagging_its_call", "translator.EXIT_SECONDS": 60}
    server = start(patch=patch)
    exchange = held(lab, server)
    engine = psutil.Process(*server.engines())
    engine.suspend()
    exchange.hang_up()
    eventually((lab.root / "interrupted").exists)
    time.sleep(translator.RESULT_SECONDS)  # the fault itself: a longer freeze changes nothing
    engine.resume()
    assert eventually(lambda: server.logged("turn"))[0]["cost_usd"] > 0


@pytest.mark.extended
def test_a_burst_fills_the_queue_before_any_is_refused(start):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=1, ANALYST_QUEUE_SECONDS=60)
    server.process.send_signal(signal.SIGSTOP)  # so that all arrive in one tick
    burst = [server.ask(script(), stream=False) for _ in range(6)]
    server.process.send_signal(signal.SIGCONT)
    assert sorted(exchange.finish().status for exchange in burst) == [200] * 5 + [503]


def test_the_queue_is_short_bounded_and_first_come(lab, start):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=1, ANALYST_QUEUE_SECONDS=60)
    first = held(lab, server)
    waiting = [queued(server, script(tool("Glob", pattern="*"))) for _ in range(4)]
    overflow = server.ask("hi").finish()
    assert overflow.refusal() == (503, "busy") and int(overflow.headers["retry-after"]) > 0
    waiting.pop(1).hang_up()
    eventually(lambda: server.health()["waiting"] == 3)
    (lab.workspace / "gate").touch()
    stories = [exchange.story() for exchange in (first, *waiting)]
    assert [story.ending["files"] for story in stories] == [["gate"], [], [], []]
    sessions = [story.session_id for story in stories]
    assert [line["session_id"] for line in server.logged("turn")] == [None, None, *sessions]
    assert server.outcomes() == ["busy", "client_left", *["complete"] * 4]


@pytest.mark.parametrize("seconds", [0, 0.2])
@pytest.mark.extended
def test_waiting_too_long_is_refused_before_any_stream(lab, start, seconds):
    server = start(ANALYST_MAX_CONCURRENCY=1, ANALYST_QUEUE_SECONDS=seconds)
    first = held(lab, server)
    assert server.ask("hi").finish().refusal() == (503, "busy")
    (lab.workspace / "gate").touch()
    assert (first.story().outcome, server.chat(script()).outcome) == ("complete", "complete")


def test_sigterm_refuses_the_queue_and_lets_a_turn_finish(lab, start):
    server = start(ANALYST_MAX_CONCURRENCY=1, ANALYST_SHUTDOWN_SECONDS=600, ANALYST_QUEUE_SECONDS=60)
    running, waiting = held(lab, server), queued(server, "hi")
    server.process.terminate()
    assert waiting.finish().refusal() == (503, "shutting_down")
    (lab.workspace / "gate").touch()
    assert running.story().outcome == "complete"
    server.process.wait(20)


@pytest.mark.extended
def test_sigterm_closes_idle_engines_during_the_grace(lab, start):
    server = start(ANALYST_WARM_ENGINES=2, ANALYST_SHUTDOWN_SECONDS=600)
    running = held(lab, server)
    eventually(lambda: server.health()["idle"])
    server.process.terminate()
    eventually(lambda: len(server.engines()) == 1)
    (lab.workspace / "gate").touch()
    assert running.story().outcome == "complete"


def test_the_default_shutdown_ends_a_second_before_dockers_kill_even_with_a_stuck_engine():
    assert service.Settings().shutdown_seconds + translator.EXIT_SECONDS + service.SEND_ENDINGS_SECONDS < 9


@pytest.mark.extended
def test_sigterm_ends_the_turns_that_outlast_the_grace(lab, start, any_sandbox):
    server = start(
        ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1, ANALYST_SHUTDOWN_SECONDS=0.3, ANALYST_SANDBOX=any_sandbox
    )
    streamed, unstreamed = held(lab, server, "never"), held(lab, server, "nor", stream=False)
    server.process.terminate()
    assert streamed.story().outcome == "shutting_down"
    assert (unstreamed.finish().status, unstreamed.json()["code"]) == (424, "shutting_down")
    server.process.wait(20)
    eventually(lambda: not lab.processes(), 3)
    assert list((lab.root / "tmp").iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.extended
def test_a_signal_to_the_whole_group_is_a_shutdown(lab, start, any_sandbox, number):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_SHUTDOWN_SECONDS=600, ANALYST_SANDBOX=any_sandbox)
    exchange = held(lab, server)
    os.killpg(server.process.pid, number)
    assert exchange.story().outcome == "shutting_down"
    server.process.wait(20)
    eventually(lambda: not lab.processes(), 3)


def test_ctrl_c_cuts_the_grace_period_short_and_may_be_pressed_again(lab, start):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_SHUTDOWN_SECONDS=600)
    exchange = held(lab, server)
    server.process.terminate()
    eventually(lambda: "Shutting down" in server.log())
    server.process.send_signal(signal.SIGINT)
    assert exchange.story().outcome == "shutting_down"
    server.stop(signal.SIGINT)
    assert "Application shutdown complete" in server.log() and not lab.processes()


@pytest.mark.extended
def test_an_unfinished_upload_and_an_unread_answer_do_not_hold_up_ctrl_c(lab, start):
    server = start(patch={"service.USAGE": "enlarged"})
    unread = server.send("GET", "/")
    assert unread.response.status == 200
    upload = server.send("PUT", "/files/new.csv", b"half", {"Content-Length": "99"})
    eventually(lambda: list(lab.workspace.glob(".upload-*")))
    server.stop(signal.SIGINT)
    upload.hang_up()
    unread.hang_up()
    assert not list(lab.workspace.glob(".upload-*"))
