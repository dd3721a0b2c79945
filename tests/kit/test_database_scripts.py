"""`from analyst_database import query`, on a real helper and a real PostgreSQL server."""

import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from importlib import import_module

import numpy
import pandas
import pyarrow
import pytest
from database.column_types import money_as_number

import translator
from tests.kit.database_helper import KIT, serving
from tests.support.lab import eventually, put
from tests.support.offline import PROJECT
from tests.support.postgres import READER, SLEEPING, WRITER

PATH, DESCRIPTOR = "ANALYST_DATABASE_SOCKET", "ANALYST_DATABASE_DESCRIPTOR"
HOSTILE = "it's 100% \\'); \"a\" $$ */ --\n{é,} %s \\"


@pytest.fixture(scope="module")
def server(postgres):
    with serving(postgres.url(WRITER)) as server:
        yield server


@pytest.fixture
def client(monkeypatch):
    monkeypatch.syspath_prepend(KIT / "python")
    monkeypatch.setattr("_analyst_kit.cautions.printed", set())
    return import_module("analyst_database")


@pytest.fixture
def query(client, server, monkeypatch):
    monkeypatch.setenv(PATH, server.path)
    return client.query


@pytest.fixture
def time_zone(postgres):
    yield lambda name: postgres.ask(f"alter role {WRITER} set timezone = '{name}'")
    postgres.ask(f"alter role {WRITER} reset timezone")


def column(query, kind, *values):
    return query(f"select v::{kind} as v from unnest(%s::text[]) v", [values]).v


# --- Parameters ---


def test_both_styles_and_the_percent_sign(query):
    assert query("select %s + %s as n, '5%%' as share", (40, 2)).values.tolist() == [[42, "5%"]]
    assert query("select %(a)s * %(a)s as n limit %(b)s", {"a": 300, "b": 1, "spare": 0}).n[0] == 90_000
    assert query("select '%s %% %' as plain").plain[0] == "%s %% %"


def test_text_stays_text(query):
    said = query("select %s as one, (%s::text[])[2] as listed", [HOSTILE, [None, HOSTILE]])
    assert said.values.tolist() == [[HOSTILE, HOSTILE]]
    assert query("select 1 as n -- %s", ["\n, 2 as injected"]).columns.tolist() == ["n"]
    assert query("select 1 as n /* %s */", ["*/, 2 as injected /*"]).columns.tolist() == ["n"]


def test_a_placeholder_in_quotes_is_an_error_and_no_injection(client, query):
    with pytest.raises(client.QueryError, match="syntax error"):
        query("select * from tills where store_id = '%s'", [" or true or store_id = "])


def test_values_keep_their_types(query):
    cases = [
        (None, "null::int"),
        (True, "true"),
        (-(2**31), "-2147483648"),
        (2**63, "9223372036854775808"),
        (0.1, "0.1::float8"),
        (float("-inf"), "'-infinity'::float8"),
        (Decimal("1E-30"), "1e-30"),
        (date(2026, 3, 1), "date '2026-03-01'"),
        (datetime(2026, 3, 1, 2, 3, 4, 5), "timestamp '2026-03-01 02:03:04.000005'"),
        (pandas.Timestamp("2026-03-01 01:00", tz="Europe/Berlin"), "timestamptz '2026-03-01 00:00+00'"),
        (time(1, 2), "time '01:02'"),
        (timedelta(seconds=-1.5), "interval '-1.5 s'"),
        (b"\0\\'", "'\\x005c27'::bytea"),
        (uuid.UUID(int=1), "'00000000-0000-0000-0000-000000000001'::uuid"),
        ("2026-03-01", "date '2026-03-01'"),
        (numpy.int64(7), "7"),
        (numpy.datetime64("2026-03-01T00:00:00.000000000"), "timestamp '2026-03-01'"),
        (pandas.NaT, "null::date"),
        (pandas.Series([1, None], dtype="Int64"), "array[1, null]"),
        (pandas.Series(["a", "a", "NULL", ""]).unique(), "array['a', 'NULL', '']"),
        (["2026-03-01"], "array[date '2026-03-01']"),
        ([], "array[]::int[]"),
    ]
    checks = ", ".join(f"%s is not distinct from {expected}" for _, expected in cases)
    (row,) = query(f"select {checks}", [value for value, _ in cases]).values.tolist()
    assert [case for case, is_same in zip(cases, row, strict=True) if not is_same] == []


