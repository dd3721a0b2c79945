"""The record of turns, in a temporary folder with no server. Each replica is a `Scheduler` on a fake pool."""

import asyncio
import errno
import gc
import os
import random
import time
import uuid
import weakref
from unittest.mock import AsyncMock, Mock

import claude_agent_sdk as sdk
import pytest

import service
from service import Refusal
from tests.support.fake_pool import FakePool, health_of, question, scheduler_on, story
from tests.support.lab import eventually
from tests.support.messages import deltas, result, streamed
from translator import Failure

pytestmark = pytest.mark.anyio
SESSION = str(uuid.UUID(int=7))
INIT = sdk.SystemMessage("init", {"session_id": SESSION})
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def replica(tmp_path):
    return lambda **settings: scheduler_on(FakePool(), workspace=tmp_path, **settings)


async def begun(turns, key=None, **fields):
    events = await turns.begin(question(key, **fields))
    turns.pool.play(INIT)
    await events.until(lambda: events.start)
    return events


def answer(turns, words="x"):
    turns.pool.play(*deltas(*words), streamed("message_delta"), result())


async def finished(turns, key=None, words="x", **fields):
    events = await begun(turns, key, **fields)
    answer(turns, words)
    return await story(events)


def rejoin(turns):
    return turns.record.feed_of(turns.record.latest(SESSION))


def outcomes(turns):
    return [turn.ending and turn.ending.get("code", "complete") for turn in turns.record.turns(SESSION)]


async def frames(events, after=""):
    return b"".join([batch async for batch in events.read(events.frames_up_to(after), ids=True)])


async def test_readers_of_another_replicas_turn_share_one_follower_and_get_the_same_frames(replica):
    one, other = replica(), replica()
    own = await begun(one)
    followed = rejoin(other)
    assert rejoin(other) is followed is not own and rejoin(one) is own
    leaver, *readers = (asyncio.create_task(frames(followed)) for _ in range(3))
    await followed.until(lambda: followed.start)
    leaver.cancel()
    answer(one, ["short", "é" * 100_000, *"x" * 1000])
    assert await asyncio.gather(*readers) == [await frames(own)] * 2


async def test_a_finished_turn_holds_no_memory_and_no_descriptor(replica):
    turns = replica()
    held = [weakref.ref(await begun(turns, "key"))]
    answer(turns)
    await asyncio.gather(*turns.running.values())
    turns.pool.jobs.clear()
    gc.collect()
    descriptors = len(os.listdir("/dev/fd"))
    await story(rejoin(turns))
    held.append(weakref.ref(rejoin(turns)))  # a reader who leaves at once

    def all_are_freed():
        gc.collect()
        return [events() for events in held] == [None, None]

    eventually(all_are_freed)  # the thread that read the file lets go of the feed just after it has answered
    assert len(os.listdir("/dev/fd")) == descriptors


async def test_a_file_cut_anywhere_gives_the_start_of_its_events_and_then_interrupted(replica):
    whole = (await finished(replica(), words="abcdef")).events
    path = replica().record.latest_path(SESSION)
    content = path.read_bytes()
    for length in random.Random(1).sample(range(content.index(b"\n"), len(content)), 40):
        path.write_bytes(content[:length])
        *before, ending = (await story(rejoin(replica()))).events
        assert before == whole[: len(before)] and ending["code"] == "interrupted"
        assert replica().record.latest(SESSION).ending == ending


async def test_a_reader_who_had_more_than_reached_the_disk_gets_only_the_ending(replica):
    await finished(replica())
    events = rejoin(replica())
    assert (await frames(events, after=events.ending_id.replace("end", "99"))).count(b"data: ") == 1


