"""Ordinary turns, on the real engine."""

import csv
import json
import random
import uuid
from collections import Counter
from datetime import date

import httpx
import pytest
from PIL import Image

import service
from tests.demo import answers
from tests.support.offline import PROJECT
from tests.support.offline_model import CALL_COST, bash, gate, script, tool
from tests.tools import sample_data


def table(name):
    with (PROJECT / "workspace" / name).open() as file:
        return list(csv.DictReader(file))


def best(lookup, key, label, wanted):
    names, cents = {row[key]: row[label] for row in table(lookup)}, Counter()
    for sale in table("sales.csv"):
        if wanted(date.fromisoformat(sale["date"])):
            cents[names[sale[key]]] += int(sale["revenue"].replace(".", ""))
    ((name, total),) = cents.most_common(1)
    return f"**{name}**", f"{total / 100:,.2f}"


@pytest.mark.extended
def test_the_sample_data_is_what_the_generator_makes(tmp_path):
    sample_data.write(tmp_path)
    for name in ("sales.csv", "stores.csv", "products.csv"):
        assert (tmp_path / name).read_bytes() == (PROJECT / "workspace" / name).read_bytes()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("question", "truth"),
    [
        (answers.MARCH, ("stores.csv", "store_id", "name", lambda day: day.month == 3)),
        (answers.WEEKENDS, ("products.csv", "product_id", "category", lambda day: day.weekday() >= 5)),
    ],
)
def test_the_sample_answers_equal_the_data(server, question, truth):
    name, revenue = best(*truth)
    reply = server.chat(question).ending["reply"]
    assert reply.startswith(name) and f": {revenue}," in reply


def test_a_trailing_slash_is_the_same_route(server):
    assert server.send("POST", "/chat/", {"message": script()}).story().outcome == "complete"


@pytest.mark.extended
def test_the_offline_model_owns_up(server):
    assert "scripted" in server.chat("Which store did worst in March?").ending["reply"]


def test_a_turn_is_told_in_order(server, shared_lab):
    story = server.chat(script({"thinking": "Hm.", "text": "Looking. ", **bash("echo 42")}, {"text": "It is 42."}))
    kinds = (
        "session_start thinking_delta text_delta tool_use_start tool_result text_delta text_delta text_delta complete"
    )
    assert [event["type"] for event in story.events] == kinds.split()
    assert story.of("tool_use_start")[0]["tool_input"] == {"command": "echo 42"} and story.results == ["42"]
    assert (story.ending["reply"], story.ending["total_cost_usd"]) == ("It is 42.", 2 * CALL_COST)
    request = shared_lab.last_model_request()
    assert sorted(each["name"] for each in request["tools"]) == ["Bash", "Edit", "Glob", "Grep", "Read", "Write"]
    assert request["model"] == "claude-haiku-4-5" and "careful data analyst" in str(request["system"])


def test_every_tool_works(server):
    folder = uuid.uuid4().hex
    story = server.chat(
        script(
            tool("Write", file_path=f"{folder}/note.txt", content="needle"),
            tool("Read", file_path=f"{folder}/note.txt"),
            tool("Glob", pattern=f"{folder}/*.txt"),
            tool("Grep", pattern="need.e", path=folder),
            tool("Edit", file_path=f"{folder}/note.txt", old_string="needle", new_string="thread"),
            bash("exit 3"),
        )
    )
    assert [event["is_error"] for event in story.of("tool_result")] == [False] * 5 + [True]
    assert "needle" in story.results[1] and "note.txt" in story.results[2] and "note.txt" in story.results[3]
    assert server.call("GET", f"/files/{folder}/note.txt").body == b"thread"


def test_unstreamed_turns_give_the_ending_alone(server):
    answer = server.ask(script({"text": "So. ", **bash("true")}, {"text": "Four."}), stream=False).finish()
    assert (answer.status, answer.json()["type"], answer.json()["reply"]) == (200, "complete", "Four.")
    failure = server.ask(script({"status": 400}), stream=False).finish()
    assert (failure.status, failure.json()["code"]) == (424, "model_error") and failure.json()["session_id"]


