"""A doubt that harms a read gets one line, whose cure gives the right value. Other reads get none."""

import gzip
import io
import re
import zipfile
from datetime import date
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from _analyst_kit import cautions
from _analyst_kit.doubts import profiles, verdict

MARCH = [date(2026, 3, day) for day in (1, 2, 28)]
FILES = {
    "codes": "x,n\nEMEA,1\nNA,NULL\nAPAC,3\n",
    "zeros": "n,x\n1,02134\n2,2134\n",
    "ids": f"n,x\n1,{2**53 + 1}\n2,\n",
    "points": "n;x\n1;1.250\n2;980\n3;12.400\n",
    "commas": 'n,x\n1,"1,250.50"\n2,980.25\n',
    "decimal commas": "n;x\n1;12,50\n2;9,25\n",
    "signs": 'n,x\n1,"$1,250.50"\n2,$9.00\n',
    "words": "n,x\n1,9\n2,pending\n3,10\n",
    "NA for a number": "n,x\n1,9\n2,NA\n3,10\n",
    "day first": "n,x\n1,01/03/2026\n2,02/03/2026\n3,28/03/2026\n",
    "short years": "n,x\n1,01/03/26\n2,02/03/26\n3,28/03/26\n",
    "either order": "n,x\n1,01/03/2026\n2,02/03/2026\n",
    "times": "n,x\n1,01/03/2026 10:00\n2,28/03/2026 11:00\n",
    "total": "shop,x\nA,1\nB,2\nTotal,3\n",
    "header again": "shop,x\nA,1\nshop,x\nB,2\n",
    "note": "shop,x\nA,1\nB,2\nSource: the tills\n",
    "titles": "Takings,\n,\nshop,x\nA,1\nB,2\n",
    "wide row": "shop,x\nA,1\nBread, milk,2\nC,3\n",
    "open quote": 'shop,x\nA,1\n"B,2\nC,3\n',
    "commas and a word": 'n,x\n1,"1,000"\n2,-\n3,9\n',
    "bare total": "shop,x\nA,1\nB,2\nC,4\n,7\n",
    "month first": "n,x\n1,03/01/2026\n2,03/28/2026\n",
    "new years": "n,x\n1,1/1/2025\n2,1/1/2026\n",
}


@pytest.fixture
def said(tmp_path, monkeypatch, capsys):
    """Return a function that gives the cautions since its last call, as if in a new script."""
    monkeypatch.chdir(tmp_path)

    def lines():
        for memory in (cautions.printed, profiles.profiled, verdict.files_named):
            memory.clear()
        return capsys.readouterr().err.splitlines()

    lines()
    yield lines
    assert lines() == []


def saved(kind):
    Path("f.csv").write_text(FILES[kind])
    return "f.csv"


def by_pandas(kind, options=""):
    separator = ";" if ";" in FILES[kind] else ","
    return eval(f"pd.read_csv('f.csv', sep={separator!r}, {options})")


def by_duckdb(options="", columns="x", rest=""):
    source = f"read_csv('f.csv', {options})" if options else "'f.csv'"
    return [value for (value,) in duckdb.sql(f"SELECT {columns} FROM {source} {rest}").fetchall()]


def cure_in(line):
    return re.search(r"[Pp]ass (\w+=.*?)(?:, (?:then|judge|and|or) .*| or '.*| to pd.to_datetime)?\.$", line)[1]


@pytest.mark.parametrize(
    ("kind", "options", "right"),
    [
        ("codes", "", ["EMEA", "NA", "APAC"]),
        ("codes", "dtype=str,", ["EMEA", "NA", "APAC"]),
        ("zeros", "", ["02134", "2134"]),
        ("zeros", "engine='pyarrow',", ["02134", "2134"]),
        ("zeros", "usecols=[1], nrows=1,", ["02134"]),
        ("zeros", "header=0, names=['a', 'x'],", ["02134", "2134"]),
        ("points", "", [1250, 980, 12400]),
        ("points", "dtype={'x': float},", [1250, 980, 12400]),
        ("commas", "", [1250.5, 980.25]),
        ("decimal commas", "engine='python',", [12.5, 9.25]),
        ("signs", "", ["$1,250.50", "$9.00"]),
        ("words", "", ["9", "pending", "10"]),
        ("day first", "parse_dates=['x'],", [*map(pd.Timestamp, MARCH)]),
        ("either order", "parse_dates=['x'],", [*map(pd.Timestamp, MARCH[:2])]),
        ("total", "", [1, 2]),
        ("header again", "", [1, 2]),
        ("note", "", [1, 2]),
        ("titles", "", [1, 2]),
        ("open quote", "engine='python', on_bad_lines='skip',", [1, 2, 3]),
        ("commas and a word", "", ["1,000", "-", "9"]),
    ],
)
def test_pandas_gets_one_line_whose_cure_is_right(said, kind, options, right):
    saved(kind)
    by_pandas(kind, options)
    (line,) = said()
    assert "f.csv" in line and ("'x'" in line or "line" in line)
    assert by_pandas(kind, options + cure_in(line)).x.tolist() == right


