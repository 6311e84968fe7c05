"""A source for moves, and writers that keep a journal of what each server acknowledged."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psycopg
from psycopg.conninfo import make_conninfo

from pagelab.base.accounts import server_account
from pagelab.base.processes import start_process
from pagelab.pgdata.pid_file import server_pid
from support import PAGELAB, is_running, wait_until
from support.production import Production

PASSWORD = "s3cret: of\\the source"
DATABASES = ("postgres", "shop's db")
RULES = "local all all scram-sha-256\nhost all,replication all all scram-sha-256\n"
SETTINGS = {"wal_level": "logical", "max_prepared_transactions": "5", "log_destination": "stderr"}
SCHEMA = """
    CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, token text UNIQUE,
        size int GENERATED ALWAYS AS (length(token)) STORED, body text, at timestamptz DEFAULT now());
    ALTER TABLE orders ALTER body SET STORAGE EXTERNAL;
    CREATE TABLE lines (token text, orders bigint REFERENCES orders ON DELETE CASCADE, part int,
        PRIMARY KEY (token, part)) PARTITION BY HASH (part);
    CREATE TABLE lines_0 PARTITION OF lines FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE lines_1 PARTITION OF lines FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE TABLE "key%less" (token text, state float8, note text);
    CREATE TABLE keyless_generated (token text, twice text GENERATED ALWAYS AS (token || token) STORED);
    CREATE TABLE only_unique (token text NOT NULL UNIQUE, document json);
    CREATE TABLE deferred (token text PRIMARY KEY DEFERRABLE, state int);
    CREATE UNLOGGED TABLE unlogged (token text PRIMARY KEY, filler text);
    CREATE TABLE audit (token text);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO public.audit VALUES (NEW.token); RETURN NULL; END';
    CREATE TRIGGER audit AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION audit();
    ALTER TABLE orders ENABLE ALWAYS TRIGGER audit;
    CREATE TABLE counter (id int PRIMARY KEY, writes int);
    INSERT INTO counter VALUES (1, 0);
    CREATE TABLE files (token text PRIMARY KEY, object oid);
    CREATE MATERIALIZED VIEW summary AS SELECT count(*), random() FROM orders;
"""
WRITE = """
    WITH new AS (INSERT INTO orders (token, body) VALUES (%(token)s, repeat(%(token)s, 300)) RETURNING id)
        INSERT INTO lines SELECT %(token)s, id, id %% 5 FROM new;
    UPDATE orders SET at = clock_timestamp() WHERE token = %(token)s;
    INSERT INTO "key%%less" VALUES (%(token)s, 0, NULL), (%(token)s, 0, NULL), (%(token)s, -1, 'gone');
    DELETE FROM "key%%less" WHERE token = %(token)s AND state = -1;
    DELETE FROM "key%%less" WHERE ctid = (SELECT max(ctid) FROM "key%%less" WHERE token = %(token)s);
    UPDATE "key%%less" SET state = random() WHERE token = %(token)s;
    INSERT INTO keyless_generated VALUES ('');
    UPDATE keyless_generated SET token = %(token)s WHERE token = '';
    INSERT INTO only_unique VALUES (%(token)s, '{}');
    UPDATE only_unique SET document = '{"a":  1}' WHERE token = %(token)s;
    INSERT INTO deferred VALUES (%(token)s, 0);
    UPDATE deferred SET state = 1 WHERE token = %(token)s;
    INSERT INTO unlogged VALUES (%(token)s, repeat('x', 500));
    INSERT INTO files VALUES (%(token)s, lo_from_bytea(0, %(token)s::bytea));
    UPDATE counter SET writes = writes + 1
