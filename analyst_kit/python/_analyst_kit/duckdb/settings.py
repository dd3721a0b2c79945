"""The settings that make DuckDB safe to use on a shared machine."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..places import temp_folder

CONNECTION_SETTINGS = {"enable_progress_bar": "false"}
SYNONYMS = {"max_memory": "memory_limit"}


def database_settings(except_for: Iterable[str] = ()) -> dict[str, str]:
    """Return the settings for a new database, less those that the script has chosen itself."""
    settings = {
        # DuckDB's default is in the workspace, with files named by pid. In bubblewrap all commands
        # have the same pid, so they would read each other's spill files and get wrong sums.
        "temp_directory": os.path.join(temp_folder(), f"duckdb-{os.urandom(8).hex()}"),
        "memory_limit": "33%",  # of the container's limit, if there is one
        "autoinstall_known_extensions": "false",
    }
    chosen = {SYNONYMS.get(name, name) for name in except_for}
    return {name: value for name, value in settings.items() if name not in chosen}
