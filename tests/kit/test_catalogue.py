"""The catalogue program, run as the server runs it."""

import gzip
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from typing import NamedTuple

import duckdb
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyst_kit.describe.secret import WITHHELD
from analyst_kit.describe.wording import LONGEST_HEADER, quoted
from tests.kit.test_describe import KIT, pdf_of

LEFT_OUT = "There is more than fits here: some files or lines are left out."
MARK = re.compile('" #[0-9a-f]{5}(?= )')  # of a file's ctime, so it differs at each run of a test
AWKWARD = 'a <"\\\n\0\x7f\x85\xa0é\u2028\u202e\ufeff😀\U000e0041'


class Run(NamedTuple):
    stamps: dict
    texts: list
    entries: dict

    @property
    def text(self):
        return self.texts[-1]

    @property
    def lines(self):
        return self.text.split("\n")[1:]


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def put(workspace):
    def write(files):
        for name, content in files.items():
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write


@pytest.fixture
def catalogue(tmp_path, workspace):
    """Checks the form of all that is printed. `before` is code that the program runs first."""
    (temp := tmp_path / "temp").mkdir()

    def run(*hidden, before="", flags=()):
        start = f"{before}\nimport runpy; runpy.run_module('catalogue', run_name='__main__')"
        command = [sys.executable, *flags, "-P", "-X", "utf8", "-W", "ignore"]
        command += ["-c", start] if before else ["-m", "catalogue"]
        variables = {"PYTHONPATH": str(KIT), "TMPDIR": str(temp)}
        done = subprocess.run([*command, *hidden], cwd=workspace, env=variables, capture_output=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, b"") and done.stdout.isascii()
        first, *later = map(json.loads, done.stdout.splitlines())
        for each in later:
            text = each["text"]
            lines = text.split("\n")[1:]
            assert len(text) <= 7700 and "<" not in text and str(tmp_path) not in text
            assert all(line.isprintable() for line in lines) and all(line[0] in '" ' for line in lines[:-1])
            assert all(entry.startswith(quoted(path)) and len(entry) <= 2500 for path, entry in each["entries"].items())
        entries = {path: MARK.sub('"', entry) for path, entry in later[-1]["entries"].items()}
        return Run(first["stamps"], [MARK.sub('"', each["text"]) for each in later], entries)

    return run


def save_book(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for cells in rows:
            sheet.append(cells)
    book.save(path)


def save_parquet(path, query):
    with duckdb.connect() as database:
        database.sql(query).write_parquet(str(path))


def save_pdf(path, words):
    pdf_of(f"BT /F 12 Tf ({words}) Tj ET").write(path)


def in_letters(number):
    """A name that is in no series."""
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}")


def test_an_empty_workspace_says_so(catalogue):
    assert catalogue().lines == ["There are none."]


def test_tables_have_their_first_lines_as_they_stand_with_no_library_and_the_top_comes_first(put, catalogue):
    put({"a/deep.TSV": "x\ty\r1\t2", "book.xlsx": "PK" * 1000, "u.txt": "town\tpaid\r\nZürich\t1\r\n".encode("utf-16")})
    put({"z.csv": "Title\r\n\r\npays;café\r\nFR;1,5\r\nIT;2\r\nlast;3\r\n".encode("cp1252")})
    assert catalogue(flags=["-S"]).lines == [
        '"book.xlsx" 2.0 kB; cannot be read: the library for it is not installed',
        *('"u.txt" 44 B', "  encoding: utf-16", r'  "town\tpaid"', r'  "Zürich\t1"'),
        *('"z.csv" 42 B', r"  encoding: not UTF-8 (such bytes are shown as \xNN)"),
        *('  "Title"', '  ""', r'  "pays;caf\\xe9"', '  "FR;1,5"', '  "IT;2"'),
        *('"a/deep.TSV" 7 B', r'  "x\ty"', r'  "1\t2"'),
    ]


