"""A real PostgreSQL server in a temp folder, on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.lab import free_port

PASSWORD = "made-up-pw-4Kd"
ADMIN, READER, WRITER = "admin", "reader", "writer"
SAMPLE = f"""
create role {READER} login password '{PASSWORD}';
create role {WRITER} login password '{PASSWORD}';
create table tills (line_id bigint primary key, store_id text, paid numeric(12, 2));
insert into tills select n, 'S' || n % 5 + 1, n / 100.0 from generate_series(1, 1000) n;
comment on table tills is 'One row for each till line';
create table notes (n int);
insert into notes values (1);
create sequence counter;
create table salaries (monthly_pay int);
grant select on tills, notes to {READER};
grant all on tills, notes, counter to {WRITER};
"""
SLEEPING = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
NOT_INSTALLED = "PostgreSQL's server is not installed (on Debian: apt-get install postgresql)"
# It refuses to run as root.
OWNER = {} if os.getuid() else {"user": 65534, "group": 65534, "extra_groups": []}


def programs():
    """Return the folder of the newest server, or None. Debian keeps it off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = found[-1] if found else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Postgres:
    def __init__(self, folder):
        self.folder, self.data, self.port = folder, folder / "data", free_port()

    def run(self, program, *arguments):
        command = [programs() / program, "-D", self.data, *arguments]
        subprocess.run(command, cwd="/", env={"LC_ALL": "C"}, check=True, stdout=subprocess.DEVNULL, **OWNER)

    def put(self, name, text):
        """Write a file that only the server can read."""
        (path := self.folder / name).write_text(text)
        path.chmod(0o600)
        os.chown(path, OWNER.get("user", -1), -1)
        return path

    def start(self, settings=""):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -F -c autovacuum=off -c timezone=UTC {settings}"
        self.run("pg_ctl", "--log", self.folder / "log", "--wait", "-o", options, "start")

    def stop(self, mode="immediate"):
        if (self.data / "postmaster.pid").exists():
            self.run("pg_ctl", "--mode", mode, "stop")

    def url(self, role=READER, database="postgres", password=PASSWORD):
        return f"postgresql://{role}:{password}@127.0.0.1:{self.port}/{database}"

    def psql(self, role=ADMIN, database="postgres"):
        return [programs() / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", self.url(role, database)]

    def ask(self, sql, database="postgres"):
        """As the superuser."""
        env = {"PGCLIENTENCODING": "UTF8"}
        return subprocess.check_output(self.psql(ADMIN, database), input=sql, env=env, text=True).strip()

    def create_database(self):
        """Create an empty database, and return its name."""
        name = f"d{uuid.uuid4().hex}"
        self.ask(f"create database {name}")
        return name


@contextmanager
def open_postgres():
    """Start a server, with the sample roles and tables."""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, OWNER.get("user", -1), -1)
        server = Postgres(Path(folder))
        password = server.put("password", PASSWORD)
        server.run("initdb", "-U", ADMIN, "-A", "scram-sha-256", "--pwfile", password, "-E", "UTF8", "--no-sync")
        try:
            server.start()
            server.ask(SAMPLE)
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres():
    """Share one server. A test that stops it starts it again."""
    if not programs():
        pytest.skip(NOT_INSTALLED)
    with open_postgres() as server:
        yield server
