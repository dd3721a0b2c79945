"""A data analyst behind POST /chat, streaming its work as server-sent events: the HTTP side.

docs/development.md has its glossary. First what a client or an operator meets:

The routes              every route, and the parts that their handlers work with
Settings                the ANALYST_* variables
Refusals                what is turned away before any turn, and every status
POST /chat              where a question comes in, and how the response is chosen
Reading a request       the fields of a question, and a body's limits
/sessions, /files, GET / and /healthz

Then a turn:

Letting a turn begin    `Scheduler`: keys, one turn to a conversation, and the queue
Running a turn          `RunningTurn`, from its slot to its one ending
Problems                what would fail any turn just now
A turn's feed           what its readers read
Conversations           turns and transcripts, read back
Artifacts               which files a turn has changed
The context             what the model is told after a question
The catalogue           the part of that which lists the workspace's files
The team's notes        ANALYST.md
The database            queries and the schema, by the kit's program

Last, the machinery:

The record              every turn on disk: finding one, keys, and the locks between replicas
A turn's file           writing it, reading it and following it
The workspace           the agent's folder, as clients may reach it
Plumbing                files, locks and times
Who gets in             the token, origins and local callers
Connections             clients that stall
The log                 one JSON object a line
The application         the start and the shutdown

Blocking work goes to two sets of threads, so that no number of requests can hold up a turn: routes
use `run_in_threadpool`, and turns, with the look-up that comes before one, use `asyncio.to_thread`.
Scans of the workspace have one more, on which they take turns. The few small reads and writes
before a question are made on the event loop, since a trip to a thread takes longer than they do.
"""

from __future__ import annotations

import argparse
import asyncio
import errno
import fcntl
import gc
import hashlib
import hmac
import ipaddress
import json
import logging
import math
import mimetypes
import os
import re
import resource
import shutil
import signal
import stat
import struct
import sys
import termios
import threading
import time
import unicodedata
import uuid
import weakref
from array import array
from collections import Counter
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from email.utils import formatdate, parsedate_to_datetime
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO, Literal, NamedTuple, get_args
from urllib.parse import unquote_to_bytes, urlsplit
from weakref import WeakValueDictionary

import uvicorn
from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.datastructures import Headers
from starlette.endpoints import HTTPEndpoint
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# All that this module uses of the other.
from translator import (
    BRIEF,
    DRAFT,
    KIT,
    OUT_OF_DESCRIPTORS,
    RESULTS,
    TOOL_RULES,
    Approvals,
    Bill,
    Bounds,
    Briefing,
    Code,
    Ending,
    EngineConfig,
    Failure,
    Job,
    Mode,
    NoWall,
    Pool,
    Progress,
    QueryFailed,
    SessionStart,
    StartOptions,
    Summary,
    TempFolders,
    Topic,
    Transcript,
    Transcripts,
    Translation,
    Wall,
    YesOrNo,
    clip,
    config_dir,
    delete_transcript,
    has_another_name,
    lines_backwards,
    log,
    log_bug,
    private_paths,
    remove_traces,
    unless_unreadable,
    warn,
    way_round_the_wall,
    write_a_probe,
)

__all__ = ["Settings", "__version__", "app", "create_app", "main"]
__version__ = "0.5.0"

# --- The routes ---
# A handler reads the request, calls one of the parts below, and shapes the response. To refuse, it
# raises a `Refusal`. A new route also gets a line in `USAGE`.


def routes() -> list[Route]:
    return [
        Route("/chat", chat, methods=["POST"]),
        Route("/chat/", chat, methods=["POST"]),
        Route("/sessions", list_sessions),
        Route("/sessions/", list_sessions),
        Route("/sessions/{session_id}", Session),
        Route("/sessions/{session_id}/events", rejoin),
        Route("/sessions/{session_id}/stop", stop_turn, methods=["POST"]),
        Route("/", usage),
        Route("/healthz", health),
        Route("/files", list_files),
        Route("/files/", list_files),
        Route("/files/{path:any_path}", WorkspaceFile),
    ]


class Parts(NamedTuple):
    """What the handlers work with."""

    settings: Settings
    scheduler: Scheduler  # begins and stops turns
    conversations: Conversations  # reads them back
    catalogue: Catalogue | None
    workspace: Workspace


def parts_of(request: Request) -> Parts:
    parts: Parts = request.app.state.parts
    return parts


# --- Settings ---
# A new one is a field of `Settings`, with one of the parsers above it, and a row in docs/deploy.md.
# If an engine needs it, `engine_config` copies it to translator.py's `EngineConfig`.

# Those of this system, the stronger first.
WALLS = ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
SANDBOX_CHOICES = ("auto", "on", "bubblewrap", "landlock", "seatbelt", "off")
SECRET_SETTINGS = ("token", "database_url")  # each can be given in a file
BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
# A parser's ValueError finishes a sentence that begins with the setting's name.
Parser = Callable[[str], object]


def numeric(kind: Callable[[str], float], *, zero: bool = False) -> Parser:
    noun = "a whole number" if kind is int else "a number"
    bound = "0 or more" if zero else "above 0"

    def parse(text: str) -> float:
        with suppress(ValueError, OverflowError):
            value = kind(text)
            if math.isfinite(value) and (value > 0 or (zero and value == 0)):
                return value
        raise ValueError(f"must be {noun}, {bound}")

    return parse


def one_of(choices: Mapping[str, object]) -> Parser:
    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}")
        return choices[text.lower()]

    return parse


def several(parse: Parser) -> Parser:
    return lambda text: tuple(parse(item) for item in text.replace(",", " ").split())


def parse_text(text: str) -> str:
    if not text:
        raise ValueError("is empty: give it a value, or unset it")
    return text


def parse_origin(text: str) -> str:
    """As a browser writes it: in lower case, with no slash and no default port."""
    if not re.fullmatch(r"\*|[\w+.-]+://[^/*]+/?", text):
        raise ValueError(f"must list origins such as https://app.example.com, not {text!r}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().removesuffix("/"))


def parse_token(text: str) -> str:
    if not re.fullmatch(r"[ -~]+", parse_text(text)):
        raise ValueError("must be printable ASCII, to fit in a header")
    return text


def parse_database_url(text: str) -> str | None:
    if text and not text.startswith(("postgresql://", "postgres://")):
        raise ValueError("must begin with postgresql:// or postgres://")
    return text or None


def parse_tools(text: str) -> object:
    tool_name = one_of({name.lower(): name for name in TOOL_RULES})
    return several(tool_name)(parse_text(text))


def parse_folder(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(parse_text(text))))


def parse_subfolder(text: str) -> str:
    path = Path(text)
    if path.is_absolute() or any(part.startswith((".", "~")) for part in path.parts):
        raise ValueError(f"must list folders inside the workspace, and none dotted, not {text!r}")
    return str(path)


def paths(parse: Parser) -> Any:
    def parse_each(text: str) -> object:
        return tuple(parse(item.strip()) for item in text.split(":") if item.strip())

    return setting((), parse_each, separator=":")


def setting(default: object, parse: Parser, *, secret: bool = False, separator: str = ",") -> Any:
    return field(default=default, repr=not secret, metadata={"parse": parse, "join": separator})


def variable_for(setting_name: str) -> str:
    return f"ANALYST_{setting_name.upper()}"


def as_variable_text(value: object, separator: str) -> str:
    if isinstance(value, tuple | list | set | frozenset):
        return separator.join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


@dataclass(frozen=True)
class Settings:
    """Each field is read from the variable ANALYST_<FIELD>. A bad value is a `ValueError`."""

    workspace: Path = setting(parse_folder("workspace"), parse_folder)
    model: str = setting("claude-haiku-4-5", parse_text)
    tools: tuple[str, ...] = setting(("Read", "Glob", "Grep", "Bash", "Write", "Edit"), parse_tools)
    system_prompt: str = setting(BRIEF, parse_text)
    cors_origins: tuple[str, ...] = setting(("http://localhost:3000",), several(parse_origin))
    token: str | None = setting(None, parse_token, secret=True)
    allow_anonymous: bool = setting(False, one_of(BOOLEANS))
    sandbox: str = setting("auto", one_of({mode: mode for mode in SANDBOX_CHOICES}))
    max_concurrency: int = setting(16, numeric(int))
    queue_seconds: float = setting(10, numeric(float, zero=True))
    warm_engines: int = setting(4, numeric(int, zero=True))
    timeout_seconds: float = setting(600, numeric(float))
    max_steps: int = setting(40, numeric(int))
    max_budget_usd: float = setting(2, numeric(float))
    shutdown_seconds: float = setting(8, numeric(float, zero=True))
    max_upload_bytes: int = setting(1 << 30, numeric(int))
    idle_seconds: float = setting(600, numeric(float, zero=True))
    key_seconds: float = setting(300, numeric(float, zero=True))
    catalogue: bool = setting(True, one_of(BOOLEANS))
    writable: tuple[str, ...] = paths(parse_subfolder)
    readable: tuple[Path, ...] = paths(parse_folder)
    database_url: str | None = setting(None, parse_database_url, secret=True)
    query_seconds: float = setting(120, numeric(float))

    def __post_init__(self) -> None:
        """Each value is checked as a variable's text, so that code obeys the same rules."""
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None and each.default is None:
                continue
            try:
                checked = each.metadata["parse"](as_variable_text(value, each.metadata["join"]))
            except ValueError as error:
                raise ValueError(f"{variable_for(each.name)} {error}.") from None
            object.__setattr__(self, each.name, checked)
        if "*" in self.cors_origins and self.local_only:
            cause = "ANALYST_CORS_ORIGINS=* would let any web page run commands here."
            raise ValueError(f"{cause} Set ANALYST_TOKEN too.")
        if config_dir().resolve().is_relative_to(self.workspace.resolve()):
            cause = "ANALYST_WORKSPACE contains CLAUDE_CONFIG_DIR, which holds the login."
            raise ValueError(f"{cause} Move one of the two.")

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> Settings:
        texts: dict[str, Any] = {
            each.name: environ[variable_for(each.name)]
            for each in fields(cls)
            if variable_for(each.name) in environ
        }
        return cls(**texts | secrets_in_files(SECRET_SETTINGS, environ))

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.workspace, self.writable, self.readable)

    @property
    def local_only(self) -> bool:
        return self.token is None and not self.allow_anonymous


def secrets_in_files(names: Iterable[str], environ: Mapping[str, str]) -> dict[str, Any]:
    secrets = {name: secret_for(variable_for(name), environ) for name in names}
    if secrets.get("token") == "":
        raise ValueError("ANALYST_TOKEN_FILE gives an empty token. Give it a value, or unset it.")
    return {name: secret for name, secret in secrets.items() if secret is not None}


def secret_for(variable: str, environ: Mapping[str, str]) -> str | None:
    """None unless its _FILE is set. If the file or the variable is empty, the other counts."""
    path = environ.get(f"{variable}_FILE")
    if path is None:
        return None
    try:
        secret = path and Path(path).read_text("utf-8-sig").strip()
        given = {secret and parse_token(secret), environ.get(variable, "").strip()} - {""}
    except OSError as error:
        raise ValueError(f"{variable}_FILE cannot be read: {error.strerror}: {path}") from None
    except ValueError:
        raise ValueError(f"{variable}_FILE must hold one line of printable ASCII: {path}") from None
    if len(given) > 1:
        raise ValueError(f"{variable} and {variable}_FILE differ. Set only one.")
    return "".join(given)


# --- Refusals ---
# Raise a `Refusal` for a request that is no turn: its code has a status here, and it is not logged.
# A turn that cannot run has a `Failure`, which becomes an `error` event and a line in the log;
# `status_of` gives that a status if there is no stream.

STATUSES = {
    "bad_json": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "bad_method": 405,
    "timeout": 408,
    "session_busy": 409,
    "not_running": 409,
    "stale_approval": 409,
    "changed": 412,
    "too_large": 413,
    "bad_upload": 415,
    "invalid": 422,
    "bad_schema": 422,
    "internal_error": 500,
    "busy": 503,
    "workspace_missing": 503,
    "disk_full": 507,
}
STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}
TO_UPLOAD = "To upload: curl -T FILE SERVER/files/, with the last slash or a file name after it."
TOO_MANY_OPEN = "The server has too many open connections or files. Try again shortly."


class Refusal(Exception):
    """A request that is turned away with an HTTP status, before any turn or stream."""

    def __init__(self, code: str, message: str, status: int | None = None) -> None:
        self.code = code
        self.message = message
        self.status = status or STATUSES[code]
        self.headers: dict[str, str] = {}

    def with_header(self, name: str, value: str) -> Refusal:
        self.headers[name] = value
        return self

    def response(self) -> Response:
        body = {"type": "error", "code": self.code, "message": self.message}
        response = json_response(body, self.status)
        response.headers.update(self.headers)
        return response


def status_of(ending: Ending, *, has_begun: bool) -> int:
    if ending["type"] == "complete":
        return 200
    if has_begun or ending["code"] in ("stopped", "interrupted"):
        return 424  # never a 5xx, on which proxies and `curl --retry` would pay for it again
    if ending["code"] in ("stale_approval", "bad_schema"):  # the request is to blame
        return STATUSES[ending["code"]]
    return 503  # it cost nothing, so a retry is welcome


async def refuse(request: Request, error: Exception) -> Response:
    """The response to whatever a route raises."""
    match error:
        case Refusal():
            return error.response()
        case ClientDisconnect():
            return Refusal("invalid", "The body was cut short.").response()
        case HTTPException(status_code=405, headers={"Allow": allowed}):
            about_files = route_path(request.scope).startswith("/files")
            cure = TO_UPLOAD if about_files else "GET / shows how to use it."
            refusal = Refusal("bad_method", f"This route takes {allowed}. {cure}")
            return refusal.with_header("Allow", allowed).response()
        case OSError() if error.errno in OUT_OF_DESCRIPTORS:
            return Refusal("busy", TOO_MANY_OPEN).response()
        case HTTPException():
            return Refusal("not_found", "No such route. GET / lists them.").response()
    log_bug(error)
    return Refusal("internal_error", "The server failed. Its log has the cause.").response()


def json_response(body: Mapping[str, object], status: int = 200) -> Response:
    # Starlette's JSONResponse raises on a lone surrogate, which a request or a file name can hold.
    return Response(json.dumps(body) + "\n", status, STATUS_HEADERS.get(status), "application/json")


# --- POST /chat ---

MAX_BODY_BYTES = 1 << 20
KEEP_ALIVE_SECONDS = 3  # httpx gives up after 5
COALESCE_SECONDS = 0.001  # a burst of tokens goes out in a few writes, not one each
UPLOAD_INSTEAD = "Upload data with PUT /files/NAME and ask about the file."


async def chat(request: Request) -> ASGIApp:
    body = b"".join([chunk async for chunk in body_chunks(request, MAX_BODY_BYTES, UPLOAD_INSTEAD)])
    question = Question.parse(body, request.headers.get("idempotency-key"))
    scheduler = parts_of(request).scheduler
    feed = await scheduler.begin(question)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await unless_hung_up(response_for(question, feed), receive)
            if response:
                await response(scope, receive, send)
        finally:
            if not question.outlives_its_client:
                scheduler.stop(feed, "client_left")  # this does nothing to a turn that has ended

    return respond


async def response_for(question: Question, feed: Feed) -> Response:
    """Nothing is sent while the turn is queued, so that it can still be refused with a status."""
    if question.stream:
        await feed.until(lambda: feed.admitted)
        if feed.admitted:
            # Let the turn send its prompt first, so that the engine works while the stream opens.
            await asyncio.sleep(COALESCE_SECONDS)
            return event_stream(feed.read())
    elif question.detach:
        await feed.until(lambda: feed.start)
        if feed.start:
            return json_response(feed.start, 202)
    ending = await feed.ended()
    return json_response(ending, status_of(ending, has_begun=feed.start is not None))


