"""The real engine against the rules of the Messages API."""

from tests.support.offline_model import bash, script


def test_thinking_goes_back_signed_and_lone_surrogates_go_back_mended(server, shared_lab):
    odd, refusals = "a \ud83d b", shared_lab.model.call("GET", "/refusals").json()
    story = server.chat(script({"thinking": odd, "text": odd, **bash(f"echo {odd}")}, text=odd))
    sent_back = shared_lab.last_model_request()["messages"][1]["content"]
    assert [block["type"] for block in sent_back] == ["thinking", "text", "tool_use"]
    assert story.outcome == "complete" and shared_lab.model.call("GET", "/refusals").json() == refusals
