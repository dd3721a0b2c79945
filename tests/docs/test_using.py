"""docs/using.md's recipes, as printed, on a service with default settings and a token."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.manual import example, program

pytestmark = pytest.mark.extended

PAGE = "docs/using.md"
WEEKLY = "Make a report again each week"


@pytest.fixture
def paste(lab, tmp_path, any_wall):
    program("curl"), program("jq")
    server = lab.start(ANALYST_TOKEN="sesame", ANALYST_WARM_ENGINES=1)
    shutil.copy(lab.workspace / "sales.csv", tmp_path)

    def paste(heading, number=0, then=""):
        code = example(PAGE, "Asking the analyst", "bash") + example(PAGE, heading, "bash", number) + then
        command = ["bash", "-ec", code.replace("localhost:8000", f"127.0.0.1:{server.port}")]
        return subprocess.check_output(command, cwd=tmp_path, env=lab.environment(ANALYST_TOKEN="sesame"), text=True)

    return paste


def test_a_chart_is_fetched_and_a_follow_ups_figure_is_checked(paste, tmp_path):
    _, chart, _, answer = paste("Bring a file, ask, and fetch the results").splitlines()
    assert (tmp_path / chart).read_bytes().startswith(b"\x89PNG") and "67,259.95" in answer
    working = paste("Check a figure")
    assert "savefig" in working and "awk" in working and "67259.95 Millpond" in working


def test_a_saved_script_is_known_to_a_new_conversation_and_runs_on_new_data(paste, lab, tmp_path):
    paste(WEEKLY)
    with (tmp_path / "sales.csv").open("a") as sales:
        sales.write("2030-01-06,S3,P01,1,12.50\n2029-12-31,S3,P01,1,1\n2030-01-01,S1,P01,1,2\n2030-01-07,S1,P01,1,99\n")
    *_, report = paste(WEEKLY, 1).splitlines()
    assert Path(report).name == "week-to-2030-01-06.csv"
    assert list(csv.reader((tmp_path / report).read_text().splitlines()))[1] == ["Millpond", "13.5"]
    assert "Revenue by store for the last full week" in str(lab.model_requests()[-1]["messages"][0])


def test_a_correction_begins_the_notes_or_joins_them_and_reaches_the_model(paste, lab):
    heading, notes = "Correct a definition for everyone", lab.workspace / "ANALYST.md"
    assert paste(heading) == "" and notes.read_text().split() == example(PAGE, heading, "bash").split("'")[5].split()
    notes.write_text(good := example(PAGE, "What good notes look like", "markdown"))
    paste(heading, then="ask Hello.")
    assert notes.read_text().startswith(good)
    told = str(lab.model_requests()[-1]["messages"])
    assert "starts in February" in told and "excludes store S5" in told
