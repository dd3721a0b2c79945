"""The Query tool's queries and the schema, on a real PostgreSQL server."""

import math
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import uuid
from contextlib import closing
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep
from unittest.mock import patch
from urllib.parse import quote

import duckdb
import pandas
import pytest
from database.connection import connect
from database.request import Request
from database.url import parameters_of, seconds_to_connect
from pyarrow import parquet

from tests.kit.database_helper import PROGRAM, new_link, reply_on, send_sql, serving
from tests.support import postgres as support
from tests.support.lab import eventually, free_port, in_private_mounts
from tests.support.offline import PROJECT
from tests.support.postgres import ADMIN, PASSWORD, READER, SLEEPING, WRITER

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@pytest.fixture(scope="module")
def server(postgres):
    with serving(postgres.url()) as server:
        yield server


def run(url, sql, program=PROGRAM, **options):
    """Run a query through a helper of its own, which must print no error, since libpq's can quote the URL."""
    with TemporaryDirectory() as folder:
        errors = Path(folder, "errors")
        program = ("sh", "-c", 'exec "$@" 2>>"$0"', str(errors), *program)
        with serving(url, program=program, **options) as server:
            reply = server.ask(sql)
        assert errors.read_text() == ""
    return reply


@pytest.fixture
def ask(postgres):
    """Run a worker's request in this process, which spares a helper for each URL."""

    def ask(sql, url=None, output=None):
        kind = b"f" if output else b"s" if sql is None else b"p"
        return Request(kind, url or postgres.url(), 60, sql, output).answer()

    return ask


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.parquet"


@pytest.fixture
def save(ask, file):
    return lambda sql, url=None: ask(sql, url, os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))


@pytest.fixture
def output(file):
    with file.open("wb") as opened:
        yield opened.fileno()


@pytest.fixture
def database(postgres):
    """Return the name of an empty database."""
    return postgres.create_database()


def problem(reply, kind):
    assert reply.get("problem") == kind, reply
    return reply["text"]


# --- What the model sees ---


def test_a_query_gives_its_count_its_columns_and_its_first_rows(server):
    first, *rows, last = server.ask("select * from tills order by line_id")["text"].splitlines()
    assert first == "1,000 rows, 3 columns: line_id bigint | store_id text | paid numeric(12,2)"
    assert (rows[0], len(rows), last) == ("1 | S2 | 0.01", 50, "(950 more rows not shown.)")


def test_values_that_could_be_misread_are_quoted(ask):
    reply = ask("select null, 'NULL', '', 'a | b', ' x', e'1\\n2', 'infinity'::date")
    assert reply["text"].splitlines()[1:] == ['NULL | "NULL" | "" | "a | b" | " x" | 1\\n2 | infinity']


@pytest.mark.parametrize(("columns", "length"), [(1, 300_000), (1000, 20)])
def test_a_large_result_has_a_short_text_and_a_true_count(ask, columns, length):
    values = ", ".join(f"repeat('x', {length}) as column_{number}" for number in range(columns))
    text = ask(f"select {values} from generate_series(1, 70)")["text"]
    assert text.startswith(f"70 rows, {columns:,} column") and len(text) < 5000
    assert text.endswith(f"({70 - len(text.splitlines()[1:-1])} more rows not shown.)")


def test_control_characters_and_backslashes_arrive_unchanged(ask):
    reply = ask(r"select e'a\tb\r\b\f\x0b', '\N', 'c:\new', repeat('é\', 900)")
    assert reply["text"].splitlines()[1] == r"a\tb\r\x08\x0c\x0b | \N | c:\new | " + "é\\" * 100 + "…"


