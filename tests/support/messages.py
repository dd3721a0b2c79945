"""SDK messages as the engine sends them, for tests that start no engine."""

from dataclasses import replace

import claude_agent_sdk as sdk

INIT = sdk.SystemMessage("init", {"session_id": "s"})


def streamed(kind, **fields):
    return sdk.StreamEvent("u", "s", {"type": kind, **fields})


def deltas(*words):
    return [streamed("content_block_delta", delta={"type": "text_delta", "text": word}) for word in words]


def said(*blocks, error=None):
    return sdk.AssistantMessage(list(blocks), "model", error=error)


def whole_call(*words):
    confirmation = [said(sdk.TextBlock("".join(words)))] if "".join(words).strip() else []
    return [
        streamed("message_start"),
        *deltas(*words),
        *confirmation,
        streamed("message_delta"),
        streamed("message_stop"),
    ]


def cut_call(*words):
    return [streamed("message_start"), *deltas(*words), streamed("message_stop")]


def api_retry(status=None, delay=500, kind=None):
    return sdk.SystemMessage("api_retry", {"error_status": status, "retry_delay_ms": delay, "error": kind})


def api_error(status, kind, words):
    """Return the last messages of a turn whose model call has failed and will not be retried."""
    return [said(sdk.TextBlock(words), error=kind), replace(result(failed=True), api_error_status=status, result=words)]


def tool_call(content="ok", arguments=None):
    return [said(sdk.ToolUseBlock("t", "Bash", arguments or {})), sdk.UserMessage([sdk.ToolResultBlock("t", content)])]


def result(subtype="success", failed=False, cost=0.25):
    usage = {"output_tokens": 7, "service_tier": "standard"}
    return sdk.ResultMessage(subtype, 1, 1, failed, 1, "s", total_cost_usd=cost, usage=usage, result="at gateway:99")
