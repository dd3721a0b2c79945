"""The workspace on a bare folder."""

import asyncio
import errno
import fcntl
import os
import uuid
from pathlib import Path
from unittest.mock import Mock

import pytest

import service
from service import BAD_PATH, Artifacts, refusing
from tests.support.fake_pool import FakePool, components_on


def server_in(folder, **settings):
    return components_on(FakePool(), workspace=folder, **settings)


def test_the_servers_own_fault_is_not_blamed_on_the_path():
    with pytest.raises(OSError, match="Input"), refusing(BAD_PATH, "not_found", "No such file."):
        raise OSError(errno.EIO, "Input/output error")


def test_a_link_planted_after_the_check_is_not_followed(tmp_path):
    workspace = server_in(tmp_path).workspace
    path = workspace.locate("late/file")
    (tmp_path / "late").symlink_to(tmp_path.parent)
    with pytest.raises(OSError, match="late") as caught, workspace.opened(path.parent):
        pass
    assert path == Path("late/file") and caught.value.errno in (errno.ENOTDIR, errno.ELOOP)


@pytest.mark.anyio
async def test_a_large_scan_holds_up_no_other_and_skips_other_conversations(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "SCAN_SLICE", 2)
    (theirs := tmp_path / f"out/{uuid.uuid4()}").mkdir(parents=True)
    for number in range(1000):
        (theirs / str(number)).touch()
    server, events = server_in(tmp_path, writable="."), []
    listing, artifacts = asyncio.create_task(server.scanner.scan("")), Artifacts(server, events.append)
    await artifacts.begin(str(uuid.uuid4()))
    (theirs / "0").write_text("changed")
    await artifacts.finish(cut_short=True)
    assert not listing.done() and events == [] and len(await listing) == 1000


@pytest.mark.anyio
async def test_a_first_scan_that_fails_is_made_again(tmp_path, monkeypatch):
    events = []
    artifacts = Artifacts(server_in(tmp_path, writable="."), events.append)
    with monkeypatch.context() as patch:
        patch.setattr("os.scandir", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
        with pytest.raises(OSError, match="Too many"):
            await artifacts.begin("id")
    await artifacts.begin("id")
    (tmp_path / "made").touch()
    await artifacts.finish(cut_short=True)
    assert [event["path"] for event in events] == ["made"]


@pytest.mark.anyio
async def test_a_lock_that_is_never_released_is_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "LOCK_SECONDS", 0.05)
    (tmp_path / "kept").touch()
    server = server_in(tmp_path)
    with server.workspace.opened(Path()) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        with pytest.raises(service.Refusal, match="busy"):
            await server.edits.remove("kept", False, lambda _: None)
    assert (tmp_path / "kept").exists()


@pytest.mark.anyio
async def test_a_turn_looks_only_where_it_may_write(tmp_path, monkeypatch):
    (tmp_path / "inputs").mkdir()
    (tmp_path / "linked").symlink_to("inputs")
    monkeypatch.setattr(service, "opened_descriptor", opened := Mock(wraps=service.opened_descriptor))
    monkeypatch.setattr("os.scandir", scandir := Mock(wraps=os.scandir))
    await Artifacts(server_in(tmp_path, writable="team/reports:linked"), print).begin("id")
    assert scandir.call_count == opened.call_count  # each takes a descriptor, so it names no folder itself
    assert {Path(call.args[0]) for call in opened.call_args_list} == {tmp_path / "out/id", tmp_path / "team/reports"}


@pytest.mark.anyio
async def test_an_upload_whose_folder_is_deleted_meanwhile_is_a_conflict(tmp_path):
    (tmp_path / "in").mkdir()
    server = server_in(tmp_path)

    async def chunks():
        yield b"a,b"
        await server.edits.remove("in", True, lambda _: None)

    with pytest.raises(service.Refusal) as refused:
        await server.edits.upload("in/a.csv", chunks(), lambda _: None)
    assert (refused.value.status, os.listdir(tmp_path)) == (409, [])


@pytest.mark.anyio
async def test_so_is_a_deletion_whose_folder_gains_a_file(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    rmdir = os.rmdir
    monkeypatch.setattr("os.rmdir", lambda *path, **at: (tmp_path / "in/new").touch() or rmdir(*path, **at))
    with pytest.raises(service.Refusal) as refused:
        await server_in(tmp_path).edits.remove("in", True, lambda _: None)
    assert refused.value.status == 409 and (tmp_path / "in/new").exists()


@pytest.mark.anyio
async def test_a_file_whose_deletion_was_refused_is_announced_when_the_agent_removes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "LOCK_SECONDS", 0)
    server, events = server_in(tmp_path), []
    (chart := tmp_path / "out/id/chart.png").parent.mkdir(parents=True)
    chart.touch()
    artifacts = Artifacts(server, events.append)
    await artifacts.begin("id")
    with pytest.raises(service.Refusal, match="busy"):
        await server.edits.remove("out/id", True, lambda _: None)
    chart.unlink()
    await artifacts.finish(cut_short=True)
    assert events == [{"type": "artifact_removed", "path": "out/id/chart.png"}]
