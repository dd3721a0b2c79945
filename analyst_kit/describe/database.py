"""`describe --database PART...`, which asks the server's database helper for tables' entries."""

import json
import os
import sys

from analyst_database.channel import (
    INTERRUPTED,
    NO_DATABASE,
    PATH_VARIABLE,
    TABLES,
    link_to_a_worker,
)

USAGE = "usage: describe --database PART..."


def main(parts: list[str]) -> int:
    """Print the entry of each table whose name contains a part, and return the exit status."""
    if not parts:
        print(USAGE, file=sys.stderr)
        return 2
    reply = ask_for(parts)
    has_failed = "problem" in reply
    print(reply["text"], file=sys.stderr if has_failed else sys.stdout)
    return 1 if has_failed else 0


def ask_for(parts: list[str]) -> dict[str, str]:
    path = os.environ.get(PATH_VARIABLE)
    if not path:
        return {"problem": "url", "text": NO_DATABASE}
    request = json.dumps({"sql": "".join(f"{part}\n" for part in parts)})
    try:
        with link_to_a_worker(path, TABLES) as link, link.makefile("rb") as stream:
            link.sendall(request.encode() + b"\n")
            return dict(json.loads(stream.readline()))
    except (OSError, json.JSONDecodeError) as error:
        return {"problem": "query", "text": INTERRUPTED.format(type(error).__name__)}