@pytest.mark.parametrize(
    ("sql", "params", "words"),
    [
        ("select %s, %s", [1], "2 placeholders for 1 parameters"),
        ("select 1", [1], "0 placeholders for 1 parameters"),
        ("select %s", "a", "a list or a dict"),
        ("select %s, %s", frozenset("ab"), "a list or a dict"),
        ("select %s", {"a": 1}, "takes a list"),
        ("select %(a)s", [1], "takes a dict"),
        ("select %(a)s", {"b": 1}, "'a' is missing"),
        ("select %s like 'a% s'", ["a"], "written %%"),
        ("select %s", [object()], "cannot be a"),
        (b"select 1", None, "must be a str"),
    ],
)
def test_a_mistake_in_the_parameters_is_explained(query, sql, params, words):
    with pytest.raises((TypeError, ValueError), match=words):
        query(sql, params)


# --- The DataFrame ---


def test_columns_have_the_types_that_pandas_users_expect(query, time_zone, capsys):
    time_zone("Europe/Berlin")
    columns = {
        "paid": ("12.5::numeric(12, 2)", "float64", 12.5),
        "mean": ("1000000 / 3.0", "float64", pytest.approx(1e6 / 3, rel=1e-15)),
        "cash": ("'-1200.05'::money", "float64", -1200.05),
        "small": ("0.1::real", "float64", 0.1),
        "big": ("9007199254740993", "Int64", 9007199254740993),
        "flag": ("true", "boolean", True),
        "day": ("date '2026-03-01'", "datetime64[us]", datetime(2026, 3, 1)),
        "month": ("timestamptz '2026-03-01'", "datetime64[us, Europe/Berlin]", datetime(2026, 2, 28, 23, tzinfo=UTC)),
        "code": ("'ab'::char(10)", "str", "ab"),
        "empty": ("''", "str", ""),
    }
    values = ", ".join(f'{sql} as "{name}"' for name, (sql, _, _) in columns.items())
    frame = query(f"select {values} union all select {', '.join(['null'] * len(columns))}")
    assert {name: (str(frame[name].dtype), frame[name][0]) for name in frame} == {
        name: (dtype, value) for name, (_, dtype, value) in columns.items()
    }
    assert frame.iloc[1].isna().all() and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("kind", "value", "stays"),
    [
        ("numeric(30, 10)", "1234567890123.4500000000", float),
        ("numeric(30, 10)", "-123456.0123456789", Decimal),
        ("numeric(38, 20)", "0.00000123456789012345", float),
        ("numeric", "9007199254740993", Decimal),
        ("numeric", "12345678901234.56", Decimal),
        ("numeric", "1234567890123.5678901", float),
        ("numeric", "-Infinity", float),
        ("numeric", "1" * 40, str),
        ("money", "92233720368547758.07", Decimal),
        ("date", "infinity", str),
    ],
)
def test_a_value_that_would_change_keeps_its_digits_with_a_caution(query, capsys, kind, value, stays):
    for _ in range(2):
        first, blank = column(query, kind, value, None)
    assert isinstance(first, stays) and first == stays(value) and pandas.isna(blank)
    cautions = capsys.readouterr().err.splitlines()
    assert [line.startswith("Caution: ") and "'v'" in line for line in cautions] == ([] if stays is float else [True])


@pytest.mark.parametrize(
    ("amount", "scale", "number"),
    [
        ("($1,200.50)", 2, "-1200.50"),
        ("-1.200,50 €", 2, "-1200.50"),
        ("￥1,200", 0, "1200"),
        ("KD 0.005", 3, "0.005"),
    ],
)
def test_money_in_other_locales(amount, scale, number):
    assert money_as_number(pyarrow.array([amount, None]), scale).to_pylist() == [number, None]


