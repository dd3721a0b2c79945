"""A table's profile and doubts, and whether the options that it advises read the table rightly."""

import csv
import io
import json
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from analyst_kit.describe import parquet, sqlite, text_rows, text_table, wording, workbook
from analyst_kit.describe.doubts import find_doubts
from analyst_kit.describe.profile import batches, shapes
from tests.kit.test_catalogue import save_book
from tests.kit.test_describe import KIT


def numbered(count, line):
    return "".join(line.format(n=n) + "\n" for n in range(1, count + 1))


def lines_of(reader, path):
    return [line.strip() for line in reader.profile(path, path.parent) if isinstance(line, str)]


def advised_table(lines, path):
    """Run the call that a profile advises, or else the plain one."""
    calls = [found[1] for line in lines if (found := re.match(r"read with (pd\..*\))", line))]
    return eval(calls[0] if calls else "pd.read_csv(f)", {"pd": pd, "f": path})


def kinds_in(doubts):
    of_columns = [doubt for column in doubts["of_columns"] for doubt in column["doubts"]]
    return sorted({doubt["kind"] for doubt in doubts["of_rows"] + of_columns})


@pytest.fixture
def save(tmp_path):
    def write(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def column(save):
    """Return the profile's line for a column `c` with these cells."""

    def line(cells, separator=","):
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows([["n", "c", "m"], *([7, cell, 7] for cell in cells)])
        (found,) = [each for each in lines_of(text_table, save(text.getvalue())) if each.startswith("'c': ")]
        return found.removeprefix("'c': ")

    return line


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["3", "-999", "", "NA", "09"], "whole numbers -999 to 9; 1 blank, 1 'NA'"),
        (["1.250", "0.125", "1e3", " 2 "], "numbers 0.125 to 1000"),
        (["01/01/2020", "NA", "01/01/2021"], "dates 2020-01-01 to 2021-01-01; 1 'NA'"),
        (["3.141", "2.718", "5"], "numbers 2.718 to 5"),
        (["2026-03-01", "2024-01-05", "2026/11/27"], "dates 2024-01-05 to 2026-11-27"),
        (["2026-03-01T10:00:00Z", "2026-03-02 09:00"], "dates with times 2026-03-01 to 2026-03-02"),
        (["5 Jan 2026", "March 7, 2026", "09-Feb-26"], "dates 2026-01-05 to 2026-03-07"),
        (["b", "a", "B", "b ", *"aaab"], "text: 'a', 'B', 'b', 'b '"),
        (["a", "b", "c"], "text, 3 values"),
        ([f"shop {n}" for n in range(1500)], "text, over 1,000 values"),
        ([f"0b7e4a52-6f0e-4f7c-9d55-0d2f6f1f4a1{n}" for n in range(3)], "text, 3 values of 36 characters"),
        (["1.2.10", "1.3.11", "12-34-56", "555 123 4567"], "text, 4 values"),
        (["", " "], "empty; 2 blank"),
        (["EMEA", "NA"], "text, 2 values; a word that pandas reads as missing in 1 row ('NA')"),
        (["a", "NULL", "nan"], "text, 3 values; 1 'NULL', 1 'nan'"),
        (["02134", "7.5", "10001"], "numbers 7.5 to 10001; leading zeros ('02134')"),
        (
            ["1", "9" + "1" * 17],
            "whole numbers of up to 18 digits; long ids, whose last digits a float loses ('9111…')",
        ),
        (["1,250.50", "980", "1,00,000"], "numbers 980 to 100000; a comma between thousands ('1,250.50')"),
        (["1,250", "980"], "whole numbers 980 to 1250; a comma between thousands ('1,250')"),
        (["1,250", "0,5"], "numbers 0.5 to 1.25; a decimal comma ('1,250')"),
        (["1.250", "2,5"], "numbers 2.5 to 1250; a point between thousands and a decimal comma ('1.250')"),
        (["1.5", "2,5"], "numbers; both decimal points and decimal commas ('2,5')"),
        (
            ["$5", "($3.50)", "7 USD", "9-", "\N{MINUS SIGN}2", "12%", "1'000"],
            "numbers -9 to 1000; signs or spaces that a script must strip ('$5')",
        ),
        (["1", "2", "pending", "3", "-", "-", "4"], "whole numbers 1 to 4; other text in 3 rows ('-', 'pending')"),
        (
            ["2026-01-01", "2026-01-02", "2026-02-31"],
            "dates 2026-01-01 to 2026-01-02; other text in 1 row ('2026-02-31')",
        ),
        (["01/03/2026", "28/03/2026"], "dates 2026-03-01 to 2026-03-28; day first ('01/03/2026')"),
        (
            ["3/1/26 9:05 PM", "3/28/26 9:05 AM"],
            "dates with times 2026-03-01 to 2026-03-28; month first ('3/1/26 9:05 PM')",
        ),
        (["99-01-02", "98-12-31"], "dates 1998-12-31 to 1999-01-02; year first ('99-01-02')"),
        (["13/01/2026", "01/13/2026"], "dates; some are day first and some are not ('13/01/2026')"),
        (
            ["01.02.2026", "01.03.2026"],
            "dates 2026-02-01 to 2026-03-01 if day first, or 2026-01-02 to 2026-01-03 if month first;"
            " the file cannot tell whether day first or month first ('01.02.2026')",
        ),
    ],
)
def test_a_column_has_its_type_blanks_range_or_values_and_doubts(column, cells, said):
    assert column(cells) == said


