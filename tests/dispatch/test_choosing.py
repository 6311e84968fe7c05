import json
import re
import shlex

import pytest

from pagelab.base.cpu import cpu_flags
from pagelab.dispatch.data_directories import data_directories
from pagelab.errors import Corrupt, Refused
from pagelab.pgdata.control import read_control, read_format
from pagelab.registry.clusters import MARKER, build_for, marker_for, newest_plain_build
from pagelab.server.private_server import create_private_cluster
from support import copy_build, output_of, rewrite_control

CONTROL_VERSION, CATALOG_VERSION, BLOCK_SIZE, SEGMENT_BLOCKS, WAL_BLOCK_SIZE = 8, 12, 216, 220, 224


@pytest.mark.parametrize(
    "spec",
    [
        "4k",
        *(
            pytest.param(spec, marks=pytest.mark.wide)
            for spec in ("4k,pg=15", "4k,pg=17", "stock=16", "stock=17")
        ),
    ],
)
def test_control_data_agrees_with_pg_controldata(bindir, scratch, spec):
    create_private_cluster(bindir(spec), scratch / "c", ["--wal-segsize=64", "--data-checksums"])
    printed = output_of(bindir(spec) / "pg_controldata", scratch / "c", env={})
    theirs = dict(re.findall(r"(?m)^(.*?): +(.*)$", printed))
    control = read_control(scratch / "c")
    ours = {
        "Database system identifier": control.system_identifier,
        "Database cluster state": control.state,
        "Catalog version number": control.format.catalog_version,
        "Database block size": control.format.block_size,
        "Blocks per segment of large relation": control.format.segment_bytes // control.format.block_size,
        "Bytes per WAL segment": control.wal_segment_bytes,
        "Latest checkpoint's NextXID": f"0:{control.next_full_xid}",
        "Latest checkpoint's NextOID": control.next_oid,
        "Latest checkpoint's oldestXID": control.oldest_xid,
        "Maximum size of a TOAST chunk": control.toast_chunk_bytes,
        "Size of a large-object chunk": control.large_object_chunk_bytes,
        "Data page checksum version": control.checksum_version,
    }
    assert {name: theirs[name] for name in ours} == {name: str(value) for name, value in ours.items()}


def test_any_damage_to_pg_control_is_noticed(cluster, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    path = cluster("4k") / "global/pg_control"
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 0x10]) + sound[at + 1 :] for at in range(296)]
    for content in [*flipped, b"", sound[:100], bytes(8192), b"\xff" * 8192]:
        path.write_bytes(content)
        with pytest.raises(Corrupt, match="pg_control"):
            read_format(path.parents[1])


def test_the_newest_minor_wins_then_the_best_level_that_runs_here(home, build, cluster):
    directory = cluster("4k")
    flag = min(cpu_flags())
    copy_build(build("4k"), home, "old-and-fast", minor=0, cpu_flags=[flag])
    copy_build(build("4k"), home, "too-fast", cpu_flags=[flag, "no-such-flag"])
    assert build_for(directory).name == build("4k").name
    copy_build(build("4k"), home, "fast", cpu_flags=[flag])
    assert build_for(directory).name == "fast"
    copy_build(build("4k"), home, "newer", minor=99)
    assert build_for(directory).name == "newer"


def test_a_special_build_serves_only_the_clusters_made_with_it(home, build, cluster):
    directory = cluster("4k")
    patched = copy_build(build("4k"), home, "patched", minor=99, lineage="p", spec="block=4k,patch=/a b")
    assert build_for(directory).is_plain
    assert newest_plain_build().name == build("8k").name
    (directory / MARKER).write_text(json.dumps(marker_for(patched)))
    assert build_for(directory) == patched
    output_of("rm", "-r", patched.directory)
    with pytest.raises(Refused, match="pagelab builds add 'block=4k,patch=/a b'"):
        build_for(directory)


def test_a_newer_minor_without_a_library_is_not_an_upgrade(home, build, cluster):
    directory = cluster("4k")
    full = copy_build(build("4k"), home, "full", features=["ICU", "rare"])
    (directory / MARKER).write_text(json.dumps(marker_for(full)))
    copy_build(build("4k"), home, "poorer", minor=99, features=["ICU"])
    assert build_for(directory) == full


def test_a_cluster_without_a_build_gets_the_exact_command(home, cluster, pagelab):
    directory = cluster("8k")
    for offset, value in ((BLOCK_SIZE, 32768), (WAL_BLOCK_SIZE, 65536), (SEGMENT_BLOCKS, 524288)):
        rewrite_control(directory, offset, value)
    said = pagelab("exec", "pg_ctl", "-D", directory, "start", status=2).stderr
    assert said.endswith("pagelab builds add pg=18,block=32k,wal-block=64k,segment=16GB\n")


@pytest.mark.parametrize("field", [CONTROL_VERSION, CATALOG_VERSION])
def test_an_unknown_version_is_named(home, cluster, field):
    directory = cluster("8k")
    rewrite_control(directory, field, 9999)
    for read in (build_for, read_control):
        with pytest.raises(Refused, match="version 9999"):
            read(directory)


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("pg_ctl start", ["env"]),
        ("pg_ctl -wDa start", ["a"]),
        ("pg_ctl start -l -D --pgdata=a", ["a"]),
        ("pg_ctl --pgd a -D b stop", ["b"]),
        ("pg_ctl -D a -o '-c data_directory=b' start", ["b"]),
        ("pg_ctl kill TERM 1", []),
        ("pg_ctl --version", []),
        ("postgres --single -D a postgres", ["a"]),
        ("postgres -D a --data-directory=b", ["b"]),
        ("postgres -D etc", ["it's here"]),
        ("postgres -c config_file=etc/postgresql.conf", ["it's here"]),
        ("pg_ctl -D etc status", ["it's here"]),
        ("pg_checksums -f 12 --check a", ["a"]),
        ("pg_controldata", ["env"]),
        ("pg_resetwal -n", []),
        ("pg_resetwal -x 5 -- -a", ["-a"]),
        ("pg_rewind --source-pgdata b --target-pgdata=a", ["a", "b"]),
        ("pg_combinebackup a b -o out -T x=y", ["b", "a"]),
        ("pg_upgrade -d a -D b", ["b", "a"]),
        ("pg_basebackup -D a", []),
        ("psql -d a", []),
    ],
)
def test_the_data_directory_is_found_as_each_program_does(scratch, monkeypatch, command, found):
    monkeypatch.chdir(scratch)
    monkeypatch.setenv("PGDATA", "env")
    (scratch / "etc/conf.d").mkdir(parents=True)
    (scratch / "etc/postgresql.conf").write_text("data_directory = 'first'\r\ninclude_dir 'conf.d'\r\n")
    (scratch / "etc/conf.d/a.conf").write_text(
        "Data_Directory='it''s\\040here' # why\n#data_directory = 'no'"
    )
    (scratch / "etc/conf.d/b.conf.old").write_text("data_directory = 'no'")
    program, *words = shlex.split(command)
    assert data_directories(program, words) == found