"""
# Each of these returns the token of every committed write once.
TOKENS = {
    "orders": "SELECT token FROM orders WHERE body = repeat(token, 300) AND size = length(token)",
    "lines": "SELECT l.token FROM lines l JOIN orders o ON o.id = orders AND o.token = l.token",
    "keyless": 'SELECT token FROM "key%less"',
    "keyless_generated": "SELECT token FROM keyless_generated WHERE twice = token || token",
    "only_unique": "SELECT token FROM only_unique WHERE document::text <> '{}'",
    "deferred": "SELECT token FROM deferred WHERE state = 1",
    "unlogged": "SELECT token FROM unlogged",
    "audit": "SELECT token FROM audit",
    "large objects": "SELECT convert_from(lo_get(oid), 'UTF8') FROM pg_largeobject_metadata",
    "files": "SELECT token FROM files WHERE lo_get(object) = token::bytea",
}
LEFTOVERS = """
    SELECT slot_name::text FROM pg_replication_slots UNION ALL SELECT pubname FROM pg_publication
    UNION ALL SELECT subname FROM pg_subscription UNION ALL SELECT evtname FROM pg_event_trigger
    UNION ALL SELECT roname FROM pg_replication_origin
    UNION ALL SELECT nspname FROM pg_namespace WHERE nspname ~ 'pagelab'
    UNION ALL SELECT rolname FROM pg_roles WHERE rolname ~ 'pagelab'
    UNION ALL SELECT relname FROM pg_class WHERE relkind = 'r' AND oid >= 16384 AND relreplident <> 'd'
    UNION ALL SELECT tgname FROM pg_trigger WHERE tgname = 'audit' AND tgenabled <> 'A'
    UNION ALL SELECT name FROM pg_file_settings WHERE sourcefile ~ 'auto.conf'
"""
PAST_THE_FENCE = "-c session_preload_libraries= -c pagelab.allow_ddl=on"


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Moving:
    """A running source with the schema above, and the place for its new cluster."""

    prefix = ()  # A command that pagelab runs under.
    address = {}  # How pagelab reaches the source, if not by its socket.

    def __init__(self, bindir, scratch, settings=None, databases=DATABASES, schema=SCHEMA):
        self.scratch, self.new, self.databases = scratch, scratch / "new", databases
        self.ports = {"source": unused_port(), "new": unused_port()}
        own = SETTINGS | {"port": str(self.ports["source"])} | (settings or {})
        self.source, self._schema = Production(bindir, scratch / "source", own), schema

    def __enter__(self):
        self.source.__enter__()
        self.run("source", f"ALTER ROLE postgres PASSWORD '{PASSWORD}'")
        (self.source.directory / "pg_hba.conf").write_text(RULES + "local replication all scram-sha-256\n")
        self.run("source", "SELECT pg_reload_conf()")
        for database in self.databases:
            if database != "postgres":
                self.run("source", f'CREATE DATABASE "{database}"')
            self.run("source", self._schema, dbname=database)
        return self

    def __exit__(self, *_):
        self.crash_new()
        self.source.__exit__()

    def crash_new(self):
        if pid := server_pid(self.new):
            os.kill(pid, signal.SIGQUIT)
            wait_until(lambda: not is_running(pid))

    def restart_source(self):
        self.source.__exit__()
        self.source.__enter__()

    def conninfo(self, side, **parameters):
        return self.source.conninfo(**{"port": self.ports[side], "password": PASSWORD} | parameters)

    def connect(self, side, **parameters):
        return psycopg.connect(self.conninfo(side, **parameters), autocommit=True)

    def run(self, side, statement, **parameters):
        with self.connect(side, **parameters) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def is_open(self, side):
        try:
            return self.run(side, "SELECT true")[0][0]
        except psycopg.OperationalError:
            return False

    def arguments(self, command, *options):
        places = [self.new]
        if command in ("check", "start"):
            places = [
                self.conninfo("source", **{"password": None} | self.address),
                self.new,
                f"--port={self.ports['new']}",
            ]
            places += [] if any(str(each).startswith("--block") for each in options) else ["--block-size=4k"]
        return ["move", command, *map(str, [*places, *options])]

    def launch(self, command, *options, program=(PAGELAB,)):
        return subprocess.Popen(
            [*self.prefix, *program, *self.arguments(command, *options), "--json"],
            env=os.environ | {"PGPASSWORD": PASSWORD},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def move(self, command, *options, status=0):
        """Run the real command. Return its JSON, or its error if it printed none."""
        process = self.launch(command, *options)
        printed, self.notices = process.communicate()
        assert "Traceback" not in self.notices, self.notices
        assert process.returncode == status, printed + self.notices
        return json.loads(printed) if printed else self.notices

    def leftovers(self, side):
        found = (self.run(side, LEFTOVERS, dbname=name, options=PAST_THE_FENCE) for name in self.databases)
        return [name for rows in found for (name,) in rows]


class Writers:
    """Each writes to whichever server lets it, without a break, as superuser."""

    def __init__(self, moving, conninfos=None):
        self.moving, self._stop = moving, threading.Event()
        self._conninfos = conninfos or (
            lambda database: {side: moving.conninfo(side, dbname=database) for side in moving.ports}
        )
        self.acknowledged = {database: [] for database in moving.databases}
        self.in_doubt, self.errors, self.sides = set(), [], []
        self._threads = [
            threading.Thread(target=self._write, args=(database, is_synchronous))
            for database in moving.databases
            for is_synchronous in (True, False)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.wait_for_more()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for_more(self):
        before = {name: len(tokens) for name, tokens in self.acknowledged.items()}
        wait_until(lambda: all(len(self.acknowledged[name]) > count + 3 for name, count in before.items()))

    def _write(self, database, is_synchronous):
        for side, conninfo in itertools.cycle(self._conninfos(database).items()):
            if self._stop.wait(0.02):
                return
            token = None
            try:
                with psycopg.connect(conninfo, autocommit=True, cursor_factory=psycopg.ClientCursor) as link:
                    while not self._stop.wait(random.random() * 0.08):
                        token = os.urandom(8).hex()
                        setting = f"SET LOCAL synchronous_commit = {is_synchronous};"
                        link.execute(setting + WRITE, {"token": token})
                        self.acknowledged[database].append(token)
                        self.sides.append(side)
            except psycopg.Error as error:
                self.in_doubt.add(token)
                self.errors.append(error)

    def assert_all_on(self, side):
        """Every acknowledged write is there exactly once, and one that is in doubt wholly or not at all."""
        assert [error for error in self.errors if not isinstance(error, psycopg.OperationalError)] == []
        for database, acknowledged in self.acknowledged.items():
            found = {
                name: Counter(token for (token,) in self.moving.run(side, query, dbname=database))
                for name, query in TOKENS.items()
            }
            expected = Counter({*acknowledged, *(self.in_doubt & found["orders"].keys())})
            assert {
                name: (tokens - expected, expected - tokens)
                for name, tokens in found.items()
                if tokens != expected
            } == {}
            assert self.moving.run(side, "SELECT writes FROM counter", dbname=database) == [(len(expected),)]


class PgBouncer(ExitStack):
    def __init__(self, moving, mode="transaction"):
        super().__init__()
        self.moving, self.port, self.file = moving, unused_port(), moving.scratch / "pooler" / "pgbouncer.ini"
        self.log = moving.scratch / "pooler.log"
        self.file.parent.mkdir()
        users, sockets = self.file.with_name("users"), moving.source.sockets
        users.write_text(f'"postgres" "{PASSWORD}"\n')
        self.file.write_text(
            f"[databases]\n; a comment\npostgres = host={sockets} port={moving.ports['source']} pool_size=8\n"
            f"* = host={sockets} port={moving.ports['source']}\n"
            f"[pgbouncer]\nlisten_port = {self.port}\nunix_socket_dir = {sockets}\npool_mode = {mode}\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\nadmin_users = postgres\n"
        )
        for path in (self.file.parent, self.file):
            server_account().give(path)

    def __enter__(self):
        command = ["/usr/sbin/pgbouncer", self.file]
        log = self.enter_context(self.log.open("w"))
        process = self.enter_context(start_process(command, account=server_account(), stderr=log))
        self.callback(process.kill)
        wait_until(self._answers)
        return self

    def conninfo(self, database="pgbouncer"):
        return make_conninfo(self.moving.conninfo("source"), port=self.port, dbname=database)

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.conninfo()):
            return True
        time.sleep(0.05)
        return False
