"""An empty root, on which bubblewrap mounts what the policy opens. It needs user namespaces."""

import os
import sys

from . import landlock, modes_and_times, seccomp
from .keeper import spawn
from .policy import Policy

NAMESPACES = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--die-with-parent")
OWN_PROC = ("--proc", "/proc")
HIDE_DOTTED = os.path.join(os.path.dirname(__file__), "hide_dotted.py")
MOST_TRIES = 10
READY = b"ready\n"
# Reports that the mounts are made, and runs the command with the stream that waits in descriptor 0
# as its standard error.
REPORT_READY = ("/bin/sh", "-c", 'echo ready >&2; exec "$@" 2>&0 </dev/null', "sh")


def start(policy: Policy, command: list[str], proc: tuple[str, ...] = OWN_PROC) -> int:
    """Start the command in bubblewrap, and return its pid.

    bubblewrap fails if a path goes just as it is mounted, as a sync's drafts do. Nothing has run
    by then, so it is tried again.
    """
    if os.getuid() == 0:  # root owns the devices that bubblewrap shares, and could set their modes
        modes_and_times.guard(policy)
    # A mount over a file comes off when the file is replaced, as an editor's save does.
    if policy.dotted_secrets and landlock.can_hide_only():
        command = [sys.executable, "-IS", HIDE_DOTTED, *policy.dotted_secrets, "--", *command]
    for _ in range(MOST_TRIES):
        pid, report = try_to_start(policy, [*file_system(policy, proc), *REPORT_READY, *command])
        if report.endswith(READY):
            return pid
        os.waitpid(pid, 0)
    raise OSError(os.fsdecode(report).strip())


def try_to_start(policy: Policy, arguments: list[str]) -> tuple[int, bytes]:
    """Run bubblewrap, and return its pid and what it prints, up to `READY` or its exit."""
    system_calls = pipe_holding(b"".join(seccomp.system_call_filter(os.uname().machine)))
    limits = ["--cap-drop", "ALL", "--seccomp", str(system_calls)]
    reports, for_reports = os.pipe()

    def divert_errors() -> None:
        os.dup2(2, 0)
        os.dup2(for_reports, 2)

    pid = spawn(policy, ["bwrap", *NAMESPACES, *limits, *arguments], first=divert_errors)
    os.close(for_reports)
    os.close(system_calls)
    report = b""
    while not report.endswith(READY) and (more := os.read(reports, 1)):
        report += more
    return pid, report


def pipe_holding(content: bytes) -> int:
    """Return a descriptor from which a child can read `content`, of a few kilobytes."""
    for_reading, for_writing = os.pipe()
    os.write(for_writing, content)
    os.close(for_writing)
    os.set_inheritable(for_reading, True)
    return for_reading


def file_system(policy: Policy, proc: tuple[str, ...]) -> list[str]:
    """Return bubblewrap's arguments for the mounts that the policy needs.

    A mount covers those before it, so a folder's comes before any inside it.
    """
    steps = {"/dev": ("--dev", "/dev"), "/proc": proc}
    steps |= {path: ("--ro-bind-try", path, path) for path in policy.read}
    steps |= {path: ("--bind-try", path, path) for path in policy.write}
    for link, target in policy.links.items():
        if not policy.allows(link):  # otherwise it comes with its folder
            steps[link] = ("--symlink", target, link)
    emptied = ["/"]
    for path in policy.hide:
        if os.path.isdir(path):
            steps[path] = ("--tmpfs", path)
            emptied.append(path)
        elif os.path.exists(path):
            steps[path] = ("--ro-bind", os.devnull, path)  # where no device can be opened
    mounts = [word for path in sorted(steps) for word in steps[path]]
    return mounts + [word for path in emptied for word in ("--remount-ro", path)]
