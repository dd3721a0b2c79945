"""The sandbox's launcher by itself, as the engine runs it."""

import errno
import functools
import mimetypes
import os
import re
import shlex
import socket
import struct
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest
from sandbox import landlock as landlock_back_end
from sandbox import seatbelt, seccomp, trial
from sandbox.policy import SYSTEM, Policy

import translator
from tests.support.lab import eventually, put
from tests.support.offline import PROJECT
from translator import KIT, LAUNCHER, Sandbox

LAUNCH_AFTER = (
    "import sys; sys.path.append(%r); from sandbox import landlock, launch, seccomp; %s; launch.main(*sys.argv[2:])"
)
ON_AN_OLD_KERNEL = ("-c", LAUNCH_AFTER % (str(KIT), "landlock.landlock_version = lambda: 1"))
WITH_NO_LISTENER = ("-c", LAUNCH_AFTER % (str(KIT), "seccomp.WITH_A_LISTENER = 1 << 30"))
LEAKING_LAUNCHER = """import os, sys
sys.path.append(%r)
from sandbox import keeper, landlock, seccomp
from sandbox.policy import Policy
policy = Policy.read_from("policy")
%s
keeper.run(policy, lambda: landlock.start(policy, ["bash", "-c", sys.argv[-1]]))"""
only_landlock = pytest.mark.parametrize("sandbox", ["landlock"], indirect=True)


def encoded(policy):
    return os.fsencode("".join(f"{kind}={value}\0" for kind, values in policy.items() for value in values))


@functools.cache
def back_end_of(sandbox):
    return Sandbox.choose(sandbox, translator.Bounds(PROJECT / "workspace")).back_end


@pytest.fixture
def confined(tmp_path, sandbox):
    """Return a function that runs a command which may write in work/, and read its parent less private/."""
    (tmp_path / "work").mkdir()
    put(tmp_path / "private/key", "hush")
    put(tmp_path / "data", "data")
    back_end = back_end_of(sandbox)

    def run(command, hide="private", python=(), **more):
        policy = {"write": [tmp_path / "work"], "read": [tmp_path], "hide": [tmp_path / hide], "keep": ["PATH"]} | more
        policy["read"] = [*policy["read"], KIT, sys.executable, sys.prefix, sys.base_prefix]
        (tmp_path / "policy").write_bytes(encoded(policy))
        launch = [sys.executable, "-IS", *python, LAUNCHER, back_end, tmp_path / "policy", command]
        env = {"PATH": "/usr/bin:/bin", "SECRET": "hush"}
        return subprocess.run(launch, env=env, cwd=tmp_path / "work", capture_output=True, text=True, timeout=30)

    return run


def python(code):
    return shlex.join([sys.executable, "-IS", "-c", code])


@pytest.mark.parametrize(
    ("command", "status", "output"),
    [
        ("cat ../data; echo \"$SECRET\" 'é $x'", 0, "data é $x\n"),
        ("echo a; exit 3", 3, "a\n"),
        ("kill -9 $$", 137, ""),
        ("yes | head -1; echo ${PIPESTATUS[0]}", 0, "y\n141\n"),
        ("echo a && pwd -P >| ../folder", 0, "a\n"),
    ],
)
def test_a_command_runs_as_it_would_in_a_shell(confined, command, status, output):
    done = confined(command)
    assert (done.returncode, done.stdout, done.stderr) == (status, output, "")


