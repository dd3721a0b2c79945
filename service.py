"""A data analyst behind POST /chat, streaming its work as server-sent events: the HTTP side.

docs/development.md has its glossary. First what a client or an operator meets:

The routes                every route, and the `Components` that their handlers work with
Settings                  the ANALYST_* variables
Refusals                  requests that are turned away before any turn, and every HTTP status
POST /chat                where a question comes in, and how the response is chosen
Reading a request         the fields of a question, and a body's limits
/sessions, /files, GET / and /healthz

Then a turn:

Letting a turn begin      `Scheduler`: idempotency keys, one turn to a conversation, and the queue
Running a turn            `RunningTurn`, from its slot to its one ending
Problems                  what would fail any turn just now, such as a full disk
A turn's feed             the events in memory, which its readers stream
Conversations             turns and transcripts, read back
Artifacts                 which files a turn has changed
The context               what the model is told after a question
The catalogue             the part of the context that lists the workspace's files
The team's notes          ANALYST.md
The database              the Query tool's calls and the schema
The database helper       the kit's process that runs all queries, those of scripts too

Last, the machinery:

The record                every turn on disk: finding one, keys, and the locks between replicas
A turn's file             writing it, reading it and following it
The workspace             from a client's name to a safe path
Scanning the workspace    listings, and the sweep of abandoned uploads
Uploads and deletions     the changes that clients make
Plumbing                  files, locks and times
Who gets in               the token, origins and local callers
Connections               clients that stall
The log                   one JSON object a line
The application           the start and the shutdown

Blocking work goes to two thread pools, so that no number of requests can hold up a turn. Routes use
`run_in_threadpool`. Turns, and the look-up before a turn, use `asyncio.to_thread`. Scans of the
workspace share one more thread. The few small reads and writes before a question are made on the
event loop, since a trip to a thread takes longer than they do.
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
import socket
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
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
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

# Everything that this module uses of translator.py.
from translator import (
    BRIEF,
    KIT,
    OUT_OF_DESCRIPTORS,
    RESULTS,
    TOOL_RULES,
    ApprovalAnswer,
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
    Pool,
    Progress,
    QueryFailed,
    Sandbox,
    SessionStart,
    StartOptions,
    Summary,
    TempFolders,
    Topic,
    Transcript,
    Transcripts,
    Translation,
    check_writable,
    clip,
    config_dir,
    delete_transcript,
    folder_identity,
    lines_backwards,
    log,
    log_bug,
    opened_descriptor,
    private_paths,
    remove_traces,
    status_or_none,
    unless_unreadable,
    variables_named,
    warn,
)

__all__ = ["Settings", "__version__", "app", "create_app", "main"]
__version__ = "0.6.0"

# --- The routes ---
# A handler reads the request, calls one of the components, and shapes the response. To refuse, it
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


class Components:
    """The long-lived parts of one server, which its handlers and its turns work with."""

    def __init__(
        self, settings: Settings, workspace: Workspace, pool: Pool, context: Context
    ) -> None:
        self.settings = settings
        self.workspace = workspace
        self.pool = pool
        self.context = context
        self.scanner = Scanner(workspace)
        self.edits = ClientEdits(workspace, self.scanner)
        self.record = Record(settings.workspace, settings.key_seconds)
        self.problems = Problems(workspace, self.record, pool)
        self.conversations = Conversations(self.record, pool.transcripts, pool.approvals)
        self.scheduler = Scheduler(self)


def components_of(request: Request) -> Components:
    components: Components = request.app.state.components
    return components


# --- Settings ---
# A new setting is a field of `Settings`, with one of these parsers, and a row in docs/deploy.md.
# If an engine needs it, `engine_config` copies it to translator.py's `EngineConfig`.

SANDBOX_CHOICES = ("auto", "on", "bubblewrap", "landlock", "seatbelt", "off")
SECRET_SETTINGS = ("token", "database_url")  # each can be given in a file
BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
# A parser's ValueError finishes a sentence that begins with the setting's name.
Parser = Callable[[str], object]


def numeric(kind: Callable[[str], float], *, zero: bool = False) -> Parser:
    """Return a parser for a finite number above 0, or also for 0 if `zero` is set."""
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
    """Return a parser that looks its text up in `choices`, in any letter case."""

    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}")
        return choices[text.lower()]

    return parse


def several(parse: Parser) -> Parser:
    """Return a parser for a list of values, separated by commas or spaces."""
    return lambda text: tuple(parse(item) for item in text.replace(",", " ").split())


def parse_text(text: str) -> str:
    if not text:
        raise ValueError("is empty: give it a value, or unset it")
    return text


def parse_origin(text: str) -> str:
    """Return a CORS origin as a browser writes it: in lower case, with no slash or default port."""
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
    """Declare a field of `Settings` that holds paths, separated by colons."""

    def parse_each(text: str) -> object:
        return tuple(parse(item.strip()) for item in text.split(":") if item.strip())

    return setting((), parse_each, separator=":")


def setting(default: object, parse: Parser, *, secret: bool = False, separator: str = ",") -> Any:
    """Declare a field of `Settings`, with its default and the parser of its variable."""
    return field(default=default, repr=not secret, metadata={"parse": parse, "join": separator})


def variable_for(setting_name: str) -> str:
    return f"ANALYST_{setting_name.upper()}"


def as_variable_text(value: object, separator: str) -> str:
    """Return a setting's value as it would be written in an environment variable."""
    if isinstance(value, tuple | list | set | frozenset):
        return separator.join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


@dataclass(frozen=True)
class Settings:
    """The server's settings, each from ANALYST_<FIELD>. A bad value raises `ValueError`."""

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
    shutdown_seconds: float = setting(5, numeric(float, zero=True))
    max_upload_bytes: int = setting(1 << 30, numeric(int))
    idle_seconds: float = setting(600, numeric(float, zero=True))
    key_seconds: float = setting(300, numeric(float, zero=True))
    catalogue: bool = setting(True, one_of(BOOLEANS))
    writable: tuple[str, ...] = paths(parse_subfolder)
    readable: tuple[Path, ...] = paths(parse_folder)
    database_url: str | None = setting(None, parse_database_url, secret=True)
    query_seconds: float = setting(120, numeric(float))

    def __post_init__(self) -> None:
        """Check and convert each value with its variable's parser.

        A value that is given in code therefore obeys the same rules as one from the environment.
        """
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
    """Return those of the named settings for which a variable ANALYST_<NAME>_FILE is set."""
    secrets = {name: secret_for(variable_for(name), environ) for name in names}
    if secrets.get("token") == "":
        raise ValueError("ANALYST_TOKEN_FILE gives an empty token. Give it a value, or unset it.")
    return {name: secret for name, secret in secrets.items() if secret is not None}


def secret_for(variable: str, environ: Mapping[str, str]) -> str | None:
    """Return the secret in the file that `<variable>_FILE` names, or None if that is unset.

    If the file is empty, the variable itself counts. If the two differ, raise `ValueError`.
    """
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
# A `Refusal` turns a request away before it becomes a turn. It has a status, and is not logged.
# A `Failure` ends a turn. It becomes an `error` event and a line in the log, and if the response is
# not a stream, `status_of` gives it a status.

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
WORKSPACE_FULL = "The workspace's disk is full. Delete some files, then try again."
# The errors that mean that the client's path is to blame.
BAD_PATH = {
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO,
    errno.EINVAL, errno.EILSEQ,
}  # fmt: skip
NOT_ALLOWED = {errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY}  # the last is a mount point
NO_ROOM = {errno.ENOSPC, errno.EDQUOT}


class Refusal(Exception):
    """A request that is turned away with an HTTP status, before any turn or stream."""

    def __init__(self, code: str, message: str, status: int = 0) -> None:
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


@contextmanager
def refusing(errors: set[int], code: str, message: str, status: int = 0) -> Iterator[None]:
    """Turn an `OSError` with one of those numbers into a `Refusal`, whose message may name it."""
    try:
        yield
    except OSError as error:
        if error.errno not in errors:
            raise
        raise Refusal(code, message.format(cause=cause_of(error)), status) from None


def status_of(ending: Ending, *, has_begun: bool) -> int:
    """Return the HTTP status for a turn's ending, when the response is not a stream."""
    if ending["type"] == "complete":
        return 200
    if has_begun or ending["code"] in ("stopped", "interrupted"):
        return 424  # never a 5xx, on which proxies and `curl --retry` would pay for it again
    if ending["code"] in ("stale_approval", "bad_schema"):  # the request is to blame
        return STATUSES[ending["code"]]
    return 503  # it cost nothing, so a retry is welcome


async def refuse(request: Request, error: Exception) -> Response:
    """Return the error response for an exception that a route raised."""
    about_files = route_path(request.scope).startswith("/files")
    match error:
        case Refusal():
            return error.response()
        case ClientDisconnect():
            return Refusal("invalid", "The body was cut short.").response()
        case HTTPException(status_code=405, headers={"Allow": allowed}):
            cure = TO_UPLOAD if about_files else "GET / shows how to use it."
            refusal = Refusal("bad_method", f"This route takes {allowed}. {cure}")
            return refusal.with_header("Allow", allowed).response()
        case OSError() if error.errno in OUT_OF_DESCRIPTORS:
            return Refusal("busy", TOO_MANY_OPEN).response()
        case OSError() if about_files and error.errno in NOT_ALLOWED:
            cause = f"The server may not do that to this file: {error.strerror}."
            return Refusal("forbidden", cause).response()
        case OSError() if about_files and error.errno in NO_ROOM:
            return Refusal("disk_full", WORKSPACE_FULL).response()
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
    """Begin a turn, and respond with its events or its ending."""
    body = b"".join([chunk async for chunk in body_chunks(request, MAX_BODY_BYTES, UPLOAD_INSTEAD)])
    question = Question.parse(body, request.headers.get("idempotency-key"))
    scheduler = components_of(request).scheduler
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
    """Wait until the turn is far enough along, and return the response that was asked for.

    Nothing is sent while the turn is queued, so that a failure can still get an HTTP status.
    """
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


async def unless_hung_up(responding: Awaitable[Response], receive: Receive) -> Response | None:
    """Wait for the response and return it, or return None if the client hangs up first."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    response = asyncio.ensure_future(responding)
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
    """The checked body of POST /chat, with its Idempotency-Key."""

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
        """Return the schema and the lowered budget, if any, that need an engine of their own."""
        lowers_the_budget = self.max_budget_usd != settings.max_budget_usd
        budget = self.max_budget_usd if lowers_the_budget else None
        return StartOptions(self.output_schema, budget)

    def fingerprint(self) -> str:
        """Return a digest of what was asked, which is the same for a request and its retry."""
        asked = vars(replace(self, stream=True, detach=False))
        # The digest is stored, so a field that a later release adds must not change it.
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
    """Return the body's fields in their normal form, or refuse an unknown or a bad one."""
    for name in body:
        if name not in FIELDS:
            known = ", ".join(FIELDS)
            raise Refusal("invalid", f"Unknown field {name[:80]!r}. The fields are {known}.")
    values = {}
    for name, (normalize, rule) in FIELDS.items():
        if body.get(name) is not None:
            values[name] = normalize(body[name])
            if values[name] is None:
                raise Refusal("invalid", f"{name} must be {rule}")
    return values


def as_message(value: object) -> str | None:
    """Return the value if it is a string with a visible character, and otherwise None."""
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
    """Return the value as a schema for the engine, or None if it is too large or no object's."""
    try:
        compact = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        schema = schema_for_engine(value)
        fits = len(compact.encode()) <= MAX_SCHEMA_BYTES
        fits_escaped = len(json.dumps(schema)) <= MAX_ARGUMENT_BYTES
        return schema if fits and fits_escaped and schema["type"] == "object" else None
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        return None


