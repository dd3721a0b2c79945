"""The docs' commands and client code, run by the real curl, jq, httpie, Python and Node."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.demo.answers import MARCH
from tests.support.grammar import Story
from tests.support.lab import eventually, free_port
from tests.support.manual import example, program
from tests.support.offline import PROJECT
from tests.support.offline_model import bash, gate, model_calls, script
from tests.support.relay import dropping_relay

pytestmark = pytest.mark.extended

ANSWER = "**Millpond** took the most in March: 67,259.95"
CLIENTS = "docs/clients.md"


@pytest.fixture
def run(server, shared_lab, tmp_path):
    """Yield a function that runs an example as if pasted in a terminal, with the test's server for port 8000."""
    (tmp_path / "config.json").write_text('{"disable_update_warnings": true}')  # or httpie looks online
    terminal, keyboard = os.openpty()

    def run(code, *arguments, interpreter=("sh", "-e"), name="example", port=server.port, typed=""):
        os.write(terminal, typed.encode())
        (tmp_path / name).write_text(code.replace("localhost:8000", f"127.0.0.1:{port}"))
        env = shared_lab.environment(HTTPIE_CONFIG_DIR=tmp_path)
        command = [*interpreter, name, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=env, stdin=keyboard, capture_output=True, text=True, timeout=60
        )

    yield run
    os.close(terminal)
    os.close(keyboard)


def events(output):
    return [json.loads(line[6:]) for line in output.splitlines() if line.startswith("data: ")]


def javascript(heading, number=0):
    """Return a JavaScript recipe, preceded by the functions that the recipes for fetch share."""
    return example(CLIENTS, "With fetch", "js") + example(CLIENTS, heading, "js", number)


def quickly(code, step):
    """Replace the example's sample question, which is answered slowly, with a scripted step."""
    assert MARCH in code
    return code.replace(MARCH, json.dumps(script(step))[1:-1])


def test_the_readmes_stream_is_what_its_curl_line_prints(run):
    program("curl")
    story = Story(events(run(example("README.md", "analyst-stream", number=1)).stdout))
    printed = events(example("README.md", "analyst-stream", "text"))
    assert story.ending["reply"].startswith(ANSWER) and printed[-1]["reply"] == story.ending["reply"]
    assert {(each["type"], *each) for each in printed} == {(each["type"], *each) for each in story.events}


def test_six_people_running_the_readmes_chart_at_once_each_get_their_own(server, shared_lab, tmp_path):
    program("curl"), program("jq")
    code = example("README.md", "Bring data, get a chart").replace("localhost:8000", f"127.0.0.1:{server.port}")

    def person(number):
        (desk := tmp_path / str(number)).mkdir()
        (desk / "data.csv").write_text("a,b\n")
        subprocess.run(["sh", "-ec", code], cwd=desk, env=shared_lab.environment(), capture_output=True, check=True)
        answer = json.loads((desk / "answer.json").read_text())
        assert answer["files"] == [f"out/{answer['session_id']}/{name}" for name in ("revenue.png", "report.md")]
        return (desk / "chart.png").read_bytes()[:4]

    with ThreadPoolExecutor(6) as people:
        assert list(people.map(person, range(6))) == [b"\x89PNG"] * 6


def test_the_file_commands(run, tmp_path):
    program("curl")
    (tmp_path / "notes.csv").write_text("a,b\n")
    done = run(example("docs/api.md", "Files").replace("data.csv", "notes.csv"))
    assert "notes.csv" in [each["path"] for each in json.loads(done.stdout)["files"]]
    assert (tmp_path / "notes.csv").read_text() == "a,b\n"


def test_curl_with_jq(run):
    program("curl"), program("jq")
    code = example(CLIENTS, "Readable prose, with curl and jq")
    assert run(code).stdout.startswith(f"Adding up March. \n[Bash]\n{ANSWER}")
    assert "[model_error]" in run(quickly(code, {"status": 400})).stdout


