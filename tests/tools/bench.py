"""`make bench`: the figures in docs/performance.md. Name some sections to run only those."""

import argparse
import json
import os
import platform
import random
import selectors
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise, takewhile
from statistics import median, quantiles

import psutil

from tests.support.lab import eventually, open_lab, put
from tests.support.offline import BIN
from tests.support.offline_model import MARK, bash, script, tool
from tests.support.postgres import open_postgres
from tests.support.transcripts import plant
from tests.tools.bench_database import database
from tests.tools.bench_files import profiles

INSTANT = {"text": "word ", "repeat": 20}
BY_STORE = "import pandas; totals = pandas.read_csv('sales.csv').groupby('store_id').revenue.sum()"
ANALYSIS = [
    "wc -l *.csv",
    "head -n 3 sales.csv",
    f'python3 -c "{BY_STORE}; print(totals)"',
    """python3 -c "import duckdb; duckdb.sql('select sum(units) from sales.csv').show()\"""",
    f"""python3 -c "{BY_STORE}; totals.plot.bar().figure.savefig('${{OUT:-.}}/totals.png')\"""",
]


def warmed(lab, warm=4, **settings):
    server = lab.start(ANALYST_WARM_ENGINES=warm, **settings)
    eventually(lambda: server.health()["idle"] >= warm)
    return server


def turn(server, *steps, **fields):
    """Run a turn, and return the milliseconds to its first text and to its ending, and the conversation's id."""
    began = time.perf_counter()
    exchange = server.ask(script(*steps or [INSTANT]), **fields)
    exchange.until("text_delta")
    first = time.perf_counter()
    story = exchange.story()
    assert story.outcome == "complete", story.ending
    return (first - began) * 1000, (time.perf_counter() - began) * 1000, story.session_id


def first_texts(servers, rounds=40):
    """Return each server's median time to the first text, for a new conversation and for a follow-up.

    The servers are measured alternately, so that noise affects them alike.
    """
    samples = [([], []) for _ in servers]
    for _ in range(rounds):
        for server, kinds in zip(servers, samples, strict=True):
            session_id = None
            for kind in kinds:
                first, _, session_id = turn(server, session_id=session_id)
                kind.append(first)
                time.sleep(0.1)
    return [[median(kind) for kind in kinds] for kinds in samples]


def turns_a_second(server, count, **fields):
    began = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: turn(server, **fields), range(count)))
    return count / (time.perf_counter() - began)


def megabytes(server):
    """Return the memory (PSS) of the service alone, and of the service with all its child processes."""
    service = psutil.Process(server.process.pid)
    sizes = []
    for process in [service, *service.children(recursive=True)]:
        try:
            sizes.append(process.memory_full_info().pss / 1e6)
        except psutil.Error:
            continue
    return sizes[0], sum(sizes)


def token_delays(exchange):
    return [(time.time() - float(each["text"])) * 1000 for each in exchange.events() if each["type"] == "text_delta"]


def spread(delays):
    return f"median {median(delays):.1f} ms, p99 {quantiles(delays, n=100)[-1]:.1f} ms"


def analyse(server):
    """Run a turn of five commands, and return the milliseconds to its first text and to its ending."""
    began = time.perf_counter()
    exchange = server.ask(script(*(INSTANT | bash(command) for command in ANALYSIS), INSTANT))
    exchange.until("text_delta")
    first = time.perf_counter()
    events = list(exchange.events())
    ended = time.perf_counter()
    assert [each["is_error"] for each in events if each["type"] == "tool_result"] == [False] * len(ANALYSIS)
    assert events[-1]["type"] == "complete", events[-1]
    return (first - began) * 1000, (ended - began) * 1000


def whole(lab):
    servers = {"baseline": lab.start(command=[BIN / "uvicorn", "tests.tools.baseline:app"])}
    servers |= {sandbox: warmed(lab, ANALYST_SANDBOX=sandbox) for sandbox in ("landlock", "bubblewrap", "off")}
    samples = {name: [] for name in servers}
    for _ in range(1 + 9):  # the first round fills the caches
        for name, server in servers.items():
            time.sleep(1)
            samples[name].append(analyse(server))
    medians = {name: [median(each) for each in zip(*times[1:], strict=True)] for name, times in samples.items()}
    baseline_first, baseline_ended = medians["baseline"]
    for name, (first, ended) in medians.items():
        print(f"{name}: whole turn {ended:.0f} ms ({baseline_ended / ended:.2f}x),", end=" ")
        print(f"first text {first:.0f} ms ({baseline_first / first:.1f}x)")


