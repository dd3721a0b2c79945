"""macOS's own sandbox."""

from .keeper import spawn
from .policy import Policy

SYSTEM = (
    "/System", "/Library/Apple", "/Library/Fonts", "/Library/Developer/CommandLineTools",
    "/opt/homebrew/Cellar", "/opt/homebrew/lib", "/opt/homebrew/opt", "/usr/local/Cellar",
    "/usr/local/opt", "/private/var/db/dyld", "/private/var/db/timezone", "/private/var/select",
)  # fmt: skip
# All else is denied, the network too. The one service named is that which knows users' names.
BASE = """(version 1)
(deny default)
(allow process-fork process-exec sysctl-read ipc-posix-sem ipc-posix-shm file-read-metadata)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
"""
READ = "allow file-read* file-map-executable"
WRITE = f"{READ} file-write*"
HIDE = "deny file-read-data file-read-xattr file-map-executable"


def start(policy: Policy, command: list[str]) -> int:
    return spawn(policy, ["/usr/bin/sandbox-exec", *arguments(policy), *command])


def arguments(policy: Policy) -> list[str]:
    """The last rule that matches wins. Paths are parameters, so that none needs escaping."""
    rules = dict.fromkeys((*SYSTEM, *policy.read), READ)
    rules |= dict.fromkeys(policy.write, WRITE)
    rules |= dict.fromkeys(policy.hide, HIDE)
    profile = BASE
    parameters = []
    for number, path in enumerate(sorted(rules)):
        profile += f'({rules[path]} (subpath (param "PATH{number}")))\n'
        parameters += ["-D", f"PATH{number}={path}"]
    return ["-p", profile, *parameters]
