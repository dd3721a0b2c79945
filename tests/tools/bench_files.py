"""The catalogue's outlines and profiles, and a script's reads: `python -m tests.tools.bench_files`."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.offline import PROJECT

MEGABYTES = (200, 2000)
ROWS_IN_A_BLOCK = 200_000
READS = {
    "pandas' read_csv": "import pandas; pandas.read_csv('{}')",
    "DuckDB's LIMIT 5": """import duckdb; duckdb.sql("FROM '{}' LIMIT 5").fetchall()""",
    "a repeated DuckDB glob": """import duckdb; duckdb.sql("FROM read_csv('{}*', nullstr='-') LIMIT 5").fetchall()""",
    "a DuckDB aggregate": """import duckdb; duckdb.sql("SELECT count(*), max(COLUMNS(*)) FROM '{}'").fetchall()""",
}


def doubts_folder(temp):
    (folder := Path(temp, "doubts")).mkdir(exist_ok=True)
    return folder


def compare_reads(workspace, temp, name, rounds):
    """Print the best time of a script that reads a profiled file, with and without the kit."""
    kit = {"PYTHONPATH": str(PROJECT / "analyst_kit/python"), "ANALYST_DOUBTS_FOLDER": str(doubts_folder(temp))}
    kit["TMPDIR"] = str(temp)

    def seconds(code, variables):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], cwd=workspace, env=variables, check=True, capture_output=True)
        return time.perf_counter() - began

    for label, code in READS.items():
        pairs = [[seconds(code.format(name), variables) for variables in ({}, kit)] for _ in range(rounds)]
        plain, with_kit = map(min, zip(*pairs, strict=True))
        print(f"  {name}, {label}: {with_kit:.3f} s, or {with_kit / plain:.2f} times the plain {plain:.3f} s")


def timed_run(workspace, temp):
    """Return the seconds to the last outline, to "settled" and to the end, and the most megabytes held."""
    command = [sys.executable, "-P", "-X", "utf8", "-m", "catalogue"]
    variables = {"PYTHONPATH": str(PROJECT / "analyst_kit"), "TMPDIR": str(temp)}
    variables["ANALYST_DOUBTS_FOLDER"] = str(doubts_folder(temp))
    moments = {}
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=workspace, env=variables, stdout=subprocess.PIPE) as program:
        for message in map(json.loads, program.stdout):
            if "settled" in message:
                moments["settled"] = time.perf_counter() - began
            elif "text" in message and "not read yet" not in (text := message["text"]):
                moments.setdefault("outlined", time.perf_counter() - began)
        usage = os.wait4(program.pid, 0)[2]
    assert "profile: " in text and "no profile" not in text, text
    return moments["outlined"], moments["settled"], time.perf_counter() - began, usage.ru_maxrss / 1000


def first_run(workspace):
    with tempfile.TemporaryDirectory() as temp:
        return timed_run(workspace, temp)


def write_orders(path, megabytes):
    """Write orders of seven columns. In three of them, nearly every row of a batch has its own value."""
    chance = random.Random(1)
    block = "".join(
        f"@{number:06},2026-{chance.randint(1, 12):02}-{chance.randint(1, 28):02},S{chance.randrange(20)},"
        f"customer {chance.randrange(10**6)},{chance.randint(1, 40)},{chance.randrange(10**6) / 100},"
        f"{chance.choice(['paid', 'open', ''])}\n"
        for number in range(ROWS_IN_A_BLOCK)
    )
    with path.open("w") as file:
        file.write("order,day,store,customer,units,paid,status\n")
        for number in range(1, round(megabytes * 1e6 / len(block)) + 1):
            file.write(block.replace("@", str(number)))


def profiles(_lab=None, sizes=MEGABYTES):
    with tempfile.TemporaryDirectory() as root:
        (workspace := Path(root, "workspace")).mkdir()
        for table in (PROJECT / "workspace").glob("*.csv"):
            shutil.copy(table, workspace)
        outlined, settled, _, megabytes = map(median, zip(*(first_run(workspace) for _ in range(9)), strict=True))
        print(f"the sample: outlines in {outlined:.2f} s, and profiles in {settled:.2f} s and {megabytes:.0f} MB")
        unchanged = median(timed_run(workspace, root)[1] for _ in range(9))
        print(f"the sample again, unchanged: {unchanged:.2f} s")
        compare_reads(workspace, root, "sales.csv", rounds=5)
        for size in sizes:
            write_orders(workspace / "orders.csv", size)
            _, settled, ended, megabytes = timed_run(workspace, root)
            print(f"a CSV of {size:,} MB: a question waits {settled:.2f} s,", end=" ")
            print(f"and its profile takes {ended:.1f} s in {megabytes:.0f} MB")
            if size == min(sizes):
                compare_reads(workspace, root, "orders.csv", rounds=3)


if __name__ == "__main__":
    profiles(sizes=[*map(int, sys.argv[1:])] or MEGABYTES)