def test_a_time_zone_that_python_lacks_is_utc_with_a_caution(query, time_zone, capsys):
    time_zone("+05:30")  # a POSIX rule, which Arrow would read with the other sign
    assert column(query, "timestamptz", "2026-03-01")[0].isoformat() == "2026-03-01T05:30:00+00:00"
    assert "are in UTC" in capsys.readouterr().err


def test_an_empty_result_and_repeated_names_keep_their_columns(query):
    empty = query("select *, line_id from tills where false")
    assert (empty.columns.tolist(), len(empty)) == (["line_id", "store_id", "paid", "line_id"], 0)
    assert list(map(str, empty.dtypes)) == ["int64", "str", "float64", "int64"]


def test_all_rows_arrive_and_a_late_one_can_change_a_type(query, capsys):
    sql = "select repeat('x', 1000), case when n < 9000 then n else 9007199254740993 end::numeric as n"
    frame = query(f"{sql} from generate_series(1, 9000) n")
    assert frame.n.tolist() == [*range(1, 9000), 9007199254740993] and "Decimal" in capsys.readouterr().err


# --- Errors and guards ---


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("select nope", 'column "nope" does not exist'),
        ("select 1 / (900 - line_id) from tills", "division by zero"),
        ("select", "no columns"),
        ("delete from notes", "Only one statement"),
        ("select 1; commit; delete from notes", "Only one statement"),
        ("select nextval('counter')", "read-only"),
        ("select lo_from_bytea(0, 'x')", "tried to write"),
        ("select 1) to stdout (format text) --", "syntax error"),
        ("select repeat(repeat('x', 1000), 30001)", "row is too large"),
        pytest.param("select 1" + " " * 9_000_000, "past the limit of 8 MB", id="long"),
    ],
)
def test_a_refusal_is_an_exception_with_its_message(client, query, sql, words):
    with pytest.raises(client.QueryError, match=words):
        query(sql)


def test_with_no_database_the_error_names_the_setting(client, monkeypatch):
    monkeypatch.delenv(PATH, raising=False)
    with pytest.raises(client.QueryError, match="ANALYST_DATABASE_URL"):
        client.query("select 1")


def test_rows_that_are_cut_short_are_an_error(client):
    stream = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(stream, (table := pyarrow.table({"0": [1]})).schema) as writer:
        writer.write(table)
    link, worker = socket.socketpair()
    with link, worker:
        worker.sendall(b'{"text": "", "columns": ["n"], "count": 2}\n' + stream.getvalue().to_pybytes())
        with pytest.raises(EOFError):
            client.client.exchange(link, "{}")


@pytest.mark.extended
def test_any_number_of_threads_wait_their_turn(query):
    sql = f"select %s as n, count(*) as at_once from pg_stat_activity where usename = '{WRITER}' and state = 'active'"
    with ThreadPoolExecutor(70) as threads:
        frame = pandas.concat(threads.map(lambda n: query(sql, [n]), range(70)))
    assert frame.n.tolist() == list(range(70)) and frame.at_once.max() <= 4


def test_a_script_does_not_hang_when_its_helper_freezes_or_dies(postgres, client, monkeypatch):
    with serving(postgres.url(READER), at_once=1) as server, ThreadPoolExecutor(2) as threads:
        monkeypatch.setenv(PATH, server.path)
        asking = [threads.submit(client.query, "select pg_sleep(60)") for _ in range(2)]
        eventually(lambda: postgres.ask(SLEEPING) == "1")
        server.process().suspend()
        monkeypatch.setattr("analyst_database.channel.ANSWER_SECONDS", 0.1)
        with pytest.raises(client.QueryError, match="Run the command again"):
            client.query("select 1")
        server.process().kill()
        assert [type(each.exception(20)) for each in asking] == [client.QueryError] * 2


