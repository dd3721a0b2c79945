"""The only module that speaks to the Claude Agent SDK. docs/development.md has its glossary.

First what does no I/O:

Events                      what a client is sent, and `Failure`
Translation                 the engine's messages into events
Output                      the `output` of a turn that has a schema, with its integers exact
Naming a failure            the engine's and the API's errors into codes and advice

Then running a turn:

Approvals                   the life of one, and why a yes runs a call only once
Checks on a tool call       `CallGuard`, in every mode
A job                       what a turn asks of an engine
What follows a question     the reminders, and how a conversation is told of a change once
The pool                    where a turn comes in: `Pool.run` finds it an engine
One engine                  `Engine.ask` sends the question and reads the reply
Options                     what an engine is started with
The Query tool              the way from the model to the team's database

Last, files and processes:

Reading transcripts         the engine's file of each conversation
Writing to transcripts      the few times that we do
Rows                        one line of a transcript, checked
An engine's process         its start and its end
Temp folders                where an engine and its commands keep their drafts
Bounds                      what the agent may write and read
The wall                    what holds its commands to those bounds
Outside the wall            keeping what commands write from what has no wall
Plumbing                    the log, and reading files; service.py uses it too
"""

from __future__ import annotations

import asyncio
import bisect
import errno
import fcntl
import hashlib
import io
import json
import logging
import os
import re
import secrets
import shlex
import shutil
import signal
import site
import stat
import subprocess
import sys
import tempfile
import time
import unicodedata
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from fnmatch import fnmatch
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import (
    Any,
    BinaryIO,
    Literal,
    NamedTuple,
    NotRequired,
    TypedDict,
    get_args,
)
from urllib.parse import quote

import claude_agent_sdk as sdk

# --- Events ---
# A new event gets a class here, and a place in `Progress`. `Translation` makes those
# that come from the engine, and service.py the rest; history has only what `parse_row` makes.
# docs/development.md lists where each is written down.

Code = Literal[
    "workspace_missing",
    "model_auth",
    "model_unavailable",
    "model_error",
    "max_steps",
    "max_budget",
    "timeout",
    "engine_failed",
    "shutting_down",
    "stopped",
    "too_large",
    "bad_schema",
    "bad_output",
    "no_answer",
    "disk_full",
    "interrupted",
    # Whoever asked gets these two as an HTTP status. Only other readers of the turn get an event.
    "stale_approval",
    "busy",
    # Whoever asked has gone, so only other readers and the log get this.
    "client_left",
]


class SessionStart(TypedDict):
    """The turn began. Once, first."""

    type: Literal["session_start"]
    session_id: str


class Delta(TypedDict):
    """The next piece of the model's prose, or of its thinking."""

    type: Literal["text_delta", "thinking_delta"]
    text: str


class ToolUseStart(TypedDict):
    """A tool was called."""

    type: Literal["tool_use_start"]
    tool_id: str
    tool_name: str
    tool_input: dict[str, Any]


class ToolResult(TypedDict):
    """A tool came back."""

    type: Literal["tool_result"]
    tool_id: str
    content: str
    is_error: bool
    tail: NotRequired[str]  # the end of what was clipped


class Retry(TypedDict):
    """The model call is tried again, and `discard_text` comes off the end of the prose."""

    type: Literal["retry"]
    attempt: int
    delay_ms: int
    reason: str
    discard_text: str


class Compacting(TypedDict):
    """The engine is summarising a long conversation, so a pause follows."""

    type: Literal["compacting"]


class ArtifactUpdate(TypedDict):
    """A workspace file appeared or changed."""

    type: Literal["artifact_update"]
    path: str
    kind: Literal["image", "markdown", "file"]
    size: int


class ArtifactRemoved(TypedDict):
    """A workspace file that was there is gone."""

    type: Literal["artifact_removed"]
    path: str


class Approval(TypedDict):
    """A call that waits for a person. Its input is not clipped, so that they can read it all."""

    approval_id: str
    tool_id: str
    tool_name: str
    tool_input: dict[str, Any]


class ApprovalRequest(Approval):
    """The turn ends on that call, which has not run."""

    type: Literal["approval_request"]


class PlanProposed(TypedDict):
    """The reply of a turn that was asked to plan."""

    type: Literal["plan_proposed"]
    plan_id: str
    markdown: str


class Complete(TypedDict):
    """The ending of a turn that succeeded. The figures are this turn's alone."""

    type: Literal["complete"]
    session_id: str
    reply: str
    files: list[str]
    usage: dict[str, int]
    total_cost_usd: float
    duration_ms: int
    approval: NotRequired[Approval]
    output: NotRequired[dict[str, Any]]


class Error(TypedDict):
    """The ending of a turn that failed. It has a `session_id` if the turn had begun."""

    type: Literal["error"]
    code: Code
    message: str
    session_id: NotRequired[str]
    files: NotRequired[list[str]]
    total_cost_usd: NotRequired[float]


class UserMessage(TypedDict):
    """A question as it was sent. Only history has these."""

    type: Literal["user_message"]
    text: str


Progress = (
    SessionStart | Delta | ToolUseStart | ToolResult | Retry | Compacting
    | ArtifactUpdate | ArtifactRemoved | ApprovalRequest | PlanProposed
)  # fmt: skip
Ending = Complete | Error
Mode = Literal["auto", "approve", "plan"]


class Failure(Exception):
    """Why a turn failed."""

    def __init__(self, code: Code, message: str | None = None, detail: str | None = None) -> None:
        self.code = code
        self.message = message or ADVICE[code]  # for the client
        self.detail = detail  # for the log only, since it may name the model gateway

    def event(
        self, session_id: str | None, files: list[str] | None = None, cost: float | None = None
    ) -> Error:
        error = Error(type="error", code=self.code, message=self.message)
        if session_id:
            error["session_id"] = session_id
        if files is not None:
            error["files"] = files
        if cost is not None:
            error["total_cost_usd"] = cost
        return error

    @classmethod
    def cannot_store(cls, cause: str) -> Failure:
        """Before a turn has cost anything."""
        return cls("disk_full", f"{ADVICE['disk_full']} ({cause})")

    @classmethod
    def not_stored(cls) -> Failure:
        """After it has run."""
        return cls("disk_full", NOT_STORED)


# --- Translation ---

CLIP_CHARS = 2000
TAIL_CHARS = 500
MAX_NESTING = 200  # of a tool's input; much deeper, and Python could not write it as JSON
RETRY_PATIENCE_MS = 55_000  # all the waits for one step
RETRY_REASONS = {
    None: "The connection to the model failed.",
    429: "The model API is rate-limiting requests.",
    529: "The model is overloaded.",
}
# Our name for each count of tokens, and its name in the engine's totals.
USAGE_COUNTS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_creation_input_tokens": "cacheCreationInputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
}


class Translation:
    """One turn: SDK messages go in, events come out, and `ending` sums it up. It does no I/O."""

    def __init__(self) -> None:
        self.session_id: str | None = None  # known once the turn has begun
        self.decided = False  # the engine's part is over, and no later message changes its result
        self.failure: Failure | None = None
        self.approval: Approval | None = None
        self.output: dict[str, Any] | None = None
        self.last_message_id: str | None = None
        self.schema: dict[str, Any] = {}  # which the output is to fit
        self.bill = Bill()
        self.made_a_call = False
        self.awaits_a_tool = False
        self._prose = Prose()
        self._retries = Retries()
        self._signs = FailureSigns()
        self._output_calls = OutputCalls()
        self._compacting = False

    def feed(self, message: sdk.Message) -> list[Progress]:
        match message:
            case sdk.ResultMessage():
                self._settle(message)
            case _ if self.decided:
                pass  # such as the tool refusal that a stopped engine makes up
            case sdk.SystemMessage(subtype="init") if not self.has_begun:
                return [self._begin(message.data["session_id"])]
            case sdk.UserMessage() if not self.has_begun:
                pass  # it closes an earlier turn's call that had a no
            case sdk.StreamEvent():
                self._output_calls.note_streamed(message.event)
                return self._streamed(message.event)
            case sdk.AssistantMessage(error=str(kind)):
                self._signs.error_kind = kind  # its text is the engine's, not the model's prose
            case sdk.AssistantMessage(content=[_, *_]):
                self.last_message_id = message.uuid
                return [event for block in message.content for event in self._finished(block)]
            case sdk.UserMessage(content=list(blocks)):
                return [event for block in blocks for event in self._returned(block)]
            case sdk.SystemMessage(subtype="api_retry"):
                return self._retrying(message.data)
            case sdk.SystemMessage(subtype="status"):
                return self._status(message.data.get("status"))
            case sdk.SystemMessage(subtype="model_refusal_no_fallback"):
                self._signs.advice = DECLINED
            case sdk.RateLimitEvent(rate_limit_info=limit):
                self._signs.advice = login_limit(limit)
        return []

    def feed_stopped(self, message: sdk.Message) -> list[Progress]:
        """From an engine that is being stopped, take only that the turn began, and its cost."""
        match message:
            case sdk.ResultMessage():
                self.bill.settle(message)
            case sdk.SystemMessage(subtype="init"):
                return self.feed(message)
        return []

    def take_up(self, session_id: str, call: Approval) -> list[Progress]:
        """Begin with an approved call, whose result the engine sends with no start before it."""
        self.made_a_call = True
        start = tool_use_start(call["tool_id"], call["tool_name"], clip(call["tool_input"]))
        return [self._begin(session_id), start]

    def diagnose(self, api_error: str) -> None:
        """Give up at once on an error that the engine is about to retry in vain."""
        if advice := incurable(api_error):
            self._decide(Failure("model_error", advice, clip(api_error)))

    def ending(self, files: list[str], duration_ms: int) -> Ending:
        cost = self.bill.cost
        if self.failure or not self.session_id or cost is None:
            return self.error(self.failure or Failure("engine_failed"), files)
        complete = Complete(
            type="complete",
            session_id=self.session_id,
            reply=self.reply,
            files=files,
            usage=self.bill.usage,
            total_cost_usd=cost,
            duration_ms=duration_ms,
        )
        if self.approval:
            complete["approval"] = self.approval
        elif self.output is not None:
            complete["output"] = self.output
            complete["reply"] = complete["reply"] or json.dumps(self.output, ensure_ascii=False)
        return complete

    def error(self, failure: Failure, files: list[str]) -> Error:
        return failure.event(self.session_id, files if self.has_begun else None, self.bill.cost)

    @property
    def has_begun(self) -> bool:
        """Whether it has had its `session_start`."""
        return self.session_id is not None

    @property
    def reply(self) -> str:
        return self._prose.reply()

    def _begin(self, session_id: str) -> SessionStart:
        self.session_id = session_id
        return SessionStart(type="session_start", session_id=session_id)

    def _decide(self, failure: Failure | None) -> None:
        if not self.decided:
            self.decided = True
            self.failure = failure

    def _streamed(self, event: dict[str, Any]) -> list[Progress]:
        """A piece of a model call, as the API sent it."""
        match event:
            case {"delta": {"type": "text_delta", "text": text}} if text:
                return [self._prose.add(text)]
            case {"delta": {"type": "thinking_delta", "thinking": text}} if text:
                return [Delta(type="thinking_delta", text=text)]
            case {"type": "message_start"}:
                # If the last call never finished, this is a retry that the engine did not announce.
                events: list[Progress] = [self._retry()] if self._retries.call_state else []
                self._retries.call_state = "streaming"
                return events
            case {"type": "message_delta"}:  # only a call that finishes has one
                self._retries.call_state = None
                self._prose.confirm()
            case {"type": "message_stop"} if self._retries.call_state:
                self._retries.call_state = "cut"
        return []

    def _finished(self, block: sdk.ContentBlock) -> list[Progress]:
        """A block of the model's that the engine has kept."""
        events: list[Progress] = []
        if self._retries.call_state == "cut":  # so this block comes from another try
            events.append(self._retry())
        match block:
            case sdk.TextBlock(text=text):
                # After some errors the engine asks again without streaming, so no delta had this.
                if text and not self._prose.has_unconfirmed():
                    events.append(self._prose.add(text))
                self._prose.confirm()
            case sdk.ToolUseBlock() if block.name == OUTPUT_TOOL:
                self._output_calls.note_call(block.id)
            case sdk.ToolUseBlock():
                self.made_a_call = True
                self.awaits_a_tool = True
                events.append(tool_use_start(block.id, block.name, clip(block.input)))
        return events

    def _returned(self, block: sdk.ContentBlock) -> list[Progress]:
        """A block that goes to the model: a tool's result, or a note of the engine's."""
        if not isinstance(block, sdk.ToolResultBlock):
            return []
        if self._output_calls.has_call(block.tool_use_id):
            if not block.is_error:
                self._output_calls.note_accepted(block.tool_use_id)
            return []
        self.awaits_a_tool = False
        self._prose.next_step()
        self._retries.next_step()
        return [tool_result(block.tool_use_id, block.content, block.is_error)]

    def _retrying(self, notice: dict[str, Any]) -> list[Progress]:
        status = notice.get("error_status")
        delay_ms = round(notice.get("retry_delay_ms", 0))
        if failure := self._retries.reason_to_give_up(status, notice.get("error"), delay_ms):
            self._decide(failure)
        elif not refuses_credentials(status, notice.get("error")):
            return [self._retry(status, delay_ms)]
        return []

    def _retry(self, status: int | None = None, delay_ms: int = 0) -> Retry:
        return Retry(
            type="retry",
            attempt=self._retries.next_attempt(),
            delay_ms=delay_ms,
            reason=RETRY_REASONS.get(status, f"The model API answered with status {status}."),
            discard_text=self._prose.take_back(),
        )

    def _status(self, status: str | None) -> list[Progress]:
        was_compacting = self._compacting
        self._compacting = status == "compacting"
        return [Compacting(type="compacting")] if self._compacting and not was_compacting else []

    def _settle(self, result: sdk.ResultMessage) -> None:
        self.bill.settle(result)
        if self.decided:
            return
        if call := result.deferred_tool_use:
            self.approval = approval_of(call.id, call.name, call.input)
        # The subtype is no guide: it is "success" even when the model call failed.
        if result.is_error and not self._replied_as_it_passed_the_budget(result):
            return self._decide(self._signs.blame(result, has_schema=bool(self.schema)))
        try:
            self.output = self._output_calls.made_exact(result.structured_output, self.schema)
        except DigitsLost:
            return self._decide(Failure("bad_output", DIGITS_LOST))
        self._decide(None)

    def _replied_as_it_passed_the_budget(self, result: sdk.ResultMessage) -> bool:
        """The engine calls that a failure, but the prose is whole and has been paid for."""
        return (
            LIMITS.get(result.subtype) == "max_budget"
            and result.stop_reason == "end_turn"
            and self._prose.step_has_text()
            and not self.awaits_a_tool
            and not self.schema
        )


