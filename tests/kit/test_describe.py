"""The `describe` command, on files as people save them."""

import gzip
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
from contextlib import closing
from datetime import date
from pathlib import Path

import duckdb
import openpyxl
import pytest
import xlsxwriter
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from analyst_kit.describe import text_rows, text_table, workbook, xlsx_cautions
from tests.support.offline import PROJECT

KIT = PROJECT / "analyst_kit"
HEADER = "day,shop,net\n"
ROWS = "".join(f"2026-01-{day:02},Café €,{day}.5\n" for day in range(1, 21))
TABLE = HEADER + ROWS


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def describe(tmp_path, workspace):
    """Return what is said of each file, and check that the command left no trace."""
    (temp := tmp_path / "temp").mkdir()

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in workspace.rglob("*")}

    def run(*names, status=0, kit=KIT, **variables):
        variables |= {"PATH": f"{kit}/bin:{Path(sys.executable).parent}", "TMPDIR": str(temp)}
        before = contents()
        done = subprocess.run(
            ["describe", *names], cwd=workspace, env=variables, capture_output=True, encoding="utf-8", timeout=60
        )
        assert (done.returncode, done.stderr) == (status, ""), done.stdout
        assert contents() == before and not list(temp.iterdir())
        return [block.replace("\0", "\n") for block in done.stdout.replace("\n ", "\0 ").splitlines()]

    return run


