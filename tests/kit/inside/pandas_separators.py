"""A separator at the end of each row but the header."""

import gzip
import io
import os

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from tests.kit.inside import seeded

ENDS = "shop,paid\nA,1,\nB,2,\n"
OPTIONS = [
    {},
    {"usecols": ["paid"]},
    {"usecols": lambda name: name != "note"},
    {"index_col": "shop", "engine": "c"},
    {"index_col": 0, "engine": "c"},
    {"header": 0, "names": ["a", "b", "c"], "engine": "c"},
    {"dtype": {"paid": float}, "nrows": 1},
    {"converters": {"shop": str.lower}},
]
ROWS = st.lists(st.tuples(st.sampled_from("A07"), st.integers(0, 9), st.sampled_from(["x", ""])), min_size=1)


@settings(seeded, max_examples=50)
@given(ROWS, st.sampled_from(",;\t"), st.sampled_from(["c", "python"]), st.sampled_from(OPTIONS))
def test_it_reads_as_the_same_table_without_them(rows, separator, engine, options):
    def read(ending):
        text = "shop,paid,note\n" + "".join(f"{shop},{paid},{note}{ending}\n" for shop, paid, note in rows)
        source = io.StringIO(text.replace(",", separator))
        return pd.read_csv(source, sep=separator, **{"engine": engine, **options})

    assert_frame_equal(read(","), read(""))


def test_from_any_source_and_with_no_caution(tmp_path, capsys):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(ENDS.encode()))
    (titled := io.BytesIO(f"title\n{ENDS}".encode())).readline()
    with pd.read_csv(io.StringIO(ENDS), chunksize=1) as chunks:
        tables = [pd.read_csv(path), pd.read_csv(titled), pd.concat(chunks), pd.read_table(str(path), sep=",")]
    with pytest.warns(pd.errors.ParserWarning):  # pandas' own, of more than one
        tables.append(pd.read_csv(io.StringIO(ENDS.replace(",\n", ",,\r\n"))))
    assert [table.to_dict("list") for table in tables] == [{"shop": ["A", "B"], "paid": [1, 2]}] * 5
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("rows", ['"r",1,2\n', '"r",1,NA\n', '"r",1,\n' * 10_001 + '"r",1,2\n'], ids=len)
def test_rs_row_names_are_still_an_index(rows, capsys):
    table = pd.read_csv(io.StringIO(f'"a","b"\n{rows}'))
    assert set(table.index) == {"r"} and set(table.a) == {1}
    assert bool(capsys.readouterr().err) == (",\n" in rows)


@pytest.mark.parametrize("rows", ["A,1,\nB,2,late\n", "A,1,early\nB,2\n"])
@pytest.mark.parametrize("engine", ["c", "python"])
def test_a_surplus_field_that_only_some_rows_fill_gets_a_caution(capsys, rows, engine):
    assert list(pd.read_csv(io.StringIO(f"shop,paid\n{rows}"), engine=engine).index) == ["A", "B"]
    assert capsys.readouterr().err.count("index_col=False") == 1


def test_what_cannot_be_mended_gets_a_caution(capsys):
    reading, writing = os.pipe()
    os.write(writing, ENDS.encode())
    os.close(writing)
    with open(reading) as pipe:
        pd.read_csv(pipe)
    pd.read_csv(io.StringIO(ENDS), index_col=0, engine="python")
    assert capsys.readouterr().err.count("index_col=False") == 2
