"""With default settings, what an analyst would really type runs, and what it leaves stops nothing."""

import os
import shlex
import subprocess

import pytest

from tests.support.lab import eventually, put, small_disk
from tests.support.offline_model import bash, script, tool

NO_CATALOGUE = {"ANALYST_CATALOGUE": "false", "ANALYST_WARM_ENGINES": 1}
CHART = """python3 - <<'END'
import os, pandas as pd
pd.read_csv("data.csv").plot(x="month").figure.savefig(os.environ["OUT"] + "/new.png")
END"""
# The engine has checks of its own, which take each of these for dangerous or cannot parse it.
COMMANDS = [
    "rm -f $OUT/*.png",
    'rm -rf "$TMPDIR"/*',
    'rm -rf "$OUT"/* && mkdir -p "$OUT/charts"',
    "rm -rf $OUT/charts/ $TMPDIR/work",
    "cd $OUT && rm -f *.csv *",
    'for f in "$OUT"/*.png; do rm -f "$f"; done',
    "find $OUT -name '*.tmp' -delete",
    "find $TMPDIR -type f -name '*.csv' -exec rm {} +",
    "ls $OUT/*.png 2>/dev/null | xargs -r rm",
    'd=$(mktemp -d); cp stores.csv "$d"; rm -rf "$d"',
    "work=$TMPDIR/w; mkdir -p $work; trap 'rm -rf \"$work\"' EXIT",
    "mkdir -p $OUT/old && rmdir $OUT/old",
    "ls -la",
    "ls -lhS *.csv | head",
    "du -sh * | sort -h",
    "wc -l *.csv",
    "head -n 3 *.csv",
    "tail -n +2 sales.csv | cut -d, -f2 | sort | uniq -c | sort -rn | head",
    "awk -F, 'NR > 1 { n[$2]++ } END { for (k in n) print k, n[k] }' sales.csv | head",
    "grep -c ',,' sales.csv || true",
    "grep -rIl store_id . --include='*.csv'",
    "sed 's/,/;/g' stores.csv > $OUT/stores.csv && sed -i '1s/^/# /' $OUT/stores.csv",
    "diff <(head -1 stores.csv) <(head -1 stores.csv)",
    "comm -12 <(cut -d, -f1 stores.csv | sort) <(cut -d, -f2 sales.csv | sort -u)",
    "tr -d '\\r' < stores.csv | tee $TMPDIR/clean.csv | wc -l",
    "iconv -f latin1 -t utf-8 stores.csv -o $TMPDIR/utf8.csv",
    "head -c 16 sales.csv | od -c",
    "split -l 5000 sales.csv $TMPDIR/part_ && cat $TMPDIR/part_* | md5sum",
    "shuf -n 3 sales.csv",
    'while IFS=, read -r id rest; do echo "$id"; done < stores.csv',
    'for f in *.csv; do echo "${f%.csv}: $(($(wc -l < "$f") - 1))"; done',
    "cp {stores,products}.csv $OUT/",
    'mv $OUT/products.csv "$OUT/products $(date +%F).csv"',
    "cp -r $OUT $TMPDIR/backup && chmod -R u+w $TMPDIR/backup",
    "tar czf $OUT/all.tgz *.csv && tar xzf $OUT/all.tgz -C $TMPDIR",
    "gzip -c sales.csv > $TMPDIR/s.gz && zcat $TMPDIR/s.gz | head -2 | cat",
    "python3 -m zipfile -c $OUT/all.zip stores.csv",
    'ln -sf "$PWD/stores.csv" $TMPDIR/latest.csv',
    "cat > $OUT/report.md <<END\n# Report of $(date +%F)\nIt cost \\$5.\nEND",
    "cat > $OUT/run.sh <<'END'\n#!/bin/sh\nwc -l \"$1\"\nEND\nchmod +x $OUT/run.sh && $OUT/run.sh stores.csv",
    "python3 - <<'END'\n# rm -rf of nothing\nprint({'a': f\"{1 / 3:.2%}\"})\nEND",
    "python3 -c \"\nimport csv\n# a comment\nprint(len(list(csv.reader(open('stores.csv')))))\"",
    'python3 -c \'import os, shutil; shutil.rmtree(os.environ["TMPDIR"] + "/backup")\'',
    "echo '{\"a\": 1}' | python3 -m json.tool",
    "set -euo pipefail; export LC_ALL=C; sort -t, -k2 stores.csv > /dev/null",
    "time timeout 60 describe stores.csv",
    "echo 'n=3' > $TMPDIR/v.sh; source $TMPDIR/v.sh; eval \"echo $n\"",
    "(wc -l sales.csv > $TMPDIR/a &) ; sleep 0.1; wait",
    "printf '%s\\n' *.csv | xargs -P2 -I{} sh -c 'wc -c < \"{}\"'",
    ": > $OUT/log.txt; echo done >> $OUT/log.txt 2>&1; stat -c '%s %n' $OUT/*",
]


def as_typed(*steps):
    """Make a script in which the offline model leaves $OUT to the shell."""
    return script(*steps).replace("$OUT", "\\u0024OUT")


def test_the_main_job(lab, any_sandbox):
    server = lab.start()
    assert server.call("PUT", "/files/data.csv", b"month,revenue\n1,10\n2,30\n").status == 201
    first = server.chat(as_typed(bash("echo stale > $OUT/old.png")))
    story = server.chat(as_typed(bash(f"rm -f $OUT/*.png; {CHART}")), session_id=first.session_id)
    own = f"out/{first.session_id}"
    assert [each["path"] for each in story.of("artifact_removed")] == [f"{own}/old.png"]
    assert server.call("GET", f"/files/{own}/new.png").body.startswith(b"\x89PNG")


