"""When a conversation is told of the catalogue and the team's notes."""

import json
import re

import pytest

from tests.support.lab import put
from tests.support.offline_model import TOO_LONG, bash, script, tool

FINE = {"text": "Fine."}
HEADER = "date,store_id,product_id,units,revenue"


def told(lab):
    return json.dumps(lab.model_requests()[-1]["messages"])


def topics(lab):
    return re.findall(r"The (catalogue|notes), version", told(lab))


def test_it_is_told_once_and_again_of_each_change_on_any_replica(lab, start):
    put(lab.workspace / "ANALYST.md", "The year starts in February.")
    warm, cold = start(ANALYST_SYSTEM_PROMPT="Be brief."), start(ANALYST_WARM_ENGINES=0)
    session_id = warm.chat(script(bash("echo a > $OUT/mine.csv"), FINE)).session_id
    assert HEADER in told(lab) and "February" in told(lab)
    for server in (warm, cold):
        server.chat(script(FINE), session_id=session_id)
        assert topics(lab) == ["catalogue", "notes"]

    warm.call("PUT", "/files/returns.csv", b"ticket,refunded\n")
    warm.chat(script(FINE), session_id=session_id)
    assert topics(lab)[2:] == ["catalogue"] and "ticket,refunded" in told(lab)
    (lab.workspace / "ANALYST.md").unlink()
    for server in (warm, cold):
        server.chat(script(FINE), session_id=session_id)
        assert topics(lab)[3:] == ["notes"] and "Withdrawn" in told(lab)

    elsewhere = [lab.model_requests()[-1]["system"], warm.call("GET", f"/sessions/{session_id}").json(), warm.log()]
    elsewhere += [path.read_text() for path in lab.home.glob(".claude/analyst-stream/*/*/*")]
    assert HEADER not in json.dumps(elsewhere) and "February" not in json.dumps(elsewhere)


def test_it_is_told_again_if_the_model_never_replied(lab, start):
    server = start()
    session_id = server.chat(script({"status": 400})).session_id
    server.chat(script(FINE, text="Again."), session_id=session_id)
    assert HEADER in told(lab).rpartition("Again.")[2]


def test_a_compaction_is_followed_by_all_of_both_and_a_later_engine_knows_that(lab, start):
    put(lab.workspace / "ANALYST.md", "A rule of the house.\n" * 370 + "The last rule.")
    for letter in "abcdefghijkl":
        put(lab.workspace / f"{letter}.csv", f"{letter}_column," * 50)
    server, look = start(ANALYST_WARM_ENGINES=0), tool("Glob", pattern="none")
    story = server.chat(script(look, look, {"text": "Late.", "tries": [TOO_LONG]}))
    assert story.of("compacting") and "l_column" in told(lab) and "The last rule." in told(lab)
    server.chat(script(FINE), session_id=story.session_id)
    assert sorted(topics(lab)) == ["catalogue", "notes"]


@pytest.mark.parametrize("steps", [[bash("true"), bash("false")], [bash("false")]], ids=["succeeds", "fails"])
def test_an_edit_reaches_a_turn_that_is_only_a_yes(lab, start, steps):
    server = start(ANALYST_CATALOGUE="false", ANALYST_WARM_ENGINES=0)
    waiting = server.chat(script(*steps, FINE), mode="approve")
    put(lab.workspace / "ANALYST.md", "The year starts in April.")
    assert server.yes(waiting, mode="auto").story().outcome == "complete"
    assert topics(lab) == ["notes"] and "April" in told(lab) and "sales.csv" not in told(lab)