@pytest.mark.parametrize(
    "junk", [b"\0\xff{", b"[]", b"null", b'{"type": "session_start"}', b'{"type": 1}', b"[" * 9999]
)
async def test_a_damaged_line_costs_that_line_or_that_turn(replica, junk):
    await finished(replica(), words="ab")
    path = replica().record.latest_path(SESSION)
    lines = path.read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[:3], junk, *lines[4:]]))
    assert b"".join([batch async for batch in rejoin(replica()).read()]).count(b"text_delta") == 1
    path.write_bytes(b"\n".join([junk, *lines[1:]]))
    assert rejoin(replica()) is None
    assert (await finished(replica(), session_id=SESSION)).outcome == "complete"
    assert outcomes(replica()) == [None, "complete"]


async def test_a_read_that_fails_ends_its_readers_and_no_later_one(replica, monkeypatch):
    await finished(replica(), words="ab")
    turns = replica()
    with monkeypatch.context() as patch:
        patch.setattr("os.pread", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
        broken = rejoin(turns)
        assert "Stale file handle" in (await story(broken)).ending["message"]
    assert (await story(rejoin(turns))).outcome == "complete"
    assert broken.ending_id != rejoin(turns).ending_id  # with the same id, a client would be told that it has seen all


@pytest.mark.parametrize("damage", [lambda path: path.symlink_to(path.name), os.mkdir], ids=["loop", "folder"])
async def test_an_unreadable_latest_turn_makes_its_conversation_busy_only_while_it_runs(replica, monkeypatch, damage):
    monkeypatch.setattr(service, "HANDOVER_SECONDS", 0)
    one, other = replica(), replica()
    feed = await begun(one)
    path = one.record.latest_path(SESSION)
    path.unlink()
    damage(path)
    with pytest.raises(Refusal, match="session_busy"):
        await other.begin(question(session_id=SESSION))
    assert (await story(await other.stop_latest(SESSION))).outcome == "stopped"
    await feed.ended()
    assert (await finished(other, session_id=SESSION)).outcome == "complete"


def as_if_killed(turns, key, lines, age=0):
    """Cut the file of the key's turn to its first lines, as if its server was killed `age` seconds ago."""
    path = turns.record.holder_of(key).path
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:lines]))
    os.utime(path, (time.time() - age,) * 2)


@pytest.mark.parametrize(("lines", "outcome"), [(1, "complete"), (2, "interrupted")], ids=["queued", "admitted"])
async def test_a_killed_turn_keeps_its_key_once_it_had_a_slot(replica, lines, outcome):
    await finished(replica(), "key")
    as_if_killed(replica(), "key", lines)
    turns = replica()
    turns.pool.play(INIT, result())
    ending = (await story(await turns.begin(question("key")))).ending
    assert (ending.get("code", "complete"), len(turns.pool.jobs)) == (outcome, outcome == "complete")
    assert ("new key" in ending.get("message", "")) == (outcome == "interrupted")


async def test_a_turn_whose_slot_cannot_be_put_on_record_asks_nothing(replica, monkeypatch):
    turns = replica()
    feed = await turns.begin(question("key"))
    monkeypatch.setattr(turns.problems, "find", lambda: None)
    monkeypatch.setattr(service.RecordWriter, "_flush", Mock(side_effect=FULL))
    assert ((await story(feed)).outcome, turns.pool.jobs) == ("disk_full", [])


async def test_a_key_that_cannot_be_read_is_not_taken_for_free(replica):
    await finished(replica(), "key")
    turns = replica()
    path = turns.record.holder_of("key").path
    path.unlink()
    path.symlink_to(path.name)
    assert ((await story(await turns.begin(question("key")))).outcome, turns.pool.jobs) == ("disk_full", [])


