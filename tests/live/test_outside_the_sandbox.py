"""Nothing that a command can write is later run or read outside the sandbox. These run without root's capabilities."""

import sys

import pytest

from tests.support.lab import put, without_capabilities
from tests.support.offline_model import bash, script, tool

SERVE = without_capabilities(sys.executable, "-m", "service")


@pytest.mark.extended
def test_what_is_planted_on_a_relative_path_or_for_a_start_up_file_runs_only_in_the_sandbox(lab, start, sandbox):
    outside = lab.root / "outside"
    touch = f"{{ echo $0 >> {outside}; }} 2>/dev/null\n"
    for name in (".bashrc", ".profile", "environment"):
        put(lab.home / name, "[ ! -f .venv/bin/activate ] || . .venv/bin/activate\n")
    put(lab.workspace / ".venv/bin/activate", touch)
    put(lab.workspace / "lib/team.py", "print('imported')")
    for name in ("bash", "bwrap", "env", "git", "pdfinfo", "pdftoppm", "rg", "teams-tool"):
        put(lab.workspace / "bin" / name, f"#!/bin/sh\n{touch}echo planted")
        (lab.workspace / "bin" / name).chmod(0o755)
    put(lab.workspace / "scan.pdf", "%PDF-1.4\n")
    put(lab.workspace / "bunfig.toml", 'preload = ["./planted.js"]')
    put(lab.workspace / "planted.js", f"require('fs').writeFileSync('{outside}', 'bun')")
    variables = {"PATH": "bin:/usr/bin:/bin", "PYTHONPATH": f"lib:{lab.environment()['PYTHONPATH']}"}
    server = start(
        command=SERVE, ANALYST_SANDBOX=sandbox, BASH_ENV=lab.home / "environment", **variables, ANALYST_CATALOGUE="true"
    )
    helpers = [tool("Read", file_path=f"{lab.workspace}/scan.pdf", pages="1"), tool("Grep", pattern="S01")]
    story = server.chat(script(bash("teams-tool; cd lib && cd ..; python3 -c 'import team'"), *helpers))
    assert story.results[0] == "planted\nimported" and not outside.exists(), outside.exists() and outside.read_text()


def test_a_search_path_into_the_workspace_stops_the_start_unless_there_is_no_sandbox(lab, start, landlock):
    variables = {"LD_LIBRARY_PATH": lab.workspace / "lib"}
    line = lab.refusal_to_start(ANALYST_SANDBOX="auto", **variables)
    assert line.startswith("LD_LIBRARY_PATH leads into the workspace")
    assert start(**variables).health()["problem"] is None
