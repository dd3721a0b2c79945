"""A view that misreads its files gets a caution, wherever it was made."""

import inspect
from pathlib import Path

import duckdb
import pytest
from _analyst_kit import cautions
from _analyst_kit.duckdb.saved import known_views

LATE = "paid\n" + "1\n" * 22_600 + "0.25\n"
TOWNS = "town,paid\n" + "Delft,1\n" * 50 + "'s-Hertogenbosch,1\n" + "Delft,1\n" * 50 + "Forli',1\n"
ELSEWHERE = """
    CREATE VIEW takings AS FROM 'late.csv';
    CREATE VIEW "All Takings" (amount) AS FROM takings;
    CREATE MACRO paid_over(n) AS TABLE FROM read_csv('late.csv', header = true) WHERE paid > n;
    CREATE VIEW towns AS FROM 'towns.csv';
    CREATE VIEW sound AS FROM 'sound.csv';
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("late.csv").write_text(LATE)
    Path("towns.csv").write_text(TOWNS)
    Path("sound.csv").write_text(LATE.replace("0.25", "2"))
    cautions.printed.clear()
    yield
    known_views.clear()


@pytest.fixture
def saved():
    with duckdb.connect("saved.duckdb") as db:
        inspect.unwrap(duckdb.DuckDBPyConnection.execute)(db, ELSEWHERE)  # as without the kit
    return "saved.duckdb"


@pytest.mark.parametrize(
    ("source", "named"),
    [("takings", "'paid'"), ('main."All Takings"', "'paid'"), ("paid_over(0)", "'paid'"), ("towns", "apostrophe")],
)
@pytest.mark.extended
def test_a_view_that_was_made_elsewhere(saved, capsys, source, named):
    with duckdb.connect(saved, read_only=True) as db:
        assert db.execute("SELECT sum(paid) FROM sound").df().iloc[0, 0] == 22_602
        assert capsys.readouterr().err == ""
        assert db.execute(f"SELECT count(*) FROM {source}").df().iloc[0, 0] > 0
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line and "Query the files directly" in line


def test_in_an_attached_database_and_as_a_relation(saved, capsys):
    with duckdb.connect() as db:
        db.execute(f"ATTACH '{saved}' AS other; SELECT sum(paid) FROM other.takings")
        assert "'paid'" in capsys.readouterr().err
        cautions.printed.clear()
        db.view("other.takings").sum("paid").fetchall()
        assert "'paid'" in capsys.readouterr().err
        cautions.printed.clear()
        db.execute("CREATE TABLE takings AS FROM 'late.csv'; FROM takings")
        assert capsys.readouterr().err == ""


MAKERS = {
    "view": lambda db: db.execute("CREATE OR REPLACE VIEW days AS FROM 'day*.csv'"),
    "temporary": lambda db: db.sql("CREATE OR REPLACE TEMP VIEW days (paid) AS FROM read_csv('day*.csv')"),
    "relation": lambda db: db.sql("FROM 'day*.csv'").create_view("days"),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_view_over_a_glob_that_grows(capsys, maker):
    def total_and_cautions():
        cautions.printed.clear()
        return db.sql("SELECT sum(paid) FROM days").fetchall()[0][0], capsys.readouterr().err.count("'paid'")

    Path("day1.csv").write_text("paid\n1\n")
    with duckdb.connect() as db:
        MAKERS[maker](db)
        Path("day2.csv").write_text("paid\n2\n")
        assert total_and_cautions() == (3, 0)
        Path("day3.csv").write_text(LATE)
        assert total_and_cautions()[1] == 1
        MAKERS[maker](db)
        assert total_and_cautions() == (22_603.25, 0)


@pytest.mark.parametrize("by_relation", [False, True])
def test_types_that_the_kit_chose_for_a_view_are_checked_again(capsys, by_relation):
    Path("day1.jsonl").write_text('{"paid": 1, "fee": 1}\n' * 22_600 + '{"paid": 0.25, "fee": 1}\n')
    with duckdb.connect() as db:
        if by_relation:
            db.sql("FROM 'day*.jsonl'").create_view("days")
        else:
            db.sql("CREATE VIEW days AS FROM 'day*.jsonl'")
        assert db.sql("SELECT sum(paid) FROM days").fetchall() == [(22_600.25,)]
        assert capsys.readouterr().err == ""
        Path("day2.jsonl").write_text('{"paid": 1, "fee": 1}\n' * 22_600 + '{"paid": 1, "fee": 0.25}\n')
        db.sql("SELECT sum(fee) FROM days").fetchall()
    (line,) = capsys.readouterr().err.splitlines()
    assert "'fee'" in line and "'paid'" not in line


def test_a_column_or_a_file_with_a_views_name_is_left_alone(saved, capsys):
    with duckdb.connect(saved) as db:
        query = "SELECT 1 IS DISTINCT FROM a.b.c.d.takings FROM (SELECT {'c': {'d': {'takings': 2}}} AS b) a"
        assert db.execute(query).fetchall() == [(True,)]
        Path("takings.csv").write_text("paid\n1\n")
        assert db.execute("FROM 'takings.csv', takings.csv t").fetchall() == [(1, 1)]
    assert capsys.readouterr().err == ""
