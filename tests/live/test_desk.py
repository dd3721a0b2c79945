"""An analyst's everyday work, with the real tools."""

import random
import shutil
import sqlite3
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from pypdf import PdfWriter

from tests.kit.shell import SLOW_FONTS
from tests.support.lab import put
from tests.support.offline_model import bash, script, tool


def python(code, **arguments):
    return tool("Bash", command=f"python3 - <<'END'\n{code}\nEND", **arguments)


EVERY_LIBRARY = """import io, os, sqlite3, duckdb, jinja2, matplotlib, pandas, pypdf, seaborn
import statsmodels.formula.api as models
out = os.environ["OUT"]
table = pandas.read_sql("select * from t", sqlite3.connect("live.db"))
table.to_parquet(f"{out}/t.parquet"), table.to_markdown(), pandas.read_html(io.StringIO(table.style.to_html()))
for engine in ("openpyxl", "xlsxwriter"):
    table.to_excel(f"{out}/t.xlsx", engine=engine)
seaborn.barplot(table, x="x", y="y").figure.savefig(f"{out}/bars.pdf")
print(duckdb.sql(f"select sum(y) from '{out}/t.parquet'").fetchall()[0][0], end=' ')
print(round(models.ols("y ~ x", table).fit().params["x"]))
print(pandas.read_excel(f"{out}/t.xlsx", engine="calamine").y.sum(), len(pypdf.PdfReader(f"{out}/bars.pdf").pages))
print(pandas.Timestamp("2026-07-01", tz="Europe/Rome").utcoffset(), matplotlib.rcParams["lines.linewidth"])
print(any("/.fonts/" in font.fname for font in matplotlib.font_manager.fontManager.ttflist))"""
# For each program, a command and the words that it must print. Programs that are not installed are skipped.
EVERY_PROGRAM = {
    "tar": ("tar czf a.tgz a.csv && tar xzOf a.tgz", "S1"),
    "zip": ("zip -q a.zip a.csv && unzip -p a.zip", "S1"),
    "xz": ("xz <a.csv | xz -d", "S1"),
    "bzip2": ("bzip2 <a.csv | bzip2 -d", "S1"),
    "awk": ("awk -F, '{print $1}' a.csv | sort", "S1"),
    "file": ("file bars.pdf", "PDF document"),
    "jq": ("jq -n 6*7", "42"),
    "pdftotext": ("pdftotext bars.pdf - && pdftoppm -png -r 9 bars.pdf page", "x"),
    "sqlite3": ("sqlite3 ../../live.db 'select sum(y) from t'", "15"),
}


@pytest.mark.extended
def test_every_library_and_program_works_in_a_sandbox_with_default_settings(lab, sandbox):
    put(lab.home / ".config/matplotlib/matplotlibrc", "lines.linewidth: 7\n")
    (lab.home / ".fonts").mkdir()
    shutil.copy(Path(find_spec("matplotlib").origin).with_name("mpl-data") / "fonts/ttf/cmr10.ttf", lab.home / ".fonts")
    programs = [each for name, each in EVERY_PROGRAM.items() if shutil.which(name, path="/usr/bin")]
    calls = [["Bash", {"command": f"cd ${{OUT}} && cp -p ../../stores.csv a.csv && {line}"}] for line, _ in programs]
    with closing(sqlite3.connect(lab.workspace / "live.db")) as open_elsewhere:
        open_elsewhere.executescript("pragma journal_mode = wal; create table t (x, y)")
        open_elsewhere.executescript("insert into t values (1, 3), (2, 5), (3, 7)")
        server = lab.start(ANALYST_SANDBOX=sandbox, ANALYST_WARM_ENGINES=0)
        story = server.chat(script(python(EVERY_LIBRARY), {"tools": calls}))
    assert story.results[0].removeprefix(SLOW_FONTS) == "15 2\n15 1\n2:00:00 7.0\nTrue"
    assert [said for said, (_, words) in zip(story.results[1:], programs, strict=True) if words not in said] == []
    assert not [each for each in story.of("tool_result") if each["is_error"]]


@pytest.mark.extended
def test_a_pdf_of_20_mb_can_be_read(lab, start):
    scan = PdfWriter()
    scan.add_blank_page(200, 200)
    scan.add_attachment("scan", random.Random(0).randbytes(19_900_000))
    scan.write(lab.workspace / "scan.pdf")
    story = start().chat(script(tool("Read", file_path="scan.pdf")))
    assert story.outcome == "complete" and not story.of("tool_result")[0]["is_error"]
    assert "application/pdf" in str(lab.last_model_request()["messages"][-1])


def test_a_traceback_after_a_long_table_reaches_the_model_and_the_client(server, shared_lab):
    (result,) = server.chat(script(python("print('row\\n' * 30_000); 1 / 0"))).of("tool_result")
    assert result["tail"].endswith("ZeroDivisionError: division by zero")
    assert "ZeroDivisionError" in str(shared_lab.last_model_request()["messages"][-1])


@pytest.mark.extended
def test_a_timed_out_scripts_prints_are_kept(server):
    story = server.chat(script(python("import time; print('so far', 6 * 7); time.sleep(60)", timeout=3000)))
    assert "so far 42" in story.results[0]


def test_a_cd_lasts_one_command(server, shared_lab, folder):
    steps = bash(f"mkdir {folder}/a; cd {folder}/a"), tool("Write", file_path=f"{folder}/b", content="x"), bash("pwd")
    assert server.chat(script(*steps)).results[2] == str(shared_lab.workspace) and (folder / "b").exists()


@pytest.mark.extended
def test_a_chart_style_can_be_named(lab, start, any_sandbox):
    put(lab.root / "style/matplotlibrc", "lines.linewidth: 7\n")
    server = start(MPLCONFIGDIR=lab.root / "style", ANALYST_SANDBOX=any_sandbox)
    story = server.chat(script(python("import matplotlib as m; print(m.rcParams['lines.linewidth'])")))
    assert story.results == ["7.0"]
