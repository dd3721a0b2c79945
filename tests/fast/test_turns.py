"""`Turn` and `Turns` on a fake pool, whose engine is a queue of SDK messages."""

import asyncio
import json

import pytest

from service import Question, Refusal, Settings, Turns
from tests.support.grammar import Story
from tests.support.messages import INIT, deltas, result, streamed
from translator import Failure


class FakePool:
    def __init__(self):
        self.messages, self.jobs = asyncio.Queue(), []

    def play(self, *messages):
        for message in messages:
            self.messages.put_nowait(message)

    async def knows(self, session_id):
        return True

    async def run(self, job, translation):
        self.jobs.append(job)
        while not translation.decided:
            if isinstance(message := await self.messages.get(), Exception):
                raise message
            for event in translation.feed(message):
                job.emit(event)


pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def pool():
    return FakePool()


@pytest.fixture
def turns(pool, tmp_path):
    return Turns(Settings(workspace=tmp_path, max_concurrency=1), pool)


def question(**fields):
    return Question.parse(json.dumps({"message": "Hi"} | fields).encode())


async def story(log):
    frames = b"".join([batch async for batch in log.read()])
    return Story(json.loads(frame[6:]) for frame in frames.split(b"\n\n")[:-1])


async def test_early_late_and_stalled_readers_get_the_same_events(turns, pool):
    log = (await turns.begin(question())).log
    early, stalled = asyncio.create_task(story(log)), log.read()
    pool.play(INIT)
    await anext(stalled)
    pool.play(*deltas(*"x" * 1000), streamed("message_delta"), result())
    assert (await early).events == (await story(log)).events and (await early).prose == "x" * 1000
    await stalled.aclose()


@pytest.mark.parametrize("begun", [False, True])
async def test_the_first_reason_to_stop_stands_and_the_slot_is_freed(turns, pool, begun):
    turn = await turns.begin(question())
    if begun:
        pool.play(INIT)
        await turn.log.until(lambda: turn.log.frames)
    turn.stop("timeout")
    turn.stop("client_left")
    assert (await story(turn.log)).outcome == "timeout"
    assert not turns.running and not turns.slots.locked()


async def test_a_finished_turn_cannot_be_stopped(turns, pool):
    turn = await turns.begin(question())
    pool.play(INIT, result())
    await turn.log.until(lambda: turn.finishing)
    turn.stop("timeout")
    assert (await story(turn.log)).outcome == "complete"


@pytest.mark.parametrize(("error", "code"), [(Failure("max_steps"), "max_steps"), (KeyError("bug"), "engine_failed")])
async def test_whatever_the_pool_raises_becomes_the_one_ending(turns, pool, error, code):
    pool.play(INIT, error)
    assert (await story((await turns.begin(question())).log)).outcome == code


async def test_a_conversation_runs_one_turn_at_a_time(turns, pool):
    asked = question(session_id="00000000-0000-4000-8000-000000000000")
    first, second = await asyncio.gather(turns.begin(asked), turns.begin(asked), return_exceptions=True)
    assert isinstance(second, Refusal) and second.code == "session_busy"
    await turns.shut_down(0)
    assert (await story(first.log)).outcome == "shutting_down"
    assert (await story((await turns.begin(question())).log)).outcome == "shutting_down" and len(pool.jobs) <= 1
