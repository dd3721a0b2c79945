"""How a change of context is reported to the model, and how a transcript shows what was already reported."""

import pytest

from translator import Briefing, Row, SentContext, Transcript


def catalogue(**ctimes):
    """Build a catalogue of files with these ctimes. A name that begins with `member` gets no entry of its own."""
    entries = {name: f'"{name}" 1 kB\n  rows of {name}' for name in ctimes if not name.startswith("member")}
    return Briefing("\n".join(["Heading.", *entries.values()]), entries, ctimes)


FIRST = catalogue(a=1, b=2, member=3)


def resumed(*events):
    """Return the `SentContext` of a transcript that has one row for each event.

    An event is "asked", "replied", "compacted", or else the text of a reminder that follows a question.
    """
    named = {"asked": {"question": "Hi"}, "replied": {"is_from_model": True}, "compacted": {"is_compaction": True}}
    told = [
        named.get(each, {"question": "Hi", "reminders": [f"<system-reminder>{each}</system-reminder>"]})
        for each in events
    ]
    return Transcript(tuple(Row(str(number), None, 0, [], **row) for number, row in enumerate(told))).sent_context()


@pytest.mark.parametrize(
    ("now", "said", "unsaid"),
    [
        (catalogue(a=4, b=2, member=3), ['changed: "a".', "rows of a"], ['"b"', "member"]),
        (catalogue(a=1, b=2, member=4), ['changed: "member".'], ["rows of", "entries"]),
        (catalogue(a=1, b=2, c=4, member=3), ['changed: "c".', "rows of c"], ['"a"']),
        (catalogue(a=1, c=1, member=3), ['"b" is gone', "rows of c"], ['"a"']),
        (catalogue(a=2, b=2, member=3), ["removed or replaced", "Heading."], []),
        (catalogue(a=1, b=2, **{"member</x>\n\udce9": 4}), [r'"member\u003c/x>\n\udce9"'], ["<"]),
        (catalogue(a=1, b=2, **{f"member{n}": 4 for n in range(5000)}), ['"member0"', " more."], ["member4999"]),
        (catalogue(**{f"new{n}": 4 for n in range(400)}), ["in place of", '"new0"', " more. Heading."], []),
    ],
)
def test_only_a_change_is_told_and_once_by_this_engine_or_a_later_one(now, said, unsaid):
    memory = SentContext()
    first = memory.next_reminder("catalogue", FIRST)
    assert FIRST.text in first and "changed" not in first
    news = memory.next_reminder("catalogue", now)
    assert [each for each in said if each not in news] == [] == [each for each in unsaid if each in news]
    assert resumed(first, "replied").next_reminder("catalogue", now) == news
    assert resumed(first, "replied", news, "replied") == memory and memory.next_reminder("catalogue", now) == ""


def test_an_outline_that_came_late_is_sent_and_a_removal_is_told_once():
    memory = SentContext()
    memory.next_reminder(
        "catalogue", Briefing('"a" not read yet\n"b" 1 kB', {"a": '"a" not read yet'}, {"a": 1, "b": 1})
    )
    assert memory.next_reminder("catalogue", catalogue(a=1)).endswith(
        '\n"a" 1 kB\n  rows of a\n"b" is gone from this list.\n'
    )
    assert '"b"' not in memory.next_reminder("catalogue", catalogue(a=2))


@pytest.mark.parametrize("events", ["told", "told asked replied", "told replied compacted replied"])
def test_it_is_told_in_full_unless_the_model_replied_to_it_since_any_compaction(events):
    told = SentContext().next_reminder("catalogue", FIRST)
    memory = resumed(*(told if each == "told" else each for each in events.split()))
    assert FIRST.text in memory.next_reminder("catalogue", FIRST)


def test_a_change_is_still_named_after_a_compaction():
    memory = resumed(SentContext().next_reminder("catalogue", FIRST), "replied", "compacted", "replied")
    assert 'changed: "member". Heading.' in memory.next_reminder("catalogue", catalogue(a=1, b=2, member=4))
