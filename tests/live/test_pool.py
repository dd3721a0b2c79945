"""The engines' lives."""

import os
import shutil
import signal

from tests.support.lab import eventually
from tests.support.offline_model import bash, script

WHICH_ENGINE = bash("echo $CLAUDE_PID")


def settled(server, count):
    return eventually(lambda: server.health()["idle"] == count == len(engines := server.engines()) and engines)


def engine_of(server, **fields):
    story = server.chat(script(WHICH_ENGINE), **fields)
    return int(story.results[0]), story.session_id


def test_engines_start_ahead_and_are_reused(start):
    server = start(ANALYST_WARM_ENGINES=2, ANALYST_MAX_CONCURRENCY=1)
    ready = settled(server, 2)
    first, session_id = engine_of(server)
    assert first in ready and engine_of(server, session_id=session_id)[0] == first
    assert len({engine_of(server)[0] for _ in range(5)}) <= 3


def test_with_no_warm_engines_each_turn_has_its_own(start):
    server = start(ANALYST_WARM_ENGINES=0)
    first, session_id = engine_of(server)
    assert engine_of(server, session_id=session_id)[0] != first and not server.engines()


def test_their_number_is_bounded_and_falls_back(lab, start):
    server = start(patch={"translator.SURPLUS_IDLE_SECONDS": 2}, ANALYST_MAX_CONCURRENCY=2, ANALYST_QUEUE_SECONDS=60)
    sessions = [server.chat(script()).session_id for _ in range(5)]
    exchanges, most = [server.ask(script(), session_id=session_id) for session_id in sessions], 0
    while len(server.outcomes()) < 10:
        most = max(most, len(server.engines()))
    assert [exchange.story().outcome for exchange in exchanges] == ["complete"] * 5 and 2 <= most <= 3
    settled(server, 1)
    server.stop()
    assert set(lab.transcripts()) == set(sessions)  # a clear's empty conversation is not left behind


def test_an_engine_is_retired_after_a_failed_turn_and_after_many_turns(start):
    server = start(patch={"translator.TURNS_PER_ENGINE": 2})
    failing = server.chat(script(WHICH_ENGINE, {"status": 400}))
    assert int(failing.results[0]) not in server.engines()
    engine, session_id = engine_of(server)
    assert engine_of(server, session_id=session_id)[0] == engine and engine not in server.engines()


def test_a_replaced_workspace_gets_new_engines(lab, start):
    server = start()
    settled(server, 1)
    shutil.rmtree(lab.workspace)
    lab.workspace.mkdir()
    (lab.workspace / "new.csv").touch()
    assert server.chat(script(bash("ls"))).results == ["new.csv"]


def test_an_engine_that_died_unnoticed_costs_the_client_nothing(start):
    server = start(patch={"translator.Engine.fit": "always_true"}, ANALYST_WARM_ENGINES=2)
    for pid in settled(server, 2):
        os.kill(pid, signal.SIGKILL)
    assert server.chat(script({"text": "Fine."})).prose == "Fine."


def test_an_engine_that_froze_while_idle_costs_the_client_only_time(start):
    server = start(patch={"translator.CLEAR_SECONDS": 2, "translator.EXIT_SECONDS": 0, "translator.TEND_SECONDS": 600})
    settled(server, 1)
    engine, _ = engine_of(server)
    os.kill(engine, signal.SIGSTOP)
    assert engine_of(server)[0] != engine and engine not in server.engines()


def test_an_engine_that_cannot_start_is_reported_retried_slowly_and_recovers(lab, start):
    broken = lab.root / "broken"
    broken.touch()
    patch = {"translator.engine_options": "broken_while_flagged"}
    server = start(patch=patch)
    eventually(lambda: server.call("GET", "/healthz").status == 503)
    assert "cannot start" in server.health()["problem"]
    assert [event["code"] for event in server.chat("hi").events] == ["engine_failed"]
    eventually(lambda: len(server.logged("engine_not_ready")) >= 2)
    assert [line["retry_in_s"] for line in server.logged("engine_not_ready")[:2]] == [1, 2]
    assert "no-such-flag" in server.logged("engine_stderr")[0]["detail"]
    broken.unlink()
    eventually(lambda: server.call("GET", "/healthz").status == 200, 40)
