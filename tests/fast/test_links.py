"""Whatever a command leaves in its folders, no request changes an input that it does not name."""

import asyncio
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import service
from service import Refusal
from tests.support.fake_pool import FakePool, components_on
from tests.support.lab import put

INPUTS = ("a", "b/a", "b/b/a")
WRITABLE = ("out/id", "team")
NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
TARGETS = st.sampled_from(["", "a", "b", "b/a", "b/b", "new", "out/id/a", "team/a", "latest/a", "../outside", "up"])
LEAVINGS = st.tuples(
    st.sampled_from(WRITABLE), NAMES, st.sampled_from(["relative", "absolute", "hard", "file", "pipe"]), TARGETS
)
# The operator's link `latest` leads to a conversation's folder.
REQUESTS = st.tuples(st.sampled_from(["PUT", "DELETE"]), st.sampled_from([*WRITABLE, "latest"]), NAMES)


def server_in(root):
    for name in INPUTS:
        put(root / "work" / name, "input")
    put(root / "outside/a", "outside")
    for folder in WRITABLE:
        (root / "work" / folder).mkdir(parents=True)
    (root / "work/latest").symlink_to("out/id")
    (root / "work/up").symlink_to("b")
    return components_on(FakePool(), workspace=root / "work", writable="team")


def leave(work, folder, name, kind, target):
    """Do what a command could, which is nothing outside its own folders."""
    path = work / folder / name
    if Path(os.path.realpath(path.parent)) != path.parent:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        match kind:
            case "relative":
                path.symlink_to(os.path.relpath(work / target, path.parent))
            case "absolute":
                path.symlink_to(work / target)
            case "hard":
                path.hardlink_to(work / "a")
            case "file":
                path.open("x").close()
            case "pipe":
                os.mkfifo(path)


async def request(server, method, name):
    async def body():
        yield b"edited"

    if method == "PUT":
        await server.edits.upload(name, body(), lambda _: None)
    else:
        await server.edits.remove(name, True, lambda _: None)


def all_but_the_agents(root):
    paths = [Path(folder, name) for folder, folders, files in os.walk(root) for name in folders + files]
    kept = [path for path in paths if not any(path.is_relative_to(root / "work" / each) for each in WRITABLE)]
    return {path: (path.lstat().st_ino, path.is_file() and path.read_text()) for path in kept}


@settings(max_examples=200)
@given(st.lists(LEAVINGS, min_size=2, max_size=8), st.lists(REQUESTS, min_size=2, max_size=8))
def test_no_request_changes_an_input_that_it_does_not_name(leavings, requests):
    async def send_all():
        for method, folder, name in requests:
            with suppress(Refusal), service.refusing(service.BAD_PATH, "invalid", "{cause}"):
                await request(server, method, f"{folder}/{name}")
        return await server.scanner.scan("")

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        server = server_in(root)
        for each in leavings:
            leave(root / "work", *each)
        before = all_but_the_agents(root)
        listing = asyncio.run(send_all())
        assert all_but_the_agents(root) == before
        assert all((root / "work" / path).read_text() != "outside" for path in listing)


@pytest.mark.anyio
async def test_an_upload_replaces_a_commands_link_and_follows_the_operators(tmp_path):
    server = server_in(tmp_path)
    (result := tmp_path / "work/out/id/data.csv").symlink_to("../../a")
    (tmp_path / "work/today").symlink_to("b/a")
    for name in ("latest/data.csv", "today", "up/b/a"):
        await request(server, "PUT", name)
    assert not result.is_symlink() and result.read_text() == "edited"
    assert [(tmp_path / "work" / name).read_text() for name in INPUTS] == ["input", "edited", "edited"]


@pytest.mark.anyio
@pytest.mark.parametrize("method", ["PUT", "DELETE"])
async def test_a_change_through_a_commands_link_is_refused_by_name(tmp_path, method):
    server = server_in(tmp_path)
    (tmp_path / "work/out/id/inputs").symlink_to("../..")
    with pytest.raises(Refusal, match="out/id/inputs is a link"):
        await request(server, method, "out/id/inputs/a")


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["None", "other"])
async def test_a_listing_stays_in_the_workspace(tmp_path, name):
    server = server_in(tmp_path)
    (tmp_path / "work" / name).symlink_to(tmp_path / "outside")
    assert await server.scanner.scan(f"{name}/") == {}


@pytest.mark.anyio
async def test_a_folder_that_becomes_a_link_in_mid_scan_is_not_entered(tmp_path, monkeypatch):
    server = server_in(tmp_path)
    (late := tmp_path / "work/team/late").mkdir()
    version_of = service.Version.of

    def swap_at_a_file(status):
        if not late.is_symlink():
            late.rmdir()
            late.symlink_to(tmp_path / "outside")
        return version_of(status)

    for number in range(50):  # so that some are met after the folder
        put(tmp_path / f"work/team/{number}", "")
    order = [entry.name for entry in os.scandir(late.parent)]
    for name in order[: order.index("late")]:
        (late.parent / name).unlink()
    monkeypatch.setattr(service.Version, "of", swap_at_a_file)
    assert "team/late/a" not in await server.scanner.scan("team/")
