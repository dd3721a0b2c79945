"""The only module that speaks to the Claude Agent SDK. docs/development.md has its glossary.

First what does no I/O:

Events                      what a client is sent, and `Failure`
Translation                 the engine's messages into events
Output                      the `output` of a turn that has a schema, with its integers exact
Naming a failure            the engine's and the API's errors into codes and advice

Then running a turn:

Approvals                   an approval's life, and why a yes runs a call only once
Checks on a tool call       `CallGuard`, in every mode
A job                       what a turn asks of an engine
What follows a question     `Reminders`, and how a conversation is told of each change once
The pool                    where a turn comes in: `Pool.run` finds it an engine
Keeping engines warm        `Warmer`, which works between turns
One engine                  `Engine.ask` sends the question and reads the reply
Options                     what an engine is started with
The Query tool              the way from the model to the team's database

Last, files and processes:

Reading transcripts         the engine's file of each conversation
Writing to transcripts      the few changes that the service makes to those files
Rows                        one line of a transcript, checked
An engine's process         its start and its end
Temp folders                where an engine and its commands keep their drafts
Bounds                      what the agent may write and read
The sandbox                 what holds the agent's commands to those bounds
Outside the sandbox         keeping programs that have no sandbox from running what a command wrote
Plumbing                    the log, and reading files; service.py uses these too

The engine's variables and the words that it is known by are in analyst_kit/engine.toml.
"""

from __future__ import annotations

import asyncio
import bisect
import errno
import fcntl
import fnmatch
import hashlib
import io
import json
import logging
import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
import tomllib
import unicodedata
import uuid
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, NotRequired, TypedDict, get_args
from urllib.parse import quote

import claude_agent_sdk as sdk

KIT = Path(__file__).resolve().with_name("analyst_kit")  # programs and data, never imported here
BRIEF = (KIT / "brief.txt").read_text("utf-8").strip()
ENGINE = tomllib.loads((KIT / "engine.toml").read_text("utf-8"))
ENVIRONMENT = tomllib.loads((KIT / "sandbox" / "environment.toml").read_text("utf-8"))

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
        """Return the `disk_full` failure of a turn that has not yet cost anything."""
        return cls("disk_full", f"{ADVICE['disk_full']} ({cause})")

    @classmethod
    def not_stored(cls) -> Failure:
        """Return the `disk_full` failure of a turn that has run, but was not stored whole."""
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
    """Turns one turn's SDK messages into events, and sums the turn up as its ending.

    It does no I/O.
    """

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
        self._hints = FailureHints()
        self._output_calls = OutputCalls()
        self._compacting = False

    def feed(self, message: sdk.Message) -> list[Progress]:
        """Take the engine's next message, and return the events that it gives."""
        match message:
            case sdk.ResultMessage():
                self._settle(message)
            case _ if self.decided:
                pass  # such as the tool refusal that a stopped engine makes up
            case sdk.SystemMessage(subtype="init") if not self.has_begun:
                return [self._begin(message.data["session_id"])]
            case sdk.UserMessage() if not self.has_begun:
                pass  # this closes an earlier turn's call, to which the user said no
            case sdk.StreamEvent():
                self._output_calls.note_streamed(message.event)
                return self._streamed(message.event)
            case sdk.AssistantMessage(error=str(kind)):
                self._hints.error_kind = kind  # its text is the engine's, not the model's prose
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
                self._hints.advice = DECLINED
            case sdk.RateLimitEvent(rate_limit_info=limit):
                self._hints.advice = login_limit(limit)
        return []

    def feed_stopped(self, message: sdk.Message) -> list[Progress]:
        """Take a message from an engine that is being stopped, for only the start and the cost."""
        match message:
            case sdk.ResultMessage():
                self.bill.settle(message)
            case sdk.SystemMessage(subtype="init"):
                return self.feed(message)
        return []

    def begin_with_approved_call(self, session_id: str, call: Approval) -> list[Progress]:
        """Return the first two events of a turn that runs an approved call.

        The engine sends that call's result with no start before it.
        """
        self.made_a_call = True
        start = tool_use_start(call["tool_id"], call["tool_name"], clip(call["tool_input"]))
        return [self._begin(session_id), start]

    def diagnose(self, api_error: str) -> None:
        """Fail the turn at once if the API's error is one that the engine would retry in vain."""
        if advice := advice_if_permanent(api_error):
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
        """Whether the turn has had its `session_start`."""
        return self.session_id is not None

    @property
    def reply(self) -> str:
        return self._prose.reply()

    def _begin(self, session_id: str) -> SessionStart:
        self.session_id = session_id
        return SessionStart(type="session_start", session_id=session_id)

    def _decide(self, failure: Failure | None) -> None:
        """Set the outcome to `failure`, or to success if that is None. Later calls do nothing."""
        if not self.decided:
            self.decided = True
            self.failure = failure

    def _streamed(self, event: dict[str, Any]) -> list[Progress]:
        """Return the events for one streamed piece of a model call."""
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
        """Return the events for a finished block of the reply: a tool call, or unstreamed text."""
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
        """Return the event for a block that goes back to the model, if it is a tool's result."""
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
        """Return the `retry` event for the engine's notice of a retry, or fail the turn instead."""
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
        """Take the engine's result: its cost, and the turn's approval, output or failure."""
        self.bill.settle(result)
        if self.decided:
            return
        if call := result.deferred_tool_use:
            self.approval = approval_of(call.id, call.name, call.input)
        # The subtype is no guide: it is "success" even when the model call failed.
        if result.is_error and not self._replied_as_it_passed_the_budget(result):
            return self._decide(self._hints.to_failure(result, has_schema=bool(self.schema)))
        try:
            self.output = self._output_calls.made_exact(result.structured_output, self.schema)
        except DigitsLost:
            return self._decide(Failure("bad_output", DIGITS_LOST))
        self._decide(None)

    def _replied_as_it_passed_the_budget(self, result: sdk.ResultMessage) -> bool:
        """Return whether the model finished its reply in the very step that passed the budget.

        The engine calls that a failure, but the prose is whole and has been paid for.
        """
        return (
            LIMITS.get(result.subtype) == "max_budget"
            and result.stop_reason == "end_turn"
            and self._prose.step_has_text()
            and not self.awaits_a_tool
            and not self.schema
        )


class Prose:
    """Collects the model's text, to give the turn's reply and what a retry takes back.

    The engine's own `result` has only the last block of a long reply.
    """

    def __init__(self) -> None:
        self._unconfirmed = io.StringIO()  # sent to the client, but a retry may yet take it back
        self._this_step = io.StringIO()  # confirmed since the last tool result
        self._earlier_step = ""  # the last prose before that result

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
        """Return the text since the last tool result or, if that is blank, the last before it."""
        return self._this_step.getvalue() if self.step_has_text() else self._earlier_step


class Retries:
    """Counts the tries at one step's model call, and decides when to give up."""

    def __init__(self) -> None:
        self.call_state: Literal["streaming", "cut"] | None = None  # of an unfinished call, if any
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
        """Count a coming retry, and return a `Failure` if the turn should not wait for it."""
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
    """One turn's cost and tokens, worked out from the conversation's running totals."""

    def __init__(self) -> None:
        self.totals = Totals()  # from before the turn, until `settle` is called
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
    """Return the value with each long string shortened, and anything nested too deeply cut off."""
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
NUMBER_RULES = ("exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf")
ANNOTATIONS = ("default", "example", "examples")  # what they hold is data, and no rule
NAMED_SCHEMAS = ("$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties")
# A $ref to anything but the top or a whole definition.
REFERENCE_ELSEWHERE = re.compile(r'"\$ref": "(?!#"|#/(\$defs|definitions)/[^/"]+")')
DIGITS_LOST = (
    "The answer has an integer past 2^53, and the engine has rounded it. "
    "Ask again, or make that field a string."
)


class DigitsLost(Exception):
    """A large integer in the output was rounded, and its exact digits cannot be restored.

    Either the call was not streamed, or the exact number might not fit the schema.
    """


class OutputCalls:
    """Keeps the streamed JSON of one turn's calls of OUTPUT_TOOL, which get no event."""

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
        """Return the engine's output with the digits of its large integers restored."""
        return with_digits(output, parse_exactly("".join(self._accepted)), OutputPath.top(schema))


def with_digits(kept: Any, written: Any, path: OutputPath) -> Any:
    """Return the value that the engine kept, with each large integer as the model wrote it."""
    if isinstance(written, str) and not isinstance(kept, str):
        written = parse_exactly(written)  # the engine mends "4" to 4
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


class Rule(NamedTuple):
    """One keyword of a schema that bears on a number."""

    fields: frozenset[str]  # the names of the properties that it stands inside
    keyword: str
    value: Any


class OutputPath(NamedTuple):
    """Where a value stands in the output, and so which rules of the schema may apply to it."""

    rules: list[Rule]  # all of the schema's
    names: frozenset[str] = frozenset()  # of the fields on the way to it

    @classmethod
    def top(cls, schema: dict[str, Any]) -> OutputPath:
        rules = list(rules_in(schema, frozenset()))
        if REFERENCE_ELSEWHERE.search(json.dumps(schema)):  # it can bring any field's rules here
            rules = [rule._replace(fields=frozenset()) for rule in rules]
        return cls(rules)

    def inside(self, name: str) -> OutputPath:
        return OutputPath(self.rules, self.names | {name})

    def rounding_may_have_decided(self, exact: int, *, as_text: bool) -> bool:
        """Return whether the exact integer might break a rule that the rounded one passed.

        The engine validated only the rounded number.
        """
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
        """Return whether a large number is a true float, such as 6.022e23, and not a rounded id."""
        types = [str(value) for keyword, value in self._rules() if keyword == "type"]
        allows_floats = "number" in "".join(types) and "integer" not in "".join(types)
        looks_like_an_id = isinstance(kept, int) and len(str(abs(kept)).rstrip("0")) > FLOAT_DIGITS
        return allows_floats and not looks_like_an_id

    def _rules(self) -> list[tuple[str, Any]]:
        return [(keyword, value) for fields, keyword, value in self.rules if fields <= self.names]


def rules_in(part: object, fields: frozenset[str]) -> Iterator[Rule]:
    if isinstance(part, list):
        for each in part:
            yield from rules_in(each, fields)
    elif isinstance(part, dict):
        for keyword, value in part.items():
            if keyword == "properties" and isinstance(value, dict):
                for name, each in value.items():
                    yield from rules_in(each, fields | {name})
            elif keyword in NAMED_SCHEMAS and isinstance(value, dict):
                yield from rules_in(list(value.values()), fields)
            elif keyword in ("type", *NUMBER_RULES, *TEXT_RULES):
                yield Rule(fields, keyword, value)
            elif keyword not in ANNOTATIONS:
                yield from rules_in(value, fields)


