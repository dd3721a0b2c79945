"""What a client of the demo sees when its question is not one of the samples."""

import pytest

from tests.demo.__main__ import SCHEMA
from tests.demo.answers import MARCH, NOT_AS_ASKED

pytestmark = pytest.mark.extended

LAST_YEAR = "Which store did best in March 2025?"


def test_each_reply_from_plan_to_answer_names_the_question_that_it_is_about(server):
    planned = server.chat(LAST_YEAR, mode="plan")
    asked = server.chat("Go ahead.", session_id=planned.session_id, mode="approve")
    answered = server.yes(asked).story()
    for story in (planned, asked, answered):
        assert story.ending["reply"].startswith(NOT_AS_ASKED.format(MARCH))
    assert "**Millpond** took the most in March" in answered.ending["reply"]


def test_a_program_gets_an_error_and_not_the_samples_json(server):
    story = server.chat(LAST_YEAR, output_schema=SCHEMA)
    assert story.outcome == "bad_output" and "scripted" in story.prose and MARCH in story.prose
