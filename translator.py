"""The only module that speaks to the Claude Agent SDK.

A turn comes in at `Pool.run`, which finds an `Engine`. `Engine.ask` feeds that process's messages to a `Translation`,
which makes the events. Then the details: the `Store` of conversations, and how an engine is configured and confined.
"""

import asyncio
import bisect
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
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, NotRequired, TypedDict
from urllib.parse import quote

import claude_agent_sdk as sdk

__all__ = [
    "Approval", "ApprovalRequest", "ArtifactRemoved", "ArtifactUpdate", "Code", "Complete", "Delta", "Ending", "Error",
    "PlanProposed", "Progress", "Retry", "SessionStart", "ToolResult", "ToolUseStart", "Translation", "UserMessage",
    "clip",
]  # fmt: skip

log = logging.getLogger("analyst_stream")
sdk_log = logging.getLogger(sdk.__name__)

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
    "stale_approval",  # only ever a refusal: no stream has opened
    "busy",  # likewise
    "client_left",  # only ever logged: nobody is there to read it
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
    SessionStart | Delta | ToolUseStart | ToolResult | Retry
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

    prompt: str | None  # None is a yes to `pending`, and a prompt is a no
    session_id: str | None
    pending: Approval | None
    mode: Mode
    terms: Terms
    emit: Emit
    before_change: Callable[[str], Awaitable[None]]  # given the session id before each call that could change a file


# --- The pool ---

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
        while True:
            engine = await self._take(job)
            was_idle, sound = engine.started, False
            try:
                await self._prepare(engine, clear=was_idle and job.session_id is None and not engine.blank)
                await engine.ask(job, translation)
                sound = translation.failure is None
                return
            except (sdk.ClaudeSDKError, EngineError, TimeoutError) as error:
                if translation.session_id or not was_idle:
                    raise Failure("engine_failed", detail=repr(error)) from None
                # It died while idle, and the turn has not begun: take another.
            finally:
                if sound and self._warm and job.terms == Terms() and not engine.worn_out():
                    self._rest(engine)
                else:
                    await asyncio.wait([self._retire(engine)])
                self._turn_ended.set()

    async def _take(self, job: Job) -> "Engine":
        self._last_taken = time.monotonic()
        while engine := self._suitable(job):
            if engine.fit():
                self.idle.remove(engine)
                return engine
            self._retire(engine)
        if job.session_id:
            await self.release(job.session_id)
        while len(self._all) >= self._most:
            if self.idle and not self._closing:
                self._retire(self.idle[0])
            await asyncio.sleep(POLL_SECONDS)
        return self._add(job)

    def _suitable(self, job: Job) -> "Engine | None":
        if job.terms != Terms() or job.prompt is None:  # only a starting engine takes an approved call up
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
        """None unless this workspace has that conversation. A warm follow-up reads nothing."""
        if (engine := self._holder(session_id)) and not engine.pending:
            return Stored()
        return await asyncio.to_thread(self.store.read, session_id)

    async def delete(self, session_id: str) -> None:
        self.store.delete(session_id)  # first, so that no follow-up can find it meanwhile
        await self.release(session_id)
        self.store.delete(session_id)  # what an engine wrote as it left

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
            Scratch(self.config.workspace).remove_root()

    async def _tend(self) -> None:
        backoff = 1
        while True:
            self._turn_ended.clear()
            for each in self.idle.copy():
                if not each.fit() or (not each.blank and time.monotonic() - each.idle_since > self._idle_seconds):
                    self._retire(each)
            try:
                while engine := self._next_to_blank():
                    await self._make_blank(engine)
                    backoff = 1
            except Exception as error:
                log.error("engine_not_ready", extra={"fields": {"detail": repr(error), "retry_in_s": backoff}})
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

POLL_SECONDS = 0.005
RESULT_SECONDS = 1  # after an interrupt is answered; a prompt that never arrived has no result
INTERRUPTS = 20  # in that time
EXIT_SECONDS = 3  # an engine that has not left by now is killed
CLEAR_SECONDS = 10  # it takes milliseconds, unless the engine is stuck
ANSWER_TOOL = "StructuredOutput"  # the engine's own, for an answer that fits a schema
CHANGE_NOTHING = ("Read", "Glob", "Grep", ANSWER_TOOL)
TURNS_PER_ENGINE = 100  # an engine's memory grows with use


