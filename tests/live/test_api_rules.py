"""The real engine against the rules of the Messages API."""

from tests.support.api_rules import SCHEMA_FAULT
from tests.support.offline_model import bash, script, tool


def test_thinking_goes_back_signed_and_lone_surrogates_go_back_mended(lab, start):
    odd = "a \ud83d b"
    story = start(ANALYST_WARM_ENGINES=0).chat(script({"thinking": odd, "text": odd, **bash(f"echo {odd}")}, text=odd))
    sent_back = lab.model_requests()[-1]["messages"][1]["content"]
    assert [block["type"] for block in sent_back] == ["thinking", "text", "tool_use"]
    assert story.outcome == "complete" and lab.model.call("GET", "/refusals").json() == []


def test_a_callers_schema_can_break_a_rule(lab, start):
    schema = {"type": "object", "properties": {"net sales": {"type": "number"}}}
    story = start(ANALYST_WARM_ENGINES=0).chat(script(tool("StructuredOutput")), output_schema=schema)
    refusals = lab.model.call("GET", "/refusals").json()
    assert story.ending["type"] == "error" and refusals and all(map(SCHEMA_FAULT.match, refusals))
