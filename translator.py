"""The only module that speaks to the Claude Agent SDK.

After the events comes the main path. A turn comes in at `Pool.run`, which finds an `Engine`. `Engine.ask` feeds that
engine's messages to a `Translation`, which makes the events, while `decide` rules on each tool call. Then the details:
the `Store` of conversations, an engine's `Process`, and how it is configured and confined.
"""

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
import stat
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, NotRequired, TypedDict
from urllib.parse import quote

import claude_agent_sdk as sdk

__all__ = [
    "Approval", "ApprovalRequest", "ArtifactRemoved", "ArtifactUpdate", "Code", "Compacting", "Complete", "Delta",
    "Ending", "Error", "PlanProposed", "Progress", "Retry", "SessionStart", "ToolResult", "ToolUseStart",
    "Translation", "UserMessage", "clip",
]  # fmt: skip

log = logging.getLogger("analyst_stream")
sdk_log = logging.getLogger(sdk.__name__)
SdkError = sdk.ClaudeSDKError
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)  # the server's trouble, which says nothing of a file or a disk

# --- Events ---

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
    "disk_full",
    "stale_approval",  # these two are refusals: the asker's stream has not opened
    "busy",
    "client_left",  # for the log, and for other readers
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
    """A call that waits for a person. Its input is whole: nobody can approve what they cannot read."""

    approval_id: str
    tool_id: str
    tool_name: str
    tool_input: dict[str, Any]


class ApprovalRequest(Approval):
    """The turn ends on that call, which has not run."""

    type: Literal["approval_request"]


class PlanProposed(TypedDict):
    """The answer of a turn that was asked to plan."""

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
Emit = Callable[[Progress], None]


class Failure(Exception):
    """Why a turn failed: `message` for the client, and `detail`, which may name the model gateway, for the log."""

    def __init__(self, code: Code, message: str | None = None, detail: str | None = None) -> None:
        self.code, self.message, self.detail = code, message or ADVICE[code], detail


Mode = Literal["auto", "approve", "plan"]


@dataclass(frozen=True)
class Terms:
    """What an engine can only be given at its start. Only engines on the default terms are kept warm."""

    schema: dict[str, Any] | None = None
    budget_usd: float | None = None


@dataclass(frozen=True)
class Job:
    """What a turn asks of an engine."""

    prompt: str | None
    session_id: str | None
    pending: Approval | None
    mode: Mode
    terms: Terms
    emit: Emit
    before_change: Callable[[str], Awaitable[None]]  # given the session id before each call that could change a file

    @property
    def is_yes(self) -> bool:
        """To `pending`. Any prompt is a no."""
        return self.prompt is None


# --- The pool ---

POLL_SECONDS = 0.005  # while an engine leaves
LULL_SECONDS = 0.1  # after a turn takes an engine, a start would slow its first text
TEND_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 30


class Pool:
    """Runs turns on engines that are already warm.

    An engine stays with its conversation until it has been idle for `idle_seconds`. Below the cap of `most`, `warm`
    blank engines are kept ready, and a turn that finds none to suit it starts one. At the cap the longest idle gives
    way: cleared for a new conversation, or closed for a resumed one.
    """

    def __init__(self, config: "EngineConfig", warm: int, most: int, idle_seconds: float) -> None:
        self.config, self.store = config, Store(config.workspace)
        self.idle: list[Engine] = []  # longest idle first
        self.problem: str | None = None
        self._warm, self._most, self._idle_seconds = warm, most, idle_seconds
        self._all: set[Engine] = set()  # until their processes are gone
        self._closing: set[asyncio.Task[None]] = set()
        self._turn_ended, self._last_taken = asyncio.Event(), 0.0
        self._starts = asyncio.Semaphore(2 * (os.cpu_count() or 1))  # or a whole burst waits for its last start

    async def run(self, job: Job, translation: "Translation") -> None:
        """Run one turn, to its result or to a `Failure`. Cancelling this stops the agent."""
        engine = self._take_idle(job)
        if engine and await self._run_on(engine, job, translation):
            return
        await self._run_on(await self._make_room_for(job), job, translation)

    async def _run_on(self, engine: "Engine", job: Job, translation: "Translation") -> bool:
        """False if an idle engine turns out dead or frozen before the turn begins."""
        was_idle, reusable = engine.started, False
        try:
            await self._prepare(engine, clear=was_idle and job.session_id is None and not engine.blank)
            await engine.ask(job, translation, ANSWER_SECONDS if was_idle else None)
            reusable = translation.failure is None and job.terms == Terms() and not engine.worn_out()
            return True
        except ENGINE_FAULTS as error:
            if translation.session_id or not was_idle:
                raise Failure("engine_failed", detail=repr(error)) from None
            log.warning("engine_replaced", extra={"fields": {"detail": repr(error)}})
            engine.abandon()
            return False
        finally:
            if reusable and self._warm:
                self._rest(engine)
            else:
                await asyncio.wait([self._retire(engine)])
            self._turn_ended.set()

    def _take_idle(self, job: Job) -> "Engine | None":
        self._last_taken = time.monotonic()
        while engine := self._suitable(job):
            if engine.fit():
                self.idle.remove(engine)
                return engine
            self._retire(engine)
        return None

    async def _make_room_for(self, job: Job) -> "Engine":
        if job.session_id:
            await self.release(job.session_id)
        while len(self._all) >= self._most:
            await (asyncio.wait([self._retire(self.idle[0])]) if self.idle else asyncio.sleep(POLL_SECONDS))
        return self._add(job)

    def _suitable(self, job: Job) -> "Engine | None":
        if job.terms != Terms() or job.is_yes:  # only a starting engine takes an approved call up
            return None
        if job.session_id:
            return self._holder(job.session_id)
        longest_idle = self.idle[0] if self.idle and len(self._all) >= self._most else None
        return next((engine for engine in self.idle if engine.blank), longest_idle)

    async def _prepare(self, engine: "Engine", *, clear: bool) -> None:
        if not engine.started:
            try:
                async with self._starts:
                    await engine.start()
            except Exception:
                if engine.blank and engine.terms == Terms():  # one conversation's or schema's fault is not the server's
                    self.problem = "The agent's engine cannot start. The server's log has the cause."
                raise
            self.problem = None
        if clear:
            await engine.clear()

    async def look_up(self, session_id: str) -> "Stored | None":
        """None unless this workspace has that conversation. A warm follow-up reads nothing, and gets no totals."""
        if (engine := self._holder(session_id)) and not engine.pending:
            return Stored()
        stored = await asyncio.to_thread(self.store.read, session_id)
        return stored if stored and self.store.size(session_id) else None  # it can be deleted while it is read

    async def delete(self, session_id: str) -> None:
        self.store.delete(session_id)  # first, so that no follow-up can find it meanwhile
        await self.release(session_id)

    async def release(self, session_id: str) -> None:
        """Wait until no engine is in that conversation. One writes to it as it leaves."""
        for engine in [engine for engine in self.idle if engine.session_id == session_id]:
            self._retire(engine)
        while any(engine.session_id == session_id for engine in self._all):
            await asyncio.sleep(POLL_SECONDS)

    def _holder(self, session_id: str) -> "Engine | None":
        return next((each for each in self.idle if each.session_id == session_id and each.up_to_date()), None)

    def _add(self, job: Job | None = None) -> "Engine":
        engine = Engine(self.config, self.store, job)
        self._all.add(engine)
        return engine

    def _rest(self, engine: "Engine") -> None:
        self.idle.append(engine)
        engine.idle_since = time.monotonic()

    def _retire(self, engine: "Engine") -> asyncio.Task[None]:
        if engine in self.idle:
            self.idle.remove(engine)
        self._closing.add(closing := asyncio.create_task(engine.close()))
        closing.add_done_callback(self._closing.remove)
        closing.add_done_callback(lambda _: self._all.remove(engine))
        return closing

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tending = asyncio.create_task(self._tend())
        try:
            yield
        finally:
            tending.cancel()
            await asyncio.wait([tending])
            await asyncio.gather(*self._closing, *map(self._retire, self.idle.copy()))
            remove_temp_root(self.config.workspace)

    async def _tend(self) -> None:
        backoff = 1
        while True:
            self._turn_ended.clear()
            for each in self.idle.copy():
                expired = not each.blank and time.monotonic() - each.idle_since > self._idle_seconds
                if expired or not self._warm or not each.fit():
                    self._retire(each)
            try:
                while engine := self._next_to_blank():
                    await self._make_blank(engine)
                    backoff = 1
            except Exception as error:
                fields = {"detail": repr(error), "retry_in_s": backoff}
                log.error("engine_not_ready", exc_info=not isinstance(error, ENGINE_FAULTS), extra={"fields": fields})
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(TEND_SECONDS):
                    await self._turn_ended.wait()

    def _next_to_blank(self) -> "Engine | None":
        blanks = sum(engine.blank for engine in self.idle)
        if len(self._all) >= self._most:  # a clear is cheap, but the latest conversation keeps its engine
            return self.idle.pop(0) if not blanks and len(self.idle) > 1 else None
        wanted = blanks < self._warm or self.problem is not None
        lull = time.monotonic() - self._last_taken > LULL_SECONDS and all(engine.started for engine in self._all)
        return self._add() if wanted and lull and self.config.workspace.is_dir() else None

    async def _make_blank(self, engine: "Engine") -> None:
        try:
            await self._prepare(engine, clear=True)  # a new one too: its first message loads code
        except BaseException:
            self._retire(engine)
            raise
        self._rest(engine)