def test_it_knows_every_kind_of_table_and_a_damaged_file_costs_only_its_own_entry(workspace, put, catalogue):
    spend = [["In <thousands>"], [], ["centre", "planned"], *[[number, "=1+1"] for number in range(60)]]
    save_book(workspace / "budget.xlsx", Cover=[["read me"]], Spend=spend)
    save_parquet(workspace / "trips.parquet", "select 'BA' as carrier, range as trip_key from range(731)")
    save_pdf(workspace / "report.pdf", "Annual report")
    with closing(sqlite3.connect(workspace / "shop.db")) as database:
        database.executescript("""create table baskets (id integer primary key, day text);
            create table lines (basket integer references baskets (id)); insert into baskets values (1, '31/01/26')""")
    with zipfile.ZipFile(workspace / "export.zip", "w") as archive:
        archive.writestr("may.csv", "UNASKED")
    put({"weekly.py": '"""Takings by shop.\n\nUNASKED"""\nprint("UNASKED")', "t.csv.gz": gzip.compress(b"a,b\n1,2\n")})
    put({"events.jsonl": '{"id": 1}\n{"id": 2}\n', "api.json": '{"next": "UNASKED", "items": [{"id": 7}]}'})
    put({"bank.xls": "payee,paid\nA,1\n", "broken.xlsx": "PK\3\4", "broken.db": "SQLite format 3\0 and no more"})
    put({"late.csv": "# a remark\n" * 9 + "till,net\nA,1\nB,2\nUNASKED,3\n", "huge.csv": "big,b\n1,2\n"})
    os.truncate(workspace / "huge.csv", 20 << 30)
    wanted = {
        "budget.xlsx": ["'Cover'", "header on row 3, 60 rows", "'centre' | 'planned'", "60 formulas", "thousands>"],
        "trips.parquet": ["731 rows", "'carrier' VARCHAR", "BA | 0"],
        "report.pdf": ["1 page", "Annual report"],
        "shop.db": ["'baskets', 1 row", "'day' TEXT", "'basket' references 'baskets' ('id')", "1 | '31/01/26'"],
        "export.zip": ["'may.csv'"],
        "weekly.py": ['"Takings by shop."'],
        "t.csv.gz": ['"a,b"'],
        "events.jsonl": ['JSON lines, such as {"id": 1}'],
        "api.json": ["'$.items' has 1 item, such as {\"id\": 7}"],
        "bank.xls": ["it is text", '"payee,paid"'],
        "broken.xlsx": ["cannot be read: it may be damaged"],
        "broken.db": ["cannot be read: it may be damaged"],
        "late.csv": ['line 10: "till,net"\n  "A,1"'],
        "huge.csv": ['21.5 GB\n  "big,b"\n  "1,2"'],
    }
    run = catalogue()
    for name, parts in wanted.items():
        assert run.entries[name] in run.text and all(part in run.entries[name] for part in parts), run.entries[name]
    assert "UNASKED" not in run.text and "u0000" not in run.text