def numbers_in(value: object) -> Iterator[float]:
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(part)
    elif isinstance(value, int | float):
        yield value


def parse_exactly(text: str) -> Any:
    """Parse JSON with whole numbers such as 12.0 as exact integers, or return None if it is bad."""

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


class FailureHints:
    """Collects what the engine says of a failure before its result, which alone explains little."""

    def __init__(self) -> None:
        self.error_kind = ""
        self.advice: str | None = None

    def to_failure(self, result: sdk.ResultMessage, *, has_schema: bool) -> Failure:
        """Return the `Failure`, with its code and advice, for a result that is an error."""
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
        if (
            advice := advice_if_permanent(f"{result.api_error_status} {kind} {detail}")
            or self.advice
        ):
            return Failure("model_error", advice, detail)
        if kind in ("authentication_failed", "cloud_credential_error"):
            return auth_failure(detail)
        if kind in ("rate_limit", "overloaded", "server_error"):
            return Failure("model_unavailable", detail=detail)
        return Failure("model_error", detail=detail)


def advice_if_permanent(words: str) -> str | None:
    """Return the advice for an API error that no retry cures, or None for any other error."""
    for pattern, advice in ENGINE["permanent_errors"].items():
        if re.search(pattern, words, re.IGNORECASE):
            return str(advice)
    return None


def refuses_credentials(status: int | None, kind: str | None) -> bool:
    return status in (401, 403) or kind == "cloud_credential_error"


def auth_failure(detail: str) -> Failure:
    if is_provider_enabled("FOUNDRY"):
        return Failure("model_auth", FOUNDRY_AUTH, detail)
    return Failure("model_auth", CLOUD_AUTH if on_cloud() else None, detail)


def login_limit(limit: sdk.RateLimitInfo) -> str | None:
    """Return the advice for a Claude login that has reached its usage limit, or None."""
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
# An approval's life:
#
# 1. In approve mode, `verdict_for_mode` defers a call. The engine ends the turn without running the
#    call, and writes it in the transcript. No process waits for the person.
# 2. `Approvals.answer_in` turns the next request into an `ApprovalAnswer`, which goes in its `Job`.
# 3. Before the job reaches an engine, `Approvals.spend` creates the call's receipt. Only one
#    request can create that file, on whichever replica, and any other yes is refused as stale.
# 4. For a yes, and only then, a new engine is told to run the deferred call.
# 5. That engine asks its `CallGuard`, which lets that one call through and forgets the yes.


@dataclass(frozen=True)
class ApprovalAnswer:
    """A person's yes or no to a deferred call."""

    session_id: str
    call: Approval
    approved: bool


def approved_call(job: Job | None) -> Approval | None:
    return job.answer.call if job and job.answer and job.answer.approved else None


class Approvals:
    """Keeps track of which deferred calls have been answered, by a receipt file for each."""

    def __init__(self, transcripts: Transcripts) -> None:
        self._transcripts = transcripts

    def pending(self, session_id: str, transcript: Transcript) -> Approval | None:
        """Return the conversation's deferred call, if it has one that has not been answered."""
        call = transcript.deferred_call
        return call if call and self._read_receipt(session_id, call) is None else None

    def answer_in(
        self, session_id: str, transcript: Transcript, approval_id: str | None
    ) -> ApprovalAnswer | None:
        """Return the answer that a request gives to the deferred call, or None if there is no call.

        The call's id is a yes, and a message is a no. Any other id raises `stale_approval`.
        """
        if approval_id is not None:
            call = self.pending(session_id, transcript)
            if call is None or call["approval_id"] != approval_id:
                raise Failure("stale_approval")
            return ApprovalAnswer(session_id, call, approved=True)
        call = transcript.deferred_call
        # If an earlier no failed before the model heard it, this message says it again.
        if call and self._read_receipt(session_id, call) in (None, b"no"):
            return ApprovalAnswer(session_id, call, approved=False)
        return None

    def spend(self, answer: ApprovalAnswer) -> None:
        """Write the answer's receipt, so that no other request can answer the same call.

        Raise `stale_approval` if the call has a receipt already, unless both answers are no.
        """
        receipt = self._receipt(answer.session_id, answer.call)
        receipt.parent.mkdir(exist_ok=True)
        try:
            with receipt.open("x") as file:
                file.write("yes" if answer.approved else "no")
        except FileExistsError:
            if answer.approved or self._read_receipt(answer.session_id, answer.call) != b"no":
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
    """Allows, denies or defers each of an engine's tool calls.

    If the guard itself fails, the engine blocks the call.
    """

    def __init__(self, first_job: Job | None, bounds: Bounds, temp_folders: TempFolders) -> None:
        self._bounds = bounds
        self._temp_folders = temp_folders
        self._unused_yes = approved_call(first_job)  # nothing sets this again
        self._job: Job | None = None  # None between turns, so that no mode outlasts its turn
        self._session_id = ""
        self._first_turn_began = asyncio.Event()

    @property
    def awaits_approved_call(self) -> bool:
        """Whether the engine was started to run an approved call, and its turn has yet to begin."""
        return self._unused_yes is not None and not self._first_turn_began.is_set()

    def variables(self) -> dict[str, str]:
        """Return the variable that lets a resumed engine run its deferred call only after a yes."""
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
            return await self._check_call(tool_id, call["tool_name"], call["tool_input"])
        except Exception as error:
            log_bug(error)
            raise

    async def _check_call(
        self, tool_id: str | None, tool_name: str, arguments: dict[str, Any]
    ) -> sdk.HookJSONOutput:
        """Return the verdict on a call.

        If the call may run, first make its folders and write its sandbox policy.
        """
        job = self._job
        yes = self._unused_yes
        self._unused_yes = None
        if job is None:
            return verdict("deny", "Nobody asked for this call.")
        if yes and tool_id != yes["tool_id"]:
            return verdict("deny", "This is not the call that was approved.")
        if not yes and job.answer and tool_id == job.answer.call["tool_id"]:
            return verdict("deny", "This call has had a no, or has run already.")
        mode = "auto" if yes else job.mode  # a yes lifts the mode, and no other check
        if denial := self._denial_of(tool_name, arguments):
            return denial
        if denial := verdict_for_mode(mode, tool_name, arguments):
            return denial
        if tool_name not in CHANGE_NOTHING:
            await job.before_change(self._session_id)
        if tool_name == "Bash":
            try:
                self._temp_folders.write_policy(self._session_id)
            except OSError as error:
                return verdict("deny", f"The command could not be confined: {error.strerror}.")
        if self._job is None:
            return verdict("deny", "The turn was stopped.")
        return {}  # no denial; an explicit "allow" would let a tool out of the workspace

    def _denial_of(self, tool_name: str, arguments: dict[str, Any]) -> sdk.HookJSONOutput | None:
        """Return the denial of a call that no mode and no approval allows, or None."""
        if too_deep(arguments):
            return verdict("deny", f"Its input is nested over {MAX_NESTING} deep. Make it flatter.")
        if tool_name in PATH_WRITTEN:
            path = str(arguments.get(PATH_WRITTEN[tool_name]))
            drafts = self._temp_folders.for_commands
            if not self._bounds.allows_writing(self._session_id, drafts, path):
                advice = self._bounds.where_to_save(self._session_id)
                return verdict("deny", f"That path is read-only. {advice}")
        return None

    async def on_failed_command(self, call: Any, *_: object) -> sdk.HookJSONOutput:
        """Tell the model where to save, if a command failed because it could not write."""
        advice = self._bounds.where_to_save(self._session_id)
        was_refused = REFUSED_WRITE.search(call["error"])
        return added_context("PostToolUseFailure", advice if was_refused else "")


def verdict_for_mode(
    mode: Mode, tool_name: str, arguments: dict[str, Any]
) -> sdk.HookJSONOutput | None:
    """Return the verdict that denies or defers a call in this mode, or None if it may run."""
    if mode == "auto" or tool_name in CHANGE_NOTHING:
        return None
    if mode == "plan":
        return verdict("deny", ONLY_PLANS)
    if stored_bytes(arguments) > MAX_DEFERRED_BYTES:
        return verdict("deny", TOO_LARGE_TO_DEFER)
    return verdict("defer", "The user is asked first.")


def stored_bytes(arguments: object) -> int:
    """Return the size of a call's input as the engine writes it in the transcript."""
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
    """The choices of a request that an engine can only be given as it starts."""

    schema: dict[str, Any] | None = None
    budget_usd: float | None = None


DEFAULT_START = StartOptions()  # only engines with these are kept warm


@dataclass(frozen=True)
class Job:
    """What a turn asks of an engine."""

    prompt: str | None  # None for a yes
    session_id: str | None  # None for a new conversation
    answer: ApprovalAnswer | None  # to the call that the conversation was waiting on
    mode: Mode
    start_options: StartOptions
    context: Mapping[Topic, Briefing]  # as it stands now
    emit: Callable[[Progress], None]
    # Awaited, with the session id, before each call that could change a file.
    before_change: Callable[[str], Awaitable[None]]


# --- What follows a question ---
# Reminders: the conversation's folder, and whatever context is new to it. They are not in the
# system prompt, which must stay the same for the model's prompt cache. Each piece of context
# carries its version, so the transcript tells any replica what the conversation has been told.

Topic = Literal["catalogue", "schema", "notes"]
VERSION_MARK = re.compile(
    r"(?:<system-reminder>)?The (?P<topic>[a-z]+), version (?P<version>\w+-?(?P<as_of>[0-9]*)), "
    r"(?P<is_whole>in place)?"
)
# An entry's first line begins with its quoted name and, for a file, a mark of its ctime.
HEADING = re.compile(r'^(?P<name>"(?:[^"\\\n]|\\.)*")(?P<mark> #\w+)?.*', re.MULTILINE)
REPLACING = "These entries replace any of the same name:\n"
GONE = " is gone from this list."
MAX_HOOK_CHARS = 9800  # the engine cuts a hook's text at 10,000
REST_IS_CUT = "\nThe rest is cut. Run describe for what is not shown."
MAX_CHANGES_CHARS = 7700
MAX_NAMES_CHARS = 1500


