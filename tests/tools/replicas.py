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

SANDBOXES = ("on", "landlock")


class Cut(Exception):
    """A replica was taken down before it had finished its response."""


class Routed(Exchange):
    """A request to one replica. A broken connection raises `Cut` if that replica was taken down on purpose."""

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
        self.servers = [self._start(place) for place in range(len(SANDBOXES))]

    def _start(self, place):
        (tmpdir := self._lab.root / "tmp" / str(place)).mkdir(exist_ok=True)  # as each container has its own
        server = self._lab.start(ANALYST_SANDBOX=SANDBOXES[place], TMPDIR=tmpdir, **self._settings)
        server.taken_down = False
        return server

    def restart(self, server, signal_number):
        place = self.servers.index(server)
        server.taken_down = True
        server.stop(signal_number)
        self.servers[place] = self._start(place)

    @contextmanager
    def frozen(self, server):
        """Suspend a replica during the `with` block, and send new requests to the other, as a load balancer would."""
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
        """Stop a turn, retrying after a cut or a full disk, so that it does not keep its slot until the run ends."""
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
    """Mount a small tmpfs at `folder`, in a mount namespace that the replicas can share.

    Yield a command that runs the service in that namespace, and a path that reaches the disk from outside it.
    Yield two Nones if this user may not mount.
    """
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