class Prose:
    """The model's text. The engine's own `result` has only the last block of a long reply."""

    def __init__(self) -> None:
        self._unconfirmed = io.StringIO()  # sent to the client, but a retry may yet take it back
        self._this_step = io.StringIO()  # confirmed since the last tool result
        self._earlier_step = ""  # the last prose before that

    def add(self, text: str) -> Delta:
        self._unconfirmed.write(text)
        return Delta(type="text_delta", text=text)

    def has_unconfirmed(self) -> bool:
        return self._unconfirmed.tell() > 0

    def take_back(self) -> str:
        text = self._unconfirmed.getvalue()
        self._unconfirmed = io.StringIO()
        return text

    def confirm(self) -> None:
        self._this_step.write(self._unconfirmed.getvalue())
        self._unconfirmed = io.StringIO()

    def next_step(self) -> None:
        self._earlier_step = self.reply()
        self._this_step = io.StringIO()

    def step_has_text(self) -> bool:
        return bool(self._this_step.getvalue().strip())

    def reply(self) -> str:
        return self._this_step.getvalue() if self.step_has_text() else self._earlier_step


class Retries:
    """The tries at one step's model call."""

    def __init__(self) -> None:
        self.call_state: Literal["streaming", "cut"] | None = None  # None unless one is unfinished
        self._attempt = 0
        self._waited_ms = 0
        self._credentials_refused = False

    def next_attempt(self) -> int:
        self.call_state = None
        self._attempt += 1
        return self._attempt

    def next_step(self) -> None:
        self._attempt = 0
        self._waited_ms = 0
        self._credentials_refused = False

    def reason_to_give_up(
        self, status: int | None, kind: str | None, delay_ms: int
    ) -> Failure | None:
        self._waited_ms += delay_ms
        detail = f"Gave up on {kind}, status {status}, with a retry due in {delay_ms} ms."
        if refuses_credentials(status, kind):
            # One retry lets a login refresh itself. More would only hide a wrong key.
            if self._credentials_refused:
                return auth_failure(detail)
            self._credentials_refused = True
        elif self._waited_ms > RETRY_PATIENCE_MS:
            return Failure("model_unavailable", detail=detail)
        return None


class Totals(NamedTuple):
    """A conversation's running totals, which are all that the engine reports."""

    cost: float = 0.0
    by_model: Mapping[str, Any] = {}

    def tokens(self, name: str) -> int:
        return sum(usage.get(name, 0) for usage in self.by_model.values())


class Bill:
    """One turn's share of the running totals."""

    def __init__(self) -> None:
        self.totals = Totals()  # those before the turn, until it is settled
        self.cost: float | None = None  # until the engine has given its result
        self.usage = dict.fromkeys(USAGE_COUNTS, 0)

    def settle(self, result: sdk.ResultMessage) -> None:
        if self.cost is not None:
            return
        earlier = self.totals
        self.totals = Totals(result.total_cost_usd or 0.0, result.model_usage or {})
        self.cost = max(0.0, round(self.totals.cost - earlier.cost, 10))
        for name, engine_name in USAGE_COUNTS.items():
            # The result's own count leaves out compaction, which the cost includes.
            growth = self.totals.tokens(engine_name) - earlier.tokens(engine_name)
            self.usage[name] = max((result.usage or {}).get(name) or 0, growth)


def tool_use_start(tool_id: str, name: str, arguments: dict[str, Any]) -> ToolUseStart:
    return ToolUseStart(
        type="tool_use_start", tool_id=tool_id, tool_name=plain_name(name), tool_input=arguments
    )


def tool_result(
    tool_id: str, content: str | list[dict[str, Any]] | None, failed: bool | None
) -> ToolResult:
    if isinstance(content, list):
        content = "\n".join(part.get("text", f"[{part.get('type')}]") for part in content)
    text = content or ""
    event = ToolResult(
        type="tool_result", tool_id=tool_id, content=clip(text), is_error=bool(failed)
    )
    if len(text) > CLIP_CHARS:
        event["tail"] = text[-TAIL_CHARS:]
    return event


def clip(value: Any, levels: int = MAX_NESTING) -> Any:
    """`value` in the same shape, with each long string shortened, down to that many levels."""
    if isinstance(value, str) and len(value) > CLIP_CHARS:
        return f"{value[:CLIP_CHARS]}\n… clipped {len(value) - CLIP_CHARS} chars"
    if isinstance(value, list | dict) and levels == 0:
        return "… clipped: nested too deeply"
    if isinstance(value, list):
        return [clip(item, levels - 1) for item in value]
    if isinstance(value, dict):
        return {key: clip(item, levels - 1) for key, item in value.items()}
    return value


def too_deep(value: object, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, list | dict):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(too_deep(part, levels - 1) for part in parts)


# --- Output ---
# With a schema, the model gives its output by calling OUTPUT_TOOL. The engine validates it and
# mends small slips, but in JavaScript, which rounds large integers. Their digits are only in the
# call as it was streamed.

OUTPUT_TOOL = "StructuredOutput"  # the engine's own, for output that fits a schema
ROUNDED_FROM = 2**53
FLOAT_DIGITS = 15  # a float keeps this many exactly
TEXT_RULES = ("const", "enum", "maxLength", "minLength", "pattern")
NAMED_SCHEMAS = ("$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties")
# A $ref to anything but the top or a whole definition.
REFERENCE_ELSEWHERE = re.compile(r'"\$ref": "(?!#"|#/(\$defs|definitions)/[^/"]+")')
DIGITS_LOST = (
    "The answer has an integer past 2^53, and the engine has rounded it. "
    "Ask again, or make that field a string."
)


class DigitsLost(Exception):
    """They are not to be had, as when the call was not streamed, or may not fit the schema."""


class OutputCalls:
    """One turn's calls of OUTPUT_TOOL, which get no event."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {}  # of each call's JSON, by its id
        self._streaming: dict[int, list[str]] = {}  # the same lists, by their place in a message
        self._accepted: list[str] = []

    def note_streamed(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "message_start"}:
                self._streaming = {}
            case {"content_block": {"name": name, "id": call_id}} if name == OUTPUT_TOOL:
                self._pieces[call_id] = self._streaming[event["index"]] = []
            case {"delta": {"partial_json": piece}, "index": index} if index in self._streaming:
                self._streaming[index].append(piece)

    def note_call(self, call_id: str) -> None:
        self._pieces.setdefault(call_id, [])

    def has_call(self, call_id: str) -> bool:
        return call_id in self._pieces

    def note_accepted(self, call_id: str) -> None:
        self._accepted = self._pieces[call_id]

    def made_exact(self, output: Any, schema: dict[str, Any]) -> Any:
        return with_digits(output, as_written("".join(self._accepted)), OutputPath(schema))


def with_digits(kept: Any, written: Any, path: OutputPath) -> Any:
    """What the engine kept, with each large integer as the model wrote it."""
    if isinstance(written, str) and not isinstance(kept, str):
        written = as_written(written)  # the engine mends "4" to 4
    if isinstance(kept, dict):
        fields = written if isinstance(written, dict) else {}
        return {
            name: with_digits(value, fields.get(name), path.inside(name))
            for name, value in kept.items()
        }
    if isinstance(kept, list):
        items = dict(enumerate(written)) if isinstance(written, list) else {}
        return [with_digits(value, items.get(index), path) for index, value in enumerate(kept)]
    if isinstance(written, int) and is_large(written):
        if path.rounding_may_have_decided(written, as_text=isinstance(kept, str)):
            raise DigitsLost
        return str(written) if isinstance(kept, str) else written
    if is_large(kept) and not is_large(written) and not path.is_a_float(kept):
        raise DigitsLost
    return kept


class OutputPath(NamedTuple):
    """Where a value stands in the output, and so which parts of the schema may apply to it."""

    schema: dict[str, Any]
    names: tuple[str, ...] = ()  # of the fields on the way to it

    def inside(self, name: str) -> OutputPath:
        return OutputPath(self.schema, (*self.names, name))

    def rounding_may_have_decided(self, exact: int, *, as_text: bool) -> bool:
        """The engine validated the rounded number. Its verdict may not hold for the exact one."""
        rounded = float(Decimal(exact))
        for keyword, value in self._rules():
            if keyword == "enum" and isinstance(value, list) and exact in value:
                continue
            if keyword == "multipleOf" and isinstance(value, int | float) and value > 0:
                if exact % Fraction(str(value)) or (rounded / value) % 1:
                    return True
            elif (as_text and keyword in TEXT_RULES) or any(
                each != exact and float(Decimal(each)) == rounded for each in numbers_in(value)
            ):
                return True
        return False

    def is_a_float(self, kept: float) -> bool:
        """With no digits to be had, only this tells 6.022e23 from a long id."""
        types = [str(value) for keyword, value in self._rules() if keyword == "type"]
        allows_floats = "number" in "".join(types) and "integer" not in "".join(types)
        looks_like_an_id = isinstance(kept, int) and len(str(abs(kept)).rstrip("0")) > FLOAT_DIGITS
        return allows_floats and not looks_like_an_id

    def _rules(self) -> Iterator[tuple[str, Any]]:
        """All the schema's keywords but those of other fields, which a $ref can bring back."""
        names = None if REFERENCE_ELSEWHERE.search(json.dumps(self.schema)) else self.names
        return rules_in(self.schema, names)


def rules_in(part: object, names: tuple[str, ...] | None) -> Iterator[tuple[str, Any]]:
    if isinstance(part, list):
        for each in part:
            yield from rules_in(each, names)
    elif isinstance(part, dict):
        for keyword, value in part.items():
            if keyword == "properties" and isinstance(value, dict):
                fields = [value[name] for name in value if names is None or name in names]
                yield from rules_in(fields, names)
            elif keyword in NAMED_SCHEMAS and isinstance(value, dict):
                yield from rules_in(list(value.values()), names)
            elif keyword in ("enum", "const", "type") or not isinstance(value, list | dict):
                yield keyword, value
            else:
                yield from rules_in(value, names)


def numbers_in(value: object) -> Iterator[float]:
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(part)
    elif isinstance(value, int | float):
        yield value


def as_written(text: str) -> Any:
    """None if it is not JSON."""

    def whole_or_float(number: str) -> int | float:
        whole, _, fraction = number.partition(".")
        return int(whole) if set(fraction) == {"0"} else float(number)

    try:
        return json.loads(text, parse_float=whole_or_float)
    except (ValueError, RecursionError):
        return None


def is_large(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) >= ROUNDED_FROM


# --- Naming a failure ---

# Clients get these words. The engine's own can name the model gateway, so they go to the log.
ADVICE: dict[Code, str] = {
    "model_auth": "The model API did not accept the server's credentials. "
    "Give the server a valid ANTHROPIC_API_KEY, and restart it.",
    "model_unavailable": "The model API is overloaded, rate-limited or out of reach. "
    "Try again in a minute.",
    "model_error": "The model API refused the request. The server's log has the API's reason.",
    "max_steps": "The turn used up its steps. "
    "Send a follow-up to go on, or raise ANALYST_MAX_STEPS.",
    "max_budget": "The turn used up its budget. "
    "Send a follow-up to go on, or raise max_budget_usd or ANALYST_MAX_BUDGET_USD.",
    "timeout": "The turn ran out of time. Ask for less at once, or raise ANALYST_TIMEOUT_SECONDS.",
    "engine_failed": "The agent's engine failed. "
    "Try again; if it keeps failing, the server's log has the cause.",
    "shutting_down": "The server is shutting down. Try again when it is back.",
    "stopped": "The turn was stopped. Send a follow-up to go on.",
    "too_large": "The turn's events passed their limit of 64 MB. Ask for less, or for a file.",
    "bad_schema": "The engine cannot use output_schema.",
    "bad_output": "The model gave no answer that fits output_schema. "
    "Loosen the schema, or ask more plainly.",
    "no_answer": "The model gave no answer. Ask again, or in other words.",
    "stale_approval": "That approval is not pending. "
    "GET /sessions/ID shows the one that is, if any.",
    "disk_full": "Conversations cannot be stored. "
    "Free some space where CLAUDE_CONFIG_DIR is, or make it writable.",
    "interrupted": "The server was killed while it ran this turn, which may have been partly "
    "done. Send a follow-up to go on.",
    "busy": "Every slot is taken. Try again shortly, or raise ANALYST_MAX_CONCURRENCY.",
    "client_left": "The client hung up or stopped reading.",
}
# Failures that no retry cures, known by their status, kind or text. The first match wins.
INCURABLE = {
    r"^402|billing_error|credit balance": (
        "The model account is out of credit, or its billing failed. "
        "Add credit or correct the billing details."
    ),
    r"API usage limits|spend.limit": (
        "The model account has reached its spend limit. Raise it at the provider."
    ),
    r"disabled organization|organization (has been|is) disabled": (
        "The key's organisation is disabled. "
        "Give the server another ANTHROPIC_API_KEY, or contact the provider."
    ),
    r"Unable to connect.*certificate": (
        "The server does not trust the model API's certificate. "
        "Name its authority's file in NODE_EXTRA_CA_CERTS, and restart the server."
    ),
    r"model_not_found": (
        "The model API does not offer this model to the server's account. Check ANALYST_MODEL."
    ),
    r"max_output_tokens": (
        "The answer outgrew the model's output limit. Ask for less, or for a file."
    ),
    r"^413|prompt is too long": (
        "The conversation is too large for the model. Start a new one, and put data in files."
    ),
}
NOT_STORED = (
    "This turn was not stored whole: the disk filled while it ran, or the conversation was "
    "deleted. Check the space where CLAUDE_CONFIG_DIR is, and start a new conversation."
)
CLOUD_AUTH = (
    "The server's cloud credentials are missing or expired, or may not use this model. "
    "Check them and their permissions at the cloud provider, and restart the server."
)
FOUNDRY_AUTH = (
    "Microsoft Foundry did not accept the server's credentials. Renew the first of these that it "
    "has, and restart it: ANTHROPIC_FOUNDRY_AUTH_TOKEN, ANTHROPIC_FOUNDRY_API_KEY, Azure sign-in."
)
DECLINED = "The model declined to answer. Rephrase the question, or start a new conversation."
SCHEMA_REFUSED = re.compile(r"tools\.\d+\.(?:custom\.)?input_schema(?P<reason>.*)")
LIMITS: dict[str, Code] = {
    "error_max_turns": "max_steps",
    "error_max_budget_usd": "max_budget",
    "error_max_structured_output_retries": "bad_output",
}