# --- One engine ---

ANSWER_SECONDS = 10  # a warm engine begins a turn or a clear in milliseconds, unless it is stuck
TRANSCRIPT_LAG_SECONDS = 0.2
TURNS_PER_ENGINE = 100  # an engine's memory grows with use


class EngineError(Exception):
    """The engine misbehaved in a way that the SDK does not notice."""


ENGINE_FAULTS = (SdkError, EngineError, OSError)  # timeouts too; anything else is a bug of ours


class Engine:
    """An agent and the conversation that it is in. It has one owner at a time: a turn, or the pool."""

    def __init__(self, config: "EngineConfig", store: "Store", first_job: Job | None) -> None:
        resume, self.terms = (first_job.session_id, first_job.terms) if first_job else (None, Terms())
        self.started, self.idle_since, self._turns = False, time.monotonic(), 0
        self._config, self._store, self._workspace = config, store, folder_identity(config.workspace)
        self._referee = Referee()
        self._unfinished: tuple[Job, Translation] | None = None  # the turn that it may still be working on
        self._takes_up = first_job is not None and first_job.is_yes
        self._enter(resume or str(uuid.uuid4()), blank=resume is None)
        scratch = Scratch(config.workspace, self.session_id)
        options = engine_options(config, self.terms, scratch, self._referee.on_call)
        options.resume, options.session_id = resume, None if resume else self.session_id
        # Left to itself, a resumed engine takes up a deferred call, yes or no.
        options.env["CLAUDE_CODE_DISABLE_DEFERRED_TOOL_RESUME"] = "0" if self._takes_up else "1"
        self._process = Process(options, scratch)

    def _enter(self, session_id: str, *, blank: bool) -> None:
        self.session_id, self.blank = session_id, blank  # blank: nothing has been said in it
        self.pending: Approval | None = None  # as its last turn left it
        self._totals = Totals()
        self._spent = 0.0  # since its start or last clear: what its budget counts
        self._stored_size: int | None = None

    async def ask(self, job: Job, translation: "Translation", patience: float | None) -> None:
        """`patience` is how long it may take to begin."""
        self._unfinished, self.blank, translation.earlier = (job, translation), False, self._totals
        async with asyncio.timeout(patience) as beginning:
            await self._send(job, translation)
            async for message in self._process.client.receive_response():
                if isinstance(message, sdk.SystemMessage) and message.data.get("error_status") == 429:
                    await asyncio.sleep(TRANSCRIPT_LAG_SECONDS)  # only the transcript tells a spend limit from a rush
                    translation.diagnose(self._store.api_error(self.session_id, after=self._stored_size or 0))
                for event in translation.feed(message):
                    job.emit(event)
                    if event["type"] == "session_start":
                        beginning.reschedule(None)
                if translation.decided:
                    break
            else:
                raise EngineError("It exited in mid-turn.")
        if translation.cost is not None:
            self._unfinished, self._referee.job, self.pending = None, None, translation.approval
            self._totals, self._turns, self._spent = translation.totals, self._turns + 1, self._spent + translation.cost
        if translation.failure is None:
            await self._confirm_stored(translation.last_message_id)
            if job.terms.schema and translation.output is None and not translation.approval:
                raise Failure("bad_output")  # a model that never gives one is a success to the engine

    async def _confirm_stored(self, last_message_id: str | None) -> None:
        """An engine that cannot write says nothing, and does not try again."""
        before = self._stored_size or 0
        for pause in (0, TRANSCRIPT_LAG_SECONDS):
            await asyncio.sleep(pause)
            if size := await asyncio.to_thread(self._store.whole, self.session_id, before, last_message_id):
                self._stored_size = size
                return
        raise Failure("disk_full", NOT_STORED)

    async def _send(self, job: Job, translation: "Translation") -> None:
        if job.prompt is not None:
            self._referee.begin(job, self.session_id)
            await self._process.client.query(as_text(job.prompt, note_for(job, self.session_id)))
        elif job.pending and self._process.info.get("resumes_deferred_tool"):
            self._referee.begin(job, self.session_id, approved=job.pending["tool_id"])
            for event in translation.take_up(self.session_id, job.pending):
                job.emit(event)
        else:
            raise EngineError("It did not find the approved call, and would wait for ever.")

    async def start(self) -> None:
        if self._takes_up:
            await asyncio.to_thread(self._store.bring_forward, self.session_id)
        if not self.blank and (stored := await asyncio.to_thread(self._store.read, self.session_id)):
            self._totals, self._stored_size = stored.totals, self._store.size(self.session_id)
        await self._process.start()
        self.started = True

    async def clear(self) -> None:
        """Leave the conversation, which stays on disk, for a new one."""
        async with asyncio.timeout(ANSWER_SECONDS):
            await self._process.client.query("/clear")
            result = [None, *[message async for message in self._process.client.receive_response()]][-1]
        if not isinstance(result, sdk.ResultMessage) or result.is_error or result.session_id == self.session_id:
            raise EngineError("It did not leave its conversation.")
        self._tidy()
        self._enter(result.session_id, blank=True)

    async def close(self) -> None:
        def last_words(message: sdk.Message) -> None:
            if self._unfinished:
                job, translation = self._unfinished
                for event in translation.feed_stopped(message):
                    job.emit(event)

        self._referee.job = None
        # One that is waiting to run an approved call has no turn to interrupt yet, and would go on to a paid one.
        unasked = self._takes_up and not self._referee.asked.is_set()
        await self._process.close(last_words if self._unfinished else None, kill=unasked)
        self._tidy()

    def abandon(self) -> None:
        """Kill it unheard, so that a prompt which it has not yet read cannot begin a second turn."""
        self._unfinished = None
        self._process.kill()

    def _tidy(self) -> None:
        self._process.scratch.tidy_after(self.session_id)
        self._store.delete_if_empty(self.session_id)

    def worn_out(self) -> bool:
        """Whether it should serve no more turns. A follow-up is promised half of the budget."""
        return self._turns >= TURNS_PER_ENGINE or self._spent > self._config.max_budget_usd / 2

    def fit(self) -> bool:
        """Whether it can still run commands, in the folder that is now at the workspace's path."""
        return self._process.fit() and self._workspace == folder_identity(self._config.workspace)

    def up_to_date(self) -> bool:
        """An engine does not see the turns that another replica adds to its conversation."""
        return self._stored_size is not None and self._stored_size == self._store.size(self.session_id)


