"""Starts, stops and reaps the process that runs a query."""

import gc
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from . import worker
from .channels import Query
from .replies import Problem

# On macOS, the system libraries that libpq uses for names and Kerberos can crash in a fork. There
# the helper never loads them, and each worker starts a new Python.
CAN_PRELOAD = sys.platform == "linux"
NEW_PYTHON = [sys.executable, "-I", os.path.dirname(__file__), "worker"]
OVERTIME_SECONDS = 30  # beyond the time limit, for receiving the request and sending the rows


def preload(url: str) -> None:
    """Import the workers' modules and compile the secrets pattern once, before any fork."""
    if not CAN_PRELOAD:
        return
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"  # no thread may run at a fork
    with suppress(ImportError, Problem):  # each worker will hit the same error and report it
        for module in (".request", ".saving", ".frames"):
            import_module(module, __package__)
        import_module(".url", __package__).secrets_pattern(url)
    gc.freeze()  # otherwise a worker's garbage collection would copy the shared pages


class Worker:
    """The helper's handle on a worker process.

    The helper and the worker share a socket pair, the lifeline, which is the worker's standard
    input. Each side learns that the other has exited when the lifeline closes, and a worker then
    cancels its query.
    """

    def __init__(self, query: Query, url: str, seconds: float) -> None:
        job = worker.Job(query.kind.decode(), url, seconds, query.link.fileno(), query.output)
        self.deadline = time.monotonic() + seconds + OVERTIME_SECONDS
        self.lifeline, workers_end = socket.socketpair()
        with workers_end:
            self.pid = os.fork()
            if self.pid == 0:
                become_worker(job, workers_end.fileno())
        with suppress(OSError):  # the worker has died already
            self.lifeline.sendall(json.dumps(job).encode() + b"\n")

    def kill_if_overdue(self) -> None:
        """Kill the worker if it is past its deadline.

        A frozen worker, or a client that reads slowly, would otherwise hold a query slot for ever.
        """
        if time.monotonic() > self.deadline:
            os.kill(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.lifeline.close()
        os.waitpid(self.pid, 0)


def become_worker(job: worker.Job, lifeline: int) -> NoReturn:
    try:
        os.dup2(lifeline, sys.stdin.fileno())
        keep_only([job.link] if job.output is None else [job.link, job.output])
        if not CAN_PRELOAD:
            os.execv(sys.executable, NEW_PYTHON)
        worker.main()
    finally:
        os._exit(1)  # never return to the helper's loop


def keep_only(descriptors: list[int]) -> None:
    """Close every descriptor except `descriptors` and the standard three.

    The others were inherited from the helper, and belong to other queries.
    """
    first_to_close = 3
    for descriptor in sorted(descriptors):
        os.closerange(first_to_close, descriptor)
        os.set_inheritable(descriptor, True)
        first_to_close = descriptor + 1
    os.closerange(first_to_close, os.sysconf("SC_OPEN_MAX"))
