"""Approvals: a call runs only after a yes, and only once. Each run adds a line to a file, which the tests count."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.support.lab import eventually
from tests.support.offline_model import CALL_COST, bash, script, tool
from translator import MAX_DEFERRED_BYTES, stored_bytes

RUN = bash("echo ran >> runs")


def runs(folder, name="runs"):
    return (folder / name).read_text().split() if (folder / name).exists() else []


def test_a_yes_runs_that_call_once_after_a_kill_and_the_next_call_asks_again(lab, start):
    server, write = start(ANALYST_WARM_ENGINES=1), tool("Write", file_path="long.txt", content="x" * 3000)
    asked = server.chat(script(tool("Glob", pattern="*"), RUN, write, RUN), mode="approve")
    assert (len(asked.results), asked.approval["tool_input"]) == (1, {"command": "echo ran >> runs"})
    server.stop(signal.SIGKILL)
    server = start(ANALYST_WARM_ENGINES=1)
    assert server.history(asked.session_id).approval == asked.approval and runs(lab.workspace) == []
    second = server.yes(asked).story()
    assert second.events[1]["tool_id"] == asked.approval["tool_id"] and second.ending["files"] == ["runs"]
    assert second.approval["tool_input"]["content"] == "x" * 3000 and second.ending["total_cost_usd"] == CALL_COST
    assert server.history(asked.session_id).approval == second.approval
    assert server.yes(asked).finish().refusal() == (409, "stale_approval") and runs(lab.workspace) == ["ran"]
    assert server.yes(second, mode="auto").story().approval is None and runs(lab.workspace) == ["ran", "ran"]
    history = server.history(asked.session_id)
    assert (history.approval, len(history.questions), len(history.results), history.prose) == (None, 1, 4, "Done.")


def test_of_many_yeses_at_once_on_two_replicas_one_runs(server, replica, folder):
    asked = server.chat(script(bash(f"echo ran >> {folder}/runs")), mode="approve")
    with ThreadPoolExecutor(6) as people:
        answers = list(people.map(lambda each: each.yes(asked, stream=False).finish(), [server, replica] * 3))
    assert sorted(answer.status for answer in answers) == [200, *[409] * 5] and runs(folder) == ["ran"]


def test_a_yes_is_spent_even_if_its_engine_is_killed_in_the_call(replica, folder):
    server = replica  # it keeps no engine, so only this turn's is killed
    asked = server.chat(script(bash(f"echo ran >> {folder}/runs; sleep 5")), mode="approve")
    exchange = server.yes(asked)
    eventually(lambda: runs(folder))
    for pid in server.engines():
        os.kill(pid, signal.SIGKILL)
    assert exchange.story().outcome == "engine_failed"
    assert server.yes(asked).finish().refusal() == (409, "stale_approval")
    assert server.chat(script(), session_id=asked.session_id).outcome == "complete" and runs(folder) == ["ran"]


def test_any_message_is_a_no(warm_or_cold, shared_lab, folder):
    server, run = warm_or_cold, bash(f"echo ran >> {folder}/runs")
    asked = server.chat(script(run), mode="approve")
    again = server.chat(script(run), session_id=asked.session_id)
    assert again.approval and "said no" in str(shared_lab.last_model_request()["messages"][-1])
    other = server.chat(script(bash(f"touch {folder}/other")), session_id=asked.session_id, mode="auto")
    assert other.ending["files"] == [f"{folder.name}/other"]
    assert [server.yes(story).finish().refusal() for story in (asked, again)] == [(409, "stale_approval")] * 2
    assert runs(folder) == [] and len(server.history(asked.session_id).results) == 1


@pytest.mark.parametrize("order", [pytest.param(1, marks=pytest.mark.extended), -1])
def test_of_several_calls_in_one_message_only_the_approved_one_runs(server, shared_lab, folder, order):
    Image.frombytes("RGB", (410, 400), random.Random(0).randbytes(410 * 400 * 3)).save(folder / "large.png")
    commands = [["Bash", {"command": f"echo {name} >> {folder}/runs"}] for name in "ab"]
    # A command that only reads runs beside the Read, whose result then buries the deferred call.
    calls = [["Read", {"file_path": f"{folder}/large.png"}], ["Bash", {"command": "ls"}], *commands][::order]
    asked = server.chat(script({"tools": calls}), mode="approve")
    story = server.yes(asked, mode="auto").story()
    assert (story.prose, len(story.results), runs(folder)) == ("Done.", 1, [] if order == 1 else ["b"])
    returned = str(shared_lab.last_model_request()["messages"])
    assert "'type': 'image'" in returned and len(server.history(asked.session_id).results) == 4


def test_a_failure_in_our_own_hook_runs_nothing(lab, start):
    server = start(patch={"translator.verdict_for_mode": None})
    server.has_planted_bug = True
    story = server.chat(script(RUN), mode="approve")
    assert story.of("tool_result")[0]["is_error"] and runs(lab.workspace) == [] and server.logged("bug")


@pytest.mark.extended
def test_a_call_whose_tool_was_taken_away_can_still_get_a_no(lab, start):
    server = start()
    for_no, for_yes = (server.chat(script(RUN), mode="approve") for _ in range(2))
    server = start(ANALYST_TOOLS="Read")
    assert server.yes(for_yes).story().outcome == "engine_failed" and runs(lab.workspace) == []
    assert [server.chat(script(), session_id=each.session_id).prose for each in (for_no, for_yes)] == ["Done."] * 2


def test_a_plan_touches_nothing_and_no_mode_outlasts_its_turn(lab, start):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=1)
    plan = server.chat(script(tool("Grep", pattern="S1"), RUN, {"text": "1. Add it up."}), mode="plan")
    assert [event["is_error"] for event in plan.of("tool_result")] == [False, True] and runs(lab.workspace) == []
    assert plan.of("plan_proposed")[0]["markdown"] == "1. Add it up."
    assert not server.chat(script(RUN), session_id=plan.session_id).of("plan_proposed")
    for mode in ("approve", "approve", None, None):  # two engines, so each is cleared for another conversation
        server.chat(script(RUN), mode=mode)
    assert len(runs(lab.workspace)) == 3


@pytest.mark.extended
@pytest.mark.parametrize("seed", [1, 2])
def test_random_orders_of_ask_yes_no_stop_and_restart(lab, start, seed):
    chance, replicas = random.Random(seed), [start(), start(ANALYST_WARM_ENGINES=1)]
    session_id, pending, spent = replicas[1].chat(script()).session_id, None, []
    must_run, may_run = set(), set()

    def answer(server, approval, **fields):
        return server.ask(None, session_id=session_id, approve=approval["approval_id"], **fields)

    for number in range(14):
        server = replicas[which := chance.randrange(2)]
        action = chance.choice(
            ["yes", "yes", "no", "ask", "stopped yes", "restart"] if pending else ["ask", "stopped ask"]
        )
        before, name = pending, pending and pending["tool_input"]["command"].split()[1]
        if action.endswith("ask"):
            question = script(bash(f"echo call{number} >> runs"))
            exchange = server.ask(question, session_id=session_id, mode="approve")
        elif action.endswith("yes"):
            exchange = answer(server, pending)
            (may_run if action == "stopped yes" else must_run).add(name)
        elif action == "no":
            exchange = server.ask(script(), session_id=session_id, mode=chance.choice(["auto", "plan", None]))
        else:
            server.stop(chance.choice([signal.SIGTERM, signal.SIGKILL]))
            server = replicas[which] = start(ANALYST_WARM_ENGINES=which)
        if action.startswith("stopped"):
            assert exchange.response.status == 200
            if moment := chance.choice([None, "session_start", "tool_use_start"]):
                exchange.until(moment)
            server.stop_turn(session_id)
        story = exchange.story() if action != "restart" else None
        pending = server.history(session_id).approval
        if action == "restart":
            assert pending == before
        elif action != "stopped ask":
            assert pending == story.approval and bool(pending) == (action == "ask"), (number, action)
        spent += [before] if before and before != pending else []
        if spent:
            assert answer(chance.choice(replicas), chance.choice(spent)).finish().refusal() == (409, "stale_approval")
        ran = runs(lab.workspace)
        assert len(ran) == len(set(ran)) and must_run <= set(ran) <= must_run | may_run, (number, action)
    assert must_run


@pytest.mark.extended
def test_a_no_whose_turn_fails_leaves_the_next_message_asking(lab, start):
    server = start(patch={"translator.engine_options": "broken_while_flagged"})
    asked = server.chat(script(RUN), mode="approve")
    (lab.root / "broken").touch()
    assert server.chat(no := script(RUN), session_id=asked.session_id).outcome == "engine_failed"
    (lab.root / "broken").unlink()
    assert server.yes(asked).finish().refusal() == (409, "stale_approval")
    assert server.chat(no, session_id=asked.session_id).approval and runs(lab.workspace) == []
    assert "said no" in str(lab.last_model_request()["messages"][-1])


@pytest.mark.parametrize(
    "letter", [pytest.param("x", marks=pytest.mark.extended), "é", pytest.param('"', marks=pytest.mark.extended)]
)
def test_a_call_is_offered_for_approval_only_if_a_yes_can_run_it(server, folder, letter):
    def ask(count):
        write = tool("Write", file_path=f"{folder}/large.txt", content=letter) | {"fill": count}
        return server.chat(script(write), mode="approve")

    fits = (MAX_DEFERRED_BYTES - 200) // (stored_bytes(letter) - len('""'))
    refused = ask(fits + 200)
    assert refused.approval is None and "Make it smaller" in refused.results[0]
    assert server.yes(ask(fits)).story().outcome == "complete"
    assert (folder / "large.txt").read_text() == letter * fits
