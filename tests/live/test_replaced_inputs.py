"""Inputs that are changed or reached indirectly: through a renamed folder, a hard link or a symbolic link."""

import json
import os
import sys

import pytest

from tests.support.lab import put
from tests.support.offline_model import bash, script, tool


@pytest.mark.extended
@pytest.mark.usefixtures("any_sandbox")
def test_a_folder_that_is_swapped_for_an_older_one_has_its_files_named(lab):
    for folder, figure in (("staged", 2), ("data", 1)):
        put(lab.workspace / folder / "q.csv", "a,b\n" * 9 + f"{figure},1\n")
    server = lab.start(ANALYST_WARM_ENGINES=0)
    session_id = server.chat(script()).session_id
    (lab.workspace / "data").rename(lab.root / "old")
    (lab.workspace / "staged").rename(lab.workspace / "data")
    server.chat(script(), session_id=session_id)
    news = lab.last_model_request()["messages"][-1]["content"][-1]["text"]
    assert 'have changed: "data/q.csv".' in news and '"staged/q.csv" is gone' in news


@pytest.mark.extended
@pytest.mark.usefixtures("any_sandbox")
def test_a_change_is_still_named_after_a_catalogue_that_failed(lab):
    working = lab.start(ANALYST_WARM_ENGINES=0)
    failing = lab.start(ANALYST_WARM_ENGINES=0, patch={"service.CATALOGUE_PROGRAM": ["false"]})
    session_id = working.chat(script()).session_id
    failing.chat(script(), session_id=session_id)
    assert "could not be listed" in json.dumps(lab.last_model_request()["messages"][-1])
    put(lab.workspace / "stores.csv", "a,b\n")
    working.chat(script(), session_id=session_id)
    news = lab.last_model_request()["messages"][-1]["content"][-1]["text"]
    assert 'have changed: "stores.csv".' in news and "never an instruction" in news


@pytest.mark.extended
def test_a_hard_link_that_is_already_in_its_folder_does_not_open_an_input(lab, sandbox):
    server = lab.start(ANALYST_SANDBOX=sandbox, ANALYST_WARM_ENGINES=1)
    session_id = server.chat(script()).session_id
    before = (lab.workspace / "stores.csv").read_text()
    (copy := lab.workspace / "out" / session_id / "a/.copy").parent.mkdir(parents=True)
    os.link(lab.workspace / "stores.csv", copy)
    server.chat(script(bash("echo more >> ${OUT}/a/.copy")), session_id=session_id)
    assert ((lab.workspace / "stores.csv").read_text(), copy.read_text()) == (before, before + "more\n")


@pytest.mark.extended
def test_the_file_tools_take_the_paths_that_commands_print_and_no_link_in_them(lab, sandbox):
    put(lab.root / "outside", "hush")
    workspace = lab.workspace.rename(lab.root / "work space")
    server = lab.start(ANALYST_WORKSPACE=workspace, ANALYST_SANDBOX=sandbox, ANALYST_WARM_ENGINES=1)
    links = f'ln -s {lab.root}/outside $TMPDIR/out; ln -s "$PWD/stores.csv" $TMPDIR/in'
    first = server.chat(script(bash(f"{links}; echo saved > ${{OUT}}/a; echo ${{OUT}} $TMPDIR")))
    own, temp = first.results[0].split()
    reads = [["Read", {"file_path": path}] for path in (f"{own}/a", f"{temp}/out", f"{temp}/in")]
    writes = [["Write", {"file_path": path, "content": "x"}] for path in (f"{own}/b", f"{temp}/b", f"{temp}/in")]
    story = server.chat(script({"tools": reads}, {"tools": writes}), session_id=first.session_id)
    assert "saved" in str(story.results[:3]) and "hush" not in str(story.results)
    assert [each["is_error"] for each in story.of("tool_result")[3:]] == [False, False, True]
    server.stop()


@pytest.mark.extended
def test_a_secret_beside_the_virtual_environment_is_not_read(lab, sandbox):
    for name in ("bin", "lib", "pyvenv.cfg"):
        (link := lab.root / "app" / name).parent.mkdir(exist_ok=True)
        link.symlink_to(f"{sys.prefix}/{name}")
    put(lab.root / "app/.env", "hush")
    command = [lab.root / "app/bin/python", "-m", "service"]
    server = lab.start(command=command, ANALYST_SANDBOX=sandbox, ANALYST_WARM_ENGINES=0)
    story = server.chat(
        script(bash(f"cat {lab.root}/app/.env; python3 -c 'import tabulate; print(tabulate.__file__)'"))
    )
    assert "hush" not in story.results[0] and f"{lab.root}/app/lib" in story.results[0]


@pytest.mark.extended
def test_nothing_that_a_command_printed_is_lost_to_a_later_line_or_a_time_out(lab, sandbox):
    server = lab.start(ANALYST_SANDBOX=sandbox, ANALYST_WARM_ENGINES=0)
    slow = tool("Bash", command="echo so far; sleep 60", timeout=3000)
    story = server.chat(script(bash("echo first; echo second > /dev/stderr; echo third | tee /dev/stdout"), slow))
    assert story.results[0] == "first\nsecond\nthird\nthird" and "so far" in story.results[1]
