"""What the Messages API refuses, as its documentation and public reports have it. Standard library only.

A rule takes a request and yields a message for each fault in it.
"""

import json
import re
from typing import NamedTuple

MAX_BODY_BYTES = 32_000_000
MAX_CACHE_MARKS = 4
MIN_THINKING_TOKENS = 1024
PROPERTY_KEY = "^[a-zA-Z0-9_.-]{1,64}$"
SCHEMA_FAULT = re.compile(r"tools\.\d+\.custom\.input_schema")  # the only fault that the service's client can cause


class Refusal(NamedTuple):
    status: int
    message: str


def refusal_of(body):
    """Return the API's refusal for the first fault in a request body, or None if the body is valid."""
    if len(body) > MAX_BODY_BYTES:
        return Refusal(413, "Request exceeds the maximum size")
    request = json.loads(body)
    return next((Refusal(400, fault) for rule in RULES for fault in rule(request)), None)


def blocks_in(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def placed_blocks(request):
    """Yield the path and the content of each block in the request, including those inside a tool's result."""
    for number, block in enumerate(blocks_in(request.get("system") or [])):
        yield f"system.{number}", block
    for index, message in enumerate(request["messages"]):
        for number, block in enumerate(blocks_in(message["content"])):
            place = f"messages.{index}.content.{number}"
            yield place, block
            if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                yield from ((f"{place}.content.{inner}", part) for inner, part in enumerate(block["content"]))


def placed_schemas(request):
    for number, tool in enumerate(request.get("tools", [])):
        yield f"tools.{number}.custom.input_schema", tool.get("input_schema", {})


def calls_in(messages):
    return [block["id"] for each in messages for block in blocks_in(each["content"]) if block["type"] == "tool_use"]


def results_in(messages):
    blocks = (block for each in messages for block in blocks_in(each["content"]))
    return [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]


def lone_surrogate(request):
    if re.search("[\ud800-\udfff]", json.dumps(request, ensure_ascii=False)):  # parsing has joined every valid pair
        yield "The request body is not valid JSON: a string has an unpaired surrogate"


def first_message_not_the_users(request):
    if not request["messages"] or request["messages"][0]["role"] != "user":
        yield 'messages: first message must use the "user" role'


def last_message_not_the_users(request):
    """Yield a fault unless the user speaks last.

    System messages do not count: newer models accept them after the user's, and the engine sends its notes that way.
    """
    speakers = [message["role"] for message in request["messages"] if message["role"] != "system"]
    if speakers and speakers[-1] != "user":
        yield "messages: the conversation must end with a user message"


def call_without_result(request):
    messages = request["messages"]
    for index, message in enumerate(messages):
        for call in set(calls_in([message])) - set(results_in(messages[index + 1 : index + 2])):
            yield f"messages.{index}: `tool_use` id {call} has no `tool_result` block in the next message"


def result_without_call(request):
    messages = request["messages"]
    for index, message in enumerate(messages):
        for result in set(results_in([message])) - set(calls_in(messages[:index][-1:])):
            yield f"messages.{index}: `tool_result` for {result} has no `tool_use` block in the previous message"


def repeated_id(request):
    for kind, ids in (("tool_use", calls_in(request["messages"])), ("tool_result", results_in(request["messages"]))):
        if len(ids) != len(set(ids)):
            yield f"messages: `{kind}` ids must be unique"


def empty_text(request):
    for place, block in placed_blocks(request):
        if block["type"] == "text" and not block["text"]:
            yield f"{place}: text content blocks must be non-empty"


def unsigned_thinking(request):
    for place, block in placed_blocks(request):
        if block["type"] == "thinking" and not block.get("signature"):
            yield f"{place}: Invalid `signature` in `thinking` block"


def too_many_cache_marks(request):
    parts = [*request.get("tools", []), *(block for _, block in placed_blocks(request))]
    marks = sum(bool(part.get("cache_control")) for part in parts)
    if marks > MAX_CACHE_MARKS:
        yield f"A maximum of {MAX_CACHE_MARKS} blocks with cache_control may be provided. Found {marks}."


def thinking_budget_out_of_range(request):
    budget = request.get("thinking", {}).get("budget_tokens")
    if budget is not None and not MIN_THINKING_TOKENS <= budget < request["max_tokens"]:
        yield f"thinking.budget_tokens: must be at least {MIN_THINKING_TOKENS} and less than `max_tokens`"


def odd_property_key(request):
    for place, schema in placed_schemas(request):
        if not all(re.fullmatch(PROPERTY_KEY, key) for key in schema.get("properties", {})):
            yield f"{place}.properties: Property keys should match pattern '{PROPERTY_KEY}'"


def combinator_at_the_top(request):
    for place, schema in placed_schemas(request):
        for keyword in ("anyOf", "allOf", "oneOf"):
            if keyword in schema:
                yield f"{place}: input_schema does not support {keyword} at the top level"


RULES = (
    lone_surrogate,
    first_message_not_the_users,
    last_message_not_the_users,
    call_without_result,
    result_without_call,
    repeated_id,
    empty_text,
    unsigned_thinking,
    too_many_cache_marks,
    thinking_budget_out_of_range,
    odd_property_key,
    combinator_at_the_top,
)
