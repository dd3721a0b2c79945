"""`make installs`: a wheel and an install from git each serve a confined turn, with the kit. It downloads packages."""

import subprocess
import sys

from tests.demo.answers import MARCH
from tests.support.lab import open_lab
from tests.support.offline import PROJECT
from tests.support.offline_model import bash, script

CONSTRAINTS = PROJECT / "constraints.txt"


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def main():
    with open_lab() as lab:
        pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", lab.root, PROJECT)
        for name, source in {"wheel": next(lab.root.glob("*.whl")), "git": f"git+{PROJECT.as_uri()}"}.items():
            subprocess.run([sys.executable, "-m", "venv", lab.root / name], check=True)
            pip(lab.root / name / "bin/python", "install", "--constraint", CONSTRAINTS, "duckdb", source)
            command = [lab.root / name / "bin/analyst-stream", "--workspace", lab.workspace]
            bare = {"PYTHONPATH": None, "ANALYST_WORKSPACE": None, "PATH": "/usr/bin:/bin"}
            server = lab.start(command=command, ANALYST_SANDBOX="landlock", **bare)  # which needs the launcher
            reply = server.chat(MARCH).ending["reply"]
            assert "took the most in March" in reply, reply
            tries = ["describe sales.csv", "python3 -c 'import sys; print(*sys.modules)'", "echo $SHELL"]
            described, imported, shell = server.chat(script(*map(bash, tries))).results
            assert "revenue" in described and "_analyst_kit" in imported, (described, imported)
            assert shell.startswith(str(lab.root / name)), shell
            print(f"{name}: {reply}")


if __name__ == "__main__":
    main()
