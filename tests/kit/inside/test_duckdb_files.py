"""A figure from CSV or JSON is of the whole file, however the file is named."""

import csv
import gzip
import io
import json
import os
import subprocess
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest
from _analyst_kit import cautions
from _analyst_kit.duckdb import files as kit_files
from _analyst_kit.duckdb.sql import Script
from hypothesis import given
from hypothesis import strategies as st

from tests.kit.inside import seeded

SAMPLE = 22_600  # more rows than DuckDB looks at
LATE = SAMPLE + 0.25
LONG_ID = 2**63 - 25
TOWNS = "town,paid\n" + "Delft,1\n" * 50 + "'s-Hertogenbosch,1\n" + "Delft,1\n" * 50 + "Forli',1\n" + "Delft,1\n" * 50
FILES = {
    "late.csv": "id,paid\n" + f"{LONG_ID},1\n" * SAMPLE + "2,0.25\n",
    "late.jsonl": '{"paid": 1}\n' * SAMPLE + '{"paid": 0.25}\n',
    "late.json": json.dumps([{"paid": 1}] * SAMPLE + [{"paid": 0.25}]),
    "towns.csv": TOWNS,
    "it's é.TSV": TOWNS.replace(",", "\t"),
    "plain.csv": "town,paid\nDelft,1\n",
    **{f"months/{month:02}.csv": f"paid\n{1 if month < 12 else 0.25}\n" for month in range(1, 13)},
    **{f"days/{day:02}.json": f'{{"paid": {1 if day < 40 else 0.25}}}' for day in range(1, 41)},
}


@pytest.fixture(scope="session", autouse=True)
def files(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("files"))
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("late.csv.gz").write_bytes(gzip.compress(FILES["late.csv"].encode()))


@pytest.fixture
def db(shared):
    with shared.cursor() as cursor:
        yield cursor


@pytest.fixture(scope="session")
def shared():
    with duckdb.connect() as connection:
        yield connection


def written(name, text):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize(
    ("source", "total"),
    [
        ("'late.csv'", LATE),
        ("late.csv", LATE),
        ("'late.csv.gz' AS mine", LATE),
        ("'late.jsonl'", LATE),
        ("read_json_auto('late.json')", LATE),
        ("read_ndjson('late.jsonl', filename = true)", LATE),
        ("READ_CSV_AUTO ( 'late' || '.csv' /* ) */, header := true, all_varchar => false -- ,\n)", LATE),
        ("read_csv('late.csv', types = {'ID': 'VARCHAR'})", LATE),
        ("read_csv('late.csv', dtypes = ['VARCHAR'])", LATE),
        ("read_csv(['plain.csv', 'late.csv'], union_by_name = true)", LATE + 1),
        ("'months/*.csv'", 11.25),
        ("read_csv('months/*.csv', sample_size = -1)", 11.25),
        ("'days/*.json'", 39.25),
        ('"towns.csv" WHERE towns.paid > 0', 152),
        ("'it''s é.TSV'", 152),
        ("(SELECT 'é', 'towns.csv') a, t: 'towns.csv'", 152),
        ("read_csv('late.csv', auto_detect = 1, all_varchar = 0)", LATE),
        ("query_table('late.csv')", LATE),
        ("query_table(['towns.csv', 'late.jsonl'], true)", LATE + 152),
        ("query('FROM ' || $$'late.csv'$$)", LATE),
        ("range(1) JOIN 'towns.csv' ON true", 152),
        ("(TABLE 'towns.csv')", 152),
        ("(SELECT count AS paid FROM (SUMMARIZE 'towns.csv') LIMIT 1)", 152),
        ("(SELECT \"1\" AS paid FROM (PIVOT 'towns.csv' ON paid))", 152),
        ("read_csv(['plain.csv', 'towns.csv'], columns = {'town': 'TEXT', 'paid': 'INT'})", 153),
    ],
)
def test_however_sql_names_it(db, source, total):
    query = f"SELECT sum(paid) FROM {source}"
    assert db.execute(query).fetchall() == db.sql(query).fetchall() == [(total,)]