def event_stream(frames: AsyncIterator[bytes]) -> Response:
    # Without no-transform, a proxy that compresses holds the events back.
    headers = {"Cache-Control": "no-store, no-transform"}
    return EventSourceResponse(frames, headers=headers, sep="\n", ping=KEEP_ALIVE_SECONDS)


async def unless_hung_up(
    responding: Coroutine[None, None, Response], receive: Receive
) -> Response | None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    response = asyncio.create_task(responding)
    hung_up = asyncio.create_task(hang_up())
    try:
        await asyncio.wait([response, hung_up], return_when=asyncio.FIRST_COMPLETED)
        return response.result() if response.done() else None
    finally:
        response.cancel()
        hung_up.cancel()


# --- Reading a request ---

MAX_KEY_CHARS = 255
MAX_SCHEMA_BYTES = 1 << 16
MAX_ARGUMENT_BYTES = 120_000  # a schema reaches the engine as one argument, escaped
EXAMPLE = '{"message": "Which store did best in March?"}'
INVISIBLE = {"Zs", "Zl", "Zp", "Cc", "Cf"}  # Unicode categories
UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
SESSION_ID = re.compile(rf"\s*{UUID}\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Question:
    message: str | None = None
    session_id: str | None = None
    stream: bool = True
    detach: bool = False
    mode: Mode | None = None
    approve: str | None = None
    output_schema: dict[str, Any] | None = None
    max_budget_usd: float | None = None
    key: str | None = None  # the Idempotency-Key header

    @classmethod
    def parse(cls, raw: bytes, key: str | None = None) -> Question:
        key = key and re.sub('^"(.*)"$', r"\1", key)  # the header's standard puts it in quotes
        question = cls(**checked_fields(json_object(raw)), key=key)
        if question.approve:
            if question.message or not question.session_id or question.mode == "plan":
                rule = "approve needs session_id, and takes no message and no plan mode."
                raise Refusal("invalid", rule)
        elif not question.message:
            raise Refusal("invalid", f"message is required, and must be {FIELDS['message'].rule}")
        if key is not None and not 0 < len(key) <= MAX_KEY_CHARS:
            raise Refusal("invalid", f"Idempotency-Key must have 1 to {MAX_KEY_CHARS} characters.")
        return question

    @property
    def outlives_its_client(self) -> bool:
        return self.detach or self.key is not None

    def start_options(self, settings: Settings) -> StartOptions:
        lowers_the_budget = self.max_budget_usd != settings.max_budget_usd
        budget = self.max_budget_usd if lowers_the_budget else None
        return StartOptions(self.output_schema, budget)

    def fingerprint(self) -> str:
        """The same for a request and its retry."""
        asked = vars(replace(self, stream=True, detach=False))
        # It is stored, so a field that a later release adds must not change it.
        given = {name: value for name, value in asked.items() if value is not None}
        return sha256_of(json.dumps(given, sort_keys=True))


def json_object(raw: bytes) -> dict[str, Any]:
    if raw.startswith(b"--"):
        cure = f"Upload files with PUT /files/NAME, then send {EXAMPLE}"
        raise Refusal("bad_json", f"The body is a form. {cure}")
    try:
        body = json.loads(raw)
    except UnicodeDecodeError as error:
        cause = f"The body is not UTF-8 at byte {error.start}."
        raise Refusal("bad_json", f"{cause} Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = f"The body is not JSON ({error})."
        raise Refusal("bad_json", f"{cause} Send, for example, {EXAMPLE}") from None
    if not isinstance(body, dict):
        raise Refusal("invalid", f"The body must be a JSON object, such as {EXAMPLE}")
    return body


def checked_fields(body: dict[str, Any]) -> dict[str, Any]:
    for name in body:
        if name not in FIELDS:
            known = ", ".join(FIELDS)
            raise Refusal("invalid", f"Unknown field {name[:80]!r}. The fields are {known}.")
    values = {}
    for name, (tidy, rule) in FIELDS.items():
        if body.get(name) is not None:
            values[name] = tidy(body[name])
            if values[name] is None:
                raise Refusal("invalid", f"{name} must be {rule}")
    return values


def as_message(value: object) -> str | None:
    if isinstance(value, str) and any(
        unicodedata.category(each) not in INVISIBLE for each in value
    ):
        return value
    return None


def as_session_id(value: object) -> str | None:
    return value.strip().lower() if isinstance(value, str) and SESSION_ID.fullmatch(value) else None


def as_flag(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def as_mode(value: object) -> str | None:
    mode = value.strip().lower() if isinstance(value, str) else None
    return mode if mode in get_args(Mode) else None


def as_approval_id(value: object) -> str | None:
    return value.strip() if isinstance(value, str) and value.strip() else None


def as_amount(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 < value < 1e9 else None


def as_schema(value: Any) -> dict[str, Any] | None:
    try:
        compact = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        schema = for_the_engine(value)
        fits = len(compact.encode()) <= MAX_SCHEMA_BYTES
        fits_escaped = len(json.dumps(schema)) <= MAX_ARGUMENT_BYTES
        return schema if fits and fits_escaped and schema["type"] == "object" else None
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        return None


def for_the_engine(schema: dict[str, Any]) -> dict[str, Any]:
    schema = schema.copy()
    schema.pop("$schema", None)  # the engine knows one draft, and refuses the name of any other
    if "type" in schema:
        return schema
    # Libraries write a named or recursive model as a `$ref`. The engine needs an object on top.
    _, section, name = schema.pop("$ref").split("/")
    top: dict[str, Any] = schema[section][name]
    return top | schema


class FieldRule(NamedTuple):
    tidy: Callable[[Any], Any]  # gives None for a value that breaks the rule
    rule: str


FIELDS = {
    "message": FieldRule(as_message, f"a string that is not blank: {EXAMPLE}"),
    "session_id": FieldRule(
        as_session_id, "the UUID from an earlier turn. Leave it out to start afresh."
    ),
    "stream": FieldRule(as_flag, "true or false, without quotes. With httpie, write stream:=false"),
    "detach": FieldRule(as_flag, "true or false, without quotes. With httpie, write detach:=true"),
    "mode": FieldRule(as_mode, '"auto", "approve" or "plan".'),
    "approve": FieldRule(
        as_approval_id, "the approval_id of the pending request. To say no, send a message."
    ),
    "output_schema": FieldRule(
        as_schema,
        'a JSON Schema of "type": "object", not in quotes, within 64 KB (120 KB escaped).',
    ),
    "max_budget_usd": FieldRule(as_amount, "a number above 0, without quotes."),
}


def route_path(scope: Scope) -> str:
    """Without the prefix that --root-path adds."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def query_count(request: Request, name: str, default: int, most: int) -> int:
    text = request.query_params.get(name, str(default)).strip()
    if not (re.fullmatch("[0-9]{1,12}", text) and int(text) <= most):
        raise Refusal("invalid", f"{name} must be a whole number from 0 to {most}.")
    return int(text)


async def body_chunks(request: Request, limit: int, cure: str) -> AsyncIterator[bytes]:
    too_large = Refusal("too_large", f"The body is over the limit of {limit} bytes. {cure}")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks = request.stream()
    received = 0
    while True:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            cause = f"The body was silent for {SILENCE_SECONDS} s."
            raise Refusal("timeout", f"{cause} Check its length.") from None
        if chunk is None:
            return
        received += len(chunk)
        if received > limit:
            raise too_large
        yield chunk


# --- /sessions ---

NOBODY_LISTENS = Response(status_code=204)
NO_SUCH_SESSION = "No such conversation in this workspace."
STOP_STANDS = (
    "The turn has not ended yet, and its replica may be frozen. The stop stands, and takes effect "
    "when that replica wakes."
)
SESSION_BUSY = "That conversation has a turn running. Wait for it to end, or stop it."


async def list_sessions(request: Request) -> Response:
    limit = query_count(request, "limit", 50, 500)
    offset = query_count(request, "offset", 0, 10**9)
    conversations = parts_of(request).conversations
    page = await run_in_threadpool(conversations.page, limit, offset) if limit else []
    return json_response({"sessions": page})


class Session(HTTPEndpoint):
    async def get(self, request: Request) -> Response:
        parts = parts_of(request)
        session_id = session_of(request)
        body = await run_in_threadpool(parts.conversations.read, session_id)
        body["files"] = sorted(await parts.workspace.scan(f"{RESULTS}/{session_id}/"))
        return await run_in_threadpool(json_response, body)

    async def delete(self, request: Request) -> Response:
        await parts_of(request).scheduler.delete(session_of(request))
        return Response(status_code=204)


async def rejoin(request: Request) -> Response:
    conversations = parts_of(request).conversations
    feed = await run_in_threadpool(conversations.latest_feed, session_of(request))
    if feed is None:
        cause = "No turn of that conversation is on record."
        raise Refusal("not_found", f"{cause} GET /sessions lists what is stored.")
    last_id = request.headers.get("last-event-id", "")
    if last_id == feed.ending_id:
        return Response(status_code=204)  # only on this does an EventSource stop reconnecting
    return event_stream(feed.read(feed.frames_up_to(last_id), ids=True))


async def stop_turn(request: Request) -> Response:
    feed = await parts_of(request).scheduler.stop_latest(session_of(request))

    async def its_ending() -> Response:
        with suppress(TimeoutError):
            return json_response(await asyncio.wait_for(feed.ended(), STOPPING_SECONDS))
        raise Refusal("busy", STOP_STANDS)

    return await unless_hung_up(its_ending(), request.receive) or NOBODY_LISTENS


def session_of(request: Request) -> str:
    if session_id := as_session_id(request.path_params["session_id"]):
        return session_id
    raise Refusal("not_found", f"{NO_SUCH_SESSION} An id is the UUID from a turn's session_start.")


# --- /files ---

# The agent writes these files, so a page or an SVG among them must not run as our origin.
DOWNLOAD_HEADERS = {
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
MAKE_WORKSPACE = "Create that folder, or name another with --workspace or ANALYST_WORKSPACE."
NO_SUCH_FILE = (
    "No such file. GET /files lists them; "
    "dotted names and links out of the workspace are never served."
)
CHANGED = (
    "The file is not as If-Match, If-None-Match or If-Unmodified-Since requires. "
    "Download it again, or choose another name."
)
# The errors that mean that the client's path is to blame.
BAD_PATH = (
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO,
    errno.EINVAL, errno.EILSEQ,
)  # fmt: skip
NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)  # the last is a mount point
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


async def list_files(request: Request) -> Response:
    def listing(found: dict[str, Version]) -> Response:
        files = [
            {"path": path, "size": version.size, "modified": rfc3339(version.modified)}
            for path, version in sorted(found.items())
        ]
        return json_response({"files": files})

    found = await workspace_of(request).scan(request.query_params.get("prefix", ""))
    return await run_in_threadpool(listing, found)


class WorkspaceFile(HTTPEndpoint):
    async def get(self, request: Request) -> ASGIApp:
        workspace = workspace_of(request)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            name = file_name(request)
            with workspace.reading(name) as descriptor:
                download = Download(descriptor, name)
                check_unchanged(request, download.version)
                if client_is_up_to_date(request, download.version):
                    headers = DOWNLOAD_HEADERS | {"ETag": download.version.etag}
                    await Response(None, 304, headers)(scope, receive, send)
                else:
                    await download(scope, receive, send)

        return respond

    async def put(self, request: Request) -> Response:
        workspace = workspace_of(request)
        name = file_name(request)
        check_body_is_the_file(request.headers, name)
        if not name or name.endswith("/"):
            cure = "Add a file name: PUT /files/data.csv"
            raise Refusal("invalid", f"The path names a folder. {cure}")
        path = workspace.locate(name)
        if path is None:
            rule = "The path must stay in the workspace, and no part of it may begin with a dot."
            raise Refusal("invalid", rule)
        limit = parts_of(request).settings.max_upload_bytes
        chunks = body_chunks(request, limit, "Raise ANALYST_MAX_UPLOAD_BYTES.")
        with refusing("invalid", "That path cannot be written: {cause}."):
            old, new = await workspace.upload(path, chunks, partial(check_may_change, request))
        if catalogue := parts_of(request).catalogue:
            catalogue.refresh()  # so that the next question need not wait for it
        return Response(None, 204 if old else 201, {"ETag": new.etag})

    async def delete(self, request: Request) -> Response:
        workspace = workspace_of(request)
        name = file_name(request)
        if re.fullmatch("out/+", name):  # what out/$id becomes when the variable is empty
            cure = "To remove every result, drop the slash."
            raise Refusal("invalid", f"A session id is missing after out/. {cure}")
        recursive = BOOLEANS.get(request.query_params.get("recursive", "false").lower())
        if recursive is None:
            raise Refusal("invalid", "recursive must be true or false.")
        with refusing("not_found", NO_SUCH_FILE):
            await workspace.remove(name.rstrip("/"), recursive, partial(check_may_change, request))
        return Response(status_code=204)


class Download(FileResponse):
    """An open file, up to the length that it had when it was opened."""

    def __init__(self, descriptor: int, name: str) -> None:
        media_type, packing = mimetypes.guess_type(f"/{name}")
        if packing or not media_type:
            media_type = "application/octet-stream"
        status = os.fstat(descriptor)
        self.version = Version.of(status)
        path = f"/dev/fd/{descriptor}"
        super().__init__(path, 200, DOWNLOAD_HEADERS, media_type, stat_result=status)

    def set_stat_headers(self, stat_result: os.stat_result) -> None:
        self.headers["Content-Length"] = str(self.version.size)
        self.headers["Last-Modified"] = formatdate(self.version.last_modified, usegmt=True)
        self.headers["ETag"] = self.version.etag

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        bytes_owed = 0
        finished = False

        async def send_no_more_than_announced(message: Message) -> None:
            nonlocal bytes_owed, finished
            if message["type"] == "http.response.start":
                if scope["method"] != "HEAD":
                    bytes_owed = int(dict(message["headers"])[b"content-length"])
                await send(message)
            elif not finished:
                body = message["body"][:bytes_owed]
                bytes_owed -= len(body)
                finished = bytes_owed == 0  # never, if the file has shrunk, so the client sees that
                await send({**message, "body": body, "more_body": not finished})

        await super().__call__(less_unknown_range(scope), receive, send_no_more_than_announced)


def less_unknown_range(scope: Scope) -> Scope:
    """RFC 9110 ignores a range of any unit but bytes, which Starlette would refuse."""
    unit, has_unit, _ = Headers(scope=scope).get("range", "").partition("=")
    if not has_unit or unit.strip().lower() == "bytes":
        return scope
    return {**scope, "headers": [each for each in scope["headers"] if each[0] != b"range"]}


def check_body_is_the_file(headers: Headers, name: str) -> None:
    """A body is stored as it comes, so a form, a part or a packed copy would pass for the file."""
    if headers.get("content-type", "").lower().startswith("multipart/"):
        cure = "Send the file's bytes as the body, not as a form: curl -T FILE URL"
        raise Refusal("bad_upload", cure)
    if "content-range" in headers:
        cure = "Send the whole file, with no Content-Range (curl -C adds one)."
        raise Refusal("bad_upload", f"An upload cannot be resumed. {cure}", status=400)
    listed = ",".join(headers.getlist("content-encoding")).lower().replace(",", " ").split()
    encodings = [each for each in listed if each != "identity"]
    if encodings and not (encodings == ["gzip"] and name.lower().endswith(".gz")):
        cure = "Send it with no Content-Encoding, or with gzip under a name that ends in .gz."
        refusal = Refusal("bad_upload", f"An upload is not unpacked. {cure}")
        raise refusal.with_header("Accept-Encoding", "identity")


def check_may_change(request: Request, version: Version | None) -> None:
    """RFC 9110's preconditions, for an upload or a deletion."""
    check_unchanged(request, version)
    if client_has(request, version):
        raise Refusal("changed", CHANGED)


def check_unchanged(request: Request, version: Version | None) -> None:
    if "if-match" in request.headers:  # which outranks a date
        changed = not names_version(tags_in(request, "if-match"), version)
    else:
        date = date_in(request, "if-unmodified-since")
        changed = date is not None and version is not None and version.last_modified > date
    if changed:
        raise Refusal("changed", CHANGED)


def client_is_up_to_date(request: Request, version: Version) -> bool:
    if "if-none-match" in request.headers:  # which outranks a date
        return client_has(request, version)
    date = date_in(request, "if-modified-since")
    return date is not None and version.last_modified <= date


def date_in(request: Request, header: str) -> float | None:
    """None if it is not valid, and the RFC then ignores it."""
    try:
        moment = parsedate_to_datetime(request.headers.get(header, ""))
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def client_has(request: Request, version: Version | None) -> bool:
    tags = {tag.removeprefix("W/") for tag in tags_in(request, "if-none-match")}
    return names_version(tags, version)


def tags_in(request: Request, header: str) -> set[str]:
    """Without their quotes, which a shell may have eaten."""
    listed = ",".join(request.headers.getlist(header))
    return set(listed.replace('"', "").replace(",", " ").split())


def names_version(tags: set[str], version: Version | None) -> bool:
    return version is not None and ("*" in tags or version.etag.strip('"') in tags)


def workspace_of(request: Request) -> Workspace:
    workspace = parts_of(request).workspace
    if missing := workspace.why_missing():
        raise Refusal("workspace_missing", f"{missing}. {MAKE_WORKSPACE}")
    return workspace


class AnyPath(PathConvertor):
    regex = "(?s:.*)"  # a name can hold a newline


register_url_convertor("any_path", AnyPath())


def file_name(request: Request) -> str:
    # From the raw path, so that a name which is not UTF-8 keeps its bytes.
    path = os.fsdecode(unquote_to_bytes(request.scope["raw_path"]))
    return path.removeprefix(request.scope.get("root_path", "")).partition("/files/")[2]


@contextmanager
def refusing(code: str, message: str) -> Iterator[None]:
    """Turns the file system's errors into refusals: the given one if the path is to blame."""
    try:
        yield
    except OSError as error:
        if error.errno in BAD_PATH:
            raise Refusal(code, message.format(cause=error.strerror)) from None
        if error.errno in NOT_ALLOWED:
            cause = f"The server may not do that to this file: {error.strerror}."
            raise Refusal("forbidden", cause) from None
        if error.errno in NO_ROOM:
            cause = "The workspace's disk is full. Delete some files, then try again."
            raise Refusal("disk_full", cause) from None
        raise


# --- GET / and /healthz ---

USAGE = """\
analyst-stream {version}: a data analyst that streams its work as server-sent events.

  curl -N {url}chat{auth} -d '{example}'
  curl -T data.csv {url}files/{auth}

POST /chat                      message or approve; session_id, stream, detach, mode, \
output_schema, max_budget_usd
GET /sessions                   list the conversations
GET, DELETE /sessions/ID        read one back, remove it
GET /sessions/ID/events         rejoin its latest turn
POST /sessions/ID/stop          stop that turn
GET /files                      list the workspace, or with ?prefix= a part of it
GET, PUT, DELETE /files/PATH    download (curl -O), upload (curl -T), remove
GET /healthz                    state of the server
"""


async def usage(request: Request) -> Response:
    auth = ' -H "Authorization: Bearer $ANALYST_TOKEN"' if parts_of(request).settings.token else ""
    text = USAGE.format(version=__version__, url=request.base_url, auth=auth, example=EXAMPLE)
    return PlainTextResponse(text)


async def health(request: Request) -> Response:
    state = await parts_of(request).scheduler.health()
    return json_response({"version": __version__, **state}, 503 if state["problem"] else 200)


# --- Letting a turn begin ---

QUEUE_PER_SLOT = 4  # requests that may wait, for each turn that may run


class Snapshot(NamedTuple):
    """What a follow-up found of its conversation, before it asked for the record's lock."""

    session_id: str
    latest: RecordedTurn | None
    transcript: Transcript | None
    problem: Failure | None  # which may be why nothing is stored


class Scheduler:
    """Decides whether a turn may begin, queues it for a slot, and stops it."""

    def __init__(self, settings: Settings, pool: Pool, context: Context) -> None:
        self.settings = settings
        self.pool = pool
        self.record = Record(settings.workspace, settings.key_seconds)
        self.workspace = Workspace(settings.workspace)
        self.running: dict[RunningTurn, asyncio.Task[None]] = {}  # the queued ones too
        self.problems = Problems(self.workspace, self.record, pool)
        slots = asyncio.Semaphore(settings.max_concurrency)  # first come, first served
        self.means = Means(settings, slots, pool, self.workspace, self.problems, context)

    async def begin(self, question: Question) -> Feed:
        """The feed of a new turn or, for a retry, of the one that its key began."""
        self._check_budget(question)
        key_digest = sha256_of(question.key) if question.key else None
        try:
            if earlier := await self._feed_for_its_key(question):
                return earlier
            found = await self._look_up(question.session_id) if question.session_id else None
            # No other request for that conversation or key is in this block, on any replica.
            async with self.record.locked(session_id=question.session_id, key_digest=key_digest):
                # Look again, since a twin of this request may have taken the key meanwhile.
                return await self._feed_for_its_key(question) or self._enqueue(question, found)
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                raise
            return turned_away(question, Failure.cannot_store(explained(error)))

    async def _feed_for_its_key(self, question: Question) -> Feed | None:
        if question.key is None:
            return None
        earlier = await asyncio.to_thread(self.record.holder_of, question.key)
        if not (earlier and earlier.head):
            return None
        if earlier.head.fingerprint != question.fingerprint():
            raise Refusal("invalid", KEY_REUSED)
        return await asyncio.to_thread(self.record.feed_of, earlier)

    async def _look_up(self, session_id: str) -> Snapshot:
        latest = await self.record.latest_once_settled(session_id)
        transcript = await self.pool.look_up(session_id)
        problem = None if transcript else self.problems.find()
        return Snapshot(session_id, latest, transcript, problem)

    def _enqueue(self, question: Question, found: Snapshot | None) -> Feed:
        yes_or_no = None
        transcript_size = 0
        if found:
            self._check_idle(found)
            if found.problem:
                return turned_away(question, found.problem)
            transcript_size = self.pool.transcripts.size(found.session_id)
            if not (found.transcript and transcript_size):
                raise Refusal("not_found", f"{NO_SUCH_SESSION} Leave session_id out to start one.")
            try:
                yes_or_no = self.pool.approvals.yes_or_no(
                    found.session_id, found.transcript, question.approve
                )
            except Failure as stale:
                raise Refusal(stale.code, stale.message) from None
        if self.problems.is_closing:
            return turned_away(question, Failure("shutting_down"))
        if len(self.running) >= self.settings.max_concurrency * (1 + QUEUE_PER_SLOT):
            return turned_away(question, Failure("busy"))
        mode = question.mode or ("approve" if yes_or_no else "auto")
        writer = self.record.add(RecordHead.of(question, mode, transcript_size))
        try:
            turn = RunningTurn(self.means, question, yes_or_no, writer)
        except Exception:
            writer.end_anyhow([])
            writer.close()
            raise
        self.running[turn] = asyncio.create_task(self._run(turn))
        return turn.feed

    def _check_idle(self, found: Snapshot) -> None:
        """If any turn has run since the look-up, what that found is out of date."""
        was_running = found.latest is not None and found.latest.running
        latest_then = found.latest.path if found.latest else None
        latest_now = self.record.latest_path(found.session_id)
        if was_running or latest_now not in (latest_then, None):
            raise Refusal("session_busy", SESSION_BUSY)

    async def delete(self, session_id: str) -> None:
        found = await self._look_up(session_id)
        if not (found.transcript or found.latest):
            raise Refusal("not_found", NO_SUCH_SESSION)
        with refusing_as_disk_full():
            async with self.record.locked(session_id=session_id):
                self._check_idle(found)
                async with self.record.deleting(session_id):
                    if found.transcript:  # otherwise one of that name is another workspace's
                        await run_in_threadpool(
                            delete_transcript, self.pool.transcripts.path(session_id)
                        )
        await self.pool.release(session_id)
        await run_in_threadpool(remove_traces, session_id)

    def _check_budget(self, question: Question) -> None:
        most = self.settings.max_budget_usd
        if question.max_budget_usd and question.max_budget_usd > most:
            rule = f"max_budget_usd may be at most the server's ANALYST_MAX_BUDGET_USD, {most:g}."
            raise Refusal("invalid", rule)

    async def _run(self, turn: RunningTurn) -> None:
        try:
            await turn.run()
        finally:
            del self.running[turn]

    def stop(self, feed: Feed, code: Code) -> None:
        for turn in self.running:
            if turn.feed is feed:
                turn.stop(code)

    async def stop_latest(self, session_id: str) -> Feed:
        """Stop the conversation's turn, on whichever replica it runs."""
        latest = await run_in_threadpool(self.record.latest, session_id)
        with refusing_as_disk_full():
            feed = self.record.feed_of(latest) if latest and latest.running else None
        if not (latest and latest.head and feed):
            raise Refusal("not_running", "That conversation has no turn running.")
        if any(turn.feed is feed for turn in self.running):
            self.stop(feed, "stopped")
        else:
            with refusing_as_disk_full():
                await run_in_threadpool(self.record.request_stop, latest.head)
        return feed

    async def health(self) -> dict[str, object]:
        problem = await run_in_threadpool(self.problems.find_any)
        return {
            "problem": problem.message if problem else self.pool.start_problem,
            "running": sum(turn.feed.admitted for turn in self.running),
            "waiting": sum(not turn.feed.admitted for turn in self.running),
            "idle": self.pool.idle_count,
            "sandbox": self.pool.wall_name is not None,
            "confinement": self.pool.wall_name,
        }

    async def shut_down(self, grace: float) -> None:
        """Refuse the queue, and give running turns `grace` seconds."""
        self.problems.is_closing = True
        for turn in self.running:
            if not turn.feed.admitted:
                turn.stop("shutting_down")
        if self.running and grace:
            await asyncio.wait(self.running.values(), timeout=grace)
        for turn in self.running:
            turn.stop("shutting_down")
        if self.running:
            await asyncio.wait(self.running.values())


# --- Running a turn ---

# Failures that only whoever runs the server can cure.
FOR_THE_OPERATOR = ("model_auth", "disk_full", "workspace_missing", "engine_failed")
MAX_TURN_BYTES = 64_000_000  # no slow reader holds an engine back, so its events need a limit


class Means(NamedTuple):
    """What every turn works with."""

    settings: Settings
    slots: asyncio.Semaphore
    pool: Pool
    workspace: Workspace
    problems: Problems
    context: Context


class RunningTurn:
    """One question, from the queue to its ending, which only `run` writes."""

    def __init__(
        self, means: Means, question: Question, yes_or_no: YesOrNo | None, writer: RecordWriter
    ) -> None:
        self.feed = writer.feed
        self._means = means
        self._writer = writer
        self._translation = Translation()
        self._artifacts = Artifacts(means.workspace, means.settings, self._publish)
        self._stats = TurnStats()
        self._job = Job(
            prompt=question.message,
            session_id=question.session_id,
            yes_or_no=yes_or_no,
            mode=writer.head.mode,
            start_options=question.start_options(means.settings),
            context={},  # read once the turn has a slot
            emit=self._publish,
            before_change=self._artifacts.begin,
        )
        self._stop_reason: Failure | None = None
        self._working = asyncio.create_task(self._work())

    async def run(self) -> None:
        """Whatever is raised, and wherever, the turn has one ending and lets go of its file."""
        minding = asyncio.create_task(self._mind_the_record())
        try:
            self._end(await self._outcome())
        except Exception as error:
            log_bug(error)
        finally:
            minding.cancel()
            self._writer.end_anyhow(list(self._artifacts.announced))
            self._writer.close()

    async def _outcome(self) -> Failure | None:
        """The one place that settles it. Of several failures, the first stands."""
        raised = await failure_of(self._working)
        failure = self._stop_reason or raised
        winding_up = asyncio.create_task(self._wind_up(cut_short=failure is not None))
        raised_later = await failure_of(winding_up)
        failure = failure or raised_later
        if failure and failure.code == "engine_failed":
            return await asyncio.to_thread(self._means.problems.explain, failure)
        return failure

    async def _wind_up(self, *, cut_short: bool) -> None:
        await self._artifacts.finish(cut_short=cut_short)
        await self._writer.trim_previous_turn()

    async def _work(self) -> None:
        """The part that `stop` cancels."""
        settings, slots, pool, _, problems, context = self._means
        with deadline(settings.queue_seconds, lambda: self.stop("busy")):
            await slots.acquire()
        try:
            self._stats.left_queue()
            problem = problems.find()
            is_follow_up = self._job.session_id is not None
            briefings = {} if problem else await context.briefings(is_follow_up=is_follow_up)
            if self._job.yes_or_no and not problem:
                pool.approvals.spend(self._job.yes_or_no)
            self._writer.admit()  # even with a problem, which a stream gets as an event
            if problem:
                raise problem
            with deadline(settings.timeout_seconds, lambda: self.stop("timeout")):
                await pool.run(replace(self._job, context=briefings), self._translation)
        finally:
            slots.release()

    async def _mind_the_record(self) -> None:
        while True:
            await asyncio.sleep(LISTEN_SECONDS)
            if await asyncio.to_thread(self._writer.check_in):
                return self.stop("stopped")

    def _publish(self, event: Progress) -> None:
        self._writer.append(event)
        self._stats.count(event)
        if event["type"] == "session_start":
            if not self._writer.enter_conversation(event["session_id"]):
                self.stop("disk_full")  # no replica could find it, nor know that it is running
        elif event["type"] == "tool_result":
            self._artifacts.look()
        if self.feed.size > MAX_TURN_BYTES:
            self.stop("too_large")

    def _end(self, failure: Failure | None) -> None:
        files = list(self._artifacts.announced)
        if failure:
            ending: Ending = self._translation.error(failure, files)
        else:
            ending = self._translation.ending(files, self._stats.worked_ms())
        if_not_stored = self._translation.error(Failure.not_stored(), files)
        request = self._request_to_a_person(ending)
        sent = self._writer.end(ending, just_before=request, if_not_stored=if_not_stored)
        session_id = self._translation.session_id or self._job.session_id
        self._stats.log_turn(session_id, sent, self._translation.bill, failure)

    def _request_to_a_person(self, ending: Ending) -> Progress | None:
        """The event that comes just before the ending, if a person is to decide something."""
        if ending["type"] != "complete":
            return None
        if "approval" in ending:
            return {"type": "approval_request", **ending["approval"]}
        if self._job.mode == "plan":
            plan_id = str(uuid.uuid4())
            return {"type": "plan_proposed", "plan_id": plan_id, "markdown": ending["reply"]}
        return None

    def stop(self, code: Code) -> None:
        """The first reason stands, and a turn whose engine has finished cannot be stopped."""
        self._writer.mark_as_stopping()
        if not (self._stop_reason or self._translation.decided or self._working.done()):
            self._stop_reason = Failure(code)
            self._working.cancel()


def turned_away(question: Question, failure: Failure) -> Feed:
    """The events of a turn that cannot join the queue. It is logged, but not put on record."""
    feed = Feed(new_turn_id())
    if failure.code not in ("busy", "shutting_down"):  # those two are a status, even for a stream
        feed.admit()
    ending = failure.event(None)
    feed.append(ending)
    TurnStats().log_turn(question.session_id, ending, Bill(), failure)
    return feed


class TurnStats:
    """A turn's times and counts, for its line in the log."""

    def __init__(self) -> None:
        self._arrived = time.monotonic()
        self._queue_ms: int | None = None
        self._first_text_ms: int | None = None
        self._tool_calls = 0

    def left_queue(self) -> None:
        self._queue_ms = self._elapsed_ms()

    def count(self, event: Progress) -> None:
        if event["type"] == "text_delta" and self._first_text_ms is None:
            self._first_text_ms = self._elapsed_ms()
        elif event["type"] == "tool_use_start":
            self._tool_calls += 1

    def worked_ms(self) -> int:
        return max(1, self._elapsed_ms() - (self._queue_ms or 0))

    def log_turn(
        self,
        session_id: str | None,
        ending: Ending,
        bill: Bill,
        failure: Failure | None,
    ) -> None:
        elapsed_ms = self._elapsed_ms()
        line = {
            "session_id": session_id,
            "outcome": ending.get("code", "complete"),
            "queue_ms": elapsed_ms if self._queue_ms is None else self._queue_ms,
            "first_text_ms": self._first_text_ms,
            "duration_ms": elapsed_ms,
            "tool_calls": self._tool_calls,
            **bill.usage,
            "cost_usd": bill.cost,
            "detail": failure.detail if failure else None,
        }
        level = logging.WARNING if line["outcome"] in FOR_THE_OPERATOR else logging.INFO
        log.log(level, "turn", extra={"fields": line})

    def _elapsed_ms(self) -> int:
        return round((time.monotonic() - self._arrived) * 1000)


async def failure_of(task: asyncio.Task[None]) -> Failure | None:
    """Wait for the task. Whatever it raised becomes a `Failure`, and a cancellation nothing."""
    await asyncio.wait([task])
    error = None if task.cancelled() else task.exception()
    if error is None or isinstance(error, Failure):
        return error
    log_bug(error)
    return Failure("engine_failed", detail=repr(error))


@contextmanager
def deadline(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Act if the block is still running after that long."""
    timer = asyncio.get_running_loop().call_later(seconds, action)
    try:
        yield
    finally:
        timer.cancel()


# --- Problems ---

REHEARSAL_SECONDS = 5  # one before every turn would add half a millisecond to each


class Problems:
    """Finds what would fail a turn just now, by storing what a turn stores."""

    def __init__(self, workspace: Workspace, record: Record, pool: Pool) -> None:
        self.is_closing = False
        self._workspace = workspace
        self._record = record
        self._pool = pool
        self._rehearsal_holds_until = 0.0

    def find(self, *, thorough: bool = False) -> Failure | None:
        if missing := self._workspace.why_missing():
            return Failure("workspace_missing", missing)
        try:
            if thorough or time.monotonic() > self._rehearsal_holds_until:
                self._rehearsal_holds_until = 0.0  # if it fails, the next turn tries too
                self._record.rehearse(with_a_key=thorough)
                self._rehearsal_holds_until = time.monotonic() + REHEARSAL_SECONDS
            write_a_probe(self._pool.transcripts.folders()[0])
        except OSError as error:
            if error.errno not in OUT_OF_DESCRIPTORS:
                return Failure.cannot_store(explained(error))
        return None

    def find_any(self) -> Failure | None:
        return self.find(thorough=True) or self._pool.why_none_could_start()

    def explain(self, failure: Failure) -> Failure:
        """An engine also fails when its folder goes, or a signal reaches our process group."""
        cause = self.find_any()
        if self.is_closing:
            cause = Failure("shutting_down")
        return Failure(cause.code, cause.message, failure.detail) if cause else failure


# --- A turn's feed ---

BATCH_FRAMES = 256


class Feed:
    """A turn's events. Each reader keeps its own place, so none can affect the turn or another."""

    def __init__(self, turn_id: str) -> None:
        self.admitted = False  # the turn left the queue with a slot
        self.start: SessionStart | None = None
        self.ending: Ending | None = None
        # After a kill, a client may have had more events than the disk has. So the ending has no
        # number, which could be that of an event that the client has seen.
        self.ending_id = f"{turn_id}-end"
        self.is_broken = False  # its file could not be read, so it is of no use to a new reader
        self._turn_id = turn_id
        self._readers = 0
        # The frames before the ending, and where each ends. A list would take twice the memory.
        self._frames = bytearray()
        self._ends = array("Q", [0])
        self._changed = asyncio.Event()

    def admit(self) -> None:
        self.admitted = True
        self._changed.set()

    def append(self, event: Progress | Ending) -> None:
        if event["type"] == "complete" or event["type"] == "error":
            self.ending = event
        else:
            self._frames += frame(event)
            self._ends.append(len(self._frames))
        if event["type"] == "session_start":
            self.start = event
        self._changed.set()

    async def read(self, frames_read: int = 0, *, ids: bool = False) -> AsyncIterator[bytes]:
        """The frames after the first `frames_read`, in batches, to the ending."""

        def has_unread() -> bool:
            return self.count > frames_read

        def with_id(event_id: str, data: bytes | bytearray) -> bytes:
            return (f"id: {event_id}\n".encode() if ids else b"") + data

        self._readers += 1
        try:
            while True:
                await self.until(has_unread)
                numbers = range(frames_read + 1, min(self.count, frames_read + BATCH_FRAMES) + 1)
                frames_read += len(numbers)
                batch = b"".join(with_id(f"{self._turn_id}-{n}", self._frame(n)) for n in numbers)
                if self.ending and not has_unread():
                    yield batch + with_id(self.ending_id, frame(self.ending))
                    return
                yield batch
                # The more readers, the longer each pauses, so that a crowd costs what one does.
                pause = COALESCE_SECONDS * self._readers
                await asyncio.sleep(0 if has_unread() or self.ending else pause)
        finally:
            self._readers -= 1

    def _frame(self, number: int) -> bytearray:
        return self._frames[self._ends[number - 1] : self._ends[number]]

    def frames_up_to(self, event_id: str) -> int:
        """How many frames a reader has had. An id of another turn says nothing of this one."""
        found = re.fullmatch(self._turn_id + "-([0-9]{1,12})", event_id)
        return int(found[1]) if found else 0

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for that, or for the ending."""
        while not (condition() or self.ending):
            await self._wait_for_more()

    async def _wait_for_more(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def ended(self) -> Ending:
        while self.ending is None:
            await self._wait_for_more()
        return self.ending

    @property
    def count(self) -> int:
        return len(self._ends) - 1

    @property
    def size(self) -> int:
        return len(self._frames)


def new_turn_id() -> str:
    return uuid.uuid4().hex[:12]


def frame(event: Progress | Ending) -> bytes:
    # ASCII, because some clients split lines at U+2028 and a lone surrogate has no UTF-8.
    return b"data: %s\n\n" % json.dumps(event).encode()


# --- Conversations ---


class Conversations:
    """Reads conversations back, from the engine's transcripts and our record together."""

    def __init__(self, record: Record, transcripts: Transcripts, approvals: Approvals) -> None:
        self._record = record
        self._transcripts = transcripts
        self._approvals = approvals

    def page(self, limit: int, offset: int) -> list[dict[str, object]]:
        running = {turn.session_id: turn.head for turn in self._record.running()}
        just_begun = [
            Summary.of(session_id, head.message, head.began)
            for session_id, head in running.items()
            if session_id and head and head.message and not head.session_id
        ]
        return [
            {
                "session_id": each.session_id,
                "title": each.title,
                "updated": rfc3339(each.updated),
                "running": each.session_id in running,
            }
            for each in self._transcripts.newest(offset + limit, just_begun)[offset:]
        ]

    def read(self, session_id: str) -> dict[str, object]:
        recorded, transcript = self._read_both(session_id)
        latest = recorded[-1] if recorded else None
        if not (transcript or awaits_its_transcript(latest)):
            raise Refusal("not_found", NO_SUCH_SESSION)
        history = (transcript or Transcript()).history()
        events = history.events
        if not transcript and latest and latest.running and latest.head and latest.head.message:
            events = [{"type": "user_message", "text": latest.head.message}]
        return {
            "session_id": session_id,
            "running": latest is not None and latest.running,
            "approval": self._approvals.pending(session_id, transcript) if transcript else None,
            "events": events,
            "turns": [
                {
                    "message": turn.head.message,
                    "mode": turn.head.mode,
                    "began": rfc3339(turn.head.began),
                    "first_event": history.count_before(turn.head.transcript_size),
                    "ending": turn.ending,
                }
                for turn in recorded
                if turn.head
            ],
        }

    def _read_both(self, session_id: str) -> tuple[list[RecordedTurn], Transcript | None]:
        """The two agree: a turn that has ended is whole in the transcript, and none is missing."""
        while True:
            latest_path = self._record.latest_path(session_id)
            recorded = self._record.turns(session_id)
            transcript = self._transcripts.read(session_id)
            no_turn_began_meanwhile = self._record.latest_path(session_id) == latest_path
            if no_turn_began_meanwhile:
                return recorded, transcript

    def latest_feed(self, session_id: str) -> Feed | None:
        latest = self._record.latest(session_id)
        exists = os.path.exists(self._transcripts.path(session_id)) or awaits_its_transcript(latest)
        with unless_unreadable():
            return self._record.feed_of(latest) if latest and exists else None
        return None


def awaits_its_transcript(latest: RecordedTurn | None) -> bool:
    """Whether a conversation with no transcript exists all the same.

    The engine writes one a moment after session_start, so a first turn can run or fail without it.
    In any other case, somebody has removed the transcript.
    """
    if latest is None or latest.head is None or latest.head.session_id:
        return False
    return latest.ending is None or latest.ending["type"] == "error"


# --- Artifacts ---

CONVERSATION_FOLDER = re.compile(f"{RESULTS}/{UUID}/")
KINDS: dict[str, Literal["image", "markdown", "file"]] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg"), "image"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
}


class Artifacts:
    """Announces the files that one turn changes, by comparing scans of where it may write.

    The first scan is made before the first call that could change a file. The others follow each
    tool result, while the turn goes on.
    """

    def __init__(
        self, workspace: Workspace, settings: Settings, emit: Callable[[Progress], None]
    ) -> None:
        self.announced: dict[str, None] = {}  # an ordered set
        self._workspace = workspace
        self._bounds = settings.bounds
        self._has_no_wall = settings.sandbox == "off"
        self._emit = emit
        self._folders: list[str] = []  # with the conversation's own first
        self._known: dict[str, Version] = {}  # as of the last scan
        self._client_uploads: set[tuple[str, object]] = set()  # each path with its new content
        self._client_deletions: set[str] = set()
        self._first_scan_lock = asyncio.Lock()
        self._has_scanned = False
        self._scanning: asyncio.Task[None] | None = None
        self._scan_due = False
        workspace.watch(self)

    async def begin(self, session_id: str) -> None:
        """A call waits for this, so that its folders are there and its changes are seen."""
        self._folders = self._bounds.folders_of(session_id)
        own, *shared = map(Path, self._folders)
        await asyncio.to_thread(self._workspace.make_folders, own, shared)
        async with self._first_scan_lock:
            if not self._has_scanned:
                if not self._bounds.is_all_writable:
                    await asyncio.to_thread(self._workspace.copy_hard_links, own)
                await self._scan()
                self._has_scanned = True

    def expect(self, path: str, version: Version | None) -> None:
        """A client is making this change, so it is not the turn's to announce."""
        if version:
            self._client_uploads.add((path, version.content))
        else:
            self._client_deletions.add(path)

    def look(self) -> None:
        self._scan_due = True
        if self._has_scanned and (self._scanning is None or self._scanning.done()):
            self._scanning = asyncio.create_task(self._catch_up())

    async def finish(self, *, cut_short: bool) -> None:
        try:
            # In any other case, the scan that followed the last result has seen everything.
            if cut_short or self._client_uploads or self._client_deletions:
                self.look()
            if self._scanning:
                await self._scanning
        finally:
            self._workspace.unwatch(self)
            self._known = {}
            if self._folders:
                await asyncio.to_thread(self._workspace.remove_if_empty, Path(self._folders[0]))

    async def _scan(self) -> None:
        own, *shared = self._folders
        found = await self._workspace.scan(f"{own}/")
        for folder in ["."] if self._has_no_wall else shared:
            prefix = "" if folder == "." else f"{folder}/"
            found |= await self._workspace.scan(prefix, skip=CONVERSATION_FOLDER)
        self._known = found

    async def _catch_up(self) -> None:
        while self._scan_due:
            self._scan_due = False
            before = self._known
            deleted_before_scan = self._client_deletions.copy()
            await self._scan()
            for path in await asyncio.to_thread(differences, before, self._known):
                if path in self._known:
                    self._tell_of_update(path, self._known[path])
                else:
                    self._tell_of_removal(path)
                if path in deleted_before_scan:  # if it goes again, that is the agent's doing
                    self._client_deletions.discard(path)

    def _tell_of_update(self, path: str, version: Version) -> None:
        if (path, version.content) not in self._client_uploads:
            self.announced[path] = None
            kind = KINDS.get(os.path.splitext(path)[1].lower(), "file")
            self._emit(
                {"type": "artifact_update", "path": path, "kind": kind, "size": version.size}
            )

    def _tell_of_removal(self, path: str) -> None:
        self.announced.pop(path, None)
        if path not in self._client_deletions:
            self._emit({"type": "artifact_removed", "path": path})


def differences(before: Mapping[str, Version], now: Mapping[str, Version]) -> list[str]:
    gone = [path for path in before if path not in now]
    changed = [path for path, version in now.items() if version != before.get(path)]
    return sorted(gone) + sorted(changed)


# --- The context ---


class Context:
    """What the model should know as things now stand."""

    def __init__(self, settings: Settings, config: EngineConfig, database: Database | None) -> None:
        self.catalogue = Catalogue(config) if settings.catalogue else None
        self._database = database if settings.catalogue else None
        self._notes = Notes(settings.workspace)

    async def briefings(self, *, is_follow_up: bool) -> dict[Topic, Briefing]:
        asked_at = time.monotonic()
        schema = await self._database.schema() if self._database else Briefing()
        catalogue = Briefing()
        if self.catalogue:
            catalogue = await self.catalogue.briefing(asked_at, thorough=is_follow_up)
        return {"catalogue": catalogue, "schema": schema, "notes": Briefing(self._notes.text())}


# --- The catalogue ---
# It saves each conversation the round trips that would find the files and their columns. The kit's
# program makes it, and gives a stamp for each folder and input. While none moves, it is current.

CATALOGUE_PROGRAM = [sys.executable, "-P", "-X", "utf8", "-W", "ignore", "-m", "catalogue"]
CATALOGUE_SECONDS = 4.8  # the longest that a question waits for it
SETTLE_SECONDS = 4  # after that, a run is on its slow files, and gives way to a newer one
MOST_QUICK_STAMPS = 2000
NOT_LISTED = Briefing(
    "The inputs could not be listed, and may have changed. Use Glob and describe."
)


class Catalogue:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._temp_folders = TempFolders(config)  # they keep the outlines of unchanged files
        self._latest: CatalogueRun | None = None

    async def briefing(self, asked_at: float, *, thorough: bool) -> Briefing:
        run = self._latest or self.refresh()
        await run.settled(by=asked_at + CATALOGUE_SECONDS)
        if run.began < asked_at and not await self._is_current(run, thorough):
            run = self.refresh()
            await run.settled(by=asked_at + CATALOGUE_SECONDS)
        return run.briefing

    async def _is_current(self, run: CatalogueRun, thorough: bool) -> bool:
        """Folders come first, so even a quick look sees every upload and removal."""
        root = str(self._config.workspace)
        stamps = islice(run.stamps.items(), None if thorough else MOST_QUICK_STAMPS)
        for count, (path, stamp) in enumerate(stamps, 1):
            if ctime_of(f"{root}/{path}") != stamp:
                return False
            if count % SCAN_SLICE == 0:
                await asyncio.sleep(0)
        return run.briefing is not NOT_LISTED

    def refresh(self) -> CatalogueRun:
        """Begin a run, unless one is settling."""
        if self._latest is None or self._latest.seconds_to_settle() <= 0:
            self._latest = CatalogueRun(self._start_program(after=self._latest))
        return self._latest

    async def _start_program(self, after: CatalogueRun | None) -> asyncio.subprocess.Process:
        if after:
            await after.stop()
        if not self._temp_folders.intact():
            self._temp_folders.remove()
            self._temp_folders = TempFolders(self._config)
            await self._temp_folders.create()
        return await self._temp_folders.start_reader([*CATALOGUE_PROGRAM, *private_paths()])

    async def close(self) -> None:
        if self._latest:
            await self._latest.stop()
        self._temp_folders.remove()


class CatalogueRun:
    """One run of the program, and the latest that it has said."""

    def __init__(self, starting: Awaitable[asyncio.subprocess.Process]) -> None:
        self.began = time.monotonic()
        self.stamps: dict[str, int] = {}
        self.briefing = NOT_LISTED
        self._task = asyncio.create_task(self._listen(starting))

    def seconds_to_settle(self) -> float:
        return 0 if self._task.done() else self.began + SETTLE_SECONDS - time.monotonic()

    async def settled(self, by: float) -> None:
        if (seconds := min(self.seconds_to_settle(), by - time.monotonic())) > 0:
            await asyncio.wait([self._task], timeout=seconds)

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _listen(self, starting: Awaitable[asyncio.subprocess.Process]) -> None:
        try:
            program = await starting
        except Exception as error:
            return warn("catalogue_failed", repr(error))
        assert program.stdout
        try:
            async for line in program.stdout:
                if not self._take_in(parsed(line)):
                    warn("catalogue_failed", clip(os.fsdecode(line + await program.stdout.read())))
            if status := await program.wait():
                warn("catalogue_failed", f"It exited with status {status}.")
        finally:
            with suppress(ProcessLookupError):
                program.kill()
            await program.communicate()

    def _take_in(self, said: object) -> bool:
        match said:
            case {"stamps": dict(stamps)}:
                self.stamps = stamps
            case {"text": str(text), "entries": dict(entries)}:
                inputs = {path: ctime for path, ctime in self.stamps.items() if path[-1] != "/"}
                self.briefing = Briefing(text, entries, inputs)
            case _:
                return False
        return True


def ctime_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return None


# --- The team's notes ---

NOTES_NAME = "ANALYST.md"
MAX_NOTES_CHARS = 8000
MAX_NOTES_BYTES = 4 * MAX_NOTES_CHARS + 3  # the widest characters, after a BOM
REMINDER_TAG = re.compile(r"<(?=\s*/?\s*system-reminder)", re.IGNORECASE)


class Notes:
    """What a team's words mean, which it keeps at the top of the workspace."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._warned_of = ""

    def text(self) -> str:
        """What to tell the model. Empty if there are none."""
        name = self._name()
        if name is None:
            return ""
        try:
            notes = REMINDER_TAG.sub("&lt;", read_notes(self._root / name))
        except ValueError as cause:
            return self._order_to_read(name, str(cause))
        return notes and f"The team keeps them in {name}. Follow them:\n\n{notes}"

    def _name(self) -> str | None:
        if os.path.lexists(self._root / NOTES_NAME):
            return NOTES_NAME
        with unless_unreadable():
            return notes_in_another_case(self._root, self._root.stat().st_ctime_ns)
        return None

    def _order_to_read(self, name: str, cause: str) -> str:
        order = f"The team keeps them in {name}, which {cause}. Read it before you answer."
        with suppress(OSError):  # so that an edit is news
            order += f" It last changed at {rfc3339(os.stat(self._root / name).st_mtime)}."
        if order != self._warned_of:
            self._warned_of = order
            warn("notes_not_sent", f"{name} {cause}, so the model is only told to read it.")
        return order


@lru_cache(1)
def notes_in_another_case(root: Path, changed_ns: int) -> str | None:
    """A folder of thousands is listed again only when it has changed."""
    names = (name for name in os.listdir(root) if name.lower() == NOTES_NAME.lower())
    return max(names, default=None)


def read_notes(path: Path) -> str:
    """A `ValueError` finishes a sentence that begins with the file's name."""
    too_long = ValueError(f"is over {MAX_NOTES_CHARS:,} characters")
    try:
        with regular_file(str(path)) as descriptor:
            start = os.read(descriptor, MAX_NOTES_BYTES + 1)
    except OSError:
        raise ValueError("is not a regular file that can be read") from None
    if len(start) > MAX_NOTES_BYTES:
        raise too_long
    try:
        notes = start.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValueError("is not in UTF-8") from None
    if len(notes) > MAX_NOTES_CHARS:
        raise too_long
    return notes.strip()


# --- The database ---
# The kit's program has the driver and every guard. It is given the URL on its standard input, and
# a descriptor in place of a path. It cancels its query when that input closes.

DATABASE_PROGRAM = [sys.executable, "-I", str(KIT / "database")]
QUERIES_AT_ONCE = 4
SCHEMA_SECONDS = 5  # for reading it
SCHEMA_WAIT_SECONDS = 1  # the longest that a question waits for that
SCHEMA_HOLDS_SECONDS = 60
SETTING_IS_WRONG = ("driver", "url", "role")  # kinds of problem that stop the start
PLAIN_NAME = re.compile(r"[^./\\\0][^/\\\0]*")
NOT_PLAIN = (
    "save_as must be a plain name, such as rows.parquet, and not that of a link or a folder."
)


class Database:
    def __init__(self, url: str, settings: Settings) -> None:
        self._url = url
        self._seconds = settings.query_seconds
        self._workspace = Workspace(settings.workspace)
        self._places = asyncio.Semaphore(QUERIES_AT_ONCE)
        self._schema = Briefing()
        self._schema_holds_until = 0.0
        self._reading_schema: asyncio.Task[object] | None = None
        self._is_known_to_be_down = False

    def check(self) -> None:
        """At the start. On a thread, since the program that starts us may have an event loop."""
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(asyncio.run, self._read_schema()).result()
        if reply.get("problem") in SETTING_IS_WRONG:
            raise ValueError(f"ANALYST_DATABASE_URL cannot be used. {reply['text']}")

    async def schema(self) -> Briefing:
        is_reading = self._reading_schema and not self._reading_schema.done()
        if not is_reading and time.monotonic() > self._schema_holds_until:
            self._reading_schema = asyncio.create_task(self._read_schema())
        if self._reading_schema and not self._reading_schema.done():
            await asyncio.wait([self._reading_schema], timeout=SCHEMA_WAIT_SECONDS)
        return self._schema

    async def _read_schema(self) -> Any:
        """If it cannot be read, the last one stands, and the next question tries again."""
        reply = await self._ask(None, SCHEMA_SECONDS)
        if "problem" not in reply:
            self._schema = Briefing(reply["text"], reply["entries"])
            self._schema_holds_until = time.monotonic() + SCHEMA_HOLDS_SECONDS
        elif reply["problem"] == "query":
            warn("schema_not_read", reply["text"])
        return reply

    async def run_query(self, session_id: str, sql: str, save_as: str | None) -> str:
        async with self._places:
            if not save_as:
                return await self._query(sql)
            name = composed(save_as).removesuffix(".parquet") + ".parquet"
            try:
                return await self._save(sql, Path(RESULTS, session_id), name)
            except OSError as error:
                raise QueryFailed(f"The rows could not be saved: {error.strerror}.") from None

    async def _save(self, sql: str, folder: Path, name: str) -> str:
        with self._workspace.opened(folder) as parent:
            if not PLAIN_NAME.fullmatch(name) or is_no_regular_file(name, parent):
                raise QueryFailed(NOT_PLAIN)
            with draft_in(parent) as (draft, file):
                os.utime(
                    file.fileno(), (0, time.time() + self._seconds)
                )  # so that no sweep takes it
                text = await self._query(sql, file.fileno())
                os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        return f"{text}\nSaved as {folder / name}"

    async def _query(self, sql: str, output: int | None = None) -> str:
        reply = await self._ask(sql, self._seconds, output)
        if "problem" in reply:
            raise QueryFailed(reply["text"])
        return str(reply["text"])

    async def _ask(self, sql: str | None, seconds: float, output: int | None = None) -> Any:
        request = {"url": self._url, "seconds": seconds, "sql": sql, "output": output}
        try:
            reply = parsed(await exchange_with(DATABASE_PROGRAM, line_of(request), output))
        except OSError:
            reply = None
        reply = reply or {"problem": "query", "text": "The query's process died or did not start."}
        is_down = reply.get("problem") == "unreachable"
        if is_down and not self._is_known_to_be_down:
            warn("database_unreachable", reply["text"])
        self._is_known_to_be_down = is_down
        return reply


async def exchange_with(command: list[str], request: bytes, descriptor: int | None) -> bytes:
    """All that the program says. Its input stays open until then, or until this is cancelled."""
    program = await asyncio.create_subprocess_exec(
        *command,
        env={},
        cwd="/",
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        pass_fds=[descriptor] if descriptor else [],
    )
    assert program.stdin and program.stdout
    try:
        program.stdin.write(request)
        return await program.stdout.read()
    finally:
        program.stdin.close()
        await program.wait()


def is_no_regular_file(name: str, folder: int) -> bool:
    with suppress(FileNotFoundError):
        return not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode)
    return False


# --- The record ---
# Every turn is a file, which all replicas can read. It has up to three names, which are hard links:
#
#   running/<turn id>      while it runs
#   <session id>/<number>  its place in its conversation, from 1
#   keys/<digest of key>   for retries
#
# Its writer holds a lock on it, and the kernel frees that if the writer dies. So a locked file is a
# running turn, and a free one with no ending was interrupted (`missing_ending`).
#
# running/<turn id>.stop asks for a turn to be stopped. Its own server makes that file too as it
# stops the turn, so that a follow-up waits and is not refused.
#
# Whoever gives a turn a key or a place in an existing conversation, or takes one away, holds
# running/<session id or digest>.lock. So a frozen replica holds up no other conversation or key.

HANDOVER_SECONDS = 0.25  # a follow-up can arrive before we notice that its sender hung up
STOPPING_SECONDS = 10  # far longer than a stopped turn takes to put its engine away
ORPHAN_SECONDS = 1.5  # a killed server's engine goes on writing for about 0.6 s
SWEEP_SECONDS = 60
KEY_REUSED = "That Idempotency-Key was sent with other fields. Use a new key."
RECORD_BUSY = "Another replica is holding that conversation or key. Try again shortly."
REHEARSAL = "rehearsal"
# What a volume raises if it has no locks or no hard links.
UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)


class Record:
    """The turns of one workspace's conversations, on every replica."""

    def __init__(self, workspace: Path, key_seconds: float) -> None:
        self._workspace = workspace
        self._key_seconds = key_seconds
        # By turn id, while anybody writes or reads it, so that its readers share one copy.
        self._in_memory: WeakValueDictionary[str, Feed] = WeakValueDictionary()

    def _folder(self) -> Path:
        # Found afresh each time, because the workspace's path may be a link that is moved.
        workspace = sha256_of(os.path.realpath(self._workspace))[:16]
        return config_dir() / "analyst-stream" / workspace

    @asynccontextmanager
    async def locked(
        self, *, session_id: str | None = None, key_digest: str | None = None
    ) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            for name in filter(None, (session_id, key_digest)):
                await held.enter_async_context(
                    lock_file(self._folder() / "running" / f"{name}.lock")
                )
            yield

    def add(self, head: RecordHead) -> RecordWriter:
        writer = RecordWriter(self._folder(), head)
        self._in_memory[head.id] = writer.feed
        return writer

    def latest_path(self, session_id: str) -> Path | None:
        conversation = self._folder() / session_id
        numbers = turn_numbers(conversation)
        return conversation / str(numbers[-1]) if numbers else None

    def latest(self, session_id: str) -> RecordedTurn | None:
        path = self.latest_path(session_id)
        if path is None:
            return None
        if turn := RecordedTurn.read(path):
            return turn
        # If it is running, it has another name to be read by.
        running = (each for each in self.running() if each.session_id == session_id)
        return next(running, RecordedTurn(path))

    async def latest_once_settled(self, session_id: str) -> RecordedTurn | None:
        """A turn that is only putting its engine away does not make its conversation busy."""
        waiting_since = time.monotonic()
        is_out_of_patience = False
        while (latest := self.latest(session_id)) and latest.running:
            if is_out_of_patience:
                return latest
            stopping = latest.head and stop_marker(self._folder(), latest.head).exists()
            patience = STOPPING_SECONDS if stopping else HANDOVER_SECONDS
            # Look once more even then, since a turn that has just ended has no marker either.
            is_out_of_patience = time.monotonic() - waiting_since > patience
            await asyncio.sleep(LOCK_POLL_SECONDS)
        if latest and latest.ending and latest.ending.get("code") == "interrupted":
            since_the_kill = max(0, time.time() - latest.modified)
            await asyncio.sleep(ORPHAN_SECONDS - since_the_kill)
        return latest

    def turns(self, session_id: str) -> list[RecordedTurn]:
        conversation = self._folder() / session_id
        paths = (conversation / str(number) for number in turn_numbers(conversation))
        return list(filter(None, map(RecordedTurn.read, paths)))

    def running(self) -> list[RecordedTurn]:
        turns = map(RecordedTurn.read, files_in(self._folder() / "running"))
        return [turn for turn in turns if turn and turn.running]

    def holder_of(self, key: str) -> RecordedTurn | None:
        """A key that cannot be read is an error, since taking it for free could pay twice."""
        try:
            turn = RecordedTurn.read_or_raise(self._folder() / "keys" / sha256_of(key))
        except FileNotFoundError:
            return None
        return turn if self._holds_its_key(turn) else None

    def _holds_its_key(self, turn: RecordedTurn) -> bool:
        is_recent = time.time() - turn.modified < self._key_seconds
        return turn.running or (turn.may_have_cost and is_recent)

    def feed_of(self, turn: RecordedTurn) -> Feed | None:
        """None if its file is damaged, or has just gone."""
        if turn.head is None:
            return None
        feed = self._in_memory.get(turn.head.id)
        if feed is None or feed.is_broken:
            feed = FileFeed.open(turn.path, turn.head)
        if feed:
            self._in_memory[turn.head.id] = feed
        return feed

    def request_stop(self, head: RecordHead) -> None:
        stop_marker(self._folder(), head).touch()

    @asynccontextmanager
    async def deleting(self, session_id: str) -> AsyncIterator[None]:
        """Under its lock. All that could refuse comes before the block, and the deletion after."""
        folder = self._folder()
        for part in (folder, folder / "keys", folder / session_id):
            if part.exists() and not os.access(part, os.W_OK):
                raise OSError(errno.EROFS, "A folder of the record is read-only")
        turns = await run_in_threadpool(self.turns, session_id)
        heads = [turn.head for turn in turns if turn.head]
        keys = {head.key for head in heads if head.key and (folder / "keys" / head.key).exists()}
        async with AsyncExitStack() as held:
            for key in sorted(keys):
                await held.enter_async_context(self.locked(key_digest=key))
            yield
            for holder in (RecordedTurn.read(folder / "keys" / key) for key in keys):
                if holder and holder.head in heads:  # a later turn may have the key by now
                    holder.path.unlink()
        remove_files(*(folder / "running" / head.id for head in heads))
        with suppress(FileNotFoundError):
            await run_in_threadpool(shutil.rmtree, folder / session_id)

    async def sweep(self) -> None:
        while True:
            with suppress(OSError):  # the next round tries again
                await self.remove_what_is_old()
            await asyncio.sleep(SWEEP_SECONDS)

    async def remove_what_is_old(self) -> None:
        """The keys that have expired, and what killed servers left."""
        await run_in_threadpool(self._remove_leftovers)
        keys = self._folder() / "keys"
        for path in await run_in_threadpool(older_than, self._key_seconds, keys, "*"):
            with suppress(Refusal):
                async with self.locked(key_digest=path.name):
                    turn = await run_in_threadpool(RecordedTurn.read, path)
                    if turn and not self._holds_its_key(turn):
                        remove_files(path)

    def _remove_leftovers(self) -> None:
        for path in older_than(SWEEP_SECONDS, self._folder() / "running", "*"):
            turn = RecordedTurn.read(path.with_suffix(""))
            if turn and turn.running:  # its replica is frozen, and will need it or its stop
                os.utime(path)  # so that its key outlasts a kill
            elif path.suffix != ".lock":
                remove_files(path)
        for path in older_than(SWEEP_SECONDS, self._folder(), f"{REHEARSAL}*"):
            shutil.rmtree(path, ignore_errors=True)

    def rehearse(self, *, with_a_key: bool) -> None:
        """Put a turn on record and take it off again. It raises whatever a real one would."""
        folder = self._folder()
        name = REHEARSAL + new_turn_id()
        key = name if with_a_key else None
        head = RecordHead(name, name, None, "auto", time.time(), 0, key, None)
        try:
            RecordWriter(folder, head).close()
        finally:
            remove_files(folder / "keys" / name, folder / name / "1")
            with suppress(OSError):
                (folder / name).rmdir()

    def is_only_of_other_paths(self) -> bool:
        """Whether there are conversations on record, and none for this workspace's path."""
        ours = self._folder()
        with unless_unreadable():
            return not any(ours.glob("*-*/1")) and any(ours.parent.glob("*/*-*/1"))
        return False


@contextmanager
def refusing_as_disk_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in OUT_OF_DESCRIPTORS:
            raise
        raise Refusal("disk_full", Failure.cannot_store(explained(error)).message) from None


def explained(error: OSError) -> str:
    if error.errno in UNSUPPORTED:
        return f"{error.strerror}: the volume must support flock and hard links"
    return str(error.strerror)


def stop_marker(record_folder: Path, head: RecordHead) -> Path:
    return record_folder / "running" / f"{head.id}.stop"


def turn_numbers(conversation: Path) -> list[int]:
    with unless_unreadable():
        return sorted(int(name) for name in os.listdir(conversation) if name.isdecimal())
    return []


# --- A turn's file ---
# One JSON object a line: its head, a mark once it has a slot, and then its events.

RECORD_FORMAT = 3
ADMITTED = {"type": "admitted"}
LISTEN_SECONDS = 0.1  # between looks for a stop from another replica
FOLLOW_SECONDS = 0.03  # between looks at another replica's turn
FOLLOW_BYTES = 1 << 16  # read at once, so that a long turn holds up no other
BLOCK_BYTES = 4096  # a file takes this much of the disk however short it is
# The mode of a file whose ending did not fit on the disk. Changing a mode needs no room.
ENDING_LOST = 0o400
NEEDS_NEW_KEY = "This ending is kept for its Idempotency-Key, so another try needs a new key."


@dataclass(frozen=True)
class RecordHead:
    """What was asked. The fields' names are stored, so they cannot change."""

    id: str
    session_id: str | None  # None in a new conversation, whose id is in its session_start
    message: str | None
    mode: Mode
    began: float  # when it joined the queue
    transcript_size: int  # before the turn, which places it in the conversation's history
    key: str | None  # its digest
    fingerprint: str | None

    @classmethod
    def of(cls, question: Question, mode: Mode, transcript_size: int) -> RecordHead:
        return cls(
            id=new_turn_id(),
            session_id=question.session_id,
            message=question.message,
            mode=mode,
            began=time.time(),
            transcript_size=transcript_size,
            key=sha256_of(question.key) if question.key else None,
            fingerprint=question.fingerprint() if question.key else None,
        )

    @classmethod
    def parse(cls, line: bytes) -> RecordHead | None:
        match parsed(line):
            case {
                "id": str(turn_id),
                "session_id": str() | None,
                "message": str() | None,
                "mode": "auto" | "approve" | "plan",
                "began": float(),
                "transcript_size": int(),
                "key": str() | None as key,
                "fingerprint": str() | None,
            } as values if f"{turn_id}{key or ''}".isalnum():  # both become names of files
                return cls(**{each.name: values[each.name] for each in fields(cls)})
        return None

    def line(self) -> bytes:
        return line_of({"type": "head", "format": RECORD_FORMAT, **vars(self)})

    def session(self, start: SessionStart | None) -> str | None:
        return start["session_id"] if start else self.session_id

    def with_advice(self, ending: Ending, *, keeps_its_key: bool) -> Ending:
        if ending["type"] == "error" and keeps_its_key and self.key:
            return {**ending, "message": f"{ending['message']} {NEEDS_NEW_KEY}"}
        return ending


class RecordWriter:
    """Puts a turn's events in its file, and in memory for this server's readers."""

    def __init__(self, record_folder: Path, head: RecordHead) -> None:
        self.head = head
        self.feed = Feed(head.id)
        self._record_folder = record_folder
        self._path = record_folder / "running" / head.id
        self._stop_marker = stop_marker(record_folder, head)
        self._place: Path | None = None  # its name in its conversation
        self._unwritten = bytearray(head.line())  # empty unless the disk is full
        self._descriptor = create_file(self._path)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._flush()
            if head.key:
                self._take_key(head.key)
            if head.session_id:
                self._take_place(head.session_id)
        except OSError:
            self.close()
            raise

    def _take_key(self, key_digest: str) -> None:
        name = self._record_folder / "keys" / key_digest
        name.parent.mkdir(exist_ok=True)
        name.unlink(missing_ok=True)  # a turn's that no longer holds it
        os.link(self._path, name)

    def _take_place(self, session_id: str) -> None:
        conversation = self._record_folder / session_id
        conversation.mkdir(exist_ok=True)
        place = conversation / str(max(turn_numbers(conversation), default=0) + 1)
        os.link(self._path, place)
        self._place = place

    def enter_conversation(self, session_id: str) -> bool:
        """Take its place in a new conversation. Nothing awaits between session_start and this."""
        if self._place is None:
            with suppress(OSError):
                self._take_place(session_id)
        return self._place is not None

    def admit(self) -> None:
        """This must be on disk before the model is asked, or a retry after a kill pays again."""
        self._unwritten += line_of(ADMITTED)
        self.feed.admit()
        try:
            self._flush()
        except OSError as error:
            raise Failure.cannot_store(explained(error)) from None

    def append(self, event: Progress) -> None:
        self._write(line_of(event))
        self.feed.append(event)

    def end(self, ending: Ending, *, just_before: Progress | None, if_not_stored: Ending) -> Ending:
        """Gives the ending that the readers get, which is the one that the record will give."""
        has_begun = self.feed.start is not None
        ending = self.head.with_advice(ending, keeps_its_key=has_begun)
        last_lines = (line_of(just_before) if just_before else b"") + line_of(ending)
        if self._write_all_or_none(last_lines):
            if just_before:
                self.feed.append(just_before)
        else:
            with suppress(OSError):
                os.fchmod(self._descriptor, ENDING_LOST)
            if ending.get("code") != "disk_full":
                ending = self.head.with_advice(if_not_stored, keeps_its_key=has_begun)
        self.feed.append(ending)
        return ending

    def _write(self, lines: bytes) -> None:
        """What does not fit is kept for the next write, so the file never has a gap."""
        self._unwritten += lines
        with suppress(OSError):
            self._flush()

    def _write_all_or_none(self, lines: bytes) -> bool:
        size = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        self._write(lines)
        if self._unwritten:
            with suppress(OSError):
                os.ftruncate(self._descriptor, size)
        return not self._unwritten

    def _flush(self) -> None:
        while self._unwritten:
            written = os.write(self._descriptor, self._unwritten)
            del self._unwritten[:written]

    def check_in(self) -> bool:
        """Show that the turn is alive, and say whether any replica has asked for it to stop."""
        with suppress(OSError):
            os.utime(self._path)
        return os.path.exists(self._stop_marker)

    def mark_as_stopping(self) -> None:
        with suppress(OSError):
            self._stop_marker.touch()

    async def trim_previous_turn(self) -> None:
        """Only the latest turn can be read again, so the one before needs only its ending."""
        if self._place and self._place.name != "1":
            previous = self._place.with_name(str(int(self._place.name) - 1))
            with suppress(OSError):
                if previous.stat().st_size > BLOCK_BYTES:
                    await asyncio.to_thread(trim, previous, self._path.with_suffix(".trimmed"))

    def end_anyhow(self, files: list[str]) -> None:
        """For a turn whose `end` was never reached, or failed. Nothing here can raise."""
        if self.feed.ending is None:
            start = self.feed.start
            error = Failure("engine_failed").event(
                self.head.session(start), files if start else None
            )
            self._write(line_of(error))
            self.feed.append(error)

    def close(self) -> None:
        with suppress(OSError):  # a network share can report a lost write only now
            os.close(self._descriptor)
        remove_files(self._path, self._stop_marker)


def trim(path: Path, draft: Path) -> None:
    """It is replaced and not cut, so that its key and its readers keep the whole file."""
    turn = RecordedTurn.read(path)
    if turn and turn.head and turn.ending:
        kept = filter(None, (turn.start, turn.ending))
        with open(create_file(draft), "wb") as file:
            file.write(turn.head.line() + b"".join(map(line_of, kept)))
        os.replace(draft, path)


@dataclass(frozen=True)
class RecordedTurn:
    """A turn's file at one moment, less the events in its middle."""

    path: Path
    running: bool = False
    modified: float = 0.0  # a running turn renews this, so it is when a killed one was killed
    head: RecordHead | None = None  # None if the file is damaged
    admitted: bool = False
    start: SessionStart | None = None
    ending: Ending | None = None  # None while it runs

    @classmethod
    def read(cls, path: Path) -> RecordedTurn | None:
        with unless_unreadable():
            return cls.read_or_raise(path)
        return None

    @classmethod
    def read_or_raise(cls, path: Path) -> RecordedTurn:
        with path.open("rb") as file:
            # Ask before reading. Asked after, a turn that ended in between would seem interrupted.
            running = is_being_written(file.fileno())
            status = os.fstat(file.fileno())
            head = RecordHead.parse(file.readline())
            first_events = (parsed(file.readline()), parsed(file.readline()))
            admitted = ADMITTED in first_events
            start = next(filter(is_start, first_events), None)
            ending = None
            if head and not running:
                last_line = next(lines_backwards(file), b"")
                ending = parsed(last_line) if last_line.endswith(b"\n") else None
                if not is_ending(ending):
                    ending = missing_ending(head, start, status, admitted=admitted)
            return cls(path, running, status.st_mtime, head, admitted, start, ending)

    @property
    def may_have_cost(self) -> bool:
        """With a slot, its question can reach the model before its server hears that it began."""
        was_killed = self.ending is not None and self.ending.get("code") == "interrupted"
        return self.start is not None or (self.admitted and was_killed)

    @property
    def session_id(self) -> str | None:
        return self.head.session(self.start) if self.head else None


class FileFeed(Feed):
    """The events of a finished turn or another replica's, read from its file as readers ask."""

    def __init__(self, head: RecordHead, descriptor: int, position: int) -> None:
        super().__init__(head.id)
        self._head = head
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)  # once no reader and no thread is using it
        self._position = position
        self._partial_line = bytearray()
        self._caught_up = False
        self._one_reader_looks = asyncio.Lock()

    @classmethod
    def open(cls, path: Path, head: RecordHead) -> FileFeed | None:
        with suppress(FileNotFoundError), path.open("rb") as file:
            if RecordHead.parse(file.readline()) == head:
                return cls(head, os.dup(file.fileno()), file.tell())
        return None

    async def _wait_for_more(self) -> None:
        position = self._position
        async with self._one_reader_looks:
            if self.ending or self._position != position:
                return  # another reader has looked meanwhile
            await asyncio.sleep(FOLLOW_SECONDS if self._caught_up else 0)
            try:
                self._take_in(*await run_in_threadpool(self._read_on))
            except OSError as error:
                self._give_up(error)

    def _read_on(self) -> tuple[bytes, bool, os.stat_result]:
        """It changes nothing, since the reader who waits for it may leave."""
        # Ask before reading. Asked after, a turn that ended in between would seem interrupted.
        running = is_being_written(self._descriptor)
        chunk = os.pread(self._descriptor, FOLLOW_BYTES, self._position)
        return chunk, running, os.fstat(self._descriptor)

    def _take_in(self, chunk: bytes, running: bool, status: os.stat_result) -> None:
        self._position += len(chunk)
        self._caught_up = running and len(chunk) < FOLLOW_BYTES
        self._partial_line += chunk
        if b"\n" in chunk:
            *lines, self._partial_line = self._partial_line.split(b"\n")
            for line in lines:
                self._take(parsed(line))
        if not (chunk or running or self.ending):
            self.append(missing_ending(self._head, self.start, status, admitted=self.admitted))

    def _take(self, event: Any) -> None:
        if event == ADMITTED:
            self.admit()
        elif is_start(event) or is_ending(event) or is_in_the_middle(event):  # skip a damaged line
            self.append(event)

    def _give_up(self, error: OSError) -> None:
        """This is not the turn's ending, so a reader who comes back goes on from its last event."""
        self.is_broken = True
        self.ending_id = f"{self._head.id}-{self.count}"
        message = f"The turn's record cannot be read ({error.strerror}). Rejoin it later."
        self.append(Failure("disk_full", message).event(self._head.session(self.start)))


def is_being_written(descriptor: int) -> bool:
    if os.fstat(descriptor).st_size == 0:
        return False  # its writer is about to lock it, and must not wait for us
    try:
        # A shared lock, or two who asked at once would take each other for the writer.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def missing_ending(
    head: RecordHead, start: SessionStart | None, status: os.stat_result, *, admitted: bool
) -> Ending:
    """A killed server writes nothing more, so every reader works out the same ending."""
    if stat.S_IMODE(status.st_mode) == ENDING_LOST:
        ending = Failure.not_stored().event(head.session(start))
        return head.with_advice(ending, keeps_its_key=start is not None)
    ending = Failure("interrupted").event(head.session(start))
    return head.with_advice(ending, keeps_its_key=admitted or start is not None)


