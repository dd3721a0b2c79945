"""`make demo`: the real service, engine and tools, with the offline model in place of Claude."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time

from tests.demo.answers import CHART, DATABASE_CHART, MARCH, QUESTIONS
from tests.support.offline import BIN, PROJECT, environment, listening, offline_model
from translator import Bounds, Sandbox

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "revenue": {"type": "number"}}}


def lines_to_paste(host, auth, questions=QUESTIONS):
    def ask(**fields):
        return f"  curl -N {host}/chat{auth} -d '{json.dumps(fields)}'"

    def then(reply):
        return f"  jq '{{session_id, {reply}}}' <<<\"$last\" | curl -N {host}/chat{auth} -d @-"

    def keep(**fields):
        body = json.dumps(fields | {"stream": False})
        return f"  last=$(curl -s {host}/chat{auth} -d '{body}'); jq . <<<\"$last\""

    return "\n".join(
        [
            *(ask(message=question) for question in questions),
            "\nAn approval, then a yes (with jq):\n",
            keep(message=MARCH, mode="approve"),
            then("approve: .approval.approval_id"),
            "\nA plan, then go:\n",
            keep(message=CHART, mode="plan"),
            then('message: "Go ahead."'),
            "\nAn answer in JSON:\n",
            ask(message=MARCH, stream=False, output_schema=SCHEMA),
        ]
    )


def unless_no_sandbox_works():
    """Return the variables that turn the sandbox off if none works here. The demo runs only its own fixed commands."""
    try:
        Sandbox.choose("auto", Bounds(PROJECT / "workspace"))
    except ValueError as reason:
        print(f"The demo runs with no sandbox: {reason}.")
        return {"ANALYST_SANDBOX": "off"}
    return {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    if not 0 < port <= 65535:
        sys.exit("PORT must be between 1 and 65535.")
    if listening(port):
        sys.exit(f"Port {port} is taken. Try: make demo PORT={port + 1}")
    settings = {name: value for name, value in os.environ.items() if name.startswith("ANALYST_")}
    auth = ' -H "Authorization: Bearer $ANALYST_TOKEN"' if "ANALYST_TOKEN" in settings else ""
    with tempfile.TemporaryDirectory(prefix="demo-home-") as home, offline_model() as model_port:
        env = environment(home, model_port) | unless_no_sandbox_works() | settings
        service = subprocess.Popen([BIN / "analyst-stream", f"--port={port}"], env=env, cwd=PROJECT, process_group=0)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: service.send_signal(signal.SIGINT))
        while service.poll() is None and not listening(port):
            time.sleep(0.05)
        if service.poll() is None:
            print("\nThe model is scripted; everything else is real. In another terminal, paste one of these:\n")
            has_database = any(name.startswith("ANALYST_DATABASE_URL") for name in settings)
            print(lines_to_paste(f"localhost:{port}", auth, [*QUESTIONS, *[DATABASE_CHART] * has_database]))
            print("\nCtrl-C stops the demo.\n", flush=True)
        return service.wait()


if __name__ == "__main__":
    sys.exit(main())
