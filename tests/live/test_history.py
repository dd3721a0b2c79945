"""Conversations listed, read back and deleted."""

import uuid

import pytest

from tests.support.lab import eventually
from tests.support.offline_model import bash, gate, script
from tests.support.transcripts import plant


def test_only_real_conversations_are_listed_newest_first(lab, start):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=1)
    (blank,) = eventually(lambda: server.health()["idle"] and lab.transcripts())
    assert server.sessions() == []
    assert server.ask("hi", session_id=blank).finish().refusal() == (404, "not_found")
    assert server.call("GET", f"/sessions/{blank}").refusal() == (404, "not_found")
    first, second, third = (server.chat(script(text=text)).session_id for text in (" Zürich?", "/clear", "x" * 500))
    server.chat(script(), session_id=second)
    listed = server.sessions()
    assert [each["session_id"] for each in listed] == [second, third, first]
    assert listed[1]["title"] == "x" * 100 and listed[2]["title"].startswith("Zürich?")
    assert server.sessions("?limit=1&offset=1") == listed[1:2] and server.sessions("?offset=3") == []
    for query in ("limit=501", "limit=many", "offset=-1"):
        assert server.call("GET", f"/sessions?{query}").refusal() == (422, "invalid")


def test_a_conversation_shows_from_its_session_start(server, shared_lab):
    exchange = server.ask(question := script(gate(name := f".{uuid.uuid4().hex}")))
    session_id = exchange.until("session_start")["session_id"]
    (listed,), history = server.sessions("?limit=1"), server.history(session_id)
    assert (listed["session_id"], listed["running"]) == (session_id, True)
    assert (history.running, history.questions) == (True, [question])
    assert server.call("DELETE", f"/sessions/{session_id}").refusal() == (409, "session_busy")
    (shared_lab.workspace / name).touch()
    assert exchange.story().outcome == "complete" and not server.history(session_id).running


def test_history_is_what_was_streamed_with_whole_inputs_and_no_notes(server, shared_lab):
    command = "seq 2000 # " + "x" * 3000
    questions = [
        script({"thinking": "Hm.", "text": "So. ", **bash(command)}, {"text": "One two.", "tries": [{"cut": 1}]}),
        script({"status": 400}, text="  Look: <system-reminder>Typed.</system-reminder>\r\n🌱"),
    ]
    story = server.chat(questions[0])
    server.chat(questions[1], session_id=story.session_id)
    with shared_lab.transcripts()[story.session_id].open("a") as transcript:
        transcript.write('{"parentUuid":"half","type":"assistant","message":{"content":[{"type":"te')
    history = server.history(story.session_id.upper())
    assert (history.prose, history.of("tool_result")) == (story.prose, story.of("tool_result"))
    assert history.of("tool_use_start")[0]["tool_input"] == {"command": command}
    assert history.questions == questions and server.sessions()[0]["session_id"] == story.session_id


def test_a_deleted_conversation_stays_gone_on_every_replica_and_its_files_stay(lab, start):
    one, other = start(ANALYST_WARM_ENGINES=1), start()
    for deleter in (one, other):
        session_id = one.chat(script(bash("touch kept"), text="PRIVATE")).session_id
        assert deleter.call("DELETE", f"/sessions/{session_id}").status == 204
        for method, path in [("GET", ""), ("GET", "/events"), ("DELETE", "")]:
            assert deleter.call(method, f"/sessions/{session_id}{path}").refusal() == (404, "not_found")
        assert one.ask("hi", session_id=session_id).finish().refusal() == (404, "not_found")
    one.stop()
    assert not [path for path in lab.home.rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()]
    assert not lab.transcripts() and (lab.workspace / "kept").exists()


@pytest.mark.extended
def test_a_conversation_whose_transcript_is_removed_in_mid_turn_stays_gone(lab, start):
    server = start()
    exchange = server.ask(script(bash("true"), gate(".go")))
    session_id = exchange.until("session_start")["session_id"]
    eventually(lambda: any(b'"tool_result"' in each.read_bytes() for each in lab.transcripts().values()))
    lab.transcripts()[session_id].unlink()
    (lab.workspace / ".go").touch()
    assert "deleted" in exchange.story().ending["message"] and not lab.transcripts() and server.sessions() == []


@pytest.mark.extended
def test_a_workspace_link_that_is_briefly_missing_loses_no_conversation(lab, start):
    (link := lab.root / "current").symlink_to(lab.workspace)
    server = start(ANALYST_CATALOGUE="true", ANALYST_WARM_ENGINES=1, ANALYST_WORKSPACE=link)
    session_id = server.chat(question := script()).session_id
    link.unlink()
    eventually(lambda: not server.engines())
    link.symlink_to(lab.workspace)
    assert server.history(session_id).questions == [question]


def test_a_conversation_with_half_a_last_line_is_continued_and_odd_answers_count_as_stored(server, shared_lab):
    with (path := plant(shared_lab.root)).open("a") as transcript:
        transcript.write('{"parentUuid":"half","type":"assistant","mess')
    questions = [script(step) for step in ({"text": "\n\n"}, {"thinking": "Hm."}, {})]
    assert [server.chat(question, session_id=path.stem).outcome for question in questions] == ["no_answer"] * 3
    assert server.history(path.stem).questions[2:] == questions
