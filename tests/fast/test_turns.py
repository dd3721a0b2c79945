"""`Turn` and `Turns` on a fake pool, whose engine is a queue of SDK messages."""

import asyncio
import json
from types import SimpleNamespace

import pytest

import service
from service import Question, Refusal, Settings, Turns
from tests.support.grammar import Story
from tests.support.messages import INIT, deltas, result, streamed
from translator import Failure, Stored


class FakePool:
    def __init__(self):
        self.messages, self.jobs, self.store = asyncio.Queue(), [], SimpleNamespace(problem=lambda: None)

    def play(self, *messages):
        for message in messages:
            self.messages.put_nowait(message)

    async def look_up(self, session_id):
        return Stored()

    async def run(self, job, translation):
        self.jobs.append(job)
        while not translation.decided:
            if isinstance(message := await self.messages.get(), Exception):
                raise message
            for event in translation.feed(message):
                job.emit(event)


pytestmark = pytest.mark.anyio


@pytest.fixture
def pool():
    return FakePool()


@pytest.fixture
def turns(pool, tmp_path):
    return Turns(Settings(workspace=tmp_path, max_concurrency=1), pool)


def question(key=None, **fields):
    return Question.parse(json.dumps({"message": "Hi"} | fields).encode(), key)


async def story(log):
    frames = b"".join([batch async for batch in log.read()])
    return Story(json.loads(frame[6:]) for frame in frames.split(b"\n\n")[:-1])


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
        await turn.events.until(lambda: turn.events.start)
    turn.stop("timeout")
    turn.stop("client_left")
    assert (await story(turn.events)).outcome == "timeout"
    assert not turns.running and not turns.slots.locked()


async def test_a_finished_turn_cannot_be_stopped(turns, pool):
    await turns.begin(question())
    (turn,) = turns.running
    pool.play(INIT, result())
    await turn.events.until(lambda: turn.finishing)
    turn.stop("timeout")
    assert (await story(turn.events)).outcome == "complete"


@pytest.mark.parametrize(("error", "code"), [(Failure("max_steps"), "max_steps"), (KeyError("bug"), "engine_failed")])
async def test_whatever_the_pool_raises_becomes_the_one_ending(turns, pool, error, code):
    pool.play(INIT, error)
    assert (await story(await turns.begin(question()))).outcome == code


async def test_a_conversation_runs_one_turn_at_a_time(turns, pool):
    asked = question(session_id="00000000-0000-4000-8000-000000000000")
    first, second = await asyncio.gather(turns.begin(asked), turns.begin(asked), return_exceptions=True)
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


async def test_kept_turns_leave_oldest_first_and_free_their_keys(turns, pool, monkeypatch):
    monkeypatch.setattr(service, "KEEP_BYTES", 250_000)
    logs = [await finished(turns, pool, key, "x" * 100_000) for key in "abc"]
    assert list(turns.kept.by_key) == ["b", "c"] and await turns.begin(question("b", stream=False)) is logs[1]
    huge = await finished(turns, pool, "d", "x" * 300_000)
    assert turns.kept.by_key == {"d": huge} and turns.kept.latest == {"s": huge}


async def test_a_kept_turn_expires(turns, pool, monkeypatch):
    monkeypatch.setattr(service, "KEEP_SECONDS", 0)
    await finished(turns, pool, "a")
    await asyncio.sleep(0.001)  # a later timer
    assert not turns.kept.by_key and not turns.kept.latest


async def test_a_turn_that_never_began_frees_its_key(turns, pool):
    pool.play(Failure("engine_failed"))
    assert (await story(await turns.begin(question("a")))).outcome == "engine_failed"
    assert (await story(await finished(turns, pool, "a"))).outcome == "complete"
