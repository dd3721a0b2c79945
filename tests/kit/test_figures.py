"""Runs the tests in inside/, which need the Python of a command, with the kit's defaults."""

import shlex

from tests.support.offline import PROJECT

PYTEST = "python3 -m pytest -qs --noconftest -p no:cacheprovider --basetemp=tests"


def test_the_libraries_give_right_figures(shell):
    """Nothing may be on stderr, where the kit says that an upgrade has moved a name that it rests on."""
    files = sorted(map(str, PROJECT.glob("tests/kit/inside/[a-z]*.py")))
    done = shell.run(f"{PYTEST} {shlex.join(files)}", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert files and (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
