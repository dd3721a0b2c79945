"""The offline model refuses what the Messages API does, and streams what the API would."""

import json

import pytest

from tests.support import api_rules
from tests.support.client import Client
from tests.support.offline import offline_model
from tests.support.offline_model import script, tool

pytestmark = pytest.mark.extended

MARKED = {"cache_control": {"type": "ephemeral"}}
NOTE = {"role": "system", "content": "Be brief."}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "AA=="}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"command": "echo 🌱"}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": ""}


def text(words="Hello."):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": blocks or "Hello."}


def assistant(*blocks):
    return {"role": "assistant", "content": blocks}


def request(*messages, **fields):
    return {"model": "any", "max_tokens": 2000, "messages": messages or [user()], **fields}


def with_schema(**schema):
    return request(tools=[{"name": "First", "input_schema": {}}, {"name": "Second", "input_schema": schema}])


def with_budget(tokens):
    return request(thinking={"type": "enabled", "budget_tokens": tokens})


def with_marks(in_messages):
    return request(user(*[text() | MARKED] * in_messages), system=[text() | MARKED], tools=[{"name": "A"} | MARKED])


SOUND = [
    request(user(), assistant(THOUGHT, text(), CALL), user(RESULT, text()), system="Be brief."),
    request(user(text(r"The escape \ud83d, spelt out."))),
    request(user(), NOTE),
    with_marks(2),
    with_budget(1024),
    with_budget(1999),
    request(thinking={"type": "adaptive"}),
    with_schema(properties={"a.B-9_" + "x" * 58: {"anyOf": [{"properties": {"net sales": {}}}]}}),
]
BROKEN = [
    (api_rules.lone_surrogate, request(user(text("\ud83d")))),
    (api_rules.lone_surrogate, request(user(), assistant(CALL | {"input": {"\udc00": 1}}), user(RESULT))),
    (api_rules.first_message_not_the_users, request(assistant(text()), user())),
    (api_rules.first_message_not_the_users, request(messages=[])),
    (api_rules.last_message_not_the_users, request(user(), assistant(text()))),
    (api_rules.last_message_not_the_users, request(user(), assistant(text()), NOTE)),
    (api_rules.call_without_result, request(user(), assistant(CALL), user())),
    (api_rules.call_without_result, request(user(), assistant(CALL, CALL | {"id": "toolu_2"}), user(RESULT))),
    (api_rules.result_without_call, request(user(RESULT))),
    (api_rules.result_without_call, request(user(), assistant(text()), user(RESULT))),
    (api_rules.repeated_id, request(user(), *[assistant(CALL), user(RESULT)] * 2)),
    (api_rules.repeated_id, request(user(), assistant(CALL), user(RESULT, RESULT))),
    (api_rules.empty_text, request(user(text("")))),
    (api_rules.empty_text, request(system=[text("")])),
    (api_rules.empty_text, request(user(), assistant(CALL), user(RESULT | {"content": [text("")]}))),
    (api_rules.unsigned_thinking, request(user(), assistant(THOUGHT | {"signature": ""}, text()), user())),
    (api_rules.too_many_cache_marks, with_marks(3)),
    (api_rules.thinking_budget_out_of_range, with_budget(1023)),
    (api_rules.thinking_budget_out_of_range, with_budget(2000)),
    *((api_rules.odd_property_key, with_schema(properties={key: {}})) for key in ("a b", "é", "", "a\n", "x" * 65)),
    *((api_rules.combinator_at_the_top, with_schema(**{keyword: [{}]})) for keyword in ("anyOf", "allOf", "oneOf")),
]


@pytest.fixture
def model():
    with offline_model() as port:
        yield Client(port)


def streamed(model, step, **fields):
    answer = model.call("POST", "/v1/messages", request(user(text(script(step))), stream=True, **fields))
    events = [json.loads(line[6:]) for line in answer.body.splitlines() if line.startswith(b"data: ")]
    return [event["delta"] for event in events if event["type"] == "content_block_delta"]


@pytest.mark.parametrize("sound", SOUND)
def test_a_sound_request_passes(sound):
    assert api_rules.refusal_of(json.dumps(sound).encode()) is None


@pytest.mark.parametrize(("rule", "broken"), BROKEN)
def test_a_fault_breaks_its_own_rule_alone(rule, broken):
    body = json.dumps(broken).encode()
    assert [each for each in api_rules.RULES if any(each(json.loads(body)))] == [rule]
    refusal = api_rules.refusal_of(body)
    assert refusal.status == 400
    assert bool(api_rules.SCHEMA_FAULT.match(refusal.message)) == ("Second" in body.decode())


def test_every_rule_has_a_fault_above():
    assert {rule for rule, _ in BROKEN} == set(api_rules.RULES)


def test_the_model_answers_with_its_refusals_and_keeps_them(model):
    largest = json.dumps(request()).ljust(api_rules.MAX_BODY_BYTES)
    assert model.call("POST", "/v1/messages", largest).status == 200
    assert model.call("POST", "/v1/messages", request(user(text(script({"status": 400}))))).status == 400
    assert model.call("GET", "/refusals").json() == []
    answers = [model.call("POST", "/v1/messages", body) for body in (with_schema(oneOf=[]), largest + " ")]
    errors = [answer.json()["error"] for answer in answers]
    assert [answer.status for answer in answers] == [400, 413]
    assert [error["type"] for error in errors] == ["invalid_request_error", "request_too_large"]
    assert errors[0]["message"].startswith("tools.1.custom.input_schema: ")
    assert model.call("GET", "/refusals").json() == [error["message"] for error in errors]


def test_thinking_ends_with_its_signature(model):
    *_, last = streamed(model, {"thinking": "Hm."}, thinking={"type": "adaptive"})
    assert last["type"] == "signature_delta" and last["signature"]


def test_a_tools_input_is_filled_and_comes_in_pieces(model):
    deltas = streamed(model, tool("Write", content="ab") | {"fill": 3, "piece": 8})
    assert [delta["partial_json"] for delta in deltas] == ['{"conten', 't": "aba', 'bab"}']
