"""Landlock for files and signals, with seccomp for what it misses. It needs no privilege."""

import os
import struct

from . import modes_and_times, seccomp
from .keeper import spawn
from .libc import call, prctl
from .policy import Policy, is_within

PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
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


def start(policy: Policy, command: list[str]) -> int:
    if any(is_within(path, SHARED_MEMORY) for path in (*policy.read, *policy.write)):
        raise OSError(f"nothing in {SHARED_MEMORY} can be guarded, since commands write there")
    version = landlock_version()
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    # With its capabilities, root could read the key from /proc in spite of Landlock.
    call("capset", "capset", struct.pack("Ii", CAPABILITY_VERSION_3, 0), bytes(24))
    modes_and_times.guard(policy)
    machine = os.uname().machine
    seccomp.install(seccomp.system_call_filter(machine, guard_truncation=version < TRUNCATE_SINCE))
    return spawn(policy, command, first=lambda: restrict(policy, version))


def landlock_version() -> int:
    return call("Landlock", "syscall", CREATE_RULESET, None, 0, ASK_VERSION)


class Ruleset:
    def __init__(self, version: int) -> None:
        self.all_rights = FIRST_VERSIONS_RIGHTS
        self.all_rights |= MOVE if version >= MOVE_SINCE else 0
        self.all_rights |= TRUNCATE if version >= TRUNCATE_SINCE else 0
        scopes = SCOPE_SIGNALS if version >= SCOPES_SINCE else 0
        handled = struct.pack("QQQ", self.all_rights, 0, scopes)
        self.descriptor = call("Landlock", "syscall", CREATE_RULESET, handled, len(handled), 0)

    def allow_path(self, path: str, rights: int) -> None:
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # a rule on a link does nothing
        except (FileNotFoundError, PermissionError):
            return
        rule = struct.pack("=Qi", rights & self.all_rights, descriptor)
        call("Landlock", "syscall", ADD_RULE, self.descriptor, PATH_BENEATH, rule, 0)
        os.close(descriptor)

    def allow_reading(self, path: str, is_folder: bool, hidden: list[str]) -> None:
        """Landlock can only allow, so a folder with something to hide is opened entry by entry."""
        holes = [each for each in hidden if is_within(each, path)] if is_folder else []
        if not holes:
            return self.allow_path(path, READ_FILE | EXECUTE | (LIST_FOLDER if is_folder else 0))
        self.allow_path(path, LIST_FOLDER)
        for entry in os.scandir(path) if os.access(path, os.R_OK) else ():
            if entry.path not in holes:
                self.allow_reading(entry.path, entry.is_dir(follow_symlinks=False), holes)


def restrict(policy: Policy, version: int) -> None:
    rules = Ruleset(version)
    for path in (*policy.read, "/proc"):
        rules.allow_reading(path, os.path.isdir(path), [*policy.hide, "/dev"])
    for path in policy.write:
        rules.allow_path(path, rules.all_rights)
    rules.allow_path(SHARED_MEMORY, rules.all_rights & ~LIST_FOLDER)  # it finds nobody else's
    for path in DEVICES:
        rules.allow_path(path, READ_FILE | WRITE_FILE | TRUNCATE)
    call("Landlock", "syscall", RESTRICT_SELF, rules.descriptor, 0)
