"""What has no wall must load nothing that a command can change."""

import sys
from unittest.mock import Mock

import pytest

from translator import KIT, Bubblewrap, EngineError, TempFolders, stderr_if_failed, way_round_the_wall


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "in").symlink_to("workspace/lib")
    (tmp_path / "workspace/out").symlink_to("/usr")
    (tmp_path / "through").symlink_to("workspace/out")
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [])
    return tmp_path / "workspace"


@pytest.mark.parametrize("name", ["PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "BASH_ENV", "HOME", "TMPDIR"])
@pytest.mark.parametrize(
    "entry", ["{}/workspace", "{}/in/more", "{}/workspace/out/bin", "{}/through/bin", "workspace/a"]
)
def test_a_variable_that_leads_in_by_any_way_is_named(workspace, monkeypatch, name, entry):
    monkeypatch.setenv(name, "/usr/lib:" + entry.format(workspace.parent))
    assert way_round_the_wall(workspace).startswith(f"{name} leads into the workspace")


@pytest.mark.parametrize("value", ["", "lib", "/usr/lib:", "{}/workspace-2", "{}/loop/lib"])
def test_one_that_does_not_is_let_be(workspace, monkeypatch, value):
    monkeypatch.setenv("PYTHONPATH", value.format(workspace.parent))
    assert way_round_the_wall(workspace) is None


def test_the_folder_that_python_was_started_in_and_the_kit_count_too(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(sys, "path", [""])
    assert "import path" in way_round_the_wall(workspace)
    assert "own code" in way_round_the_wall(KIT)


def test_the_servers_own_helpers_get_no_relative_entry(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "lib:/usr/lib:")
    assert stderr_if_failed(["sh", "-c", "echo $PYTHONPATH >&2; false"]) == "/usr/lib"


@pytest.mark.anyio
async def test_no_engine_is_kept_or_started_once_its_shell_cannot_run(tmp_path, monkeypatch):
    (shell := tmp_path / "bash").touch(0o700)
    monkeypatch.setattr("translator.SHELL", shell)
    config = Mock(workspace=tmp_path, wall=Bubblewrap(mounts_proc=True), temp_root=tmp_path / "temp")
    folders = TempFolders(config, "session")
    await folders.create()
    assert folders.intact()
    shell.chmod(0o600)
    assert not folders.intact()
    folders.remove()
    with pytest.raises(EngineError, match="not executable"):
        await TempFolders(config, "session").create()
