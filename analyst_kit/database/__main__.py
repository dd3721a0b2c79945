"""Reads the request, and prints the reply."""

import json
import os
import resource
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

# A folder that is run is no package. With the kit in its place on the path, it can be imported.
sys.path.insert(0, os.path.dirname(sys.path.pop(0)))

from database.replies import NO_DRIVER, Reply

MOST_MEMORY = 1 << 30  # a row arrives whole, and one huge row must not cost the server its life


def stay_small() -> None:
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # its own would reserve more than that
    for unwanted in ("numpy", "pandas"):  # Arrow imports them if it can, which is slow
        sys.modules[unwanted] = None  # type: ignore[assignment]


def reply_to(line: bytes) -> Reply:
    try:
        import_module("psycopg")
    except ImportError:
        return NO_DRIVER.reply()
    if not find_spec("pyarrow"):  # slow to import, so that waits until rows are saved
        return NO_DRIVER.reply()

    from database.request import Request

    return Request(**json.loads(line)).answer()


os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # libpq's warnings can quote the URL
stay_small()
with suppress(BrokenPipeError):  # the server has gone
    if request := sys.stdin.buffer.readline():
        print(json.dumps(reply_to(request)), flush=True)
os._exit(0)  # with no wait for a thread that is still connecting or writing
