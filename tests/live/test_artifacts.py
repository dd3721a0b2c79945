"""Which files a turn announces."""

import pytest

from tests.demo import answers
from tests.support.lab import eventually
from tests.support.offline_model import bash, gate, script, tool


def test_changes_are_announced_from_the_disk_once_each(server, folder):
    (folder / "old").mkdir()
    for name in ("untouched.csv", "edited.csv", "old/moved.md"):
        (folder / name).write_text("abc")
    here = folder.name
    story = server.chat(
        script(
            {
                "text": f"I wrote {here}/imagined.png. ",
                **bash(f"cp -p {here}/edited.csv {here}/Chart.PNG; touch {here}/.x"),
            },
            {"text": "Next. ", "pace": 0.1, **bash(f"printf xyz 1<> {here}/edited.csv; mv {here}/old {here}/new")},
            tool("Read", file_path=f"{here}/untouched.csv"),
        )
    )
    updates = sorted(
        (each["path"].partition("/")[2], each["kind"], each["size"]) for each in story.of("artifact_update")
    )
    assert updates == [("Chart.PNG", "image", 3), ("edited.csv", "file", 3), ("new/moved.md", "markdown", 3)]


@pytest.mark.extended
def test_the_sample_chart_and_report_can_be_downloaded(server):
    story = server.chat(answers.CHART)
    chart, report = story.ending["files"]
    assert chart.startswith(f"out/{story.session_id}/") and server.history(story.session_id).files == [report, chart]
    assert server.call("GET", f"/files/{chart}").body.startswith(b"\x89PNG")
    assert server.call("GET", f"/files/{report}").body.count(b"\n| ") == 6


def test_a_turn_announces_neither_another_conversations_work_nor_a_clients(lab, start):
    server = start(ANALYST_SYSTEM_PROMPT="Be brief.")
    for name in ("old/a", "old/b"):
        server.call("PUT", f"/files/{name}", b"x")
    ours = server.ask(script(bash("touch .here"), gate(".go"), bash("touch $OUT/chart.png")))
    eventually((lab.workspace / ".here").exists)
    other = server.chat(script(tool("Write", file_path="$OUT/chart.png", content="x")))
    changes = [
        ("PUT", "new.csv", b"x"),
        ("PUT", "sales.csv", b"x"),
        ("DELETE", "stores.csv"),
        ("DELETE", "old?recursive=1"),
    ]
    assert [server.call(method, f"/files/{path}", *body).status for method, path, *body in changes] == [
        201,
        204,
        204,
        204,
    ]
    (lab.workspace / ".go").touch()
    for story in (ours.story(), other):
        assert [event["path"] for event in story.events if "path" in event] == [f"out/{story.session_id}/chart.png"]


def test_the_agents_change_to_an_upload_is_its_own(server, folder):
    steps = bash(f"touch {folder}/.here"), gate(folder / ".go"), bash(f"echo more >> {folder}/new.csv")
    exchange = server.ask(script(*steps))
    eventually((folder / ".here").exists)
    server.call("PUT", f"/files/{folder.name}/new.csv", b"x")
    (folder / ".go").touch()
    assert exchange.story().ending["files"] == [f"{folder.name}/new.csv"]


@pytest.mark.extended
def test_removals_are_told_even_of_the_first_call_and_however_slow_the_scan(lab, start):
    server = start(patch={"service.Scanner.scan": "slowly"}, ANALYST_WARM_ENGINES=1)
    eventually(lambda: server.health()["idle"])  # or the scan would be over before the engine had started
    exchange = server.ask(script(bash("rm stores.csv; touch draft kept"), gate(".go"), bash("rm draft")))
    exchange.until("artifact_update")
    (lab.workspace / ".go").touch()
    story = exchange.story()
    assert [event["path"] for event in story.of("artifact_removed")] == ["stores.csv", "draft"]
    assert story.ending["files"] == ["kept"] and not any((lab.workspace / "out").iterdir())
