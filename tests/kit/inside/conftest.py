"""Collects this folder's tests as usual, and runs them in one shared Python that has the kit's defaults.

The defaults change the libraries for a whole process, so they cannot be applied in the suite's own.
"""

import json
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.kit.shell import KIT, Shell

sys.path.append(str(KIT / "python"))  # so that the tests' imports work as they are collected

WORKER = pytest.StashKey()


class WorkerProcess(ExitStack):
    """A running worker.py. It may write nothing to stderr, where the kit says that a default was not applied."""

    def __init__(self):
        super().__init__()
        shell = Shell(Path(self.enter_context(TemporaryDirectory())))
        self._log = shell.workspace / "worker.log"
        errors = shell.root / "errors"
        command = f"exec python3 -P {shlex.quote(str(Path(__file__).with_name('worker.py')))}"
        self._process = subprocess.Popen(
            **shell.invocation(command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.enter_context(errors.open("w")),
        )
        self._errors = self.enter_context(errors.open())
        self.callback(self._stop)

    def failures_of(self, test_id):
        print(json.dumps(test_id), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        failures = json.loads(answer) if answer else [f"The worker has ended:\n{self._log.read_text()}"]
        if errors := self._errors.read():
            failures.append(f"On stderr:\n{errors}")
        return failures

    def _stop(self):
        try:
            self._process.communicate(timeout=60)
        finally:
            self._process.kill()
        assert (self._process.returncode, self._errors.read()) == (0, ""), self._log.read_text()


class TestInWorker(pytest.Item):
    def __init__(self, **options):
        super().__init__(**options)
        self.funcargs = {}  # the suite's hooks look for fixtures here

    def runtest(self):
        stash = self.session.stash
        if WORKER not in stash:
            stash[WORKER] = WorkerProcess()
            self.session.addfinalizer(stash[WORKER].close)
        if failures := stash[WORKER].failures_of(self.nodeid):
            pytest.fail("\n".join(failures), pytrace=False)

    def reportinfo(self):
        return self.path, None, self.name


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    found = yield
    if not isinstance(found, list):
        return found
    tests = [TestInWorker.from_parent(collector, name=function.name) for function in found]
    for test, function in zip(tests, found, strict=True):
        test.own_markers += function.own_markers
    return tests