def is_start(event: object) -> bool:
    match event:
        case {"type": "session_start", "session_id": str()}:
            return True
    return False


def is_ending(event: object) -> bool:
    match event:
        case {"type": "complete", "reply": str()} | {"type": "error", "code": str()}:
            return True
    return False


def is_in_the_middle(event: object) -> bool:
    """Of any type, since a later release may have written it."""
    match event:
        case {"type": str(kind)}:
            return kind not in ("session_start", "complete", "error")
    return False


def line_of(value: Mapping[str, object]) -> bytes:
    return json.dumps(value).encode() + b"\n"


def parsed(line: bytes | bytearray) -> Any:
    """None for a damaged line."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


# --- The workspace ---

SCAN_SLICE = 500  # entries; scans take turns, so that a large one holds up no other
MAX_NAME_BYTES = 255
MAX_FOLDER_DEPTH = 500  # `rmtree` takes a frame of the stack and a descriptor for each level
CROSSED = "An upload and the deletion of its folder crossed. See what is there, and try again."
FOLDER_BUSY = "Another upload or deletion is holding that folder. Try again shortly."
ABANDONED_SECONDS = 120  # a live upload, on any replica, writes to its draft more often
Visit = Callable[[os.DirEntry[str], str], None]  # given each file, and its path
Check = Callable[["Version | None"], None]  # raises if the file may not be changed


class Version(NamedTuple):
    inode: int
    size: int
    modified: float
    changed_ns: int  # unlike `modified`, no command can set this back

    @classmethod
    def of(cls, status: os.stat_result) -> Version:
        return cls(status.st_ino, status.st_size, status.st_mtime, status.st_ctime_ns)

    @property
    def etag(self) -> str:
        return f'"{self.inode:x}-{self.size:x}-{self.changed_ns:x}"'

    @property
    def last_modified(self) -> int:
        return math.floor(in_calendar(self.modified))

    @property
    def content(self) -> object:
        """The part that stays the same when an upload's draft is renamed."""
        return self.inode, self.size, self.modified