class FailureSigns:
    """What the engine says of a failure ahead of its result, which alone does not explain it."""

    def __init__(self) -> None:
        self.error_kind = ""
        self.advice: str | None = None

    def blame(self, result: sdk.ResultMessage, *, has_schema: bool) -> Failure:
        kind = self.error_kind
        detail = clip(result.result or "; ".join(result.errors or []))
        if result.subtype in LIMITS:
            return Failure(LIMITS[result.subtype], detail=detail)
        if not kind:
            return Failure("engine_failed", detail=detail)
        refused = SCHEMA_REFUSED.search(detail)
        if refused and has_schema and result.api_error_status == 400:
            message = f"The model API refused output_schema{refused['reason']}"
            return Failure("bad_schema", message, detail)
        if advice := incurable(f"{result.api_error_status} {kind} {detail}") or self.advice:
            return Failure("model_error", advice, detail)
        if kind in ("authentication_failed", "cloud_credential_error"):
            return auth_failure(detail)
        if kind in ("rate_limit", "overloaded", "server_error"):
            return Failure("model_unavailable", detail=detail)
        return Failure("model_error", detail=detail)


def incurable(words: str) -> str | None:
    for sign, advice in INCURABLE.items():
        if re.search(sign, words, re.IGNORECASE):
            return advice
    return None


def refuses_credentials(status: int | None, kind: str | None) -> bool:
    return status in (401, 403) or kind == "cloud_credential_error"


def auth_failure(detail: str) -> Failure:
    if uses("FOUNDRY"):
        return Failure("model_auth", FOUNDRY_AUTH, detail)
    return Failure("model_auth", CLOUD_AUTH if on_cloud() else None, detail)


def login_limit(limit: sdk.RateLimitInfo) -> str | None:
    if limit.status != "rejected":
        return None
    until = ""
    if limit.resets_at:
        until = f" until {datetime.fromtimestamp(limit.resets_at, UTC):%Y-%m-%d %H:%M} UTC"
    return (
        f"The server's Claude login is at its usage limit{until}. "
        "Give the server an ANTHROPIC_API_KEY."
    )


# --- Approvals ---
# The whole life of one:
#
# 1. In approve mode, `objection_in` defers a call. The engine ends the turn without running it, and
#    writes it in the transcript. No process waits for the person.
# 2. `Approvals.yes_or_no` turns the next request into a `YesOrNo`, which travels in its `Job`.
# 3. Before the job reaches an engine, `Approvals.spend` creates the call's receipt. Only one
#    request can create that file, on whichever replica, and a yes that cannot goes no further.
# 4. For a yes, and only then, a new engine is told to take up the deferred call.
# 5. That engine asks its `CallGuard`, which lets that one call through and forgets the yes.


@dataclass(frozen=True)
class YesOrNo:
    """What a person said to a deferred call."""

    session_id: str
    call: Approval
    yes: bool


def approved_call(job: Job | None) -> Approval | None:
    return job.yes_or_no.call if job and job.yes_or_no and job.yes_or_no.yes else None


class Approvals:
    """Which deferred calls have had a yes or a no. Each has a receipt: a file that says which."""

    def __init__(self, transcripts: Transcripts) -> None:
        self._transcripts = transcripts

    def pending(self, session_id: str, transcript: Transcript) -> Approval | None:
        call = transcript.deferred_call
        return call if call and self._read_receipt(session_id, call) is None else None

    def yes_or_no(
        self, session_id: str, transcript: Transcript, approval_id: str | None
    ) -> YesOrNo | None:
        """What a request means for the deferred call: its id is a yes, and a message is a no."""
        if approval_id is not None:
            call = self.pending(session_id, transcript)
            if call is None or call["approval_id"] != approval_id:
                raise Failure("stale_approval")
            return YesOrNo(session_id, call, yes=True)
        call = transcript.deferred_call
        # If an earlier no failed before the model heard it, this message says it again.
        if call and self._read_receipt(session_id, call) in (None, b"no"):
            return YesOrNo(session_id, call, yes=False)
        return None

    def spend(self, said: YesOrNo) -> None:
        """Fails if the call has a receipt already, unless this is a second no."""
        receipt = self._receipt(said.session_id, said.call)
        receipt.parent.mkdir(exist_ok=True)
        try:
            with receipt.open("x") as file:
                file.write("yes" if said.yes else "no")
        except FileExistsError:
            if said.yes or self._read_receipt(said.session_id, said.call) != b"no":
                raise Failure("stale_approval") from None

    def _read_receipt(self, session_id: str, call: Approval) -> bytes | None:
        try:
            return self._receipt(session_id, call).read_bytes()
        except FileNotFoundError:
            return None

    def _receipt(self, session_id: str, call: Approval) -> Path:
        name = quote(call["approval_id"], safe="")
        return self._transcripts.side_folder(session_id) / f"answered-{name}"


def approval_of(tool_id: str, name: str, arguments: dict[str, Any]) -> Approval:
    return Approval(
        approval_id=tool_id, tool_id=tool_id, tool_name=plain_name(name), tool_input=arguments
    )


# --- Checks on a tool call ---

CHANGE_NOTHING = ("Read", "Glob", "Grep", OUTPUT_TOOL)
ONLY_PLANS = (
    "This turn only plans. Look with Read, Glob and Grep, then give your plan as the answer."
)
MAX_DEFERRED_BYTES = 1_040_000  # after a yes, the engine finds a call only in a file's last 1 MiB
TOO_LARGE_TO_DEFER = "This call is over 1 MB, which is too large to be approved. Make it smaller."
PATH_WRITTEN = {"Write": "file_path", "Edit": "file_path", "NotebookEdit": "notebook_path"}
REFUSED_WRITE = re.compile("Permission denied|Operation not permitted|[Rr]ead-?only")


class CallGuard:
    """An engine asks its guard before every tool call, and blocks the call if the guard fails."""

    def __init__(self, first_job: Job | None, bounds: Bounds, temp_folders: TempFolders) -> None:
        self._bounds = bounds
        self._temp_folders = temp_folders
        self._unused_yes = approved_call(first_job)  # nothing sets this again
        self._job: Job | None = None  # None between turns, so that no mode outlasts its turn
        self._session_id = ""
        self._first_turn_began = asyncio.Event()

    @property
    def awaits_approved_call(self) -> bool:
        """Whether its engine was started for a yes, in a turn that has yet to begin."""
        return self._unused_yes is not None and not self._first_turn_began.is_set()

    def variables(self) -> dict[str, str]:
        # Left to itself, a resumed engine takes up a deferred call whether it had a yes or a no.
        return {"CLAUDE_CODE_DISABLE_DEFERRED_TOOL_RESUME": "0" if self._unused_yes else "1"}

    def begin(self, job: Job, session_id: str) -> None:
        self._job = job
        self._session_id = session_id
        self._first_turn_began.set()

    def end(self) -> None:
        self._job = None

    async def on_call(self, call: Any, tool_id: str | None, _: object) -> sdk.HookJSONOutput:
        # An engine asks about an approved call while it is still starting.
        await self._first_turn_began.wait()
        try:
            return await self._rule_on(tool_id, call["tool_name"], call["tool_input"])
        except Exception as error:
            log_bug(error)
            raise

    async def _rule_on(
        self, tool_id: str | None, tool_name: str, arguments: dict[str, Any]
    ) -> sdk.HookJSONOutput:
        job = self._job
        yes = self._unused_yes
        self._unused_yes = None
        if job is None:
            return verdict("deny", "Nobody asked for this call.")
        if yes and tool_id != yes["tool_id"]:
            return verdict("deny", "This is not the call that was approved.")
        if not yes and job.yes_or_no and tool_id == job.yes_or_no.call["tool_id"]:
            return verdict("deny", "This call has had a no, or has run already.")
        mode = "auto" if yes else job.mode  # a yes lifts the mode, and no other check
        if objection := self._objection_to(tool_name, arguments):
            return objection
        if objection := objection_in(mode, tool_name, arguments):
            return objection
        if tool_name not in CHANGE_NOTHING:
            await job.before_change(self._session_id)
        if tool_name == "Bash":
            try:
                await asyncio.to_thread(self._temp_folders.state_policy, self._session_id)
            except OSError as error:
                return verdict("deny", f"The command could not be confined: {error.strerror}.")
        if self._job is None:
            return verdict("deny", "The turn was stopped.")
        return {}  # no objection; an explicit "allow" would let a tool out of the workspace

    def _objection_to(self, tool_name: str, arguments: dict[str, Any]) -> sdk.HookJSONOutput | None:
        if too_deep(arguments):
            return verdict("deny", f"Its input is nested over {MAX_NESTING} deep. Make it flatter.")
        if tool_name in PATH_WRITTEN:
            path = str(arguments.get(PATH_WRITTEN[tool_name]))
            if not self._bounds.allows_writing(
                self._session_id, self._temp_folders.for_commands, path
            ):
                return verdict("deny", f"That path is read-only. {self._where_to_save()}")
        return None

    async def on_failed_command(self, call: Any, *_: object) -> sdk.HookJSONOutput:
        advice = self._where_to_save() if REFUSED_WRITE.search(call["error"]) else ""
        return added_context("PostToolUseFailure", advice)

    def _where_to_save(self) -> str:
        return self._bounds.where_to_save(self._session_id)


def objection_in(
    mode: Mode, tool_name: str, arguments: dict[str, Any]
) -> sdk.HookJSONOutput | None:
    if mode == "auto" or tool_name in CHANGE_NOTHING:
        return None
    if mode == "plan":
        return verdict("deny", ONLY_PLANS)
    if stored_bytes(arguments) > MAX_DEFERRED_BYTES:
        return verdict("deny", TOO_LARGE_TO_DEFER)
    return verdict("defer", "The user is asked first.")


def stored_bytes(arguments: object) -> int:
    """As the engine writes them, with a lone surrogate escaped."""
    text = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode(errors="backslashreplace"))


def verdict(decision: Literal["defer", "deny"], reason: str) -> sdk.HookJSONOutput:
    return {
        "hookSpecificOutput": {
            "hookEventName": "PreToolUse",
            "permissionDecision": decision,
            "permissionDecisionReason": reason,
        }
    }


# --- A job ---


@dataclass(frozen=True)
class StartOptions:
    """What a request can choose, but an engine can only be given at its start."""

    schema: dict[str, Any] | None = None
    budget_usd: float | None = None


DEFAULT_START = StartOptions()  # only engines with these are kept warm


@dataclass(frozen=True)
class Job:
    """What a turn asks of an engine."""

    prompt: str | None  # None for a yes
    session_id: str | None  # None for a new conversation
    yes_or_no: YesOrNo | None  # to the call that the conversation was waiting on
    mode: Mode
    start_options: StartOptions
    context: Mapping[Topic, Briefing]  # as it stands now
    emit: Callable[[Progress], None]
    # Awaited, with the session id, before each call that could change a file.
    before_change: Callable[[str], Awaitable[None]]


# --- What follows a question ---
# Reminders: the conversation's folder, and whatever context is new to it. They are not in the
# system prompt, which must stay the same for the model's prompt cache. Each piece of context
# carries its version, so the transcript tells any replica what the conversation has heard.

Topic = Literal["catalogue", "schema", "notes"]
VERSION_MARK = re.compile(
    r"(?:<system-reminder>)?The (?P<topic>[a-z]+), version (?P<version>\w+-?(?P<as_of>[0-9]*)), "
    r"(?P<is_whole>in place)?"
)
# An entry's first line begins with its quoted name and, for a file, a mark of its ctime.
HEADING = re.compile(r'^(?P<name>"(?:[^"\\\n]|\\.)*")(?P<mark> #\w+)?.*', re.MULTILINE)
REPLACING = "These entries replace any of the same name:\n"
GONE = " is gone from this list."
MAX_CHANGES_CHARS = 7700
MAX_NAMES_CHARS = 1500
PLAN_ONLY = (
    " For this message only, change nothing: "
    "use only Read, Glob and Grep, and answer with a short plan."
)


@dataclass(frozen=True)
class Briefing:
    """What there is to say on a topic. With no text, nothing."""

    text: str = ""
    entries: Mapping[str, str] = field(default_factory=dict)  # its parts, untrimmed, by name
    changed_at: Mapping[str, int] = field(default_factory=dict)  # the ctime of each input

    @cached_property
    def version(self) -> str:
        """It ends in the newest ctime, from which any replica can name what has changed since."""
        digest = hashlib.sha256(ascii(self).encode()).hexdigest()[:12]
        return f"{digest}-{max(self.changed_at.values(), default=0)}"


class Heard(NamedTuple):
    """What a conversation has been told on a topic."""

    version: str | None = None  # None if the model may not have it now
    as_of: int = 0  # the newest ctime that it has heard of, if any
    headings: Mapping[str, str] = {}  # of the entries that it has, by their quoted names

    def after(self, mark: re.Match[str]) -> Heard:
        kept = {} if mark["is_whole"] else self.headings
        as_of = int(mark["as_of"] or 0) or self.as_of
        return Heard(mark["version"], as_of, {**kept, **headings_in(mark.string)})


class Memory(dict[str, Heard]):
    """What a conversation has been told, by topic."""

    def tell(self, topic: Topic, briefing: Briefing) -> str:
        """What to send, which then counts as heard. Empty if the model has that version."""
        heard = self.get(topic, Heard())
        if heard.version == briefing.version or not (briefing.text or topic in self):
            return ""
        news = f"The {topic}, version {briefing.version}, {news_for(heard, briefing)}\n"
        self.take_in(news)
        return news

    def take_in(self, reminder: str) -> None:
        if mark := VERSION_MARK.match(reminder):
            self[mark["topic"]] = self.get(mark["topic"], Heard()).after(mark)

    def doubt(self, topic: str) -> None:
        """The model may not have it now, so it is told in full. What has changed still stands."""
        self[topic] = self.get(topic, Heard())._replace(version=None)


def reminders_for(job: Job, orders: str, memory: Memory) -> list[str]:
    if job.yes_or_no and not job.yes_or_no.yes:
        tool_name = job.yes_or_no.call["tool_name"]
        orders += f" The user said no to your last {tool_name} call, and it did not run."
    news = (memory.tell(topic, briefing) for topic, briefing in job.context.items())
    return [f"<system-reminder>{text}</system-reminder>" for text in (orders, *news) if text]


def news_for(heard: Heard, briefing: Briefing) -> str:
    """Only what has changed, if the model has the rest and that is shorter."""
    changed = changed_inputs(heard, briefing) if heard.as_of else []
    alert = f"These inputs are new or have changed: {listed(changed)}. " if changed else ""
    if heard.version and heard.headings and briefing.entries:
        entries = "\n".join(changed_entries(heard, briefing, changed))
        if (alert or entries) and len(entries) <= MAX_CHANGES_CHARS:
            return f"has changed. {alert}{entries and REPLACING}{entries}"
        if heard.as_of and not alert:
            alert = "Some inputs may have been removed or replaced. "
    body = briefing.text or "Withdrawn: do not rely on the earlier one."
    return f"in place of any earlier one. {alert}{body}"