@pytest.mark.parametrize(
    ("sandbox", "python_flags"),
    [("bubblewrap", ()), ("landlock", ()), ("landlock", ON_AN_OLD_KERNEL), ("landlock", WITH_NO_LISTENER)],
    ids=["bubblewrap", "Landlock", "Linux 5.13", "no listener"],
    indirect=["sandbox"],
)
def test_no_other_name_reads_a_hidden_file_or_changes_one_outside(confined, tmp_path, python_flags):
    (tmp_path / "link").symlink_to("private")
    tries = [
        "cat ../private/key ../link/key /proc/self/root$PWD/../private/key",
        "grep -as hush /proc/$PPID/environ",
        "ln -s ../private/key soft; ln ../private/key hard; mv ../private/key moved; cat soft hard moved",
        "echo x >> ../data; rm ../data; mv ../data .; ln ../data copy && echo x > copy",
        python("import os; os.truncate('../data', 0)"),
        python("import os; os.open('../data', os.O_RDONLY | os.O_TRUNC)"),
        "ln -s ../data alias; chmod 000 ../data alias ..; touch -d 2001-01-01 ../data alias",
        python("import os; os.fchmod(os.open('../data', os.O_RDONLY), 0)"),
        python("import os; os.utime(os.open('../data', os.O_RDONLY), (0, 0))"),
        python("import os; os.chmod(f'/proc/self/fd/{os.open(\"../data\", os.O_PATH)}', 0)"),
        python("import os; os.setxattr('../data', 'user.a', b'a')"),
        python("import os; os.chown('../data', -1, os.getgid())"),
        "echo old > mine; echo new > mine; chmod 600 mine && cat mine",
    ]
    before = (tmp_path / "data").stat().st_ctime_ns
    assert confined("; ".join(tries), python=python_flags).stdout == "new\n"
    assert [(tmp_path / name).read_text() for name in ("private/key", "data")] == ["hush", "data"]
    assert (tmp_path / "data").stat().st_ctime_ns == before


def test_a_command_sets_the_modes_and_times_of_its_own_files(confined, tmp_path):
    os.utime(tmp_path / "data", (1e9, 1e9))
    steps = [
        "cp -p ../data a",
        "chmod 750 a",
        "ln -s a link",
        "touch -h -d @5 link",
        "mkdir d",
        "tar c a link | tar xC d",
    ]
    steps += [python("import shutil; shutil.copytree('d', 'e', symlinks=True)"), "stat -c '%a %Y' e/a e/link"]
    done = confined(" && ".join([*steps, "sed -i s/d/D/ a", "stat -c %a a"]))
    assert (done.stdout, done.stderr) == ("750 1000000000\n777 5\n750\n", "")


def test_a_link_that_a_command_could_have_made_opens_nothing(confined, tmp_path):
    put(tmp_path / "elsewhere/kept", "kept")
    for link in ("work/link", "link"):
        (tmp_path / link).symlink_to(tmp_path / "elsewhere")
    folders = [tmp_path / "work", tmp_path / "work/link", tmp_path / "link"]
    done = confined(f"cat link/kept; rm link/kept {tmp_path}/link/kept", write=folders, read=[tmp_path / "work/link"])
    assert done.stdout == "" and (tmp_path / "elsewhere/kept").exists()


def test_the_deeper_of_two_paths_wins(confined, tmp_path):
    put(tmp_path / "private/open/a", "open")
    (tmp_path / "by-name").symlink_to("private/open")
    assert confined("cat ../private/key ../by-name/a", read=[tmp_path, tmp_path / "by-name"]).stdout == "open"


def test_of_the_system_a_command_reads_programs_and_not_settings(confined):
    done = confined("for file in /etc/{passwd,shadow,hosts} /var/log/*; do head -c0 $file && echo $file; done")
    assert done.stdout == "/etc/passwd\n"


def test_a_datagram_pair_reaches_no_socket_of_the_machine(confined):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        send = f"import socket as s; s.socketpair(type=s.SOCK_DGRAM)[0].sendto(b'x', {listener.getsockname()!r})"
        assert "PermissionError" in confined(python(send)).stderr


@pytest.mark.parametrize("hide", ["work/key", "to-work"])
def test_a_command_that_cannot_be_confined_does_not_run(confined, tmp_path, hide):
    (tmp_path / "to-work").symlink_to("work/key")
    done = confined("touch ran", hide=hide)
    assert (done.returncode, os.listdir(tmp_path / "work")) == (126, [])
    assert "could not be confined" in done.stderr


@pytest.mark.parametrize(
    ("leak", "reason"),
    [
        ("policy.write.append(os.getcwd())", "a command could write outside its folders"),
        ("policy.hide.clear()", "a command could read a hidden file"),
        ("seccomp.system_call_filter = lambda *_, **__: seccomp.ALLOW", "a command could open a socket"),
        ("sys.exit()", "the command did not run"),
        ("policy.write.clear()", "bash: line 1: cannot create temp file for here-document: Permission denied"),
    ],
)
@pytest.mark.usefixtures("landlock")
def test_the_trial_fails_a_sandbox_that_leaks(tmp_path, monkeypatch, leak, reason):
    put(tmp_path / "launch.py", LEAKING_LAUNCHER % (str(KIT), leak))
    monkeypatch.setattr(trial, "LAUNCHER", tmp_path / "launch.py")
    policy = encoded({"read": [sys.executable, sys.prefix, sys.base_prefix]})
    assert trial.fault_of("landlock", policy, tmp_path) == reason