class EngineError(Exception):
    """The engine misbehaved in a way that the SDK does not notice."""


class Engine:
    """One agent process. It has one owner at a time: a turn, or the pool."""

    def __init__(self, config: "EngineConfig", store: "Store", first_job: Job | None) -> None:
        resume, self.terms = (first_job.session_id, first_job.terms) if first_job else (None, Terms())
        self.session_id = resume or str(uuid.uuid4())
        self.blank = resume is None  # nothing has been said in its conversation
        self.started = False
        self.idle_since = time.monotonic()
        self._config, self._store, self._scratch = config, store, Scratch(config.workspace)
        self._workspace = folder_identity(config.workspace)
        options = engine_options(config, self.terms, self._scratch, self._before_tool, self._complain)
        options.resume, options.session_id = resume, None if resume else self.session_id
        self._takes_up = first_job is not None and first_job.prompt is None
        if self._takes_up:
            options.env["CLAUDE_CODE_DISABLE_DEFERRED_TOOL_RESUME"] = "0"
        self._client = sdk.ClaudeSDKClient(options)
        self._asked = asyncio.Event()
        self._approved: str | None = None  # the id of the call that has a yes and has not started
        self._schema_fault: str | None = None
        self.pending: Approval | None = None  # as its last turn left it
        self._first_id = self.session_id
        self._pid = 0
        self._turns = 0
        self._unfinished: tuple[Job, Translation] | None = None  # the turn that it may still be working on
        self._total_cost = 0.0  # of the conversation, as the engine counts it
        self._spent = 0.0  # since its start or last clear: what its budget counts
        self._stored_size: int | None = None

    async def ask(self, job: Job, translation: "Translation") -> None:
        self._unfinished, self.blank, translation.earlier_cost = (job, translation), False, self._total_cost
        if job.prompt is not None:
            await self._client.query(as_text(job.prompt, note_for(job, self.session_id)))
        elif job.pending and (await self._client.get_server_info() or {}).get("resumes_deferred_tool"):
            self._approved = job.pending["tool_id"]
            for event in translation.take_up(self.session_id, job.pending):
                job.emit(event)
        else:
            raise EngineError("It did not find the approved call, and would wait for ever.")
        self._asked.set()
        async for message in self._client.receive_response():
            for event in translation.feed(message):
                job.emit(event)
            if translation.decided:
                break
        else:
            raise EngineError("It exited in mid-turn.")
        if translation.cost is not None:
            self._unfinished, self.pending = None, translation.approval
            self._turns += 1
            self._total_cost += translation.cost
            self._spent += translation.cost
            self._stored_size = self._store.size(self.session_id)
        if job.terms.schema and translation.output is None and not translation.approval:
            raise Failure("bad_output")  # a model that never gives one is a success to the engine

    async def _before_tool(self, call: Any, tool_id: str | None, _: object) -> sdk.HookJSONOutput:
        """The engine asks this about every call, and blocks the call if this fails."""
        try:
            await self._asked.wait()  # an approved call is taken up as the engine starts
            job = self._unfinished[0] if self._unfinished else None
            approved, self._approved = self._approved, None
            if job is None or approved not in (None, tool_id):
                return verdict("deny", "Nobody asked for this call.")
            if refusal := decide(job.mode, call["tool_name"], approved=approved is not None):
                return refusal
            if call["tool_name"] not in CHANGE_NOTHING:
                await job.before_change(self.session_id)
            return {}  # "allow" would lift the workspace's bounds
        except Exception:
            log.exception("bug", extra={"fields": {}})
            raise

    def _complain(self, line: str) -> None:
        if self.terms.schema and "--json-schema" in line:
            self._schema_fault = line.partition("--json-schema")[2]
        log.warning("engine_stderr", extra={"fields": {"detail": clip(line)}})

    async def start(self) -> None:
        self._scratch.create()
        if not self.blank and (stored := await asyncio.to_thread(self._store.read, self.session_id)):
            self._total_cost = stored.cost
        if self._takes_up:
            await asyncio.to_thread(self._store.bring_forward, self.session_id)
        try:
            await self._client.connect()
        except sdk.ClaudeSDKError:
            if self._schema_fault:
                raise Failure("bad_schema", f"output_schema{clip(self._schema_fault)}") from None
            raise
        info = await self._client.get_server_info() or {}
        self._pid = info["pid"]
        if self._config.sandbox and not info["sandbox_enabled"]:
            raise EngineError("It started without its sandbox.")
        self._scratch.note_sockets()
        self.started = True

    async def clear(self) -> None:
        """Leave the conversation, which stays on disk, for a new one."""
        unwanted = self._unwanted()
        async with asyncio.timeout(CLEAR_SECONDS):
            await self._client.query("/clear")
            result = [None, *[message async for message in self._client.receive_response()]][-1]
        if not isinstance(result, sdk.ResultMessage) or result.is_error or result.session_id == self.session_id:
            raise EngineError("It did not leave its conversation.")
        if unwanted:
            self._store.delete(self.session_id)
        self._scratch.tidy_after(self.session_id)
        self.session_id, self.blank, self._stored_size, self.pending = result.session_id, True, None, None
        self._total_cost = self._spent = 0.0

    def worn_out(self) -> bool:
        """Whether it should serve no more turns. A follow-up is promised half of the budget."""
        return self._turns >= TURNS_PER_ENGINE or self._spent > self._config.max_budget_usd / 2

    def fit(self) -> bool:
        """Whether it is alive, has its temp folders, and works in the folder that is now at the workspace's path."""
        try:
            os.kill(self._pid, 0)
        except OSError:
            return False
        return self._scratch.whole() and self._workspace == folder_identity(self._config.workspace)

    def up_to_date(self) -> bool:
        """An engine does not see the turns that another replica adds to its conversation."""
        return self._stored_size is not None and self._stored_size == self._store.size(self.session_id)

    async def close(self) -> None:
        deadline, unwanted = asyncio.get_running_loop().call_later(EXIT_SECONDS, self._kill), self._unwanted()
        unfinished, self._unfinished = self._unfinished, None  # from here on, no call is let through
        self._asked.set()
        if unfinished:  # merely disconnecting would let the agent work on for five seconds
            await self._interrupt(*unfinished)
        with suppress(Exception):
            await self._client.disconnect()
        deadline.cancel()
        await asyncio.to_thread(self._tidy, unwanted)

    async def _interrupt(self, job: Job, translation: "Translation") -> None:
        async def insist() -> None:
            for _ in range(INTERRUPTS):  # one that overtakes the prompt stops nothing
                await self._client.interrupt()
                await asyncio.sleep(RESULT_SECONDS / INTERRUPTS)

        async def drain() -> None:
            # The answer queues behind unread messages, and the SDK leaves a pipe open if any remain.
            async for message in self._client.receive_response():
                if isinstance(message, sdk.ResultMessage):
                    translation.bill(message)
                elif isinstance(message, sdk.SystemMessage) and message.subtype == "init":  # it began, so it may cost
                    for event in translation.feed(message):
                        job.emit(event)

        steps = [asyncio.create_task(insist()), asyncio.create_task(drain())]
        await asyncio.wait(steps, return_when=asyncio.FIRST_COMPLETED)  # it answers, or it is killed
        for step in steps:
            step.cancel()
        await asyncio.gather(*steps, return_exceptions=True)  # it may be dead

    def _kill(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def _unwanted(self) -> bool:
        """Whether its conversation is empty or was deleted. Leaving one writes its file all the same."""
        return self.blank or (self._stored_size is not None and self._store.size(self.session_id) is None)

    def _tidy(self, unwanted: bool) -> None:
        if self._config.sandbox:  # its relay outlives a killed engine, listening in that engine's own folder
            for process in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    if b"\0UNIX-LISTEN:%s/" % bytes(self._scratch.own) in (process / "cmdline").read_bytes():
                        os.kill(int(process.name), signal.SIGKILL)
        if unwanted:
            with suppress(OSError):
                self._store.delete(self.session_id)
        self._scratch.tidy_after(self._first_id, self.session_id)
        self._scratch.remove()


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


# --- Translation ---

CLIP_CHARS = 2000
TAIL_CHARS = 500
RETRY_PATIENCE_MS = 55_000  # all of a turn's waits between model calls
USAGE_COUNTS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")

# Our own words: the engine's name the model gateway's address, so they go to the log.
ADVICE: dict[Code, str] = {
    "model_auth": "The model API did not accept the server's credentials. "
    "Give the server a valid ANTHROPIC_API_KEY or a Claude login, and restart it.",
    "model_unavailable": "The model API is overloaded, rate-limited or out of reach. Try again in a minute.",
    "model_error": "The model API refused the request. Rephrase it or start a new conversation; "
    "the server's log has the API's reason.",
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
    "busy": "Every slot is taken. Try again shortly, or raise ANALYST_MAX_CONCURRENCY.",
    "client_left": "The client hung up or stopped reading.",
}
MODEL_ERROR_ADVICE = {
    "billing_error": "The model account is out of credit. Add credit, then try again.",
    "model_not_found": "The model API does not offer this model to the server's account. Check ANALYST_MODEL.",
    "max_output_tokens": "The answer outgrew the model's output limit. Ask for less, or for a file.",
}
RETRY_REASONS = {
    None: "The connection to the model failed.",
    429: "The model API is rate-limiting requests.",
    529: "The model is overloaded.",
}


class Translation:
    """One turn: SDK messages go in one at a time, events come out, and `ending` sums it up."""

    def __init__(self) -> None:
        self.session_id: str | None = None  # known once the turn has begun
        self.earlier_cost = 0.0  # the engine reports a conversation's running total
        self.cost: float | None = None  # known once the engine has reported
        self.usage = dict.fromkeys(USAGE_COUNTS, 0)
        self.decided = False  # it succeeded or failed, and no later message changes that
        self.failure: Failure | None = None
        self.approval: Approval | None = None
        self.output: dict[str, Any] | None = None
        self._unnarrated: set[str] = set()  # the ids of calls of ANSWER_TOOL
        self._reply = io.StringIO()  # confirmed prose since the last tool result
        self._unconfirmed = io.StringIO()  # prose sent as deltas that the engine has not yet kept
        self._call: Literal["streaming", "cut"] | None = None  # a model call that has not finished
        self._attempt = 0
        self._waited_ms = 0
        self._key_refused = False
        self._model_error = ""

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
                from_model = isinstance(message, sdk.AssistantMessage)
                return [event for block in blocks for event in self._finished(block, from_model)]
            case sdk.SystemMessage(subtype="api_retry"):
                return self._retrying(message.data.get("error_status"), round(message.data.get("retry_delay_ms", 0)))
        return []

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
            reply=self._reply.getvalue(),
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

    def bill(self, result: sdk.ResultMessage) -> None:
        self.usage = {count: (result.usage or {}).get(count) or 0 for count in USAGE_COUNTS}
        self.cost = max(0.0, round((result.total_cost_usd or 0.0) - self.earlier_cost, 10))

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
                self._reply, self._attempt, self._key_refused = io.StringIO(), 0, False
                events.append(tool_result(block.tool_use_id, block.content, block.is_error))
        return events

    def _confirm(self) -> None:
        # The engine's own `result` is only the last block, so it loses the start of a continued answer.
        self._reply.write(self._unconfirmed.getvalue())
        self._unconfirmed = io.StringIO()

    def _retrying(self, status: int | None, delay_ms: int) -> list[Progress]:
        self._waited_ms += delay_ms
        detail = f"Gave up on status {status}, with a retry due in {delay_ms} ms."
        if status in (401, 403):
            if self._key_refused:  # one retry lets a Claude login refresh itself; more only hide a wrong key
                self._decide(Failure("model_auth", detail=detail))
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
        self.bill(result)
        if result.is_error:  # a failed model call still has the subtype "success"
            code = self._blame(result)
            advice = MODEL_ERROR_ADVICE.get(self._model_error) if code == "model_error" else None
            self._decide(Failure(code, advice, clip(result.result or "; ".join(result.errors or []))))
        elif not self.decided:
            call, self.output = result.deferred_tool_use, result.structured_output
            self.approval = approval_of(call.id, call.name, call.input) if call else None
        self._decide(None)

    def _blame(self, result: sdk.ResultMessage) -> Code:
        if result.subtype == "error_max_turns":
            return "max_steps"
        if result.subtype == "error_max_budget_usd":
            return "max_budget"
        if result.subtype == "error_max_structured_output_retries":
            return "bad_output"
        if self._model_error == "authentication_failed":
            return "model_auth"
        if self._model_error in ("rate_limit", "overloaded", "server_error"):
            return "model_unavailable"
        return "model_error" if self._model_error else "engine_failed"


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
TAIL_BYTES = 1 << 13
DEFERRAL_REACH = 1 << 19  # the engine looks for a deferred call in the last 1 MiB only
# What the engine puts in place of the result of a call that was stopped, or got a no.
NOT_RESULTS = (
    "The user doesn't want to proceed",
    "[Request interrupted",
    "[Tool call interrupted",
    "A PreToolUse hook deferred this call, so",
)
Row = dict[str, Any]  # a line of a transcript


class Stored(NamedTuple):
    cost: float = 0.0  # the total that a resumed engine counts on from
    approval: Approval | None = None  # the pending one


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
                cost, call = 0.0, None
                for line in file:
                    answer: list[bytes] = [b'"promptSource"', b'"tool_use_id"'] if call else []
                    for row in rows([line], b'"cost-state"', b'"hook_deferred_tool"', *answer):
                        cost, call = row.get("totalCostUSD", cost), still_deferred(call, row)
                return Stored(cost, call if call and not self._receipt(session_id, call).exists() else None)
        return None

    def spend(self, session_id: str, call: Approval) -> bool:
        """Use up an approval, with a yes or a no. True for exactly one caller, on whichever replica."""
        receipt = self._receipt(session_id, call)
        receipt.parent.mkdir(exist_ok=True)
        try:
            receipt.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def bring_forward(self, session_id: str) -> None:
        """Repeat the deferred call's line, if a picture read beside it has pushed it out of the engine's reach."""
        with self._path(session_id).open("a+b") as file:
            file.seek(0)
            line, end = b"", 0
            for each in file:
                if any("attachment" in row for row in rows([each], b'"hook_deferred_tool"')):
                    line, end = each, file.tell()
            if file.tell() - end > DEFERRAL_REACH:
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

    def size(self, session_id: str) -> int | None:
        try:
            with self._path(session_id).open("rb") as file:  # opening refreshes a network share's cache
                return file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return None
        except OSError:
            return -1

    def delete(self, session_id: str) -> None:
        with suppress(FileNotFoundError):
            sdk.delete_session(session_id)

    def _receipt(self, session_id: str, call: Approval) -> Path:
        """In the conversation's own folder, which is deleted with it."""
        return self._path(session_id).with_suffix("") / f"answered-{quote(call['approval_id'], safe='')}"

    def _summary(self, path: str) -> Summary | None:
        with suppress(FileNotFoundError), open(path, "rb") as file:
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
            with suppress(ValueError):  # a killed engine can leave half a line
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
        case {"message": {"content": [*blocks]}, "uuid": _} if call and question_in(row) is None:
            return None if any(block.get("tool_use_id") == call["tool_id"] for block in blocks) else call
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
    "MIMALLOC_PURGE_DELAY": "-1",  # an idle engine that gives its memory back takes a tenth longer to answer
}
ENGINE_VARIABLES = {
    "ANALYST_TOKEN": "",  # the engine inherits our environment, and Bash inherits the engine's
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",  # or after a cd, Write is confined to that folder
    "CLAUDE_CODE_DISABLE_DEFERRED_TOOL_RESUME": "1",  # or a resumed engine takes up a call that has had no yes
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",  # or one conversation's notes reach the next
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # or a turn can end twice
    "CLAUDE_CODE_DISABLE_REFUSAL_RETRY": "1",  # or a refused answer is streamed twice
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
    config: EngineConfig, terms: Terms, scratch: "Scratch", before_tool: sdk.HookCallback, stderr: Callable[[str], None]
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
        model=config.model,
        # A snapshot would double each transcript, and hold old conversations to an old prompt.
        system_prompt={"type": "custom", "prompt": config.system_prompt, "snapshot": False},
        tools=list(config.tools),
        allowed_tools=sorted({rule for tool in config.tools if (rule := TOOL_RULES[tool])}),
        permission_mode="dontAsk",  # bypassPermissions refuses to run as root, and would confine nothing
        setting_sources=[],  # or hooks and CLAUDE.md that one request writes take effect in the next
        strict_mcp_config=True,
        extra_args={"safe-mode": None},  # nor does it look for skills, plugins or styles
        # The engine lets its file tools read every stored conversation of the workspace.
        settings=json.dumps(ENGINE_SETTINGS | {"permissions": {"deny": [f"Read(/{config_pattern}/**)"]}}),
        sandbox=config.sandbox and scratch.hidden_in(config.sandbox),
        hooks={"PreToolUse": [sdk.HookMatcher(hooks=[before_tool], timeout=3600, on_failure="block")]},
        max_turns=config.max_steps,
        max_budget_usd=terms.budget_usd or config.max_budget_usd,
        output_format=terms.schema and {"type": "json_schema", "schema": terms.schema},
        include_partial_messages=True,
        max_buffer_size=64 << 20,  # a PDF of 20 MB comes twice in one message, in base64
        env=env,
        stderr=stderr,
    )


