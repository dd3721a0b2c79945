"""A pytest in a command's Python, which runs each test that it is asked for.

It reads a test's id from each line of its input, and answers with a line that lists the failures. Both are JSON.
"""

import json
import os
import sys

import pytest


class Worker:
    def __init__(self, answers):
        self._answers = answers
        self._failures = []

    def pytest_runtestloop(self, session):
        tests = {item.nodeid: item for item in session.items}
        for line in sys.stdin:
            item = tests[json.loads(line)]
            # With the session as what comes next, only the session's fixtures outlast the test.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=session)
            print(json.dumps(self._failures), file=self._answers, flush=True)
            self._failures.clear()
        session.testsfailed = 0  # each was reported, so the exit status tells only of the worker itself
        return True

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self._failures.append(report.longreprtext)


if __name__ == "__main__":
    with open(os.dup(1), "w") as answers, open("worker.log", "w") as log:
        os.dup2(log.fileno(), 1)
        options = ["-qs", "--noconftest", "-p", "no:cacheprovider", "--basetemp=tests"]
        sys.exit(pytest.main([*options, os.path.dirname(__file__)], plugins=[Worker(answers)]))
