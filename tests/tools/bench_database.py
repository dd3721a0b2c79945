"""The Query tool's program beside psql, on one server: `python -m tests.tools.bench_database`."""

import json
import os
import subprocess
import sys
import time
from statistics import median

from tests.support.offline import PROJECT
from tests.support.postgres import NOT_INSTALLED, READER, open_postgres, programs

MILLION = f"""
create table lines as select
  n::bigint as line_id, n % 500 as store, (n % 100000 / 100.0)::numeric(12, 2) as paid, n / 7.0::float8 as weight,
  timestamptz '2026-01-01' + n * interval '1.5 s' as sold, 'product ' || n % 5000 as product
from generate_series(1, 1000000) n;
grant select on lines to {READER};
vacuum analyze lines;
"""
TABLES = f"""
select format('create table t%s (id int primary key, name text, paid numeric, sold date, note text)', n)
from generate_series(1, 2000) n \\gexec
grant select on all tables in schema public to {READER};
"""


def ask(server, sql, output=None):
    """Seconds, and the most megabytes that it held."""
    request = {"url": server.url(), "seconds": 120, "sql": sql, "output": output}
    command = [sys.executable, "-I", PROJECT / "analyst_kit/database"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [output] if output else []}
    began = time.perf_counter()
    with subprocess.Popen(command, env={}, cwd="/", text=True, **pipes) as program:
        print(json.dumps(request), file=program.stdin, flush=True)
        reply = json.loads(program.stdout.read())
        usage = os.wait4(program.pid, 0)[2]
    assert "problem" not in reply, reply
    return time.perf_counter() - began, usage.ru_maxrss / 1000


def save(server, sql):
    with (server.folder / "rows.parquet").open("wb") as file:
        return ask(server, sql, file.fileno())


def copy_with_psql(server):
    began = time.perf_counter()
    copy = f"\\copy (select * from lines) to '{server.folder}/rows.csv' csv"
    subprocess.run([*server.psql(READER), "-c", copy], env={}, check=True)
    return time.perf_counter() - began


def database(_lab=None):
    if not programs():
        print(NOT_INSTALLED)
        return
    with open_postgres() as server:
        server.ask(MILLION)
        # They take turns, so that they share the noise.
        rounds = [(*save(server, "select * from lines"), copy_with_psql(server)) for _ in range(5)]
        ours, megabytes, theirs = map(median, zip(*rounds, strict=True))
        print(f"a million rows of six columns to Parquet: {ours:.2f} s in {megabytes:.0f} MB,", end=" ")
        print(f"against {theirs:.2f} s for psql's \\copy to CSV ({ours / theirs:.1f}x)")
        seconds, megabytes = save(server, "select lines.* from lines, generate_series(1, 5)")
        print(f"five million: {seconds:.2f} s in {megabytes:.0f} MB")
        print(f"a small query: {median(ask(server, 'select sum(paid) from tills')[0] for _ in range(9)):.2f} s")
        server.ask(TABLES)
        print(f"the schema of 2,000 tables: {median(ask(server, None)[0] for _ in range(5)):.2f} s")


if __name__ == "__main__":
    database()
