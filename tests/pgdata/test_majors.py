"""Each row of the table of majors is consistent, and agrees with a real PostgreSQL of that major."""

import os
import re
import struct

import pytest

from pagelab.build.shims import write_shims
from pagelab.dispatch.arguments import value_options
from pagelab.pgdata.control import Control, read_control
from pagelab.pgdata.majors import MAJORS, NEWEST_MAJOR, OLDEST_MAJOR, READABLE_MAJORS, major_version
from pagelab.server.private_server import Server, create_private_cluster
from support import output_of

# The oldest and the newest major are built for other tests anyway.
RELEASES = [
    (number, f"4k,pg={number}")
    if number in (READABLE_MAJORS[0], NEWEST_MAJOR)
    else pytest.param(number, f"stock={number}", marks=pytest.mark.wide)
    for number in READABLE_MAJORS
]


def test_the_table_has_no_gap_and_a_later_major_is_taken_to_be_like_the_newest():
    assert [major.number for major in MAJORS] == list(range(OLDEST_MAJOR, NEWEST_MAJOR + 1))
    assert major_version(NEWEST_MAJOR + 1) is MAJORS[-1]


@pytest.mark.parametrize("number", READABLE_MAJORS)
def test_a_row_is_consistent(number):
    row, before = major_version(number), major_version(number - 1)
    assert row.catalog_version > before.catalog_version
    assert row.control_version >= before.control_version
    assert set(row.added_programs) >= set(before.added_programs)
    assert set(row.added_options) >= set(before.added_options)
    assert row.keeps_dead_tids_in_tree or not row.tid_tree_has_iteration_context
    assert row.records_char_signedness == ("char_is_signed" in row.control_fields)
    assert {*row.control_fields, "format", "major", *Control._field_defaults} == set(Control._fields)
    places = [at + byte for code, at in row.control_fields.values() for byte in range(struct.calcsize(code))]
    assert len(places) == len(set(places))


@pytest.mark.parametrize(("number", "spec"), RELEASES)
def test_a_row_agrees_with_the_server(bindir, scratch, number, spec):
    row = major_version(number)
    create_private_cluster(bindir(spec), scratch / "c")
    control = read_control(scratch / "c")
    assert (control.major, bool(control.checksum_version)) == (number, row.has_checksums_by_default)
    # Each slot takes 8 bytes. The header, the CRC and any padding take 12 or 16.
    assert ((scratch / "c/global/pg_filenode.map").stat().st_size - 12) // 8 == row.filenode_map_slots
    with Server(bindir(spec), scratch / "c") as server, server.connect() as connection:

        def values(query):
            return [value for (value,) in connection.execute(query)]

        def columns(catalog):
            return values(
                f"SELECT attname FROM pg_attribute WHERE attrelid = '{catalog}'::regclass"
                " AND attnum > 0 ORDER BY attnum"
            )

        assert columns("pg_class").index("relacl") == row.pg_class_relacl_column
        assert row.database_locale_column in columns("pg_database")
        assert row.collation_locale_column in columns("pg_collation")
        [alignment] = values("SELECT typalign FROM pg_type WHERE typname = 'aclitem'")
        assert {"i": 4, "d": 8}[alignment] == row.aclitem_alignment
        settings = values("SELECT name FROM pg_settings")
        assert row.replication_origins_setting in settings
        assert (
            ("event_triggers" in settings)
            == ("dathasloginevt" in columns("pg_database"))
            == row.has_login_triggers
        )
        connection.execute("CREATE EXTENSION amcheck")
        assert ("gin_index_check" in values("SELECT proname FROM pg_proc")) == row.checks_gin_indexes
        assert values("SELECT current_setting('debug_io_direct', true) IS NOT NULL") == [row.has_direct_io]
        assert (
            "pg_stat_force_next_flush" in values("SELECT proname FROM pg_proc")
        ) == row.flushes_statistics_on_demand


@pytest.mark.parametrize(("number", "spec"), RELEASES)
def test_dispatch_knows_the_programs_and_options_of_a_major(bindir, empty_home, scratch, number, spec):
    programs = set(os.listdir(bindir(spec)))
    assert {name for name in MAJORS[-1].added_programs if name in programs} == set(
        major_version(number).added_programs
    )
    if not spec.startswith("stock"):  # A stock release shares its bin directory with other packages.
        assert programs - {"postmaster"} <= {path.name for path in write_shims(scratch / "shims")}
    checked = 0
    for program in filter(value_options, programs - {"postgres"}):
        described = output_of(bindir(spec) / program, "--help", env={})
        for short, long, has_value in re.findall(r"(?m)^ +\[?(?:-(\w), )?--([\w-]+)(=| [A-Z])?", described):
            names = {short, long} - {""}
            assert names & value_options(program) == (names if has_value else set()), program
            checked += 1
    assert checked > 100


@pytest.mark.wide
def test_a_cluster_that_is_too_old_to_read_is_sent_to_pg_upgrade(bindir, scratch, pagelab):
    create_private_cluster(bindir(f"stock={OLDEST_MAJOR}"), scratch / "c")
    error = " ".join(pagelab("inspect", scratch / "c", status=2).stderr.split())
    assert f"cannot read the files of PostgreSQL {OLDEST_MAJOR} " in error
    assert "with pg_upgrade first" in error
