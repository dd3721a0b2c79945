"""What the clients of `make soak` do, and what each must see."""

import os
import random
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.offline_model import CALL_COST, SPEND_LIMIT, TOO_LONG, bash, model_calls, script, tag_of, tool
from tests.tools.replicas import Cut

RESTARTS_UNTIL = 0.8  # the share of the run with restarts; the last servers must live long enough to show a leak
STOP_SECONDS = 15  # a stop must be answered within this time, even if its turn's replica is frozen
LONG_FREEZE_SECONDS = 11  # past the time after which the service takes a silent engine for stuck
WORDS = {"text": "word ", "repeat": 20}
SLOW = {"text": "word ", "repeat": 200, "pace": 0.02}
ENDLESS = {"text": "word ", "repeat": 9999, "pace": 0.02}
IN_A_COMMAND = [bash("sleep 600"), ENDLESS]  # the turn goes on even if the temp cleaner fails its command
QUERYING = "python3 -c \"from analyst_database import query; print(query('{}').n[0])\""
# name: (weight, steps, the right outcome)
TURNS = {
    "plain": (90, [WORDS], "complete"),
    "tool": (20, [bash("echo $RANDOM > $OUT/soak.txt"), WORDS], "complete"),
    "thinking": (4, [WORDS | {"thinking": "Hm."}], "complete"),
    "overloaded once": (4, [WORDS | {"tries": [{"status": 529}]}], "complete"),
    "cut once": (4, [WORDS | {"tries": [{"cut": 5}]}], "complete"),
    "error event": (3, [WORDS | {"tries": [{"break": 5}]}], "complete"),
    "refused": (1, [{"status": 400}], "model_error"),
    "declined": (1, [WORDS | {"stop_reason": "refusal"}], "model_error"),
    "spend limit": (1, [SPEND_LIMIT], "model_error"),
    "wrong key": (1, [{"status": 401}], "model_auth"),
    "down": (1, [{"status": 500}], "model_unavailable"),
}
# The weights of the methods of Soak that are more than one request.
ACTS = {"detach": 16, "retry": 8, "stop": 4, "hang_up": 6, "approve": 5, "plan": 4, "schema": 1, "compact": 2}
ACTS |= {"kill_engine": 2, "stall": 2, "fill_disk": 0.4, "clean_temp": 0.3, "freeze_engine": 0.3, "race": 2}
ACTS |= {"wander": 8, "query": 8, "abandon_query": 2, "kill_helper": 0.6}
ACTS |= {"restart": 2, "kill_as_key_begins": 1.2, "freeze_as_key_begins": 0.2, "freeze_and_stop": 0.3}
WEIGHTS = {name: weight for name, (weight, *_) in TURNS.items()} | ACTS
# Maps a turn's number to its act. Each act comes once early on, so that even a short run has the rare ones.
FIXED_ACTS = {6 * place: name for place, name in enumerate(ACTS)}


def unending(chance):
    return script(*chance.choice([IN_A_COMMAND, [ENDLESS]]))


class Disturbed(Exception):
    """A turn failed because of a fault that another client injected, and its ending rightly says so."""


