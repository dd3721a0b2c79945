"""An agent's script that uses each library of the brief, as trimmed for the image."""

import os
import warnings
from pathlib import Path

import duckdb
import matplotlib.pyplot as plt
import numpy.testing
import openpyxl
import pandas as pd
import pyarrow.parquet
import pypdf
import scipy.stats
import seaborn
import statsmodels.formula.api
import xlsxwriter

warnings.simplefilter("error", UserWarning)  # a missing glyph is one
out = Path(os.environ["OUT"])
sales = pd.read_csv("sales.csv")
total = sales.revenue.sum()

assert duckdb.sql("select sum(revenue) from 'sales.csv'").fetchone() == (total,)
sales.to_parquet(out / "sales.parquet")
pd.testing.assert_frame_equal(pyarrow.parquet.read_table(out / "sales.parquet").to_pandas(), sales)

mean = statsmodels.formula.api.ols("revenue ~ 1", sales).fit().params.iloc[0]
numpy.testing.assert_allclose(mean, scipy.stats.tmean(sales.revenue))

assert "700.5" in sales.to_markdown()  # tabulate
sales.style.to_html(out / "sales.html")  # jinja2
assert pd.read_html(out / "sales.html", flavor="lxml")[0].revenue.sum() == total

with xlsxwriter.Workbook(out / "budget.xlsx") as workbook:
    sheet = workbook.add_worksheet("Forecast")
    sheet.write_row("A1", ["branch", "amount"])
    sheet.write("A2", "Harbourside")
    sheet.write_formula("B2", "=4000+107", workbook.add_format({"num_format": "#,##0"}), 4107)
    workbook.add_worksheet("Assumptions").write("A1", "Prices stay as they are.")
assert pd.read_excel(out / "budget.xlsx", engine="calamine").amount.sum() == 4107
openpyxl.load_workbook(out / "budget.xlsx").save(out / "copy.xlsx")

seaborn.barplot(x=["销售额", "うりあげ", "매출"], y=[3, 1, 2]).set_title("Takings 4107")
plt.savefig(out / "cjk.png")
plt.savefig(out / "cjk.pdf")
assert "Takings 4107" in pypdf.PdfReader(out / "cjk.pdf").pages[0].extract_text()

print("all work")
