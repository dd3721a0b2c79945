"""python -IS copy_links.py FOLDER INODE[,INODE...] COMMAND...

Gives the files in FOLDER that have those inodes a copy of their own, and then runs COMMAND. It runs
inside the sandbox, so nothing that a command has left in the folder can lead it astray.
"""

import os
import shutil
import sys
from contextlib import suppress


def main(folder: str, inodes: str, *command: str) -> None:
    from sandbox.keeper import become
    from sandbox.walk import entries_in

    shared = set(map(int, inodes.split(",")))
    copies: dict[int, str] = {}  # names that shared an inode share its one copy
    for path, status in entries_in(folder):
        if status.st_ino in shared:
            replace(path, copies.get(status.st_ino))
            copies[status.st_ino] = path
    become(list(command), os.environ)


def replace(path: str, earlier_copy: str | None) -> None:
    """Replace a file with a copy of itself, or with a link to `earlier_copy` if there is one."""
    draft = os.path.join(os.path.dirname(path), f".upload-{os.urandom(16).hex()}")
    try:
        if earlier_copy:
            os.link(earlier_copy, draft)
        else:
            shutil.copy2(path, draft)
        os.replace(draft, path)
    except OSError as error:
        with suppress(FileNotFoundError):
            os.unlink(draft)
        cause = f"{path} is a hard link to a file elsewhere, and cannot be copied: {error.strerror}"
        sys.exit(f"The command was not run. {cause}. Ask the user to delete it.")


if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    main(*sys.argv[1:])
