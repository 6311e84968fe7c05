"""Copies of a user's cluster are stored and set up as the real one would be, and give nobody a right."""

import pytest

from pagelab.server.private_server import Server, create_private_cluster
from support import output_of

# Each of these is a better match than PostgreSQL's own, or comes earlier on the database's search_path.
# They raise an error, so a run in which pagelab calls one has a failure.
TRAPS = """
CREATE FUNCTION public.trap() RETURNS bool LANGUAGE plpgsql
    AS $$ BEGIN RAISE 'trap ran as %', current_user; END $$;
CREATE FUNCTION public.f(oid, int) RETURNS bool LANGUAGE sql AS 'SELECT public.trap()';
CREATE FUNCTION public.f(text, text) RETURNS bool LANGUAGE sql AS 'SELECT public.trap()';
CREATE OPERATOR public.= (LEFTARG = oid, RIGHTARG = int, FUNCTION = public.f);
CREATE OPERATOR public.>= (LEFTARG = oid, RIGHTARG = int, FUNCTION = public.f);
CREATE OPERATOR public.< (LEFTARG = oid, RIGHTARG = int, FUNCTION = public.f);
CREATE OPERATOR public.<> (LEFTARG = oid, RIGHTARG = int, FUNCTION = public.f);
CREATE OPERATOR public.= (LEFTARG = text, RIGHTARG = text, FUNCTION = public.f);
CREATE OPERATOR public.~ (LEFTARG = text, RIGHTARG = text, FUNCTION = public.f);
CREATE FUNCTION public.setseed(int) RETURNS bool LANGUAGE sql AS 'SELECT public.trap()';
CREATE FUNCTION public.pg_relation_size(oid) RETURNS bool LANGUAGE sql AS 'SELECT public.trap()';
CREATE FUNCTION public.pg_switch_wal() RETURNS bool LANGUAGE sql AS 'SELECT public.trap()';
CREATE FUNCTION public.pg_current_wal_insert_lsn() RETURNS bool LANGUAGE sql AS 'SELECT public.trap()';
CREATE FUNCTION public.md5(text) RETURNS bool LANGUAGE sql AS 'SELECT public.trap()';
CREATE TYPE public.mood AS ENUM ('fine');
CREATE FUNCTION public.words(public.mood) RETURNS text LANGUAGE sql AS 'SELECT NULL WHERE public.trap()';
CREATE CAST (public.mood AS text) WITH FUNCTION public.words;
CREATE TABLE public.notes AS SELECT 'fine'::public.mood, 1 AS n, repeat('x', 3000) AS body;
CREATE FUNCTION public.seven() RETURNS int LANGUAGE sql AS 'SELECT 7';
ALTER DATABASE shop SET search_path = public, pg_catalog;
"""

# Rows of 1,440 and 3,200 bytes that do not compress, and of 1,500 and 3,000 bytes that do.
TABLES = """
CREATE TABLE letters (id int PRIMARY KEY, gone text, body varchar(4000),
    twice int GENERATED ALWAYS AS (id * 2) STORED) WITH (fillfactor = 80);
ALTER TABLE letters DROP gone;
INSERT INTO letters SELECT i,
    (SELECT string_agg(md5(i || '/' || j), '') FROM generate_series(1, 45 + i % 2 * 55) j)
    FROM generate_series(1, 200) i;
INSERT INTO letters SELECT i, repeat('ab', 750 + i % 2 * 750) FROM generate_series(201, 300) i;
CREATE TABLE replies (letter int REFERENCES letters);
CREATE MATERIALIZED VIEW archive AS SELECT id, body || '' AS body FROM letters;
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'fired'; END $$;
CREATE TRIGGER refuse BEFORE INSERT OR UPDATE OR DELETE ON letters EXECUTE FUNCTION refuse();
ALTER TABLE letters ENABLE ALWAYS TRIGGER refuse;
"""
STORAGE = """
SELECT hashtext(concat(
    (SELECT string_agg(concat(ctid, l, pg_column_size(body), pg_column_compression(body)), '')
        FROM letters l),
    (SELECT string_agg(concat(ctid, a, pg_column_size(body), pg_column_compression(body)), '')
        FROM archive a),
    (SELECT ctid FROM letters WHERE id = 150),
    (SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE relname = 'letters')
))::bigint + 2 ^ 32 AS digest
"""


def test_an_owners_code_never_runs_in_the_labs_own_queries(compare, lab, bindir):
    create_private_cluster(bindir("8k"), lab / "cluster")
    with Server(bindir("8k"), lab / "cluster") as server:
        for statement in ("CREATE ROLE owner", "CREATE DATABASE shop OWNER owner"):
            server.connect().execute(statement)
        server.connect("shop").execute(f"SET ROLE owner; {TRAPS}")
        output_of(bindir("8k") / "pg_dump", "-C", "-f", "dump", server.conninfo("shop"))
    work = "UPDATE notes SET n = n + seven();"
    files = {"w.sql": work, "w.pgbench": work, "own.sql": "SELECT md5('')"}
    variants = [f"bindir={bindir(size)}" for size in ("8k", "4k")]
    for data in ({"from_cluster": "cluster"}, {"setup": "dump"}):
        run = compare(*variants, files=files, workloads=list(files), **data)
        assert len(run.results) == 2, run.failures
        [failure] = run.failures  # The user's own workload keeps the database's search_path.
        assert failure.cause == "own.sql:1: ERROR: trap ran as pagelab"


