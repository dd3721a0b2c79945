"""Runs the tests in inside/, which need the Python of a command, with the kit's defaults."""

import shlex

import pytest

from tests.support.offline import PROJECT

PYTEST = "python3 -m pytest -qs --noconftest -p no:cacheprovider --basetemp=tests"


@pytest.mark.parametrize("library", ["duckdb", "pandas"])
def test_a_library_gives_right_figures(shell, library):
    """Nothing may be on stderr, where the kit says that an upgrade has moved a name that it rests on."""
    files = sorted(map(str, PROJECT.glob(f"tests/kit/inside/{library}_*.py")))
    done = shell.run(f"{PYTEST} {shlex.join(files)}", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert files and (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
