import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pagelab.base.accounts import server_account
from pagelab.build.inventory import find_build
from pagelab.errors import ServerFailed
from pagelab.pgdata.pid_file import server_pid
from pagelab.server.private_server import Server, create_private_cluster
from support import IS_ROOT, copy_build, is_running, output_of, wait_until


@pytest.fixture
def shims(home, scratch, pagelab, monkeypatch):
    pagelab("shims", scratch / "shims")
    monkeypatch.delenv("PAGELAB_HOME")  # They remember it.
    return scratch / "shims"


def test_a_shim_becomes_the_server(shims, home, cluster, scratch):
    directory = cluster("4k")
    (scratch / "etc").mkdir()
    (scratch / "etc/postgresql.conf").write_text(
        f"data_directory = '{directory}'\nhba_file = '{directory}/pg_hba.conf'\nlisten_addresses = ''"
    )
    arguments = ["-D", str(scratch / "etc"), "-k", str(directory), "-c", "cluster_name=a 'b' $c"]
    with subprocess.Popen([shims / "postgres", *arguments], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((directory / "postmaster.opts").exists)
            program = os.readlink(f"/proc/{process.pid}/exe")
            assert re.fullmatch(f"{home}/builds/[^/]*-4k-[^/]*/bin/postgres", program)
            assert Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")[1:-1] == arguments
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_exit_status_and_signals_are_untouched(shims, cluster):
    assert (
        subprocess.run([shims / "pg_ctl", "status", "-D", cluster("8k")], capture_output=True).returncode == 3
    )
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([shims / "psql", "--version"], stdout=writer).returncode == -signal.SIGPIPE
    os.close(writer)


@pytest.mark.parametrize("size", ["4k", pytest.param("32k", marks=pytest.mark.wide)])
def test_backup_tools_need_no_size(shims, home, build, bindir, scratch, size):
    if size == "32k":
        copy_build(build(size), home)
    directory, backup = scratch / "data", scratch / "backup"
    create_private_cluster(bindir(size), directory)
    with Server(bindir(size), directory) as server:
        output_of(shims / "pg_basebackup", "-d", server.conninfo(), "-D", backup, "-c", "fast", "--no-sync")
    assert "successfully verified" in output_of(shims / "pg_verifybackup", backup)
    assert "Bad checksums:  0" in output_of(shims / "pg_checksums", directory)
    segment = min((backup / "pg_wal").glob("0*"))
    assert "rmgr:" in output_of(shims / "pg_waldump", "-n", "1", segment)

    archived = segment.rename(scratch / segment.name)
    refused = subprocess.run([shims / "pg_waldump", archived], capture_output=True, text=True)
    assert (refused.returncode, "--block-size" in refused.stderr) == (2, True)
    assert "rmgr:" in output_of(shims / "pg_waldump", "--block-size", size, "-n", "1", archived)
    assert f"blocksize={size[:-1]}" in output_of(shims / "pg_config", f"--block-size={size}", "--configure")


def test_programs_that_would_not_notice_are_refused_across_sizes(home, cluster, scratch, pagelab):
    small, large = cluster("4k"), cluster("8k")
    for command in (
        ["pg_rewind", "-D", small, "--source-pgdata", large],
        ["pg_combinebackup", small, large, "-o", scratch / "out"],
        ["pg_upgrade", "-d", small, "-D", large],
        ["--build", "8k", "pg_resetwal", small],
    ):
        said = pagelab("exec", *command, status=2).stderr
        assert all(word in said for word in ("across sizes", "4kB", "8kB"))
    with Server(Path(find_build("8k").bindir), large) as server:
        said = pagelab(
            "exec", "pg_rewind", "-D", small, "--source-server", server.conninfo(), status=2
        ).stderr
    assert "8kB in the source server" in said
    twin = cluster("4k", "twin")
    assert "same timeline" in pagelab("exec", "pg_rewind", "-D", small, "--source-pgdata", twin, "-N").stderr


def test_a_bad_pg_control_is_a_clear_error_and_can_be_repaired(home, cluster, scratch, pagelab):
    directory = cluster("4k")
    os.truncate(directory / "global/pg_control", 100)
    assert "It has 100 bytes" in pagelab("exec", "postgres", "-D", directory, status=1).stderr
    assert "add --block-size" in pagelab("exec", "pg_resetwal", "-n", directory, status=1).stderr
    guessed = pagelab("exec", "pg_resetwal", "--block-size", "4k", "-n", directory).stdout
    assert re.search(r"Database block size: +4096", guessed)
    assert "no global/pg_control" in pagelab("exec", "pg_ctl", "-D", scratch, "start", status=2).stderr
    assert 'Did you mean "psql"' in pagelab("exec", "pqsl", status=2).stderr


def test_a_server_can_be_stopped_whatever_became_of_its_pg_control(home, bindir, cluster, pagelab):
    directory = cluster("4k")
    with Server(bindir("4k"), directory):
        pagelab("exec", "pg_ctl", "-D", directory, "status")
        os.truncate(directory / "global/pg_control", 100)
        pagelab("exec", "pg_ctl", "-D", directory, "stop", "-m", "immediate")
        assert not (directory / "postmaster.pid").exists()
    assert "not known whether" in pagelab("builds", "remove", "4k", status=2).stderr


def test_a_cluster_out_of_reach_is_explained(home, cluster, scratch, pagelab):
    (scratch / "closed").mkdir()
    directory = cluster("4k", "closed/c")
    (scratch / "closed").chmod(0o700 if IS_ROOT else 0)
    said = pagelab("exec", "pg_ctl", "-D", directory, "start", status=2).stderr
    (scratch / "closed").chmod(0o700)
    assert ("has mode 700" if IS_ROOT else "Permission denied") in said


def test_a_clients_shim_starts_no_python_until_the_builds_change(shims, home, build, scratch):
    def runs_from(shim):
        return (
            Path(
                output_of(shim, "--version", env=os.environ | {"LD_SHOW_AUXV": "1"})
                .rpartition("AT_EXECFN:")[2]
                .split()[0]
            )
            .parents[1]
            .name
        )

    without_python = scratch / "psql"
    without_python.write_text((shims / "psql").read_text().replace(sys.executable, "/bin/false"))
    without_python.chmod(0o755)
    assert runs_from(shims / "psql") == runs_from(without_python) == build("8k").name
    copy_build(build("8k"), home, "newer", minor=99)
    assert subprocess.run([without_python, "--version"]).returncode == 1
    assert runs_from(shims / "psql") == runs_from(without_python) == "newer"
    assert subprocess.run([without_python, "--version"], env={"PAGELAB_BUILD": "4k"}).returncode == 1
    shutil.rmtree(home / "builds/newer")
    assert runs_from(shims / "psql") == build("8k").name


def test_shims_replace_only_shims(home, scratch, pagelab):
    for _ in range(2):
        pagelab("shims", scratch / "bin")
    assert set(os.listdir(find_build("8k").bindir)) <= set(os.listdir(scratch / "bin"))
    (scratch / "bin/psql").write_text("mine")
    assert "psql" in pagelab("shims", scratch / "bin", status=2).stderr
    assert (scratch / "bin/psql").read_text() == "mine"


def test_a_server_that_ignores_a_clean_stop_is_given_up_on(bindir, cluster):
    server = Server(bindir("4k"), cluster("4k"))
    server.start()
    pid = server.pid
    with server.connect() as connection:
        os.kill(connection.info.backend_pid, signal.SIGSTOP)
        threading.Timer(1, os.kill, [connection.info.backend_pid, signal.SIGCONT]).start()
        with pytest.raises(ServerFailed, match="did not shut down within"):
            server.stop(timeout_seconds=0.1)
    assert not is_running(pid)


def test_restart_moves_to_the_build_that_start_would_choose(home, build, cluster, pagelab):
    directory, old = cluster("4k"), find_build("4k")
    pg_ctl = ["pg_ctl", "-D", directory, "-l", directory / "log"]

    def command_line():
        return Path(f"/proc/{server_pid(directory)}/cmdline").read_text().split("\0")

    def running():
        listed = json.loads(pagelab("builds", "list", "--json").stdout)["builds"]
        return {each["name"]: each["running"] for each in listed if each["running"]}

    assert running() == {}
    pagelab("exec", *pg_ctl, "-o", f"-k {directory} -c listen_addresses= -c work_mem=7MB", "start")
    options = command_line()[1:]
    newer = copy_build(build("4k"), home, "newer", minor=99)
    server = {"pid": server_pid(directory), "directory": str(directory), "restarts_on": "newer"}
    assert running() == {old.name: [server]}
    assert "a restart moves it to newer" in " ".join(pagelab("builds", "list").stdout.split())

    assert "Restarting on build newer" in pagelab("exec", *pg_ctl, "restart").stderr
    assert command_line() == [f"{newer.bindir}/postgres", *options]
    assert list(running()) == ["newer"]

    for choice in (["--build", old.name, *pg_ctl], [*pg_ctl, "-p", f"{old.bindir}/postgres"]):
        pagelab("exec", *choice, "restart")
        assert command_line()[0] == f"{old.bindir}/postgres"

    # What was installed by hand is not in the new build, and the server might not come back without it.
    Path(old.directory, "lib/by_hand.so").touch()
    pid = server_pid(directory)
    assert "It has no by_hand.so" in pagelab("exec", *pg_ctl, "restart", status=2).stderr
    assert server_pid(directory) == pid

    pagelab("exec", *pg_ctl, "stop")
    pagelab("builds", "remove", old.name)
    pagelab("exec", *pg_ctl, "restart")
    assert command_line() == [f"{newer.bindir}/postgres", *options]


def test_the_list_names_a_size_that_an_update_has_left_behind(home, build, scratch, pagelab):
    pagelab("initdb", scratch / "c", "--block-size", "4k", "-N")
    assert "is older" not in pagelab("builds", "list").stdout
    copy_build(build("8k"), home, "newer", minor=99, version="18.99")
    assert "update its clusters, add pg=18.99,block=4k" in " ".join(pagelab("builds", "list").stdout.split())


@pytest.mark.parametrize("action", ["status", "stop", "reload", "promote", "logrotate"])
def test_pg_ctl_answers_as_postgresql_does_when_no_server_runs(
    home, bindir, cluster, scratch, pagelab, action
):
    (scratch / "empty").mkdir()
    (scratch / "file").touch()
    directories = [scratch / "missing", scratch / "empty", scratch / "file", "", cluster("4k")]
    if action != "promote":
        directories.append(cluster("4k", "damaged"))
        os.truncate(scratch / "damaged/global/pg_control", 100)
    statuses = []
    for directory in directories:
        theirs = subprocess.run(
            [bindir("4k") / "pg_ctl", "-D", directory, action],
            capture_output=True,
            text=True,
            cwd=scratch,
            **server_account().subprocess_options(),
        )
        ours = pagelab("exec", "pg_ctl", "-D", directory, action, status=theirs.returncode, cwd=scratch)
        assert (ours.stdout, ours.stderr) == (theirs.stdout, theirs.stderr)
        statuses.append(ours.returncode)
    assert action != "status" or statuses == [4, 4, 1, 4, 3, 3]


def test_a_refusal_is_not_mistaken_for_the_state_of_a_server(empty_home, scratch, pagelab):
    assert "no such directory" in pagelab("exec", "pg_ctl", "status", "-D", scratch / "c", status=4).stderr
    assert "no plain build" in pagelab("exec", "pg_isready", "-h", scratch, status=3).stderr
