"""A fork server for services and offline models. It imports them once, since imports are most of their start-up."""

import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.offline import PROJECT

NEW_USERS_AND_MOUNTS = 0x10020000  # CLONE_NEWUSER | CLONE_NEWNS


class Forked:
    """The part of `Popen`'s interface that the lab needs, for a process whose parent is the fork server."""

    def __init__(self, pid):
        self.pid = pid
        self._process = psutil.Process(pid)

    def poll(self):
        return None if self._process.is_running() else "gone"

    def wait(self, timeout=None):
        try:
            self._process.wait(timeout)
        except psutil.TimeoutExpired:
            raise subprocess.TimeoutExpired("the service", timeout) from None

    def send_signal(self, number):
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def forkserver():
    """Start the fork server in a clean environment, and yield a function that forks one service or model from it.

    That function returns the process. With `to_its_end`, it waits for the process and returns the exit status.
    """
    command = [sys.executable, "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    one_at_a_time = threading.Lock()
    with subprocess.Popen(command, env={"LANG": "C.UTF-8"}, cwd=PROJECT, text=True, **pipes) as parent:

        def fork(to_its_end=False, **order):
            with one_at_a_time:
                print(json.dumps([to_its_end, order], default=str), file=parent.stdin, flush=True)
                answer = int(parent.stdout.readline())
            return answer if to_its_end else Forked(answer)

        yield fork


def reap(*_):
    """Collect the children that have exited. With SIGCHLD merely ignored, `time` would not count their CPU."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def wait_for_an_order():
    """Fork a child for each order on standard input. The child returns its order; the parent never returns."""
    signal.signal(signal.SIGCHLD, reap)
    for line in sys.stdin:
        to_its_end, order = json.loads(line)
        pid = os.fork()
        if pid == 0:
            if to_its_end:
                report_a_childs_status()
            return order
        if not to_its_end:
            print(pid, flush=True)
    sys.exit()


def report_a_childs_status():
    """Fork again, return in the new child, and print its exit status from this process.

    The fork server cannot report that status, because `reap` discards it.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        os._exit(0)
    signal.alarm(60)  # ends a service that keeps running when it should have refused to start


def mount_privately(mount):
    """Enter new user and mount namespaces, and run the `mount` command in them.

    `unshare --map-root-user --mount` does the same, but would have to start a new interpreter.
    """
    identity = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
    if ctypes.CDLL(None, use_errno=True).unshare(NEW_USERS_AND_MOUNTS):
        raise OSError(ctypes.get_errno(), "unshare failed")
    for name, text in identity.items():
        Path("/proc/self", name).write_text(text)
    subprocess.run(["sh", "-c", f"mount --make-rprivate / && {mount}"], check=True)


def become(env, cwd, log_path, arguments, mount=None):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(cwd)
    os.environ.update(env)
    sys.argv[1:] = arguments
    if mount:
        mount_privately(mount)


if __name__ == "__main__":
    gc.disable()  # the imports make little garbage, and looking for it is a third of their time
    import uvicorn.protocols.http.auto  # noqa: F401

    from tests.support import faults
    from tests.support.offline_model import Model

    gc.freeze()
    gc.enable()
    order = wait_for_an_order()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if "model_port" in order:
        Model(order["model_port"]).serve_forever()
    else:
        patch = order.pop("patch")
        become(**order)
        faults.serve(patch)
