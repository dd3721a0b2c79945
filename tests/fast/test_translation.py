"""The translation of SDK messages into events, with no engine and no server."""

import json

import claude_agent_sdk as sdk
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.api_errors import API_ERRORS
from tests.support.grammar import Story
from tests.support.messages import INIT, api_retry, cut_call, result, said, tool_call, whole_call
from translator import Totals, Translation, clip, too_deep


def tell(*messages, turn=None):
    turn = turn or Translation()
    events = [event for message in messages for event in turn.feed(message)]
    return Story([*events, turn.ending([], 1)])


def test_prose_is_sent_once_and_the_reply_is_what_follows_the_last_tool():
    story = tell(INIT, *whole_call("Let ", "me. "), *tool_call(), *whole_call("It ", "is 4."), result())
    assert [event["text"] for event in story.of("text_delta")] == ["Let ", "me. ", "It ", "is 4."]
    assert story.ending["reply"] == "It is 4."
    assert story.ending["usage"]["output_tokens"] == 7


def test_cost_is_the_turns_share_of_the_running_total():
    turn = Translation()
    turn.bill.totals = Totals(0.1)
    assert tell(INIT, result(cost=0.3), turn=turn).ending["total_cost_usd"] == 0.2


def test_a_picture_becomes_a_placeholder():
    content = [{"type": "text", "text": "seen"}, {"type": "image", "source": {"data": "A" * 9999}}]
    assert tell(INIT, *tool_call(content), result()).results == ["seen\n[image]"]


def test_the_engines_notes_to_the_model_are_not_prose():
    notes = [sdk.UserMessage([sdk.TextBlock("Resume directly")]), sdk.UserMessage("a summary")]
    assert tell(INIT, *notes, result()).prose == ""


def test_a_blank_block_is_no_retry():
    assert tell(INIT, *whole_call("\n\n"), *tool_call(), *whole_call("Hi"), result()).of("retry") == []


@pytest.mark.parametrize(
    ("kind", "subtype", "code"),
    [
        ("authentication_failed", "success", "model_auth"),
        ("rate_limit", "success", "model_unavailable"),
        ("server_error", "success", "model_unavailable"),
        ("billing_error", "success", "model_error"),
        ("something_new", "success", "model_error"),
        (None, "error_max_turns", "max_steps"),
        (None, "error_max_budget_usd", "max_budget"),
        (None, "error_during_execution", "engine_failed"),
    ],
)
def test_a_failure_has_its_code_and_none_of_the_engines_words(kind, subtype, code):
    complaint = [said(sdk.TextBlock("at gateway:99"), error=kind)] if kind else []
    story = tell(INIT, *complaint, result(subtype, failed=True))
    assert (story.outcome, story.ending["total_cost_usd"]) == (code, 0.25)
    assert "gateway" not in json.dumps(story.events)


@pytest.mark.parametrize("name", API_ERRORS)
def test_a_failure_of_the_model_api_has_its_own_advice(name):
    API_ERRORS[name].check(tell(INIT, *API_ERRORS[name].recorded))


def test_one_refused_key_may_be_a_login_refreshing_but_two_are_final():
    assert tell(INIT, api_retry(401), *whole_call("Hi"), result()).outcome == "complete"
    assert tell(INIT, api_retry(401), api_retry(401)).outcome == "model_auth"


def test_waiting_for_retries_stays_under_a_minute():
    story = tell(INIT, *[api_retry(429, 20_000)] * 5)
    assert [event["attempt"] for event in story.of("retry")] == [1, 2]
    assert story.outcome == "model_unavailable"


def test_a_stopped_engine_tells_only_that_the_turn_began_and_its_cost():
    turn = Translation()
    messages = (INIT, *whole_call("Late."), *tool_call("refused"), result(failed=True))
    events = [event for message in messages for event in turn.feed_stopped(message)]
    assert events == [{"type": "session_start", "session_id": "s"}]
    assert (turn.failure, turn.bill.cost) == (None, 0.25)


words = st.lists(st.text(min_size=1, max_size=4), max_size=3)
failed_tries = st.lists(st.tuples(words, st.booleans()), max_size=3)
model_calls = st.lists(st.tuples(failed_tries, words, st.booleans()), min_size=1, max_size=4)


def messages_for(calls):
    yield INIT
    for index, (failures, answer, unstreamed) in enumerate(calls):
        if index:
            yield from tool_call()
        for lost, announced in failures:
            yield from cut_call(*lost) + [api_retry()] * announced
        yield from [said(sdk.TextBlock("".join(answer)))] if unstreamed else whole_call(*answer)
    yield result()


@given(model_calls)
def test_whatever_is_cut_the_client_ends_up_with_exactly_the_kept_prose(calls):
    story = tell(*messages_for(calls))
    answers = ["".join(answer) for _, answer, _ in calls]
    assert (story.prose, story.ending["reply"]) == ("".join(answers), ["", *filter(str.strip, answers)][-1])
    assert len(story.of("retry")) == sum(len(failures) for failures, _, _ in calls)


@given(model_calls, st.data())
def test_an_engine_that_dies_at_any_point_gives_one_error(calls, data):
    messages = list(messages_for(calls))
    assert tell(*messages[: data.draw(st.integers(0, len(messages) - 1))]).outcome == "engine_failed"


@given(st.text(min_size=1, max_size=3), st.sampled_from([0, 1, 1999, 2000, 2001, 9000]))
def test_clipping_keeps_2000_characters_and_counts_the_rest(unit, length):
    text = (unit * length)[:length]
    expected = text if length <= 2000 else f"{text[:2000]}\n… clipped {length - 2000} chars"
    assert clip({"a": [text, 5, None, {"b": text}]}) == {"a": [expected, 5, None, {"b": expected}]}


def test_progress_renews_the_allowance_for_retries():
    slow_step = [api_retry(429, 25_000), api_retry(429, 25_000), *tool_call()]
    assert tell(INIT, *slow_step * 4, result()).outcome == "complete"


def test_a_clipped_result_keeps_its_end():
    (event,) = tell(INIT, *tool_call("x" * 5000 + "Total: 7"), result()).of("tool_result")
    assert event["tail"] == "x" * 492 + "Total: 7"


def test_an_input_that_is_not_too_deep_is_not_clipped():
    deepest, deeper = (json.loads("[" * levels + "]" * levels) for levels in (200, 201))
    assert not too_deep(deepest) and clip(deepest) == deepest and too_deep(deeper)
