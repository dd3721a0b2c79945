"""Databases among the inputs, which a command may not write."""

import shlex
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing

import duckdb
import pytest

from tests.support.lab import without_capabilities

ROWS = """pragma journal_mode = wal; create table t (n); insert into t values (1);
pragma wal_checkpoint(truncate); insert into t values (10);"""
ODD_NAME = "50% of?#é.db"


@pytest.fixture(params=["mount", "modes"])
def sandboxed(request, shell):
    """Return a function that runs a command that finds its folder read-only, by EROFS or by EACCES."""
    if request.param == "mount":
        sandbox = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", str(shell.workspace), str(shell.workspace)]
        if not shutil.which("bwrap") or subprocess.run([*sandbox, "true"], capture_output=True).returncode:
            pytest.skip("needs bubblewrap")
        yield lambda command, **options: shell.output(f"{shlex.join(sandbox)} {command}", **options)
    else:
        sandbox = f"chmod -R a-w . && {shlex.join(without_capabilities('env'))}"
        yield lambda command, **options: shell.output(f"{sandbox} {command}", **options)
        subprocess.run(["chmod", "-R", "u+w", shell.workspace], check=True)


@pytest.fixture
def inputs(shell):
    """One that is open, one that was copied with its -wal, and some that were closed."""
    folder = shell.workspace
    with closing(sqlite3.connect(folder / "live.db")) as live:
        live.executescript(ROWS)
        subprocess.run("cp live.db copied.db; cp live.db-wal copied.db-wal", shell=True, cwd=folder, check=True)
        for name, more in {ODD_NAME: "", "plain.db": "pragma journal_mode = delete"}.items():
            with closing(sqlite3.connect(folder / name)) as closed:
                closed.executescript(ROWS + more)
        yield ["live.db", "copied.db", ODD_NAME, "plain.db"]


def test_sqlite_gives_all_rows_and_takes_no_write(shell, sandboxed, inputs):
    code = f"""import pathlib, sqlite3
for name in {inputs}:
    path = pathlib.Path(name)
    for db in (
        sqlite3.connect(name),
        sqlite3.dbapi2.connect(path, 1, isolation_level=None),
        sqlite3.connect(database=path.absolute().as_uri() + "?mode=ro", uri=True),
    ):
        try: db.executescript("insert into t values (5)")
        except sqlite3.OperationalError as error: print(error, *db.execute("select sum(n) from t").fetchone())"""
    assert sandboxed("python3 -", stdin=code).splitlines() == ["attempt to write a readonly database 11"] * 12
    assert len(list(shell.temp.glob("sqlite-*"))) == 2


@pytest.mark.skipif(not shutil.which("sqlite3", path="/usr/bin:/bin"), reason="needs the sqlite3 program")
def test_the_sqlite3_program_does_too(sandboxed, inputs):
    script = """for name; do sqlite3 -csv "$name" 'select sum(n) from t' 'delete from t' 2>&1; done; true"""
    said = sandboxed(shlex.join(["sh", "-c", script, "sh", *inputs]))
    assert said.splitlines().count("11") == said.count("readonly database") == 4


def test_a_large_file_with_no_wal_is_not_copied(shell, sandboxed):
    with closing(sqlite3.connect(shell.workspace / ODD_NAME)) as db:
        db.executescript(f"{ROWS} create table padding as select zeroblob(17000000)")
    code = f"import sqlite3; print(*sqlite3.connect({ODD_NAME!r}).execute('select sum(n) from t').fetchone())"
    assert sandboxed("python3 -", stdin=code) == "11" and not list(shell.temp.iterdir())


def test_a_large_file_that_changes_under_its_reader_gets_a_caution(shell):
    with closing(sqlite3.connect(shell.workspace / "a.db")) as db:
        db.executescript(ROWS)
    code = """import sqlite3, _analyst_kit.sqlite.inputs as kit
kit.LARGE_BYTES, kit.is_read_only_input, kit.needs_stand_in = 0, bool, bool
readers = [sqlite3.connect("a.db") for _ in range(2)]
kit.native_connect("a.db").executescript("insert into t values (zeroblob(9000))").connection.close()"""
    (line,) = shell.run("python3 -", stdin=code).stderr.splitlines()
    assert "a.db changed while" in line