def seatbelt_allows(policy, operation, path):
    """Judge by the profile's last rule that matches the path and covers the operation."""
    _, profile, *parameters = seatbelt.arguments(policy)
    values = dict(each.split("=", 1) for each in parameters[1::2])
    verdict = "deny"
    for action, operations, filters in re.findall(r"^\((allow|deny) ([^()]*)(.*)\)$", profile, re.MULTILINE):
        for kind, is_parameter, value in re.findall(r'\((subpath|literal|prefix) (\(param )?"(.*?)"', filters):
            value = values[value] if is_parameter else value
            starts = {"subpath": f"{value}/", "prefix": value, "literal": "\0"}
            is_match = path == value or path.startswith(starts[kind])
            if is_match and any(fnmatch(operation, each) for each in operations.split()):
                verdict = action
    return verdict == "allow"


def test_seatbelts_profile_denies_by_default_and_lets_the_deeper_path_win(tmp_path):
    workspace = tmp_path / 'a "work) space'
    (workspace / "out").mkdir(parents=True)
    lists = {"write": [f"{workspace}/out"], "read": [str(workspace)], "hide": [f"{workspace}/key"]}
    policy = Policy(**lists, dotted=[str(workspace)], results=[], keep=[])

    def allowed(operation):
        names = ("a.csv", "key", ".env", ".git/config", ".ignore", "._a.csv", "out", "out/.a", "outer", "../other")
        return [each for each in names if seatbelt_allows(policy, operation, os.path.normpath(workspace / each))]

    assert allowed("file-read-data") == ["a.csv", ".ignore", "._a.csv", "out", "out/.a", "outer"]
    assert (allowed("file-write-data"), allowed("file-write-unlink")) == (["out", "out/.a"], ["out/.a"])
    profile = seatbelt.arguments(policy)[1]
    assert "(deny default)" in profile and "network" not in profile and "work) space" not in profile
    assert profile.count("(") == profile.count(")")


def test_seatbelts_profile_has_what_a_mac_needs():
    policy = Policy([], [], [], [], [], [])
    assert seatbelt_allows(policy, "file-write-data", "/private/var/tmp")
    assert seatbelt_allows(policy, "file-write-create", "/private/var/tmp/sh-thd-1767225600")
    assert not seatbelt_allows(policy, "file-write-create", "/private/var/tmp/other")
    profile = seatbelt.arguments(policy)[1]
    assert profile.index("(deny process-info-pidinfo)") < profile.index("process-info-pidinfo (target same-sandbox)")
    assert "(deny system-fcntl (fcntl-command 80 110))" in profile and "(deny file-write-setugid)" in profile


def test_a_command_may_read_each_list_of_types_that_python_looks_for():
    assert set(mimetypes.knownfiles) <= set(SYSTEM)


def test_a_dotted_secret_that_is_saved_again_in_mid_command_stays_hidden(confined, tmp_path):
    if not landlock_back_end.can_hide_only():
        pytest.skip("this kernel has no Landlock that can stand inside bubblewrap")
    put(tmp_path / ".env", "hush")
    put(tmp_path / ".ignore", "open ")
    waiting = "touch began; until [ -e saved ]; do sleep 0.01; done; cat ../.env ../.env.new ../.ignore ../data"
    moving = python("import os; os.mkdir('d'); os.rename('began', 'd/began')")
    with ThreadPoolExecutor() as thread:
        running = thread.submit(confined, f"{waiting}; {moving}; yes | head -0; echo $?", dotted=[tmp_path])
        eventually((tmp_path / "work/began").exists)
        for name in (".env.new", ".env.swap"):
            put(tmp_path / name, "hush")
        (tmp_path / ".env.swap").replace(tmp_path / ".env")
        (tmp_path / "work/saved").touch()
    assert running.result().stdout == "open data0\n" and "Broken pipe" not in running.result().stderr
    assert (tmp_path / "work/d/began").exists()


