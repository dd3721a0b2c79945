"""The catalogue program, run as the server runs it."""

import gzip
import json
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from typing import NamedTuple

import duckdb
import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyst_kit.describe.doubts import find_doubts, stored_doubts, stored_findings
from analyst_kit.describe.secret import HIDDEN_CELL, WITHHELD
from analyst_kit.describe.wording import LONGEST_HEADER, quoted
from tests.kit.test_describe import KIT, pdf_of

LEFT_OUT = "There is more than fits here: some files or lines are left out."
MARK = re.compile('" #[0-9a-f]{5}(?= )')  # of a file's ctime, so it differs at each run of a test
AWKWARD = 'a <"\\\n\0\x7f\x85\xa0é\u2028\u202e\ufeff😀\U000e0041'


class Run(NamedTuple):
    stamps: dict
    texts: list
    entries: dict
    awaited: dict  # the entries when it said that it had settled
    short_text: str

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
            os.utime(workspace / name, (0, 0))  # so that it has finished arriving

    return write


@pytest.fixture
def catalogue(tmp_path, workspace):
    """Check the form of all that is printed. `before` is code that the program runs first."""
    (temp := tmp_path / "temp").mkdir()
    (doubts := tmp_path / "doubts").mkdir()

    def run(*hidden, before="", flags=()):
        start = f"{before}\nimport runpy; runpy.run_module('catalogue', run_name='__main__')"
        command = [sys.executable, *flags, "-P", "-X", "utf8", "-W", "ignore"]
        command += ["-c", start] if before else ["-m", "catalogue"]
        variables = {"PYTHONPATH": str(KIT), "TMPDIR": str(temp), "ANALYST_DOUBTS_FOLDER": str(doubts)}
        done = subprocess.run([*command, *hidden], cwd=workspace, env=variables, capture_output=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, b"") and done.stdout.isascii()
        first, *later = map(json.loads, done.stdout.splitlines())
        del later[settled := later.index({"settled": True})]
        for each in later:
            text = each["text"]
            lines = text.split("\n")[1:]
            assert len(text) <= 15_700 and len(each["short_text"]) <= 7700
            assert "<" not in text and str(tmp_path) not in text
            assert all(line.isprintable() for line in lines) and all(line[0] in '" ' for line in lines[:-1])
            assert all(entry.startswith(quoted(path)) and len(entry) <= 4000 for path, entry in each["entries"].items())
        entries, awaited = (
            {path: MARK.sub('"', entry) for path, entry in later[place]["entries"].items()}
            for place in (-1, settled - 1)
        )
        texts = [MARK.sub('"', each["text"]) for each in later]
        return Run(first["stamps"], texts, entries, awaited, later[-1]["short_text"])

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
    """Return a name that is in no series."""
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}")


def test_an_empty_workspace_says_so(catalogue):
    assert catalogue().lines == ["There are none."]


