"""What the model sees of a printed table."""

import duckdb
import pandas as pd
import pytest


@pytest.mark.parametrize("printed", [str, lambda table: str(duckdb.from_df(table)), lambda t: repr(duckdb.from_df(t))])
def test_an_ordinary_table_is_whole_and_a_large_one_is_cut(printed):
    table = pd.DataFrame({f"a_long_column_name_{n}": range(1000, 1100) for n in range(50)})
    table["note"] = "word " * 59 + "end"
    text = printed(table)
    assert all(name in text for name in table) and text.count(table.note[0]) == 100
    assert len(text.splitlines()) < 110
    assert len(printed(pd.concat([table.iloc[:, :14]] * 200)).splitlines()) < 30


def test_duckdbs_show_has_the_same_defaults_and_takes_a_scripts_own(capsys):
    rows = duckdb.sql("select 'cell', repeat('x', 200) from range(60)")
    rows.show()
    assert capsys.readouterr().out.count("x" * 200) == 60
    rows.show(max_rows=4, max_width=80)
    cut = capsys.readouterr().out
    assert "4 shown" in cut and max(map(len, cut.splitlines())) <= 80
