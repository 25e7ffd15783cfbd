"""A real PostgreSQL server in a temporary directory, on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_postgres_bin_directory():
    """Return the directory that holds initdb. Debian keeps it off the PATH."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).parent
    return max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)


class Postgres:
    def __init__(self, user="kenian", password="test-password", host="127.0.0.1", port=None):
        self.host, self.port = host, port or find_free_port()
        self.user, self.password = user, password
        self.directory = Path(tempfile.mkdtemp(prefix="kenian-postgres-"))
        (self.directory / "password").write_text(password)
        if os.geteuid() == 0:
            shutil.chown(self.directory, "postgres")
        self._run_program(
            "initdb", "-U", user, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N"
        )
        with (self.directory / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samehost scram-sha-256\n")
        self.start()

    def start(self):
        options = f"-p {self.port} -h '{self.host}' -k {self.directory}"
        self._run_program("pg_ctl", "-w", "-l", "log", "-o", options, "start")

    def crash(self):
        self._run_program("pg_ctl", "-w", "-m", "immediate", "stop")

    def close(self):
        self.crash()
        shutil.rmtree(self.directory)

    def create_database(self, name=None):
        name = name or f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def get_url(self, database):
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def _run_program(self, program, *arguments):
        user_prefix = ["runuser", "-u", "postgres", "--"] if os.geteuid() == 0 else []
        subprocess.run(
            [*user_prefix, find_postgres_bin_directory() / program, "-D", "data", *arguments],
            cwd=self.directory,
            check=True,
            stdout=subprocess.DEVNULL,
        )
