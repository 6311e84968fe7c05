import re
import struct
from pathlib import Path

import pytest
from test_dead_items import addresses

import pagelab.storage
from pagelab.errors import Refused
from pagelab.server.private_server import Server
from pagelab.storage import inspect_block, inspect_cluster, open_cluster
from support.histories import SETTINGS, Counts, dead_pointers, resegment, server_counts
from support.manual import page as manual_page


def counts_of(report):
    return Counts(*(getattr(report, name) or 0 for name in Counts._fields))


def report_on(path, name, **options):
    [report] = inspect_cluster(open_cluster(path, **options), database="postgres", relation=name).relations
    return report


def test_counts_are_the_servers(sample):
    inspection = inspect_cluster(open_cluster(sample.path))
    reports = {one.oid: one for one in inspection.relations if one.database in ("postgres", None)}
    assert reports.keys() == {oid for oid, row in sample.catalog.items() if row["path"]}
    for oid, report in reports.items():
        assert report.blocks * inspection.block_size == sample.catalog[oid]["bytes"]
        assert report.file == sample.catalog[oid]["path"]
        assert (report.live_rows is None) == (report.kind == "index")
    for oid, expected in sample.counts.items():
        if reports[oid].is_system:  # The server prunes its catalogs as it starts to answer.
            assert reports[oid].live_rows == expected.live_rows, reports[oid].name
        else:
            assert counts_of(reports[oid]) == expected, reports[oid].name
    assert {(one.checksum_failures, one.damage) for one in inspection.relations} == {
        (0 if sample.checksums else None, ())
    }
    assert [warning.partition(":")[0] for warning in inspection.warnings] == ["Prepared transactions"]
    assert [one.live_rows for one in reports.values() if one.name == "borrowed"] == [50]


def test_the_history_has_what_it_is_meant_to_test(sample):
    cluster = open_cluster(sample.path)
    churn = cluster.find_relation("churn")
    blocks = report_on(sample.path, "churn").blocks
    items = [item for block in range(blocks) for item in inspect_block(cluster, churn, block).items]
    assert {item.state for item in items} >= {"live", "deleted", "rolled back", "redirect", "dead pointer"}
    updated_under_lock = {
        item.state
        for item in items
        if "xmax is a multixact" in item.notes and "xmax only locks" not in item.notes
    }
    assert updated_under_lock >= {"live", "deleted"}
    assert report_on(sample.path, "held").pending_rows == 40 + 64
    frozen = report_on(sample.path, "frozen")
    assert 0 < frozen.all_frozen_blocks < frozen.blocks


def test_pages_are_as_pageinspect_shows_them(sample, scratch):
    cluster = open_cluster(sample.path)
    with (
        Server(sample.bindir, sample.copy(scratch / "d"), SETTINGS) as server,
        server.connect() as connection,
    ):
        for block in range(5):
            page = inspect_block(cluster, cluster.find_relation("churn"), block)
            raw = f"get_raw_page('churn', {block})"
            header = f"select lsn::text, lower, upper, special, prune_xid::text::int8 from page_header({raw})"
            expected = connection.execute(header).fetchone()
            assert (page.lsn, page.lower, page.upper, page.special, page.prune_xid) == expected
            rows = f"""select lp, lp_off, lp_len, t_xmin::text::int8, t_xmax::text::int8, t_ctid::text
                       from heap_page_items({raw}) where lp_flags = 1"""
            assert connection.execute(rows).fetchall() == [
                (item.offset, item.start, item.length, item.xmin, item.xmax, item.points_to)
                for item in page.items
                if item.start
            ]
        leaf = inspect_block(cluster, cluster.find_relation("churn_cold_idx"), 1)
        entries = "select itemlen, htid::text, cardinality(tids) from bt_page_items('churn_cold_idx', 1)"
        for item, (length, row, rows) in zip(leaf.items, connection.execute(entries), strict=True):
            assert item.length == length
            assert item.notes == ("high key",) or item.points_to == (f"{rows} rows" if rows else row)


def test_many_segments_and_many_jobs(sample_of, scratch, monkeypatch):
    sample = sample_of("4k")
    path = sample.copy(scratch / "d")
    resegment(path, 7)
    monkeypatch.setattr("pagelab.storage.inspect.relation_counts.JOB_BYTES", 5 * 4096)
    monkeypatch.setattr("pagelab.storage.files.page_reader.BATCH_BYTES", 2 * 4096)
    cut, whole = open_cluster(path), open_cluster(sample.path)
    assert Path(cut.find_relation("churn").path + ".5").exists()
    assert (
        inspect_cluster(cut, database="postgres", jobs=4).relations
        == inspect_cluster(whole, database="postgres", jobs=1).relations
    )
    churn = cut.find_relation("churn")
    assert addresses(cut, churn, jobs=3) == sample.dead_items[churn.oid]
    assert inspect_block(cut, churn, 30).items == inspect_block(whole, whole.find_relation("churn"), 30).items


@pytest.mark.wide
def test_a_real_second_segment_in_a_linked_tablespace(sample_of, scratch):
    sample = sample_of("32k")
    path = sample.copy(scratch / "d")
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        (scratch / "space").mkdir()
        server.account.give(scratch / "space")
        connection.execute("rollback prepared 'an odd-length name'")
        connection.execute(f"create tablespace linked location '{scratch / 'space'}'")
        connection.execute("""
            create unlogged table big with (fillfactor = 10) tablespace linked
            as select g, repeat('x', 3000) from generate_series(1, 34000) g""")
        connection.execute("vacuum freeze big")
        connection.execute("delete from big where g % 100 = 0")
        expected = server_counts(connection, "big")
    report = report_on(path, "big")
    assert (path / f"{report.file}.1").stat().st_size > 0
    assert (counts_of(report), report.damage) == (expected, ())


