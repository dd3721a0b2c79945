"""Runs one of the agent's commands behind Landlock and seccomp, or not at all.

    python -IS confine.py RULES COMMAND

RULES is a file of entries, each ended by a NUL:

    write=FOLDER    the command may change it        hide=PATH    it may not read it
    read=FOLDER     it may read it, even if hidden   keep=NAME    it gets that variable

It may read all that is not hidden. It gets no socket and no capability, and whatever it leaves
running is killed. This starts once for each command, so it imports as little as it can.
"""

import ctypes
import errno
import os
import stat
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # `signal` only adds enums, which take 5 ms to import

CANNOT_CONFINE = 126  # a shell's status for a command that cannot be run
# The engine ends each command with this and a path. That file is outside the wall, and not needed.
REPORT_OF_FOLDER = " && pwd -P >| "

libc = ctypes.CDLL(None, use_errno=True)


def main() -> None:
    _, rules_path, command = sys.argv
    rules = read_rules(rules_path)
    end_with_parent(signal.SIGKILL)
    # The engine can kill this process outright, so its child does the clearing up.
    keeper = os.fork()
    if keeper == 0:
        keep(rules, command.rpartition(REPORT_OF_FOLDER)[0] or command)
    exit_as(os.waitpid(keeper, 0)[1])


def read_rules(path: str) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {"write": [], "read": [], "hide": [], "keep": []}
    with open(path, "rb") as file:
        for entry in os.fsdecode(file.read()).split("\0")[:-1]:
            kind, _, value = entry.partition("=")
            rules[kind].append(value)
    return rules


def call(name: str, function: str, *arguments: int | bytes | None) -> int:
    """Call a function of libc's. `name` is for the error."""
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*widened)
    if result < 0:
        raise OSError(f"{name} failed: {os.strerror(ctypes.get_errno())}")
    return result


