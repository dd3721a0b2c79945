"""The database helper beside other ways to query one server: `python -m tests.tools.bench_database`."""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, suppress
from importlib import import_module
from statistics import median
from unittest.mock import patch

import psutil

from tests.kit.database_helper import KIT, serving
from tests.support.offline import PROJECT
from tests.support.postgres import NOT_INSTALLED, READER, open_postgres, programs

RELEASE_WITH_NO_HELPER = "7e64ac5"  # it started a Python for each query
SMALL = "select sum(paid) from tills"
LARGE = "select * from lines"
MILLION = f"""
create table lines as select
  n::bigint as line_id, n % 500 as store, (n % 100000 / 100.0)::numeric(12, 2) as paid, n / 7.0::float8 as weight,
  timestamptz '2026-01-01' + n * interval '1.5 s' as sold, 'product ' || n % 5000 as product
from generate_series(1, 1000000) n;
grant select on lines to {READER};
vacuum analyze lines;
"""
AGGREGATE = "select store, sum(paid), avg(weight), max(product) from events group by store"
FIVE_MILLION = f"""
create unlogged table events as select lines.* from lines, generate_series(1, 5);
grant select on events to {READER};
vacuum analyze events;
"""
TABLES = f"""
select format('create table t%s (id int primary key, name text, paid numeric, sold date, note text)', n)
from generate_series(1, 2000) n \\gexec
grant select on all tables in schema public to {READER};
"""
ROWS_FOR_TABLES = """
select format('insert into t%s select n, chr(97 + n %% 5), n, current_date, n from generate_series(1, 200) n', n)
from generate_series(1, 2000) n \\gexec
"""


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def side_by_side(rounds, *works):
    """Return the median seconds of each. They take turns, so that they share the noise."""
    return [median(each) for each in zip(*([seconds_of(work) for work in works] for _ in range(rounds)), strict=True)]


def succeeded(reply):
    assert "problem" not in reply, reply


@contextmanager
def earlier_program():
    """Yield the command of that release's program, or None in a copy that has no history."""
    archive = subprocess.run(
        ["git", "archive", RELEASE_WITH_NO_HELPER, "analyst_kit"], cwd=PROJECT, capture_output=True
    )
    with tempfile.TemporaryDirectory() as folder:
        if archive.returncode == 0:
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        yield None if archive.returncode else [sys.executable, "-I", f"{folder}/analyst_kit/database"]


def ask_a_new_process(command, url):
    with subprocess.Popen(
        command, env={}, cwd="/", text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        print(json.dumps({"url": url, "seconds": 120, "sql": SMALL, "output": None}), file=program.stdin, flush=True)
        succeeded(json.loads(program.stdout.read()))


def small_query(postgres, server, query):
    works = [lambda: succeeded(server.ask(SMALL)), lambda: query(SMALL)]
    with earlier_program() as command:
        works += [lambda: ask_a_new_process(command, postgres.url())] if command else []
        tool, script, *earlier = side_by_side(21, *works)
    print(f"a small query: {tool * 1000:.0f} ms by Query, {script * 1000:.0f} ms from a script")
    for seconds in earlier:
        shares = f"{tool / seconds:.2f}x and {script / seconds:.2f}x"
        print(f"  against {seconds * 1000:.0f} ms for {RELEASE_WITH_NO_HELPER} ({shares}; the aim is 0.25x)")


def read_sql(url):
    with import_module("psycopg").connect(url) as connection, warnings.catch_warnings(action="ignore"):
        import_module("pandas").read_sql(LARGE, connection)


def million_rows(postgres, server, query):
    def save():
        with (postgres.folder / "rows.parquet").open("wb") as file:
            succeeded(server.ask(LARGE, file.fileno()))

    def copy_with_psql():
        copy = f"\\copy ({LARGE}) to '{postgres.folder}/rows.csv' csv"
        subprocess.run([*postgres.psql(READER), "-c", copy], env={}, check=True)

    ours, theirs = side_by_side(3, lambda: query(LARGE), lambda: read_sql(postgres.url()))
    print(f"a million rows of six columns into a DataFrame: {ours:.2f} s,", end=" ")
    print(f"against {theirs:.2f} s for pd.read_sql on psycopg ({ours / theirs:.2f}x; the aim is 1x)")
    ours, theirs = side_by_side(3, save, copy_with_psql)
    print(f"the same to Parquet: {ours:.2f} s, against {theirs:.2f} s for psql's \\copy to CSV ({ours / theirs:.1f}x)")


def five_million_rows(postgres, server):
    with (postgres.folder / "rows.parquet").open("wb") as file:
        began, most_memory = time.perf_counter(), 0
        saving = server.start("select lines.* from lines, generate_series(1, 5)", file.fileno())
        while not saving.done():
            with suppress(psutil.NoSuchProcess):
                most_memory = max([most_memory, *(each.memory_info().rss for each in server.workers())])
            time.sleep(0.1)
    succeeded(saving.result())
    print(f"five million: {time.perf_counter() - began:.1f} s in {most_memory / 1e6:.0f} MB")


def aggregate(postgres, server):
    def with_psql():
        subprocess.run([*postgres.psql(READER), "-c", AGGREGATE], env={}, check=True, stdout=subprocess.DEVNULL)

    ours, theirs = side_by_side(7, lambda: succeeded(server.ask(AGGREGATE)), with_psql)
    print(f"an aggregate of five million rows: {ours:.2f} s by Query,", end=" ")
    print(f"against {theirs:.2f} s for psql ({ours / theirs:.2f}x; the aim is 1.2x)")


def schema(postgres, server):
    for state, sql in {"empty": TABLES, "with rows and no statistics": ROWS_FOR_TABLES, "analyzed": "analyze"}.items():
        postgres.ask(sql)
        (seconds,) = side_by_side(5, lambda: succeeded(server.ask(None)))
        print(f"the schema of 2,000 tables, {state}: {seconds:.2f} s (the aim is about 1 s)")


def database(_lab=None):
    if not programs():
        print(NOT_INSTALLED)
        return
    with patch.object(sys, "path", [*sys.path, str(KIT / "python")]):
        query = import_module("analyst_database").query
    with (
        open_postgres() as postgres,
        serving(postgres.url(), seconds=120) as server,
        patch.dict(os.environ, ANALYST_DATABASE_SOCKET=server.path),
    ):
        small_query(postgres, server, query)
        print(f"the idle helper: {server.process().memory_info().rss / 1e6:.0f} MB")
        postgres.ask(MILLION)
        million_rows(postgres, server, query)
        five_million_rows(postgres, server)
        postgres.ask(FIVE_MILLION)
        aggregate(postgres, server)
        schema(postgres, server)


if __name__ == "__main__":
    database()
