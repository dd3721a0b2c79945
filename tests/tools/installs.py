"""`make installs`: a wheel and an install from git each have the whole kit, and work in each sandbox.

It downloads packages. The install from git is of the last commit.
"""

import os
import shutil
import subprocess
import sys

from tests.demo.answers import MARCH
from tests.support.lab import open_lab
from tests.support.offline import PROJECT
from tests.support.offline_model import bash, script

CONSTRAINTS = PROJECT / "constraints.txt"
SANDBOXES = (
    ["landlock", *(["bubblewrap"] if shutil.which("bwrap") else [])] if sys.platform == "linux" else ["seatbelt"]
)
SAVE = """python3 -c 'import duckdb; duckdb.sql("from stores.csv").to_csv("$OUT/copy.csv")'"""


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def check_the_kit(venv):
    [packages] = venv.glob("lib/python*/site-packages")
    for name in subprocess.check_output(["git", "ls-files", "analyst_kit"], cwd=PROJECT, text=True).splitlines():
        assert (packages / name).is_file(), f"{name} is not installed"
        assert os.access(packages / name, os.X_OK) == os.access(PROJECT / name, os.X_OK), f"{name} has another mode"


def check_the_work(lab, venv, sandbox):
    """Check that the installed service does an analyst's work, and return the name of the sandbox that it used.

    If `sandbox` is None, every setting has its default.
    """
    command = [venv / "bin/analyst-stream", "--workspace", lab.workspace]
    bare = {"PYTHONPATH": None, "ANALYST_WORKSPACE": None, "PATH": "/usr/bin:/bin"}
    server = lab.start(command=command, ANALYST_SANDBOX=sandbox, **bare)
    stood = server.health()["confinement"]
    assert stood in ([sandbox] if sandbox else SANDBOXES), stood

    reply = server.chat(MARCH).ending["reply"]
    assert "took the most in March" in reply, reply
    assert "store_id" in str(lab.last_model_request()["messages"][0]), "the model got no catalogue"

    tries = ["describe sales.csv", "python3 -c 'import sys; print(*sys.modules)'", "echo $SHELL"]
    described, imported, shell = server.chat(script(*map(bash, tries))).results
    assert "revenue" in described and "_analyst_kit" in imported, (described, imported)
    assert shell.startswith(str(venv)), shell

    story = server.chat(script(bash(SAVE), bash("echo lost >sales.csv")))
    assert story.ending["files"] == [f"out/{story.session_id}/copy.csv"], story.results
    assert (lab.workspace / "sales.csv").read_bytes() == (PROJECT / "workspace/sales.csv").read_bytes()
    server.stop()
    return stood


def main():
    with open_lab() as lab:
        pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", lab.root, PROJECT)
        for name, source in {"wheel": next(lab.root.glob("*.whl")), "git": f"git+{PROJECT.as_uri()}"}.items():
            venv = lab.root / name
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            pip(venv / "bin/python", "install", "--constraint", CONSTRAINTS, "duckdb", source)
            check_the_kit(venv)
            for sandbox in (None, *SANDBOXES):
                stood = check_the_work(lab, venv, sandbox)
                print(f"{name}: works behind {stood}{'' if sandbox else ', by default'}", flush=True)


if __name__ == "__main__":
    main()
