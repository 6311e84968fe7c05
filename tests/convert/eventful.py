"""A cluster with one of everything that a conversion must carry, and a seeded past."""

import random
import re
from pathlib import Path
from typing import NamedTuple

import psycopg
import pytest
from judging import dump, serve, serving_copy
from psycopg import sql

from pagelab.base.accounts import server_account
from pagelab.pgdata.control import read_control
from pagelab.server.private_server import create_private_cluster
from support.histories import ODD_NAMES, churn, move_counters_near_wraparound

SCHEMA = """
create function noise(bytes int) returns text volatile language sql as $$
    select left(string_agg(encode(sha256(random()::text::bytea), 'base64'), ''), bytes)
    from generate_series(0, bytes / 44) $$;

create table churn (id int primary key, hot int, cold int, pad text) with (fillfactor = 60);
insert into churn select g, 0, 0, repeat('x', g % 40) from generate_series(1, 1500) g;
create index on churn (cold); create index on churn (pad, cold) include (id);

create table keys (id bigint primary key, few int, amount numeric, word text, fixed char(9), day date,
    r real);
insert into keys select g, nullif(g % 7, 0), round((g % 50)::numeric, g % 3), nullif(noise(g % 4), ''),
    'k' || g % 30, date '2020-01-01' + g % 400, (array['0', '-0', 'NaN', '1'])[1 + g % 4]::real
    from generate_series(1, 20000) g order by random();
create index keys_few on keys (few);
create index keys_plain on keys (few) with (deduplicate_items = off, fillfactor = 55);
create index keys_amount on keys (amount desc nulls last, day);
create index keys_fixed on keys (fixed, r);
create index keys_expression on keys ((repeat(word, 30)), (id % 3));
create unique index keys_partial on keys (id, few) include (word) where few > 3;
create index keys_gin on keys using gin ((array[few])); create index keys_brin on keys using brin (day);
create index keys_hash on keys using hash (word);
create index keys_spgist on keys using spgist (point(id, few));
create index keys_gist on keys using gist (point(id, few));

create table toasted (id serial primary key, pglz text, lz4 text compression lz4, raw bytea, doomed text);
alter table toasted alter raw set storage external;
insert into toasted (pglz, lz4, raw, doomed)
    select repeat(noise(300), g), repeat(noise(500), g), noise(g * 211)::bytea, noise(3000)
    from generate_series(1, 120) g;
alter table toasted drop doomed, add later text default 'missing value';

create table wide (id int primary key, gone text, a text, flag bool, b text compression lz4, c float8);
alter table wide alter a set storage main, alter b set storage main, alter gone set storage main;
insert into wide select g, noise(g * 7 % 900), nullif(noise(g * 37 % 3900), ''), g % 2 = 0,
    repeat(noise(g * 53 % 1500), 2), g from generate_series(1, 300) g;
alter table wide drop gone;

create table narrow (id int, label varchar(400));
insert into narrow select g, noise(g) from generate_series(1, 200) g;
create access method other_heap type table handler heap_tableam_handler;
create table borrowed (id int primary key, note text) using other_heap;
insert into borrowed values (1, noise(9000));
create extension pg_trgm; create index narrow_trigrams on narrow using gist (label gist_trgm_ops);
select pg_replication_origin_create(noise(99)) from generate_series(1, 12);
select pg_replication_origin_advance(roname, '1/1') from pg_replication_origin;
create table crowded (); insert into crowded select from generate_series(1, 3000);
create table empty (id int primary key, note text);
create unlogged table loose (id serial primary key, tags int[]); create index on loose using gin (tags);
insert into loose (tags) select array[g] from generate_series(1, 700) g;
create materialized view summary as select id, pad from churn where id < 300;
create materialized view unfilled as select 1 with no data;
create table parted (id int primary key) partition by hash (id);
create table part0 partition of parted for values with (modulus 2, remainder 0);
create table part1 partition of parted for values with (modulus 2, remainder 1) tablespace outer_space;
insert into parted select generate_series(1, 5000);
create sequence counter increment 5; select nextval('counter') from generate_series(1, 40);
create role reader login password 'secret'; grant select on keys to reader;
create extension citext; create table names (name citext primary key);
insert into names values ('Ab'), ('aC');

select lo_from_bytea(9001, noise(50000)::bytea), lo_from_bytea(9002, repeat('squeeze me ', 9000)::bytea),
    lo_create(9003), lo_create(9004), lo_put(9004, 70001, 'far'), lo_put(9004, 5, 'near'),
    lo_put(9004, 9000, 'mid'), lo_from_bytea(9005, 'short'), lo_truncate(lo_open(9005, 131072), 10240);
set default_toast_compression = lz4; select lo_from_bytea(9006, repeat('and me ', 9000)::bytea);
"""

