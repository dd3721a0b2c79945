"""The offline model's process, and an environment that points the engine at it, so that no real key is needed."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
API_KEY = "offline-dummy-key"


@contextmanager
def offline_model():
    """Run the offline model in a new process, and yield its port."""
    command = [sys.executable, "-m", "tests.support.offline_model"]
    with subprocess.Popen(command, env={}, cwd=PROJECT, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.terminate()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def environment(home, model_port):
    """Build a service's environment from nothing. The engine inherits every variable, and would use a real key."""
    return {
        "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin",
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "ANTHROPIC_API_KEY": API_KEY,
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{model_port}",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