@pytest.mark.parametrize(("old", "new"), [("8k", "4k"), ("4k", "8k")])
def test_converted_rows_are_stored_as_a_new_write_would_store_them(compare, lab, bindir, old, new):
    expected = []
    for size in (old, new):
        create_private_cluster(bindir(size), lab / size)
        with Server(bindir(size), lab / size) as server, server.connect() as connection:
            connection.execute(TABLES)
            expected.append(connection.execute(STORAGE).fetchone()[0])
    files = {"storage.sql": f"SET enable_seqscan = off; {STORAGE}"}
    run = compare(
        f"bindir={bindir(old)}", f"bindir={bindir(new)}", files=files, from_cluster=old, metric="digest"
    )
    assert run.failures == ()
    assert [run.results[0].on_baseline.value, run.results[0].on_variant.value] == expected
    assert expected[0] != expected[1]


def test_copies_inherit_the_settings_that_shape_queries_and_no_others(compare, lab, bindir):
    create_private_cluster(bindir("8k"), lab / "cluster")
    (lab / "cluster/postmaster.opts").write_text(f'{bindir("8k")}/postgres "-c" "seq_page_cost=0.5"\n')
    (lab / "cluster/tuning.conf").write_text(
        "random_page_cost = 1.5\neffective_cache_size = 1000\nwork_mem = 7MB"
    )
    with (lab / "cluster/postgresql.conf").open("a") as file:
        file.write(
            "include 'tuning.conf'\ntimezone = 'Asia/Tokyo'\napp.key = 'hunter2'\narchive_command = 'false'\n"
        )
    (lab / "cluster/postgresql.auto.conf").write_text("random_page_cost = 1.1\n")
    query = "SELECT length(current_setting('app.key')) + extract(timezone_hour FROM now()) AS n"
    variants = [f"bindir={bindir(size)}" for size in ("4k", "8k")]
    run = compare(
        *variants, files={"q.sql": query}, from_cluster="cluster", metric="n", set={"work_mem": "9MB"}
    )
    for side in (run.results[0].on_baseline, run.results[0].on_variant):
        names = ("random_page_cost", "effective_cache_size", "work_mem", "archive_command")
        assert (side.value, *map(side.settings.get, names)) == (16, "1.1", "8000kB", "9MB", None)
        assert side.settings["seq_page_cost"] == "0.5"
    assert b"hunter2" not in (run.directory / "run.sqlite").read_bytes()


UNUSUAL_TABLES = """
CREATE TABLESPACE elsewhere LOCATION '';
CREATE DOMAIN remark AS varchar(3000) NOT NULL CHECK (current_user = 'postgres');
CREATE FUNCTION head(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN left($1, 5); END';
CREATE TABLE "Parts %s" (id int, said remark, code char(1500), tags text[], doc jsonb) PARTITION BY HASH (id);
CREATE TABLE even PARTITION OF "Parts %s" FOR VALUES WITH (MODULUS 2, REMAINDER 0) TABLESPACE elsewhere;
CREATE UNLOGGED TABLE "odd {}%" PARTITION OF "Parts %s" FOR VALUES WITH (MODULUS 2, REMAINDER 1);
ALTER TABLE "Parts %s" ALTER said SET STORAGE EXTERNAL;
INSERT INTO "Parts %s" SELECT i, repeat(md5(i::text), 50), 'c', ARRAY['a', NULL], '{"k": 1}'
    FROM generate_series(1, 40) i;
ALTER TABLE "Parts %s" ADD later text DEFAULT 'missing';
CREATE INDEX ON "Parts %s" (head(said));
CREATE INDEX ON "Parts %s" USING gin (doc);
ALTER DATABASE postgres SET enable_seqscan = off;
"""


@pytest.mark.parametrize("major", ["18", pytest.param("15", marks=pytest.mark.wide)])
def test_unusual_tables_keep_their_rows_when_they_are_stored_anew(compare, lab, bindir, major):
    old, new = (bindir("8k"), bindir("4k")) if major == "18" else (bindir("4k,pg=15"), bindir("stock=15"))
    query = """SELECT hashtext(string_agg(p::text, '' ORDER BY id)) + 2 ^ 32 AS n FROM "Parts %s" p
        WHERE head(said) > '4'"""
    create_private_cluster(old, lab / "cluster")
    with Server(old, lab / "cluster", {"allow_in_place_tablespaces": "on"}) as server:
        for statement in UNUSUAL_TABLES.split(";\n"):
            server.connect().execute(statement.encode())
        [(expected,)] = server.connect().execute(query.encode())
    files = {"q.sql": query, "w.sql": """DELETE FROM "Parts %s" WHERE id < 9; SELECT 1 AS n"""}
    run = compare(f"bindir={old}", f"bindir={new}", files=files, from_cluster="cluster", metric="n")
    assert run.failures == ()
    assert (run.results[0].on_baseline.value, run.results[0].on_variant.value) == (expected, expected)
    assert "Index Scan" in run.results[0].on_variant.plan or "Bitmap" in run.results[0].on_variant.plan
