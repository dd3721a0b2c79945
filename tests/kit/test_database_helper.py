"""The database helper's queue, its faults, and its defences against what a command sends."""

import io
import os
import random
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow
import pytest
from database.helper import MOST_CHANNELS, MOST_QUERIES_OF_A_COMMAND, remove_dead_sockets
from database.worker import LARGEST_REQUEST

from service import HELPER_DIED, json_line
from tests.kit.database_helper import new_link, patched, reply_on, send_sql, serving
from tests.support.lab import eventually, free_port
from tests.support.offline import PROJECT
from tests.support.postgres import ADMIN, PASSWORD, SLEEPING

SLOW = "select pg_sleep(60)"
LARGE = "select repeat('x', 1000) from generate_series(1, 3000)"  # more than a link's buffer holds
IDLE_DESCRIPTORS = 5  # the standard three, the listener and the server's channel
A_SERVER = """import sys
from tests.kit.database_helper import serving
with serving(sys.argv[1], folder=sys.argv[2]) as server:
    server.start("select pg_sleep(60)")
    print(server.process().pid, flush=True)
    sys.stdin.read()"""


@pytest.fixture(scope="module")
def shared(postgres):
    with serving(postgres.url()) as server:
        assert is_well(server)
        yield server


@pytest.fixture
def server(shared, postgres):
    """Yield a helper that must outlive the test, and be left with nothing of it."""
    helper = shared.process()
    memory = helper.memory_info().rss
    yield shared
    assert is_well(shared) and shared.process() == helper
    eventually(lambda: (helper.num_fds(), shared.workers(), postgres.ask(SLEEPING)) == (IDLE_DESCRIPTORS, [], "0"), 10)
    assert helper.memory_info().rss < memory + 5_000_000