def note_for(job: Job, session_id: str) -> str:
    """It follows the question, so that all before the first question is the same bytes in every conversation."""
    note = f"Your folder is out/{session_id}/. Save new files there, after `mkdir -p`, unless asked for another place."
    if job.pending:
        note += f" The user said no to your last {job.pending['tool_name']} call, and it did not run."
    if job.mode == "plan":
        note += " For this message only, change nothing: use only Read, Glob and Grep, and answer with a short plan."
    return f"<system-reminder>{note}</system-reminder>"


async def as_text(*texts: str) -> AsyncIterator[dict[str, Any]]:
    """Without client_composed, "/clear" runs as a command and "@path" sends that file to the model."""
    blocks = [{"type": "text", "text": text} for text in texts]
    yield {"type": "user", "message": {"role": "user", "content": blocks}, "client_composed": True}


def folder_identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else None


# --- Deciding tool calls ---
# An approval's life: `decide` defers a call, which ends the turn and stays in the transcript. `Store.read` finds it
# there, `Store.spend` takes one answer, and for a yes a new engine takes the call up and `Referee` lets it through.

ANSWER_TOOL = "StructuredOutput"  # the engine's own, for an answer that fits a schema
CHANGE_NOTHING = ("Read", "Glob", "Grep", ANSWER_TOOL)


class Referee:
    """An engine's hook. The engine asks it about every call, and blocks the call if it fails."""

    def __init__(self) -> None:
        self.job: Job | None = None  # None between turns, so no mode outlasts its own
        self.asked = asyncio.Event()
        self._session_id = ""
        self._approved: str | None = None  # the id of the call that has a yes and has not started

    def begin(self, job: Job, session_id: str, approved: str | None = None) -> None:
        self.job, self._session_id, self._approved = job, session_id, approved
        self.asked.set()

    async def on_call(self, call: Any, tool_id: str | None, _: object) -> sdk.HookJSONOutput:
        try:
            await self.asked.wait()  # an approved call is taken up as the engine starts
            approved, self._approved = self._approved, None
            declined = self.job and self.job.pending and not approved and self.job.pending["tool_id"] == tool_id
            if self.job is None or declined or approved not in (None, tool_id):
                return verdict("deny", "Nobody asked for this call.")
            if refusal := decide(self.job.mode, call["tool_name"], approved=approved is not None):
                return refusal
            if call["tool_name"] not in CHANGE_NOTHING:
                await self.job.before_change(self._session_id)
            # "allow" would lift the workspace's bounds.
            return {} if self.job else verdict("deny", "The turn was stopped.")
        except Exception:
            log.exception("bug", extra={"fields": {}})
            raise


def decide(mode: Mode, tool_name: str, *, approved: bool) -> sdk.HookJSONOutput | None:
    """None lets a call run. Neither other answer waits: a deferred call ends the turn, and is stored with it."""
    if mode == "auto" or approved or tool_name in CHANGE_NOTHING:
        return None
    if mode == "approve":
        return verdict("defer", "The user is asked first.")
    return verdict("deny", "This turn only plans. Look with Read, Glob and Grep, then give your plan as the answer.")


def verdict(decision: Literal["defer", "deny"], reason: str) -> sdk.HookJSONOutput:
    return {
        "hookSpecificOutput": {
            "hookEventName": "PreToolUse",
            "permissionDecision": decision,
            "permissionDecisionReason": reason,
        }
    }


# --- Translation ---

CLIP_CHARS = 2000
TAIL_CHARS = 500
RETRY_PATIENCE_MS = 55_000  # all the waits for one step
USAGE_COUNTS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_creation_input_tokens": "cacheCreationInputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
}

# Our own words: the engine's name the model gateway's address, so they go to the log.
ADVICE: dict[Code, str] = {
    "model_auth": "The model API did not accept the server's credentials. "
    "Give the server a valid ANTHROPIC_API_KEY, and restart it.",
    "model_unavailable": "The model API is overloaded, rate-limited or out of reach. Try again in a minute.",
    "model_error": "The model API refused the request. The server's log has the API's reason.",
    "max_steps": "The turn used up its steps. Send a follow-up to go on, or raise ANALYST_MAX_STEPS.",
    "max_budget": "The turn used up its budget. Send a follow-up to go on, or raise max_budget_usd "
    "or ANALYST_MAX_BUDGET_USD.",
    "timeout": "The turn ran out of time. Ask for less at once, or raise ANALYST_TIMEOUT_SECONDS.",
    "engine_failed": "The agent's engine failed. Try again; if it keeps failing, the server's log has the cause.",
    "shutting_down": "The server is shutting down. Try again when it is back.",
    "stopped": "The turn was stopped. Send a follow-up to go on.",
    "too_large": "The turn's events passed their limit of 64 MB. Ask for less, or for a file.",
    "bad_schema": "The engine cannot use output_schema.",
    "bad_output": "The model gave no answer that fits output_schema. Loosen the schema, or ask more plainly.",
    "stale_approval": "That approval is not pending. GET /sessions/ID shows the one that is, if any.",
    "disk_full": "Conversations cannot be stored. Free some space where CLAUDE_CONFIG_DIR is, or make it writable.",
    "busy": "Every slot is taken. Try again shortly, or raise ANALYST_MAX_CONCURRENCY.",
    "client_left": "The client hung up or stopped reading.",
}
# Failures that no retry cures, known by their status, their kind or their text. The first match wins.
INCURABLE = {
    r"^402|billing_error|credit balance": "The model account is out of credit, or its billing failed. "
    "Add credit or correct the billing details.",
    r"API usage limits|spend.limit": "The model account has reached its spend limit. Raise it at the provider.",
    r"disabled organization|organization (has been|is) disabled": "The key's organisation is disabled. "
    "Give the server another ANTHROPIC_API_KEY, or contact the provider.",
    r"Unable to connect.*certificate": "The server does not trust the model API's certificate. "
    "Name its authority's file in NODE_EXTRA_CA_CERTS, and restart the server.",
    r"model_not_found": "The model API does not offer this model to the server's account. Check ANALYST_MODEL.",
    r"max_output_tokens": "The answer outgrew the model's output limit. Ask for less, or for a file.",
    r"^413|prompt is too long": "The conversation is too large for the model. Start a new one, and put data in files.",
}
NOT_STORED = (
    "This turn was not stored whole: the disk filled while it ran, or the conversation was deleted. "
    "Check the space where CLAUDE_CONFIG_DIR is, and start a new conversation."
)
CLOUD_AUTH = (
    "The server's cloud credentials are missing or expired, or may not use this model. "
    "Check them and their permissions at the cloud provider, and restart the server."
)
DECLINED = "The model declined to answer. Rephrase the question, or start a new conversation."
LIMITS: dict[str, Code] = {
    "error_max_turns": "max_steps",
    "error_max_budget_usd": "max_budget",
    "error_max_structured_output_retries": "bad_output",
}
RETRY_REASONS = {
    None: "The connection to the model failed.",
    429: "The model API is rate-limiting requests.",
    529: "The model is overloaded.",
}


