"""Runs a request on a thread, so that a stop or the time limit can end it at any point."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX, Thread, Timer
from typing import TYPE_CHECKING

import psycopg
from describe.wording import cause, cut
from psycopg.pq import TransactionStatus

from . import schema
from .connection import Connection, begin, connect, release
from .previewing import preview
from .protocol import PREVIEW, SAVE, SCHEMA, TABLES
from .replies import CONNECTION_LOST, NO_ANSWER, NO_DRIVER, ROW_TOO_LARGE, STOPPED, Problem, Reply
from .url import parameters_of, seconds_to_connect, without_secrets

if TYPE_CHECKING:
    from .frames import Frame

SECONDS_TO_CANCEL = 1.5
ONE_STATEMENT = "Only one statement can run, and only a SELECT, WITH, VALUES or TABLE that reads."
MAY_BE_NO_SELECT = ("42601", "25006")  # a syntax error, and a write in a read-only transaction
# The states in which a rollback can be sent. That excludes an unfinished COPY, whose session a
# pooler drops anyway.
IN_A_TRANSACTION = (TransactionStatus.INTRANS, TransactionStatus.INERROR)


class Request:
    def __init__(self, kind: bytes, url: str, seconds: float, sql: str, output: int | None) -> None:
        self.kind, self.sql, self.output = kind, sql, output
        self.url, self.seconds = url, seconds
        self.frame: Frame | None = None  # the rows to send after the reply
        self.connection: Connection | None = None
        self.replies: SimpleQueue[Reply] = SimpleQueue()  # only the first reply counts
        self.thread = Thread(target=self.work)

    def answer(self) -> Reply:
        """Run the request, disconnect, and return the reply with the URL's secrets hidden."""
        try:
            parameters = parameters_of(self.url)
        except Problem as problem:
            return problem.reply()
        reply = self.first_reply(seconds_to_connect(parameters))
        if self.connection:
            # On a thread, since a database that has fallen silent must not hold up the exit.
            closing = Thread(target=self.disconnect, args=[self.connection, "problem" in reply])
            closing.start()
            closing.join(SECONDS_TO_CANCEL)
        return without_secrets(reply, self.url)

    def first_reply(self, connecting_seconds: float) -> Reply:
        """Start the work, and wait for its result, a stop or the time limit."""
        timer = Timer(min(connecting_seconds, TIMEOUT_MAX), self.give_up_connecting)
        timer.start()
        self.thread.start()
        # The schema's time limit is short, so allow extra time for a suspended database to wake.
        seconds = self.seconds + (connecting_seconds if self.kind == SCHEMA else 0)
        try:
            return self.replies.get(timeout=min(seconds, TIMEOUT_MAX))
        except Empty:
            late = f"The query passed the time limit of {self.seconds:g} s, and was cancelled."
            return (Problem("query", late) if self.connection else NO_ANSWER).reply()
        finally:
            timer.cancel()

    def stop(self) -> None:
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
        if self.kind == SCHEMA:
            return schema.read(self.connection)
        if self.kind == TABLES:
            return {"text": schema.look_up(self.connection, self.sql.splitlines())}
        if self.kind == PREVIEW:
            return {"text": preview(self.connection, self.sql)}
        # The rest need pyarrow, which is slow to import where the helper cannot preload it.
        from . import frames, saving

        if self.kind == SAVE and self.output is not None:
            return {"text": saving.save(self.connection, self.sql, self.output)}
        self.frame = frames.Frame(self.connection, self.sql)
        return self.frame.reply()

    def disconnect(self, connection: Connection, may_be_running: bool) -> None:
        """Cancel the query if it may be running, end its transaction, and close the connection.

        Closing is not enough: PostgreSQL notices that a client has gone only when it next writes.
        """
        with suppress(psycopg.Error):
            while may_be_running:
                connection.cancel_safe()
                # A cancellation that arrives between two statements is lost, so repeat it.
                self.thread.join(0.1)
                may_be_running = self.thread.is_alive()
            if connection.info.transaction_status in IN_A_TRANSACTION:
                release(connection)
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
            return Problem("query", error_message(error))
        case psycopg.Error() if "memory" in str(error):
            return ROW_TOO_LARGE
        case psycopg.Error() if error.sqlstate or isinstance(error, psycopg.OperationalError):
            return CONNECTION_LOST
    return Problem("query", f"The query failed: {cause(error)}.")


def error_message(error: psycopg.Error) -> str:
    parts = {
        "ERROR": error.diag.message_primary,
        "DETAIL": error.diag.message_detail,
        "HINT": error.diag.message_hint,
        "NOTE": ONE_STATEMENT if error.sqlstate in MAY_BE_NO_SELECT else None,
    }
    return "\n".join(f"{label}: {cut(text, 1000)}" for label, text in parts.items() if text)