def test_an_attach_that_fails_gives_advice_that_works(sandboxed, inputs):
    code = f"""import os, sqlite3
db, name = sqlite3.connect(":memory:"), {ODD_NAME!r}
sqlite3.connect(name).backup(sqlite3.connect(copy := os.environ["TMPDIR"] + "/copy.db"))
print(*db.execute("attach ? as a", [copy]).execute("select sum(n) from a.t").fetchone())
db.execute("attach ? as b", [name])"""
    said = sandboxed("sh -c 'python3 - 2>&1; true'", stdin=code).splitlines()
    assert said[0] == "11" and "WAL mode" in said[-1] and ".backup(" in said[-1]


@pytest.mark.parametrize("sandboxed", ["mount"], indirect=True)
def test_a_writer_that_comes_and_goes_tears_no_reading(shell, sandboxed):
    path, done = shell.workspace / "a.db", threading.Event()
    with closing(sqlite3.connect(path)) as db:
        db.executescript("pragma journal_mode = wal; create table t (n, padding)")
        db.executemany("insert into t values (0, zeroblob(3000))", [()] * 200)
        db.commit()

    def write():
        while not done.wait(0.005):
            with closing(sqlite3.connect(path)) as db:
                db.executescript("update t set n = n + 1")

    code = """import sqlite3, time
versions, errors = set(), []
while len(versions) < 15:
    db = sqlite3.connect("a.db")
    try:
        versions.add(db.execute("select min(n), max(n) from t").fetchone())
    except sqlite3.OperationalError as error:  # a writer that opens it just then can cost an error, but no wrong row
        assert error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_BUSY")), error
        errors.append(error.sqlite_errorname)
        assert len(errors) <= 3, errors
    db.close()
    time.sleep(0.02)
print(all(least == most for least, most in versions))"""
    (writer := threading.Thread(target=write)).start()
    try:
        assert sandboxed("python3 -", stdin=code) == "True"
    finally:
        done.set()
        writer.join()


def test_a_copy_that_a_write_crosses_is_made_again(sandboxed, inputs):
    code = """import shutil, sqlite3, _analyst_kit.sqlite.wal as kit
state, copy, copies = kit.file_versions, shutil.copyfile, []
def torn_at_first(source, target):
    copies.append(copy(source, target) if copies else open(target, "w").close())
kit.file_versions = lambda path: {end: f"{mark}{bool(copies)}" for end, mark in state(path).items()}
shutil.copyfile = torn_at_first
print(*sqlite3.connect("copied.db").execute("select sum(n) from t").fetchone(), len(copies))"""
    assert sandboxed("python3 -", stdin=code) == "11 4"


@pytest.mark.extended
def test_duckdb_opens_it_and_takes_no_write(shell, sandboxed):
    duckdb.connect(shell.workspace / "d.duckdb").execute("create table t as select 11 as n").close()
    code = """import duckdb, pathlib
try: duckdb.connect("d.duckdb", read_only=False)
except duckdb.IOException: print("as asked")
for db in [duckdb.connect("d.duckdb"), duckdb.connect(pathlib.Path("d.duckdb"))]:
    try: db.execute("delete from t")
    except duckdb.InvalidInputException: print(db.sql("from t").fetchall())
    db.close()
for options in ("", "as d (type duckdb)"):
    print(duckdb.connect().execute(f"attach 'd.duckdb' {options}; from d.t").fetchall())"""
    assert sandboxed("python3 -", stdin=code).splitlines() == ["as asked", *["[(11,)]"] * 4]


def test_a_writable_file_is_written_and_keeps_its_locks(shell):
    code = """import duckdb, os, sqlite3, subprocess
first = sqlite3.connect("a.db", isolation_level=None)
first.executescript("create table t (n); begin exclusive; insert into t values (1)")
second = sqlite3.connect("a.db")
other = "import sqlite3; sqlite3.connect('a.db', timeout=0).execute('select * from t')"
print("locked" in subprocess.run(["python3", "-c", other], capture_output=True, text=True).stderr)
first.execute("commit")
for table in "ab": duckdb.connect("d.duckdb").execute(f"create table {table} (n int)").close()
print(second.execute("select * from t").fetchall(), sorted(os.listdir()))"""
    assert shell.python(code) == "True\n[(1,)] ['a.db', 'd.duckdb']"