class Totals(NamedTuple):
    """What the engine reports: running totals for a conversation, which a resumed engine counts on from."""

    cost: float = 0.0
    by_model: Mapping[str, Any] = {}

    def tokens(self, name: str) -> int:
        return sum(usage.get(name, 0) for usage in self.by_model.values())


class Translation:
    """One turn: SDK messages go in one at a time, events come out, and `ending` sums it up. It does no I/O."""

    def __init__(self) -> None:
        self.session_id: str | None = None  # known once the turn has begun
        self.earlier: Totals | None = None
        self.totals = Totals()
        self.cost: float | None = None  # known once the engine has reported
        self.usage = dict.fromkeys(USAGE_COUNTS, 0)
        self.decided = False  # it succeeded or failed, and no later message changes that
        self.failure: Failure | None = None
        self.approval: Approval | None = None
        self.output: dict[str, Any] | None = None
        self.last_message_id: str | None = None
        self._reply = io.StringIO()  # confirmed prose since the last tool result
        self._earlier_reply = ""  # the last prose before that
        self._unconfirmed = io.StringIO()  # prose sent as deltas that the engine has not yet kept
        self._unnarrated: set[str] = set()  # the ids of calls of ANSWER_TOOL
        self._call: Literal["streaming", "cut"] | None = None  # a model call that has not finished
        self._compacting = False
        self._attempt = self._waited_ms = 0
        self._key_refused = False
        self._model_error = ""  # its kind
        self._known_cause: str | None = None  # of a failure to come

    def feed(self, message: sdk.Message) -> list[Progress]:
        match message:
            case sdk.ResultMessage():
                self._settle(message)
            case _ if self.decided:
                pass  # a stopped engine makes up a tool refusal
            case sdk.SystemMessage(subtype="init") if self.session_id is None:
                self.session_id = session_id = message.data["session_id"]
                return [SessionStart(type="session_start", session_id=session_id)]
            case sdk.UserMessage() if self.session_id is None:
                pass  # the end of an earlier turn's call that got a no
            case sdk.StreamEvent():
                return self._streamed(message.event)
            case sdk.AssistantMessage(error=str(kind)):
                self._model_error = kind  # its text is the engine's complaint, not the model's prose
            case sdk.AssistantMessage(content=blocks) | sdk.UserMessage(content=list(blocks)):
                if (from_model := isinstance(message, sdk.AssistantMessage)) and blocks:
                    self.last_message_id = message.uuid
                return [event for block in blocks for event in self._finished(block, from_model)]
            case sdk.SystemMessage(subtype="api_retry"):
                return self._retrying(message.data)
            case sdk.SystemMessage(subtype="status"):
                before, self._compacting = self._compacting, message.data.get("status") == "compacting"
                return [Compacting(type="compacting")] if self._compacting and not before else []
            case sdk.SystemMessage(subtype="model_refusal_no_fallback"):
                self._known_cause = DECLINED
            case sdk.RateLimitEvent(rate_limit_info=limit):
                self._known_cause = login_limit(limit.resets_at) if limit.status == "rejected" else None
        return []

    def feed_stopped(self, message: sdk.Message) -> list[Progress]:
        """Of an engine that is being stopped, only this counts: that the turn had begun, and what it cost."""
        if isinstance(message, sdk.ResultMessage):
            self._bill(message)
        return self.feed(message) if isinstance(message, sdk.SystemMessage) and message.subtype == "init" else []

    def diagnose(self, api_error: str) -> None:
        """Give up at once on an error that the engine is about to retry in vain."""
        if advice := incurable(api_error):
            self._decide(Failure("model_error", advice, clip(api_error)))

    def take_up(self, session_id: str, call: Approval) -> list[Progress]:
        """Begin with an approved call. The engine does not announce it again, and reports it before its `init`."""
        self.session_id = session_id
        start = SessionStart(type="session_start", session_id=session_id)
        return [start, tool_use_start(call["tool_id"], call["tool_name"], clip(call["tool_input"]))]

    def fail(self, code: Code, message: str | None = None) -> None:
        """The first outcome stands, so an engine's answer to being stopped cannot replace the reason."""
        self._decide(Failure(code, message))

    def ending(self, files: list[str], duration_ms: int) -> Ending:
        if self.failure or not self.session_id or self.cost is None:
            return self.error(self.failure or Failure("engine_failed"), files)
        complete = Complete(
            type="complete",
            session_id=self.session_id,
            reply=self._last_prose(),
            files=files,
            usage=self.usage,
            total_cost_usd=self.cost,
            duration_ms=duration_ms,
        )
        if self.approval:
            complete["approval"] = self.approval
        elif self.output is not None:
            complete["output"] = self.output
            complete["reply"] = complete["reply"] or json.dumps(self.output, ensure_ascii=False)
        return complete

    def error(self, failure: Failure, files: list[str]) -> Error:
        error = Error(type="error", code=failure.code, message=failure.message)
        if self.session_id:
            error["session_id"], error["files"] = self.session_id, files
        if self.cost is not None:
            error["total_cost_usd"] = self.cost
        return error

    def _bill(self, result: sdk.ResultMessage) -> None:
        self.totals, earlier = Totals(result.total_cost_usd or 0.0, result.model_usage or {}), self.earlier
        self.cost = max(0.0, round(self.totals.cost - (earlier.cost if earlier else 0.0), 10))
        for name, theirs in USAGE_COUNTS.items():
            # The result's own `usage` leaves out compaction, which the cost includes.
            growth = self.totals.tokens(theirs) - earlier.tokens(theirs) if earlier else 0
            self.usage[name] = max(growth, (result.usage or {}).get(name) or 0)

    def _last_prose(self) -> str:
        reply = self._reply.getvalue()
        return reply if reply.strip() else self._earlier_reply

    def _decide(self, failure: Failure | None) -> None:
        if not self.decided:
            self.decided, self.failure = True, failure

    def _streamed(self, event: dict[str, Any]) -> list[Progress]:
        match event:
            case {"delta": {"type": "text_delta", "text": text}} if text:
                self._unconfirmed.write(text)
                return [Delta(type="text_delta", text=text)]
            case {"delta": {"type": "thinking_delta", "thinking": text}} if text:
                return [Delta(type="thinking_delta", text=text)]
            case {"type": "message_start"}:
                events: list[Progress] = [self._retry()] if self._call else []  # not every retry is announced
                self._call = "streaming"
                return events
            case {"type": "message_delta"}:  # only a call that finishes has one
                self._call = None
                self._confirm()
            case {"type": "message_stop"} if self._call:
                self._call = "cut"
        return []

    def _finished(self, block: sdk.ContentBlock, from_model: bool) -> list[Progress]:
        events: list[Progress] = [self._retry()] if self._call == "cut" and from_model else []
        match block:
            case sdk.TextBlock(text=text) if from_model:
                if text and not self._unconfirmed.tell():  # after some errors the engine asks again without streaming
                    self._unconfirmed.write(text)
                    events.append(Delta(type="text_delta", text=text))
                self._confirm()
            case sdk.ToolUseBlock() if block.name == ANSWER_TOOL:
                self._unnarrated.add(block.id)
            case sdk.ToolResultBlock() if block.tool_use_id in self._unnarrated:
                pass
            case sdk.ToolUseBlock():
                events.append(tool_use_start(block.id, block.name, clip(block.input)))
            case sdk.ToolResultBlock():
                self._earlier_reply, self._reply = self._last_prose(), io.StringIO()
                self._attempt, self._waited_ms, self._key_refused = 0, 0, False  # progress renews the allowance
                events.append(tool_result(block.tool_use_id, block.content, block.is_error))
        return events

    def _confirm(self) -> None:
        # The engine's own `result` is only the last block, so it loses the start of a continued answer.
        self._reply.write(self._unconfirmed.getvalue())
        self._unconfirmed = io.StringIO()

    def _retrying(self, retry: dict[str, Any]) -> list[Progress]:
        status, delay_ms = retry.get("error_status"), round(retry.get("retry_delay_ms", 0))
        self._waited_ms += delay_ms
        detail = f"Gave up on {retry.get('error')}, status {status}, with a retry due in {delay_ms} ms."
        if status in (401, 403) or retry.get("error") == "cloud_credential_error":
            if self._key_refused:  # one retry lets credentials refresh themselves; more only hide a wrong key
                self._decide(Failure("model_auth", CLOUD_AUTH if on_cloud() else None, detail))
            self._key_refused = True
        elif self._waited_ms > RETRY_PATIENCE_MS:
            self._decide(Failure("model_unavailable", detail=detail))
        else:
            return [self._retry(status, delay_ms)]
        return []

    def _retry(self, status: int | None = None, delay_ms: int = 0) -> Retry:
        discarded, self._unconfirmed, self._call = self._unconfirmed.getvalue(), io.StringIO(), None
        self._attempt += 1
        reason = RETRY_REASONS.get(status, f"The model API answered with status {status}.")
        return Retry(type="retry", attempt=self._attempt, delay_ms=delay_ms, reason=reason, discard_text=discarded)

    def _settle(self, result: sdk.ResultMessage) -> None:
        self._bill(result)
        if not self.decided:
            call, self.output = result.deferred_tool_use, result.structured_output
            self.approval = approval_of(call.id, call.name, call.input) if call else None
            self._decide(self._blame(result) if result.is_error else None)  # a failed call's subtype is "success"

    def _blame(self, result: sdk.ResultMessage) -> Failure:
        kind, detail = self._model_error, clip(result.result or "; ".join(result.errors or []))
        if not kind or result.subtype in LIMITS:
            return Failure(LIMITS.get(result.subtype, "engine_failed"), None, detail)
        if advice := incurable(f"{result.api_error_status} {kind} {detail}") or self._known_cause:
            return Failure("model_error", advice, detail)
        if kind in ("authentication_failed", "cloud_credential_error"):
            return Failure("model_auth", CLOUD_AUTH if on_cloud() else None, detail)
        passing = kind in ("rate_limit", "overloaded", "server_error")
        return Failure("model_unavailable" if passing else "model_error", None, detail)


