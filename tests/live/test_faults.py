"""Faults in the model API, the engine and the service. After each, the client gets one ending that is accurate."""

import os
import signal
import uuid

import pytest

from tests.support.api_errors import API_ERRORS
from tests.support.lab import eventually, free_port, small_disk
from tests.support.offline import API_KEY
from tests.support.offline_model import CALL_COST, bash, gate, script

ANSWER = "one two three four"
# tests/fast replays a recording of every API error. Running them live shows that the recordings still hold.
ONE_OF_EACH_KIND = ("bad request", "forbidden", "overloaded")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ONE_OF_EACH_KIND else pytest.mark.extended) for name in API_ERRORS]
)
def test_a_failing_model_api(server, name):
    API_ERRORS[name].check(server.chat(script(API_ERRORS[name].step)))


@pytest.mark.extended
def test_a_wrong_key_is_not_retried_for_long(lab, start):
    API_ERRORS["wrong key"].check(start().chat(script(API_ERRORS["wrong key"].step)))
    assert len(lab.model_requests()) == 2


@pytest.mark.extended
def test_a_missing_key(start):
    assert start(ANTHROPIC_API_KEY=None).chat("hi").outcome == "model_auth"


@pytest.mark.extended
def test_a_model_api_that_is_down(start):
    nobody = f"http://127.0.0.1:{free_port()}"
    story = start(ANTHROPIC_BASE_URL=nobody, CLAUDE_CODE_MAX_RETRIES=1).chat("hi")
    assert story.outcome == "model_unavailable" and "connection" in story.of("retry")[0]["reason"]


def test_a_long_retry_after_is_not_waited_out(server):
    assert server.chat(script({"status": 429, "headers": {"retry-after": "58"}})).outcome == "model_unavailable"


@pytest.mark.parametrize(
    ("step", "discarded"),
    [
        pytest.param({"tries": [{"status": 529}]}, [""], id="overloaded"),
        pytest.param({"tries": [{"cut": 2}]}, ["one two "], id="cut"),
        pytest.param({"cut": 1}, ["one "] * 3, id="cut until it asks without streaming"),
        pytest.param({"thinking": "Hm.", "tries": [{"cut": 3}]}, ["one two "], id="cut after thinking"),
        pytest.param({"tries": [{"break": 2}]}, ["one two "], id="error event"),
        pytest.param({"tries": [{"status": 404}]}, [], id="unstreamed"),
        pytest.param(
            {"text": "three four", "tries": [{"text": "one two ", "stop_reason": "max_tokens"}]}, [], id="long"
        ),
    ],
)
@pytest.mark.extended
def test_the_answer_arrives_whole_and_once(server, step, discarded):
    story = server.chat(script({"text": "So. ", **bash("true")}, {"text": ANSWER} | step))
    assert (story.prose, story.ending["reply"]) == (f"So. {ANSWER}", ANSWER)
    assert [event["discard_text"] for event in story.of("retry")] == discarded


def test_a_background_command_does_not_end_the_turn_twice(server):
    detached = {"tools": [["Bash", {"command": "sleep 0.1", "run_in_background": True}]]}
    first = server.chat(script(detached, {"text": "First."}))
    assert (first.outcome, first.prose) == ("complete", "First.")
    assert server.chat(script({"text": "Second."}), session_id=first.session_id).prose == "Second."


@pytest.mark.extended
def test_a_killed_engine_ends_its_turn_and_leaves_no_helper(lab, start, any_sandbox):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX=any_sandbox)
    exchange = server.ask(script({"text": "word ", "repeat": 999, "pace": 0.05}))
    exchange.until("text_delta")
    for pid in server.engines():
        os.kill(pid, signal.SIGKILL)
    assert exchange.story().outcome == "engine_failed"
    assert server.chat(script()).outcome == "complete"
    server.stop()
    eventually(lambda: not lab.processes())


@pytest.mark.extended
@pytest.mark.usefixtures("bubblewrap")
def test_an_engine_killed_as_it_starts_leaves_no_helper(lab, start):
    patch = {"claude_agent_sdk.ClaudeSDKClient.get_server_info": "killing_the_engine"}
    server = start(patch=patch, ANALYST_SANDBOX="on")
    assert server.chat("hi").outcome == "engine_failed"
    server.stop()
    eventually(lambda: not lab.processes(), 3)


@pytest.mark.extended
def test_a_start_clears_the_temp_files_of_a_killed_server_and_no_others(lab, start):
    server = start(ANALYST_WARM_ENGINES=1)
    server.chat(script(bash("touch $TMPDIR/draft")))
    (draft,) = lab.root.rglob("draft")
    start().stop()
    server.stop(signal.SIGKILL)
    assert draft.exists()
    start()
    assert not draft.exists()


