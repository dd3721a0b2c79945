"""macOS's own sandbox."""

from .keeper import spawn
from .policy import PUBLIC_NAMES, PUBLIC_PREFIXES, Policy

SYSTEM = (
    "/System", "/Library/Apple", "/Library/Fonts", "/Library/Developer/CommandLineTools",
    "/opt/homebrew/Cellar", "/opt/homebrew/lib", "/opt/homebrew/opt", "/usr/local/Cellar",
    "/usr/local/opt", "/private/var/db/dyld", "/private/var/db/timezone", "/private/var/select",
)  # fmt: skip
# All else is denied, the network too. The one service named is that which knows users' names.
BASE = """(version 1)
(deny default)
(allow process-fork process-exec sysctl-read ipc-posix-sem ipc-posix-shm file-read-metadata)
; The default does not cover these: another process's environment, and two calls that empty a file
; through a descriptor that is open only for reading.
(deny process-info-pidinfo)
(deny system-fcntl (fcntl-command 80 110))
(allow signal process-info* process-info-pidinfo (target same-sandbox))
; Apple's bash keeps here-documents in this folder, whatever TMPDIR says.
(allow file-write-data (literal "/private/var/tmp"))
(allow file-read* file-write* (prefix "/private/var/tmp/sh-thd"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
"""
READ = "allow file-read* file-map-executable"
WRITE = f"{READ} file-write*"
HIDE = "deny file-read-data file-read-xattr file-map-executable"
NO_UNLINK = "deny file-write-unlink"  # or a command could put a link in the place of its own folder
NO_SET_ID = "(deny file-write-setugid)\n"
Rule = tuple[str, str, str]  # a path, how it is matched, and what is allowed or denied there


def start(policy: Policy, command: list[str]) -> int:
    return spawn(policy, ["/usr/bin/sandbox-exec", *arguments(policy), *command])


def arguments(policy: Policy) -> list[str]:
    """Return the profile and its parameters. Paths are parameters, so that none needs escaping."""
    profile = BASE
    parameters = []
    # The last rule that matches wins, so a folder's comes before those of what it holds.
    for number, (path, matching, action) in enumerate(sorted(rules(policy), key=path_of)):
        profile += f'({action} ({matching} (param "PATH{number}")))\n'
        parameters += ["-D", f"PATH{number}={path}"]
    return ["-p", profile + NO_SET_ID, *parameters]


def rules(policy: Policy) -> list[Rule]:
    found = [(path, "subpath", READ) for path in (*SYSTEM, *policy.read)]
    for folder in policy.dotted:  # by prefix, so that it holds for a name that is saved later
        found.append((f"{folder}/.", "prefix", HIDE))
        found += [(f"{folder}/{name}", "literal", READ) for name in PUBLIC_NAMES]
        found += [(f"{folder}/{start}", "prefix", READ) for start in PUBLIC_PREFIXES]
    for folder in policy.write:
        found.append((folder, "subpath", WRITE))
        found.append((folder, "literal", NO_UNLINK))
    return found + [(path, "subpath", HIDE) for path in policy.hide]


def path_of(rule: Rule) -> str:
    return rule[0]
