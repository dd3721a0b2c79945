"""Lists all that a folder holds, at any depth and through no link."""

import os


def entries_in(top: str) -> list[tuple[str, os.stat_result]]:
    """Return the path and status of every entry below `top`."""
    found = []
    folders = [top]
    while folders:
        try:
            for entry in os.scandir(folders.pop()):
                found.append((entry.path, entry.stat(follow_symlinks=False)))
                folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except OSError:  # files come and go under us
            continue
    return found