def speed(lab):
    warm, cold = warmed(lab), warmed(lab, 0)
    print(f"at rest: {megabytes(warm)[1]:.0f} MB")
    turns_a_second(warm, 100)  # fill the pool, so that engines are reused; `team` measures fresh ones
    for name, ours, theirs in zip(("new conversation", "follow-up"), *first_texts([warm, cold]), strict=True):
        print(f"first text, {name}: {ours:.0f} ms, against {theirs:.0f} ms with no warm engines ({theirs / ours:.1f}x)")
    ours, theirs = turns_a_second(warm, 600), turns_a_second(cold, 100)
    print(f"turns a second, 8 clients: {ours:.1f}, against {theirs:.1f} ({ours / theirs:.1f}x)")


def team(lab):
    """Measure a team that pauses between questions, then twenty busy engines, then the idle service."""
    server = warmed(lab, ANALYST_IDLE_SECONDS=40)

    def person(number):
        time.sleep(number * 0.8)
        chance, (first, _, session_id), follow_ups = random.Random(number), turn(server), []
        for _ in range(5):
            time.sleep(chance.uniform(5, 15))
            follow_ups.append(turn(server, session_id=session_id)[0])
        return first, follow_ups

    with ThreadPoolExecutor(12) as people:
        firsts, follow_ups = zip(*people.map(person, range(12)), strict=True)
    follow_ups = [each for some in follow_ups for each in some]
    print(f"12 people, first text on an unused engine: median {median(firsts):.0f} ms")
    print(f"follow-up: median {median(follow_ups):.0f} ms, p90 {quantiles(follow_ups, n=10)[-1]:.0f} ms")
    print(f"{len(server.engines())} engines: {megabytes(server)[1]:.0f} MB with the service")
    eventually(lambda: len(server.engines()) == 4, 60)
    print(f"when they have left, 4 engines: {megabytes(server)[1]:.0f} MB with the service")


def starts(lab):
    """Time the turns that need a newly started engine: those with a schema, a budget or a yes."""
    server, times = warmed(lab), {"schema": [], "budget": [], "yes": []}
    for _ in range(10):
        answer = INSTANT | tool("StructuredOutput", total=1)
        times["schema"].append(turn(server, answer, output_schema={"type": "object"})[0])
        times["budget"].append(turn(server, max_budget_usd=1)[0])
        asked = server.chat(script(bash("true"), INSTANT), mode="approve")
        time.sleep(1)
        began = time.perf_counter()
        (exchange := server.yes(asked)).until("tool_use_start")
        times["yes"].append((time.perf_counter() - began) * 1000)
        exchange.story()
    print(", ".join(f"{name} {median(each):.0f} ms" for name, each in times.items()))


def prompts(lab):
    """Measure the bytes sent to the model: how many all conversations share, and how many a resume adds."""
    server, openings, sizes = warmed(lab, ANALYST_IDLE_SECONDS=0), [], []
    for _ in range(4):
        eventually(lambda: server.health()["idle"] >= 4)
        session_id, request = turn(server)[2], lab.last_model_request()
        before = list(takewhile(lambda block: MARK not in block["text"], request["messages"][0]["content"]))
        openings.append(json.dumps([request["tools"], request["system"][1:], before]))
    shared = len(os.path.commonprefix(openings))  # noqa: RUF071
    print(f"before the first question: {len(openings[0])} bytes, {shared} the same in all")
    for _ in range(4):
        sizes.append(len(json.dumps(lab.last_model_request()["messages"])))
        time.sleep(1)
        turn(server, session_id=session_id)
    print(f"each resumed turn adds {[later - earlier for earlier, later in pairwise(sizes)]} bytes, its words included")


def tokens(lab):
    server = warmed(lab)
    step = {"text": "word ", "repeat": 400, "pace": 0.01, "stamp": True}
    delays = [delay for _ in range(5) for delay in token_delays(server.ask(script(step)))]
    print(f"from the model to the client, {len(delays)} tokens: {spread(delays)}")


