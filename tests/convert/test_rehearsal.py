"""If --check passes, the conversion succeeds and the new cluster works. If it cannot, --check says so."""

import os
import shutil
import subprocess

import pytest
from judging import (
    blockers_of,
    cancel_while_it_waits,
    checked_and_converted,
    client,
    one,
    one_of,
    serve,
    through_index,
)

from pagelab import Refused, check_conversion
from pagelab.base.accounts import server_account
from pagelab.convert.pages import sample
from pagelab.server.private_server import create_private_cluster
from support import IS_ROOT, PAGELAB, output_of, wait_until
from support.histories import copy_cluster

NOISE = "(select string_agg(encode(sha256(g::text::bytea), 'base64'), '') from generate_series(1, 200) g)"
WIDE_CHARACTERS = "(select string_agg(chr(131072 + g * 37), '') from generate_series(1, 400) g)"


def test_tables_in_unusual_states_get_their_toast_tables(old_with, scratch, bindir):
    old = old_with(
        "create table tuned (v varchar(400)) with (toast_tuple_target = 8160)",
        "create table parent (id int, v varchar(400)) partition by list (id)",
        "create table leaving partition of parent for values in (1)",
        "create database japanese encoding euc_jp template template0",
    )
    with serve(bindir("8k"), old) as server:
        cancel_while_it_waits(
            server, "alter table parent detach partition leaving concurrently", "table parent"
        )
        with server.connect("japanese") as connection:
            connection.execute(r"""create table t as select array[1] a; do $$begin execute format(
                'create index %I on t using gin (a)', convert_from('\x8fa2b7', 'euc_jp')); end$$""")
    checked_and_converted(old, scratch / "new", block_size="4k")
    with serve(bindir("4k"), scratch / "new") as server, server.connect() as connection:
        toasted = "select count(*) from pg_class where relname in ('tuned', 'leaving') and reltoastrelid <> 0"
        assert one(connection, toasted) == 2
        assert one(connection, "select inhdetachpending from pg_inherits")
        connection.execute("alter table parent detach partition leaving finalize")
        connection.execute(f"insert into leaving values (1, {WIDE_CHARACTERS})")
        with server.connect("japanese") as japanese:
            assert one(japanese, "select indisvalid from pg_index where indrelid = 't'::regclass")
            japanese.execute("set enable_seqscan = off")
            assert one(japanese, "select count(*) from t where a @> '{1}'") == 1


def test_definitions_that_cannot_work_at_the_new_size_block_even_without_rows(old_with, scratch):
    columns = ", ".join(f"c{number} bigint" for number in range(600))
    old = old_with(
        "create extension cube; create extension btree_gist",
        "create table parent (v tsvector) partition by list ((v is null))",
        "create index signed on parent using gist (v tsvector_ops (siglen = 2024))",
        "create table readings (id int)",
        "create index bloom on readings using brin (id int4_bloom_ops (n_distinct_per_range = 5000))",
        """create function number(text) returns int immutable language sql as 'select $1::int';
           create table texts (v text);
           create index parsed on texts
           using brin (number(v) int4_bloom_ops (n_distinct_per_range = 5000))""",
        """create table documents (j jsonb); create index picked on documents
           using brin (((j ->> 'n')::int) int4_bloom_ops (n_distinct_per_range = 5000))""",
        "create table urls (u varchar(2000) unique, long varchar(4000) unique, short varchar(200) unique)",
        f"create table many ({columns})",
        "create table fine (v tsvector, r tstzrange, p point, j jsonb, t text, c cube)",
        "create index on fine using gist (v, r, p, t, c); create index on fine using gin (j)",
        "create index on fine using spgist (t); create index on fine using gin ((j -> 'a' -> (t::int)))",
    )
    assert blockers_of(old, scratch / "new", block_size="4k") == [
        ("declared-widths", "many"),
        ("declared-widths", "urls_u_key"),
        ("too-wide", "bloom"),
        ("too-wide", "parsed"),
        ("too-wide", "picked"),
        ("too-wide", "signed"),
    ]
    accepted = blockers_of(
        old,
        scratch / "new",
        block_size="4k",
        accept="declared-widths",
        defer_indexes=["bloom", "parsed", "picked"],
    )
    assert accepted == [("too-wide", "signed")]


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.wide)])
def test_a_gist_index_that_splits_without_end_blocks_and_leaves_the_machine_its_memory(
    old_with, scratch, jobs
):
    old = old_with(
        "create extension btree_gist; create table t (v text, p point)",
        "create index endless on t using gist (v); create index fine on t using gist (p)",
        f"insert into t select substr({NOISE}, 100 * n, 1200), point(n, n) from generate_series(1, 50) n",
    )
    options = {"block_size": "4k", "work_mem": "16MB", "jobs": jobs}
    [blocker] = check_conversion(old, **options).blockers
    assert (blocker.kind, blocker.relation) == ("rebuild", "endless")
    assert blocker.detail.startswith("A session may take 1.0")
    assert "--defer-index public.endless" in blocker.hint
    checked_and_converted(old, scratch / "new", defer_indexes=["endless"], **options)


