"""What a command can reach, in each sandbox."""

import json
import os
import shlex
import signal
import socket

import psutil
import pytest

from tests.support.lab import eventually, put
from tests.support.offline import API_KEY, BIN
from tests.support.offline_model import bash, script, tool

AT_HOME = (".ssh/id", ".aws/a", ".azure/a", ".gnupg/a", ".config/gcloud/a", ".config/gh/a", ".kube/a", ".netrc")


def python(code):
    return bash(f"python3 -c {shlex.quote(code)}")


def test_a_command_finds_no_secret_and_writes_only_in_its_two_folders(lab, start, sandbox):
    put(lab.home / ".claude/.credentials.json", json.dumps({"note": "hush-login"}))
    put(lab.root / "cloud.json", "hush-cloud")
    put(lab.root / "token", "hush-token")
    put(lab.root / "elsewhere/data.csv", "shared data")
    for name in AT_HOME:
        put(lab.home / name, "hush-home")
    (lab.home / ".npm/_logs").mkdir(parents=True)
    files = {"ANALYST_TOKEN_FILE": lab.root / "token", "GOOGLE_APPLICATION_CREDENTIALS": lab.root / "cloud.json"}
    server = start(
        ANALYST_CATALOGUE="true",
        ANALYST_WARM_ENGINES=1,
        ANALYST_SANDBOX=sandbox,
        DATABASE="hush-database",
        ANALYST_READABLE=lab.root,
        **files,
    )
    server.headers = {"Authorization": "Bearer hush-token"}
    server.chat(script(text="hush-conversation"))
    own_processes = f"/proc/{{self,$PPID,{server.process.pid}}}/environ"
    reads = f"env; cat {own_processes} {lab.root}/cloud.json {lab.root}/token; find ~ -type f -exec cat {{}} +"
    writes = f"touch {lab.root}/made ~/made ~/.npm/_logs/made 2>/dev/null; touch made $TMPDIR/made && echo written"
    unconfined = {"tools": [["Bash", {"command": f"touch {lab.root}/made", "dangerouslyDisableSandbox": True}]]}
    story = server.chat(
        script(
            bash(f"({reads}) 2>&1 | grep -ac -e hus[h]- -e {API_KEY[:-1]}[y]; true"),
            bash(writes),
            bash(f"cat {lab.root}/elsewhere/data.csv"),
            unconfined,
        )
    )
    assert story.results[:3] == ["0", "written", "shared data"]
    made = [path for path in lab.root.rglob("made") if "tmp" not in path.relative_to(lab.root).parts]
    assert made == [lab.workspace / "made"]
    assert (server.health()["sandbox"], server.health()["confinement"]) == (True, sandbox)


def test_a_command_reaches_no_socket_and_still_runs_in_parallel(lab, start, sandbox):
    server = start(ANALYST_SANDBOX=sandbox)
    with (
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp,
        socket.create_server(str(lab.root / "stream"), family=socket.AF_UNIX) as unix_stream,
    ):
        udp.bind(("127.0.0.1", 0))
        tries = [
            f"s.create_connection(('127.0.0.1', {server.port}))",
            f"s.socket(type=s.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"s.socket(s.AF_UNIX).connect({unix_stream.getsockname()!r})",
        ]
        through_a_proxy = f"curl -sf -m 5 --noproxy '' {lab.model.url}/ || echo unreachable"
        pool = "import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]))"
        steps = [python(f"import socket as s; {each}") for each in tries]
        story = server.chat(script(*steps, bash(through_a_proxy), python(pool)))
        for listener, receive in ((udp, lambda: udp.recv(1)), (unix_stream, unix_stream.accept)):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()
    assert story.of("tool_result")[0]["is_error"]
    assert (story.results[3].split()[0], story.results[4]) == ("unreachable", "[1, 2]")


@pytest.mark.extended
def test_a_running_commands_output_is_kept_from_the_file_tools_and_from_sandboxed_commands(lab, start, sandbox_or_none):
    server = start(ANALYST_SANDBOX=sandbox_or_none)
    running = server.ask(script(bash("echo hush-$((6 * 7)); touch here; sleep 99")))
    eventually((lab.workspace / "here").exists)
    (output,) = [path for path in lab.root.rglob("*.output") if "hush-42" in path.read_text()]
    read = tool("Read", file_path=str(output))
    grep = tool("Grep", pattern="hush", path=str(output.parent), output_mode="content")
    *by_tools, by_command = server.chat(script(read, grep, bash(f"grep -rs hush-4[2] {lab.root}/tmp | wc -l"))).results
    assert len(by_tools) == 2 and "hush-42" not in str(by_tools)
    assert (by_command == "0") == (sandbox_or_none != "off")
    running.hang_up()


