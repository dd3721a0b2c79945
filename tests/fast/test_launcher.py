"""The wall's launcher by itself, as the engine runs it."""

import errno
import functools
import os
import shlex
import socket
import struct
import subprocess
import sys

import pytest
from wall import landlock as landlock_back_end
from wall import seatbelt, seccomp, trial
from wall.policy import Policy

import translator
from tests.support.lab import put
from tests.support.offline import PROJECT
from translator import KIT, LAUNCHER, Wall

LAUNCH_AFTER = (
    "import sys; sys.path.append(%r); from wall import landlock, launch, seccomp; %s; launch.main(*sys.argv[2:])"
)
ON_AN_OLD_KERNEL = ("-c", LAUNCH_AFTER % (str(KIT), "landlock.landlock_version = lambda: 1"))
WITH_NO_LISTENER = ("-c", LAUNCH_AFTER % (str(KIT), "seccomp.WITH_A_LISTENER = 1 << 30"))
LEAKING_LAUNCHER = """import os, sys
sys.path.append(%r)
from wall import keeper, landlock, seccomp
from wall.policy import Policy
policy = Policy.read_from("policy")
%s
keeper.run(policy, lambda: landlock.start(policy, ["sh", "-c", sys.argv[-1]]))"""
only_landlock = pytest.mark.parametrize("wall", ["landlock"], indirect=True)


@functools.cache
def back_end_of(wall):
    return Wall.first_that_stands([wall], translator.Bounds(PROJECT / "workspace")).back_end


@pytest.fixture
def confined(tmp_path, wall):
    """Runs a command that may write in work/, and read all of its parent but private/."""
    (tmp_path / "work").mkdir()
    put(tmp_path / "private/key", "hush")
    put(tmp_path / "data", "data")
    back_end = back_end_of(wall)

    def run(command, hide="private", python=(), **more):
        policy = {"write": [tmp_path / "work"], "read": [tmp_path], "hide": [tmp_path / hide], "keep": ["PATH"]} | more
        policy["read"] = [*policy["read"], sys.executable, sys.prefix, sys.base_prefix]
        (tmp_path / "policy").write_bytes(Wall.encoded(policy))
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
    ("wall", "python_flags"),
    [("bubblewrap", ()), ("landlock", ()), ("landlock", ON_AN_OLD_KERNEL), ("landlock", WITH_NO_LISTENER)],
    ids=["bubblewrap", "Landlock", "Linux 5.13", "no listener"],
    indirect=["wall"],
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
    ],
)
@pytest.mark.usefixtures("landlock")
def test_the_trial_fails_a_wall_that_leaks(tmp_path, monkeypatch, leak, reason):
    put(tmp_path / "launch.py", LEAKING_LAUNCHER % (str(KIT), leak))
    monkeypatch.setattr(trial, "LAUNCHER", tmp_path / "launch.py")
    policy = Wall.encoded({"read": [sys.executable, sys.prefix, sys.base_prefix]})
    assert trial.fault_of("landlock", policy, tmp_path) == reason


def test_seatbelts_profile_denies_by_default_and_lets_the_deeper_path_win(tmp_path):
    workspace = tmp_path / 'a "work) space'
    (workspace / "out").mkdir(parents=True)
    policy = Policy(write=[f"{workspace}/out"], read=[str(workspace)], hide=[f"{workspace}/.env"], keep=[])
    _, profile, *parameters = seatbelt.arguments(policy)
    paths = dict(each.split("=", 1) for each in parameters[1::2])
    rules = [(paths[line.split('"')[1]], line.split()) for line in profile.splitlines() if "(param" in line]
    ours = [(path, words[0], "file-write*" in words) for path, words in rules if path.startswith(str(workspace))]
    assert ours == [
        (str(workspace), "(allow", False),
        (f"{workspace}/.env", "(deny", False),
        (f"{workspace}/out", "(allow", True),
    ]
    assert "(deny default)" in profile and "network" not in profile and "work) space" not in profile
    assert profile.count("(") == profile.count(")") and sum("file-write*" in words for _, words in rules) == 1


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
    """Runs a seccomp filter as the kernel would: 0 if the call may go on, or else its error."""
    call = struct.pack("II8x3Q", number, processor, *arguments, *[0] * (3 - len(arguments)))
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