def test_a_preview_gets_a_parallel_plan(postgres, ask, database):
    postgres.ask(
        f"""create table big with (parallel_workers = 2) as select generate_series(1, 20000); analyze big;
        grant select on big to {READER};
        create function who() returns int language plpgsql parallel safe as 'begin return pg_backend_pid(); end';
        alter database {database} set parallel_setup_cost = 0;
        alter database {database} set parallel_leader_participation = off""",
        database,
    )
    reply = ask(
        "select count(*) > 0 from big where who() <> (select pg_backend_pid())", postgres.url(database=database)
    )
    assert reply["text"].endswith("\nt")


@pytest.mark.parametrize(("limit", "value"), [("SECONDS_TO_COUNT", 0), ("MOST_BYTES_COUNTED", 1000)])
def test_a_long_count_stops_with_the_first_rows(postgres, ask, monkeypatch, limit, value):
    monkeypatch.setattr("database.previewing.SECONDS_TO_COUNT", 60)
    monkeypatch.setattr(f"database.previewing.{limit}", value)
    sql = "select n, pg_sleep(n / 9000 * 60)::text as pause from generate_series(1, 9000) n"
    first, *rows, last = ask(sql)["text"].splitlines()
    count = re.fullmatch("at least (.*) rows, 2 columns: n integer . pause text", first)[1]
    assert 50 < int(count.replace(",", "")) < 9000 and rows == [f'{n} | ""' for n in range(1, 51)]
    assert "count(*)" in last and postgres.ask(SLEEPING) == "0"
    assert "tried to write" in problem(ask(f"select *, txid_current() from ({sql}) slow"), "query")


@pytest.mark.parametrize(
    "sql",
    [
        "select '5%;é' as n;\n",
        "-- a; b\nselect '5%;é' as n -- c; d",
        "select '5%;é' as n; -- done; really",
        "select $$5%;é$$ as n /* ; */ ;; /* ) */",
        "with t as (select '5%;é' as n where 7 % 2 = 1 and '%s' like '%s') table t",
    ],
)
def test_sql_as_people_type_it(ask, save, file, sql):
    assert ask(sql) == {"text": "1 row, 1 column: n text\n5%;é"}
    assert "problem" not in save(sql)
    assert parquet.read_table(file).to_pydict() == {"n": ["5%;é"]}


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("select pai from tills", 'HINT: Perhaps you meant to reference the column "tills.paid"'),
        ("selct 1", 'syntax error at or near "selct"'),
        ("", "syntax error"),
        ("table salaries", "permission denied"),
        ("select 1 / (900 - line_id) from tills", "division by zero"),
        ("select 1\0 where false", "NUL"),
    ],
)
def test_an_error_has_postgresqls_words(ask, save, sql, words):
    assert words in problem(ask(sql), "query") and words in problem(save(sql), "query")


# --- Only reads ---


@pytest.mark.parametrize(
    "sql",
    [
        "delete from notes",
        "delete from notes returning n",
        "select 1; select 2",
        "select 1; commit; delete from notes",
        "set transaction read write; delete from notes",
        "with gone as (delete from notes returning n) select * from gone",
        "select * into copied from notes",
        "select * from notes for update",
        "select nextval('counter')",
        "select set_config('transaction_read_only', 'off', true), nextval('counter')",
        "select set_config('transaction_read_only', null, true)",
        "select lo_from_bytea(0, 'x')",
        "select 1) to stdout; commit; delete from notes; copy (select 1",
        "select 1) to stdout (format text) --",
    ],
)
def test_a_write_is_refused_even_for_a_role_that_may_write(postgres, ask, save, sql):
    assert problem(ask(sql, postgres.url(WRITER)), "query") and problem(save(sql, postgres.url(WRITER)), "query")
    state = "select array_agg(n), (select is_called from counter), to_regclass('copied') from notes"
    assert postgres.ask(state) == "{1}|f|"


