"""Programs that run outside the sandbox must load nothing that a command can change."""

import sys

import pytest
from sandbox import choose, survey, trial

from translator import KIT, run_program


def way_out_of_the_sandbox(workspace):
    return survey.code_loaded_from(str(workspace), sys.path, "/usr/config")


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
    assert way_out_of_the_sandbox(workspace).startswith(f"{name} leads into the workspace")


@pytest.mark.parametrize("value", ["", "lib", "/usr/lib:", "{}/workspace-2", "{}/loop/lib"])
def test_one_that_does_not_is_let_be(workspace, monkeypatch, value):
    monkeypatch.setenv("PYTHONPATH", value.format(workspace.parent))
    assert way_out_of_the_sandbox(workspace) is None


def test_the_folder_that_python_was_started_in_and_the_kit_count_too(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(sys, "path", [""])
    assert "import path" in way_out_of_the_sandbox(workspace)
    assert "own code" in way_out_of_the_sandbox(KIT)


def test_the_servers_own_helpers_get_no_relative_entry(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "lib:/usr/lib:")
    assert run_program(["sh", "-c", "echo $PYTHONPATH"]).stdout == b"/usr/lib\n"


def test_no_sandbox_works_if_the_engines_shell_cannot_run(tmp_path, monkeypatch):
    (shell := tmp_path / "bash").touch(0o600)
    monkeypatch.setattr(choose, "SHELL", shell)
    with pytest.raises(trial.Failed, match="not executable"):
        choose.first_that_works(("landlock",), b"")
