"""The new cluster's configuration stands alone, and means what the old one meant."""

import json
import shlex
import shutil
import stat

import pytest
from judging import DEBIAN_15, assert_checksums, fingerprint, one, one_of, serve

from pagelab import convert_cluster
from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program
from pagelab.pgdata.control import read_control
from pagelab.server.private_server import create_private_cluster
from support import output_of

IN_BYTES = """select name, setting::bigint * pg_size_bytes(unit) from pg_settings
    where unit ~ '^[0-9]+kB$' and context <> 'internal'
    and name not in ('transaction_buffers', 'subtransaction_buffers', 'commit_timestamp_buffers')
    order by 1"""


def test_a_debian_layout_becomes_self_contained(old_with, scratch, bindir, pagelab):
    old = old_with(
        "alter database postgres set temp_buffers = 2000",
        "alter role postgres set effective_cache_size = 65536",
        "create function f() returns text language sql set work_mem = 5000"
        " set min_parallel_table_scan_size = 100 as $$"
        " select current_setting('min_parallel_table_scan_size') $$",
        "create table t (a text) with (toast_tuple_target = 8000); create index on t using hash (a)",
        "alter system set backend_flush_after = 16",
    )
    etc = scratch / "etc's main"
    (etc / "conf.d").mkdir(parents=True)
    for name in ("postgresql.conf", "pg_hba.conf", "pg_ident.conf"):
        (old / name).unlink()
    quoted = str(etc).replace("'", "''")
    (etc / "postgresql.conf").write_text(
        f"data_directory = '{old}'\t# Debian's way\r\nhba_file = '{quoted}/rules.conf'\n"
        f"external_pid_file = '{scratch}/old.pid'\nshared_buffers = 99\ninclude_dir 'conf.d'\n"
        f"include_if_exists = 'absent.conf'\nlog_directory = '{old}/logs'\n"
        f"ssl_key_file = '{quoted}/server.key'\n"
        f"archive_mode = on\narchive_command = 'touch {scratch}/archived'\n"
        f"listen_addresses = ''\nunix_socket_directories = '{old}'\n"
    )
    (etc / "conf.d/memory.conf").write_text("Shared_Buffers 16384 # blocks\n")
    (etc / "rules.conf").write_text('include "more.conf"\n')
    (etc / "more.conf").write_text("local all @admins trust # @nobody\n")
    (etc / "admins").write_text("postgres\n")
    (etc / "server.key").write_text("secret")
    (old / "certificate.crt").write_text("mine")
    old.chmod(0o750)
    with (
        serve(bindir("8k"), old, config_file=etc / "postgresql.conf") as server,
        server.connect() as connection,
    ):
        wanted = connection.execute(IN_BYTES).fetchall()
    before = fingerprint(old)

    done = json.loads(pagelab("convert", etc, scratch / "new", "--block-size", "4k", "--json").stdout)
    new = scratch / "new"
    shutil.rmtree(etc)
    assert "archive" in [one["kind"] for one in done["warnings"]]
    assert not (scratch / "archived").exists()
    unit = dict(line.split("=", 1) for line in done["systemd_unit"].splitlines() if "=" in line)
    assert (
        output_of("env", *shlex.split(f"{unit['Environment']} {unit['ExecStart']}"), "-Cblock_size") == "4096"
    )
    assert [(new / name).read_text() for name in ("conf-files/server.key", "certificate.crt")] == [
        "secret",
        "mine",
    ]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [new, *new.rglob("*")]}
    assert modes == {0o750, 0o640, 0o600}
    assert {path.stat().st_uid for path in new.rglob("*")} == {old.stat().st_uid}

    output_of(*shlex.split(done["commands"]["start"]))
    try:
        psql = [bindir("4k") / "psql", "-XAt", "-h", new, "-U", "postgres", "-c"]
        assert output_of(*psql, "show log_directory") == f"{new}/logs"
        assert output_of(*psql, "select f(), current_setting('shared_buffers')") == "800kB|128MB"
        assert output_of(*psql, "select reloptions from pg_class where relname = 't'") == ""
        assert output_of(*psql, IN_BYTES).split() == [f"{name}|{size}" for name, size in wanted]
    finally:
        output_of(*shlex.split(done["commands"]["stop"]))
    assert fingerprint(old) == before
    assert done["commands"]["convert_back"].endswith("DIR --block-size 8k")


