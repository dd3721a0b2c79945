"""Looks at the server's environment: what commands need from it, and whether it is safe.

It runs with the server's own variables and working folder.
"""

import os
import site
import sys
import tomllib
from pathlib import Path

from .policy import follow, is_within

KIT = Path(__file__).resolve().parents[1]
ENVIRONMENT = tomllib.loads(Path(__file__).with_name("environment.toml").read_text("utf-8"))
IN_A_VIRTUAL_ENVIRONMENT = ("bin", "lib", "lib64", "share", "pyvenv.cfg")  # not a .env beside them
FONTS_AT_HOME = (".fonts", ".local/share/fonts", ".config/fontconfig", "Library/Fonts")


def readable_paths() -> list[str]:
    """Return the kit, Python, and the operator's programs, libraries and fonts."""
    personal = personal_folders()
    paths = [entry for entry in entries_of("PATH") if not is_in(entry, personal)]
    paths += [*entries_of("PYTHONPATH"), *entries_of("LD_LIBRARY_PATH")]
    # The folder that the server starts in often has a .env.
    paths = [path for path in paths if not any(is_in(each, [path]) for each in (*personal, "."))]
    python = [sys.executable, site.getusersitepackages()]
    python += {sys.base_prefix} - {"/usr", "/usr/local"}
    python += [os.path.join(sys.prefix, name) for name in IN_A_VIRTUAL_ENVIRONMENT]
    fonts = [str(Path.home() / name) for name in FONTS_AT_HOME]
    return [str(KIT), *fonts, *python, *filter(os.path.isabs, paths)]


def closed_folders(opened: list[str]) -> list[str]:
    """Return the personal folders, less those that lie in a folder which the operator opened."""
    return [folder for folder in personal_folders() if not is_in(folder, opened)]


def personal_folders() -> list[str]:
    """Return the home folder and the project's checkout, which may lie in a system folder."""
    is_a_checkout = KIT.with_name("pyproject.toml").exists()
    return [str(Path.home()), *([str(KIT.parent)] if is_a_checkout else [])]


def code_loaded_from(workspace: str, import_path: list[str], config_dir: str) -> str | None:
    """Say which of the server's search paths leads into the workspace, if any does.

    The server has no sandbox, so it would run what a command or an upload wrote there. Keeping the
    path from the engine would not do, since the server's next start would still load from it.
    """
    loaded = {name: entries_of(name) for name in ENVIRONMENT["search_path_variables"]} | {
        "CLAUDE_CONFIG_DIR": [config_dir],
        "~/.bashrc": [os.path.expanduser("~/.bashrc")],
        "The service's own code": [str(KIT), sys.executable, sys.prefix],
        "Python's import path": import_path,
    }
    for name, paths in loaded.items():
        for path in paths:
            if leads_into(path, os.path.realpath(workspace)):
                return f"{name} leads into the workspace, by {path or '.'}"
    return None


def leads_into(path: str, folder: str) -> bool:
    """Return whether any step of the path is in the folder, where a command could redirect it."""
    whole = Path(path).absolute()
    for step in (whole, *whole.parents):
        real, links = follow(str(step))
        if any(is_within(each, folder) for each in (real, *links)):
            return True
    return False


def entries_of(search_path: str) -> list[str]:
    value = os.environ.get(search_path)
    return value.split(os.pathsep) if value else []


def is_in(path: str, folders: list[str]) -> bool:
    real = os.path.realpath(path)
    return any(is_within(real, os.path.realpath(folder)) for folder in folders)
