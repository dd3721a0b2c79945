"""`make soak`: a seeded mix of model faults, hang-ups and killed engines. Every client that stays gets one ending, and
nothing leaks."""

import argparse
import os
import random
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.support.lab import eventually, open_lab
from tests.support.offline_model import CALL_COST, bash, script

CLIENTS, SLOTS, WARM = 8, 6, 4
WORDS = {"text": "word ", "repeat": 20}
# name: (weight, steps, the right outcome)
TURNS = {
    "plain": (30, [WORDS], "complete"),
    "tool": (12, [bash("echo $RANDOM > soak.txt"), WORDS], "complete"),
    "overloaded once": (4, [WORDS | {"tries": [{"status": 529}]}], "complete"),
    "cut once": (4, [WORDS | {"tries": [{"cut": 5}]}], "complete"),
    "error event": (3, [WORDS | {"tries": [{"break": 5}]}], "complete"),
    "refused": (3, [{"status": 400}], "model_error"),
    "wrong key": (2, [{"status": 401}], "model_auth"),
    "down": (2, [{"status": 500}], "model_unavailable"),
}
HANG_UPS, KILLS = 15, 5  # weights too


class Soak:
    def __init__(self, lab, server, seed):
        self.lab, self.server, self.seed = lab, server, seed
        self.finished = []  # conversations that a later turn may continue
        self.last_idle_kill = 0

    def turn(self, number):
        chance = random.Random(f"{self.seed}/{number}")
        weights = [weight for weight, *_ in TURNS.values()]
        (kind,) = chance.choices([*TURNS, "hang-up", "kill"], [*weights, HANG_UPS, KILLS])
        act = {"hang-up": self.hang_up, "kill": self.kill}.get(kind, self.converse)
        return kind, act(kind, chance)

    def converse(self, kind, chance):
        _, steps, right = TURNS[kind]
        session_id = None
        if chance.random() < 0.3:
            with suppress(IndexError):
                session_id = self.finished.pop()
        began = time.monotonic()
        story = self.server.chat(script(*steps), session_id=session_id)
        if story.outcome == "engine_failed" and self.last_idle_kill > began - 1:
            return "hit by a kill"
        assert story.outcome == right, story.ending
        if right == "complete":
            assert story.prose == "word " * 20
        if kind in ("plain", "tool"):
            assert story.ending["total_cost_usd"] == len(steps) * CALL_COST, story.ending
        self.finished.append(story.session_id)
        return story.outcome

    def hang_up(self, _, chance):
        step = chance.choice([bash("sleep 600"), {"text": "word ", "repeat": 9999, "pace": 0.02}])
        exchange = self.server.ask(script(step), stream=chance.random() < 0.7)
        time.sleep(chance.random() ** 2 * 1.5)
        exchange.hang_up()
        return "left"

    def kill(self, _, chance):
        """Its own engine in a tool, and sometimes another, whatever that one is doing."""
        exchange = self.server.ask(script(bash("echo $CLAUDE_PID"), bash("sleep 600")))
        found = next((each for each in exchange.events() if each["type"] == "tool_result"), None)
        time.sleep(chance.random() * 0.4)
        victims = [int(found["content"])] if found and found["content"].isdigit() else []
        if chance.random() < 0.3:
            self.last_idle_kill = time.monotonic()
            victims += chance.sample(sorted(self.server.engines()), 1)
        for pid in set(victims) & self.server.engines():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        story = exchange.story()
        assert story.outcome == "engine_failed", story.ending
        return story.outcome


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

    eventually(rested, 90)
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
        server = lab.start(
            ANALYST_SANDBOX="on",
            ANALYST_MAX_CONCURRENCY=SLOTS,
            ANALYST_WARM_ENGINES=WARM,
            ANALYST_QUEUE_SECONDS=50,
            CLAUDE_CODE_MAX_RETRIES=2,
        )
        descriptors = at_rest(server)
        with ThreadPoolExecutor(CLIENTS) as pool:
            tally = Counter(pool.map(Soak(lab, server, flags.seed).turn, range(flags.turns)))
        for (kind, outcome), count in sorted(tally.items()):
            print(f"{count:5}  {kind}: {outcome}")
        assert at_rest(server) == descriptors, "file descriptors leaked"
        assert not strays(lab, server), strays(lab, server)
        holders = [server.ask(script(bash("sleep 600"))) for _ in range(SLOTS)]
        eventually(lambda: server.health()["running"] == SLOTS)
        for holder in holders:
            holder.hang_up()
        server.stop()
        eventually(lambda: not lab.processes(), 3)
        assert not os.listdir(lab.root / "tmp"), "temporary folders leaked"
        assert "Traceback" not in server.log(), server.log()[-3000:]
        print(f"{flags.turns} turns, seed {flags.seed}: no leaked slot, process, folder or descriptor")


if __name__ == "__main__":
    main()