def changed_inputs(heard: Heard, briefing: Briefing) -> list[str]:
    """Those with a later ctime, and those that took the place of others in a renamed folder."""
    changed = [name for name, ctime in briefing.changed_at.items() if ctime > heard.as_of]
    for name, entry in briefing.entries.items():
        now = HEADING.match(entry)
        then = now and HEADING.match(heard.headings.get(now["name"], ""))
        if now and then and now["mark"] != then["mark"]:
            changed.append(name)
    return list(dict.fromkeys(changed))


def changed_entries(heard: Heard, briefing: Briefing, changed: list[str]) -> Iterator[str]:
    had = dict(heard.headings)
    shown = headings_in(briefing.text)
    for name, entry in briefing.entries.items():
        for key, heading in headings_in(entry).items():
            is_wanted = key in shown or key in had
            if (had.pop(key, None) != heading and is_wanted) or name in changed:
                yield entry
    for key, heading in had.items():
        if heading != key + GONE and as_written(key) not in briefing.changed_at:
            yield key + GONE


def headings_in(text: str) -> dict[str, str]:
    return {heading["name"]: heading[0] for heading in HEADING.finditer(text)}


def listed(names: list[str]) -> str:
    """As JSON strings that can close no tag, and hide no character."""
    shown: list[str] = []
    room = MAX_NAMES_CHARS
    for name in names:
        quoted = json.dumps(name, ensure_ascii=not name.isprintable()).replace("<", "\\u003c")
        room -= len(quoted) + len(", ")
        if room < 0:
            return ", ".join([*shown, f"and {len(names) - len(shown):,} more"])
        shown.append(quoted)
    return ", ".join(shown)


def added_context(hook_event: Any, text: str) -> sdk.HookJSONOutput:
    if not text:
        return {}
    return {"hookSpecificOutput": {"hookEventName": hook_event, "additionalContext": text}}


def as_text(*texts: str) -> AsyncIterator[dict[str, Any]]:
    blocks = [{"type": "text", "text": text} for text in texts]
    # Without this, "/clear" runs as a command, and "@path" sends that file to the model.
    return as_message(blocks, client_composed=True)


async def as_message(content: object, **more: object) -> AsyncIterator[dict[str, Any]]:
    yield {"type": "user", "message": {"role": "user", "content": content}, **more}


# --- The pool ---

POLL_SECONDS = 0.005  # while waiting for an engine to leave
LULL_SECONDS = 0.1  # starting an engine this soon after a turn began would slow its first text
TEND_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 30
NO_TEMP_FOLDER = "The agent's engine cannot write in TMPDIR ({}). Free some space, or name another."
CANNOT_START = "The agent's engine cannot start. The server's log has the cause."


class Pool:
    """Runs turns on engines that are already warm.

    An engine stays with its conversation until it has been idle for `idle_seconds`. Below the cap
    of `most` engines, `warm` blank ones are kept ready, and a turn that finds none to suit it
    starts one. At the cap the longest idle gives way: it is cleared for a new conversation, or
    closed for a resumed one.
    """

    def __init__(self, config: EngineConfig, warm: int, most: int, idle_seconds: float) -> None:
        self._config = config
        self.transcripts = Transcripts(config.workspace)
        self.approvals = Approvals(self.transcripts)
        self._idle: dict[Engine, float] = {}  # since when, with the longest idle first
        self.start_problem: str | None = None
        self._fonts = FontCache(config.bounds.temp_root)
        self._warm = warm
        self._most = most
        self._idle_seconds = idle_seconds
        self._all: set[Engine] = set()  # until their processes are gone
        self._closing: set[asyncio.Task[None]] = set()
        self._turn_ended = asyncio.Event()
        self._turns: set[Translation] = set()  # in progress
        self._last_turn_began = 0.0
        self._start_is_in_doubt = False  # until a blank engine has been tried
        # If a burst's engines all started at once, none would be ready until nearly all were.
        self._starts = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    @property
    def idle_count(self) -> int:
        return len(self._idle)

    @property
    def wall_name(self) -> str | None:
        return self._config.wall.name if self._config.wall else None

    async def run(self, job: Job, translation: Translation) -> None:
        """Run one turn, to its result or to a `Failure`. Cancelling this stops the agent."""
        self._last_turn_began = time.monotonic()
        self._turns.add(translation)
        try:
            engine = self._take_idle(job) or await self._add_when_room(job)
            while not await self._try_on(engine, job, translation):
                engine = await self._add_when_room(job)
        finally:
            self._turns.remove(translation)

    async def _try_on(self, engine: Engine, job: Job, translation: Translation) -> bool:
        """False if the turn has not begun and needs another engine."""
        was_idle = engine.started
        reusable = False
        try:
            if not was_idle:
                await self._start(engine)
            elif job.session_id is None and not engine.blank:
                await engine.clear()
            await engine.ask(job, translation, was_idle=was_idle)
            if engine.has_drawn_a_chart():
                self._fonts.build_if_missing()
            reusable = engine.reusable()
            return True
        except LeftBehind:
            engine.abandon()
            return False
        except ENGINE_ERRORS as error:
            if translation.has_begun or not was_idle:  # a second try could repeat its calls
                raise Failure("engine_failed", detail=repr(error)) from None
            warn("engine_replaced", repr(error))  # it died or froze while it was idle
            engine.abandon()
            return False
        finally:
            if reusable and self._warm:
                self._make_idle(engine)
            else:
                await self._retire_and_wait(engine)
            self._turn_ended.set()

    def _take_idle(self, job: Job) -> Engine | None:
        while engine := self._suitable(job):
            if engine.fit():
                del self._idle[engine]
                return engine
            self._retire(engine)
        return None

    def _suitable(self, job: Job) -> Engine | None:
        if job.start_options != DEFAULT_START or approved_call(job):
            return None  # an engine takes a schema, a budget or a yes only as it starts
        if job.session_id:
            return self._idle_in(job.session_id)
        for engine in self._idle:
            if engine.blank:
                return engine
        return self._longest_idle() if self._at_cap() else None

    async def _add_when_room(self, job: Job) -> Engine:
        if job.session_id:
            await self.release(job.session_id)
        while self._at_cap():
            if engine := self._longest_idle():
                await self._retire_and_wait(engine)
            else:
                await asyncio.sleep(POLL_SECONDS)
        return self._add(job)

    async def _start(self, engine: Engine) -> None:
        try:
            async with self._starts:
                await engine.start()
        except Exception as error:
            if engine.blank and engine.start_options == DEFAULT_START:
                self.start_problem = CANNOT_START
            elif isinstance(error, ENGINE_ERRORS):
                self._start_is_in_doubt = True  # one conversation or one schema may be to blame
            raise
        self.start_problem = None
        self._start_is_in_doubt = False

    def why_none_could_start(self) -> Failure | None:
        """The causes that show without starting an engine. Warm ones may still be serving."""
        if damage := engine_file_damage():
            return Failure("engine_failed", damage)
        try:
            write_a_probe(self._config.bounds.temp_root)
        except OSError as error:
            if error.errno not in OUT_OF_DESCRIPTORS:
                return Failure("engine_failed", NO_TEMP_FOLDER.format(error.strerror))
        return None

    async def look_up(self, session_id: str) -> Transcript | None:
        """What a follow-up must know, or None if this workspace has no such conversation."""
        engine = self._idle_in(session_id)
        if engine and not engine.ended_on_deferred_call:
            return NOTHING_PENDING  # the engine knows that, so the transcript need not be read
        return await asyncio.to_thread(self.transcripts.read, session_id)

    async def release(self, session_id: str) -> None:
        """Wait until no engine is in that conversation, since one writes to it as it leaves."""
        for engine in list(self._idle):
            if engine.session_id == session_id:
                self._retire(engine)
        while any(engine.session_id == session_id for engine in self._all):
            await asyncio.sleep(POLL_SECONDS)

    def _idle_in(self, session_id: str) -> Engine | None:
        for engine in self._idle:
            if engine.session_id == session_id and engine.up_to_date():
                return engine
        return None

    def _longest_idle(self) -> Engine | None:
        return next(iter(self._idle), None)

    def _at_cap(self) -> bool:
        return len(self._all) >= self._most

    def _add(self, job: Job | None = None) -> Engine:
        engine = Engine(self._config, self.transcripts, job)
        self._all.add(engine)
        return engine

    def _make_idle(self, engine: Engine) -> None:
        self._idle[engine] = time.monotonic()

    def _retire(self, engine: Engine) -> asyncio.Task[None]:
        self._idle.pop(engine, None)
        closing = asyncio.create_task(engine.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.remove)
        closing.add_done_callback(lambda _: self._all.remove(engine))
        return closing

    async def _retire_and_wait(self, engine: Engine) -> None:
        await asyncio.wait([self._retire(engine)])  # a bare await would pass a cancellation on

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # A killed server leaves its own behind.
        await asyncio.to_thread(remove_temp_root, self._config.bounds.temp_root)
        tending = asyncio.create_task(self._tend())
        try:
            yield
        finally:
            tending.cancel()
            await asyncio.wait([tending])
            for engine in list(self._idle):
                self._retire(engine)
            await asyncio.gather(*self._closing)
            await self._fonts.built()
            remove_temp_root(self._config.bounds.temp_root)

    async def _tend(self) -> None:
        """Between turns, retire the engines that are not needed and keep blank ones ready."""
        backoff = 1
        while True:
            self._turn_ended.clear()
            self._retire_unwanted()
            try:
                while engine := self._claim_engine_to_blank():
                    await self._make_blank(engine)
                    backoff = 1
            except Exception as error:
                fields = {"detail": repr(error), "retry_in_s": backoff}
                is_bug = not isinstance(error, ENGINE_ERRORS)
                log.error("engine_not_ready", exc_info=is_bug, extra={"fields": fields})
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(TEND_SECONDS):
                    await self._turn_ended.wait()

    def _retire_unwanted(self) -> None:
        for engine, since in list(self._idle.items()):
            expired = not engine.blank and time.monotonic() - since > self._idle_seconds
            if expired or not self._warm or not engine.fit():
                self._retire(engine)

    def _claim_engine_to_blank(self) -> Engine | None:
        """At the cap, take the longest idle. Below it, add one if this is a good moment."""
        blanks = sum(engine.blank for engine in self._idle)
        if self._at_cap():
            if blanks or len(self._idle) < 2:  # the latest conversation keeps its engine
                return None
            engine = next(iter(self._idle))
            del self._idle[engine]
            return engine
        wanted = blanks < self._warm or self.start_problem is not None or self._start_is_in_doubt
        if wanted and self._can_spare_a_core(blanks) and self._config.workspace.is_dir():
            return self._add()
        return None

    def _can_spare_a_core(self, blanks: int) -> bool:
        """A start takes one for a while. It is best made while every turn waits for the model."""
        turn_just_began = time.monotonic() - self._last_turn_began < LULL_SECONDS
        if turn_just_began or not all(engine.started for engine in self._all):
            return False
        running_short = blanks <= self._warm // 2
        return running_short or not any(turn.awaits_a_tool for turn in self._turns)

    async def _make_blank(self, engine: Engine) -> None:
        try:
            if not engine.started:
                await self._start(engine)
            await engine.clear()  # a new one too, or its first turn would pay for loading code
        except LeftBehind:
            self._retire(engine)
        except BaseException:
            self._retire(engine)
            raise
        else:
            self._make_idle(engine)


# --- One engine ---

STUCK_SECONDS = 10  # a warm engine begins a turn or a clear in milliseconds, unless it is stuck
STUCK_STEPS = 10
TRANSCRIPT_LAG_SECONDS = 0.2  # the engine writes its transcript a moment after it speaks
TURNS_PER_ENGINE = 100  # an engine's memory grows with use


class EngineError(Exception):
    """The engine misbehaved in a way that the SDK does not notice."""


class LeftBehind(Exception):
    """Another engine has written to this one's conversation, so this one is of no more use."""


# A timeout is an OSError too. Any other exception is a bug of ours.
ENGINE_ERRORS = (sdk.ClaudeSDKError, EngineError, OSError)


@dataclass
class ConversationState:
    """What an engine knows of the conversation that it is in. A clear begins a new one."""

    session_id: str
    blank: bool  # nothing has been said in it
    totals: Totals = field(default_factory=lambda: Totals())
    spent_usd: float = 0.0  # on this engine, which is what its budget counts
    transcript_size: int | None = None  # of the transcript, when this engine last knew all of it
    ended_on_deferred_call: bool = False
    memory: Memory = field(default_factory=Memory)


