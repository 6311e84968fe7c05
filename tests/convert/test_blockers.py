"""What cannot be converted is named, all at once, by a check and by a real run alike."""

import json
import os
import re
import shutil
import struct

import pytest
from judging import DEBIAN_15, blockers_of, client, fingerprint, one, one_of, serve

from pagelab import Refused, check_conversion, convert_cluster
from pagelab.base.accounts import server_account
from pagelab.base.files import remove_tree
from pagelab.base.processes import run_program
from pagelab.server.private_server import create_private_cluster
from support import rewrite_control, wait_until
from support.histories import copy_cluster

NOISE = "(select string_agg(encode(sha256(g::text::bytea), 'base64'), '') from generate_series(1, 200) g)"
COLUMNS = ", ".join(f"c{number} bigint not null default 0" for number in range(600))


def test_every_blocker_is_listed_and_a_real_run_says_the_same(old_with, scratch, pagelab):
    (scratch / "space").mkdir()
    server_account().give(scratch / "space")
    old = old_with(
        "create table orders (id int, note text); create index orders_note_idx on orders (note)",
        f"insert into orders values (1, 'short'), (2, left({NOISE}, 2000))",
        "create table forgiven (like orders including indexes); insert into forgiven table orders",
        "delete from forgiven where id = 2",
        f"create schema s; create table s.many ({COLUMNS}); insert into s.many (c0) values (1), (2)",
        "create domain place as tid; create type pair as (a place[]); create table marks (p pair)",
        "create function lost() returns int language c as '$libdir/citext', 'citext_eq'",
        "update pg_proc set probin = '$libdir/absent' where proname = 'lost'",
        'create table sorted (a text collate "en-x-icu", b text collate "C.utf8")',
        "update pg_collation set collversion = '1.0' where collname in ('en-x-icu', 'de-x-icu')",
        "update pg_collation set collcollate = 'xx_XX', collctype = 'xx_XX' where collname = 'C.utf8'",
        f"create tablespace outer_space location '{scratch}/space'",
        "select pg_create_physical_replication_slot('feed')",
        "create text search dictionary words (template = simple, stopwords = english)",
        "update pg_ts_dict set dictinitoption = $$stopwords = 'elvish'$$ where dictname = 'words'",
        "create database halfway",
        "update pg_database set datconnlimit = -2 where datname = 'halfway'",
        "begin; insert into orders values (3, ''); prepare transaction 'open'",
        max_prepared_transactions=1,
    )
    with (old / "postgresql.conf").open("a") as file:
        file.write("bonjour = on\nno_such_setting = 1\nshared_preload_libraries = 'auto_explain, \"gone\"'\n")
    with (old / "pg_hba.conf").open("a") as file:
        file.write("host all all 127.0.0.1/32 pam\nhost ldap all 127.0.0.1/32 reject\n")
    before = fingerprint(scratch)

    found = json.loads(
        pagelab("convert", old, scratch / "new", "--block-size=4k", "--check", "--json", status=2).stdout
    )
    assert any("configure=--with-pam" in one["hint"] for one in found["blockers"])
    assert sorted((one["kind"], one["relation"] or "") for one in found["blockers"]) == [
        ("authentication", ""),
        ("file", ""),
        ("invalid-database", ""),
        ("library", ""),
        ("library", ""),
        ("locale", ""),
        ("locale", ""),
        ("lost-slots", ""),
        ("prepared-transaction", ""),
        ("setting", ""),
        ("setting", ""),
        ("tablespace", ""),
        ("tid-columns", "marks"),
        ("too-wide", "many"),
        ("too-wide", "orders_note_idx"),
    ]
    said = pagelab("convert", old, scratch / "new", "--block-size=4k", status=2).stderr
    assert all(one[part] in said for one in found["blockers"] for part in ("reason", "detail", "hint"))
    assert (
        'index "orders_note_idx" in database "postgres" does not fit 4kB blocks\n'
        "detail: The entry for row (0,2) takes 2,016 bytes; the limit is 1,336.\n"
    ) in said
    assert "Row (0,1) takes 4,824 bytes; the limit is 4,064. 2 in all" in said
    assert fingerprint(scratch) == before

    accepted = check_conversion(old, block_size="8k", accept=["tid-columns,lost-slots"])
    assert {"tid-columns", "lost-slots"} <= {one.kind for one in accepted.warnings}
    assert not {"tid-columns", "lost-slots", "too-wide"} & {one.kind for one in accepted.blockers}