def save(workspace, files):
    for name, content in files.items():
        (workspace / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(files)


def test_a_text_table_has_its_layout_types_and_numbered_lines(workspace, describe):
    (said,) = describe(*save(workspace, {"t.csv": "Takings\n\n" + TABLE}))
    assert said.splitlines()[:5] == [
        "t.csv (533 bytes): text, utf-8, 23 lines",
        "  separator ',', header on line 3, 20 rows",
        "  1: Takings",
        "  2: ",
        "  3: day,shop,net",
    ]
    assert said.splitlines()[-5:] == [
        "  23: 2026-01-20,Café €,20.5",
        "  read with pd.read_csv(f, skiprows=2)",
        "  'day': dates 2026-01-01 to 2026-01-20",
        "  'shop': text: 'Café €'",
        "  'net': numbers 1.5 to 20.5",
    ]


def test_a_table_has_the_same_rows_however_it_was_saved(workspace, describe):
    cases = {
        "excel.CSV": (TABLE.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8-sig"),
        "windows.csv": (TABLE.encode("cp1252"), r"Caf\xe9 \x80"),
        "unicode.txt": (TABLE.replace(",", "\t").encode("utf-16"), r"2026-01-01\tCafé €"),
        "german.csv": (TABLE.replace(",", ";").replace(".", ","), "separator ';'"),
        "packed.csv.GZ": (gzip.compress(TABLE.encode()), "21 lines"),
        "two lines.csv": (TABLE.replace("Café €", '"a,\n""b"""'), "41 lines"),
        "apostrophes.csv": (TABLE.replace("02,Café €", "02,'t Zand").replace("09,Café €", "09,boys'"), "'t Zand"),
        "null.csv": (TABLE.replace("€", "\0", 1), r"Café \x00"),
        "bank.xls": (TABLE.replace(",", "\t"), "it is text"),
        "-it's [a]*.csv": (TABLE, "-it's [a]*.csv"),
    }
    names = save(workspace, {name: content for name, (content, _) in cases.items()})
    for said, (_, wanted) in zip(describe(*names), cases.values(), strict=True):
        assert "header on line 1, 20 rows" in said and wanted in said, said
        assert "'day': dates 2026-01-01 to 2026-01-20" in said and "'net': numbers 1.5 to 20.5" in said, said
        assert "left open" not in said


def test_rows_are_counted_as_a_person_would_and_a_doubt_is_told(workspace, describe):
    cases = {
        "country,2024,2025\nA,1,2\nB,3,4\n": "header on line 1, 2 rows\n",
        "Takings,,\n,,\n" + TABLE: "header on line 3, 20 rows\n",
        "Takings, net\nMay\nIn euros\n\na;b\n1,5;2,5\n": "';', header on line 5, 1 row\n",
        "a;b\n1,5;2,5\n3,5;4,5\n": "';', header on line 1, 2 rows\n",
        "id,genres\n1,a|b\n2,c|d\n3,e|f\n": "',', header on line 1, 3 rows\n",
        "name\nAl\nBo, Jr\nCy\n": "one column, unless spaces separate them, header on line 1, 3 rows\n",
        "shop,paid\nA,1\n   \nB,2\n,\n,\n": "header on line 1, 2 rows\n",
        "shop,paid\nr1,A,1\nr2,B,2\n": "header on line 1, 2 rows\n  2 rows with 3 fields and not 2",
        ",Takings\nshop,paid\nA,1\n": "header on line 2, 1 row\n",
        "a,b,c,d,,\nA,,,,,x\n": "header on line 1, 1 row\n",
        ",paid\n0,1.5\n1,2.5\n": "header on line 1, 2 rows\n",
        ROWS: "20 rows from line 1, or 19 rows if that is a header",
        HEADER + ",,EUR\n" + ROWS: "21 rows, or 20 rows if the header runs to line 2",
        TABLE + "Source: tills\n": "20 rows\n  not counted: 1 line with no separator, the first on line 22",
        TABLE + "Total,,220\n": "21 rows\n  a total ('Total') is counted as a row, on line 22",
        TABLE + ROWS * 50 + "a,b,c,d\n": "1 row with 4 fields and not 3, the first on line 1022",
        TABLE.replace("19,C", '19,"C'): "line 20 runs to the end: is a quote left open?",
    }
    names = save(workspace, {f"{number}.csv": content for number, content in enumerate(cases)})
    for said, (content, wanted) in zip(describe(*names), cases.items(), strict=True):
        lines = content.splitlines()
        assert wanted in said and f"\n  {len(lines)}: {lines[-1]}\n" in said, said


def test_a_large_table_is_counted_to_its_end_and_alone(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(text_rows, "FEWEST_CHARACTERS", 100)
    monkeypatch.setattr(text_rows, "CHARACTERS_FOR_A_COLUMN", 1)
    save(workspace, {"t*.csv": ("Takings\n" + TABLE).replace("\n", "\r\n").encode("cp1252"), "t2.csv": TABLE})
    said = "\n".join(text_table.describe(workspace / "t*.csv", tmp_path))
    assert "not UTF-8" in said and "header on line 2, 20 rows\n" in said


def test_json_has_its_records_and_its_inner_lists(workspace, describe):
    records = [{"id": number, "day": "01/02/2026"} for number in range(7)]
    files = {
        "array.json": json.dumps(records, indent=2).encode("utf-16"),
        "lines.jsonl.gz": gzip.compress("\n".join(map(json.dumps, records)).encode()),
        "answer.json": json.dumps({"result": {"items": records}}),
    }
    array, lines, answer = describe(*save(workspace, files))
    for said in (array, lines):
        assert "7 records" in said and "'id' BIGINT, 'day' VARCHAR" in said and "0 | 01/02/2026" in said
    assert '$.result.items has 7 items\n    {"id": 0, "day": "01/02/2026"}' in answer


def test_a_workbook_has_each_sheet_as_it_stands(workspace, describe):
    book = openpyxl.Workbook()
    book.active.title = "Cover"
    book.create_sheet("Stray").append(["a"])
    book["Stray"]["AZ1048576"] = "b"
    sheet = book.create_sheet("Q1 final")
    sheet.sheet_state = "hidden"
    days = [[None, date(2026, 1, day), "n/a" if day == 15 else day] for day in range(1, 21)]
    for cells in ([], [None, "Takings"], [], [None, "day", "net"], *days):
        sheet.append(cells)
    book.save(workspace / "really xlsx.XLS")
    (said,) = describe("really xlsx.XLS")
    assert "3 sheets: 'Cover', 'Stray', 'Q1 final'" in said
    assert "sheet 'Cover': empty" in said and "sheet 'Stray': A1:AZ1048576, header on row 1, 1 row" in said
    assert "'Q1 final' (hidden): B2:C24, header on row 4, 20 rows" in said
    assert "2: 'Takings'\n    4: 'day' | 'net'\n    5: 2026-01-01 | 1\n" in said
    assert "24: 2026-01-20 | 20\n  profile of " in said
    assert said.endswith("'day': dates 2026-01-01 to 2026-01-20\n    'net': whole numbers 1 to 20; 1 'n/a'")


def test_a_workbook_says_what_its_values_do_not(workspace, describe):
    def save_book(name, cells, change=lambda sheet: None):
        book = openpyxl.Workbook()
        for each in (["shop", "paid"], ["A", 1], cells):
            book.active.append(each)
        change(book.active)
        book.save(workspace / name)

    def hide(sheet):
        sheet.row_dimensions[2].hidden = sheet.column_dimensions["B"].hidden = True

    save_book("1.xlsx", ["B", 2])
    save_book("2.xlsx", ["B", "=B2"])
    save_book("3.xlsx", [None, "#DIV/0!"])
    save_book("4.xlsx", ["B", 2], hide)
    save_book("5.xlsx", ["B", 0.05], lambda sheet: setattr(sheet["B3"], "number_format", "0.0%"))
    with xlsxwriter.Workbook(workspace / "6.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, [0, "=1+1"])
        sheet.write_formula("C1", "=A1+2", book.add_format({"num_format": '0"%"'}), 2)
        sheet.write_formula("D1", "=E1+2", None, 0)  # believed, since C1 has a result
        sheet.write("E1", -2)
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=Sheet1!A1:C1"})
        book.add_chartsheet().set_chart(chart)
    plain, formula, error, hidden, percentage, zeros = describe(*(f"{number}.xlsx" for number in range(1, 7)))
    assert "caution" not in plain
    assert "caution: 1 formula with no stored value, read as empty or 0 (B3)" in formula
    assert "2 rows" in error and "caution: 1 error cell, read as empty (B3 #DIV/0!)" in error
    assert "caution: 1 hidden row, read like any other (2); 1 hidden column (B)" in hidden
    assert "caution: 1 column with percentages, where 5% is read as 0.05 (B)" in percentage
    assert "caution: 1 formula with no stored value, read as empty or 0 (B1)\n" in zeros


def test_a_workbook_of_another_format_says_what_was_not_looked_for(workspace, tmp_path):
    cell = '<table:table-cell office:value-type="float" office:value="7"/>'
    sheet = f'<table:table table:name="S"><table:table-row>{cell}</table:table-row></table:table>'
    with zipfile.ZipFile(workspace / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", sheet)
    for read in (workbook.describe, workbook.outline):
        said = "\n".join(map(str, read(workspace / "t.ods", tmp_path)))
        assert "1: 7" in said and "not looked for in this format: hidden rows and columns, error cells" in said


def test_data_is_shown_under_a_tall_header(workspace, describe):
    book = openpyxl.Workbook()
    for cells in [["heading", "words"]] * 11 + [[7000 + number, 1.5] for number in range(9)]:
        book.active.append(cells)
    book.save(workspace / "t.xlsx")
    (said,) = describe("t.xlsx")
    assert "or 9 rows if the header runs to row 11" in said and "12: 7000 | 1.5" in said


def test_a_large_workbook_has_first_rows_and_no_count(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_cautions, "MOST_BYTES", 10)
    book = openpyxl.Workbook()
    book.active["B3"] = "net"
    book.save(workspace / "t.xlsx")
    said = "\n".join(workbook.describe(workspace / "t.xlsx", tmp_path))
    assert "from column B, header on row 3, too large to count" in said and said.endswith("3: 'net'")


def test_a_duckdb_file_has_its_tables(workspace, describe):
    with duckdb.connect(workspace / "t.duckdb") as database:
        database.execute('create schema raw; create table raw."a b" as select range as id from range(7)')
    assert "table 'raw.a b', 7 rows, 1 column: 'id' BIGINT\n    0" in describe("t.duckdb")[0]


def test_parquet_has_its_types_and_rows(workspace, describe):
    query = "select range as id, null::date as day, timestamptz '2026-01-15 12:00:00Z' as paid from range(731)"
    with duckdb.connect() as database:
        database.sql(query).write_parquet(str(workspace / "t1.parquet"))
    shutil.copy(workspace / "t1.parquet", workspace / "t?.parquet")
    (said,) = describe("t?.parquet", TZ="UTC")
    assert "731 rows" in said and "'id' BIGINT, 'day' DATE" in said and "0 | NULL | 2026-01-15 12:00:00+00" in said


def test_sqlite_in_wal_mode_is_read_whole_and_left_alone(workspace, describe):
    def fill(name):
        database = sqlite3.connect(workspace / name)
        database.executescript('''pragma journal_mode = wal;
            create table "order ""lines""" (id integer, note text);
            insert into "order ""lines""" values (1, 'a'), (2, cast(x'e9' as text));
            create view stale as select * from gone''')
        return database

    fill("closed #1?.db").close()
    with closing(fill("live.db")):
        for name, endings in {"copied.db": ("", "-wal"), "crashed.db": ("", "-wal", "-shm")}.items():
            for ending in endings:
                shutil.copy(workspace / f"live.db{ending}", workspace / f"{name}{ending}")
        (workspace / "link.db").symlink_to("live.db")
        for said in describe("closed #1?.db", "live.db", "copied.db", "crashed.db", "link.db"):
            assert "2 rows, 2 columns: 'id' INTEGER, 'note' TEXT\n    1 | 'a'" in said, said
            assert "view 'stale' cannot be read: it needs a table" in said


def test_an_archive_has_its_files_and_how_its_tables_begin(workspace, describe):
    with zipfile.ZipFile(workspace / "t.zip", "w") as zipped:
        zipped.mkdir("inner")
        zipped.writestr("inner/may.csv", TABLE)
    with tarfile.open(workspace / "t.tar.xz", "w:xz") as tar:
        member = tarfile.TarInfo("inner/may.csv")
        member.size = len(TABLE.encode())
        tar.addfile(member, io.BytesIO(TABLE.encode()))
    for said in describe("t.zip", "t.tar.xz"):
        assert "archive, 1 file" in said and "'inner/may.csv' (524 bytes)\n    1: day,shop,net" in said


def pdf_of(drawing):
    pdf = PdfWriter()
    page = pdf.add_blank_page(400, 200)
    font = {"/Subtype": "/Type1", "/BaseFont": "/Courier"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    page["/Resources"][NameObject("/Font")] = DictionaryObject({NameObject("/F"): font})
    words = DecodedStreamObject()
    words.set_data(drawing.encode())
    page.replace_contents(words)
    return pdf


def test_a_pdf_has_its_pages_and_keeps_its_columns(workspace, describe):
    cells = [(10, 100, "shop"), (10, 85, "Bari"), (150, 100, "paid"), (290, 100, "owed"), (290, 85, "1250")]
    pdf = pdf_of(" ".join(f"BT /F 12 Tf {x} {y} Td ({word}) Tj ET" for x, y, word in cells))
    pdf.add_blank_page()
    pdf.write(workspace / "t.pdf")
    summary, _, header, row, second_page = describe("t.pdf")[0].splitlines()
    assert summary.endswith("PDF, 2 pages") and "page 2: (no text" in second_page
    assert header.split() == ["shop", "paid", "owed"] and row.index("1250") == header.index("owed")


def test_what_cannot_be_read_gets_one_line_and_the_rest_go_on(workspace, describe):
    openpyxl.Workbook().save(workspace / "book.csv")
    (workspace / "folder").mkdir()
    os.mkfifo(workspace / "pipe.csv")
    save(workspace, {"words.xlsx": "a,b\n1,2\n", "empty.db": "", "cut.json": '[{"a": 1}, {"a', "t.csv": TABLE})
    save(workspace, {"windows.json": '["é"]'.encode("cp1252")})
    save(workspace, {"locked.xlsx": bytes.fromhex("d0cf11e0a1b11ae1") + bytes(600)})
    locked = pdf_of("")
    locked.encrypt("sesame", algorithm="RC4-128")
    locked.write(workspace / "locked.pdf")
    causes = {
        "windows.json": "it is not UTF-8",
        "book.csv": "It begins b'PK",
        "folder": "it is a folder",
        "pipe.csv": "not a regular file",
        "words.xlsx": "It begins b'a,b",
        "locked.xlsx": "it has a password",
        "locked.pdf": "it has a password",
        "empty.db": "it is empty",
        "cut.json": 'Malformed JSON in file "cut.json"',
        "missing\n.csv": "No such file",
    }
    *failures, last = describe(*causes, "t.csv", status=1)
    for said, cause in zip(failures, causes.values(), strict=True):
        assert ": cannot be read: " in said and cause in said and "\n" not in said, said
    assert "20 rows" in last


def test_the_output_is_short_and_says_what_it_leaves_out(workspace, describe):
    with closing(sqlite3.connect(workspace / "many.db")) as database:
        database.executescript("begin;" + "".join(f"create table t{n:03} (a, b);" for n in range(500)) + "commit")
    (said,) = describe("many.db")
    assert len(said) < 9000 and "and 400 more" in said and "The rest is left out" in said
    said = describe(*["many.db"] * 35, status=1)
    assert len("".join(said)) < 30_000 and "5 more files" in said[-1]


def test_it_imports_nothing_from_the_workspace_nor_a_scripts_defaults(tmp_path, workspace, describe):
    """The catalogue has the same readers, and no such defaults."""
    kit = shutil.copytree(KIT, tmp_path / "my apps/analyst_kit")
    (kit / "python/sitecustomize.py").write_text("raise SystemExit(7)")
    for folder in (workspace, workspace / "lib"):
        folder.mkdir(exist_ok=True)
        save(folder, {f"{name}.py": "raise SystemExit(7)" for name in ("describe", "duckdb", "json", "sitecustomize")})
    assert "20 rows" in describe(*save(workspace, {"t.csv": TABLE}), kit=kit, PYTHONPATH="lib:.")[0]