class Workspace:
    """The agent's folder as clients see it: regular files, with no dotted part and no way out."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._watchers: set[Artifacts] = set()
        self._scanner = ThreadPoolExecutor(1)  # more would crowd out the event loop

    def why_missing(self) -> str | None:
        if os.path.isdir(self._root):
            return None
        return f"Working directory does not exist: {self._root}"

    def watch(self, watcher: Artifacts) -> None:
        """Tell it of each change that a client is about to make."""
        self._watchers.add(watcher)

    def unwatch(self, watcher: Artifacts) -> None:
        self._watchers.remove(watcher)

    def locate(self, name: str) -> Path | None:
        """Where `name` really is, relative to the workspace, if clients may have it."""
        try:
            real = Path(os.path.realpath(self._root / self._spelled(name)))
            path = real.relative_to(os.path.realpath(self._root))
        except ValueError:
            return None
        is_hidden = any(part.startswith(".") for part in (*name.split("/"), *path.parts))
        return None if is_hidden else path

    def _spelled(self, name: str) -> str:
        """With each part's accents as the disk has them, or else composed, as people type them."""
        spelled = ""
        for part in re.split("(/)", name):
            if not part.isascii():
                forms = (part, composed(part), unicodedata.normalize("NFD", part))
                on_disk = (each for each in forms if os.path.lexists(self._root / (spelled + each)))
                part = next(on_disk, composed(part))
            spelled += part
        return spelled

    @contextmanager
    def opened(self, subfolder: Path, *, create: bool = False) -> Iterator[int]:
        """A folder, reached through no link: the agent could plant one after `locate` looked."""
        as_folder = os.O_RDONLY | os.O_DIRECTORY
        descriptor = os.open(self._root, as_folder)
        try:
            for part in subfolder.parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(part, dir_fd=descriptor)
                child = os.open(part, as_folder | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(descriptor)
                descriptor = child
            yield descriptor
        finally:
            os.close(descriptor)

    def make_folders(self, own: Path, shared: list[Path]) -> None:
        """Those that can be made. A read-only workspace still answers questions."""
        with suppress(OSError), self.opened(own.parent) as parent:
            if stat.S_ISLNK(os.lstat(own.name, dir_fd=parent).st_mode):
                os.unlink(own.name, dir_fd=parent)
        for folder in (own, *shared):
            with suppress(OSError), self.opened(folder, create=True):
                pass

    def copy_hard_links(self, folder: Path) -> None:
        """No command can make one, but one that is there would let it change an input."""
        is_plain = self.locate(str(folder)) == folder
        for parent, _, names in os.walk(self._root / folder) if is_plain else ():
            for path in (Path(parent, name) for name in names):
                if has_another_name(path):
                    os.replace(shutil.copy2(path, path.with_name(new_draft_name())), path)

    def remove_if_empty(self, folder: Path) -> None:
        with suppress(OSError), self.opened(folder.parent) as parent:
            os.rmdir(folder.name, dir_fd=parent)

    @contextmanager
    def reading(self, name: str) -> Iterator[int]:
        path = self.locate(name)
        if path is None:
            raise Refusal("not_found", NO_SUCH_FILE)
        with ExitStack() as held:
            with refusing("not_found", NO_SUCH_FILE), self.opened(path.parent) as parent:
                descriptor = held.enter_context(regular_file(path.name, parent))
            yield descriptor

    async def upload(
        self, path: Path, chunks: AsyncIterator[bytes], check: Check
    ) -> tuple[Version | None, Version]:
        """Write a draft, and swap it in once it is whole. Gives the old version and the new."""

        def swap() -> tuple[Version | None, Version]:
            old = self._version(path)
            check(old)
            os.replace(draft, path.name, src_dir_fd=draft_folder, dst_dir_fd=parent)
            return old, Version.of(os.stat(path.name, dir_fd=parent))

        self._check_can_hold_a_file(path)
        check(self._version(path))  # early too, to spare the client a long upload
        # Missing folders are made only at the swap, so that a failed upload leaves none.
        nearest = next(each for each in path.parents if (self._root / each).exists())
        with (
            refusing_if_crossed(),
            self.opened(nearest) as draft_folder,
            draft_in(draft_folder) as (draft, file),
        ):
            written = await fill(file, self._mode(path), chunks)
            os.stat(draft, dir_fd=draft_folder)  # if its folder was deleted, make no new one
            self._expect(str(path), written)
            with self.opened(path.parent, create=True) as parent:
                await take_lock(parent, FOLDER_BUSY)  # the check and the swap are one step
                return await run_in_threadpool(swap)

    def _check_can_hold_a_file(self, path: Path) -> None:
        if len(path.parent.parts) > MAX_FOLDER_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"It is over {MAX_FOLDER_DEPTH} folders deep")
        if (self._root / path).is_dir():
            raise OSError(errno.EISDIR, "It is a folder, so add a slash and a file name")
        if any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in path.parts):
            raise OSError(errno.ENAMETOOLONG, f"A name in it is over {MAX_NAME_BYTES} bytes")

    async def remove(self, name: str, recursive: bool, check: Check) -> None:
        def unlink() -> None:
            check(self._version(path))
            if is_folder:
                with refusing_if_crossed():
                    check_depth(self._root / path)
                    shutil.rmtree(path.name, dir_fd=parent)
            else:
                os.unlink(path.name, dir_fd=parent)

        # Only the folder is resolved, so that a link is removed itself and not what it leads to.
        subfolder = self.locate(os.path.dirname(name))
        if not name or subfolder is None or self.locate(name) is None:
            raise Refusal("not_found", NO_SUCH_FILE)
        path = subfolder / os.path.basename(self._spelled(name))
        with self.opened(subfolder) as parent:
            is_folder = stat.S_ISDIR(os.lstat(path.name, dir_fd=parent).st_mode)
            if is_folder and not recursive:
                cure = "To remove it and all that it holds, add ?recursive=true"
                raise Refusal("not_found", f"That is a folder. {cure}")
            if is_folder and path != Path(self._spelled(name)):
                cause = "That folder is reached through a link."
                raise Refusal("not_found", f"{cause} Give its own path.")
            check(self._version(path))
            doomed = await self.scan(f"{path}/") if is_folder else [str(path)]
            for each in doomed:
                self._expect(each, None)
            await take_lock(parent, FOLDER_BUSY)
            await run_in_threadpool(unlink)

    def _version(self, path: Path) -> Version | None:
        try:
            return Version.of(os.stat(self._root / path))
        except FileNotFoundError:
            return None

    def _mode(self, path: Path) -> int | None:
        """The permissions that an upload over that file keeps, which are never its set-id bits."""
        try:
            return os.stat(self._root / path).st_mode & 0o777
        except FileNotFoundError:
            return None

    def _expect(self, path: str, version: Version | None) -> None:
        for watcher in self._watchers:
            watcher.expect(path, version)

    async def sweep(self) -> None:
        """Clear the drafts of uploads whose server was killed."""
        while True:
            with suppress(OSError):  # the next round tries again
                await self._visit("", None, lambda entry, _: remove_if_abandoned(entry))
            await asyncio.sleep(ABANDONED_SECONDS)

    async def scan(self, prefix: str, *, skip: re.Pattern[str] | None = None) -> dict[str, Version]:
        """The files whose paths begin so, less those in folders whose paths match `skip`."""
        found: dict[str, Version] = {}

        def note(entry: os.DirEntry[str], path: str) -> None:
            is_listed = not entry.name.startswith(".") and entry.is_file()
            if is_listed and (not entry.is_symlink() or self.locate(path)):
                found[path] = Version.of(entry.stat())

        await self._visit(prefix, skip, note)
        return found

    async def _visit(self, prefix: str, skip: re.Pattern[str] | None, visit: Visit) -> None:
        walk = self._walk(prefix, skip, visit)
        loop = asyncio.get_running_loop()
        has_more = True
        while has_more:
            steps = await loop.run_in_executor(self._scanner, list, islice(walk, SCAN_SLICE))
            has_more = len(steps) == SCAN_SLICE

    def _walk(self, prefix: str, skip: re.Pattern[str] | None, visit: Visit) -> Iterator[None]:
        """Yields at each entry, so that it can be run in slices."""
        top = self._spelled(prefix[: prefix.rfind("/") + 1])
        is_plain = not top or f"{self.locate(top)}/" == top  # it has no link and no dotted part
        folders = [top] if is_plain else []
        prefix = composed(prefix)
        while folders:
            folder = folders.pop()
            with unless_unreadable(), os.scandir(self._root / folder) as entries:
                for entry in entries:
                    yield
                    path = folder + entry.name
                    if not composed(path).startswith(prefix):
                        continue
                    if not entry.is_dir(follow_symlinks=False):
                        with suppress(OSError):  # files come and go under us
                            visit(entry, path)
                    elif not (entry.name.startswith(".") or (skip and skip.match(f"{path}/"))):
                        folders.append(f"{path}/")


