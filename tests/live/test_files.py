"""The /files routes: upload, download, list and delete."""

import fcntl
import http.client
import os
import signal
import subprocess
import unicodedata
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import quote

import psutil
import pytest

from service import MAX_FOLDER_DEPTH
from tests.support.lab import eventually, small_disk
from tests.support.offline_model import script


def listed(server, folder):
    files = server.call("GET", "/files").json()["files"]
    return {each["path"].partition("/")[2]: each for each in files if each["path"].startswith(f"{folder.name}/")}


@pytest.mark.parametrize(
    "name", ["new/ventes d'été 100% #1?.csv", "-rf $(x).csv", "two\nlines\n", os.fsdecode(b"caf\xe9.csv")]
)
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


@pytest.mark.usefixtures("mounts")
def test_a_full_disk(lab, start):
    server = start(mount=small_disk(small := lab.workspace / "small", "64k"))
    assert server.call("PUT", "/files/small/a", b"kept").status == 201
    assert server.call("PUT", "/files/small/a", b"x" * 100_000).refusal() == (507, "disk_full")
    assert server.call("GET", "/files/small/a").body == b"kept"
    assert os.listdir(server.sees(small)) == ["a"]


@pytest.mark.extended
def test_a_large_upload_is_not_held_in_memory(lab, start):
    server = start()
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


def test_two_people_cannot_overwrite_each_other_unawares(server, folder):
    url = f"/files/{folder.name}/data.csv"
    assert server.call("PUT", url, b"x", {"If-Match": "*"}).refusal() == (412, "changed")
    with ThreadPoolExecutor(6) as people:
        firsts = list(people.map(lambda n: server.call("PUT", url, b"%d" % n, {"If-None-Match": "*"}), range(6)))
        assert sorted(each.status for each in firsts) == [201, *[412] * 5]
        tag = next(each.headers["etag"] for each in firsts if each.status == 201)
        for held in (tag, f'"other", W/{tag}', tag.strip('"')):
            cached = server.call("GET", url, headers={"If-None-Match": held, "Origin": "http://localhost:3000"})
            assert (cached.status, cached.headers["etag"]) == (304, tag)
        assert "ETag" in cached.headers["access-control-expose-headers"]
        assert server.call("PUT", url, b"x", {"If-Match": f"W/{tag}"}).status == 412
        edits = list(people.map(lambda n: server.call("PUT", url, b"%d" % n, {"If-Match": tag}).status, range(6)))
    assert sorted(edits) == [204, *[412] * 5] and (folder / "data.csv").read_text() == str(edits.index(204))
    assert [server.call(method, url, headers={"If-Match": tag}).status for method in ("GET", "DELETE")] == [412, 412]
    assert server.call("DELETE", url, headers={"If-Match": server.call("HEAD", url).headers["etag"]}).status == 204


def test_a_folder_is_listed_by_prefix_and_removed_only_when_asked(server, shared_lab, folder):
    for name in ("a/1", "a/deep/2", "ab/3", "b/4"):
        server.call("PUT", f"/files/{folder.name}/{name}", b"x")
    for link in ("a/link", "link"):
        (folder / link).symlink_to(folder / "b")
    for prefix, names in {"a/": ["a/1", "a/deep/2"], "a": ["a/1", "a/deep/2", "ab/3"], "a/deep/2x": []}.items():
        files = server.call("GET", f"/files?prefix={folder.name}/{prefix}").json()["files"]
        assert [each["path"].partition("/")[2] for each in files] == names
    assert "recursive=true" in server.call("DELETE", f"/files/{folder.name}/a").json()["message"]
    assert server.call("DELETE", f"/files/{folder.name}/a?recursive=maybe").status == 422
    (folder / "to-a").symlink_to("a")
    assert server.call("DELETE", f"/files/{folder.name}/to-a/deep?recursive=true").status == 404
    for name in ("a/", "link/"):
        assert server.call("DELETE", f"/files/{folder.name}/{name}?recursive=true").status == 204
    for whole in ("", "%2F", ".", f"{folder.name}/..", shared_lab.workspace):
        assert server.call("DELETE", f"/files/{whole}?recursive=true").status == 404
    assert server.call("DELETE", "/files/out/?recursive=true").refusal() == (422, "invalid")
    assert list(listed(server, folder)) == ["ab/3", "b/4"]