def test_a_number_that_may_be_thousands_or_a_decimal_is_said_to_be_in_doubt(column):
    in_doubt = "whole numbers 980 to 12400; probably a point between thousands, though the file cannot tell ('1.250')"
    assert column(["1.250", "980", "12.400"], ";") == column(["1.250", "980", "12.400"]) == in_doubt


def test_one_column_settles_the_doubt_of_another(save):
    said = lines_of(
        text_table, save("a;b;sent;due\n1.250;0.5;01/02/2026;13/02/2026\n2.125;1.5;01/03/2026;13/03/2026\n")
    )
    assert "'a': numbers 1.25 to 2.125" in said
    assert "'sent': dates 2026-02-01 to 2026-03-01; day first ('01/02/2026')" in said


def test_a_spreadsheets_serial_dates_are_pointed_out(save):
    said = lines_of(text_table, save("order_date,paid\n46025,46025\n46106,46106\n"))
    assert [line.partition(":")[0] for line in said if "Excel's dates" in line] == ["'order_date'"]


SHOPS = "shop,paid\n" + numbered(40, "Shop {n},2")
USERS = "Day,Users\n" + numbered(28, "{n},10")


@pytest.mark.parametrize(
    ("text", "kind", "lines"),
    [
        (SHOPS + "Grand Total,80\n", "total_row", [42]),
        (SHOPS + "TOTAL:,81\nSource: tills\n", "total_row", [42]),
        (SHOPS + "Total sales,80\n", "total_row", [42]),
        (SHOPS + ",80\n", "total_row", [42]),
        ("shop,paid\n" + numbered(9, "S{n},{n}") + "Razem,45\n", "total_row", [11]),
        ("shop,paid\nA,1\nB,2\nNorth Total,3\nC,4\nD,5\nSouth Total,9\nTotal,12\n", "total_row", [4, 7, 8]),
        ("year,sex,n\n2025,F,1\n2025,M,2\n2025,Total,3\n2026,F,4\n2026,M,5\n2026,Total,9\n", "total_row", [4, 7]),
        (USERS + USERS, "second_header", [30]),
        ("a,b\nx,y\na,b\nz,w\n", "second_header", [3]),
        (USERS + "\nDay,Returning\n1,4\n", "second_header", [31]),
        (USERS + "\nBy country,\nCountry,Visits\nFR,4\n", "second_header", [32]),
        ("shop,paid\n,EUR\nA,1\nB,2\n", "second_header", [2]),
        (SHOPS + "Bread, milk,1\nA,1\n", "row_width", [42]),
        ('shop,paid\n"A\nB",1\nC,2\nD,3,4\n', "row_width", [5]),
        ("day,paid\n" + "2026-01-01,1\n" * 2 + "2026-02-01,1,card\n" * 9, "row_width", [*range(4, 13)]),
        (SHOPS + 'A,"2\nB,3\n', "open_quote", [42]),
    ],
)
def test_rows_that_are_no_data_are_found(save, text, kind, lines):
    assert [each["lines"] for each in find_doubts(save(text))["of_rows"] if each["kind"] == kind] == [lines]