def test_the_longest_row_and_key_that_fit_are_converted(old_with, scratch, bindir):
    tables = {"fits": (4036, 1324), "over": (4037, 1325)}
    old = old_with(*(
        f"create table {name} (a text); create table {name}_key (a text primary key);"
        f"alter table {name} alter a set storage plain; insert into {name} values (left({NOISE}, {row}));"
        f"insert into {name}_key select left(n || {NOISE}, {key}) from generate_series(1, 60) n"
        for name, (row, key) in tables.items()
    ))  # fmt: skip
    assert [one.relation for one in check_conversion(old, block_size="4k").blockers] == [
        "over_key_pkey",
        "over",
    ]
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        connection.execute("drop table over, over_key")
    assert convert_cluster(old, scratch / "new", block_size="4k", verify=True).is_verified


def test_a_rebuild_decides_on_keys_that_might_compress(old_with, scratch, bindir):
    old = old_with(
        "create table t (a text, b text, c text); create index soft on t (a, b, c)",
        "insert into t values (repeat('a', 500), repeat('b', 500), repeat('c', 500))",
    )
    done = convert_cluster(old, scratch / "new", block_size="4k", verify=True)
    assert [(one.kind, one.relation) for one in done.warnings if one.relation] == [("rebuild", "soft")]

    with serve(bindir("8k"), old) as server, server.connect() as connection:
        connection.execute(
            f"insert into t select left(n, 500), right(n, 500), substr(n, 999, 500) from {NOISE} s(n)"
        )
    assert blockers_of(old, scratch / "failed", block_size="4k") == [("too-wide", "soft")]
    assert sorted(os.listdir(scratch)) == [".owner", "new", "old"]


def test_damage_is_never_given_a_new_checksum(old_with, scratch, bindir):
    names = ("flipped", "orphaned", "orphaned_pkey", "toasty", "looped_pkey")
    old = old_with(
        *(
            f"create table {name} (id int primary key, body text)"
            for name in ("flipped", "orphaned", "toasty", "looped")
        ),
        *(
            f"insert into {name} select generate_series(1, 2000)"
            for name in ("flipped", "orphaned", "looped")
        ),
        "update pg_index set indisready = false where indrelid = 'orphaned'::regclass",
        "insert into orphaned values (0)",
        "update pg_index set indisready = true where indrelid = 'orphaned'::regclass",
        f"insert into toasty values (1, {NOISE})",
    )
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        files = {name: old / one(connection, "select pg_relation_filepath(%s::text)", name) for name in names}
        toast = one(connection, "select reltoastrelid::regclass::text from pg_class where relname = 'toasty'")
        connection.execute(f"create extension pg_surgery; select heap_force_kill('{toast}', '{{\"(0,2)\"}}')")
    with files["flipped"].open("r+b") as file:
        file.seek(3 * 8192 - 3)
        file.write(b"!")

    def damage():
        return {
            one.relation: f"{one.reason} {one.detail}"
            for one in check_conversion(old, block_size="4k").blockers
        }

    found = damage()
    assert set(found) == {"flipped", "orphaned_pkey", "toasty"}
    assert re.search(r"block 2 of .*checksum", found["flipped"])
    assert "2,000 live rows, and the table has 2,001" in found["orphaned_pkey"]
    assert "is incomplete" in found["toasty"]
    with pytest.raises(Refused, match="is damaged"):
        convert_cluster(old, scratch / "new", block_size="4k")
    assert sorted(os.listdir(scratch)) == [".owner", "old"]

    rewrite_control(old, 252, 0)  # No checksums, so that a changed link gets through.
    with files["looped_pkey"].open("r+b") as file:
        file.seek(3 * 8192 - 12)
        file.write(struct.pack("<I", 1))
    assert "loop" in damage()["looped_pkey"]


def test_too_little_disk_space_is_a_blocker(old_with, scratch, monkeypatch):
    old, usage = old_with(), shutil.disk_usage(scratch)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10 << 20))
    with pytest.raises(Refused, match=r"too little disk space(.|\n)*10 MB is free"):
        convert_cluster(old, scratch / "new", block_size="4k")


