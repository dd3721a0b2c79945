"""A separator at the end of each row but the header."""

import gzip
import io
import os
from contextlib import redirect_stderr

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
    {"keep_default_na": False},
]
ROWS = st.lists(st.tuples(st.sampled_from("A07"), st.integers(0, 9), st.sampled_from(["x", ""])), min_size=1)


@settings(seeded, max_examples=50)
@given(ROWS, st.sampled_from(",;\t"), st.sampled_from(["c", "python"]), st.sampled_from(OPTIONS))
def test_it_reads_as_the_same_table_without_them(rows, separator, engine, options):
    def read(ending):
        text = "shop,paid,note\n" + "".join(f"{shop},{paid},{note}{ending}\n" for shop, paid, note in rows)
        source = io.StringIO(text.replace(",", separator))
        with redirect_stderr(io.StringIO()) as said:  # a letter among digits gets a caution of its own
            table = pd.read_csv(source, sep=separator, **{"engine": engine, **options})
        assert "shifted" not in said.getvalue()
        return table

    assert_frame_equal(read(","), read(""))


def test_from_any_source_and_with_no_caution(tmp_path, capsys):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(ENDS.encode()))
    (titled := io.BytesIO(f"title\n{ENDS}".encode())).readline()
    with pd.read_csv(io.StringIO(ENDS), chunksize=1) as chunks:
        tables = [pd.read_csv(path), pd.read_csv(titled), pd.concat(chunks), pd.read_table(str(path), sep=",")]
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


def test_what_cannot_be_corrected_gets_a_caution(capsys):
    reading, writing = os.pipe()
    os.write(writing, ENDS.encode())
    os.close(writing)
    with open(reading) as pipe:
        pd.read_csv(pipe)
    pd.read_csv(io.StringIO(ENDS), index_col=0, engine="python")
    assert capsys.readouterr().err.count("index_col=False") == 2


@pytest.mark.parametrize("names", [('"r"', '"s"'), ('"1"', '"2"'), ("1", "2")])
@pytest.mark.parametrize("options", [{}, {"engine": "python"}, {"index_col": 0}])
def test_rs_empty_last_column_is_not_taken_for_a_separator(capsys, names, options):
    table = pd.read_csv(io.StringIO('"paid","note"\n{},5,\n{},7,\n'.format(*names)), **options)
    assert list(table.paid) == [5, 7] and table.note.isna().all()
    assert capsys.readouterr().err.count("index_col=False") == 1


def test_quoted_fields_that_repeat_are_no_row_names(capsys):
    assert list(pd.read_csv(io.StringIO('"shop","paid"\n"A",1,\n"A",2,\n')).paid) == [1, 2]
    assert capsys.readouterr().err == ""


def test_a_fault_in_rows_that_the_script_never_reads_fails_nothing(capsys):
    with pd.read_csv(io.StringIO('a,b\nr,1,\ns,2,\nt,3,\nu,"4'), iterator=True) as chunks:
        assert len(chunks.get_chunk(1)) == 1
    assert "index_col=False" in capsys.readouterr().err


@pytest.mark.parametrize("index_col", [None, 0])
def test_a_header_of_two_rows_fails_nothing(capsys, index_col):
    table = pd.read_csv(io.StringIO("shop,paid\nname,EUR\nA,1,\nA,2,\n"), header=[0, 1], index_col=index_col)
    assert list(table.index) == ["A", "A"] and "shifted the columns" in capsys.readouterr().err


def test_a_header_of_two_rows_gets_a_cure_that_pandas_accepts(capsys):
    text = "shop,paid\nname,EUR\nA,1,\nA,2,\n"
    pd.read_csv(io.StringIO(text), header=[0, 1])
    cure = capsys.readouterr().err.partition("pass ")[2].removesuffix(".\n")
    assert eval(f"pd.read_csv(io.StringIO(text), {cure})").paid.tolist() == [1, 2]
