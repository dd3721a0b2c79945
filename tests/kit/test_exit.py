"""A script ends with the kit as it does without."""

import pytest

from tests.kit.shell import Shell

# A function ties the script's variables in a cycle, so only a collection finalizes them.
CYCLE = "\ndef function(): pass\n"
READ = "for name in *; do echo $name; cat $name; done"
# Each is a script, a command that reads what it left, and a part of what the two print.
ENDINGS = {
    "plain": ("f = open('a', 'w'); f.write('kept')", READ, "kept"),
    "gzip": ("import gzip; f = gzip.open('a.gz', 'wt'); f.write('kept')", "zcat a.gz 2>&1", "kept"),
    "zip": ("import zipfile; f = zipfile.ZipFile('a', 'w'); f.writestr('kept', '')", "wc -c a", " a"),
    "mmap": (
        "import mmap\nwith open('a', 'w+b') as f: f.truncate(4); m = mmap.mmap(f.fileno(), 4)\n"
        "class A:\n  def __del__(self): m[:] = b'kept'\na = A()",
        READ,
        "kept",
    ),
    "sqlite": (
        "import sqlite3; db = sqlite3.connect('a'); db.executescript('pragma journal_mode = wal; create table t(x)')",
        "echo files *",
        "files a\n",
    ),
    "duckdb": (
        "import duckdb; db = duckdb.connect('a'); duckdb.set_default_connection(db); db.sql('create table t(x int)')",
        "echo files *",
        "files a\n",
    ),
    "arrow": (
        "import pyarrow; f = pyarrow.output_stream('a', buffer_size=100); f.write(b'kept')",
        READ,
        "kept",
    ),
    "second stdout": ("f = open(1, 'w', closefd=False); f.write('kept')", "", "kept"),
    "swapped stdout": (
        "import io, sys; f = sys.stdout; f.reconfigure(write_through=False); print('kept'); sys.stdout = io.StringIO()",
        "",
        "kept",
    ),
    "__del__": ("class A:\n  def __del__(self): print('kept')\na = A()", "", "kept"),
    "order": (
        "class A:\n  def __del__(self): f.write('kept')\na = A()\nimport numpy\nf = open('a', 'w')",
        READ,
        "kept",
    ),
    "generator": ("def g():\n  try: yield\n  finally: print('kept')\na = g(); next(a)", "", "kept"),
    "atexit": ("import atexit\n@atexit.register\ndef g(): g.f = open('a', 'w'); g.f.write('kept')", READ, "kept"),
    "temp files": (
        "import tempfile; d = tempfile.TemporaryDirectory(dir='.'); f = tempfile.NamedTemporaryFile(dir='.')",
        "echo files *",
        "files *\n",
    ),
    "status": ("f = open('a', 'w'); f.write('kept'); raise SystemExit(3)", READ, "status 3\na\nkept"),
    "exception": ("def g(): f.write('kept'); 1 / 0\nf = open('a', 'w'); g()", READ, "status 1\na\nkept"),
}  # fmt: skip


@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.extended
def test_what_a_script_leaves_undone_is_done_as_without_the_kit(tmp_path, name):
    code, reader, expected = ENDINGS[name]
    command = f"python3 -; echo status $?; {reader}"
    ours, plain = (
        Shell(tmp_path / str(with_kit)).run(command, stdin=CYCLE + code, with_kit=with_kit)
        for with_kit in (True, False)
    )
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr) and expected in ours.stdout


@pytest.mark.extended
@pytest.mark.parametrize("name", ENDINGS)
def test_each_ending_would_lose_its_work_if_the_collections_were_always_skipped(tmp_path, name):
    """So the test above fails for each ending if the kit stops looking for work."""
    code, reader, _ = ENDINGS[name]
    command = f"python3 -; echo status $?; {reader}"
    usual, skipped = (
        Shell(tmp_path / folder).run(command, stdin=start + CYCLE + code, with_kit=False).stdout
        for folder, start in {"usual": "", "skipped": "import atexit, gc; atexit.register(gc.freeze)"}.items()
    )
    assert usual != skipped


@pytest.mark.extended
def test_a_tidy_script_is_spared_the_last_collections(shell):
    code = """import atexit, gc, pandas
with open("a.csv", "w") as file: file.write("x\\n1")
reading = open("a.csv")
pandas.read_csv(reading).plot().figure.savefig("a.png")
atexit._run_exitfuncs()
print(gc.get_freeze_count() > 10_000)"""
    assert shell.python(code) == "True"
