"""The OpenAPI spec and the reference pages, checked against the running service."""

import re
from dataclasses import fields
from typing import get_args

import jsonschema
import pytest
import yaml

import service
import translator
from tests.support.offline import PROJECT
from tests.support.offline_model import TOO_LONG, bash, script, tool

SPEC = yaml.safe_load((PROJECT / "docs/openapi.yaml").read_text())
SCHEMAS = SPEC["components"]["schemas"]
LATER_EVENT = {"$ref": "#/components/schemas/LaterEvent"}


def closed(part):
    """Return a strict copy of part of the spec, which allows no field, value or event that it does not list.

    The published spec leaves room for later releases, and so would accept an undocumented one.
    """
    if isinstance(part, list):
        return [closed(each) for each in part if each != LATER_EVENT]
    if not isinstance(part, dict):
        return part
    shut = {"enum" if key == "examples" else key: closed(value) for key, value in part.items()}
    return shut | ({"additionalProperties": False} if "properties" in part else {})


def validate(value, schema):
    root = schema | {"components": closed(SPEC["components"])}
    jsonschema.Draft202012Validator(root, format_checker=jsonschema.FormatChecker()).validate(value)


def documented(route, method, status):
    response = SPEC["paths"][route][method.lower()]["responses"][str(status)]
    return SPEC["components"]["responses"][response["$ref"].rpartition("/")[2]] if "$ref" in response else response


@pytest.mark.extended
def test_every_kind_of_event_validates(server):
    busy = {"thinking": "Hm.", "text": "Looking. ", "tries": [{"status": 529}], **bash("seq 999 | tee openapi.md")}
    session_id, events = None, []
    for steps, fields_ in [
        ([busy], {}),
        ([bash("rm openapi.md")], {}),
        ([{"text": "A plan.", "tries": [TOO_LONG]}], {"mode": "plan"}),
        ([tool("StructuredOutput", total=1)], {"output_schema": {"type": "object"}}),
        ([{"status": 400}], {}),
        ([bash("true")], {"mode": "approve"}),
    ]:
        story = server.chat(script(*steps), session_id=session_id, **fields_)
        session_id, events = story.session_id, events + story.events
    validate(server.call("GET", f"/sessions/{session_id}").json(), {"$ref": "#/components/schemas/Session"})
    schema = documented("/chat", "POST", 200)["content"]["text/event-stream"]["x-itemSchema"]
    for event in events:
        validate(event, schema)
    assert len({event["type"] for event in events}) == len(closed(SCHEMAS["Event"])["anyOf"])


def test_every_routes_answers_validate(server):
    unknown = "00000000-0000-4000-8000-000000000000"
    refused_by_the_api = {"type": "object", "properties": {"net sales": {}}}
    running = server.ask(script(bash("sleep 99")), detach=True, stream=False).finish().json()["session_id"]
    calls = [
        (202, "POST", "/chat", {"message": script(), "stream": False, "detach": True}),
        (409, "DELETE", f"/sessions/{running}"),
        (200, "POST", f"/sessions/{running}/stop"),
        (409, "POST", f"/sessions/{running}/stop"),
        (409, "POST", "/chat", {"session_id": running, "approve": "x", "stream": True}),
        (422, "POST", "/chat", {"message": "hi", "stream": False, "output_schema": {"type": "object", "odd": 1}}),
        (200, "GET", f"/sessions/{running}/events"),
        (200, "GET", f"/sessions/{running}"),
        (200, "GET", "/sessions"),
        (204, "DELETE", f"/sessions/{running}"),
        (404, "GET", f"/sessions/{running}/events"),
        (200, "POST", "/chat", {"message": script(), "stream": False, "session_id": None}),
        (424, "POST", "/chat", {"message": script({"status": 400}), "stream": False}),
        (424, "POST", "/chat", {"message": script(), "stream": False, "output_schema": refused_by_the_api}),
        (400, "POST", "/chat", "{"),
        (403, "POST", "/chat", "{}", {"Origin": "https://other.example"}),
        (404, "POST", "/chat", {"message": "hi", "session_id": unknown, "stream": True}),
        (413, "POST", "/chat", " " * (service.MAX_BODY_BYTES + 1)),
        (422, "POST", "/chat", "{}"),
        (201, "PUT", "/files/openapi.txt", "one"),
        (204, "PUT", "/files/openapi.txt", "two"),
        (415, "PUT", "/files/openapi.txt", "x", {"Content-Type": "multipart/form-data"}),
        (415, "PUT", "/files/openapi.txt", "x", {"Content-Encoding": "gzip"}),
        (400, "PUT", "/files/openapi.txt", "x", {"Content-Range": "bytes 3-3/4"}),
        (412, "PUT", "/files/openapi.txt", "x", {"If-Unmodified-Since": "Sat, 01 Jan 2000 00:00:00 GMT"}),
        (422, "PUT", "/files/openapi.txt", ""),
        (200, "GET", "/files/openapi.txt"),
        (304, "GET", "/files/openapi.txt", None, {"If-None-Match": "*"}),
        (412, "PUT", "/files/openapi.txt", "x", {"If-None-Match": "*"}),
        (206, "GET", "/files/openapi.txt", None, {"Range": "bytes=0-1"}),
        (416, "GET", "/files/openapi.txt", None, {"Range": "bytes=9-"}),
        (204, "DELETE", "/files/openapi.txt"),
        (404, "GET", "/files/openapi.txt"),
        (200, "GET", "/files"),
        (200, "GET", "/healthz"),
        (200, "GET", "/"),
    ]
    called = set()
    for status, method, path, *rest in calls:
        answer, route = (
            server.call(method, path, *rest),
            re.sub("(?<=/files/).+", "{path}", path.replace(running, "{id}")),
        )
        content = documented(route, method, status).get("content", {"*/*": {}})
        assert answer.status == status and {"*/*", answer.headers.get_content_type()} & set(content)
        if answer.headers.get_content_type() == "application/json":
            validate(answer.json(), content["application/json"]["schema"])
        if rest and isinstance(rest[0], dict):
            validate(rest[0], SCHEMAS["Question"])
        called.add((route, method.lower()))
    assert called == {
        (route, method) for route, item in SPEC["paths"].items() for method in item.keys() - {"parameters"}
    }


@pytest.mark.parametrize(
    "event",
    [
        {"type": "later"},
        {"type": "compacting", "later": 1},
        {"type": "error", "code": "later", "message": "Later."},
        {"type": "artifact_update", "path": "a", "kind": "later", "size": 1},
    ],
)
def test_a_later_release_fits_the_spec_but_not_these_tests(event):
    jsonschema.validate(event, SCHEMAS["Event"] | {"components": SPEC["components"]})
    with pytest.raises(jsonschema.ValidationError):
        validate(event, {"$ref": "#/components/schemas/Event"})


def test_the_pages_name_every_code_and_setting():
    codes = {*service.STATUSES, *get_args(translator.Code)}
    assert codes == {code for name in ("Error", "Refusal") for code in SCHEMAS[name]["properties"]["code"]["examples"]}
    assert codes <= set(re.findall(r"`(\w+)`", (PROJECT / "docs/api.md").read_text()))
    rows = re.findall(r"^\| `ANALYST_(\w+)`", (PROJECT / "docs/deploy.md").read_text(), re.MULTILINE)
    assert set(rows) == {each.name.upper() for each in fields(service.Settings)}
    assert set(service.FIELDS) == set(SCHEMAS["Question"]["properties"])
    assert SPEC["info"]["version"] == service.__version__
