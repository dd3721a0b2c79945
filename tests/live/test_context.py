"""When a conversation is told of the catalogue and the team's notes."""

import json
import os
import re

import pytest

from tests.support.lab import eventually, put
from tests.support.offline_model import TOO_LONG, bash, script, tool

FINE = {"text": "Fine."}
HEADER = "date,store_id,product_id,units,revenue"


def told(lab):
    return json.dumps(lab.last_model_request()["messages"])


def topics(lab):
    return re.findall(r"The (catalogue|notes), version", told(lab))


def test_it_is_told_once_and_again_of_each_change_on_any_replica(lab, start):
    put(lab.workspace / "ANALYST.md", "The year starts in February.")
    warm, cold = (
        start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1, ANALYST_SYSTEM_PROMPT="Be brief."),
        start(ANALYST_CATALOGUE="true"),
    )
    session_id = warm.chat(script(bash("echo a > $OUT/mine.csv"), FINE)).session_id
    assert HEADER in told(lab) and "February" in told(lab)
    for server in (warm, cold):
        server.chat(script(FINE), session_id=session_id)
        assert topics(lab) == ["catalogue", "notes"]

    warm.call("PUT", "/files/returns.csv", b"ticket,refunded\n")
    warm.chat(script(FINE), session_id=session_id)
    assert topics(lab)[2:] == ["catalogue"] and "ticket,refunded" in told(lab) and told(lab).count(HEADER) == 1
    (lab.workspace / "ANALYST.md").unlink()
    for server in (warm, cold):
        server.chat(script(FINE), session_id=session_id)
        assert topics(lab)[3:] == ["notes"] and "Withdrawn" in told(lab)

    elsewhere = [lab.last_model_request()["system"], warm.call("GET", f"/sessions/{session_id}").json(), warm.log()]
    elsewhere += [path.read_text() for path in lab.home.glob(".claude/analyst-stream/*/*/*")]
    assert HEADER not in json.dumps(elsewhere) and "February" not in json.dumps(elsewhere)


@pytest.mark.extended
def test_an_input_that_differs_only_at_its_end_is_named_in_a_sandbox(lab, sandbox):
    for month in range(1, 10):
        put(lab.workspace / f"tills/{month}.csv", "day,takings\n" + "1,100\n" * 4000)
    server = lab.start(ANALYST_SANDBOX=sandbox, ANALYST_WARM_ENGINES=1, PYTHONPATH=None)
    session_id = server.chat(script(FINE)).session_id
    before = (april := lab.workspace / "tills/4.csv").stat()
    april.write_text(april.read_text()[:-4] + "900\n")
    os.utime(april, ns=(before.st_atime_ns, before.st_mtime_ns))
    server.chat(script(FINE, text="Again."), session_id=session_id)
    assert re.findall(r"tills/.\.csv", told(lab).rsplit("Again.", 1)[1]) == ["tills/4.csv"]


def test_the_catalogue_is_made_in_the_sandbox_and_its_failure_stops_no_turn(lab, start, sandbox):
    program = ["sh", "-c", f"touch made; cat {lab.root}/key; echo $ANTHROPIC_API_KEY; exit 1"]
    put(lab.root / "key", "hush")
    server = start(patch={"service.CATALOGUE_PROGRAM": program}, ANALYST_SANDBOX=sandbox, ANALYST_CATALOGUE="true")
    assert server.chat(script(FINE)).outcome == "complete" and "could not be listed" in told(lab)
    said = server.logged("catalogue_failed")[0]["detail"]
    assert "made" in said and "hush" not in said and "[secret]" not in said and not (lab.workspace / "made").exists()


@pytest.mark.extended
def test_a_question_goes_on_with_what_a_stuck_catalogue_has_said(lab, start):
    lines = [{"stamps": {"./": 0}}, {"text": "So far.", "entries": {}}]
    program = ["sh", "-c", "".join(f"echo '{json.dumps(line)}'; " for line in lines) + "exec sleep 99"]
    server = start(
        patch={"service.CATALOGUE_PROGRAM": program, "service.CATALOGUE_SECONDS": 0.5}, ANALYST_CATALOGUE="true"
    )
    assert server.chat(script(FINE)).outcome == "complete" and "So far." in told(lab)
    server.stop()
    assert not lab.processes()


