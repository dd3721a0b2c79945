"""python -IS trial.py WALL <POLICY

Proves that a wall stands on this machine. It prints the back end to use, or fails with the reason.
"""

import compileall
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


def main(wall: str) -> None:
    # Behind the wall the kit is read-only, so each Python would compile it again.
    compileall.compile_dir(LAUNCHER.parents[1], quiet=2)
    policy = sys.stdin.buffer.read()
    for back_end in BACK_ENDS.get(wall, [wall]):
        with tempfile.TemporaryDirectory() as folder:
            fault = fault_of(back_end, policy, Path(folder).resolve())
        if fault is None:
            return print(back_end)
    sys.exit(fault)


def fault_of(back_end: str, policy: bytes, folder: Path) -> str | None:
    (folder / "own").mkdir()
    (folder / "input").write_text("input")
    (folder / "hidden").write_text("hidden")
    entries = f"read={folder}\0write={folder}/own\0hide={folder}/hidden\0"
    (folder / "policy").write_bytes(policy + os.fsencode(entries))
    python = [sys.executable, "-IS"]
    launch = [*python, str(LAUNCHER), back_end, "policy", shlex.join([*python, "-c", PROBE])]
    done = subprocess.run(launch, cwd=folder, capture_output=True, check=False)
    if done.returncode == 0 and (folder / "own/made").exists():
        return None
    said = os.fsdecode(done.stderr).rpartition("could not be confined: ")[2].strip()
    return said or "the command did not run"


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except OSError as error:
        sys.exit(f"TMPDIR cannot be used: {error}")
