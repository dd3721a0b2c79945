"""`from analyst_database import query` in the agent's commands, on the real engine and a real PostgreSQL."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest

import translator
from tests.support.lab import eventually, put
from tests.support.offline_model import bash, script
from tests.support.postgres import PASSWORD, SLEEPING

WEEKLY = """\"""Takings by store.\"""
import os
from analyst_database import query

takings = query("select store_id, sum(paid) as paid from takings group by 1 order by 1")
takings.plot.bar(x="store_id").figure.savefig(os.environ["OUT"] + "/weekly.png")
print((takings.paid * 1.2).sum())
"""
SLOW = "query('select pg_sleep(60)')"


def python(code, flags=""):
    return bash(f"python3 {flags} - <<'END'\nfrom analyst_database import query\n{code}\nEND")


def test_a_saved_report_runs_on_todays_rows(lab, postgres, sandbox_or_none):
    postgres.ask("drop table if exists takings; create table takings as select 'S1' store_id, 100.0 paid")
    postgres.ask("grant select on takings to reader")
    put(lab.workspace / "reports/weekly.py", WEEKLY)
    server = lab.start(ANALYST_SANDBOX=sandbox_or_none, ANALYST_DATABASE_URL=postgres.url(), ANALYST_WARM_ENGINES=0)
    first = server.chat(script(bash("python3 reports/weekly.py")))
    postgres.ask("insert into takings values ('S2', 50)")
    second = server.chat(script(bash("python3 -I reports/weekly.py"), bash("env")))
    postgres.ask("drop table takings")
    assert [each.results[0].splitlines()[-1] for each in (first, second)] == ["120.0", "180.0"]
    assert second.ending["files"] == [f"out/{second.session_id}/weekly.png"] and PASSWORD not in second.results[1]


@pytest.mark.usefixtures("any_sandbox")
@pytest.mark.extended
def test_the_idioms_that_the_model_is_told_work_after_a_yes(start, lab, postgres):
    description = translator.ENGINE["query_tool"]["description"]
    importing, call = re.findall(r"`((?:from|query).*?)`", description)
    sales = "with sales as (select date '2026-03-01' as day union select '2026-01-01') select"
    code = f"{importing}\nstart = '2026-02-01'\nprint({call.replace('select', sales.replace(chr(39), '$$'))}.day[0])"
    server = start(ANALYST_DATABASE_URL=postgres.url(), ANALYST_SANDBOX="auto")
    asked = server.chat(script(bash(f"python3 - <<'END'\n{code}\nEND")), mode="approve")
    assert server.yes(asked).story().results == ["2026-03-01 00:00:00"]
    assert "analyst_database" in json.dumps(lab.last_model_request()["tools"])


def test_with_no_database_nothing_is_started_or_told(server, shared_lab):
    story = server.chat(script(python("query('select 1')")))
    assert "ANALYST_DATABASE_URL" in story.results[0] and server.database_helpers() == []
    request = shared_lab.last_model_request()
    assert "analyst_database" not in json.dumps([request["system"], request["tools"]])


@pytest.mark.extended
def test_a_query_ends_with_its_turn_and_with_its_server(lab, postgres, sandbox_or_none):
    server = lab.start(ANALYST_SANDBOX=sandbox_or_none, ANALYST_DATABASE_URL=postgres.url(), ANALYST_WARM_ENGINES=0)
    for end in (server.stop_turn, lambda _: server.stop(signal.SIGKILL)):
        turn = server.ask(script(python(SLOW)))
        session_id = turn.until("session_start")["session_id"]
        eventually(lambda: postgres.ask(SLEEPING) == "1")
        (helper,) = server.database_helpers()
        end(session_id)
        eventually(lambda: postgres.ask(SLEEPING) == "0")
        turn.hang_up()
    eventually(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.extended
@pytest.mark.usefixtures("any_sandbox")
@pytest.mark.parametrize("fault", ["database_helper_failed", "database_unreachable"])
def test_a_fault_in_mid_query_is_logged_and_the_next_command_works(start, lab, postgres, fault):
    deep = lab.root / ("deep" * 30)  # too long a path for a socket
    deep.mkdir()
    server = start(ANALYST_DATABASE_URL=postgres.url(), ANALYST_SANDBOX="auto", TMPDIR=deep)
    turn = server.ask(script(python(SLOW)))
    eventually(lambda: postgres.ask(SLEEPING) == "1")
    if fault == "database_unreachable":
        postgres.stop()
        postgres.start()
    else:
        server.database_helpers()[0].kill()
    assert "QueryError" in turn.story().results[0] and len(eventually(lambda: server.logged(fault))) == 1
    assert server.chat(script(python("print(query('select 42 as n').n[0])"))).results == ["42"]


@pytest.mark.extended
@pytest.mark.usefixtures("any_sandbox")
def test_scripts_query_again_once_a_cleaner_has_removed_the_socket(start, postgres):
    server = start(ANALYST_DATABASE_URL=postgres.url(), ANALYST_SANDBOX="auto")
    path = Path(server.chat(script(bash("echo $ANALYST_DATABASE_SOCKET"))).results[0])
    path.unlink()
    eventually(path.exists, 10)
    assert server.chat(script(python("print(query('select 42 as n').n[0])"))).results == ["42"]
