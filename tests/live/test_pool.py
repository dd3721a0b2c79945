"""The pool of engines: how they are started, reused, replaced and closed."""

import json
import os
import shutil
import signal
import tempfile

import psutil
import pytest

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


@pytest.mark.extended
def test_conversations_keep_their_engines_until_the_cap_and_then_the_longest_idle_gives_way(start):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=3)
    team = [engine_of(server) for _ in range(3)]
    assert [engine_of(server, session_id=session_id) for _, session_id in reversed(team)] == team[::-1]
    newcomers = set()
    for _ in range(2):
        settled(server, 4)
        newcomers.add(engine_of(server)[0])
    assert newcomers & {engine for engine, _ in team} == {team[2][0]}
    assert engine_of(server, session_id=team[0][1]) == team[0]


@pytest.mark.extended
def test_every_conversation_opens_with_the_same_bytes_and_a_resume_adds_little(lab, start, sandbox):
    openings, sizes, session_id = set(), [], None
    (lab.workspace / ".claude/.cc-writes").mkdir(parents=True)  # as after a workspace's first command
    for _ in range(2):
        server = start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX=sandbox)
        settled(server, 1)
        newest = server.chat(script(bash("true"))).session_id
        request = lab.last_model_request()
        whole = json.dumps([request["tools"], request["system"][1:], request["messages"][0]["content"]])
        openings.add(whole[: whole.index("A question.")])
        server.chat(script(), session_id=(session_id := session_id or newest))
        sizes.append(len(json.dumps(lab.last_model_request()["messages"])))
        server.stop()
    assert len(openings) == 1 and sizes[1] - sizes[0] < 1000


@pytest.mark.extended
def test_engines_have_their_own_tmpdir_and_outlive_another_servers_exit(start, sandbox):
    server, other = (start(ANALYST_WARM_ENGINES=warm, ANALYST_SANDBOX=sandbox) for warm in (1, 0))
    first = server.chat(script(bash("touch $TMPDIR/draft")))
    assert other.chat(script(bash("ls $TMPDIR | grep -c draft; true"))).results == ["0"]
    other.stop()
    assert server.chat(script(bash("ls $TMPDIR | grep draft")), session_id=first.session_id).results == ["draft"]


@pytest.mark.extended
def test_a_temp_cleaner_costs_nothing(lab, start, any_sandbox):
    server = start(
        ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=1, ANALYST_SANDBOX=any_sandbox
    )
    session_id = server.chat(script()).session_id
    for victims in ("analyst-*", "analyst-*/engine-*", "analyst-*/commands-*"):
        settled(server, 2)
        doomed = list((lab.root / "tmp").glob(victims))
        assert doomed
        for path in doomed:
            # Moved first, since a new engine is still making and removing files of its own in there.
            with tempfile.TemporaryDirectory(dir=lab.root) as trash:
                shutil.move(path, trash)
        for continued in (session_id, None):
            story = server.chat(script(bash("touch $TMPDIR/a && echo fine")), session_id=continued)
            assert story.results == ["fine"], victims


@pytest.mark.extended
def test_with_no_warm_engines_each_turn_has_its_own(start):
    server = start(ANALYST_WARM_ENGINES=0)
    first, session_id = engine_of(server)
    assert engine_of(server, session_id=session_id)[0] != first and not server.engines()


@pytest.mark.extended
def test_their_number_is_bounded_and_falls_back(lab, start):
    patch = {"claude_agent_sdk.ClaudeSDKClient.connect": "counting_engines"}
    server = start(
        patch=patch, ANALYST_IDLE_SECONDS=2, ANALYST_MAX_CONCURRENCY=2, ANALYST_QUEUE_SECONDS=60, ANALYST_WARM_ENGINES=1
    )
    sessions = [server.chat(script()).session_id for _ in range(5)]
    exchanges = [server.ask(script(), session_id=session_id) for session_id in sessions]
    assert [exchange.story().outcome for exchange in exchanges] == ["complete"] * 5
    assert max(map(int, (lab.root / "engines").read_text().split())) == 3
    settled(server, 1)
    server.stop()
    assert set(lab.transcripts()) == set(sessions)  # a clear's empty conversation is not left behind


@pytest.mark.extended
def test_an_engine_is_retired_after_a_failed_turn_and_after_many_turns(start):
    server = start(patch={"translator.TURNS_PER_ENGINE": 2}, ANALYST_WARM_ENGINES=1)
    failing = server.chat(script(WHICH_ENGINE, {"status": 400}))
    assert int(failing.results[0]) not in server.engines()
    engine, session_id = engine_of(server)
    assert engine_of(server, session_id=session_id)[0] == engine and engine not in server.engines()