class Engine:
    """An agent and the conversation that it is in. Its one owner is a turn, or the pool."""

    def __init__(
        self, config: EngineConfig, transcripts: Transcripts, first_job: Job | None
    ) -> None:
        resumed_id = first_job.session_id if first_job else None
        self.start_options = first_job.start_options if first_job else DEFAULT_START
        self.started = False
        self._config = config
        self._transcripts = transcripts
        self._workspace_identity = folder_identity(config.workspace)
        self._conversation = ConversationState(
            resumed_id or str(uuid.uuid4()), blank=not resumed_id
        )
        temp_folders = TempFolders(config)
        self._guard = CallGuard(first_job, config.bounds, temp_folders)
        self._turns = 0
        self._mode: Mode = "auto"  # of its latest turn
        self._context: Mapping[Topic, Briefing] = {}  # likewise
        # None while it is at rest. Otherwise `close` interrupts it, and gives this what it says.
        self._on_last_message: Callable[[sdk.Message], None] | None = None
        hooks = self._hooks()
        options = engine_options(config, self.start_options, temp_folders, self._guard, hooks)
        if config.run_query:
            options = with_query_tool(options, config.run_query, lambda: self.session_id)
        if resumed_id:
            options = replace(options, resume=resumed_id)
        else:
            options = replace(options, session_id=self.session_id)
        self._process = Process(options, temp_folders)

    @property
    def session_id(self) -> str:
        return self._conversation.session_id

    @property
    def blank(self) -> bool:
        return self._conversation.blank

    @property
    def ended_on_deferred_call(self) -> bool:
        return self._conversation.ended_on_deferred_call

    async def ask(self, job: Job, translation: Translation, *, was_idle: bool) -> None:
        def on_last_message(message: sdk.Message) -> None:
            for event in translation.feed_stopped(message):
                job.emit(event)

        self._on_last_message = on_last_message
        self._conversation.blank = False
        self._mode = job.mode
        self._context = job.context
        translation.bill.totals = self._conversation.totals
        translation.schema = job.start_options.schema or {}
        # An engine that was idle may have frozen meanwhile, so its session_start is timed.
        async with time_limit_until(lambda: translation.has_begun or not was_idle):
            await self._send(job, translation)
            await self._relay(job, translation)
        if translation.bill.cost is not None:  # it has given its result, so it is at rest
            self._finish_turn(translation, translation.bill.cost)
        if translation.failure:
            raise translation.failure
        await self._confirm_stored(translation.last_message_id)
        check_replied(job, translation)

    async def _send(self, job: Job, translation: Translation) -> None:
        call = approved_call(job)
        if call and not self._process.info.get("resumes_deferred_tool"):
            raise EngineError("It did not find the approved call, and would wait for ever.")
        self._guard.begin(job, self.session_id)
        if call:
            for event in translation.take_up(self.session_id, call):
                job.emit(event)
        elif job.prompt is not None:
            reminders = reminders_for(job, self._orders(), self._conversation.memory)
            await self._process.client.query(as_text(job.prompt, *reminders))

    def _hooks(self) -> Hooks:
        # One for each topic, because the engine cuts a hook's text at 10,000 characters.
        retell = [partial(self._retell, topic) for topic in get_args(Topic)]
        before_each_call = sdk.HookMatcher(
            hooks=[self._guard.on_call], timeout=3600, on_failure="block"
        )
        hooks: Hooks = {
            "PreToolUse": [before_each_call],
            "PostToolUseFailure": [sdk.HookMatcher("Bash", [self._guard.on_failed_command])],
            # The SDK passes this name on, though its `HookEvent` lacks it.
            "SessionStart": [sdk.HookMatcher("compact", [self._reinstruct, *retell])],
        }
        if self._guard.awaits_approved_call:  # a yes has no question, so news follows its call
            tell_news = sdk.HookMatcher(hooks=[partial(self._tell, t) for t in get_args(Topic)])
            hooks["PostToolUse"] = [tell_news]
            hooks["PostToolUseFailure"].append(tell_news)
        return hooks

    async def _reinstruct(self, *_: object) -> sdk.HookJSONOutput:
        """A compaction's summary has taken the place of the question and its reminders."""
        return added_context("SessionStart", self._orders())

    def _orders(self) -> str:
        where_to_save = self._config.bounds.where_to_save(self.session_id)
        return where_to_save + (PLAN_ONLY if self._mode == "plan" else "")

    async def _retell(self, topic: Topic, event: Any, *_: object) -> sdk.HookJSONOutput:
        if topic in self._conversation.memory:
            self._conversation.memory.doubt(topic)
        return await self._tell(topic, event)

    async def _tell(self, topic: Topic, event: Any, *_: object) -> sdk.HookJSONOutput:
        news = self._conversation.memory.tell(topic, self._context.get(topic, Briefing()))
        return added_context(event["hook_event_name"], news)

    async def _relay(self, job: Job, translation: Translation) -> None:
        """Emit the events of each message, until the turn has succeeded or failed."""
        async for message in self._process.client.receive_response():
            if isinstance(message, sdk.SystemMessage) and message.data.get("error_status") == 429:
                translation.diagnose(await self._latest_api_error())
            for event in translation.feed(message):
                job.emit(event)
            if translation.decided:
                return
        raise EngineError("It exited in mid-turn.")

    async def _latest_api_error(self) -> str:
        """A spend limit and a passing rush are both a 429. Only the transcript tells them apart."""
        await asyncio.sleep(TRANSCRIPT_LAG_SECONDS)
        return self._transcripts.api_error(
            self.session_id, after=self._conversation.transcript_size or 0
        )

    def _finish_turn(self, translation: Translation, cost: float) -> None:
        self._on_last_message = None
        self._guard.end()
        self._turns += 1
        self._conversation.totals = translation.bill.totals
        self._conversation.spent_usd += cost
        self._conversation.ended_on_deferred_call = translation.approval is not None

    async def _confirm_stored(self, last_message_id: str | None) -> None:
        """An engine that cannot write its transcript says nothing, and does not try again."""
        size_before = self._conversation.transcript_size or 0
        for pause in (0, TRANSCRIPT_LAG_SECONDS):
            await asyncio.sleep(pause)
            size = await asyncio.to_thread(
                self._transcripts.size_if_turn_stored, self.session_id, size_before, last_message_id
            )
            if size:
                self._conversation.transcript_size = size
                return
        raise Failure.not_stored()

    async def start(self) -> None:
        if not self.blank:
            await asyncio.to_thread(self._prepare_to_resume)
        await self._process.start()
        if not self.blank:
            totals = await asyncio.to_thread(self._transcripts.totals, self.session_id)
            if totals != self._conversation.totals:
                raise LeftBehind  # nothing says which of the two it counts on from
        self.started = True

    def _prepare_to_resume(self) -> None:
        self._conversation.totals = self._transcripts.totals(self.session_id)
        transcript = self._transcripts.read(self.session_id) or Transcript()
        path = self._transcripts.path(self.session_id)
        if last_row_id := transcript.last_row_id:
            point_to_end(path, last_row_id)
        if self._guard.awaits_approved_call:
            bring_deferred_call_forward(path)
        self._conversation.memory = transcript.memory()
        self._conversation.transcript_size = self._transcripts.size(self.session_id)

    async def clear(self) -> None:
        """Leave the conversation, which stays on disk, for a new one."""
        if self._is_left_behind():
            raise LeftBehind
        old_id = self.session_id
        command_id = str(uuid.uuid4())

        def on_message(message: sdk.Message) -> None:
            if isinstance(message, sdk.ResultMessage) and message.session_id != old_id:
                self._tidy()
                self._conversation = ConversationState(message.session_id, blank=True)

        # If this is cancelled, `close` must still learn the new id, to delete its empty transcript.
        self._on_last_message = on_message
        async with asyncio.timeout(STUCK_SECONDS):
            await self._process.client.query(as_message("/clear", uuid=command_id))
            async for message in self._process.client.receive_response():
                on_message(message)
            self._on_last_message = None
            if self.session_id == old_id:
                raise EngineError("It did not leave its conversation.")
            await self._process.forget(command_id)  # or the model would be told of it
        await self._process.temp_folders.empty_for_commands()

    async def close(self) -> None:
        self._guard.end()
        # One that awaits an approved call has no turn to interrupt yet, and would begin a paid one.
        kill = self._guard.awaits_approved_call or self._is_left_behind()
        await self._process.close(self._on_last_message, kill=kill)
        self._tidy()

    def abandon(self) -> None:
        """Kill it. A frozen engine that woke would read the prompt, and run the turn again."""
        self._on_last_message = None
        self._process.kill()

    def _tidy(self) -> None:
        if delete_if_empty(self._transcripts.path(self.session_id)) and not self.blank:
            remove_traces(self.session_id)  # another replica deleted it

    def has_drawn_a_chart(self) -> bool:
        return self._process.temp_folders.has_font_cache()

    def reusable(self) -> bool:
        """Whether it may serve another turn. A follow-up is promised half of the budget."""
        return (
            self.start_options == DEFAULT_START
            and self._turns < TURNS_PER_ENGINE
            and self._conversation.spent_usd <= self._config.max_budget_usd / 2
        )

    def fit(self) -> bool:
        """Whether it can still run commands, in the folder that is now at the workspace's path."""
        same_workspace = self._workspace_identity == folder_identity(self._config.workspace)
        return same_workspace and self._process.fit()

    def _is_left_behind(self) -> bool:
        """As it left, it would write that the conversation ends where it last saw it."""
        is_at_rest = self._on_last_message is None and self._conversation.transcript_size
        return bool(is_at_rest) and not self.up_to_date()

    def up_to_date(self) -> bool:
        """An engine does not see the turns that another replica adds to its conversation."""
        with suppress(OSError):
            return self._conversation.transcript_size == self._transcripts.size(self.session_id)
        return False


@asynccontextmanager
async def time_limit_until(has_moved: Callable[[], bool]) -> AsyncIterator[None]:
    """Raise `TimeoutError` in the block if that is still false after `STUCK_SECONDS`.

    They are counted in steps, so time for which this server was frozen does not count. A server
    that woke to a passed deadline would replace an engine that had asked the model, and pay twice.
    """

    async def watch() -> None:
        for _ in range(STUCK_STEPS):
            await asyncio.sleep(STUCK_SECONDS / STUCK_STEPS)
            if has_moved():
                return
        limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        watching = asyncio.create_task(watch())
        try:
            yield
        finally:
            watching.cancel()


def check_replied(job: Job, translation: Translation) -> None:
    """The engine reports success even if the model gave no reply, or no output."""
    if translation.approval:
        return
    if job.start_options.schema:
        if translation.output is None:
            raise Failure("bad_output")
        return
    # A call may have done all that was asked, but a plan has to be written.
    needs_words = job.mode == "plan" or not translation.made_a_call
    if needs_words and not translation.reply.strip():
        raise Failure("no_answer")


def folder_identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else None


# --- Options ---

KIT = Path(__file__).resolve().with_name("analyst_kit")  # what only commands run or read
BRIEF = (KIT / "brief.txt").read_text("utf-8").strip()
# The permission rule that each tool needs. Reading the workspace needs none, and must be given
# none: a bare "Read" or "Write" would open the whole disk.
TOOL_RULES = {
    "Read": None,
    "Glob": None,
    "Grep": None,
    "Bash": "Bash",
    "Write": "Edit(./**)",
    "Edit": "Edit(./**)",
    "NotebookEdit": "Edit(./**)",
    "WebFetch": "WebFetch",
    "WebSearch": "WebSearch",
}
# The operator's own values win over these.
ENGINE_DEFAULTS = {
    # About 35 s of waiting. The engine's own ten retries take three minutes.
    "CLAUDE_CODE_MAX_RETRIES": "6",
    # No telemetry, and no remote flags that change its behaviour.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    # The most that it allows. A failing command's last lines are lost past this.
    "BASH_MAX_OUTPUT_LENGTH": "150000",
    # Without this, a script that times out loses what it printed.
    "PYTHONUNBUFFERED": "1",
    # Collecting garbage on a timer as well costs an eighth of a turn's CPU, and slows follow-ups.
    "BUN_GC_TIMER_DISABLE": "1",
    # An idle engine that gives its memory back takes a tenth longer to begin a turn.
    "MIMALLOC_PURGE_DELAY": "-1",
}
ENGINE_VARIABLES = {
    # The engine inherits our environment, and Bash inherits the engine's.
    "ANALYST_TOKEN": "",
    "ANALYST_DATABASE_URL": "",
    # Without this, a cd confines Write to that folder.
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",
    # Without this, one conversation's memories reach the next.
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    # Without this, a turn can end twice.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    # Without this, a refused reply is streamed twice.
    "CLAUDE_CODE_DISABLE_REFUSAL_RETRY": "1",
    # Without this, another model's reply is joined to a refused one.
    "CLAUDE_CODE_DISABLE_REFUSAL_FALLBACK": "1",
    # Without this, the engine runs git, unconfined, on a repository that a command can plant.
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
    # The agent has no use for these three, and each clear would load them again.
    "CLAUDE_CODE_DISABLE_BUNDLED_SKILLS": "1",
    "CLAUDE_CODE_DISABLE_WORKFLOWS": "1",
    "CLAUDE_AGENT_SDK_DISABLE_BUILTIN_AGENTS": "1",
}
UNUSED_PLUGINS = ("agents-md", "plugin-authoring", "verbs")
# For a cloud provider, the engine maps an older model by its dated name only.
DATED_NAMES = {
    "claude-haiku-4-5": "claude-haiku-4-5-20251001",
    "claude-opus-4-5": "claude-opus-4-5-20251101",
}


Hooks = dict[Any, list[sdk.HookMatcher]]  # by the event that calls them


@dataclass(frozen=True)
class EngineConfig:
    """What every engine is started with."""

    bounds: Bounds
    model: str
    tools: tuple[str, ...]
    system_prompt: str
    max_steps: int
    max_budget_usd: float
    wall: Wall | None
    api_key: str | None = field(repr=False)
    run_query: RunQuery | None  # None if there is no database

    @property
    def workspace(self) -> Path:
        return self.bounds.workspace


def engine_options(
    config: EngineConfig,
    start: StartOptions,
    temp_folders: TempFolders,
    guard: CallGuard,
    hooks: Hooks,
) -> sdk.ClaudeAgentOptions:
    # The model is told of this path, and Write refuses one that leads through a link.
    workspace = os.path.realpath(config.workspace)
    rules = {TOOL_RULES[tool] for tool in config.tools}
    rules |= {f"{use}({as_pattern(temp_folders.for_commands)}/**)" for use in ("Read", "Edit")}
    return sdk.ClaudeAgentOptions(
        cwd=workspace,
        model=DATED_NAMES.get(config.model, config.model) if on_cloud() else config.model,
        # A snapshot would double each transcript, and hold old conversations to an old prompt.
        system_prompt={"type": "custom", "prompt": config.system_prompt, "snapshot": False},
        tools=list(config.tools),
        allowed_tools=sorted(filter(None, rules)),
        # bypassPermissions refuses to run as root, and would confine nothing.
        permission_mode="dontAsk",
        # With any source, a hook or a CLAUDE.md that one turn writes takes effect in the next.
        setting_sources=[],
        strict_mcp_config=True,
        extra_args={
            "safe-mode": None,  # no search for skills, plugins or styles either
            "thinking-display": "summarized",  # by default, thinking is billed but empty
        },
        settings=json.dumps(engine_settings(config.bounds, temp_folders)),
        hooks=hooks,
        max_turns=config.max_steps,
        max_budget_usd=start.budget_usd or config.max_budget_usd,
        output_format=start.schema and {"type": "json_schema", "schema": start.schema},
        include_partial_messages=True,
        max_buffer_size=64 << 20,  # a PDF of 20 MB comes twice in one message, in base64
        env=engine_variables(config) | temp_folders.variables() | guard.variables(),
    )


def engine_variables(config: EngineConfig) -> dict[str, str]:
    variables = {name: os.environ.get(name, value) for name, value in ENGINE_DEFAULTS.items()}
    variables |= ENGINE_VARIABLES
    if config.api_key is not None:
        variables["ANTHROPIC_API_KEY"] = config.api_key
    if config.wall:
        search_paths = {name: os.environ[name] for name in SEARCH_PATHS if name in os.environ}
        variables |= without_relative_paths(search_paths)
        variables |= {"CLAUDE_CODE_SHELL": str(SHELL), "BASH_ENV": ""}
    variables["PATH"] = with_our_python(variables.get("PATH", os.environ.get("PATH")))
    variables["MATPLOTLIBRC"] = chart_style()  # commands get another MPLCONFIGDIR
    if "CLAUDE_CONFIG_DIR" in os.environ:
        # The engine would look for a relative path in the workspace.
        variables["CLAUDE_CONFIG_DIR"] = str(config_dir())
    return variables