@pytest.mark.parametrize(
    "power",
    [
        "superuser",
        "replication",
        "createrole",
        "in role pg_signal_backend",
        "in role pg_read_server_files",
        "in role pg_write_server_files",
        "in role pg_execute_server_program",
    ],
)
def test_a_role_that_can_become_a_powerful_one_is_refused(postgres, ask, power):
    name = f"r{uuid.uuid4().hex}"
    postgres.ask(f"create role {name}_group {power}")
    postgres.ask(f"create role {name} login noinherit password '{PASSWORD}' in role {name}_group")
    text = problem(ask("select 1", postgres.url(name)), "role")
    assert power.split()[-1] in text.lower() and "Connect as a role" in text


def test_a_superuser_is_refused_the_schema_even_behind_another_role(postgres, ask):
    assert "SUPERUSER" in problem(ask(None, f"{postgres.url(ADMIN)}?options=-crole%3D{READER}"), "role")


@pytest.mark.parametrize("rest", ["", ", 1 / (n - 2)", ", generate_series(1, 1e12)"])
def test_an_advisory_lock_ends_with_its_query_even_if_the_session_goes_on(postgres, monkeypatch, rest):
    monkeypatch.setattr("database.previewing.SECONDS_TO_COUNT", 0)
    request = Request(b"p", postgres.url(), 60, f"select pg_advisory_lock(n){rest} from generate_series(1, 2) n", None)
    with monkeypatch.context() as as_a_pooler:
        as_a_pooler.setattr("psycopg.Connection.close", lambda _: None)
        assert ("problem" in request.answer()) == ("/" in rest)
    with closing(request.connection):
        assert postgres.ask("select count(*) from pg_locks where locktype = 'advisory'") == "0"


def test_a_server_that_forbids_advisory_locks_still_answers(postgres, ask, database):
    postgres.ask("revoke execute on function pg_advisory_unlock_all from public", database)
    assert ask("select 41 + 1", postgres.url(database=database))["text"].endswith("42")


# --- Saved rows ---


def test_saved_values_mean_what_they_did_in_the_database(postgres, save, file, shell):
    sql = """select date_trunc('month', timestamptz '2026-03-15 12:00+01') as month, ' ab'::char(10) as code,
        'ab '::text as word, fee::money, 0.5 as rate from (values (-1200.5), (92233720368547758.07)) fees (fee)"""
    began = datetime.now(UTC).replace(microsecond=0)
    text = save(sql, f"{postgres.url()}?options=-ctimezone%3DEurope/Berlin")["text"]
    frame = pandas.read_parquet(file)
    assert (frame.month[0].isoformat(), frame.code[0], frame.word[0]) == ("2026-03-01T00:00:00+01:00", " ab", "ab ")
    assert frame.fee.tolist() == [Decimal("-1200.50"), Decimal("92233720368547758.07")]
    assert "are in Europe/Berlin" in text and text.endswith("astype(float): fee, rate")
    saved_at, saved_by = re.search("at (.*), by: (.*)", shell.output(f"describe {file}")).groups()
    assert began <= datetime.fromisoformat(saved_at) <= datetime.now(UTC) and saved_by == sql.replace("\n", "\\n")


def test_a_saved_time_is_in_utc_if_python_lacks_the_zone(postgres, save, file):
    text = save("select timestamptz '2026-03-01' as t", f"{postgres.url()}?options=-ctimezone%3D%2B05:30")["text"]
    assert pandas.read_parquet(file).t[0].isoformat() == "2026-03-01T05:30:00+00:00" and "are in UTC" in text


