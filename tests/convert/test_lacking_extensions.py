"""A blocked conversion prints one command, after which it goes through."""

import re
import shlex
from pathlib import Path

import pytest

from pagelab import check_conversion, ensure_build, install_extension
from pagelab.build.inventory import find_build
from pagelab.server.private_server import Server, create_private_cluster
from support import copy_build, output_of
from support.extensions import serving_pgxn, share_kernels, write_extension


@pytest.fixture(autouse=True)
def _kernels(home):
    share_kernels(home)


def run(build, directory, *statements):
    if not directory.exists():
        create_private_cluster(Path(build.bindir), directory)
    with Server(Path(build.bindir), directory) as server, server.connect() as connection:
        cursors = [connection.execute(statement) for statement in statements]
        return cursors[-1].fetchall() if cursors[-1].description else None


def printed_command(pagelab, *arguments):
    [command] = set(re.findall(r"`pagelab (extension install .*?)`", pagelab(*arguments, status=2).stderr))
    return shlex.split(command)


def test_the_printed_command_builds_all_that_the_cluster_needs(home, scratch, pagelab, monkeypatch):
    old, new = find_build("8k"), find_build("4k")
    # pagelab installed this one, and nobody else has its source.
    install_extension(write_extension(scratch / "own", "mine", answer="BLCKSZ + N"), [old], ["COPT=-DN=1"])
    with serving_pgxn(scratch / "pgxn", monkeypatch) as pgxn:
        # These came from elsewhere, as a system's packages do.
        for dist, name in (("pg_sizes", "sizes"), ("preloaded", "preloaded")):
            pgxn.release(dist, "1.0.0", name)
            source = pgxn.directory / f"src/{dist}-1.0.0"
            output_of("make", "install", f"PG_CONFIG={old.bindir}/pg_config", cwd=source)
        run(
            old,
            scratch / "old",
            "CREATE EXTENSION mine; CREATE EXTENSION sizes; CREATE EXTENSION citext",
            "ALTER SYSTEM SET shared_preload_libraries = preloaded",
        )
        convert = ["convert", scratch / "old", scratch / "new", "--block-size", "4k"]
        command = printed_command(pagelab, *convert)
        assert command[2:] == ["own", "preloaded", "sizes", new.name, "--from", old.name]
        pagelab(*command)
    assert "warning" not in pagelab(*convert).stdout
    assert run(new, scratch / "new", "SELECT mine(), sizes()") == [(4097, 4096)]


def test_an_older_version_and_a_part_of_postgresql_get_other_advice(home, scratch):
    old = find_build("8k")
    install_extension(write_extension(scratch / "2", version="2.0"), [old])
    install_extension(write_extension(scratch / "1"), [new := find_build("4k")])
    Path(new.directory, "lib/pgcrypto.so").unlink()
    run(old, scratch / "old", "CREATE EXTENSION page_size; CREATE EXTENSION pgcrypto")
    check = check_conversion(scratch / "old", block_size="4k")
    assert ["configure=--with-ssl" in one.hint for one in check.blockers] == [True]
    [warning] = [one for one in check.warnings if one.kind == "extension"]
    assert "has version 2.0, which the new build does not know" in warning.reason


@pytest.mark.wide
def test_vector_comes_from_debians_pgvector(
    build, release_choices, empty_home, scratch, pagelab, monkeypatch
):
    old, new = (copy_build(build(spec), empty_home) for spec in ("8k,pg=15", "4k,pg=15"))
    (empty_home / "releases.json").write_bytes(release_choices.read_bytes())
    monkeypatch.setenv("PAGELAB_SOURCES", "apt")
    install_extension("pgvector", [old], ["COPT=-O0"])
    (kept := Path(old.directory, "pagelab-extensions")).rename(kept.with_name("as-if-packaged"))
    run(
        old,
        scratch / "old",
        "CREATE EXTENSION vector",
        "CREATE TABLE t AS SELECT ARRAY[n, 0]::vector(2) v FROM generate_series(1, 999) n",
        "CREATE INDEX ON t USING hnsw (v vector_l2_ops)",
    )
    convert = ["convert", scratch / "old", scratch / "new", "--block-size", "4k"]
    command = printed_command(pagelab, *convert)
    assert command[2:] == ["vector", ensure_build("4k,pg=15").name]
    pagelab(*command)
    pagelab(*convert)
    nearest = "SELECT v::text FROM t ORDER BY v <-> '[500.2,1]' LIMIT 1"
    assert run(new, scratch / "new", "SET enable_seqscan = off", nearest) == [("[500,0]",)]
