"""A server as operators run it: with its own configuration and a logging collector, on a private socket."""

import subprocess
import time

import psycopg
from psycopg.conninfo import make_conninfo

from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program, start_process
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.pid_file import read_pid_file
from pagelab.server.private_server import create_private_cluster
from support import output_of

LOGGING = {
    "logging_collector": "on",
    "log_destination": "stderr,csvlog,jsonlog",
    "log_filename": "server.log",
    "log_rotation_size": "0",
    "log_line_prefix": "%m [%p] %q%u@%d ",
}


class Production:
    wrapper = ()  # A command that runs the server as its user.

    def __init__(self, bindir, directory, settings=None, rules="local all all trust\n"):
        self.bindir, self.directory, self.account = bindir, directory, server_account()
        self.sockets = directory.with_name(f"{directory.name}-s")
        self.sockets.mkdir(0o700, exist_ok=True)
        self.account.give(self.sockets)
        if not directory.exists():
            create_private_cluster(bindir, directory, ["--data-checksums"])
        own = {"listen_addresses": "", "unix_socket_directories": str(self.sockets), "port": "5432"}
        with (directory / "postgresql.conf").open("a") as file:
            file.write(settings_text(own | LOGGING | (settings or {})))
        (directory / "pg_hba.conf").write_text(rules + "local replication all trust\n")

    def __enter__(self):
        command = [*self.wrapper, self.bindir / "postgres", "-D", self.directory]
        account = None if self.wrapper else self.account
        self._process = start_process(command, account=account, cwd="/", stderr=subprocess.DEVNULL)
        while read_pid_file(self.directory).status.strip() not in ("ready", "standby"):
            assert self._process.poll() is None
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._process.send_signal(2)
        self._process.wait()
        time.sleep(0.1)  # The collector writes its last lines after the server has gone.

    def conninfo(self, **parameters):
        return make_conninfo(
            **{"host": str(self.sockets), "port": 5432, "user": "postgres", "dbname": "postgres"} | parameters
        )

    def connect(self, **parameters):
        return psycopg.connect(self.conninfo(**parameters), autocommit=True)

    def run(self, *statements, **parameters):
        with self.connect(**parameters) as connection:
            for statement in statements:
                connection.execute(statement)

    def change(self, **settings):
        self.run(
            *(f"ALTER SYSTEM SET {name} = '{value}'" for name, value in settings.items()),
            "SELECT pg_reload_conf()",
        )
        time.sleep(0.1)

    def pgbench_command(self, *options, **parameters):
        return [self.bindir / "pgbench", *map(str, options), self.conninfo(**parameters)]

    def pgbench(self, *options, **parameters):
        output_of(*self.pgbench_command(*options, **parameters))

    def back_up(self, target, *options):
        target.mkdir(0o700)
        self.account.give(target)
        run_program(
            [self.bindir / "pg_basebackup", "-d", self.conninfo(), "-cfast", "-N", "-D", target, *options],
            self.account,
        )
        return target

    def log(self, suffix):
        return self.directory / "log" / f"server.{suffix}"
