"""`make soak`: a seeded mix of turns, readers, approvals and faults, on two replicas that are killed and frozen.

Every turn has one ending, the record agrees with what its client saw, the model hears every earlier question, no key
pays twice, no call runs twice or without its yes, and nothing leaks.
"""

import argparse
import os
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.lab import eventually, open_lab, put
from tests.support.offline_model import bash, model_calls, script
from tests.support.postgres import SLEEPING, open_postgres
from tests.tools.replicas import Replicas, shared_small_disk
from tests.tools.soak_acts import Soak

CLIENTS = 8
SLOTS = 4  # on each replica
WARM = 2


def check_histories(soak):
    for session_id, question, prose in soak.completed:
        history = soak.front.history(session_id)
        assert question in history.questions and prose in history.prose, (session_id, question)
    print(f"{len(soak.completed)} completed turns are in their histories")
    print(f"in {soak.follow_ups_checked} follow-ups the model was sent every earlier question")


def check_the_record(soak):
    unseen = Counter()
    begun = [each for each in soak.exchanges if each.seen and each.seen[0]["type"] == "session_start"]
    for exchange in begun:
        session_id, seen = exchange.seen[0]["session_id"], exchange.ending
        if seen and seen.get("code") == "disk_full":  # with a full disk, the record may lack the ending
            continue
        turns = soak.front.history(session_id).turns
        endings = [turn["ending"] for turn in turns if turn["message"] == exchange.question]
        is_there_once = len(endings) == 1 or exchange.question is None  # every yes has the same message
        assert is_there_once and endings and all(endings) and seen in (None, *endings), (session_id, seen, endings)
        if not seen:
            unseen[endings[-1].get("code", "complete")] += 1
    print(f"the record agrees with {len(begun)} readers; for those who saw no ending it has {dict(unseen)}")


def check_runs(soak):
    runs = (soak.lab.workspace / "runs/.all").read_text().split()
    assert len(runs) == len(set(runs)) and set(runs) <= soak.may_run, "a call ran twice, or without its yes"
    print(f"{len(runs)} calls ran, each once, on its yes or its key")


def check_keys(soak):
    calls = model_calls(soak.lab)
    paid_again = {key: calls[key] for key in soak.keys if calls[key] > 1}
    assert not paid_again, f"model calls for the first step of these keys: {paid_again}"
    print(f"of {len(soak.keys)} keys, {sum(calls[key] for key in soak.keys)} reached the model, each once")


def strays(lab, engines):
    """Return the command lines of the processes in the workspace that are not engines."""
    found = []
    for pid in set(lab.processes()) - engines:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid).cmdline()[:3])
    return found


def at_rest(server):
    """Wait until the server is idle, and return a count of its open file descriptors by kind."""

    def rested():
        health = server.health()
        return (health["running"], health["waiting"], health["idle"], len(server.engines())) == (0, 0, WARM, WARM)

    eventually(lambda: rested() and len(server.client_ports()) <= 1, 120)
    time.sleep(1)
    targets = (os.readlink(each) for each in Path(f"/proc/{server.process.pid}/fd").iterdir())
    return Counter(re.sub(r"[0-9]+", "", target) for target in targets)


def check_leaks(lab, replicas, descriptors):
    for server, at_first in zip(replicas.servers, descriptors, strict=True):
        for _ in range(60):  # a stalled client may have yet to be dropped
            if not (leaked := at_rest(server) - at_first):
                break
        assert not leaked, leaked
    assert not strays(lab, replicas.engines()), strays(lab, replicas.engines())
    for server in replicas.servers:
        holders = [server.ask(script(bash("sleep 600"))) for _ in range(SLOTS)]
        for holder in holders:
            holder.until("tool_use_start")
        for holder in holders:
            holder.hang_up()
        server.stop()
    eventually(lambda: not lab.processes(), 3)
    assert not (left := list(lab.root.glob("tmp/*/*"))), left
    for server in lab.servers:
        assert "Traceback" not in server.log(), [line for line in server.log().splitlines() if "Traceback" in line][:3]
    print("no leaked slot, process, folder or descriptor")


def run(soak):
    clients = ThreadPoolExecutor(CLIENTS)
    try:
        tally = Counter(clients.map(soak.turn, range(soak.turns)))
    except BaseException:
        for server in soak.front.servers:
            print(*[line for line in server.log().splitlines() if line.startswith("{")][-20:], sep="\n")
        raise
    finally:
        clients.shutdown(cancel_futures=True)
    for (kind, outcome), count in sorted(tally.items()):
        print(f"{count:5}  {kind}: {outcome}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    with (
        open_postgres() as postgres,
        open_lab() as lab,
        shared_small_disk(lab.root / "store", f"{50 + flags.turns // 10}m") as (command, store),
    ):
        # As with the default workspace: in a repository, the engine also starts git.
        subprocess.run(["git", "init", "-q"], cwd=lab.root, env=lab.environment(), check=True)
        put(lab.workspace / "runs/.all", "")
        replicas = Replicas(
            lab,
            command=command,
            CLAUDE_CONFIG_DIR=lab.root / "store",
            ANALYST_MAX_CONCURRENCY=SLOTS,
            ANALYST_WARM_ENGINES=WARM,
            ANALYST_WRITABLE="runs",
            ANALYST_DATABASE_URL=postgres.url(),
            ANALYST_QUEUE_SECONDS=50,
            ANALYST_IDLE_SECONDS=10,
            ANALYST_SHUTDOWN_SECONDS=1,
            CLAUDE_CODE_MAX_RETRIES=2,
        )
        descriptors = [at_rest(server) for server in replicas.servers]
        run(soak := Soak(lab, replicas, flags.seed, store, flags.turns))
        for server in replicas.servers:
            at_rest(server)
        check_histories(soak)
        check_the_record(soak)
        check_runs(soak)
        check_keys(soak)
        eventually(lambda: postgres.ask(SLEEPING) == "0", 5)
        print("no query is left running")
        check_leaks(lab, replicas, descriptors)
        logged = sum(len(server.outcomes()) for server in lab.servers)
        print(f"{logged} turns logged by {len(lab.servers)} servers, seed {flags.seed}")


if __name__ == "__main__":
    main()
