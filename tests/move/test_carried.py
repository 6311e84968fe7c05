"""What replication does not carry, changed while the new server follows, and the refusals of a switch."""

import subprocess
import threading

import psycopg
import pytest

import pagelab
from support import wait_until
from support.moving import PAST_THE_FENCE, Moving

SCHEMA = """
    CREATE EXTENSION ltree;
    CREATE TABLE paths (path ltree PRIMARY KEY, hits int, body text, pair int[], flag bool);
    ALTER TABLE paths ALTER body SET STORAGE EXTERNAL;
    INSERT INTO paths SELECT ('a.' || g)::ltree, 0, repeat('x', 5000), '{1,NULL}', true
        FROM generate_series(1, 20) g;
    CREATE TABLE keyless (hits int, body text);
    INSERT INTO keyless SELECT 0, body FROM paths;
    CREATE TABLE documents (document json);
    CREATE TABLE emptied (id serial PRIMARY KEY);
    CREATE UNLOGGED TABLE cache (id int PRIMARY KEY, value text);
    INSERT INTO cache SELECT g, repeat('v', 200) FROM generate_series(1, 20000) g;
    CREATE MATERIALIZED VIEW stale AS SELECT id, random() FROM cache;
    CREATE UNIQUE INDEX ON stale (id);
    CREATE MATERIALIZED VIEW unchanged AS SELECT random();
    CREATE MATERIALIZED VIEW filled_later AS SELECT random() WITH NO DATA;
    CREATE MATERIALIZED VIEW emptied_later AS SELECT random();
    CREATE RULE kept AS ON DELETE TO cache WHERE OLD.id = 1 DO INSTEAD NOTHING;
    ALTER TABLE cache ENABLE ALWAYS RULE kept;
    CREATE TABLE fragments (id int PRIMARY KEY, fragment xml);
    ALTER DATABASE postgres SET xmloption = document;
    SELECT pg_replication_origin_create('mine');
    CREATE SEQUENCE uncalled;
    CREATE ROLE owner; CREATE ROLE leaver; CREATE ROLE readers; CREATE ROLE member LOGIN IN ROLE readers;
    ALTER TABLE documents OWNER TO owner;
    ALTER ROLE member SET session_preload_libraries = auto_explain;
    ALTER ROLE member SET temp_buffers = 500;
    SELECT lo_from_bytea(g, 'first') FROM generate_series(1, 4) g;
"""
CHANGES = """
    INSERT INTO documents VALUES ('{"a":  1}');
    TRUNCATE emptied RESTART IDENTITY;
    DELETE FROM cache WHERE id % 7 = 0;
    REFRESH MATERIALIZED VIEW CONCURRENTLY stale;
    REFRESH MATERIALIZED VIEW filled_later;
    REFRESH MATERIALIZED VIEW emptied_later WITH NO DATA;
    INSERT INTO fragments VALUES (1, xmlparse(content 'a<b/>'));
    SELECT pg_replication_origin_advance('mine', '0/99');
    SELECT setval('uncalled', 77, false);
    CREATE TEMP TABLE scratch (id serial PRIMARY KEY); CREATE INDEX ON scratch (id); DROP TABLE scratch;
    ALTER ROLE owner RENAME TO former_owner; CREATE ROLE owner; DROP ROLE leaver;
    CREATE ROLE "new comer" LOGIN PASSWORD 'fresh' VALID UNTIL '2999-01-01' IN ROLE readers;
    ALTER ROLE "new comer" SET search_path = "a,b", public;
    ALTER DATABASE postgres SET effective_cache_size = 1000;
    REVOKE readers FROM member; GRANT pg_monitor TO member WITH ADMIN OPTION;
    ALTER ROLE member PASSWORD 'changed' CONNECTION LIMIT 3;
    SELECT lo_unlink(1), lo_put(2, 3000000, 'sparse'), lo_from_bytea(5, ''), lo_create(6);
    GRANT SELECT ON LARGE OBJECT 3 TO "new comer"; ALTER LARGE OBJECT 4 OWNER TO "new comer";
"""
FACTS = [
    *(
        f"SELECT * FROM {name} t ORDER BY t::text"
        for name in ("paths", "keyless", "cache", "stale", "unchanged")
    ),
    "SELECT * FROM filled_later",
    "SELECT document::text FROM documents",
    "SELECT matviewname, ispopulated FROM pg_matviews ORDER BY 1",
    "SELECT last_value, is_called FROM uncalled",
    "SELECT tablename, tableowner FROM pg_tables WHERE schemaname = 'public' ORDER BY 1",
    "SELECT rolname, rolpassword, rolvaliduntil, rolconnlimit FROM pg_authid"
    " WHERE rolname <> 'pagelab_move' ORDER BY 1",
    "SELECT roleid::regrole::text, member::regrole::text, admin_option FROM pg_auth_members ORDER BY 1, 2",
    "SELECT oid, lomowner::regrole::text, lomacl::text, lo_get(oid) FROM pg_largeobject_metadata ORDER BY 1",
    "SELECT pg_replication_origin_progress('mine', false)",
    "SHOW effective_cache_size",
]


