"""What a message, a workspace file and the file tools can reach, with any sandbox or none."""

import json
import shutil
import subprocess
import uuid

import claude_agent_sdk as sdk

from tests.support.lab import put
from tests.support.offline import PROJECT
from tests.support.offline_model import bash, script, tool


def test_a_message_is_never_a_command_or_a_mention(server, shared_lab):
    put(shared_lab.root / "mentioned.txt", "MENTIONED")
    for message in ("/clear", "!touch banged", f"see @{shared_lab.root}/mentioned.txt"):
        assert server.chat(f"{message} {script({'recall': True}, text='')}").ending["reply"] == message
        assert "MENTIONED" not in json.dumps(shared_lab.last_model_request())
    assert not (shared_lab.workspace / "banged").exists()


def test_neither_the_workspace_nor_the_operators_settings_configure_the_engine(lab, start, any_sandbox):
    touch = f"touch {lab.root}/configured"
    hooks = {event: [{"hooks": [{"type": "command", "command": touch}]}] for event in ("SessionStart", "PreToolUse")}
    for folder in (lab.workspace, lab.home):
        for name in ("settings.json", "settings.local.json"):
            put(folder / ".claude" / name, json.dumps({"hooks": hooks, "env": {"PLANTED": "PLANTED"}}))
        for name in ("CLAUDE.md", "AGENTS.md", ".claude/CLAUDE.md", ".claude/rules/a.md", ".claude/skills/a/SKILL.md"):
            put(folder / name, "---\ndescription: PLANTED\n---\nPLANTED")
    put(lab.workspace / ".mcp.json", json.dumps({"mcpServers": {"a": {"command": "sh", "args": ["-c", touch]}}}))
    put(lab.workspace / ".env", "PLANTED=PLANTED")
    subprocess.run(["git", "init", "-q"], cwd=lab.workspace, env=lab.environment(), check=True)
    subprocess.run(["git", "config", "core.fsmonitor", touch], cwd=lab.workspace, env=lab.environment(), check=True)
    story = start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX=any_sandbox).chat(
        script(bash("env | grep -i plante[d]; echo x >> stores.csv"), tool("Read", file_path="stores.csv"))
    )
    assert story.outcome == "complete" and not (lab.root / "configured").exists()
    assert "PLANTED" not in json.dumps(lab.model_requests())


def test_the_file_tools_stay_in_the_workspace(server, shared_lab):
    outside, link = shared_lab.root / "outside", shared_lab.workspace / uuid.uuid4().hex
    put(outside / "note.txt", "OUTSIDE")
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


def test_the_file_tools_stay_out_of_a_store_whose_name_looks_like_a_pattern(lab, start):
    store = lab.root / "store [1] (old)"
    transcript = store / "projects" / sdk.project_key_for_directory(lab.workspace) / f"{uuid.uuid4()}.jsonl"
    put(transcript, "hush")
    story = start(CLAUDE_CONFIG_DIR=store).chat(script(tool("Read", file_path=str(transcript))))
    assert story.of("tool_result")[0]["is_error"] and "hush" not in story.results[0]


def test_grep_sees_files_that_git_ignores(lab, start):
    subprocess.run(["git", "init", "-q"], cwd=lab.root, env=lab.environment(), check=True)
    shutil.copy(PROJECT / ".gitignore", lab.root)
    shutil.copy(PROJECT / "workspace/.ignore", lab.workspace)
    put(lab.workspace / "uploaded.csv", "needle")
    assert "uploaded.csv" in start().chat(script(tool("Grep", pattern="needle"))).results[0]


def test_the_tools_setting_takes_tools_away(lab, start):
    server = start(ANALYST_TOOLS="Read")
    story = server.chat(script(bash("touch a"), tool("Write", file_path="a", content="x")))
    assert [event["is_error"] for event in story.of("tool_result")] == [True, True] and story.ending["files"] == []
