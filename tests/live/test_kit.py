"""The analyst's tools reach a command of the real engine, in each sandbox and with none."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lab import put
from tests.support.offline_model import bash, script

# This script keeps its spilled blocks until the other conversation has spilled too, and then reads them.
SPILL = """import duckdb, os, sys, time
seed = int(sys.argv[1])
numbers = f"select hash(range, {seed}) as x from range(4000000)"
duckdb.execute(f"set memory_limit = '16MB'; set threads = 1; create table t as {numbers}")
files = duckdb.sql("select path from duckdb_temporary_files()").fetchall()
open(f".spilled{seed}", "w").close()
while not os.path.exists(f".spilled{1 - seed}"): time.sleep(0.02)
print(duckdb.sql("select sum(x) from t").fetchall() == duckdb.sql(f"select sum(x) from ({numbers})").fetchall())
print({path.startswith(os.environ["TMPDIR"]) for (path,) in files})
"""


@pytest.mark.extended
def test_two_conversations_that_spill_at_once_get_right_sums_and_leave_nothing(lab, start, sandbox):
    put(lab.workspace / "spill.py", SPILL + "os._exit(0)  # as if it were stopped")
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX=sandbox)
    with ThreadPoolExecutor() as threads:
        stories = list(threads.map(lambda seed: server.chat(script(bash(f"python3 spill.py {seed}"))), (0, 1)))
    assert [story.results for story in stories] == [["True\n{True}"]] * 2
    server.stop()
    assert list(lab.root.rglob("duckdb*")) == []


def test_a_command_has_the_kit_and_the_operators_python_too(lab, start, sandbox_or_none):
    put(lab.root / "lib/sitecustomize.py", "NAME = 'theirs'")
    put(
        lab.workspace / "look.py",
        "import duckdb, sitecustomize\nprint(sitecustomize.NAME, duckdb.sql('from range(50)'))",
    )
    server = start(ANALYST_SANDBOX=sandbox_or_none, PYTHONPATH=lab.root / "lib")
    looked, path = server.chat(script(bash("python3 look.py"), bash("printenv PATH"))).results
    assert looked.startswith("theirs") and all(f" {row} " in looked for row in range(50))
    assert path.split(":")[0].endswith("analyst_kit/bin")


def test_a_script_is_written_to_a_new_folder_and_run_in_one_step(server):
    write = ["Write", {"file_path": "$OUT/sum.py", "content": "print(6 * 7)"}]
    run = ["Bash", {"command": "python3 $OUT/sum.py"}]
    assert server.chat(script({"tools": [write, run]})).results[1] == "42"