def test_another_socket_under_the_channels_number_is_left_alone(client, query, monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        monkeypatch.setenv(DESCRIPTOR, str(ours.fileno()))
        monkeypatch.setattr("analyst_database.channel.ANSWER_SECONDS", 0.1)
        with pytest.raises(client.QueryError, match="could not be reached"):
            query("select 1")
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


# --- In a command ---

EVERYWHERE = """import multiprocessing, os, socket, subprocess, sys
from analyst_database import query

def double(n):
    return int(query("select %s * 2 as n", [n]).n[0])

if __name__ == "__main__":
    socket.setdefaulttimeout(0.001)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(2 if method == "fork" else 1) as pool:
            print(pool.map(double, range(4)))
    print(double(21), os.listdir(os.environ["TMPDIR"]))
"""
RUNNER = "import subprocess, sys; subprocess.run([sys.executable, 'script.py'], check=True)"


@pytest.fixture
def start_command(server, tmp_path):
    """Return a function that starts Python as a command, through the launcher."""
    (temp := tmp_path / "temp").mkdir()
    variables = {"PATH": "/usr/bin:/bin", "PYTHONPATH": str(KIT / "python"), "TMPDIR": str(temp), PATH: server.path}

    def start(sandbox, code):
        command = [sys.executable, "-c", code]
        options = {"cwd": tmp_path, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        if sandbox == "off":
            return subprocess.Popen(command, env=variables, **options)
        chosen = translator.Sandbox.choose(sandbox, translator.Bounds(PROJECT / "workspace"))
        readable = [tmp_path, KIT, sys.executable, sys.prefix, sys.base_prefix]
        entries = {"write": [temp], "read": readable, "keep": [*variables, DESCRIPTOR]}
        policy = "".join(f"{kind}={value}\0" for kind, values in entries.items() for value in values)
        chosen.write_policy(policy, tmp_path / "policy")
        return subprocess.Popen(chosen.launch_command(command, tmp_path / "policy"), env=variables, **options)

    return start


@pytest.mark.parametrize(
    "sandbox_or_none",
    ["landlock", "bubblewrap", "off"],
    indirect=True,
)
@pytest.mark.extended
def test_it_works_in_subprocesses_and_forks(start_command, sandbox_or_none, tmp_path):
    put(tmp_path / "script.py", EVERYWHERE)
    with start_command(sandbox_or_none, RUNNER) as command:
        assert command.stdout.read().splitlines() == ["[0, 2, 4, 6]", "[0, 2, 4, 6]", "42 []"]


def test_a_subprocess_still_starts_once_the_channel_is_closed(start_command, landlock):
    code = f"import os, subprocess; os.close(int(os.environ[{DESCRIPTOR!r}])); subprocess.run(['echo', 'ran'])"
    with start_command(landlock, code) as command:
        assert command.stdout.read() == "ran\n"


def test_the_channel_is_no_way_to_another_socket(start_command, sandbox, tmp_path):
    code = f"""import os, socket
channel = socket.socket(fileno=int(os.environ[{DESCRIPTOR!r}]))
channel.setblocking(True)
channel.send(b"junk")
try:
    channel.recv(1)  # until the helper has closed its end
except ConnectionError:
    pass
attempts = [lambda: channel.connect("temp/service"), lambda: channel.sendto(b"x", "temp/service"), channel.listen]
for attempt in [*attempts, lambda: socket.socket(socket.AF_UNIX)]:
    try:
        attempt()
    except OSError:
        print("refused")"""
    with socket.socket(socket.AF_UNIX) as service, chdir(tmp_path):
        service.bind("temp/service")
        service.listen()
        with start_command(sandbox, code) as command:
            assert command.stdout.read().split() == ["refused"] * 4


def test_a_killed_scripts_query_is_cancelled(postgres, start_command):
    with start_command("off", "from analyst_database import query; query('select pg_sleep(60)')") as command:
        eventually(lambda: postgres.ask(SLEEPING) == "1")
        command.send_signal(signal.SIGKILL)
    eventually(lambda: postgres.ask(SLEEPING) == "0")
