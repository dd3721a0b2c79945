"""What a command may do. The server states it in a file of entries, each ended by a NUL:

    write=FOLDER   it may change it, unless a link leads there     hide=PATH   it may not read it
    read=PATH      it may read it, by that name or its real one    keep=NAME   it gets that variable

Of two paths the deeper wins, and of two that are equal, `hide`. A command may also read `SYSTEM`.
"""

import os

PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
# Not all of /etc, where root can read `shadow` with no capability, and platforms mount secrets.
IN_ETC = (
    "alternatives", "fonts", "group", "ld.so.cache", "locale.alias", "localtime", "magic",
    "matplotlibrc", "mime.types", "nsswitch.conf", "os-release", "passwd", "ssl/openssl.cnf",
    "timezone",
)  # fmt: skip
SYSTEM = (
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in PROGRAM_FOLDERS),
    *(f"/etc/{name}" for name in IN_ETC),
    "/usr/share", "/usr/local/share", "/var/cache/fontconfig", "/nix/store",
    # Libraries size their threads and their memory by these.
    "/sys/devices/system/cpu", "/sys/fs/cgroup",
)  # fmt: skip
MOST_LINKS = 40  # the kernel follows no more


class Policy:
    """With real paths. It has only the entries that change what the folder above them says."""

    def __init__(self, write: list[str], read: list[str], hide: list[str], keep: list[str]) -> None:
        self.variables = {name: os.environ[name] for name in keep if name in os.environ}
        self.links: dict[str, str] = {}  # those on the way to a path that may be read
        self.write = outermost([path for path in write if is_plain_folder(path)])
        hidden = {follow(path)[0] for path in hide}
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
        lists: dict[str, list[str]] = {"write": [], "read": [], "hide": [], "keep": []}
        with open(path, "rb") as file:
            for entry in os.fsdecode(file.read()).split("\0")[:-1]:
                kind, _, value = entry.partition("=")
                lists[kind].append(value)
        return cls(**lists)

    def allows(self, path: str) -> bool:
        """Whether a command may read it."""
        return depth_in([*self.read, *self.write], path) > depth_in(self.hide, path)

    def allows_writing(self, path: str) -> bool:
        return depth_in(self.write, path) > 0

    def _opened_by(self, path: str) -> str | None:
        """Nothing, if a command could turn it to another place."""
        real, links = follow(path)
        if not os.path.exists(real) or any(map(self.allows_writing, (real, *links))):
            return None
        self.links |= links
        return real

    def _check_can_hide(self, hidden: list[str]) -> None:
        """A command could move the folder that holds it."""
        for path in filter(self.allows_writing, hidden):
            raise OSError(f"{path} cannot be hidden, since commands may write there")


def follow(path: str) -> tuple[str, dict[str, str]]:
    """Its real path, and the target of each link on the way."""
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
    """One inside another adds nothing, and a command could swap it for a link."""
    kept: list[str] = []
    for folder in sorted(folders):
        if not depth_in(kept, folder):
            kept.append(folder)
    return kept


def depth_in(folders: list[str], path: str) -> int:
    """Larger for a deeper one of the folders that hold the path, and 0 if none does."""
    return max([len(folder) for folder in folders if is_within(path, folder)], default=0)


def is_within(path: str, folder: str) -> bool:
    return path.startswith(folder) and (folder == "/" or path[len(folder) :][:1] in ("", "/"))