@pytest.mark.wide
def test_many_log_segments_and_map_pages(sample_of, scratch):
    sample = sample_of("1k")
    path = sample.copy(scratch / "d")
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        connection.execute("rollback prepared 'an odd-length name'")
        connection.execute("""
            create table long with (fillfactor = 10) as select generate_series(1, 30000) id;
            create unique index on long (id)""")
        connection.execute("vacuum freeze long")
        connection.execute("create table burnt (id int)")
        connection.execute("""do $$ begin for n in 1..280000 loop
            begin insert into burnt values (n); if n % 3 = 0 then raise exception 'no'; end if;
            exception when others then end; end loop; end $$""")
        with server.connect() as locker:
            locker.execute("begin; select from long for key share")
            connection.execute("""do $$ begin for n in 1..10000 loop
                update long set id = id where id = 2 * n; if n % 3 = 0 then rollback; else commit; end if;
                end loop; end $$""")
    reports = [counts_of(report_on(path, name)) for name in ("long", "burnt")]
    for log in ("pg_xact", "pg_multixact/offsets", "pg_multixact/members"):
        assert len(list((path / log).iterdir())) >= 3
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        assert reports == [server_counts(connection, name) for name in ("long", "burnt")]


def test_a_slot_keeps_catalog_rows_only(sample, scratch):
    path = sample.copy(scratch / "d")
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        connection.execute("rollback prepared 'an odd-length name'")
        connection.execute("create table listed (id int primary key) with (user_catalog_table = yes)")
        connection.execute("insert into listed select generate_series(1, 90)")
        connection.execute("delete from listed where id <= 10")
        connection.execute("select pg_create_logical_replication_slot('stale', 'pgoutput')")
        connection.execute("delete from listed where id <= 50; delete from far")
    cluster = open_cluster(path)
    found = {name: addresses(cluster, cluster.find_relation(name)) for name in ("listed", "far")}
    assert list(map(len, found.values())) == [10, 900]
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        connection.execute("vacuum (index_cleanup off, truncate off) listed, far")
        assert found == {name: dead_pointers(connection, name) for name in found}


@pytest.mark.parametrize("method", ["pglz", "lz4"])
def test_compressed_options(sample_of, scratch, method):
    sample = sample_of("4k")
    path = sample.copy(scratch / "d")
    value = "0" * 900 + "50"
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        connection.execute(f"set default_toast_compression = {method}")
        connection.execute(f"alter table granted set (autovacuum_vacuum_cost_delay = '{value}')")
        query = "select reloptions, pg_column_compression(reloptions) from pg_class where relname = 'granted'"
        options, compression = connection.execute(query).fetchone()
    assert compression == method
    assert ["=".join(pair) for pair in open_cluster(path).find_relation("granted").options] == options


def test_old_style_locks_and_cancelled_rows(sample_of, scratch):
    """No current server writes the first, and the second takes a race: patch them in, and let it judge."""
    sample = sample_of("8k")
    path = sample.copy(scratch / "d")
    cluster = open_cluster(path)
    table = cluster.find_relation("visible")
    locked, deleted, cancelled = inspect_block(cluster, table, 0).items[:3]
    content = bytearray(Path(table.path).read_bytes())
    struct.pack_into("<H", content, 10, 0)  # No longer all visible.
    for item, xmin, mask in ((locked, 2, 0x0540), (deleted, 2, 0x0500), (cancelled, 0, 0x0800)):
        struct.pack_into("<II", content, item.start, xmin, item.xmin)
        struct.pack_into("<H", content, item.start + 20, mask)
    Path(table.path).write_bytes(content)
    assert [item.state for item in inspect_block(cluster, table, 0).items[:3]] == [
        "live",
        "deleted",
        "rolled back",
    ]
    found = counts_of(report_on(path, "visible"))
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        assert found == server_counts(connection, "visible")


def test_a_half_dropped_database_is_passed_over(sample_of, scratch):
    sample = sample_of("4k")
    path = sample.copy(scratch / "d")
    with Server(sample.bindir, path, SETTINGS) as server, server.connect() as connection:
        connection.execute("update pg_database set datconnlimit = -2 where datname = 'template0'")
    (path / "base/4/pg_filenode.map").unlink()
    cluster = open_cluster(path)
    assert any('"template0" is half dropped' in warning for warning in inspect_cluster(cluster).warnings)
    with pytest.raises(Refused, match="half dropped"):
        cluster.find_database("template0")


def test_the_manuals_example_runs(sample_of, scratch, monkeypatch, capsys):
    manual = manual_page("storage")
    (scratch / "data").symlink_to(sample_of("4k").path)
    monkeypatch.chdir(scratch)
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1].replace('"orders"', '"churn"'), {})
    assert capsys.readouterr().out.startswith("18 4096 2\n")


PUBLIC_NAMES = """
    BytesKey Cluster Damage Database DatabaseReport DeadItems ExternalSort Inspection IntegerKey Item
    PageReport Records Relation RelationReport SortSummary TidStore TidStoreFull inspect_block
    inspect_cluster open_cluster pack_tids scan_dead_items tid_is_member tid_rank unpack_tids
"""


def test_every_public_name_is_there_and_documented():
    manuals = manual_page("storage")
    for name in PUBLIC_NAMES.split():
        assert getattr(pagelab.storage, name).__name__ == name
        assert re.search(rf"\b{name}\b", manuals), name
