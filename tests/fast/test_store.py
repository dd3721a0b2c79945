"""The list of conversations, on copies of a real transcript."""

import errno
import io
import json
import os
import random
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.transcripts import plant
from translator import Summary, Transcripts, lines_backwards


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "home/.claude"))
    (tmp_path / "workspace").mkdir()
    return Transcripts(tmp_path / "workspace")


def history(store, session_id):
    stored = store.read(session_id)
    return stored.history().events if stored else []


def test_the_order_is_that_of_the_last_messages_whatever_touched_the_files(store, tmp_path):
    chance, ids = random.Random(1), []
    for minute in range(40):
        path = plant(tmp_path, at=(at := 1_700_000_000 + 60 * minute))
        os.utime(path, (at, at + chance.choice([0, 0, 500, 10**6])))
        ids.insert(0, path.stem)
    for count in (1, 7, 40, 50):
        assert [each.session_id for each in store.newest(count, [])] == ids[:count]


def test_a_stored_conversation_replaces_its_stand_in(store, tmp_path):
    stored = (path := plant(tmp_path, at=1000)).stem
    path.with_stem("unreadable").mkdir()
    listed = store.newest(5, [Summary.of(stored, "Stand-in", 999), Summary.of("new", "Just begun", 2000)])
    assert [each.title for each in listed] == ["Just begun", "Which store did best in March?"]


def test_a_transcript_cut_anywhere_gives_the_start_of_its_history(store, tmp_path):
    path = plant(tmp_path)
    whole, events = path.read_bytes(), history(store, path.stem)
    for length in random.Random(1).sample(range(len(whole)), 60):
        path.write_bytes(whole[:length])
        cut = history(store, path.stem)
        assert cut == events[: len(cut)] and bool(cut) == bool(store.read(path.stem)) == bool(store.newest(1, []))


def damaged(value, chance):
    """Return a copy of a JSON value in which one random part is missing or has another type."""
    if isinstance(value, dict) and value and chance.random() < 0.8:
        name = chance.choice(sorted(value))
        rest = {key: part for key, part in value.items() if key != name}
        return rest if chance.random() < 0.2 else rest | {name: damaged(value[name], chance)}
    if isinstance(value, list) and value and chance.random() < 0.8:
        return [damaged(value[0], chance), *value[1:]]
    return chance.choice([None, 1, "\0", [], [1], {}, {"parentUuid": []}, 1e999])


def test_a_damaged_row_costs_only_itself(store, tmp_path):
    path, chance = plant(tmp_path), random.Random(1)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    events, sound = history(store, path.stem), [json.dumps(row) for row in rows]
    for _ in range(600):
        hurt = chance.randrange(len(rows))
        lines = [*sound[:hurt], json.dumps(damaged(rows[hurt], chance)), *sound[hurt + 1 :]]
        path.write_text("\n".join(lines))
        stored = store.read(path.stem)
        assert stored.deferred_call is None and store.totals(path.stem).tokens("inputTokens") >= 0
        assert len(stored.history().events) >= len(events) - 1 and len(store.newest(1, [])) == 1


@given(st.lists(st.binary(max_size=40)), st.integers(0, 9))
def test_a_file_is_read_backwards_as_it_is_forwards(pieces, skipped):
    lines = io.BytesIO(b"\n".join(pieces)).readlines()
    with patch("translator.TAIL_BYTES", 3):
        read = lines_backwards(io.BytesIO(b"".join(lines)), len(b"".join(lines[:skipped])))
        assert list(read) == lines[skipped:][::-1]


def test_a_conversation_that_could_not_be_read_once_is_listed_again(store, tmp_path):
    path = plant(tmp_path)
    with patch("pathlib.Path.open", side_effect=OSError(errno.EIO, "Input/output error")):
        assert store.newest(1, []) == []
    assert [each.session_id for each in store.newest(1, [])] == [path.stem]
