"""An analyst's everyday work, with the real tools."""

import random

import pytest
from pypdf import PdfWriter

from tests.support.offline_model import bash, script, tool


def python(code, **arguments):
    return tool("Bash", command=f"python3 - <<'END'\n{code}\nEND", **arguments)


def test_the_libraries_work_behind_a_wall(server, folder):
    code = f"""import duckdb, pandas, pypdf
table = pandas.DataFrame(dict(a=[1, 2, 4]))
table.to_parquet("{folder}/t.parquet"), table.to_excel("{folder}/t.xlsx"), table.to_markdown()
print(duckdb.sql("select sum(a) from '{folder}/t.parquet'").fetchall()[0][0], table.a.corr(table.a, method="spearman"))
print(pandas.read_excel("{folder}/t.xlsx", engine="calamine").a.sum())"""
    assert server.chat(script(python(code))).results == ["7 1.0\n7"]


def test_a_pdf_of_20_mb_can_be_read(lab, start):
    scan = PdfWriter()
    scan.add_blank_page(200, 200)
    scan.add_attachment("scan", random.Random(0).randbytes(19_900_000))
    scan.write(lab.workspace / "scan.pdf")
    story = start().chat(script(tool("Read", file_path="scan.pdf")))
    assert story.outcome == "complete" and not story.of("tool_result")[0]["is_error"]


def test_a_traceback_after_a_long_table_reaches_the_model_and_the_client(server, shared_lab):
    (result,) = server.chat(script(python("print('row\\n' * 30_000); 1 / 0"))).of("tool_result")
    assert result["tail"].endswith("ZeroDivisionError: division by zero")
    assert "ZeroDivisionError" in str(shared_lab.model_requests()[-1]["messages"][-1])


def test_a_timed_out_scripts_prints_are_kept(server):
    story = server.chat(script(python("import time; print('so far', 6 * 7); time.sleep(60)", timeout=3000)))
    assert "so far 42" in story.results[0]


def test_a_cd_lasts_one_command(server, shared_lab, folder):
    steps = bash(f"mkdir {folder}/a; cd {folder}/a"), tool("Write", file_path=f"{folder}/b", content="x"), bash("pwd")
    assert server.chat(script(*steps)).results[2] == str(shared_lab.workspace) and (folder / "b").exists()


@pytest.mark.parametrize("named", [True, False])
def test_the_operators_chart_style_applies(lab, start, named):
    (style := lab.root / "style" if named else lab.home / ".config/matplotlib").mkdir(parents=True)
    (style / "matplotlibrc").write_text("lines.linewidth: 7\n")
    server = start(MPLCONFIGDIR=style if named else None, ANALYST_SANDBOX="auto")
    assert server.chat(script(python("import matplotlib as m; print(m.rcParams['lines.linewidth'])"))).results == [
        "7.0"
    ]