def test_saved_values_are_exact_in_pandas_and_duckdb(postgres, save, file):
    columns = {
        "big": ("9007199254740993", 9007199254740993),
        "money": ("12345678901234567890.0123456789::numeric(30, 10)", Decimal("12345678901234567890.0123456789")),
        "total": ("-0.005", Decimal("-0.005")),
        "ratio": ("0.1::float8 + 0.2", 0.1 + 0.2),
        "endless": ("'-infinity'::float8", float("-inf")),
        "flag": ("false", False),
        "day": ("date '0001-01-01'", date(1, 1, 1)),
        "clock": ("time '23:59:59.5'", time(23, 59, 59, 500_000)),
        "local": ("timestamp '9999-12-31 01:02:03.000004'", datetime(9999, 12, 31, 1, 2, 3, 4)),
        "raw": ("'\\x00ff'::bytea", b"\0\xff"),
        "note": ("e'é,\"\\r\\n'", 'é,"\r\n'),
        "empty": ("''", ""),
        "span": ("interval '1 mon 2 days'", "1 mon 2 days"),
        "moment": ("timestamptz '2026-03-29 02:30:00.123456+05:30'", datetime(2026, 3, 28, 21, 0, 0, 123456, UTC)),
        "old": ("timestamptz '1800-01-01 00:00+00'", datetime(1800, 1, 1, tzinfo=UTC)),
    }
    values = ", ".join(f'{sql} as "{name}"' for name, (sql, _) in columns.items())
    sql = f"select {values} union all select {', '.join(['null'] * len(columns))}"
    settings = "-ctimezone=Asia/Kolkata -cdatestyle=German -cextra_float_digits=-3 -cbytea_output=escape"
    assert save(sql, f"{postgres.url()}?options={quote(settings)}")["text"].startswith("2 rows, 15 col")

    expected = [value for _, value in columns.values()]
    frame = pandas.read_parquet(file)
    assert [frame[name][0] for name in columns] == expected and frame.iloc[1].isna().all()
    assert (str(frame.big.dtype), str(frame.flag.dtype)) == ("Int64", "boolean")
    with duckdb.connect() as duck:
        assert list(duck.read_parquet(str(file)).to_arrow_table().to_pylist()[0].values()) == expected


@pytest.mark.parametrize(
    ("kind", "early", "late", "saved_as"),
    [
        ("numeric", "1234567.5", "-0.000000000123", "decimal128(38, 12)"),
        ("numeric", "9" * 30, "0.00000001", "decimal128(38, 8)"),
        ("numeric", "9" * 30, "0.000000001", "string"),
        ("numeric(5, 2)", "1.50", "NaN", "string"),
        ("numeric", "1", "-Infinity", "string"),
        ("date", "2026-01-01", "infinity", "string"),
        ("date", "2026-01-01", "0044-03-15 BC", "string"),
        ("timestamp", "2026-01-01 00:00:00", "12026-01-01 00:00:00", "string"),
        ("timestamptz", "2026-01-01 00:00:00+00", "-infinity", "string"),
        ("time", "12:00:00", "24:00:00", "string"),
        ("text", "\ufeffa", "\\.", "string"),
    ],
)
def test_a_late_batch_can_change_a_columns_type(save, file, monkeypatch, kind, early, late, saved_as):
    monkeypatch.setattr("database.copying.BATCH_BYTES", 1)
    reply = save(f"select v::{kind} from unnest(array['{early}', null, '{late}', '{early}']) v")
    (column,) = parquet.read_table(file).columns
    read = str if saved_as == "string" else Decimal
    assert (str(column.type), column.to_pylist()) == (saved_as, [read(early), None, read(late), read(early)])
    assert ("Saved as text" in reply["text"]) == (saved_as == "string" and kind != "text")


def test_an_empty_result_keeps_its_columns(save, file):
    assert save("select * from tills where false")["text"].startswith("0 rows, 3 columns")
    types = {each.name: str(each.type) for each in parquet.read_schema(file)}
    assert types == {"line_id": "int64", "store_id": "string", "paid": "decimal128(12, 2)"}


def test_columns_of_one_name_are_shown_but_not_saved(ask, save):
    assert ask("select 1 as n, 2 as n")["text"].endswith("1 | 2")
    assert "2 columns have the same name, n" in problem(save("select 1 as n, 2 as n"), "query")


def test_wide_rows_after_narrow_ones_go_in_small_batches(save, file):
    save("select repeat('x', case when n > 500 then 1000000 else 1 end) from generate_series(1, 512) n")
    metadata = parquet.read_metadata(file)
    assert [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)] == [504, 4, 4]


