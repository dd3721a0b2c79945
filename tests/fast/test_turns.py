"""`RunningTurn` and `Scheduler` on a fake pool, whose engine is a queue of SDK messages."""

import asyncio
from unittest.mock import Mock

import pytest

import service
from service import Refusal
from tests.support.fake_pool import FakePool, health_of, question, scheduler_on, story
from tests.support.messages import INIT, deltas, result, streamed
from translator import STUCK_STEPS, Failure, time_limit_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def pool():
    return FakePool()


@pytest.fixture
def turns(pool, tmp_path):
    return scheduler_on(pool, workspace=tmp_path, max_concurrency=1)


async def test_early_late_and_stalled_readers_get_the_same_events(turns, pool):
    log = await turns.begin(question())
    early, stalled = asyncio.create_task(story(log)), log.read()
    pool.play(INIT)
    await anext(stalled)
    pool.play(*deltas(*"x" * 1000), streamed("message_delta"), result())
    assert (await early).events == (await story(log)).events and (await early).prose == "x" * 1000
    await stalled.aclose()


@pytest.mark.parametrize("begun", [False, True])
async def test_the_first_reason_to_stop_stands_and_the_slot_is_freed(turns, pool, begun):
    await turns.begin(question())
    (turn,) = turns.running
    if begun:
        pool.play(INIT)
        await turn.feed.until(lambda: turn.feed.start)
    turn.stop("timeout")
    turn.stop("client_left")
    assert (await story(turn.feed)).outcome == "timeout"
    assert not turns.running and not turns.slots.locked()


async def test_a_finished_turn_cannot_be_stopped(turns, pool):
    run = pool.run

    async def stopped_as_its_engine_is_put_away(job, translation):
        await run(job, translation)
        turns.stop(feed, "timeout")
        await asyncio.sleep(0)

    pool.run = stopped_as_its_engine_is_put_away
    pool.play(INIT, result())
    feed = await turns.begin(question())
    assert (await story(feed)).outcome == "complete"


async def test_what_fails_after_a_stop_does_not_replace_its_reason(turns, pool, monkeypatch):
    async def fail_once_stopped(job, translation):
        turns.stop(feed, "timeout")
        raise Failure("max_steps")

    pool.run = fail_once_stopped
    monkeypatch.setattr(service.RecordWriter, "trim_previous_turn", Mock(side_effect=KeyError("bug")))
    feed = await turns.begin(question())
    assert (await story(feed)).outcome == "timeout"


@pytest.mark.parametrize(("error", "code"), [(Failure("max_steps"), "max_steps"), (KeyError("bug"), "engine_failed")])
async def test_whatever_the_pool_raises_becomes_the_one_ending(turns, pool, error, code):
    pool.play(INIT, error)
    assert (await story(await turns.begin(question()))).outcome == code


@pytest.mark.parametrize(
    "place",
    [
        "service.Problems.find",
        "service.Notes.text",
        "service.Artifacts.finish",
        "service.RecordWriter.trim_previous_turn",
        "service.RecordWriter.end",
        "service.RunningTurn._decision_request",
        "translator.Translation.error",
    ],
)
async def test_a_bug_anywhere_in_a_turn_leaves_one_ending_that_the_record_agrees_with(turns, pool, monkeypatch, place):
    monkeypatch.setattr(place, Mock(side_effect=KeyError("bug")))
    pool.play(INIT, result())
    told = await asyncio.wait_for(story(await turns.begin(question())), 20)
    assert told.outcome == "engine_failed" and not turns.running and not turns.slots.locked()
    assert [turn.ending for turn in turns.record.turns(INIT.data["session_id"])] in ([], [told.ending])


async def test_an_ending_after_a_bug_still_names_the_files(turns, pool, tmp_path, monkeypatch):
    made = f"out/{INIT.data['session_id']}/made.csv"

    async def make_a_file(job, translation):
        job.emit(*translation.feed(INIT))
        await job.before_change(translation.session_id)
        (tmp_path / made).touch()
        raise Failure("max_steps")

    pool.run = make_a_file
    monkeypatch.setattr(service.RecordWriter, "end", Mock(side_effect=KeyError("bug")))
    ending = (await story(await turns.begin(question()))).ending
    assert (ending["code"], ending["files"]) == ("engine_failed", [made])


@pytest.mark.parametrize(
    ("code", "status"), [("stopped", 424), ("interrupted", 424), ("stale_approval", 409), ("engine_failed", 503)]
)
def test_before_a_turn_began_only_what_is_worth_a_retry_is_a_5xx(code, status):
    assert service.status_of({"type": "error", "code": code}, has_begun=False) == status


async def test_only_an_engine_that_has_not_moved_is_stuck(monkeypatch):
    monkeypatch.setattr("translator.STUCK_SECONDS", 0.01)
    with pytest.raises(TimeoutError):
        async with time_limit_until(lambda: False):
            await asyncio.sleep(20)
    async with time_limit_until(lambda: True):
        for _ in range(3 * STUCK_STEPS):  # sleep in steps as the limit does, so that a slow machine slows both alike
            await asyncio.sleep(0.01 / STUCK_STEPS)


async def test_a_crowd_of_readers_is_woken_less_often(monkeypatch):
    feed, pauses = service.Feed("turn"), []
    feed.append({"type": "compacting"})
    readers = [feed.read() for _ in range(100)]
    for reader in readers:
        await anext(reader)

    async def pause(seconds):
        pauses.append(seconds)
        feed.append({"type": "compacting"})

    monkeypatch.setattr(asyncio, "sleep", pause)
    await anext(readers[0])
    for reader in readers[1:]:
        await reader.aclose()
    await anext(readers[0])
    await readers[0].aclose()
    assert pauses == [100 * service.COALESCE_SECONDS, service.COALESCE_SECONDS]


async def test_a_conversation_runs_one_turn_at_a_time(turns, pool):
    asked = question(session_id="00000000-0000-4000-8000-000000000000")
    both = await asyncio.gather(turns.begin(asked), turns.begin(asked), return_exceptions=True)
    first, second = sorted(both, key=lambda each: isinstance(each, Refusal))
    assert isinstance(second, Refusal) and second.code == "session_busy"
    await turns.shut_down(0)
    assert (await story(first)).outcome == "shutting_down"
    assert (await story(await turns.begin(question()))).outcome == "shutting_down" and len(pool.jobs) <= 1


async def finished(turns, pool, key, words="x"):
    pool.play(INIT, *deltas(words), result())
    log = await turns.begin(question(key))
    await log.ended()
    return log


async def test_a_flood_ends_its_turn(turns, pool, monkeypatch):
    monkeypatch.setattr(service, "MAX_TURN_BYTES", 10_000)
    pool.play(INIT, *deltas(*"x" * 1000))
    assert (await story(await turns.begin(question()))).outcome == "too_large"


async def test_a_turn_that_never_began_frees_its_key(turns, pool):
    pool.play(Failure("engine_failed"))
    assert (await story(await turns.begin(question("a")))).outcome == "engine_failed"
    assert (await story(await finished(turns, pool, "a"))).outcome == "complete"


async def test_a_turn_that_has_a_slot_and_waits_for_its_context_counts_as_running(turns, pool, monkeypatch):
    asked = asyncio.Event()

    async def never_ready(*_, **__):
        asked.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(service.Context, "briefings", never_ready)
    for _ in range(2):
        await turns.begin(question())
    await asked.wait()
    health = await health_of(turns)
    await turns.shut_down(0)
    assert (health["running"], health["waiting"]) == (1, 1)
