"""Lets a sandboxed command's subprocesses inherit its channel to the database helper.

`subprocess` and `multiprocessing` close all other descriptors in a child, and a child in the
sandbox cannot connect for itself. Both call `fork_exec`, and neither has a public hook.

This runs as any Python starts, so it imports only what is built in.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DESCRIPTOR_VARIABLE = "ANALYST_DATABASE_DESCRIPTOR"


def install() -> None:
    if DESCRIPTOR_VARIABLE not in os.environ:
        return
    import _posixsubprocess

    channel = int(os.environ[DESCRIPTOR_VARIABLE])
    original = identity_of(channel)
    native_fork_exec: Any = _posixsubprocess.fork_exec

    def fork_exec(command: Any, paths: Any, close: bool, kept: tuple[int, ...], *rest: Any) -> Any:
        # The script may have closed the channel, and opened something else under its number.
        if original and identity_of(channel) == original:
            kept = tuple(sorted({*kept, channel}))
        return native_fork_exec(command, paths, close, kept, *rest)

    vars(_posixsubprocess)["fork_exec"] = fork_exec
    if "subprocess" in sys.modules:  # a .pth file came first
        vars(sys.modules["subprocess"])["_fork_exec"] = fork_exec


def identity_of(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino
