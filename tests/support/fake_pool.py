"""A pool whose engine is a queue of SDK messages, for tests of turns that start no engine."""

import asyncio
import json
from unittest.mock import AsyncMock, Mock

from service import Components, Context, Question, Settings, Workspace, health
from tests.support.grammar import Story
from translator import Approvals, Transcript, Transcripts, config_dir


class FakePool:
    def __init__(self):
        self.messages, self.jobs = asyncio.Queue(), []
        self.transcripts = Mock(Transcripts, size=lambda _: 1, folders=lambda: [config_dir()])
        self.transcripts.path.return_value = config_dir() / "transcript.jsonl"
        self.approvals = Approvals(self.transcripts)
        self.config, self.warmer = Mock(sandbox=None), Mock()
        self.engines = Mock(release=AsyncMock(), idle={}, start_problem=None)

    def play(self, *messages):
        for message in messages:
            self.messages.put_nowait(message)

    async def look_up(self, session_id):
        return Transcript()

    def why_no_engine_can_start(self):
        return None

    async def run(self, job, translation):
        self.jobs.append(job)
        while not translation.decided:
            if isinstance(message := await self.messages.get(), Exception):
                raise message
            for event in translation.feed(message):
                job.emit(event)
        if translation.failure:
            raise translation.failure


def components_on(pool, **settings):
    settings = Settings(catalogue=False, **settings)
    config = Mock(bounds=settings.bounds, workspace=settings.workspace)
    return Components(settings, Workspace(settings.bounds), pool, Context(settings, config, None))


def scheduler_on(pool, **settings):
    return components_on(pool, **settings).scheduler


async def health_of(scheduler):
    response = await health(Mock(**{"app.state.components": scheduler.components}))
    return json.loads(response.body)


def question(key=None, **fields):
    return Question.parse(json.dumps({"message": "Hi"} | fields).encode(), key)


async def story(log):
    frames = b"".join([batch async for batch in log.read()])
    return Story(json.loads(frame[6:]) for frame in frames.split(b"\n\n")[:-1])
