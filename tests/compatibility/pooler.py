"""PgBouncer, judged by pgbench in two pool modes, and by a dump and a restore through it."""

import shutil
import subprocess

from compatibility.trial import require
from pagelab.base.accounts import server_account
from pagelab.base.processes import start_process
from support import wait_until

_STATE = (
    "SELECT (SELECT sum(abalance) FROM pgbench_accounts) - sum(delta), count(*),"
    " (SELECT sum(hashtext(a::text)) FROM pgbench_accounts a) FROM pgbench_history"
)


def pgbouncer(trial):
    program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
    trial.version = trial.run(program, "--version").split()[1]
    with trial.server() as server:
        trial.run("createdb", "copy")
        sockets, target = trial.new_directory("sockets"), f"host={server.socket_directory} user=postgres"
        (settings := trial.directory / "pgbouncer.ini").write_text(
            f"[databases]\nsession = {target} dbname=postgres\ncopy = {target}\n"
            f"transaction = {target} dbname=postgres pool_mode=transaction pool_size=2\n"
            f"[pgbouncer]\nunix_socket_dir = {sockets}\nlisten_port = 5432\nauth_type = any\n"
        )
        with start_process(
            [program, settings], account=server_account(), stderr=subprocess.DEVNULL
        ) as pooler:
            try:
                wait_until((sockets / ".s.PGSQL.5432").exists)
                trial.environment["PGHOST"] = str(sockets)
                trial.run("pgbench", "--initialize", "--quiet", "session")
                for mode, protocol in (("session", "prepared"), ("transaction", "extended")):
                    trial.run("pgbench", "-n", "--client=4", "--transactions=250", "-M", protocol, mode)
                trial.run("pg_dump", "--format=custom", "--file=dump", "session")
                trial.run("pg_restore", "--dbname=copy", "--exit-on-error", "dump")
                original, copy = (trial.run("psql", "-XAtc", _STATE, name) for name in ("session", "copy"))
            finally:
                pooler.kill()
    require(original.startswith("0|2000|"), "the balances are wrong")
    require(original == copy, "the restored rows differ")
    return "works"