def test_an_endless_result_stops_at_the_limit(save, monkeypatch):
    monkeypatch.setattr("database.copying.MOST_BYTES", 1_000_000)
    assert "past the limit of 0.001 GB" in problem(save("select repeat('x', 999), generate_series(1, 1e12)"), "query")


def test_hundreds_of_columns_fit_in_memory(server, file, output):
    values = ", ".join(f"nullif(repeat('x', n % 50), 'x') as c{number}" for number in range(400))
    assert "problem" not in server.ask(f"select {values} from generate_series(0, 499) n", output)
    assert parquet.read_table(file)["c399"].to_pylist()[:3] == ["", None, "xx"]


def test_a_huge_row_is_not_saved(save):
    assert "row is too large" in problem(save("select repeat(repeat('x', 1000), 30001)"), "query")


def test_a_result_leaves_half_of_a_small_disk_free(server, tmp_path):
    private = in_private_mounts(f"mount -t tmpfs -o size=256k none {tmp_path}") or pytest.skip("cannot mount a tmpfs")
    sql = "select md5(n::text) from generate_series(1, 6000) n"  # would fit the whole disk
    with subprocess.Popen([*private, "sh", "-c", "echo mounted; cat"], **PIPES) as holder:
        holder.stdout.readline()
        with open(f"/proc/{holder.pid}/root{tmp_path}/rows", "wb") as file:
            assert "disk is too full" in problem(server.ask(sql, file.fileno()), "query")
            assert os.fstat(file.fileno()).st_size <= 128 * 1024


def test_a_disk_that_fills_meanwhile(ask, monkeypatch):
    monkeypatch.setattr("database.saving.half_of_free_space", lambda _: 10**9)
    if not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    reply = ask("table tills", output=os.open("/dev/full", os.O_WRONLY))
    assert "No space left on device" in problem(reply, "query")


# --- Stops, and a database that misbehaves ---


@pytest.mark.parametrize(("saving", "stop"), [(False, "close"), (True, "close"), (False, "signal")])
def test_a_stop_cancels_the_query(postgres, server, output, saving, stop):
    with new_link(server.helper._channel, *((b"f", output) if saving else (b"p",))) as link:
        send_sql(link, "select pg_sleep(60)")
        eventually(lambda: postgres.ask(SLEEPING) == "1")
        link.shutdown(socket.SHUT_WR) if stop == "close" else server.workers()[0].send_signal(signal.SIGTERM)
        assert problem(reply_on(link), "query") == "The query was cancelled."
    assert postgres.ask(SLEEPING) == "0"


def test_sql_cannot_lift_the_time_limit(postgres):
    sql = "select set_config('statement_timeout', '0', false), pg_sleep(n * 60) from generate_series(0, 9) n"
    with serving(postgres.url(), seconds=0.5) as server, server.connect() as channel, new_link(channel) as of_a_script:
        send_sql(of_a_script, sql)
        for reply in (server.ask(sql), reply_on(of_a_script)):
            assert "time limit of 0.5 s" in problem(reply, "query")
    assert postgres.ask(SLEEPING) == "0"


@pytest.mark.extended
def test_a_server_that_says_nothing_holds_up_neither_a_stop_nor_the_limit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://me@127.0.0.1:{silent.getsockname()[1]}/shop"
        with serving(url) as server, server.connect() as channel, new_link(channel) as link:
            send_sql(link, "select 1")
            with silent.accept()[0]:
                link.shutdown(socket.SHUT_WR)
                assert problem(reply_on(link), "query") == "The query was cancelled."
        assert "did not answer" in problem(run(url, "select 1", seconds=0.2), "unreachable")


