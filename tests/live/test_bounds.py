"""With default settings, the agent can lose nothing of yours and read no secret."""

import os
import re

import pytest

from tests.support.lab import eventually, put, small_disk
from tests.support.offline import BIN, PROJECT
from tests.support.offline_model import bash, script, tool

CARELESS = """echo 1 >> sales.csv; sed -i s/S1/S9/ sales.csv; mv stores.csv ${OUT}/; rm -rf products.csv 2025
ln sales.csv ${OUT}/hard && echo 1 >> ${OUT}/hard; ln -s "$PWD/sales.csv" ${OUT}/soft && echo 1 >> ${OUT}/soft
chmod 000 sales.csv 2025; touch stores.csv new.csv; echo 7 > ANALYST.md; rm -f out/*/kept.md; mkdir out/more"""


def state(folder, but):
    paths = (path for path in folder.rglob("*") if path.name != "out" and not set(but) & set(path.parts))
    return {path: path.stat().st_ctime_ns for path in paths}


def test_a_careless_command_changes_nothing_even_after_a_yes_and_is_told_where_to_save(lab, sandbox):
    put(lab.workspace / "2025/old.csv", "a,b\n")
    put(lab.workspace / "careless.sh", CARELESS)
    # Two engines serve them all, so one that has left a conversation must lose that folder too.
    server = lab.start(ANALYST_SANDBOX=sandbox, ANALYST_MAX_CONCURRENCY=1, ANALYST_WARM_ENGINES=1)
    for _ in range(2):
        assert server.chat(script(bash("echo kept > ${OUT}/kept.md"))).ending["files"]
    before = state(lab.workspace, but=[])
    unasked = server.chat(script(bash("sh careless.sh")))
    assert f"Your folder is out/{unasked.session_id}/" in str(lab.last_model_request()["messages"][2:])
    approved = server.yes(server.chat(script(bash("sh careless.sh")), mode="approve")).story()
    assert "ANALYST.md" in approved.results[0]
    assert state(lab.workspace, but=[unasked.session_id, approved.session_id]) == before


def test_the_file_tools_write_only_in_its_folders(lab, sandbox_or_none):
    before = (lab.workspace / "stores.csv").read_bytes()
    server = lab.start(
        ANALYST_SANDBOX=sandbox_or_none,
        ANALYST_WRITABLE="team reports/2026",
        ANALYST_CATALOGUE="false",
        ANALYST_WARM_ENGINES=0,
    )
    links = (
        "ln -s ../.. ${OUT}/up; ln -s ../../stores.csv ${OUT}/soft; ln stores.csv ${OUT}/hard || ln -s soft ${OUT}/hard"
    )
    refused = ["stores.csv", "ANALYST.md", "$OUT/../../new", "$OUT/up/new", "$OUT/soft ", "$OUT/hard"]
    writes = [["Write", {"file_path": path, "content": "x"}] for path in (*refused, "$OUT/a/b", "team reports/2026/c")]
    reads = [["Read", {"file_path": path}] for path in ("stores.csv", "$OUT/soft", "$OUT/hard")]
    edit = tool("Edit", file_path="stores.csv", old_string="store_id", new_string="x")
    story = server.chat(script(bash(links), {"tools": reads}, edit, {"tools": writes}))
    own = f"out/{story.session_id}"
    assert [f"read-only. Your folder is {own}/" in each for each in story.results[4:]] == [True] * 7 + [False] * 2
    assert {f"{own}/a/b", "team reports/2026/c"} <= set(story.ending["files"])
    assert "team reports/2026" in story.results[4]
    assert (lab.workspace / "stores.csv").read_bytes() == before


@pytest.mark.usefixtures("any_sandbox")
def test_a_write_that_would_be_refused_is_not_offered_for_approval(lab):
    server = lab.start(ANALYST_CATALOGUE="false", ANALYST_WARM_ENGINES=0)
    story = server.chat(script(tool("Write", file_path="ANALYST.md", content="x")), mode="approve")
    assert story.approval is None and "read-only" in story.results[0]


@pytest.mark.extended
def test_its_folder_is_ready_for_each_call_by_any_path_and_not_left_empty(lab, sandbox_or_none):
    workspace = lab.workspace.rename(lab.root / "team's work space")
    lab.workspace.symlink_to(workspace)
    put(lab.root / "elsewhere/kept", "kept")
    server = lab.start(ANALYST_SANDBOX=sandbox_or_none, ANALYST_CATALOGUE="false", ANALYST_WARM_ENGINES=1)
    session_id = server.chat(script(bash("cd ${OUT}"))).session_id
    own = workspace / "out" / session_id
    assert not own.exists()
    own.symlink_to(lab.root / "elsewhere")
    waiting = bash("cd /; touch ${OUT}/first; while [ -e ${OUT}/first ]; do sleep 0.02; done")
    exchange = server.ask(script(waiting, bash("echo 1 > ${OUT}/second")), session_id=session_id)
    eventually((own / "first").exists)
    assert server.call("DELETE", f"/files/out/{session_id}?recursive=true").status == 204
    assert exchange.story().ending["files"] == [f"out/{session_id}/second"]
    assert os.listdir(lab.root / "elsewhere") == ["kept"]