def incurable(words: str) -> str | None:
    return next((advice for sign, advice in INCURABLE.items() if re.search(sign, words, re.IGNORECASE)), None)


def login_limit(resets_at: int | None) -> str:
    until = f" until {datetime.fromtimestamp(resets_at, UTC):%Y-%m-%d %H:%M} UTC" if resets_at else ""
    return f"The server's Claude login is at its usage limit{until}. Give the server an ANTHROPIC_API_KEY."


def approval_of(tool_id: str, name: str, arguments: dict[str, Any]) -> Approval:
    return Approval(approval_id=tool_id, tool_id=tool_id, tool_name=name, tool_input=arguments)


def tool_use_start(tool_id: str, name: str, arguments: dict[str, Any]) -> ToolUseStart:
    return ToolUseStart(type="tool_use_start", tool_id=tool_id, tool_name=name, tool_input=arguments)


def tool_result(tool_id: str, content: str | list[dict[str, Any]] | None, failed: bool | None) -> ToolResult:
    if isinstance(content, list):
        content = "\n".join(part.get("text", f"[{part.get('type')}]") for part in content)
    event = ToolResult(type="tool_result", tool_id=tool_id, content=clip(content or ""), is_error=bool(failed))
    if content and len(content) > CLIP_CHARS:
        event["tail"] = content[-TAIL_CHARS:]
    return event


def clip(value: Any) -> Any:
    """`value` in the same shape, with each long string in it shortened."""
    if isinstance(value, str) and len(value) > CLIP_CHARS:
        return f"{value[:CLIP_CHARS]}\n… clipped {len(value) - CLIP_CHARS} chars"
    if isinstance(value, list):
        return [clip(item) for item in value]
    if isinstance(value, dict):
        return {key: clip(item) for key, item in value.items()}
    return value


# --- Stored conversations ---

TITLE_CHARS = 100
PROBE_BYTES = 1 << 17  # more than a conversation's first turn takes
TAIL_BYTES = 1 << 13
RECENT_BYTES = 1 << 19  # the engine looks for a deferred call in the last 1 MiB only
# What the engine puts in place of the result of a call that was stopped, or got a no.
NOT_RESULTS = (
    "The user doesn't want to proceed",
    "[Request interrupted",
    "[Tool call interrupted",
    "A PreToolUse hook deferred this call, so",
)
Row = dict[str, Any]  # a line of a transcript


class Stored(NamedTuple):
    totals: Totals = Totals()
    approval: Approval | None = None  # the pending one
    declined: Approval | None = None  # one that had a no, whose turn failed before the model heard it


class Summary(NamedTuple):
    updated: float
    session_id: str
    title: str

    @classmethod
    def of(cls, session_id: str, first_question: str, updated: float) -> "Summary":
        return cls(updated, session_id, first_question.strip()[:TITLE_CHARS])


