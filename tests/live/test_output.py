"""Answers that fit a schema, and a budget for one turn."""

import json
from datetime import date
from decimal import Decimal
from enum import StrEnum
from typing import Literal

import pytest
from pydantic import BaseModel, Field  # the SDK brings it

from tests.support.api_rules import SCHEMA_FAULT
from tests.support.offline import PROJECT
from tests.support.offline_model import CALL_COST, bash, script, tool

TOTAL = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


class Region(StrEnum):
    NORTH = "North"


class Shop(BaseModel):
    name: str = Field(min_length=1, description="Café ☕", examples=["Millpond"])
    region: Region
    opened: date | None = None
    revenue: Decimal = Field(gt=0)


class Ranking(BaseModel):
    shops: list[Shop]
    by_month: dict[str, float] = {}
    unit: Literal["EUR"]


class Tree(BaseModel):
    children: list["Tree"]


class Pair(BaseModel):
    both: tuple[str, int]


WRITTEN = json.loads((PROJECT / "tests/fixtures/schemas.json").read_text()) | {
    "pydantic": {
        "schema": Ranking.model_json_schema(),
        "output": {"shops": [{"name": "é", "region": "North", "revenue": "1.5"}], "unit": "EUR"},
    },
    "pydantic, recursive": {"schema": Tree.model_json_schema(), "output": {"children": [{"children": []}]}},
}


def answer(**output):
    return {"tools": [["StructuredOutput", output]]}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "pydantic" else pytest.mark.extended) for name in WRITTEN]
)
def test_a_schema_as_its_library_writes_it(server, name):
    schema, output = WRITTEN[name]["schema"], WRITTEN[name]["output"]
    story = server.chat(script(answer(wrong=1), answer(**output)), output_schema=schema)
    assert [event["type"] for event in story.events] == ["session_start", "complete"]
    history = server.history(story.session_id)
    assert story.ending["output"] == json.loads(story.ending["reply"]) == json.loads(history.prose) == output
    assert not history.of("tool_use_start")


def test_a_schema_lasts_one_turn_and_goes_with_an_approval(server):
    session_id = server.chat(script()).session_id
    steps = bash("true"), {"text": "Four.", **answer(total=4)}
    asked = server.chat(script(*steps), output_schema=TOTAL, session_id=session_id, mode="approve")
    ending = server.yes(asked, output_schema=TOTAL).story().ending
    assert (ending["output"], ending["reply"]) == ({"total": 4}, "Four.")
    assert "output" not in server.chat(script(), session_id=session_id).ending


@pytest.mark.parametrize("steps", [[{"text": "No."}], [answer(total="many")] * 9])
def test_an_answer_that_never_fits(server, steps):
    story = server.chat(script(*steps), output_schema=TOTAL)
    assert story.outcome == "bad_output" and story.ending["total_cost_usd"] > 0


def test_a_bad_schema_costs_nothing_and_leaves_the_server_healthy(server, shared_lab):
    before = shared_lab.model_requests()
    refused = server.ask("hi", output_schema=Pair.model_json_schema(), stream=False).finish()
    assert refused.refusal() == (422, "bad_schema") and "prefixItems" in refused.json()["message"]
    assert server.health()["problem"] is None and shared_lab.model_requests() == before
    assert server.chat("hi", output_schema=TOTAL | {"required": 1}).outcome == "bad_schema"


def test_a_request_lowers_the_budget_for_its_own_turn(server):
    steps = script(*[tool("Glob", pattern="none")] * 4)
    session_id = server.chat(steps).session_id
    story = server.chat(steps, session_id=session_id, max_budget_usd=1.5 * CALL_COST)
    assert (story.outcome, story.ending["total_cost_usd"]) == ("max_budget", 2 * CALL_COST)
    assert server.chat(steps, session_id=session_id).outcome == "complete"
    assert server.ask("hi", max_budget_usd=2.01).finish().refusal() == (422, "invalid")


LARGE = 1234567890123456789
IDS = {"type": "object", "properties": {"id": {"type": "integer"}, "ids": {"type": "array"}}}


@pytest.mark.parametrize("piece", [None, 7])
@pytest.mark.extended
def test_large_integers_are_exact(server, piece):
    output = {"id": LARGE, "ids": [{"of": -(2**53) - 1}, 10**21 + 1, 0.5, 1e300, str(LARGE)]}
    steps = answer(id="wrong", ids=[LARGE + 1]), answer(**output) | {"piece": piece}
    story = server.chat(script(*steps), output_schema=IDS)
    assert story.ending["output"] == json.loads(story.ending["reply"]) == output
    assert server.history(story.session_id).endings == [story.ending]


def test_a_large_integer_that_the_engine_mends_from_a_string_is_never_rounded(server):
    story = server.chat(script(answer(id=str(LARGE)), answer(id=LARGE)), output_schema=IDS)
    assert story.ending["output"] == {"id": LARGE}


@pytest.mark.parametrize(("number", "outcome"), [(LARGE, "bad_output"), (2**53 - 1, "complete")])
def test_an_answer_that_was_not_streamed_is_refused_only_if_it_lost_digits(server, number, outcome):
    story = server.chat(script(answer(id=number) | {"tries": [{"break": 0}]}), output_schema=IDS)
    assert story.outcome == outcome
    assert story.ending.get("output") == ({"id": number} if outcome == "complete" else None)


def test_a_schema_that_the_api_refuses_is_named_with_the_reason(server, shared_lab):
    schema = {"type": "object", "properties": {"Total sales": {"type": "number"}}}
    refused = server.ask(script(), output_schema=schema, stream=False).finish()
    assert (refused.status, refused.json()["code"]) == (424, "bad_schema")
    assert "pattern" in refused.json()["message"]
    assert SCHEMA_FAULT.match(shared_lab.model.call("GET", "/refusals").json()[-1])


@pytest.mark.parametrize(
    ("step", "fields", "outcome"),
    [
        ({"text": "Paid for."}, {}, "complete"),
        ({"text": " "}, {}, "max_budget"),
        ({"text": "Half ", "stop_reason": "max_tokens"}, {}, "max_budget"),
        ({"text": "Let me look.", **bash("true")}, {}, "max_budget"),
        ({"text": "Four.", **answer(total=4)}, {"output_schema": TOTAL}, "max_budget"),
    ],
)
@pytest.mark.extended
def test_the_call_that_passes_the_budget_counts_only_if_it_finishes_a_prose_answer(server, step, fields, outcome):
    story = server.chat(script(step), max_budget_usd=CALL_COST / 2, **fields)
    assert (story.outcome, story.ending["total_cost_usd"]) == (outcome, CALL_COST)


@pytest.mark.extended
def test_restored_digits_never_break_the_schema(server):
    schema = {"type": "object", "properties": {"id": {"type": "integer", "maximum": 2**53}}}
    assert server.chat(script(answer(id=2**53 + 1)), output_schema=schema).outcome == "bad_output"
