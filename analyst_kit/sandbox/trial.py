"""Proves that a sandbox works here: that a command runs in it, and that its limits hold."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHER = Path(__file__).with_name("launch.py")
BACK_ENDS = {"bubblewrap": ("bubblewrap", "bubblewrap_in_a_container")}
PROBE = """
import _socket, sys
def must_fail(deed, attempt):
    try:
        attempt()
    except OSError:
        return
    sys.exit(f"a command could {deed}")
open("own/made", "w").write(open("input").read())
must_fail("write outside its folders", lambda: open("input", "a"))
must_fail("read a hidden file", lambda: open("hidden"))
must_fail("open a socket", lambda: _socket.socket().bind(("127.0.0.1", 0)))
"""


class Failed(Exception):
    """The sandbox does not work on this machine, for the reason given."""


def working_back_end(sandbox: str, policy: bytes) -> str:
    """Return the first of the sandbox's back ends that passes the trial, or raise `Failed`."""
    for back_end in BACK_ENDS.get(sandbox, [sandbox]):
        try:
            with tempfile.TemporaryDirectory() as folder:
                fault = fault_of(back_end, policy, Path(folder).resolve())
        except OSError as error:
            raise Failed(f"TMPDIR cannot be used: {error}") from None
        if fault is None:
            return back_end
    raise Failed(fault)


def fault_of(back_end: str, policy: bytes, folder: Path) -> str | None:
    """Run the probe in an empty folder, and return what went wrong, or None if nothing did."""
    (folder / "own").mkdir()
    (folder / "input").write_text("input")
    (folder / "hidden").write_text("hidden")
    entries = f"read={folder}\0write={folder}/own\0hide={folder}/hidden\0"
    (folder / "policy").write_bytes(policy + os.fsencode(entries))
    python = [sys.executable, "-IS"]
    # The brief prescribes here-documents. BASH_COMPAT puts this one in a file, like a long one.
    line = f"export TMPDIR=own BASH_COMPAT=50; {shlex.join(python)} - <<'END'{PROBE}END"
    launch = [*python, str(LAUNCHER), back_end, "policy", line]
    done = subprocess.run(launch, cwd=folder, input=b"", capture_output=True, check=False)
    if done.returncode == 0 and (folder / "own/made").exists():
        return None
    said = os.fsdecode(done.stderr).rpartition("could not be confined: ")[2]
    return " ".join(said.split()) or "the command did not run"
