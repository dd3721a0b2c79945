"""The checks that keep an approved call from running twice.

Each is tested alone, because on a real engine the others would hide its failure.
"""

import json
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from tests.support.fake_pool import FakePool, question, scheduler_on, story
from translator import (
    DEFAULT_START,
    ApprovalAnswer,
    Approvals,
    Bounds,
    CallGuard,
    Failure,
    Job,
    Transcripts,
    approval_of,
)

pytestmark = pytest.mark.anyio
SESSION = "00000000-0000-4000-8000-000000000000"
CALL = approval_of("deferred", "Bash", {"command": "true"})
WAITING = Mock(deferred_call=CALL)
YES, NO = ApprovalAnswer(SESSION, CALL, approved=True), ApprovalAnswer(SESSION, CALL, approved=False)


@pytest.fixture
def transcripts(tmp_path):
    return Mock(Transcripts, side_folder=lambda _: tmp_path / "receipts", size=lambda _: 1)


@pytest.mark.parametrize(("first", "second"), [(YES, YES), (YES, NO), (NO, YES)])
def test_a_calls_first_receipt_stands(transcripts, first, second):
    Approvals(transcripts).spend(first)
    with pytest.raises(Failure, match="stale_approval"):
        Approvals(transcripts).spend(second)


async def test_a_yes_gets_no_receipt_if_its_turn_cannot_run(transcripts, tmp_path):
    pool = FakePool()
    pool.approvals, pool.look_up = Approvals(transcripts), AsyncMock(return_value=WAITING)
    turns = scheduler_on(pool, workspace=tmp_path / "missing")
    feed = await turns.begin(question(message=None, session_id=SESSION, approve="deferred"))
    assert (await story(feed)).outcome == "workspace_missing"
    assert pool.approvals.pending(SESSION, WAITING) == CALL


def guard_in_a_turn(said, before_change=None):
    job = Job(None, SESSION, said, "auto", DEFAULT_START, {}, Mock(), before_change or AsyncMock())
    guard = CallGuard(job, Bounds(Path()), Mock(for_commands=Path("/drafts")))
    guard.begin(job, SESSION)
    return guard


async def verdicts(guard, *tool_ids):
    rulings = [await guard.on_call(CALL, tool_id, None) for tool_id in tool_ids]
    return [each["hookSpecificOutput"]["permissionDecision"] if each else "run" for each in rulings]


async def test_the_guard_runs_the_approved_call_once_and_no_other_in_its_place():
    assert await verdicts(guard_in_a_turn(YES), "deferred", "deferred", "next") == ["run", "deny", "run"]
    assert await verdicts(guard_in_a_turn(YES), "other", "deferred") == ["deny", "deny"]


async def test_the_guard_never_runs_a_call_that_had_a_no():
    assert await verdicts(guard_in_a_turn(NO), "deferred", "next") == ["deny", "run"]


async def test_the_guard_runs_nothing_once_its_turn_is_stopped():
    stopped_in_the_first_scan = AsyncMock(side_effect=lambda _: guard.end())
    guard = guard_in_a_turn(None, stopped_in_the_first_scan)
    assert await verdicts(guard, "during", "after") == ["deny", "deny"]


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [("Write", {"file_path": "sales.csv"}, "read-only"), ("Bash", json.loads("[" * 201 + "]" * 201), "200 deep")],
)
async def test_a_yes_lifts_no_other_check(name, arguments, reason):
    call = approval_of("deferred", name, arguments)
    assert reason in str(
        await guard_in_a_turn(ApprovalAnswer(SESSION, call, approved=True)).on_call(call, "deferred", None)
    )