WAYS = {
    "parameter": lambda db, file: db.execute("SELECT ?, sum(paid) FROM read_csv(?)", [0, file]).fetchone()[1:],
    "query_table": lambda db, file: db.execute("SELECT sum(paid) FROM query_table(?)", [file]).fetchone(),
    "named": lambda db, file: db.sql("FROM read_csv($f)", params={"f": [file]}).sum("paid").fetchone(),
    "module": lambda db, file: duckdb.execute(query=f"SELECT sum(paid) FROM '{file}'").fetchone(),
    "statement": lambda db, file: db.execute(*db.extract_statements(f"SELECT sum(paid) FROM '{file}'")).fetchone(),
    "read_csv": lambda db, file: duckdb.read_csv(Path(file)).sum("paid").fetchone(),
    "list": lambda db, file: db.from_csv_auto([file]).sum("paid").fetchone(),
    "table": lambda db, file: db.table(file).filter("paid > 0").sum("paid").fetchone(),
    "function": lambda db, file: db.table_function("read_csv", [file]).sum("paid").fetchone(),
    "view": lambda db, file: db.table(file).create_view("v") and db.sql("SELECT sum(paid) FROM v").fetchone(),
}
SCRIPTS = {
    "copy": "CREATE TEMP TABLE t AS FROM {0} LIMIT 0; COPY t FROM {0}",
    "copy with options": "CREATE TEMP TABLE t AS FROM {0} LIMIT 0; COPY t FROM {0} (FORMAT csv, HEADER)",
    "copy out": "COPY (FROM {0}) TO 'out.csv'; CREATE TEMP TABLE t AS FROM 'out.csv'",
    "variable": "SET VARIABLE f = {0}; CREATE TEMP TABLE t AS FROM read_csv(getvariable('f'))",
    "macro": "CREATE TEMP MACRO m(f) AS TABLE FROM read_csv(f); CREATE TEMP TABLE t AS FROM m({0})",
}
TOTALS = pytest.mark.parametrize(("file", "total"), [("late.csv", LATE), ("towns.csv", 152)])


@TOTALS
@pytest.mark.parametrize("way", WAYS)
def test_however_python_names_it(db, way, file, total):
    assert WAYS[way](db, file) == (total,)


@TOTALS
@pytest.mark.parametrize("script", SCRIPTS)
def test_however_a_script_loads_it(db, script, file, total):
    db.execute(SCRIPTS[script].format(repr(file)))
    assert db.execute("SELECT sum(paid) FROM t").fetchall() == [(total,)]


def test_a_file_that_is_found_by_the_search_path(db, monkeypatch):
    monkeypatch.setattr(Script, "has_search_path", False)
    written("months/far.txt", FILES["late.csv"])
    query = "SELECT sum(paid) FROM read_csv(['plain.csv', 'far.txt'], union_by_name = true)"
    with duckdb.connect(config={"file_search_path": "months"}) as configured:
        assert configured.execute(query).fetchall() == [(LATE + 1,)]
    db.execute("SET file_search_path = 'months'")
    assert db.execute(query).fetchall() == [(LATE + 1,)]


def test_a_table_whose_name_is_not_known_yet_gets_a_caution(db, capsys):
    db.execute("CREATE TEMP TABLE t AS SELECT 7; FROM query_table('t'), query_table(t), query('FROM t')")
    assert capsys.readouterr().err == ""
    assert db.sql("CREATE TEMP MACRO m(name) AS TABLE FROM query_table(name); FROM m(t)").fetchall() == [(7,)]
    assert capsys.readouterr().err.count("read_csv()") == 1


def test_many_files_through_one_statement_and_json_as_a_relation(db):
    db.execute("CREATE TEMP TABLE t (paid DOUBLE)")
    db.executemany("INSERT INTO t SELECT paid FROM read_csv(?)", [["late.csv"], ["towns.csv"]])
    assert db.sql("SELECT sum(paid) FROM t").fetchone() == (LATE + 152,)
    assert db.read_json("late.jsonl").sum("paid").fetchone() == (LATE,)


