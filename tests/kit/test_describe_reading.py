"""A file that hangs or crashes its reader costs only itself."""

import os
import select
import signal
import subprocess
import sys

import pytest

from analyst_kit.describe import reading, script
from tests.kit.test_describe import KIT

# Under xdist the test's process has threads. The programs that fork have none.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def misbehave(path, scratch):
    yield path.stem
    (scratch / "litter").touch()
    if path.stem == "slow":
        signal.setitimer(signal.ITIMER_REAL, signal.alarm(0) / 100)  # if one was set, it rings sooner
        signal.pause()
    if path.stem == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if path.stem == "greedy":
        bytes(1_000_000_000)
    yield "end"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
def test_each_failure_keeps_its_first_lines_and_spares_the_next_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(script, "outline", misbehave)
    names = ["slow.py", "crash.py", "greedy.py", "good.py"]
    done = dict(filter(None, reading.read_each(names, reading.Task("outline", 100, 30))))
    assert {name: (each.lines, each.failure) for name, each in done.items()} == {
        "slow.py": (["slow"], reading.TOO_SLOW),
        "crash.py": (["crash"], reading.TOO_LARGE),
        "greedy.py": (["greedy"], reading.TOO_LARGE),
        "good.py": (["good", "end"], ""),
    }
    assert not list(tmp_path.iterdir())


def test_a_reader_ends_with_the_program_that_started_it(tmp_path):
    code = """import os, signal
from describe import reading, script
def hang(path, scratch):
    os.kill(os.getppid(), signal.SIGKILL)
    signal.pause()
script.outline = hang
list(reading.read_each(["s.py"], reading.Task("outline", 100, 100)))"""
    receiving, held = os.pipe()
    variables = {"PYTHONPATH": str(KIT), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=variables, pass_fds=[held])
    os.close(held)
    with open(receiving, "rb") as pipe:  # it ends when no process holds the other end
        assert done.returncode == -signal.SIGKILL and select.select([pipe], [], [], 30)[0]