def test_the_agent_reads_only_what_is_on_the_list(lab, sandbox):
    names = (
        ".env",
        "home/taxes",
        "home/bin/tool",
        "other/keys",
        "workspace/.env",
        "workspace/.git/config",
        "workspace/key",
    )
    hidden = [lab.root / name for name in names]
    for path in hidden:
        put(path, "hush")
    put(lab.root / "mounted data/q4", "open")
    for name, target in {"planted": hidden[1], "inside": ".env", "q4": lab.root / "mounted data/q4"}.items():
        (lab.workspace / name).symlink_to(target)
    put(
        lab.workspace / "look",
        f"cat {' '.join(map(str, hidden))} planted inside {PROJECT}/README.md q4 new 2>/dev/null",
    )
    server = lab.start(
        ANALYST_SANDBOX=sandbox,
        ANALYST_READABLE=lab.root / "mounted data",
        ANALYST_WARM_ENGINES=1,
        GOOGLE_APPLICATION_CREDENTIALS=lab.workspace / "key",
        PATH=f"{lab.home}:{lab.home}/bin:{lab.root}:{PROJECT}:{BIN}:/usr/bin:/bin",
    )
    reads = [["Read", {"file_path": name}] for name in (".env", ".git/config", "key", "inside", "planted")]
    searches = [
        ["Grep", {"pattern": "hus.", "output_mode": "content", "path": path}] for path in (".", "inside", ".git")
    ]
    # The engine must not answer a plain command by itself, outside the sandbox.
    lines = [f"{read} {path}" for read in ("cat", "head -1", "grep h") for path in (hidden[3], "inside")]
    calls = [*reads, *searches, *(["Bash", {"command": line}] for line in lines)]
    story = server.chat(script(bash("sh look; true"), {"tools": calls}, tool("Glob", pattern="**/conf*")))
    assert len(story.results) == len(calls) + 2
    assert story.results[0] == "open" and "hush" not in str(lab.model_requests()) and "config" not in story.results[-1]
    server.call("PUT", "/files/new", b" and new")
    assert server.chat(script(bash("sh look; true")), session_id=story.session_id).results == ["open and new"]


def test_drafts_are_private_to_their_conversation(lab, sandbox):
    server = lab.start(
        ANALYST_SANDBOX=sandbox,
        ANALYST_READABLE=lab.root,
        ANALYST_CATALOGUE="false",
        ANALYST_WARM_ENGINES=1,
        ANALYST_MAX_CONCURRENCY=1,
    )
    server.chat(script(bash("echo hush-$((6 * 7)) > $TMPDIR/draft")))
    (draft,) = lab.root.rglob("draft")
    eventually(lambda: server.health()["idle"] == 2)  # or the first engine would be cleared for the next
    story = server.chat(script(bash(f"cat {draft}; echo x > {draft}"), tool("Read", file_path=str(draft))))
    assert "hush-42" not in str(story.results) and draft.read_text() == "hush-42\n"


@pytest.mark.usefixtures("mounts")
@pytest.mark.extended
def test_a_workspace_that_cannot_be_written_still_answers(lab, sandbox):
    mount = f"mount --bind -o ro {lab.workspace} {lab.workspace}"
    server = lab.start(mount=mount, ANALYST_SANDBOX=sandbox, ANALYST_WARM_ENGINES=0)
    assert server.chat(script(bash("head -c 8 stores.csv"))).results == ["store_id"]


@pytest.mark.usefixtures("any_sandbox")
@pytest.mark.extended
def test_a_writable_folder_must_be_a_plain_one_of_the_workspace(lab):
    for bad in ("..", "a/../..", "/tmp", "reports:.git"):
        assert lab.refusal_to_start(ANALYST_WRITABLE=bad).startswith("ANALYST_WRITABLE")
    (lab.workspace / "linked").symlink_to(lab.home)
    assert lab.start(ANALYST_WRITABLE="linked:plain", ANALYST_WARM_ENGINES=0).logged("writable_link")


@pytest.mark.usefixtures("mounts")
@pytest.mark.parametrize(
    "runaway",
    ["yes > $TMPDIR/big", "yes > ${OUT}/big", "cd ${OUT}; for ((n=0;;n++)); do head -c 99999 /dev/zero > $n; done"],
    ids=["draft", "result", "many files"],
)
@pytest.mark.extended
def test_a_command_that_writes_without_end_fails_and_stops_nobody_else(lab, sandbox, runaway):
    volume = lab.root / "volume"
    mount = f"{small_disk(volume, '60m')} && mkdir {volume}/work {volume}/temp"
    places = {"ANALYST_WORKSPACE": volume / "work", "TMPDIR": volume / "temp", "CLAUDE_CONFIG_DIR": volume / "store"}
    two_engines = {"ANALYST_WARM_ENGINES": 1, "ANALYST_MAX_CONCURRENCY": 1}
    server = lab.start(mount=mount, ANALYST_SANDBOX=sandbox, ANALYST_CATALOGUE="false", **two_engines, **places)
    story = server.chat(script(tool("Bash", command=runaway, timeout=20_000)))
    assert re.search("File size limit|half of the disk", story.results[0]) and story.outcome == "complete"
    assert server.chat(script(bash("echo alive > ${OUT}/a; cat ${OUT}/a"))).results == ["alive"]
    assert server.health()["problem"] is None
