"""Each `term` of the brief is run here, so that the brief cannot go stale."""

import re

import pytest

from tests.kit.shell import KIT, Shell
from tests.support.lab import put

BRIEF = (KIT / "brief.txt").read_text()
START = """import contextlib, io, sqlite3, warnings
from pathlib import Path
import duckdb, matplotlib.pyplot as plt, pandas as pd, pyarrow.parquet, pypdf, scipy.stats, seaborn
import statsmodels.formula.api as models, xlsxwriter
warnings.simplefilter("error")
warnings.simplefilter("ignore", pd.errors.ChainedAssignmentError)
"""
DATA = """df = pd.DataFrame({"k": ["a", "a", "b", "b"], "x": [1, 2, 3, None], "y": [3, 5, 7, 9]})
s = pd.Series([5, 6], ["a", "b"])
days = pd.Series(1, pd.date_range("2026-01-01", periods=40))
f, q = "t.xlsx", "select 7"
"""
WORKS = {
    "pandas": "assert df.y.sum() == 24",
    "duckdb": "assert duckdb.sql('select sum(y) from df').fetchall() == [(24,)]",
    "pyarrow": "df.to_parquet('t.parquet'); assert pyarrow.parquet.read_table('t.parquet').num_rows == 4",
    "scipy": "assert round(scipy.stats.linregress([1, 2, 3], [3, 5, 7]).slope) == 2",
    "statsmodels": "assert round(models.ols('y ~ x', df).fit().params['x']) == 2",
    "matplotlib": "assert len(plt.bar(['a', 'b'], [1, 2])) == 2",
    "seaborn": "assert seaborn.barplot(df, x='k', y='y', ax=plt.figure().gca()).patches[1].get_height() == 8",
    "openpyxl": "df.to_excel('o.xlsx', engine='openpyxl'); assert Path('o.xlsx').read_bytes().startswith(b'PK')",
    "pypdf": "plt.title('sum'); plt.savefig('p.pdf'); assert 'sum' in pypdf.PdfReader('p.pdf').pages[0].extract_text()",
    "lxml": "assert pd.read_html(io.StringIO(df.to_html()), flavor='lxml')[0].y.sum() == 24",
    "jinja2": "assert '<table' in df.style.to_html()",
    "tabulate": "assert '|' in df.to_markdown()",
    "pd.read_excel(f, engine='calamine')": "df.to_excel(f); assert pd.read_excel(f, engine='calamine').y.sum() == 24",
    "pd.read_sql(q, sqlite3.connect(f))": (
        "with contextlib.closing(sqlite3.connect('t.db')) as db: assert pd.read_sql(q, db).iat[0, 0] == 7"
    ),
    "xlsxwriter": "df.to_excel(f, engine='xlsxwriter'); assert pd.read_excel(f, engine='calamine').y.sum() == 24",
    "pd.ExcelWriter(f, engine='xlsxwriter')": (
        "with pd.ExcelWriter(f, engine='xlsxwriter') as w: w.book.add_worksheet().write_formula(0, 0, '=7', None, 7)"
        "\nassert pd.read_excel(f, engine='calamine', header=None).iat[0, 0] == 7"
    ),
    "write_formula(cell, formula, fmt, value)": (
        "with xlsxwriter.Workbook(f) as book: book.add_worksheet().write_formula('A1', '=3+4', book.add_format(), 7)\n"
        "assert pd.read_excel(f, engine='calamine', header=None).iat[0, 0] == 7"
    ),
    "savefig": "plt.savefig('t.png'); assert Path('t.png').read_bytes()[1:4] == b'PNG'",
    "resample('ME')": "assert [days.resample(f).sum().iloc[0] for f in ('ME', 'QE', 'YE', 'h')] == [31, 40, 40, 1]",
    "to_period('M')": "assert str(days.index.to_period('M')[0]) == '2026-01'",
    "dt.day_of_week": "assert days.index.to_series().dt.day_of_week.iloc[0] == 3",
    "day_of_year": "assert days.index.to_series().dt.day_of_year.iloc[-1] == 40",
    "days_in_month": "assert days.index.to_series().dt.days_in_month.iloc[-1] == 28",
    "s.iloc[0]": "assert s.iloc[0] == 5",
    "df.map": "assert df.map(str).y[0] == '3'",
    "ffill()": "assert df.ffill().x[3] == 3",
    "df['x'] = df['x'].fillna(0)": "df['x'] = df['x'].fillna(0); assert df.x[3] == 0",
    "inplace=True": "df['x'].fillna(0, inplace=True); assert df.x.hasnans",
    "dtype == 'str'": "assert df.k.dtype == 'str' and df.k.dtype != object",
    "groupby().apply": "assert df.groupby('k').apply(lambda group: 'k' not in group).all()",
    "plt.get_cmap": "assert plt.get_cmap('viridis').N == 256",
    "boxplot(tick_labels=)": "assert plt.figure().gca().boxplot([[1, 2]], tick_labels=['a'])['boxes']",
}
FAILS = {
    "resample('M')": ("days.resample('M')", "ValueError"),
    "dayofweek": ("days.index.to_series().dt.dayofweek", "Pandas4Warning"),
    "weekday": ("days.index.to_series().dt.weekday", "Pandas4Warning"),
    "s[0]": ("s[0]", "KeyError"),
    "applymap": ("df.applymap(str)", "AttributeError"),
    "fillna(method=)": ("df.fillna(method='ffill')", "TypeError"),
    "plt.cm.get_cmap": ("plt.cm.get_cmap('viridis')", "AttributeError"),
    "boxplot(labels=)": ("plt.boxplot([[1, 2]], labels=['a'])", "TypeError"),
}
# Each command, and a part of what it prints.
COMMANDS = {
    "describe FILE...": ("describe a.csv b.csv", "till_number"),
    "python3 - <<'END'": ("python3 - <<'END'\nprint(6 * 7)\nEND", "42"),
    "$TMPDIR": ('echo draft > "$TMPDIR/a"; cat "$TMPDIR/a"', "draft"),
}
RUN_ON_THE_ENGINE = {"Write", "Edit", "$OUT", "os.environ['OUT']"}  # in tests/live


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """All in one Python, since its imports take seconds."""
    snippets = WORKS | {term: code for term, (code, _) in FAILS.items()}
    code = f"""{START}
for term, code in {snippets}.items():
    exec({DATA!r})
    try: exec(code); print(term, "works", sep="\\t")
    except Exception as error: print(term, repr(error), sep="\\t")"""
    said = Shell(tmp_path_factory.mktemp("brief")).python(code)
    return dict(line.split("\t") for line in said.splitlines())


def test_the_brief_is_short_and_names_just_what_is_run():
    assert len(BRIEF) <= 3000
    assert set(re.findall("`(.+?)`", BRIEF)) == {*WORKS, *FAILS, *COMMANDS, *RUN_ON_THE_ENGINE}


@pytest.mark.extended
def test_what_it_advises_works_and_what_it_warns_of_fails(outcomes):
    assert {term: outcomes[term] for term in WORKS} == dict.fromkeys(WORKS, "works")
    assert {term: outcomes[term].partition("(")[0] for term in FAILS} == {term: FAILS[term][1] for term in FAILS}


@pytest.mark.parametrize("term", COMMANDS)
def test_its_commands_do_what_it_says(shell, term):
    command, expected = COMMANDS[term]
    put(shell.workspace / "a.csv", "shop,units\n1,2\n")
    put(shell.workspace / "b.csv", "till_number,units\n1,2\n")
    assert expected in shell.output(command)