def test_the_script_fails_when_the_turn_does(run):
    program("curl"), program("jq")
    code = example(CLIENTS, "A script that fails when the turn does")
    done = run(code, script({"text": 'It\'s "fine".'}))
    assert (done.returncode, done.stdout) == (0, 'It\'s "fine".\n')
    failures = [run(code, script({"status": 400})), run(code, " "), run(code, "hi", port=free_port())]
    for done, words in zip(failures, ("model API refused", "not blank", "no ending"), strict=True):
        assert (done.returncode, done.stdout) == (1, "") and words in done.stderr


def test_the_follow_up(run, shared_lab):
    program("curl"), program("jq")
    story = Story(events(run(example(CLIENTS, "A follow-up")).stdout))
    assert story.outcome == "complete" and MARCH in json.dumps(shared_lab.last_model_request()["messages"])


def test_httpie(run, shared_lab, tmp_path):
    (tmp_path / "data.csv").write_bytes(content := b"caf\xe9;1\r\n")
    streamed, unstreamed, upload = example(CLIENTS, "httpie").splitlines()
    assert Story(events(run(streamed).stdout)).ending["reply"].startswith(ANSWER)
    assert json.loads(run(unstreamed).stdout)["reply"].startswith(ANSWER)
    assert "stream:=false" in json.loads(run(unstreamed.replace(":=", "=")).stdout)["message"]
    assert run(upload).returncode == 0 and (shared_lab.workspace / "data.csv").read_bytes() == content


def test_python(run):
    code = example(CLIENTS, "Python, with httpx-sse", "python")
    done = run(quickly(code, {"text": "Très bien."}), interpreter=[sys.executable])
    assert (done.returncode, done.stdout) == (0, "Très bien.\n$0.0010\n")
    done = run(quickly(code, {"status": 400}), interpreter=[sys.executable])
    assert done.returncode == 1 and "model API refused" in done.stderr


def test_javascript(run):
    code, node = javascript("With fetch", 1), {"interpreter": [program("node")], "name": "ask.mjs"}
    done = run(quickly(code, {"text": "One 🌿 three.", "tries": [{"cut": 2}]}), **node)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "One 🌿 three.")
    looked = quickly(code, {"text": "Let me look.", **bash("true")})
    assert run(looked, **node).stdout.endswith("Let me look.\n\nDone.\n")
    done = run(quickly(code, {"status": 400}), **node)
    assert done.returncode == 1 and "model API refused" in done.stderr
    done = run(code.replace(MARCH, " "), **node)
    assert done.returncode == 1 and "not blank" in done.stderr


def test_curl_shows_events_while_the_turn_runs(server, shared_lab):
    message = script({"text": "Wait. "} | bash("until [ -e .curl-saw ]; do sleep 0.05; done"))
    command = [program("curl"), "-sN", f"{server.url}/chat", "-d", json.dumps({"message": message})]
    with subprocess.Popen(command, env={}, stdout=subprocess.PIPE, text=True) as curl:
        assert next(line for line in curl.stdout if "text_delta" in line) and curl.poll() is None
        (shared_lab.workspace / ".curl-saw").touch()
        assert events(curl.stdout.read())[-1]["type"] == "complete"


def test_a_batch_is_killed_and_run_again_without_paying_twice(run, server, folder, tmp_path):
    def question(name, step):
        answer = {"tools": [["StructuredOutput", {"name": name, "revenue": 1}]]}
        return script(bash(f"echo {name} >> {folder}/runs"), step, answer)

    waiting = question("b", bash(f"touch {folder}/here; until [ -e {folder}/go ]; do sleep 0.02; done"))
    questions = [question("a", bash("true")), waiting, "", question("c", {"status": 400})]
    (tmp_path / "questions.txt").write_text("\r\n".join(questions), "utf-8-sig")
    code = example(CLIENTS, "A batch that can be killed and run again", "python")
    (tmp_path / "first.py").write_text(code.replace("localhost:8000", f"127.0.0.1:{server.port}"))
    with subprocess.Popen([sys.executable, "first.py", "march"], cwd=tmp_path, env={}) as first:
        eventually(lambda: (folder / "here").exists() and len(list(tmp_path.glob("march/*"))) == 2)
        first.kill()
    max(tmp_path.glob("march/*"), key=os.path.getmtime).write_text("")  # as if it was killed a moment sooner
    (folder / "go").touch()
    for _ in range(2):
        rows = map(json.loads, run(code, "march", interpreter=[sys.executable]).stdout.splitlines())
        assert [row["output"]["name"] if row["output"] else row["error"] for row in rows] == ["a", "b", "model_error"]
    assert (folder / "runs").read_text().split() == ["a", "b", "c"]


