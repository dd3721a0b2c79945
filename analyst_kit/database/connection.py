"""Connects, and begins a transaction that can only read."""

import re

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.types.string import TextLoader

from .replies import NO_ANSWER, Problem
from .url import BAD_URL

Row = tuple[str | None, ...]
Connection = psycopg.Connection[Row]

SECONDS_FOR_EACH_HOST = 4
LONGEST_TIMEOUT_MS = 2**31 - 1

# libpq's own words are never passed on, since they quote parts of the URL. The first match counts.
CAUSES = {
    "authentication failed": "the password or the user's name is wrong",
    "no password supplied": "it asks for a password, and the URL has none",
    "pg_hba.conf": "its pg_hba.conf does not admit this user, from here, with or without TLS",
    "does not support SSL": "the URL asks for TLS, which the server does not offer",
    "certificate file|key file": "a TLS file is missing or cannot be used; name it in the URL",
    "does not match host name": "its TLS certificate is for another host name",
    "certificate verify failed": "its TLS certificate could not be verified",
    "database .* does not exist": "the server has no database of that name",
    "role .* does not exist|not permitted to log in": "that user cannot log in",
    "permission denied for database": "that user has no CONNECT privilege",
    "too many|connection slots": "it has too many connections",
    "database system is": "it is starting, stopping or recovering",
    "SSL|certificate": "the TLS handshake failed",
    "resolve host|translate host": "its host name is unknown",
    "refused|No such file": "it is down, or does not listen at that address",
    "unreachable|No route": "there is no route to its host",
}

# MEMBER includes any role that a query could become with set_config('role', …).
POWERS = """
select case when rolsuper then 'SUPERUSER' when rolreplication then 'REPLICATION'
            when rolcreaterole then 'CREATEROLE' else rolname end
from pg_catalog.pg_roles
where pg_catalog.pg_has_role(session_user, oid, 'MEMBER') and (
    rolsuper or rolreplication or rolcreaterole
    or rolname ~ '^pg_(signal_.*|(read|write)_server_files|execute_server_program)$')
order by rolsuper desc, rolname limit 1"""

# The time zone stays the database's own, since it decides which day a moment belongs to.
# The timeout is for when this program is killed, and it never raises one that the role has.
SETTINGS = """
set local datestyle = iso;
set local extra_float_digits = 3;
set local bytea_output = hex;
set local cursor_tuple_fraction = 1;
select set_config('statement_timeout', least(nullif(setting::int, 0), {timeout})::text, true)
from pg_catalog.pg_settings where name = 'statement_timeout'"""

# A read-only transaction lets writes to large objects by. And before PostgreSQL 16, a query can
# reset transaction_read_only.
HAS_WRITTEN = """
select 1 where pg_catalog.txid_current_if_assigned() is not null
            or pg_catalog.current_setting('transaction_read_only') = 'off'"""


def connect(parameters: dict[str, str]) -> Connection:
    try:
        return connect_for_text(parameters)
    except psycopg.errors.ConnectionTimeout:
        raise NO_ANSWER from None
    except (psycopg.Error, UnicodeError) as error:
        if re.search("invalid .*(value|port number)", str(error)):
            raise BAD_URL from None
        causes = (cause for words, cause in CAUSES.items() if re.search(words, str(error)))
        cause = next(causes, "the attempt failed; try the URL with psql to see why")
        raise Problem("unreachable", f"Cannot connect to the database: {cause}.") from None


def connect_for_text(parameters: dict[str, str]) -> Connection:
    """Every value arrives as PostgreSQL writes it, which is exact."""
    adapters = AdaptersMap()
    adapters.register_loader(0, TextLoader)  # 0 stands for any type with no loader of its own
    fixed = {"client_encoding": "UTF8", "connect_timeout": str(SECONDS_FOR_EACH_HOST)}
    chosen = {"application_name": "analyst-stream"} | parameters | fixed
    conninfo = psycopg.conninfo.make_conninfo("", **chosen)
    return psycopg.connect(conninfo, context=adapters, prepare_threshold=None)


def begin(connection: Connection, seconds: float) -> None:
    connection.read_only = True
    if power := value_of(connection, POWERS):
        raise Problem(
            "role",
            f"The database role has {power}, itself or through another role, so a read-only "
            "transaction cannot keep it from changing the server. Connect as a role that has "
            "only LOGIN and SELECT: docs/database.md shows how to make one.",
        )
    timeout = round(min((seconds + 1) * 1000, LONGEST_TIMEOUT_MS))
    connection.execute(SETTINGS.format(timeout=timeout))


def end(connection: Connection) -> None:
    has_written = value_of(connection, HAS_WRITTEN)
    connection.rollback()
    if has_written:
        raise Problem("query", "The query tried to write, and was rolled back. Only reads can run.")


def value_of(connection: Connection, sql: str) -> str:
    """The first one, or "" for NULL and for no rows."""
    row = connection.execute(sql).fetchone()
    return (row and row[0]) or ""
