"""`convert` and `inspect` both find the rows that a cluster has lost, and a sound cluster passes."""

import json
import os

import pytest
from judging import blockers_of, one, one_of, serve

from pagelab import Refused, check_conversion, convert_cluster
from pagelab.server.private_server import create_private_cluster
from pagelab.storage import inspect_cluster, open_cluster
from pagelab.storage.files import forks
from support.histories import copy_cluster, resegment

PAGE = 8192
ROWS = "select g id, repeat('x', 50) v, point(g, g) p, array[g % 3] a from generate_series(1, 10000) g"
WITNESSES = {
    "keyed": "alter table {} add primary key (id)",
    "partial": "create index on {} (id) where id % 7 = 0",
    "repeated": "create index on {} (v)",
    "hashed": "create index on {} using hash (id)",
    "gist": "create index on {} using gist (p)",
    "spgist": "create index on {} using spgist (p)",
    "mapped": "vacuum {}",
}
HARMS = {
    "shortened": lambda file: os.truncate(file, file.stat().st_size - 10 * PAGE),
    "emptied": lambda file: os.truncate(file, 0),
    "zeroed": lambda file: zero(file, 3),
}


def zero(file, block):
    with file.open("r+b") as opened:
        opened.seek(block * PAGE)
        opened.write(bytes(PAGE))


@pytest.fixture(scope="module")
def sound(bindir, module_scratch):
    create_private_cluster(bindir("8k"), path := module_scratch / "sound", ["--wal-segsize=1"])
    with serve(bindir("8k"), path) as server, server.connect() as connection:
        for table, witness in WITNESSES.items():
            connection.execute(f"create table {table} as {ROWS} limit 0; insert into {table} {ROWS}")
            connection.execute(witness.format(table))
        connection.execute(f"""
            create table inverted (like keyed); insert into inverted {ROWS};
            create index on inverted using gin (a);
            create sequence blank; create sequence gone;
            create table counted as {ROWS}; analyze counted;
            create table toasted (v text); alter table toasted alter v set storage external;
            insert into toasted select repeat('x', 3000) from generate_series(1, 2000);
            select lo_from_bytea(0, string_agg(sha256(g::text::bytea), ''))
            from generate_series(1, 9000) g""")
        for number in range(200):
            connection.execute(f"create table filler_{number} ()")
        files = dict(connection.execute("select relname, pg_relation_filepath(oid) from pg_class").fetchall())
        toast = "select pg_relation_filepath(reltoastrelid) from pg_class where relname = 'toasted'"
        return path, files | {"toast": one(connection, toast)}


@pytest.fixture
def old(sound, scratch):
    return copy_cluster(sound[0], scratch / "old")


@pytest.fixture
def file_of(sound, old):
    return lambda name: old / sound[1][name]


def damaged_by_inspection(old, **options):
    found = inspect_cluster(open_cluster(old), **options)
    return sorted(one.name for one in found.relations if one.damage), found.warnings


@pytest.mark.parametrize("harm", HARMS)
def test_every_kind_of_evidence_is_used(old, file_of, scratch, harm):
    for table in (*WITNESSES, "inverted", "counted", "toasted", "pg_largeobject"):
        HARMS[harm](file_of(table))
    # VACUUM can leave GIN entries beyond the table's end, but never a page of zeros amid the others.
    proven = sorted([*WITNESSES, "pg_largeobject", *["inverted"] * (harm == "zeroed")])
    suspected = ["toasted"] if harm == "zeroed" else ["counted", "inverted", "toasted"]
    found = set(blockers_of(old, scratch / "new", block_size="4k"))
    assert sorted(name for kind, name in found if kind == "damage") == proven
    assert [
        name for kind, name in sorted(found) if kind == "possible-loss" and name not in proven
    ] == suspected
    damaged, warnings = damaged_by_inspection(old)
    assert damaged == proven
    assert sorted(warning.split()[0] for warning in warnings) == [f"public.{name}" for name in suspected]
    assert damaged_by_inspection(old, relation="keyed")[0] == ["keyed"]


def test_a_missing_last_segment_and_a_short_toast_table(old, file_of, scratch, bindir):
    resegment(old, 64)
    max(file_of("keyed").parent.glob(f"{file_of('keyed').name}.*")).unlink()
    zero(file_of("toast"), 1)
    assert blockers_of(old, scratch / "new", bindir=bindir("4k")) == [
        ("damage", "keyed"),
        ("damage", "toasted"),
    ]


