"""Turns that outlive their connection: rejoining, stopping and retrying."""

import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lab import eventually
from tests.support.offline_model import CALL_COST, bash, gate, script


@pytest.fixture
def latch(shared_lab):
    """Return the path of a hidden file that does not exist yet, for a turn to wait on."""
    return shared_lab.workspace / f".{uuid.uuid4().hex}"


def test_a_dropped_turn_is_rejoined_by_any_number_of_readers(server, latch):
    first = server.ask(script(gate(latch.name), {"text": "One two."}), detach=True)
    session_id = first.until("session_start")["session_id"]
    first.hang_up()
    leaver, *readers = (server.rejoin(session_id) for _ in range(3))
    for reader in (leaver, *readers):
        reader.until("tool_use_start")
    leaver.hang_up()
    resumed = server.rejoin(session_id, after=leaver.ids[-1])
    latch.touch()
    one, other, late = (reader.story() for reader in (*readers, server.rejoin(session_id)))
    assert one.events == other.events == late.events == leaver.seen + list(resumed.events())
    assert one.ending["reply"] == "One two." and leaver.ids + resumed.ids == readers[0].ids
    resumed.hang_up()
    assert server.rejoin(session_id, after=resumed.ids[-1]).finish().status == 204
    second = server.chat(script(), session_id=session_id)
    for stale in (resumed.ids[-1], "nonsense"):
        assert server.rejoin(session_id, after=stale).story().events == second.events


def test_a_job_is_accepted_at_once_and_collected_later(server, latch):
    answer = server.ask(script(gate(latch.name)), detach=True, stream=False).finish()
    assert (answer.status, answer.json()["type"]) == (202, "session_start")
    latch.touch()
    assert server.rejoin(answer.json()["session_id"]).story().outcome == "complete"
    for unknown in (uuid.uuid4(), "x"):
        assert server.rejoin(unknown).finish().refusal() == (404, "not_found")


@pytest.mark.extended
def test_a_reader_that_stalls_is_dropped_and_the_turn_goes_on(lab, start):
    server = start(patch={"service.STALL_SECONDS": 1.5})
    stalled = server.ask(script({"text": "é" * 2000 + " ", "repeat": 1000, **gate(".go")}), detach=True)
    stalled.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    session_id = stalled.until("session_start")["session_id"]
    eventually(lambda: stalled.socket.getsockname()[1] not in server.client_ports())
    stalled.hang_up()
    (lab.workspace / ".go").touch()
    assert server.rejoin(session_id).story().outcome == "complete"


def test_stop_ends_the_command_and_answers_with_the_readers_ending(server, shared_lab):
    exchange = server.ask(script(bash("sleep 44"), text="Before."))
    session_id = exchange.until("session_start")["session_id"]
    eventually(lambda: shared_lab.processes("sleep 44"))
    answer, story = server.stop_turn(session_id), exchange.story()
    assert (answer.status, answer.json(), story.outcome) == (200, story.ending, "stopped")
    assert story.ending["total_cost_usd"] == CALL_COST
    eventually(lambda: not shared_lab.processes("sleep 44"))
    assert server.stop_turn(session_id).refusal() == (409, "not_running")
    assert server.chat(script({"recall": True}, text="After."), session_id=session_id).prose == "Before. | After."
    history = server.history(session_id)
    assert (history.prose, history.results) == ("Before. | After.", [])


def test_retries_with_a_key_pay_once(server, shared_lab, latch):
    session_id, key = server.chat(script()).session_id, uuid.uuid4().hex
    fields = {"message": script(bash(f"echo ran >> {latch.name}-runs"), gate(latch.name)), "session_id": session_id}
    with ThreadPoolExecutor(3) as clients:
        for dropped in list(clients.map(lambda _: server.ask(key=key, **fields), range(3))):
            dropped.until("session_start")
            dropped.hang_up()
    assert server.ask("Another question.", key=key).finish().refusal() == (422, "invalid")
    assert server.ask(key=key, stream=False, detach=True, **fields).finish().status == 202
    latch.touch()
    story = server.chat(key=key, **fields)
    assert server.ask(key=key, stream=False, **fields).finish().json() == story.ending
    assert (shared_lab.workspace / f"{latch.name}-runs").read_text() == "ran\n"


def test_detached_turns_share_the_slots_and_the_shutdown(lab, start):
    server = start(ANALYST_MAX_CONCURRENCY=1, ANALYST_QUEUE_SECONDS=0, ANALYST_SHUTDOWN_SECONDS=0.2)
    assert server.ask(script(bash("sleep 99")), detach=True, stream=False).finish().status == 202
    assert server.ask("hi", detach=True, stream=False).finish().refusal() == (503, "busy")
    server.stop()
    assert server.outcomes() == ["busy", "shutting_down"]
    eventually(lambda: not lab.processes())


@pytest.mark.extended
def test_a_turn_stopped_as_its_prompt_is_sent_is_logged_with_its_id(start):
    server = start(patch={"translator.Engine._send": "timing_out_after_the_prompt"}, ANALYST_WARM_ENGINES=1)
    story = server.chat(script(bash("sleep 99")))
    (line,) = server.logged("turn")
    assert [event["type"] for event in story.events] == ["session_start", "error"]
    assert (story.outcome, line["session_id"]) == ("timeout", story.session_id)
    assert [each["session_id"] for each in server.sessions()] == [story.session_id]