def test_either_spelling_of_an_accent_reaches_the_file(server, folder):
    typed, mac = (lambda name, form=form: unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    (folder / mac("déjà")).mkdir()
    for name in ("été/café.csv", "déjà/café.csv"):
        urls = [f"/files/{folder.name}/{quote(spell(name))}" for spell in (mac, typed)]
        assert [server.call("PUT", url, b"x").status for url in urls] == [201, 204]
        assert [server.call("GET", url).body for url in urls] == [b"x", b"x"]
    assert list(listed(server, folder)) == [mac("déjà/") + typed("café.csv"), typed("été/café.csv")]
    assert len(server.call("GET", f"/files?prefix={folder.name}/{quote(typed('déjà'))}").json()["files"]) == 1
    assert server.call("DELETE", f"/files/{folder.name}/{quote(typed('déjà'))}?recursive=true").status == 204
    assert list(listed(server, folder)) == [typed("été/café.csv")]


def test_a_download_ends_at_its_announced_length_or_visibly_short(server, folder):
    (path := folder / "rows.csv").write_bytes(bytes(30_000_001))
    growing, shrinking = (server.send("GET", f"/files/{folder.name}/rows.csv") for _ in range(2))
    assert growing.response.status == shrinking.response.status == 200
    os.truncate(path, 31_000_000)
    assert len(growing.finish().body) == 30_000_001
    os.truncate(path, 0)
    with pytest.raises(http.client.IncompleteRead):
        shrinking.finish()
    shrinking.hang_up()
    assert server.call("GET", f"/files/{folder.name}/rows.csv").body == b""


@pytest.mark.parametrize(("headers", "status"), [({}, 413), ({"Origin": "https://other.example"}, 403)])
def test_a_client_that_sends_all_before_it_listens_gets_the_refusal(server, headers, status):
    upload = urllib.request.Request(f"{server.url}/files/large", bytes(30_000_000), headers, method="PUT")
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(upload)
    with refused.value:
        assert refused.value.status == status and b'"message"' in refused.value.read()


@pytest.mark.usefixtures("mounts")
def test_a_date_out_of_range_spoils_neither_the_list_nor_the_download(lab, start):
    server = start(mount=small_disk(small := lab.workspace / "small", "64k"))
    for name, seconds in {"early": -(10**12), "late": 10**12}.items():
        (server.sees(small) / name).write_text("x")
        os.utime(server.sees(small) / name, (seconds, seconds))
        assert server.call("GET", f"/files/small/{name}").body == b"x"
    assert [each["modified"][:4] for each in listed(server, small).values()] == ["0001", "9999"]


def test_a_killed_servers_draft_is_cleared_and_a_live_one_is_not(lab, start):
    (lab.workspace / "in").mkdir()
    live, killed = (start() for _ in range(2))
    uploads = [
        each.send("PUT", f"/files/{path}", b"ha", {"Content-Length": "4"})
        for each, path in [(live, "a"), (killed, "in/b")]
    ]
    (orphan,) = eventually(lambda: [path for path in lab.workspace.glob("in/.upload-*") if path.stat().st_size])
    killed.stop(signal.SIGKILL)
    os.utime(orphan, (0, 0))
    start()
    eventually(lambda: not orphan.exists())
    uploads[0].socket.sendall(b"lf")
    assert uploads[0].finish().status == 201
    uploads[1].hang_up()


def test_uploads_that_wait_for_the_lock_hold_up_no_turn(server, folder):
    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    uploads = [server.send("PUT", f"/files/{folder.name}/{number}", b"x") for number in range(50)]
    try:
        eventually(lambda: [path.stat().st_size for path in folder.glob(".upload-*")] == [1] * 50)
        assert server.chat(script()).outcome == "complete"
        assert listed(server, folder) == {}
    finally:
        os.close(lock)
    assert [upload.finish().status for upload in uploads] == [201] * 50


@pytest.mark.extended
@pytest.mark.parametrize("name", ["d", "long-name-" * 5])
def test_a_folder_that_is_too_deep_is_refused_and_left_whole(server, folder, name):
    (folder / "kept").touch()
    subprocess.run(["mkdir", "-p", f"{name}/" * 1500], cwd=folder, check=True)
    try:
        assert server.call("DELETE", f"/files/{folder.name}?recursive=true").refusal() == (422, "invalid")
        assert list(listed(server, folder)) == ["kept"]
    finally:
        subprocess.run(["rm", "-r", folder], check=True)


def test_the_deepest_upload_can_be_deleted(server, folder):
    deepest = f"/files/{folder.name}/" + "d/" * (MAX_FOLDER_DEPTH - 1)
    assert server.call("PUT", f"{deepest}d/file", b"x").refusal() == (422, "invalid")
    assert server.call("PUT", f"{deepest}file", b"x").status == 201
    assert server.call("DELETE", f"/files/{folder.name}?recursive=true").status == 204 and not folder.exists()


@pytest.mark.usefixtures("mounts")
def test_a_file_that_is_mounted_read_only_is_forbidden(lab, start):
    mount = f"mount --bind -o ro {lab.workspace}/stores.csv {lab.workspace}/sales.csv"
    server = start(mount=mount)
    assert server.call("PUT", "/files/sales.csv", b"x").refusal() == (403, "forbidden")
    assert server.call("DELETE", "/files/sales.csv").refusal() == (403, "forbidden")


@pytest.mark.parametrize(
    ("name", "headers", "status"),
    [
        ("data.csv", {"Content-Range": "bytes 3-6/7"}, 400),
        ("data.csv", {"Content-Encoding": "gzip"}, 415),
        ("data.csv.gz", {"Content-Encoding": "br"}, 415),
        ("data.csv.gz", {"Content-Encoding": "gzip, gzip"}, 415),
        ("data.csv", {"Content-Encoding": "Identity"}, 204),
        ("DATA.CSV.GZ", {"Content-Encoding": "GZIP"}, 204),
    ],
)
def test_a_part_or_a_packed_copy_never_passes_for_the_file(server, folder, name, headers, status):
    (folder / name).write_text("old")
    answer = server.call("PUT", f"/files/{folder.name}/{name}", b"sent", headers)
    if status == 204:
        assert (answer.status, (folder / name).read_text()) == (204, "sent")
    else:
        assert (answer.refusal(), (folder / name).read_text()) == ((status, "bad_upload"), "old")


@pytest.mark.parametrize(("method", "success"), [("GET", 200), ("PUT", 204), ("DELETE", 204)])
def test_if_unmodified_since(server, folder, method, success):
    def status(**headers):
        (folder / "data.csv").write_text("old")
        os.utime(folder / "data.csv", (0, datetime(2026, 3, 1, 12, 0, 0, 500_000, UTC).timestamp()))
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return server.call(
            method, f"/files/{folder.name}/data.csv", b"new" if method == "PUT" else None, headers
        ).status

    earlier = "Sun, 01 Mar 2026 11:59:59 GMT"
    for date in (earlier, "Sunday, 01-Mar-26 11:59:59 GMT", "Sun Mar  1 11:59:59 2026"):
        assert status(if_unmodified_since=date) == 412
        assert (folder / "data.csv").read_text() == "old"
    assert status(if_unmodified_since="Sun, 01 Mar 2026 12:00:00 GMT") == success
    assert status(if_unmodified_since="yesterday") == success
    assert status(if_unmodified_since=earlier, if_match="*") == success


def test_the_small_print_of_http(server, folder):
    (folder / "a.csv").write_text("a,b\n")
    (folder / "a.csv").chmod(0o6640)
    path = f"/files/{folder.name}/a.csv"
    assert server.call("PUT", path, b"c,d\n").status == 204 and (folder / "a.csv").stat().st_mode & 0o7777 == 0o640
    assert server.call("GET", path, headers={"Range": "rows=0-1"}).body == b"c,d\n"
    assert server.call("PUT", path, b"x", {"Content-Encoding": "br"}).headers["Accept-Encoding"] == "identity"
    since = {"If-Modified-Since": server.call("GET", path).headers["Last-Modified"]}
    asked = [since, since | {"If-None-Match": '"another"'}, {"If-Modified-Since": "Sat, 01 Jan 2000 00:00:00 GMT"}]
    assert [server.call("GET", path, headers=each).status for each in asked] == [304, 200, 200]
    assert server.call("PUT", path, b"e\n", since).status == 204
