"""`fetchone()`, and the rows that it leaves."""

import duckdb
import pyarrow
import pytest
from _analyst_kit.duckdb import rows
from hypothesis import given
from hypothesis import strategies as st

from tests.kit.inside import seeded


def test_a_relation_gives_each_row_in_turn():
    relation = duckdb.sql("FROM range(2)")
    assert [relation.fetchone() for _ in range(4)] == [(0,), (1,), None, None]
    assert duckdb.sql("FROM range(0)").fetchone() is None


@pytest.mark.parametrize(
    "work",
    [
        lambda: duckdb.sql("SELECT 1").fetchall(),
        lambda: duckdb.sql("SELECT 1; CREATE OR REPLACE TABLE t (n INT)"),
        lambda: duckdb.sql("SELECT 1").create_view("one"),
        lambda: duckdb.create_function("same", lambda n: n, ["INT"], "INT"),
    ],
)
def test_other_work_runs_and_the_rest_is_still_there(work):
    assert duckdb.execute("FROM range(3)").fetchone() == (0,)
    work()
    assert (duckdb.fetchone(), duckdb.fetchall(), duckdb.description()[0][0]) == ((1,), [(2,)], "range")


@seeded
@given(st.sampled_from([0, 1, 5, 5000]), st.lists(st.sampled_from(["one", "all", "query", "again", 0, 2, 3000])))
def test_fetches_give_what_they_do_with_no_query_between_them(count, steps):
    def fetched(with_queries):
        db = duckdb.cursor().execute("FROM range(?)", [count])
        for step in steps:
            if step == "again":
                db.execute("FROM range(?)", [count])
            elif step != "query":
                yield db.fetchone() if step == "one" else db.fetchall() if step == "all" else db.fetchmany(step)
            elif with_queries:
                assert db.sql("SELECT 7").fetchone() == (7,)

    assert list(fetched(with_queries=True)) == list(fetched(with_queries=False))


@pytest.mark.parametrize("fetch", ["df", "fetchnumpy", "fetch_df_chunk"])
def test_rows_that_were_put_aside_are_never_left_out_of_a_frame(fetch):
    duckdb.execute("FROM range(3)")
    duckdb.sql("SELECT 1").fetchall()
    with pytest.raises(duckdb.InvalidInputException, match="Another query"):
        getattr(duckdb, fetch)()
    with pytest.raises(duckdb.InvalidInputException, match="Another query"), pytest.warns(UserWarning, match="copy"):
        duckdb.to_arrow_table()
    assert duckdb.fetchall() == [(0,), (1,), (2,)]


def test_too_many_rows_to_put_aside_give_duckdbs_error_and_none_is_lost(monkeypatch):
    monkeypatch.setattr(rows, "MOST_CELLS", 10)
    db = duckdb.cursor().execute("FROM range(5000)")
    with pytest.raises(duckdb.ResourceInUseException):
        db.sql("SELECT 1").fetchall()
    assert db.fetchmany(20) + db.fetchall() == [(n,) for n in range(5000)]


def test_queries_see_the_callers_variables_and_keep_their_results():
    local = pyarrow.table({"x": [1, 2]})  # noqa: F841
    duckdb.execute("select sum(x) from local")
    assert duckdb.fetchall() == duckdb.sql("select sum(x) from local").fetchall() == [(3,)]
    assert duckdb.connect().description is None
