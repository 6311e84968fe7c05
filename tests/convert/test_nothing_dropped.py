"""What the old cluster has besides its relations reaches the new one, or is named."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from judging import blockers_of, client, one_of, serve

from pagelab import Refused, check_conversion, convert_cluster
from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program
from support import PAGELAB, wait_until
from support.histories import copy_cluster


def started_once_with(bindir, directory, options, cwd):
    """Start and stop the server as an operator would, on a socket beside its data."""
    pg_ctl = [bindir / "pg_ctl", "-D", directory, "-l", directory / "logfile", "-w"]
    run_program([*pg_ctl, "-o", f"-h '' -k {directory} {options}", "start"], server_account(), cwd=cwd)
    run_program([*pg_ctl, "stop"], server_account())


def test_the_recorded_command_line_counts_as_configuration(old_with, scratch, bindir):
    old = old_with("alter system set work_mem = '1MB'")
    (old / "pg_hba.conf").write_text("local all all trust\n")
    (old / "strict.conf").write_text("local all all scram-sha-256\n")
    started_once_with(bindir("8k"), old, "-c hba_file=strict.conf -p 6543 --work-mem=3MB -B 2000", cwd=old)
    convert_cluster(old, new := scratch / "new", block_size="4k")
    pg_ctl = [bindir("4k") / "pg_ctl", "-D", new, "-l", new / "logfile", "-w"]
    run_program([*pg_ctl, "start"], server_account())
    try:
        with pytest.raises(psycopg.OperationalError, match="no password supplied"):
            psycopg.connect(host=str(new), port=6543, user="postgres")
    finally:
        run_program([*pg_ctl, "stop"], server_account())
    with serve(bindir("4k"), new) as server:
        assert (one_of(server, "show work_mem"), one_of(server, "show shared_buffers")) == ("3MB", "16000kB")
    (old / "strict.conf").unlink()
    with pytest.raises(Refused, match=r'strict\.conf" is missing'):
        check_conversion(old, block_size="4k")


def test_a_separate_wal_directory_needs_a_place_or_consent(old_with, scratch, bindir):
    old = old_with()
    (old / "pg_wal").rename(scratch / "wal")
    (old / "pg_wal").symlink_to(scratch / "wal")
    assert blockers_of(old, scratch / "new", block_size="4k") == [("wal-inside", None)]
    for taken in (scratch / "wal", scratch / "new/wal", scratch):
        assert blockers_of(old, scratch / "new", block_size="4k", waldir=taken) == [("wal-directory", None)]
    convert_cluster(old, scratch / "inside", block_size="4k", accept="wal-inside")
    assert not (scratch / "inside/pg_wal").is_symlink()

    killed = """if True:
        import os, sys, pagelab
        def die(step): getattr(step, "label", "").startswith("Syncing") and os._exit(9)
        pagelab.convert_cluster(*sys.argv[1:3], block_size="4k", waldir=sys.argv[3], progress=die)"""
    assert (
        subprocess.run([sys.executable, "-c", killed, old, scratch / "new", scratch / "new-wal"]).returncode
        == 9
    )
    assert blockers_of(old, scratch / "other", block_size="4k", waldir=scratch / "new-wal")
    convert_cluster(old, scratch / "new", block_size="4k", waldir=scratch / "new-wal")
    assert (scratch / "new/pg_wal").readlink() == scratch / "new-wal"
    assert not list((scratch / "new-wal").glob(".*"))
    with serve(bindir("4k"), scratch / "new") as server:
        assert one_of(server, "select pg_current_wal_lsn() > '10000/0'")


def test_files_of_extensions_and_settings_that_count_blocks(old_with, scratch, bindir):
    old = old_with("alter system set max_notify_queue_pages = 1000")
    names = [
        "base/dict_custom.txt",
        "base/5/ext_keys.map",
        "base/5/ext/1.bin",
        "global/keys",
        "pg_logical/mine",
    ]
    for name in [*names, "pg_replslot/.DS_Store", "base/5/pgsql_tmp/1"]:
        (old / name).parent.mkdir(exist_ok=True)
        (old / name).write_text(name)
    convert_cluster(old, scratch / "new", block_size="4k")
    assert [(scratch / "new" / name).read_text() for name in names] == names
    assert not (scratch / "new/base/5/pgsql_tmp").exists()
    with serve(bindir("4k"), scratch / "new") as server:
        assert one_of(server, "show max_notify_queue_pages") == "2000"
        assert one_of(server, "show bgwriter_lru_maxpages") == "200"


def test_an_edited_dictionary_file_blocks_until_it_is_copied(home, scratch, pristine, pagelab):
    [old_build] = home.glob("builds/*-8k-*")
    for rules in home.glob("builds/*/share/**/unaccent.rules"):
        content = rules.read_text()
        rules.unlink()  # It is a hard link into the real build.
        rules.write_text(content + ("q\tk\n" if rules.is_relative_to(old_build) else ""))
    old = copy_cluster(pristine, scratch / "old")
    with serve(old_build / "bin", old) as server, server.connect() as connection:
        connection.execute("create extension unaccent")
    said = pagelab("convert", old, scratch / "new", "--block-size=4k", status=2).stderr
    subprocess.run(shlex.split(re.search(r"cp \S+ \S+", said)[0]), check=True)
    done = json.loads(pagelab("convert", old, scratch / "new", "--block-size=4k", "--json").stdout)
    with serve(Path(done["bindir"]), scratch / "new") as server:
        assert one_of(server, "select unaccent('qé')") == "ke"


def test_a_subscription_waits_so_that_the_way_back_loses_nothing(old_with, pristine, scratch, bindir):
    workers = {"max_logical_replication_workers": 2}
    publisher = copy_cluster(pristine, scratch / "publisher")
    with serve(bindir("8k"), publisher, wal_level="logical") as source, source.connect() as publishing:
        publishing.execute("create table t (id int); create publication p for table t")
        address = source.conninfo().replace("'", "''")
        subscribe = (
            f"create subscription \"my feed\" connection '{address}' publication p with (slot_name = feed)"
        )
        old = old_with("create table t (id int)", subscribe, **workers)
        [warning] = [
            one
            for one in convert_cluster(old, scratch / "new", block_size="4k").warnings
            if "feed" in one.reason
        ]
        publishing.execute("insert into t values (1)")
        with serve(bindir("4k"), scratch / "new", **workers) as server:
            assert not one_of(server, "select subenabled from pg_subscription")
        with serve(bindir("8k"), old, **workers) as server:
            wait_until(lambda: one_of(server, "select count(*) from t") == 1)
        publishing.execute("insert into t values (2)")
        with serve(bindir("4k"), scratch / "new", **workers) as server:
            client(server, *shlex.split(warning.hint.partition(": ")[2]))
            wait_until(lambda: one_of(server, "select max(id) from t") == 2)


def test_libpq_variables_in_the_environment_change_nothing(old_with, scratch, pagelab):
    hostile = {"PGCHANNELBINDING": "require", "PGSERVICE": "undefined", "PGTZ": "?", "PGCONNECT_TIMEOUT": "x"}
    pagelab("convert", old_with(), scratch / "new", "--block-size=4k", env=hostile)


PEAK_KB_OF_COMMAND = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def test_memory_does_not_grow_with_the_number_of_tables_whose_values_move(old_with, scratch):
    old = old_with(
        """do $$begin for n in 1..600 loop execute format('create table t%s (t text) with
           (toast_tuple_target = 8160); insert into t%1$s values (repeat(''a'', 5000))', n); commit;
           end loop; end$$"""
    )
    check_conversion(old, block_size="4k")  # Compiling would take more memory than converting.
    command = [PAGELAB, "convert", old, scratch / "new", "--block-size=4k", "--work-mem=16MB"]
    # A child's peak starts at its parent's size, so a small process must be the parent.
    peak_kb = subprocess.check_output([sys.executable, "-c", PEAK_KB_OF_COMMAND, *command])
    assert int(peak_kb) < 500 * 1024
