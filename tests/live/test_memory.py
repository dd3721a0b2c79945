"""Conversations: what they remember, what they cost, and whose they are."""

import os
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lab import eventually
from tests.support.offline_model import CALL_COST, TOO_LONG, bash, script


def say(server, words, session_id=None):
    """Run a turn of one model call, and return the conversation's id and every prompt that the model saw."""
    story = server.chat(script({"recall": True}, text=words), session_id=session_id)
    assert (story.outcome, story.ending["total_cost_usd"]) == ("complete", CALL_COST)
    assert session_id in (None, story.session_id)
    return story.session_id, story.prose.split(" | ")


def test_a_follow_up_remembers_whether_or_not_its_engine_has_moved_on(server):
    session_id, _ = say(server, "a")
    assert say(server, "b", session_id)[1] == ["a", "b"]
    for _ in range(len(server.engines()) + 1):
        assert say(server, "stranger")[1] == ["stranger"]
    assert say(server, "c", session_id)[1] == ["a", "b", "c"]


def test_parallel_conversations_never_mix(server):
    def converse(name):
        return say(server, "again", say(server, name)[0])

    names = [f"name{number}" for number in range(9)]
    with ThreadPoolExecutor(3) as pool:
        ends = list(pool.map(converse, names))
    assert [prompts for _, prompts in ends] == [[name, "again"] for name in names]


@pytest.mark.extended
def test_a_new_conversation_starts_in_the_workspace(start, lab):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=1)
    for _ in range(3):
        assert server.chat(script(bash("pwd; mkdir -p below; cd below"))).results == [str(lab.workspace)]


def test_a_conversation_survives_a_shutdown_and_a_kill(start):
    session_id = None
    for word, number in (("a", signal.SIGTERM), ("b", signal.SIGKILL)):
        server = start(ANALYST_WARM_ENGINES=1)
        session_id, _ = say(server, word, session_id)
        server.stop(number)
    assert say(start(), "c", session_id)[1] == ["a", "b", "c"]


@pytest.mark.extended
def test_warm_and_cold_replicas_take_turns_with_none_missing(shared_lab, server, replica):
    other = shared_lab.start(ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX="off", ANALYST_CATALOGUE="false")
    session_id, words = None, list("abcde")
    for index, each in enumerate([server, other, server, replica, server]):
        session_id, prompts = say(each, words[index], session_id)
        assert prompts == words[: index + 1]
    other.stop()


def approve_elsewhere(home, away):
    asked = home.chat(script(bash("true"), text="a"), mode="approve")
    away.yes(asked).story()
    return asked.session_id


def compact_elsewhere(home, away):
    session_id, _ = say(home, "a")
    say(away, "a", session_id)
    assert away.chat(script({"text": "So.", "tries": [TOO_LONG]}), session_id=session_id).of("compacting")
    return session_id


@pytest.mark.extended
@pytest.mark.parametrize("signalled", [False, True])
def test_an_engine_that_the_conversation_left_behind_costs_it_no_turn(lab, start, signalled):
    home, away = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=2), start()
    sessions = [move_on(home, away) for move_on in (approve_elsewhere, compact_elsewhere)]
    for session_id in sessions:
        say(away, "b", session_id)
    before = {path: path.read_bytes() for path in map(lab.transcripts().get, sessions)}
    if signalled:  # the engines of a killed server leave by themselves
        engines = home.engines()
        home.stop(signal.SIGKILL)
        eventually(lambda: not engines & set(lab.processes()))
    else:
        home.stop()
        assert {path: path.read_bytes() for path in before} == before
    assert [say(away, "c", session_id)[1][-2:] for session_id in sessions] == [["b", "c"]] * 2


