"""Every turn is on record: after a restart, after a kill, and on any replica."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lab import eventually
from tests.support.offline_model import CALL_COST, TOO_LONG, bash, gate, script, tool

TOTAL = {"type": "object", "properties": {"total": {"type": "number"}}}


def in_a_command(lab, server, **fields):
    exchange = server.ask(script(bash("sleep 81"), text="First."), **fields)
    session_id = exchange.until("session_start")["session_id"]
    eventually(lambda: lab.processes("sleep 81"))
    return exchange, session_id


@pytest.mark.extended
def test_history_has_each_turns_ending_and_place_after_a_restart(lab, start):
    server = start(ANALYST_WARM_ENGINES=1)
    exchange, session_id = in_a_command(lab, server)
    assert server.history(session_id).endings == [None]
    server.stop_turn(session_id)
    stories, again = [exchange.story()], script({"text": "Same."})
    for message, fields in [
        (again, {}),
        (again, {"mode": "plan"}),
        (script({"text": "Long.", "tries": [TOO_LONG]}), {}),
        ("Never begun.", {"output_schema": TOTAL | {"odd": 1}}),
        (script(tool("StructuredOutput", total=3)), {"output_schema": TOTAL}),
        (script(bash("touch made")), {"mode": "approve"}),
    ]:
        stories.append(server.chat(message, session_id=session_id, **fields))
        assert server.rejoin(session_id).story().events == stories[-1].events
    stories.append(server.yes(stories[-1]).story())
    (before := server.rejoin(session_id)).story()
    server.stop()

    server = start()
    history = server.history(session_id)
    assert history.endings == [story.ending for story in stories]
    assert [turn["mode"] for turn in history.turns] == ["auto", "auto", "plan", *["auto"] * 3, *["approve"] * 2]
    assert history.turns[4]["first_event"] == history.turns[5]["first_event"]
    assert history.events[history.turns[-1]["first_event"]]["type"] == "tool_result"
    (after := server.rejoin(session_id)).story()
    assert (after.seen, after.ids) == (before.seen, before.ids)
    assert server.rejoin(session_id, after=before.ids[-1]).finish().status == 204


def test_another_replica_sees_follows_and_stops_a_turn(shared_lab, server, replica):
    one, other = server, replica
    exchange, session_id = in_a_command(shared_lab, one)
    assert [each["running"] for each in other.sessions("?limit=1")] == [other.history(session_id).running] == [True]
    assert other.ask("hi", session_id=session_id).finish().refusal() == (409, "session_busy")
    assert other.call("DELETE", f"/sessions/{session_id}").refusal() == (409, "session_busy")
    reader = other.rejoin(session_id)
    reader.until("tool_use_start")
    answer, story = other.stop_turn(session_id), exchange.story()
    assert (answer.json(), story.outcome, reader.story().events) == (story.ending, "stopped", story.events)
    assert one.stop_turn(session_id).refusal() == (409, "not_running") and not shared_lab.processes("sleep 81")


def test_a_follow_up_on_another_replica_after_a_hang_up_goes_on(shared_lab, server, replica):
    one, other = server, replica
    exchange, session_id = in_a_command(shared_lab, one)
    exchange.hang_up()

    def follow_up():
        attempt = other.ask(script({"recall": True}, text="Next."), session_id=session_id)
        if attempt.response.status == 200:
            return attempt.story()
        # On a loaded machine, the first replica can be slow to notice the hang-up.
        assert attempt.finish().refusal() == (409, "session_busy")
        return None

    assert eventually(follow_up).prose == "First. | Next."
    assert one.history(session_id).outcomes == ["client_left", "complete"]


def test_of_requests_at_once_one_follow_up_runs_and_a_key_runs_once(server, replica, folder):
    replicas, question, key = [server, replica], script(bash(f"echo ran >> {folder}/runs")), folder.name
    with ThreadPoolExecutor(4) as clients:
        stories = list(clients.map(lambda each: each.chat(question, key=key), replicas * 2))
    assert [story.events for story in stories] == [stories[0].events] * 4
    assert (folder / "runs").read_text() == "ran\n"
    assert replica.ask("Another.", key=key).finish().refusal() == (422, "invalid")
    follow_ups = [each.ask(script(gate(folder / ".go")), session_id=stories[0].session_id) for each in replicas * 2]
    assert sorted(each.response.status for each in follow_ups) == [200, 409, 409, 409]
    for each in follow_ups:
        each.hang_up()
    eventually(lambda: not server.history(stories[0].session_id).running)


@pytest.mark.parametrize("sandbox_or_none", ["off", "any_sandbox"], indirect=True)
@pytest.mark.extended
def test_a_killed_servers_work_stops_and_its_turn_is_interrupted(lab, start, sandbox_or_none):
    one, other = start(ANALYST_SANDBOX=sandbox_or_none), start()
    question = script(bash("sleep 81"), text="First.")
    exchange = one.ask(question, key="key")
    session_id = exchange.until("session_start")["session_id"]
    eventually(lambda: lab.processes("sleep 81"))
    reader = other.rejoin(session_id)
    reader.until("tool_use_start")
    one.stop(signal.SIGKILL)
    exchange.hang_up()
    ending = reader.story().ending
    assert (ending["code"], ending["session_id"]) == ("interrupted", session_id) and "new key" in ending["message"]
    eventually(lambda: not lab.processes())
    retry = other.ask(question, key="key", stream=False).finish()
    assert (retry.status, retry.json(), other.history(session_id).endings) == (424, ending, [ending])
    assert len(lab.model_requests()) == 1
    assert other.chat(script({"recall": True}, text="Next."), session_id=session_id).prose == "First. | Next."


@pytest.mark.extended
def test_a_shutdown_is_not_held_up_by_readers_of_another_replicas_turn(lab, start):
    one, other = start(), start()
    exchange, session_id = in_a_command(lab, one)
    one.process.send_signal(signal.SIGSTOP)
    waiting = [other.send("POST", f"/sessions/{session_id}/stop"), other.rejoin(session_id)]
    waiting[1].until("tool_use_start")
    other.stop(signal.SIGINT)
    one.process.send_signal(signal.SIGCONT)
    assert exchange.story().outcome == "stopped" and "Application shutdown complete" in other.log()
    for each in waiting:
        each.hang_up()


@pytest.mark.extended
def test_a_turn_is_billed_alone_if_another_replicas_engine_leaves_as_its_own_starts(lab, start):
    old = start(ANALYST_WARM_ENGINES=1)
    new = start(patch={"translator.Process.start": "waiting_for_a_flag"})
    session_id = old.chat(script(*[tool("Glob", pattern="none")] * 3)).session_id
    exchange = new.ask(script(), session_id=session_id)
    eventually((lab.root / "starting").exists)
    old.stop()
    (lab.root / "go").touch()
    assert exchange.story().ending["total_cost_usd"] == CALL_COST