@pytest.mark.parametrize(
    "text",
    [
        "shop,paid,note\nA,1.250,\nB,0.125,late\nC,1234.5,\n",
        "shop,paid\nTotal Fitness,1\nMill,2\nTotally Fresh,7\n",
        "id,paid\n1,5\n2,5\n3,10\n",
        "hour,n\n09,1\n10,2\n",
        "sex,year,n\nTotal,2025,3\nTotal,2026,4\n",
        "shop,a,b\nA,,\n\xa0,\xa0,\nB,1,2\n",
        "kind,n\nkind,1\nother,2\n",
        '"","sex"\n"1","f"\n"2",NA\n"3","m"\n',
        '"","1","2"\n"a",5,6\n"b",7,8\n',
        "note,n\n" + numbered(40, "remark {n},1") + "NA,1\n",
    ],
)
def test_a_clean_file_has_no_doubt(save, text):
    doubts = find_doubts(save(text))
    assert kinds_in(doubts) == [] and doubts["header_line"] == 1


@pytest.mark.parametrize(
    "text",
    [
        "shop,paid\nA,1\nB,NA\nC,0.5\nD,0\n",
        "shop,a,b\nA,NA,NA\nB,1,2\n",
        "sex,age\nf,NA\nNA,31\nm,40\n",
        (SHOPS + "X,NA\n").replace("\n", "\r\r\n"),
    ],
)
def test_na_for_a_missing_number_is_a_doubt_only_for_duckdb(save, text):
    doubts = find_doubts(save(text))
    assert kinds_in(doubts) == ["missing_figures"] and doubts["header_line"] == 1
    assert (doubts["pandas_options"], doubts["duckdb_options"]) == ([], ["nullstr=['', 'NA']"])


def test_titles_are_a_doubt(save):
    doubts = find_doubts(save("Takings by shop\n\nshop,paid\nA,1\n\nB,2\n"))
    assert kinds_in(doubts) == ["titles"] and doubts["header_line"] == 3


DAYS = [date(2026, 3, day) for day in (1, 13, 28)]
AWKWARD = {
    "titles and a total": "Takings\n\nday;région;zip;paid\n01.03.2026;NA;007;1.250,5\n13.03.2026;EU;7;980\n"
    "28.03.2026;EU;8;\nTotal;;;2.230,5\nSource: tills\n",
    "a table below": 'Takings\nday,région,zip,paid\n3/1/26,NA,007,"1,250.5"\n3/13/26,EU,7,980\n3/28/26,EU,8,n/a\n\n'
    "day,région,zip,owed\n3/1/26,EU,9,5\n",
    "units and a placeholder": "day\trégion\tzip\tpaid\n\t\t\tEUR\n01/03/2026 00:00\tNA\t007\t1250.5\n"
    "13/03/2026 00:00\tEU\t7\t980\n\t\t\t\n28/03/2026 00:00\tEU\t8\t-\n",
    "typed by hand": "day, région, zip, paid\n1-3-2026, NA, 007, 1250.5\n13-3-2026, EU, 7, 980\n"
    "day, région, zip, paid\n28-3-2026, EU, 8, \n",
}