def chart_style() -> str:
    """The operator's file, whether or not there is one."""
    named = os.environ.get("MATPLOTLIBRC") or os.environ.get("MPLCONFIGDIR")
    path = os.path.abspath(named or Path.home() / ".config/matplotlib")
    return path if os.path.isfile(path) else os.path.join(path, "matplotlibrc")


def engine_settings(bounds: Bounds, temp_folders: TempFolders) -> dict[str, object]:
    # The file tools may otherwise read every transcript, and a running command's output.
    private = [str(config_dir()), str(temp_folders.for_engine), *bounds.private_in_workspace()]
    hidden = list(map(as_pattern, private))
    if not bounds.is_all_writable:
        hidden.append("./.*")
    return {
        # Without this, another Claude session on this machine could start a turn.
        "crossSessionInbound": "refuse",
        "enabledPlugins": {f"cc-plugin-{name}@builtin": False for name in UNUSED_PLUGINS},
        "permissions": {"deny": [f"Read({path}{part})" for path in hidden for part in ("", "/**")]},
    }


def as_pattern(path: str | Path) -> str:
    return "/" + re.sub(r"[][()?\\]", "*", str(path))  # those are a rule's own signs


def on_cloud() -> bool:
    return uses("BEDROCK") or uses("VERTEX")


def uses(provider: str) -> bool:
    flag = os.environ.get(f"CLAUDE_CODE_USE_{provider}", "")
    return flag.strip().lower() in ("1", "true", "yes", "on")


# --- The Query tool ---
# It runs in the server, so the engine never has the database's URL. `CallGuard` rules on it as on a
# command.

QUERY_SERVER = "database"
QUERY_PREFIX = f"mcp__{QUERY_SERVER}__"  # the engine's, for a tool of ours
QUERY_DESCRIPTION = (
    "Runs one SELECT on the team's PostgreSQL, read-only, and gives the row count, the types and "
    "the first rows. Commands cannot reach the database. Aggregate in SQL. For a chart, or to join "
    "with a file, save the rows and read them with pd.read_parquet. Its decimals are exact, so "
    "use astype(float) to plot them."
)
QUERY_INPUT = {
    "type": "object",
    "properties": {
        "sql": {"type": "string"},
        "save_as": {"type": "string", "description": "A plain name in $OUT, such as rows.parquet."},
    },
    "required": ["sql"],
    "additionalProperties": False,
}
RunQuery = Callable[[str, str, str | None], Awaitable[str]]  # session id, SQL and `save_as`


class QueryFailed(Exception):
    """With words for the model."""


def with_query_tool(
    options: sdk.ClaudeAgentOptions, run_query: RunQuery, session_id: Callable[[], str]
) -> sdk.ClaudeAgentOptions:
    @sdk.tool("Query", QUERY_DESCRIPTION, QUERY_INPUT)
    async def query(call: dict[str, Any]) -> dict[str, Any]:
        try:
            text = await run_query(session_id(), call["sql"], call.get("save_as"))
        except QueryFailed as failure:
            return {"content": [{"type": "text", "text": str(failure)}], "is_error": True}
        return {"content": [{"type": "text", "text": text}]}

    return replace(
        options,
        mcp_servers={QUERY_SERVER: sdk.create_sdk_mcp_server(QUERY_SERVER, tools=[query])},
        allowed_tools=[*options.allowed_tools, QUERY_PREFIX + query.name],
    )


def plain_name(tool_name: str) -> str:
    return tool_name.removeprefix(QUERY_PREFIX)


# --- Reading transcripts ---

TITLE_CHARS = 100
CLOCK_SLACK_SECONDS = 1  # some file systems keep coarse times
LONGEST_FOLDER_NAME = 200  # the engine cuts a longer one, and adds a hash

HistoryEvent = Progress | UserMessage


@dataclass(frozen=True)
class Transcript:
    """A conversation, as its transcript has it."""

    rows: tuple[Row, ...] = ()

    @property
    def deferred_call(self) -> Approval | None:
        """The last deferred call, unless its result or a new question came after it."""
        call = None
        for row in self.rows:
            if row.deferred_call:
                call = row.deferred_call
            elif row.question is not None or (call and call["tool_id"] in row.returned_calls):
                call = None
        return call

    @property
    def last_row_id(self) -> str | None:
        return next((row.id for row in reversed([*self._rows_once()]) if row.id), None)

    def memory(self) -> Memory:
        """A reminder counts once the model has replied to it, and until a compaction."""
        memory = Memory()
        unanswered: list[str] = []
        for row in self._rows_once():
            if row.is_compaction or row.question is not None:
                unanswered = []
            for topic in memory if row.is_compaction else ():
                memory.doubt(topic)
            for mark in filter(None, map(VERSION_MARK.match, row.reminders)):
                memory.doubt(mark["topic"])
                unanswered.append(mark.string)
            while row.is_from_model and unanswered:
                memory.take_in(unanswered.pop(0))
        return memory

    def _rows_once(self) -> Iterator[Row]:
        seen: set[str | None] = set()
        for row in self.rows:
            if row.id not in seen:  # a compaction writes some rows again
                seen.add(row.id)
                yield row

    def history(self) -> History:
        history = History([], [])
        output_calls: set[object] = set()  # which a stream does not show either
        for row in self._rows_once():
            for event in row.events:
                if event.get("tool_name") == OUTPUT_TOOL:
                    output_calls.add(event.get("tool_id"))
                if event.get("tool_id") not in output_calls:
                    history.events.append(event)
                    history.offsets.append(row.offset)
        return history


NOTHING_PENDING = Transcript()  # for a conversation that exists, and has no deferred call


class History(NamedTuple):
    events: list[HistoryEvent]
    offsets: list[int]  # where each is in the transcript

    def count_before(self, transcript_size: int) -> int:
        """How many events there were when the transcript had that size."""
        return bisect.bisect_left(self.offsets, transcript_size)


class Summary(NamedTuple):
    updated: float
    session_id: str
    title: str

    @classmethod
    def of(cls, session_id: str, first_question: str, updated: float) -> Summary:
        return cls(updated, session_id, first_question.strip()[:TITLE_CHARS])


class TranscriptFile(NamedTuple):
    modified: float
    size: int
    path: str


class Transcripts:
    """One workspace's transcripts. No public call of the SDK gives what we need of them."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._summaries: dict[TranscriptFile, Summary | None] = {}

    def read(self, session_id: str) -> Transcript | None:
        with unless_unreadable(), self.path(session_id).open("rb") as file:
            rows = tuple(rows_in(file, CHAINED))
            if self._first_question(rows) is not None:
                return Transcript(rows)
        return None

    def totals(self, session_id: str) -> Totals:
        """Those that an engine would count on from, if it resumed the conversation now."""
        rows = self._latest_rows(session_id, b'"cost-state"')
        return next((row.totals for row in rows if row.totals), Totals())

    def newest(self, count: int, unsaved: list[Summary]) -> list[Summary]:
        """`unsaved` stand in for conversations so new that the engine has not yet written them."""
        files = sorted(self._files(), reverse=True)
        cached = self._summaries
        summaries = {file: cached[file] for file in files if file in cached}
        self._summaries = summaries
        stand_ins = {each.session_id: each for each in unsaved}
        found: list[Summary] = []  # oldest first
        for file in files:
            # No message is newer than its file, so from here on none can make the list.
            if len(found) >= count and found[-count].updated > file.modified + CLOCK_SLACK_SECONDS:
                break
            if file not in summaries:
                summaries[file] = self._summary(Path(file.path))
            if summary := summaries[file]:
                bisect.insort(found, summary)
                stand_ins.pop(summary.session_id, None)
        return sorted([*found, *stand_ins.values()], reverse=True)[:count]

    def size_if_turn_stored(
        self, session_id: str, size_before: int, last_message_id: str | None
    ) -> int | None:
        """The file's size, unless a row of the turn is missing. Each names the row before it."""
        with unless_unreadable(), self.path(session_id).open("rb") as file:
            file.seek(size_before)
            new_rows = list(rows_in(file, CHAINED))
            size = file.tell()
            needed = {last_message_id} | {row.parent_id for row in new_rows}
            needed_earlier = needed - {None} - {row.id for row in new_rows}
            for row in rows_in(lines_backwards(file, end=size_before), CHAINED):
                if not needed_earlier:
                    break
                needed_earlier.discard(row.id)
            return size if new_rows and not needed_earlier else None
        return None

    def api_error(self, session_id: str, after: int) -> str:
        """The API's own words about the latest failed call that is stored past that many bytes."""
        rows = self._latest_rows(session_id, b'"api_error"', after)
        return next((row.api_error for row in rows if row.api_error), "")

    def _latest_rows(self, session_id: str, mark: bytes, after: int = 0) -> Iterator[Row]:
        with unless_unreadable(), self.path(session_id).open("rb") as file:
            yield from rows_in(lines_backwards(file, after), mark)

    def size(self, session_id: str) -> int:
        """0 if there is no transcript."""
        try:
            # Unlike a stat, opening it refreshes a network share's cache.
            with self.path(session_id).open("rb") as file:
                return file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return 0

    def side_folder(self, session_id: str) -> Path:
        """The engine's folder for a conversation's long outputs, which is deleted with it."""
        return self.path(session_id).with_suffix("")

    def _summary(self, path: Path) -> Summary | None:
        with unless_unreadable(), path.open("rb") as file:
            question = self._first_question(rows_in(file, ASKED))
            if question is not None:
                times = (row.time for row in rows_in(lines_backwards(file), CHAINED) if row.events)
                return Summary.of(path.stem, question, next(times, 0.0))
        return None

    def _first_question(self, rows: Iterable[Row]) -> str | None:
        """None for a blank engine's file, and for another workspace's conversation.

        The engine gives /data/a-b and /data/a/b the same folder.
        """
        first = None
        for row in rows:
            if row.question is not None:
                first = first or row.question
                # Any will do, so that a damaged path hides nothing.
                if folder_identity(Path(row.workspace)) == folder_identity(self._workspace):
                    return first
        return None

    def _files(self) -> Iterator[TranscriptFile]:
        for folder in self.folders():
            with unless_unreadable(), os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.endswith(".jsonl"):
                        with suppress(OSError):
                            status = entry.stat()
                            yield TranscriptFile(status.st_mtime, status.st_size, entry.path)

    def path(self, session_id: str) -> Path:
        paths = [folder / f"{session_id}.jsonl" for folder in self.folders()]
        return next(filter(os.path.exists, paths), paths[0])

    def folders(self) -> list[Path]:
        return folders_named_for(self._workspace, config_dir() / "projects")


def folders_named_for(workspace: Path, parent: Path) -> list[Path]:
    """The folders in `parent` that the engine may have named after the workspace's path."""
    names = [sdk.project_key_for_directory(workspace)]
    real_path = os.path.realpath(workspace)
    if not real_path.isascii():
        # The SDK's spelling can then be wrong: the engine gives a dash for each UTF-16 unit.
        two_for_an_emoji = re.sub("[\U00010000-\U0010ffff]", "--", real_path)
        name = re.sub("[^a-zA-Z0-9]", "-", two_for_an_emoji)
        if len(name) <= LONGEST_FOLDER_NAME:
            names.append(name)
        else:
            names += [each.name for each in parent.glob(f"{name[:LONGEST_FOLDER_NAME]}-*")]
    return [parent / name for name in dict.fromkeys(names)]


def config_dir() -> Path:
    """Where the engine keeps conversations and the login."""
    named = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude").absolute()
    return Path(unicodedata.normalize("NFC", str(named)))  # the engine composes its accents


# --- Writing to transcripts ---

PROBE_BYTES = 1 << 17  # more than a conversation's first turn takes
MOST_BURIED_BYTES = 1 << 19
ENGINE_FILE = ".claude.json"  # the engine's own state, with the id of the last conversation


def point_to_end(path: Path, last_row_id: str) -> None:
    """An engine resumes from the row that the last one to leave has named.

    If a signal ended one that had been left behind, that is not the last row.
    """
    with path.open("a+b") as file:
        last = next(rows_in(lines_backwards(file), b'"last-prompt"'), None)
        if last and last.points_to != last_row_id:
            pointer = {"type": "last-prompt", "leafUuid": last_row_id, "sessionId": path.stem}
            append_line(file, json.dumps(pointer, separators=(",", ":")).encode() + b"\n")


def bring_deferred_call_forward(path: Path) -> None:
    """The engine looks in the last 1 MiB only, and a picture read beside the call can fill it."""
    with path.open("a+b") as file:
        buried_bytes = 0
        for line in lines_backwards(file):
            if any(row.deferred_call for row in rows_in([line], b'"hook_deferred_tool"')):
                if buried_bytes and buried_bytes + len(line) > MOST_BURIED_BYTES:
                    append_line(file, line)
                return
            buried_bytes += len(line)


def append_line(file: BinaryIO, line: bytes) -> None:
    """A killed engine can leave half a line."""
    file.seek(-1, os.SEEK_END)
    file.write(line if file.read() == b"\n" else b"\n" + line)


def delete_transcript(path: Path) -> None:
    path.unlink(missing_ok=True)
    shutil.rmtree(path.with_suffix(""), ignore_errors=True)


def delete_if_empty(path: Path) -> bool:
    """An engine writes to its conversation as it leaves, even a blank or a deleted one."""
    with suppress(OSError), path.open("rb") as file:
        if all(row.question is None for row in rows_in(file, ASKED)):
            delete_transcript(path)
            return True
    return False


def remove_traces(session_id: str) -> None:
    """What else names a deleted conversation, once its engine has gone."""
    config = config_dir()
    shutil.rmtree(config / "session-env" / session_id, ignore_errors=True)
    copies = config.glob(f"backups/{ENGINE_FILE}*")
    live_engines = config.glob("sessions/*.json")  # another replica's may still be in it
    for path in (config / ENGINE_FILE, *copies, *live_engines):
        # In place and at the same length, since an engine may be reading or replacing it.
        with suppress(OSError), path.open("r+b") as file:
            for named in re.finditer(session_id.encode(), file.read()):
                os.pwrite(file.fileno(), str(uuid.UUID(int=0)).encode(), named.start())


def write_a_probe(folder: Path) -> None:
    """Raises whatever would keep an engine from writing in that folder, or from making it."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    with tempfile.TemporaryFile(dir=nearest) as probe:
        probe.write(bytes(PROBE_BYTES))  # an empty file would fit on a full disk


def engine_file_damage() -> str | None:
    """With that file damaged, no engine starts. It may hold a person's login, so we leave it."""
    has_own_folder = bool(os.environ.get("CLAUDE_CONFIG_DIR"))
    path = (config_dir() if has_own_folder else Path.home()) / ENGINE_FILE
    try:
        with suppress(OSError):
            # As the engine reads it, which also mends an empty one.
            json.loads(path.read_text("utf-8-sig", errors="replace") or "{}")
    except ValueError:
        place = "CLAUDE_CONFIG_DIR" if has_own_folder else "the server's home folder"
        return f"{ENGINE_FILE} in {place} is damaged, so no engine can start. Remove or restore it."
    return None


