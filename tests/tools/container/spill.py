"""An agent's script that holds more than DuckDB may keep in memory, while another conversation's does the same."""

import os
import sys
import time
from pathlib import Path

import duckdb

mine, other = map(int, sys.argv[1:])
a, b, c = (f"hash(i, {mine}, {column})" for column in range(3))
duckdb.execute(f"CREATE TABLE large AS SELECT i, {a} a, {b} b, {c} c FROM range(64_000_000) AS numbers(i)")  # 2 GB

Path(os.environ["OUT"], f"filled-{mine}").touch()
while not any(Path("out").glob(f"*/filled-{other}")):
    time.sleep(0.1)

spills = duckdb.execute("SELECT path FROM duckdb_temporary_files()").fetchall()
outside = spills and not any(Path(path).resolve().is_relative_to(Path.cwd()) for (path,) in spills)
[(wrong,)] = duckdb.execute(f"SELECT count(*) FROM large WHERE a != {a} OR b != {b} OR c != {c}").fetchall()
print("spilled," if outside else f"spills: {spills},", wrong, "rows wrong")