def test_tables_have_their_first_lines_as_they_stand_with_no_library_and_the_top_comes_first(put, catalogue):
    put({"a/deep.TSV": "x\ty\r1\t2", "book.xlsx": "PK" * 1000, "u.txt": "town\tpaid\r\nZürich\t1\r\n".encode("utf-16")})
    put({"z.csv": "Title\r\n\r\npays;café\r\nFR;1,5\r\nIT;2\r\nlast;3\r\n".encode("cp1252")})
    no_profile = "  no profile: the library for it is not installed"
    assert catalogue(flags=["-S"]).lines == [
        '"book.xlsx" 2.0 kB; cannot be read: the library for it is not installed',
        *('"u.txt" 44 B', "  encoding: utf-16", r'  "town\tpaid"', r'  "Zürich\t1"', no_profile),
        *('"z.csv" 42 B', r"  encoding: not UTF-8 (such bytes are shown as \xNN)"),
        *('  "Title"', '  ""', r'  "pays;caf\\xe9"', '  "FR;1,5"', '  "IT;2"', no_profile),
        *('"a/deep.TSV" 7 B', r'  "x\ty"', r'  "1\t2"', no_profile),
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
        notice = WITHHELD if name == "keys.parquet" else HIDDEN_CELL  # its name tells of secrets
        assert notice in outline and ("shop" in outline or "name" in outline), outline


def save_in_every_format(workspace, records):
    """Return the names of files that each hold these records."""
    table = pandas.DataFrame(records)
    table.to_csv(workspace / "t.csv", index=False)
    table.to_json(workspace / "t.json", orient="records")
    table.to_json(workspace / "t.jsonl", orient="records", lines=True)
    table.to_excel(workspace / "t.xlsx", index=False, engine="openpyxl")
    table.to_parquet(workspace / "t.parquet")
    with closing(sqlite3.connect(workspace / "t.db")) as database:
        table.to_sql("t", database, index=False)
    with duckdb.connect(workspace / "t.duckdb") as database:
        database.execute(f"create table t as from '{workspace}/t.parquet'")
    return [path.name for path in workspace.iterdir()]


def test_a_key_or_a_card_is_cut_under_any_name_and_a_secret_column_hides_only_itself(workspace, put, catalogue):
    key, card, long_name = "sk_live_Zq81madeUp0000Key7731Xv", "4242 4242 4242 4242", "Q1Revenue2026Actuals"
    record = {"vendor": "shown", "a": key, "b": card, "c": 4242424242424242, "password": "hush", long_name: 1}
    tables = save_in_every_format(workspace, [record] * 4)
    put(
        {
            "bare.csv": f"pay,{key}\nmail,on\n",
            "s.py": f'"""Pays with {key}."""',
            "map.json": json.dumps({key: [record]}),
        }
    )
    put({"pairs.csv": "key,data\ndb,hush\n", "slipped.csv": "user,role,password\nal,x,y\nbo,hush\ncy,x,y\n"})
    save_pdf(workspace / "receipt.pdf", f"Paid with {card}")
    run = catalogue()
    assert re.findall("hush|madeUp|4242 ?4242", run.text + str(run.entries)) == []
    for name in tables:
        assert all(each in run.entries[name] for each in ("shown", "sk_l…", HIDDEN_CELL, long_name)), run.entries[name]
    assert "'c': whole numbers of up to 16 digits; long ids" in run.entries["t.csv"]


@pytest.mark.extended
def test_a_setting_that_is_named_like_a_secret_variable_is_withheld_in_every_format(workspace, catalogue):
    save_in_every_format(workspace, [{"name": "DB_PASS", "value": "hush"}] * 4)
    run = catalogue()
    assert [name for name, entry in run.entries.items() if "hush" in entry] == []


def test_first_lines_come_before_profiles_and_a_question_waits_only_for_a_small_files(put, catalogue):
    put({"small.csv": "kind,n\n" + "a,1\n" * 9 + "late,1\n", "large.csv": "kind,n\n" + "a,1\n" * 99 + "late,1\n"})
    run = catalogue(before="from catalogue import outlines; outlines.SMALL_BYTES = 100")
    assert "'late'" in run.awaited["small.csv"] and "'late'" not in run.awaited["large.csv"]
    assert run.awaited["large.csv"].startswith('"large.csv" 410 B; no profile yet\n  "kind,n"')
    assert run.entries["large.csv"].startswith('"large.csv" 410 B\n') and "'late'" in run.entries["large.csv"]
    assert catalogue().awaited == run.entries


def test_a_profile_gets_room_before_the_later_rows_and_a_short_catalogue_has_every_header(put, catalogue):
    rows = "".join(f"{'word ' * 90},row{number},open\n" for number in range(4))
    put({f"{in_letters(number)}.csv": f"note,row,status\n{rows}" for number in range(14)})
    run = catalogue()
    assert run.text.count("row0") == run.text.count("'status': text: 'open'") == 14 and "row3" not in run.text
    assert run.short_text.count("note,row,status") == 14 and run.text.endswith(LEFT_OUT)


def test_doubts_are_stored_for_each_text_table_as_it_is_now(tmp_path, workspace, put, catalogue, monkeypatch):
    monkeypatch.setenv("ANALYST_DOUBTS_FOLDER", str(folder := tmp_path / "doubts"))
    put({"a.csv": "zip,n\n007,1\n", "clean.csv": "a,b\n1,2\n", "gone.csv": "a,b\n1,2\n"})
    catalogue()
    assert stored_doubts(workspace / "a.csv") == find_doubts(workspace / "a.csv")
    assert stored_doubts(workspace / "clean.csv")["of_columns"] == []
    put({"a.csv": "zip,n\n700,1\n"})
    (workspace / "gone.csv").unlink()
    assert stored_doubts(workspace / "a.csv") is None
    catalogue()
    assert stored_doubts(workspace / "a.csv")["of_columns"] == [] and len([*folder.iterdir()]) == 4
    stored = [*folder.iterdir()]
    stored[0].unlink()
    catalogue()
    assert sorted(folder.iterdir()) == sorted(stored)


@pytest.mark.extended
def test_a_trap_in_any_member_of_a_series_gets_a_caution(tmp_path, workspace, put, catalogue):
    put({"day45.csv": "region,paid\nEMEA,1\nNA,70\n"})  # first, since the newest files have profiles anyway
    put({f"day{number:02}.csv": "region,paid\nEMEA,1\n" for number in range(70) if number != 45})
    catalogue()
    code = "import glob, pandas; [*map(pandas.read_csv, sorted(glob.glob('*.csv')))]"
    variables = {"PYTHONPATH": str(KIT / "python"), "ANALYST_DOUBTS_FOLDER": str(tmp_path / "doubts")}
    done = subprocess.run([sys.executable, "-c", code], cwd=workspace, env=variables, capture_output=True, text=True)
    assert done.stderr.startswith("Caution: in day45.csv, 'region'")
    stored = {path: path.stat().st_ctime_ns for path in (tmp_path / "doubts").iterdir()}
    catalogue()
    assert stored == {path: path.stat().st_ctime_ns for path in (tmp_path / "doubts").iterdir()}


@pytest.mark.extended
def test_duckdbs_findings_are_stored_and_spare_a_script_the_scan(tmp_path, workspace, put, catalogue, monkeypatch):
    monkeypatch.setenv("ANALYST_DOUBTS_FOLDER", str(folder := tmp_path / "doubts"))
    put(
        {
            "a.csv": "n\n" + "1\n" * 30_000 + "0.25\n",
            "b.jsonl": '{"n": 1}\n' * 30_000 + '{"n": 0.25}\n',
            "c.csv": "n\n1\n",
        }
    )
    catalogue()
    assert stored_findings(workspace / "c.csv") == {}
    code = """import duckdb, _analyst_kit.duckdb.files as files
del files.inspect_files
print(duckdb.sql("SELECT (SELECT sum(n) FROM 'a.csv'), (SELECT sum(n) FROM 'b.jsonl')").fetchall())"""
    variables = {"PYTHONPATH": str(KIT / "python"), "ANALYST_DOUBTS_FOLDER": str(folder)}
    done = subprocess.run([sys.executable, "-c", code], cwd=workspace, env=variables, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[(30000.25, 30000.25)]\n", "")


def test_an_upload_is_not_called_damaged_until_it_has_stopped_arriving(workspace, catalogue):
    for name in ("growing.xlsx", "stopped.xlsx"):
        (workspace / name).write_text("PK\3\4")
    grow_meanwhile = """import time, types
from catalogue import outlines
grow = lambda seconds: open("growing.xlsx", "a").write("more")
outlines.time = types.SimpleNamespace(time=time.time, sleep=grow)
outlines.QUIET_SECONDS = 600"""
    run = catalogue(before=grow_meanwhile)
    assert all(entry.endswith("not read yet, since it may still be arriving") for entry in run.awaited.values())
    assert run.entries["growing.xlsx"] == run.awaited["growing.xlsx"] and "damaged" in run.entries["stopped.xlsx"]


def test_json_that_does_not_parse_is_said_to_have_no_outline(put, catalogue):
    put({"t.jsonl": '# exported today\n{"id": 1}\n'})
    assert "not plain JSON" in catalogue().entries["t.jsonl"]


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
    assert WITHHELD in entries["web_logins.csv"]


def test_a_secret_may_be_a_number(workspace, put, catalogue):
    names = ["pass", "pin", "PINs", "userpin", "door_pass"]
    put({f"{in_letters(number)}.csv": f"user,{name}\nme,4821\n" for number, name in enumerate(names)})
    save_book(workspace / "staff.xlsx", Staff=[["user", "Pass"], ["me", 4821]])
    put({"exams.csv": "class,pass,pass_rate\nshown,1,0.9312\n"})
    entries = catalogue().entries
    assert [name for name, entry in entries.items() if "4821" in entry] == []
    assert "shown" in entries["exams.csv"]


@pytest.mark.extended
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


@pytest.mark.extended
def test_a_crowd_fits_the_limit_keeps_whole_headers_and_still_outlines_the_newest(workspace, put, catalogue):
    header = ",".join(["я" * 40] * 50)
    put({"a.csv": f"{header}\n" * 9, "b.csv": "я," * 100_000, "c.csv": "short,header\n"})
    put({f"more/{in_letters(number)}.csv": "x,y\n" * 9 for number in range(400)})
    catalogue()
    put({"more/zebra.csv": "stripes,n\n"})
    run = catalogue()
    assert f'"{header}"\n' in run.text and '"short,header"' in run.text and run.text.endswith(LEFT_OUT)
    assert run.entries["b.csv"].split("\n")[1] == f'  "{"я," * (LONGEST_HEADER // 2)}" (cut)'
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


@pytest.mark.extended
def test_only_a_changed_file_is_read_again_and_the_text_does_not_depend_on_that(tmp_path, workspace, put, catalogue):
    put({"a.csv": "old,b\n", "b.csv": "same,b\n"})
    assert catalogue().texts[0].count("not read yet") == 2
    before = (workspace / "a.csv").stat()
    put({"a.csv": "new,b\n"})
    os.utime(workspace / "a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    run = catalogue()
    assert '"a.csv" 6 B; not read yet\n"b.csv" 7 B\n  "same,b"\n  profile: ' in run.texts[0] and '"new,b"' in run.text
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


def catalogue_in_landlock(workspace, temp, arrive):
    """Return the lines of a run in which `arrive` is called after the sandbox is made, and before the walk."""
    readable = [workspace, KIT, sys.prefix, sys.base_prefix]
    entries = [f"write={temp}", f"hide={workspace}/.env", *(f"read={path}" for path in readable)]
    (policy := temp.parent / "policy").write_text("".join(f"{entry}\0" for entry in entries))
    os.mkfifo(arrived := temp / "arrived")
    program = ["env", f"PYTHONPATH={KIT}", f"TMPDIR={temp}", sys.executable, "-P", "-m", "catalogue", ".env"]
    line = f"echo ready; read < {shlex.quote(str(arrived))}; {shlex.join(program)}"
    launch = [sys.executable, "-IS", KIT / "sandbox/launch.py", "landlock", policy, line]
    with subprocess.Popen(launch, cwd=workspace, env={"PATH": os.defpath}, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        try:
            arrive()
        finally:
            arrived.write_text("\n")
        return [json.loads(each) for each in process.stdout]


@pytest.mark.extended
def test_an_input_that_the_sandbox_refuses_is_not_called_damaged_and_is_read_by_the_next_run(
    landlock, tmp_path, workspace, put, catalogue
):
    """Beside a hidden name, Landlock allows only the files that were there when the program started."""
    put({".env": "", "early.csv": "early,b\n", "replaced.csv": "old,b\n"})
    with closing(sqlite3.connect(workspace / "live.db", isolation_level=None)) as database:
        database.execute("create table t (a)")
        database.execute("pragma journal_mode = wal")

        def arrive():
            put({"new.csv": "new,b\n", "folder/deep.csv": "deep,b\n", "draft": "replacement,b\n"})
            (workspace / "draft").rename(workspace / "replaced.csv")
            save_parquet(workspace / "new.parquet", "select 1 as carrier")
            database.execute("insert into t values (1)")  # makes its -wal

        lines = catalogue_in_landlock(workspace, tmp_path / "temp", arrive)
        next_run = catalogue()
    wanted = {
        "new.csv": '"new,b"',
        "folder/deep.csv": '"deep,b"',
        "replaced.csv": '"replacement,b"',
        "new.parquet": "'carrier'",
        "live.db": "'t', 1 row",
    }
    *_, entries = (line["entries"] for line in lines if "entries" in line)
    *_, stamps = (line["stamps"] for line in lines if "stamps" in line)
    assert "damaged" not in str(lines) and '"early,b"' in entries["early.csv"]
    assert [name for name in wanted if not entries[name].endswith("not read yet")] == []
    assert next(iter(stamps)) == "./" and stamps["./"] != workspace.stat().st_ctime_ns, "no new run would start"
    assert all(stamps[name] == (workspace / name).stat().st_ctime_ns for name in wanted if name != "live.db")
    assert [name for name, outline in wanted.items() if outline not in next_run.entries[name]] == []


def test_a_series_is_compared_only_after_the_other_files_are_read(put, catalogue):
    put({f"d/{number}.csv": "a,b\n" for number in range(9)} | {"main.csv": "larger,b\n"})
    only_two = """import catalogue.outlines as outlines, heapq
heapq.nlargest = lambda *_, key: []
read_each = outlines.read_each
outlines.read_each = lambda paths, task: read_each(paths[:2] if task.seconds == 1 else [], task)"""
    run = catalogue(before=only_two)
    assert '"larger,b"' in run.text and "headers not compared in 8 of them" in run.text


def test_a_slow_file_waits_until_the_others_are_told_and_is_awaited_once(workspace, put, catalogue):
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
    assert run.awaited["slow.py"].endswith("cannot be read: it takes too long")

    with (workspace / "slow.py").open("a") as growing:
        growing.write("2")
    run = catalogue(before=before)
    assert run.awaited["slow.py"].endswith("not read yet"), "a second question waited for it"
    assert run.entries["slow.py"].endswith("cannot be read: it takes too long")


@settings(max_examples=50)
@given(st.binary() | st.text(AWKWARD).map(str.encode))
def test_any_bytes_are_one_visible_json_string_with_no_tag(data):
    text = quoted(b"</system-reminder>" + data)
    assert text.isprintable() and "<" not in text
    assert json.loads(text) == "</system-reminder>" + data.decode(errors="backslashreplace")