# --- Rows ---

# Most of a transcript is not worth parsing, so each reader names bytes that its lines must hold.
CHAINED = b'"parentUuid"'  # every message, and whatever else the model was told
ASKED = b'"promptSource"'
# What the engine puts in place of the result of a call that was stopped, or had a no.
NOT_RESULTS = (
    "The user doesn't want to proceed",
    "[Request interrupted",
    "[Tool call interrupted",
    "A PreToolUse hook deferred this call, so",
)
DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


@dataclass(slots=True)
class Row:
    """What we use of one line of a transcript."""

    id: str | None
    parent_id: str | None
    offset: int  # of its line, from where the reading began
    events: list[HistoryEvent]  # what a client may see of it
    time: float = 0.0  # if it has events
    question: str | None = None
    workspace: str = ""  # if it is a question
    returned_calls: tuple[str, ...] = ()
    deferred_call: Approval | None = None
    totals: Totals | None = None
    points_to: str | None = None  # the row that the conversation is to go on from
    api_error: str | None = None
    reminders: tuple[str, ...] = ()
    is_from_model: bool = False
    is_compaction: bool = False


def rows_in(lines: Iterable[bytes], mark: bytes) -> Iterator[Row]:
    """The only place that drops a damaged line, such as the half that a killed engine leaves."""
    offset = 0
    for line in lines:
        if mark in line:
            with suppress(*DAMAGE):
                yield parse_row(json.loads(line), offset)
        offset += len(line)


def parse_row(raw: dict[str, Any], offset: int) -> Row:
    row = Row(as_id(raw.get("uuid")), as_id(raw.get("parentUuid")), offset, events=[])
    match raw:
        # The engine's own notes to the model are user messages too, but have no promptSource.
        case {"promptSource": "sdk", "message": {"content": content}}:
            text, *reminders = texts_in(content)
            row.question = text
            row.reminders = tuple(reminders)
            row.workspace = os.fspath(raw["cwd"])
            row.events = [UserMessage(type="user_message", text=text)]
        case {"attachment": {"type": "hook_additional_context", "content": [*reminders]}}:
            row.reminders = tuple(map(str, reminders))
        case {"subtype": "compact_boundary"}:
            row.is_compaction = True
        case {"attachment": {"type": "structured_output", "data": output}}:
            row.events = [Delta(type="text_delta", text=json.dumps(output, ensure_ascii=False))]
        case {"attachment": {"type": "hook_deferred_tool", "toolUseID": str(tool_id)} as call}:
            row.deferred_call = approval_of(tool_id, call["toolName"], call["toolInput"])
        case {"message": {"model": "<synthetic>"}}:
            pass  # the engine's error, dressed as the model's reply
        case {"message": {"content": [*blocks]}}:
            row.is_from_model = raw["type"] == "assistant"
            row.events = list(events_in(blocks, from_model=row.is_from_model))
            row.returned_calls = tuple(
                each["tool_use_id"] for each in blocks if "tool_use_id" in each
            )
        case {"type": "last-prompt"}:
            row.points_to = as_id(raw.get("leafUuid"))
        case {"type": "cost-state"}:
            row.totals = parse_totals(raw)
        case {"subtype": "api_error"}:
            row.api_error = str(raw["error"].get("message"))
    if row.events:
        row.time = datetime.fromisoformat(raw["timestamp"]).timestamp()
    return row


def texts_in(content: Any) -> Iterator[str]:
    for block in [{"text": content}] if isinstance(content, str) else content:
        match block:
            case {"text": str(text)}:
                yield text


def as_id(value: object) -> str | None:
    return value if isinstance(value, str) else None


def parse_totals(raw: dict[str, Any]) -> Totals:
    by_model = {
        model: {name: int(usage.get(name, 0)) for name in USAGE_COUNTS.values()}
        for model, usage in raw["modelUsage"].items()
    }
    return Totals(float(raw["totalCostUSD"]), by_model)


def events_in(blocks: list[Any], *, from_model: bool) -> Iterator[HistoryEvent]:
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)} if from_model:
                yield Delta(type="text_delta", text=text)
            case {"type": "tool_use", "id": str(tool_id), "name": str(name)}:
                arguments = block["input"]
                yield tool_use_start(
                    tool_id, name, clip(arguments) if too_deep(arguments) else arguments
                )
            case {"is_error": True, "content": str(text)} if text.startswith(NOT_RESULTS):
                pass
            case {"type": "tool_result", "tool_use_id": str(tool_id)}:
                yield tool_result(tool_id, block.get("content"), block.get("is_error"))


# --- An engine's process ---

START_SECONDS = 30
START_POLL_SECONDS = 0.1  # how often to check that a starting engine is still there
EXIT_SECONDS = 3  # an engine that has not left by now is killed
RESULT_SECONDS = 1  # to wait for a result after an interrupt; a prompt that never arrived has none
INTERRUPTS = 20  # sent in that time


class Process:
    """Starts and ends an engine's process, in bounded time whatever state that is in."""

    def __init__(self, options: sdk.ClaudeAgentOptions, temp_folders: TempFolders) -> None:
        self.client = sdk.ClaudeSDKClient(replace(options, stderr=self._on_stderr))
        self.temp_folders = temp_folders
        self.info: dict[str, Any] = {}
        self._connecting: asyncio.Task[None] | None = None
        self._schema_error: str | None = None
        self._lifeline: tuple[int, ...] = ()

    async def start(self) -> None:
        await self.temp_folders.create()
        # A task that is never cancelled, because the SDK would then wait 10 s for a frozen engine.
        self._connecting = asyncio.create_task(self._connect())
        await asyncio.wait([self._connecting], timeout=START_SECONDS)
        if not self._connecting.done():
            raise EngineError(f"It did not start in {START_SECONDS} s.")
        if self._schema_error and self._connecting.exception():
            raise Failure("bad_schema", f"output_schema{clip(self._schema_error)}")
        self._connecting.result()
        self._end_with_the_server()
        self.info = await self.client.get_server_info() or {}

    async def _connect(self) -> None:
        """The SDK reports a crash, but waits a minute for an engine that left with status 0.

        One does that if Ctrl-C reaches it as it starts.
        """
        handshake = asyncio.create_task(self.client.connect())
        while not handshake.done():
            if self._left_quietly():
                handshake.cancel()
                await asyncio.gather(handshake, return_exceptions=True)
                raise EngineError("It exited as it started.")
            await asyncio.wait([handshake], timeout=START_POLL_SECONDS)
        handshake.result()

    def _end_with_the_server(self) -> None:
        """Left alone, a killed server's engine would finish its turn, and be paid for.

        The kernel signals a pipe's owner when one end closes, which both do as this process dies.
        """
        pid = self._pid()
        if pid and sys.platform == "linux":
            self._lifeline = os.pipe()
            for end in self._lifeline:
                fcntl.fcntl(end, fcntl.F_SETOWN, pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGTERM)  # on which it ends its command
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    async def forget(self, message_id: str | None) -> None:
        """Take back that message, and then each that is left. The SDK has no call for this."""
        assert self.client._query
        while message_id:
            request = {"subtype": "rewind_conversation", "target_message_uuid": message_id}
            try:
                reply = await self.client._query._send_control_request(request)
            except Exception as error:  # the SDK gives it no type
                raise EngineError(f"It did not rewind: {error}") from None
            message_id = next(iter(reply.get("lastKeptUuids", [])), None)

    async def close(self, on_message: Callable[[sdk.Message], None] | None, *, kill: bool) -> None:
        """`on_message` is given if it may be in a turn, and gets what it says as it is stopped."""
        deadline = asyncio.get_running_loop().call_later(EXIT_SECONDS, self.kill)
        with suppress(Exception):
            if self._connecting:
                await self._connecting
            if kill:
                self.kill()
            if on_message:  # merely disconnecting would let it work on for five seconds
                await self._interrupt(on_message)
        with suppress(Exception):
            await self.client.disconnect()
        deadline.cancel()
        for end in self._lifeline:
            os.close(end)
        await asyncio.to_thread(self.temp_folders.remove)

    async def _interrupt(self, on_message: Callable[[sdk.Message], None]) -> None:
        async def insist() -> None:
            # An interrupt that arrives before the prompt is ignored, so it is repeated.
            for _ in range(INTERRUPTS):
                await self.client.interrupt()
                await asyncio.sleep(RESULT_SECONDS / INTERRUPTS)

        async def drain() -> None:
            # The result queues behind unread messages, and the SDK leaks a pipe if any remain.
            async for message in self.client.receive_response():
                on_message(message)

        steps = [asyncio.create_task(insist()), asyncio.create_task(drain())]
        await asyncio.wait(steps, return_when=asyncio.FIRST_COMPLETED)
        for step in steps:
            step.cancel()
        await asyncio.gather(*steps, return_exceptions=True)  # both fail if it is dead

    def fit(self) -> bool:
        return self._pid() is not None and self.temp_folders.intact()

    def kill(self) -> None:
        if pid := self._pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _pid(self) -> int | None:
        """While it runs."""
        child = self._child()
        return child.pid if child and child.returncode is None else None

    def _left_quietly(self) -> bool:
        child = self._child()
        return child is not None and child.returncode == 0

    def _child(self) -> Any:
        """The SDK has no public way to an engine that does not respond."""
        return getattr(self.client._transport, "_process", None)

    def _on_stderr(self, line: str) -> None:
        if self.client.options.output_format and "--json-schema" in line:
            self._schema_error = line.partition("--json-schema")[2]
        warn("engine_stderr", clip(line))


# --- Temp folders ---

LONGEST_LINE = 64 << 20  # of what a program of the kit prints


class TempFolders:
    """Two for each engine, or for the catalogue: its own, and that of its commands."""

    def __init__(self, config: EngineConfig) -> None:
        name = secrets.token_hex(4)
        self._bounds = config.bounds
        self._wall = config.wall
        self._root = config.bounds.temp_root
        self.for_engine = self._root / f"engine-{name}"
        self.for_commands = self._root / f"commands-{name}"
        self._env_file = self.for_engine / "env"  # shell lines that run before each command
        self._policy_file = self.for_engine / "policy"
        self._root_lock: int | None = None

    def variables(self) -> dict[str, str]:
        names = ("TMPDIR", "CLAUDE_CODE_TMPDIR", "XDG_CACHE_HOME")
        variables = dict.fromkeys(names, str(self.for_engine))
        variables["CLAUDE_ENV_FILE"] = str(self._env_file)
        return variables | (self._wall.variables(self._policy_file) if self._wall else {})

    def state_policy(self, session_id: str) -> None:
        """For the commands that start from now on."""
        if self._wall:
            policy = self._bounds.policy(self._bounds.folders_of(session_id), self.for_commands)
            self._wall.state(policy, self._policy_file)

    async def start_reader(self, command: list[str]) -> asyncio.subprocess.Process:
        """A program of the kit that parses users' files, so it is confined and can change none."""
        if self._wall:
            self._wall.state(self._bounds.policy([], self.for_commands), self._policy_file)
            command = self._wall.launching(command, self._policy_file)
        ours = {"TMPDIR": str(self.for_commands), "PYTHONPATH": str(KIT)}
        return await asyncio.create_subprocess_exec(
            *command,
            env=without_relative_paths(plain_variables() | ours),
            cwd=self._bounds.workspace,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            limit=LONGEST_LINE,
            start_new_session=True,  # Ctrl-C is for the server
        )

    async def create(self) -> None:
        async with asyncio.timeout(START_SECONDS):
            while not self._hold_root():
                await asyncio.sleep(START_POLL_SECONDS)
        self.for_engine.mkdir(0o700)
        self.for_commands.mkdir(0o700)
        self._env_file.write_text(self._before_each_command())

    def _hold_root(self) -> bool:
        """Against `remove_temp_root` and systemd's cleaner. False while a server is removing it."""
        self._root.mkdir(0o700, exist_ok=True)
        with suppress(BlockingIOError, FileNotFoundError), ExitStack() as unless_held:
            lock = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            unless_held.callback(os.close, lock)
            if os.fstat(lock).st_uid != os.getuid():
                raise EngineError(f"Another user owns {self._root}. Remove it, or set TMPDIR.")
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock), self._root.stat()):
                self._root_lock = lock
                unless_held.pop_all()
        return self._root_lock is not None

    def _before_each_command(self) -> str:
        # Each conversation has a TMPDIR of its own, so that none overwrites another's drafts.
        exported = {"TMPDIR": str(self.for_commands), **relative_search_paths()}
        for_the_kit = {
            "kit": str(KIT),
            "fonts": str(FontCache.folder_in(self._root)),
            "results": os.path.join(os.path.realpath(self._bounds.workspace), RESULTS),
        }
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in exported.items()]
        lines += [f"{name}={shlex.quote(value)}\n" for name, value in for_the_kit.items()]
        return "".join(lines) + '. "$kit/before_command.sh"\n'

    def has_font_cache(self) -> bool:
        return os.path.exists(self.for_commands / "matplotlib")

    async def empty_for_commands(self) -> None:
        """So that what one conversation's commands left does not reach the next."""
        with suppress(OSError):
            self.for_commands.rmdir()  # most conversations leave nothing, and need no thread
        if os.path.lexists(self.for_commands):
            await asyncio.to_thread(remove_tree, self.for_commands)
        self.for_commands.mkdir(0o700)

    def intact(self) -> bool:
        """An engine outlives a temp cleaner, and then fails every command."""
        return os.path.exists(self.for_commands) and os.path.exists(self._env_file)

    def remove(self) -> None:
        remove_tree(self.for_engine)
        remove_tree(self.for_commands)
        if self._root_lock is not None:
            os.close(self._root_lock)


class FontCache:
    """matplotlib's list of fonts, which takes each conversation's first chart 0.3 s to build.

    The server builds its own, since one that a command had made could carry anything to the next
    conversation. It waits until somebody draws a chart.
    """

    def __init__(self, temp_root: Path) -> None:
        self._folder = self.folder_in(temp_root)
        self._building: asyncio.Task[None] | None = None
        self._has_failed = False

    @staticmethod
    def folder_in(temp_root: Path) -> Path:
        return temp_root / "fonts"

    def build_if_missing(self) -> None:
        is_building = self._building is not None and not self._building.done()
        if not (is_building or self._has_failed or self._folder.exists()):
            self._building = asyncio.create_task(asyncio.to_thread(self._build))

    async def built(self) -> None:
        if self._building:
            await self._building

    def _build(self) -> None:
        # With -P and outside the workspace, it imports nothing that a command has written.
        command = [sys.executable, "-P", "-c", "import matplotlib.font_manager"]
        variables = plain_variables() | {"MATPLOTLIBRC": os.devnull}
        with suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder.parent) as parent:
            draft = os.path.join(parent, "fonts")
            self._has_failed = run(command, variables | {"MPLCONFIGDIR": draft}).returncode != 0
            if not self._has_failed:
                os.rename(draft, self._folder)


