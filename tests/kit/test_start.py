"""What a command and its Python start with."""

import shutil

import pytest

from tests.kit.shell import KIT
from tests.support.lab import put

CHART = "import matplotlib.pyplot as plt; plt.title('a'); plt.savefig('a.png'); print('saved')"


@pytest.mark.parametrize(("given", "kept"), [({}, ""), ({"PYTHONPATH": ""}, ""), ({"PYTHONPATH": "/a:/b"}, ":/a:/b")])
def test_the_search_paths_gain_the_kit_and_no_empty_entry(shell, given, kept):
    said = shell.output('echo "$PATH $PYTHONPATH"', PATH="/bin", **given)
    assert said == f"{KIT}/bin:/bin {KIT}/python{kept}"


def test_a_script_finds_nothing_imported_for_it_and_its_usual_path(shell):
    code = "import sys; print(*sys.path); print(*sys.modules)"
    (path, modules), (usual_path, usual) = (shell.python(code, with_kit=kit).splitlines() for kit in (True, False))
    kits_own = ("_analyst_kit", "analyst_database")
    added = {name for name in {*modules.split()} - {*usual.split()} if not name.startswith(kits_own)}
    assert path == usual_path and added <= {"__future__", "atexit", "gc"}


def test_the_operators_sitecustomize_runs_and_has_the_last_word(shell):
    put(shell.root / "lib/sitecustomize.py", "import pandas; pandas.options.display.max_rows = 7; NAME = 'theirs'")
    code = "import pandas, sitecustomize as s; d = pandas.options.display; print(s.NAME, d.max_rows, d.max_colwidth)"
    assert shell.python(code, PYTHONPATH=shell.root / "lib") == "theirs 7 1000"


def test_a_fault_in_the_operators_sitecustomize_is_reported(shell):
    put(shell.root / "lib/sitecustomize.py", "import missing_part")
    assert "missing_part" in shell.run("python3 -c pass", PYTHONPATH=shell.root / "lib").stderr


def test_a_workspaces_modules_may_have_any_name(shell):
    names = ["duckdb", "pandas", "quick_exit", "library_imports", "json", "fcntl"]
    for name in names:
        put(shell.workspace / f"{name}.py", f"print('{name}')")
    taken = shell.python("import sys; print(*sys.modules, *sys.builtin_module_names)", with_kit=False).split()
    assert shell.python(f"import {', '.join(names)}").split() == [name for name in names if name not in taken]


def test_a_library_that_cannot_be_tuned_is_still_imported(shell):
    put(shell.workspace / "pandas/__init__.py", "")
    done = shell.run("python3 -c 'import pandas'")
    assert done.returncode == 0 and "pandas.tables were not applied" in done.stderr


def test_looking_for_a_library_does_not_lose_its_defaults(shell):
    code = """import importlib.util
importlib.util.find_spec("duckdb")
import duckdb
print("shown" in str(duckdb.sql("from range(50)")))"""
    assert shell.python(code) == "False"


def test_an_import_leaves_the_collector_as_the_script_had_it(shell):
    put(shell.workspace / "scipy.py", "import gc; print(gc.isenabled()); 1 / 0")
    put(shell.workspace / "seaborn.py", "")
    code = """import gc
try: import scipy
except ZeroDivisionError: print(gc.isenabled(), gc.get_freeze_count())
gc.freeze()
import seaborn
gc.disable()
import duckdb
print(gc.isenabled(), gc.get_freeze_count() > 0)"""
    assert shell.python(code) == "False\nTrue 0\nFalse True"


@pytest.mark.extended
def test_a_font_list_that_goes_while_it_is_copied_leaves_no_noise_and_breaks_no_chart(shell):
    shell.python("import matplotlib.font_manager")
    (font_list,) = shutil.move(shell.temp / "matplotlib", shell.fonts).iterdir()
    font_list.write_text(font_list.read_text()[:500])
    put(shell.root / "bin/cp", '#!/bin/sh\n/bin/cp "$@"; rm -r "$HOME/fonts"; exec /bin/cp "$@"')
    (shell.root / "bin/cp").chmod(0o755)
    assert shell.output('ls "$MPLCONFIGDIR"', PATH=f"{shell.root}/bin:/bin") == font_list.name
    assert shell.python(CHART) == "saved"