def test_the_sample_of_a_large_table_has_its_widest_rows_and_longest_keys(old_with, scratch, monkeypatch):
    monkeypatch.setattr(sample, "TABLE_BYTES", 64 << 10)
    old = old_with(
        "create table tags (id int, a text[]); create table notes (id int, v text)",
        f"""insert into tags select g, case g when 7777 then array[left({NOISE}, 1500)]
            else array(select md5(n::text)
                       from generate_series(1, case g % 500 when 0 then 300 else 1 end) n) end
            from generate_series(1, 20000) g""",
        f"""insert into notes select g, left({NOISE}, case g when 7777 then 3000 else 9 end)
            from generate_series(1, 20000) g""",
        "create index tags_a on tags using gin (a); create index notes_v on notes using brin ((v || v))",
    )
    assert blockers_of(old, scratch / "new", block_size="4k") == [
        ("too-wide", "notes_v"),
        ("too-wide", "tags_a"),
    ]


def test_a_table_that_an_index_function_reads_is_rehearsed_whole(old_with, scratch, monkeypatch):
    monkeypatch.setattr(sample, "TABLE_BYTES", 64 << 10)
    old = old_with(
        "create table big (k int primary key, url varchar(2000) unique)",
        "insert into big select g, g from generate_series(1, 9000) g",
        """create function url(int) returns text immutable language plpgsql as
           'declare u text; begin select url into strict u from public.big where k = $1; return u; end'""",
        "create table t as select generate_series(1, 9000, 100) k; create index on t using hash (url(k))",
    )
    warnings = checked_and_converted(old, scratch / "new", block_size="4k").warnings
    assert [one.relation for one in warnings if one.kind == "declared-widths"] == ["big_url_key"]


def test_a_deferred_index_is_left_for_later(old_with, scratch, bindir, pagelab):
    old = old_with(
        "create table t (id int primary key, v text)",
        f"insert into t values (1, left({NOISE}, 2000)), (2, 'a')",
        "create index t_v on t (v); create schema s; create table s.t as table t",
        "create index t_v on s.t using hash (v)",
    )
    for name, message in {"t_pkey": "cannot be deferred", "t_v": "several", "t_w": "no index"}.items():
        with pytest.raises(Refused, match=message):
            check_conversion(old, block_size="4k", defer_indexes=[name])
    assert (
        "--defer-index public.t_v" in pagelab("convert", old, "--block-size=4k", "--check", status=2).stdout
    )
    pagelab("convert", old, scratch / "new", "--block-size=4k", "--verify", "--defer-index=public.t_v")
    with serve(bindir("4k"), scratch / "new") as server, server.connect() as connection:
        assert not one(
            connection, "select indisvalid from pg_index where indexrelid = 'public.t_v'::regclass"
        )
        connection.execute("delete from t where id = 1")
        connection.execute("vacuum t")
        connection.execute("reindex index public.t_v")
        assert through_index(server, "select id from t where v = 'a'", "t_v") == 2


@pytest.mark.wide
def test_keys_that_larger_blocks_no_longer_compress(old_with, scratch):
    values = ", ".join(["repeat('ab', 1000)"] * 5)
    old = old_with(
        "create extension btree_gist; create table t (a text, b text, c text, d text, e text)",
        "create index tree on t (a, b, c, d, e); create index four on t (a, b, c, d)",
        "create index covering on t using gist ((point(1, 1))) include (a, b, c, d, e)",
        f"insert into t values ({values})",
    )
    assert blockers_of(old, scratch / "new", block_size="32k") == [
        ("too-wide", "covering"),
        ("too-wide", "tree"),
    ]