def readers(lab):
    """Measure a turn of 500 tokens at 100 a second, alone and while 500 other clients rejoin and read it."""
    server = warmed(lab)
    for count in (0, 500):
        asked = server.ask(script({"text": "word ", "repeat": 500, "pace": 0.01}))
        session_id = asked.until("session_start")["session_id"]
        with selectors.DefaultSelector() as crowd:
            for _ in range(count):
                path = f"/sessions/{session_id}/events"
                reader = server.send("GET", path, headers={"Connection": "close"})
                crowd.register(reader.socket, selectors.EVENT_READ, reader)
            while crowd.get_map():
                for key, _ in crowd.select():
                    if not key.fileobj.recv(1 << 16):
                        crowd.unregister(key.fileobj).data.hang_up()
        print(f"with {count} more readers, the turn takes {asked.story().ending['duration_ms']} ms")


def streams(lab):
    server = warmed(lab, ANALYST_MAX_CONCURRENCY=100)
    step = {"text": "word ", "repeat": 450, "pace": 0.1}

    def stream(_):
        exchange = server.ask(script(step))
        exchange.until("text_delta")
        began = time.monotonic()
        return began, exchange.story().outcome, time.monotonic()

    with ThreadPoolExecutor(100) as pool:
        sent, peak = time.monotonic(), 0
        futures = [pool.submit(stream, number) for number in range(100)]
        while not all(future.done() for future in futures):
            peak = max(peak, megabytes(server)[1])
            time.sleep(5)
    starts, outcomes, ends = zip(*(future.result() for future in futures), strict=True)
    print(f"100 streams of 10 tokens a second: {dict(Counter(outcomes))}, peak {peak:.0f} MB")
    print(f"first text after {min(starts) - sent:.1f} to {max(starts) - sent:.1f} s")
    print(f"all streaming at once for {min(ends) - max(starts):.0f} s")


def memory(lab):
    server = warmed(lab)
    for thousand in range(1, 6):
        samples = []
        for _ in range(10):
            turns_a_second(server, 100, detach=True)
            samples.append(megabytes(server))
        service, total = (median(column) for column in zip(*samples, strict=True))
        print(f"detached turns up to {thousand},000: service {service:.0f} MB, its engines {total - service:.0f} MB")


def beside_a_stream(server, work):
    """Measure the delays of a stream's tokens while `work` is called repeatedly."""
    with ThreadPoolExecutor(1) as pool:
        step = {"text": "word ", "repeat": 500, "pace": 0.01, "stamp": True}
        delays = pool.submit(token_delays, server.ask(script(step)))
        while not delays.done():
            work()
    return spread(delays.result())


def timed(work):
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def stored(lab):
    ids = [plant(lab.root, at=time.time() - 60 * minutes).stem for minutes in range(10_000)]
    os.sync()
    server = warmed(lab)
    first, later = timed(server.sessions), median(timed(server.sessions) for _ in range(20))
    print(f"10,000 stored, the list's first page: {first:.0f} ms the first time, then {later:.0f} ms")
    print(f"  tokens of a stream beside such lists: {beside_a_stream(server, server.sessions)}")
    (new, follow_up), resumed = first_texts([server])[0], median(turn(server, session_id=each)[0] for each in ids[:15])
    print(f"first text: new {new:.0f} ms, follow-up {follow_up:.0f} ms, resumed {resumed:.0f} ms")


def record(lab):
    server, other = warmed(lab), warmed(lab, 0)
    step, delays = {"text": "word ", "repeat": 400, "pace": 0.01, "stamp": True}, []
    for _ in range(5):
        session_id = server.ask(script(step), detach=True, stream=False).finish().json()["session_id"]
        delays += token_delays(other.rejoin(session_id))
    print(f"from the model to a reader on another replica, {len(delays)} tokens: {spread(delays)}")

    session_id = None
    for _ in range(2):
        session_id = turn(server, {"text": "word ", "repeat": 400}, session_id=session_id)[2]
    (folder,) = lab.home.glob(f".claude/analyst-stream/*/{session_id}")
    earlier, latest = ((folder / name).stat().st_blocks * 512 / 1000 for name in "12")
    print(f"disk for a turn of 400 words: {latest:.0f} kB while it is the latest, then {earlier:.0f} kB")

    session_id = None
    for count in range(1, 1001):
        session_id = turn(server, session_id=session_id)[2]
        if count in (100, 1000):
            read = partial(other.call, "GET", f"/sessions/{session_id}")
            size, took = len(read().body) / 1000, median(timed(read) for _ in range(15))
            print(f"the history of {len(read().json()['turns'])} turns: {size:.0f} kB in {took:.0f} ms")


