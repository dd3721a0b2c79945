"""The lab: a temporary place in which the real service runs against the offline model, in a clean environment."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.client import Client
from tests.support.offline import PROJECT, environment, listening, offline_model


def eventually(condition, seconds=20):
    """Poll until `condition` returns a true value, and return it. The limit only keeps a failure from hanging."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
        pause = min(1.25 * pause, 0.1)  # back off, since polling takes CPU from the service
    return value


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def free_port():
    """Return an unused port. For a minute a server can bind it by number, but the kernel gives it to nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        accepted, _ = probe.accept()
        accepted.close()  # the end that closes first holds its port, in TIME_WAIT
        return probe.getsockname()[1]


def in_private_mounts(mount):
    """Return a command prefix that runs `mount` in a private mount namespace, or None if this user may not do that."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    return private if subprocess.run([*private, "true"], capture_output=True).returncode == 0 else None


def small_disk(folder, size):
    """Create the folder, and return the shell command that mounts a tmpfs of that size on it."""
    folder.mkdir()
    return f"mount -t tmpfs -o size={size} none {folder}"


def without_capabilities(*command):
    """Wrap a command so that it runs without root's capabilities, which override file modes and so hide faults.

    CAP_SETFCAP stays, because bubblewrap needs it to map root.
    """
    return [*(["setpriv", "--bounding-set=-all,+setfcap", "--inh-caps=-all"] if os.getuid() == 0 else []), *command]


class Server(Client):
    def __init__(self, process, port, log_path):
        super().__init__(port)
        self.process, self._log_path = process, log_path
        self.has_planted_bug = False  # if true, a traceback in the log does not fail the test

    def log(self):
        return self._log_path.read_text(errors="replace")

    def logged(self, event):
        lines = (json.loads(line) for line in self.log().splitlines() if line.startswith("{") and line.endswith("}"))
        return [line for line in lines if line["event"] == event]

    def outcomes(self):
        return [line["outcome"] for line in self.logged("turn")]

    def engines(self):
        found = set()
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found |= {child.pid} if child.name() == "claude" else set()
        return found

    def database_helpers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] if " ".join(child.cmdline()).endswith("analyst_kit/database") else []
        return found

    def sees(self, path):
        """Return a path that reaches `path` inside the server's mount namespace."""
        return Path(f"/proc/{self.process.pid}/root{path}")

    def client_ports(self):
        return [each.raddr.port for each in psutil.Process(self.process.pid).net_connections() if each.raddr]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        self.process.wait(30)


class Lab:
    """A temporary home, a workspace with the sample data, and the offline model."""

    def __init__(self, root, model_port, fork=None):
        self._fork = fork
        self.root, self.workspace, self.home = root, root / "workspace", root / "home"
        self.model = Client(model_port)
        self.servers = []
        for folder in (self.workspace, self.home, root / "tmp"):
            folder.mkdir()
        for name in ("products.csv", "sales.csv", "stores.csv"):
            shutil.copy(PROJECT / "workspace" / name, self.workspace)

    def environment(self, **variables):
        ours = {"ANALYST_WORKSPACE": str(self.workspace), "TMPDIR": str(self.root / "tmp"), "PYTHONPATH": str(PROJECT)}
        merged = environment(self.home, self.model.port) | ours | variables
        return {name: str(value) for name, value in merged.items() if value is not None}

    def start(self, *flags, patch=None, command=None, mount=None, **variables):
        """Start a service with these flags and environment variables, and return it once it listens.

        `patch` shortens a wait or plants a fault: see `faults.py`. `command` replaces the program that is run.
        `mount` is a shell command whose mounts only this service sees.
        """
        port, log_path = free_port(), self.root / f"service-{len(self.servers)}.log"
        env, arguments = self.environment(**variables), ["--port", str(port), *flags]
        log_path.touch()
        if self._fork and not command:
            order = {"env": env, "cwd": self.root, "log_path": log_path, "patch": patch or {}, "mount": mount}
            process = self._fork(arguments=arguments, **order)
        else:
            assert not mount, "only a forked service takes a mount"
            command = command or [
                sys.executable,
                "-c",
                f"from tests.support import faults; faults.serve({patch or {}})",
            ]
            with log_path.open("wb") as log:
                options = {"stdout": log, "stderr": log, "start_new_session": True}
                process = subprocess.Popen([*command, *arguments], env=env, cwd=self.root, **options)
        self.servers.append(server := Server(process, port, log_path))
        eventually(lambda: process.poll() is not None or listening(port), 60)
        assert process.poll() is None, server.log()
        return server

    def refusal_to_start(self, *arguments, **variables):
        """Run a service that must refuse to start, and return the one line that it prints."""
        log_path = self.root / "refusal.log"
        log_path.write_text("")
        order = {"env": self.environment(**variables), "cwd": self.root, "log_path": log_path, "patch": {}}
        status = self._fork(to_its_end=True, arguments=["--port", str(free_port()), *arguments], **order)
        lines = log_path.read_text().splitlines()
        assert (status, len(lines)) == (1, 1), lines
        return lines[0]

    def model_requests(self):
        return self.model.call("GET", "/requests").json()

    def last_model_request(self):
        """Return the last request to the model, or None. In a shared lab, fetching them all can take megabytes."""
        return self.model.call("GET", "/requests/last").json()

    def transcripts(self):
        return {path.stem: path for path in self.home.glob(".claude/projects/*/*.jsonl")}

    def processes(self, command=None):
        """Return the ids of the processes whose working directory is in the workspace: engines and their children.

        With `command`, return only those that have exactly that command line.
        """
        found = []
        for process in psutil.process_iter():
            # Another test's process may have a working directory whose path is too long to read.
            with suppress(psutil.Error, OSError):
                inside = process.cwd().startswith(str(self.workspace))
                if inside and command in (None, " ".join(process.cmdline())):
                    found.append(process.pid)
        return found

    def evidence(self):
        """Return the end of each server's log and of the last message to the model, by title, for a failure report."""
        texts = {f"Log of port {server.port}": server.log() for server in self.servers}
        if request := self.last_model_request():
            texts["The last message to the model"] = json.dumps(request["messages"][-1])
        return {title: text[-4000:] for title, text in texts.items()}

    def close(self):
        for server in self.servers:
            with suppress(subprocess.TimeoutExpired):
                server.stop(signal.SIGINT)
            server.process.kill()
            server.process.wait()
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextmanager
def forked_model(fork):
    """Fork an offline model, and yield its port."""
    process = fork(model_port=(port := free_port()))
    try:
        eventually(lambda: listening(port))
        yield port
    finally:
        process.kill()


@contextmanager
def open_lab(fork=None):
    """Yield a new lab, then stop its processes and delete its files.

    With `fork`, from `forkserver`, services start sooner. They then share memory, so a benchmark must not use it.
    """
    model = forked_model(fork) if fork else offline_model()
    # Under /tmp because the engine makes sockets in here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="lab-", dir="/tmp") as root, model as model_port:
        lab = Lab(Path(root).resolve(), model_port, fork)
        try:
            yield lab
        finally:
            lab.close()