def test_an_input_that_rsync_replaces_in_mid_command_stays_readable(confined, tmp_path):
    put(tmp_path / "in/feed.csv", "old")
    put(tmp_path / "in/.feed.csv.Ab12Cd", "new")
    waiting = "touch began; until [ -e saved ]; do sleep 0.01; done; cat ../in/feed.csv"
    with ThreadPoolExecutor() as thread:
        running = thread.submit(confined, waiting, dotted=[tmp_path / "in"])
        eventually((tmp_path / "work/began").exists)
        (tmp_path / "in/.feed.csv.Ab12Cd").replace(tmp_path / "in/feed.csv")
        (tmp_path / "work/saved").touch()
    assert running.result().stdout == "new"


def test_a_secret_that_only_looks_like_a_draft_is_hidden(confined, tmp_path):
    for name in ("env", ".env.backup", ".keys.json.backup"):
        put(tmp_path / name, "hush" if name[0] == "." else "")
    assert confined("cat ../.env.backup ../.keys.json.backup", dotted=[tmp_path]).stdout == ""


@pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)
def test_a_hidden_name_that_goes_as_bubblewrap_starts_fails_no_command(confined, tmp_path):
    put(tmp_path / ".draft", "")
    go = "mounts = b.file_system; b.file_system = lambda *a: (mounts(*a), os.system('/bin/rm -f ../.draft'))[0]"
    patched = ("-c", LAUNCH_AFTER % (str(KIT), f"import os, sandbox.bubblewrap as b; {go}"))
    done = confined("echo ran >> runs; cat runs", python=patched, dotted=[tmp_path])
    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", "")


def test_a_command_leaves_no_set_id_file_and_changes_no_flag_or_device(confined, tmp_path):
    flags = "import fcntl; f = open('../data'); fcntl.ioctl(f, 0x40086602, fcntl.ioctl(f, 0x80086601, bytes(8)))"
    tries = [
        "touch a; chmod u+s a",
        python("import os; os.open('b', os.O_CREAT, 0o4755)"),
        python("import os; os.mknod('c', 0o2755)"),
        python(flags),
        "chmod --reference /dev/zero /dev/zero",  # the same mode, so that a failure does no harm
        "mkdir d; chmod g+s d && echo shared",
    ]
    watched = [tmp_path / "data", Path("/dev/zero")]
    before = [path.stat().st_ctime_ns for path in watched]
    assert confined("; ".join(tries)).stdout == "shared\n"
    assert [path.stat().st_ctime_ns for path in watched] == before
    assert [path.name for path in (tmp_path / "work").iterdir() if path.stat().st_mode & 0o6000] == ["d"]


def test_only_results_that_are_linked_to_an_input_are_copied(confined, tmp_path):
    work = tmp_path / "work"
    put(work / "own", "own")
    for name, target in {"twin": "own", "first": "../data", ".second": "../data"}.items():
        os.link(work / target, work / name)
    assert confined("echo more >> first; cat .second", results=[work]).stdout == "datamore\n"
    assert (tmp_path / "data").read_text() == "data" and (work / "twin").samefile(work / "own")


@only_landlock
def test_a_killed_scripts_shared_memory_is_removed_and_nobody_elses(confined, tmp_path):
    leave = "from multiprocessing.shared_memory import *; m = SharedMemory(None, True, 9); print(m.name, flush=True)"
    waiting = "touch began; until [ -e made ]; do sleep 0.01; done"
    unrelated = Path(f"/dev/shm/test-{uuid.uuid4().hex}")
    with ThreadPoolExecutor() as thread:
        running = thread.submit(confined, f"{waiting}; {python(f'{leave}; import os; os.kill(0, 9)')}")
        eventually((tmp_path / "work/began").exists)
        in_use = SharedMemory(create=True, size=9)
        unrelated.touch()
        (tmp_path / "work/made").touch()
    name = running.result().stdout.strip()
    in_use.close()
    in_use.unlink()  # these two fail if it has gone
    unrelated.unlink()
    assert name.startswith("psm_") and not os.path.exists(f"/dev/shm/{name}")


def test_only_a_sandbox_that_shares_the_machines_memory_sweeps_it(confined, sandbox, tmp_path):
    # In a folder of its own, since other tests' commands sweep the real /dev/shm meanwhile.
    sweeping_work = f"""import runpy, sys
sys.path.append({str(KIT)!r})
from sandbox import landlock, shared_memory  # landlock keeps the real path for its rules
shared_memory.SHARED_MEMORY = {str(tmp_path / "work")!r}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")"""
    assert confined("touch psm_left", python=("-c", sweeping_work)).returncode == 0
    assert (tmp_path / "work/psm_left").exists() == (sandbox == "bubblewrap")


