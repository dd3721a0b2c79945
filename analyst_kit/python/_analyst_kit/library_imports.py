"""Makes a data library's import quicker, and sets its defaults as that import ends."""

from __future__ import annotations

import gc
import sys
from _frozen_importlib_external import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

LARGE = {
    "duckdb", "matplotlib", "numpy", "openpyxl", "pandas", "pyarrow", "pypdf", "scipy", "seaborn",
    "statsmodels",
}  # fmt: skip
# The modules here whose `apply` is called with each library.
DEFAULTS = {
    "duckdb": ["duckdb_settings", "duckdb_tables", "duckdb_rows", "duckdb_calls"],
    "numpy": ["numpy_digits"],
    "openpyxl": ["openpyxl_formulas"],
    "pandas": [
        "pandas_tables",
        "pandas_writer",
        "pandas_digits",
        "pandas_separators",
        "pandas_ids",
    ],
    "pandas.io.formats.style_render": ["styler_digits"],
    "python_calamine": ["calamine_formulas"],
    "sqlite3": ["sqlite_inputs"],
    "tabulate": ["tabulate_digits"],
}


def install() -> None:
    sys.meta_path.insert(0, Finder())
    for name in DEFAULTS.keys() & sys.modules.keys():  # a .pth file came first
        apply_defaults(sys.modules[name])


class Finder:
    """Finds what the finders after it would, and has `execute` run it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        would_collect = gc.isenabled() and name.partition(".")[0] in LARGE
        if not (would_collect or name in DEFAULTS):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and type(spec.loader) is SourceFileLoader:
            vars(spec.loader)["exec_module"] = execute
        return spec


def execute(module: ModuleType) -> None:
    """An import makes next to no garbage, so looking for some is time lost."""
    was_collecting = gc.isenabled()
    if was_collecting:
        gc.collect(1)  # the script's objects age first, so that they are finalized in their order
    gc.disable()
    try:
        SourceFileLoader.exec_module(vars(module)["__loader__"], module)
    finally:
        if was_collecting:
            count_all_objects_as_old()
            gc.enable()
    apply_defaults(module)


def count_all_objects_as_old() -> None:
    """The collector would otherwise examine each of them twice on its way there."""
    if gc.get_freeze_count() == 0:  # what a script has frozen stays so
        gc.freeze()
        gc.unfreeze()


def apply_defaults(library: ModuleType) -> None:
    if not library.__package__:  # a script of the same name
        return
    for part in DEFAULTS.get(library.__name__, []):
        try:
            __import__(f"{__package__}.{part}", fromlist=["apply"]).apply(library)
        except Exception as error:  # another version of the library must still be usable
            print(f"The analyst's {part} were not applied: {error!r}", file=sys.stderr)
