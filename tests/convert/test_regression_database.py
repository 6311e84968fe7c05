"""The database that PostgreSQL's regression suite leaves behind: some 900 tables, and every kind of index."""

import shutil

import pytest
from judging import assert_checksums, assert_same_dump, dump, serve, serving_copy
from psycopg import sql

from pagelab import check_conversion, convert_cluster
from pagelab.regress.pg_regress import run_suite
from pagelab.regress.suites import ensure_suites
from pagelab.server.private_server import Server, create_private_cluster

pytestmark = pytest.mark.wide


def test_to_32k_and_back_and_to_4k(scratch, bindir):
    libraries = scratch / "lib"
    libraries.mkdir()

    def use_libraries_of(spec):
        for library in ensure_suites(spec).regression().directory.glob("*.so"):
            (libraries / library.name).unlink(missing_ok=True)
            shutil.copy(library, libraries)

    def move(old, name, size):
        use_libraries_of(size)
        convert_cluster(old, scratch / name, block_size=size, accept=["tid-columns"], verify=True)
        assert_checksums(bindir(size), scratch / name)
        with serving_copy(bindir(size), scratch / name) as server:
            assert_same_dump(dump(server), wanted)
        return scratch / name

    old, suite = scratch / "old", ensure_suites("8k").regression()
    use_libraries_of("8k")
    create_private_cluster(bindir("8k"), old, ["--data-checksums"])
    with Server(bindir("8k"), old, suite.settings) as server:
        run_suite(suite, server, scratch / "output", library_directory=libraries)
        wanted = dump(server)

    foreign = check_conversion(old, block_size="32k", accept=["tid-columns"]).blockers
    assert {one.kind for one in foreign} == {"library"}  # regress.so is still the one for 8k.
    move(move(old, "large", "32k"), "back", "8k")

    use_libraries_of("4k")
    blockers = check_conversion(old, block_size="4k", accept=["tid-columns"]).blockers
    assert {one.kind for one in blockers} == {"too-wide"}
    use_libraries_of("8k")
    with serve(bindir("8k"), old) as server, server.connect("regression") as connection:
        for one in blockers:
            kind = sql.SQL(one.reason.split()[0])
            connection.execute(
                sql.SQL("drop {} if exists {} cascade").format(kind, sql.Identifier(one.schema, one.relation))
            )
        wanted = dump(server)
    move(old, "small", "4k")
