"""Stays outside the sandbox, and when a command ends or is stopped, kills all that it started."""

import os
import sys
import time

from . import shared_memory
from .disk_quota import OVERRUN, DiskQuota
from .libc import prctl
from .policy import Policy

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable, Mapping
    from typing import NoReturn
else:
    import _signal as signal  # `signal` only adds enums, which take 5 ms to import

ON_LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
LOOK_SECONDS = 0.02


def run(policy: Policy, start: "Callable[[], int]", *, shares_dev_shm: bool = False) -> None:
    """Have a child process start and watch the command, pass on its output, and exit as it does."""
    end_with_parent(signal.SIGKILL)
    quota = DiskQuota(policy.write)
    quota.limit_each_file()
    # In a file, `> /dev/stderr` would empty what the command has printed so far.
    needs_a_pipe = os.path.isfile("/dev/fd/1")
    printed, for_printing = os.pipe()
    # The engine can kill this process outright, so its child does the clearing up.
    keeper = os.fork()
    if keeper == 0:
        for output in (1, 2) if needs_a_pipe else ():
            os.dup2(for_printing, output)
        supervise(quota, start, shares_dev_shm)
    os.close(for_printing)
    pass_on(printed)
    exit_as(os.waitpid(keeper, 0)[1])


def pass_on(printed: int) -> None:
    """Copy a pipe to standard output, until the pipe closes."""
    try:
        while chunk := os.read(printed, 1 << 16):
            while chunk:
                chunk = chunk[os.write(1, chunk) :]
    except OSError:  # it has printed all that there is room for
        exit_as(signal.SIGXFSZ)


def supervise(quota: DiskQuota, start: "Callable[[], int]", shares_dev_shm: bool) -> None:
    """Start the command, wait until it ends or must stop, and then kill all that it started."""
    awaited = {signal.SIGCHLD, signal.SIGTERM, signal.SIGALRM}
    signal.pthread_sigmask(signal.SIG_BLOCK, {*awaited, signal.SIGIO})  # a lease can raise SIGIO
    launcher = end_with_parent(signal.SIGTERM)
    os.setsid()
    if ON_LINUX:  # without this, `nohup` and `setsid` leave orphans where they cannot be found
        prctl(PR_SET_CHILD_SUBREAPER, 1)
    began = time.time()
    command = start()
    signal.setitimer(signal.ITIMER_REAL, LOOK_SECONDS, LOOK_SECONDS)
    status = None
    while status is None and signal.sigwait(awaited) != signal.SIGTERM:
        status = reap().get(command)
        if os.getppid() != launcher:  # only Linux sends a signal for that
            break
        if status is None and quota.is_overrun():
            os.write(2, OVERRUN.encode())
            break
    kill(-command)
    kill_descendants()
    if shares_dev_shm:
        shared_memory.remove_leftovers(since=began)
    exit_as(signal.SIGTERM if status is None else status)


def spawn(policy: Policy, command: list[str], first: "Callable[[], None] | None" = None) -> int:
    """Start the command in a child process, which first calls `first`, and return its pid."""
    if child := os.fork():
        return child
    os.setpgid(0, 0)  # so that its `kill 0` misses the keeper
    end_with_parent(signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # it was a socket to the engine
    if ON_LINUX:
        be_first_to_go_when_memory_runs_out()
    if first:
        first()
    become(command, policy.variables)


def become(command: list[str], variables: "Mapping[str, str]") -> "NoReturn":
    """Replace this process with the command, whose signals are then as a shell would leave them."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(program_named(command[0]), command, variables)


def program_named(name: str) -> str:
    for folder in os.environ.get("PATH", os.defpath).split(os.pathsep):
        if os.access(path := os.path.join(folder, name), os.X_OK):
            return path
    raise OSError(f"{name} is not installed")


def end_with_parent(signal_number: int) -> int:
    """Have the kernel send this process that signal when its parent dies.

    Return the parent's pid.
    """
    parent = os.getppid()
    if ON_LINUX:
        prctl(PR_SET_PDEATHSIG, signal_number)
    if os.getppid() != parent:
        raise OSError("it was stopped as it started")
    return parent


def be_first_to_go_when_memory_runs_out() -> None:
    with open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")


def reap() -> dict[int, int]:
    """Collect the children that have ended, and return their statuses by pid."""
    statuses = {}
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    except ChildProcessError:
        pass
    return statuses


def kill_descendants() -> None:
    """Kill every process that descends from this one.

    A process that is born meanwhile becomes our child, so this goes on until no child is left.
    """
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for descendant in descendants() if ON_LINUX else ():
                    kill(descendant)
                os.waitpid(-1, 0)
    except ChildProcessError:
        pass


def kill(pid: int) -> None:
    try:  # noqa: SIM105, since importing contextlib would slow every command
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):  # macOS gives the second for a zombie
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