@pytest.mark.extended
def test_a_warm_engines_first_question_has_nothing_before_it_even_after_a_kill(lab, start):
    server = start(ANALYST_WARM_ENGINES=1)
    eventually(lambda: server.health()["idle"])
    session_id, _ = say(server, "a")
    assert not re.search("/clear|local-command", str(lab.last_model_request()["messages"]))
    for pid in server.engines():
        os.kill(pid, signal.SIGKILL)
    assert say(server, "b", session_id)[1] == ["a", "b"]
    assert not re.search("/clear|local-command", str(lab.last_model_request()["messages"]))


def test_a_follow_up_sent_the_instant_of_a_hang_up_or_a_failure_goes_on(server, shared_lab):
    exchange = server.ask(script(bash("sleep 55"), text="a"))
    session_id = exchange.until("session_start")["session_id"]
    eventually(lambda: shared_lab.processes("sleep 55"))
    exchange.hang_up()
    assert server.chat(script({"status": 400}, text="b"), session_id=session_id).outcome == "model_error"
    assert say(server, "c", session_id)[1] == ["a", "b", "c"]


def test_unknown_busy_and_removed_conversations_are_refused(server, shared_lab):
    assert server.ask("hi", session_id=str(uuid.uuid4())).finish().refusal() == (404, "not_found")
    exchange = server.ask(script(bash("until [ -e .go ]; do sleep 0.05; done; rm .go")))
    session_id = exchange.until("session_start")["session_id"]
    assert server.ask("hi", session_id=session_id).finish().refusal() == (409, "session_busy")
    (shared_lab.workspace / ".go").touch()
    assert exchange.story().outcome == "complete"
    shared_lab.transcripts()[session_id].unlink()
    assert server.ask("hi", session_id=session_id).finish().refusal() == (404, "not_found")


def test_another_workspaces_conversation_is_unknown_even_in_the_same_store(lab, start):
    folders = [lab.workspace / "a-b", lab.workspace / "a/b"]
    for folder in folders:
        folder.mkdir(parents=True)
    ours, theirs = (start(ANALYST_WORKSPACE=folder, CLAUDE_CONFIG_DIR="store") for folder in folders)
    session_id, _ = say(theirs, "a")
    assert ours.ask("hi", session_id=session_id).finish().refusal() == (404, "not_found")
    assert ours.call("DELETE", f"/sessions/{session_id}").status == 404 and ours.sessions() == []
    assert len(list(lab.root.glob(f"store/projects/*/{session_id}.jsonl"))) == 1


@pytest.mark.extended
@pytest.mark.parametrize("name", ["cafe\u0301 \U0001f4ca", "\U0001f4ca" + "long" * 50], ids=["short", "long"])
def test_a_workspace_with_an_unusual_name_remembers(lab, start, name):
    (workspace := lab.workspace / name).mkdir()
    server = start(ANALYST_WORKSPACE=workspace)
    session_id, _ = say(server, "a")
    assert say(server, "b", session_id)[1] == ["a", "b"] and len(server.sessions()) == 1


@pytest.mark.extended
def test_a_follow_up_has_half_the_budget_whatever_was_spent(start):
    server, session_id = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_BUDGET_USD=4.5 * CALL_COST), None
    for _ in range(4):
        story = server.chat(script(bash("true")), session_id=session_id)
        assert (story.outcome, story.ending["total_cost_usd"]) == ("complete", 2 * CALL_COST)
        session_id = story.session_id


@pytest.mark.extended
def test_a_linked_workspace_and_a_store_with_a_loose_accent(lab, start, any_sandbox):
    (link := lab.root / "link").symlink_to(lab.workspace)
    server = start(
        ANALYST_CATALOGUE="true",
        ANALYST_WORKSPACE=link,
        CLAUDE_CONFIG_DIR=lab.root / "re\u0301glages",
        ANALYST_SANDBOX=any_sandbox,
    )
    session_id, _ = say(server, "a")
    told = str(lab.last_model_request()["messages"])
    assert str(lab.workspace) in told and str(link) not in told
    assert len(server.history(session_id).questions) == 1