@pytest.mark.extended
def test_a_frozen_engine_is_killed_when_its_turn_is_stopped(start):
    server = start(patch={"translator.EXIT_SECONDS": 0.2})
    exchange = server.ask(script({"text": "word ", "repeat": 9999, "pace": 0.05}))
    exchange.until("text_delta")
    (engine,) = server.engines()
    os.kill(engine, signal.SIGSTOP)
    exchange.hang_up()
    eventually(lambda: server.outcomes() == ["client_left"])
    assert not server.engines()


@pytest.mark.extended
def test_a_fault_in_our_own_code(start):
    server = start(patch={"translator.Translation._finished": None}, ANALYST_MAX_CONCURRENCY=1, ANALYST_WARM_ENGINES=1)
    server.has_planted_bug = True
    for _ in range(2):
        assert server.chat(script({"text": "Hi."})).outcome == "engine_failed"
    assert "TypeError" in server.logged("turn")[0]["detail"] and "in feed" in server.logged("bug")[0]["traceback"]


def test_the_step_and_budget_limits_end_a_runaway(start):
    runaway = script(*[bash("true")] * 9)
    steps = start(ANALYST_MAX_STEPS=2).chat(runaway).ending
    budget = start(ANALYST_MAX_BUDGET_USD=2.5 * CALL_COST).chat(runaway).ending
    assert (steps["code"], steps["total_cost_usd"]) == ("max_steps", 2 * CALL_COST)
    assert (budget["code"], budget["total_cost_usd"]) == ("max_budget", 3 * CALL_COST)


@pytest.mark.extended
def test_the_time_limit_stops_the_command_and_reports_what_was_made(lab, start):
    server = start(patch={"service.RunningTurn._publish": "timing_out_in_a_command"})
    story = server.chat(script(bash("sleep 99 & echo x > made.txt; wait")))
    assert (story.outcome, story.ending["files"], story.results) == ("timeout", ["made.txt"], [])
    eventually(lambda: not lab.processes("sleep 99"))


def test_the_time_limit_is_the_setting(start):
    server = start(ANALYST_TIMEOUT_SECONDS=0.5)
    assert server.chat(script(bash("sleep 99"))).outcome == "timeout"


def test_each_turn_logs_one_line_with_no_prompt_and_no_secret(server):
    good = server.chat(script(bash("true"), {"text": "Fine."}, text="private words"))
    bad = server.chat(script({"status": 400, "says": f"key {API_KEY} at https://me:hunter2@gateway"}))
    (line,), (failure,) = (
        [each for each in server.logged("turn") if each["session_id"] == story.session_id] for story in (good, bad)
    )
    assert (line["outcome"], line["tool_calls"], line["output_tokens"], line["cost_usd"]) == ("complete", 1, 80, 0.002)
    assert 0 <= line["queue_ms"] <= line["first_text_ms"] <= line["duration_ms"]
    assert failure["outcome"] == "model_error" and "key [secret] at" in failure["detail"]
    assert not any(words in server.log() for words in ("private words", API_KEY, "hunter2"))


@pytest.mark.usefixtures("mounts")
@pytest.mark.extended
def test_a_full_disk_is_refused_or_owned_up_to_and_the_server_recovers(lab, start):
    store = lab.root / "store"
    server = start(mount=small_disk(store, "4m"), CLAUDE_CONFIG_DIR=store, ANALYST_WARM_ENGINES=1)
    filler, session_id = server.sees(store) / "filler", server.chat(script(text="Kept.")).session_id

    def fill():
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(5 << 20))

    fill()
    assert server.chat("hi").outcome == "disk_full" and "No space" in server.health()["problem"]
    assert server.ask("hi", stream=False, session_id=str(uuid.uuid4())).finish().refusal() == (503, "disk_full")
    filler.unlink()
    assert server.call("GET", "/healthz").status == 200
    assert server.chat(script({"recall": True}, text="Back."), session_id=session_id).prose == "Kept. | Back."

    # The disk fills in mid-turn and has room again before the end, so only a piece is lost.
    exchange = server.ask(script(gate(".a"), {"text": "lost " * 2000, **bash("sleep 0.5")}, gate(".b")))
    exchange.until("tool_use_start")
    fill()
    (lab.workspace / ".a").touch()
    exchange.until("tool_result"), exchange.until("tool_result")
    filler.unlink()
    (lab.workspace / ".b").touch()
    assert exchange.story().outcome == "disk_full"
