"""Files in, files out, and files announced."""

import os
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from urllib.parse import quote

import psutil
import pytest

from tests.demo import answers
from tests.support.lab import eventually
from tests.support.offline_model import bash, script, tool


@pytest.fixture
def folder(shared_lab):
    """A new folder in the shared workspace."""
    path = shared_lab.workspace / uuid.uuid4().hex
    path.mkdir()
    return path


def listed(server, folder):
    files = server.call("GET", "/files").json()["files"]
    return {each["path"].partition("/")[2]: each for each in files if each["path"].startswith(f"{folder.name}/")}


@pytest.mark.parametrize("name", ["new/ventes d'été 100% #1?.csv", "-rf $(x).csv", os.fsdecode(b"caf\xe9.csv")])
def test_a_file_goes_in_and_out_unchanged(server, folder, name):
    url, content = f"/files/{folder.name}/{quote(os.fsencode(name))}", bytes(range(256)) + b"\r\n"
    assert [server.call("PUT", url, body).status for body in (b"old", content)] == [201, 204]
    assert (folder / name).read_bytes() == content == server.call("GET", url).body
    assert server.call("GET", url, headers={"Range": "bytes=1-2"}).body == content[1:3]
    assert server.call("HEAD", url).headers["content-length"] == str(len(content))
    entry = listed(server, folder)[name]
    assert entry["size"] == len(content) and datetime.fromisoformat(entry["modified"]).tzinfo == UTC
    assert server.call("DELETE", url).status == 204 and listed(server, folder) == {}
    assert [server.call(method, url).refusal() for method in ("GET", "DELETE")] == [(404, "not_found")] * 2


@pytest.mark.parametrize(
    ("name", "body", "headers", "refusal"),
    [
        ("kept.csv", b"", {}, (422, "invalid")),
        ("new/deep.csv", b"", {}, (422, "invalid")),
        ("kept.csv", b"--a--", {"Content-Type": "multipart/form-data; boundary=a"}, (415, "bad_upload")),
        ("kept.csv", b"x", {"Content-Length": "1000001"}, (413, "too_large")),
        ("new/deep.csv", [b"x" * 100_001] * 10, {}, (413, "too_large")),
        ("new/", b"x", {}, (422, "invalid")),
        ("kept.csv/below", b"x", {}, (422, "invalid")),
        ("nul%00", b"x", {}, (422, "invalid")),
        pytest.param("n" * 300, b"x", {}, (422, "invalid"), id="long name"),
        pytest.param("new/" + "n" * 300, b"x", {}, (422, "invalid"), id="long name in a new folder"),
    ],
)
def test_a_refused_upload_leaves_no_trace(server, folder, name, body, headers, refusal):
    (folder / "kept.csv").write_text("kept")
    assert server.call("PUT", f"/files/{folder.name}/{name}", body, headers).refusal() == refusal
    assert os.listdir(folder) == ["kept.csv"] and (folder / "kept.csv").read_text() == "kept"


@pytest.mark.parametrize(("method", "path"), [("POST", "/files/"), ("PUT", "/files")])
def test_a_near_miss_at_uploading_is_shown_the_way(server, method, path):
    answer = server.call(method, path, "a,b")
    assert answer.refusal() == (405, "bad_method") and "curl -T" in answer.json()["message"]


def test_a_cut_upload_leaves_the_old_file(server, folder):
    (folder / "kept.csv").write_text("kept")
    upload = server.send("PUT", f"/files/{folder.name}/kept.csv", b"half", {"Content-Length": "99"})
    eventually(lambda: len(os.listdir(folder)) == 2)
    assert list(listed(server, folder)) == ["kept.csv"]
    upload.hang_up()
    eventually(lambda: os.listdir(folder) == ["kept.csv"])
    assert (folder / "kept.csv").read_text() == "kept"


def test_a_full_disk(lab, start):
    small = lab.workspace / "small"
    small.mkdir()
    mount = f'mount -t tmpfs -o size=64k none {small} && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk here")
    server = start(command=[*private, sys.executable, "-m", "service"], ANALYST_WARM_ENGINES=0)
    assert server.call("PUT", "/files/small/a", b"kept").status == 201
    assert server.call("PUT", "/files/small/a", b"x" * 100_000).refusal() == (507, "disk_full")
    assert server.call("GET", "/files/small/a").body == b"kept"
    assert os.listdir(f"/proc/{server.process.pid}/root{small}") == ["a"]


