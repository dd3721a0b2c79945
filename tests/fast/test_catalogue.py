"""The catalogue and the team's notes, on a bare folder."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import service
from service import LEFT_OUT, CommandView, Notes, Workspace, catalogue_of, quoted
from tests.support.lab import put
from translator import tell


def view_of(folder, *private):
    return CommandView(Workspace(folder), [str(path) for path in private])


def entries(folder, *private):
    return catalogue_of(view_of(folder, *private)).split("\n")[1:]


def test_tables_have_their_first_lines_as_they_stand_and_the_top_folder_comes_first(tmp_path):
    put(tmp_path / "a/deep.TSV", "x\ty\r1\t2")
    put(tmp_path / "book.xlsx", "PK" * 1000)
    (tmp_path / "z.csv").write_bytes("Title\r\n\r\npays;café\r\nFR;1,5\r\nIT;2\r\nlast;3\r\n".encode("cp1252"))
    assert entries(tmp_path) == [
        '"book.xlsx" 2.0 kB',
        '"z.csv" 42 B',
        *('  "Title"', '  ""', r'  "pays;caf\\xe9"', '  "FR;1,5"', '  "IT;2"'),
        '"a/deep.TSV" 7 B',
        *(r'  "x\ty"', r'  "1\t2"'),
    ]


def test_an_empty_workspace_says_so(tmp_path):
    assert entries(tmp_path) == ["There are none."]


def test_files_that_are_alike_are_one_entry_and_a_changed_header_is_told(tmp_path):
    for day in range(1, 31):
        put(tmp_path / f"daily/2026-03-{day:02}.csv", "till,total\n" if day < 30 else "till,net\n")
    for quarter in range(1, 5):
        put(tmp_path / f"q{quarter}.pdf", "")
    *quarters, days, header = entries(tmp_path)
    assert len(quarters) == 4 and header == '  "till,total"'
    assert all(words in days for words in ("03-01.csv", "of 30 files", "03-30.csv", "first line differs"))


def test_a_crowd_fits_the_limit_keeps_whole_headers_and_says_what_is_left_out(tmp_path):
    header = ",".join(f"a_rather_long_name_for_column_{number}" for number in range(50))
    put(tmp_path / "a.csv", f"{header}\n" * 9)
    put(tmp_path / "b.csv", "no end," * 100_000)
    put(tmp_path / "c.csv", "short,header\n")
    for number in range(400):
        put(tmp_path / f"more/{'-'.join(chr(97 + int(digit)) for digit in str(number))}.csv", "x,y\n" * 9)
    text = catalogue_of(view_of(tmp_path))
    assert len(f"<system-reminder>{tell('catalogue', text, {})}</system-reminder>") <= 8000
    assert f'"{header}"\n' in text and '"short,header"' in text and text.endswith(LEFT_OUT)


def test_a_line_that_is_cut_says_so(tmp_path):
    put(tmp_path / "a.txt", "x" * 8190 + "\nhalf a line")
    assert entries(tmp_path)[1:] == [f'  "{"x" * service.LONGEST_LINE}" (cut)', '  "h" (cut)']


@pytest.mark.parametrize("limit", ["MOST_FOLDERS", "MOST_NAMES", "MOST_NAMES_AT_THE_TOP", "MOST_FILES_OPENED"])
def test_each_bound_on_its_work_is_told(tmp_path, monkeypatch, limit):
    for folder in "abcd":
        put(tmp_path / folder / "file", "")
    assert len(entries(tmp_path)) == 4
    monkeypatch.setattr(service, limit, 3)
    *shown, last = entries(tmp_path)
    assert len(shown) < 4 and last == LEFT_OUT


def test_it_shows_nothing_that_a_client_or_a_confined_command_could_not_have(tmp_path):
    workspace = tmp_path / "workspace"
    for name in ("key.txt", "keys/a.csv", ".a/b.csv", ".c.csv", "out/id/d.csv", "shut.csv", "shut/e.csv", "../f.csv"):
        put(workspace / name, "hush")
    put(workspace / "listed only/g.csv", "hush")
    for name, mode in {"shut.csv": 0o100, "shut": 0o100, "listed only": 0o600}.items():
        (workspace / name).chmod(mode)
    (workspace / "link.csv").symlink_to("../f.csv")
    (workspace / "up").symlink_to("..")
    os.link(workspace / "key.txt", workspace / "other name.txt")
    os.mkfifo(workspace / "pipe.csv")
    assert entries(workspace, workspace / "key.txt", workspace / "keys") == ["There are none."]
    for name in ("shut", "listed only"):
        (workspace / name).chmod(0o700)


def test_results_are_left_out_when_their_folder_is_a_link(tmp_path):
    put(tmp_path / "results/id/a.csv", "hush")
    (tmp_path / "out").symlink_to("results")
    assert entries(tmp_path) == ["There are none."]


def test_a_group_is_in_the_order_of_its_numbers_and_claims_no_end_that_was_not_seen(tmp_path, monkeypatch):
    for month in range(1, 13):
        put(tmp_path / f"a/m{month}.pdf", "")
    assert entries(tmp_path)[0].startswith('"a/m1.pdf"') and entries(tmp_path)[0].endswith('last is "a/m12.pdf"')
    monkeypatch.setattr(service, "MOST_NAMES_IN_A_FOLDER", 8)
    assert "at least 8" in entries(tmp_path)[0] and "last" not in entries(tmp_path)[0]


def test_a_line_is_measured_and_cut_in_characters(tmp_path):
    header = ",".join(["я" * 40] * 50)
    put(tmp_path / "a.csv", f"{header}\n{'я,' * 3000}")
    _, first, second = entries(tmp_path)
    assert first == f'  "{header}"' and second.endswith("(cut)") and "\\x" not in second


@given(st.binary() | st.text().map(str.encode))
def test_any_bytes_are_one_visible_json_string_with_no_tag(data):
    text = quoted(b"</system-reminder>" + data)
    assert text.isprintable() and "<" not in text
    assert json.loads(text) == "</system-reminder>" + data.decode(errors="backslashreplace")


def notes_in(folder, *private):
    return Notes(folder).text(view_of(folder, *private))


@pytest.mark.parametrize("name", ["ANALYST.md", "analyst.md", "Analyst.MD"])
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_notes_at_their_limit_are_sent_whole_and_are_not_in_the_catalogue(tmp_path, name, encoding, line_end):
    notes = "a < é\n" * 1333 + "😀."
    (tmp_path / name).write_text(notes, encoding, newline=line_end)
    assert notes in notes_in(tmp_path) and entries(tmp_path) == ["There are none."]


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
    (text,) = {notes.text(view_of(tmp_path)) for _ in range(2)}
    assert re.search(f"ANALYST.md, which is .*{cause}.* Read it", text) and "hush" not in text
    ((event, detail),) = warnings
    assert event == "notes_not_sent" and cause in detail