@pytest.mark.parametrize(
    ("kind", "right"),
    [
        ("points", [1250, 980, 12400]),
        ("commas", [1250.5, 980.25]),
        ("decimal commas", [12.5, 9.25]),
        ("signs", ["$1,250.50", "$9.00"]),
        ("words", ["9", "pending", "10"]),
        ("NA for a number", [9, None, 10]),
        ("short years", MARCH),
        ("either order", MARCH[:2]),
        ("times", ["01/03/2026 10:00", "28/03/2026 11:00"]),
        ("titles", [1, 2]),
    ],
)
def test_duckdb_gets_one_line_whose_cure_is_right(said, kind, right):
    duckdb.sql(f"FROM '{saved(kind)}'").fetchall()
    (line,) = said()
    assert by_duckdb(cure_in(line)) == right


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind not in ("wide row", "open quote")])
def test_the_catalogues_advice_gets_none(said, kind):
    doubts = profiles.doubts_of_file(saved(kind))
    eval(f"pd.read_csv('f.csv', {', '.join(doubts['pandas_options'])})")
    if kind not in ("total", "bare total", "header again", "note"):  # no option of DuckDB's drops a row
        by_duckdb(", ".join(doubts["duckdb_options"]))
    assert said() == []


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("codes", "na_values=['NA']"),
        ("codes", "na_filter=False"),
        ("codes", "nrows=1"),
        ("zeros", "usecols=['n']"),
        ("zeros", "converters={1: int}"),
        ("zeros", "dtype='Int64'"),
        ("words", "na_values=['pending']"),
        ("NA for a number", ""),
        ("day first", ""),
        ("either order", "parse_dates=['x'], dayfirst=True"),
        ("month first", "parse_dates=['x']"),
        ("new years", "parse_dates=['x']"),
        ("total", "skipfooter=1, engine='python'"),
        ("total", "nrows=2"),
        ("titles", "header=2"),
        ("wide row", "on_bad_lines='skip'"),
    ],
)
def test_a_read_by_pandas_that_is_right_or_chosen_gets_none(said, kind, options):
    saved(kind)
    assert len(by_pandas(kind, options)) and said() == []


@pytest.mark.parametrize(
    ("kind", "columns", "rest", "right"),
    [
        ("words", "sum(TRY_CAST(x AS INT))", "", [19]),
        ("signs", "max(replace(x, '$', '')) > ''", "", [True]),
        ("points", "count(*)", "", [3]),
        ("day first", "x", "", MARCH),
        ("new years", "year(x)", "", [2025, 2026]),
        ("zeros", "x", "", ["02134", "2134"]),
        ("total", "sum(x)", "WHERE shop NOT ILIKE 'total%'", [3]),
        ("header again", "sum(x::INT)", "WHERE shop <> 'shop'", [3]),
    ],
)
def test_a_query_that_is_right_gets_none(said, kind, columns, rest, right):
    saved(kind)
    assert by_duckdb("", columns, rest) == right and said() == []


@pytest.mark.parametrize(
    ("kind", "read", "sign"),
    [
        ("total", "by_duckdb('', 'sum(x)', 'WHERE x > 0')", "a total ('Total')"),
        ("header again", "by_duckdb()", "a second header"),
        ("points", "duckdb.read_csv('f.csv').sum('x').fetchall()", "'x'"),
        ("points", "duckdb.execute('FROM read_csv(?)', ['*.csv']).fetchall()", "'x'"),
        ("decimal commas", "by_pandas(kind, 'thousands=chr(44)')", "wrong marks"),
        ("zeros", "pd.read_table(Path('f.csv'), sep=',', index_col='x')", "'x'"),
        ("total", "list(pd.read_csv('f.csv', chunksize=2))", "a total"),
        ("ids", "pd.read_csv('f.csv')", "'Int64'"),
        ("bare total", "by_duckdb('', 'sum(x)', 'WHERE x > 0')", "a total"),
        ("day first", "pd.read_csv('f.csv', index_col='x', parse_dates=True)", "left as text"),
        ("day first", "pd.read_csv('f.csv').astype({'x': 'datetime64[s]'})", "swapped"),
    ],
)
def test_other_harmful_reads_get_one_line(said, kind, read, sign):
    saved(kind)
    eval(read)
    (line,) = said()
    assert sign in line


