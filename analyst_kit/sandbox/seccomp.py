"""Filters of system calls: the network, other processes, and what Landlock does not cover."""

import ctypes
import errno
import os
import struct

from .libc import call, prctl

PR_SET_NO_NEW_PRIVS = 38
SET_MODE_FILTER = 1
WITH_A_LISTENER = 1 << 3
# Each processor's name to the kernel, and its numbers for the system calls that are filtered.
PROCESSORS = {
    "x86_64": (0xC000003E, {
        "socket": 41, "socketpair": 53, "add_key": 248, "request_key": 249, "keyctl": 250,
        "prlimit64": 302, "truncate": 76, "open": 2, "openat": 257, "creat": 85,
        "mknod": 133, "mknodat": 259, "ioctl": 16, "mount": 165,
        "setpriority": 141, "ioprio_set": 251, "sched_setparam": 142, "sched_setscheduler": 144,
        "sched_setaffinity": 203, "sched_setattr": 314, "seccomp": 317,
        "chmod": 90, "fchmod": 91, "fchmodat": 268, "utimensat": 280,
        "utime": 132, "utimes": 235, "futimesat": 261,
        "chown": 92, "fchown": 93, "lchown": 94, "fchownat": 260,
        "setxattr": 188, "lsetxattr": 189, "fsetxattr": 190,
        "removexattr": 197, "lremovexattr": 198, "fremovexattr": 199,
    }),
    "aarch64": (0xC00000B7, {
        "socket": 198, "socketpair": 199, "add_key": 217, "request_key": 218, "keyctl": 219,
        "prlimit64": 261, "truncate": 45, "openat": 56, "mknodat": 33, "ioctl": 29, "mount": 40,
        "setpriority": 140, "ioprio_set": 30, "sched_setparam": 118, "sched_setscheduler": 119,
        "sched_setaffinity": 122, "sched_setattr": 274, "seccomp": 277,
        "fchmod": 52, "fchmodat": 53, "utimensat": 88, "fchown": 55, "fchownat": 54,
        "setxattr": 5, "lsetxattr": 6, "fsetxattr": 7,
        "removexattr": 14, "lremovexattr": 15, "fremovexattr": 16,
    }),
}  # fmt: skip
ON_EVERY_PROCESSOR = {
    "io_uring_setup": 425, "openat2": 437, "fchmodat2": 452, "setxattrat": 463,
    "removexattrat": 466, "file_setattr": 469, "move_mount": 429,
}  # fmt: skip
TAKE_A_PID = (
    "prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler",
)  # fmt: skip
TAKE_A_KIND_AND_AN_ID = {"setpriority": 0, "ioprio_set": 1}  # with the kind that is one process
# The place of the mode among each call's arguments. An `open` has its flags just before.
CHANGE_A_MODE = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2}
CREATE_A_FILE = {"creat": 1, "mknod": 1, "mknodat": 2}
OPEN_A_FILE = {"open": 2, "openat": 3}
CREATING_FLAGS = 0o20000100  # O_CREAT and O_TMPFILE's own bit, without which the mode is unused
# These change a file through a descriptor that is open only for reading, as `chattr` does.
ATTRIBUTE_IOCTLS = {
    "FS_IOC_SETFLAGS": 0x40086602, "FS_IOC_FSSETXATTR": 0x401C5820, "FS_IOC_SETVERSION": 0x40087602,
    "EXT4_IOC_SETVERSION": 0x40086604, "FS_IOC_ENABLE_VERITY": 0x40806685,
    "FS_IOC_SET_ENCRYPTION_POLICY": 0x800C6613,
}  # fmt: skip
SET_USER_ID = 0o4000
SET_GROUP_ID = 0o2000
FIRST_X32_CALL = 0x40000000
AF_UNIX = 1
SOCK_STREAM = 1
SOCKET_TYPE_BITS = 0xF
# Where a filter finds each thing about a call.
NUMBER = 0
PROCESSOR = 4
ARGUMENTS = (16, 24, 32, 40)