def remove_temp_root(root: Path) -> None:
    """Unless another server's engines are using it."""
    with suppress(OSError), ExitStack() as stack:
        lock = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_tree(root)


def remove_tree(path: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    # A command can leave what that cannot remove: read-only folders, or a thousand levels.
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            run(["chmod", "-R", "u+rwx", str(path)])
        if os.path.lexists(path):
            run(["rm", "-rf", str(path)])


# --- Bounds ---
# From a setting to a confined command: `Bounds` holds the settings. Before each call, `CallGuard`
# holds a file tool to them, or has them stated as a policy. The engine starts each command through
# the kit's launcher, which reads that policy.

RESULTS = "out"  # in the workspace, with a folder for each conversation
DRAFT = re.compile(r"\.upload-[0-9a-f]+")  # a file that the server has yet to finish
# Each hidden name slows every command. These are Grep's list, a Mac's notes on files, and drafts.
NO_SECRET = re.compile(rf"\.ignore|\.DS_Store|\._.*|{DRAFT.pattern}")
# A confined command sees these variables of ours and no others, since a secret can have any name.
PLAIN_VARIABLES = (
    "PATH", "HOME", "USER", "LOGNAME", "SHELL", "PWD", "TERM", "TMPDIR", "TZ", "LANG", "LC_*",
    "LD_LIBRARY_PATH", "PYTHON*", "MPL*", "MATPLOTLIBRC", "*_NUM_THREADS",
)  # fmt: skip
# Those that we or the engine set, and that a command may have too.
ADDED_VARIABLES = (
    "PATH", "SHELL", "TMPDIR", "PYTHONPATH", "PYTHONUNBUFFERED", "MATPLOTLIBRC", "CLAUDE_PID",
    "CLAUDE_CODE_SESSION_ID",
)  # fmt: skip
CREDENTIAL_FILE_VARIABLES = (
    "ANALYST_*_FILE", "ANTHROPIC_API_KEY_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "AWS_*_FILE",
    "CLAUDE_CODE_CLIENT_KEY",
)  # fmt: skip
CREDENTIALS_AT_HOME = (
    ".claude", ".claude.json", ".netrc", ".git-credentials", ".pgpass", ".npmrc", ".pypirc",
    ".docker", ".kube", ".config/gh", ".ssh", ".aws", ".azure", ".gnupg", ".config/gcloud",
)  # fmt: skip
IN_A_VIRTUAL_ENVIRONMENT = ("bin", "lib", "lib64", "share", "pyvenv.cfg")  # not a .env beside them
FONTS_AT_HOME = (".fonts", ".local/share/fonts", ".config/fontconfig", "Library/Fonts")
Policy = dict[str, list[str]]  # as analyst_kit/wall/policy.py describes it


@dataclass(frozen=True)
class Bounds:
    """What the agent may write and read."""

    workspace: Path
    writable: tuple[str, ...] = ()  # folders of the workspace, beside the conversation's own
    readable: tuple[Path, ...] = ()

    @property
    def is_all_writable(self) -> bool:
        return "." in self.writable

    @cached_property
    def temp_root(self) -> Path:
        """The same after a restart, which can so clear what a killed server left."""
        digest = hashlib.sha256(b"%d %s" % (os.getuid(), bytes(self.workspace))).hexdigest()
        return Path(os.path.realpath(tempfile.gettempdir()), f"analyst-{digest[:8]}")

    def folders_of(self, session_id: str) -> list[str]:
        """Those of the workspace in which that conversation may write."""
        return [f"{RESULTS}/{session_id}", *self.writable]

    def where_to_save(self, session_id: str) -> str:
        text = f"Your folder is {RESULTS}/{session_id}/, which commands know as $OUT."
        if self.is_all_writable:
            return f"{text} Save new files there, unless asked for another place."
        if self.writable:
            text += f" If asked to, you may also write in {json.dumps(self.writable)}."
        return f"{text} Save files there, and drafts in $TMPDIR. All else is read-only."

    def allows_writing(self, session_id: str, own_temp: Path, path: str) -> bool:
        """To a file tool. The engine takes `..` away before the kernel follows a link."""
        workspace = Path(os.path.realpath(self.workspace))
        folders = [own_temp, *(workspace / folder for folder in self.folders_of(session_id))]
        given = workspace / path.strip()
        try:
            readings = [Path(os.path.realpath(each)) for each in (given, os.path.normpath(given))]
        except ValueError:
            return False
        return all(
            any(map(reading.is_relative_to, folders))
            and (self.is_all_writable or not has_another_name(reading))
            for reading in readings
        )

    def policy(self, folders: list[str], own_temp: Path) -> Policy:
        """For a command that may write in those of the workspace. An upload can outdate it."""
        workspace = Path(os.path.realpath(self.workspace))
        return {
            "write": [str(own_temp), *(str(workspace / folder) for folder in folders)],
            "read": [str(self.workspace), *self._always_readable],
            "hide": [*self._always_hidden, *self._dotted_paths(workspace)],
            "keep": [*plain_variables(), *ADDED_VARIABLES],
        }

    def private_in_workspace(self) -> list[str]:
        workspace = os.path.realpath(self.workspace)
        paths = map(os.path.realpath, private_paths())
        return [path for path in paths if is_in(path, [workspace])]

    def _dotted_paths(self, workspace: Path) -> list[str]:
        """Less links, which open nothing by themselves."""
        if self.is_all_writable or not workspace.is_dir():
            return []
        names = (name for name in os.listdir(workspace) if name[0] == ".")
        paths = [workspace / name for name in names if not NO_SECRET.fullmatch(name)]
        return [str(path) for path in paths if not path.is_symlink()]

    @cached_property
    def _always_hidden(self) -> list[str]:
        closed = [folder for folder in personal_folders() if not is_in(folder, self.readable)]
        return [*private_paths(), *closed, str(self.temp_root)]

    @cached_property
    def _always_readable(self) -> list[str]:
        fonts = [FontCache.folder_in(self.temp_root), *(Path.home() / n for n in FONTS_AT_HOME)]
        return [*map(str, (*self.readable, *fonts, KIT)), chart_style(), *programs_and_libraries()]


def programs_and_libraries() -> list[str]:
    """The operator's own. The launcher adds the system's."""
    personal = personal_folders()
    paths = [entry for entry in entries_of("PATH") if not is_in(entry, personal)]
    paths += [*entries_of("PYTHONPATH"), *entries_of("LD_LIBRARY_PATH")]
    # The folder that the server starts in often has a .env.
    paths = [path for path in paths if not any(is_in(f, [path]) for f in (*personal, "."))]
    python = [sys.executable, site.getusersitepackages()]
    python += {sys.base_prefix} - {"/usr", "/usr/local"}
    python += [os.path.join(sys.prefix, name) for name in IN_A_VIRTUAL_ENVIRONMENT]
    return [*python, *filter(os.path.isabs, paths)]


def personal_folders() -> list[str]:
    """Closed even if they lie in a folder of the system's: home, and a checkout of this."""
    is_a_checkout = KIT.with_name("pyproject.toml").exists()
    return [str(Path.home()), *([str(KIT.parent)] if is_a_checkout else [])]


def is_in(path: str, folders: Iterable[str | Path]) -> bool:
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(os.path.realpath(folder)) for folder in folders)


def has_another_name(path: Path) -> bool:
    with suppress(OSError):
        status = path.lstat()
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 1
    return False


def plain_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if matches(name, PLAIN_VARIABLES)}


def private_paths() -> list[str]:
    """What stays hidden in any readable folder."""
    paths = [str(config_dir()), "/run/secrets"]
    for name, value in sorted(os.environ.items()):
        if value and matches(name, CREDENTIAL_FILE_VARIABLES):
            paths.append(value)
    paths += [f"~/{name}" for name in CREDENTIALS_AT_HOME]
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


# --- The wall ---

LAUNCHER = KIT / "wall" / "launch.py"
TRIAL = KIT / "wall" / "trial.py"


class NoWall(Exception):
    """Says why commands cannot be confined on this machine."""


class Wall(NamedTuple):
    name: str
    back_end: str  # the kit's module that puts it up here

    @classmethod
    def first_that_stands(cls, names: Iterable[str], bounds: Bounds) -> Wall:
        if not os.access(SHELL, os.X_OK):  # the engine would quietly take the plain one
            raise NoWall(f"{SHELL} is not executable")
        policy = cls.encoded(bounds.policy(list(bounds.writable), bounds.temp_root / "trial"))
        reasons = []
        for name in names:
            trial = run([sys.executable, "-IS", str(TRIAL), name], stdin=policy)
            if trial.returncode == 0:
                return cls(name, os.fsdecode(trial.stdout).strip())
            reason = " ".join(os.fsdecode(trial.stderr).split())
            reasons.append(f"{name} cannot stand here ({reason})")
        raise NoWall("; and ".join(reasons))

    @staticmethod
    def encoded(policy: Policy) -> bytes:
        entries = (f"{kind}={value}\0" for kind, values in policy.items() for value in values)
        return os.fsencode("".join(entries))

    def state(self, policy: Policy, policy_file: Path) -> None:
        """In one step, since a command that runs beside this call may be reading the last."""
        draft = policy_file.with_suffix(f".{secrets.token_hex(4)}")
        draft.write_bytes(self.encoded(policy))
        draft.replace(policy_file)

    def launching(self, command: list[str], policy_file: Path) -> list[str]:
        launcher = [sys.executable, "-IS", str(LAUNCHER), self.back_end, str(policy_file)]
        return [*launcher, shlex.join(command)]

    def variables(self, policy_file: Path) -> dict[str, str]:
        # The engine quotes what comes before the last " -", and leaves the rest to the shell. So
        # the two paths go in variables, where no character in them has a meaning.
        arguments = f'-IS "$WALL_LAUNCHER" {self.back_end} "$WALL_POLICY"'
        return {
            "CLAUDE_CODE_SHELL_PREFIX": f"{sys.executable} {arguments}",
            "WALL_LAUNCHER": str(LAUNCHER),
            "WALL_POLICY": str(policy_file),
        }


# --- Outside the wall ---
# The server, the engine and their helpers have no wall, so they must run, import or obey nothing
# that a command or an upload can write. docs/security.md lists what they use.

SHELL = KIT / "shell" / "bash"  # the engine takes only a shell that has this name
# Each names files or folders that a program outside the wall loads code or trust from.
SEARCH_PATHS = (
    "PATH", "HOME", "TMPDIR", "SHELL", "BASH_ENV", "ZDOTDIR", "XDG_CONFIG_HOME",
    "LD_LIBRARY_PATH", "LD_PRELOAD", "LD_AUDIT", "GCONV_PATH", "LOCPATH",
    "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONPYCACHEPREFIX",
    "NODE_PATH", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "SSL_CERT_DIR", "OPENSSL_CONF",
    "RIPGREP_CONFIG_PATH", "FONTCONFIG_FILE", "FONTCONFIG_PATH",
)  # fmt: skip
MOST_LINKS = 40  # the kernel follows no more


def way_round_the_wall(workspace: Path) -> str | None:
    """What the server itself loads from the workspace.

    Keeping it from the engine would not do: the server's next start would still load it.
    """
    loaded = {name: entries_of(name) for name in SEARCH_PATHS} | {
        "CLAUDE_CONFIG_DIR": [str(config_dir())],
        "~/.bashrc": [os.path.expanduser("~/.bashrc")],
        "The service's own code": [str(KIT), sys.executable, sys.prefix],
        "Python's import path": sys.path,
    }
    for name, paths in loaded.items():
        for path in paths:
            if leads_into(Path(path).absolute(), workspace.resolve()):
                return f"{name} leads into the workspace, by {path or '.'}"
    return None


def leads_into(path: Path, folder: Path, links_left: int = MOST_LINKS) -> bool:
    """At any step, since a command could replace a link in the folder that leads out again."""
    for step in (*reversed(path.parents), path):
        parent = Path(os.path.realpath(step.parent))
        if Path(os.path.normpath(parent / step.name)).is_relative_to(folder):
            return True
        if links_left and os.path.islink(step):
            return leads_into(
                parent / os.readlink(step) / path.relative_to(step), folder, links_left - 1
            )
    return False


def entries_of(search_path: str) -> list[str]:
    value = os.environ.get(search_path)
    return value.split(os.pathsep) if value else []


def without_relative_paths(variables: Mapping[str, str]) -> dict[str, str]:
    """The engine works in the workspace, which is where a relative or empty entry would lead."""
    return {
        name: os.pathsep.join(filter(os.path.isabs, value.split(os.pathsep)))
        if name in SEARCH_PATHS
        else value
        for name, value in variables.items()
    }


def relative_search_paths() -> dict[str, str]:
    """Those that commands get back whole, behind the wall."""
    return {
        name: with_our_python(os.environ[name]) if name == "PATH" else os.environ[name]
        for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
        if not all(map(os.path.isabs, entries_of(name)))
    }


def run(
    command: list[str], variables: Mapping[str, str] = os.environ, stdin: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    env = without_relative_paths(variables)
    return subprocess.run(command, env=env, cwd="/", input=stdin, capture_output=True, check=False)


def with_our_python(path: str | None) -> str:
    """First, because it is the one that has pandas."""
    return os.pathsep.join([os.path.dirname(sys.executable), path or os.defpath])


# --- Plumbing ---

log = logging.getLogger("analyst_stream")
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)  # they say nothing of the file being opened
TAIL_BYTES = 1 << 13


def warn(event: str, detail: str) -> None:
    log.warning(event, extra={"fields": {"detail": detail}})


def log_bug(error: BaseException) -> None:
    log.error("bug", exc_info=error, extra={"fields": {}})


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Leave the block if its file is missing or cannot be read."""
    try:
        yield
    except OSError as error:
        if error.errno in OUT_OF_DESCRIPTORS:  # passing over it would make every file seem gone
            raise


def lines_backwards(file: BinaryIO, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Not by mmap, which would kill the server if the file's writer cut it short meanwhile."""
    end = place = file.seek(0, os.SEEK_END) if end is None else end
    reach = TAIL_BYTES
    while place > start:
        place = file.seek(max(start, end - reach))
        lines = io.BytesIO(file.read(end - place)).readlines()
        whole = lines[1:] if place > start else lines
        yield from reversed(whole)
        end -= sum(map(len, whole))
        reach *= 2