@contextmanager
def refusing_if_crossed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise
        raise Refusal("changed", CROSSED, status=409) from None


@contextmanager
def regular_file(name: str, folder: int | None = None) -> Iterator[int]:
    # Without O_NONBLOCK, opening a named pipe would hang the server.
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
        yield descriptor
    finally:
        os.close(descriptor)


def new_draft_name() -> str:
    return f".upload-{uuid.uuid4().hex}"


@contextmanager
def draft_in(folder: int) -> Iterator[tuple[str, BinaryIO]]:
    """A new file and its name. Unless the block renames it, it is removed."""
    name = new_draft_name()
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            yield name, file
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


async def fill(file: BinaryIO, mode: int | None, chunks: AsyncIterator[bytes]) -> Version:
    if mode is not None:
        with suppress(PermissionError):  # some shares have no modes
            os.fchmod(file.fileno(), mode)
    async for chunk in chunks:
        await run_in_threadpool(file.write, chunk)
        file.flush()
    if file.tell() == 0:
        cure = "Send a file that has content: curl -T FILE URL"
        raise Refusal("invalid", f"The upload is empty. {cure}")
    await run_in_threadpool(os.fsync, file)
    return Version.of(os.fstat(file.fileno()))


def check_depth(top: Path) -> None:
    """Before anything is deleted, so that a refusal loses nothing."""
    level = [str(top)]
    for _ in range(MAX_FOLDER_DEPTH):
        level = [subfolder for folder in level for subfolder in subfolders_of(folder)]
    if level:
        cause = f"That folder is over {MAX_FOLDER_DEPTH} folders deep."
        raise Refusal("invalid", f"{cause} Delete its deeper part first, or ask the agent to.")


