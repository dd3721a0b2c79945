"""docs/using.md's recipes, as printed, on a service with default settings and a token."""

import csv
import shutil
import subprocess
import tarfile
import uuid
from pathlib import Path

import pytest

from tests.support.client import Client
from tests.support.lab import put
from tests.support.manual import example, program
from tests.support.offline import PROJECT
from tests.support.offline_model import bash, script
from tests.support.postgres import ADMIN, PASSWORD, READER, programs

pytestmark = pytest.mark.extended

PAGE = "docs/using.md"
WEEKLY = "Make a report again each week"


@pytest.fixture
def database_url():
    return None


@pytest.fixture
def shell(lab, tmp_path, any_sandbox, database_url):
    """Return a function that runs code where the page's functions are saved, as its first section says."""
    program("curl"), program("jq")
    server = lab.start(ANALYST_TOKEN="sesame", ANALYST_WARM_ENGINES=1, ANALYST_DATABASE_URL=database_url)
    shutil.copy(lab.workspace / "sales.csv", tmp_path)
    functions = example(PAGE, "Asking the analyst", "bash").replace("localhost:8000", f"127.0.0.1:{server.port}")
    for folder in (tmp_path, tmp_path / "weekly"):
        put(folder / "analyst.sh", functions + "export ANALYST_TOKEN=sesame\n")
    variables = lab.environment() | {"HOME": str(tmp_path)}
    return lambda *command: subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)


@pytest.fixture
def paste(shell):
    def paste(heading, number=0, then=""):
        return shell("bash", "-ec", "source ./analyst.sh\n" + example(PAGE, heading, "bash", number) + then)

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
    assert "Revenue by store for the last full week" in str(lab.last_model_request()["messages"][0])


def test_a_correction_begins_the_notes_or_joins_them_and_reaches_the_model(paste, lab):
    heading, notes = "Correct a definition for everyone", lab.workspace / "ANALYST.md"
    assert paste(heading) == "" and notes.read_text().split() == example(PAGE, heading, "bash").split("'")[5].split()
    notes.write_text(good := example(PAGE, "What good notes look like", "markdown"))
    paste(heading, then="ask Hello.")
    assert notes.read_text().startswith(good)
    told = str(lab.last_model_request()["messages"])
    assert "starts in February" in told and "excludes store S5" in told


def test_a_result_is_packed_with_its_code_and_a_colleague_goes_on(paste, shell, lab, tmp_path):
    paste("Bring a file, ask, and fetch the results", then="ask 'Chart monthly revenue by store and write a report.'")
    theirs = 'id=$(conversation); rm answer.json; ask "Which store did best in March?" $id; conversation; echo $id'
    answer, their_id, our_id = paste("Hand a result to a colleague", then=theirs).splitlines()
    assert "67,259.95" in answer and their_id == our_id
    with tarfile.open(tmp_path / "result.tar.gz") as packed:
        assert [Path(name).name for name in packed.getnames()] == ["revenue.png", "report.md", "working.txt"]
        assert b"savefig" in packed.extractfile("working.txt").read()


def test_a_refused_question_fails_with_its_reason(shell):
    said = shell("bash", "-c", "source ./analyst.sh; ANALYST_TOKEN=wrong; ask Hello. || echo failed")
    assert "token" in said and said.endswith("failed\n")


class TestWithTheSampleDatabase:
    @pytest.fixture
    def name(self):
        return f"shop_{uuid.uuid4().hex}"

    @pytest.fixture
    def database_url(self, postgres, name):
        login = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGUSER": ADMIN, "PGPASSWORD": PASSWORD}
        load = example("docs/database.md", "With a PostgreSQL of your own").replace("shop", name)
        subprocess.run(["sh", "-ec", load], cwd=PROJECT, env={"PATH": f"{programs()}:/bin"} | login, check=True)
        postgres.ask(f"grant select on all tables in schema public to {READER}", name)
        return postgres.url(READER, name)

    def test_a_chart_is_fetched_and_its_sql_gives_its_figure(self, paste, postgres, name, tmp_path):
        answer, chart = paste("Ask about the database").splitlines()
        assert (tmp_path / chart).read_bytes().startswith(b"\x89PNG")
        sql = paste("Check a figure").split('"""')[1]
        most = postgres.ask(f"select sum(revenue) from ({sql}) q group by name order by 1 desc limit 1", name)
        assert f"{float(most):,.2f}" in answer

    def test_the_database_pages_script_runs(self, shell, lab, postgres, name):
        put(lab.workspace / "example.py", example("docs/database.md", "From a script", "python"))
        client = Client(lab.servers[0].port, {"Authorization": "Bearer sesame"})
        (printed,) = client.chat(script(bash("python3 example.py"))).results
        expected = postgres.ask("select sum(revenue) from sales where date >= '2026-03-01'", name)
        assert float(printed) == pytest.approx(float(expected), abs=0.001)

    def test_a_saved_report_gets_new_rows_by_hand_and_from_cron(self, paste, shell, postgres, name, tmp_path):
        paste("A report on live rows")
        postgres.ask("insert into sales values ('2030-01-06', 'S3', 'P01', 1, 12.50)", name)
        answer, chart = paste("A report on live rows", 1).splitlines()
        assert "**Millpond**" in answer and "12.50" in answer and Path(chart).name == "week-to-2030-01-06.png"
        paste("Hand a result to a colleague")
        assert "sum(revenue)" in (tmp_path / "working.txt").read_text()

        postgres.ask("insert into sales values ('2030-01-13', 'S3', 'P01', 1, 77.25)", name)
        *_schedule, command = example(PAGE, "A report on live rows", "cron").split(" ", 5)
        shell("sh", "-c", command)
        _date, answer, chart = (tmp_path / "weekly/weekly.log").read_text().splitlines()
        assert "77.25" in answer and (tmp_path / "weekly" / chart).read_bytes().startswith(b"\x89PNG")