@dataclass(frozen=True)
class Briefing:
    """The current text of the catalogue, the schema or the notes.

    Empty text means that there is nothing to send.
    """

    text: str = ""
    entries: Mapping[str, str] = field(default_factory=dict)  # its parts, untrimmed, by name
    changed_at: Mapping[str, int] = field(default_factory=dict)  # the ctime of each input
    short_text: str = ""  # for a hook, which has no room for a long text

    @cached_property
    def version(self) -> str:
        """A digest of the briefing, followed by its inputs' newest ctime.

        From that time, any replica can name the inputs that have changed since.
        """
        digest = hashlib.sha256(ascii(self).encode()).hexdigest()[:12]
        return f"{digest}-{max(self.changed_at.values(), default=0)}"


class SentVersion(NamedTuple):
    """The version of one topic's briefing that a conversation was last sent."""

    version: str | None = None  # None if the model may not have it now
    as_of: int = 0  # the newest ctime of any input when it was sent, or 0
    headings: Mapping[str, str] = {}  # the first line of each entry sent, by its quoted name

    def after(self, mark: re.Match[str]) -> SentVersion:
        """Return what the conversation has been sent, once the matched reminder is added."""
        kept = {} if mark["is_whole"] else self.headings
        as_of = int(mark["as_of"] or 0) or self.as_of
        return SentVersion(mark["version"], as_of, {**kept, **headings_in(mark.string)})


class SentContext(dict[str, SentVersion]):
    """The version of each topic's briefing that a conversation was last sent."""

    def next_reminder(self, topic: Topic, briefing: Briefing) -> str:
        """Return the text that brings the model up to date on a topic, and count it as sent.

        Return "" if the model already has this version.
        """
        sent = self.get(topic, SentVersion())
        if sent.version == briefing.version or not (briefing.text or topic in self):
            return ""
        news = f"The {topic}, version {briefing.version}, {update_for(sent, briefing)}\n"
        self.record(news)
        return news

    def record(self, reminder: str) -> None:
        if mark := VERSION_MARK.match(reminder):
            self[mark["topic"]] = self.get(mark["topic"], SentVersion()).after(mark)

    def invalidate(self, topic: str) -> None:
        """Note that the model may have lost a topic's briefing, so that the next is sent whole.

        The time from which inputs count as changed is kept.
        """
        self[topic] = self.get(topic, SentVersion())._replace(version=None)


class Reminders:
    """Tells an engine's conversation where to save, what its mode allows, and what is new."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        # These three are those of the engine's latest turn.
        self._instructions = ""
        self._context: Mapping[Topic, Briefing] = {}
        self._sent = SentContext()

    def begin_turn(self, job: Job, conversation: EngineConversation) -> None:
        self._instructions = self._bounds.where_to_save(conversation.session_id)
        self._instructions += ENGINE["mode_instructions"][job.mode]
        self._context = job.context
        self._sent = conversation.sent_context

    def after_question(self, answer: ApprovalAnswer | None) -> list[str]:
        """Return the text blocks that follow a question. `answer` is the no that it may imply."""
        instructions = self._instructions
        if answer:
            tool_name = answer.call["tool_name"]
            instructions += f" The user said no to your last {tool_name} call, and it did not run."
        texts = [instructions, *(self._sent.next_reminder(*each) for each in self._context.items())]
        return [f"<system-reminder>{text}</system-reminder>" for text in texts if text]

    def hooks_after_compaction(self) -> list[sdk.HookCallback]:
        """Return hooks that resend the instructions and the context, which a compaction drops."""
        # One for each topic, because the engine cuts each hook's text.
        return [self._send_instructions, *(partial(self._resend, t) for t in get_args(Topic))]

    def hooks_after_approved_call(self) -> list[sdk.HookCallback]:
        """Return hooks that send what is new, since a yes has no question for that to follow."""
        return [partial(self._send_changes, topic) for topic in get_args(Topic)]

    async def _send_instructions(self, *_: object) -> sdk.HookJSONOutput:
        return added_context("SessionStart", self._instructions)

    async def _resend(self, topic: Topic, event: Any, *_: object) -> sdk.HookJSONOutput:
        if topic in self._sent:
            self._sent.invalidate(topic)
        return await self._send_changes(topic, event)

    async def _send_changes(self, topic: Topic, event: Any, *_: object) -> sdk.HookJSONOutput:
        briefing = self._context.get(topic, Briefing())
        news = self._sent.next_reminder(topic, briefing)
        if len(news) > MAX_HOOK_CHARS:
            self._sent.invalidate(topic)  # so that the whole follows the next question
            news = news.replace(briefing.text, briefing.short_text or briefing.text)
            # With no version, the stored reminder does not count as sent either.
            start = news.replace(f"version {briefing.version}", "in part", 1)[:MAX_HOOK_CHARS]
            news = start.rpartition("\n")[0] + REST_IS_CUT
        return added_context(event["hook_event_name"], news)


def update_for(sent: SentVersion, briefing: Briefing) -> str:
    """Return the text that updates the model on a briefing.

    That is only the changes if the model has the rest and they are short, and otherwise the whole
    briefing.
    """
    changed = changed_inputs(sent, briefing) if sent.as_of else []
    alert = f"These inputs are new or have changed: {quoted_names(changed)}. " if changed else ""
    if sent.version and sent.headings and briefing.entries:
        entries = "\n".join(changed_entries(sent, briefing, changed))
        if (alert or entries) and len(entries) <= MAX_CHANGES_CHARS:
            return f"has changed. {alert}{entries and REPLACING}{entries}"
        if sent.as_of and not alert:
            alert = "Some inputs may have been removed or replaced. "
    body = briefing.text or "Withdrawn: do not rely on the earlier one."
    return f"in place of any earlier one. {alert}{body}"


def changed_inputs(sent: SentVersion, briefing: Briefing) -> list[str]:
    """Return the names of the inputs that are new or have changed since the version that was sent.

    That includes files which took the place of others when a folder was renamed.
    """
    changed = [name for name, ctime in briefing.changed_at.items() if ctime > sent.as_of]
    for name, entry in briefing.entries.items():
        now = HEADING.match(entry)
        then = now and HEADING.match(sent.headings.get(now["name"], ""))
        if now and then and now["mark"] != then["mark"]:
            changed.append(name)
    return list(dict.fromkeys(changed))


def changed_entries(sent: SentVersion, briefing: Briefing, changed: list[str]) -> Iterator[str]:
    """Yield each entry that differs from what was sent, and a line for each that has gone."""
    had = dict(sent.headings)
    shown = headings_in(briefing.text)
    for name, entry in briefing.entries.items():
        for key, heading in headings_in(entry).items():
            is_wanted = key in shown or key in had
            if (had.pop(key, None) != heading and is_wanted) or name in changed:
                yield entry
    for key, heading in had.items():
        if heading != key + GONE and parse_exactly(key) not in briefing.changed_at:
            yield key + GONE


def headings_in(text: str) -> dict[str, str]:
    return {heading["name"]: heading[0] for heading in HEADING.finditer(text)}


def quoted_names(names: list[str]) -> str:
    """Return names as a list of JSON strings, which can close no tag and hide no character.

    Past `MAX_NAMES_CHARS`, the rest are only counted.
    """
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
    """Return a hook's output that adds the text to what the model sees."""
    if not text:
        return {}
    return {"hookSpecificOutput": {"hookEventName": hook_event, "additionalContext": text}}


def plain_text_message(*texts: str) -> AsyncIterator[dict[str, Any]]:
    """Return a user message that the engine passes to the model as it is."""
    blocks = [{"type": "text", "text": text} for text in texts]
    # Without this, "/clear" runs as a command, and "@path" sends that file to the model.
    return user_message(blocks, client_composed=True)


async def user_message(content: object, **more: object) -> AsyncIterator[dict[str, Any]]:
    yield {"type": "user", "message": {"role": "user", "content": content}, **more}


# --- The pool ---

POLL_SECONDS = 0.005  # while waiting for an engine to exit
NO_TEMP_FOLDER = "The agent's engine cannot write in TMPDIR ({}). Free some space, or name another."
CANNOT_START = "The agent's engine cannot start. The server's log has the cause."


