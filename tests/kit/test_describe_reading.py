"""A file that hangs or crashes its reader costs only itself."""

import os
import signal
import sys

import pytest

from analyst_kit.describe import reading, script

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