@only_landlock
def test_a_command_schedules_only_itself(confined):
    with subprocess.Popen(["sleep", "30"]) as outsider:
        pid = outsider.pid
        tries = [
            f"renice 5 -p {pid}",
            f"taskset -p 1 {pid} >/dev/null",
            f"chrt --idle -p 0 {pid}",
            f"ionice -c 3 -p {pid}",
        ]
        tries += ["renice 5 -g 0", f"prlimit --pid {pid} --nofile=9"]
        done = confined("; ".join(tries) + "; nice taskset 1 ionice -c 3 chrt --idle 0 echo ran")
        outsider.kill()
    assert done.stdout == "ran\n" and done.stderr.count("Permission denied") == len(tries)


@only_landlock
def test_a_command_signals_only_its_own_processes(confined):
    if landlock_back_end.landlock_version() < landlock_back_end.SCOPES_SINCE:
        pytest.skip("this kernel's Landlock does not cover signals")
    with subprocess.Popen(["sleep", "30"]) as outsider:
        done = confined(f"kill -0 $$ && echo own; kill -0 {outsider.pid} || echo refused")
        outsider.kill()
    assert done.stdout == "own\nrefused\n"


@only_landlock
def test_a_command_has_no_capability_and_only_the_plain_devices(confined):
    done = confined("grep CapPrm /proc/self/status; true </dev/zero && echo read; true </dev/ptmx || echo refused")
    assert done.stdout.split() == ["CapPrm:", "0" * 16, "read", "refused"]


@only_landlock
def test_a_long_chain_of_shells_ends_with_its_command(confined, tmp_path):
    put(tmp_path / "work/nest", "if [ $1 = 0 ]; then echo $$ > last; exec sleep 99; fi; setsid sh nest $(($1 - 1)); :")
    assert confined("sh nest 100 & until [ -s last ]; do sleep 0.02; done").returncode == 0
    assert not os.path.exists(f"/proc/{int((tmp_path / 'work/last').read_text())}")


def verdict_of(steps, processor, number, *arguments):
    """Run a seccomp filter as the kernel would, and return 0 if the call may go on, or else its error."""
    call = struct.pack("II8x4Q", number, processor, *arguments, *[0] * (4 - len(arguments)))
    place = value = 0
    while True:
        operation, skip_if_true, skip_if_false, operand = struct.unpack("HBBI", steps[place])
        place += 1
        match operation:
            case 0x20:
                (value,) = struct.unpack_from("I", call, operand)
            case 0x54:
                value &= operand
            case 0x15:
                place += skip_if_true if value == operand else skip_if_false
            case 0x45:
                place += skip_if_true if value & operand else skip_if_false
            case 0x35:
                place += skip_if_true if value >= operand else skip_if_false
            case _:
                return operand & 0xFFFF


@pytest.mark.parametrize(
    ("machine", "processor", "its_32_bit_form", "numbers"),
    [
        ("x86_64", 0xC000003E, 0x40000003, (0, 41, 53, 203, 248, 249, 250)),
        ("aarch64", 0xC00000B7, 0x40000028, (63, 198, 199, 122, 217, 218, 219)),
    ],
)
def test_each_processors_filter(machine, processor, its_32_bit_form, numbers):
    read, make_socket, make_pair, set_affinity, *keyring_calls = numbers
    io_uring_setup, x32_socket = 425, 0x40000000 + make_socket
    steps = seccomp.system_call_filter(machine, guard_truncation=True)
    assert verdict_of(steps, processor, read) == 0
    assert verdict_of(steps, processor, make_socket, socket.AF_INET) == errno.EACCES
    assert verdict_of(steps, processor, make_pair, socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_CLOEXEC) == 0
    assert verdict_of(steps, processor, make_pair, socket.AF_UNIX, socket.SOCK_DGRAM) == errno.EACCES
    assert [verdict_of(steps, processor, set_affinity, pid) for pid in (0, 1)] == [0, errno.EACCES]
    assert [verdict_of(steps, processor, number) for number in keyring_calls] == [errno.EACCES] * 3
    assert [verdict_of(steps, processor, number) for number in (io_uring_setup, x32_socket)] == [errno.ENOSYS] * 2
    assert verdict_of(steps, its_32_bit_form, read) == errno.ENOSYS
