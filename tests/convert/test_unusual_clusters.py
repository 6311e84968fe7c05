"""Clusters unlike initdb's default: in all their sizes, or in their names and encodings."""

import json
import shlex

import pytest
from judging import assert_same_dump, dump, one, one_of, serve, serving_copy

from pagelab import convert_cluster
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.control import read_format
from pagelab.server.private_server import create_private_cluster
from support import copy_build, output_of
from support.histories import copy_cluster

LARGE = "32k,wal-block=64k,segment=16GB,cflags=-O0 -g0"  # Unoptimised, it builds in a third of the time.
AWKWARD = 'l\'\u00e9t\u00e9 "x" $HOME;'
TABLE = '"Caf\u00e9 ""A""; b"'


@pytest.mark.wide
def test_large_blocks_wal_blocks_and_segments(home, build, bindir, scratch, pagelab):
    copy_build(build(LARGE), home)
    old = scratch / "old"
    pagelab("initdb", old, "--spec", LARGE, "-U", "postgres")
    with serve(bindir(LARGE), old) as server, server.connect() as connection:
        connection.execute("create table t as select g, md5(g::text) from generate_series(1, 50000) g")
        connection.execute("create index on t (md5)")
        wanted = dump(server)
    assert "65536" in pagelab("exec", "pg_controldata", old).stdout
    said = pagelab("exec", "--build", "8k", "pg_checksums", old, status=2).stderr
    assert all(f"and {size} in" in said for size in ("32kB", "64kB", "16GB"))

    steps = {
        "packed": ([], LARGE, (32 << 10, 64 << 10, 16 << 30)),
        "stock": (["--bindir", bindir("8k")], "8k", (8 << 10, 8 << 10, 1 << 30)),
        "back": (["--spec", LARGE], LARGE, (32 << 10, 64 << 10, 16 << 30)),
    }
    for name, (options, spec, sizes) in steps.items():
        pagelab("convert", old, scratch / name, "--verify", *options)
        old = scratch / name
        assert read_format(old).sizes == sizes
        with serving_copy(bindir(spec), old) as server:
            assert_same_dump(dump(server), wanted)

    (old / "pagelab.json").unlink()  # As if another vendor's build had made it.
    said = pagelab("exec", "pg_ctl", "-D", old, "start", status=2).stderr
    assert "builds add pg=18,block=32k,wal-block=64k,segment=16GB" in said


def test_wal_segments_and_checksums_are_kept(scratch, bindir):
    create_private_cluster(bindir("8k"), scratch / "old", ["--wal-segsize=64", "--data-checksums"])
    convert_cluster(scratch / "old", scratch / "new", block_size="4k")
    with serve(bindir("4k"), scratch / "new") as server:
        assert [one_of(server, f"show {name}") for name in ("wal_segment_size", "data_checksums")] == [
            "64MB",
            "on",
        ]


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_awkward_paths_names_and_encodings_through_every_command(
    old_with, bindir, scratch, pagelab, monkeypatch, encoding
):
    monkeypatch.chdir(scratch)
    database = '"' + AWKWARD.replace('"', '""') + '"'
    plain = old_with(f"create database {database} template template0 encoding {encoding}")
    with serve(bindir("8k"), plain) as server, server.connect(AWKWARD) as connection:
        connection.execute(
            f"create table {TABLE} as select g, 'na\u00efve' || g as s from generate_series(1, 99) g"
        )
        connection.execute(f"create index on {TABLE} using hash (s); delete from {TABLE} where g > 90")
    old, new = copy_cluster(plain, scratch / f"{AWKWARD} old"), scratch / f"{AWKWARD} new"

    named = ["--database", AWKWARD, "--relation", TABLE, "--json"]
    [table] = json.loads(pagelab("inspect", old, *named).stdout)["relations"]
    assert (table["live_rows"], table["dead_rows"]) == (90, 9)
    assert json.loads(pagelab("forecast", "vacuum", old, *named).stdout)["dead_rows"] == 9

    (scratch / f"{AWKWARD}.sql").write_text(f"select s from {TABLE} where s = 'na\u00efve7'", "utf-8-sig")
    (scratch / "etc").mkdir()  # As Debian has it.
    (scratch / "etc/postgresql.conf").write_text(settings_text({"data_directory": str(old)}))
    measuring = ["--workload", f"{AWKWARD}.sql", "--candidate=4k", "--budget=1ms", "--json"]
    [result] = json.loads(pagelab("advise", "etc", *measuring).stdout)["run"]["results"]
    assert result["workload"] == AWKWARD

    done = json.loads(pagelab("convert", old, new, "--block-size=4k", "--verify", "--json").stdout)
    with serving_copy(bindir("4k"), new) as server, server.connect(AWKWARD) as connection:
        assert one(connection, f"select g from {TABLE} where s = 'na\u00efve7'") == 7
    private = shlex.quote(f"-c listen_addresses= -k {scratch / 'old'}")
    try:
        output_of("sh", "-c", f"{done['commands']['start']} -o {private}")
    finally:
        output_of("sh", "-c", done["commands"]["stop"])
