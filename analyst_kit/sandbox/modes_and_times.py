"""Landlock does not cover a file's mode or times, and to refuse them all would break `cp -p`.

So the kernel passes each such call to a thread of the keeper, which makes the change itself if the
command may write there. It checks and changes one descriptor, so nothing can be swapped in between.
"""

import ctypes
import errno
import os
import struct
from _thread import allocate_lock, start_new_thread

from . import seccomp
from .libc import call
from .policy import Policy

RECEIVE = 0xC0502100
SEND = 0xC0182101
NOTICE = struct.Struct("QI4xi12x6Q")  # its id, the caller's pid, the call's number and arguments
ANSWER = struct.Struct("Qqi4x")  # its id, the result and the error
AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
LONGEST_PATH = 4096
TWO_TIMES = 32  # bytes


def guard(policy: Policy) -> None:
    """Have a new thread vet each change of a mode or a time by this thread and its children.

    The new thread is started before the filter is installed, so it is free to make the changes.
    """
    machine = os.uname().machine
    listeners: list[int] = []
    is_listening = allocate_lock()

    def serve_once_listening() -> None:
        is_listening.acquire()
        serve(listeners[0], policy)

    is_listening.acquire()
    start_new_thread(serve_once_listening, ())
    try:
        steps = seccomp.modes_and_times_filter(machine, seccomp.ASK_THE_LISTENER)
        listeners.append(seccomp.install(steps, seccomp.WITH_A_LISTENER))
        is_listening.release()
    except OSError:  # a container's runtime may hold the only listener that is allowed
        seccomp.install(seccomp.modes_and_times_filter(machine, seccomp.PRETEND))


def serve(listener: int, policy: Policy) -> None:
    """Answer each system call that the seccomp listener reports, for ever."""
    names = {number: name for name, number in seccomp.numbers_on(os.uname().machine).items()}
    while True:
        notice = ctypes.create_string_buffer(NOTICE.size)
        try:
            call("seccomp", "ioctl", listener, RECEIVE, notice)
            notice_id, pid, number, *arguments = NOTICE.unpack(notice.raw)
            error = error_of_change(policy, pid, names[number], arguments)
            call("seccomp", "ioctl", listener, SEND, ANSWER.pack(notice_id, 0, -error))
        except OSError:  # the caller was killed meanwhile
            continue


def error_of_change(policy: Policy, pid: int, name: str, arguments: list[int]) -> int:
    """Make a process's chmod or utimensat if the policy allows it. Return its errno, or 0."""
    folder, address, value, flags = as_one_form(name, arguments)
    try:
        target = open_target(pid, ctypes.c_int(folder).value, address, flags)
        try:
            path = f"/proc/self/fd/{target}"
            if not policy.allows_writing(os.readlink(path)):
                return errno.EACCES
            if name == "utimensat":
                times = memory_of(pid, value, TWO_TIMES).ljust(TWO_TIMES) if value else None
                call(name, name, AT_FDCWD, path.encode(), times, 0)
            else:
                # On a folder, the set-group-id bit only gives new files their group.
                os.chmod(path, value & (0o3777 if os.path.isdir(path) else 0o1777))
        finally:
            os.close(target)
    except OSError as error:
        return error.errno or errno.EACCES
    except OverflowError:
        return errno.EFAULT
    return 0


def as_one_form(name: str, arguments: list[int]) -> tuple[int, int, int, int]:
    """Return the arguments of any chmod or utimensat in the order of `utimensat`.

    They are a descriptor, the address of a path below it or 0, the mode or the times' address, and
    flags.
    """
    first, second, third, fourth, *_ = arguments
    if name == "chmod":
        return AT_FDCWD, first, second, 0
    if name == "fchmod":
        return first, 0, second, 0
    return first, second, third, 0 if name == "fchmodat" else fourth


def open_target(pid: int, folder: int, address: int, flags: int) -> int:
    """Open the file that another process's descriptor and path name, as that process sees it."""
    start = f"/proc/{pid}/cwd" if folder == AT_FDCWD else f"/proc/{pid}/fd/{folder}"
    path = os.fsdecode(memory_of(pid, address, LONGEST_PATH).partition(b"\0")[0]) if address else ""
    if not path:
        return os.open(start, os.O_PATH)
    if path.startswith("/proc/self/"):  # libc names a descriptor so
        path = path.replace("self", str(pid), 1)
    following = os.O_NOFOLLOW if flags & AT_SYMLINK_NOFOLLOW else 0
    return os.open(os.path.join(start, path), os.O_PATH | following)


def memory_of(pid: int, address: int, most: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), most, address)
