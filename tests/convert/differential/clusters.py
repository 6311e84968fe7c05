"""The template cluster that each seed copies, and a server that is started as an operator would start it."""

import signal
import subprocess
from contextlib import contextmanager

import psycopg

from pagelab.base.accounts import server_account
from pagelab.base.processes import clean_environment, last_lines, start_process
from pagelab.pgdata.config_files import quote_value
from pagelab.pgdata.pid_file import read_pid_file
from pagelab.server.private_server import create_private_cluster
from support import wait_until
from support.histories import copy_cluster

DATABASE = "shop"
SUPERUSER = "postgres"
OWNER = "keeper"  # Owns the database and every table, and makes every write.
VISITOR = "visitor"  # Owns nothing and writes nothing.
_PORT = 5432  # It only names the socket file.

_CONFIGURATION = """
listen_addresses = ''
autovacuum = off
fsync = off
jit = off
shared_buffers = 16MB
max_connections = 20
max_parallel_workers = 0
"""
_EXTENSIONS = ["btree_gin", "btree_gist", "pg_trgm", "pg_visibility", "unaccent"]

# Most of these are declared immutable although they read a setting, as such wrappers are in real schemas.
_FUNCTIONS = """
create schema app;
create function noise(bytes int, salt int) returns text immutable language sql as $$
    select left(string_agg(md5(salt || '/' || n), ''), bytes) from generate_series(0, bytes / 32) n $$;
create function document(text) returns tsvector immutable language sql as 'select to_tsvector($1)';
create function day_of(timestamptz) returns date immutable language sql as 'select $1::date';
create function clock_of(timestamptz) returns text immutable language plpgsql as $$
    begin return to_char($1, 'YYYYMMDD HH24'); end $$;
create function spelled(date) returns text immutable language sql as 'select $1::text';
create function spelled(interval) returns text immutable language sql as 'select $1::text';
create function pinned_day_of(timestamptz) returns date immutable language sql
    set timezone = 'Pacific/Auckland' set effective_cache_size = 1000 as 'select $1::date';
create function tagged(text) returns text immutable language sql as $$
    select coalesce(current_setting('app.lang', true), 'none') || $1 $$;
create function strictly_tagged(text) returns text immutable language plpgsql as $$
    begin return current_setting('app.lang') || $1; end $$;
create function plain(text) returns text immutable language sql as $$
    select public.unaccent('public.unaccent', $1) $$;
create function unqualified_plain(text) returns text immutable language plpgsql as $$
    begin return unaccent($1); end $$;
create function app.initcap(text) returns text immutable language sql as 'select reverse($1)';
create function shadowed(text) returns text immutable language plpgsql as $$
    begin return initcap($1); end $$;
create function gated(int) returns int immutable language plpgsql as $$
    begin perform pg_advisory_xact_lock_shared(1); return $1; end $$;
"""


class NotStarted(Exception):
    pass


class Running:
    def __init__(self, process, socket_directory):
        self._process = process
        self._socket_directory = socket_directory

    def connect(self, user=OWNER, database=DATABASE):
        return psycopg.connect(
            host=str(self._socket_directory),
            hostaddr="",
            port=_PORT,
            user=user,
            dbname=database,
            options="",
            client_encoding="UTF8",
            autocommit=True,
            prepare_threshold=None,
        )

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()


@contextmanager
def running(bindir, directory, options=()):
    """Run a server whose command line has only `options`.

    pagelab's own `Server` would record its private socket and rules there, and a conversion reads that
    record. Here the socket is set in postgresql.conf, so the clusters of one seed run one at a time.
    """
    account, log_path = server_account(), directory.with_name(f"{directory.name}.log")
    with log_path.open("ab") as log:
        process = start_process(
            [bindir / "postgres", "-D", directory, *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=account.environment(clean_environment()),
            start_new_session=True,
            death_signal=signal.SIGQUIT,
            **account.subprocess_options(),
        )
    try:
        wait_until(lambda: process.poll() is not None or read_pid_file(directory).status.strip() == "ready")
        if process.poll() is not None:
            raise NotStarted(last_lines(log_path.read_text(errors="replace")))
        yield Running(process, _socket_directory(directory))
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def private_address(directory):
    """Return the options that keep a server on its private socket, whatever its configuration says."""
    return ["-k", _socket_directory(directory), "-h", "", "-p", str(_PORT)]


def make_template(bindir, directory):
    create_private_cluster(bindir, directory, ["--data-checksums", "--wal-segsize=1"])
    (directory / "pg_hba.conf").write_text("local all all trust\n")
    append(directory / "postgresql.conf", _CONFIGURATION)
    _make_socket_directory(directory)
    with running(bindir, directory, private_address(directory)) as server:
        with server.connect(SUPERUSER, "postgres") as connection:
            connection.execute(f"create role {OWNER} login; create role {VISITOR} login")
            connection.execute(f"create database {DATABASE} owner {OWNER} strategy file_copy")
        with server.connect(SUPERUSER) as connection:
            for extension in _EXTENSIONS:
                connection.execute(f"create extension {extension}")
        with server.connect() as connection:
            connection.execute(_FUNCTIONS)
    return directory


def copy_template(template, directory):
    copy_cluster(template, directory)
    sockets = quote_value(str(_make_socket_directory(directory)))
    append(directory / "postgresql.conf", f"unix_socket_directories = {sockets}\nport = {_PORT}\n")
    return directory


def append(path, text):
    with path.open("a") as file:
        file.write(text)
    server_account().give(path)


def _socket_directory(directory):
    return directory.with_name("s")


def _make_socket_directory(directory):
    path = _socket_directory(directory)
    path.mkdir(mode=0o700, exist_ok=True)
    server_account().give(path)
    return path
