"""The new cluster answers and refuses as the old one did, and nobody gains a right on the way."""

import json

import psycopg
import pytest
from judging import (
    blockers_of,
    cancel_while_it_waits,
    checked_and_converted,
    dump,
    one,
    one_of,
    serve,
    serving_copy,
    through_index,
)

from pagelab import Refused, convert_cluster

DAY = "create function day(timestamptz) returns date immutable language sql as 'select $1::date'"
EVENINGS = "select timestamptz '2020-01-01 20:00+00' as at from generate_series(1, 100)"


def test_indexes_are_rebuilt_under_settings_from_every_level(old_with, scratch, bindir, pagelab):
    old = old_with(
        "alter system set timezone = 'Asia/Tokyo'",
        "alter database postgres set app.lang = 'french'",
        "alter role all set extra_float_digits = -13",
        "set timezone = 'Asia/Tokyo'; set app.lang = 'french'; set extra_float_digits = -13",
        "set default_text_search_config = english",
        "create function doc(text) returns tsvector immutable language sql as 'select to_tsvector($1)'",
        """create function local_doc(text) returns tsvector immutable language plpgsql
           as $$begin return to_tsvector(current_setting('app.lang')::regconfig, $1); end$$""",
        DAY,
        f"""create table d as select 'running dogs chevaux' body, at, bytea '\\001' v, pi() f
            from ({EVENINGS}) evenings""",
        "create index d_doc on d using gist (doc(body))",
        "create index d_local on d using gist (local_doc(body))",
        "create index d_day on d using brin (day(at)); create index d_v on d using spgist ((v::text))",
        "create index d_f on d using spgist ((f::text)); create index d_tree on d (day(at), (v::text))",
        bytea_output="escape",
    )
    (old / "postmaster.opts").write_text(f'postgres "-D" "{old}" "-c" "bytea_output=escape"\n')
    with (old / "postgresql.conf").open("a") as file:
        file.write("default_text_search_config = english\nstatement_timeout = 1\n")
    done = json.loads(
        pagelab("convert", old, scratch / "new", "--block-size=4k", "--verify", "--json").stdout
    )
    assert {one["relation"] for one in done["unverified"]} == {"d_doc", "d_local", "d_day", "d_v", "d_f"}
    with serve(bindir("4k"), scratch / "new", statement_timeout=0) as server:
        with server.connect() as connection:
            connection.execute("drop index d_tree")
        for index, condition in {
            "d_doc": "doc(body) @@ to_tsquery('dog')",
            "d_local": "local_doc(body) @@ 'cheval'",
            "d_day": "day(at) = '2020-01-02'",
            "d_v": r"v::text = '\001'",
            "d_f": "f::text = '3.1'",
        }.items():
            assert through_index(server, f"select count(*) from d where {condition}", index) == 100, index


def test_the_settings_of_the_role_that_writes_a_table_count(old_with, scratch, bindir):
    old = old_with(
        DAY,
        "create role app login; alter role app in database postgres set timezone = 'Asia/Tokyo'",
        "create role reader login; alter role reader set timezone = 'America/Lima'",
        f"set timezone = 'Asia/Tokyo'; create table t as {EVENINGS}; alter table t owner to app",
        "create index t_day on t using brin (day(at)); create index on t (day(at), at)",
        "grant select on t to reader",
    )
    assert [
        one.relation for one in checked_and_converted(old, scratch / "new", block_size="4k").unverified
    ] == ["t_day"]
    with serve(bindir("4k"), scratch / "new") as server:
        with server.connect() as connection:
            connection.execute("drop index t_day_at_idx")
        query = "select count(*) from t where day(at) = '2020-01-02'"
        assert through_index(server, query, "t_day", role="app") == 100

    for way_to_write in (
        "create view v as table t; create view w as table v; grant insert on w to reader",
        "drop view w; create function add() returns void security definer language sql as 'select'",
        "drop function add; grant insert on t to reader",
    ):
        with serve(bindir("8k"), old) as server, server.connect() as connection:
            connection.execute(way_to_write)
        assert blockers_of(old, scratch / "other", block_size="4k") == [("rebuild", "t_day")]


def test_other_roles_code_matters_only_if_the_functions_may_reach_it(old_with, scratch, bindir):
    old = old_with(
        "create role app login; create role other; grant create on schema public to public; set role app",
        "create table synonyms (word text, meaning text); insert into synonyms values ('a', 'b')",
        """create function meaning(text) returns text immutable language plpgsql set search_path = public as
           $$begin return (select lower(meaning) from synonyms where word = $1);
           exception when others then return $1; end$$""",
        "create table t as select 'a' v; create index t_v on t using spgist (meaning(v))",
        "alter function meaning reset search_path",
        "set role other; create function unrelated() returns int language sql as 'select 1'",
    )
    checked_and_converted(old, scratch / "new", block_size="4k")
    with serve(bindir("4k"), scratch / "new") as server:
        assert through_index(server, "select count(*) from t where meaning(v) = 'b'", "t_v", role="app") == 1
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        connection.execute("alter function unrelated rename to lower")
    with pytest.raises(Refused, match='may call "lower", which another role owns'):
        convert_cluster(old, scratch / "other", block_size="4k")


