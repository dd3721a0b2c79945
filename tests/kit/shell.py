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

    def run(self, command, *, stdin="", with_kit=True, **variables):
        ours = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": self.root, "LANG": "C.UTF-8", "TMPDIR": self.temp}
        ours |= {"kit": KIT, "fonts": self.fonts, "PYTHONUNBUFFERED": "1"}
        before = '. "$kit/before_command.sh"\n' if with_kit else ""
        options = {"env": ours | variables, "cwd": self.workspace, "capture_output": True, "text": True}
        return subprocess.run(["/bin/bash", "-c", before + command], input=stdin, timeout=120, **options)

    def output(self, command, **options):
        """Of a command that must succeed with no complaint."""
        done = self.run(command, **options)
        assert (done.returncode, done.stderr.replace(SLOW_FONTS, "")) == (0, ""), done.stderr
        return done.stdout.strip()

    def python(self, code, **variables):
        """With -c, where DuckDB would show a progress bar."""
        return self.output('python3 -c "$(cat)"', stdin=code, **variables)