def test_places_and_states_that_are_refused(old_with, scratch, bindir):
    old = old_with()
    (scratch / "full").mkdir()
    (scratch / "full/precious").touch()
    (scratch / "link").symlink_to(old)

    def refused(words, new=scratch / "new", **options):
        with pytest.raises(Refused, match=words):
            convert_cluster(old, new, **{"block_size": "4k"} | options)

    for inside in (old, old / "base/new", scratch / "link/new", scratch):
        refused("belongs to the old cluster", inside)
    refused("not an empty directory", scratch / "full")
    refused("not an empty directory", scratch / "full/precious")
    refused("no block size", block_size="3k")
    refused('Did you mean "lost-slots"', accept=["lost-slot"])
    refused("with the unit", work_mem="256")
    refused("--jobs 0 is out of range", jobs=0)
    refused("keeps the major", spec="pg=15")
    refused("Its block size is 8kB, not 4kB", bindir=bindir("8k"))
    refused('no tablespace "typo"', tablespaces={"typo": scratch / "x"})
    refused("is missing", config_file=scratch / "absent.conf")
    with serve(bindir("8k"), old) as server:
        refused("a server is running")
        server.stop(immediate=True)
    refused("not shut down cleanly")
    assert sorted(os.listdir(scratch)) == [".owner", "full", "link", "old"]


def test_a_base_backup_is_checked_without_being_changed(old_with, scratch, bindir):
    old = old_with("create table orders (note text primary key)")
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        connection.execute(f"insert into orders values (left({NOISE}, 2000))")
        client(server, "pg_basebackup", "-D", scratch / "backup", "-c", "fast", "--no-sync", "-R")
    before = fingerprint(scratch / "backup")
    found = check_conversion(scratch / "backup", scratch / "new", block_size="4k")
    assert [one.relation for one in found.blockers] == ["orders_pkey"]
    assert fingerprint(scratch / "backup") == before


@pytest.mark.wide
def test_a_standby_is_checked_unless_its_wal_would_touch_a_tablespace(old_with, scratch, bindir):
    old, standby, space = old_with(), scratch / "standby", scratch / "space"
    space.mkdir()
    server_account().give(space)
    with serve(bindir("8k"), old, wal_keep_size="99MB") as server, server.connect() as connection:
        client(server, "pg_basebackup", "-D", scratch / "backup", "-c", "fast", "--no-sync", "-R")

        def follow(statement):
            remove_tree(standby)
            copy_cluster(scratch / "backup", standby)
            with serve(bindir("8k"), standby, recovery_min_apply_delay="1h") as follower:
                connection.execute("create table if not exists delay (); insert into delay default values")
                connection.execute(statement)
                written = one(connection, "select pg_current_wal_lsn()")
                wait_until(lambda: one_of(follower, f"select pg_last_wal_receive_lsn() >= '{written}'"))

        follow("create table late (place tid)")
        assert [one.relation for one in check_conversion(standby, block_size="4k").blockers] == ["late"]
        follow(f"create tablespace far location '{space}'")
    before = fingerprint(space)
    with pytest.raises(Refused, match="creates a tablespace"):
        check_conversion(standby, block_size="4k")
    assert fingerprint(space) == before


@pytest.mark.wide
def test_what_a_bare_build_lacks_is_named(scratch, bindir):
    create_private_cluster(DEBIAN_15, scratch / "old")
    with serve(DEBIAN_15, scratch / "old") as server, server.connect() as connection:
        connection.execute('create table t (a text compression lz4, b text collate "en-x-icu")')
        connection.execute("insert into t values (repeat('a', 9000))")
    found = " ".join(one.reason for one in check_conversion(scratch / "old", spec="stock=15").blockers)
    assert "has values in lz4" in found
    assert "needs ICU" in found


def test_ids_of_moved_values_avoid_those_in_use_after_the_oids_wrap(old_with, scratch, bindir):
    old = old_with(
        "create table t (a text, b text); alter table t alter a set storage main",
        f"insert into t select left(n, 5000), n from {NOISE} s(n), generate_series(1, 30)",
    )
    run_program([bindir("8k") / "pg_resetwal", "-o", str(2**32 - 5), old], server_account())
    convert_cluster(old, scratch / "new", block_size="4k", verify=True)
    with serve(bindir("4k"), scratch / "new") as server, server.connect() as connection:
        assert (
            one(connection, f"select count(*) from t, {NOISE} s(n) where a = left(n, 5000) and b = n") == 30
        )
