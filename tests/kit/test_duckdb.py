"""The settings of a command's DuckDB."""

import shlex

import pytest

from tests.support.lab import in_private_mounts

START = """import duckdb, os, pathlib
def setting(db, name): return db.execute(f"select current_setting('{name}')").fetchall()[0][0]
"""
WAYS_TO_OPEN = f"""{START}
def report(db):
    names = "temp_directory", "memory_limit", "enable_progress_bar", "autoinstall_known_extensions"
    print(*(setting(db, name) for name in names), sep="|")

if os.fork() == 0:
    report(duckdb)
    os._exit(0)
os.wait()
report(duckdb)
duckdb.close()
report(duckdb.connect(":default:"))
duckdb.default_connection().close()
report(duckdb.cursor())
report(duckdb.connect())
report(duckdb.connect().cursor())
report(duckdb.connect(":memory:named"))
report(duckdb.connect("", False, dict(threads=1)))
report(duckdb.connect(pathlib.Path("a.db")))
report(duckdb.connect(database="a.db", read_only=True))
"""


@pytest.mark.extended
def test_each_database_has_its_own_spill_folder_and_the_other_defaults(shell):
    third = shell.python(
        f"{START}duckdb.execute(\"set memory_limit = '33%'\"); print(setting(duckdb, 'memory_limit'))", with_kit=False
    )
    rows = [line.split("|") for line in shell.python(WAYS_TO_OPEN).splitlines()]
    folders = {row[0] for row in rows}
    assert len(folders) == 10 and all(folder.startswith(f"{shell.temp}/") for folder in folders)
    assert [row[1:] for row in rows] == [[third, "False", "False"]] * 10


def test_the_first_use_may_be_any_function_of_the_module(shell):
    code = """import duckdb
from duckdb import sql, execute
query = "select current_setting('autoinstall_known_extensions')"
print(execute(query).fetchall())
duckdb.close()
print(sql(query).fetchall(), "execute" in dir(duckdb), hasattr(duckdb, "nothing"))"""
    assert shell.python(code) == "[(False,)]\n[(False,)] True False"


def test_a_containers_memory_limit_counts(shell):
    limits = "memory.max memory/memory.limit_in_bytes"
    mount = f"mount -t tmpfs none /sys/fs/cgroup && (cd /sys/fs/cgroup; mkdir memory; echo {1000 << 20} | tee {limits})"
    private = in_private_mounts(f"{mount} >/dev/null") or pytest.skip("needs a mount of its own")
    code = f"{START}print(setting(duckdb, 'memory_limit'))"
    assert shell.output(f"{shlex.join(private)} python3 -", stdin=code) in ("329.9 MiB", "330.0 MiB")


def test_a_scripts_own_settings_win_and_last(shell):
    code = f"""{START}
db = duckdb.connect(config={{"MAX_MEMORY": "300MiB", "temp_directory": "mine"}})
print(setting(db, "memory_limit"), setting(db, "temp_directory"))
for name, config in (("a.db", {{}}), ("b.db", {{"memory_limit": "1GiB"}}), (":memory:c", {{}}), (":default:", {{}})):
    first = duckdb.connect(name, config=config)
    first.execute("set memory_limit = '200MiB'; set temp_directory = '.tmp'")
    second = duckdb.connect(name, config=config)
    print(setting(second, "memory_limit"), setting(second, "temp_directory"))
duckdb.set_default_connection(db.cursor())
print(setting(duckdb, "memory_limit"), setting(duckdb, "temp_directory"))"""
    assert shell.python(code).splitlines() == ["300.0 MiB mine", *["200.0 MiB .tmp"] * 4, "300.0 MiB mine"]


def test_a_database_that_is_locked_down_gets_the_defaults_first(shell):
    code = f"""{START}
config = {{"lock_configuration": True, "enable_external_access": False}}
for db in [duckdb.connect(name, config=config) for name in (":memory:", "a.db", "a.db")]:
    db.execute("create or replace table t(x int); checkpoint")
    print(setting(db, "temp_directory").startswith(os.environ["TMPDIR"]), *(setting(db, name) for name in config))"""
    assert shell.python(code).splitlines() == ["True True False"] * 3


@pytest.mark.parametrize(
    ("start", "sees_the_folder"),
    [
        ("python3 -I", False),
        ("python -I", False),
        ("PYTHONPATH=lib python3", True),
        ("env -u PYTHONPATH python3", True),
    ],
)
@pytest.mark.extended
def test_a_python_that_is_isolated_or_given_another_path_spills_apart_too(shell, start, sees_the_folder):
    code = f"{START}import importlib.util as u; print(setting(duckdb, 'temp_directory'), bool(u.find_spec('planted')))"
    printed = shell.run(f"touch planted.py; PYTHONPATH=$PYTHONPATH:.; {start} -c {shlex.quote(code)}")
    folder, found = printed.stdout.rsplit(maxsplit=1)
    assert "temp/duckdb-" in folder and found == str(sees_the_folder)
