"""Two servers on one store, behind a round robin, for `make soak`. Either can be restarted or frozen at any moment."""

import http.client
import itertools
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.client import Client, Exchange
from tests.support.lab import in_private_mounts

WALLS = ("on", "landlock")


class Cut(Exception):
    """A replica was taken down before it had answered whole."""


class Routed(Exchange):
    """A broken connection is a `Cut` if its replica was taken down, and otherwise a failure."""

    def __init__(self, server, *request):
        self.server = server
        super().__init__(server.port, *request)

    @contextmanager
    def _noting_a_cut(self):
        try:
            yield
        except (ConnectionError, http.client.IncompleteRead):
            self.hang_up()
            if self.server.taken_down:
                raise Cut from None
            raise

    @property
    def response(self):
        with self._noting_a_cut():
            return super().response

    def finish(self):
        with self._noting_a_cut():
            return super().finish()

    def events(self):
        with self._noting_a_cut():
            yield from super().events()
            if not self.ending:
                raise ConnectionError("The stream had no ending.")

    @property
    def ending(self):
        return self.seen[-1] if self.seen and self.seen[-1]["type"] in ("complete", "error") else None


class Replicas(Client):
    def __init__(self, lab, **settings):
        self.headers = {}
        self._lab = lab
        self._settings = settings
        self._requests = itertools.count()
        self._frozen = None
        self.servers = [self._start(place) for place in range(len(WALLS))]

    def _start(self, place):
        (tmpdir := self._lab.root / "tmp" / str(place)).mkdir(exist_ok=True)  # as each container has its own
        server = self._lab.start(ANALYST_SANDBOX=WALLS[place], TMPDIR=tmpdir, **self._settings)
        server.taken_down = False
        return server

    def restart(self, server, signal_number):
        place = self.servers.index(server)
        server.taken_down = True
        server.stop(signal_number)
        self.servers[place] = self._start(place)

    @contextmanager
    def frozen(self, server):
        """The requests that it has must wait. New ones go to the other, as after a failed health check."""
        self._frozen = server
        server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            server.process.send_signal(signal.SIGCONT)
            self._frozen = None

    def send(self, method, path, body=None, headers=None):
        while True:
            awake = [server for server in self.servers if server is not self._frozen]
            server = awake[next(self._requests) % len(awake)]
            try:
                return Routed(server, method, path, body, headers)
            except ConnectionError:
                assert server.taken_down

    def stop_turn(self, session_id):
        """Again until it is heard, or the turn would hold its slot to the end of the run."""
        while True:
            with suppress(Cut):
                if (answer := super().stop_turn(session_id)).status != 507:
                    return answer
            time.sleep(0.1)

    def engines(self):
        found = set()
        for server in self.servers:
            with suppress(psutil.NoSuchProcess):
                found |= server.engines()
        return found


@contextmanager
def shared_small_disk(folder, size):
    """Yields a command that serves with that disk at `folder`, and our own way to it; or two Nones."""
    folder.mkdir()
    private = in_private_mounts(f"mount -t tmpfs -o size={size} none {folder}")
    if private is None:
        yield None, None
        return
    hold = [*private, "sh", "-c", "echo mounted; exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield [*enter, sys.executable, "-m", "service"], Path(f"/proc/{holder.pid}/root{folder}")