class Pool:
    """Runs each turn on an engine that suits it, and that is already warm if possible.

    An engine stays with its conversation until it has been idle for `idle_seconds`. Below the cap
    of `most` engines, `warm` blank ones are kept ready, and a turn that finds none to suit it
    starts one. At the cap the longest idle gives way: it is cleared for a new conversation, or
    closed for a resumed one.
    """

    def __init__(self, config: EngineConfig, warm: int, most: int, idle_seconds: float) -> None:
        self.config = config
        self.transcripts = config.transcripts
        self.approvals = Approvals(self.transcripts)
        self.engines = Engines(config, most)
        self.warmer = Warmer(self.engines, config.workspace, warm, idle_seconds)
        self._fonts = FontCache(config.bounds.temp_root)

    async def run(self, job: Job, translation: Translation) -> None:
        """Run one turn and leave its result in `translation`, or raise `Failure`.

        Cancelling this stops the agent.
        """
        with self.warmer.during_turn(translation):
            engine = self._take_idle(job) or await self._add_when_room(job)
            while not await self._try_on(engine, job, translation):
                engine = await self._add_when_room(job)

    async def _try_on(self, engine: Engine, job: Job, translation: Translation) -> bool:
        """Run the turn on the engine. Return False if it has not begun and needs another engine."""
        was_idle = engine.started
        reusable = False
        try:
            if not was_idle:
                await self.engines.start(engine)
            elif job.session_id is None and not engine.conversation.blank:
                await engine.clear()
            await engine.ask(job, translation, was_idle=was_idle)
            self._fonts.build_if_wanted_by(engine.temp_folders)
            reusable = engine.is_reusable()
            return True
        except StaleEngine:
            engine.abandon()
            return False
        except ENGINE_ERRORS as error:
            if translation.has_begun or not was_idle:  # a second try could repeat its calls
                raise Failure("engine_failed", detail=repr(error)) from None
            warn("engine_replaced", repr(error))  # it died or froze while it was idle
            engine.abandon()
            return False
        finally:
            if reusable and self.warmer.wanted:
                self.engines.make_idle(engine)
            else:
                await self.engines.retire_and_wait(engine)

    def _take_idle(self, job: Job) -> Engine | None:
        """Claim an idle engine that suits the job, and retire any broken one on the way."""
        while engine := self._suitable(job):
            if engine.is_usable():
                del self.engines.idle[engine]
                return engine
            self.engines.retire(engine)
        return None

    def _suitable(self, job: Job) -> Engine | None:
        """Return the idle engine that is best for the job, or None if it needs a new engine."""
        if job.start_options != DEFAULT_START or approved_call(job):
            return None  # an engine takes a schema, a budget or a yes only as it starts
        if job.session_id:
            return self.engines.idle_in(job.session_id)
        spare = self.engines.longest_idle() if self.engines.at_cap() else None
        return next(iter(self.engines.blank()), spare)

    async def _add_when_room(self, job: Job) -> Engine:
        """Return a new engine for the job, once the conversation has none and the cap allows."""
        # A yes needs a new engine, and its command needs the drafts that the last one made.
        previous = self.engines.idle_in(job.session_id)
        drafts = previous.temp_folders.hand_over_drafts() if previous else None
        try:
            await self.engines.release(job.session_id)
            await self.engines.make_room()
        except BaseException:
            if drafts:
                remove_tree(drafts)
            raise
        return self.engines.add(job, drafts)

    def why_no_engine_can_start(self) -> Failure | None:
        """Return a reason that no new engine could start, if one shows without trying."""
        if damage := engine_file_damage():
            return Failure("engine_failed", damage)
        try:
            check_writable(self.config.bounds.temp_root)
        except OSError as error:
            if error.errno not in OUT_OF_DESCRIPTORS:
                return Failure("engine_failed", NO_TEMP_FOLDER.format(error.strerror))
        return None

    async def look_up(self, session_id: str) -> Transcript | None:
        """Return as much of the transcript as a follow-up needs, or None if there is none."""
        engine = self.engines.idle_in(session_id)
        if engine and not engine.conversation.ended_on_deferred_call:
            return Transcript()  # a follow-up reads it only for a deferred call
        return await asyncio.to_thread(self.transcripts.read, session_id)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep engines warm during the block, and close them all after it."""
        # A killed server leaves its temp folders behind.
        await asyncio.to_thread(remove_temp_root, self.config.bounds.temp_root)
        warming = asyncio.create_task(self.warmer.run())
        try:
            yield
        finally:
            warming.cancel()
            await asyncio.wait([warming])
            await self.engines.close()
            await self._fonts.built()
            remove_temp_root(self.config.bounds.temp_root)


class Engines:
    """Starts and retires the pool's engines, and knows which of them are idle."""

    def __init__(self, config: EngineConfig, most: int) -> None:
        self.all: set[Engine] = set()  # until their processes are gone
        self.idle: dict[Engine, float] = {}  # since when, with the longest idle first
        self.start_problem: str | None = None
        self.last_start_failed = False
        self._config = config
        self._most = most
        self._closing: set[asyncio.Task[None]] = set()
        # If a burst's engines all started at once, none would be ready until nearly all were.
        self._starts = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    def at_cap(self) -> bool:
        return len(self.all) >= self._most

    def blank(self) -> list[Engine]:
        """Return the idle engines whose conversations have not begun."""
        return [engine for engine in self.idle if engine.conversation.blank]

    def longest_idle(self) -> Engine | None:
        return next(iter(self.idle), None)

    def idle_in(self, session_id: str | None) -> Engine | None:
        """Return the idle engine that is in the conversation and has seen all of its turns."""
        for engine in self.idle:
            if engine.session_id == session_id and engine.conversation.is_up_to_date():
                return engine
        return None

    def add(self, job: Job | None = None, drafts: Path | None = None) -> Engine:
        engine = Engine(self._config, job, drafts)
        self.all.add(engine)
        return engine

    async def start(self, engine: Engine) -> None:
        """Start an engine's process, and note whether the server can start engines at all."""
        try:
            async with self._starts:
                await engine.start()
        except Exception as error:
            # With any other engine, its conversation or its schema may be to blame.
            if engine.conversation.blank and engine.start_options == DEFAULT_START:
                self.start_problem = CANNOT_START
            self.last_start_failed |= isinstance(error, ENGINE_ERRORS)
            raise
        self.start_problem = None
        self.last_start_failed = False

    def make_idle(self, engine: Engine) -> None:
        self.idle[engine] = time.monotonic()

    async def make_room(self) -> None:
        """Wait until the pool is below its cap, retiring the longest idle engine if need be."""
        while self.at_cap():
            if engine := self.longest_idle():
                await self.retire_and_wait(engine)
            else:
                await asyncio.sleep(POLL_SECONDS)

    async def release(self, session_id: str | None) -> None:
        """Wait until no engine is in the conversation, since an engine writes to it as it exits."""
        for engine in list(self.idle):
            if engine.session_id == session_id:
                self.retire(engine)
        while any(engine.session_id == session_id for engine in self.all):
            await asyncio.sleep(POLL_SECONDS)

    def retire(self, engine: Engine) -> asyncio.Task[None]:
        """Begin to close an engine. It counts towards the cap until the returned task is done."""
        self.idle.pop(engine, None)
        closing = asyncio.create_task(engine.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.remove)
        closing.add_done_callback(lambda _: self.all.remove(engine))
        return closing

    async def retire_and_wait(self, engine: Engine) -> None:
        await asyncio.wait([self.retire(engine)])  # a bare await would pass a cancellation on

    async def close(self) -> None:
        for engine in list(self.idle):
            self.retire(engine)
        await asyncio.gather(*self._closing)


# --- Keeping engines warm ---

LULL_SECONDS = 0.1  # starting an engine this soon after a turn began would slow its first text
TEND_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 30


class Warmer:
    """Keeps blank engines ready, and retires the idle engines that are no longer needed."""

    def __init__(self, engines: Engines, workspace: Path, wanted: int, idle_seconds: float) -> None:
        self.wanted = wanted  # blank engines; at 0, no idle engine of any kind is kept
        self._engines = engines
        self._workspace = workspace
        self._idle_seconds = idle_seconds
        self._turns: set[Translation] = set()  # in progress
        self._last_turn_began = 0.0
        self._turn_ended = asyncio.Event()

    @contextmanager
    def during_turn(self, translation: Translation) -> Iterator[None]:
        """Count a turn as in progress during the block, so that no start gets in its way."""
        self._last_turn_began = time.monotonic()
        self._turns.add(translation)
        try:
            yield
        finally:
            self._turns.remove(translation)
            self._turn_ended.set()

    async def run(self) -> None:
        """Tend the engines until cancelled, after each turn and every `TEND_SECONDS`."""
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
        for engine, since in list(self._engines.idle.items()):
            is_old = time.monotonic() - since > self._idle_seconds
            if (
                (is_old and not engine.conversation.blank)
                or not self.wanted
                or not engine.is_usable()
            ):
                self._engines.retire(engine)

    def _claim_engine_to_blank(self) -> Engine | None:
        """Return an engine to make blank now, if any: a new one, or at the cap the longest idle."""
        engines = self._engines
        blanks = len(engines.blank())
        if engines.at_cap():
            if blanks or len(engines.idle) < 2:  # the latest conversation keeps its engine
                return None
            engine = next(iter(engines.idle))
            del engines.idle[engine]
            return engine
        # After a failed start, only a blank engine's start shows whether the server is to blame.
        is_needed = blanks < self.wanted or engines.start_problem or engines.last_start_failed
        if is_needed and self._can_spare_a_core(blanks) and self._workspace.is_dir():
            return engines.add()
        return None

    def _can_spare_a_core(self, blanks: int) -> bool:
        """Return whether this is a good moment for a start, which takes a core for a while.

        The best moment is while every turn waits for the model.
        """
        turn_just_began = time.monotonic() - self._last_turn_began < LULL_SECONDS
        if turn_just_began or not all(engine.started for engine in self._engines.all):
            return False
        running_short = blanks <= self.wanted // 2
        return running_short or not any(turn.awaits_a_tool for turn in self._turns)

    async def _make_blank(self, engine: Engine) -> None:
        """Start the engine if need be, clear its conversation, and make it idle."""
        try:
            if not engine.started:
                await self._engines.start(engine)
            await engine.clear()  # a new one too, or its first turn would pay for loading code
        except StaleEngine:
            self._engines.retire(engine)
        except BaseException:
            self._engines.retire(engine)
            raise
        else:
            self._engines.make_idle(engine)


# --- One engine ---

STUCK_SECONDS = 10  # a warm engine begins a turn or a clear in milliseconds, unless it is stuck
STUCK_STEPS = 10
TRANSCRIPT_LAG_SECONDS = 0.2  # the engine writes its transcript a moment after it speaks
TURNS_PER_ENGINE = 100  # an engine's memory grows with use


class EngineError(Exception):
    """The engine misbehaved in a way that the SDK does not notice."""


class StaleEngine(Exception):
    """Another engine has written to this engine's conversation, so this one cannot go on."""


# A timeout is an OSError too. Any other exception is a bug of ours.
ENGINE_ERRORS = (sdk.ClaudeSDKError, EngineError, OSError)


