"""Connects to the database, and begins and ends a read-only transaction."""

import os
import re
import ssl
from contextlib import suppress

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.types.string import TextLoader

from .replies import NO_ANSWER, Problem
from .url import BAD_URL

Row = tuple[str | None, ...]
Connection = psycopg.Connection[Row]

LONGEST_TIMEOUT_MS = 2**31 - 1

# Patterns in libpq's errors, and what to say instead, since libpq quotes parts of the URL.
# The first match counts.
CAUSES = {
    "authentication failed": "the password or the user's name is wrong",
    "no password supplied": "it asks for a password, and the URL has none",
    "pg_hba.conf": "its pg_hba.conf does not admit this user, from here, with or without TLS",
    "does not support SSL": "the URL asks for TLS, which the server does not offer",
    "weak sslmode": "with sslrootcert=system, the URL's sslmode must be verify-full",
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

# Finds a privilege with which the role could change the server. MEMBER includes any role that a
# query could become with set_config('role', …).
UNSAFE_PRIVILEGE = """
select case when rolsuper then 'SUPERUSER' when rolreplication then 'REPLICATION'
            when rolcreaterole then 'CREATEROLE' else rolname end
from pg_catalog.pg_roles
where pg_catalog.pg_has_role(session_user, oid, 'MEMBER') and (
    rolsuper or rolreplication or rolcreaterole
    or rolname ~ '^pg_(signal_.*|(read|write)_server_files|execute_server_program)$')
order by rolsuper desc, rolname limit 1"""

# The time zone stays the database's own, since it decides which day a timestamp belongs to.
# The last two settings end the query even if this process is killed. A role's shorter timeout is
# kept. The check for a lost client came with PostgreSQL 14, and not every system allows it.
# The savepoint lets `release` work after an error.
SETTINGS = """
set local datestyle = iso;
set local extra_float_digits = 3;
set local bytea_output = hex;
select set_config('statement_timeout', least(nullif(setting::int, 0), {timeout})::text, true)
from pg_catalog.pg_settings where name = 'statement_timeout';
select set_config('client_connection_check_interval', '500', true)
where current_setting('server_version_num')::int >= 140000 and version() ~ 'linux';
savepoint begun"""

# Detects the writes that a read-only transaction allows: those to large objects, and, before
# PostgreSQL 16, any that follow a query's reset of transaction_read_only.
HAS_WRITTEN = """
select 1 where pg_catalog.txid_current_if_assigned() is not null
            or pg_catalog.current_setting('transaction_read_only') = 'off'"""


def connect(parameters: dict[str, str]) -> Connection:
    """Connect, or raise a `Problem` that gives the cause without quoting the URL."""
    if parameters.get("sslrootcert") == "system":
        use_system_certificates()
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


def use_system_certificates() -> None:
    """Tell psycopg's own copy of OpenSSL where the system keeps its certificates."""
    paths = ssl.get_default_verify_paths()
    os.environ["SSL_CERT_FILE"] = paths.cafile or paths.openssl_cafile
    os.environ["SSL_CERT_DIR"] = paths.capath or paths.openssl_capath


def connect_for_text(parameters: dict[str, str]) -> Connection:
    """Open a connection that returns every value as PostgreSQL's own text, which is exact."""
    adapters = AdaptersMap()
    adapters.register_loader(0, TextLoader)  # 0 stands for any type with no loader of its own
    chosen = {"application_name": "analyst-stream"} | parameters | {"client_encoding": "UTF8"}
    conninfo = psycopg.conninfo.make_conninfo("", **chosen)
    return psycopg.connect(conninfo, context=adapters, prepare_threshold=None)


def begin(connection: Connection, seconds: float) -> None:
    """Begin a read-only transaction with a time limit. Refuse a role that is too privileged."""
    connection.read_only = True
    if privilege := first_value(connection, UNSAFE_PRIVILEGE):
        raise Problem(
            "role",
            f"The database role has {privilege}, itself or through another role, so a read-only "
            "transaction cannot keep it from changing the server. Connect as a role that has "
            "only LOGIN and SELECT: docs/database.md shows how to make one.",
        )
    timeout = round(min((seconds + 1) * 1000, LONGEST_TIMEOUT_MS))
    connection.execute(SETTINGS.format(timeout=timeout))


def end(connection: Connection) -> None:
    """Roll the transaction back, and raise a `Problem` if the query wrote anything."""
    has_written = first_value(connection, HAS_WRITTEN)
    release(connection)
    if has_written:
        raise Problem("query", "The query tried to write, and was rolled back. Only reads can run.")


def release(connection: Connection) -> None:
    """Give up any advisory locks, and roll the transaction back.

    An advisory lock belongs to the session, so it would outlast the transaction and pass to the
    next client of a connection pooler.
    """
    with suppress(psycopg.errors.InsufficientPrivilege):  # some servers forbid advisory locks
        connection.execute(
            "rollback to savepoint begun; select pg_catalog.pg_advisory_unlock_all()"
        )
    connection.rollback()


def time_zone(connection: Connection) -> str:
    return connection.info.parameter_status("TimeZone") or "UTC"


def run_one_statement(connection: Connection, sql: str) -> None:
    """Run SQL by the extended protocol, which refuses a second statement."""
    raise_if_failed(connection.pgconn.exec_params(sql.encode(), []))


def raise_if_failed(result: PGresult) -> PGresult:
    if result.status != ExecStatus.FATAL_ERROR:
        return result
    if result.error_field(DiagnosticField.SQLSTATE):
        raise psycopg.errors.error_from_result(result)
    raise psycopg.OperationalError(result.get_error_message())


def first_value(connection: Connection, sql: str) -> str:
    """Return the first value of the first row, or "" if that is NULL or there is no row."""
    row = connection.execute(sql).fetchone()
    return (row and row[0]) or ""