def step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """Encode one instruction of a classic BPF program."""
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)


def load(place: int) -> list[bytes]:
    return [step(0x20, place)]


def mask(bits: int) -> list[bytes]:
    return [step(0x54, bits)]


def if_equal(value: int, then: list[bytes]) -> list[bytes]:
    return [step(0x15, value, skip_if_false=len(then)), *then]


def unless_equal(value: int, then: list[bytes]) -> list[bytes]:
    return [step(0x15, value, skip_if_true=len(then)), *then]


def if_any_of(bits: int, then: list[bytes]) -> list[bytes]:
    return [step(0x45, bits, skip_if_false=len(then)), *then]


def if_at_least(value: int, then: list[bytes]) -> list[bytes]:
    return [step(0x35, value, skip_if_false=len(then)), *then]


ALLOW = [step(0x06, 0x7FFF0000)]
REFUSE = [step(0x06, 0x00050000 | errno.EACCES)]
SAY_MISSING = [step(0x06, 0x00050000 | errno.ENOSYS)]  # so that a library falls back
SAY_UNSUPPORTED = [step(0x06, 0x00050000 | errno.EOPNOTSUPP)]  # as a file system may
PRETEND = [step(0x06, 0x00050000)]  # it succeeds, and does nothing
ASK_THE_LISTENER = [step(0x06, 0x7FC00000)]


def numbers_on(machine: str) -> dict[str, int]:
    if machine not in PROCESSORS:
        raise OSError(f"there is no seccomp filter for {machine}")
    return PROCESSORS[machine][1] | ON_EVERY_PROCESSOR


def for_each(names: list[str], numbers: dict[str, int], then: list[bytes]) -> list[bytes]:
    """Return steps that run `then` for each of the named system calls that this processor has."""
    return [each for name in names if name in numbers for each in if_equal(numbers[name], then)]


def system_call_filter(machine: str, *, guard_truncation: bool = False) -> list[bytes]:
    """Return the filter for every command: no sockets, no keyring, no hold on other processes."""
    numbers = numbers_on(machine)
    # Another ABI of the same processor has other numbers, which would slip past.
    steps = load(PROCESSOR) + unless_equal(PROCESSORS[machine][0], SAY_MISSING)
    steps += load(NUMBER) + if_at_least(FIRST_X32_CALL, SAY_MISSING)

    steps += if_equal(numbers["socket"], REFUSE)
    steps += if_equal(numbers["io_uring_setup"], SAY_MISSING)  # it can make sockets too
    # multiprocessing needs a stream pair. A datagram pair could send to any socket of the machine.
    only_streams = load(ARGUMENTS[0]) + unless_equal(AF_UNIX, REFUSE)
    only_streams += load(ARGUMENTS[1]) + mask(SOCKET_TYPE_BITS) + unless_equal(SOCK_STREAM, REFUSE)
    steps += if_equal(numbers["socketpair"], only_streams + ALLOW)

    # The user's keyring can hold credentials.
    steps += for_each(["add_key", "request_key", "keyctl"], numbers, REFUSE)
    # As root, `tar` and `cp -p` fail if they cannot give a file away.
    steps += for_each([name for name in numbers if "chown" in name], numbers, PRETEND)
    steps += other_processes_filter(numbers)
    # In a user namespace of its own, a command could give a device a path in its own folder.
    steps += for_each(["mount", "move_mount"], numbers, REFUSE)
    steps += if_equal(numbers["openat2"], SAY_MISSING)  # a filter cannot see its flags or mode
    steps += set_id_filter(numbers)

    if guard_truncation:
        steps += truncation_filter(numbers)
    return steps + ALLOW


