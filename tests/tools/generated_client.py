"""`make client`: generates a Python client from docs/openapi.yaml, and uses it on a running service."""

import importlib
import inspect
import io
import subprocess
import sys

from tests.support.lab import open_lab
from tests.support.offline import BIN, PROJECT
from tests.support.offline_model import bash, script, tool

PACKAGE = "analyst_client"
TOKEN = "sesame"
NAME = "in/café #1 100%.bin"
CONTENT = bytes(range(256))
SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}, "required": ["size"]}


def generate(folder):
    command = [BIN / "openapi-python-client", "generate", "--fail-on-warning", "--meta", "none"]
    command += ["--path", PROJECT / "docs/openapi.yaml", "--output-path", folder / PACKAGE]
    subprocess.run(command, env={"PATH": str(BIN), "LANG": "C.UTF-8"}, check=True)  # it looks for ruff on the PATH
    sys.path.insert(0, str(folder))


class Generated:
    """A wrapper that imports the generated package at run time, since it does not exist before."""

    def __init__(self, url):
        package = importlib.import_module(PACKAGE)
        self.models = importlib.import_module(f"{PACKAGE}.models")
        self.File = importlib.import_module(f"{PACKAGE}.types").File
        self.client = package.AuthenticatedClient(
            url, TOKEN, timeout=60, raise_on_unexpected_status=True, httpx_args={"trust_env": False}
        )

    def call(self, operation, *path, status=200, **arguments):
        module = importlib.import_module(f"{PACKAGE}.api.default.{operation}")
        response = module.sync_detailed(*path, client=self.client, **arguments)
        assert response.status_code == status, (operation, response)
        return response.parsed

    def chat(self, status=200, **fields):
        return self.call("chat", status=status, body=self.models.Question(stream=False, **fields))

    def upload(self, name, content, **arguments):
        return self.call("upload_file", name, body=self.File(io.BytesIO(content)), **arguments)


def files_go_up_and_come_back(api):
    api.upload(NAME, CONTENT, status=201)
    assert api.upload(NAME, b"other", if_none_match="*", status=412).code == "changed"
    assert [(each.path, each.size) for each in api.call("list_files", prefix="in/").files] == [(NAME, len(CONTENT))]
    assert api.call("download_file", NAME).payload.read() == CONTENT
    api.call("delete_file", "in", recursive=True, status=204)
    assert api.call("download_file", NAME, status=404).code == "not_found"


def an_approved_call_leads_to_an_answer_that_fits_a_schema(api):
    command = "echo '[4]' > $OUT/size.json"
    question = script(bash(command), tool("StructuredOutput", size=4))
    schema = api.models.QuestionOutputSchemaType0.from_dict(SCHEMA)
    asked = api.chat(message=question, mode=api.models.Mode.APPROVE, output_schema=schema)
    folder = f"out/{asked.session_id}"
    assert asked.approval.tool_input["command"] == command.replace("$OUT", folder)
    assert api.call("read_session", asked.session_id).approval == asked.approval

    done = api.chat(session_id=asked.session_id, approve=asked.approval.approval_id, output_schema=schema)
    assert (done.output.to_dict(), done.files) == ({"size": 4}, [f"{folder}/size.json"])
    assert api.call("download_file", done.files[0]).payload.read() == b"[4]\n"

    history = api.call("read_session", asked.session_id)
    kinds = [type(event).__name__ for event in history.events]
    assert kinds == ["UserMessage", "ToolUseStart", "ToolResult", "TextDelta"], kinds
    assert (history.events[0].text, history.approval) == (question, None)
    assert [(turn.message, turn.ending) for turn in history.turns] == [(question, asked), (None, done)]


def a_detached_turn_is_listed_stopped_and_read(api):
    session_id = api.chat(message=script(bash("sleep 99")), detach=True, status=202).session_id
    assert [each.session_id for each in api.call("list_sessions").sessions if each.running] == [session_id]
    assert api.call("stop", session_id).code == "stopped"
    assert '"code": "stopped"' in api.call("rejoin", session_id)
    assert api.call("health").problem is None


def failures_have_their_codes(api):
    assert api.chat(message=" ", status=422).code == "invalid"
    assert api.chat(message=script({"status": 400}), status=424).code == "model_error"


def a_stream_is_never_asked_for_by_accident(api):
    assert inspect.signature(api.models.Question).parameters["stream"].default is inspect.Parameter.empty


def a_later_release_can_be_read(api):
    assert api.models.Error.from_dict({"type": "error", "code": "later", "message": "Later."}).code == "later"
    session_id = api.chat(message=script()).session_id
    history = api.call("read_session", session_id).to_dict() | {"later": 1}
    assert api.models.Session.from_dict(history).to_dict() == history


CHECKS = (
    files_go_up_and_come_back,
    an_approved_call_leads_to_an_answer_that_fits_a_schema,
    a_detached_turn_is_listed_stopped_and_read,
    failures_have_their_codes,
    a_stream_is_never_asked_for_by_accident,
    a_later_release_can_be_read,
)


def main():
    with open_lab() as lab:
        generate(lab.root)
        api = Generated(lab.start(ANALYST_TOKEN=TOKEN, ANALYST_WARM_ENGINES=1).url)
        with api.client:
            for check in CHECKS:
                check(api)
                print("ok ", check.__name__.replace("_", " "))


if __name__ == "__main__":
    main()
