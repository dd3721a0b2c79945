"""`make bench`: the figures in docs/performance.md. Name some sections to run only those."""

import argparse
import os
import platform
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median, quantiles

import psutil

from tests.support.lab import eventually, open_lab
from tests.support.offline_model import bash, script

INSTANT = {"text": "word ", "repeat": 20}


def warmed(lab, warm=4, **settings):
    server = lab.start(ANALYST_WARM_ENGINES=warm, **settings)
    eventually(lambda: server.health()["idle"] >= warm)
    return server


def turn(server, *steps, session_id=None):
    """Milliseconds to the first text and to the ending, and the conversation's id."""
    began = time.perf_counter()
    exchange = server.ask(script(*steps or [INSTANT]), session_id=session_id)
    exchange.until("text_delta")
    first = time.perf_counter()
    story = exchange.story()
    assert story.outcome == "complete", story.ending
    return (first - began) * 1000, (time.perf_counter() - began) * 1000, story.session_id


def first_texts(servers, rounds=40):
    """Median for a new conversation and for a follow-up. The servers take turns, so that they share the noise."""
    samples = [([], []) for _ in servers]
    for _ in range(rounds):
        for server, kinds in zip(servers, samples, strict=True):
            session_id = None
            for kind in kinds:
                first, _, session_id = turn(server, session_id=session_id)
                kind.append(first)
                time.sleep(0.1)
    return [[median(kind) for kind in kinds] for kinds in samples]


def turns_a_second(server, count):
    began = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: turn(server), range(count)))
    return count / (time.perf_counter() - began)


def megabytes(server):
    """PSS of the service, and of it with all that it started."""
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


def speed(lab):
    warm, cold = warmed(lab), warmed(lab, 0)
    print(f"at rest: {megabytes(warm)[1]:.0f} MB")
    for name, ours, theirs in zip(("new conversation", "follow-up"), *first_texts([warm, cold]), strict=True):
        print(f"first text, {name}: {ours:.0f} ms, against {theirs:.0f} ms with no warm engines ({theirs / ours:.1f}x)")
    ours, theirs = turns_a_second(warm, 600), turns_a_second(cold, 100)
    print(f"turns a second, 8 clients: {ours:.1f}, against {theirs:.1f} ({ours / theirs:.1f}x)")


def tokens(lab):
    server = warmed(lab)
    step = {"text": "word ", "repeat": 400, "pace": 0.01, "stamp": True}
    delays = [delay for _ in range(5) for delay in token_delays(server.ask(script(step)))]
    print(f"from the model to the client, {len(delays)} tokens: {spread(delays)}")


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
            turns_a_second(server, 100)
            samples.append(megabytes(server))
        service, total = (median(column) for column in zip(*samples, strict=True))
        print(f"turns up to {thousand},000: service {service:.0f} MB, with its engines {total:.0f} MB")


def stored(lab):
    stores = [lab.root / "few", lab.root / "many"]
    servers = [warmed(lab, CLAUDE_CONFIG_DIR=store) for store in stores]
    original = turn(servers[1])[2]
    (transcript,) = stores[1].glob(f"projects/*/{original}.jsonl")
    text = transcript.read_text()
    for copy in (str(uuid.uuid4()) for _ in range(10_000)):
        transcript.with_stem(copy).write_text(text.replace(original, copy))
    os.sync()
    warm = first_texts(servers)
    old = [[turn(server)[2] for server in servers] for _ in range(30)][:20]  # their engines have moved on
    cold = [[turn(server, session_id=each)[0] for server, each in zip(servers, ids, strict=True)] for ids in old]
    for name, (new, follow_up), times in zip(("few", "10,000"), warm, zip(*cold, strict=True), strict=True):
        resumed = median(times)
        print(f"{name} stored, first text: new {new:.0f} ms, follow-up {follow_up:.0f} ms, resumed {resumed:.0f} ms")
    print(f"a one-turn conversation takes {len(text) / 1000:.0f} kB")


def files(lab):
    server = warmed(lab)
    for name in ("3", "10,000"):
        firsts, wholes, _ = zip(*(turn(server, INSTANT | bash("true")) for _ in range(20)), strict=True)
        with ThreadPoolExecutor(1) as pool:
            step = {"text": "word ", "repeat": 600, "pace": 0.01, "stamp": True}
            beside = pool.submit(token_delays, server.ask(script(step)))
            while not beside.done():
                turn(server, INSTANT | bash("true"))
        print(f"{name} files, a turn with a tool: first text {median(firsts):.0f} ms, whole {median(wholes):.0f} ms")
        print(f"  tokens of a stream beside such turns: {spread(beside.result())}")
        for number in range(10_000):
            (folder := lab.workspace / str(number % 100)).mkdir(exist_ok=True)
            (folder / f"{number}.csv").touch()


def upload(lab):
    server = warmed(lab, 0)
    service, sizes, began = psutil.Process(server.process.pid), [], time.perf_counter()

    def body():
        for _ in range(500):
            sizes.append(service.memory_info().rss / 1e6)
            yield bytes(1_000_000)

    assert server.call("PUT", "/files/large", body()).status == 201
    print(f"500 MB in {time.perf_counter() - began:.1f} s; the service grew by {max(sizes) - sizes[0]:.0f} MB")


SECTIONS = {section.__name__: section for section in (speed, tokens, streams, memory, stored, files, upload)}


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
