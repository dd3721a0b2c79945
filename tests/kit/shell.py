"""A command's shell with no engine round it."""

import subprocess

from tests.support.offline import BIN, PROJECT

KIT = PROJECT / "analyst_kit"
# Said after five seconds, so it tells of a busy machine and not of a fault.
SLOW_FONTS = "Matplotlib is building the font cache; this may take a moment.\n"


class Shell:
    def __init__(self, root):
        self.root, self.workspace, self.temp, self.fonts = root, root / "work", root / "it's temp", root / "fonts"
        self.workspace.mkdir(parents=True)
        self.temp.mkdir()

    def invocation(self, command, *, with_kit=True, **variables):
        """Return the arguments with which `subprocess` starts the command."""
        ours = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": self.root, "LANG": "C.UTF-8", "TMPDIR": self.temp}
        ours |= {"kit": KIT, "fonts": self.fonts, "PYTHONUNBUFFERED": "1"}
        before = '. "$kit/before_command.sh"\n' if with_kit else ""
        arguments = ["/bin/bash", "-c", before + command]
        return {"args": arguments, "env": ours | variables, "cwd": self.workspace, "text": True}

    def run(self, command, *, stdin="", seconds=120, **options):
        invocation = self.invocation(command, **options)
        return subprocess.run(**invocation, input=stdin, capture_output=True, timeout=seconds)

    def output(self, command, **options):
        """Return the output of a command, which must succeed with nothing on stderr."""
        done = self.run(command, **options)
        assert (done.returncode, done.stderr.replace(SLOW_FONTS, "")) == (0, ""), done.stderr
        return done.stdout.strip()

    def python(self, code, **variables):
        """Run Python code and return its output. It uses -c, under which DuckDB would show a progress bar."""
        return self.output('python3 -c "$(cat)"', stdin=code, **variables)