class Engine:
    """One agent process and the conversation that it is in. A turn or the pool owns it."""

    def __init__(self, config: EngineConfig, first_job: Job | None, drafts: Path | None) -> None:
        temp_folders = TempFolders(config, drafts)
        resumed_id = first_job.session_id if first_job else None
        session_id = resumed_id or str(uuid.uuid4())
        self.conversation = EngineConversation(config.transcripts, session_id, blank=not resumed_id)
        self.start_options = first_job.start_options if first_job else DEFAULT_START
        self.started = False
        self.temp_folders = temp_folders
        self._config = config
        self._workspace_identity = folder_identity(config.workspace)
        self._guard = CallGuard(first_job, config.bounds, temp_folders)
        self._reminders = Reminders(config.bounds)
        self._turns = 0
        # Set while the engine works. `close` then interrupts it, and passes its last messages here.
        self._on_last_message: Callable[[sdk.Message], None] | None = None
        hooks = engine_hooks(self._guard, self._reminders)
        options = engine_options(config, self.start_options, temp_folders, hooks)
        options.env |= self._guard.variables()
        if config.run_query:
            options = with_query_tool(options, config.run_query, lambda: self.session_id)
        options = replace(options, resume=resumed_id, session_id=None if resumed_id else session_id)
        self._process = Process(options, temp_folders)

    @property
    def session_id(self) -> str:
        return self.conversation.session_id

    async def start(self) -> None:
        """Start the process, which resumes the conversation if that has begun."""
        if self.conversation.blank:
            await self._process.start()
        else:
            async with self.conversation.resuming(for_a_yes=self._guard.awaits_approved_call):
                await self._process.start()
        self.started = True

    async def ask(self, job: Job, translation: Translation, *, was_idle: bool) -> None:
        """Send the job's question or approved call, and emit events until the turn has ended."""

        def on_last_message(message: sdk.Message) -> None:
            for event in translation.feed_stopped(message):
                job.emit(event)

        self._on_last_message = on_last_message
        self.conversation.blank = False
        translation.bill.totals = self.conversation.totals
        translation.schema = job.start_options.schema or {}
        # An engine that was idle may have frozen meanwhile, so its session_start is timed.
        async with time_limit_until(lambda: translation.has_begun or not was_idle):
            await self._send(job, translation)
            await self._relay(job, translation)
        if translation.bill.cost is not None:  # the engine has given its result, and is at rest
            self._on_last_message = None
            self._guard.end()
            self._turns += 1
            self.conversation.finish_turn(translation)
        if translation.failure:
            raise translation.failure
        await self.conversation.confirm_stored(translation.last_message_id)
        check_replied(job, translation)

    async def _send(self, job: Job, translation: Translation) -> None:
        call = approved_call(job)
        if call and not self._process.info.get("resumes_deferred_tool"):
            raise EngineError("It did not find the approved call, and would wait for ever.")
        self._reminders.begin_turn(job, self.conversation)
        self._guard.begin(job, self.session_id)
        if call:
            for event in translation.begin_with_approved_call(self.session_id, call):
                job.emit(event)
        elif job.prompt is not None:
            reminders = self._reminders.after_question(job.answer)
            await self._process.client.query(plain_text_message(job.prompt, *reminders))

    async def _relay(self, job: Job, translation: Translation) -> None:
        """Emit the events of each message, until the turn has succeeded or failed."""
        async for message in self._process.client.receive_response():
            if isinstance(message, sdk.SystemMessage) and message.data.get("error_status") == 429:
                translation.diagnose(await self.conversation.latest_api_error())
            for event in translation.feed(message):
                job.emit(event)
            if translation.decided:
                return
        raise EngineError("It exited in mid-turn.")

    async def clear(self) -> None:
        """Leave the conversation, which stays on disk, for a new and blank one."""
        if self._is_stale():
            raise StaleEngine
        old = self.conversation
        command_id = str(uuid.uuid4())

        def on_message(message: sdk.Message) -> None:
            if isinstance(message, sdk.ResultMessage) and message.session_id != old.session_id:
                old.delete_if_empty()
                self.conversation = EngineConversation(old.transcripts, message.session_id)

        # If this is cancelled, `close` must still learn the new id, to delete its empty transcript.
        self._on_last_message = on_message
        async with asyncio.timeout(STUCK_SECONDS):
            await self._process.client.query(user_message("/clear", uuid=command_id))
            async for message in self._process.client.receive_response():
                on_message(message)
            self._on_last_message = None
            if self.conversation is old:
                raise EngineError("It did not leave its conversation.")
            await self._process.rewind(command_id)  # or the model would be told of the /clear
        await self.temp_folders.empty_for_commands()

    async def close(self) -> None:
        """End the process, and with it any turn or command that is still running."""
        self._guard.end()
        # An engine that awaits an approved call has no turn to interrupt, and would begin one.
        kill = self._guard.awaits_approved_call or self._is_stale()
        await self._process.close(self._on_last_message, kill=kill)
        self.conversation.delete_if_empty()

    def abandon(self) -> None:
        """Kill the process. A frozen engine that woke would read the prompt and run it again."""
        self._on_last_message = None
        self._process.kill()

    def is_reusable(self) -> bool:
        """Return whether the engine may serve another turn.

        An engine's turns share one budget, and the next turn must have at least half of it left.
        """
        return (
            self.start_options == DEFAULT_START
            and self._turns < TURNS_PER_ENGINE
            and self.conversation.spent_usd <= self._config.max_budget_usd / 2
        )

    def is_usable(self) -> bool:
        """Return whether the engine is alive, and its temp folders and workspace are in place."""
        same_workspace = self._workspace_identity == folder_identity(self._config.workspace)
        return same_workspace and self._process.is_usable()

    def _is_stale(self) -> bool:
        """Return whether another engine has extended the transcript while this one was idle.

        A clean exit would then record a stale resume point.
        """
        is_at_rest = self._on_last_message is None and self.conversation.transcript_size
        return bool(is_at_rest) and not self.conversation.is_up_to_date()


@dataclass
class EngineConversation:
    """What an engine knows of its conversation, kept in step with the transcript on disk."""

    transcripts: Transcripts
    session_id: str
    blank: bool = True  # nothing has been said in it
    totals: Totals = Totals()
    spent_usd: float = 0.0  # on this engine, which is what the engine's budget counts
    transcript_size: int | None = None  # when this engine last knew all of the transcript
    ended_on_deferred_call: bool = False
    sent_context: SentContext = field(default_factory=SentContext)

    @asynccontextmanager
    async def resuming(self, *, for_a_yes: bool) -> AsyncIterator[None]:
        """Prepare the transcript for the engine that the block starts, and load its state."""
        await asyncio.to_thread(self._prepare_to_resume, for_a_yes)
        yield
        if self.totals != await asyncio.to_thread(self.transcripts.totals, self.session_id):
            raise StaleEngine  # they changed during start-up, so the billing baseline is unknown

    def _prepare_to_resume(self, for_a_yes: bool) -> None:
        self.totals = self.transcripts.totals(self.session_id)
        transcript = self.transcripts.read(self.session_id) or Transcript()
        path = self.transcripts.path(self.session_id)
        if last_row_id := transcript.last_row_id:
            set_resume_point(path, last_row_id)
        if for_a_yes:
            repeat_deferred_call(path)
        self.sent_context = transcript.sent_context()
        self.transcript_size = self.transcripts.size(self.session_id)

    def finish_turn(self, translation: Translation) -> None:
        self.totals = translation.bill.totals
        self.spent_usd += translation.bill.cost or 0
        self.ended_on_deferred_call = translation.approval is not None

    async def confirm_stored(self, last_message_id: str | None) -> None:
        """Raise a `Failure` unless the whole turn is in the transcript.

        An engine that cannot write its transcript says nothing, and does not try again.
        """
        find_size = self.transcripts.size_if_turn_stored
        size_before = self.transcript_size or 0
        for pause in (0, TRANSCRIPT_LAG_SECONDS):
            await asyncio.sleep(pause)
            size = await asyncio.to_thread(find_size, self.session_id, size_before, last_message_id)
            if size:
                self.transcript_size = size
                return
        raise Failure.not_stored()

    async def latest_api_error(self) -> str:
        """Return the API's own words for the call that has just failed.

        A spend limit and a rate limit are both a 429, and only the transcript tells them apart.
        """
        await asyncio.sleep(TRANSCRIPT_LAG_SECONDS)
        return self.transcripts.api_error(self.session_id, after=self.transcript_size or 0)

    def is_up_to_date(self) -> bool:
        """Return whether the transcript is as this engine left it, with no other replica's turn."""
        with suppress(OSError):
            return self.transcript_size == self.transcripts.size(self.session_id)
        return False

    def delete_if_empty(self) -> None:
        """Delete the transcript if it has no question.

        An engine writes to its conversation as it leaves, even to a blank or a deleted one.
        """
        path = self.transcripts.path(self.session_id)
        with suppress(OSError), path.open("rb") as file:
            if all(row.question is None for row in rows_in(file, ASKED)):
                delete_transcript(path)
                if not self.blank:  # another replica has deleted the conversation
                    remove_traces(self.session_id)


@asynccontextmanager
async def time_limit_until(has_moved: Callable[[], bool]) -> AsyncIterator[None]:
    """Raise `TimeoutError` in the block if `has_moved()` is still false after `STUCK_SECONDS`.

    The seconds are counted in steps, so time for which this server was frozen does not count. A
    server that woke to a passed deadline would replace an engine that had asked the model, and pay
    twice.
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
    """Raise a `Failure` if the model gave no reply, or no output for a schema.

    The engine reports success in both cases.
    """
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


# --- Options ---

TOOL_RULES: dict[str, str] = ENGINE["tool_rules"]
Hooks = dict[Any, list[sdk.HookMatcher]]  # by the event that calls them


@dataclass(frozen=True)
class EngineConfig:
    """What every engine is started with."""

    bounds: Bounds
    transcripts: Transcripts
    model: str
    tools: tuple[str, ...]
    system_prompt: str
    max_steps: int
    max_budget_usd: float
    sandbox: Sandbox | None
    api_key: str | None = field(repr=False)
    run_query: RunQuery | None  # None if there is no database
    database_socket: str  # the path at which the helper listens for commands, or ""

    @property
    def workspace(self) -> Path:
        return self.bounds.workspace


def engine_hooks(guard: CallGuard, reminders: Reminders) -> Hooks:
    hooks: Hooks = {
        "PreToolUse": [sdk.HookMatcher(hooks=[guard.on_call], timeout=3600, on_failure="block")],
        "PostToolUseFailure": [sdk.HookMatcher("Bash", [guard.on_failed_command])],
        # The SDK passes this name on, though its `HookEvent` lacks it.
        "SessionStart": [sdk.HookMatcher("compact", reminders.hooks_after_compaction())],
    }
    if guard.awaits_approved_call:
        after_the_call = sdk.HookMatcher(hooks=reminders.hooks_after_approved_call())
        hooks["PostToolUse"] = [after_the_call]
        hooks["PostToolUseFailure"].append(after_the_call)
    return hooks


def engine_options(
    config: EngineConfig, start: StartOptions, temp_folders: TempFolders, hooks: Hooks
) -> sdk.ClaudeAgentOptions:
    # The model is told of this path, and Write refuses one that leads through a link.
    workspace = os.path.realpath(config.workspace)
    dated_names = ENGINE["dated_model_names"] if on_cloud() else {}
    rules = {TOOL_RULES[tool] for tool in config.tools}
    rules |= {f"{use}({as_pattern(temp_folders.for_commands)}/**)" for use in ("Read", "Edit")}
    return sdk.ClaudeAgentOptions(
        cwd=workspace,
        model=dated_names.get(config.model, config.model),
        # A snapshot would double each transcript, and hold old conversations to an old prompt.
        system_prompt={"type": "custom", "prompt": config.system_prompt, "snapshot": False},
        tools=list(config.tools),
        allowed_tools=sorted(filter(None, rules)),
        # bypassPermissions refuses to run as root, and would confine nothing.
        permission_mode="default" if config.sandbox else "dontAsk",
        can_use_tool=allow_only_commands if config.sandbox else None,
        # Otherwise a hook or a CLAUDE.md that one turn writes would take effect in the next.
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
        env=engine_variables(config) | temp_folders.variables(),
    )


async def allow_only_commands(tool_name: str, *_: object) -> sdk.PermissionResult:
    """Answer for a call that no rule settles, such as `rm -f $OUT/*.png`, in a sandbox.

    The engine asks about any command that it takes for dangerous, but the sandbox bounds them all.
    """
    if tool_name == "Bash":
        return sdk.PermissionResultAllow()
    return sdk.PermissionResultDeny(message="The file tools reach only the workspace and $TMPDIR.")


# The SDK warns that the rules settle most calls before `allow_only_commands`, which is intended.
warnings.filterwarnings("ignore", category=sdk.CanUseToolShadowedWarning)


def engine_variables(config: EngineConfig) -> dict[str, str]:
    """Return the variables that an engine gets on top of the server's own environment."""
    defaults = ENGINE["default_variables"]
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    variables |= ENGINE["fixed_variables"]
    variables["ANALYST_DATABASE_SOCKET"] = config.database_socket
    if config.api_key is not None:
        variables["ANTHROPIC_API_KEY"] = config.api_key
    if config.sandbox:
        variables |= without_relative_paths(variables_named(SEARCH_PATHS))
        variables |= {"CLAUDE_CODE_SHELL": str(SHELL), "BASH_ENV": ""}
    variables["PATH"] = with_our_python(variables.get("PATH", os.environ.get("PATH")))
    variables["MATPLOTLIBRC"] = chart_style()  # commands get another MPLCONFIGDIR
    if "CLAUDE_CONFIG_DIR" in os.environ:
        # The engine would look for a relative path in the workspace.
        variables["CLAUDE_CONFIG_DIR"] = str(config_dir())
    return variables