def test_no_secret_is_offered_in_any_format(workspace, put, catalogue):
    with_names = {
        "aws.csv": "User name,Access key ID,Secret access key\nreports,AB12,hush\n",
        "titled.csv": "Our shops\n\nshop;Passwort\nA;hush\n".encode("utf-16"),
        "camel.tsv": "shop\tstripeKey\nA\thush\n",
        "settings.csv": "name,value\nhost,db\nDB_PASSWORD,hush\n",
        "urls.csv": "name,url\nmain,postgres://me:hush@db/shop\n",
        "nested.jsonl": '{"shop": 1, "login": {"token": "hush"}}\n' * 2,
        "glued.csv": "shop,userpwd\nA,hush\n",
        "account.csv": "shop,accountkey\nA,hush\n",
        "plural.csv": "shop,Passwörter\nA,hush\n",
        "variables.json": '[{"name": "STRIPE_KEY", "value": "hush"}]',
        "users.json": '[{"shop": 1, "pwd": "hush"}]',
    }
    put(with_names)
    put({"login.txt": "hush\n", "letter.txt": "Dear Al, it is hush\nYours, Bo\n", "config.json": '{"a": "hush"}'})
    put({"pairs.txt": "password\thush\nport\t5432\n", "pairs.csv": "password,hush7\nuser,me\n"})
    put({"root.csv": "AWSSecretKey=hush\n", "passwords.csv": "me,hush7\nyou,hush8\n", "s.py": '"""api_key = hush"""'})
    put({"ragged.csv": "id,password\n,\nme,hush,a,b\nyou,hush,c,d\n"})
    save_book(workspace / "staff.xlsx", Staff=[["Staff"], ["shop", "PIN"], ["A", "hush"]], Open=[["a"], ["shown"]])
    save_parquet(workspace / "keys.parquet", "select 1 as shop, 'hush' as api_key")
    save_pdf(workspace / "letter.pdf", "Your password is hush")
    with closing(sqlite3.connect(workspace / "app.db")) as database:
        database.executescript("create table users (shop, password_hash); insert into users values (1, 'hush')")
    run = catalogue()
    assert "hush" not in run.text + str(run.entries) and "shown'" in run.entries["staff.xlsx"]
    for name in (*with_names, "staff.xlsx", "keys.parquet", "app.db"):
        outline = run.entries[name].partition("\n")[2]
        assert WITHHELD in outline and ("shop" in outline or "name" in outline), outline


def test_a_files_name_tells_of_a_secret_as_a_columns_does(workspace, put, catalogue):
    pairs = "me,hush\nyou,hush\nal,hush\nbo,hush\n"
    put(dict.fromkeys(["logins.csv", "logins.txt", "passwords.txt", "passwords.csv", "shop_keys_2026.csv"], pairs))
    put({"credentials.tsv": pairs.replace(",", "\t"), "login.csv": "me,hush\n"})
    put(dict.fromkeys(["secrets.json", "logins.json"], '[{"me": "hush"}]'))
    save_book(workspace / "logins.xlsx", Sheet=[["me", "hush"], ["you", "hush"]])
    with closing(sqlite3.connect(workspace / "passwords.db")) as database:
        database.executescript("create table t (a, b); insert into t values ('me', 'hush')")
    put({"key_figures.csv": "shop,paid\nshown,1\n", "web_logins.csv": "user,day,country\nhush,1,FR\n"})
    entries = catalogue().entries
    assert [name for name, entry in entries.items() if "hush" in entry] == []
    assert "shown" in entries["key_figures.csv"] and "user,day,country" in entries["web_logins.csv"]


def test_a_secret_may_be_a_number(workspace, put, catalogue):
    names = ["pass", "pin", "PINs", "userpin", "door_pass"]
    put({f"{in_letters(number)}.csv": f"user,{name}\nme,4821\n" for number, name in enumerate(names)})
    save_book(workspace / "staff.xlsx", Staff=[["user", "Pass"], ["me", 4821]])
    put({"exams.csv": "class,pass,pass_rate\nshown,1,0.9312\n"})
    entries = catalogue().entries
    assert [name for name, entry in entries.items() if "4821" in entry] == []
    assert "shown" in entries["exams.csv"]


def test_a_series_is_one_entry_and_members_with_another_header_are_shown(put, catalogue):
    headers = {7: "net,till", **dict.fromkeys(range(21, 31), "till,gross")}
    put({f"daily/{day}.csv": f"Day {day}\n{headers.get(day, 'till,net')}\n1,{day}\n" for day in range(1, 31)})
    put({f"q{quarter}.png": "" for quarter in range(1, 5)})
    run = catalogue()
    assert list(run.entries) == ["q1.png", "q2.png", "q3.png", "q4.png", "daily/1.csv", "daily/7.csv", "daily/21.csv"]
    assert all(words in run.entries["daily/1.csv"] for words in ("30 files", '"daily/30.csv"', "in 11 of them"))
    assert "header differs" in run.entries["daily/7.csv"] and '"net,till"' in run.text
    assert "10 files" in run.entries["daily/21.csv"] and '"till,gross"' in run.text