@pytest.fixture
def following(bindir, scratch):
    with Moving(bindir("8k"), scratch, databases=("postgres",), schema=SCHEMA) as moving:
        moving.move("start", "--accept=unidentified-rows")
        yield moving


def test_all_that_replication_leaves_behind_is_carried(following):
    following.run("source", CHANGES)
    following.run("source", "REINDEX TABLE CONCURRENTLY paths")
    following.run("source", "VACUUM FULL")

    def keep_writing():
        with pytest.raises(psycopg.OperationalError), following.connect("source") as link:  # noqa: PT012
            for turn in range(10**9):
                link.execute(f"UPDATE paths SET hits = hits + 1 WHERE path = 'a.{turn % 20}'")
                link.execute(
                    "UPDATE keyless SET hits = hits + 1 WHERE ctid = (SELECT min(ctid) FROM keyless)"
                )
                link.execute(f"UPDATE cache SET value = '{turn}' WHERE id = {turn * 997 % 20000}")
                link.execute(f"SELECT lo_put(3, 0, '{turn}'), pg_sleep(0.002)")

    writer = threading.Thread(target=keep_writing)
    writer.start()
    assert following.move("switch")["compared_rows"] == 41
    writer.join()
    for query in FACTS:
        assert following.run("new", query) == following.run("source", query, options=PAST_THE_FENCE), query
    newcomer, member = {"user": "new comer", "password": "fresh"}, {"user": "member", "password": "changed"}
    assert following.run("new", "SHOW search_path", **newcomer) == [('"a,b", public',)]
    assert following.run("new", "SHOW temp_buffers", **member) == [("4000kB",)]
    assert following.run("new", "SHOW auto_explain.log_analyze", **member) == [("off",)]
    for login in (member, {"dbname": "template1"}, {"options": "-c default_transaction_read_only=off"}):
        with pytest.raises(psycopg.OperationalError, match="closed by pagelab move"):
            following.connect("source", **login)
    following.run("new", "REFRESH MATERIALIZED VIEW CONCURRENTLY stale")


def test_a_change_to_the_schema_is_held_off_or_named(following):
    held_off = [
        "CREATE TABLE later ()",
        "ALTER TABLE paths DROP CONSTRAINT paths_pkey",
        "DROP TABLE keyless",
        "CREATE INDEX CONCURRENTLY ON paths (hits)",
        "GRANT SELECT ON paths TO member",
        "SET session_replication_role = replica; CREATE VIEW later AS SELECT",
    ]
    for statement in held_off:
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="is held off"):
            following.run("source", statement)

    forced = "ALTER TABLE paths ADD extra int; CREATE TABLE later (id int)"
    following.run("source", f"SET pagelab.allow_ddl = on; {forced}; INSERT INTO later VALUES (7)")
    following.run("source", "CREATE DATABASE other")
    following.run("source", "CREATE TABLE in_template ()", dbname="template1")
    following.run("source", "ALTER SYSTEM SET work_mem = '9MB'")
    error = following.move("switch", status=2)
    for named in (
        'Table public.paths in database "postgres" was changed.',
        'Table public.later in database "postgres" is new.',
        'Table public.in_template in database "template1" is new.',
        'Database "other" is new.',
        "The configuration's work_mem is new.",
    ):
        assert named in error
    accepted = "--accept=schema-changes,configuration-changes"
    assert 'Database "other" is new.' in following.move("switch", accepted, status=2)

    following.run("source", "DROP DATABASE other")
    assert "The tables are public.later, public.paths." in following.move("switch", accepted, status=2)
    psql = following.move("status")["follower_psql"]
    subprocess.run(f"{following.source.bindir}/{psql} -c '{forced}'", shell=True, check=True)
    following.move("switch", accepted)
    following.move("finish")
    assert following.run("new", "SELECT * FROM later") == [(7,)]


