"""What a command may do. The server states it in a file of KIND=VALUE entries, each ended by a NUL.

write=FOLDER     the command may change the folder, unless a link leads there
read=PATH        it may read the path, by that name or its real one
hide=PATH        it may not read the path
dotted=FOLDER    it may not read the names at the top of the folder that begin with a dot
results=FOLDER   files in the folder must share no hard link with a file that it may not change
keep=NAME        it gets that environment variable

Of two paths the deeper wins, and of two that are equal, `hide`. A command may also read `SYSTEM`.
"""

import os
import time

PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
# Not all of /etc, where root can read `shadow` with no capability, and platforms mount secrets.
IN_ETC = (
    "alternatives", "fonts", "group", "ld.so.cache", "locale.alias", "localtime", "magic",
    "matplotlibrc", "nsswitch.conf", "os-release", "passwd", "ssl/openssl.cnf", "timezone",
)  # fmt: skip
# Python's `mimetypes.knownfiles`. `import openpyxl` fails if one can be seen and not read.
WITH_MIME_TYPES = (
    "/etc", "/etc/apache", "/etc/apache2", "/etc/httpd", "/etc/httpd/conf", "/usr/local/etc",
    "/usr/local/etc/httpd/conf", "/usr/local/lib/netscape",
)  # fmt: skip
SYSTEM = (
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in PROGRAM_FOLDERS),
    *(f"/etc/{name}" for name in IN_ETC),
    *(f"{folder}/mime.types" for folder in WITH_MIME_TYPES),
    "/usr/share", "/usr/local/share", "/var/cache/fontconfig", "/nix/store",
    # Libraries size their threads and their memory by these.
    "/sys/devices/system/cpu", "/sys/fs/cgroup",
)  # fmt: skip
MOST_LINKS = 40  # the kernel follows no more
KINDS = ("write", "read", "hide", "dotted", "results", "keep")
# Dotted names that stay readable: Grep's list, a Mac's notes on files, and the server's drafts.
PUBLIC_NAMES = (".ignore", ".DS_Store")
PUBLIC_PREFIXES = ("._", ".upload-")
RSYNC_SUFFIX_LENGTH = 6
RSYNC_SECONDS = 5  # rsync writes to its draft more often than this


class Policy:
    """A parsed policy, with real paths, less the entries that only repeat their parent folder's."""

    def __init__(
        self,
        write: list[str],
        read: list[str],
        hide: list[str],
        dotted: list[str],
        results: list[str],
        keep: list[str],
    ) -> None:
        self.dotted = dotted
        self.results = [path for path in results if is_plain_folder(path)]
        self.variables = {name: os.environ[name] for name in keep if name in os.environ}
        self.links: dict[str, str] = {}  # those on the way to a path that may be read
        self.write = outermost([path for path in write if is_plain_folder(path)])
        self.dotted_secrets = [path for folder in dotted for path in dotted_secrets_in(folder)]
        hidden = {follow(path)[0] for path in hide} | {*self.dotted_secrets}
        self._check_can_hide([*hide, *hidden])
        readable = {real for path in (*SYSTEM, *read) if (real := self._opened_by(path))}
        self.read: list[str] = []
        self.hide: list[str] = []
        for path in sorted(readable | hidden):  # a folder comes before what is in it
            if path in hidden and self.allows(path):
                self.hide.append(path)
            elif path not in hidden and not self.allows(path):
                self.read.append(path)

    @classmethod
    def read_from(cls, path: str) -> "Policy":
        lists: dict[str, list[str]] = {kind: [] for kind in KINDS}
        with open(path, "rb") as file:
            for entry in os.fsdecode(file.read()).split("\0")[:-1]:
                kind, _, value = entry.partition("=")
                lists[kind].append(value)
        return cls(**lists)

    def allows(self, path: str) -> bool:
        """Return whether a command may read the path."""
        return depth_in([*self.read, *self.write], path) > depth_in(self.hide, path)

    def allows_writing(self, path: str) -> bool:
        return depth_in(self.write, path) > 0

    def _opened_by(self, path: str) -> str | None:
        """Return the real path that a `read` entry opens, and note the links on the way to it.

        Return None if it does not exist, or if a command could turn it to another place.
        """
        real, links = follow(path)
        if not os.path.exists(real) or any(map(self.allows_writing, (real, *links))):
            return None
        self.links |= links
        return real

    def _check_can_hide(self, hidden: list[str]) -> None:
        """Raise `OSError` if a hidden path lies where commands write, since they could move it."""
        for path in filter(self.allows_writing, hidden):
            raise OSError(f"{path} cannot be hidden, since commands may write there")


def dotted_secrets_in(folder: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [f"{folder}/{name}" for name in names if name[0] == "." and is_secret(folder, name)]


def is_secret(folder: str, name: str) -> bool:
    """Return whether a name is dotted and must be hidden. A link opens nothing by itself."""
    if name[0] != "." or name in PUBLIC_NAMES or name.startswith(PUBLIC_PREFIXES):
        return False
    return not (os.path.islink(f"{folder}/{name}") or is_draft_of_an_input(folder, name))


def is_draft_of_an_input(folder: str, name: str) -> bool:
    """Return whether rsync is writing this file, as `.sales.csv.Ab12Cd`, to replace an input.

    Landlock's rules follow a file through a rename, so hiding the draft would hide the input.
    """
    input_name, _, suffix = name[1:].rpartition(".")
    if len(suffix) != RSYNC_SUFFIX_LENGTH or input_name.find(".") < 1:
        return False
    try:
        is_being_written = time.time() - os.lstat(f"{folder}/{name}").st_ctime < RSYNC_SECONDS
    except FileNotFoundError:
        return True
    return is_being_written and os.path.isfile(f"{folder}/{input_name}")


def follow(path: str) -> tuple[str, dict[str, str]]:
    """Return a path's real path, and the target of each link on the way."""
    real = ""
    links = {}
    parts = path.split("/")
    links_left = MOST_LINKS
    while parts:
        part = parts.pop(0)
        if part == "..":
            real = real.rpartition("/")[0]
        elif links_left and part and os.path.islink(link := f"{real}/{part}"):
            links_left -= 1
            target = links[link] = os.readlink(link)
            parts = target.split("/") + parts
            real = "" if target.startswith("/") else real
        elif part not in ("", "."):
            real = f"{real}/{part}"
    return real or "/", links


def is_plain_folder(path: str) -> bool:
    return os.path.isdir(path) and follow(path)[0] == path


def outermost(folders: list[str]) -> list[str]:
    """Return the folders that lie inside none of the others.

    An inner one adds nothing, and a command could swap it for a link.
    """
    kept: list[str] = []
    for folder in sorted(folders):
        if not depth_in(kept, folder):
            kept.append(folder)
    return kept


def depth_in(folders: list[str], path: str) -> int:
    """Return the length of the deepest of the folders that holds the path, or 0 if none does."""
    return max([len(folder) for folder in folders if is_within(path, folder)], default=0)


def is_within(path: str, folder: str) -> bool:
    return path.startswith(folder) and (folder == "/" or path[len(folder) :][:1] in ("", "/"))