@pytest.mark.parametrize(
    ("early", "late", "options", "value"),
    [
        ("1", "1e-3", "", 0.001),
        ("1", '"1,5"', ", decimal_separator = ','", 1.5),
        (LONG_ID, "0.5", "", Decimal("0.5")),
        ("2026-01-01", "2026-01-01 10:30:00", "", datetime(2026, 1, 1, 10, 30)),
        ("", "10", "", 10),
        ("", "0.25", "", 0.25),
        ("", "007", "", "007"),
        ("", "09", "", 9),
        ("", "1.5", ", decimal_separator = ','", "1.5"),
        ("10", "09", "", 9),
        ("10", "00", "", 0),
        ("10", "09.5", "", 9.5),
        ('"1,000"', '"1,000.25"', ", thousands = ','", 1000.25),
        ('"1,000.5"', '"1,000.25"', ", thousands = ','", 1000.25),
        ("1", "0.25", ", header = true,", 0.25),
        ("1", "0.25", ", (types = {'v': 'INT'})", 0),
        ("'9'", "'10'", "", 10),
        ("'9'", "'0.25'", "", 0.25),
        ("'a'", "'it''s'", "", "it's"),
        ("1", "007", ", types = {'v': 'INT'}", 7),
        ("1", "0", "", 0),
        ("1", "0.5", "", 0.5),
        ("a", '"b,c"', "", "b,c"),
        ("a", '"b" c', "", '"b" c'),
    ],
)
def test_a_late_field_keeps_its_value(db, early, late, options, value):
    name = written("field.csv", "k,v\n" + f"1,{early}\n" * SAMPLE + f"2,{late}\n")
    ((found,),) = db.execute(f"SELECT v FROM read_csv('{name}'{options}) WHERE k = 2").fetchall()
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(("early", "value", "cured"), [("1", "007", 7), ("1.5", 7.0, "007")])
def test_a_late_code_stays_text_unless_it_is_among_decimals(db, capsys, early, value, cured):
    name = written("code.csv", "k,v\n" + f"1,{early}\n" * SAMPLE + "2,007\n")
    assert db.execute(f"SELECT v FROM '{name}' WHERE k = 2").fetchall() == [(value,)]
    (line,) = capsys.readouterr().err.splitlines()
    cautions.printed.clear()
    cure = line.rpartition(" pass ")[2].rstrip(".")
    assert db.execute(f"SELECT v FROM read_csv('{name}', {cure}) WHERE k = 2").fetchall() == [(cured,)]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("early", "junk"), [("1", "007x"), ("25/03/26", "01/04/26 10:00"), ("2026-03-25", "to: do")])
def test_a_late_field_that_the_script_ignores_changes_no_type(db, capsys, early, junk):
    query = "SELECT DISTINCT v FROM read_csv('{}', ignore_errors = true)"
    clean = written("clean.csv", f"k,v\n1,{early}\n")
    name = written("junk.csv", "k,v\n" + f"1,{early}\n" * SAMPLE + f"2,{junk}\n")
    assert db.execute(query.format(name)).fetchall() == db.execute(query.format(clean)).fetchall()
    assert ("dateformat" in capsys.readouterr().err) == (early == "25/03/26")  # DuckDB puts the year first


@pytest.mark.parametrize("options", ["", ", header = TRUE, sep = ','", ", auto_detect = true, filename = true"])
def test_findings_that_went_through_json_spare_the_scan(db, monkeypatch, options):
    kept = json.dumps(kit_files.inspect_file(db, "csv", "late.csv"))
    monkeypatch.setattr(kit_files, "remembered", {kit_files.key_of("csv", ["late.csv"], {}): json.loads(kept)})
    monkeypatch.delattr(kit_files, "inspect_files")
    assert db.execute(f"SELECT sum(paid) FROM read_csv('late.csv'{options})").fetchall() == [(LATE,)]


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ({"n": 1}, {"n": 0.25, "new": 5}),
        ({"a": {"n": 1}, "sim": 10**20 + 1}, {"a": {"n": 0.25, "new": 5}, "sim": 10**20 + 1}),
        ({"n": None, "never": None}, {"n": 0.25, "never": None}),
        ({"a": {"n": None}}, {"a": {"n": True}}),
    ],
)
def test_a_key_that_is_first_filled_late_keeps_its_value(db, early, late):
    name = written("keys.jsonl", f"{json.dumps(early)}\n" * SAMPLE + json.dumps(late))
    assert db.execute(f"SELECT t FROM '{name}' t OFFSET {SAMPLE}").fetchall() == [(late,)]