class Store:
    """One workspace's conversations. Only this knows the engine's format: no public call gives what we need of it."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._summaries: dict[tuple[str, int, float], Summary | None] = {}  # by a file's path, size and time

    def read(self, session_id: str) -> Stored | None:
        """What a turn has to know of a conversation, if there is one."""
        with suppress(FileNotFoundError, NotADirectoryError), self._path(session_id).open("rb") as file:
            if self._first_question(file) is not None:
                totals, call = Totals(), None
                for row in rows(file, b'"cost-state"', b'"parentUuid"'):
                    call = still_deferred(call, row)
                    if row.get("type") == "cost-state":
                        totals = Totals(row["totalCostUSD"], row["modelUsage"])
                answered = self._answer_to(session_id, call) if call else None
                return Stored(totals, call if answered is None else None, call if answered == "no" else None)
        return None

    def spend(self, session_id: str, call: Approval, *, yes: bool) -> bool:
        """Use up an approval. A yes holds for exactly one caller, on whichever replica; a no may be repeated."""
        receipt = self._receipt(session_id, call)
        receipt.parent.mkdir(exist_ok=True)
        try:
            with receipt.open("x") as file:
                file.write("yes" if yes else "no")
        except FileExistsError:
            return not yes and self._answer_to(session_id, call) == "no"
        return True

    def bring_forward(self, session_id: str) -> None:
        """Repeat the deferred call's line, if a picture read beside it has pushed it out of the engine's reach."""
        with self._path(session_id).open("a+b") as file:
            file.seek(0)
            line, end = b"", 0
            for each in file:
                if any("attachment" in row for row in rows([each], b'"hook_deferred_tool"')):
                    line, end = each, file.tell()
            if file.tell() - end > RECENT_BYTES:
                file.write(line)

    def history(self, session_id: str) -> list[Progress | UserMessage]:
        once_each: dict[str, list[Progress | UserMessage]] = {}
        with suppress(FileNotFoundError), self._path(session_id).open("rb") as file:
            once_each = {row["uuid"]: list(events_of(row)) for row in rows(file, b'"parentUuid"') if "uuid" in row}
        events = [event for events in once_each.values() for event in events]
        unnarrated = {event.get("tool_id") for event in events if event.get("tool_name") == ANSWER_TOOL}
        return [event for event in events if event.get("tool_id") not in unnarrated]

    def newest(self, count: int, unsaved: list[Summary]) -> list[Summary]:
        """`unsaved` stand in for conversations that have only just begun: the engine writes a moment later."""
        files, cached, stand_ins = self._files(), self._summaries, {each.session_id: each for each in unsaved}
        self._summaries = known = {key: cached[key] for key in files if key in cached}
        found: list[Summary] = []  # oldest first
        for key in sorted(files, key=lambda key: -key[2]):
            if len(found) >= count and found[-count].updated > key[2] + 1:
                break  # a file's time is only an upper bound on its last message's, give or take a coarse clock
            if key not in known:
                known[key] = self._summary(key[0])
            if summary := known[key]:
                bisect.insort(found, summary)
                stand_ins.pop(summary.session_id, None)
        return sorted([*found, *stand_ins.values()], reverse=True)[:count]

    def whole(self, session_id: str, after: int, last_message_id: str | None) -> int | None:
        """The file's size, if it has that message, and each row past `after` bytes has the row that it follows."""
        with suppress(FileNotFoundError, NotADirectoryError), self._path(session_id).open("rb") as file:
            file.seek(after)
            new, size = list(rows(file, b'"parentUuid"')), file.tell()
            needed = {last_message_id, *(row.get("parentUuid") for row in new)}
            older = needed - {None, *(row.get("uuid") for row in new)}
            for start in (max(0, after - RECENT_BYTES), 0):  # they are nearly always close by
                file.seek(start)
                before = file.read(after - start)
                if new and all(f'"uuid":"{each}"'.encode() in before for each in older):
                    return size
        return None

    def api_error(self, session_id: str, after: int) -> str:
        """The API's own words about the latest failed call, if it is stored past that many bytes."""
        with suppress(OSError), self._path(session_id).open("rb") as file:
            file.seek(max(after, file.seek(0, os.SEEK_END) - RECENT_BYTES))
            for row in rows(reversed(file.readlines()), b'"api_error"'):
                if row.get("subtype") == "api_error":
                    return str(row["error"].get("message"))
        return ""

    def problem(self) -> str | None:
        """Why no conversation could be stored now. An empty file would fit on a full disk."""
        folder = self._folders()[0]
        try:
            with tempfile.TemporaryFile(dir=next(filter(os.path.lexists, [folder, *folder.parents]))) as probe:
                probe.write(bytes(PROBE_BYTES))
        except OSError as error:
            return None if error.errno in OUT_OF_DESCRIPTORS else error.strerror
        return None

    def size(self, session_id: str) -> int | None:
        try:
            with self._path(session_id).open("rb") as file:  # opening refreshes a network share's cache
                return file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return None
        except OSError:
            return -1

    def delete(self, session_id: str) -> None:
        (path := self._path(session_id)).unlink(missing_ok=True)
        shutil.rmtree(path.with_suffix(""), ignore_errors=True)

    def delete_if_empty(self, session_id: str) -> None:
        """An engine writes to a conversation as it leaves, even to one that was blank or has been deleted."""
        with suppress(OSError), self._path(session_id).open("rb") as file:
            if not any(b'"promptSource":"sdk"' in line for line in file):
                self.delete(session_id)

    def _answer_to(self, session_id: str, call: Approval) -> str | None:
        with suppress(FileNotFoundError):
            return self._receipt(session_id, call).read_text()
        return None

    def _receipt(self, session_id: str, call: Approval) -> Path:
        """In the conversation's own folder, which is deleted with it."""
        return self._path(session_id).with_suffix("") / f"answered-{quote(call['approval_id'], safe='')}"

    def _summary(self, path: str) -> Summary | None:
        with suppress(FileNotFoundError, IsADirectoryError, PermissionError), open(path, "rb") as file:
            if (question := self._first_question(file)) is not None:
                return Summary.of(Path(path).stem, question, last_message_time(file))
        return None

    def _first_question(self, file: BinaryIO) -> str | None:
        """A blank engine's file has none. Two workspaces' paths can also map to one store: /data/a-b and /data/a/b."""
        for row in rows(file, b'"promptSource"'):
            if (question := question_in(row)) is not None:
                return question if folder_identity(Path(row["cwd"])) == folder_identity(self._workspace) else None
        return None

    def _files(self) -> list[tuple[str, int, float]]:
        found = []
        for folder in self._folders():
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        if entry.name.endswith(".jsonl"):
                            found.append((entry.path, entry.stat().st_size, entry.stat().st_mtime))
        return found

    def _path(self, session_id: str) -> Path:
        paths = [folder / f"{session_id}.jsonl" for folder in self._folders()]
        return next(filter(os.path.exists, paths), paths[0])

    def _folders(self) -> list[Path]:
        usual = config_dir() / "projects" / sdk.project_key_for_directory(self._workspace)
        # The engine and the SDK spell the folder differently when the path has an emoji or a combining accent.
        plain = os.path.realpath(self._workspace).isascii()
        return [usual] if plain else list(dict.fromkeys([usual, *usual.parent.glob("*")]))


def rows(lines: Iterable[bytes], *marks: bytes) -> Iterator[Row]:
    """The lines that hold one of the marks. Most of a transcript is not worth parsing."""
    for line in lines:
        if any(mark in line for mark in marks):
            with suppress(ValueError):  # a killed engine can leave half a line, and a seek can land in one
                yield json.loads(line)


def question_in(row: Row) -> str | None:
    match row:
        case {"promptSource": "sdk", "message": {"content": str(text) | [{"text": str(text)}, *_]}}:
            return text
    return None


def still_deferred(call: Approval | None, row: Row) -> Approval | None:
    """The call that waits once this row is read: its result or a new question ends the wait."""
    match row:
        case {"attachment": {"type": "hook_deferred_tool"} as it}:
            return approval_of(it["toolUseID"], it["toolName"], it["toolInput"])
        case {"message": {"content": [*blocks]}} if call and call["tool_id"] in (b.get("tool_use_id") for b in blocks):
            return None
    return call if question_in(row) is None else None


def events_of(row: Row) -> Iterator[Progress | UserMessage]:
    """What a client may see of a row. The engine's own words have no promptSource, or a made-up model."""
    if (question := question_in(row)) is not None:
        yield UserMessage(type="user_message", text=question)
    elif row.get("attachment", {}).get("type") == "structured_output":
        yield Delta(type="text_delta", text=json.dumps(row["attachment"]["data"], ensure_ascii=False))
    elif (message := row.get("message")) and message.get("model") != "<synthetic>":
        for block in message["content"]:
            match block:
                case {"type": "text", "text": text} if row["type"] == "assistant":
                    yield Delta(type="text_delta", text=text)
                case {"type": "tool_use"}:
                    yield tool_use_start(block["id"], block["name"], block["input"])
                case {"type": "tool_result", "is_error": True, "content": str(text)} if text.startswith(NOT_RESULTS):
                    pass
                case {"type": "tool_result"}:
                    yield tool_result(block["tool_use_id"], block.get("content"), block.get("is_error"))


def last_message_time(file: BinaryIO) -> float:
    size, reach = file.seek(0, os.SEEK_END), TAIL_BYTES
    while True:
        start = file.seek(max(0, size - reach))
        for row in rows(reversed(file.readlines()[bool(start) :]), b'"parentUuid"'):
            if any(events_of(row)):
                return datetime.fromisoformat(row["timestamp"]).timestamp()
        if start == 0:
            return 0.0
        reach *= 8


def config_dir() -> Path:
    """Where the engine keeps conversations and the login."""
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude").absolute()


# --- An engine's process ---

START_SECONDS = 30
EXIT_SECONDS = 3  # an engine that has not left by now is killed
RESULT_SECONDS = 1  # after an interrupt is answered; a prompt that never arrived has no result
INTERRUPTS = 20  # in that time


