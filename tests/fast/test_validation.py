"""Validation of request bodies and settings, with no server."""

import json
import re
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service import FIELDS, Question, Refusal, Settings, frame, secret_for

any_text = st.text(st.characters(exclude_categories=()))
scalars = st.none() | st.booleans() | st.floats() | st.integers() | any_text | st.uuids().map(str)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(any_text, inner), max_leaves=4)


def refusal(raw):
    with pytest.raises(Refusal) as caught:
        Question.parse(raw if isinstance(raw, bytes) else json.dumps(raw).encode())
    return caught.value.code, caught.value.message


@given(st.binary() | st.dictionaries(st.sampled_from([*FIELDS, "x"]), values) | values)
def test_any_body_is_a_sound_question_or_a_refusal(body):
    try:
        question = Question.parse(body if isinstance(body, bytes) else json.dumps(body).encode())
    except Refusal as error:
        assert error.response().status_code in (400, 422)  # noqa: PT017
    else:
        assert (question.approve or question.message.strip()) and isinstance(question.stream, bool)
        assert question.session_id is None or str(uuid.UUID(question.session_id)) == question.session_id


@given(st.text(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]))
def test_a_body_saved_on_windows_reads_the_same(text, encoding):
    saved = json.dumps({"message": f"é{text}"}, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"
    assert Question.parse(saved.encode(encoding)) == Question(f"é{text}", None, True)


@pytest.mark.parametrize(
    ("body", "code", "cure"),
    [
        (b"", "bad_json", '{"message"'),
        (b"message=hi", "bad_json", "line 1 column 1"),
        (b"--boundary\r\nContent-Disposition: form-data", "bad_json", "PUT /files"),
        (b'{"message": "caf\xe9"}', "bad_json", "UTF-8"),
        pytest.param(b"[" * 100_000, "bad_json", "not JSON", id="deep"),
        pytest.param(b'{"stream": ' + b"9" * 5000 + b"}", "bad_json", "not JSON", id="long number"),
        (["hi"], "invalid", "object"),
        ({"message": None}, "invalid", "message"),
        ({"message": " \ufeff\u200b\n"}, "invalid", "blank"),
        ({"message": "hi", "stream": "false"}, "invalid", "stream:=false"),
        ({"message": "hi", "stream": 0}, "invalid", "stream"),
        ({"message": "hi", "sessionId": "x"}, "invalid", "sessionId"),
        ({"message": "hi", "session_id": ""}, "invalid", "session_id"),
        ({"message": "hi", "session_id": "../../x"}, "invalid", "UUID"),
        ({"message": "hi", "detach": "yes"}, "invalid", "detach:=true"),
        ({"message": "hi", "mode": "ask"}, "invalid", '"plan"'),
        ({"approve": "toolu_1"}, "invalid", "session_id"),
        ({"approve": True, "session_id": str(uuid.UUID(int=1))}, "invalid", "approval_id"),
        ({"approve": "a", "session_id": str(uuid.UUID(int=1)), "mode": "plan"}, "invalid", "plan"),
        ({"approve": "a", "session_id": str(uuid.UUID(int=1)), "message": "Yes"}, "invalid", "no message"),
        ({"message": "hi", "output_schema": '{"type": "object"}'}, "invalid", "not in quotes"),
        ({"message": "hi", "output_schema": {"type": "array"}}, "invalid", '"object"'),
        pytest.param({"message": "hi", "output_schema": {"type": "object", "title": "x" * 65536}}, "invalid", "64 KB"),
        *[({"message": "hi", "max_budget_usd": bad}, "invalid", "above 0") for bad in (0, True, "1", float("nan"))],
    ],
)
def test_a_refusal_names_the_cause(body, code, cure):
    assert refusal(body)[0] == code and cure in refusal(body)[1]


def test_null_means_absent_and_a_pasted_id_is_tidied():
    assert Question.parse(b'{"message": "hi", "session_id": null, "stream": null}') == Question("hi", None, True)
    known = str(uuid.UUID(int=0xABC))
    assert (
        Question.parse(json.dumps({"message": "hi", "session_id": f" {known.upper()}\r"}).encode()).session_id == known
    )


@given(any_text)
def test_a_frame_is_one_ascii_line(text):
    sent = frame({"type": "text_delta", "text": text}).decode("ascii")
    assert sent.splitlines() == [sent[:-2], ""] and json.loads(sent.removeprefix("data: ")) == json.loads(
        json.dumps({"type": "text_delta", "text": text})
    )


def test_settings_are_read_as_people_type_them():
    typed = {
        "ANALYST_TOOLS": "read, BASH,",
        "ANALYST_CORS_ORIGINS": "https://App.example:443/, http://localhost:5173",
        "ANALYST_TOKEN": "sesame\r\n",
        "ANALYST_ALLOW_ANONYMOUS": "True",
        "ANALYST_QUEUE_SECONDS": " 0.5",
        "ANALYST_WORKSPACE": "data/",
    }
    assert Settings.read(typed) == Settings(
        tools=("Read", "Bash"),
        cors_origins=("https://app.example", "http://localhost:5173"),
        token="sesame",
        allow_anonymous=True,
        queue_seconds=0.5,
        workspace=Path.cwd() / "data",
    )


@pytest.mark.parametrize(
    "assignment",
    [
        "TOKEN=",
        "TOKEN=sésame",
        "MODEL= ",
        "TOOLS=",
        "TOOLS=Read,Shell",
        "CORS_ORIGINS=localhost:3000",
        "CORS_ORIGINS=*",
        "SANDBOX=maybe",
        "ALLOW_ANONYMOUS=2",
        "MAX_CONCURRENCY=0",
        "MAX_STEPS=1.5",
        "WARM_ENGINES=-1",
        "MAX_BUDGET_USD=nan",
        "TIMEOUT_SECONDS=inf",
        "MAX_UPLOAD_BYTES=1GB",
        "WORKSPACE=/",
    ],
)
def test_a_bad_setting_stops_the_start_with_one_line_that_names_it(assignment):
    name, value = f"ANALYST_{assignment}".split("=")
    with pytest.raises(ValueError, match=rf"^{name}\b.*$"):
        Settings.read({name: value})


@given(st.sampled_from(list(Settings.__dataclass_fields__)), st.text(st.characters(codec="utf-8", min_codepoint=1)))
def test_any_setting_is_accepted_or_refused_with_one_line_that_names_it(name, value):
    variable = f"ANALYST_{name.upper()}"
    try:
        settings = Settings.read({variable: value})
    except ValueError as error:
        # The words after the name tell the service's own message from that of a stray ValueError.
        assert re.fullmatch(rf"{variable}( must | is empty| contains |=\* would ).*", str(error))  # noqa: PT017
    else:
        assert replace(settings, **{name: getattr(Settings(), name)}) == Settings()


@pytest.mark.parametrize("key", ["", "k" * 256])
def test_a_key_has_a_limit(key):
    with pytest.raises(Refusal, match="Idempotency-Key"):
        Question.parse(b'{"message": "hi"}', key)


@pytest.mark.parametrize("key", ["k", "k" * 255], ids=["shortest", "longest"])
def test_a_key_within_the_limit_is_kept(key):
    assert Question.parse(b'{"message": "hi"}', key).key == key


def test_a_retry_may_spell_its_fields_differently():
    first = Question.parse(b'{"message": "hi", "mode": "Plan ", "max_budget_usd": 1}')
    retry = Question.parse(b'{"max_budget_usd": 1.0, "stream": false, "message": "hi", "mode": "plan"}')
    assert first.fingerprint() == retry.fingerprint() != Question("hi").fingerprint()


def test_a_schema_is_measured_as_sent_and_as_the_engine_gets_it():
    def body(schema):
        return json.dumps({"message": "hi", "output_schema": schema}, ensure_ascii=False).encode()

    assert Question.parse(body({"type": "object", "title": "я" * 12_000})).output_schema
    named = {"$ref": "#/$defs/A", "$defs": {"A": {"type": "object", "title": "x" * 63_000}}}
    assert "120 KB" in refusal(body(named))[1]


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"token": ""}, "TOKEN"),
        ({"token": " ", "cors_origins": ("*",)}, "TOKEN"),
        ({"cors_origins": ("*",)}, "CORS_ORIGINS"),
        ({"cors_origins": "*"}, "CORS_ORIGINS"),
        ({"cors_origins": ["*"], "allow_anonymous": "false"}, "CORS_ORIGINS"),
        ({"sandbox": True}, "SANDBOX"),
        ({"max_concurrency": 0}, "MAX_CONCURRENCY"),
        ({"model": None}, "MODEL"),
        ({"workspace": Path("/")}, "WORKSPACE"),
    ],
)
def test_settings_made_in_code_obey_the_same_rules(values, name):
    with pytest.raises(ValueError, match=rf"^ANALYST_{name}\b"):
        Settings(**values)


