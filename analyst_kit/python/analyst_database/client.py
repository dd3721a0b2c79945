"""Sends a query to the server's database helper, and makes a DataFrame of its rows."""

import json
import os
import socket
from contextlib import suppress
from typing import Any

import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa  # type: ignore[import-untyped]
from _analyst_kit.cautions import caution_once

from .channel import INTERRUPTED, NO_DATABASE, PATH_VARIABLE, ROWS, link_to_a_worker
from .parameters import Parameters, bind


class QueryError(Exception):
    """A query failed. If PostgreSQL refused it, the message is PostgreSQL's."""


def query(sql: str, params: Parameters | None = None) -> pd.DataFrame:
    """Run one SELECT on the team's database, and return all its rows.

    `params` is a list for `%s` placeholders, or a dict for `%(name)s`. A list among them is an
    array, as in `where id = any(%s)`. Without `params`, `%` is an ordinary character.
    """
    path = os.environ.get(PATH_VARIABLE)
    if not path:
        raise QueryError(NO_DATABASE)
    if not isinstance(sql, str):
        raise TypeError(f"The SQL must be a str, not a {type(sql).__name__}.")
    request = json.dumps({"sql": sql if params is None else bind(sql, params)})
    try:
        with link_to_a_worker(path, ROWS) as link:
            reply, table = exchange(link, request)
    except (OSError, EOFError, json.JSONDecodeError, pa.ArrowInvalid) as error:
        raise QueryError(INTERRUPTED.format(type(error).__name__)) from None
    for caution in reply["text"].splitlines():
        caution_once(caution)
    frame = table.to_pandas(use_threads=False)
    frame.columns = reply["columns"]
    return frame


def exchange(link: socket.socket, request: str) -> tuple[Any, pa.Table]:
    """Send the request, and return the reply and the rows."""
    with suppress(ConnectionError):  # a worker that refuses a request does not read the rest
        link.sendall(request.encode() + b"\n")
    with link.makefile("rb") as stream:
        reply = json.loads(stream.readline())
        if "problem" in reply:
            raise QueryError(reply["text"])
        table = pa.ipc.open_stream(stream).read_all()
    if table.num_rows != reply["count"]:  # Arrow cannot detect a stream cut between batches
        raise EOFError
    return reply, table
