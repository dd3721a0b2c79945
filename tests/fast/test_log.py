"""What the log records, and how it limits its size."""

import json
import logging

import claude_agent_sdk as sdk

from service import LOG_LIMIT_LINES, LOG_LIMIT_SECONDS, JsonLines, LogLimit


def record(error=None, **fields):
    return logging.makeLogRecord({"levelname": "ERROR", "exc_info": error and (type(error), error, None), **fields})


def test_a_bugs_traceback_is_kept_without_secrets_and_a_dead_engines_is_not(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "hush-hush")
    ours, theirs = (json.loads(JsonLines().format(record(kind("hush-hush")))) for kind in (KeyError, sdk.ProcessError))
    assert ours["traceback"] == "KeyError: '[secret]'" and "traceback" not in theirs


def test_a_repeating_fault_is_rationed_and_turns_are_not():
    ration = LogLimit()
    for created in (0, LOG_LIMIT_SECONDS):
        assert sum(ration.filter(record(name="asyncio", created=created)) for _ in range(500)) == LOG_LIMIT_LINES
        assert all(ration.filter(record(msg="turn", fields={}, created=created)) for _ in range(500))
