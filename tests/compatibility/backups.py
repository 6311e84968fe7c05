"""Backup tools, judged by full, incremental and point-in-time restores.

The table is larger than a segment, since a page's checksum depends on the number of pages in a segment.
"""

import json
import re
import shutil
import sys

from compatibility.trial import Failed, require
from pagelab.base.accounts import server_account
from pagelab.build.sources.providers.apt import DebianArchive
from pagelab.errors import PagelabError
from support import wait_until

_TABLE_BYTES = 1100 << 20
_DIGEST = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM t"


def pgbackrest(trial):
    """The newest release that Debian's mirror has, built from its source."""
    build = trial.tools / "pgbackrest"
    if not (build / "src/pgbackrest").exists():
        source = trial.new_directory("source")
        trial.run("tar", "--strip-components=1", "-xf", _newest_source(trial, "pgbackrest"), cwd=source)
        trial.run("env", "PATH=/usr/bin:/bin", "meson", "setup", "--buildtype=plain", build, cwd=source)
        trial.run("ninja", "-j2", "-C", build, "src/pgbackrest")
    return _back_up_and_restore(trial, _PgBackRest(trial, build / "src/pgbackrest"))


def packaged_pgbackrest(trial):
    """The release in this system's own package, which is unpacked and not installed."""
    trial.run("apt-get", "download", "pgbackrest")
    trial.run("dpkg-deb", "--extract", *trial.directory.glob("*.deb"), "package")
    return _back_up_and_restore(trial, _PgBackRest(trial, trial.directory / "package/usr/bin/pgbackrest"))


def barman_with_rsync(trial):
    return _back_up_and_restore(trial, _Barman(trial, "local-rsync"))


def barman_with_pg_basebackup(trial):
    return _back_up_and_restore(trial, _Barman(trial, "postgres"))


def _back_up_and_restore(trial, tool):
    block_size = trial.build.format.block_size
    with trial.server(archive_mode="on", **tool.settings) as server, server.connect() as connection:

        def change(remainder):
            connection.execute(f"UPDATE t SET n = n + 1 WHERE id % 500 = {remainder}")
            connection.execute(f"DELETE FROM t WHERE id % 5000 = {remainder}")
            return connection.execute(_DIGEST).fetchone()

        tool.prepare(server)
        # With this fill factor each page holds one row, so the table is large but quick to make.
        connection.execute(
            "CREATE EXTENSION amcheck;"
            "CREATE TABLE t (id int PRIMARY KEY, n int, pad text) WITH (fillfactor = 10);"
            f"INSERT INTO t SELECT id, 0, rpad(id::text, {block_size // 18}, md5(id::text))"
            f" FROM generate_series(1, {_TABLE_BYTES // block_size}) id"
        )
        require(connection.execute("SELECT pg_relation_size('t') > 2 ^ 30").fetchone()[0], "one segment")
        cases = [("full", change(1), full := tool.back_up(None), None)]
        cases.append(("incremental", change(2), incremental := tool.back_up(full), None))
        cases.append(
            ("point-in-time", change(3), incremental, connection.execute("SELECT now()::text").fetchone()[0])
        )
        change(4)
        [last] = connection.execute("SELECT pg_walfile_name(pg_switch_wal())").fetchone()
        archived = "SELECT last_archived_wal >= %s FROM pg_stat_archiver"
        wait_until(lambda: connection.execute(archived, [last]).fetchone()[0], 600)
        tool.finish()
        for kind, expected, backup, time in cases:
            tool.restore(backup, time, restored := trial.new_directory("restored"))
            _check_restored(trial, kind, restored, expected)
            shutil.rmtree(restored)
    return "all three restore"


def _check_restored(trial, kind, directory, expected):
    with (
        trial.server(directory, hot_standby="off", archive_mode="off") as server,
        server.connect() as connection,
    ):
        require(connection.execute(_DIGEST).fetchone() == expected, f"the {kind} restore has other rows")
        trial.run("pg_amcheck", "--heapallindexed", "postgres")
    trial.run("pg_checksums", "--check", directory, as_server=True)