def test_json_keeps_long_ids_and_nested_decimals_beside_dates_in_any_spelling(db):
    def order(price, day):
        return json.dumps({"sim": 10**19 * 9 + 1, "day": day, "a b": {"id": LONG_ID, "lines": [{"price": price}]}})

    name = written("nested.jsonl", f"{order(1, '2026-01-25')}\n" * SAMPLE + order(0.25, "2026-01-25"))
    query = """SELECT sum("a b".lines[1].price), max("a b".id), max(day)::text, max(sim) FROM '{}'"""
    assert db.execute(query.format(name)).fetchall() == [(LATE, LONG_ID, "2026-01-25", 10**19 * 9 + 1)]
    name = written("spelled.jsonl", '{"d": "25-01-2026", "n": 1}\n' * SAMPLE + '{"n": 0.25}')
    assert db.execute(f"SELECT sum(n), max(d)::text FROM '{name}'").fetchall() == [(LATE, "2026-01-25")]
    name = written("floats.json", '[{"mass": 5.97e24, "sim": 89440000000000000001}]')
    assert db.execute(f"FROM '{name}'").fetchall() == [(5.97e24, 89440000000000000001)]


@pytest.mark.parametrize(
    ("source", "total"),
    [
        ("read_csv('late.csv', types = {'paid': 'BIGINT'})", SAMPLE),
        ("read_csv('late.csv', sample_size = 100)", SAMPLE),
        ("read_json('late.jsonl', columns = {'paid': 'INT'})", SAMPLE),
        ("read_csv('towns.csv', quote = '''')", 101),
    ],
)
def test_a_scripts_own_options_win(db, source, total):
    assert db.execute(f"SELECT sum(paid) FROM {source}").fetchall() == [(total,)]


def test_numbers_in_rows_that_an_apostrophe_hid_stay_numbers(db):
    name = written("hidden.csv", "town,paid\nDelft,10\nDelft,9\n's-Hertogenbosch,09\nForli',9\n")
    assert db.execute(f"SELECT count(*), max(paid) FROM '{name}'").fetchall() == [(4, 10)]


def test_a_file_that_is_quoted_with_apostrophes_still_reads(db):
    name = written("quoted.csv", "name,paid\n'Smith, J',1\n'Jones, K',2\n")
    assert db.execute(f"FROM '{name}'").fetchall() == [("Smith, J", 1), ("Jones, K", 2)]


@pytest.mark.parametrize(
    "query",
    [
        "FROM 'plain.csv'",
        "FROM read_csv('missing.csv')",
        "FROM read_csv('late.csv', no_such_option = 1)",
        "FROM read_csv('late.csv'",
        "SELECT 'late.csv', 'read_csv(x)' IS DISTINCT FROM 'late.csv', trim('x' FROM 'late.csv') -- FROM 'late.csv'",
        "COPY (SELECT 1) TO 'late.csv'",
        'DROP TABLE "late.csv"',
        "COPY t FROM getvariable('f')",
        'WITH "late.csv" AS (SELECT 1) FROM "late.csv"',
        "copy",
        "FROM query_table('plain.csv'), query('SELECT 1'), query(), query_table([])",
    ],
)
def test_other_text_reaches_duckdb_as_it_is(db, query):
    assert Script(db, query, None).rewrite() == query


def test_a_file_that_the_same_call_overwrites_is_not_judged_by_its_old_rows(db):
    name = written("again.csv", "id,paid\n" + "1,1\n" * SAMPLE + "2,09\n")
    overwrite = f"COPY (FROM read_csv('late.csv', all_varchar = true)) TO '{name}'"
    assert db.execute(f"{overwrite}; SELECT sum(paid) FROM '{name}'").fetchone() == (LATE,)