def test_a_reloaded_page_shows_every_turn_once_and_follows_the_last(run, server, folder):
    asked = [script({"text": "One."}), script({"status": 400}), script({"text": "Two.", **gate(f"{folder}/go")})]
    session_id = server.chat(asked[0]).session_id
    server.chat(asked[1], session_id=session_id)
    running = server.ask(asked[2], session_id=session_id)
    eventually(lambda: server.history(session_id).of("tool_use_start"))
    follow = javascript("Rejoin after a drop").partition("\nconst started")[0]
    use = f"""import {{ writeFileSync }} from "node:fs";
await openConversation("{session_id}", (events) => {{
  console.log(JSON.stringify(events));
  if (events.at(-1).type === "tool_use_start") writeFileSync("{folder}/go", "");
}});"""
    code = follow + example(CLIENTS, "A page that reloads", "js") + use
    done = run(code, interpreter=[program("node")], name="page.mjs")
    drawings = [json.loads(line) for line in done.stdout.splitlines()]
    for drawn in drawings:
        assert [event["text"] for event in drawn if event["type"] == "user_message"] == asked
        assert "One.Two.Done.".startswith("".join(event["text"] for event in drawn if event["type"] == "text_delta"))
    endings = [event for event in drawings[-1] if event["type"] in ("complete", "error")]
    assert endings == server.history(session_id).endings and endings[-1] == running.story().ending


def test_a_job_is_collected_later_or_stopped(run):
    program("curl"), program("jq")
    begin, later = (example(CLIENTS, "Start a job, then collect it or stop it", number=number) for number in (0, 1))
    collect, read, stop = later.splitlines()
    ending, history = map(json.loads, run(f"{begin}{collect}\n{read}").stdout.splitlines())
    assert ending["reply"].startswith(ANSWER) and history["events"][0]["text"] == MARCH
    assert json.loads(run(quickly(begin, bash("sleep 99")) + stop).stdout)["code"] == "stopped"


def test_curls_retry_after_a_timeout_pays_once(run, folder):
    program("curl"), program("openssl")
    code = quickly(example(CLIENTS, "A safe retry"), bash(f"echo ran >> {folder}/runs; sleep 1"))
    done = run(code.replace("--max-time 60", "--max-time 0.5").replace("--retry 10", "--retry 30"))
    assert "timed out" in done.stderr and json.loads(done.stdout)["type"] == "complete"
    assert (folder / "runs").read_text() == "ran\n"


def test_the_approval_loop(run, folder):
    program("curl"), program("jq")
    question = script(bash(f"touch {folder}/first"), bash(f"touch {folder}/second"))
    done = run(example(CLIENTS, "Ask y/n at each approval"), question, typed="Y\nn\n")
    assert done.stdout.count("Run it?") == 2 and done.stdout.endswith("Then I will leave it.\n")
    assert os.listdir(folder) == ["first"]


def test_plan_then_go(run):
    program("curl"), program("jq")
    assert f"Shall I go ahead?\n{ANSWER}" in run(example(CLIENTS, "Plan, then go")).stdout


def test_a_typed_answer(run):
    done = run(example(CLIENTS, "A typed answer in Python", "python"), interpreter=[sys.executable])
    assert done.stdout == "name='Millpond' revenue=67259.95\n"


@pytest.mark.parametrize("kind", ["fetch", "EventSource"])
def test_rejoining_after_a_drop_gives_each_event_once(run, server, kind):
    node = [program("node"), "--experimental-eventsource"]
    if subprocess.run([*node, "-e", ""], capture_output=True).returncode:
        node = node[:1] if kind == "fetch" else pytest.skip("this Node has no EventSource")
    code = quickly(javascript("Rejoin after a drop"), {"text": "word " * 20, "pace": 0.02})
    if kind == "EventSource":
        code = code.partition("await follow(")[0] + example(CLIENTS, "Rejoin after a drop", "js", 1)
        # Unlike a page, Node would exit while it waits to reconnect.
        code += "const open = setInterval(() => source.readyState === source.CLOSED && clearInterval(open), 50);"
    with dropping_relay(server.port, after=b"text_delta") as relay:
        done = run(code, interpreter=node, name="rejoin.mjs", port=relay.port)
    assert done.returncode == 0 and Story(map(json.loads, done.stdout.splitlines())).prose == "word " * 20
    assert relay.dropped