class _PgBackRest:
    def __init__(self, trial, program):
        self._trial, self._file = trial, trial.directory / "pgbackrest.conf"
        self._command = [str(program), f"--config={self._file}", "--stanza=main"]
        self.settings = {"archive_command": " ".join([*self._command, "archive-push %p"])}
        trial.version = trial.run(program, "version").split()[-1]

    def prepare(self, server):
        place = self._trial.new_directory("pgbackrest")
        has_block_incremental = _numbers(self._trial.version) >= [2, 46]
        self._file.write_text(
            f"[global]\nrepo1-path={place}/repository\nlock-path={place}/lock\nspool-path={place}/spool\n"
            "log-level-file=off\nstart-fast=y\ncompress-type=lz4\nrepo1-retention-full=9\narchive-timeout=600\n"
            + ("repo1-bundle=y\nrepo1-block=y\n" if has_block_incremental else "")
            + f"[main]\npg1-path={server.directory}\npg1-user=postgres\n"
            f"pg1-socket-path={server.socket_directory}\n"
        )
        self._run("stanza-create")

    def back_up(self, parent):
        self._run("backup", "--checksum-page", f"--type={'incr' if parent else 'full'}")
        backup = json.loads(self._run("info", "--output=json"))[0]["backup"][-1]
        require(backup["error"] is False, "it takes good pages for damaged ones")
        require(backup["prior"] == parent, "the backup is not incremental")
        return backup["label"]

    def finish(self):
        self._run("verify")

    def restore(self, backup, time, directory):
        target = ["--type=time", f"--target={time}"] if time else ["--type=immediate"]
        self._run("restore", f"--set={backup}", f"--pg1-path={directory}", *target, "--target-action=promote")

    def _run(self, *arguments):
        return self._trial.run(*self._command, *arguments, as_server=True)


class _Barman:
    """Barman runs on the system's Python, which the servers' user can reach."""

    def __init__(self, trial, method):
        self._trial, self._method, self._file = trial, method, trial.directory / "barman.conf"
        if not (library := trial.tools / "barman").exists():
            trial.run(sys.executable, "-m", "pip", "install", "--no-deps", f"--target={library}", "barman")
        trial.environment["PYTHONPATH"] = str(library)
        self._home, incoming = trial.new_directory("barman"), trial.new_directory("incoming")
        self._incoming = incoming
        self.settings = {"archive_command": f"cp %p {incoming}/%f.tmp && mv {incoming}/%f.tmp {incoming}/%f"}
        if method == "postgres":
            self.settings["summarize_wal"] = "on"
        trial.version = self._run("--version").split()[0]

    def prepare(self, server):
        address = f"host={server.socket_directory} user=postgres dbname=postgres"
        self._file.write_text(
            f"[barman]\nbarman_user = {server_account().name}\nbarman_home = {self._home}\n"
            f"log_file = {self._home}/log\npath_prefix = {self._trial.bindir}\n"
            f"[main]\ndescription = trial\nconninfo = {address}\nstreaming_conninfo = {address}\n"
            f"archiver = on\nincoming_wals_directory = {self._incoming}\nimmediate_checkpoint = true\n"
            f"backup_method = {self._method}\nbackup_options = concurrent_backup\ncheck_timeout = 600\n"
            f"staging_path = {self._home}/staging\nstaging_location = local\n"
            + ("reuse_backup = link\n" if self._method != "postgres" else "")
        )
        with server.connect() as connection:
            connection.execute("CREATE TABLE first ()")
        self._run("switch-wal", "--force", "--archive", "--archive-timeout=300", "main")

    def back_up(self, parent):
        incremental = ["--incremental", parent] if parent and self._method == "postgres" else []
        output = self._run("backup", "--wait", *incremental, "main")
        return re.search(r"/base/(\d{8}T\d{6})", output)[1]

    def finish(self):
        self._run("archive-wal", "main")

    def restore(self, backup, time, directory):
        target = f"--target-time={time}" if time else "--target-immediate"
        self._run("restore", target, "--target-action=promote", "main", backup, directory)

    def _run(self, *arguments):
        command = ["/usr/bin/python3", "-c", "from barman.cli import main; main()", "-c", self._file]
        return self._trial.run(*command, *arguments, as_server=True)


def _newest_source(trial, name):
    archive = DebianArchive(trial.directory)
    for package in sorted(archive.named(name), key=lambda one: _numbers(one.version), reverse=True):
        try:
            return archive.fetch(package)
        except PagelabError as error:
            trial.note(error.message)
    raise Failed(f"the mirror has no source of {name}")


def _numbers(version):
    return [int(part) for part in re.findall(r"\d+", version)]
