"""An import hook that applies the kit's defaults to a library as soon as it is imported."""

from __future__ import annotations

import sys
from _frozen_importlib_external import SourceFileLoader

from . import quick_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# For each library, the modules of this package whose `apply` is called with it, in order.
DEFAULTS = {
    "duckdb": [
        "duckdb.connections",
        "duckdb.native_functions",
        "duckdb.tables",
        "duckdb.ids",
        "duckdb.rows",
        "duckdb.calls",
    ],
    "numpy": ["numpy.digits"],
    "openpyxl": ["excel.openpyxl"],
    "pandas": [
        "pandas.tables",
        "pandas.writer",
        "pandas.digits",
        "pandas.separators",
        "pandas.ids",
        "pandas.reads",
    ],
    "pandas.io.formats.style_render": ["pandas.styler"],
    "pyarrow.pandas_compat": ["pyarrow.ids"],
    "python_calamine": ["excel.calamine"],
    "sqlite3": ["sqlite.inputs"],
    "tabulate": ["tabulate.digits"],
    "xlsxwriter": ["excel.xlsxwriter"],
}


def install() -> None:
    """Add the import hook, and apply the defaults to any library that is already imported."""
    sys.meta_path.insert(0, DefaultsFinder())
    for name in DEFAULTS.keys() & sys.modules.keys():  # imported earlier by a .pth file
        apply_defaults(sys.modules[name])


class DefaultsFinder:
    """An import finder that applies the kit's defaults to a library after its module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a library with the other finders, and make its loader apply the defaults too."""
        if name not in DEFAULTS and not quick_import.is_worthwhile(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and type(spec.loader) is SourceFileLoader:
            vars(spec.loader)["exec_module"] = execute_with_defaults
        return spec


def execute_with_defaults(module: ModuleType) -> None:
    with quick_import.NoCollections():
        SourceFileLoader.exec_module(vars(module)["__loader__"], module)
    apply_defaults(module)


def apply_defaults(library: ModuleType) -> None:
    """Call each `apply` that is listed for the library. Report a failure, and go on."""
    if not library.__package__:  # a workspace's script with the library's name
        return
    for part in DEFAULTS.get(library.__name__, []):
        try:
            __import__(f"{__package__}.{part}", fromlist=["apply"]).apply(library)
        except Exception as error:  # another version of the library must still be usable
            print(f"The analyst's defaults in {part} were not applied: {error!r}", file=sys.stderr)
