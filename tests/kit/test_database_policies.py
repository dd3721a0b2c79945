"""What a result says of the rows that row-level security hides, on a real PostgreSQL server."""

import os
import re

import pytest
from database.request import Request

from tests.support.postgres import READER, WRITER

TABLES = f"""
create table plain (team text); insert into plain values ('a'), ('b');
create table shut as table plain;
create table own as table plain; create policy p on own using (team = 'a');
create table open as table plain; create policy p on open for select using (true);
create policy q on open as restrictive for delete using (false);
create table others as table plain; create policy p on others to {WRITER} using (true);
create table narrowed as table plain; create policy p on narrowed using (true);
create policy q on narrowed as restrictive using (team = 'a');
create table mine as table plain; alter table mine owner to {READER};
create table forced as table plain; alter table forced owner to {READER}; alter table forced force row level security;
create table readers as table plain; create policy p on readers to {READER} using (true);
create table parted (team text) partition by list (team); create table part partition of parted default;
select format('alter table %s enable row level security', name)
from unnest('{{shut,own,open,others,narrowed,mine,forced,readers,part}}'::text[]) name \\gexec
create view as_owner as table own;
create view as_invoker with (security_invoker = on) as table own;
create view as_writer as table readers; alter view as_writer owner to {WRITER};
create function invoked() returns bigint language plpgsql as 'begin return (select count(*) from own); end';
create function defined() returns bigint language plpgsql security definer as 'begin return invoked(); end';
grant select on all tables in schema public to {READER}, {WRITER};
"""


@pytest.fixture(scope="module")
def url(postgres):
    name = postgres.create_database()
    postgres.ask(TABLES, name)
    return postgres.url(database=name)


def filtered_in(reply):
    assert "problem" not in reply, reply
    return "".join(re.findall("row-level security .* rows of (.*), or none", reply["text"]))


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ("select count(*) from shut", "shut"),
        ("table own union all table open union all table shut", "own, shut"),
        ("table others", "others"),
        ("table narrowed", "narrowed"),
        ("table forced", "forced"),
        ("table as_invoker", "own"),
        ("table as_writer", "readers"),
        ("select invoked()", "own"),
        ("table open union all table as_owner union all table own", "own"),
        ("table as_owner union all table as_invoker", "own"),
        ("table plain", ""),
        ("table open", ""),
        ("table readers", ""),
        ("table mine", ""),
        ("table parted", ""),
        ("table as_owner", ""),
        ("table as_owner union all table open", ""),
        ("select defined()", ""),
    ],
)
def test_a_caution_names_just_the_tables_that_were_filtered(url, sql, names):
    assert filtered_in(Request(b"p", url, 60, sql, None).answer()) == names


def test_a_save_and_a_script_are_told_too(url, tmp_path):
    saved = Request(b"f", url, 60, "table shut;", os.open(tmp_path / "rows", os.O_WRONLY | os.O_CREAT)).answer()
    assert filtered_in(saved) == "shut" and "All rows" not in saved["text"]
    request = Request(b"r", url, 60, "table own", None)
    assert filtered_in(request.answer()) == "own"
    request.frame.spool.file.close()


def test_so_is_a_preview_that_stops_counting(url, monkeypatch):
    monkeypatch.setattr("database.previewing.SECONDS_TO_COUNT", 0)
    reply = Request(b"p", url, 60, "select generate_series(1, 1e12) from own", None).answer()
    assert reply["text"].startswith("at least") and filtered_in(reply) == "own"