def test_a_table_of_the_same_name_and_a_transaction_are_left_alone(db):
    name = written("ragged.csv", "a,b\n" + "1,2\n" * SAMPLE + "1,2,3\n")
    db.execute('BEGIN; CREATE TEMP TABLE "late.csv" AS SELECT 7')
    assert db.execute(f"DESCRIBE '{name}'").fetchone()[0] == "a"
    db.execute("CREATE SCHEMA towns; CREATE TABLE towns.csv AS SELECT 8")
    assert db.execute("FROM 'late.csv', towns.csv").fetchall() == [(7, 8)]
    with pytest.raises(duckdb.InvalidInputException, match="Expected Number of Columns"):
        db.execute(f"SELECT sum(a) FROM '{name}'").fetchall()


def test_a_file_is_looked_at_again_once_it_has_changed(db):
    for last in (1, 0.25):
        name = written("changing.csv", "n\n" + "1\n" * SAMPLE + f"{last}\n")
        assert db.execute(f"SELECT sum(n) FROM '{name}'").fetchall() == [(SAMPLE + last,)]


def test_a_saved_view_is_right_after_its_file_was_replaced():
    name = written("viewed.csv", "paid\n1\n")
    duckdb.connect("saved.duckdb").execute(f"CREATE OR REPLACE VIEW v AS FROM '{name}'").close()
    written(name, FILES["late.csv"])
    with duckdb.connect("saved.duckdb") as saved:
        assert saved.execute("SELECT sum(paid) FROM v").fetchall() == [(LATE,)]


@pytest.mark.parametrize("rows", ["10\n" * SAMPLE + "09\n9\n", "'9'\n'10'\n"], ids=len)
def test_a_saved_view_keeps_numbers_that_a_full_scan_would_make_text_of(tmp_path, rows):
    name = written("hours.csv", f"hour\n{rows}")
    with duckdb.connect(tmp_path / "a.duckdb") as saved:
        assert saved.execute(f"CREATE VIEW hours AS FROM '{name}'; SELECT max(hour) FROM hours").fetchall() == [(10,)]


def test_a_late_time_zone_counts(db):
    db.execute("SET TimeZone = 'UTC'")
    name = written("zones.csv", "t\n" + "2026-01-01 10:00:00\n" * SAMPLE + "2026-01-01 10:00:00-05:00\n")
    assert db.execute(f"SELECT epoch(max(t)) - epoch(min(t)) FROM '{name}'").fetchall() == [(5 * 3600,)]


def test_a_pipe_is_read_once(db):
    with subprocess.Popen(["cat", "plain.csv"], stdout=subprocess.PIPE) as cat:
        assert db.execute(f"FROM read_csv('/dev/fd/{cat.stdout.fileno()}')").fetchall() == [("Delft", 1)]


NUMBERS = st.integers(-(2**53) + 1, 2**53 - 1) | st.integers(-999, 999).map(lambda n: n / 8 + 1 / 16)
WORDS = st.sampled_from(["Delft", "'s-Hertogenbosch", "Forli'", "a, b", 'say "x"', "é"])
ROWS = st.tuples(WORDS, NUMBERS | st.none(), NUMBERS)


@seeded
@given(st.sampled_from(["csv", "json"]), st.sampled_from([1, SAMPLE]), st.lists(ROWS, min_size=1, max_size=4))
@pytest.mark.extended
def test_it_reads_what_duckdbs_slow_exact_reading_does(shared, kind, padding, rows):
    def line(row):
        if kind == "json":
            return json.dumps(dict(zip("tab", row, strict=True))) + "\n"
        csv.writer(text := io.StringIO(), lineterminator="\n").writerow(row)
        return text.getvalue()

    header, exact = ("t,a,b\n", """, quote = '"'""") if kind == "csv" else ("", "")
    name = written(f"any.{kind}", header + line(("x", 1, 2)) * padding + "".join(map(line, rows)))
    ours = shared.execute(f"FROM '{name}' OFFSET {padding}").fetchall()
    theirs = shared.execute(f"FROM read_{kind}('{name}', sample_size = -1{exact}) OFFSET {padding}").fetchall()
    assert repr(ours) == repr(theirs) and ours == rows
