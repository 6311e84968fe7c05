"""Debian's own pg_lsclusters and pg_ctlcluster, on clusters that pagelab has registered."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pagelab.base.home import cache_directory
from pagelab.build.compile.publish import publish
from pagelab.debian.configuration import debian_files
from pagelab.pgdata.config_files import read_settings
from support import PAGELAB, copy_build, output_of, wait_until
from support.moving import Moving, unused_port
from support.namespaces import private_debian

USUAL_CACHE = cache_directory()
STOCK_SERVER = "/usr/lib/postgresql/15/bin/postgres"


@pytest.fixture
def debian(home, build, scratch, monkeypatch):
    monkeypatch.setenv("PAGELAB_CACHE", USUAL_CACHE)  # It has the compiled kernels.
    copy_build(build("4k,pg=15"), home)
    with private_debian(scratch) as machine:
        yield machine


def create_stock(debian, *options):
    debian.run("pg_createcluster", 15, "main", "-p", unused_port(), *options, "--", "--no-sync")


def initdb(debian, directory, name, *options, **more):
    arguments = [directory, "--debian-cluster", name, "--no-sync", *options]
    return debian.pagelab("initdb", *arguments, **more)


def assert_obeys_pg_ctlcluster(debian, cluster, block_size):
    """The cluster is running before, and stopped after."""
    assert debian.statuses()[cluster] == "online"
    assert "server is running" in debian.run("pg_ctlcluster", cluster, "status")
    debian.run("pg_conftool", *cluster.split("/"), "set", "work_mem", "7MB")
    debian.run("pg_ctlcluster", cluster, "reload")
    wait_until(lambda: debian.sql(cluster, "SHOW work_mem") == "7MB")
    debian.run("pg_ctlcluster", cluster, "restart", user="postgres")
    assert debian.sql(cluster, "SHOW block_size") == str(block_size)
    debian.run("pg_ctlcluster", cluster, "stop")
    assert debian.statuses()[cluster] == "down"
    assert "no server running" in debian.run("pg_ctlcluster", cluster, "status", status=3)


def test_beside_a_stock_cluster_of_the_same_major(debian, scratch):
    create_stock(debian)
    options = ["--block-size=4k", "--pg=15", f"--port={unused_port()}", "--start", "--json"]
    made = json.loads(initdb(debian, scratch / "my data", "small", *options))
    assert made["debian_cluster"] == {
        "major": 15,
        "name": "small",
        "configuration": "/etc/postgresql/15/small",
    }
    assert made["commands"]["stop"] == "pg_ctlcluster 15 small stop"
    assert debian.run(*shlex.split(made["commands"]["connect"]), "-Atc", "SHOW block_size") == "4096"

    debian.run("pg_ctlcluster", "15/main", "start")
    assert debian.server_program("15/main") == STOCK_SERVER
    assert debian.server_program("15/small") == f"{made['bindir']}/postgres"
    assert_obeys_pg_ctlcluster(debian, "15/small", 4096)
    assert debian.sql("15/main", "SHOW block_size") == "8192"
    assert debian.run("ls", "/usr/lib/postgresql") == "15"

    assert debian.pagelab("exec", "postgres", "-D", "/etc/postgresql/15/small", "-Cblock_size") == "4096"
    debian.run("pg_renamecluster", 15, "small", "renamed")
    debian.run("pg_ctlcluster", "15/renamed", "start")
    debian.run("pg_dropcluster", "--stop", 15, "renamed")
    assert debian.run("ls", "-A", "/etc/postgresql/15") == "main"


def test_a_major_that_debian_has_not_installed(debian, scratch):
    create_stock(debian, "--start")
    initdb(debian, scratch / "data", "small", "--block-size=4k", f"--port={unused_port()}", "--start")
    # Each cluster gets its own clients, and what names no cluster gets Debian's as before.
    assert " 18." in debian.run("pg_dump", "--cluster", "18/small", "--version", user="nobody")
    assert "Debian" in debian.run("psql", "--cluster", "15/main", "--version", user="nobody")
    assert "Debian" in debian.run("pg_dump", "--version", "-h", scratch)
    assert "dump complete" in debian.run("pg_dump", "--cluster", "18/small", user="postgres")
    assert_obeys_pg_ctlcluster(debian, "18/small", 4096)
    assert debian.statuses() == {"15/main": "online", "18/small": "down"}
    programs = "/usr/lib/postgresql/18/bin"
    assert " 4096" in debian.run(f"{programs}/pg_controldata", scratch / "data")
    assert debian.run("pg_ctlcluster", "--foreground", "-o", "-Cblock_size", "18/small", "start") == "4096"

    # A stock cluster of that major, whose package has been removed, is neither made nor run.
    assert "no initdb program" in debian.run("pg_createcluster", 18, "main", status=1)
    initdb(debian, scratch / "orphan", "orphan", f"--port={unused_port()}")
    debian.run("pg_conftool", 18, "orphan", "pg_ctl.conf", "remove", "pg_ctl_options")
    assert "names no other PostgreSQL" in debian.run("pg_ctlcluster", "18/orphan", "start", status=1)
    assert "names no other" in debian.run("pg_ctlcluster", "--foreground", "18/orphan", "start", status=1)


def test_root_does_not_run_a_client_that_the_clusters_owner_can_change(debian, scratch):
    initdb(debian, scratch / "data", "small", "--block-size=4k")
    own = scratch / "data/bin"
    own.mkdir()
    (own / "psql").write_text("#!/bin/sh\necho my own\n")
    (own / "psql").chmod(0o755)
    debian.run("pg_conftool", 18, "small", "pg_ctl.conf", "set", "pg_ctl_options", "--", f"-p {own}/postgres")
    assert debian.run("psql", "--cluster", "18/small", "--version", user="postgres") == "my own"
    assert "Debian" in debian.run("psql", "--cluster", "18/small", "--version")


def test_a_minor_update_takes_effect_at_the_next_start(debian, home, build, scratch):
    initdb(debian, scratch / "data", "small", "--block-size=4k", f"--port={unused_port()}")
    newer = copy_build(build("4k"), home, "newer", minor=99, version="18.99")
    publish(newer)
    debian.run("pg_ctlcluster", "18/small", "start")
    assert debian.server_program("18/small") == f"{newer.bindir}/postgres"
    debian.run("pg_ctlcluster", "18/small", "stop")

    debian.pagelab("builds", "remove", "newer")
    debian.run("pg_ctlcluster", "18/small", "start")
    assert debian.server_program("18/small") == f"{home}/builds/{build('4k').name}/bin/postgres"


def test_an_installed_tree_needs_no_pagelab(debian, home, scratch):
    debian.pagelab("builds", "install", "4k", "--prefix", scratch / "tree")
    options = ["--bindir", scratch / "tree/bin", f"--port={unused_port()}", "--json"]
    made = json.loads(initdb(debian, scratch / "data", "small", *options))
    assert (made["build"], made["block_size"]) == (None, 4096)
    shutil.rmtree(home)
    debian.run(*shlex.split(made["commands"]["start"]))
    assert debian.server_program("18/small") == f"{scratch}/tree/bin/postgres"
    assert_obeys_pg_ctlcluster(debian, "18/small", 4096)


def test_another_configuration_root(debian, scratch, monkeypatch):
    monkeypatch.setenv("PG_CLUSTER_CONF_ROOT", str(scratch / "etc"))
    made = initdb(debian, scratch / "data", "small", "--block-size=4k", f"--port={unused_port()}", "--start")
    assert f"env PG_CLUSTER_CONF_ROOT={scratch}/etc pg_ctlcluster 18 small stop" in made
    assert_obeys_pg_ctlcluster(debian, "18/small", 4096)
    assert "ready to accept" in (scratch / "data/server.log").read_text()
    assert debian.run("find", "/etc/postgresql", "/var/log/postgresql", "-mindepth", 1) == ""


def test_an_ordinary_user_with_clusters_of_their_own(debian, home, scratch, monkeypatch):
    debian.run("install", "-d", "-o", "nobody", scratch / "own")
    debian.pagelab("builds", "install", "4k,pg=15", "--prefix", scratch / "tree")
    monkeypatch.setenv("PAGELAB_HOME", str(scratch / "own/home"))
    monkeypatch.delenv("PAGELAB_CACHE")
    if subprocess.run(["env", PAGELAB, "--version"], user="nobody", capture_output=True, cwd="/").returncode:
        pytest.skip("this pagelab is private to root")
    arguments = [scratch / "own/data", "mine", "--bindir", scratch / "tree/bin", f"--port={unused_port()}"]
    assert "needs root" in initdb(debian, *arguments, user="nobody", status=2)
    monkeypatch.setenv("PG_CLUSTER_CONF_ROOT", str(scratch / "own/etc"))
    initdb(debian, *arguments, "--start", user="nobody")
    try:
        assert debian.statuses() == {"15/mine": "online"}
        psql = ["psql", "--cluster=15/mine", "-XAtc", "SHOW block_size", "postgres"]
        assert debian.run(*psql, user="nobody") == "4096"
    finally:
        debian.run("pg_ctlcluster", "15/mine", "stop", user="nobody")


def test_a_stopped_clusters_port_is_not_taken(debian, scratch):
    for name in ("one", "two"):
        initdb(debian, scratch / name, name, "--block-size=4k")
    ports = {debian.run("pg_conftool", "-s", 18, name, "show", "port") for name in ("one", "two")}
    assert len(ports) == 2


def test_what_cannot_be_registered_is_refused_before_the_work(debian, scratch, monkeypatch):
    create_stock(debian)
    unbuilt = ["--block-size=2k", "--pg=15"]
    for name, error in (("main", "exists already"), ("a-b", "dash"), ("../x", "invalid"), ("", "invalid")):
        assert error in initdb(debian, scratch / "new", name, *unbuilt, status=2)
        convert = ["convert", "/etc/postgresql/15/main", scratch / "new", "--block-size=2k"]
        assert error in debian.pagelab(*convert, "--debian-cluster", name, status=2)
    assert "exists already" in debian.pagelab(*convert, "--check", "--debian-cluster=main", status=2)
    auto = ["--block-size=auto", "--pg=15"]
    assert "exists already" in initdb(debian, scratch / "new", "main", *auto, status=2)
    assert "through a shell" in initdb(debian, scratch / "a$b", "small", *unbuilt, status=2)
    monkeypatch.setenv("PAGELAB_HOME", str(scratch / "my home"))
    assert "no way to write a space" in initdb(debian, scratch / "new", "small", *unbuilt, status=2)
    debian.run("mount", "-o", "remount,ro", "/usr/lib/postgresql")
    assert "postgresql-18 is not installed" in initdb(debian, scratch / "new", "small", "--pg=18", status=2)
    assert sorted(path.name for path in scratch.glob("[!.]*")) == ["home", "stock"]
    assert debian.statuses() == {"15/main": "down"}


def test_converting_debians_cluster_and_back(debian, scratch):
    create_stock(debian, "-o", "primary_conninfo=password=s3cret", "--start")
    debian.run("sh", "-c", "echo \"MINE = 'kept'\" >>/etc/postgresql/15/main/environment")
    debian.sql("15/main", "CREATE TABLE t AS SELECT 42 AS answer")
    debian.run("pg_ctlcluster", "15/main", "stop")
    fingerprint = ("sh", "-c", "cat /etc/postgresql/15/main/*.conf | cksum")
    before = debian.run(*fingerprint)

    arguments = ["/etc/postgresql/15/main", scratch / "new", "--block-size=4k", "--debian-cluster=small"]
    printed = debian.pagelab("convert", *arguments)
    assert "Start it:\n  pg_ctlcluster 15 small start\n" in printed
    assert 'write "auto" in /etc/postgresql/15/small/start.conf' in printed
    assert debian.run("tail", "-1", "/etc/postgresql/15/small/start.conf") == "manual"
    assert debian.run(*fingerprint) == before
    assert "s3cret" not in debian.run("cat", "/etc/postgresql/15/small/postgresql.conf", user="nobody")
    assert "MINE" in debian.run("cat", "/etc/postgresql/15/small/environment")

    debian.run("pg_ctlcluster", "15/small", "start")
    assert debian.statuses() == {"15/main": "down", "15/small": "online"}
    settings = "SELECT answer, current_setting('cluster_name'), current_setting('primary_conninfo') FROM t"
    assert debian.sql("15/small", settings) == "42|15/small|password=s3cret"
    assert_obeys_pg_ctlcluster(debian, "15/small", 4096)

    back = ["--bindir=/usr/lib/postgresql/15/bin", "--debian-cluster=back", "--json"]
    done = json.loads(debian.pagelab("convert", scratch / "new", scratch / "back", *back))
    assert "Type=notify" in done["systemd_unit"]  # Debian's server has that, and no headers to say so.
    debian.run(*shlex.split(done["commands"]["start"]))
    assert debian.server_program("15/back") == STOCK_SERVER
    assert debian.sql("15/back", settings) == "42|15/back|password=s3cret"


def test_a_converted_cluster_keeps_what_its_owner_chose(debian, scratch):
    create_stock(debian, "--start-conf=manual")
    old, new = "/etc/postgresql/15/main", "/etc/postgresql/15/small"
    lines = "# The PIN is 4711.\\nevent_source = hush\\n"
    debian.run("sh", "-c", f"printf '{lines}' | install -m600 -o postgres /dev/stdin {old}/conf.d/own.conf")
    debian.run("sh", "-c", f"echo \"pg_ctl_options = '-t 300 -o -B1000 -c'\" >{old}/pg_ctl.conf")

    debian.pagelab("convert", old, scratch / "new", "--block-size=4k", "--debian-cluster=small")
    public = debian.run("cat", f"{new}/postgresql.conf", user="nobody")
    assert ("4711" in public, "hush" in public, "shared_buffers" in public) == (False, False, True)
    assert debian.run("tail", "-1", f"{new}/start.conf") == "manual"
    assert debian.run("tail", "-1", f"{new}/pg_ctl.conf").endswith("/postgres -t 300 -c'")
    debian.run("pg_ctlcluster", "15/small", "start")
    assert debian.sql("15/small", "SHOW event_source") == "hush"


def test_a_build_is_kept_for_a_cluster_whose_data_has_moved(debian, scratch):
    initdb(debian, scratch / "data", "small", "--block-size=4k", "--pg=15")
    (scratch / "data").rename(scratch / "moved")
    debian.run("pg_conftool", 15, "small", "set", "data_directory", scratch / "moved")
    assert f'"{scratch}/moved"' in debian.pagelab("builds", "remove", "4k,pg=15", status=2)


@pytest.fixture
def moving(debian, bindir, scratch):
    with Moving(bindir("8k"), scratch, databases=("postgres",)) as made:
        made.prefix = debian.prefix
        yield made


def test_a_move(debian, moving, scratch):
    initdb(debian, scratch / "other", "taken")
    for command in ("check", "start"):
        assert "exists already" in moving.move(command, "--debian-cluster=taken", status=2)
    assert moving.leftovers("source") == []

    assert moving.move("start", "--debian-cluster=small")["debian_cluster"]["name"] == "small"
    assert "cannot be changed" in moving.move("start", "--debian-cluster=another", status=2)
    assert debian.statuses()["18/small"] == "online"
    debian.run("pg_ctlcluster", "18/small", "restart")
    moving.run("source", "UPDATE counter SET writes = 7")
    moving.move("switch")
    assert moving.run("new", "SELECT writes, current_setting('block_size') FROM counter") == [(7, "4096")]
    moving.move("finish")
    assert moving.leftovers("new") == []
    assert "pagelab_move" not in debian.run("cat", "/etc/postgresql/18/small/pg_hba.conf")
    assert debian.run("tail", "-1", "/etc/postgresql/18/small/start.conf") == "auto"


@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_an_aborted_move_does_not_start_at_boot(debian, moving, scratch, is_killed):
    (scratch / "deaths").touch()
    dying = (sys.executable, Path(__file__).parents[1] / "move/dying.py", scratch / "deaths")
    while True:
        process = moving.launch("start", "--debian-cluster=small", program=dying if is_killed else (PAGELAB,))
        printed = process.communicate()
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL, printed
    assert debian.pagelab("move", "abort", moving.new).endswith("deleted:\n  pg_dropcluster 18 small")
    assert debian.run("pg_lsclusters", "-h", "-s").split()[3] == "down,manual"
    debian.run("pg_dropcluster", 18, "small")
    assert not moving.new.exists()
    assert moving.move("status")["debian_cluster"] is None


def test_debians_parser_reads_the_configuration_as_the_server_does(scratch):
    (scratch / "postgresql.conf").write_text(
        "seq_page_cost = .5\ncommit_delay +5\nsearch_path = _mine\nmy.name = café\nwork_mem=8MB # fine\r\n"
        "application_name = 'it\\'s'\n"
        "archive_command = 'PGPASSWORD=s3cret copy %p'\narchive_command = 'true'\n"
        "# Of the source: primary_conninfo = 'password=s3cret'\ncron.api_key = s3cret\nport = 5999\n"
        "mine.licence = s3cret\n#restore_command = 'curl -u me:s3cret'\nmine.limit = 10MB\n"
    )
    (scratch / "pg_hba.conf").write_text('local @"conf-files/a b" x,@names,@/etc/all peer # @not\n')
    wanted = read_settings(scratch / "postgresql.conf")
    files = debian_files(scratch, scratch, {}, {})
    assert "s3cret" not in files.main
    assert "mine.limit" in files.main
    assert files.rules["pg_hba.conf"] == (
        f'local @"{scratch}/conf-files/a b" x,@"{scratch}/names",@/etc/all peer # @not\n'
    )
    (scratch / "postgresql.conf").write_text(files.main)
    (scratch / "private.conf").write_text(files.private)
    assert read_settings(scratch / "postgresql.conf").items() >= wanted.items()
    script = 'my %c = PgCommon::read_conf_file($ARGV[0]); print "$_=$c{$_}\\n" for keys %c'
    printed = output_of("perl", "-MPgCommon", "-e", script, scratch / "postgresql.conf")
    assert dict(line.split("=", 1) for line in printed.splitlines()).items() >= wanted.items()