WITH_ICU = """
create collation blind (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
create index keys_icu on keys (word collate "en-x-icu");
create index keys_blind on keys (word collate blind, few);
"""

LATER = """
delete from keys where id % 10 = 0 or id between 5000 and 9000;
update keys set few = 2 where id % 13 = 0;
update toasted set pglz = pglz || 'more' where id % 4 = 0; delete from toasted where id % 9 = 0;
begin; delete from wide; insert into toasted (raw) values (noise(9000)::bytea);
select lo_unlink(9001); rollback;
"""

TRAP = """
create function trap() returns event_trigger language plpgsql as $$ begin
    if current_setting('listen_addresses') <> '' then raise 'an event trigger ran'; end if; end $$;
create event trigger trap on ddl_command_start execute function trap();
alter event trigger trap enable always;
"""


class Eventful(NamedTuple):
    path: Path
    tablespace: Path
    dump: list
    statistics: list


def make_eventful(bindir, parent, *, seed, wraparound, is_bare):
    """A bare build has neither ICU nor lz4."""
    path, tablespace, rng = parent / "old", parent / "old space", random.Random(seed)
    create_private_cluster(bindir, path, ["--data-checksums", "--wal-segsize=64"])
    with (path / "postgresql.conf").open("a") as file:
        origins = "active_replication_origins" if read_control(path).major >= 18 else "replication_slots"
        file.write(f"max_{origins} = 20\n")
    tablespace.mkdir()
    server_account().give(tablespace)
    if wraparound:
        move_counters_near_wraparound(bindir, path)
    with serve(bindir, path) as server:
        with server.connect() as connection:
            connection.execute(sql.SQL("create tablespace outer_space location {}").format(str(tablespace)))
            connection.execute("select setseed(%s)", [rng.random()])
            connection.execute(
                re.sub(r"(compression( =)?) lz4", r"\1 pglz", SCHEMA) if is_bare else SCHEMA + WITH_ICU
            )
            with pytest.raises(psycopg.errors.UniqueViolation):
                connection.execute("create unique index concurrently keys_invalid on keys (few)")
            churn(server, rng, 60)
            connection.execute("delete from keys where id between 12000 and 16000")
            connection.execute("vacuum analyze keys, churn")  # Leaves deleted pages, and redirects.
            connection.execute("vacuum full pg_class")
            connection.execute(LATER)
            churn(server, rng, 100)
            connection.execute(
                'create database "läti n" encoding LATIN1 template template0 tablespace outer_space'
            )
            connection.execute(TRAP)
        with server.connect("läti n") as connection:
            for name in [name for name in ODD_NAMES if "表" not in name] + ["größe\\\n"]:
                table = sql.Identifier(name)
                connection.execute(sql.SQL("create table {0} ({0} varchar(999))").format(table))
                connection.execute(sql.SQL("create index on {0} using hash ({0})").format(table))
    with serving_copy(bindir, path) as server:
        return Eventful(path, tablespace, dump(server), planner_statistics(server))


def planner_statistics(server):
    with server.connect() as connection:
        return connection.execute(
            "select s::text from pg_stats s where tablename = 'keys' order by 1"
        ).fetchall()