class Soak:
    def __init__(self, lab, replicas, seed, store, turns):
        self.lab = lab
        self.front = replicas
        self.seed = seed
        self.store = store
        self.turns = turns
        self.begun = 0
        self.finished = []  # conversations that a later turn may continue
        self.completed = []  # (session id, question, prose)
        self.tags = {}  # of each conversation's completed questions, since any compaction
        self.follow_ups_checked = 0
        self.exchanges = []
        self.may_run = set()  # the names that had a yes or a key
        self.keys = set()  # each is also the `count` of its turn's first step
        self.stalled = []
        self.frozen_engines = []
        self.replica_down = threading.Lock()  # one at a time, so that the other serves
        self.replica_woke = 0
        self.helper_killed = 0
        # For each error code, when a fault that can cause it was last injected.
        self.faults = dict.fromkeys(("engine_failed", "disk_full", "interrupted", "shutting_down"), 0)

    def turn(self, number):
        chance = random.Random(f"{self.seed}/{number}")
        (kind,) = chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        kind = FIXED_ACTS.get(number, kind)
        self.begun = number
        if number % 500 == 0:
            print(f"turn {number}", file=sys.stderr, flush=True)
        try:
            return kind, self.converse(kind, chance) if kind in TURNS else getattr(self, kind)(chance)
        except Disturbed as disturbed:
            return kind, f"{disturbed}, by another's fault"
        except Cut:
            return kind, "cut by a restart"

    def ask(self, question, **fields):
        began = time.monotonic()
        return self.noted(self.front.ask(question, **fields), question, began)

    def rejoin(self, first, **place):
        exchange = self.front.rejoin(first.seen[0]["session_id"], **place)
        return self.noted(exchange, first.question, first.began)

    def noted(self, exchange, question, began):
        exchange.question = question
        exchange.began = began
        self.exchanges.append(exchange)
        return exchange

    def excuse(self, exchange, code):
        if self.faults.get(code, 0) > exchange.began - 2:
            raise Disturbed(code)

    def status_of(self, exchange):
        """Return 200 or the code of the refusal. Raise `Disturbed` if an injected fault explains the refusal."""
        if exchange.response.status == 200:
            return 200
        code = exchange.finish().json()["code"]
        if code == "not_found" and self.faults["disk_full"]:  # its first turn was lost, and said so
            raise Disturbed(code)
        self.excuse(exchange, code)
        return code

    def expect(self, exchange, outcome):
        assert self.status_of(exchange) == 200, exchange.body
        story = exchange.story()
        if story.outcome != outcome:
            self.excuse(exchange, story.outcome)
        assert story.outcome == outcome, (story.ending, story.results, exchange.question)
        if outcome == "complete" and exchange.question:
            self.completed.append((story.session_id, exchange.question, story.prose))
        if outcome == "complete":
            self.check_heard(story, exchange.question)
        return story

    def check_heard(self, story, question):
        """Assert that the model was sent every earlier question of the conversation. For a yes, `question` is None."""
        tags = self.tags.setdefault(story.session_id, [])
        if question and tag_of(question) not in tags:
            tags.append(tag_of(question))
        if story.of("compacting"):
            tags.clear()
        if len(tags) > 1:
            heard = self.lab.model.call("GET", f"/heard/{tags[-1]}").json()
            assert [tag for tag in heard if tag in tags] == tags, (story.session_id, tags, heard)
            self.follow_ups_checked += 1

    def reach(self, exchange, kind):
        """Read the stream up to the first event of that kind, and return the session id."""
        assert self.status_of(exchange) == 200, exchange.body
        if not any(event["type"] == kind for event in exchange.events()):
            self.expect(exchange, f"something with {kind}")
        return exchange.seen[0]["session_id"]

    def new_conversation(self):
        return self.expect(self.ask(script(WORDS)), "complete").session_id

    def keyed(self, chance, first_step, *steps):
        """Return a new idempotency key, and a question whose model requests are counted under that key."""
        self.keys.add(key := f"key-{chance.random()}")
        return key, script(first_step | {"count": key}, *steps).replace("$KEY", key)

    def converse(self, kind, chance):
        _, steps, right = TURNS[kind]
        session_id = None
        if chance.random() < 0.3:
            with suppress(IndexError):
                session_id = self.finished.pop()
        story = self.expect(self.ask(script(*steps), session_id=session_id), right)
        if right == "complete":
            assert story.prose == "word " * 20
            self.finished.append(story.session_id)
        if kind in ("plain", "tool"):
            assert story.ending["total_cost_usd"] == len(steps) * CALL_COST, story.ending
            assert all(story.session_id in path or not path.startswith("out/") for path in story.ending["files"])
        return story.outcome

    def detach(self, chance):
        first = self.ask(script(WORDS | {"pace": 0.005}), detach=True)
        self.reach(first, chance.choice(["session_start", "text_delta"]))
        first.hang_up()
        leaver, one, other = (self.rejoin(first) for _ in range(3))
        self.reach(leaver, "session_start")
        leaver.hang_up()
        events = self.expect(one, "complete").events
        assert self.expect(other, "complete").events == events
        rest = self.front.rejoin(events[0]["session_id"], after=leaver.ids[-1])
        assert leaver.seen + list(rest.events()) == events
        rest.hang_up()
        return "complete"

    def retry(self, chance):
        """Send one key twice at once, then again after a hang-up, and again whenever a restart cuts the connection."""
        key, question = self.keyed(chance, bash("echo $KEY >> runs/.all"), WORDS | {"pace": 0.005})
        self.may_run.add(key)
        firsts, sessions = [self.ask(question, key=key) for _ in range(2)], set()
        for first in firsts:
            with suppress(Cut):
                sessions.add(self.reach(first, "session_start"))
            first.hang_up()
        while True:
            with suppress(Cut):
                again = self.ask(question, key=key)
                again.began = firsts[0].began
                assert len(sessions | {self.reach(again, "session_start")}) == 1, "a key began two turns"
                return self.expect(again, "complete").outcome

    def race(self, _):
        """Send two follow-ups to one conversation at once, and check that exactly one is accepted."""
        session_id = self.new_conversation()
        rivals = [self.ask(script(ENDLESS), session_id=session_id) for _ in range(2)]
        try:
            statuses = {self.status_of(each) for each in rivals}
            for code in () if len(statuses) == 2 else self.faults:  # the first may have ended at once
                self.excuse(rivals[0], code)
            assert statuses == {200, "session_busy"}, statuses
        finally:
            for each in rivals:
                each.hang_up()
        return "one ran"

    def stop(self, chance):
        exchange = self.ask(unending(chance), detach=True)
        session_id = self.reach(exchange, "session_start")
        time.sleep(chance.random() ** 2)
        answer = self.front.stop_turn(session_id)
        ending = self.expect(exchange, "stopped").ending
        if answer.status == 503 and self.replica_woke > exchange.began:
            return "stopped, once its replica woke"
        if answer.status == 409:  # the replica that first heard it went down before it answered
            self.excuse(exchange, "interrupted")
            self.excuse(exchange, "shutting_down")
        assert ending == answer.json()
        return "stopped"

    def hang_up(self, chance):
        exchange = self.ask(unending(chance), stream=chance.random() < 0.7)
        time.sleep(chance.random() ** 2 * 1.5)
        exchange.hang_up()
        return "left"

    def approve(self, chance):
        name = f"call-{chance.random()}"
        asked = self.expect(self.ask(script(bash(f"echo {name} >> runs/.all"), WORDS), mode="approve"), "complete")
        yes = {"session_id": asked.session_id, "approve": asked.approval["approval_id"]}
        answer = chance.choice(["yes", "no", "never"])
        if answer == "yes":
            self.may_run.add(name)
            twice = [self.ask(None, **yes) for _ in range(2)]
            for each in twice:
                if self.status_of(each) not in ("stale_approval", "session_busy"):
                    self.expect(each, "complete")
            assert sorted(each.response.status for each in twice) == [200, 409]
        elif answer == "no":
            self.expect(self.ask(script(WORDS), session_id=asked.session_id, mode="auto"), "complete")
        if answer != "never":
            late = self.ask(None, **yes)
            assert self.status_of(late) == "stale_approval" or self.expect(late, "a refusal")
        return answer

    def wander(self, chance):
        """Take one conversation through questions, approvals and restarts in random order, on either replica."""
        session_id, approval = self.new_conversation(), None
        for _ in range(chance.randrange(3, 8)):
            (move,) = chance.choices(["say", "ask", "restart"], [10, 10, 1])
            if move == "restart":
                self.restart(chance)
                continue
            if approval and chance.random() < 0.8:
                exchange = self.ask(None, session_id=session_id, approve=approval["approval_id"])
            elif move == "ask":
                exchange = self.ask(script(bash("true"), WORDS), session_id=session_id, mode="approve")
            else:
                exchange = self.ask(script(WORDS), session_id=session_id, mode="auto")
            approval = self.expect(exchange, "complete").approval
        self.finished += [] if approval else [session_id]
        return "complete"

    def plan(self, _):
        assert self.expect(self.ask(script(bash("echo plan >> runs/.all"), WORDS), mode="plan"), "complete").results
        return "complete"

    def schema(self, _):
        exchange = self.ask(script(tool("StructuredOutput", total=4)), output_schema={"type": "object"})
        assert self.expect(exchange, "complete").ending["output"] == {"total": 4}
        return "complete"

    def compact(self, _):
        session_id = None
        for step in (WORDS, WORDS, WORDS | {"tries": [TOO_LONG]}):
            story = self.expect(self.ask(script(step), session_id=session_id), "complete")
            session_id = story.session_id
        assert story.of("compacting")
        return "complete"

    def query(self, chance):
        """Have a script and the Query tool each ask for a figure that no other turn gets."""
        number = chance.randrange(10**9)
        sql = f"select count(*) + {number} as n from tills"
        steps = bash(QUERYING.format(sql)), tool("mcp__database__Query", sql=sql), WORDS
        exchange = self.ask(script(*steps))
        figures = [result.splitlines()[-1] for result in self.expect(exchange, "complete").results]
        if figures != [str(number + 1000)] * 2:
            self.excuse(exchange, "engine_failed")  # the temp cleaner fails a command
            assert self.helper_killed > exchange.began - 2, figures
            return "failed, as a helper was killed"
        return "right"

    def abandon_query(self, chance):
        exchange = self.ask(script(bash(QUERYING.format("select pg_sleep(600) as n")), ENDLESS), detach=True)
        session_id = self.reach(exchange, "tool_use_start")
        time.sleep(chance.random() * 4)
        self.front.stop_turn(session_id)
        return self.expect(exchange, "stopped").outcome

    def kill_helper(self, chance):
        self.helper_killed = time.monotonic() + 2
        with suppress(psutil.Error):  # that replica is down
            for helper in chance.choice(self.front.servers).database_helpers():
                helper.kill()
        return "killed"

    def kill_engine(self, chance):
        """Kill this turn's engine during a tool call, and sometimes also another engine, whatever it is doing."""
        exchange = self.ask(script(bash("echo $CLAUDE_PID"), *IN_A_COMMAND))
        session_id, printed = self.reach(exchange, "tool_result"), exchange.seen[-1]["content"]
        time.sleep(chance.random() * 0.4)
        victims = {int(printed)} if printed.isdigit() else set()
        if chance.random() < 0.3:
            self.faults["engine_failed"] = time.monotonic()
            victims |= set(chance.sample(sorted(self.front.engines()), 1))
        for pid in victims & self.front.engines():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if not printed.isdigit():  # the temp cleaner failed the command
            self.front.stop_turn(session_id)
        return self.expect(exchange, "engine_failed" if printed.isdigit() else "stopped").outcome

    def freeze_engine(self, _):
        """Suspend an idle engine, which its own follow-up or a new conversation will then be given."""
        story = self.expect(self.ask(script(bash("echo $CLAUDE_PID"))), "complete")
        if story.results[0].isdigit() and (pid := int(story.results[0])) in self.front.engines():
            self.frozen_engines.append(engine := psutil.Process(pid))
            engine.suspend()
        return self.expect(self.ask(script(WORDS), session_id=story.session_id), "complete").outcome

    def stall(self, chance):
        port = chance.choice(self.front.servers).port
        start = chance.choice([b"", b"PUT /files/a HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nx"])
        with suppress(ConnectionError):  # that replica is down
            self.stalled.append(client := socket.create_connection(("127.0.0.1", port)))
            client.sendall(start)
        return "left open"

    def restart(self, chance):
        if self.begun > RESTARTS_UNTIL * self.turns:
            return "too late"
        number, code = chance.choice([(signal.SIGKILL, "interrupted")] * 2 + [(signal.SIGTERM, "shutting_down")])
        with self.replica_down:
            doomed = self.ask(unending(chance), detach=True)
            self.reach(doomed, "session_start")
            time.sleep(chance.random() ** 2)
            self.restart_under(doomed, number, code)
        self.expect(self.rejoin(doomed), code)
        return code

    def restart_under(self, exchange, signal_number, code):
        self.faults[code] = float("inf")
        self.front.restart(exchange.server, signal_number)
        self.faults[code] = time.monotonic()
        for engine in self.frozen_engines:  # a frozen one would not see that its server has gone
            with suppress(psutil.NoSuchProcess):
                engine.resume()
        exchange.hang_up()

    def begin_keyed(self, chance, step):
        """Begin a turn with a key, and return as its stream opens, a few milliseconds before `session_start`."""
        session_id = self.new_conversation() if chance.random() < 0.3 else None
        key, question = self.keyed(chance, step)
        first = self.ask(question, key=key, session_id=session_id)
        first.fields = {"key": key, "session_id": session_id}
        assert self.status_of(first) == 200, first.body
        return key, first

    def again(self, first):
        retried = self.ask(first.question, **first.fields)
        retried.began = first.began
        assert self.status_of(retried) == 200, retried.body
        return retried

    def paid(self, key):
        calls = model_calls(self.lab)[key]
        assert calls <= 1, f"{key} paid for {calls} model calls"
        return bool(calls)

    def kill_as_key_begins(self, chance):
        if self.begun > RESTARTS_UNTIL * self.turns:
            return "too late"
        with self.replica_down:
            key, doomed = self.begin_keyed(chance, SLOW)
            with self.freezing(doomed.server):  # the server stands still, but its engine may ask the model
                latest = time.monotonic() + chance.choice([0, 2, 2])
                while time.monotonic() < latest and not model_calls(self.lab)[key]:
                    time.sleep(0.05)
                self.restart_under(doomed, signal.SIGKILL, "interrupted")
            story = self.again(doomed).story()
        cost = "paid" if self.paid(key) else "free"
        if story.outcome != "interrupted":
            self.excuse(doomed, "disk_full")
            self.excuse(doomed, "engine_failed")
        assert story.outcome == "interrupted", story.ending
        return f"interrupted {'after' if story.of('session_start') else 'before'} session_start, {cost}"

    def freeze_as_key_begins(self, chance):
        """Freeze a replica as it begins a turn with a key, and retry that key on the other replica.

        The retry must join the same turn, and must not delay the other replica's own turns.
        """
        with self.replica_down:
            key, held = self.begin_keyed(chance, WORDS)
            with self.freezing(held.server):
                retried = self.again(held)
                self.other_keyed_turn(chance)
                time.sleep(LONG_FREEZE_SECONDS)
            assert self.expect(held, "complete").events == self.expect(retried, "complete").events
        assert self.paid(key)
        return "complete"

    def freeze_and_stop(self, chance):
        with self.replica_down:
            _, held = self.begin_keyed(chance, ENDLESS)
            session_id = self.reach(held, "text_delta")
            with self.freezing(held.server):
                asked = time.monotonic()
                answer = self.front.stop_turn(session_id)
                waited = time.monotonic() - asked
                self.other_keyed_turn(chance)
            self.expect(held, "stopped")
        assert answer.refusal() == (503, "busy") and waited < STOP_SECONDS, (answer.body, waited)
        return "busy, then stopped"

    def other_keyed_turn(self, chance):
        _, exchange = self.begin_keyed(chance, WORDS)
        self.expect(exchange, "complete")

    @contextmanager
    def freezing(self, server):
        self.replica_woke = float("inf")
        try:
            with self.front.frozen(server):
                yield
        finally:
            self.replica_woke = time.monotonic()

    def fill_disk(self, chance):
        if self.store is None:
            return "not possible here"
        self.faults["disk_full"] = time.monotonic() + 1
        filler = self.store / f"filler-{chance.random()}"
        with suppress(OSError), filler.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.store).free - 8192)
        time.sleep(0.4)
        filler.unlink(missing_ok=True)
        self.faults["disk_full"] = self.faults["engine_failed"] = time.monotonic()
        return "filled and freed"

    def clean_temp(self, _):
        self.faults["engine_failed"] = time.monotonic() + 1  # an engine that is starting can fail
        for each in self.lab.root.glob("tmp/*/*"):
            shutil.rmtree(each, ignore_errors=True)
        return "removed"
