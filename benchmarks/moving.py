"""`pagelab move` from 8k to 4k under 500 writes a second through PgBouncer, beside plain logical replication.

    python benchmarks/moving.py [SCALE...]

The scales are pgbench's. By default they are 11, 107 (1.6 GB) and 1070, which needs 55 GB of disk.
"""

import itertools
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
from harness import bindir, publish

from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program, start_process
from pagelab.base.scratch import scratch_directory, work_place
from pagelab.base.units import format_size
from pagelab.pgdata.config_files import settings_text
from pagelab.report.tables.table import Table
from pagelab.server.private_server import create_private_cluster

PAGELAB = Path(sys.executable).with_name("pagelab")
SOURCE_PORT, NEW_PORT, PEER_PORT, POOLER_PORT = 5601, 5602, 5603, 5604
RATE, THROUGHPUT_SECONDS = 500, 10
LARGEST_SCALE_FOR_PEER = 200


class Servers(ExitStack):
    """All listen only on sockets in a directory that no other user can enter."""

    def __init__(self):
        super().__init__()
        self.scratch = self.enter_context(scratch_directory(work_place()))
        self.sockets, self.account = self.scratch / "s", server_account()
        self.sockets.mkdir(0o700)
        self.account.give(self.sockets)

    def conninfo(self, port, database="postgres"):
        return f"host={self.sockets} port={port} user=postgres dbname={database}"

    def value(self, port, query):
        with psycopg.connect(self.conninfo(port), autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchone()[0] if cursor.description else None

    def start(self, spec, name, port):
        directory = self.scratch / name
        create_private_cluster(bindir(spec), directory, ["--data-checksums", "--auth=trust"])
        settings = {"listen_addresses": "", "unix_socket_directories": str(self.sockets), "port": str(port)}
        settings |= {"wal_level": "logical", "shared_buffers": "1GB", "max_wal_size": "4GB"}
        with (directory / "postgresql.conf").open("a") as file:
            file.write(settings_text(settings))
        run_program(
            [bindir(spec) / "pg_ctl", "-D", directory, "-l", directory / "log", "start"], self.account
        )
        self.callback(self.stop, name)

    def stop(self, name):
        if (self.scratch / name / "postmaster.pid").exists():
            run_program([bindir("8k") / "pg_ctl", "-D", self.scratch / name, "-mi", "stop"], self.account)

    def start_pooler(self):
        file, users = self.sockets / "pgbouncer.ini", self.sockets / "users"
        users.write_text('"postgres" ""\n')
        file.write_text(
            f"[databases]\npostgres = host={self.sockets} port={SOURCE_PORT}\n[pgbouncer]\n"
            f"listen_port = {POOLER_PORT}\nunix_socket_dir = {self.sockets}\npool_mode = transaction\n"
            f"auth_type = trust\nauth_file = {users}\nadmin_users = postgres\n"
        )
        process = start_process(
            ["/usr/sbin/pgbouncer", file], account=self.account, stderr=subprocess.DEVNULL
        )
        self.enter_context(process)
        self.callback(process.kill)
        time.sleep(1)

    def pgbench(self, port, *options):
        return [bindir("8k") / "pgbench", *options, self.conninfo(port)]

    def throughput(self):
        command = self.pgbench(SOURCE_PORT, "-n", "-c4", "-Mprepared", f"-T{THROUGHPUT_SECONDS}")
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return float(re.search(r"tps = ([\d.]+)", printed)[1])

    @contextmanager
    def load(self):
        """Yield a list that afterwards has the longest gap between any two commits, in seconds."""
        log, gap = self.scratch / f"load-{time.monotonic_ns()}", []
        command = self.pgbench(POOLER_PORT, "-n", "-c8", f"-R{RATE}", "-T100000", "-l", f"--log-prefix={log}")
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                time.sleep(1)
                yield gap
                time.sleep(2)
            finally:
                process.terminate()
            assert process.stderr.read() == "", "a client saw an error"
        lines = next(self.scratch.glob(f"{log.name}.*")).read_text().splitlines()[:-1]
        ends = sorted(int(fields[4]) + int(fields[5]) / 1e6 for fields in map(str.split, lines))
        gap.append(max(later - earlier for earlier, later in itertools.pairwise(ends)))

    def move(self, command, *arguments):
        done = subprocess.run(
            [PAGELAB, "move", command, *arguments, "--json"], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


def seconds_until_peer_follows(servers):
    """The usual way: the schema by pg_dump, then a subscription that copies the rows."""
    with servers.load():
        started = time.monotonic()
        servers.start("4k", "peer", PEER_PORT)
        dump = [bindir("8k") / "pg_dump", "--schema-only", servers.conninfo(SOURCE_PORT)]
        restore = [bindir("8k") / "psql", "-q", servers.conninfo(PEER_PORT)]
        subprocess.run(restore, input=subprocess.check_output(dump), check=True, capture_output=True)
        servers.value(SOURCE_PORT, "CREATE PUBLICATION peer FOR ALL TABLES")
        subscribe = f"CREATE SUBSCRIPTION peer CONNECTION '{servers.conninfo(SOURCE_PORT)}' PUBLICATION peer"
        servers.value(PEER_PORT, subscribe)
        while servers.value(PEER_PORT, "SELECT bool_or(srsubstate <> 'r') FROM pg_subscription_rel"):
            time.sleep(0.2)
        seconds = time.monotonic() - started
    servers.value(PEER_PORT, "DROP SUBSCRIPTION peer")
    servers.value(SOURCE_PORT, "DROP PUBLICATION peer")
    servers.stop("peer")
    return seconds


def measure(scale):
    with Servers() as servers:
        servers.start("8k", "source", SOURCE_PORT)
        subprocess.run(
            servers.pgbench(SOURCE_PORT, "-i", "-IdtGvp", f"-s{scale}"), capture_output=True, check=True
        )
        size = servers.value(SOURCE_PORT, "SELECT pg_database_size('postgres')")
        servers.start_pooler()
        servers.value(SOURCE_PORT, "CHECKPOINT")
        peer = f"{seconds_until_peer_follows(servers):.1f} s" if scale <= LARGEST_SCALE_FOR_PEER else ""
        subprocess.run(["sync"], check=True)

        new, console = servers.scratch / "new", servers.conninfo(POOLER_PORT, "pgbouncer")
        servers.callback(servers.stop, "new")
        with servers.load():
            started = time.monotonic()
            servers.move("start", servers.conninfo(SOURCE_PORT), new, "--block-size=4k", f"--port={NEW_PORT}")
            following = time.monotonic() - started
        while_following = servers.throughput()
        with servers.load() as gap:
            started = time.monotonic()
            pause = servers.move("switch", new, "--pgbouncer", console)["pause_seconds"]
            switching = time.monotonic() - started
        servers.move("back", new, "--skip-comparison")
        servers.move("finish", new)
        alone = servers.throughput()
    times = (f"{following:.1f} s", peer, f"{switching:.1f} s", f"{pause:.2f} s", f"{gap[0]:.2f} s")
    return [format_size(size), *times, f"{while_following:,.0f}", f"{alone:,.0f}"]


if __name__ == "__main__":
    columns = [
        "data",
        "NEW follows",
        "plain replication follows",
        "switch",
        "its pause",
        "longest gap at the clients",
    ]
    columns += ["tps while following", "tps alone"]
    for scale in map(int, sys.argv[1:] or (11, 107, 1070)):
        publish(Table(columns, [measure(scale)], columns[1:]))
