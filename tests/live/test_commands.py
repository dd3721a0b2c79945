"""The ways to start the service, and the load test."""

import csv
import json
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

import service
from tests.demo.__main__ import lines_to_paste
from tests.demo.answers import QUESTIONS
from tests.support.client import Client
from tests.support.lab import eventually, free_port
from tests.support.manual import program
from tests.support.offline import BIN, PROJECT
from tests.support.offline_model import bash, script
from tests.tools.load import locust


@pytest.mark.extended
def test_the_demo_prints_a_line_that_works_and_ends_on_ctrl_c(lab):
    port, env = free_port(), lab.environment(ANTHROPIC_API_KEY="not-for-the-demo", ANALYST_WARM_ENGINES=1)
    command = [sys.executable, "-m", "tests.demo", f"--port={port}"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as demo:
        try:
            *_, url, _, body = shlex.split(next(line for line in demo.stdout if "curl" in line))
            assert url == f"localhost:{port}/chat"
            assert "Millpond" in Client(port).send("POST", "/chat", body).story().ending["reply"]
            started = psutil.Process(demo.pid).children()
            assert not any("not-for-the-demo" in child.environ().values() for child in started)
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0 and len(started) == 2 and not any(child.is_running() for child in started)
    eventually(lambda: not lab.processes())


@pytest.mark.extended
def test_uvicorn_serves_it(start):
    server = start(
        command=[BIN / "uvicorn", "service:app", "--log-level=trace"], ANALYST_WARM_ENGINES=1, ANALYST_CATALOGUE="true"
    )
    assert server.chat(script({"text": "Fine."})).prose == "Fine."
    assert f"curl -N {server.url}/chat -d" in server.call("GET", "/").body.decode()


@pytest.mark.extended
def test_the_installed_command_prints_its_version(shared_lab):
    version = subprocess.check_output([BIN / "analyst-stream", "--version"], env=shared_lab.environment(), text=True)
    assert version == f"analyst-stream {service.__version__}\n"


def test_the_commands_flags(lab, start):
    server = start("--workspace", "other data", ANALYST_TOKN="hush")
    assert [line["detail"].split()[0] for line in server.logged("unknown_setting")] == ["ANALYST_TOKN"]
    assert "--workspace" in server.logged("workspace_missing")[0]["detail"] and "hush" not in server.log()
    (lab.root / "other data").mkdir()
    assert server.call("GET", "/files").json() == {"files": []}
    assert {each.laddr.ip for each in psutil.Process(server.process.pid).net_connections()} == {"127.0.0.1"}


@pytest.mark.extended
def test_locust_counts_an_error_ending_as_a_failure_and_a_503_apart(lab, start):
    if not (BIN / "locust").exists():
        pytest.skip("locust is not installed: `make load` installs it")
    server = start(ANALYST_WARM_ENGINES=1, ANALYST_TOKEN="sesame", ANALYST_MAX_CONCURRENCY=1, ANALYST_QUEUE_SECONDS=0)
    question = script({"text": "Going on. ", "tools": [["Glob", {"pattern": "*"}]]}, {"status": 400})
    flags = ["--users=3", "--spawn-rate=3", "--run-time=1s", "--stop-timeout=30", f"--csv={lab.root}/load"]
    done = locust(lab, server.url, *flags, "--token=sesame", f"--question={question}", capture_output=True)
    with (lab.root / "load_stats.csv").open() as file:
        failed = {row["Name"]: row["Failure Count"] != "0" for row in csv.DictReader(file) if row["Type"]}
    assert failed == {"first event": False, "first text": False, "refused (503)": False, "whole turn": True}
    assert done.returncode == 1 and b"model_error" in done.stderr


@pytest.mark.extended
def test_a_host_program_keeps_its_logging_and_signals_and_can_use_the_docs_test_client(lab):
    (lab.root / "key").write_text("offline-key-in-a-file\n")
    recipe = re.search(r"```python\n(.*TestClient.*?)```", (PROJECT / "docs/deploy.md").read_text(), re.DOTALL)[1]
    code = f"""{recipe}
import asyncio, logging, os, signal
with client:  # a second start
    look = {script(bash("echo $ANTHROPIC_API_KEY"))!r}
    print("offline-key-in-a-file" in client.post("/chat", json={{"message": look}}).text)
    client.post("/chat", json={{"message": {script(bash("sleep 99"))!r}, "stream": False, "detach": True}})
async def another_server():
    async with app.router.lifespan_context(app):
        print(signal.getsignal(signal.SIGTERM).name)
asyncio.run(another_server())
print([logging.getLogger(name).handlers for name in ("", "asyncio", "claude_agent_sdk")])
for variables in ({{"ANALYST_TOKEN_FILE": "missing"}}, {{"ANALYST_TOKEN_FILE": "key", "PATH": "workspace"}}):
    os.environ.update(variables)
    try:
        create_app(Settings(workspace="workspace"))
    except ValueError as error:
        print(str(error).split()[0])
print(TestClient(create_app(Settings(sandbox="off"))).get("/files").status_code)"""
    code = code.replace(
        'Settings(workspace="workspace")', 'Settings(sandbox="off", shutdown_seconds=0, warm_engines=1)', 1
    )
    env = lab.environment(ANTHROPIC_API_KEY=None, ANTHROPIC_API_KEY_FILE=lab.root / "key")
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=lab.root, capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "True\nSIG_DFL\n[[], [], []]\nANALYST_TOKEN_FILE\nPATH\n401\n", done.stderr
    assert done.stderr.count('"outcome": "shutting_down"') == 1
    eventually(lambda: not lab.processes())


@pytest.mark.extended
def test_the_demos_approval_plan_and_json_lines_work(server, shared_lab):
    program("curl"), program("jq")
    lines = lines_to_paste(f"127.0.0.1:{server.port}", "").splitlines()[len(QUESTIONS) :]
    code = "\n".join(line for line in lines if line.startswith(" "))
    printed = subprocess.check_output(["bash", "-ec", code], env=shared_lab.environment(), text=True)
    for words in ('"approval_id"', "**Millpond** took the most in March", "Shall I go ahead?", "/revenue.png"):
        assert words in printed
    assert json.loads(printed.splitlines()[-1])["output"] == {"name": "Millpond", "revenue": 67259.95}


def test_secrets_come_from_files_as_an_editor_saves_them(lab, start):
    (lab.root / "token").write_bytes(b"\xef\xbb\xbfsesame-token\r\n")
    (lab.root / "key").write_text("offline-key-in-a-file\n")
    files = {"ANALYST_TOKEN_FILE": lab.root / "token", "ANTHROPIC_API_KEY_FILE": lab.root / "key"}
    server = start(ANTHROPIC_API_KEY=None, **files)
    assert server.call("GET", "/files").refusal() == (401, "unauthorized")
    server.headers = {"Authorization": "Bearer sesame-token"}
    assert server.chat(script(bash("echo $ANTHROPIC_API_KEY"))).results == ["offline-key-in-a-file"]
    assert not server.logged("unknown_setting")