# --- The command's processes ---

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def keep(rules: dict[str, list[str]], command: str) -> None:
    """Stay outside the wall, and when the command ends or is stopped, kill all that it started."""
    awaited = {signal.SIGCHLD, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    end_with_parent(signal.SIGTERM)
    os.setsid()
    # Without this, `nohup` and `setsid` leave orphans to init, where they cannot be found.
    call("prctl", "prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    shell = os.fork()
    if shell == 0:
        run_confined(rules, command)
    status = None
    while status is None and signal.sigwait(awaited) == signal.SIGCHLD:
        status = reap().get(shell)
    kill_descendants()
    exit_as(signal.SIGTERM if status is None else status)


def run_confined(rules: dict[str, list[str]], command: str) -> None:
    os.setpgid(0, 0)  # so that its `kill 0` misses the keeper
    end_with_parent(signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # it was a socket to the engine
    be_first_to_go_when_memory_runs_out()
    put_up_wall(rules)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    variables = {name: os.environ[name] for name in rules["keep"] if name in os.environ}
    shell = os.environ.get("SHELL", "/bin/sh")
    os.execve(shell, [shell, "-c", command], variables)


def end_with_parent(signal_number: int) -> None:
    parent = os.getppid()
    call("prctl", "prctl", PR_SET_PDEATHSIG, signal_number, 0, 0, 0)
    if os.getppid() != parent:
        raise OSError("it was stopped as it started")


def be_first_to_go_when_memory_runs_out() -> None:
    with open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")


def reap() -> dict[int, int]:
    """The statuses of the children that have ended."""
    statuses = {}
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    except ChildProcessError:
        pass
    return statuses


def kill_descendants() -> None:
    """One that is born meanwhile becomes our child, so this goes on until there is none."""
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for descendant in descendants():
                    kill(descendant)
                os.waitpid(-1, 0)
    except ChildProcessError:
        pass


def kill(pid: int) -> None:
    try:  # noqa: SIM105, since importing contextlib would slow every command
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        pass


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                _state, parent, *_ = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):  # it has just ended
            continue
        children.setdefault(int(parent), []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:  # the list grows as we go
        found += children.pop(pid, [])
    return found


def exit_as(wait_status: int) -> None:
    code = os.waitstatus_to_exitcode(wait_status)
    os._exit(code if code >= 0 else 128 - code)  # as a shell reports a signal


# --- The wall ---

PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522


def put_up_wall(rules: dict[str, list[str]]) -> None:
    call("prctl", "prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    version = landlock_version()
    restrict_files(rules, version)
    # With its capabilities, root could read the key from /proc in spite of Landlock.
    call("capset", "capset", struct.pack("Ii", CAPABILITY_VERSION_3, 0), bytes(24))
    restrict_system_calls(guard_truncation=version < TRUNCATE_SINCE)


# --- Landlock: files and signals ---

# These system calls have the same numbers on every processor.
CREATE_RULESET = 444
ADD_RULE = 445
RESTRICT_SELF = 446
ASK_VERSION = 1
PATH_BENEATH = 1

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
LIST_FOLDER = 1 << 3
FIRST_VERSIONS_RIGHTS = (1 << 13) - 1
MOVE = 1 << 13
TRUNCATE = 1 << 14
SCOPE_SIGNALS = 1 << 1
# The version of Landlock that brought each.
MOVE_SINCE = 2
TRUNCATE_SINCE = 3
SCOPES_SINCE = 6

# The rest of /dev is hidden, since root could read the disks there.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
SHARED_MEMORY = "/dev/shm"  # multiprocessing keeps its locks there


def landlock_version() -> int:
    return call("Landlock", "syscall", CREATE_RULESET, None, 0, ASK_VERSION)


def restrict_files(rules: dict[str, list[str]], version: int) -> None:
    all_rights = FIRST_VERSIONS_RIGHTS
    all_rights |= MOVE if version >= MOVE_SINCE else 0
    all_rights |= TRUNCATE if version >= TRUNCATE_SINCE else 0
    scopes = SCOPE_SIGNALS if version >= SCOPES_SINCE else 0
    attributes = struct.pack("QQQ", all_rights, 0, scopes)
    ruleset = call("Landlock", "syscall", CREATE_RULESET, attributes, len(attributes), 0)

    def allow(descriptor: int, rights: int) -> None:
        rule = struct.pack("=Qi", rights & all_rights, descriptor)
        call("Landlock", "syscall", ADD_RULE, ruleset, PATH_BENEATH, rule, 0)

    def allow_path(path: str, rights: int) -> None:
        try:
            # A rule on a link does nothing, and what it leads to has a rule of its own.
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except (FileNotFoundError, PermissionError):
            return
        allow(descriptor, rights)
        os.close(descriptor)

    hidden = [real_path(path) for path in rules["hide"]]
    check_can_hide([*rules["hide"], *hidden], rules["write"])
    # Names can be listed everywhere, or `ls` would fail in each folder above a hidden path.
    allow_path("/", LIST_FOLDER)
    for path in [*all_but({*hidden, "/dev"}), *rules["read"]]:
        allow_path(path, READ_FILE | EXECUTE)
    for path in [*rules["write"], SHARED_MEMORY]:
        allow_path(path, all_rights)
    for path in DEVICES:
        allow_path(path, READ_FILE | WRITE_FILE | TRUNCATE)
    for output in (1, 2):  # `> /dev/stderr` opens the file again, so it needs a rule
        if stat.S_ISREG(os.fstat(output).st_mode):
            allow(output, WRITE_FILE | TRUNCATE)
    call("Landlock", "syscall", RESTRICT_SELF, ruleset, 0)


def real_path(path: str) -> str:
    """A command can shut any folder of the user's, and so keep us from following a link in it."""
    try:
        return os.path.realpath(path, strict=True)
    except PermissionError as error:
        shut = os.path.dirname(error.filename)
        if os.stat(shut).st_uid == os.getuid():
            raise OSError(f"{shut} is shut, so hidden files cannot be found") from None
    except OSError:  # most are not there
        pass
    return os.path.realpath(path)


def check_can_hide(hidden: list[str], writable: list[str]) -> None:
    """Landlock can only allow, so it cannot hide a part of a folder that it opens."""
    for path in hidden:
        for folder in [*writable, SHARED_MEMORY]:
            if is_within(path, folder):
                raise OSError(f"{path} cannot be hidden, since commands may write in {folder}")


def all_but(real_paths: set[str]) -> list[str]:
    """Paths that cover all but those: their siblings, and the siblings of each folder above."""
    above = set()
    for path in real_paths:
        while path != "/":
            path = os.path.dirname(path)
            above.add(path)
    beside = []
    for folder in above:
        is_hidden = any(is_within(folder, path) for path in real_paths)
        if not is_hidden and os.path.isdir(folder) and os.access(folder, os.R_OK):
            beside += [os.path.join(folder, name) for name in os.listdir(folder)]
    return [path for path in beside if path not in real_paths and path not in above]


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(os.path.join(folder, ""))


# --- seccomp: the network, and what Landlock misses ---

PR_SET_SECCOMP = 22
MODE_FILTER = 2
# Each processor's name to the kernel, and its numbers for the system calls that are filtered.
PROCESSORS = {
    "x86_64": (0xC000003E, {
        "socket": 41, "socketpair": 53, "add_key": 248, "request_key": 249, "keyctl": 250,
        "prlimit64": 302, "truncate": 76, "open": 2, "openat": 257,
        "setpriority": 141, "ioprio_set": 251, "sched_setparam": 142, "sched_setscheduler": 144,
        "sched_setaffinity": 203, "sched_setattr": 314,
    }),
    "aarch64": (0xC00000B7, {
        "socket": 198, "socketpair": 199, "add_key": 217, "request_key": 218, "keyctl": 219,
        "prlimit64": 261, "truncate": 45, "openat": 56,
        "setpriority": 140, "ioprio_set": 30, "sched_setparam": 118, "sched_setscheduler": 119,
        "sched_setaffinity": 122, "sched_setattr": 274,
    }),
}  # fmt: skip
TAKE_A_PID = (
    "prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler",
)  # fmt: skip
TAKE_A_KIND_AND_AN_ID = {"setpriority": 0, "ioprio_set": 1}  # with the kind that is one process
IO_URING_SETUP = 425
OPENAT2 = 437
FIRST_X32_CALL = 0x40000000
AF_UNIX = 1
SOCK_STREAM = 1
SOCKET_TYPE_BITS = 0xF
# Where a filter finds each thing about a call.
NUMBER = 0
PROCESSOR = 4
ARGUMENTS = (16, 24, 32)


def step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)


def load(place: int) -> list[bytes]:
    return [step(0x20, place)]


def mask(bits: int) -> list[bytes]:
    return [step(0x54, bits)]


def if_equal(value: int, then: list[bytes]) -> list[bytes]:
    return [step(0x15, value, skip_if_false=len(then)), *then]


def unless_equal(value: int, then: list[bytes]) -> list[bytes]:
    return [step(0x15, value, skip_if_true=len(then)), *then]


def if_at_least(value: int, then: list[bytes]) -> list[bytes]:
    return [step(0x35, value, skip_if_false=len(then)), *then]


ALLOW = [step(0x06, 0x7FFF0000)]
REFUSE = [step(0x06, 0x00050000 | errno.EACCES)]
SAY_MISSING = [step(0x06, 0x00050000 | errno.ENOSYS)]  # so that a library falls back


def system_call_filter(machine: str, *, guard_truncation: bool) -> list[bytes]:
    if machine not in PROCESSORS:
        raise OSError(f"there is no seccomp filter for {machine}")
    processor, numbers = PROCESSORS[machine]
    # Another ABI of the same processor has other numbers, which would slip past.
    steps = load(PROCESSOR) + unless_equal(processor, SAY_MISSING)
    steps += load(NUMBER) + if_at_least(FIRST_X32_CALL, SAY_MISSING)

    steps += if_equal(numbers["socket"], REFUSE)
    steps += if_equal(IO_URING_SETUP, SAY_MISSING)  # it can make sockets too
    # multiprocessing needs a stream pair. A datagram pair could send to any socket of the machine.
    only_streams = load(ARGUMENTS[0]) + unless_equal(AF_UNIX, REFUSE)
    only_streams += load(ARGUMENTS[1]) + mask(SOCKET_TYPE_BITS) + unless_equal(SOCK_STREAM, REFUSE)
    steps += if_equal(numbers["socketpair"], only_streams + ALLOW)

    for name in ("add_key", "request_key", "keyctl"):  # the user's keyring can hold credentials
        steps += if_equal(numbers[name], REFUSE)
    steps += other_processes_filter(numbers)

    if guard_truncation:
        steps += truncation_filter(numbers)
    return steps + ALLOW


def other_processes_filter(numbers: dict[str, int]) -> list[bytes]:
    """The server runs as the same user, so a command could lower its limits or its priority.

    A filter cannot tell whose a pid is. It allows only 0, which means the caller.
    """
    steps = []
    for name in TAKE_A_PID:
        steps += if_equal(numbers[name], load(ARGUMENTS[0]) + unless_equal(0, REFUSE) + ALLOW)
    for name, one_process in TAKE_A_KIND_AND_AN_ID.items():
        only_itself = load(ARGUMENTS[0]) + unless_equal(one_process, REFUSE)
        only_itself += load(ARGUMENTS[1]) + unless_equal(0, REFUSE)
        steps += if_equal(numbers[name], only_itself + ALLOW)
    return steps


def truncation_filter(numbers: dict[str, int]) -> list[bytes]:
    """Before Linux 6.2, Landlock lets a file be emptied without being opened for writing."""
    steps = if_equal(numbers["truncate"], REFUSE)
    steps += if_equal(OPENAT2, SAY_MISSING)  # a filter cannot see its flags
    for name, flags in (("open", ARGUMENTS[1]), ("openat", ARGUMENTS[2])):
        if name in numbers:
            only_to_write = load(flags) + mask(os.O_TRUNC | os.O_ACCMODE)
            only_to_write += if_equal(os.O_TRUNC | os.O_RDONLY, REFUSE)
            only_to_write += if_equal(os.O_TRUNC | os.O_ACCMODE, REFUSE)  # neither read nor write
            steps += if_equal(numbers[name], only_to_write + ALLOW)
    return steps


def restrict_system_calls(*, guard_truncation: bool) -> None:
    steps = system_call_filter(os.uname().machine, guard_truncation=guard_truncation)
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    call("seccomp", "prctl", PR_SET_SECCOMP, MODE_FILTER, program, 0, 0)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        print(
            f"The command was not run, because it could not be confined: {error}", file=sys.stderr
        )
        sys.exit(CANNOT_CONFINE)
