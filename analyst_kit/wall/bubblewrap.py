"""An empty root, on which bubblewrap mounts what the policy opens. It needs user namespaces."""

import os

from . import seccomp
from .keeper import spawn
from .policy import Policy

APART = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--die-with-parent")
OWN_PROC = ("--proc", "/proc")


def start(policy: Policy, command: list[str], proc: tuple[str, ...] = OWN_PROC) -> int:
    calls = os.memfd_create("seccomp", 0)
    os.pwrite(calls, b"".join(seccomp.system_call_filter(os.uname().machine)), 0)
    limits = ["--cap-drop", "ALL", "--seccomp", str(calls)]
    return spawn(policy, ["bwrap", *APART, *limits, *file_system(policy, proc), *command])


def file_system(policy: Policy, proc: tuple[str, ...]) -> list[str]:
    """A mount covers those before it, so a folder's comes before any inside it."""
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