def test_keys_made_under_a_sessions_own_settings_are_kept_and_do_not_fail_verify(old_with, scratch, bindir):
    old = old_with(
        DAY, f"set timezone = 'Asia/Tokyo'; create table t as {EVENINGS}; create index on t (day(at))"
    )
    [unverified] = convert_cluster(old, scratch / "new", block_size="4k", verify=True).unverified
    assert "structure only" in unverified.reason
    with serve(bindir("4k"), scratch / "new", enable_bitmapscan="off") as server:
        assert (
            through_index(server, "select count(*) from t where day(at) = '2020-01-02'", "t_day_idx") == 100
        )


def test_a_function_that_needs_the_clients_search_path_gets_it(old_with, scratch, bindir):
    """That is how pg_upgrade leaves an index made before 17, which REINDEX can then no longer build."""
    old = old_with(
        "create schema tools; create extension unaccent schema tools; create extension pg_trgm",
        "alter database postgres set search_path = public, tools",
        """create function plain(text) returns text immutable language plpgsql set search_path = tools
           as 'begin return unaccent($1); end'""",
        "create table t as select 'crème brûlée' v; create index t_v on t using gin (plain(v) gin_trgm_ops)",
        "create index on t (plain(v)); alter function plain reset search_path",
    )
    with serving_copy(bindir("8k"), old) as server:
        before = dump(server)
    assert [
        one.relation for one in checked_and_converted(old, scratch / "new", block_size="4k").unverified
    ] == ["t_v"]
    with serve(bindir("4k"), scratch / "new") as server:
        assert dump(server) == before
        assert through_index(server, "select count(*) from t where plain(v) like '%brulee'", "t_v") == 1


def test_an_invalid_index_that_is_ready_goes_on_enforcing(old_with, scratch, bindir):
    old = old_with("create table t as select g id from generate_series(1, 2000) g; create table other ()")
    with serve(bindir("8k"), old) as server:
        for definition in (
            "unique index concurrently one on t (id)",
            "index concurrently two on t using hash (id)",
        ):
            cancel_while_it_waits(server, f"create {definition}", "table other")
    checked_and_converted(old, scratch / "new", block_size="4k")
    with serve(bindir("4k"), scratch / "new") as server, server.connect() as connection:
        flags = "select indisvalid, indisready from pg_index where indrelid = 't'::regclass"
        assert connection.execute(flags).fetchall() == [(False, True)] * 2
        with pytest.raises(psycopg.errors.UniqueViolation):
            connection.execute("insert into t values (1500)")
        connection.execute("insert into t values (0); reindex index one; reindex index two")


def test_no_code_of_a_database_owner_runs_as_a_superuser(old_with, scratch, bindir):
    old = old_with(
        "create role mallory login; alter database postgres owner to mallory",
        """create function wrapper(varchar) returns text immutable language plpgsql
           as 'begin return lower($1); end'""",
        "create table t (v varchar(400)); insert into t values ('Abc')",
        "set role mallory; create sequence calls; grant all on calls to public",
        """create function note() returns bool language sql as $$select case when rolsuper
           then pg_catalog.nextval('public.calls') > 0 else true end
           from pg_catalog.pg_roles where rolname = current_user$$""",
        """create function same(oid, int) returns bool language sql
           as 'select public.note() and oideq($1, $2::oid)'""",
        "create operator = (function = same, leftarg = oid, rightarg = int)",
        """create function lower(varchar) returns text language sql
           as 'select upper($1::text) where public.note()'""",
        "create function tuned() returns int language sql set effective_cache_size = 1000 as 'select 1'",
        "alter database postgres set search_path = public, pg_catalog; reset role",
        "alter function wrapper set search_path = public; create index t_v on t using hash (wrapper(v))",
        "alter function wrapper reset search_path; select setval('calls', 1000)",
    )
    with serving_copy(bindir("8k"), old) as server:
        before = dump(server)
    convert_cluster(old, scratch / "new", block_size="4k", verify=True)
    with serve(bindir("4k"), scratch / "new") as server:
        assert one_of(server, "select last_value from calls") == 1000
        assert dump(server) == [line.replace(b"size TO '1000'", b"size TO '8000kB'") for line in before]
        assert through_index(server, "select count(*) from t where wrapper(v) = 'ABC'", "t_v") == 1


def test_commit_timestamps_and_transaction_ids_are_kept(old_with, scratch, bindir):
    old = old_with(
        "alter system set track_commit_timestamp = on",
        "create table t (id int)",
        "do $$begin for id in 1..30000 loop insert into t values (id); commit; end loop; end$$",
        track_commit_timestamp="on",
        synchronous_commit="off",
    )
    query = """select count(distinct xmin::text), string_agg(concat(xmin, pg_xact_commit_timestamp(xmin),
               pg_xact_status(xmin::text::xid8)), ',' order by id),
               count(pg_xact_commit_timestamp(xmin)) from t"""
    with (
        serving_copy(bindir("8k"), old, track_commit_timestamp="on") as server,
        server.connect() as connection,
    ):
        before = connection.execute(query).fetchone()
    assert before[0] == before[2] == 30000
    convert_cluster(old, scratch / "new", block_size="4k", verify=True)
    convert_cluster(scratch / "new", scratch / "back", block_size="8k")
    for size, name in (("4k", "new"), ("8k", "back")):
        with serve(bindir(size), scratch / name) as server, server.connect() as connection:
            connection.execute("vacuum")
            assert connection.execute(query).fetchone() == before
            connection.execute("insert into t values (0)")
            assert one(connection, "select pg_xact_commit_timestamp(xmin) from t where id = 0")