def other_processes_filter(numbers: dict[str, int]) -> list[bytes]:
    """Return steps that keep a command from changing another process's limits or priority.

    The server runs as the same user. A filter cannot tell whose a pid is, so it allows only 0,
    which means the caller.
    """
    steps = []
    for name in TAKE_A_PID:
        steps += if_equal(numbers[name], load(ARGUMENTS[0]) + unless_equal(0, REFUSE) + ALLOW)
    for name, one_process in TAKE_A_KIND_AND_AN_ID.items():
        only_itself = load(ARGUMENTS[0]) + unless_equal(one_process, REFUSE)
        only_itself += load(ARGUMENTS[1]) + unless_equal(0, REFUSE)
        steps += if_equal(numbers[name], only_itself + ALLOW)
    return steps


def set_id_filter(numbers: dict[str, int]) -> list[bytes]:
    """Return steps that refuse to make a file which would run with the server's identity.

    chmod may still ask for the set-group-id bit, which a shared folder and its copies need.
    """
    either_bit = SET_USER_ID | SET_GROUP_ID
    checks = {name: refuse_bits(place, SET_USER_ID) for name, place in CHANGE_A_MODE.items()}
    checks |= {name: refuse_bits(place, either_bit) for name, place in CREATE_A_FILE.items()}
    for name, place in OPEN_A_FILE.items():
        flags = load(ARGUMENTS[place - 1])
        checks[name] = flags + if_any_of(CREATING_FLAGS, refuse_bits(place, either_bit))
    steps = []
    for name, check in checks.items():
        steps += for_each([name], numbers, check + load(NUMBER))  # later steps compare the number
    return steps


def refuse_bits(place: int, bits: int) -> list[bytes]:
    return load(ARGUMENTS[place]) + if_any_of(bits, REFUSE)


def truncation_filter(numbers: dict[str, int]) -> list[bytes]:
    """Return steps that refuse to empty a file without opening it for writing.

    Landlock allows that before Linux 6.2.
    """
    steps = if_equal(numbers["truncate"], REFUSE)
    for name, flags in (("open", ARGUMENTS[1]), ("openat", ARGUMENTS[2])):
        if name in numbers:
            only_to_write = load(flags) + mask(os.O_TRUNC | os.O_ACCMODE)
            only_to_write += if_equal(os.O_TRUNC | os.O_RDONLY, REFUSE)
            only_to_write += if_equal(os.O_TRUNC | os.O_ACCMODE, REFUSE)  # neither read nor write
            steps += if_equal(numbers[name], only_to_write + ALLOW)
    return steps


def modes_and_times_filter(machine: str, verdict: list[bytes]) -> list[bytes]:
    """Return a filter that gives `verdict` for chmod and utimensat, and refuses their like."""
    numbers = numbers_on(machine)
    steps = load(PROCESSOR) + unless_equal(PROCESSORS[machine][0], SAY_MISSING) + load(NUMBER)
    steps += for_each(["chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat"], numbers, verdict)
    steps += for_each(["utime", "utimes", "futimesat", "file_setattr"], numbers, SAY_MISSING)
    steps += if_equal(numbers["ioctl"], attribute_ioctls_filter())
    # An attribute can hold a mode too. `sed -i` and `cp -p` then fall back on chmod.
    steps += for_each([name for name in numbers if "xattr" in name], numbers, SAY_UNSUPPORTED)
    return steps + ALLOW


def attribute_ioctls_filter() -> list[bytes]:
    steps = load(ARGUMENTS[1])
    for request in ATTRIBUTE_IOCTLS.values():
        steps += if_equal(request, SAY_UNSUPPORTED)
    return steps + ALLOW


def install(steps: list[bytes], flags: int = 0) -> int:
    """Install a filter for this thread and all that it starts.

    Return the listener's descriptor, if `flags` asks for one.
    """
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    number = numbers_on(os.uname().machine)["seccomp"]
    return call("seccomp", "syscall", number, SET_MODE_FILTER, flags, program)
