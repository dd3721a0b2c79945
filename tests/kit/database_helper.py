"""Runs the server's side of the database helper on a thread, for tests that drive it by hand."""

import asyncio
import json
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from service import PREVIEW, SAVE, SCHEMA, DatabaseHelper, json_line
from tests.support.lab import eventually
from tests.support.offline import PROJECT

KIT = PROJECT / "analyst_kit"
PROGRAM = DatabaseHelper.program


def patched(**values):
    """Return the helper's program with other constants, each given as module__NAME."""
    steps = [f"import runpy, sys; sys.path[:0] = [{PROGRAM[-1]!r}, {str(KIT)!r}]"]
    for target, value in values.items():
        module, name = target.split("__")
        steps.append(f"import database.{module}; database.{module}.{name} = {value!r}")
    steps.append(f"runpy.run_path({PROGRAM[-1] + '/__main__.py'!r})")
    return (sys.executable, "-I", "-c", "\n".join(steps))


class Server:
    """A `DatabaseHelper` on an event loop in another thread."""

    def __init__(self, loop, url, seconds, at_once, folder, program):
        self.loop, self.reports = loop, []
        self.helper = DatabaseHelper(url, seconds, Path(folder, "analyst"))
        self.helper.program = program
        self.helper._settings["at_once"] = at_once
        self.helper._note_outage = self.reports.append
        self.path = self.helper.path

    async def run(self):
        async with self.helper.running():
            await asyncio.Event().wait()

    def start(self, sql, output=None):
        """Return a future of the reply to the Query tool. With no SQL, of the schema."""
        arguments = (SAVE, sql, output) if output else (SCHEMA if sql is None else PREVIEW, sql)
        return asyncio.run_coroutine_threadsafe(self.helper.ask(*arguments), self.loop)

    def ask(self, sql, output=None):
        return self.start(sql, output).result(60)

    def process(self):
        return psutil.Process(self.helper.process.pid)

    def workers(self):
        return self.process().children()

    def connect(self):
        """Return a command's channel."""
        channel = socket.socket(socket.AF_UNIX)
        channel.settimeout(20)
        channel.connect(self.path)
        return channel


@contextmanager
def serving(url, seconds=60, at_once=4, program=PROGRAM, folder=None):
    with tempfile.TemporaryDirectory(dir="/tmp") as own, asyncio.Runner() as runner, ThreadPoolExecutor(1) as thread:
        loop = runner.get_loop()
        server = Server(loop, url, seconds, at_once, folder or own, program)
        running = loop.create_task(server.run())
        ended = thread.submit(loop.run_until_complete, asyncio.wait([running]))
        try:
            eventually(lambda: hasattr(server.helper, "process"))
            yield server
        finally:
            loop.call_soon_threadsafe(running.cancel)
            ended.result(60)


def new_link(channel, kind=b"r", *output):
    """Ask for a query by hand, as a script's client does."""
    link, helpers_end = socket.socketpair()
    link.settimeout(20)
    with helpers_end:
        socket.send_fds(channel, [kind], [helpers_end.fileno(), *output])
    return link


def send_sql(link, sql):
    """Wait for the link's turn, and send its request."""
    assert (link.recv(1), link.recv(1)) == (b"w", b"g")
    link.sendall(json_line({"sql": sql}))
    return link


def reply_on(link):
    with link.makefile("rb") as stream:
        return json.loads(stream.readline())