def test_an_entry_for_an_unused_line_pointer_shows_a_lost_write(old, file_of, scratch, bindir):
    def run(*statements):
        with serve(bindir("8k"), old) as server, server.connect() as connection:
            for statement in statements:
                connection.execute(statement)

    run("delete from keyed where id between 5 and 50", "vacuum (index_cleanup on) keyed")
    before = file_of("keyed").read_bytes()
    run("insert into keyed (id) select generate_series(20001, 20020)")
    file_of("keyed").write_bytes(before)
    [blocker] = check_conversion(old, block_size="4k").blockers
    assert (blocker.relation, blocker.detail[-25:]) == ("keyed", "the page has no such row.")


@pytest.mark.parametrize(
    "catalog", ["pg_class", "pg_attribute", "pg_index", "pg_namespace", "pg_proc", "pg_am"]
)
def test_a_zeroed_catalog_page_names_the_catalog(old, file_of, scratch, pagelab, catalog):
    zero(file_of(catalog), file_of(catalog).stat().st_size // PAGE - 1)
    for more in ([], ["--check"]):
        said = pagelab("convert", old, scratch / "new", "--block-size=4k", "--json", *more, status=2).stdout
        assert [(one["kind"], one["relation"]) for one in json.loads(said)["blockers"]] == [
            ("damage", catalog)
        ]
    found = inspect_cluster(open_cluster(old))
    errors = " ".join(one.error or "" for one in found.databases)
    assert catalog in errors or [one.name for one in found.relations if one.damage] == [catalog]


def test_inspect_finds_the_lost_pages_of_sequences_and_b_trees_too(old, file_of, scratch):
    zero(file_of("blank"), 0)
    zero(file_of("repeated_v_idx"), 2)
    for name in ("gone", "keyed_pkey"):
        HARMS["emptied"](file_of(name))
    os.truncate(file_of("partial_id_idx"), file_of("partial_id_idx").stat().st_size - PAGE)
    damaged = ["blank", "gone", "keyed_pkey", "partial_id_idx", "repeated_v_idx"]
    assert blockers_of(old, scratch / "new", block_size="4k") == [("damage", name) for name in damaged]
    assert damaged_by_inspection(old)[0] == damaged


def test_weak_evidence_can_be_accepted(old, file_of, scratch, bindir):
    HARMS["emptied"](file_of("counted"))
    done = convert_cluster(old, scratch / "new", block_size="4k", accept="possible-loss")
    assert [one.relation for one in done.warnings if one.kind == "possible-loss"] == ["counted"]


def test_what_a_sound_cluster_can_look_like_is_not_refused(old, file_of, scratch, bindir):
    with serve(bindir("8k"), old) as server, server.connect() as connection, server.connect() as other:
        other.execute("begin isolation level repeatable read; select 1")
        connection.execute("delete from toasted where ctid < '(3,1)'")
        connection.execute(
            "vacuum full toasted"
        )  # It leaks the values of the rows that `other` can still see.
        other.execute("rollback")
        connection.execute(
            "select pg_restore_relation_stats('schemaname', 'public', 'relname', 'keyed', 'relpages', 9000)"
        )
        for table in ("partial", "repeated", "hashed", "gist", "spgist", "inverted", "mapped", "toasted"):
            connection.execute(
                f"delete from {table} where ctid > '(40,1)' or ctid between '(5,1)' and '(9,9)'"
            )
            connection.execute(f"vacuum {table}")
    for table, size in {
        "keyed": PAGE // 2,
        "hashed": 3 * PAGE,
        "mapped": PAGE + 100,
        "pg_class": PAGE // 2,
    }.items():
        with file_of(table).open("ab") as file:
            file.write(bytes(size))
    assert damaged_by_inspection(old) == ([], ())
    convert_cluster(old, scratch / "new", block_size="4k", verify=True)
    with serve(bindir("4k"), scratch / "new") as server:
        assert one_of(server, "select count(*) from keyed") == 10000


def test_a_relation_beyond_the_largest_block_number_is_a_blocker(old, scratch, monkeypatch):
    limit = max(one.new_bytes for one in check_conversion(old, block_size="4k").relations) // 4096
    monkeypatch.setattr(forks, "MOST_BLOCKS", limit)
    assert check_conversion(old, block_size="4k").blockers == ()
    monkeypatch.setattr(forks, "MOST_BLOCKS", limit - 1)
    with pytest.raises(Refused, match=r'"toasted".* needs more blocks than a relation can have'):
        convert_cluster(old, scratch / "new", block_size="4k")
