"""Starts the helper or, given the argument `worker`, a worker that could not be forked."""

import os
import resource
import sys
from contextlib import suppress

# Python puts this folder on the path. Put the kit there instead, to import the folder as a package.
sys.path.insert(0, os.path.dirname(sys.path.pop(0)))

from database import helper, worker

MOST_MEMORY = 1 << 30  # a row arrives whole, and a huge row must not use up the server's memory


def limit_memory() -> None:
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # Arrow's own pool reserves over 1 GB
    for unwanted in ("numpy", "pandas"):  # Arrow imports them if it can, which is slow
        sys.modules[unwanted] = None  # type: ignore[assignment]


with open(os.devnull, "wb") as nowhere:
    os.dup2(nowhere.fileno(), sys.stderr.fileno())  # libpq's warnings can quote the URL
limit_memory()
if sys.argv[1:] == ["worker"]:
    worker.main()
else:
    helper.main()
