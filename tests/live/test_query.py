"""The Query tool, on the real engine and a real PostgreSQL."""

import json
import os
import signal

import psutil
import pytest

from tests.support.lab import eventually, put
from tests.support.offline_model import bash, script, tool
from tests.support.postgres import ADMIN, PASSWORD, SLEEPING

JOIN = """python3 - <<'END'
import os, pandas
paid = pandas.read_parquet(os.environ["OUT"] + "/paid.parquet").merge(pandas.read_csv("stores.csv"))
print(paid.set_index("name").paid["Millpond"], paid.paid.sum())
END"""


def query(sql, **more):
    return tool("mcp__database__Query", sql=sql, **more)


def told(lab):
    return json.dumps(lab.last_model_request()["messages"])


@pytest.mark.extended
def test_rows_are_saved_and_joined_to_a_file_and_nobody_has_the_password(lab, postgres, sandbox):
    if sandbox == "landlock":  # a file that no setting names would rightly be readable
        put(lab.root / "url", postgres.url() + "\n")
    given = {"bubblewrap": {"ANALYST_DATABASE_URL": postgres.url()}, "landlock": {"ANALYST_DATABASE_URL_FILE": "url"}}
    server = lab.start(ANALYST_SANDBOX=sandbox, ANALYST_READABLE=lab.root, ANALYST_WARM_ENGINES=1, **given[sandbox])
    eventually(lambda: server.health()["idle"])
    saving = query("select store_id, sum(paid) as paid from tills group by 1", save_as="paid")
    look = bash(f"env; cat {lab.root}/url /proc/*/environ /proc/*/cmdline 2>&1 | grep -ao '[/]/reader:.*@'")
    story = server.chat(script(saving, bash(JOIN), look, query("select nope")))
    own = f"out/{story.session_id}/paid.parquet"
    expected = postgres.ask("select sum(paid) filter (where store_id = 'S3'), sum(paid) from tills").replace("|", " ")
    assert story.results[0].endswith(own) and story.ending["files"] == [own] and story.results[1] == expected
    assert story.of("tool_result")[3]["is_error"] and 'column "nope" does not exist' in story.results[3]
    assert [each.of("tool_use_start")[0]["tool_name"] for each in (story, server.history(story.session_id))] == [
        "Query"
    ] * 2
    assert "One row for each till line" in told(lab) and "monthly_pay" not in told(lab)
    engines = [psutil.Process(pid).environ() for pid in server.engines()]
    stored = [path.read_bytes() for path in lab.home.rglob("*") if path.is_file()]
    assert PASSWORD not in str([engines, stored, told(lab), server.log()]) and not server.logged("unknown_setting")


@pytest.mark.usefixtures("any_sandbox")
@pytest.mark.extended
def test_a_save_that_fails_loses_nothing_and_follows_no_link(lab, postgres):
    server = lab.start(ANALYST_DATABASE_URL=postgres.url(), ANALYST_WARM_ENGINES=0, ANALYST_CATALOGUE="false")
    before = (lab.workspace / "stores.csv").read_bytes()
    plant = bash("cd ${OUT}; ln -s ../../stores.csv link.parquet; mkdir folder.parquet; echo old > kept.parquet")
    names = [
        "../up.parquet",
        f"{lab.workspace}/x.parquet",
        ".hidden",
        "a\0b",
        "link.parquet",
        "folder.parquet",
        "x" * 300,
    ]
    refused = [query("select 1 as n", save_as=name)["tools"][0] for name in names]
    story = server.chat(script(plant, {"tools": refused}, query("select 1 / 0", save_as="kept.parquet")))
    assert [each["is_error"] for each in story.of("tool_result")] == [False] + [True] * 8
    assert all("plain name" in each for each in story.results[1:7]) and "too long" in story.results[7]
    assert ["is still there" in each for each in story.results[1:]] == [False] * 7 + [True]
    own = lab.workspace / "out" / story.session_id
    assert sorted(os.listdir(own)) == ["folder.parquet", "kept.parquet", "link.parquet"]
    assert ((own / "kept.parquet").read_text(), (own / "link.parquet").read_bytes()) == ("old\n", before)
    assert "line_id" not in told(lab)


@pytest.mark.extended
def test_a_query_obeys_the_mode_and_ends_with_its_turn_or_its_server(lab, start, postgres):
    server = start(ANALYST_DATABASE_URL=postgres.url(), patch={"service.QUERIES_AT_ONCE": 1})
    asked = server.chat(script(query("select 41 + 1 as n")), mode="approve")
    assert asked.approval["tool_name"] == server.history(asked.session_id).approval["tool_name"] == "Query"
    assert "42" in server.yes(asked).story().results[0]
    assert "only plans" in server.chat(script(query("select 1")), mode="plan").results[0]

    turns, ids = [], []
    for name in ("slow", "waiting"):
        turns.append(server.ask(script(query("select pg_sleep(60)", save_as=name))))
        ids.append(turns[-1].until("session_start")["session_id"])
        turns[-1].until("tool_use_start")
        eventually(lambda: postgres.ask(SLEEPING) == "1")
    first = postgres.ask("select pid from pg_stat_activity where wait_event = 'PgSleep'")
    (draft,) = eventually(lambda: list(lab.workspace.glob(f"out/{ids[0]}/.upload-*")))
    assert server.stop_turn(ids[0]).json()["code"] == "stopped"
    eventually(lambda: postgres.ask("select pid from pg_stat_activity where wait_event = 'PgSleep'") not in ("", first))
    assert not draft.exists() and postgres.ask(SLEEPING) == "1"
    server.stop(signal.SIGKILL)
    eventually(lambda: postgres.ask(SLEEPING) == "0")
    assert not list(lab.workspace.rglob("*.parquet"))
    for each in turns:
        each.hang_up()


@pytest.mark.extended
def test_a_database_that_is_down_stops_nothing_else_and_a_change_is_told_alone(lab, start, postgres):
    postgres.stop()
    try:
        patch = {"service.SCHEMA_HOLDS_SECONDS": 0, "service.SCHEMA_WAIT_SECONDS": 20}
        server = start(
            ANALYST_WARM_ENGINES=1, ANALYST_CATALOGUE="true", ANALYST_DATABASE_URL=postgres.url(), patch=patch
        )
        story = server.chat(script(query("select 1")))
        assert "it is down" in story.results[0] and server.health()["problem"] is None
        assert len(server.logged("database_unreachable")) == 1
    finally:
        postgres.start()
    assert "42" in server.chat(script(query("select 41 + 1")), session_id=story.session_id).results[0]
    postgres.ask("create table late (new_column int); grant select on late to reader")
    server.chat(script(), session_id=story.session_id)
    postgres.ask("drop table late")
    assert (told(lab).count("line_id bigint"), told(lab).count("new_column")) == (1, 1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (None, "SUPERUSER"),
        (f"mysql://me:{PASSWORD}@127.0.0.1/a", "must begin"),
        (f"postgres://me:{PASSWORD}@[/", "URL"),
    ],
)
@pytest.mark.extended
def test_a_url_that_cannot_be_used_stops_the_start(lab, postgres, url, cause):
    line = lab.refusal_to_start(ANALYST_DATABASE_URL=url or postgres.url(ADMIN), ANALYST_SANDBOX="off")
    assert line.startswith("ANALYST_DATABASE_URL") and cause in line and PASSWORD not in line