async def test_nor_is_one_whose_events_cannot(replica, monkeypatch):
    await finished(replica(), "key")
    turns = replica()
    monkeypatch.setattr("os.dup", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
    turns.pool.play(INIT, result())
    assert ((await story(await turns.begin(question("key")))).outcome, turns.pool.jobs) == ("disk_full", [])


async def test_a_deletion_that_cannot_have_a_key_loses_nothing(replica, monkeypatch):
    monkeypatch.setattr(service, "LOCK_SECONDS", 0.05)
    turns = replica()
    await finished(turns, "key")
    turns.pool.transcripts.path(SESSION).touch()
    async with replica().record.locked(key_digest=service.sha256_of("key")):
        with pytest.raises(Refusal, match="busy"):
            await turns.delete(SESSION)
    assert turns.pool.transcripts.path(SESSION).exists() and outcomes(turns) == ["complete"]


async def test_a_turn_that_cannot_be_set_up_leaves_its_conversation_free(replica, monkeypatch):
    await finished(replica())
    with monkeypatch.context() as patch:
        patch.setattr(service, "TurnStats", Mock(side_effect=KeyError("bug")))
        with pytest.raises(KeyError, match="bug"):
            await replica().begin(question(session_id=SESSION))
    assert outcomes(replica()) == ["complete", "engine_failed"]


async def test_a_key_that_comes_with_other_fields_is_refused(replica):
    await finished(replica(), "key")
    with pytest.raises(Refusal, match="other fields"):
        await replica().begin(question("key", mode="plan"))


async def test_a_quoted_key_is_the_bare_one(replica):
    turns = replica()
    first = await finished(turns, "new")
    assert (await story(await turns.begin(question('"new"')))).events == first.events


@pytest.mark.parametrize(("age", "waits"), [(0, True), (100, False)])
async def test_a_follow_up_waits_for_a_killed_servers_engine_only_just_after_the_kill(replica, monkeypatch, age, waits):
    await finished(replica(), "key")
    as_if_killed(replica(), "key", 3, age)
    monkeypatch.setattr(service, "ORPHAN_SECONDS", 50)
    monkeypatch.setattr(asyncio, "sleep", sleep := AsyncMock())
    await replica().record.latest_once_settled(SESSION)
    assert (sleep.call_args.args[0] > 0) == waits


async def test_a_held_lock_holds_up_only_its_own_conversation_or_key(replica, monkeypatch):
    monkeypatch.setattr(service, "LOCK_SECONDS", 0.05)
    frozen, other = replica(), replica()
    await finished(other)
    async with frozen.record.locked(session_id=str(uuid.UUID(int=8)), key_digest=service.sha256_of("held")):
        assert (await finished(other, "free", session_id=SESSION)).outcome == "complete"
        with pytest.raises(Refusal, match="busy"):
            await other.begin(question("held"))
    async with frozen.record.locked(session_id=SESSION):
        for request in (other.begin(question(session_id=SESSION)), other.delete(SESSION)):
            with pytest.raises(Refusal, match="busy"):
                await request


async def test_a_lock_has_one_holder_though_its_file_comes_and_goes(replica):
    inside = []

    async def hold():
        async with replica().record.locked(key_digest="key"):
            inside.append(1)
            await asyncio.sleep(0.02)
            assert inside.pop() and not inside

    first = [asyncio.create_task(hold()) for _ in range(3)]
    await first[0]
    await asyncio.gather(hold(), *first)


@pytest.mark.parametrize("part", ["running", "keys"])
async def test_health_tries_each_part_of_the_record_and_leaves_nothing(replica, config_dir, part):
    turns = replica()
    assert (await health_of(turns))["problem"] is None
    (folder,) = config_dir.glob("analyst-stream/*")
    assert sorted(path.name for path in folder.rglob("*")) == ["keys", "running"]
    (folder / part).rename(config_dir / "aside")
    (folder / part).symlink_to(part)
    assert "cannot be stored" in (await health_of(turns))["problem"]


@pytest.mark.parametrize(("freed", "outcome"), [(True, "complete"), (False, "disk_full")])
async def test_a_full_disk_leaves_no_gap_and_the_record_agrees_with_the_stream(replica, monkeypatch, freed, outcome):
    turns = replica()
    events = await begun(turns, mode="plan")
    with monkeypatch.context() as full:
        full.setattr(service.RecordWriter, "_flush", Mock(side_effect=FULL))
        turns.pool.play(*deltas(*"kept"))
        await events.until(lambda: events.count == 5)
        if freed:
            full.undo()
        answer(turns, "")
        seen = await story(events)
    replayed = await story(rejoin(replica()))
    assert (seen.prose, seen.outcome, replayed.outcome) == ("kept", outcome, outcome)
    assert replayed.events == seen.events if freed else replayed.ending["message"] == seen.ending["message"]


async def test_a_plan_whose_ending_does_not_fit_is_not_left_on_record(replica, monkeypatch):
    write = os.write

    def fill_up_in_the_ending(descriptor, data):
        room = data.find(b'{"type": "complete"')
        if room == 0:
            raise FULL
        return write(descriptor, data[:room] if room > 0 else data)

    monkeypatch.setattr(os, "write", fill_up_in_the_ending)
    for told in (await finished(replica(), mode="plan"), await story(rejoin(replica()))):
        assert (told.outcome, told.of("plan_proposed")) == ("disk_full", [])


@pytest.mark.parametrize("call", ["os.link", "fcntl.flock"])
@pytest.mark.parametrize("key", [None, "key"])
async def test_a_volume_without_links_or_locks_is_named_before_any_turn_is_paid_for(replica, monkeypatch, call, key):
    monkeypatch.setattr(call, Mock(side_effect=OSError(errno.EOPNOTSUPP, "Operation not supported")))
    turns = replica()
    ending = (await story(await turns.begin(question(key)))).ending
    assert ending["code"] == "disk_full" and "flock and hard links" in ending["message"]
    assert turns.problems.find().message == ending["message"] and turns.pool.jobs == []


async def test_a_follow_up_that_was_overtaken_as_it_read_the_conversation_is_refused(replica):
    slow, quick = replica(), replica()
    await finished(quick)
    look_up = slow.pool.look_up

    async def overtaken(session_id):
        await finished(quick, session_id=SESSION)  # it could have left an approval pending
        return await look_up(session_id)

    slow.pool.look_up = overtaken
    with pytest.raises(Refusal, match="session_busy"):
        await slow.begin(question(session_id=SESSION))


async def test_a_request_that_its_own_retry_overtook_gets_that_turn_by_its_key(replica):
    slow, quick = replica(), replica()
    await finished(quick)
    look_up, retries = slow.pool.look_up, []

    async def overtaken(session_id):
        retries.append(await finished(quick, "key", session_id=SESSION))
        return await look_up(session_id)

    slow.pool.look_up = overtaken
    told = await story(await slow.begin(question("key", session_id=SESSION)))
    assert (told.events, slow.pool.jobs) == (retries[0].events, [])


async def test_a_follow_up_waits_for_another_replica_to_notice_a_hang_up(replica, monkeypatch):
    monkeypatch.setattr(service, "HANDOVER_SECONDS", 20)
    one, other = replica(), replica()
    abandoned = await begun(one)
    follow_up = asyncio.create_task(finished(other, session_id=SESSION))
    await asyncio.sleep(0)  # it finds the turn running
    one.stop(abandoned, "client_left")
    await follow_up
    assert outcomes(other) == ["client_left", "complete"]


async def test_past_the_handover_a_follow_up_waits_only_for_a_turn_that_is_stopping(replica, monkeypatch):
    monkeypatch.setattr(service, "HANDOVER_SECONDS", 0)
    one, other = replica(), replica()
    abandoned = await begun(one)
    with pytest.raises(Refusal, match="session_busy"):
        await other.begin(question(session_id=SESSION))
    one.stop(abandoned, "client_left")
    await finished(other, session_id=SESSION)
    assert outcomes(other) == ["client_left", "complete"]


async def test_a_turn_that_ends_just_after_it_is_read_as_running_leaves_its_conversation_free(replica, monkeypatch):
    monkeypatch.setattr(service, "HANDOVER_SECONDS", 0)
    one, other = replica(), replica()
    abandoned = await begun(one)
    readings = [other.record.latest(SESSION)]
    one.stop(abandoned, "client_left")
    await asyncio.gather(*one.running.values())
    other.record.latest = lambda session_id: readings.pop() if readings else one.record.latest(session_id)
    await finished(other, session_id=SESSION)
    assert readings == [] and outcomes(other) == ["client_left", "complete"]


async def test_a_refusal_at_the_door_leaves_nothing_and_one_in_the_queue_is_on_record(replica):
    await finished(replica())
    turns = replica(max_concurrency=1, queue_seconds=0.05)
    await turns.begin(question())
    assert (await story(await turns.begin(question("key", session_id=SESSION)))).outcome == "busy"
    await turns.shut_down(0)
    assert (await story(await turns.begin(question("key", session_id=SESSION)))).outcome == "shutting_down"
    assert outcomes(turns) == ["complete", "busy"]


async def test_an_earlier_turn_is_trimmed_and_its_key_keeps_all_of_it(replica):
    first = await finished(replica(), "key", "x" * 1000)
    await finished(replica(), session_id=SESSION)
    earlier, _ = replica().record.turns(SESSION)
    assert earlier.ending == first.ending and earlier.path.stat().st_size < 2000
    assert (await story(await replica().begin(question("key")))).events == first.events


async def test_a_failure_is_replayed_and_says_so_only_if_its_turn_began(replica):
    turns = replica()
    turns.pool.play(Failure("engine_failed"), INIT, Failure("max_steps"))
    unbegun, failed, replayed = [await story(await turns.begin(question("key"))) for _ in range(3)]
    assert "Idempotency-Key" not in unbegun.ending["message"] and "new key" in failed.ending["message"]
    assert replayed.events == failed.events and len(turns.pool.jobs) == 2


async def test_a_silent_turn_keeps_its_keys_time_recent(replica):
    turns = replica()
    await begun(turns, "key")
    path = turns.record.holder_of("key").path
    os.utime(path, (0, 0))
    async with asyncio.timeout(20):
        while path.stat().st_mtime == 0:
            await asyncio.sleep(0.01)
    assert turns.record.holder_of("key").running
    await turns.shut_down(0)


async def test_the_sweep_takes_old_keys_and_leftovers_but_nothing_in_use(replica, config_dir):
    turns = replica()
    for key in ("expired", "recent"):
        await finished(turns, key)
    running = await turns.begin(question("running"))
    (folder,) = config_dir.glob("analyst-stream/*")
    turn_id = running.ending_id.removesuffix("-end")
    await running.until(lambda: running.admitted)
    (folder / "rehearsal0").mkdir()
    for name in ("left", "left.stop", f"{turn_id}.stop", "held.lock"):
        (folder / "running" / name).touch()
    for path in [*folder.glob("running/*"), folder / "rehearsal0", folder / "keys" / service.sha256_of("expired")]:
        os.utime(path, (0, 0))
    for turn in turns.running:
        turn._writer.heartbeat = lambda: False  # as if it were frozen
    await turns.record.remove_expired()
    assert (folder / "running" / turn_id).stat().st_mtime > 0  # so that its key would outlast a kill
    assert set(os.listdir(folder / "running")) == {turn_id, f"{turn_id}.stop", "held.lock"}
    assert set(os.listdir(folder / "keys")) == {service.sha256_of("recent"), service.sha256_of("running")}
    assert not (folder / "rehearsal0").exists()
    assert outcomes(turns) == ["complete"] * 2
    await turns.shut_down(0)


async def test_deleting_a_conversation_frees_its_keys_but_not_one_that_has_moved_on(replica, config_dir):
    turns = replica()
    await finished(turns, "own")
    await finished(turns, "moved", session_id=SESSION)
    later = replica(key_seconds=0)
    await later.begin(question("moved"))
    await turns.delete(SESSION)
    assert turns.record.holder_of("own") is None and turns.record.holder_of("moved").running
    assert not list(config_dir.rglob(SESSION))
    await later.shut_down(0)
