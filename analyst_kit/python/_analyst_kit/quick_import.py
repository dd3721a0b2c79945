"""Pauses Python's garbage collector while a large library is imported.

An import makes next to no garbage, and looking for some takes a tenth of a short script's time.
"""

import gc

LARGE_LIBRARIES = {
    "duckdb", "matplotlib", "numpy", "openpyxl", "pandas", "pyarrow", "pypdf", "scipy", "seaborn",
    "statsmodels",
}  # fmt: skip


def is_worthwhile(module_name: str) -> bool:
    return gc.isenabled() and module_name.partition(".")[0] in LARGE_LIBRARIES


class NoCollections:
    """Pauses the collector during a block, and then leaves it as the script had it."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        if self._was_enabled:
            gc.collect(1)  # age the script's objects first, so that they are finalized in order
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            move_all_objects_to_the_oldest_generation()
            gc.enable()


def move_all_objects_to_the_oldest_generation() -> None:
    """Spare the collector from examining each new object twice on its way there."""
    if gc.get_freeze_count() == 0:  # objects that a script has frozen must stay frozen
        gc.freeze()
        gc.unfreeze()
