"""The grader of `make eval`, against scripted answers. This says nothing of any model."""

import json
import subprocess
import sys

import httpx
import pytest

from tests.support.offline_model import CALL_COST, bash, tool
from tests.tools.eval_cases import NOTES, cases, database_cases, database_check
from tests.tools.evaluate import ask_with_notes

pytestmark = pytest.mark.extended
EVERYTHING = [*cases(), database_check(), *database_cases()]


def evaluate(lab, server, answers, *flags):
    answers = {case.name: case.right for case in EVERYTHING} | answers
    scripts = {case.question: [tool("StructuredOutput", answer=answers[case.name])] for case in EVERYTHING}
    scripts |= {case.question: [{"status": 400}] for case in cases() if answers.get(case.name) == "fail"}
    lab.model.call("POST", "/scripts", scripts)
    command = [sys.executable, "-m", "tests.tools.evaluate", f"--host=127.0.0.1:{server.port}", *flags]
    done = subprocess.run(command, env=lab.environment(), capture_output=True, text=True, timeout=300)
    verdicts = {line[:14].strip(): line[14:23].strip() for line in done.stdout.splitlines()[2:22]}
    assert not list(lab.workspace.glob("eval-*")) and not (lab.workspace / "ANALYST.md").exists()
    return done, verdicts


def test_right_and_wrong_answers_are_told_apart(lab, start):
    server, ranked = start(ANALYST_TOKEN="sesame", ANALYST_MAX_BUDGET_USD=0.1), cases()[6].right
    wrong = {
        "total": cases()[0].right + 0.02,
        "ranking": ranked[::-1],
        "join": None,
        "unanswerable": 0,
        "SQL median": 1,
    }
    right = {"best store": " millpond", "share": round(cases()[5].right, 1)}
    done, verdicts = evaluate(lab, server, wrong | right | {"messy upload": "fail"}, "--token=sesame")
    expected = {case.name: "right" for case in EVERYTHING} | dict.fromkeys(wrong, "wrong")
    expected |= {"messy upload": "failed", "database": "found"}
    assert verdicts == expected and "9 of 14 right" in done.stdout and "[20/20]" in done.stderr
    assert "3 of 4 right from the database" in done.stdout
    assert done.returncode == 1 and "pass mark" in done.stderr
    done, verdicts = evaluate(lab, server, {})
    assert done.returncode == 1 and "401" in done.stderr and not verdicts


def test_the_budget_ends_the_run_and_the_pass_mark_decides(lab, start):
    server = start()
    (lab.workspace / "ANALYST.md").write_bytes(NOTES)  # as a killed run leaves them
    done, verdicts = evaluate(lab, server, {}, f"--budget={3.5 * CALL_COST}", "--pass-mark=3")
    assert done.returncode == 0 and list(verdicts.values())[4:] == ["skipped"] * 16
    assert "highest revenue in March" in str(lab.model_requests()[2]["messages"])  # the follow-up has its context


def test_with_no_sample_database_its_questions_are_skipped(lab, start):
    done, verdicts = evaluate(lab, start(), {"database": None})
    assert done.returncode == 0 and list(verdicts.values())[15:] == ["absent"] + ["skipped"] * 4
    assert "14 of 14 right" in done.stdout and "from the database" not in done.stdout


def ask_about_notes(server, lab, *steps):
    (case,) = (case for case in cases() if case.needs_notes)
    lab.model.call("POST", "/scripts", {case.question: [*steps, tool("StructuredOutput", answer=case.right)]})
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        return ask_with_notes(client, case, "eval-1", 0.1)


def test_the_notes_reach_the_model_and_stay_if_somebody_edits_them(lab, start):
    grade = ask_about_notes(start(), lab, bash("echo Ours. >> ANALYST.md"))
    assert grade.verdict == "right" and "less that of its tools" in json.dumps(lab.model_requests()[0])
    assert (lab.workspace / "ANALYST.md").read_bytes() == NOTES + b"Ours.\n"


def test_a_teams_own_notes_are_left_alone(lab, start):
    server = start()
    for name in ("ANALYST.md", "analyst.MD", "Analyst.md"):
        (own := lab.workspace / name).write_text("Ours.")
        assert ask_about_notes(server, lab)[:2] == ("skipped", "the workspace has its own ANALYST.md")
        assert list(lab.workspace.glob("*.[mM][dD]")) == [own] and own.read_text() == "Ours."
        own.unlink()