@pytest.mark.parametrize(("saving", "mode"), [(False, "fast"), (True, "immediate")])
def test_a_restart_in_mid_query(postgres, server, output, saving, mode):
    sql = "select n, pg_sleep(n / 9000 * 60) from generate_series(1, 9000) n"
    asking = server.start(sql, output if saving else None)
    eventually(lambda: postgres.ask(SLEEPING) == "1")
    postgres.stop(mode)
    postgres.start()
    assert "lost in mid-query" in problem(asking.result(20), "unreachable")
    assert server.ask("select 41 + 1")["text"].endswith("42")


def test_a_failed_connection_says_why(postgres, ask):
    causes = {
        postgres.url(password="wrong"): "password",
        postgres.url(database="nope"): "no database of that name",
        f"{postgres.url()}?sslmode=require": "TLS",
        f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/shop": "it is down",
    }
    for url, words in causes.items():
        assert words in problem(ask("select 1", url), "unreachable")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
@pytest.mark.extended
def test_tls_with_a_certificate_named_in_the_url_or_known_to_the_system(postgres, ask, tmp_path):
    def certificate(name):
        key, public = postgres.put(f"{name}.key", ""), postgres.put(f"{name}.pem", "")
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=127.0.0.1"
        subprocess.run([*command.split(), "-keyout", key, "-out", public], check=True, capture_output=True)
        return key, public

    (key, ours), (_, other) = certificate("ours"), certificate("other")
    postgres.stop()
    postgres.start(f"-c ssl=on -c ssl_key_file={key} -c ssl_cert_file={ours}")
    try:
        url, sql = f"{postgres.url()}?sslmode=verify-full", "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
        assert run(f"{url}&sslrootcert={ours}", sql)["text"].endswith("\nt")
        assert "could not be verified" in problem(ask(sql, f"{url}&sslrootcert={other}"), "unreachable")
        assert "TLS file is missing" in problem(ask(sql, f"{url}&sslrootcert={other}.gone"), "unreachable")
        system = f"{postgres.url()}?sslrootcert=system"
        assert "could not be verified" in problem(run(system, sql), "unreachable")
        assert "must be verify-full" in problem(run(f"{system}&sslmode=require", sql), "unreachable")
        with patch.dict(os.environ, SSL_CERT_FILE=str(ours)):
            assert run(system, sql)["text"].endswith("\nt")
        mount = f"mount --bind {shutil.copy(ours, tmp_path)} {ssl.get_default_verify_paths().openssl_cafile}"
        trusting_ours = in_private_mounts(mount) or pytest.skip("cannot mount over the system's certificates")
        assert run(system, sql, program=(*trusting_ours, *PROGRAM))["text"].endswith("\nt")
    finally:
        postgres.stop()
        postgres.start()


@pytest.mark.parametrize(
    "url",
    [
        "host=127.0.0.1 port={port} password=sesame",
        "mysql://me:sesame@127.0.0.1:{port}/shop",
        "postgresql://me:sesame%zz@127.0.0.1:{port}/shop",
        "postgresql://me:open@sesame@127.0.0.1:{port}/shop",
        "postgresql://127.0.0.1:sesame/open@127.0.0.1:{port}/shop",
        "postgresql://127.0.0.1:{port}/shop?password=open&sesame=1",
        "postgresql://127.0.0.1:{port}/shop?sslmode=sesame",
        "postgresql://127.0.0.1:{port}/shop?connect_timeout=sesame",
        "postgresql://127.0.0.1:1/open?sesame=1@127.0.0.1:{port}/shop",
    ],
)
def test_a_bad_url_is_not_quoted(postgres, ask, url):
    assert "sesame" not in problem(ask("select 1", url.format(port=postgres.port)), "url")


def test_an_unknown_parameter_is_named(postgres, ask):
    text = problem(ask("select 1", f"{postgres.url()}?sslmode=prefer&pgbouncer=true&user=me@azure"), "url")
    assert "pgbouncer" in text and PASSWORD not in text