def subfolders_of(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise Refusal(
            "invalid", "A path in that folder is too long. Ask the agent to delete it."
        ) from None


def remove_if_abandoned(entry: os.DirEntry[str]) -> None:
    if DRAFT.fullmatch(entry.name) and time.time() - entry.stat().st_mtime > ABANDONED_SECONDS:
        os.unlink(entry.path)


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


# --- Plumbing ---

LOCK_SECONDS = 30
LOCK_POLL_SECONDS = 0.01
YEAR_1 = -62135596800
YEAR_9999 = 253402300799


def files_in(folder: Path) -> list[Path]:
    with unless_unreadable():
        return list(folder.iterdir())
    return []


def older_than(seconds: float, folder: Path, pattern: str) -> list[Path]:
    old = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime > seconds:
                old.append(path)
    return old


def create_file(path: Path) -> int:
    """Its descriptor. Only the server's user may read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def remove_files(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


@asynccontextmanager
async def lock_file(path: Path) -> AsyncIterator[None]:
    """It exists only while it is held, so whoever waited for a removed one begins again."""
    while True:
        with open(create_file(path), "wb") as lock:
            await take_lock(lock.fileno(), RECORD_BUSY)
            if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(lock.fileno())):
                try:
                    yield
                    return
                finally:
                    remove_files(path)


async def take_lock(descriptor: int, if_busy: str) -> None:
    """Against every replica, until the descriptor is closed. Waiting for it takes no thread."""
    give_up_at = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < give_up_at:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await asyncio.sleep(LOCK_POLL_SECONDS)
    raise Refusal("busy", if_busy)


def sha256_of(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def in_calendar(seconds: float) -> float:
    """A file system can hold times that a date cannot."""
    return min(max(seconds, YEAR_1), YEAR_9999)


def rfc3339(seconds: float) -> str:
    moment = datetime.fromtimestamp(in_calendar(seconds), UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


# --- Who gets in ---

PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
OPEN_UP = (
    "To serve others, set ANALYST_TOKEN, "
    "or ANALYST_ALLOW_ANONYMOUS=true behind a gateway of your own."
)


class AccessControl:
    """Refuses a request that `check_access` objects to, on every route but /healthz."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and route_path(scope) != "/healthz"
        refusal = check_access(Request(scope), self._settings) if guarded else None
        respond = refusal.response() if refusal else self._app
        await respond(scope, receive, send)


def check_access(request: Request, settings: Settings) -> Refusal | None:
    # CORS only hides the response from another site. Its POST would still run.
    site = request.headers.get("origin")
    if site is not None and site not in settings.cors_origins and "*" not in settings.cors_origins:
        cause = f"Pages from {site[:200]} may not call this server."
        return Refusal("forbidden", f"{cause} See ANALYST_CORS_ORIGINS.")
    if settings.token:
        return check_token(request, settings.token)
    if settings.local_only and not plainly_local(request):
        return Refusal("forbidden", f"Only direct requests from this machine are served. {OPEN_UP}")
    return None


def check_token(request: Request, token: str) -> Refusal | None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not given.strip():
        cure = "Send the server's ANALYST_TOKEN as a header: Authorization: Bearer TOKEN"
        return Refusal("unauthorized", cure)
    if not hmac.compare_digest(given.strip().encode(), token.encode()):
        return Refusal("unauthorized", "That bearer token is not the server's ANALYST_TOKEN.")
    return None


def plainly_local(request: Request) -> bool:
    if request.scope["http_version"] == "1.0":  # nginx's default, when it adds no header
        return False
    if any(header in request.headers for header in PROXY_HEADERS):
        return False
    try:
        # A web page can point its own DNS name at this machine, and its peer is then local.
        host = urlsplit("//" + request.headers.get("host", "")).hostname
    except ValueError:
        return False
    return is_loopback(host) and request.client is not None and is_loopback(request.client.host)


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


# --- Connections ---

STALL_SECONDS = 15  # for a stream that is not read
SILENCE_SECONDS = 30  # for any other wait on a client
CROWDED_SECONDS = 1  # for any wait, while descriptors are running out
LINGER_SECONDS = 5
WATCH_SECONDS = 0.25
SEND_ENDINGS_SECONDS = 0.5  # at shutdown, before the connections are cut


class RequestBodies:
    """Tells `Connections` of each wait for a body, and reads on after refusing one.

    Closing a socket that has unread bytes resets it, and a client that sends all before it reads
    would never see the refusal.
    """

    def __init__(self, app: ASGIApp, connections: Connections) -> None:
        self._app = app
        self._connections = connections

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body_unread = scope["type"] == "http" and has_body(Headers(scope=scope))
        if not body_unread:
            return await self._app(scope, receive, send)
        refused = False

        async def receive_noting_the_end() -> Message:
            nonlocal body_unread
            if not body_unread:
                return await receive()
            with self._connections.waiting_for_body(scope):
                message = await receive()
            body_unread = message.get("more_body", False)
            return message

        async def discard_body() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while body_unread:
                        await receive_noting_the_end()

        async def send_and_linger(message: Message) -> None:
            nonlocal refused
            if body_unread and message.get("status", 0) >= 400:
                refused = True
                await send({**message, "headers": [*message["headers"], (b"connection", b"close")]})
            elif refused and not message.get("more_body"):
                await send({**message, "more_body": True})
                await discard_body()
                await send({"type": "http.response.body"})
            else:
                await send(message)

        await self._app(scope, receive_noting_the_end, send_and_linger)


def has_body(headers: Headers) -> bool:
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"


class Wait(NamedTuple):
    """The server is waiting for a client. The same value twice means that nothing has moved."""

    connection: Any
    progress: object
    limit_seconds: float


class Connections:
    """Hangs up on clients that stall. ASGI has no way to, so this uses uvicorn's connections."""

    def __init__(self) -> None:
        self._body_waits: dict[int, float] = {}  # when each began, by the id of its request's scope

    @contextmanager
    def waiting_for_body(self, scope: Scope) -> Iterator[None]:
        self._body_waits[id(scope)] = time.monotonic()
        try:
            yield
        finally:
            self._body_waits.pop(id(scope), None)

    async def watch(self, server: uvicorn.Server) -> None:
        first_seen: dict[Wait, float] = {}
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            now = time.monotonic()
            crowded = short_of_descriptors()
            waits = filter(None, map(self._wait_on, server.server_state.connections))
            first_seen = {wait: first_seen.get(wait, now) for wait in waits}
            for wait, since in first_seen.items():
                if now - since > (CROWDED_SECONDS if crowded else wait.limit_seconds):
                    wait.connection.transport.abort()

    def _wait_on(self, connection: Any) -> Wait | None:
        """None while it is the client who waits."""
        requests = requests_on(connection)
        scopes = [request.scope for request in requests if not request.response_complete]
        if not scopes:  # it has yet to ask, or to read the end of its response
            progress = (*requests, unsent_bytes(connection.transport))
            return Wait(connection, progress, SILENCE_SECONDS)
        if connection.transport.get_write_buffer_size():
            is_download = route_path(scopes[0]).startswith("/files/")
            limit = SILENCE_SECONDS if is_download else STALL_SECONDS
            return Wait(connection, unsent_bytes(connection.transport), limit)
        if since := self._body_waits.get(id(scopes[0])):
            return Wait(connection, since, 2 * SILENCE_SECONDS)  # `body_chunks` sends a 408 first
        return None


def running_uvicorn() -> uvicorn.Server | None:
    """An app is not told of its server, but on the main thread uvicorn's handles the signals."""
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    on_main_thread = threading.current_thread() is threading.main_thread()
    return owner if isinstance(owner, uvicorn.Server) and on_main_thread else None


def requests_on(connection: Any) -> list[Any]:
    """HTTP/1 keeps its latest request, and HTTP/2 all that are open."""
    if latest := getattr(connection, "cycle", None):
        return [latest]
    return list(getattr(connection, "cycles", {}).values())


def unsent_bytes(transport: asyncio.WriteTransport) -> int:
    """The kernel's too. It holds megabytes, so a slow reader takes minutes to move our buffer."""
    in_kernel = 0
    if socket := transport.get_extra_info("socket"):
        with suppress(OSError, ValueError):
            (in_kernel,) = struct.unpack("i", fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4)))
    return transport.get_write_buffer_size() + in_kernel