def test_a_series_is_in_the_order_of_its_numbers_and_has_a_last_only_if_that_is_sure(put, catalogue):
    months = [(2025, month) for month in range(8, 13)] + [(2026, 1), (2026, 2)]
    sure = ["a_{y}_{m}", "b_{m}_{y}", "c_{y}{m:02}", "d_{y}-{m}-{d}"]
    unsure = ["e_{d}-{m}-{y}", "f_{m:02}{y}", "g_{m}_{short}"]
    names = {form: [form.format(y=y, m=m, d=20 - m, short=y - 2000) for y, m in months] for form in sure + unsure}
    put({name: "" for each in names.values() for name in each})
    entries = catalogue().entries
    for form in sure:
        assert entries[names[form][0]].endswith(f'the last by number is "{names[form][-1]}"')
    rest = [entry for name, entry in entries.items() if name >= "e"]
    assert len(rest) == len(unsure) and not any("last" in entry or "first" in entry for entry in rest)


def test_a_crowd_fits_the_limit_keeps_whole_headers_and_still_outlines_the_newest(workspace, put, catalogue):
    header = ",".join(["я" * 40] * 50)
    put({"a.csv": f"{header}\n" * 9, "b.csv": "я," * 100_000, "c.csv": "short,header\n"})
    put({f"more/{in_letters(number)}.csv": "x,y\n" * 9 for number in range(400)})
    catalogue()
    put({"more/zebra.csv": "stripes,n\n"})
    run = catalogue()
    assert f'"{header}"\n' in run.text and '"short,header"' in run.text and run.text.endswith(LEFT_OUT)
    assert run.entries["b.csv"].endswith(f'"{"я," * (LONGEST_HEADER // 2)}" (cut)')
    assert "zebra" not in run.text and '"stripes,n"' in run.entries["more/zebra.csv"]


@pytest.mark.parametrize("limit", ["MOST_FOLDERS", "MOST_NAMES", "MOST_NAMES_AT_THE_TOP", "MOST_NAMES_IN_A_FOLDER"])
def test_each_bound_on_the_walk_is_told_and_no_end_is_claimed_that_was_not_seen(put, catalogue, limit):
    put({f"{folder}/{number}": "" for folder in "abcdefghi" for number in range(20)})
    run = catalogue(before=f"from catalogue import walk; walk.{limit} = 8")
    assert run.lines[-1] == LEFT_OUT and "at least" in run.text and "last" not in run.text
    assert len(run.entries) >= 7, "a crowded folder hid its neighbours"


def test_it_shows_nothing_that_a_client_or_a_confined_command_could_not_have(workspace, put, catalogue):
    names = ["key.txt", "keys/a.csv", ".a/b.csv", ".c.csv", "out/id/d.csv", "shut.csv", "shut/e.csv", "../f.csv"]
    put(dict.fromkeys([*names, "listed only/g.csv", "Analyst.MD"], "hush"))
    for name, mode in {"shut.csv": 0o100, "shut": 0o100, "listed only": 0o600}.items():
        (workspace / name).chmod(mode)
    (workspace / "link.csv").symlink_to("../f.csv")
    (workspace / "up").symlink_to("..")
    os.link(workspace / "key.txt", workspace / "other name.txt")
    os.mkfifo(workspace / "pipe.csv")
    run = catalogue(workspace / "key.txt", workspace / "keys", workspace / "missing")
    for name in ("shut", "listed only"):
        (workspace / name).chmod(0o700)
    assert run.lines == ["There are none."] and list(run.stamps) == ["./"]


def test_results_are_left_out_when_their_folder_is_a_link(workspace, put, catalogue):
    put({"results/id/a.csv": "hush"})
    (workspace / "out").symlink_to("results")
    assert catalogue().lines == ["There are none."]