def chart_style() -> str:
    """Return the path of the operator's matplotlibrc, which need not exist."""
    named = os.environ.get("MATPLOTLIBRC") or os.environ.get("MPLCONFIGDIR")
    path = os.path.abspath(named or Path.home() / ".config/matplotlib")
    return path if os.path.isfile(path) else os.path.join(path, "matplotlibrc")


def engine_settings(bounds: Bounds, temp_folders: TempFolders) -> dict[str, object]:
    # The file tools may otherwise read every transcript, and a running command's output.
    private = [config_dir(), temp_folders.for_engine, *bounds.private_in_workspace()]
    hidden = list(map(as_pattern, private))
    if not bounds.is_all_writable:
        hidden.append("./.*")
    return {
        # Without this, another Claude session on this machine could start a turn.
        "crossSessionInbound": "refuse",
        "enabledPlugins": {f"cc-plugin-{name}@builtin": False for name in ENGINE["unused_plugins"]},
        "permissions": {"deny": [f"Read({path}{part})" for path in hidden for part in ("", "/**")]},
    }


def as_pattern(path: str | Path) -> str:
    """Return a path as the pattern of one of the engine's permission rules."""
    return "/" + re.sub(r"[][()?\\]", "*", str(path))  # a rule gives those a meaning


def on_cloud() -> bool:
    return is_provider_enabled("BEDROCK") or is_provider_enabled("VERTEX")


def is_provider_enabled(provider: str) -> bool:
    flag = os.environ.get(f"CLAUDE_CODE_USE_{provider}", "")
    return flag.strip().lower() in ("1", "true", "yes", "on")


# --- The Query tool ---
# The tool runs in the server, so the engine never has the database's URL. `CallGuard` checks its
# calls as it does commands.

QUERY_SERVER = "database"
QUERY_PREFIX = f"mcp__{QUERY_SERVER}__"  # the engine's, for a tool of ours
RunQuery = Callable[[str, str, str | None], Awaitable[str]]  # session id, SQL and `save_as`


class QueryFailed(Exception):
    """A call of the Query tool failed. The message is for the model."""


def with_query_tool(
    options: sdk.ClaudeAgentOptions, run_query: RunQuery, session_id: Callable[[], str]
) -> sdk.ClaudeAgentOptions:
    """Return the options with the Query tool added, which calls `run_query` in this process."""

    @sdk.tool(**ENGINE["query_tool"])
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
    """The rows of one conversation's transcript."""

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

    def sent_context(self) -> SentContext:
        """Return which version of each briefing the model has, going by the stored reminders.

        A reminder counts once the model has replied to it, and until a compaction.
        """
        sent = SentContext()
        unanswered: list[str] = []
        for row in self._rows_once():
            if row.is_compaction or row.question is not None:
                unanswered = []
            for topic in sent if row.is_compaction else ():
                sent.invalidate(topic)
            for mark in filter(None, map(VERSION_MARK.match, row.reminders)):
                sent.invalidate(mark["topic"])
                unanswered.append(mark.string)
            while row.is_from_model and unanswered:
                sent.record(unanswered.pop(0))
        return sent

    def _rows_once(self) -> Iterator[Row]:
        seen: set[str | None] = set()
        for row in self.rows:
            if row.id not in seen:  # a compaction writes some rows again
                seen.add(row.id)
                yield row

    def history(self) -> History:
        """Return the events that GET /sessions/ID shows."""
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


class History(NamedTuple):
    events: list[HistoryEvent]
    offsets: list[int]  # where each is in the transcript

    def count_before(self, transcript_size: int) -> int:
        """Return how many events the history had when the transcript was of that size."""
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
    """Finds and reads one workspace's transcripts.

    No public call of the SDK gives what the service needs of them.
    """

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._summaries: dict[TranscriptFile, Summary] = {}

    def read(self, session_id: str) -> Transcript | None:
        """Return a conversation's transcript, or None if this workspace does not have it."""
        with unless_unreadable(), self.path(session_id).open("rb") as file:
            rows = tuple(rows_in(file, CHAINED))
            if self._first_question(rows) is not None:
                return Transcript(rows)
        return None

    def totals(self, session_id: str) -> Totals:
        """Return the cost and tokens that an engine would count on from, if it resumed now."""
        rows = self._latest_rows(session_id, b'"cost-state"')
        return next((row.totals for row in rows if row.totals), Totals())

    def newest(self, count: int, unsaved: list[Summary]) -> list[Summary]:
        """Return summaries of the `count` conversations with the latest messages, newest first.

        `unsaved` has summaries of conversations so new that the engine has not yet written them.
        """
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
            if summary := summaries.get(file) or self._summary(Path(file.path)):
                summaries[file] = summary
                bisect.insort(found, summary)
                stand_ins.pop(summary.session_id, None)
        return sorted([*found, *stand_ins.values()], reverse=True)[:count]

    def size_if_turn_stored(
        self, session_id: str, size_before: int, last_message_id: str | None
    ) -> int | None:
        """Return the transcript's size, or None if any row of the latest turn is missing.

        Each row names the row before it, so a gap shows.
        """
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
        """Return the API's words for the latest failed call that is stored past `after` bytes."""
        rows = self._latest_rows(session_id, b'"api_error"', after)
        return next((row.api_error for row in rows if row.api_error), "")

    def _latest_rows(self, session_id: str, mark: bytes, after: int = 0) -> Iterator[Row]:
        with unless_unreadable(), self.path(session_id).open("rb") as file:
            yield from rows_in(lines_backwards(file, after), mark)

    def size(self, session_id: str) -> int:
        """Return the size of a conversation's transcript in bytes, or 0 if there is none."""
        try:
            # Unlike a stat, opening it refreshes a network share's cache.
            with self.path(session_id).open("rb") as file:
                return file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return 0

    def side_folder(self, session_id: str) -> Path:
        """Return the folder beside a transcript, which holds its long outputs and its receipts."""
        return self.path(session_id).with_suffix("")

    def _summary(self, path: Path) -> Summary | None:
        with unless_unreadable(), path.open("rb") as file:
            question = self._first_question(rows_in(file, ASKED))
            if question is not None:
                times = (row.time for row in rows_in(lines_backwards(file), CHAINED) if row.events)
                return Summary.of(path.stem, question, next(times, 0.0))
        return None

    def _first_question(self, rows: Iterable[Row]) -> str | None:
        """Return a conversation's first question, or None if it has none in this workspace.

        The engine gives /data/a-b and /data/a/b the same folder, so the rows may be another
        workspace's.
        """
        first = None
        for row in rows:
            if row.question is not None:
                first = first or row.question
                # Any question's path may match, so that one damaged row hides no conversation.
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
    """Return the folders in `parent` that the engine may have named after the workspace's path."""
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
    """Return the folder where the engine keeps conversations and the login."""
    named = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude").absolute()
    return Path(unicodedata.normalize("NFC", str(named)))  # as the engine spells accents


# --- Writing to transcripts ---

PROBE_BYTES = 1 << 17  # more than a conversation's first turn takes
MOST_BURIED_BYTES = 1 << 19
ENGINE_FILE = ".claude.json"  # the engine's own state, with the id of the last conversation


def set_resume_point(path: Path, last_row_id: str) -> None:
    """Make the next engine resume from the transcript's last row.

    An engine resumes from the row that the last engine to exit has named. If a signal ended a stale
    engine, that is an earlier row.
    """
    with path.open("a+b") as file:
        last = next(rows_in(lines_backwards(file), b'"last-prompt"'), None)
        if last and last.points_to != last_row_id:
            pointer = {"type": "last-prompt", "leafUuid": last_row_id, "sessionId": path.stem}
            append_line(file, json.dumps(pointer, separators=(",", ":")).encode() + b"\n")


def repeat_deferred_call(path: Path) -> None:
    """Append the deferred call's line again, if much has been written after it.

    The engine looks for the call in the last 1 MiB only, which a picture read beside the call can
    fill.
    """
    with path.open("a+b") as file:
        buried_bytes = 0
        for line in lines_backwards(file):
            if any(row.deferred_call for row in rows_in([line], b'"hook_deferred_tool"')):
                if buried_bytes and buried_bytes + len(line) > MOST_BURIED_BYTES:
                    append_line(file, line)
                return
            buried_bytes += len(line)


def append_line(file: BinaryIO, line: bytes) -> None:
    """Append a line to a transcript, after ending any half line that a killed engine left."""
    file.seek(-1, os.SEEK_END)
    file.write(line if file.read() == b"\n" else b"\n" + line)


def delete_transcript(path: Path) -> None:
    path.unlink(missing_ok=True)
    shutil.rmtree(path.with_suffix(""), ignore_errors=True)


def remove_traces(session_id: str) -> None:
    """Remove a deleted conversation's id from the engine's other files."""
    config = config_dir()
    shutil.rmtree(config / "session-env" / session_id, ignore_errors=True)
    copies = config.glob(f"backups/{ENGINE_FILE}*")
    live_engines = config.glob("sessions/*.json")  # another replica's may still name it
    for path in (config / ENGINE_FILE, *copies, *live_engines):
        # In place and at the same length, since an engine may be reading or replacing it.
        with suppress(OSError), path.open("r+b") as file:
            for named in re.finditer(session_id.encode(), file.read()):
                os.pwrite(file.fileno(), str(uuid.UUID(int=0)).encode(), named.start())