def files(lab):
    server = warmed(lab)
    session_id = turn(server)[2]

    def with_a_command():
        return turn(server, INSTANT | bash("true"), session_id=session_id)[1]

    places = {
        "3 files": None,
        "60,000 more in 3,000 other conversations' folders": lambda n: f"out/{n % 3000:08}-0000-4000-8000-{0:012}",
        "60,000 more among the inputs": lambda n: str(n % 100),
    }
    for name, place in places.items():
        for number in range(60_000 if place else 0):
            (folder := lab.workspace / place(number)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.csv").touch()
        os.sync()
        print(f"{name}, a whole turn with one command: {median(with_a_command() for _ in range(9)):.0f} ms")
        print(f"  tokens of a stream beside such turns: {beside_a_stream(server, with_a_command)}")
        with ThreadPoolExecutor(1) as pool:
            turns, listings = pool.submit(lambda: median(with_a_command() for _ in range(9))), []
            while not turns.done():
                listings.append(timed(partial(server.call, "GET", "/files")))
        print(f"  such turns beside listings: {turns.result():.0f} ms, and a listing {median(listings):.0f} ms")
        print(f"  first text: {median(turn(server, session_id=session_id)[0] for _ in range(9)):.0f} ms")


def inputs(lab):
    """Time new conversations that run five commands, with more and more files at the top of the workspace."""
    server, commands = warmed(lab, 8), [INSTANT | bash("true")] * 5
    for start, stop in pairwise([0, 4000, 40_000]):
        for number in range(start, stop):
            put(lab.workspace / f"{number}.csv", "a,b\n1,2\n")
        os.sync()
        session_id = turn(server)[2]
        time.sleep(20)  # for the catalogue
        alone = median(time.sleep(0.5) or turn(server, *commands)[1] for _ in range(9))
        with ThreadPoolExecutor(8) as pool:
            together = max(pool.map(lambda _: turn(server, *commands)[1], range(8)))
        follow_up = median(turn(server, session_id=session_id)[0] for _ in range(9))
        print(f"{stop} inputs: {alone:.0f} ms, eight at once {together:.0f} ms,", end=" ")
        print(f"a follow-up's first text {follow_up:.0f} ms")


def channel(lab):
    """Time an empty command with and without a database, whose helper each command connects to."""
    with open_postgres() as postgres:
        for sandbox in ("landlock", "bubblewrap"):
            servers = [
                warmed(lab, 1, ANALYST_SANDBOX=sandbox, ANALYST_DATABASE_URL=url) for url in (postgres.url(), None)
            ]
            rounds = [[turn(server, *[INSTANT | bash("true")] * 10)[1] / 10 for server in servers] for _ in range(15)]
            ours, plain = (median(each) for each in zip(*rounds, strict=True))
            print(f"{sandbox}, a step with an empty command: {ours:.0f} ms, against {plain:.0f} ms with no database")


def changes(lab):
    """Measure one conversation in which a file is uploaded before each question."""
    server, times = warmed(lab), []
    session_id = turn(server)[2]
    for number in range(30):
        server.call(
            "PUT", f"/files/{chr(97 + number % 26) * (1 + number // 26)}.csv", b"day,shop,paid\n" + b"1,A,2.5\n" * 99
        )
        times.append(turn(server, session_id=session_id)[0])
    blocks = [each for message in lab.last_model_request()["messages"] for each in message["content"]]
    sent = sum(len(each["text"]) for each in blocks if "The catalogue, version" in str(each))
    print(f"30 uploads: {sent / 1000:.1f} kB of catalogue, and first text {median(times):.0f} ms just after one")


def upload(lab):
    server = warmed(lab, 0)
    service, sizes, began = psutil.Process(server.process.pid), [], time.perf_counter()

    def body():
        for _ in range(500):
            sizes.append(service.memory_info().rss / 1e6)
            yield bytes(1_000_000)

    assert server.call("PUT", "/files/large", body()).status == 201
    print(f"500 MB in {time.perf_counter() - began:.1f} s; the service grew by {max(sizes) - sizes[0]:.0f} MB")


IN_ORDER = (whole, speed, team, starts, prompts, tokens, readers, streams, memory, stored, record, files, upload)
# `database` is last, since it makes this process large, and a child's peak memory counts its parent's.
IN_ORDER += (inputs, changes, channel, profiles, database)
SECTIONS = {section.__name__: section for section in IN_ORDER}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    names = parser.parse_args().sections or SECTIONS
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in names:
        print(f"\n[{name}]", flush=True)
        with open_lab() as lab:
            SECTIONS[name](lab)


if __name__ == "__main__":
    main()