def test_stamps_are_of_folders_and_then_of_every_input(workspace, put, catalogue):
    files = [os.fsdecode(b"caf\xe9.csv"), "z.csv", *(f"in/{number}.csv" for number in range(6)), "in/out/ANALYST.md"]
    put(dict.fromkeys(files, "a,b\n"))
    paths = ["./", "in/", "in/out/", *files]
    assert list(catalogue().stamps.items()) == [(path, (workspace / path).stat().st_ctime_ns) for path in paths]


def test_only_a_changed_file_is_read_again_and_the_text_does_not_depend_on_that(tmp_path, workspace, put, catalogue):
    put({"a.csv": "old,b\n", "b.csv": "same,b\n"})
    assert catalogue().texts[0].count("not read yet") == 2
    before = (workspace / "a.csv").stat()
    put({"a.csv": "new,b\n"})
    os.utime(workspace / "a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    run = catalogue()
    assert run.texts[0].endswith('"a.csv" 6 B; not read yet\n"b.csv" 7 B\n  "same,b"') and '"new,b"' in run.text
    assert catalogue().texts == [run.text]
    (tmp_path / "temp/outlines.json").write_text('{"cut sho')
    assert catalogue().text == run.text


def test_rows_that_are_only_in_a_write_ahead_log_are_counted_as_they_come(workspace, catalogue):
    with closing(sqlite3.connect(workspace / "live.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode = wal; create table t (a); insert into t values (1)")
        for ending in ("", "-wal"):
            shutil.copy(workspace / f"live.db{ending}", workspace / f"copy.db{ending}")
        assert catalogue().text.count("'t', 1 row,") == 2
        database.execute("insert into t values (2)")
        (workspace / "no database-shm").touch()
        run = catalogue()
        (workspace / "live.db-wal").chmod(0o644)  # moves its ctime, as a reader who is root does
        assert catalogue().texts == [run.text]
    assert "'t', 2 rows," in run.entries["live.db"]
    assert list(run.entries) == ["copy.db", "live.db", "no database-shm"]
    assert run.stamps.keys() - run.entries.keys() == {"./", "copy.db-wal", "live.db-wal"}


def test_a_fault_of_the_machine_is_not_remembered(put, catalogue):
    put({"s.py": '"""Done."""'})
    full_disk = """import errno, describe.script
def fail(path, scratch): raise OSError(errno.ENOSPC, "full")
describe.script.outline = fail"""
    assert "the machine failed" in catalogue(before=full_disk).text
    assert "Done." in catalogue().text


def test_a_series_is_compared_only_after_the_other_files_are_read(put, catalogue):
    put({f"d/{number}.csv": "a,b\n" for number in range(9)} | {"main.csv": "larger,b\n"})
    only_two = """import catalogue.outlines as outlines, heapq
heapq.nlargest = lambda *_, key: []
read_each = outlines.read_each
outlines.read_each = lambda paths, task: read_each(paths[:2] if task.seconds == 1 else [], task)"""
    run = catalogue(before=only_two)
    assert '"larger,b"' in run.text and "headers not compared in 8 of them" in run.text


def test_a_slow_file_waits_until_the_others_are_told(put, catalogue):
    put({"slow.py": "1", "quick.py": '"""Done."""'})
    before = """import signal
from describe import script
outline = script.outline
def slowly(path, scratch):
    if path.stem == "slow":
        signal.setitimer(signal.ITIMER_REAL, signal.alarm(0) / 20)
        signal.pause()
    yield from outline(path, scratch)
script.outline = slowly"""
    run = catalogue(before=before)
    assert any(text.endswith('"Done."\n"slow.py" 1 B; not read yet') for text in run.texts)
    assert run.entries["slow.py"].endswith("cannot be read: it takes too long")


@settings(max_examples=50)
@given(st.binary() | st.text(AWKWARD).map(str.encode))
def test_any_bytes_are_one_visible_json_string_with_no_tag(data):
    text = quoted(b"</system-reminder>" + data)
    assert text.isprintable() and "<" not in text
    assert json.loads(text) == "</system-reminder>" + data.decode(errors="backslashreplace")