def test_a_wide_row_that_usecols_hides_gets_a_cure_that_shows_it(said):
    pd.read_csv(saved("wide row"), usecols=["shop", "x"])
    (line,) = said()
    assert "line 3" in line and by_pandas("wide row", cure_in(line)).loc[1].tolist() == ["Bread", " milk", 2]
    (line,) = said()
    assert "'milk'" in line  # the row has yet to be mended


def test_any_source_is_checked_and_read_as_it_would_be(said):
    text = FILES["zeros"]
    Path("f.csv.gz").write_bytes(gzip.compress(text.encode()))
    with zipfile.ZipFile("f.zip", "w") as archive:
        archive.writestr("f.csv", text)
    (titled := io.BytesIO(f"title\n{text}".encode())).readline()
    with open(saved("zeros")) as file, zipfile.ZipFile("f.zip") as archive, archive.open("f.csv") as member:
        for source in ("f.csv.gz", "f.zip", file, member, titled, io.StringIO(text)):
            assert pd.read_csv(source).x.tolist() == [2134, 2134]
            assert len(said()) == 1, source


@pytest.mark.parametrize("kind", ["day first", "either order"])
def test_a_later_conversion_of_dates_is_checked(said, kind):
    days = pd.read_csv(saved(kind)).x
    for column in (days, days.rename("day")):
        pd.to_datetime(column, errors="coerce")
        (line,) = said()
    assert eval(f"pd.to_datetime(days, {cure_in(line)})").dt.date.tolist() == MARCH[: len(days)]
    pd.to_datetime(days, dayfirst=True)
    pd.to_datetime(pd.read_csv(saved("month first")).x)


def test_a_caution_quotes_nothing_from_an_archive_whose_name_suggests_secrets(said):
    pd.DataFrame({"shop": ["A", "B", "C"], "x": ["0071", "0072", "0073"]}).to_csv("passwords.zip", index=False)
    pd.read_csv("passwords.zip")
    assert "007" not in "".join(said())


@pytest.fixture
def small_limits(monkeypatch):
    """Shrink the limits, so that an excerpt has 5 kB and a script checks 20 kB of larger files in full."""
    excerpts = profiles.from_describe("excerpts")
    monkeypatch.setattr(excerpts, "MOST_BYTES", 5000)
    monkeypatch.setattr(excerpts, "MOST_WHOLE_BYTES", 20_000)
    monkeypatch.setattr(excerpts, "sizes_read_whole", [])


def test_a_large_file_with_no_profile_is_checked_whole_until_the_scripts_limit(said, small_limits):
    for name in ("first.csv", "second.csv"):
        Path(name).write_text("region,paid\n" + "APAC,1\nEMEA,1\n" * 800 + "NA,70\n" + "LATAM,1\n" * 50)
        pd.read_csv(name)
    (line,) = said()
    assert line.startswith("Caution: in first.csv, 'region'")


def test_a_huge_file_with_no_profile_is_judged_by_its_start_and_end(said, small_limits):
    Path("f.csv").write_text("shop,x,zip\n" + "A,1,007\nB,1,100\n" * 2000 + "Total,4000,\n")
    pd.read_csv("f.csv")
    zeros, total = said()
    assert "'zip'" in zeros and "a total near the end" in total and "skiprows" not in total


def test_a_series_gets_a_few_lines_and_a_few_profiles(said, monkeypatch):
    monkeypatch.setattr(profiles, "MOST_IN_A_FOLDER", 6)
    before = profiles.found_in_file.cache_info().misses
    for number in range(8):
        Path(f"{number}.csv").write_text(FILES["zeros"])
        pd.read_csv(f"{number}.csv")
    assert profiles.found_in_file.cache_info().misses == before + 8 and profiles.doubts_of_file("7.csv") is None
    assert ["Further files" in line for line in said()] == [False, False, False, True]


def test_a_fault_in_the_check_is_reported_and_fails_no_read(said, monkeypatch):
    monkeypatch.setattr(profiles, "doubts_of_file", lambda path: 1 / 0)
    saved("total")
    assert by_pandas("total").x.tolist() == by_duckdb() == [1, 2, 3]
    (line,) = said()
    assert "ZeroDivisionError" in line
