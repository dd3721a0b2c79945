"""What earlier releases stored still opens."""

from tests.support.lab import put
from tests.support.offline_model import CALL_COST, bash, script
from tests.support.transcripts import plant

NOTE = "out/march-k3Qz/note.md"


def test_a_format_1_conversation_is_listed_and_read_back(lab, start):
    session_id, server = plant(lab.root).stem, start()
    title, updated = "Which store did best in March?", "2026-12-26T08:51:22.173Z"
    assert server.sessions() == [{"session_id": session_id, "title": title, "updated": updated, "running": False}]
    history = server.history(session_id)
    turn = ["user_message", "text_delta", "tool_use_start", "tool_result", "text_delta"]
    assert [event["type"] for event in history.events] == turn * 2 and history.questions[0] == title
    assert history.results[0].startswith("67259.95 Millpond") and history.prose.endswith(f"Saved as {NOTE}.")
    assert history.turns == [] and server.rejoin(session_id).finish().refusal() == (404, "not_found")


def test_a_format_1_conversation_is_continued_and_its_result_edited(replica, shared_lab):
    session_id = plant(shared_lab.root).stem
    put(shared_lab.workspace / NOTE, "Millpond\n")
    story = replica.chat(script(bash(f"echo won >> {NOTE}"), {"recall": True}, text="Again."), session_id=session_id)
    assert story.prose == "Which store did best in March? | Keep a note. | Again."
    assert (story.ending["files"], story.ending["total_cost_usd"]) == ([NOTE], 2 * CALL_COST)
    assert story.ending["usage"]["output_tokens"] == 80
    assert (shared_lab.workspace / NOTE).read_text() == "Millpond\nwon\n"


def test_a_format_2_conversation_is_read_back_and_its_approval_answered(lab, start):
    session_id, server = plant(lab.root, "format2.jsonl").stem, start()
    history = server.history(session_id)
    assert history.questions[0] == server.sessions()[0]["title"] == "Which store did best in March?"
    assert history.approval["tool_input"] == {"command": "echo kept > note.txt"}
    story = server.ask(None, session_id=session_id, approve=history.approval["approval_id"]).story()
    assert (story.ending["files"], story.ending["total_cost_usd"]) == (["note.txt"], CALL_COST)
    assert [turn["first_event"] for turn in server.history(session_id).turns] == [len(history.events)]


def test_a_format_3_conversation_keeps_its_endings_its_key_and_its_approvals(lab, start):
    session_id, server = plant(lab.root, "format3.jsonl").stem, start()
    history = server.history(session_id)
    assert history.outcomes == ["complete", "stopped", "complete", "complete"]
    assert [turn["message"] for turn in history.turns] == [
        "Count the stores.",
        "Wait a while.",
        "Keep two notes.",
        None,
    ]
    assert server.rejoin(session_id).story().ending == history.endings[-1]
    retried = server.chat("Count the stores.", key="first", output_schema={"type": "object"})
    assert (retried.session_id, retried.ending["output"], lab.model_requests()) == (session_id, {"stores": 5}, [])

    spent, pending = (ending["approval"]["approval_id"] for ending in history.endings[2:])
    assert server.ask(None, session_id=session_id, approve=spent).finish().refusal() == (409, "stale_approval")
    assert server.ask(None, session_id=session_id, approve=pending).story().ending["total_cost_usd"] == CALL_COST
    assert (lab.workspace / "notes.txt").read_text() == "two\n"


def test_a_format_4_conversation_is_told_afresh_once(lab, start):
    session_id, server = plant(lab.root, "format4.jsonl").stem, start(ANALYST_CATALOGUE="true")
    (lab.workspace / "ANALYST.md").write_text("The year starts in February.")
    assert (server.history(session_id).questions, server.history(session_id).outcomes) == (["Hello."], ["complete"])
    for _ in range(2):
        server.chat(script({"text": "Fine."}), session_id=session_id)
    told = str(lab.last_model_request()["messages"])
    assert (told.count("starts in February"), told.count("The catalogue, version")) == (2, 2)


def test_a_format_5_conversation_goes_on_from_its_pending_query_and_knows_which_inputs_it_heard_of(
    lab, start, postgres
):
    session_id = plant(lab.root, "format5.jsonl").stem
    server = start(ANALYST_CATALOGUE="true", ANALYST_DATABASE_URL=postgres.url())
    history = server.history(session_id)
    assert (history.questions, history.outcomes) == (["Hello.", "Count the tills."], ["complete"] * 2)
    assert history.approval["tool_name"] == "Query"
    story = server.ask(None, session_id=session_id, approve=history.approval["approval_id"]).story()
    told = str(lab.last_model_request()["messages"])
    assert "1000" in story.results[0] and '"b.csv" is gone' in told and "Hello." in told and "/clear" not in told
