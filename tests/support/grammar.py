"""The legal order of a turn's events, written down once. Every stream that the tests read passes through it."""

import json
from itertools import pairwise

USAGE = {"input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"}
MIDDLE = {"text_delta", "thinking_delta", "tool_use_start", "tool_result", "retry", "compacting"}
MIDDLE |= {"artifact_update", "artifact_removed"}
LAST_WORDS = {"approval_request", "plan_proposed"}  # only just before `complete`
FROM_THE_RECORD = {"interrupted", "disk_full"}  # a reader gives these to a turn whose file has no ending
STORED = {"user_message", "text_delta", "tool_use_start", "tool_result"}


class Events:
    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def results(self):
        return [event["content"] for event in self.of("tool_result")]


class Story(Events):
    """The events of a whole turn. The constructor asserts that their order is legal."""

    def __init__(self, events):
        self.events = list(events)
        *before, self.ending = self.events
        self.outcome = self.ending.get("code", self.ending["type"])
        self.session_id = self.ending.get("session_id")
        self.prose = ""  # the streamed text, less what each `retry` discards
        assert self.ending["type"] in ("complete", "error"), self.ending
        self.approval = self.ending.get("approval")
        last_word = before.pop() if before and before[-1]["type"] in LAST_WORDS else None
        if before:
            assert before[0] == {"type": "session_start", "session_id": self.session_id}
            self._check_middle(before[1:])
        else:
            assert self.ending["type"] == "error" and (self.session_id is None or self.outcome in FROM_THE_RECORD)
        if self.outcome == "complete":
            self._check_complete(last_word)
        else:
            assert last_word is None and self.ending["message"] and "Traceback" not in self.ending["message"]

    def _check_complete(self, last_word):
        reply = self.ending["reply"]
        assert self.prose.rstrip().endswith(reply.rstrip()) or json.loads(reply) == self.ending["output"]
        assert set(self.ending["usage"]) == USAGE and self.ending["total_cost_usd"] >= 0
        if self.approval:
            assert last_word == {"type": "approval_request", **self.approval} and "output" not in self.ending
            assert self.approval["tool_id"] in self._unanswered
        elif last_word:
            assert (last_word["type"], last_word["markdown"]) == ("plan_proposed", reply)

    def _check_middle(self, events):
        self._unanswered, files = set(), {}
        for event in events:
            assert event["type"] in MIDDLE, event
            match event["type"]:
                case "text_delta":
                    self.prose += event["text"]
                case "retry":
                    assert self.prose.endswith(event["discard_text"]) and event["attempt"] >= 1
                    self.prose = self.prose.removesuffix(event["discard_text"])
                case "tool_use_start":
                    self._unanswered.add(event["tool_id"])
                case "tool_result":
                    self._unanswered.remove(event["tool_id"])
                    assert ("tail" in event) == (len(event["content"]) > 2000)
                case "artifact_update":
                    files[event["path"]] = None
                case "artifact_removed":
                    files.pop(event["path"], None)
        if self.outcome == "interrupted":
            assert self.ending.keys() == {"type", "code", "message", "session_id"}
        elif "files" in self.ending or self.outcome not in FROM_THE_RECORD:
            assert self.ending["files"] == list(files)


class History(Events):
    """A conversation from GET /sessions/{id}. The constructor asserts that its events and turns agree."""

    def __init__(self, answer):
        self.events, self.running = answer["events"], answer["running"]
        self.approval, self.files = answer["approval"], answer["files"]
        self.questions = [event["text"] for event in self.of("user_message")]
        self.prose = "".join(event["text"] for event in self.of("text_delta"))
        self.turns = answer["turns"]
        self.endings = [turn["ending"] for turn in self.turns]
        self.outcomes = [ending and ending.get("code", "complete") for ending in self.endings]
        assert self.events[0]["type"] == "user_message" if self.events else "complete" not in self.outcomes
        assert {event["type"] for event in self.events} <= STORED
        calls = [event["tool_id"] for event in self.of("tool_use_start")]
        assert len(calls) == len(set(calls)) and {event["tool_id"] for event in self.of("tool_result")} <= set(calls)
        self._check_turns()

    def _check_turns(self):
        starts = [turn["first_event"] for turn in self.turns]
        assert starts == sorted(starts) and all(0 <= start <= len(self.events) for start in starts)
        assert None not in self.endings[:-1] and self.running == (self.endings[-1:] == [None])
        for turn, (start, end) in zip(self.turns, pairwise([*starts, len(self.events)]), strict=True):
            asked = [event["text"] for event in self.events[start:end] if event["type"] == "user_message"]
            completed = turn["ending"] and turn["ending"]["type"] == "complete"
            if turn["message"] is None:
                assert asked == []
            else:
                assert asked == [turn["message"]] or (asked == [] and not completed)