class Process:
    """Starts and ends an engine's process, in bounded time whatever state that is in."""

    def __init__(self, options: sdk.ClaudeAgentOptions, scratch: "Scratch") -> None:
        options.stderr = self._complain
        self.client, self.scratch = sdk.ClaudeSDKClient(options), scratch
        self.info: dict[str, Any] = {}
        self._connecting: asyncio.Task[None] | None = None
        self._schema_fault: str | None = None

    async def start(self) -> None:
        self.scratch.create()
        self._connecting = asyncio.create_task(self.client.connect())  # cancelled, it waits 10 s for a frozen engine
        if not (await asyncio.wait([self._connecting], timeout=START_SECONDS))[0]:
            raise EngineError(f"It did not start in {START_SECONDS} s.")
        if self._schema_fault and self._connecting.exception():
            raise Failure("bad_schema", f"output_schema{clip(self._schema_fault)}")
        self._connecting.result()
        self.info = await self.client.get_server_info() or {}
        if self.client.options.sandbox and not self.info["sandbox_enabled"]:
            raise EngineError("It started without its sandbox.")
        self.scratch.note_sockets()

    async def close(self, last_words: Callable[[sdk.Message], None] | None, *, kill: bool) -> None:
        """With `last_words` it is interrupted first: merely disconnecting would let it work on for five seconds."""
        deadline = asyncio.get_running_loop().call_later(EXIT_SECONDS, self.kill)
        with suppress(Exception):
            if self._connecting:
                await self._connecting
            if kill:
                self.kill()
            if last_words:
                await self._interrupt(last_words)
        with suppress(Exception):
            await self.client.disconnect()
        deadline.cancel()
        await asyncio.to_thread(self.scratch.remove)

    async def _interrupt(self, last_words: Callable[[sdk.Message], None]) -> None:
        async def insist() -> None:
            for _ in range(INTERRUPTS):  # one that overtakes the prompt stops nothing
                await self.client.interrupt()
                await asyncio.sleep(RESULT_SECONDS / INTERRUPTS)

        async def drain() -> None:
            # The answer queues behind unread messages, and the SDK leaves a pipe open if any remain.
            async for message in self.client.receive_response():
                last_words(message)

        steps = [asyncio.create_task(insist()), asyncio.create_task(drain())]
        await asyncio.wait(steps, return_when=asyncio.FIRST_COMPLETED)  # it answers, or it is killed
        for step in steps:
            step.cancel()
        await asyncio.gather(*steps, return_exceptions=True)  # it may be dead

    def fit(self) -> bool:
        return self._running() is not None and self.scratch.whole()

    def kill(self) -> None:
        if process := self._running():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    def _running(self) -> Any:
        """The SDK has no public way to the process of an engine that does not answer."""
        process = getattr(self.client._transport, "_process", None)
        return process if process and process.returncode is None else None

    def _complain(self, line: str) -> None:
        if self.client.options.output_format and "--json-schema" in line:
            self._schema_fault = line.partition("--json-schema")[2]
        log.warning("engine_stderr", extra={"fields": {"detail": clip(line)}})


class Scratch:
    """An engine's temp folders.

    Their root has one path for every engine of a workspace, across restarts. The engine names it in an 8 KB note on
    the sandbox, and adds that note to a conversation again, for good, whenever it differs.
    """

    def __init__(self, workspace: Path, first_session_id: str) -> None:
        self._workspace, self._first_session_id, name = workspace, first_session_id, secrets.token_hex(4)
        self._root = temp_root(workspace)
        self._writable = self._root / f"claude-{os.getuid()}"  # the only part that a sandboxed command can write
        self._own, self._for_commands = self._root / "own" / name, self._writable / f"tmp-{name}"
        self._needed = [self._for_commands, self._own / "env"]
        self._lock: int | None = None

    def variables(self) -> dict[str, str]:
        paths = {
            "TMPDIR": self._own,
            "CLAUDE_CODE_TMPDIR": self._root,
            "CLAUDE_ENV_FILE": self._own / "env",
            "XDG_CACHE_HOME": self._writable / "cache",  # or every chart comes with complaints about a read-only cache
            "MPLCONFIGDIR": self._for_commands / "matplotlib",
        }
        return {name: str(path) for name, path in paths.items()}

    def hidden_in(self, sandbox: sdk.SandboxSettings) -> sdk.SandboxSettings:
        files = sandbox["filesystem"].copy()
        private = [self._own.parent, self._root / "cc-socks", *self._outputs()]
        files["denyRead"] = [*files["denyRead"], *map(str, private)]
        return {**sandbox, "filesystem": files}

    def create(self) -> None:
        self._root.mkdir(0o700, exist_ok=True)
        self._lock = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(self._lock).st_uid != os.getuid():
            raise EngineError(f"Another user owns {self._root}. Remove it, or set TMPDIR.")
        fcntl.flock(self._lock, fcntl.LOCK_SH)  # for `remove_temp_root`; systemd's cleaner honours it too
        for folder in (self._writable, self._for_commands, self._own.parent, self._own):
            folder.mkdir(0o700, exist_ok=True)
        # Or every engine's commands would share one TMPDIR, and overwrite each other's drafts.
        (self._own / "env").write_text(f"export TMPDIR={shlex.quote(str(self._for_commands))}\n")

    def note_sockets(self) -> None:
        self._needed += self._own.glob("*.sock")

    def whole(self) -> bool:
        """An engine outlives a temp cleaner, and then fails every command."""
        return all(map(os.path.exists, self._needed))

    def tidy_after(self, session_id: str) -> None:
        """Empty folders only, since another replica may be running a command in the same conversation."""
        for outputs in self._outputs():
            for name in ("tasks", "started", ""):
                with suppress(OSError):
                    (outputs / session_id / name).rmdir()

    def remove(self) -> None:
        for process in Path("/proc").glob("[0-9]*"):  # the sandbox's relay outlives a killed engine
            with suppress(OSError):
                if b"\0UNIX-LISTEN:%s/" % bytes(self._own) in (process / "cmdline").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)
        self.tidy_after(self._first_session_id)
        for folder in (self._own, self._for_commands, *self._writable.glob("fswatch-probe-*")):
            shutil.rmtree(folder, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)

    def _outputs(self) -> list[Path]:
        """Where engines keep the output of running commands, in the SDK's spelling and in their own."""
        real = os.path.realpath(self._workspace)
        by_utf16_units = re.sub("[^a-zA-Z0-9]", lambda odd: "--" if odd[0] > "\uffff" else "-", real)
        return [self._writable / name for name in sorted({sdk.project_key_for_directory(real), by_utf16_units})]


def temp_root(workspace: Path) -> Path:
    digest = hashlib.sha256(b"%d %s" % (os.getuid(), bytes(workspace))).hexdigest()
    return Path(tempfile.gettempdir(), f"analyst-{digest[:8]}")