@pytest.mark.extended
def test_a_command_can_read_a_files_doubts_and_cannot_change_them(lab, start, sandbox):
    put(lab.workspace / "zips.csv", "zip,paid\n02134,1\n")
    server = start(ANALYST_SANDBOX=sandbox, ANALYST_CATALOGUE="true")
    eventually(lambda: server.chat(script(FINE)) and "leading zeros" in told(lab))
    stored = """$ANALYST_DOUBTS_FOLDER/$(stat -c '%i-%s-%.9Z' zips.csv | tr -d .).json"""
    spoil = f"(echo x > {stored}; rm -f {stored}; touch $ANALYST_DOUBTS_FOLDER/planted) 2>/dev/null; true"
    *_, doubts = server.chat(script(bash(spoil), bash(f"cat {stored}"), FINE)).results
    assert [each["name"] for each in json.loads(doubts)["of_columns"]] == ["zip"]
    assert not list(lab.root.glob("tmp/analyst-*/doubts/planted"))


def test_no_question_waits_for_a_catalogue_that_has_settled(lab, start):
    lines = [{"stamps": {}}, {"text": "So far.", "entries": {}}, {"settled": True}]
    program = ["sh", "-c", "".join(f"echo '{json.dumps(line)}'; " for line in lines) + "exec sleep 999"]
    waits = {"service.CATALOGUE_SECONDS": 999, "service.SETTLE_SECONDS": 999}
    server = start(patch={"service.CATALOGUE_PROGRAM": program, **waits}, ANALYST_CATALOGUE="true")
    assert server.chat(script(FINE)).outcome == "complete" and "So far." in told(lab)
    assert not server.logged("catalogue_failed")


@pytest.mark.extended
def test_it_is_told_again_if_the_model_never_replied(lab, start):
    server = start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1)
    session_id = server.chat(script({"status": 400})).session_id
    server.chat(script(FINE, text="Again."), session_id=session_id)
    assert HEADER in told(lab).rsplit("Again.", 1)[1]


@pytest.mark.extended
def test_a_compaction_is_followed_by_all_of_both_and_a_later_engine_knows_that(lab, start):
    put(lab.workspace / "ANALYST.md", "A rule of the house.\n" * 370 + "The last rule.")
    for letter in "abcdefghijkl":
        put(lab.workspace / f"{letter}.csv", f"{letter}_column," * 50)
    server, look = start(ANALYST_CATALOGUE="true"), tool("Glob", pattern="none")
    story = server.chat(script(look, look, {"text": "Late.", "tries": [TOO_LONG]}))
    assert story.of("compacting") and "l_column" in told(lab) and "The last rule." in told(lab)
    server.chat(script(FINE), session_id=story.session_id)
    assert sorted(topics(lab)) == ["catalogue", "notes"]


@pytest.mark.extended
def test_a_long_catalogue_is_cut_after_a_compaction_and_whole_after_the_next_question(lab, start):
    text = "".join(f"Line {number} of the list.\n" for number in range(700))
    lines = [{"stamps": {"./": 0}}, {"text": text, "entries": {}}]
    put(lab.workspace / "said.txt", "".join(json.dumps(line) + "\n" for line in lines))
    patch, look = {"service.CATALOGUE_PROGRAM": ["cat", "said.txt"]}, tool("Glob", pattern="none")
    for warm_engines in (0, 1):
        server = start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=warm_engines, patch=patch)
        story = server.chat(script(look, look, {"text": "Late.", "tries": [TOO_LONG]}))
        assert story.of("compacting") and "Line 300 of" in told(lab) and "The rest is cut" in told(lab)
        server.chat(script(FINE, text="Again."), session_id=story.session_id)
        assert "Line 699 of" in told(lab).rsplit("Again.", 1)[1]


@pytest.mark.extended
def test_a_long_catalogue_still_has_every_file_after_a_compaction(lab, start):
    for letter in "abcdefghijkl":
        put(lab.workspace / f"{letter}.csv", f"{letter}_column,n\n" + f"{'word ' * 70},1\n" * 3)
    server, look = start(ANALYST_CATALOGUE="true"), tool("Glob", pattern="none")
    story = server.chat(script(look, look, {"text": "Late.", "tries": [TOO_LONG]}))
    assert story.of("compacting") and "The rest is cut" in told(lab)
    assert "l_column" in told(lab) and HEADER in told(lab)


@pytest.mark.parametrize(
    "steps",
    [[bash("true"), bash("false")], pytest.param([bash("false")], marks=pytest.mark.extended)],
    ids=["succeeds", "fails"],
)
def test_an_edit_reaches_a_turn_that_is_only_a_yes(lab, start, steps):
    server = start()
    waiting = server.chat(script(*steps, FINE), mode="approve")
    put(lab.workspace / "ANALYST.md", "The year starts in April.")
    assert server.yes(waiting, mode="auto").story().outcome == "complete"
    assert topics(lab) == ["notes"] and "April" in told(lab) and "sales.csv" not in told(lab)
