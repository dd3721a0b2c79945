"""Adds the details whose queries may be slow or fail: statistics, CHECK lists and samples.

A table goes without a detail if its query fails, or if time runs out before its turn.
"""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import psycopg

from ..connection import Connection
from . import check_lists, sampling, statistics
from .catalogs import Table

SECONDS_IN_ALL = 2.5
MILLISECONDS_FOR_A_QUERY = 600
TABLES_IN_A_QUERY = 50
MOST_SAMPLES = 200
# 1 ms is the shortest wait for a lock, since 0 means for ever.
LIMITS = "set local lock_timeout = 1; set local statement_timeout = {}; savepoint attempt"


def add_to(connection: Connection, tables: list[Table]) -> None:
    """Add statistics, CHECK lists and samples to the tables, in order, until time runs out.

    The tables must already have their columns.
    """
    attempts = Attempts(connection)
    for table, found in attempts.each(statistics.query_for, statistics.wanted(tables)):
        statistics.add(table, found)
    for table, found in attempts.each(check_lists.query_for, tables):
        check_lists.add(table, found)
    for table, found in attempts.each(sampling.query_for, sampling.wanted(tables)[:MOST_SAMPLES]):
        sampling.add(table, found)


class Attempts:
    """Runs queries that may fail, under a shared deadline. Each returns (oid, JSON) rows."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.deadline = time.monotonic() + SECONDS_IN_ALL
        connection.execute(LIMITS.format(MILLISECONDS_FOR_A_QUERY))

    def each(
        self, query_for: Callable[[list[Table]], str], tables: list[Table]
    ) -> Iterator[tuple[Table, Any]]:
        """Query the tables in batches, and yield each table with its result.

        If a batch fails, its tables are retried one by one.
        """
        for start in range(0, len(tables), TABLES_IN_A_QUERY):
            batch = tables[start : start + TABLES_IN_A_QUERY]
            found = self.run(query_for(batch))
            if found is not None:
                yield from ((table, found[table.oid]) for table in batch if table.oid in found)
            elif len(batch) > 1:
                for table in batch:
                    yield from self.each(query_for, [table])

    def run(self, sql: str) -> dict[int, Any] | None:
        """Return what the query finds for each table's oid, or None if it fails."""
        if time.monotonic() > self.deadline:
            return {}
        try:
            rows = self.connection.execute(sql).fetchall()
        except psycopg.DatabaseError:
            return None
        finally:
            # This also frees the locks, and raises an error if the connection is lost.
            self.connection.execute("rollback to savepoint attempt")
        return {int(oid): json.loads(found) for oid, found in rows if oid and found}
