"""Which versions a transcript says that the model has."""

import pytest

from translator import UNKNOWN_VERSION, Row, Transcript

ROWS = {
    "told": {"question": "Hi", "versions_sent": {"notes": "a1"}},
    "asked": {"question": "Hi"},
    "replied": {"is_from_model": True},
    "compacted": {"is_compaction": True},
}


@pytest.mark.parametrize(
    ("events", "version"),
    [
        ("told replied asked replied", "a1"),
        ("told", UNKNOWN_VERSION),
        ("told asked replied", UNKNOWN_VERSION),
        ("told replied compacted replied", UNKNOWN_VERSION),
        ("told replied compacted told replied", "a1"),
    ],
)
def test_a_version_counts_from_the_reply_to_it_until_a_compaction(events, version):
    rows = [Row(str(number), None, 0, [], **ROWS[name]) for number, name in enumerate(events.split())]
    assert Transcript(tuple(rows)).heard() == {"notes": version}