def test_a_chart_is_fetched_with_a_token(run, start):
    server = start(ANALYST_TOKEN="sesame")
    server.call("PUT", "/files/out/caf%C3%A9%20%231.png", b"pixels", {"Authorization": "Bearer sesame"})
    use = """const blob = await (await fetch(await chartUrl("out/café #1.png", "sesame"))).blob();
console.log(blob.type, await blob.text());"""
    code = javascript("Show a chart in a page that has a token") + use
    assert run(code, interpreter=[program("node")], name="chart.mjs", port=server.port).stdout == "image/png pixels\n"


# The browser globals that fetch-event-source needs.
PAGE = "globalThis.window = globalThis; globalThis.document = new EventTarget();\n"
LIBRARY = "@microsoft/fetch-event-source"


@pytest.fixture
def run_with_library(run, tmp_path):
    if not (modules := PROJECT / ".venv/js/node_modules").joinpath(LIBRARY).exists():
        pytest.skip(f"{LIBRARY} is not installed: make install-js")
    (tmp_path / "node_modules").symlink_to(modules)
    return lambda code, **options: run(PAGE + code, interpreter=[program("node")], name="page.mjs", **options)


@pytest.fixture
def pinging_server(start):
    return start(patch={"service.KEEP_ALIVE_SECONDS": 0.1}, ANALYST_WARM_ENGINES=1)


def with_a_pause(code, name):
    return quickly(code, {"text": "One two three.", "pace": 0.3, "count": name})


def test_fetch_event_source_pays_once_through_a_keep_alive_and_a_drop(run_with_library, pinging_server, lab):
    noting_posts = 'const real = fetch; fetch = (...request) => { console.error("POST"); return real(...request); };'
    code = noting_posts + with_a_pause(example(CLIENTS, LIBRARY, "js"), "recipe")
    with dropping_relay(pinging_server.port, after=b"text_delta") as relay:
        done = run_with_library(code, port=relay.port)
    story = Story(map(json.loads, done.stdout.splitlines()))
    assert (done.returncode, story.outcome, story.prose) == (0, "complete", "One two three.")
    assert done.stderr.split() == ["POST", "POST"] and model_calls(lab)["recipe"] == 1


def test_fetch_event_source_used_plainly_pays_again_at_a_keep_alive(run_with_library, pinging_server, lab):
    code = f"""import {{ fetchEventSource }} from "{LIBRARY}";
let errors = 0;
let modelSpoke = false;
await fetchEventSource("http://localhost:8000/chat", {{
  method: "POST",
  body: JSON.stringify({{ message: "{MARCH}" }}),
  onopen() {{ modelSpoke = false; }},
  onmessage({{ data }}) {{
    modelSpoke ||= data.includes("text_delta");
    if (modelSpoke) JSON.parse(data); // this server's keep-alives can come before the model is asked
  }},
  onerror() {{ if (++errors === 2) process.exit(); }}, // it would go on for ever
}});"""
    run_with_library(with_a_pause(code, "plain"), port=pinging_server.port)
    assert model_calls(lab)["plain"] == 2


def test_fetch_event_source_stops_at_a_refusal_a_failure_and_a_long_silence(run_with_library):
    code = example(CLIENTS, LIBRARY, "js")
    refused = run_with_library(code.replace(MARCH, " "))
    assert refused.returncode == 1 and "not blank" in refused.stderr
    failed = run_with_library(quickly(code, {"status": 400}))
    assert Story(map(json.loads, failed.stdout.splitlines())).outcome == "model_error"
    asleep = "let now = 0; Date.now = () => (now += 300_000);"  # for as long as a key lasts
    silent = run_with_library(asleep + code, port=free_port())
    assert silent.returncode == 1 and "fetch failed" in silent.stderr