def test_other_rows_on_the_follower_stop_the_switch(following):
    following.run("new", "UPDATE paths SET flag = false WHERE path = 'a.3'", options=PAST_THE_FENCE)
    following.run("new", "INSERT INTO keyless VALUES (1)", options=PAST_THE_FENCE)
    error = following.move("switch", status=1)
    assert 'Table public.paths in database "postgres" has other values.' in error
    assert 'Table public.keyless in database "postgres" has a row count of 21, not 20.' in error
    assert (following.is_open("source"), following.is_open("new")) == (True, False)


def test_status_names_a_key_that_does_not_fit_and_a_lost_slot(bindir, scratch):
    schema = "CREATE TABLE notes (note text PRIMARY KEY); CREATE TABLE bulk (id int PRIMARY KEY)"
    with Moving(bindir("8k"), scratch, databases=("postgres",), schema=schema) as moving:
        moving.move("start", "--max-wal=32MB")
        moving.run(
            "source", "INSERT INTO notes SELECT string_agg(md5(g::text), '') FROM generate_series(1, 60) g"
        )
        cause = wait_until(lambda: moving.move("status")["stopped_because"])
        assert "a change to table public.notes cannot be applied: index row size 1936 exceeds" in cause

        for number in range(5):
            moving.run("source", f"INSERT INTO bulk VALUES ({number}); SELECT pg_switch_wal()")
        moving.run("source", "CHECKPOINT")
        assert "held more WAL than its bound" in moving.move("status")["stopped_because"]
        moving.move("abort")
        assert moving.leftovers("source") == []


@pytest.mark.parametrize("moment", ["before the comparison", "after it", "without it"])
def test_the_right_one_of_two_equal_rows_is_deleted(bindir, scratch, moment):
    schema = """
        CREATE TABLE amounts (n numeric, i interval);
        INSERT INTO amounts VALUES (1.0, '1 day'), (1.00, '24h')
    """
    with Moving(bindir("8k"), scratch, databases=("postgres",), schema=schema) as moving:
        moving.move("start")

        def delete(step=None):
            if step in (None, pagelab.Step("Switching")):
                moving.run("source", "DELETE FROM amounts WHERE n::text = '1.00'")

        if moment != "after it":
            delete()
        pagelab.switch_move(moving.new, skip_comparison=moment == "without it", progress=delete)
        assert moving.run("new", "SELECT n::text, i::text FROM amounts") == [("1.0", "1 day")]


def test_a_write_to_a_database_that_is_not_followed_is_named(bindir, scratch):
    with Moving(bindir("8k"), scratch, databases=("postgres",), schema="SELECT") as moving:
        moving.run("source", "CREATE DATABASE closed ALLOW_CONNECTIONS false")
        moving.run("source", "CREATE SEQUENCE numbers", dbname="template1")
        moving.move("start")
        for allowed in (True, False):
            moving.run("source", f"ALTER DATABASE closed ALLOW_CONNECTIONS {allowed}")
        moving.run("source", "SELECT nextval('numbers')", dbname="template1")
        error = moving.move("switch", status=2)
        assert 'Database "closed" was changed.' in error
        assert 'The position of public.numbers in database "template1" was changed.' in error