def test_a_large_upload_is_not_held_in_memory(lab, start):
    server = start(ANALYST_WARM_ENGINES=0)
    process, peak = psutil.Process(server.process.pid), []

    def megabytes():
        for _ in range(150):
            peak.append(process.memory_info().rss)
            yield bytes(1 << 20)

    assert server.call("PUT", "/files/large", megabytes()).status == 201
    assert (lab.workspace / "large").stat().st_size == 150 << 20 and max(peak) - peak[0] < 20 << 20


def test_nothing_leads_out_of_the_workspace(server, shared_lab, folder):
    outside = shared_lab.root / folder.name
    outside.mkdir()
    for path in (outside / "note", folder / ".hidden"):
        path.write_text("kept")
    for name, target in {
        "out": outside,
        "note": outside / "note",
        "peek": ".hidden",
        "dangling": outside / "new",
    }.items():
        (folder / name).symlink_to(target)
    inner = ["out/note", "out/new", "note", "peek", "dangling", ".hidden", f"../../{folder.name}/note"]
    for path in [*(f"{folder.name}/{name}" for name in inner), f"%2e%2e%2f{folder.name}/note", f"{outside}/note"]:
        for method, status in {"GET": 404, "PUT": 422, "DELETE": 404}.items():
            assert server.call(method, f"/files/{path}", b"x" if method == "PUT" else None).refusal()[0] == status, path
    assert listed(server, folder) == {} and os.listdir(outside) == ["note"]
    assert (outside / "note").read_text() == (folder / ".hidden").read_text() == "kept"


def test_a_link_inside_is_served_and_deleting_it_spares_its_target(server, folder):
    (folder / "real").write_text("kept")
    (folder / "latest").symlink_to("real")
    assert server.call("GET", f"/files/{folder.name}/latest").body == b"kept"
    assert server.call("DELETE", f"/files/{folder.name}/latest").status == 204 and os.listdir(folder) == ["real"]


def test_only_regular_files_are_served(server, folder):
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to("loop")
    (folder / "below").mkdir()
    for name in ("pipe", "loop", "below", "below/"):
        assert server.call("GET", f"/files/{folder.name}/{name}").refusal() == (404, "not_found")
    assert server.call("PUT", f"/files/{folder.name}/below", b"x").refusal() == (422, "invalid")
    assert server.call("DELETE", f"/files/{folder.name}/below").refusal() == (404, "not_found")
    assert listed(server, folder) == {}


def test_a_page_cannot_run_as_our_origin(server, folder):
    (folder / "chart.svg").write_text("<svg><script>alert(1)</script></svg>")
    headers = server.call("GET", f"/files/{folder.name}/chart.svg").headers
    assert (headers["content-security-policy"], headers["x-content-type-options"]) == ("sandbox", "nosniff")
    assert headers.get_content_type() == "image/svg+xml"


def test_changes_are_announced_from_the_disk_once_each(server, folder):
    (folder / "old").mkdir()
    for name in ("untouched.csv", "edited.csv", "old/moved.md"):
        (folder / name).write_text("abc")
    here = folder.name
    story = server.chat(
        script(
            {
                "text": f"I wrote {here}/imagined.png. ",
                **bash(f"cp -p {here}/edited.csv {here}/Chart.PNG; touch {here}/.x"),
            },
            {"text": "Next. ", "pace": 0.1, **bash(f"printf xyz 1<> {here}/edited.csv; mv {here}/old {here}/new")},
            tool("Read", file_path=f"{here}/untouched.csv"),
        )
    )
    updates = sorted(
        (each["path"].partition("/")[2], each["kind"], each["size"]) for each in story.of("artifact_update")
    )
    assert updates == [("Chart.PNG", "image", 3), ("edited.csv", "file", 3), ("new/moved.md", "markdown", 3)]


def test_the_sample_chart_and_report_can_be_downloaded(server):
    chart, report = server.chat(answers.CHART).ending["files"]
    assert server.call("GET", f"/files/{chart}").body.startswith(b"\x89PNG")
    assert server.call("GET", f"/files/{report}").body.count(b"\n| ") == 6