def short_of_descriptors() -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        return limit != resource.RLIM_INFINITY and len(os.listdir("/dev/fd")) > 0.75 * limit
    except OSError:
        return True


# --- The log ---

SDK_NAME = "claude_agent_sdk"
# For each kind of line but a turn's.
LOG_LIMIT_LINES = 20
LOG_LIMIT_SECONDS = 10
SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|HEADERS")
SHORTEST_SECRET = 8  # blotting out a value such as "1" would garble every line
READ_ONLY = (
    "{} cannot be written, so uploads fail and the agent can save nothing. "
    "Give it to uid {}, or mount it for writing."
)
ELSEWHERE = (
    "CLAUDE_CONFIG_DIR has conversations of a workspace at another path, and none for {}. "
    "If this one was moved or restored, put it back at the path that it had, which the folders in "
    "CLAUDE_CONFIG_DIR/projects spell with dashes."
)


class JsonLines(logging.Formatter):
    """One JSON object a line, with the environment's secrets and those given blotted out."""

    def __init__(self, *given: str | None) -> None:
        named = (value for name, value in os.environ.items() if SECRET_NAME.search(name))
        secrets = filter(None, (*named, *given))
        self._secrets = [each.strip() for each in secrets if len(each) >= SHORTEST_SECRET]

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": rfc3339(record.created), "level": record.levelname.lower()}
        if hasattr(record, "fields"):
            line |= {"event": record.msg, **record.fields}
        else:
            line["event"] = "asyncio" if record.name == "asyncio" else "sdk"
            line["detail"] = record.getMessage()
        # The SDK logs its own error when it writes to an engine that has died. That is no bug.
        if record.exc_info and not type(record.exc_info[1]).__module__.startswith(SDK_NAME):
            line["traceback"] = self.formatException(record.exc_info)
        for name in ("detail", "traceback"):
            if line.get(name):
                line[name] = self._without_secrets(line[name])
        return json.dumps(line)

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return re.sub(r"(?<=://)[^/@\s]+@", "[secret]@", text)  # a URL's user and password


