"""A guess at a file's layout that loses rows gets a caution, whose advice works."""

import gzip
import re

import duckdb
import pytest
from _analyst_kit import cautions

MILL = "2026-01-01,Mill,1\n"
LOSSES = {
    "a last row with a comma": ("day,shop,paid\n" + MILL * 5 + "2026-01-02,Bread, milk,1\n", 6),
    "a middle row with a comma": ("day,shop,paid\n" + MILL * 5 + "2026-01-02,Bread, milk,1\n" + MILL, 7),
    "a short row": ("day;shop;paid\n2026-01-01;Mill;1\n2026-01-01;Mill\n2026-01-01;Mill;1\n", 3),
    "a column that is added": ("day,paid\n" + "2026-01-01,1\n" * 100 + MILL * 200, 300),
    "a column of text that is added": ("shop,town\nA,B\nC,D,E\nF,G,H\n", 3),
    "one column with a comma": ("name\nSmith\nJones, K\n", 2),
    "a wider second table": ("day,users\n" + "1,10\n" * 28 + "day,new,old\n" + "1,4,6\n" * 28, 57),
    "a row that starts with #": ("id,paid\n" + "1,2\n" * 10 + "#5,3\n", 11),
    "a header of years": ("shop,2024,2025\nA,1,2\nB,3,4\n", 2),
}
SOUND = {
    "titles": "Takings, by shop\n\nday,shop,paid\n" + MILL * 2,
    "a title over text": "Shops\nshop,town\nA,B\nC,D\n",
    "keys and values": "Account,7\nMade,today\nday,shop,paid\n" + MILL * 2,
    "comments": "# made, by hand\nshop,paid\nA,1\n# so far\nB,2\n",
    "no header": "Ann's,1950,2010\nBo,1960,2020\n",
    "a comma in the only name": '"Name, in full"\nO\'Neil\nB\n',
    "a separator at each row's end": "shop,paid\nA,1,\nB,2,\n",
}


@pytest.fixture
def count(capsys):
    def count(source):
        cautions.printed.clear()
        return duckdb.sql(f"SELECT count(*) FROM {source}").fetchall()[0][0], capsys.readouterr().err.splitlines()

    return count


@pytest.mark.parametrize("loss", LOSSES)
def test_one_line_names_the_file_and_a_cure(tmp_path, count, loss):
    text, rows = LOSSES[loss]
    (path := tmp_path / "a.csv").write_text(text)
    _, (line,) = count(f"'{path}'")
    cure = re.search(r"[Pp]ass ((?:\w+=(?:'.?'|\w+)(?:, )?)+)", line)[1]
    assert "a.csv" in line and count(f"read_csv('{path}', {cure})") == (rows, [])


@pytest.mark.parametrize(
    "source",
    ["'b.csv.gz'", "'*.csv'", "read_csv('b.csv', header = true)", "read_csv('b.csv', all_varchar = 1, quote = '\"')"],
)
def test_however_the_file_is_read(tmp_path, monkeypatch, count, source):
    monkeypatch.chdir(tmp_path)
    text, _ = LOSSES["a column that is added"]
    (tmp_path / "a.csv").write_text(MILL)
    (tmp_path / "b.csv").write_text(text)
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(text.encode()))
    _, (line,) = count(source)
    assert "in b.csv" in line and "line 102" in line


@pytest.mark.parametrize("kind", SOUND)
def test_a_guess_that_loses_nothing_gets_none(tmp_path, count, kind):
    (path := tmp_path / "a.csv").write_text(SOUND[kind])
    assert count(f"'{path}'") == (2, [])


def test_a_view_that_is_saved_gets_it_too(tmp_path, capsys):
    (path := tmp_path / "saved.csv").write_text(LOSSES["a last row with a comma"][0])
    with duckdb.connect(tmp_path / "a.duckdb") as db:
        db.execute(f"CREATE VIEW ragged AS FROM '{path}'")
    assert "null_padding=true" in capsys.readouterr().err