def remove_temp_root(workspace: Path) -> None:
    """Unless another server's engines are using it."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, lock := os.open(temp_root(workspace), os.O_RDONLY | os.O_DIRECTORY))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(temp_root(workspace), ignore_errors=True)


# --- Options and the sandbox ---

# The permission rule that each tool needs. Reading the workspace needs none, and has to stay without: a bare
# "Read" or "Write" would open the whole disk.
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
# Sandboxed commands see these variables of ours and no others, since a secret can have any name.
PLAIN_VARIABLES = (
    "PATH HOME USER LOGNAME SHELL PWD TERM TMPDIR TZ LANG LC_* LD_LIBRARY_PATH PYTHON* MPL* MATPLOTLIBRC *_NUM_THREADS"
)
CREDENTIAL_FILE_VARIABLES = ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_*_FILE", "CLAUDE_CODE_CLIENT_KEY")
# In the home folder. The engine itself hides .ssh, .aws, .azure, .gnupg and .config/gcloud.
CREDENTIAL_FILES = ".claude .claude.json .netrc .git-credentials .pgpass .npmrc .pypirc .docker .kube .config/gh"

ENGINE_DEFAULTS = {
    "CLAUDE_CODE_MAX_RETRIES": "6",  # about 35 s of waiting; its own ten take three minutes
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # no telemetry, and no remote flags that change its behaviour
    "BASH_MAX_OUTPUT_LENGTH": "150000",  # its most; a failing command's last lines are lost past this
    "PYTHONUNBUFFERED": "1",  # or a script that times out loses its prints
    "BUN_GC_TIMER_DISABLE": "1",  # collecting on a timer as well costs an eighth of a turn's CPU, and slows follow-ups
    "MIMALLOC_PURGE_DELAY": "-1",  # an idle engine that gives its memory back takes a tenth longer to answer
}
ENGINE_VARIABLES = {
    "ANALYST_TOKEN": "",  # the engine inherits our environment, and Bash inherits the engine's
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",  # or after a cd, Write is confined to that folder
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",  # or one conversation's notes reach the next
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # or a turn can end twice
    "CLAUDE_CODE_DISABLE_REFUSAL_RETRY": "1",  # or a refused answer is streamed twice
    "CLAUDE_CODE_DISABLE_REFUSAL_FALLBACK": "1",  # or another model's answer is joined to it
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",  # or it runs git, unconfined, on a repository that Bash can plant
    # The agent has no use for these three, and each clear would load them again.
    "CLAUDE_CODE_DISABLE_BUNDLED_SKILLS": "1",
    "CLAUDE_CODE_DISABLE_WORKFLOWS": "1",
    "CLAUDE_AGENT_SDK_DISABLE_BUILTIN_AGENTS": "1",
}
ENGINE_SETTINGS = {
    "crossSessionInbound": "refuse",  # or another Claude session on this machine could start a turn
    "enabledPlugins": {f"cc-plugin-{name}@builtin": False for name in ("agents-md", "plugin-authoring", "verbs")},
}
# For a cloud provider, the engine maps an older model by its dated name only.
DATED_NAMES = {
    "claude-haiku-4-5": "claude-haiku-4-5-20251001",
    "claude-sonnet-4-5": "claude-sonnet-4-5-20250929",
    "claude-opus-4-5": "claude-opus-4-5-20251101",
}


@dataclass(frozen=True)
class EngineConfig:
    """What every engine is started with."""

    workspace: Path
    model: str
    tools: tuple[str, ...]
    system_prompt: str
    max_steps: int
    max_budget_usd: float
    sandbox: sdk.SandboxSettings | None


def engine_options(
    config: EngineConfig, terms: Terms, scratch: Scratch, on_call: sdk.HookCallback
) -> sdk.ClaudeAgentOptions:
    env = {name: os.environ.get(name, value) for name, value in ENGINE_DEFAULTS.items()} | ENGINE_VARIABLES
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])  # our Python has pandas
    env |= scratch.variables()
    # Our MPLCONFIGDIR, which matplotlib can write, would hide the operator's chart style.
    style = os.environ.get("MATPLOTLIBRC") or os.environ.get("MPLCONFIGDIR") or Path.home() / ".config/matplotlib"
    env["MATPLOTLIBRC"] = os.path.abspath(style)
    if "CLAUDE_CONFIG_DIR" in os.environ:
        env["CLAUDE_CONFIG_DIR"] = str(config_dir())  # a relative one would land in the workspace
    config_pattern = re.sub(r"[][()?\\]", "*", str(config_dir()))  # these have meanings in a rule
    return sdk.ClaudeAgentOptions(
        cwd=config.workspace,
        # Naming it again pushes the engine's first session id off the end of its note on the sandbox. See Scratch.
        add_dirs=[config.workspace],
        model=DATED_NAMES.get(config.model, config.model) if on_cloud() else config.model,
        # A snapshot would double each transcript, and hold old conversations to an old prompt.
        system_prompt={"type": "custom", "prompt": config.system_prompt, "snapshot": False},
        tools=list(config.tools),
        allowed_tools=sorted({rule for tool in config.tools if (rule := TOOL_RULES[tool])}),
        permission_mode="dontAsk",  # bypassPermissions refuses to run as root, and would confine nothing
        setting_sources=[],  # or hooks and CLAUDE.md that one request writes take effect in the next
        strict_mcp_config=True,
        extra_args={
            "safe-mode": None,  # nor does it look for skills, plugins or styles
            "thinking-display": "summarized",  # or thinking comes back empty, and is billed all the same
        },
        # The engine lets its file tools read every stored conversation of the workspace.
        settings=json.dumps(ENGINE_SETTINGS | {"permissions": {"deny": [f"Read(/{config_pattern}/**)"]}}),
        sandbox=config.sandbox and scratch.hidden_in(config.sandbox),
        hooks={"PreToolUse": [sdk.HookMatcher(hooks=[on_call], timeout=3600, on_failure="block")]},
        max_turns=config.max_steps,
        max_budget_usd=terms.budget_usd or config.max_budget_usd,
        output_format=terms.schema and {"type": "json_schema", "schema": terms.schema},
        include_partial_messages=True,
        max_buffer_size=64 << 20,  # a PDF of 20 MB comes twice in one message, in base64
        env=env,
    )


def on_cloud() -> bool:
    flags = (os.environ.get(f"CLAUDE_CODE_USE_{name}", "") for name in ("BEDROCK", "VERTEX"))
    return any(flag.strip().lower() in ("1", "true", "yes", "on") for flag in flags)


class NoSandbox(Exception):
    """Says why commands cannot be confined on this machine."""


def sandbox_settings() -> sdk.SandboxSettings:
    """No network, no credentials, no stored conversations, and no writes outside the workspace."""
    hidden = sorted(name for name in os.environ if not any(fnmatch(name, plain) for plain in PLAIN_VARIABLES.split()))
    keys = [os.environ[name] for name in hidden if any(fnmatch(name, each) for each in CREDENTIAL_FILE_VARIABLES)]
    private = [str(config_dir()), "/run/secrets", *keys, *(f"~/{name}" for name in CREDENTIAL_FILES.split())]
    return {
        "enabled": True,
        "failIfUnavailable": True,
        "allowUnsandboxedCommands": False,
        "enableWeakerNestedSandbox": sys.platform != "darwin" and not bubblewrap_mounts_proc(),
        "network": {"allowedDomains": [], "strictAllowlist": True},
        "filesystem": {
            "denyRead": [os.path.abspath(os.path.expanduser(path)) for path in private if path],
            "denyWrite": ["/tmp/claude", "~/.npm/_logs"],  # open by default
        },
        "credentials": {"envVars": [{"name": name, "mode": "deny"} for name in hidden if name.isidentifier()]},
    }


def bubblewrap_mounts_proc() -> bool:
    """Try it: where bubblewrap is installed and cannot run, the engine starts and then every command fails."""
    if not (shutil.which("bwrap") and shutil.which("socat")):
        raise NoSandbox("bubblewrap and socat are not both installed")
    trial = ["bwrap", "--unshare-user", "--unshare-net", "--unshare-pid", "--ro-bind", "/", "/", "--dev", "/dev"]
    for proc in (["--proc", "/proc"], []):  # most containers allow only the second
        tried = subprocess.run([*trial, *proc, "true"], capture_output=True, text=True, check=False)
        if tried.returncode == 0:
            return bool(proc)
    raise NoSandbox(f"bubblewrap cannot run here: {' '.join(tried.stderr.split())}")