@pytest.mark.extended
def test_an_analysts_commands_all_run(lab, sandbox):
    server = lab.start(ANALYST_SANDBOX=sandbox, ANALYST_MAX_STEPS=len(COMMANDS) + 1, **NO_CATALOGUE)
    results = server.chat(as_typed(*map(bash, COMMANDS))).of("tool_result")
    failed = {command: each["content"] for command, each in zip(COMMANDS, results, strict=True) if each["is_error"]}
    assert failed == {}


def test_with_no_sandbox_the_engine_still_refuses_a_removal_that_it_cannot_check(start):
    (result,) = start().chat(as_typed(bash("rm -f $OUT/*.png; echo ran"))).of("tool_result")
    assert result["is_error"] and result["content"] != "ran"


@pytest.mark.extended
def test_drafts_outlast_each_yes_at_the_same_path(lab, sandbox_or_none):
    server = lab.start(ANALYST_SANDBOX=sandbox_or_none, **NO_CATALOGUE)
    steps = bash("echo kept > $TMPDIR/draft; echo $TMPDIR"), bash("cat $TMPDIR/draft; echo $TMPDIR; rm -f $OUT/*.png")
    asked = server.chat(as_typed(*steps) if sandbox_or_none != "off" else script(*steps), mode="approve")
    assert "$TMPDIR may be emptied" in str(lab.last_model_request()["messages"])
    first = server.yes(asked).story()
    assert server.yes(first).story().results == [f"kept\n{first.results[0]}"]
    server.stop()
    assert os.listdir(lab.root / "tmp") == []


@pytest.mark.extended
@pytest.mark.usefixtures("mounts")
def test_what_a_command_leaves_stops_no_later_turn(lab, sandbox):
    volume = lab.root / "volume"
    mount = f"{small_disk(volume, '60m')} && mkdir {volume}/work {volume}/temp && echo needle > {volume}/work/a.txt"
    places = {"ANALYST_WORKSPACE": volume / "work", "TMPDIR": volume / "temp", "CLAUDE_CONFIG_DIR": volume / "store"}
    server = lab.start(mount=mount, ANALYST_SANDBOX=sandbox, **places, **NO_CATALOGUE)
    nest = shlex.quote("import os\nfor _ in range(2500): os.mkdir('d'); os.chdir('d')")
    leavings = [
        "head -c 20000000 /dev/zero > all; for n in 1 2 3 4 5 6; do ln all $n; done; ln all $TMPDIR",
        f"python3 -c {nest}",
        "mkfifo pipe.csv; ln pipe.csv twin.csv; ln -s loop loop; mkdir shut; chmod 0 shut",
    ]
    session_id = server.chat(as_typed(*(bash(f"cd $OUT; {each}") for each in leavings))).session_id
    pipe = f"out/{session_id}/pipe.csv"
    looks = [bash("echo ran"), tool("Grep", pattern="needle"), tool("Glob", pattern="**/a.txt")]
    on_the_pipe = [tool("Read", file_path=pipe), tool("Write", file_path=pipe, content="x")]
    for fields in ({"session_id": session_id}, {}):
        story = server.chat(script(*looks, *on_the_pipe), **fields)
        ran, grep, glob, *_ = story.results
        assert (story.outcome, ran, "a.txt" in grep, "a.txt" in glob) == ("complete", "ran", True, True)
    assert server.health()["problem"] is None
    assert len(server.call("GET", "/files").json()["files"]) == 8


@pytest.mark.extended
def test_no_command_fails_while_rsync_writes_in_the_workspace(lab, sandbox):
    put(lab.workspace / "feed.csv", "a,b\n")
    sync = """import os, time
for number in range(3000):
    name = "feed.csv" if number % 2 else f"new-{number % 10}.txt"
    with open(draft := f".{name}.{number:06}", "w") as file:
        file.write("a,b\\n")
    time.sleep(0.002 + number % 7 / 300)
    os.replace(draft, name)"""
    server = lab.start(ANALYST_SANDBOX=sandbox, **NO_CATALOGUE)
    with subprocess.Popen(["python3", "-c", sync], cwd=lab.workspace, env=lab.environment()) as syncing:
        results = server.chat(script(*[bash("head -c 8 stores.csv")] * 35)).results
        syncing.kill()
    assert set(results) == {"store_id"}


def test_a_file_in_the_place_of_the_results_is_refused_or_reported(lab, start):
    server = start(ANALYST_WRITABLE="team/reports")
    for name in ("out", "out/00000000-0000-4000-8000-000000000000", "team", "team/reports"):
        assert server.call("PUT", f"/files/{name}", b"x").refusal() == (422, "invalid")
    assert server.health()["problem"] is None
    put(lab.workspace / "out", "by hand")
    assert "named out" in server.health()["problem"]
    assert server.call("DELETE", "/files/out").status == 204
    eventually(lambda: server.health()["problem"] is None)


@pytest.mark.extended
@pytest.mark.parametrize(("chosen", "used"), [(None, "Agg"), ("svg", "svg")])
def test_charts_need_no_window_unless_the_operator_chose_a_backend(start, any_sandbox, chosen, used):
    server = start(ANALYST_SANDBOX=any_sandbox, MPLBACKEND=chosen)
    assert server.chat(script(bash("echo ${MPLBACKEND}"))).results == [used]