@pytest.mark.extended
def test_a_replaced_workspace_gets_new_engines(lab, start):
    server = start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1)
    settled(server, 1)
    shutil.rmtree(lab.workspace)
    lab.workspace.mkdir()
    (lab.workspace / "new.csv").touch()
    assert server.chat(script(bash("ls *.csv"))).results == ["new.csv"]


@pytest.mark.extended
def test_an_engine_that_died_unnoticed_costs_the_client_nothing(start):
    server = start(patch={"translator.Process.is_usable": "always_true"}, ANALYST_WARM_ENGINES=2)
    for pid in settled(server, 2):
        os.kill(pid, signal.SIGKILL)
    assert server.chat(script({"text": "Fine."})).prose == "Fine."


@pytest.mark.extended
def test_engines_that_froze_while_idle_cost_a_client_one_wait(start):
    server = start(patch={"translator.STUCK_SECONDS": 2}, ANALYST_WARM_ENGINES=1)
    _, session_id = engine_of(server)
    for pid in (frozen := settled(server, 2)):
        os.kill(pid, signal.SIGSTOP)
    for count, continued in enumerate((None, session_id), 1):
        assert engine_of(server, session_id=continued)[0] not in frozen
        assert len(server.logged("engine_replaced")) == count
    assert not frozen & server.engines()


@pytest.mark.extended
def test_an_engine_frozen_at_its_start_is_killed_at_ctrl_c(lab, start):
    server = start(
        patch={"claude_agent_sdk.ClaudeSDKClient.connect": "frozen_at_birth", "translator.EXIT_SECONDS": 0},
        ANALYST_WARM_ENGINES=1,
    )
    eventually(lambda: [pid for pid in server.engines() if psutil.Process(pid).status() == "stopped"])
    server.stop(signal.SIGINT)
    assert not lab.processes() and not server.logged("sdk")[1:] and "still running" not in server.log()


@pytest.mark.extended
def test_an_engine_that_leaves_quietly_as_it_starts_holds_up_neither_a_turn_nor_ctrl_c(lab, start):
    server = start(patch={"translator.engine_options": "leaving_quietly"}, ANALYST_WARM_ENGINES=1)
    assert [event["code"] for event in server.chat("hi").events] == ["engine_failed"]
    assert "It exited as it started." in eventually(lambda: server.logged("engine_not_ready"))[0]["detail"]
    server.stop(signal.SIGINT)
    assert "Application shutdown complete" in server.log() and not lab.processes()


@pytest.mark.extended
def test_an_engine_that_cannot_start_is_reported_retried_slowly_and_recovers(lab, start):
    broken = lab.root / "broken"
    broken.touch()
    patch = {"translator.engine_options": "broken_while_flagged"}
    server = start(patch=patch, ANALYST_WARM_ENGINES=1)
    eventually(lambda: server.call("GET", "/healthz").status == 503)
    assert "cannot start" in server.health()["problem"]
    assert [event["code"] for event in server.chat("hi").events] == ["engine_failed"]
    eventually(lambda: len(server.logged("engine_not_ready")) >= 2)
    assert [line["retry_in_s"] for line in server.logged("engine_not_ready")[:2]] == [1, 2]
    assert "no-such-flag" in server.logged("engine_stderr")[0]["detail"]
    broken.unlink()
    eventually(lambda: server.call("GET", "/healthz").status == 200, 40)


@pytest.mark.extended
def test_an_engine_that_is_closed_as_it_is_cleared_leaves_no_empty_conversation(lab, start):
    server = start(patch={"claude_agent_sdk.ClaudeSDKClient.query": "never_returning"}, ANALYST_WARM_ENGINES=1)
    eventually(lambda: (lab.root / "sent").exists() and lab.transcripts())
    server.stop()
    assert not lab.transcripts()


@pytest.mark.extended
def test_an_engine_is_not_started_beside_a_command_while_enough_are_ready(lab, start):
    server = start(ANALYST_WARM_ENGINES=3, patch={"translator.LULL_SECONDS": 0.5, "translator.TEND_SECONDS": 0.01})
    eventually(lambda: server.health()["idle"] == 3)
    first = server.ask(script(bash("sleep 1; touch slept; sleep 99")))
    eventually((lab.workspace / "slept").exists)
    assert len(server.engines()) == 3
    second = server.ask(script(bash("sleep 99")))
    eventually(lambda: len(server.engines()) == 4)
    first.hang_up()
    second.hang_up()