def test_libraries_are_looked_for_where_the_new_server_will_look(old_with, scratch, bindir):
    own = scratch / "libraries"
    own.mkdir()
    library = {
        size: output_of(bindir(size) / "pg_config", "--pkglibdir") + "/citext.so" for size in ("4k", "8k")
    }
    shutil.copy(library["8k"], own / "mine.so")
    old = old_with(
        "create function mine() returns int language c as '$libdir/mine', 'citext_eq'",
        f"alter system set dynamic_library_path = '{own}:$libdir'",
        "create database other",
        "alter database other set session_preload_libraries = absent",
        dynamic_library_path=f"{own}:$libdir",
    )
    absent, incompatible = check_conversion(old, block_size="4k").blockers
    assert 'session_preload_libraries in database "other" names the library "absent"' in absent.reason
    assert (incompatible.kind, incompatible.detail[:20]) == ("library", "Incompatible library")

    with serve(bindir("8k"), old) as server, server.connect() as connection:
        connection.execute("drop database other")
    shutil.copy(library["4k"], own / "mine.so")
    checked_and_converted(old, scratch / "new", block_size="4k")

    shutil.copy(library["8k"], own / "amcheck.so")  # It hides the good one in $libdir.
    assert blockers_of(old, scratch / "other", block_size="4k", verify=True) == [("library", None)]


def test_a_wide_catalog_row_names_the_users_table(old_with, scratch):
    values = ", ".join(f"'{number * 2654435761 % 2**32:x}{number * 40503:x}'" for number in range(330))
    old = old_with(
        "create table parent (v text) partition by list (v)",
        f"create table listed partition of parent for values in ({values})",
    )
    assert blockers_of(old, scratch / "new", block_size="4k") == [("too-wide", "listed")]


def test_a_key_of_root_and_a_cold_standby_work(old_with, scratch, bindir):
    old = old_with("create table t as select 1 id")
    output_of(
        *("openssl", "req", "-new", "-x509", "-nodes", "-subj", "/CN=localhost"),
        *("-keyout", old / "server.key", "-out", old / "server.crt"),
    )
    if IS_ROOT:
        os.chown(old / "server.key", 0, server_account().gid)
        (old / "server.key").chmod(0o640)
    old.chmod(0o750)
    with (old / "postgresql.conf").open("a") as file:
        file.write("ssl = on\nmax_connections = 30\nwal_level = logical\n")
    checked_and_converted(old, scratch / "new", block_size="4k")
    standby = copy_cluster(scratch / "new", scratch / "standby")
    (standby / "standby.signal").touch()
    with serve(bindir("4k"), scratch / "new") as primary:
        following = serve(bindir("4k"), standby, primary_conninfo=primary.conninfo())
        with following, primary.connect() as connection:
            assert one_of(following, "select pg_is_in_recovery()")
            connection.execute("alter system set synchronous_standby_names = '*'")
            connection.execute("select pg_reload_conf()")
            connection.execute("insert into t values (2)")
            wait_until(lambda: one_of(following, "select count(*) from t") == 2)


def test_a_base_backup_is_converted_while_its_primary_runs(old_with, scratch, bindir):
    (scratch / "space").mkdir()
    server_account().give(scratch / "space")
    old = old_with(
        f"create tablespace space location '{scratch}/space'",
        "create table t tablespace space as select generate_series(1, 1000) id",
    )
    with serve(bindir("8k"), old) as server:
        mapping = f"{scratch}/space={scratch}/space-backup"
        client(server, "pg_basebackup", "-D", scratch / "backup", "-cfast", "--no-sync", "-T", mapping)
        assert blockers_of(scratch / "backup", scratch / "new", block_size="4k") == [("tablespace", None)]
        places = {"space": scratch / "space-new"}
        done = checked_and_converted(scratch / "backup", scratch / "new", block_size="4k", tablespaces=places)
    assert "copy" in {one.kind for one in done.warnings}
    with serve(bindir("4k"), scratch / "new") as server:
        assert one_of(server, "select count(*) from t") == 1000


def test_after_a_check_the_real_run_compiles_nothing(scratch, bindir):
    create_private_cluster(bindir("8k"), old := scratch / "old", ["--wal-segsize=1"])
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        connection.execute(f"""
            create table t (id serial primary key, v text, a int[]); create index on t using gin (a);
            create index on t (left(v, 9)); alter table t alter v set storage external;
            insert into t (v, a) select left({NOISE}, g * 3), array[g] from generate_series(1, 2500) g;
            create table inline (v text) with (toast_tuple_target = 8160);
            insert into inline values (repeat('a', 5000)); delete from t where id % 9 = 0;
            select lo_from_bytea(0, repeat('a', 100000)::bytea)""")
    command = [PAGELAB, "convert", old, scratch / "new", "--block-size=4k", "--work-mem=1MB", "--verify"]
    environment = os.environ | {"PAGELAB_CACHE": str(scratch / "cache")}
    subprocess.run([*command, "--check"], env=environment, check=True, capture_output=True)
    compiled = set((scratch / "cache").glob("kernels/*/*"))
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert compiled
    assert set((scratch / "cache").glob("kernels/*/*")) == compiled
