"""The recipes of docs/upkeep.md that need no container. `make container` runs the others."""

import re
import shutil
import subprocess

import pytest

from tests.support.lab import eventually, put
from tests.support.manual import example, program
from tests.support.offline_model import bash, gate, script

pytestmark = pytest.mark.extended

UPKEEP = "docs/upkeep.md"
TOKEN = "sesame"


def run(code, lab, **variables):
    env = lab.environment(**variables)
    return subprocess.run(["bash", "-c", code], cwd=lab.root, env=env, capture_output=True, text=True, timeout=60)


def clean_up(lab, server, token=TOKEN):
    """Run the recipe that removes old conversations, with a page size of two so that it has to turn pages."""
    program("curl"), program("jq")
    code = example(UPKEEP, "Removing old conversations", "bash").replace("page_size=500", "page_size=2")
    return run(code.replace("localhost:8000", f"127.0.0.1:{server.port}"), lab, ANALYST_TOKEN=token)


def make_old(transcript):
    transcript.write_text(re.sub(r'"timestamp":"\d{4}', '"timestamp":"2020', transcript.read_text()))


def test_old_conversations_are_removed_with_their_folders(lab, start):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_TOKEN=TOKEN)
    server.headers["Authorization"] = f"Bearer {TOKEN}"
    *old, revived = (server.chat(script(text='A "quoted" \\n question.')).session_id for _ in range(4))
    busy = server.ask(script(gate("go")))
    running = busy.until("session_start")["session_id"]
    eventually(lambda: running in lab.transcripts() and server.history(running).of("tool_use_start"))
    for transcript in lab.transcripts().values():
        make_old(transcript)
    server.chat(script(), session_id=revived)
    for session_id in (*old[1:], revived, running):  # the first made no files
        put(lab.workspace / "out" / session_id / "charts" / "a.png", "pixels")
    assert [each["updated"][:4] == "2020" for each in server.sessions()] == [False] + [True] * 4

    refused = clean_up(lab, server, token="wrong")
    assert refused.returncode != 0 and "401" in refused.stderr

    done = clean_up(lab, server)
    assert (done.returncode, done.stderr) == (0, "")
    assert {each["session_id"] for each in server.sessions()} == {revived, running}
    assert {each.name for each in (lab.workspace / "out").iterdir()} == {revived, running}
    assert [path for session_id in old for path in lab.home.rglob(f"*{session_id}*")] == []
    (lab.workspace / "go").touch()
    assert busy.story().outcome == "complete"


def test_a_backup_is_restored_without_a_container(lab, start):
    config = lab.root / "conversations"
    server = start(ANALYST_WARM_ENGINES=1, CLAUDE_CONFIG_DIR=config)
    asked = server.chat(script(bash("cat kept.txt")), mode="approve")
    put(lab.workspace / "kept.txt", "kept")
    run(example(UPKEEP, "Without a container"), lab, CLAUDE_CONFIG_DIR=config)
    server.stop()
    shutil.rmtree(config)
    shutil.rmtree(lab.workspace)

    assert run(example(UPKEEP, "Without a container", number=1), lab).returncode == 0
    story = start(ANALYST_WARM_ENGINES=1, CLAUDE_CONFIG_DIR=config).yes(asked).story()
    assert [result["content"] for result in story.of("tool_result")] == ["kept"]


def test_spend_per_day(lab, start):
    program("jq")
    server = start()
    server.chat(script(bash("true")))
    day = server.logged("turn")[0]["time"][:10]
    (lab.root / "analyst.log").write_text(server.log() * 3 + server.log().replace(day, "2020-01-01"))
    printed = run(example(UPKEEP, "Spend per day", number=1), lab).stdout
    assert printed == f"2020-01-01  1 turns  $0.002\n{day}  3 turns  $0.006\n"
