"""Does the work on a thread, so that a stop or the time limit can end it at any point."""

import os
import signal
import sys
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX, Thread, Timer

import psycopg
from describe.wording import cause, cut

from . import query, schema
from .connection import SECONDS_FOR_EACH_HOST, Connection, begin, connect
from .replies import CONNECTION_LOST, NO_ANSWER, NO_DRIVER, ROW_TOO_LARGE, STOPPED, Problem, Reply
from .url import parameters_of, without_secrets

SECONDS_TO_CONNECT = 2 * SECONDS_FOR_EACH_HOST + 1  # libpq's own limit leaves out name look-ups
SECONDS_TO_CANCEL = 1.5
ONE_STATEMENT = "Only one statement can run, and only a SELECT, WITH, VALUES or TABLE that reads."
MAY_BE_NO_SELECT = ("42601", "25006")  # a syntax error, and a write in a read-only transaction


class Request:
    def __init__(self, url: str, seconds: float, sql: str | None, output: int | None) -> None:
        self.url, self.seconds, self.sql, self.output = url, seconds, sql, output
        self.connection: Connection | None = None
        self.replies: SimpleQueue[Reply] = SimpleQueue()  # the first one counts
        self.worker = Thread(target=self.work)

    def answer(self) -> Reply:
        try:
            parameters_of(self.url)
        except Problem as problem:
            return problem.reply()
        reply = self.first_reply()
        if self.connection:
            # On a thread, since a database that has fallen silent must not hold up the exit.
            leaving = Thread(target=self.leave, args=[self.connection, "problem" in reply])
            leaving.start()
            leaving.join(SECONDS_TO_CANCEL)
        return without_secrets(reply, self.url)

    def first_reply(self) -> Reply:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: self.replies.put(STOPPED.reply()))
        Thread(target=self.watch_input).start()
        Timer(SECONDS_TO_CONNECT, self.give_up_connecting).start()
        self.worker.start()
        try:
            return self.replies.get(timeout=min(self.seconds, TIMEOUT_MAX))
        except Empty:
            late = f"The query passed the time limit of {self.seconds:g} s, and was cancelled."
            return (Problem("query", late) if self.connection else NO_ANSWER).reply()

    def watch_input(self) -> None:
        with suppress(OSError):
            while os.read(sys.stdin.fileno(), 4096):
                pass
        self.replies.put(STOPPED.reply())

    def give_up_connecting(self) -> None:
        if not self.connection:
            self.replies.put(NO_ANSWER.reply())

    def work(self) -> None:
        try:
            self.replies.put(self.result())
        except Exception as error:
            self.replies.put(problem_for(error).reply())

    def result(self) -> Reply:
        self.connection = connect(parameters_of(self.url))
        begin(self.connection, self.seconds)
        if self.sql is None:
            return schema.read(self.connection)
        if self.output is None:
            return {"text": query.preview(self.connection, self.sql)}

        from .saving import save  # imports pyarrow

        return {"text": save(self.connection, self.sql, self.output)}

    def leave(self, connection: Connection, may_be_running: bool) -> None:
        """The database does not notice that a client has gone, until it next writes to it."""
        with suppress(psycopg.Error):
            while may_be_running:
                connection.cancel_safe()
                # One that arrives between two statements is lost, so it is sent again.
                self.worker.join(0.1)
                may_be_running = self.worker.is_alive()
            connection.close()


def problem_for(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case ImportError():
            return NO_DRIVER
        case MemoryError():
            return ROW_TOO_LARGE
        case OSError():
            return Problem("query", f"The rows could not be saved: {error.strerror or error}.")
        case psycopg.Error() if error.sqlstate and error.diag.severity_nonlocalized == "ERROR":
            return Problem("query", refusal(error))
        case psycopg.Error() if "memory" in str(error):
            return ROW_TOO_LARGE
        case psycopg.Error() if error.sqlstate or isinstance(error, psycopg.OperationalError):
            return CONNECTION_LOST
    return Problem("query", f"The query failed: {cause(error)}.")


def refusal(error: psycopg.Error) -> str:
    parts = {
        "ERROR": error.diag.message_primary,
        "DETAIL": error.diag.message_detail,
        "HINT": error.diag.message_hint,
        "NOTE": ONE_STATEMENT if error.sqlstate in MAY_BE_NO_SELECT else None,
    }
    return "\n".join(f"{label}: {cut(text, 1000)}" for label, text in parts.items() if text)