class Scratch:
    """An engine's temp folders.

    Their root has one path for every engine of a workspace, across restarts. The engine names it in an 8 KB note on
    the sandbox, and adds that note to a conversation again, for good, whenever it differs.
    """

    def __init__(self, workspace: Path) -> None:
        self._workspace, name = workspace, secrets.token_hex(4)
        digest = hashlib.sha256(b"%d %s" % (os.getuid(), bytes(workspace))).hexdigest()
        self._root = Path(tempfile.gettempdir(), f"analyst-{digest[:8]}")
        self._writable = self._root / f"claude-{os.getuid()}"  # the only part that a sandboxed command can write
        self.own, self._for_commands = self._root / "own" / name, self._writable / f"tmp-{name}"
        self._needed = [self._for_commands, self.own / "env"]
        self._lock: int | None = None

    def variables(self) -> dict[str, str]:
        paths = {
            "TMPDIR": self.own,
            "CLAUDE_CODE_TMPDIR": self._root,
            "CLAUDE_ENV_FILE": self.own / "env",
            "XDG_CACHE_HOME": self._writable / "cache",  # or every chart comes with complaints about a read-only cache
            "MPLCONFIGDIR": self._for_commands / "matplotlib",
        }
        return {name: str(path) for name, path in paths.items()}

    def hidden_in(self, sandbox: sdk.SandboxSettings) -> sdk.SandboxSettings:
        """Hides the engines' sockets, and the folder that holds the output of their running commands."""
        real = os.path.realpath(self._workspace)
        in_utf16 = re.sub("[^a-zA-Z0-9]", lambda odd: "--" if odd[0] > "\uffff" else "-", real)  # the engine's spelling
        outputs = [self._writable / name for name in sorted({sdk.project_key_for_directory(real), in_utf16})]
        files = sandbox["filesystem"].copy()
        files["denyRead"] = [*files["denyRead"], *map(str, [self.own.parent, self._root / "cc-socks", *outputs])]
        return {**sandbox, "filesystem": files}

    def create(self) -> None:
        self._root.mkdir(0o700, exist_ok=True)
        self._lock = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(self._lock).st_uid != os.getuid():
            raise EngineError(f"Another user owns {self._root}. Remove it, or set TMPDIR.")
        fcntl.flock(self._lock, fcntl.LOCK_SH)  # for `remove_root`; systemd's cleaner honours it too
        for folder in (self._writable, self._for_commands, self.own.parent, self.own):
            folder.mkdir(0o700, exist_ok=True)
        # Or every engine's commands would share one TMPDIR, and overwrite each other's drafts.
        (self.own / "env").write_text(f"export TMPDIR={shlex.quote(str(self._for_commands))}\n")

    def note_sockets(self) -> None:
        self._needed += self.own.glob("*.sock")

    def whole(self) -> bool:
        """An engine outlives a temp cleaner, and then fails every command."""
        return all(map(os.path.exists, self._needed))

    def tidy_after(self, *session_ids: str) -> None:
        """Empty folders only, since another replica may be running a command in the same conversation."""
        for session_id in session_ids:
            for folder in self._writable.glob(f"-*/{session_id}"):
                for empty in (folder / "tasks", folder / "started", folder):
                    with suppress(OSError):
                        empty.rmdir()

    def remove(self) -> None:
        for folder in (self.own, self._for_commands, *self._writable.glob("fswatch-probe-*")):
            shutil.rmtree(folder, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)

    def remove_root(self) -> None:
        """Unless another server's engines are using it."""
        with suppress(OSError):
            self._lock = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self._root, ignore_errors=True)
        self.remove()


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
