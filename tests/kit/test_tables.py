"""What the model sees of a printed table."""

CODE = """import duckdb, pandas
table = pandas.DataFrame({f"a_long_column_name_{n}": range(1000, 1100) for n in range(50)})
table["note"] = "word " * 59 + "end"
large = pandas.concat([table.iloc[:, :14]] * 200)
def shown(of_table, of_large):
    is_whole = all(name in of_table for name in table) and of_table.count(table.note[0]) == 100
    print(is_whole, len(of_table.splitlines()) < 110, len(of_large.splitlines()) < 30)
shown(str(table), str(large))
shown(str(duckdb.from_df(table)), repr(duckdb.connect().sql("from large")))
"""


def test_an_ordinary_table_is_whole_and_a_large_one_is_cut(shell):
    assert shell.python(CODE) == "True True True\nTrue True True"


def test_duckdbs_show_has_the_same_defaults_and_takes_a_scripts_own(shell):
    code = """import duckdb
rows = duckdb.sql("select 'cell', repeat('x', 200) from range(60)")
rows.show()
print("NEXT")
rows.show(max_rows=4, max_width=80)"""
    whole, cut = shell.python(code).split("NEXT")
    assert whole.count("x" * 200) == 60
    assert "4 shown" in cut and max(map(len, cut.splitlines())) <= 80


def test_pandas_writes_a_workbook_with_openpyxl_unless_told_otherwise(shell):
    code = "import pandas as p\nprint(p.ExcelWriter('a.xlsx').engine, p.ExcelWriter('b.xlsx', 'xlsxwriter').engine)"
    assert shell.python(code) == "openpyxl xlsxwriter"
