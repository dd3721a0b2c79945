"""Model API failures: the step that causes each, the engine's recorded messages, and the error for the client."""

import json
from typing import NamedTuple

from tests.support.messages import api_error, api_retry
from tests.support.offline_model import TOO_LONG

RETRIES = 2


class ApiError(NamedTuple):
    step: dict
    recorded: list
    code: str
    advice: str

    def check(self, story):
        advice, is_passing = story.ending["message"], self.code == "model_unavailable"
        assert (story.outcome, story.prose) == (self.code, "")
        assert self.advice in advice
        assert [event["attempt"] for event in story.of("retry")] == ([1, 2] if is_passing else [])
        assert is_passing or not any(vain in advice.lower() for vain in ("minute", "rephrase", "try again"))
        assert "127.0.0.1" not in json.dumps(story.events)


USAGE_LIMIT = "You have reached your specified workspace API usage limits."
API_ERRORS = {
    "bad request": ApiError(
        {"status": 400},
        api_error(400, "unknown", "API Error: 400 scripted failure"),
        "model_error",
        "log",
    ),
    "wrong key": ApiError(
        {"status": 401},
        [api_retry(401, kind="authentication_failed")] * RETRIES,
        "model_auth",
        "ANTHROPIC_API_KEY",
    ),
    "forbidden": ApiError(
        {"status": 403},
        api_error(403, "authentication_failed", "API Error: 403 scripted failure"),
        "model_auth",
        "ANTHROPIC_API_KEY",
    ),
    "no such model": ApiError(
        {"status": 404},
        api_error(404, "model_not_found", "There's an issue with the selected model (claude-haiku-4-5)."),
        "model_error",
        "ANALYST_MODEL",
    ),
    "rush": ApiError(
        {"status": 429},
        [api_retry(429, kind="rate_limit")] * RETRIES
        + api_error(429, "rate_limit", "API Error: Request rejected (429) · scripted failure"),
        "model_unavailable",
        "Try again",
    ),
    "overloaded": ApiError(
        {"status": 529},
        [api_retry(529, kind="overloaded")] * RETRIES
        + api_error(529, "server_error", "If it persists, check your inference gateway (127.0.0.1:46293)."),
        "model_unavailable",
        "Try again",
    ),
    "usage limit": ApiError(
        {"status": 400, "says": USAGE_LIMIT},
        api_error(400, "unknown", f"API Error: 400 {USAGE_LIMIT}"),
        "model_error",
        "spend limit",
    ),
    "billing": ApiError(
        {"status": 402},
        api_error(402, "unknown", "API Error: 402 scripted failure"),
        "model_error",
        "billing",
    ),
    "no credit": ApiError(
        {"status": 400, "says": "Your credit balance is too low to access the API."},
        api_error(400, "billing_error", "Credit balance is too low"),
        "model_error",
        "credit",
    ),
    "disabled": ApiError(
        {"status": 400, "says": "This organization has been disabled."},
        api_error(400, "invalid_request", "Your ANTHROPIC_API_KEY belongs to a disabled organization"),
        "model_error",
        "disabled",
    ),
    "too large": ApiError(
        {"status": 413},
        api_error(413, "invalid_request", "Request too large (max 32MB)."),
        "model_error",
        "too large",
    ),
    "too long": ApiError(
        TOO_LONG,
        api_error(400, "invalid_request", "Prompt is too long · the request is ~205000 tokens (limit 200000)"),
        "model_error",
        "too large",
    ),
}