@pytest.mark.parametrize(("given", "seconds"), [("", 9), ("connect_timeout=30", 61), ("connect_timeout=0", math.inf)])
def test_the_urls_connect_timeout_reaches_libpq_and_bounds_the_whole_attempt(postgres, given, seconds):
    parameters = parameters_of(url := f"{postgres.url()}?{given}")
    assert seconds_to_connect(parameters) == seconds
    with closing(connect(parameters)) as connection:
        assert (given or "connect_timeout=4") in connection.info.dsn
    assert "problem" not in Request(b"p", url, 60, "select 1", None).answer()


def test_the_schemas_time_limit_leaves_out_waking_the_database(postgres, monkeypatch):
    monkeypatch.setattr("database.request.connect", lambda parameters: sleep(1.1) or connect(parameters))
    assert "tills" in Request(b"s", postgres.url(), 1, "", None).answer()["entries"]


def test_a_password_that_the_database_holds_is_hidden(postgres, ask, database):
    password, encoded = "p@ss/wörd-of-mine", "p%40ss%2fw%C3%B6rd-of-mine"
    postgres.ask(f"create role {database} login password '{password}'; create table t (n int)", database)
    postgres.ask(f"comment on table t is '{password} {encoded}'", database)
    postgres.ask(f"grant select on t to {database}", database)
    reply = ask(None, f"postgresql://{database}@127.0.0.1:{postgres.port}/{database}?password={encoded}")
    assert reply["entries"] == {"t": '"t" empty (n int) "[hidden] [hidden]"'}
    assert reply["text"].endswith(reply["entries"]["t"]) and reply["short"] == reply["text"]


@pytest.mark.parametrize(
    ("password", "is_hidden"),
    [("warehouse", False), ("Marketing", False), ("sales_data_2026", False), ("xKqPzLmWnRtY", True), (PASSWORD, True)],
)
def test_a_password_that_is_an_ordinary_word_changes_no_name_or_value(postgres, ask, password, is_hidden):
    postgres.ask(f"create role {(role := f'r{uuid.uuid4().hex}')} login password '{password}'")
    url = postgres.url(role, password=password)
    shown = "[hidden]" if is_hidden else password
    reply = ask(f"""select '{password}' as "{password}_id", '{url}' as url""", url)
    assert reply["text"] == f"1 row, 2 columns: {shown}_id text | url text\n{shown} | [hidden]"
    assert password not in problem(ask("select 1", postgres.url(role, password, password)), "unreachable")


def test_a_missing_driver(postgres):
    without_libraries = (sys.executable, "-S", *PROGRAM[1:])
    assert "`analysis` extra" in problem(run(postgres.url(), None, program=without_libraries), "driver")


# --- The docs ---


def test_the_role_in_the_docs_reads_later_tables_too_and_cannot_write(postgres, ask, database):
    (sql,) = re.findall(r"```sql\n(.*?)```", (PROJECT / "docs/database.md").read_text(), re.DOTALL)
    postgres.ask(f"create table earlier (n int); {sql} create table later (n int)", database)
    assert list(ask(None, postgres.url("analyst", database, "choose-another"))["entries"]) == ["earlier", "later"]
    assert postgres.ask("select has_table_privilege('analyst', 'later', 'insert, update, delete')", database) == "f"


@pytest.mark.extended
def test_the_sample_database_of_the_compose_profile(ask):
    with support.open_postgres() as server:
        server.ask(f"drop owned by {READER}; drop role {READER}")
        env = {"POSTGRES_PASSWORD": "postgresql://reader:0123abcd@database/shop"}
        files = ["-f", PROJECT / "docs/database.sql", "-f", PROJECT / "docs/database-reader.sql"]
        subprocess.run([*server.psql(), *files], env=env, cwd=PROJECT / "workspace", check=True)
        url = server.url(password="0123abcd")
        reply = ask("select count(*) from sales join stores using (store_id) join products using (product_id)", url)
        assert int(reply["text"].split()[-1]) == len(pandas.read_csv(PROJECT / "workspace/sales.csv"))
        assert "password" in problem(ask("select 1", server.url(ADMIN)), "unreachable")
