"""Landlock for files and signals, with seccomp for what it misses. It needs no privilege."""

import os
import struct

from . import modes_and_times, seccomp
from .keeper import spawn
from .libc import call
from .policy import Policy, is_secret, is_within
from .shared_memory import SHARED_MEMORY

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
REMOVE_FILE = 1 << 5
MAKE_FILE = 1 << 8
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


def start(policy: Policy, command: list[str]) -> int:
    """Start the command under Landlock and the seccomp filters, and return its pid."""
    if any(is_within(path, SHARED_MEMORY) for path in (*policy.read, *policy.write)):
        raise OSError(f"nothing in {SHARED_MEMORY} can be guarded, since commands write there")
    version = landlock_version()
    # With its capabilities, root could read the key from /proc in spite of Landlock.
    call("capset", "capset", struct.pack("Ii", CAPABILITY_VERSION_3, 0), bytes(24))
    modes_and_times.guard(policy)
    machine = os.uname().machine
    seccomp.install(seccomp.system_call_filter(machine, guard_truncation=version < TRUNCATE_SINCE))
    return spawn(policy, command, first=lambda: restrict(policy, version))


def landlock_version() -> int:
    return call("Landlock", "syscall", CREATE_RULESET, None, 0, ASK_VERSION)


class Ruleset:
    """Denies `rights` everywhere but on the paths that are then allowed."""

    def __init__(self, rights: int, scopes: int, hidden: list[str], dotted: list[str]) -> None:
        self._rights = rights
        self._hidden = hidden
        self._dotted = dotted
        handled = struct.pack("QQQ", rights, 0, scopes)
        self._descriptor = call("Landlock", "syscall", CREATE_RULESET, handled, len(handled), 0)

    def allow_path(self, path: str, rights: int) -> None:
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # a rule on a link does nothing
        except (FileNotFoundError, PermissionError):
            return
        rule = struct.pack("=Qi", rights & self._rights, descriptor)
        call("Landlock", "syscall", ADD_RULE, self._descriptor, PATH_BENEATH, rule, 0)
        os.close(descriptor)

    def allow_reading(self, path: str, is_folder: bool) -> None:
        """Let a command read a file, or all of a folder but what is hidden in it.

        Landlock can only allow, so a folder with something to hide is opened entry by entry. An
        entry that arrives later is then unreadable, and so is a secret that is saved again.
        """
        if not (is_folder and any(is_within(each, path) for each in self._hidden)):
            return self.allow_path(path, READ_FILE | EXECUTE | (LIST_FOLDER if is_folder else 0))
        if self._rights & LIST_FOLDER:
            self.allow_path(path, LIST_FOLDER)
        for entry in os.scandir(path) if os.access(path, os.R_OK) else ():
            is_dotted_secret = path in self._dotted and is_secret(path, entry.name)
            if not (is_dotted_secret or entry.path in self._hidden):
                self.allow_reading(entry.path, entry.is_dir(follow_symlinks=False))

    def enforce(self) -> None:
        call("Landlock", "syscall", RESTRICT_SELF, self._descriptor, 0)


def restrict(policy: Policy, version: int) -> None:
    """Hold this process, and all that it starts, to the policy's paths."""
    all_rights = FIRST_VERSIONS_RIGHTS
    all_rights |= MOVE if version >= MOVE_SINCE else 0
    all_rights |= TRUNCATE if version >= TRUNCATE_SINCE else 0
    scopes = SCOPE_SIGNALS if version >= SCOPES_SINCE else 0
    rules = Ruleset(all_rights, scopes, [*policy.hide, "/dev"], policy.dotted)
    for path in (*policy.read, "/proc"):
        rules.allow_reading(path, os.path.isdir(path))
    for path in policy.write:
        rules.allow_path(path, all_rights)
    # With no listing, a command finds nobody else's files there.
    rules.allow_path(SHARED_MEMORY, MAKE_FILE | READ_FILE | WRITE_FILE | TRUNCATE | REMOVE_FILE)
    for path in DEVICES:
        rules.allow_path(path, READ_FILE | WRITE_FILE | TRUNCATE)
    rules.enforce()


def can_hide_only() -> bool:
    """Return whether `hide_only` works here. Landlock's first version would forbid every move."""
    try:
        return landlock_version() >= MOVE_SINCE
    except OSError:
        return False


def hide_only(dotted_secrets: list[str]) -> None:
    """Keep this process from reading those files, even if they are replaced, and limit no more."""
    folders = [os.path.dirname(path) for path in dotted_secrets]
    rules = Ruleset(READ_FILE | MOVE, 0, dotted_secrets, folders)
    rules.allow_reading("/", is_folder=True)
    rules.allow_path("/", MOVE)
    rules.enforce()