@pytest.fixture
def held():
    """Yield a function that has its argument closed when the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


def is_well(server):
    return server.ask("select 41 + 1")["text"].endswith("42")


def sleeping(postgres, count):
    return eventually(lambda: postgres.ask(SLEEPING) == str(count))


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def all_that_comes(connection):
    """Until the helper closes it."""
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def queued(channel):
    link = new_link(channel)
    assert link.recv(1) == b"w"
    return link


def has_had_no_turn(link):
    link.setblocking(False)
    try:
        link.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return True
    finally:
        link.settimeout(20)
    return False


# --- The queue ---


def test_four_run_at_once_and_the_schema_does_not_wait(postgres, server):
    slow = [server.start(SLOW) for _ in range(6)]
    sleeping(postgres, 4)
    assert "tills" in server.ask(None)["entries"]
    assert postgres.ask(SLEEPING) == "4"
    for each in slow:
        each.cancel()


def test_a_free_place_goes_to_the_command_with_the_fewest_queries(server, held):
    greedy, modest = held(server.connect()), held(server.connect())
    running = [held(queued(greedy)) for _ in range(4)]
    assert [link.recv(1) for link in running] == [b"g"] * 4
    backlog, latecomers = held(queued(greedy)), [held(queued(modest)) for _ in range(2)]
    for ended, started in zip(running, latecomers, strict=False):
        ended.close()
        assert started.recv(1) == b"g" and has_had_no_turn(backlog)
    running[2].close()
    assert backlog.recv(1) == b"g"


def test_among_equals_a_backlog_gives_way_to_a_newcomer(server, held):
    channels = [held(server.connect()) for _ in range(5)]
    running = [held(queued(channel)) for channel in channels[:4]]
    assert [link.recv(1) for link in running] == [b"g"] * 4
    backlog, newcomer = held(queued(channels[0])), held(queued(channels[4]))
    running[0].close()
    assert newcomer.recv(1) == b"g" and has_had_no_turn(backlog)


def test_the_draft_of_a_waiting_save_is_kept_fresh(server, held, tmp_path):
    channel, draft = held(server.connect()), held((tmp_path / "draft").open("wb"))
    assert [held(queued(channel)).recv(1) for _ in range(4)] == [b"g"] * 4
    os.utime(draft.name, (0, 0))
    saving = server.start("select 1 as n", draft.fileno())
    eventually(lambda: os.stat(draft.name).st_mtime > 0)
    assert not saving.done()
    channel.close()
    assert "All rows were saved" in saving.result(20)["text"]


# --- Faults ---


def test_the_end_of_a_command_cancels_its_queries_and_no_others(postgres, server, held):
    ours, theirs = held(server.connect()), held(server.connect())
    links = [held(send_sql(new_link(channel), SLOW)) for channel in (theirs, ours, ours, ours)]
    waiting = held(queued(ours))
    sleeping(postgres, 4)
    ours.close()
    assert [reply_on(link)["text"] for link in links[1:]] == ["The query was cancelled."] * 3
    assert all_that_comes(waiting) == b"" and postgres.ask(SLEEPING) == "1"


def test_the_query_of_a_killed_worker_ends_too(postgres, server):
    asking = server.start(SLOW)
    sleeping(postgres, 1)
    server.workers()[0].kill()
    assert asking.result(20) == HELPER_DIED
    sleeping(postgres, 0)


@pytest.mark.parametrize("fault", ["killed", "frozen", "frozen with its workers"])
@pytest.mark.extended
def test_a_helper_is_replaced_and_leaves_nothing(postgres, held, monkeypatch, fault):
    with serving(postgres.url(), at_once=1, program=patched(helper__HEARTBEAT_SECONDS=0.05)) as server:
        running = server.start(SLOW)
        sleeping(postgres, 1)
        waiting = held(queued(held(server.connect())))
        processes = [server.process(), *server.workers()]
        with monkeypatch.context() as impatient:
            if fault != "killed":
                impatient.setattr("service.HELPER_SILENCE_SECONDS", 1)
                assert "tills" in server.ask(None)["entries"]  # its report starts the shorter wait
            for process in processes[: 2 if "workers" in fault else 1]:
                process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            meanwhile = held(new_link(held(server.connect())))
            assert running.result(20)["text"] == "The query was cancelled."
        assert all_that_comes(waiting) == b"" and postgres.ask(SLEEPING) == "0"
        assert reply_on(send_sql(meanwhile, "select 1"))["count"] == 1 and is_well(server)
        eventually(lambda: all(map(has_ended, processes)))


@pytest.mark.extended
def test_a_frozen_worker_loses_its_place(postgres, held):
    with serving(postgres.url(), seconds=1, at_once=1, program=patched(forking__OVERTIME_SECONDS=0)) as server:
        link = held(queued(held(server.connect())))
        assert link.recv(1) == b"g"
        server.workers()[0].suspend()
        assert all_that_comes(link) == b"" and "tills" in server.ask(None)["entries"]


def test_a_query_does_not_hang_on_a_helper_that_cannot_start(postgres, monkeypatch):
    monkeypatch.setattr("service.HELPER_SILENCE_SECONDS", 0.1)
    with serving(postgres.url(), program=["/bin/false"]) as server:
        assert server.ask("select 1") == HELPER_DIED


@pytest.mark.extended
@pytest.mark.parametrize("with_its_helper", [False, True])
def test_a_killed_server_leaves_no_query_process_or_socket(postgres, held, with_its_helper):
    folder = Path(held(TemporaryDirectory(dir="/tmp")))
    command = [sys.executable, "-c", A_SERVER, postgres.url(), folder]
    with subprocess.Popen(command, cwd=PROJECT, env={}, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        helper = psutil.Process(int(parent.stdout.readline()))
        sleeping(postgres, 1)
        processes = [helper, *helper.children()]
        if with_its_helper:
            psutil.Process(parent.pid).suspend()  # so that it starts no other
            os.killpg(helper.pid, signal.SIGKILL)
        parent.kill()
    sleeping(postgres, 0)
    eventually(lambda: all(map(has_ended, processes)))
    assert len(os.listdir(folder)) == with_its_helper  # the next helper to start removes that one


def test_a_helper_ends_with_its_servers_channel(postgres, monkeypatch):
    monkeypatch.setattr("service.HELPER_RESTART_SECONDS", 60)
    with serving(postgres.url()) as server:
        asking, helper = server.start(SLOW), server.process()
        sleeping(postgres, 1)
        assert stat.S_IMODE(os.stat(server.path).st_mode) == 0o600
        server.helper._channel.close()
        assert asking.result(20)["text"] == "The query was cancelled."
        eventually(lambda: has_ended(helper) and server.helper.process.stdout.at_eof())
        assert not os.path.exists(server.path)


def test_only_the_sockets_of_dead_servers_are_removed(held):
    folder = Path(held(TemporaryDirectory(dir="/tmp")))
    for name in ("ours-own", "ours-dead", "ours-live", "ours-new", "other-dead"):
        bound = held(socket.socket(socket.AF_UNIX))
        bound.bind(str(folder / name))
        if name == "ours-live":
            bound.listen()
        os.utime(folder / name, (0, time.time() + 60 if name == "ours-new" else 0))
    (folder / "ours-file").touch()
    os.utime(folder / "ours-file", (0, 0))
    remove_dead_sockets(folder / "ours-own")
    assert sorted(os.listdir(folder)) == ["other-dead", "ours-file", "ours-live", "ours-new", "ours-own"]


def test_an_outage_that_a_script_meets_is_reported(held, capfd):
    with serving(f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/shop") as server:
        reply = reply_on(held(send_sql(new_link(held(server.connect())), "select 1")))
        assert reply["problem"] == "unreachable" and "it is down" in reply["text"]
        assert eventually(lambda: server.reports) == [reply["text"]]
    assert capfd.readouterr() == ("", "")


def test_a_database_that_was_reached_is_reported_even_if_the_query_fails(server):
    server.reports.clear()
    assert server.ask("select nope")["problem"] == "query"
    assert set(eventually(lambda: server.reports)) == {""}


# --- Forking ---


def test_the_helper_has_one_thread_and_a_worker_only_its_own_descriptors(server, held):
    links = [held(queued(held(server.connect()))) for _ in range(3)]
    assert [link.recv(1) for link in links] == [b"g"] * 3
    assert server.process().num_threads() == 1
    assert [worker.num_fds() for worker in server.workers()] == [4] * 3


@pytest.mark.extended
def test_where_a_fork_is_unsafe_each_worker_is_a_new_python(postgres, held, tmp_path):
    with serving(postgres.url(), program=patched(forking__CAN_PRELOAD=False)) as server:
        assert "All rows were saved" in server.ask("table tills", held((tmp_path / "rows").open("wb")).fileno())["text"]
        assert not [each.path for each in server.process().memory_maps() if "libpq" in each.path]
        channel = held(server.connect())
        link = held(send_sql(new_link(channel), SLOW))
        sleeping(postgres, 1)
        assert server.workers()[-1].cmdline()[-1] == "worker"
        channel.close()
        assert reply_on(link)["text"] == "The query was cancelled."


# --- What a command sends ---


def test_junk_closes_its_own_channel_only(postgres, server, held):
    bystander = held(send_sql(new_link(held(server.connect())), SLOW))
    sleeping(postgres, 1)
    chance = random.Random(1)
    for _ in range(200):
        with server.connect() as channel:
            with suppress(ConnectionError):
                channel.sendall(chance.choice([b"", b"r", b"s"]) + chance.randbytes(chance.choice([1, 9, 500_000])))
            assert all_that_comes(channel) == b""
    assert has_had_no_turn(bystander) and postgres.ask(SLEEPING) == "1"


def test_only_one_end_of_a_stream_pair_is_taken_and_only_for_rows(server, held, tmp_path):
    file = held((tmp_path / "file").open("wb"))
    service = held(socket.create_server(("127.0.0.1", 0)))
    to_service = held(socket.create_connection(service.getsockname()))
    accepted = held(service.accept()[0])
    datagrams = [held(end) for end in socket.socketpair(type=socket.SOCK_DGRAM)]
    pipe = [held(io.FileIO(end, mode)) for end, mode in zip(os.pipe(), "rw", strict=True)]
    link, helpers_end = map(held, socket.socketpair())
    others = [file, service, to_service, datagrams[0], *pipe, held(server.connect())]
    cases = [(b"r", [each]) for each in others]
    cases += [(b"p", [helpers_end]), (b"s", [helpers_end]), (b"f", [helpers_end, file]), (b"r", [helpers_end, file])]
    chance = random.Random(2)
    for _ in range(200):
        cases.append(
            (chance.choice([b"r", b"f", b"\0"]), chance.choices([*others, helpers_end], k=chance.randint(2, 250)))
        )
    for kind, files in cases:
        with server.connect() as channel:
            socket.send_fds(channel, [kind], [each.fileno() for each in files])
            assert all_that_comes(channel) == b"", (kind, files)
    assert all(map(has_had_no_turn, (link, accepted, datagrams[1]))) and os.path.getsize(file.name) == 0


def test_a_command_cannot_make_the_helper_keep_its_channel_open(server):
    """The fixture finds any descriptor or worker that is left."""
    with server.connect() as channel, ExitStack() as stack:
        links = [stack.enter_context(queued(channel)) for _ in range(8)]
        assert [link.recv(1) for link in links[:4]] == [b"g"] * 4
        for link in links:
            socket.send_fds(link, [b"{"], [channel.fileno(), link.fileno()])
        assert [all_that_comes(link) for link in links[4:]] == [b""] * 4
        for end in map(stack.enter_context, socket.socketpair()):
            socket.send_fds(channel, [b"r"], [end.fileno()])


def test_a_link_that_is_full_does_not_block_the_helper(server, held):
    _, helpers_end = map(held, socket.socketpair())
    with suppress(BlockingIOError):
        while True:
            helpers_end.send(bytes(4096), socket.MSG_DONTWAIT)
    socket.send_fds(held(server.connect()), [b"r"], [helpers_end.fileno()])
    eventually(server.workers)
    assert is_well(server)


def test_a_flood_of_queries_is_told_to_ask_again(server, held):
    channel = held(server.connect())
    for _ in range(MOST_QUERIES_OF_A_COMMAND):
        held(queued(channel))
    for _ in range(500):
        with new_link(channel) as link:
            assert all_that_comes(link) == b"b"
    assert held(new_link(held(server.connect()))).recv(1) == b"w"


@pytest.mark.extended
def test_a_flood_of_connections_is_refused_and_query_still_works(server, held):
    channels = [held(server.connect()) for _ in range(MOST_CHANNELS + 20)]
    assert [all_that_comes(channel) for channel in channels[-20:]] == [b""] * 20
    assert is_well(server) and held(new_link(channels[0])).recv(1) == b"w"


@pytest.mark.extended
def test_a_bad_request_is_refused_without_the_password(server, held):
    requests = [b"", b"null", b"[]", b"{}", b'{"sql": null}', b'{"sql": 1}', b'{"sql": ["select 1"]}', b"[" * 100_000]
    requests += [b'{"sql": "\\ud800"}', b'{"sql": "\xff"}', b'{"sql": ' + b"9" * 9000 + b"}"]
    chance = random.Random(3)
    for _ in range(20):
        request = bytearray(b'{"sql": "select nope", "kind": "s", "output": 1}')
        request[chance.randrange(len(request))] = chance.randrange(11, 256)
        requests.append(bytes(request))
    channel = held(server.connect())
    for request in requests:
        with queued(channel) as link:
            assert link.recv(1) == b"g"
            link.sendall(request + b"\n")
            reply = reply_on(link)
            assert reply["problem"] == "query" and PASSWORD not in reply["text"], request


def test_a_request_cannot_choose_the_url_or_a_file(postgres, server, held):
    link = held(queued(held(server.connect())))
    assert link.recv(1) == b"g"
    link.sendall(json_line({"sql": "select current_user::text", "url": postgres.url(ADMIN), "kind": "f", "output": 1}))
    _, rows = all_that_comes(link).split(b"\n", 1)
    assert pyarrow.ipc.open_stream(rows).read_all()[0].to_pylist() == ["reader"]


def test_an_endless_request_is_refused_at_the_limit(server, held):
    link = held(queued(held(server.connect())))
    assert link.recv(1) == b"g"
    with pytest.raises(ConnectionError):
        link.sendall(b" " * 2 * LARGEST_REQUEST)
    assert "past the limit of 8 MB" in reply_on(link)["text"]


@pytest.mark.extended
def test_a_client_that_stalls_loses_its_place_and_holds_no_transaction(postgres, held):
    with serving(postgres.url(), at_once=1, program=patched(worker__STALL_SECONDS=1)) as server:
        channel = held(server.connect())
        never_reads = held(send_sql(new_link(channel), LARGE))
        never_ends = held(queued(channel))
        assert never_reads.recv(1) == b"{"
        eventually(lambda: postgres.ask("select count(*) from pg_stat_activity where usename = 'reader'") == "0")
        assert never_ends.recv(1) == b"g"
        with pytest.raises(ConnectionError):
            eventually(lambda: not never_ends.send(b" "))
        assert is_well(server)
