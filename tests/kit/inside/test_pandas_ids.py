"""Long ids that a blank has made floats of get a caution, whose advice works."""

import io
import json
import sqlite3
from contextlib import closing

import duckdb
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from _analyst_kit import cautions

ID = 2**53 + 1
TEXT = f"card,paid\n{ID},1\n,2\n"
RECORDS = json.dumps([{"card": ID}, {"card": None}])


@pytest.fixture(autouse=True)
def nothing_said_yet():
    cautions.printed.clear()


def from_csv(text=TEXT, **options):
    return pd.read_csv(io.StringIO(text), **options)


def from_excel(**options):
    pd.DataFrame({"card": [str(ID), None], "paid": 1}).to_excel(file := io.BytesIO())
    return pd.read_excel(file, engine="calamine", **options)


def from_sql(**options):
    with closing(sqlite3.connect(":memory:")) as database:
        return pd.read_sql(f"select {ID} as card union all select null", database, **options)


READERS = {
    "c": from_csv,
    "python": lambda **options: from_csv(engine="python", **options),
    "pyarrow": lambda **options: from_csv(engine="pyarrow", **options),
    "chunks": lambda **options: pd.concat(from_csv(TEXT + f"{ID},1\n,2\n", chunksize=2, **options)),
    "index": lambda **options: from_csv(index_col="card", **options).reset_index(),
    "excel": from_excel,
}


@pytest.mark.parametrize("reader", READERS)
def test_one_line_names_the_column_and_the_advice(reader, capsys):
    READERS[reader]()
    (line,) = capsys.readouterr().err.splitlines()
    assert "'card'" in line and "'Int64'" in line and "paid" not in line
    cautions.printed.clear()
    assert int(READERS[reader](dtype={"card": "Int64"}).card[0]) == ID
    assert capsys.readouterr().err == ""


def test_a_file_that_is_large_enough_to_be_read_in_parallel(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pd.io.parsers.readers, "_PARALLEL_READ_MIN_BYTES", 1)
    (path := tmp_path / "a.csv").write_text("card,paid\n" + f"{ID},1\n" * 50_000 + ",2\n")
    with pd.option_context("mode.max_threads", 2):
        pd.read_csv(path)
    assert "'card'" in capsys.readouterr().err


def test_a_parallel_read_is_checked_even_if_the_file_gets_no_profile(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("_analyst_kit.doubts.profiles.MOST_IN_A_FOLDER", 0)
    test_a_file_that_is_large_enough_to_be_read_in_parallel(tmp_path, monkeypatch, capsys)


def test_a_query_has_its_own_advice(capsys):
    assert from_sql(dtype_backend="numpy_nullable").card[0] == ID and capsys.readouterr().err == ""
    from_sql()
    assert "dtype_backend='numpy_nullable'" in capsys.readouterr().err


def test_json_has_its_own_advice(capsys):
    pd.read_json(io.StringIO(RECORDS))
    assert "dtype=object" in capsys.readouterr().err
    assert pd.DataFrame(json.loads(RECORDS), dtype=object).card[0] == ID
    assert pd.read_json(io.StringIO("[1, null]"), typ="series").size == 2


@pytest.mark.parametrize("values", [(ID, 1), (ID - 2, ""), ("5.97e24", ""), ("inf", ""), ("", ""), (ID, 0.5, "")])
def test_other_numbers_get_none(values, capsys):
    from_csv("card,paid\n" + "".join(f"{value},1\n" for value in values))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("dtype", [float, str, {"card": float}])
def test_a_scripts_own_type_gets_none(dtype, capsys):
    from_csv(dtype=dtype)
    assert capsys.readouterr().err == ""


def test_parquet_has_its_own_advice_and_its_floats_get_none(tmp_path, capsys):
    table = pyarrow.table({"card": [ID, None], "mass": [1e18, None]})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert pd.read_parquet(path, dtype_backend="numpy_nullable").card[0] == ID
    assert table.to_pandas(types_mapper=pd.ArrowDtype).card[0] == ID
    assert capsys.readouterr().err == ""
    for read in (lambda: pd.read_parquet(path), table.to_pandas):
        cautions.printed.clear()
        read()
        (line,) = capsys.readouterr().err.splitlines()
        assert "'card'" in line and "numpy_nullable" in line and "mass" not in line


FROM_DUCKDB = {
    "relation": lambda query: duckdb.sql(query).df(),
    "connection": lambda query: duckdb.cursor().execute(query).fetchdf(),
    "module": lambda query: duckdb.execute(query) and duckdb.df(),
    "numpy": lambda query: duckdb.sql(query).fetchnumpy(),
}


@pytest.mark.parametrize("way", FROM_DUCKDB)
@pytest.mark.parametrize("kind", ["HUGEINT", "DECIMAL(20, 0)"])
def test_duckdbs_wide_integers_have_their_own_advice(way, kind, capsys):
    query = f"SELECT 7::{kind} AS few, 1e18::DOUBLE AS mass, unnest([{ID}, NULL])::{kind}"
    assert FROM_DUCKDB[way](f"{query}::VARCHAR AS card")["card"][0] == str(ID)
    assert capsys.readouterr().err == ""
    FROM_DUCKDB[way](f"{query} AS card")
    (line,) = capsys.readouterr().err.splitlines()
    assert "'card'" in line and "VARCHAR" in line
