"""The demo never passes a sample's answer off as the answer to another question."""

import pytest

from tests.demo import answers
from tests.demo.answers import CHART, MARCH, PLAN, WEEKENDS
from tests.support.offline_model import read_conversation

pytestmark = pytest.mark.extended

RANKED = [[{"content": "2.00 Millpond\n1.00 Alder Cross"}]]
WINNER = "**Millpond** took the most in March: 2.00, ahead of Alder Cross with 1.00."
LAST_YEAR = "Which store did best in March 2025?"
NEAR_MISSES = [
    (LAST_YEAR, MARCH),
    ("Which store sold the most units in March?", MARCH),
    ("Which category sells best on weekends in mine.csv?", WEEKENDS),
    ("Chart monthly revenue by store.", CHART),
]


def step(*prompts, results=(), note="", tools=()):
    return answers.reply(answers.Conversation(list(prompts), list(results), note, list(tools)))


def notice(sample):
    return answers.NOT_AS_ASKED.format(sample)


@pytest.mark.parametrize("question", [MARCH, " which  STORE did best\nin march ", "Which store did best in March ?!"])
def test_a_sample_question_gets_its_answer_alone(question):
    assert step(question, results=RANKED)["text"] == WINNER
    assert step(question, note="plan")["text"] == PLAN
    assert step(question, results=RANKED, tools=["StructuredOutput"])["tools"][0][1]["name"] == "Millpond"


@pytest.mark.parametrize(("question", "sample"), NEAR_MISSES)
def test_another_question_is_told_which_one_is_answered(question, sample):
    assert "scripted" in notice(sample) and sample in notice(sample)
    assert step(question) == step(sample) | {"text": notice(sample) + step(sample)["text"]}
    assert step(question, note="plan")["text"] == notice(sample) + PLAN


@pytest.mark.parametrize(("question", "sample"), NEAR_MISSES)
@pytest.mark.parametrize("results", [[], RANKED])
def test_another_question_gets_no_json(question, sample, results):
    declined = step(question, results=results, tools=["StructuredOutput"])
    assert "tools" not in declined and "scripted" in declined["text"] and sample in declined["text"]


@pytest.mark.parametrize("yes", ["Go ahead.", "yes", "OK, go on!", "Yes please"])
def test_a_yes_is_as_exact_as_the_question_before_it(yes):
    assert step(MARCH, yes, results=RANKED)["text"] == WINNER
    assert step(LAST_YEAR, yes, results=RANKED)["text"] == notice(MARCH) + WINNER


def test_a_yes_that_asks_for_more_is_another_question():
    assert step(MARCH, "Go ahead, but for 2025.", results=RANKED)["text"] == notice(MARCH) + WINNER
    assert step(MARCH, f"OK. {WEEKENDS}")["text"].startswith(notice(WEEKENDS))


def test_the_catalogue_and_the_notes_are_not_taken_for_the_question_or_the_mode():
    told = ["Your folder is out/1/.", "Files: plan.csv", f"The notes: he said no. {CHART}"]
    texts = [MARCH, *(f"<system-reminder>{each}</system-reminder>" for each in told)]
    request = {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]}
    assert answers.reply(read_conversation(request)) == step(MARCH)


@pytest.mark.parametrize("sample", answers.ANSWERS)
def test_each_known_question_is_listed_and_can_be_asked_in_other_words(sample):
    assert sample in answers.CANNOT
    assert step(f"{sample} Thank you.")["text"].startswith(notice(sample))
