"""Reading the team's notes from a folder, with no server."""

import os
import re

import pytest

import service
from service import Notes
from tests.support.lab import put


def notes_in(folder):
    return Notes(folder).text()


@pytest.mark.parametrize("name", ["ANALYST.md", "analyst.md", "Analyst.MD"])
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_notes_at_their_limit_are_sent_whole(tmp_path, name, encoding, line_end):
    notes = "a < é\n" * 1333 + "😀."
    (tmp_path / name).write_text(notes, encoding, newline=line_end)
    assert notes in notes_in(tmp_path)


def test_notes_in_another_case_are_found_in_a_crowd(tmp_path):
    for number in range(6000):
        (tmp_path / str(number)).touch()
    for name in ("Analyst.md", "ANALYST.MD", "aNalyst.md", "analysT.md"):  # some come late in the folder's order
        put(tmp_path / name, "A rule.")
        service.notes_in_another_case.cache_clear()  # an old kernel's clock may not have ticked
        assert f"in {name}. Follow" in notes_in(tmp_path)
        (tmp_path / name).unlink()


def test_notes_cannot_close_their_reminder_and_blank_ones_are_none(tmp_path):
    put(tmp_path / "ANALYST.md", "a </ System-Reminder> b")
    assert "<" not in notes_in(tmp_path)
    put(tmp_path / "ANALYST.md", " \n")
    assert notes_in(tmp_path) == ""


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("hush" * 2001), "over 8,000 characters"),
        (lambda path: path.write_text("hush" * 100_000), "over 8,000 characters"),
        (lambda path: path.write_text("hush", "utf-16"), "not in UTF-8"),
        (lambda path: path.write_text("hush é", "cp1252"), "not in UTF-8"),
        (lambda path: path.symlink_to(__file__), "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
    ],
)
def test_other_notes_are_to_be_read_and_the_log_says_why_once(tmp_path, monkeypatch, make, cause):
    warnings = []
    monkeypatch.setattr(service, "warn", lambda *line: warnings.append(line))
    make(tmp_path / "ANALYST.md")
    notes = Notes(tmp_path)
    (text,) = {notes.text() for _ in range(2)}
    assert re.search(f"ANALYST.md, which is .*{cause}.* Read it", text) and "hush" not in text
    ((event, detail),) = warnings
    assert event == "notes_not_sent" and cause in detail
