"""What earlier releases stored still opens. Each fixture is the engine's own file, with /lab for the lab's folder."""

import json

import claude_agent_sdk as sdk

from tests.support.offline import PROJECT
from tests.support.offline_model import CALL_COST, bash, script

NOTE = "out/march-k3Qz/note.md"


def restore(lab, name):
    text = (PROJECT / "tests/fixtures" / name).read_text().replace("/lab/", f"{lab.root}/")
    session_id = json.loads(text.partition("\n")[0])["sessionId"]
    folder = lab.home / ".claude/projects" / sdk.project_key_for_directory(lab.workspace)
    folder.mkdir(parents=True)
    (folder / f"{session_id}.jsonl").write_text(text)
    return session_id


def test_a_format_1_conversation_is_continued_and_its_result_edited(lab, start):
    session_id = restore(lab, "format1.jsonl")
    (lab.workspace / NOTE).parent.mkdir(parents=True)
    (lab.workspace / NOTE).write_text("Millpond\n")
    story = start().chat(script(bash(f"echo won >> {NOTE}"), {"recall": True}, text="Again."), session_id=session_id)
    assert story.prose == "Which store did best in March? | Keep a note. | Again."
    assert (story.ending["files"], story.ending["total_cost_usd"]) == ([NOTE], 2 * CALL_COST)
    assert story.ending["usage"]["output_tokens"] == 80
    assert (lab.workspace / NOTE).read_text() == "Millpond\nwon\n"