def test_settings_made_in_code_are_tidied_as_variables_are():
    made = Settings(allow_anonymous="no", cors_origins="https://App.example/", workspace="data", max_steps=4.0)
    assert (made.local_only, made.cors_origins, made.max_steps) == (True, ("https://app.example",), 4)
    assert made.workspace == Path.cwd() / "data"


@pytest.mark.parametrize(
    ("content", "variable", "words"),
    [
        (None, None, "cannot be read"),
        (b"\n", None, "empty"),
        (b"\n", "", "empty"),
        (b"hush\nhush", None, "one line"),
        ("hush".encode("utf-16"), None, "one line"),
        (b"hush", "another", "differ"),
    ],
)
def test_a_bad_secret_file_stops_the_start_and_is_not_shown(tmp_path, content, variable, words):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    variables = {"ANALYST_TOKEN_FILE": str(tmp_path / "token")} | (
        {"ANALYST_TOKEN": variable} if variable is not None else {}
    )
    with pytest.raises(ValueError, match=f"ANALYST_TOKEN_FILE.*{words}") as refusal:
        Settings.read(variables)
    assert "hush" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["ANALYST_TOKEN", "ANTHROPIC_API_KEY"])
@pytest.mark.parametrize(("variable", "content"), [("", "hush\n"), ("hush", "\n"), ("hush", None)])
def test_an_empty_secret_gives_way_to_the_other(tmp_path, name, variable, content):
    (tmp_path / "secret").write_text(content or "")
    variables = {name: variable, f"{name}_FILE": str(tmp_path / "secret") if content else ""}
    assert secret_for(name, variables) == "hush"


def test_settings_do_not_show_the_token():
    assert "max_steps=7" in repr(Settings(token="hush", max_steps=7)) and "hush" not in repr(Settings(token="hush"))
