"""A slow scan of a file is made once in a conversation, and again when the file changes."""

import pytest

ROWS = "region,paid\n" + "EMEA,1\n" * 400_000
SUM = """import duckdb
print(duckdb.sql("SELECT sum(paid) FROM read_csv('*.csv', nullstr='-')").fetchall())"""
WITHOUT_DUCKDBS_SCAN = "import _analyst_kit.duckdb.files as files; del files.inspect_files\n"
READ = "import pandas; pandas.read_csv('a.csv')"
WITHOUT_A_PROFILE = "import _analyst_kit.doubts.profiles as profiles; del profiles.on_the_spot\n"

pytestmark = pytest.mark.extended


def test_a_later_command_skips_duckdbs_scan_until_a_file_changes(shell):
    (shell.workspace / "a.csv").write_text(ROWS)
    (shell.workspace / "b.csv").write_text(ROWS + "EMEA,0.25\n")
    assert shell.python(SUM) == shell.python(WITHOUT_DUCKDBS_SCAN + SUM) == "[(800000.25,)]"
    (shell.workspace / "b.csv").write_text(ROWS)
    assert shell.python(SUM) == "[(800000,)]"


def test_a_later_command_gets_the_caution_with_no_second_profile(shell):
    (shell.workspace / "a.csv").write_text(ROWS + "APAC,1\n" * 400_000 + "NA,70\n")
    first, second = (shell.run("python3 -", stdin=code).stderr for code in (READ, WITHOUT_A_PROFILE + READ))
    assert first.startswith("Caution: in a.csv, 'region'") and second == first


@pytest.mark.parametrize("module", ["json", "hashlib"])
def test_a_workspaces_own_module_does_not_break_a_scan(shell, module):
    (shell.workspace / f"{module}.py").write_text("")
    (shell.workspace / "a.csv").write_text(ROWS + "EMEA,1\n" * 400_000 + "EMEA,0.25\n")
    sums = [shell.run("python3 -", stdin=code).stdout for code in (SUM, WITHOUT_DUCKDBS_SCAN + SUM)]
    assert sums == ["[(800000.25,)]\n"] * 2


def test_a_saved_scan_that_was_cut_short_is_made_again(shell):
    (shell.workspace / "a.csv").write_text(ROWS + "EMEA,1\n" * 400_000 + "EMEA,0.25\n")
    shell.python(SUM)
    saved = list(shell.temp.glob(".scan-*"))
    assert saved
    for path in saved:
        path.write_bytes(path.read_bytes()[:20])
    assert shell.python(SUM) == "[(800000.25,)]"