def assert_is_right(table):
    assert [each.date() for each in table["day"]] == DAYS and table["paid"].sum() == 2230.5
    assert list(table["région"]) == ["NA", "EU", "EU"] and list(table["zip"]) == ["007", "7", "8"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("case", AWKWARD)
def test_the_advised_call_of_pandas_reads_a_text_table_rightly(save, case, encoding):
    path = save(AWKWARD[case].replace("\n", "\r\n").encode(encoding))
    assert_is_right(advised_table(lines_of(text_table, path), path))


def test_the_advised_call_of_pandas_reads_a_sheet_rightly(tmp_path):
    rows = [["01.03.2026", "NA", "007", 1250.5], [], ["13.03.2026", "EU", "7", 980], ["28.03.2026", "EU", "8", "-"]]
    table = [[], ["Takings"], ["day", "région", "zip", "paid"], *rows, ["Total", None, None, 2230.5]]
    save_book(path := tmp_path / "t.xlsx", Cover=[["read me"]], Tills=[[None, *cells] for cells in table])
    assert_is_right(advised_table(lines_of(workbook, path), path))


def test_files_that_were_joined_end_to_end_are_read_to_the_end(save):
    path = save(b"".join(f'"Day","Users"\r\n{day},10\r\n'.encode("utf-8-sig") for day in (1, 2, 3)))
    assert advised_table(lines_of(text_table, path), path)["Day"].tolist() == [1, 2, 3]


def test_a_column_with_no_name_of_its_own_is_advised_on_by_its_place(save):
    path = save(",zip,zip\n001,02134,5\n002,10001,6\n")
    assert advised_table(lines_of(text_table, path), path).to_numpy().tolist() == [
        ["001", "02134", 5],
        ["002", "10001", 6],
    ]


def test_a_sheet_with_years_for_names_is_advised_on_by_place(tmp_path):
    save_book(path := tmp_path / "t.xlsx", S=[["shop", 2025, 2026], ["A", 1, 2], ["B", "-", 4], ["C", 5, 6]])
    assert advised_table(lines_of(workbook, path), path)[2025].sum() == 6


def test_a_first_row_of_placeholders_is_kept(save):
    path = save("shop,a,b\nA,pending,pending\nB,1,2\nC,3,4\n")
    assert advised_table(lines_of(text_table, path), path)["shop"].tolist() == ["A", "B", "C"]


def test_no_option_is_advised_that_would_spoil_another_column_or_hide_a_slip(save):
    path = save("a;b\n1.250,5;0.5\n2,5;1.25\n")
    assert advised_table(lines_of(text_table, path), path).to_numpy().tolist() == [["1.250,5", 0.5], ["2,5", 1.25]]
    assert find_doubts(save(SHOPS + "Bread, milk,1\n"))["pandas_options"] == []


def test_the_advised_options_of_duckdb_read_a_text_table_rightly(save):
    path = save("Takings\nday;zip;paid\n01.03.26;007;1.250\n13.03.26;7;980\n28.03.26;8;1.000,25\n")
    with duckdb.connect() as database:
        found = database.sql(f"from read_csv('{path}', {', '.join(find_doubts(path)['duckdb_options'])})").fetchall()
    assert found == [(DAYS[0], "007", 1250), (DAYS[1], "7", 980), (DAYS[2], "8", 1000.25)]


def test_the_profile_is_the_same_in_any_chunks_and_from_either_parser(save, monkeypatch):
    cells = ["a", "b b", "", '"x,y"', '5" disk', '"say ""hi"""', "NA", "é"]
    odd_lines = ["", ",,", "a note", "1,2,3,4", '7,"two\nlines",1', "id,kind,paid", "Total,,5", "8,a"]
    for seed in range(12):
        chance = random.Random(seed)
        rows = [f"{n},{chance.choice(cells)},{chance.randrange(800) / 8}" for n in range(90)]
        for line in chance.sample(odd_lines, seed % 4):
            rows.insert(chance.randrange(30, 90), line)
        path = save("\n".join(["id,kind,paid", *rows]))
        with monkeypatch.context() as patch:
            patch.setattr(text_rows.TextRows, "_regular_rows", lambda *_: None)
            by_csv_module = lines_of(text_table, path)
        with monkeypatch.context() as patch:
            patch.setattr(text_rows, "FEWEST_CHARACTERS", chance.randrange(100, 300))
            patch.setattr(text_rows, "CHARACTERS_FOR_A_COLUMN", 1)
            assert lines_of(text_table, path) == by_csv_module, seed


def test_a_late_byte_of_another_encoding_changes_the_advice(save):
    path = save(("shop,paid\n" + "Mill,1\n" * 12_000 + "Café,2\n").encode("cp1252"))
    assert advised_table(lines_of(text_table, path), path)["shop"].iloc[-1] == "Café"


def test_a_profile_that_lacks_rows_says_so_and_gives_no_doubts(save, monkeypatch):
    padded = save(SHOPS + "\0" * 99, "padded.csv")
    assert "only the first 40 rows" in lines_of(text_table, padded)[0] and find_doubts(padded) is None
    monkeypatch.setattr(wording, "SECONDS_TO_PROFILE", 0)
    monkeypatch.setattr(text_rows, "FEWEST_CHARACTERS", 85)
    monkeypatch.setattr(text_rows, "CHARACTERS_FOR_A_COLUMN", 1)
    path = save(SHOPS)
    assert "only the first 10 rows" in "\n".join(text_table.describe(path, path.parent))


def test_every_format_has_the_same_profile_of_its_last_row(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MOST_CELLS", 30)
    rows = [("retail", 2.5, datetime(2026, 1, 5, 9))] * 40 + [("WHSL", -999.0, datetime(2026, 11, 27, 9))]
    table = pd.DataFrame(rows, columns=["segment", "paid", "sold"])
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet", row_group_size=7)
    table.to_excel(tmp_path / "t.xlsx", index=False, engine="openpyxl")
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        table.astype({"sold": str}).to_sql("orders", database, index=False)
    for reader, name in {text_table: "t.csv", parquet: "t.parquet", workbook: "t.xlsx", sqlite: "t.db"}.items():
        heading, *columns = lines_of(reader, tmp_path / name)
        assert "41 rows" in heading and columns == [
            "'segment': text: 'retail', 'WHSL'",
            "'paid': numbers -999 to 2.5",
            "'sold': dates with times 2026-01-05 to 2026-11-27",
        ]


def test_parquet_of_any_types_has_a_profile(tmp_path):
    columns = {
        "kind": pa.array(["a", None, "a", "", "a"]).dictionary_encode(),
        "view": pa.array(["10", "9", "8", "7", "6"], pa.string_view()),
        "paid": [Decimal("1.250"), *[Decimal("980")] * 4],
        "is_open": [True, False, True, True, None],
        "id": [2**60, None, 1, 2, 3],
        "sold": pa.array([0] * 5, pa.timestamp("ns", "Asia/Tokyo")),
        "nothing": pa.nulls(5),
        "a.b": [1.5, float("nan"), 1e300, 2, 3],
        "parts": [[1]] * 5,
        "bytes": [b"\xff"] * 5,
    }
    pq.write_table(pa.table(columns), path := tmp_path / "t.parquet")
    assert lines_of(parquet, path)[1:] == [
        "'id': whole numbers of up to 19 digits; 1 NULL; long ids, whose last digits a float loses ('1152…')",
        "'kind': text: 'a'; 1 NULL, 1 blank",
        "'view': whole numbers 6 to 10; all stored as text",
        "'paid': numbers 1.25 to 980",
        "'is_open': text: 'false', 'true'; 1 NULL",
        "'sold': dates with times 1970-01-01 to 1970-01-01",
        "'nothing': empty; 5 NULL",
        "'a.b': numbers 1.5 to 1e+300; 1 'nan'",
    ]


def test_sqlite_has_a_profile_of_each_table_whatever_its_cells_hold(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "t.db")) as database:
        database.executescript("""create table "a b" (n, photo); create table unused (n); create view v as select 1;
            insert into "a b" values (1, x'ff'), ('10', x'fe'), (null, cast(x'e9' as text)), (2, x'00')""")
    assert lines_of(sqlite, path) == [
        "profile of 'a b', from its 4 rows:",
        "'n': whole numbers 1 to 10; 1 NULL; 1 stored as text",
        r"'photo': text: '(bytes)', '\xe9'",
    ]


@pytest.mark.parametrize(
    ("text", "hidden", "shown"),
    [
        ("day,password,status\n" + "1,hush,open\n" * 9, "hush", "'open'"),
        ("day,pin,status\n" + numbered(9, "{n},0482{n},open"), "482", "'day': whole numbers 1 to 9"),
        ("kind,who\n" + "web,\nshop,hush@example.org\n" * 9, "hush", "'shop', 'web'"),
        ("kind,paid\n" + "web,1\n" * 9 + "web,hush@example.org\n", "hush", "other text in 1 row"),
        ("env,name,value\n" + "live,port,1\n" * 9 + "live,DB_PASSWORD,hush\n" * 2, "hush", "'live'"),
        ("setting,n\n" + numbered(900, "limit {n},5") + "door PIN,4821\n", "4821", "'setting': text"),
        ("payer,number\n" + numbered(9, "P,424242424242424{n}"), "42424", "16 digits"),
        ("payer,number\n" + numbered(9, "P,422222222222{n}"), "42222", "13 digits"),
        ("payer,number\n" + numbered(9, "P,4.24242424242424{n}e15"), "2424", "16 digits"),
        ("shop,api_key,order_value\n" + numbered(9, "A,hush,{n}"), "hush", "whole numbers 1 to 9"),
        ("id,meta_key,meta_value\n" + numbered(9, "{n},db,hush"), "hush", "whole numbers 1 to 9"),
        ("n,password,role\n" + numbered(9, "{n},x,clerk") + "10,with,hush,clerk\n", "hush", "4 fields"),
        ("n,password\n" + numbered(9, "{n},x") + "\nten,hush\n", "hush", "a second header"),
        ("vendor,code\n" + "mail,sk_live_Zq81madeUp0000Key7731Xv\n" * 9, "madeUp", "'sk_l…'"),
        ("day,n\n" + numbered(9, "{n},1") + "\nday,password is hush\n", "hush", "a second header"),
    ],
)
def test_a_private_column_hides_itself_and_no_other(save, text, hidden, shown):
    said = str([*text_table.profile(save(text), None)])
    assert hidden not in said and shown in "\n".join(lines_of(text_table, save(text)))


def test_doubts_are_plain_data_by_column(save):
    doubts = find_doubts(save("Takings\nregion;day;paid\nNA;01.03.26;1,5\nEU;28.03.26;2,5\nTotal;;4\n", "any name"))
    assert json.loads(json.dumps(doubts)) == doubts
    assert [doubts[key] for key in ("separator", "header_line", "fields", "rows")] == [";", 2, 3, 3]
    found = {
        (each["name"], each["place"], each["doubts"][0]["kind"]): each["doubts"][0] for each in doubts["of_columns"]
    }
    assert found["region", 0, "missing_codes"]["examples"] == ["NA"]
    assert found["day", 1, "date_order"].items() >= {"orders": ["day first"], "date_format": "%d.%m.%y"}.items()
    assert found["paid", 2, "number_separators"].items() >= {"decimal": ",", "thousands": "", "rows": 2}.items()
    assert find_doubts(save(b"PK\3\4\0\0")) is None is find_doubts(save(b"\0,1,2"))


def test_stored_doubts_need_no_library_and_finding_them_needs_no_pandas(save):
    code = """import csv, sys
from describe import doubts
print(doubts.stored_doubts(sys.argv[1]), sorted({'pyarrow', 'numpy'} & set(sys.modules)))
limit = csv.field_size_limit()
print(len(doubts.find_doubts(sys.argv[1])['of_columns']), 'pandas' in sys.modules, csv.field_size_limit() == limit)"""
    command = [sys.executable, "-c", code, save(AWKWARD["titles and a total"])]
    done = subprocess.run(command, env={"PYTHONPATH": str(KIT)}, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["None []", "4 False True"]


def test_the_codes_for_missing_are_those_of_pandas():
    assert pd._libs.parsers.STR_NA_VALUES == shapes.MISSING_CODES
