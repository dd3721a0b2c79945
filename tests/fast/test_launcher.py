"""confine.py by itself, as the engine runs it."""

import errno
import os
import runpy
import shlex
import socket
import struct
import subprocess
import sys

import pytest

from tests.support.lab import put
from translator import KIT, LAUNCHER, Landlock, NoWall

pytestmark = pytest.mark.usefixtures("landlock")
AS_ON_AN_OLD_KERNEL = """
import runpy, sys
main = runpy.run_path(sys.argv.pop(1))["main"]
main.__globals__["landlock_version"] = lambda: 1
main()"""


@pytest.fixture
def confined(tmp_path):
    """Runs a command that may write in work/, and not read private/."""
    (tmp_path / "work").mkdir()
    put(tmp_path / "private/key", "hush")
    put(tmp_path / "data", "data")

    def run(command, hide="private", python=()):
        rules = f"write={tmp_path}/work\0hide={tmp_path}/{hide}\0keep=PATH\0"
        (tmp_path / "rules").write_text(rules)
        launch = [sys.executable, "-IS", *python, LAUNCHER, tmp_path / "rules", command]
        env = {"PATH": "/usr/bin:/bin", "SHELL": "/bin/bash", "SECRET": "hush"}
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


@pytest.mark.parametrize("python_flags", [(), ("-c", AS_ON_AN_OLD_KERNEL)], ids=["this kernel", "Linux 5.13"])
def test_no_other_name_reads_a_hidden_file_or_changes_one_outside(confined, tmp_path, python_flags):
    (tmp_path / "link").symlink_to("private")
    tries = [
        "cat ../private/key ../link/key /proc/self/root$PWD/../private/key /proc/$PPID/environ",
        "ln -s ../private/key soft; ln ../private/key hard; mv ../private/key moved; cat soft hard moved",
        "echo x >> ../data; rm ../data; mv ../data .; ln ../data copy && echo x > copy",
        python("import os; os.truncate('../data', 0)"),
        python("import os; os.open('../data', os.O_RDONLY | os.O_TRUNC)"),
        "echo old > mine; echo new > mine; cat mine",
    ]
    assert confined("; ".join(tries), python=python_flags).stdout == "new\n"
    assert [(tmp_path / name).read_text() for name in ("private/key", "data")] == ["hush", "data"]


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


@pytest.mark.parametrize("workspace", [KIT.parent, KIT, KIT / "part"])
def test_a_workspace_that_overlaps_the_kit_is_refused(workspace):
    with pytest.raises(NoWall, match="cannot guard"):
        Landlock.tried(workspace)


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


def test_a_command_signals_only_its_own_processes(confined):
    launcher = runpy.run_path(LAUNCHER)
    if launcher["landlock_version"]() < launcher["SCOPES_SINCE"]:
        pytest.skip("this kernel's Landlock does not cover signals")
    with subprocess.Popen(["sleep", "30"]) as outsider:
        done = confined(f"kill -0 $$ && echo own; kill -0 {outsider.pid} || echo refused")
        outsider.kill()
    assert done.stdout == "own\nrefused\n"


def test_a_command_has_no_capability_and_only_the_plain_devices(confined):
    done = confined("grep CapPrm /proc/self/status; true </dev/zero && echo read; true </dev/ptmx || echo refused")
    assert done.stdout.split() == ["CapPrm:", "0" * 16, "read", "refused"]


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
    steps = runpy.run_path(LAUNCHER)["system_call_filter"](machine, guard_truncation=True)
    assert verdict_of(steps, processor, read) == 0
    assert verdict_of(steps, processor, make_socket, socket.AF_INET) == errno.EACCES
    assert verdict_of(steps, processor, make_pair, socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_CLOEXEC) == 0
    assert verdict_of(steps, processor, make_pair, socket.AF_UNIX, socket.SOCK_DGRAM) == errno.EACCES
    assert [verdict_of(steps, processor, set_affinity, pid) for pid in (0, 1)] == [0, errno.EACCES]
    assert [verdict_of(steps, processor, number) for number in keyring_calls] == [errno.EACCES] * 3
    assert [verdict_of(steps, processor, number) for number in (io_uring_setup, x32_socket)] == [errno.ENOSYS] * 2
    assert verdict_of(steps, its_32_bit_form, read) == errno.ENOSYS