def test_the_way_back_leads_to_the_users_own_server(old_with, scratch, bindir, pagelab):
    old, installed = old_with(), scratch / "my pg/bin"
    installed.parent.mkdir()
    installed.symlink_to(bindir("8k"))
    (old / "postmaster.opts").write_text(f'{installed}/postgres "-D" "{old}"\n')
    done = json.loads(pagelab("convert", old, scratch / "new", "--block-size=4k", "--json").stdout)
    back = shlex.split(done["commands"]["convert_back"])
    assert back[-2:] == ["--bindir", str(installed)]
    output_of(*back, cwd=scratch)
    assert read_control(scratch / "DIR").format == read_control(old).format


def test_checksums_go_on_and_the_configuration_is_the_one_last_used(old_with, scratch, bindir, pagelab):
    old = old_with()
    (scratch / "used.conf").write_text("work_mem = 77MB\n")
    (scratch / "pg_hba.conf").write_text("local all all trust\n")
    options = ["-D", old, "-c", f"config_file={scratch}/used.conf", "-p", 5]
    (old / "postmaster.opts").write_text("postgres" + "".join(f' "{word}"' for word in options))
    run_program([bindir("8k") / "pg_checksums", "--disable", "--no-sync", old], server_account())
    (scratch / "new").mkdir()
    said = pagelab("convert", old, scratch / "new", "--data-checksums", "--bindir", bindir("4k")).stdout
    assert "4kB blocks, checksums on" in said
    assert "To roll back" in said
    assert "port = '5'\n" in (scratch / "new/postgresql.conf").read_text()
    assert (scratch / "new/postgresql.conf").read_text().startswith("work_mem = 77MB\n")
    assert (scratch / "new/pg_hba.conf").read_text() == (old / "pg_hba.conf").read_text()
    assert_checksums(bindir("4k"), scratch / "new")


@pytest.mark.wide
def test_growing_keeps_bytes_wal_segments_and_checksums(scratch, bindir):
    old = scratch / "old"
    create_private_cluster(
        bindir("8k"), old, ["--wal-segsize=64", "--data-checksums", "-c", "shared_buffers=16384"]
    )
    (old / "postgresql.auto.conf").write_text("temp_buffers = '800kB'\n")
    done = convert_cluster(old, scratch / "new", block_size="32k")
    assert "temp_buffers cannot keep its size" in [one.reason for one in done.warnings]
    with serve(bindir("32k"), scratch / "new") as server, server.connect() as connection:
        names = (
            "shared_buffers",
            "wal_segment_size",
            "data_checksums",
            "temp_buffers",
            "effective_cache_size",
        )
        assert [one(connection, f"show {name}") for name in names] == ["128MB", "64MB", "on", "3200kB", "4GB"]


@pytest.mark.wide
def test_debians_own_cluster(scratch, bindir, pagelab):
    """Made by pg_createcluster, with its configuration in a directory of this test's."""
    account = server_account()
    home = scratch / "debian"
    home.mkdir()
    account.give(home)
    options = [
        "-d",
        home / "data",
        "-l",
        home / "log",
        "-s",
        home,
        "--locale=C.UTF-8",
        "-o",
        "ssl=off",
        "-p",
        "5432",
    ]
    run_program(
        [
            "env",
            f"PG_CLUSTER_CONF_ROOT={home}/etc",
            "pg_createcluster",
            *options,
            "15",
            "shop",
            "--",
            "-U",
            "postgres",
        ],
        account,
    )
    etc = home / "etc/15/shop"
    with (
        serve(
            DEBIAN_15, home / "data", config_file=etc / "postgresql.conf", external_pid_file=home / "pid"
        ) as server,
        server.connect() as connection,
    ):
        connection.execute(
            "create table t as select g, md5(g::text) from generate_series(1, 50000) g;"
            "create index on t (md5)"
        )
    said = pagelab("convert", home / "data", scratch / "new", "--block-size=4k", "--verify").stdout
    assert "start.conf" in said
    assert read_control(scratch / "new").checksum_version == 0
    pagelab("convert", scratch / "new", scratch / "back", "--block-size=8k", "--bindir", DEBIAN_15)
    for programs, cluster in ((bindir("4k,pg=15"), "new"), (DEBIAN_15, "back")):
        with serve(programs, scratch / cluster) as server:
            assert one_of(server, "select g from t where md5 = md5('777')") == 777