def test_large_writes_and_results_are_clipped_on_the_wire_only(server, shared_lab):
    story = server.chat(
        script(tool("Write", file_path="large.txt", content="x" * 900_000), bash("head -c 3000 large.txt"))
    )
    assert story.of("tool_use_start")[0]["tool_input"]["content"] == "x" * 2000 + "\n… clipped 898000 chars"
    assert story.results[1] == "x" * 2000 + "\n… clipped 1000 chars"
    assert (shared_lab.workspace / "large.txt").stat().st_size == 900_000


def test_a_large_picture_passes(server, shared_lab):
    Image.frombytes("RGB", (410, 400), random.Random(0).randbytes(410 * 400 * 3)).save(
        shared_lab.workspace / "noise.png"
    )
    story = server.chat(script(tool("Read", file_path="noise.png")))
    assert (story.outcome, story.results) == ("complete", ["[image]"])


def test_odd_bytes_and_odd_unicode_pass(server):
    odd = "a\u2028b \x85 \0 \ud83d 🌱\r\n\ndata: x"
    story = server.chat(script(bash(r"printf 'caf\xe9 \xff\x00 end'"), {"text": odd}, text=odd))
    assert story.prose == odd and story.results[0].startswith("caf\ufffd") and story.results[0].endswith("end")


def test_httpx_on_its_default_timeout_outlasts_a_slow_tool(lab, start):
    server, text = start(patch={"service.KEEP_ALIVE_SECONDS": 0.05}), ""
    with httpx.Client(trust_env=False) as client:
        assert client.timeout.read > service.KEEP_ALIVE_SECONDS
        with client.stream("POST", f"{server.url}/chat", json={"message": script(gate(".go"))}) as response:
            for piece in response.iter_text():
                text += piece
                if text.partition("tool_use_start")[2].count("\n\n: ping") >= 2:
                    (lab.workspace / ".go").touch()
    assert (lab.workspace / ".go").exists() and '"type": "complete"' in text


def test_refusals_share_one_body_and_never_reach_the_model(server, shared_lab):
    before = shared_lab.model_requests()
    huge = b'{"message": "' + b"x" * (1 << 20) + b'"}'
    assert server.call("POST", "/chat", b"{").refusal() == (400, "bad_json")
    assert server.call("POST", "/chat", {"message": "hi", "\ud800": 1}).refusal() == (422, "invalid")
    assert server.call("POST", "/chat", huge).refusal() == (413, "too_large")
    assert server.call("POST", "/chat", iter([huge])).refusal() == (413, "too_large")
    assert server.call("POST", "/chats", {"message": "hi"}).refusal() == (404, "not_found")
    assert server.call("POST", "/files/a", b"x").refusal() == (405, "bad_method")
    wrong = server.call("GET", "/chat")
    assert (wrong.refusal(), wrong.headers["allow"]) == ((405, "bad_method"), "POST")
    assert shared_lab.model_requests() == before


@pytest.mark.extended
def test_a_missing_workspace_is_reported_until_it_is_back(lab, start):
    away = lab.workspace.rename(lab.root / "away")
    server = start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1)
    message = f"Working directory does not exist: {lab.workspace}"
    assert server.chat("hi").events == [{"type": "error", "code": "workspace_missing", "message": message}]
    assert server.ask("hi", stream=False).finish().refusal() == (503, "workspace_missing")
    assert server.call("GET", "/files").refusal() == (503, "workspace_missing")
    assert (server.call("GET", "/healthz").status, server.health()["problem"]) == (503, message)
    away.rename(lab.workspace)
    assert server.chat(script({"text": "Back."})).prose == "Back." and server.call("GET", "/healthz").status == 200


@pytest.mark.parametrize("mode", ["auto", "approve"])
def test_an_input_that_is_nested_too_deeply_is_refused_and_the_turn_goes_on(server, mode):
    nested = json.loads("[" * 600 + "]" * 600)
    story = server.chat(script(tool("Bash", command="echo ran", extra=nested)), mode=mode)
    assert (story.outcome, story.approval, story.of("tool_result")[0]["is_error"]) == ("complete", None, True)
    assert "nested too deeply" in json.dumps(server.history(story.session_id).events[1])