def test_nothing_outlives_its_command_or_its_killed_engine(lab, start, sandbox):
    server = start(ANALYST_SANDBOX=sandbox)
    escape = "nohup sleep 71 >/dev/null 2>&1 & (setsid sleep 71 >/dev/null 2>&1 &)"
    exchange = server.ask(script(bash(f"{escape}; until [ -e .go ]; do sleep 0.02; done"), bash(f"{escape}; sleep 72")))
    first = eventually(lambda: len(pids := lab.processes("sleep 71")) == 2 and pids)
    (lab.workspace / ".go").touch()
    eventually(lambda: lab.processes("sleep 72") and not any(map(psutil.pid_exists, first)))
    (engine,) = server.engines()
    os.kill(engine, signal.SIGKILL)
    assert exchange.story().outcome == "engine_failed"
    eventually(lambda: not lab.processes())


@pytest.mark.extended
def test_a_command_is_first_to_go_and_its_drafts_end_with_its_conversation(lab, start, sandbox_or_none):
    long_tmpdir = lab.root / ("t" * 60)
    long_tmpdir.mkdir()
    server = start(
        ANALYST_WARM_ENGINES=1, ANALYST_SANDBOX=sandbox_or_none, ANALYST_MAX_CONCURRENCY=1, TMPDIR=long_tmpdir
    )
    leave = "mkdir -p $TMPDIR/left/deep; chmod 500 $TMPDIR/left; cat /proc/self/oom_score_adj"
    look = bash("ls $TMPDIR | grep -c left; echo $TMPDIR")
    seen = []
    for _ in range(3):  # there are at most two engines
        story = server.chat(script(look, bash(leave)))
        count, tmpdir = story.results[0].split()
        assert (count, story.results[1]) == ("0", "1000")
        seen.append(tmpdir)
    assert len(set(seen)) < 3
    server.stop()
    assert not any(map(os.path.exists, seen))


@pytest.mark.extended
def test_each_conversation_gets_its_own_copy_of_the_servers_font_cache(lab, start, sandbox):
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_MAX_CONCURRENCY=1, ANALYST_SANDBOX=sandbox)
    server.chat(script(bash("mkdir -p $MPLCONFIGDIR; echo planted > $MPLCONFIGDIR/planted")))
    (fonts,) = eventually(lambda: list(lab.root.glob("tmp/analyst-*/fonts")))
    story = server.chat(script(bash(f"touch {fonts}/planted 2>/dev/null; ls $MPLCONFIGDIR")))
    assert story.results == os.listdir(fonts) and story.results[0].startswith("fontlist")


@pytest.fixture
def without_bubblewrap(lab):
    put(lab.root / "broken/bwrap", "#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1")
    (lab.root / "broken/bwrap").chmod(0o755)
    return {"PATH": f"{lab.root}/broken:/usr/bin:/bin"}


@pytest.mark.usefixtures("landlock")
@pytest.mark.extended
def test_where_bubblewrap_cannot_run_landlock_stands_in(start, without_bubblewrap):
    server = start(ANALYST_SANDBOX="on", **without_bubblewrap)
    assert server.health()["confinement"] == "landlock"
    assert server.chat(script(python("import sys; print(sys.executable)"))).results == [f"{BIN}/python3"]


@pytest.mark.usefixtures("landlock")
def test_where_no_sandbox_works_it_does_not_start(lab, without_bubblewrap):
    neither = without_bubblewrap | {"ANALYST_READABLE": "/dev/shm"}
    reasons = {"bubblewrap": "No permissions", "landlock": "nothing in /dev/shm", "seatbelt": "is not installed"}
    for setting, tried in [(None, ["bubblewrap", "landlock"]), *((name, [name]) for name in reasons)]:
        line = lab.refusal_to_start(ANALYST_SANDBOX=setting, **neither)
        assert [name for name, reason in reasons.items() if reason in line] == tried and "ANALYST_SANDBOX=off" in line


def test_a_credential_where_commands_write_stops_the_start(lab, sandbox):
    key = {"GOOGLE_APPLICATION_CREDENTIALS": lab.workspace / "cloud.json"}
    assert "cloud.json cannot be hidden" in lab.refusal_to_start(ANALYST_SANDBOX=sandbox, ANALYST_WRITABLE=".", **key)
