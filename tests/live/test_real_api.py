"""Where the real API differs from a simple script. The offline model imitates each case from the documentation."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.manual import program
from tests.support.offline_model import CALL_COST, SPEND_LIMIT, TOO_LONG, USAGE, bash, script, tool

LOGIN_LIMIT = {
    "anthropic-ratelimit-unified-status": "rejected",
    "anthropic-ratelimit-unified-reset": "4102444800",
    "anthropic-ratelimit-unified-representative-claim": "five_hour",
}


def assert_incurable(story, code, words):
    advice = story.ending["message"]
    assert (story.outcome, story.of("retry")) == (code, []) and words in advice
    assert not any(vain in advice.lower() for vain in ("minute", "rephrase", "try again"))


def test_a_spend_limit_is_named_at_once_and_not_held_against_a_later_rush(server):
    limited = server.chat(script(SPEND_LIMIT))
    assert_incurable(limited, "model_error", "spend limit")
    rushed = server.chat(script({"text": "Fine.", "tries": [{"status": 429}]}), session_id=limited.session_id)
    assert rushed.prose == "Fine."


@pytest.mark.extended
def test_a_logins_limit(start):
    server = start(ANTHROPIC_API_KEY=None, CLAUDE_CODE_OAUTH_TOKEN="offline-dummy-login")
    assert_incurable(server.chat(script({"status": 429, "headers": LOGIN_LIMIT})), "model_error", "until 2100-01-01")


@pytest.mark.extended
def test_an_untrusted_certificate(lab, start):
    make = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*make, "-keyout", "key", "-out", "cert"], cwd=lab.root, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(lab.root / "cert", lab.root / "key")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as gateway:
        gateway.socket = context.wrap_socket(gateway.socket, server_side=True)
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        story = start(ANTHROPIC_BASE_URL=f"https://127.0.0.1:{gateway.server_port}").chat("hi")
        gateway.shutdown()
    assert_incurable(story, "model_error", "NODE_EXTRA_CA_CERTS")


@pytest.mark.extended
@pytest.mark.parametrize("credentials", [{}, {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}])
def test_bedrock_gets_a_mapped_name_and_its_refusal_is_about_cloud_credentials(lab, start, credentials):
    on_loopback = dict.fromkeys(("ANTHROPIC_BEDROCK_BASE_URL", "AWS_ENDPOINT_URL"), lab.model.url)
    bedrock = {"CLAUDE_CODE_USE_BEDROCK": 1, "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    server = start(**bedrock, **on_loopback, **credentials)
    assert_incurable(server.chat("hi"), "model_auth", "cloud credentials")
    names = {request["model"] for request in lab.model_requests() if request["max_tokens"] > 1}  # not its probes
    assert names == ({"us.anthropic.claude-haiku-4-5-20251001-v1:0"} if credentials else set())


@pytest.mark.extended
def test_no_other_model_answers_after_a_refusal(lab, start):
    server = start(ANALYST_MODEL="claude-opus-5-5")
    story = server.chat(script({"text": "Half an answer.", "stop_reason": "refusal"}))
    assert (story.outcome, story.prose) == ("model_error", "Half an answer.") and "declined" in story.ending["message"]
    assert [request["model"] for request in lab.model_requests()] == ["claude-opus-5-5"]


def test_an_answer_before_a_last_tool_call_is_the_reply(server):
    story = server.chat(script({"text": "It is 42.", **bash("true")}, {}))
    assert [event["type"] for event in story.events[-2:]] == ["tool_result", "complete"]
    assert story.ending["reply"] == "It is 42."


def test_compaction_is_told_and_counted_and_history_keeps_all(server):
    session_id, questions = None, [script({"text": "One."}), script({"text": "Two."})]
    for question in questions:
        session_id = server.chat(question, session_id=session_id).session_id
    story = server.chat(last := script({"text": "Three.", "tries": [TOO_LONG]}), session_id=session_id)
    assert [event["type"] for event in story.events] == ["session_start", "compacting", "text_delta", "complete"]
    calls = round(story.ending["total_cost_usd"] / CALL_COST)
    assert calls > 1 and story.ending["usage"]["input_tokens"] == calls * USAGE["input_tokens"]
    history = server.history(session_id)
    assert (history.questions, history.prose) == ([*questions, last], "One.Two.Three.")


@pytest.mark.parametrize("mode", [pytest.param("auto", marks=pytest.mark.extended), "plan"])
@pytest.mark.extended
def test_after_a_compaction_in_mid_turn_the_model_is_told_its_folder_and_mode_again(server, shared_lab, mode):
    look = tool("Glob", pattern="none")
    story = server.chat(script(look, look, {"text": "Late.", "tries": [TOO_LONG]}), mode=mode)
    told = json.dumps(shared_lab.last_model_request()["messages"])
    assert story.of("compacting") and "#script" not in told
    assert f"Your folder is out/{story.session_id}/" in told
    assert ("change nothing" in told) == (mode == "plan")


@pytest.mark.parametrize("silence", [{}, {"text": " \n"}, {"thinking": "Hm."}])
def test_a_model_that_says_nothing_has_not_answered(server, silence):
    story = server.chat(script(silence))
    assert story.outcome == "no_answer" and story.ending["total_cost_usd"] > 0


@pytest.mark.parametrize(("mode", "outcome"), [("auto", "complete"), ("plan", "no_answer")])
def test_a_call_with_no_words_can_be_the_whole_job_but_not_a_plan(server, mode, outcome):
    assert server.chat(script(tool("Glob", pattern="none"), {}), mode=mode).outcome == outcome


@pytest.mark.extended
def test_a_refused_foundry_key_is_given_its_own_cure(lab, start):
    foundry = {"CLAUDE_CODE_USE_FOUNDRY": 1, "ANTHROPIC_FOUNDRY_BASE_URL": lab.model.url}
    server = start(**foundry, ANTHROPIC_FOUNDRY_API_KEY="offline-dummy-key", ANTHROPIC_API_KEY=None)
    assert_incurable(server.chat(script({"status": 401})), "model_auth", "ANTHROPIC_FOUNDRY_API_KEY")