def check_writable(folder: Path) -> None:
    """Raise `OSError` if an engine could not create that folder, or write a turn's worth in it."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    with tempfile.TemporaryFile(dir=nearest) as probe:
        probe.write(bytes(PROBE_BYTES))  # an empty file would fit on a full disk


def engine_file_damage() -> str | None:
    """Return a message if .claude.json is damaged, which keeps every engine from starting.

    The file may hold a person's login, so it is left for them to mend.
    """
    has_own_folder = bool(os.environ.get("CLAUDE_CONFIG_DIR"))
    path = (config_dir() if has_own_folder else Path.home()) / ENGINE_FILE
    try:
        with suppress(OSError):
            # Read as the engine reads it. The engine mends an empty file by itself.
            json.loads(path.read_text("utf-8-sig", errors="replace") or "{}")
    except ValueError:
        place = "CLAUDE_CONFIG_DIR" if has_own_folder else "the server's home folder"
        return f"{ENGINE_FILE} in {place} is damaged, so no engine can start. Remove or restore it."
    return None


# --- Rows ---

# Most of a transcript is not worth parsing, so each reader names bytes that its lines must hold.
CHAINED = b'"parentUuid"'  # every message, and whatever else the model was told
ASKED = b'"promptSource"'
PLACEHOLDER_RESULTS = tuple(ENGINE["placeholder_results"])
DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


@dataclass(slots=True)
class Row:
    """The parts of one line of a transcript that the service uses."""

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
    """Yield a `Row` for each line that holds the bytes `mark`.

    This is the only place that skips a damaged line, such as the half that a killed engine leaves.
    """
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
    """Yield the history's events for the content blocks of one stored message."""
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)} if from_model:
                yield Delta(type="text_delta", text=text)
            case {"type": "tool_use", "id": str(tool_id), "name": str(name)}:
                arguments = block["input"]
                yield tool_use_start(
                    tool_id, name, clip(arguments) if too_deep(arguments) else arguments
                )
            case {"is_error": True, "content": str(text)} if text.startswith(PLACEHOLDER_RESULTS):
                pass
            case {"type": "tool_result", "tool_use_id": str(tool_id)}:
                yield tool_result(tool_id, block.get("content"), block.get("is_error"))


# --- An engine's process ---

START_SECONDS = 30
START_POLL_SECONDS = 0.1  # how often to check that a starting engine is still there
EXIT_SECONDS = 3  # an engine that has not exited by now is killed
RESULT_SECONDS = 1  # to wait for a result after an interrupt; a prompt that never arrived has none
INTERRUPTS = 20  # sent within RESULT_SECONDS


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
        """Connect the SDK's client to a new engine, or raise if the engine exits first.

        The SDK reports a crash, but waits a minute for an engine that exited with status 0. An
        engine does that if Ctrl-C reaches it as it starts.
        """
        handshake = asyncio.create_task(self.client.connect())
        while not handshake.done():
            if self._exited_quietly():
                handshake.cancel()
                await asyncio.gather(handshake, return_exceptions=True)
                raise EngineError("It exited as it started.")
            await asyncio.wait([handshake], timeout=START_POLL_SECONDS)
        handshake.result()

    def _end_with_the_server(self) -> None:
        """Have the kernel send the engine SIGTERM if this server dies.

        The engine would otherwise finish its turn, and be paid for. The kernel signals a pipe's
        owner when one end closes, which both do as this process dies.
        """
        pid = self._pid()
        if pid and sys.platform == "linux":
            self._lifeline = os.pipe()
            for end in self._lifeline:
                fcntl.fcntl(end, fcntl.F_SETOWN, pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGTERM)  # it then ends its command too
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    async def rewind(self, message_id: str | None) -> None:
        """Take a message back out of the conversation, and then each one that is left before it.

        The SDK has no public call for this.
        """
        assert self.client._query
        while message_id:
            request = {"subtype": "rewind_conversation", "target_message_uuid": message_id}
            try:
                reply = await self.client._query._send_control_request(request)
            except Exception as error:  # the SDK gives it no type
                raise EngineError(f"It did not rewind: {error}") from None
            message_id = next(iter(reply.get("lastKeptUuids", [])), None)

    async def close(self, on_message: Callable[[sdk.Message], None] | None, *, kill: bool) -> None:
        """End the process and remove its temp folders.

        It is killed if `kill` is set, or if it has not exited within `EXIT_SECONDS`. If it may be
        in a turn, the caller gives `on_message`: the turn and its command are then interrupted, and
        their last messages go there.
        """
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
        """Stop the engine's turn and its running command, and read on to the result."""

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

    def is_usable(self) -> bool:
        return self._pid() is not None and self.temp_folders.intact()

    def kill(self) -> None:
        if pid := self._pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _pid(self) -> int | None:
        """Return the engine's pid while it runs, and otherwise None."""
        child = self._child()
        return child.pid if child and child.returncode is None else None

    def _exited_quietly(self) -> bool:
        child = self._child()
        return child is not None and child.returncode == 0

    def _child(self) -> Any:
        """Return the SDK's private process object.

        The SDK has no public way to reach an engine that does not respond.
        """
        return getattr(self.client._transport, "_process", None)

    def _on_stderr(self, line: str) -> None:
        if self.client.options.output_format and "--json-schema" in line:
            self._schema_error = line.partition("--json-schema")[2]
        warn("engine_stderr", clip(line))


# --- Temp folders ---

LONGEST_LINE = 64 << 20  # of what a program of the kit prints
FONTS = "fonts"  # the font cache's folder, in the temp root
DOUBTS = "doubts"  # likewise: the catalogue writes each file's doubts there, and commands read them


class TempFolders:
    """The two temp folders of an engine or of the catalogue: its own, and its commands' $TMPDIR."""

    def __init__(self, config: EngineConfig, drafts: Path | None = None) -> None:
        name = os.urandom(4).hex()
        self._bounds = config.bounds
        self._sandbox = config.sandbox
        self._root = config.bounds.temp_root
        self.for_engine = self._root / f"engine-{name}"
        self.for_commands = drafts or self._root / f"commands-{name}"
        self._owns_drafts = True
        self._env_file = self.for_engine / "env"  # shell lines that run before each command
        self._policy_file = self.for_engine / "policy"
        self._root_lock: int | None = None

    def variables(self) -> dict[str, str]:
        """Return the variables that give an engine these folders, and its commands the sandbox."""
        names = ("TMPDIR", "CLAUDE_CODE_TMPDIR", "XDG_CACHE_HOME")
        variables = dict.fromkeys(names, str(self.for_engine))
        variables["CLAUDE_ENV_FILE"] = str(self._env_file)
        variables["ANALYST_DOUBTS_FOLDER"] = str(self._root / DOUBTS)
        return variables | (self._sandbox.variables(self._policy_file) if self._sandbox else {})

    def write_policy(self, session_id: str | None) -> None:
        """Write the sandbox's policy for the commands that start from now on."""
        if self._sandbox:
            policy = self._bounds.policy(session_id, self.for_commands)
            self._sandbox.write_policy(policy, self._policy_file)

    async def start_reader(self, command: list[str]) -> asyncio.subprocess.Process:
        """Start a program of the kit that parses users' files, in a read-only sandbox."""
        self.write_policy(None)
        if self._sandbox:
            command = self._sandbox.launch_command(command, self._policy_file)
        ours = {"TMPDIR": str(self.for_commands), "PYTHONPATH": str(KIT)}
        ours["ANALYST_DOUBTS_FOLDER"] = str(self._root / DOUBTS)
        return await asyncio.create_subprocess_exec(
            *command,
            env=without_relative_paths(variables_named(INHERITED_VARIABLES) | ours),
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
        (self._root / DOUBTS).mkdir(0o700, exist_ok=True)
        self.for_engine.mkdir(0o700)
        self.for_commands.mkdir(0o700, exist_ok=True)
        self._env_file.write_text(self._before_each_command())

    def _hold_root(self) -> bool:
        """Lock the temp root against removal. Return False while another server is removing it.

        Both `remove_temp_root` and systemd's cleaner respect the lock.
        """
        self._root.mkdir(0o700, exist_ok=True)
        with suppress(BlockingIOError, FileNotFoundError), locked_folder(self._root) as lock:
            if os.fstat(lock).st_uid != os.getuid():
                raise EngineError(f"Another user owns {self._root}. Remove it, or set TMPDIR.")
            if os.path.samestat(os.fstat(lock), self._root.stat()):
                self._root_lock = os.dup(lock)
        return self._root_lock is not None

    def _before_each_command(self) -> str:
        """Return the shell lines that the engine runs before each command."""
        # Each conversation has a TMPDIR of its own, so that none overwrites another's drafts.
        exported = {"TMPDIR": str(self.for_commands), **relative_search_paths()}
        for_the_kit = {
            "kit": str(KIT),
            "fonts": str(self._root / FONTS),
            "results": os.path.join(os.path.realpath(self._bounds.workspace), RESULTS),
        }
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in exported.items()]
        lines += [f"{name}={shlex.quote(value)}\n" for name, value in for_the_kit.items()]
        return "".join(lines) + '. "$kit/before_command.sh"\n'

    async def empty_for_commands(self) -> None:
        """Empty $TMPDIR, so that what one conversation's commands left does not reach the next."""
        with suppress(OSError):
            self.for_commands.rmdir()  # most conversations leave nothing, and need no thread
        if os.path.lexists(self.for_commands):
            await asyncio.to_thread(remove_tree, self.for_commands)
        self.for_commands.mkdir(0o700)

    def intact(self) -> bool:
        """Return whether both folders are still there.

        An engine outlives a temp cleaner, and then fails every command.
        """
        return os.path.exists(self.for_commands) and os.path.exists(self._env_file)

    def hand_over_drafts(self) -> Path:
        """Return the commands' folder, which is now the caller's to remove."""
        self._owns_drafts = False
        return self.for_commands

    def remove(self) -> None:
        remove_tree(self.for_engine)
        if self._owns_drafts:
            remove_tree(self.for_commands)
        if self._root_lock is not None:
            os.close(self._root_lock)


class FontCache:
    """Builds matplotlib's list of fonts once, which spares each conversation's first chart 0.3 s.

    The server builds its own list, since one that a command had made could carry anything to the
    next conversation.
    """

    def __init__(self, temp_root: Path) -> None:
        self._folder = temp_root / FONTS
        self._building: asyncio.Task[None] | None = None
        self._has_failed = False

    def build_if_wanted_by(self, temp_folders: TempFolders) -> None:
        """Begin to build the list if it is missing and a command has used matplotlib."""
        is_building = self._building is not None and not self._building.done()
        is_wanted = os.path.exists(temp_folders.for_commands / "matplotlib")
        if is_wanted and not (is_building or self._has_failed or self._folder.exists()):
            self._building = asyncio.create_task(asyncio.to_thread(self._build))

    async def built(self) -> None:
        if self._building:
            await self._building

    def _build(self) -> None:
        with suppress(OSError):
            done = run_program([sys.executable, "-P", KIT / "font_cache.py", self._folder])
            self._has_failed = done.returncode != 0


