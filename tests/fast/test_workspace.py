"""The workspace on a bare folder."""

import asyncio
import errno
import uuid
from pathlib import Path

import pytest

import service
from service import Artifacts, Workspace, refusing, under


def test_the_servers_own_fault_is_not_blamed_on_the_path():
    with pytest.raises(OSError, match="Input"), refusing("not_found", "No such file."):
        raise OSError(errno.EIO, "Input/output error")


def test_a_link_planted_after_the_check_is_not_followed(tmp_path):
    workspace = Workspace(tmp_path)
    path = workspace.locate("late/file")
    (tmp_path / "late").symlink_to(tmp_path.parent)
    with pytest.raises(OSError, match="late") as caught, workspace.opened(path.parent):
        pass
    assert path == Path("late/file") and caught.value.errno in (errno.ENOTDIR, errno.ELOOP)


@pytest.mark.anyio
async def test_a_large_scan_holds_up_no_other_and_skips_other_conversations(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "SCAN_SLICE", 10)
    (theirs := tmp_path / f"out/{uuid.uuid4()}").mkdir(parents=True)
    for number in range(1000):
        (theirs / str(number)).touch()
    workspace, events = Workspace(tmp_path), []
    listing, artifacts = asyncio.create_task(workspace.scan(under(""))), Artifacts(workspace, events.append)
    await artifacts.begin(str(uuid.uuid4()))
    (theirs / "0").write_text("changed")
    await artifacts.finish(cut_short=True)
    assert not listing.done() and events == [] and len(await listing) == 1000
