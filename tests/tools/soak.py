"""`make soak`: a seeded mix of turns, readers, approvals and faults.

Every reader gets one true ending, no completed turn is missing from its history, no call runs without its yes,
and nothing leaks.
"""

import argparse
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.support.lab import eventually, open_lab
from tests.support.offline_model import CALL_COST, SPEND_LIMIT, TOO_LONG, bash, script, tool

CLIENTS, SLOTS, WARM = 8, 6, 4
WORDS = {"text": "word ", "repeat": 20}
ENDLESS = {"text": "word ", "repeat": 9999, "pace": 0.02}
# name: (weight, steps, the right outcome)
TURNS = {
    "plain": (90, [WORDS], "complete"),
    "tool": (20, [bash("mkdir -p $OUT; echo $RANDOM > $OUT/soak.txt"), WORDS], "complete"),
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
ACTS |= {"kill": 2, "stall": 2, "fill_disk": 0.4, "clean_temp": 0.3, "freeze": 0.3}


class Disturbed(Exception):
    """A turn was ended, truthfully, by another client's fault."""


class Soak:
    def __init__(self, lab, server, seed, store):
        self.lab, self.server, self.seed, self.store = lab, server, seed, store
        self.finished = []  # conversations that a later turn may continue
        self.completed = []  # (session id, question, prose)
        self.yeses, self.stalled = set(), []
        self.faults = {"engine_failed": 0, "disk_full": 0}  # when each last had a cause

    def turn(self, number):
        chance = random.Random(f"{self.seed}/{number}")
        (kind,) = chance.choices([*TURNS, *ACTS], [*(weight for weight, *_ in TURNS.values()), *ACTS.values()])
        if number % 500 == 0:
            print(f"turn {number}", file=sys.stderr, flush=True)
        try:
            return kind, self.converse(kind, chance) if kind in TURNS else getattr(self, kind)(chance)
        except Disturbed as disturbed:
            return kind, f"{disturbed}, by another's fault"

    def ask(self, question, **fields):
        exchange = self.server.ask(question, **fields)
        exchange.began, exchange.question = time.monotonic(), question
        return exchange

    def expect(self, exchange, outcome):
        if exchange.response.status == 404 and self.faults["disk_full"]:  # its first turn was lost, and said so
            raise Disturbed("not_found")
        story = exchange.story()
        if story.outcome != outcome and self.faults.get(story.outcome, 0) > exchange.began - 2:
            raise Disturbed(story.outcome)
        assert story.outcome == outcome, (story.ending, exchange.question)
        if outcome == "complete" and exchange.question:
            self.completed.append((story.session_id, exchange.question, story.prose))
        return story

    def reach(self, exchange, kind):
        """The session id, once that event has come."""
        if not any(event["type"] == kind for event in exchange.events()):
            self.expect(exchange, f"something with {kind}")
        return exchange.seen[0]["session_id"]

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
        session_id = self.reach(first, chance.choice(["session_start", "text_delta"]))
        first.hang_up()
        leaver, one, other = (self.server.rejoin(session_id) for _ in range(3))
        next(leaver.events())
        leaver.hang_up()
        one.began, one.question = first.began, first.question
        events, rest = other.story().events, self.server.rejoin(session_id, after=leaver.ids[-1])
        assert leaver.seen + list(rest.events()) == events
        rest.hang_up()
        assert self.expect(one, "complete").events == events
        return "complete"

    def retry(self, chance):
        question, key = script(WORDS | {"pace": 0.005}), str(chance.random())
        session_id = self.reach(first := self.ask(question, key=key), "session_start")
        first.hang_up()
        again = self.ask(question, key=key)
        again.began = first.began
        assert self.expect(again, "complete").session_id == session_id
        return "complete"

    def stop(self, chance):
        exchange = self.ask(script(chance.choice([bash("sleep 600"), ENDLESS])), detach=True)
        session_id = self.reach(exchange, "session_start")
        time.sleep(chance.random() ** 2)
        answer = self.server.stop_turn(session_id)
        assert self.expect(exchange, "stopped").ending == answer.json()
        return "stopped"

    def hang_up(self, chance):
        exchange = self.ask(script(chance.choice([bash("sleep 600"), ENDLESS])), stream=chance.random() < 0.7)
        time.sleep(chance.random() ** 2 * 1.5)
        exchange.hang_up()
        return "left"

    def approve(self, chance):
        name = f"call-{chance.random()}"
        asked = self.expect(self.ask(script(bash(f"echo {name} >> .runs"), WORDS), mode="approve"), "complete")
        yes = {"session_id": asked.session_id, "approve": asked.approval["approval_id"]}
        if (answer := chance.choice(["yes", "no", "never"])) == "yes":
            self.yeses.add(name)
            self.expect(self.ask(None, **yes), "complete")
        elif answer == "no":
            self.expect(self.ask(script(WORDS), session_id=asked.session_id, mode="auto"), "complete")
        if answer != "never":
            assert self.server.ask(None, **yes).finish().refusal() == (409, "stale_approval")
        return answer

    def plan(self, _):
        assert self.expect(self.ask(script(bash("echo plan >> .runs"), WORDS), mode="plan"), "complete").results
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

    def kill(self, chance):
        """Its own engine in a tool, and sometimes another, whatever that one is doing."""
        exchange = self.ask(script(bash("echo $CLAUDE_PID"), bash("sleep 600")))
        session_id, printed = self.reach(exchange, "tool_result"), exchange.seen[-1]["content"]
        time.sleep(chance.random() * 0.4)
        victims = {int(printed)} if printed.isdigit() else set()
        if chance.random() < 0.3:
            self.faults["engine_failed"] = time.monotonic()
            victims |= set(chance.sample(sorted(self.server.engines()), 1))
        for pid in victims & self.server.engines():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if not printed.isdigit():  # the temp cleaner failed the command
            self.server.stop_turn(session_id)
        return self.expect(exchange, "engine_failed" if printed.isdigit() else "stopped").outcome

    def freeze(self, _):
        """An idle engine, which its own follow-up or a new conversation then meets."""
        story = self.expect(self.ask(script(bash("echo $CLAUDE_PID"))), "complete")
        if story.results[0].isdigit() and (pid := int(story.results[0])) in self.server.engines():
            os.kill(pid, signal.SIGSTOP)
        return self.expect(self.ask(script(WORDS), session_id=story.session_id), "complete").outcome

    def stall(self, chance):
        self.stalled.append(client := socket.create_connection(("127.0.0.1", self.server.port)))
        client.sendall(chance.choice([b"", b"PUT /files/a HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nx"]))
        return "left open"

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
        self.faults["engine_failed"] = time.monotonic() + 1  # one that is starting can fail
        for each in (self.lab.root / "tmp").iterdir():
            shutil.rmtree(each, ignore_errors=True)
        return "removed"

    def check_what_is_stored(self):
        for session_id, question, prose in self.completed:
            history = self.server.history(session_id)
            assert question in history.questions and prose in history.prose, (session_id, question)
        runs = (self.lab.workspace / ".runs").read_text().split()
        assert len(runs) == len(set(runs)) and set(runs) <= self.yeses, "a call ran twice, or without its yes"
        print(f"{len(self.completed)} completed turns are in their histories; {len(runs)} calls ran, each on its yes")


def strays(lab, server):
    """Processes in the workspace that are neither an engine nor an engine's relay."""
    engines, found = server.engines(), []
    for pid in set(lab.processes()) - engines:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if not (process.name() == "socat" and process.ppid() in engines):
                found.append(process.cmdline()[:3])
    return found


def at_rest(server):
    def rested():
        health = server.health()
        return (health["running"], health["waiting"], health["idle"], len(server.engines())) == (0, 0, WARM, WARM)

    eventually(lambda: rested() and len(server.client_ports()) <= 1, 120)
    time.sleep(1)
    return psutil.Process(server.process.pid).num_fds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    with open_lab() as lab:
        # As with the default workspace: in a repository, the engine also starts git.
        subprocess.run(["git", "init", "-q"], cwd=lab.root, env=lab.environment(), check=True)
        (lab.workspace / ".runs").touch()
        command = lab.on_small_disk(store := lab.root / "store", f"{50 + flags.turns // 10}m")
        server = lab.start(
            command=command,
            CLAUDE_CONFIG_DIR=store,
            ANALYST_SANDBOX="on",
            ANALYST_MAX_CONCURRENCY=SLOTS,
            ANALYST_WARM_ENGINES=WARM,
            ANALYST_QUEUE_SECONDS=50,
            ANALYST_IDLE_SECONDS=10,
            CLAUDE_CODE_MAX_RETRIES=2,
        )
        descriptors, soak = at_rest(server), Soak(lab, server, flags.seed, command and server.sees(store))
        try:
            with ThreadPoolExecutor(CLIENTS) as pool:
                tally = Counter(pool.map(soak.turn, range(flags.turns)))
        except BaseException:
            print(*[line for line in server.log().splitlines() if line.startswith("{")][-40:], sep="\n")
            raise
        for (kind, outcome), count in sorted(tally.items()):
            print(f"{count:5}  {kind}: {outcome}")
        soak.check_what_is_stored()
        assert at_rest(server) == descriptors, "file descriptors leaked"
        assert not strays(lab, server), strays(lab, server)
        holders = [server.ask(script(bash("sleep 600"))) for _ in range(SLOTS)]
        eventually(lambda: server.health()["running"] == SLOTS)
        for holder in holders:
            holder.hang_up()
        server.stop()
        eventually(lambda: not lab.processes(), 3)
        assert not os.listdir(lab.root / "tmp") + list(lab.workspace.glob(".upload-*")), "temporary files leaked"
        assert "Traceback" not in server.log(), [line for line in server.log().splitlines() if "Traceback" in line][:3]
        print(f"{len(server.outcomes())} turns, seed {flags.seed}: no leaked slot, process, folder or descriptor")


if __name__ == "__main__":
    main()