@contextmanager
def locked_folder(folder: Path, kind: int = fcntl.LOCK_SH) -> Iterator[int]:
    """Lock a folder and yield its descriptor, or raise `BlockingIOError` at once."""
    with opened_descriptor(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        yield descriptor


def remove_temp_root(root: Path) -> None:
    """Remove the folder that holds all temp folders, unless another server is using it."""
    with suppress(OSError), locked_folder(root, fcntl.LOCK_EX):
        remove_tree(root)


def remove_tree(path: Path) -> None:
    """Remove a temp folder, whatever a command has left in it."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    # A command can leave what `rmtree` cannot remove: read-only folders, or a thousand levels.
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            run_program(["chmod", "-R", "u+rwx", path])
        if os.path.lexists(path):
            run_program(["rm", "-rf", path])


# --- Bounds ---
# From a setting to a confined command: `Bounds` holds the settings. Before each call, `CallGuard`
# holds a file tool to them, or has them written as a policy. The engine starts each command through
# the kit's launcher, which reads that policy.

RESULTS = "out"  # in the workspace, with a folder for each conversation
INHERITED_VARIABLES = ENVIRONMENT["inherited_variables"]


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
        """The folder that holds all temp folders of this workspace's servers.

        Its path is the same after a restart, so that a new server can clear what a killed one left.
        """
        digest = hashlib.sha256(b"%d %s" % (os.getuid(), bytes(self.workspace))).hexdigest()
        return Path(os.path.realpath(tempfile.gettempdir()), f"analyst-{digest[:8]}")

    def folders_of(self, session_id: str) -> list[str]:
        """Return the workspace's folders in which a conversation may write, with its own first."""
        return [f"{RESULTS}/{session_id}", *self.writable]

    def where_to_save(self, session_id: str) -> str:
        """Return the text that tells the model where it may save files."""
        text = f"Your folder is {RESULTS}/{session_id}/, which commands know as $OUT."
        if self.is_all_writable:
            return f"{text} Save new files there, unless asked for another place."
        if self.writable:
            text += f" If asked to, you may also write in {json.dumps(self.writable)}."
        return f"{text} Save files there, and drafts in $TMPDIR. All else is read-only."

    def allows_writing(self, session_id: str, own_temp: Path, path: str) -> bool:
        """Return whether Write or Edit may change `path`, both before and after `..` is resolved.

        The engine takes `..` away before the kernel follows a link, so the two can differ.
        """
        workspace = Path(os.path.realpath(self.workspace))
        folders = [own_temp, *(workspace / folder for folder in self.folders_of(session_id))]
        given = workspace / path.strip()
        try:
            readings = [Path(os.path.realpath(each)) for each in (given, os.path.normpath(given))]
        except ValueError:
            return False
        return all(
            any(map(reading.is_relative_to, folders))
            and (self.is_all_writable or not is_hard_linked(reading))
            for reading in readings
        )

    def policy(self, session_id: str | None, own_temp: Path) -> str:
        """Return what a command may do, in the format of analyst_kit/sandbox/policy.py.

        With no session id it is the catalogue, which may write doubts, and not in the workspace.
        """
        workspace = Path(os.path.realpath(self.workspace))
        folders = [workspace / each for each in self.folders_of(session_id)] if session_id else []
        fonts, doubts = self.temp_root / FONTS, self.temp_root / DOUBTS
        entries: dict[str, Iterable[str | Path]] = {
            "write": [own_temp, *(folders or [doubts])],
            "read": [self.workspace, *self.readable, fonts, doubts, chart_style()],
            "hide": [*private_paths(), self.temp_root],
            "keep": [
                *variables_named(INHERITED_VARIABLES),
                *ENVIRONMENT["variables_set_by_the_service"],
            ],
        }
        if not self.is_all_writable:
            entries |= {"dotted": [workspace], "results": folders[:1]}
        return "".join(f"{kind}={value}\0" for kind, values in entries.items() for value in values)

    def private_in_workspace(self) -> list[Path]:
        paths = (Path(os.path.realpath(path)) for path in private_paths())
        return [path for path in paths if path.is_relative_to(os.path.realpath(self.workspace))]


def is_hard_linked(path: Path) -> bool:
    """Return whether the path is one of several hard links to a file."""
    status = status_or_none(path, follow_symlinks=False)
    return status is not None and stat.S_ISREG(status.st_mode) and status.st_nlink > 1


def private_paths() -> list[str]:
    """Return the conversations and credentials, which stay hidden in any readable folder."""
    named = filter(None, variables_named(ENVIRONMENT["credential_file_variables"]).values())
    paths = [str(config_dir()), *named, *ENVIRONMENT["credential_paths"]]
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


def variables_named(patterns: list[str]) -> dict[str, str]:
    """Return the server's environment variables whose names match any of the patterns."""
    names = (name for pattern in patterns for name in fnmatch.filter(os.environ, pattern))
    return {name: os.environ[name] for name in names}


# --- The sandbox ---

LAUNCHER = KIT / "sandbox" / "launch.py"


class Sandbox(NamedTuple):
    """The sandbox that was chosen at the start, and how to run a command in it."""

    name: str
    back_end: str  # the kit's module that sets it up on this machine
    survey: str  # the entries that every policy needs on this machine

    @classmethod
    def choose(cls, setting: str, bounds: Bounds) -> Sandbox:
        """Return the first working sandbox that the setting allows, or raise `ValueError`."""
        request = {
            "setting": setting,
            "workspace": bounds.workspace,
            "opened": bounds.readable,
            "import_path": sys.path,
            "config_dir": config_dir(),
            "policy": bounds.policy("trial", bounds.temp_root / "trial"),
        }
        # It surveys the server's own variables and working folder, so it inherits both.
        command = [sys.executable, "-I", str(KIT / "sandbox" / "choose.py")]
        stdin = json.dumps(request, default=str).encode()
        done = subprocess.run(command, input=stdin, capture_output=True, check=False)
        if done.returncode != 0:
            raise ValueError(os.fsdecode(done.stderr).strip())
        return cls(**json.loads(done.stdout))

    def write_policy(self, policy: str, policy_file: Path) -> None:
        """Replace the policy's file in one step, since a command may be reading the last."""
        draft = policy_file.with_suffix(".draft")
        draft.write_bytes(os.fsencode(policy + self.survey))
        draft.replace(policy_file)

    def launch_command(self, command: list[str], policy_file: Path) -> list[str]:
        launcher = [sys.executable, "-IS", str(LAUNCHER), self.back_end, str(policy_file)]
        return [*launcher, shlex.join(command)]

    def variables(self, policy_file: Path) -> dict[str, str]:
        """Return the variables that make the engine start each command through the launcher."""
        # The engine quotes what comes before the last " -", and leaves the rest to the shell. So
        # the two paths go in variables, where no character in them has a meaning.
        arguments = f'-IS "$SANDBOX_LAUNCHER" {self.back_end} "$SANDBOX_POLICY"'
        return {
            "CLAUDE_CODE_SHELL_PREFIX": f"{sys.executable} {arguments}",
            "SANDBOX_LAUNCHER": str(LAUNCHER),
            "SANDBOX_POLICY": str(policy_file),
        }


# --- Outside the sandbox ---
# The server, the engine and their helpers have no sandbox, so they must run, import or obey nothing
# that a command or an upload can write. docs/security.md lists what they use.

SHELL = KIT / "shell" / "bash"  # the engine takes only a shell that has this name
SEARCH_PATHS = ENVIRONMENT["search_path_variables"]


def without_relative_paths(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with the relative and empty entries dropped from each search path.

    The engine works in the workspace, which is where such an entry would lead.
    """
    return {
        name: os.pathsep.join(filter(os.path.isabs, value.split(os.pathsep)))
        if name in SEARCH_PATHS
        else value
        for name, value in variables.items()
    }


def relative_search_paths() -> dict[str, str]:
    """Return the search paths that have a relative entry, which only commands get whole."""
    whole = variables_named(["PATH", "PYTHONPATH", "LD_LIBRARY_PATH"])
    return {
        name: with_our_python(whole[name]) if name == "PATH" else whole[name]
        for name, absolute in without_relative_paths(whole).items()
        if absolute != whole[name]
    }


def run_program(command: list[str | Path]) -> subprocess.CompletedProcess[bytes]:
    """Run a program to its end, with no secret and where it can load nothing from the workspace."""
    variables = without_relative_paths(variables_named(INHERITED_VARIABLES))
    return subprocess.run(command, env=variables, cwd="/", input=b"", capture_output=True)


def with_our_python(path: str | None) -> str:
    """Return a PATH that begins with the server's own Python, which is the one that has pandas."""
    return os.pathsep.join([os.path.dirname(sys.executable), path or os.defpath])


# --- Plumbing ---

log = logging.getLogger("analyst_stream")
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)  # they say nothing of the file being opened
TAIL_BYTES = 1 << 13


def warn(event: str, detail: str) -> None:
    log.warning(event, extra={"fields": {"detail": detail}})


def log_bug(error: BaseException) -> None:
    log.error("bug", exc_info=error, extra={"fields": {}})


def status_or_none(path: str | Path, *, follow_symlinks: bool = True) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)
    except (OSError, ValueError):
        return None


def folder_identity(path: Path) -> tuple[int, int] | None:
    """Return what tells a folder from any other, whatever its path, or None if there is none."""
    status = status_or_none(path)
    return (status.st_dev, status.st_ino) if status and stat.S_ISDIR(status.st_mode) else None


@contextmanager
def opened_descriptor(path: str | Path, flags: int, folder: int | None = None) -> Iterator[int]:
    """Call `os.open`, relative to the descriptor `folder` if given, and close after the block."""
    descriptor = os.open(path, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Leave the block quietly if it meets a file that is missing or cannot be read."""
    try:
        yield
    except OSError as error:
        if error.errno in OUT_OF_DESCRIPTORS:  # passing over it would make every file seem gone
            raise


def lines_backwards(file: BinaryIO, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Yield a file's lines between two offsets, last line first.

    It does not use mmap, which would kill the server if the file were cut short meanwhile.
    """
    end = place = file.seek(0, os.SEEK_END) if end is None else end
    reach = TAIL_BYTES
    while place > start:
        place = file.seek(max(start, end - reach))
        lines = io.BytesIO(file.read(end - place)).readlines()
        whole = lines[1:] if place > start else lines
        yield from reversed(whole)
        end -= sum(map(len, whole))
        reach *= 2