def schema_for_engine(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the schema with no `$schema`, and with a `$ref` at its top filled in."""
    schema = schema.copy()
    schema.pop("$schema", None)  # the engine knows one draft, and refuses the name of any other
    if "type" in schema:
        return schema
    # Libraries write a named or recursive model as a `$ref`. The engine needs an object on top.
    _, section, name = schema.pop("$ref").split("/")
    top: dict[str, Any] = schema[section][name]
    return top | schema


class FieldRule(NamedTuple):
    normalize: Callable[[Any], Any]  # returns None for a value that breaks the rule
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
    """Return the request's path, without the prefix that --root-path adds."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def query_count(request: Request, name: str, default: int, most: int) -> int:
    """Return a query parameter as a whole number, or refuse one that is not from 0 to `most`."""
    text = request.query_params.get(name, str(default)).strip()
    if not (re.fullmatch("[0-9]{1,12}", text) and int(text) <= most):
        raise Refusal("invalid", f"{name} must be a whole number from 0 to {most}.")
    return int(text)


async def body_chunks(request: Request, limit: int, cure: str) -> AsyncIterator[bytes]:
    """Yield the request's body, and refuse one that passes `limit` bytes or falls silent."""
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
    conversations = components_of(request).conversations
    page = await run_in_threadpool(conversations.page, limit, offset) if limit else []
    return json_response({"sessions": page})


class Session(HTTPEndpoint):
    async def get(self, request: Request) -> Response:
        components = components_of(request)
        session_id = session_of(request)
        body = await run_in_threadpool(components.conversations.read, session_id)
        body["files"] = sorted(await components.scanner.scan(f"{RESULTS}/{session_id}/"))
        return await run_in_threadpool(json_response, body)

    async def delete(self, request: Request) -> Response:
        await components_of(request).scheduler.delete(session_of(request))
        return Response(status_code=204)


async def rejoin(request: Request) -> Response:
    """Stream a conversation's latest turn, from its start or from after Last-Event-ID."""
    conversations = components_of(request).conversations
    feed = await run_in_threadpool(conversations.latest_feed, session_of(request))
    if feed is None:
        cause = "No turn of that conversation is on record."
        raise Refusal("not_found", f"{cause} GET /sessions lists what is stored.")
    last_id = request.headers.get("last-event-id", "")
    if last_id == feed.ending_id:
        return Response(status_code=204)  # only on this does an EventSource stop reconnecting
    return event_stream(feed.read(feed.frames_up_to(last_id), ids=True))


async def stop_turn(request: Request) -> Response:
    """Stop a conversation's running turn, and respond with its ending."""
    feed = await components_of(request).scheduler.stop_latest(session_of(request))

    async def wait_for_ending() -> Response:
        with suppress(TimeoutError):
            return json_response(await asyncio.wait_for(feed.ended(), STOPPING_SECONDS))
        raise Refusal("busy", STOP_STANDS)

    return await unless_hung_up(wait_for_ending(), request.receive) or NOBODY_LISTENS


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


async def list_files(request: Request) -> Response:
    def listing(found: dict[str, Version]) -> Response:
        files = [
            {"path": path, "size": version.size, "modified": rfc3339(version.modified)}
            for path, version in sorted(found.items())
        ]
        return json_response({"files": files})

    found = await components_with_workspace(request).scanner.scan(
        request.query_params.get("prefix", "")
    )
    return await run_in_threadpool(listing, found)


class WorkspaceFile(HTTPEndpoint):
    async def get(self, request: Request) -> ASGIApp:
        workspace = components_with_workspace(request).workspace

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
        components = components_with_workspace(request)
        name = file_name(request)
        check_body_is_the_file(request.headers, name)
        if not name or name.endswith("/"):
            cure = "Add a file name: PUT /files/data.csv"
            raise Refusal("invalid", f"The path names a folder. {cure}")
        limit = components.settings.max_upload_bytes
        chunks = body_chunks(request, limit, "Raise ANALYST_MAX_UPLOAD_BYTES.")
        check = partial(check_may_change, request)
        with refusing(BAD_PATH, "invalid", "That path cannot be written: {cause}."):
            old, new = await components.edits.upload(name, chunks, check)
        if catalogue := components.context.catalogue:
            catalogue.refresh()  # so that the next question need not wait for it
        return Response(None, 204 if old else 201, {"ETag": new.etag})

    async def delete(self, request: Request) -> Response:
        edits = components_with_workspace(request).edits
        name = file_name(request)
        if re.fullmatch("out/+", name):  # what out/$id becomes when the variable is empty
            cure = "To remove every result, drop the slash."
            raise Refusal("invalid", f"A session id is missing after out/. {cure}")
        recursive = BOOLEANS.get(request.query_params.get("recursive", "false").lower())
        if recursive is None:
            raise Refusal("invalid", "recursive must be true or false.")
        with refusing(BAD_PATH, "not_found", NO_SUCH_FILE):
            await edits.remove(name.rstrip("/"), recursive, partial(check_may_change, request))
        return Response(status_code=204)


class Download(FileResponse):
    """A response that sends an open file, up to the length that it had when it was opened."""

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
                finished = bytes_owed == 0  # if the file shrank, the client sees a short body
                await send({**message, "body": body, "more_body": not finished})

        await super().__call__(without_unknown_range(scope), receive, send_no_more_than_announced)


def without_unknown_range(scope: Scope) -> Scope:
    """Return the scope without a Range header whose unit is not bytes.

    RFC 9110 ignores such a range, which Starlette would refuse.
    """
    unit, has_unit, _ = Headers(scope=scope).get("range", "").partition("=")
    if not has_unit or unit.strip().lower() == "bytes":
        return scope
    return {**scope, "headers": [each for each in scope["headers"] if each[0] != b"range"]}


def check_body_is_the_file(headers: Headers, name: str) -> None:
    """Refuse an upload whose body is a form, a part of a file or a compressed copy.

    A body is stored as it comes, so any of those would pass for the file itself.
    """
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
    """Refuse an upload or a deletion if one of its RFC 9110 preconditions does not hold."""
    check_unchanged(request, version)
    if matches_if_none_match(request, version):
        raise Refusal("changed", CHANGED)


def check_unchanged(request: Request, version: Version | None) -> None:
    """Refuse the request if the file does not meet its If-Match or If-Unmodified-Since."""
    if "if-match" in request.headers:  # which outranks a date
        changed = not any_tag_matches(tags_in(request, "if-match"), version)
    else:
        date = date_in(request, "if-unmodified-since")
        changed = date is not None and version is not None and version.last_modified > date
    if changed:
        raise Refusal("changed", CHANGED)


def client_is_up_to_date(request: Request, version: Version) -> bool:
    """Return whether the client's cached copy is current, so that a 304 will do."""
    if "if-none-match" in request.headers:  # which outranks a date
        return matches_if_none_match(request, version)
    date = date_in(request, "if-modified-since")
    return date is not None and version.last_modified <= date


def date_in(request: Request, header: str) -> float | None:
    """Return a header's date as a timestamp, or None if it is missing or not valid."""
    try:
        moment = parsedate_to_datetime(request.headers.get(header, ""))
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def matches_if_none_match(request: Request, version: Version | None) -> bool:
    tags = {tag.removeprefix("W/") for tag in tags_in(request, "if-none-match")}
    return any_tag_matches(tags, version)


def tags_in(request: Request, header: str) -> set[str]:
    """Return the ETags that a header lists, without their quotes, which a shell may have eaten."""
    listed = ",".join(request.headers.getlist(header))
    return set(listed.replace('"', "").replace(",", " ").split())


def any_tag_matches(tags: set[str], version: Version | None) -> bool:
    return version is not None and ("*" in tags or version.etag.strip('"') in tags)


def components_with_workspace(request: Request) -> Components:
    """Return the server's components, or refuse the request if the workspace is missing."""
    if missing := components_of(request).workspace.why_missing():
        raise Refusal("workspace_missing", f"{missing}. {MAKE_WORKSPACE}")
    return components_of(request)


class AnyPath(PathConvertor):
    regex = "(?s:.*)"  # a name can hold a newline


register_url_convertor("any_path", AnyPath())


def file_name(request: Request) -> str:
    # From the raw path, so that a name which is not UTF-8 keeps its bytes.
    path = os.fsdecode(unquote_to_bytes(request.scope["raw_path"]))
    return path.removeprefix(request.scope.get("root_path", "")).partition("/files/")[2]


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
    auth = (
        ' -H "Authorization: Bearer $ANALYST_TOKEN"'
        if components_of(request).settings.token
        else ""
    )
    text = USAGE.format(version=__version__, url=request.base_url, auth=auth, example=EXAMPLE)
    return PlainTextResponse(text)


async def health(request: Request) -> Response:
    components = components_of(request)
    engines = components.pool.engines
    sandbox = components.pool.config.sandbox
    failure = await run_in_threadpool(components.problems.find_any)
    problem = failure.message if failure else engines.start_problem
    state = {
        "version": __version__,
        "problem": problem or components.workspace.why_results_cannot_be_saved(),
        "running": sum(turn.has_slot for turn in components.scheduler.running),
        "waiting": sum(not turn.has_slot for turn in components.scheduler.running),
        "idle": len(engines.idle),
        "sandbox": sandbox is not None,
        "confinement": sandbox and sandbox.name,
    }
    return json_response(state, 503 if state["problem"] else 200)


# --- Letting a turn begin ---

QUEUE_PER_SLOT = 4  # requests that may wait, for each turn that may run
STORAGE_ERRORS = set(errno.errorcode) - set(OUT_OF_DESCRIPTORS)
CANNOT_STORE = Failure.cannot_store("{cause}").message


class ConversationSnapshot(NamedTuple):
    """The state of a conversation as a request found it, before it took the record's lock."""

    session_id: str
    latest: RecordedTurn | None
    transcript: Transcript | None
    problem: Failure | None  # which may be why nothing is stored


class Scheduler:
    """Decides whether a turn may begin, queues it for a slot, and stops it."""

    def __init__(self, components: Components) -> None:
        self.components = components
        self.settings = components.settings
        self.pool = components.pool
        self.record = components.record
        self.problems = components.problems
        self.running: dict[RunningTurn, asyncio.Task[None]] = {}  # the queued ones too
        self.slots = asyncio.Semaphore(self.settings.max_concurrency)  # first come, first served

    async def begin(self, question: Question) -> Feed:
        """Queue a new turn and return its feed, or for a retry return the earlier turn's feed."""
        self._check_budget(question)
        key_digest = sha256_of(question.key) if question.key else None
        try:
            if earlier := await self._feed_of_retry(question):
                return earlier
            found = await self._look_up(question.session_id) if question.session_id else None
            # No other request for that conversation or key is in this block, on any replica.
            async with self.record.locked(session_id=question.session_id, key_digest=key_digest):
                # Look again, since a twin of this request may have taken the key meanwhile.
                return await self._feed_of_retry(question) or self._enqueue(question, found)
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                raise
            return failed_before_queue(question, Failure.cannot_store(cause_of(error)))

    async def _feed_of_retry(self, question: Question) -> Feed | None:
        """Return the feed of the turn that holds the question's Idempotency-Key, if one does."""
        if question.key is None:
            return None
        earlier = await asyncio.to_thread(self.record.holder_of, question.key)
        if not (earlier and earlier.head):
            return None
        if earlier.head.fingerprint != question.fingerprint():
            raise Refusal("invalid", KEY_REUSED)
        return await asyncio.to_thread(self.record.feed_of, earlier)

    async def _look_up(self, session_id: str) -> ConversationSnapshot:
        latest = await self.record.latest_once_settled(session_id)
        transcript = await self.pool.look_up(session_id)
        problem = None if transcript else self.problems.find()
        return ConversationSnapshot(session_id, latest, transcript, problem)

    def _enqueue(self, question: Question, found: ConversationSnapshot | None) -> Feed:
        """Put a turn on record and in the queue, unless it cannot run, and return its feed.

        The caller holds the locks of the conversation and the key.
        """
        answer = None
        transcript_size = 0
        if found:
            self._check_idle(found)
            if found.problem:
                return failed_before_queue(question, found.problem)
            transcript_size = self.pool.transcripts.size(found.session_id)
            if not (found.transcript and transcript_size):
                raise Refusal("not_found", f"{NO_SUCH_SESSION} Leave session_id out to start one.")
            try:
                answer = self.pool.approvals.answer_in(
                    found.session_id, found.transcript, question.approve
                )
            except Failure as stale:
                raise Refusal(stale.code, stale.message) from None
        if self.problems.is_closing:
            return failed_before_queue(question, Failure("shutting_down"))
        if len(self.running) >= self.settings.max_concurrency * (1 + QUEUE_PER_SLOT):
            return failed_before_queue(question, Failure("busy"))
        mode = question.mode or ("approve" if answer else "auto")
        writer = self.record.add(RecordHead.of(question, mode, transcript_size))
        try:
            turn = RunningTurn(self.components, question, answer, writer)
        except Exception:
            writer.ensure_ending([])
            writer.close()
            raise
        self.running[turn] = asyncio.create_task(self._run(turn))
        return turn.feed

    def _check_idle(self, found: ConversationSnapshot) -> None:
        """Refuse the request if the conversation was running, or has had a turn since `found`."""
        was_running = found.latest is not None and found.latest.running
        latest_then = found.latest.path if found.latest else None
        latest_now = self.record.latest_path(found.session_id)
        if was_running or latest_now not in (latest_then, None):
            raise Refusal("session_busy", SESSION_BUSY)

    async def delete(self, session_id: str) -> None:
        """Delete an idle conversation: its transcript, its record and the engine's traces of it."""
        found = await self._look_up(session_id)
        if not (found.transcript or found.latest):
            raise Refusal("not_found", NO_SUCH_SESSION)
        with refusing(STORAGE_ERRORS, "disk_full", CANNOT_STORE):
            async with self.record.locked(session_id=session_id):
                self._check_idle(found)
                async with self.record.deleting(session_id):
                    if found.transcript:  # otherwise a file of that name is another workspace's
                        path = self.pool.transcripts.path(session_id)
                        await run_in_threadpool(delete_transcript, path)
        await self.pool.engines.release(session_id)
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
        """Stop the turn that writes to that feed, if it is running on this server."""
        for turn in self.running:
            if turn.feed is feed:
                turn.stop(code)

    async def stop_latest(self, session_id: str) -> Feed:
        """Stop the conversation's turn, on whichever replica it runs."""
        latest = await run_in_threadpool(self.record.latest, session_id)
        with refusing(STORAGE_ERRORS, "disk_full", CANNOT_STORE):
            feed = self.record.feed_of(latest) if latest and latest.running else None
        if not (latest and latest.head and feed):
            raise Refusal("not_running", "That conversation has no turn running.")
        if any(turn.feed is feed for turn in self.running):
            self.stop(feed, "stopped")
        else:
            with refusing(STORAGE_ERRORS, "disk_full", CANNOT_STORE):
                await run_in_threadpool(self.record.request_stop, latest.head)
        return feed

    async def shut_down(self, grace: float) -> None:
        """End the queued turns, give the running ones `grace` seconds, and then stop those too."""
        self.problems.is_closing = True
        self.pool.warmer.wanted = 0  # so that idle engines close during the grace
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
MAX_TURN_BYTES = 64_000_000  # a turn's events are all kept in memory, so they need a limit


class RunningTurn:
    """One turn, from the queue to its ending, which only `run` writes."""

    def __init__(
        self,
        components: Components,
        question: Question,
        answer: ApprovalAnswer | None,
        writer: RecordWriter,
    ) -> None:
        self.feed = writer.feed
        self.has_slot = False
        self._components = components
        self._writer = writer
        self._translation = Translation()
        self._artifacts = Artifacts(components, self._publish)
        self._stats = TurnStats()
        self._job = Job(
            prompt=question.message,
            session_id=question.session_id,
            answer=answer,
            mode=writer.head.mode,
            start_options=question.start_options(components.settings),
            context={},  # read once the turn has a slot
            emit=self._publish,
            before_change=self._artifacts.begin,
        )
        self._stop_reason: Failure | None = None
        self._working = asyncio.create_task(self._work())

    async def run(self) -> None:
        """Wait for the turn's work, write its ending and close its file, whatever is raised."""
        watching = asyncio.create_task(self._watch_for_stop_request())
        try:
            self._end(await self._outcome())
        except Exception as error:
            log_bug(error)
        finally:
            watching.cancel()
            self._writer.ensure_ending(list(self._artifacts.announced))
            self._writer.close()

    async def _outcome(self) -> Failure | None:
        """Wait for the work and the clean-up, and return the first failure, or None for success."""
        raised = await failure_of(self._working)
        failure = self._stop_reason or raised
        cleaning_up = asyncio.create_task(self._clean_up(cut_short=failure is not None))
        raised_later = await failure_of(cleaning_up)
        failure = failure or raised_later
        if failure and failure.code == "engine_failed":
            return await asyncio.to_thread(self._components.problems.explain, failure)
        return failure

    async def _clean_up(self, *, cut_short: bool) -> None:
        await self._artifacts.finish(cut_short=cut_short)
        await self._writer.trim_previous_turn()

    async def _work(self) -> None:
        """Wait for a slot, and run the turn in it. This is the task that `stop` cancels."""
        slots = self._components.scheduler.slots
        with deadline(self._components.settings.queue_seconds, lambda: self.stop("busy")):
            await slots.acquire()
        try:
            self.has_slot = True
            self._stats.left_queue()
            await self._work_in_slot(self._components.pool, self._components.context)
        finally:
            slots.release()

    async def _work_in_slot(self, pool: Pool, context: Context) -> None:
        if problem := self._components.problems.find():
            self._writer.admit()  # so that a stream gets the problem as an event
            raise problem
        briefings = await context.briefings(is_follow_up=self._job.session_id is not None)
        if self._job.answer:
            pool.approvals.spend(self._job.answer)
        self._writer.admit()
        with deadline(self._components.settings.timeout_seconds, lambda: self.stop("timeout")):
            await pool.run(replace(self._job, context=briefings), self._translation)

    async def _watch_for_stop_request(self) -> None:
        """Poll for another replica's stop request, and touch the turn's file as a heartbeat."""
        while True:
            await asyncio.sleep(LISTEN_SECONDS)
            if await asyncio.to_thread(self._writer.heartbeat):
                return self.stop("stopped")

    def _publish(self, event: Progress) -> None:
        """Record and stream an event. Stop the turn if it is too large or cannot be stored.

        A tool result also sets off a scan for files.
        """
        self._writer.append(event)
        self._stats.count(event)
        if event["type"] == "session_start":
            if not self._writer.enter_conversation(event["session_id"]):
                self.stop("disk_full")  # no replica could find the turn, or tell that it runs
        elif event["type"] == "tool_result":
            self._artifacts.schedule_scan()
        if self.feed.size > MAX_TURN_BYTES:
            self.stop("too_large")

    def _end(self, failure: Failure | None) -> None:
        """Write the turn's ending and its line in the log."""
        files = list(self._artifacts.announced)
        if failure:
            ending: Ending = self._translation.error(failure, files)
        else:
            ending = self._translation.ending(files, self._stats.worked_ms())
        if_not_stored = self._translation.error(Failure.not_stored(), files)
        request = self._decision_request(ending)
        sent = self._writer.end(ending, just_before=request, if_not_stored=if_not_stored)
        session_id = self._translation.session_id or self._job.session_id
        self._stats.log_turn(session_id, sent, self._translation.bill, failure)

    def _decision_request(self, ending: Ending) -> Progress | None:
        """Return the `approval_request` or `plan_proposed` that precedes the ending, if any."""
        if ending["type"] != "complete":
            return None
        if "approval" in ending:
            return {"type": "approval_request", **ending["approval"]}
        if self._job.mode == "plan":
            plan_id = str(uuid.uuid4())
            return {"type": "plan_proposed", "plan_id": plan_id, "markdown": ending["reply"]}
        return None

    def stop(self, code: Code) -> None:
        """Cancel the turn's work, so that it ends with that error code.

        The first reason stands, and a turn whose engine has finished cannot be stopped.
        """
        self._writer.mark_as_stopping()
        if not (self._stop_reason or self._translation.decided or self._working.done()):
            self._stop_reason = Failure(code)
            self._working.cancel()


def failed_before_queue(question: Question, failure: Failure) -> Feed:
    """Return a feed that holds only the error of a turn which cannot join the queue.

    The turn is logged, but not put on record.
    """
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
        self, session_id: str | None, ending: Ending, bill: Bill, failure: Failure | None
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
    """Wait for a task, and return what it raised as a `Failure`.

    Return None if it succeeded or was cancelled.
    """
    await asyncio.wait([task])
    error = None if task.cancelled() else task.exception()
    if error is None or isinstance(error, Failure):
        return error
    log_bug(error)
    return Failure("engine_failed", detail=repr(error))


@contextmanager
def deadline(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` if the block is still running after that many seconds."""
    timer = asyncio.get_running_loop().call_later(seconds, action)
    try:
        yield
    finally:
        timer.cancel()


# --- Problems ---

REHEARSAL_SECONDS = 5  # to rehearse before every turn would add half a millisecond to each


class Problems:
    """Finds what would fail any turn just now, such as a full disk, by trying a turn's writes."""

    def __init__(self, workspace: Workspace, record: Record, pool: Pool) -> None:
        self.is_closing = False
        self._workspace = workspace
        self._record = record
        self._pool = pool
        self._rehearsal_holds_until = 0.0

    def find(self, *, thorough: bool = False) -> Failure | None:
        """Return a `Failure` if the workspace is missing or a turn could not be stored.

        Unless `thorough`, a recent success at writing the record is trusted.
        """
        if missing := self._workspace.why_missing():
            return Failure("workspace_missing", missing)
        try:
            if thorough or time.monotonic() > self._rehearsal_holds_until:
                self._rehearsal_holds_until = 0.0  # if it fails, the next turn tries too
                self._record.rehearse(with_a_key=thorough)
                self._rehearsal_holds_until = time.monotonic() + REHEARSAL_SECONDS
            check_writable(self._pool.transcripts.folders()[0])
        except OSError as error:
            if error.errno not in OUT_OF_DESCRIPTORS:
                return Failure.cannot_store(cause_of(error))
        return None

    def find_any(self) -> Failure | None:
        """Return the problem that a thorough `find` reports, or else why no engine can start."""
        return self.find(thorough=True) or self._pool.why_no_engine_can_start()

    def explain(self, failure: Failure) -> Failure:
        """Replace an `engine_failed` with its real cause, such as a full disk or a shutdown.

        An engine also fails when its folder goes, or when a signal reaches our process group.
        """
        cause = self.find_any()
        if self.is_closing:
            cause = Failure("shutting_down")
        return Failure(cause.code, cause.message, failure.detail) if cause else failure


# --- A turn's feed ---

BATCH_FRAMES = 256


class Feed:
    """A turn's events in memory.

    Each reader keeps its own place, so that no reader can affect the turn or another reader.
    """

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
        """Note that the turn has left the queue, so that its stream may open."""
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
        """Yield batches of SSE frames up to the turn's ending, skipping `frames_read` frames."""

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
        """Return how many frames a reader has had, given its Last-Event-ID.

        An id of another turn says nothing of this turn, and gives 0.
        """
        found = re.fullmatch(self._turn_id + "-([0-9]{1,12})", event_id)
        return int(found[1]) if found else 0

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds or the turn has ended."""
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
    """Encode an event as one server-sent event."""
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
        """Return one page of GET /sessions, newest first."""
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
        """Return the body of GET /sessions/ID, less its files."""
        recorded, transcript = self._read_both(session_id)
        latest = recorded[-1] if recorded else None
        if not (transcript or exists_without_transcript(latest)):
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
        """Read a conversation's recorded turns and its transcript, so that the two agree.

        Every turn that has ended is then whole in the transcript, and no turn is missing.
        """
        while True:
            latest_path = self._record.latest_path(session_id)
            recorded = self._record.turns(session_id)
            transcript = self._transcripts.read(session_id)
            no_turn_began_meanwhile = self._record.latest_path(session_id) == latest_path
            if no_turn_began_meanwhile:
                return recorded, transcript

    def latest_feed(self, session_id: str) -> Feed | None:
        """Return the feed of the conversation's latest turn, or None if none can be read."""
        latest = self._record.latest(session_id)
        exists = os.path.exists(self._transcripts.path(session_id)) or exists_without_transcript(
            latest
        )
        with unless_unreadable():
            return self._record.feed_of(latest) if latest and exists else None
        return None


def exists_without_transcript(latest: RecordedTurn | None) -> bool:
    """Return whether a conversation that has no transcript exists all the same.

    The engine writes the transcript a moment after session_start, so a first turn can run or fail
    without one. In any other case, somebody has removed the transcript.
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

    def __init__(self, components: Components, emit: Callable[[Progress], None]) -> None:
        self.announced: dict[str, None] = {}  # an ordered set
        # What clients are changing, which is not the turn's to announce.
        self.client_uploads: set[tuple[str, object]] = set()  # each path with its new content
        self.client_deletions: set[str] = set()
        self._components = components
        self._workspace = components.workspace
        self._emit = emit
        self._folders: list[str] = []  # with the conversation's own first
        self._known: dict[str, Version] = {}  # as of the last scan
        self._first_scan_lock = asyncio.Lock()
        self._has_scanned = False
        self._scanning: asyncio.Task[None] | None = None
        self._scan_due = False
        components.edits.watchers.add(self)

    async def begin(self, session_id: str) -> None:
        """Make the turn's writable folders and, the first time, note the files that are in them.

        Each call that could change a file waits for this, so that its changes are seen.
        """
        self._folders = self._components.settings.bounds.folders_of(session_id)
        own, *shared = map(Path, self._folders)
        await asyncio.to_thread(self._workspace.make_folders, own, shared)
        async with self._first_scan_lock:
            if not self._has_scanned:
                await self._scan()
                self._has_scanned = True

    def schedule_scan(self) -> None:
        """Scan for changed files in the background, once any scan in progress has ended."""
        self._scan_due = True
        if self._has_scanned and (self._scanning is None or self._scanning.done()):
            self._scanning = asyncio.create_task(self._scan_and_announce())

    async def finish(self, *, cut_short: bool) -> None:
        """Announce the last changes, and remove the conversation's folder if it is empty."""
        try:
            # In any other case, the scan that followed the last result has seen everything.
            if cut_short or self.client_uploads or self.client_deletions:
                self.schedule_scan()
            if self._scanning:
                await self._scanning
        finally:
            self._components.edits.watchers.remove(self)
            self._known = {}
            if self._folders:
                await asyncio.to_thread(self._workspace.remove_if_empty, Path(self._folders[0]))

    async def _scan(self) -> None:
        own, *shared = self._folders
        scanner = self._components.scanner
        found = await scanner.scan(f"{own}/")
        for folder in ["."] if self._components.settings.sandbox == "off" else shared:
            prefix = "" if folder == "." else f"{folder}/"
            found |= await scanner.scan(prefix, skip=CONVERSATION_FOLDER)
        self._known = found

    async def _scan_and_announce(self) -> None:
        while self._scan_due:
            self._scan_due = False
            before = self._known
            deleted_before_scan = self.client_deletions.copy()
            await self._scan()
            for path in await asyncio.to_thread(differences, before, self._known):
                if path in self._known:
                    self._announce_update(path, self._known[path])
                else:
                    self._announce_removal(path)
                if path in deleted_before_scan:  # if it goes again, that is the agent's doing
                    self.client_deletions.discard(path)

    def _announce_update(self, path: str, version: Version) -> None:
        if (path, version.content) not in self.client_uploads:
            self.announced[path] = None
            kind = KINDS.get(os.path.splitext(path)[1].lower(), "file")
            self._emit(
                {"type": "artifact_update", "path": path, "kind": kind, "size": version.size}
            )

    def _announce_removal(self, path: str) -> None:
        self.announced.pop(path, None)
        if path not in self.client_deletions:
            self._emit({"type": "artifact_removed", "path": path})


def differences(before: Mapping[str, Version], now: Mapping[str, Version]) -> list[str]:
    """Return the paths that have gone, and then those that are new or have changed."""
    gone = [path for path in before if path not in now]
    changed = [path for path, version in now.items() if version != before.get(path)]
    return sorted(gone) + sorted(changed)


# --- The context ---


class Context:
    """Gathers what the model is told after a question: the catalogue, the schema and the notes."""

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
# The catalogue saves each conversation the round trips that would find the files and their columns.
# The kit's program makes it, and prints a stamp, which is a ctime, for each folder and input. The
# catalogue is current until one of those ctimes changes.

CATALOGUE_PROGRAM = [sys.executable, "-P", "-X", "utf8", "-W", "ignore", "-m", "catalogue"]
CATALOGUE_SECONDS = 4.8  # the longest that a question waits for it
SETTLE_SECONDS = 4  # after that, a run is on its slow files, and gives way to a newer one
MOST_QUICK_STAMPS = 2000
NOT_LISTED = Briefing(
    "The inputs could not be listed, and may have changed. Use Glob and describe."
)


class Catalogue:
    """Keeps the catalogue current, by running the kit's program again when an input changes."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._temp_folders = TempFolders(config)  # they keep the outlines of unchanged files
        self._latest: CatalogueRun | None = None

    async def briefing(self, asked_at: float, *, thorough: bool) -> Briefing:
        """Return the catalogue as of `asked_at`, waiting a few seconds for a new run if need be."""
        run = self._latest or self.refresh()
        await run.settled(by=asked_at + CATALOGUE_SECONDS)
        if run.began < asked_at and not await self._is_current(run, thorough):
            run = self.refresh()
            await run.settled(by=asked_at + CATALOGUE_SECONDS)
        return run.briefing

    async def _is_current(self, run: CatalogueRun, thorough: bool) -> bool:
        """Return whether no folder or input has changed since the run saw it.

        Unless `thorough`, only the first stamps are compared. Folders come first, so even that sees
        every upload and removal.
        """
        root = str(self._config.workspace)
        stamps = islice(run.stamps.items(), None if thorough else MOST_QUICK_STAMPS)
        for count, (path, stamp) in enumerate(stamps, 1):
            status = status_or_none(f"{root}/{path}", follow_symlinks=False)
            if status is None or status.st_ctime_ns != stamp:
                return False
            if count % SCAN_SLICE == 0:
                await asyncio.sleep(0)
        return run.briefing is not NOT_LISTED

    def refresh(self) -> CatalogueRun:
        """Start rebuilding the catalogue, unless a run is still settling. Return the latest run."""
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
    """One run of the catalogue's program, with the latest stamps and text that it has printed."""

    def __init__(self, starting: Awaitable[asyncio.subprocess.Process]) -> None:
        self.began = time.monotonic()
        self.stamps: dict[str, int] = {}
        self.briefing = NOT_LISTED
        self._settled = asyncio.Event()
        self._task = asyncio.create_task(self._listen(starting))
        self._task.add_done_callback(lambda _: self._settled.set())

    def seconds_to_settle(self) -> float:
        return 0 if self._settled.is_set() else self.began + SETTLE_SECONDS - time.monotonic()

    async def settled(self, by: float) -> None:
        """Wait until the run has ended or is on its slow files, but not past the time `by`."""
        if (seconds := min(self.seconds_to_settle(), by - time.monotonic())) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), seconds)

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
                if not self._consume(parse_line(line)):
                    warn("catalogue_failed", clip(os.fsdecode(line + await program.stdout.read())))
            if status := await program.wait():
                warn("catalogue_failed", f"It exited with status {status}.")
        finally:
            with suppress(ProcessLookupError):
                program.kill()
            await program.communicate()

    def _consume(self, said: object) -> bool:
        """Keep one message of the program's. Return False if it is of no known kind."""
        match said:
            case {"stamps": dict(stamps)}:
                self.stamps = stamps
            case {"settled": True}:
                self._settled.set()
            case {"text": str(text), "entries": dict(entries), **rest}:
                inputs = {path: ctime for path, ctime in self.stamps.items() if path[-1] != "/"}
                self.briefing = Briefing(text, entries, inputs, str(rest.get("short_text", "")))
            case _:
                return False
        return True


# --- The team's notes ---

NOTES_NAME = "ANALYST.md"
MAX_NOTES_CHARS = 8000
MAX_NOTES_BYTES = 4 * MAX_NOTES_CHARS + 3  # the widest characters, after a BOM
REMINDER_TAG = re.compile(r"<(?=\s*/?\s*system-reminder)", re.IGNORECASE)


class Notes:
    """Reads ANALYST.md, in which a team says what its words mean."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._warned_of = ""

    def text(self) -> str:
        """Return what to tell the model of the team's notes, or "" if there are none."""
        name = self._name()
        if name is None:
            return ""
        try:
            notes = REMINDER_TAG.sub("&lt;", read_notes(self._root / name))
        except ValueError as cause:
            return self._instruction_to_read(name, str(cause))
        return notes and f"The team keeps them in {name}. Follow them:\n\n{notes}"

    def _name(self) -> str | None:
        if os.path.lexists(self._root / NOTES_NAME):
            return NOTES_NAME
        with unless_unreadable():
            return notes_in_another_case(self._root, self._root.stat().st_ctime_ns)
        return None

    def _instruction_to_read(self, name: str, cause: str) -> str:
        """Return text that tells the model to read notes which cannot be sent, and log why."""
        order = f"The team keeps them in {name}, which {cause}. Read it before you answer."
        with suppress(OSError):  # so that an edit changes this text, and the model is told again
            order += f" It last changed at {rfc3339(os.stat(self._root / name).st_mtime)}."
        if order != self._warned_of:
            self._warned_of = order
            warn("notes_not_sent", f"{name} {cause}, so the model is only told to read it.")
        return order


@lru_cache(1)
def notes_in_another_case(root: Path, changed_ns: int) -> str | None:
    """Return the name of a file such as analyst.md at the top of the workspace, if there is one.

    `changed_ns` is only the cache's key, so that a large folder is listed again only once it has
    changed.
    """
    names = (name for name in os.listdir(root) if name.lower() == NOTES_NAME.lower())
    return max(names, default=None)


def read_notes(path: Path) -> str:
    """Return the text of the notes, or raise `ValueError` if they cannot be sent.

    The error's message finishes a sentence that begins with the file's name.
    """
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

SCHEMA_WAIT_SECONDS = 1  # the longest that a question waits for the schema
SCHEMA_HOLDS_SECONDS = 60
SETTING_IS_WRONG = ("driver", "url", "role")  # kinds of problem that stop the start
PLAIN_NAME = re.compile(r"[^./\\\0][^/\\\0]*")
NOT_PLAIN = (
    "save_as must be a plain name, such as rows.parquet, and not that of a link or a folder."
)


class Database:
    """Runs the Query tool's SQL and reads the schema, through the helper."""

    def __init__(self, url: str, settings: Settings, workspace: Workspace) -> None:
        self.helper = DatabaseHelper(url, settings.query_seconds, settings.bounds.temp_root)
        self._workspace = workspace
        self._schema = Briefing()
        self._schema_holds_until = 0.0
        self._reading_schema: asyncio.Task[object] | None = None

    def check(self) -> None:
        """Read the schema as the server starts, and raise `ValueError` if the setting is unusable.

        It uses a thread, since the program that starts the server may have an event loop running.
        """

        async def read_once() -> Any:
            async with self.helper.running():
                return await self._read_schema()

        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(asyncio.run, read_once()).result()
        if reply.get("problem") in SETTING_IS_WRONG:
            raise ValueError(f"ANALYST_DATABASE_URL cannot be used. {reply['text']}")

    async def schema(self) -> Briefing:
        """Return the latest schema, after a short wait for a new reading if one is due."""
        is_reading = self._reading_schema and not self._reading_schema.done()
        if not is_reading and time.monotonic() > self._schema_holds_until:
            self._reading_schema = asyncio.create_task(self._read_schema())
        if self._reading_schema and not self._reading_schema.done():
            await asyncio.wait([self._reading_schema], timeout=SCHEMA_WAIT_SECONDS)
        return self._schema

    async def _read_schema(self) -> Any:
        """Read the schema and keep it.

        After a failure the last one stands, and the next question tries again.
        """
        reply = await self.helper.ask(SCHEMA, None)
        if "problem" not in reply:
            self._schema = Briefing(reply["text"], reply["entries"], short_text=reply["short"])
            self._schema_holds_until = time.monotonic() + SCHEMA_HOLDS_SECONDS
        elif reply["problem"] == "query":
            warn("schema_not_read", reply["text"])
        return reply

    async def run_query(self, session_id: str, sql: str, save_as: str | None) -> str:
        """Run the Query tool's SQL, save its rows if asked to, and return text for the model."""
        if not save_as:
            return await self._query(PREVIEW, sql)
        name = to_nfc(save_as).removesuffix(".parquet") + ".parquet"
        path = Path(RESULTS, session_id, name)
        if not PLAIN_NAME.fullmatch(name):
            raise QueryFailed(NOT_PLAIN)
        try:
            return f"{await self._save(sql, path)}\nSaved as {path}"
        except OSError as error:
            failure = f"The rows could not be saved: {error.strerror}."
        except QueryFailed as error:
            failure = str(error)
        if os.path.isfile(self._workspace.root / path) and failure != NOT_PLAIN:
            failure += f"\nThe earlier {path} is still there, with its old rows."
        raise QueryFailed(failure)

    async def _save(self, sql: str, path: Path) -> str:
        with self._workspace.opened(path.parent) as parent:
            if is_no_regular_file(path.name, parent):
                raise QueryFailed(NOT_PLAIN)
            with draft_in(parent) as (draft, file):
                text = await self._query(SAVE, sql, file.fileno())
                os.replace(draft, path.name, src_dir_fd=parent, dst_dir_fd=parent)
        return text

    async def _query(self, kind: bytes, sql: str, *output: int) -> str:
        reply = await self.helper.ask(kind, sql, *output)
        if "problem" in reply:
            raise QueryFailed(reply["text"])
        return str(reply["text"])


def is_no_regular_file(name: str, folder: int) -> bool:
    with suppress(FileNotFoundError):
        return not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode)
    return False


# --- The database helper ---
# The helper has the driver, the queue and every guard. analyst_kit/database/__init__.py describes
# how it is started and spoken to.

PREVIEW, SAVE, SCHEMA = b"p", b"f", b"s"  # the kinds of query
QUERIES_AT_ONCE = 4  # for the whole server: all scripts and the Query tool, but not the schema
HELPER_SILENCE_SECONDS = 10  # a helper that prints nothing for so long has frozen
HELPER_RESTART_SECONDS = 0.5
CERTIFICATE_VARIABLES = ["SSL_CERT_FILE", "SSL_CERT_DIR"]  # the only ones that the helper gets
LONGEST_SOCKET_PREFIX = 90  # a socket's whole path can have about 100 bytes
HELPER_DIED = {"problem": "query", "text": "The query's process died or did not start. Try again."}


class DatabaseHelper:
    """Keeps the kit's database helper running, and passes the server's own queries to it."""

    program = (sys.executable, "-I", str(KIT / "database"))
    _channel: socket.socket

    def __init__(self, url: str, seconds: float, temp_root: Path) -> None:
        if len(bytes(temp_root)) > LONGEST_SOCKET_PREFIX:
            temp_root = Path("/tmp", temp_root.name)
        # Beside the temp root, since a server may empty that as it starts.
        self.path = f"{temp_root}-{os.urandom(4).hex()}"
        self._settings = {"url": url, "seconds": seconds, "at_once": QUERIES_AT_ONCE}
        self._outage = ""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep a helper running during the block."""
        self._channel, helpers_end = socket.socketpair()
        self._channel.setblocking(False)
        with self._channel, helpers_end:
            keeping = asyncio.create_task(self._keep_running(helpers_end))
            try:
                yield
            finally:
                keeping.cancel()
                await asyncio.wait([keeping])

    async def _keep_running(self, channel: socket.socket) -> None:
        """Listen for commands, and replace the helper or its socket whenever either is lost."""
        while True:
            try:
                with listening_at(self.path) as listener:
                    while os.path.exists(self.path):  # until a temp cleaner removes it
                        await self._run(listener=listener.fileno(), channel=channel.fileno())
                        await self._pause_after("It died or froze, or its socket was removed.")
            except OSError as error:
                await self._pause_after(f"It could not be started: {error}")

    async def _pause_after(self, failure: str) -> None:
        warn("database_helper_failed", failure)
        await asyncio.sleep(HELPER_RESTART_SECONDS)

    async def _run(self, **descriptors: int) -> None:
        """Run the helper's process until it exits or freezes, and log the database's outages."""
        self.process = await asyncio.create_subprocess_exec(
            *self.program,
            env=variables_named(CERTIFICATE_VARIABLES),
            cwd="/",
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=list(descriptors.values()),
            process_group=0,
        )
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(json_line(self._settings | descriptors))
            while os.path.exists(self.path) and (report := await next_report(self.process.stdout)):
                if report.strip():  # an empty line is only a heartbeat
                    self._note_outage(parse_line(report))
        finally:
            with suppress(OSError):
                os.kill(self.process.pid, signal.SIGKILL)
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGCONT)  # so that frozen workers can cancel
            await self.process.communicate()  # until its workers have ended too

    def _note_outage(self, reason: str) -> None:
        if reason and not self._outage:
            warn("database_unreachable", reason)
        self._outage = reason

    async def ask(self, kind: bytes, sql: str | None, *output: int) -> Any:
        """Wait for the query's turn, and return the helper's reply. Cancelling ends the query."""
        with suppress(OSError), ExitStack() as stack:
            link, helpers_end = map(stack.enter_context, socket.socketpair())
            reader, writer = await asyncio.open_unix_connection(sock=link.dup())
            stack.callback(writer.close)
            socket.send_fds(self._channel, [kind], [helpers_end.fileno(), *output])
            async with asyncio.timeout(3 * HELPER_SILENCE_SECONDS):
                await reader.read(1)  # the query is queued
            helpers_end.close()
            await reader.read(1)  # its turn has come
            writer.write(json_line({"sql": sql}))
            return parse_line(await reader.read()) or HELPER_DIED
        return HELPER_DIED


async def next_report(reports: asyncio.StreamReader) -> bytes:
    """Return the helper's next line, or nothing if it has exited or frozen."""
    with suppress(TimeoutError):
        async with asyncio.timeout(HELPER_SILENCE_SECONDS):
            return await reports.readline()
    return b""


@contextmanager
def listening_at(path: str) -> Iterator[socket.socket]:
    """Yield a Unix socket that only this user can connect to, and remove it afterwards."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        try:
            os.chmod(path, 0o600)
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            Path(path).unlink(missing_ok=True)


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
# The file running/<turn id>.stop asks for a turn to be stopped. The turn's own server also creates
# that file when it stops the turn, so that a follow-up waits for the ending and is not refused.
#
# Whoever gives a turn a key or a place in an existing conversation, or takes one away, holds
# running/<session id or digest>.lock. So a frozen replica holds up no other conversation or key.

HANDOVER_SECONDS = 0.25  # a follow-up can arrive before we notice that its sender hung up
STOPPING_SECONDS = 10  # far longer than a stopped turn takes to close its engine
ORPHAN_SECONDS = 1.5  # a killed server's engine goes on writing for about 0.6 s
SWEEP_SECONDS = 60
KEY_REUSED = "That Idempotency-Key was sent with other fields. Use a new key."
RECORD_BUSY = "Another replica is holding that conversation or key. Try again shortly."
REHEARSAL = "rehearsal"
# What a volume raises if it has no locks or no hard links.
UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)


class Record:
    """The files of one workspace's turns, which every replica shares."""

    def __init__(self, workspace: Path, key_seconds: float) -> None:
        self._workspace = workspace
        self._key_seconds = key_seconds
        # Each feed by its turn's id, while anybody writes or reads it, so that readers share it.
        self._in_memory: WeakValueDictionary[str, Feed] = WeakValueDictionary()

    def _folder(self) -> Path:
        # Found afresh each time, because the workspace's path may be a link that is moved.
        workspace = sha256_of(os.path.realpath(self._workspace))[:16]
        return config_dir() / "analyst-stream" / workspace

    @asynccontextmanager
    async def locked(
        self, *, session_id: str | None = None, key_digest: str | None = None
    ) -> AsyncIterator[None]:
        """Hold a conversation's lock, a key's, or both, against every replica."""
        async with AsyncExitStack() as held:
            for name in filter(None, (session_id, key_digest)):
                path = self._folder() / "running" / f"{name}.lock"
                await held.enter_async_context(lock_file(path))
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
        """Return the conversation's latest turn, or None if it has none on record."""
        path = self.latest_path(session_id)
        if path is None:
            return None
        if turn := RecordedTurn.read(path):
            return turn
        # That file cannot be read, but a running turn also has a name in running/.
        running = (each for each in self.running() if each.session_id == session_id)
        return next(running, RecordedTurn(path))

    async def latest_once_settled(self, session_id: str) -> RecordedTurn | None:
        """Return the conversation's latest turn, after a short wait if that turn is about to end.

        A turn that is only closing its engine must not make its conversation seem busy.
        """
        waiting_since = time.monotonic()
        is_out_of_patience = False
        while (latest := self.latest(session_id)) and latest.running:
            if is_out_of_patience:
                return latest
            stopping = latest.head and stop_marker(self._folder(), latest.head).exists()
            patience = STOPPING_SECONDS if stopping else HANDOVER_SECONDS
            # Look once more after the time is up, since a turn that just ended has no marker.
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
        folder = self._folder() / "running"
        turns = (RecordedTurn.read(folder / name) for name in names_in(folder))
        return [turn for turn in turns if turn and turn.running]

    def holder_of(self, key: str) -> RecordedTurn | None:
        """Return the turn that holds an Idempotency-Key, or None if the key is free.

        A key that cannot be read raises `OSError`, since taking it for free could pay twice.
        """
        try:
            turn = RecordedTurn.read_or_raise(self._folder() / "keys" / sha256_of(key))
        except FileNotFoundError:
            return None
        return turn if self._still_holds_key(turn) else None

    def _still_holds_key(self, turn: RecordedTurn) -> bool:
        is_recent = time.time() - turn.modified < self._key_seconds
        return turn.running or (turn.may_have_cost and is_recent)

    def feed_of(self, turn: RecordedTurn) -> Feed | None:
        """Return a recorded turn's feed, or None if its file is damaged or has just gone."""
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
        """Delete the conversation's record when the block exits.

        Whatever could refuse the deletion does so before the block. The caller holds the
        conversation's lock.
        """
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

    async def remove_expired(self) -> None:
        """Remove the keys that have expired, and the files that killed servers left."""
        await run_in_threadpool(self._remove_leftovers)
        keys = self._folder() / "keys"
        for path in await run_in_threadpool(paths_older_than, self._key_seconds, keys, "*"):
            with suppress(Refusal):
                async with self.locked(key_digest=path.name):
                    turn = await run_in_threadpool(RecordedTurn.read, path)
                    if turn and not self._still_holds_key(turn):
                        remove_files(path)

    def _remove_leftovers(self) -> None:
        for path in paths_older_than(SWEEP_SECONDS, self._folder() / "running", "*"):
            turn = RecordedTurn.read(path.with_suffix(""))
            if turn and turn.running:  # its replica is frozen, and will need this file on waking
                os.utime(path)  # so that its key outlasts a kill
            elif path.suffix != ".lock":
                remove_files(path)
        for path in paths_older_than(SWEEP_SECONDS, self._folder(), f"{REHEARSAL}*"):
            shutil.rmtree(path, ignore_errors=True)

    def rehearse(self, *, with_a_key: bool) -> None:
        """Put a dummy turn on record and take it off again, raising whatever a real turn would."""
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
        """Return whether there are conversations on record, but none for this workspace's path."""
        ours = self._folder()
        with unless_unreadable():
            return not any(ours.glob("*-*/1")) and any(ours.parent.glob("*/*-*/1"))
        return False


def cause_of(error: OSError) -> str:
    """Return an `OSError`'s message, with advice if the volume lacks locks or hard links."""
    if error.errno in UNSUPPORTED:
        return f"{error.strerror}: the volume must support flock and hard links"
    return str(error.strerror)


def stop_marker(record_folder: Path, head: RecordHead) -> Path:
    return record_folder / "running" / f"{head.id}.stop"


def turn_numbers(conversation: Path) -> list[int]:
    return sorted(int(name) for name in names_in(conversation) if name.isdecimal())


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
    """The first line of a turn's file, which says what was asked.

    The fields' names are stored, so they cannot change.
    """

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
        match parse_line(line):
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
        return json_line({"type": "head", "format": RECORD_FORMAT, **vars(self)})

    def session(self, start: SessionStart | None) -> str | None:
        return start["session_id"] if start else self.session_id

    def with_advice(self, ending: Ending, *, keeps_its_key: bool) -> Ending:
        """Return the ending, with a note that a retry needs a new key if the turn keeps its key."""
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
        name.unlink(missing_ok=True)  # left by a turn whose hold on the key has ended
        os.link(self._path, name)

    def _take_place(self, session_id: str) -> None:
        """Link the turn's file into its conversation's folder, under the next number."""
        conversation = self._record_folder / session_id
        conversation.mkdir(exist_ok=True)
        place = conversation / str(max(turn_numbers(conversation), default=0) + 1)
        os.link(self._path, place)
        self._place = place

    def enter_conversation(self, session_id: str) -> bool:
        """Give the turn its number in a new conversation, and return whether that was stored.

        Nothing awaits between the turn's session_start and this.
        """
        if self._place is None:
            with suppress(OSError):
                self._take_place(session_id)
        return self._place is not None

    def admit(self) -> None:
        """Record that the turn has a slot, or raise a `Failure` if that cannot be stored.

        It must be on disk before the model is asked, or a retry after a kill would pay again.
        """
        self._unwritten += json_line(ADMITTED)
        self.feed.admit()
        try:
            self._flush()
        except OSError as error:
            raise Failure.cannot_store(cause_of(error)) from None

    def append(self, event: Progress) -> None:
        self._write(json_line(event))
        self.feed.append(event)

    def end(self, ending: Ending, *, just_before: Progress | None, if_not_stored: Ending) -> Ending:
        """Write the turn's last events, and return the ending that its readers get.

        If they do not fit on the disk, that is `if_not_stored`, which later readers of the file
        will get too.
        """
        has_begun = self.feed.start is not None
        ending = self.head.with_advice(ending, keeps_its_key=has_begun)
        last_lines = (json_line(just_before) if just_before else b"") + json_line(ending)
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
        """Append lines to the file.

        What does not fit is kept for the next write, so the file never has a gap.
        """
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

    def heartbeat(self) -> bool:
        """Renew the file's time, and return whether any replica has asked for the turn to stop."""
        with suppress(OSError):
            os.utime(self._path)
        return os.path.exists(self._stop_marker)

    def mark_as_stopping(self) -> None:
        with suppress(OSError):
            self._stop_marker.touch()

    async def trim_previous_turn(self) -> None:
        """Drop the events in the middle of the turn before this one.

        Only a conversation's latest turn can be streamed again.
        """
        if self._place and self._place.name != "1":
            previous = self._place.with_name(str(int(self._place.name) - 1))
            with suppress(OSError):
                if previous.stat().st_size > BLOCK_BYTES:
                    await asyncio.to_thread(trim, previous, self._path.with_suffix(".trimmed"))

    def ensure_ending(self, files: list[str]) -> None:
        """End the turn with `engine_failed` if `end` was never reached or failed.

        This never raises.
        """
        if self.feed.ending is None:
            start = self.feed.start
            error = Failure("engine_failed").event(
                self.head.session(start), files if start else None
            )
            self._write(json_line(error))
            self.feed.append(error)

    def close(self) -> None:
        with suppress(OSError):  # a network share can report a lost write only now
            os.close(self._descriptor)
        remove_files(self._path, self._stop_marker)


def trim(path: Path, draft: Path) -> None:
    """Replace a finished turn's file with one that has only its head, `session_start` and ending.

    This writes a new file, so that the idempotency key's hard link and any open reader still have
    every event.
    """
    turn = RecordedTurn.read(path)
    if turn and turn.head and turn.ending:
        kept = filter(None, (turn.start, turn.ending))
        with open(create_file(draft), "wb") as file:
            file.write(turn.head.line() + b"".join(map(json_line, kept)))
        os.replace(draft, path)


@dataclass(frozen=True)
class RecordedTurn:
    """A turn's file as it was read at one moment, less the events in its middle."""

    path: Path
    running: bool = False
    modified: float = 0.0  # a running turn keeps renewing this, so it dates a kill
    head: RecordHead | None = None  # None if the file is damaged
    admitted: bool = False
    start: SessionStart | None = None
    ending: Ending | None = None  # None while it runs

    @classmethod
    def read(cls, path: Path) -> RecordedTurn | None:
        """Read a turn's file, or return None if it is missing or cannot be read."""
        with unless_unreadable():
            return cls.read_or_raise(path)
        return None

    @classmethod
    def read_or_raise(cls, path: Path) -> RecordedTurn:
        with path.open("rb") as file:
            # Test the lock first. Otherwise a turn that ended in between would seem interrupted.
            running = is_being_written(file.fileno())
            status = os.fstat(file.fileno())
            head = RecordHead.parse(file.readline())
            first_events = (parse_line(file.readline()), parse_line(file.readline()))
            admitted = ADMITTED in first_events
            start = next(filter(is_start, first_events), None)
            ending = None
            if head and not running:
                last_line = next(lines_backwards(file), b"")
                ending = parse_line(last_line) if last_line.endswith(b"\n") else None
                if not is_ending(ending):
                    ending = missing_ending(head, start, status, admitted=admitted)
            return cls(path, running, status.st_mtime, head, admitted, start, ending)

    @property
    def may_have_cost(self) -> bool:
        """Whether the turn may have reached the model, and so have been paid for.

        A killed turn that had a slot counts, since its question can reach the model before its
        session_start is written.
        """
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
                self._consume(*await run_in_threadpool(self._read_more))
            except OSError as error:
                self._give_up(error)

    def _read_more(self) -> tuple[bytes, bool, os.stat_result]:
        """Return the file's next bytes, whether its turn is still running, and its status.

        It changes no state, since the reader who waits for it may leave.
        """
        # Test the lock first. Otherwise a turn that ended in between would seem interrupted.
        running = is_being_written(self._descriptor)
        chunk = os.pread(self._descriptor, FOLLOW_BYTES, self._position)
        return chunk, running, os.fstat(self._descriptor)

    def _consume(self, chunk: bytes, running: bool, status: os.stat_result) -> None:
        """Add the events in newly read bytes of the turn's file to this feed.

        If the turn's server died before it wrote an ending, add the ending that says so.
        """
        self._position += len(chunk)
        self._caught_up = running and len(chunk) < FOLLOW_BYTES
        self._partial_line += chunk
        if b"\n" in chunk:
            *lines, self._partial_line = self._partial_line.split(b"\n")
            for line in lines:
                self._consume_event(parse_line(line))
        if not (chunk or running or self.ending):
            self.append(missing_ending(self._head, self.start, status, admitted=self.admitted))

    def _consume_event(self, event: Any) -> None:
        if event == ADMITTED:
            self.admit()
        elif is_start(event) or is_ending(event) or is_progress(event):  # skip a damaged line
            self.append(event)

    def _give_up(self, error: OSError) -> None:
        """End the feed with an error, because the turn's file cannot be read.

        This is not the turn's own ending, so a reader who comes back goes on from its last event.
        """
        self.is_broken = True
        self.ending_id = f"{self._head.id}-{self.count}"
        message = f"The turn's record cannot be read ({error.strerror}). Rejoin it later."
        self.append(Failure("disk_full", message).event(self._head.session(self.start)))


def is_being_written(descriptor: int) -> bool:
    """Return whether a running turn's server holds the lock on this file."""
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
    """Return the ending of a turn whose file has none: `interrupted`, or `disk_full`.

    A killed server writes nothing more, so every reader works out the same ending.
    """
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


def is_progress(event: object) -> bool:
    """Return whether a stored line is an event between the start and the ending.

    Its type may be unknown, since a later release may have written it.
    """
    match event:
        case {"type": str(kind)}:
            return kind not in ("session_start", "complete", "error")
    return False


def json_line(value: Mapping[str, object]) -> bytes:
    return json.dumps(value).encode() + b"\n"


def parse_line(line: bytes | bytearray) -> Any:
    """Return the JSON value on a line, or None if the line is damaged."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


# --- The workspace ---

DRAFT = re.compile(r"\.upload-[0-9a-f]+")  # a file that the server has yet to finish
MOST_LINKS = 40  # the kernel follows no more
AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY
RESULTS_BLOCKED = (
    f"A file named {RESULTS} is where the folder of results belongs, "
    "so the agent can save nothing. Rename or delete it."
)


class Version(NamedTuple):
    """What identifies one state of a file, for ETags and for noticing changes."""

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
        return math.floor(clamp_to_calendar(self.modified))

    @property
    def content(self) -> object:
        """The part of a version that stays the same when an upload's draft is renamed."""
        return self.inode, self.size, self.modified


class Workspace:
    """The agent's folder as clients see it: regular files, with no dotted part and no way out.

    The server has no sandbox, and a command can leave a link anywhere that it may write. So a name
    is first resolved to a plain path, and that path is then reached through no link, by `opened`.
    To read, any link that stays in the workspace is resolved. To change, only an operator's is.
    """

    def __init__(self, bounds: Bounds) -> None:
        self.root = bounds.workspace
        self.writable = [Path(folder) for folder in (RESULTS, *bounds.writable)]

    def why_missing(self) -> str | None:
        if os.path.isdir(self.root):
            return None
        return f"Working directory does not exist: {self.root}"

    def why_results_cannot_be_saved(self) -> str | None:
        return RESULTS_BLOCKED if os.path.isfile(self.root / RESULTS) else None

    def locate(self, name: str, resolve: Callable[[Path], str] = os.path.realpath) -> Path | None:
        """Return the path in the workspace that a client's name leads to.

        Return None if it leads outside, or has a dotted part.
        """
        try:
            real = Path(resolve(self.root / self.spelling_on_disk(name)))
            path = real.relative_to(os.path.realpath(self.root))
        except ValueError:
            return None
        is_hidden = any(part.startswith(".") for part in (*name.split("/"), *path.parts))
        return None if is_hidden else path

    def locate_to_change(self, name: str) -> Path | None:
        """Return the path that an upload or a deletion of that name would change.

        It is like `locate`, but leaves unresolved any link in a folder that the agent can write.
        """
        return self.locate(name) and self.locate(name, self._resolve_operators_links)

    def _resolve_operators_links(self, path: Path) -> str:
        """Resolve a path's links, up to the first that lies in a folder the agent can write."""
        for _ in range(MOST_LINKS):
            link = next(filter(os.path.islink, (*reversed(path.parents), path)), None)
            if link is None or self._is_in_a_writable_folder(Path(os.path.normpath(link))):
                break
            path = link.parent / link.readlink() / path.relative_to(link)
        return os.path.normpath(path)

    def _is_in_a_writable_folder(self, path: Path) -> bool:
        # By identity, since a Mac reaches a folder in any letter case.
        writable = {folder_identity(self.root / folder) for folder in self.writable} - {None}
        return not writable.isdisjoint(map(folder_identity, path.parents))

    def check_crosses_no_link(self, path: Path, code: str) -> None:
        """Refuse a path from `locate_to_change` if one of its folders is still a link."""
        for folder in reversed(path.parents[:-1]):
            if os.path.islink(self.root / folder):
                cause = f"{folder} is a link in a folder that the agent can write"
                raise Refusal(code, f"{cause}, so it is not followed. Give the file's own path.")

    def spelling_on_disk(self, name: str) -> str:
        """Return the name with each part's accents encoded as on the disk, or else as NFC."""
        spelled = ""
        for part in re.split("(/)", name):
            if not part.isascii():
                forms = (part, to_nfc(part), unicodedata.normalize("NFD", part))
                on_disk = (each for each in forms if os.path.lexists(self.root / (spelled + each)))
                part = next(on_disk, to_nfc(part))
            spelled += part
        return spelled

    @contextmanager
    def opened(self, subfolder: Path, *, create: bool = False) -> Iterator[int]:
        """Yield the descriptor of a folder in the workspace, following no link on the way.

        A command could plant a link after `locate` has looked.
        """
        descriptor = os.open(self.root, AS_FOLDER)
        try:
            for part in subfolder.parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(part, dir_fd=descriptor)
                child = os.open(part, AS_FOLDER | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(descriptor)
                descriptor = child
            yield descriptor
        finally:
            os.close(descriptor)

    def make_folders(self, own: Path, shared: list[Path]) -> None:
        """Create a conversation's folder and the shared writable ones, where that is possible.

        A failure is ignored, since a read-only workspace still answers questions.
        """
        with suppress(OSError), self.opened(own.parent) as parent:
            if stat.S_ISLNK(os.lstat(own.name, dir_fd=parent).st_mode):
                os.unlink(own.name, dir_fd=parent)
        for folder in (own, *shared):
            with suppress(OSError), self.opened(folder, create=True):
                pass

    def remove_if_empty(self, folder: Path) -> None:
        with suppress(OSError), self.opened(folder.parent) as parent:
            os.rmdir(folder.name, dir_fd=parent)

    @contextmanager
    def reading(self, name: str) -> Iterator[int]:
        """Yield the descriptor of the file that a client names, or refuse with `not_found`."""
        path = self.locate(name)
        if path is None:
            raise Refusal("not_found", NO_SUCH_FILE)
        with ExitStack() as held:
            with refusing(BAD_PATH, "not_found", NO_SUCH_FILE), self.opened(path.parent) as parent:
                descriptor = held.enter_context(regular_file(path.name, parent))
            yield descriptor


@contextmanager
def regular_file(name: str, folder: int | None = None) -> Iterator[int]:
    """Open a file for reading and yield its descriptor, unless it is a link or a special file."""
    # Without O_NONBLOCK, opening a named pipe would hang the server.
    with opened_descriptor(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, folder) as descriptor:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
        yield descriptor


@contextmanager
def draft_in(folder: int) -> Iterator[tuple[str, BinaryIO]]:
    """Yield the name of a new file in the folder, and the file. It is removed unless renamed."""
    name = f".upload-{uuid.uuid4().hex}"
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            yield name, file
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


def to_nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


# --- Scanning the workspace ---

SCAN_SLICE = 500  # entries; scans take turns, so that a large one holds up no other
ABANDONED_SECONDS = 120  # a live upload, on any replica, writes to its draft more often
# Called with each file, its path in the workspace, and its folder's descriptor.
Visit = Callable[[os.DirEntry[str], str, int], None]


class Scanner:
    """Walks the workspace, through no link and into no dotted folder."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._thread = ThreadPoolExecutor(1)  # more would crowd out the event loop

    async def scan(self, prefix: str, *, skip: re.Pattern[str] | None = None) -> dict[str, Version]:
        """Return the files whose paths begin with `prefix`, less folders that match `skip`."""
        found: dict[str, Version] = {}

        def note(entry: os.DirEntry[str], path: str, folder: int) -> None:
            status = entry.stat(follow_symlinks=False)
            if entry.is_symlink() and (target := self._workspace.locate(path)):
                with self._workspace.opened(target.parent) as parent:
                    status = os.lstat(target.name, dir_fd=parent)
            if stat.S_ISREG(status.st_mode) and not entry.name.startswith("."):
                found[path] = Version.of(status)

        await self._run_in_slices(self._walk(prefix, skip, note))
        return found

    async def remove_abandoned_drafts(self) -> None:
        """Remove the drafts of uploads whose server was killed."""

        def remove_if_abandoned(entry: os.DirEntry[str], path: str, folder: int) -> None:
            if DRAFT.fullmatch(entry.name) and entry.stat().st_mtime < oldest_alive:
                os.unlink(entry.name, dir_fd=folder)

        oldest_alive = time.time() - ABANDONED_SECONDS
        await self._run_in_slices(self._walk("", None, remove_if_abandoned))

    async def _run_in_slices(self, walk: Iterator[None]) -> None:
        loop = asyncio.get_running_loop()
        has_more = True
        while has_more:
            steps = await loop.run_in_executor(self._thread, list, islice(walk, SCAN_SLICE))
            has_more = len(steps) == SCAN_SLICE

    def _walk(self, prefix: str, skip: re.Pattern[str] | None, visit: Visit) -> Iterator[None]:
        """Call `visit` for each file under the prefix, and yield at each entry of a folder."""
        top = self._workspace.spelling_on_disk(prefix[: prefix.rfind("/") + 1])
        prefix = to_nfc(prefix)
        folders = []  # each with the status that it had in its parent
        if self._workspace.locate(top) == Path(top) and "//" not in top:  # no link, no dotted part
            with unless_unreadable(), self._workspace.opened(Path(top)) as descriptor:
                folders.append((top, os.fstat(descriptor)))
        while folders:
            folder, status = folders.pop()
            with (
                unless_unreadable(),
                opened_descriptor(self._workspace.root / folder, AS_FOLDER) as descriptor,
                os.scandir(descriptor) as entries,
            ):
                is_same_folder = os.path.samestat(os.fstat(descriptor), status)  # and no new link
                for entry in entries if is_same_folder else ():
                    yield
                    path = folder + entry.name
                    if not to_nfc(path).startswith(prefix):
                        continue
                    with suppress(OSError):  # files come and go under us
                        if not entry.is_dir(follow_symlinks=False):
                            visit(entry, path, descriptor)
                        elif not (entry.name.startswith(".") or (skip and skip.match(f"{path}/"))):
                            folders.append((f"{path}/", entry.stat(follow_symlinks=False)))


# --- Uploads and deletions ---

MAX_NAME_BYTES = 255
MAX_FOLDER_DEPTH = 500  # `rmtree` takes a frame of the stack and a descriptor for each level
STAY_INSIDE = "The path must stay in the workspace, and no part of it may begin with a dot."
CROSSED = "An upload and the deletion of its folder crossed. See what is there, and try again."
FOLDER_BUSY = "Another upload or deletion is holding that folder. Try again shortly."
PATH_TOO_LONG = "A path in that folder is too long. Ask the agent to delete it."
Check = Callable[[Version | None], None]  # raises if the file may not be changed


class ClientEdits:
    """Uploads and deletes files for clients, and tells running turns that a client did so."""

    def __init__(self, workspace: Workspace, scanner: Scanner) -> None:
        self.watchers: set[Artifacts] = set()
        self._workspace = workspace
        self._scanner = scanner

    async def upload(
        self, name: str, chunks: AsyncIterator[bytes], check: Check
    ) -> tuple[Version | None, Version]:
        """Write a draft, swap it in once it is whole, and return the old version and the new."""
        path = self._place_for_upload(name)

        def swap() -> tuple[Version | None, Version]:
            old = self._version(path)
            check(old)
            os.replace(draft, path.name, src_dir_fd=draft_folder, dst_dir_fd=parent)
            return old, Version.of(os.stat(path.name, dir_fd=parent))

        check(self._version(path))  # early too, to spare the client a long upload
        # Missing folders are made only at the swap, so that a failed upload leaves none.
        nearest = next(each for each in path.parents if (self._workspace.root / each).exists())
        with (
            refusing({errno.ENOENT}, "changed", CROSSED, 409),
            self._workspace.opened(nearest) as draft_folder,
            draft_in(draft_folder) as (draft, file),
        ):
            written = await write_body(file, chunks, status_or_none(self._workspace.root / path))
            os.stat(draft, dir_fd=draft_folder)  # if its folder was deleted, make no new one
            for turn in self.watchers:
                turn.client_uploads.add((str(path), written.content))
            with self._workspace.opened(path.parent, create=True) as parent:
                await take_lock(parent, FOLDER_BUSY)  # the check and the swap are one step
                return await run_in_threadpool(swap)

    def _place_for_upload(self, name: str) -> Path:
        """Return the path that an upload of that name would take, or raise if it can take none."""
        path = self._workspace.locate_to_change(name)
        if path is None:
            raise Refusal("invalid", STAY_INSIDE)
        if len(path.parent.parts) > MAX_FOLDER_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"It is over {MAX_FOLDER_DEPTH} folders deep")
        self._workspace.check_crosses_no_link(path, "invalid")
        is_for_the_agent = any(folder.is_relative_to(path) for folder in self._workspace.writable)
        is_reserved = is_for_the_agent or CONVERSATION_FOLDER.fullmatch(f"{path}/")
        if is_reserved or (self._workspace.root / path).is_dir():
            raise OSError(errno.EISDIR, "It is a folder, so add a slash and a file name")
        if any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in path.parts):
            raise OSError(errno.ENAMETOOLONG, f"A name in it is over {MAX_NAME_BYTES} bytes")
        return path

    async def remove(self, name: str, recursive: bool, check: Check) -> None:
        """Delete a file, a link or, if `recursive`, a folder with all that it holds."""

        def unlink() -> None:
            check(self._version(path))
            if is_folder:
                with refusing({errno.ENOENT, errno.ENOTEMPTY}, "changed", CROSSED, 409):
                    check_depth(self._workspace.root / path)
                    shutil.rmtree(path.name, dir_fd=parent)
            else:
                os.unlink(path.name, dir_fd=parent)

        # Only the folder is resolved, so that a link is removed itself and not what it leads to.
        subfolder = self._workspace.locate_to_change(os.path.dirname(name))
        if not name or subfolder is None or self._workspace.locate(name) is None:
            raise Refusal("not_found", NO_SUCH_FILE)
        as_named = Path(self._workspace.spelling_on_disk(name))
        path = subfolder / as_named.name
        self._workspace.check_crosses_no_link(path, "not_found")
        with self._workspace.opened(subfolder) as parent:
            is_folder = stat.S_ISDIR(os.lstat(path.name, dir_fd=parent).st_mode)
            if is_folder and not recursive:
                cure = "To remove it and all that it holds, add ?recursive=true"
                raise Refusal("not_found", f"That is a folder. {cure}")
            if is_folder and path != as_named:
                cause = "That folder is reached through a link."
                raise Refusal("not_found", f"{cause} Give its own path.")
            check(self._version(path))
            with self._deleting(await self._scanner.scan(f"{path}/") if is_folder else [str(path)]):
                await take_lock(parent, FOLDER_BUSY)
                await run_in_threadpool(unlink)

    @contextmanager
    def _deleting(self, paths: Iterable[str]) -> Iterator[None]:
        """Tell running turns that a client deletes these files, and take back any that are left."""
        for turn in self.watchers:
            turn.client_deletions.update(paths)
        try:
            yield
        except BaseException:
            left = {path for path in paths if os.path.lexists(self._workspace.root / path)}
            for turn in self.watchers:
                turn.client_deletions -= left
            raise

    def _version(self, path: Path) -> Version | None:
        status = status_or_none(self._workspace.root / path)
        return Version.of(status) if status else None


async def write_body(
    file: BinaryIO, chunks: AsyncIterator[bytes], old: os.stat_result | None
) -> Version:
    """Write an upload's body to its draft, with the old file's permissions less any set-id bit."""
    if old:
        with suppress(PermissionError):  # some shares have no modes
            os.fchmod(file.fileno(), old.st_mode & 0o777)
    async for chunk in chunks:
        await run_in_threadpool(file.write, chunk)
        file.flush()
    if file.tell() == 0:
        cure = "Send a file that has content: curl -T FILE URL"
        raise Refusal("invalid", f"The upload is empty. {cure}")
    await run_in_threadpool(os.fsync, file)
    return Version.of(os.fstat(file.fileno()))


def check_depth(top: Path) -> None:
    """Refuse a folder that is too deep to be deleted whole, before any of it is deleted."""
    level = [str(top)]
    with refusing({errno.ENAMETOOLONG}, "invalid", PATH_TOO_LONG):
        for _ in range(MAX_FOLDER_DEPTH):
            entries = (entry for folder in level for entry in os.scandir(folder))
            level = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    if level:
        cause = f"That folder is over {MAX_FOLDER_DEPTH} folders deep."
        raise Refusal("invalid", f"{cause} Delete its deeper part first, or ask the agent to.")


# --- Plumbing ---

LOCK_SECONDS = 30
LOCK_POLL_SECONDS = 0.01
YEAR_1 = -62135596800
YEAR_9999 = 253402300799


async def repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Run a chore now, and then again after each pause of that many seconds, until cancelled."""
    while True:
        with suppress(OSError):  # the next round tries again
            await chore()
        await asyncio.sleep(seconds)


def names_in(folder: Path) -> list[str]:
    with unless_unreadable():
        return os.listdir(folder)
    return []


def paths_older_than(seconds: float, folder: Path, pattern: str) -> list[Path]:
    found = ((path, status_or_none(path, follow_symlinks=False)) for path in folder.glob(pattern))
    return [path for path, status in found if status and time.time() - status.st_mtime > seconds]


def create_file(path: Path) -> int:
    """Create a file that only the server's user may read, and return its descriptor."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def remove_files(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


@asynccontextmanager
async def lock_file(path: Path) -> AsyncIterator[None]:
    """Hold a lock, against every replica, by way of a file at that path.

    The file exists only while it is held, so whoever waited for a removed one begins again.
    """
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
    """Wait for an exclusive lock on the descriptor, or refuse the request with `busy`.

    The lock holds against every replica until the descriptor is closed. The wait takes no thread.
    """
    give_up_at = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < give_up_at:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await asyncio.sleep(LOCK_POLL_SECONDS)
    raise Refusal("busy", if_busy)


def sha256_of(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def clamp_to_calendar(seconds: float) -> float:
    """Return the timestamp, limited to the years 1 to 9999.

    A file system can hold times that a date cannot.
    """
    return min(max(seconds, YEAR_1), YEAR_9999)


def rfc3339(seconds: float) -> str:
    moment = datetime.fromtimestamp(clamp_to_calendar(seconds), UTC)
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
    """Return the refusal for a request with a bad origin, token or address, or None to serve it."""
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
    """Return whether the request came straight from this machine, with no sign of a proxy."""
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
    """Middleware that reports each wait for a body to `Connections`, and drains a refused body.

    Closing a socket that has unread bytes resets it, so a client that sends everything before it
    reads would never see the refusal.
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
    """One connection on which the server is waiting for its client.

    An equal value at a later look means that the client has made no progress.
    """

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
        """Poll the server's connections, and abort each whose client has stalled too long."""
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
        """Return what the server awaits from a connection's client, or None if nothing."""
        requests = requests_on(connection)
        scopes = [request.scope for request in requests if not request.response_complete]
        if not scopes:  # the client has yet to ask, or to read the end of its response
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
    """Return the uvicorn server that runs this application, or None if none can be found.

    An application is not told of its server, so this finds the owner of the SIGTERM handler.
    """
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    on_main_thread = threading.current_thread() is threading.main_thread()
    return owner if isinstance(owner, uvicorn.Server) and on_main_thread else None


def requests_on(connection: Any) -> list[Any]:
    """Return uvicorn's requests on a connection: the latest for HTTP/1, or all open for HTTP/2."""
    if latest := getattr(connection, "cycle", None):
        return [latest]
    return list(getattr(connection, "cycles", {}).values())


def unsent_bytes(transport: asyncio.WriteTransport) -> int:
    """Return how many bytes the client has yet to take, in our buffer and the kernel's.

    The kernel's holds megabytes, so a slow reader can take minutes to move ours.
    """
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
    """Formats each log record as one line of JSON, with known secrets blotted out."""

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
    """Limits how often each kind of log line is written, except for the line of each turn."""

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
    """Send this service's log to standard error, as JSON lines.

    Other loggers are left alone, since they belong to whichever program this is a part of.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(*secrets))
    handler.addFilter(LogLimit())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def warn_of_likely_mistakes(settings: Settings, workspace: Workspace, record: Record) -> None:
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
    if missing := workspace.why_missing():
        warn("workspace_missing", f"{missing}. {MAKE_WORKSPACE}")
    elif not os.access(settings.workspace, os.W_OK):
        warn("workspace_read_only", READ_ONLY.format(settings.workspace, os.getuid()))
    for folder in (RESULTS, *settings.writable):
        if folder != "." and workspace.locate(folder) != Path(folder):
            warn("writable_link", f"The agent cannot write in {folder}, since a link leads there.")
    if record.is_only_of_other_paths():
        warn("conversations_elsewhere", ELSEWHERE.format(os.path.realpath(settings.workspace)))


# --- The application ---


def shut_down_on_signals(scheduler: Scheduler, server: uvicorn.Server) -> None:
    """Install signal handlers that end the turns, and then cut the remaining connections.

    Uvicorn ends the lifespan only after the requests, which is too late to end the turns.
    """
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
        uvicorn_handlers.clear()  # on a second signal, uvicorn would exit and leave the engines

    for number in graces:
        signal.signal(number, handle)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def engine_config(settings: Settings, database: Database | None) -> EngineConfig:
    has_sandbox = settings.sandbox != "off"
    return EngineConfig(
        bounds=settings.bounds,
        transcripts=Transcripts(settings.workspace),
        model=settings.model,
        tools=settings.tools,
        system_prompt=settings.system_prompt,
        max_steps=settings.max_steps,
        max_budget_usd=settings.max_budget_usd,
        sandbox=Sandbox.choose(settings.sandbox, settings.bounds) if has_sandbox else None,
        api_key=secret_for("ANTHROPIC_API_KEY", os.environ),
        run_query=database.run_query if database else None,
        database_socket=database.helper.path if database else "",
    )


@asynccontextmanager
async def serving(components: Components, connections: Connections) -> AsyncIterator[None]:
    """Run the server's chores and its pool during the block, and end its turns after it."""
    scheduler = components.scheduler
    catalogue = components.context.catalogue
    # On a signal, sse-starlette would cut every stream before its ending.
    AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
    # Without this, each full collection walks all that was imported, and stalls streams for 70 ms.
    gc.freeze()
    chores = [
        repeat(components.scanner.remove_abandoned_drafts, ABANDONED_SECONDS),
        repeat(components.record.remove_expired, SWEEP_SECONDS),
    ]
    if server := running_uvicorn():
        shut_down_on_signals(scheduler, server)
        chores.append(connections.watch(server))
    async with scheduler.pool.running():
        tasks = [asyncio.create_task(chore) for chore in chores]
        if catalogue and not components.workspace.why_missing():
            catalogue.refresh()
        yield
        # The server has waited for its requests, but a detached turn has none.
        await scheduler.shut_down(scheduler.settings.shutdown_seconds)
        for task in tasks:
            task.cancel()
        if catalogue:
            await catalogue.close()


def create_app(settings: Settings) -> Starlette:
    """Return the ASGI application.

    A bad setting, or a machine on which no sandbox works, raises `ValueError`.
    """
    lacking = [name for name in SECRET_SETTINGS if getattr(settings, name) is None]
    settings = replace(settings, **secrets_in_files(lacking, os.environ))
    workspace = Workspace(settings.bounds)
    url = settings.database_url
    database = Database(url, settings, workspace) if url else None
    config = engine_config(settings, database)
    start_logging(settings.token, url, config.api_key)
    if database:
        database.check()
    connections = Connections()

    def make_components() -> Components:
        most_engines = settings.max_concurrency + settings.warm_engines
        pool = Pool(config, settings.warm_engines, most_engines, settings.idle_seconds)
        return Components(settings, workspace, pool, Context(settings, config, database))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        helper = database.helper.running() if database else nullcontext()
        try:
            async with helper, serving(app.state.components, connections):
                yield
        finally:
            app.state.components = make_components()  # for a second start

    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.cors_origins,
        allow_methods=["GET", "HEAD", "POST", "PUT", "DELETE"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "ETag"],
    )
    access_control = Middleware(AccessControl, settings)
    # Starlette treats `Exception` apart: it responds, and then raises it again for the server.
    refused = (Refusal, HTTPException, ClientDisconnect, OSError, Exception)
    app = Starlette(
        routes=routes(),
        middleware=[Middleware(RequestBodies, connections), cors, access_control],
        exception_handlers=dict.fromkeys(refused, refuse),
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False  # curl shows a redirect as an empty response
    app.state.components = make_components()
    warn_of_likely_mistakes(settings, workspace, app.state.components.record)
    return app


def standalone_app(environ: Mapping[str, str], host: str = "127.0.0.1") -> Starlette:
    """Return the application for a process that runs nothing else.

    It reads the settings, exits with one line if one is bad, and takes over the libraries' logs.
    """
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
    """Create `app` when `uvicorn service:app` asks for it, so that an import reads no settings."""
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