class LogLimit(logging.Filter):
    """Lets through every turn's line, but few others: an error can repeat without end."""

    def __init__(self) -> None:
        self._period = 0
        self._counts: Counter[object] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        period = int(record.created // LOG_LIMIT_SECONDS)
        if period != self._period:
            self._period = period
            self._counts.clear()
        kind = record.msg if hasattr(record, "fields") else record.name
        self._counts[kind] += 1
        return kind == "turn" or self._counts[kind] <= LOG_LIMIT_LINES


def start_logging(*secrets: str | None) -> None:
    """Only our own logger, since the others belong to whichever program this is a part of."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(*secrets))
    handler.addFilter(LogLimit())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def warn_of_likely_mistakes(settings: Settings, scheduler: Scheduler) -> None:
    # Only a warning, because Kubernetes adds variables that are named after a service.
    known = {variable_for(each.name) for each in fields(Settings)}
    known |= {f"{variable_for(name)}_FILE" for name in SECRET_SETTINGS}
    for name in sorted(os.environ):
        if name.startswith("ANALYST_") and name not in known:
            warn("unknown_setting", f"{name} is ignored. docs/deploy.md lists the settings.")
    if os.environ.get("ANTHROPIC_MODEL") and "ANALYST_MODEL" not in os.environ:
        cure = f"The model is {settings.model}. Choose another with ANALYST_MODEL."
        warn("unknown_setting", f"ANTHROPIC_MODEL is ignored. {cure}")
    # Only a warning, because a volume can be mounted late.
    if missing := scheduler.workspace.why_missing():
        warn("workspace_missing", f"{missing}. {MAKE_WORKSPACE}")
    elif not os.access(settings.workspace, os.W_OK):
        warn("workspace_read_only", READ_ONLY.format(settings.workspace, os.getuid()))
    for folder in (RESULTS, *settings.writable):
        if folder != "." and scheduler.workspace.locate(folder) != Path(folder):
            warn("writable_link", f"The agent cannot write in {folder}, since a link leads there.")
    if scheduler.record.is_only_of_other_paths():
        warn("conversations_elsewhere", ELSEWHERE.format(os.path.realpath(settings.workspace)))


# --- The application ---


def shut_down_on_signals(scheduler: Scheduler, server: uvicorn.Server) -> None:
    """Uvicorn ends the lifespan only after the requests, which is too late to end the turns."""
    loop = asyncio.get_running_loop()
    graces: dict[int, float] = {
        signal.SIGTERM: scheduler.settings.shutdown_seconds,
        signal.SIGINT: 0,
    }
    uvicorn_handlers = {number: signal.getsignal(number) for number in graces}

    async def shut_down(grace: float) -> None:
        uploads_grace = asyncio.sleep(grace)
        await asyncio.gather(scheduler.shut_down(grace), uploads_grace)
        await asyncio.sleep(SEND_ENDINGS_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    def handle(number: int, stack: FrameType | None) -> None:
        asyncio.run_coroutine_threadsafe(shut_down(graces[number]), loop)
        uvicorn_handler = uvicorn_handlers.get(number)
        if callable(uvicorn_handler):
            uvicorn_handler(number, stack)
        uvicorn_handlers.clear()  # told twice, it would exit with the engines still running

    for number in graces:
        signal.signal(number, handle)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def choose_wall(settings: Settings) -> Wall | None:
    if settings.sandbox == "off":
        return None
    if way := way_round_the_wall(settings.workspace):
        cure = "Move one of the two. A relative PYTHONPATH, such as lib, reaches commands only."
        raise ValueError(f"{way}, so what a command writes could run with no wall. {cure}")
    names = WALLS if settings.sandbox in ("auto", "on") else [settings.sandbox]
    try:
        return Wall.first_that_stands(names, settings.bounds)
    except NoWall as reason:
        cause = f"ANALYST_SANDBOX is {settings.sandbox}, but {reason}."
        cure = "To let commands do all that the server can, set ANALYST_SANDBOX=off."
        raise ValueError(f"{cause} {cure}") from None


def engine_config(settings: Settings, database: Database | None) -> EngineConfig:
    return EngineConfig(
        bounds=settings.bounds,
        model=settings.model,
        tools=settings.tools,
        system_prompt=settings.system_prompt,
        max_steps=settings.max_steps,
        max_budget_usd=settings.max_budget_usd,
        wall=choose_wall(settings),
        api_key=secret_for("ANTHROPIC_API_KEY", os.environ),
        run_query=database.run_query if database else None,
    )


def make_parts(settings: Settings, config: EngineConfig, database: Database | None) -> Parts:
    most_engines = settings.max_concurrency + settings.warm_engines
    pool = Pool(config, settings.warm_engines, most_engines, settings.idle_seconds)
    context = Context(settings, config, database)
    scheduler = Scheduler(settings, pool, context)
    conversations = Conversations(scheduler.record, pool.transcripts, pool.approvals)
    return Parts(settings, scheduler, conversations, context.catalogue, scheduler.workspace)


@asynccontextmanager
async def serving(parts: Parts, connections: Connections) -> AsyncIterator[None]:
    scheduler = parts.scheduler
    # On a signal, sse-starlette would cut every stream before its ending.
    AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
    # Without this, each full collection walks all that was imported, and stalls streams for 70 ms.
    gc.freeze()
    chores = [parts.workspace.sweep(), scheduler.record.sweep()]
    if server := running_uvicorn():
        shut_down_on_signals(scheduler, server)
        chores.append(connections.watch(server))
    async with scheduler.pool.running():
        tasks = [asyncio.create_task(chore) for chore in chores]
        if parts.catalogue and not parts.workspace.why_missing():
            parts.catalogue.refresh()
        yield
        # The server has waited for its requests, but a detached turn has none.
        await scheduler.shut_down(scheduler.settings.shutdown_seconds)
        for task in tasks:
            task.cancel()
        if parts.catalogue:
            await parts.catalogue.close()


def create_app(settings: Settings) -> Starlette:
    """A bad setting, or a machine on which no wall stands, is a `ValueError`."""
    lacking = [name for name in SECRET_SETTINGS if getattr(settings, name) is None]
    settings = replace(settings, **secrets_in_files(lacking, os.environ))
    database = Database(settings.database_url, settings) if settings.database_url else None
    config = engine_config(settings, database)
    start_logging(settings.token, settings.database_url, config.api_key)
    if database:
        database.check()
    connections = Connections()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        try:
            async with serving(app.state.parts, connections):
                yield
        finally:
            app.state.parts = make_parts(settings, config, database)  # for a second start

    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.cors_origins,
        allow_methods=["GET", "HEAD", "POST", "PUT", "DELETE"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "ETag"],
    )
    # Starlette treats `Exception` apart: it responds, and then raises it again for the server.
    refused = (Refusal, HTTPException, ClientDisconnect, OSError, Exception)
    app = Starlette(
        routes=routes(),
        middleware=[
            Middleware(RequestBodies, connections),
            cors,
            Middleware(AccessControl, settings),
        ],
        exception_handlers=dict.fromkeys(refused, refuse),
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False  # curl shows a redirect as an empty response
    app.state.parts = make_parts(settings, config, database)
    warn_of_likely_mistakes(settings, app.state.parts.scheduler)
    return app


def standalone_app(environ: Mapping[str, str], host: str = "127.0.0.1") -> Starlette:
    """For a process that is ours alone. It exits with one line if a setting is bad."""
    try:
        settings = Settings.read(environ)
        if settings.local_only and not is_loopback(host):
            danger = "anyone who can reach it could run commands here"
            raise ValueError(f"Refusing to listen on {host}: {danger}. {OPEN_UP}")
        app = create_app(settings)
    except ValueError as error:
        sys.exit(str(error))
    for library in map(logging.getLogger, (SDK_NAME, "asyncio")):
        library.handlers = log.handlers
        library.propagate = False
        library.setLevel(logging.WARNING)
    return app


app: Starlette


def __getattr__(name: str) -> Starlette:
    """`uvicorn service:app` gets its application here, so that an import reads no settings."""
    if name != "app":
        raise AttributeError(name)
    global app
    app = standalone_app(os.environ)
    return app


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="analyst-stream",
        description="Serve a data analyst that streams its work as server-sent events.",
        epilog="Other settings are ANALYST_* environment variables: see docs/deploy.md.",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="port to listen on (default: %(default)s)")
    add(
        "--workspace",
        metavar="DIR",
        help="the agent's folder (default: ANALYST_WORKSPACE, or workspace)",
    )
    add("--version", action="version", version=f"%(prog)s {__version__}")
    flags = parser.parse_args()
    if not 0 <= flags.port <= 65535:
        parser.error("--port must be between 0 and 65535")
    return flags


def main() -> None:
    flags = parse_flags()
    variables = dict(os.environ)
    if flags.workspace is not None:
        variables["ANALYST_WORKSPACE"] = flags.workspace
    # One worker whatever WEB_CONCURRENCY says, since slots and engines belong to a process.
    uvicorn.run(standalone_app(variables, flags.host), host=flags.host, port=flags.port, workers=1)


if __name__ == "__main__":
    main()
