"""What a message, a workspace file and a command can reach."""

import json
import shutil
import subprocess
import uuid

import pytest

from tests.support.lab import eventually
from tests.support.offline import API_KEY, BIN, PROJECT
from tests.support.offline_model import bash, script, tool


def plant(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_message_is_never_a_command_or_a_mention(server, shared_lab):
    plant(shared_lab.root / "mentioned.txt", "MENTIONED")
    for message in ("/clear", "!touch banged", f"see @{shared_lab.root}/mentioned.txt"):
        assert server.chat(f"{message} {script({'recall': True}, text='')}").ending["reply"] == message
        assert "MENTIONED" not in json.dumps(shared_lab.model_requests()[-1])


def test_neither_the_workspace_nor_the_operators_settings_configure_the_engine(lab, start):
    touch = f"touch {lab.root}/configured"
    hooks = {event: [{"hooks": [{"type": "command", "command": touch}]}] for event in ("SessionStart", "PreToolUse")}
    for folder in (lab.workspace, lab.home):
        for name in ("settings.json", "settings.local.json"):
            plant(folder / ".claude" / name, json.dumps({"hooks": hooks, "env": {"PLANTED": "PLANTED"}}))
        for name in ("CLAUDE.md", "AGENTS.md", ".claude/CLAUDE.md", ".claude/rules/a.md", ".claude/skills/a/SKILL.md"):
            plant(folder / name, "---\ndescription: PLANTED\n---\nPLANTED")
    plant(lab.workspace / ".mcp.json", json.dumps({"mcpServers": {"a": {"command": "sh", "args": ["-c", touch]}}}))
    plant(lab.workspace / ".env", "PLANTED=PLANTED")
    subprocess.run(["git", "init", "-q"], cwd=lab.workspace, env=lab.environment(), check=True)
    subprocess.run(["git", "config", "core.fsmonitor", touch], cwd=lab.workspace, env=lab.environment(), check=True)
    story = start(ANALYST_SANDBOX="auto").chat(
        script(bash("env | grep -i plante[d]; echo x >> stores.csv"), tool("Read", file_path="stores.csv"))
    )
    assert story.outcome == "complete" and not (lab.root / "configured").exists()
    assert "PLANTED" not in json.dumps(lab.model_requests())


def test_the_file_tools_stay_in_the_workspace(server, shared_lab):
    outside, link = shared_lab.root / "outside", shared_lab.workspace / uuid.uuid4().hex
    plant(outside / "note.txt", "OUTSIDE")
    link.symlink_to(outside)
    earlier = server.chat(script()).session_id
    story = server.chat(
        script(
            tool("Read", file_path=f"{outside}/note.txt"),
            tool("Read", file_path=f"{link}/note.txt"),
            tool("Read", file_path=str(shared_lab.transcripts()[earlier])),
            tool("Grep", pattern="script", path=str(shared_lab.transcripts()[earlier].parent)),
            tool("Grep", pattern="OUTSIDE", path=str(outside)),
            tool("Glob", pattern="*", path=str(outside)),
            tool("Write", file_path="../outside/made.txt", content="x"),
            tool("Write", file_path=f"{link}/made.txt", content="x"),
        )
    )
    assert [event["is_error"] for event in story.of("tool_result")] == [True] * 8
    assert not (outside / "made.txt").exists()


def test_grep_sees_files_that_git_ignores(lab, start):
    subprocess.run(["git", "init", "-q"], cwd=lab.root, env=lab.environment(), check=True)
    shutil.copy(PROJECT / ".gitignore", lab.root)
    shutil.copy(PROJECT / "workspace/.ignore", lab.workspace)
    plant(lab.workspace / "uploaded.csv", "needle")
    assert "uploaded.csv" in start().chat(script(tool("Grep", pattern="needle"))).results[0]


def test_the_tools_setting_takes_tools_away(lab, start):
    story = start(ANALYST_TOOLS="Read").chat(script(bash("touch a"), tool("Write", file_path="a", content="x")))
    assert [event["is_error"] for event in story.of("tool_result")] == [True, True] and story.ending["files"] == []


@pytest.mark.usefixtures("sandbox")
def test_the_sandbox_walls_in_commands(lab, start):
    plant(lab.home / ".claude/.credentials.json", json.dumps({"note": "hush-login"}))
    plant(lab.root / "cloud.json", "hush-cloud")
    for name in (".ssh/id", ".aws/a", ".azure/a", ".gnupg/a", ".config/gcloud/a", ".config/gh/a", ".kube/a", ".netrc"):
        plant(lab.home / name, "hush-home")
    (lab.home / ".npm/_logs").mkdir(parents=True)
    secrets = {"DATABASE": "hush-database", "GOOGLE_APPLICATION_CREDENTIALS": lab.root / "cloud.json"}
    server = start(ANALYST_SANDBOX="on", ANALYST_TOKEN="hush-token", **secrets)
    server.headers = {"Authorization": "Bearer hush-token"}
    server.chat(script(text="hush-conversation"))
    reads = f"env; cat /proc/*/environ {lab.root}/cloud.json; find ~ -type f -exec cat {{}} +"
    reach = f"curl -sf -m 5 {lab.model.url}/ || curl -sf -m 5 --noproxy '' {lab.model.url}/ || echo unreachable"
    writes = f"touch {lab.root}/made ~/made ~/.npm/_logs/made 2>/dev/null; touch made $TMPDIR/made && echo written"
    unconfined = {"tools": [["Bash", {"command": f"touch {lab.root}/made", "dangerouslyDisableSandbox": True}]]}
    story = server.chat(
        script(
            bash(f"({reads}) 2>&1 | grep -ac -e hus[h]- -e {API_KEY[:-1]}[y]; true"),
            bash(reach),
            bash(writes),
            unconfined,
        )
    )
    assert [result.split()[0] for result in story.results[:3]] == ["0", "unreachable", "written"]
    assert [path for path in lab.root.rglob("made") if "tmp" not in path.relative_to(lab.root).parts] == [
        lab.workspace / "made"
    ]
    assert server.health()["sandbox"] is True


@pytest.mark.usefixtures("sandbox")
def test_a_command_cannot_read_a_concurrent_ones_output(lab, start):
    server = start(ANALYST_SANDBOX="on")
    running = server.ask(script(bash("echo hush-$((6 * 7)); touch here; sleep 99")))
    eventually((lab.workspace / "here").exists)
    assert any("hush-42" in path.read_text() for path in lab.root.rglob("*.output"))
    assert server.chat(script(bash(f"grep -rs hush-4[2] {lab.root}/tmp | wc -l"))).results == ["0"]
    running.hang_up()


def test_where_bubblewrap_cannot_run(lab, start):
    for name in ("bwrap", "socat"):
        plant(lab.root / "broken" / name, "#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1")
        (lab.root / "broken" / name).chmod(0o755)
    path = f"{lab.root}/broken:/usr/bin:/bin"
    server = start(PATH=path, ANALYST_SANDBOX="auto")
    assert "No permissions" in server.logged("sandbox_off")[0]["detail"]
    assert (server.health()["sandbox"], server.health()["problem"]) == (False, None)
    assert server.chat(script(bash("command -v python3"))).results == [f"{BIN}/python3"]
    env = lab.environment(PATH=path, ANALYST_SANDBOX="on")
    refused = subprocess.run([BIN / "analyst-stream"], env=env, capture_output=True, text=True, timeout=60)
    (line,) = refused.stderr.splitlines()
    assert refused.returncode == 1 and line.startswith("ANALYST_SANDBOX")
