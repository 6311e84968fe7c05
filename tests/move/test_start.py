"""The check, the blockers, and the ways to get a copy."""

import shutil
import time

import psycopg
import psycopg.sql
import pytest

from pagelab.base.accounts import server_account
from support import output_of, wait_until
from support.moving import Moving, Writers, unused_port
from support.production import Production

ONE_DATABASE = ("postgres",)
WIDE_KEY = """
    CREATE TABLE notes (note text PRIMARY KEY);
    INSERT INTO notes SELECT string_agg(md5(g::text), '') FROM generate_series(1, 60) g;
"""


def kinds(result):
    return sorted({blocker["kind"] for blocker in result["blockers"]})


def test_check_lists_every_blocker_and_changes_nothing(bindir, scratch):
    settings = {"wal_level": "replica", "max_replication_slots": "2", "max_logical_replication_workers": "0"}
    schema = WIDE_KEY + "CREATE TABLE shapes (shape point[]); CREATE ROLE plain LOGIN PASSWORD 'plain'"
    with Moving(bindir("8k"), scratch, settings, ONE_DATABASE, schema) as moving:
        moving.run("source", "SELECT pg_create_physical_replication_slot('standby')")
        replication = ["lost-slots", "no-way-back", "slots", "unidentified-rows", "wal-level", "wal-room"]
        assert kinds(moving.move("check", status=2)) == sorted([*replication, "too-wide"])
        assert kinds(moving.move("check", "--quick", status=2)) == replication
        assert kinds(moving.move("start", status=2)) == replication
        assert moving.leftovers("source") == ["standby"]
        assert not list(scratch.glob("*new*"))
        moving.address = {"user": "plain", "password": "plain"}
        assert kinds(moving.move("check", status=2)) == ["rights"]


def test_a_blocked_conversion_undoes_the_start(bindir, scratch):
    with Moving(
        bindir("8k"), scratch, databases=ONE_DATABASE, schema=WIDE_KEY + "CREATE TABLE keyless ()"
    ) as moving:
        assert kinds(moving.move("start", status=2)) == ["too-wide"]
        assert moving.leftovers("source") == []
        moving.run("source", "DROP TABLE notes")
        assert moving.move("start")["phase"] == "following"
        assert "has not switched" in moving.move("finish", status=2)
        assert "phase is following" in moving.move("back", status=2)
        moving.move("switch", "--accept=no-way-back")
        assert "would lose them" in moving.move("abort", status=2)
        assert "there is no way back" in moving.move("back", status=2)


def test_queries_do_not_queue_behind_the_move(bindir, scratch):
    with Moving(
        bindir("8k"), scratch, databases=ONE_DATABASE, schema="CREATE TABLE keyless (n int)"
    ) as moving:
        with psycopg.connect(moving.conninfo("source")) as reader:
            reader.execute("SELECT FROM keyless")
            start = moving.launch("start")
            wait_until(lambda: "lock timeout" in moving.source.log("log").read_text())
            for _ in range(20):
                moving.run("source", "SET lock_timeout = '5s'; UPDATE keyless SET n = 1")
                time.sleep(0.05)
        assert start.wait() == 0, start.communicate()


@pytest.mark.parametrize("origin", ["backup", "standby"])
def test_the_copy_can_come_from_elsewhere(bindir, scratch, origin):
    with Moving(bindir("8k"), scratch, {"wal_keep_size": "100MB"}, ONE_DATABASE) as moving:
        (space := scratch / "space").mkdir()
        for directory in (space, scratch):
            server_account().give(directory)
        moving.run("source", f"CREATE TABLESPACE space LOCATION '{space}'")
        moving.run("source", "ALTER TABLE orders SET TABLESPACE space")
        mapping = f"--tablespace=space={scratch}/new-space"
        with Writers(moving) as writers:
            options = ["-d", moving.conninfo("source"), *(["-R"] if origin == "standby" else [])]
            options += [f"--tablespace-mapping={space}={scratch}/its-space"]
            backup = moving.source.back_up(scratch / "backup", *options)
            writers.wait_for_more()
            if origin == "backup":
                moving.move("start", mapping, "--from", backup)
            else:
                port = unused_port()
                with Production(bindir("8k"), backup, {"port": str(port)}) as standby:
                    moving.move("start", mapping, "--from", standby.conninfo(port=port))
            moving.move("switch")
        writers.assert_all_on("new")


def test_a_configuration_outside_the_data_and_a_tablespace_come_along(bindir, scratch):
    moving = Moving(bindir("8k"), scratch, databases=ONE_DATABASE, schema="SELECT")
    outside, archive, space = scratch / "etc", scratch / "archive", scratch / "space"
    for directory in (outside, archive, space):
        directory.mkdir()
        server_account().give(directory)
    (outside / "more.conf").write_text(
        f"work_mem = 7MB\narchive_mode = on\narchive_command = 'cp %p {archive}/$(basename $PWD)-%f'\n"
    )
    with (moving.source.directory / "postgresql.conf").open("a") as file:
        file.write(f"include_dir '{outside}'\n")
    with moving:
        moving.run("source", f"CREATE TABLESPACE space LOCATION '{space}'")
        moving.run("source", "CREATE TABLE spaced TABLESPACE space AS SELECT 1 AS n")
        assert kinds(moving.move("start", status=2)) == ["tablespace"]
        moving.move("start", f"--tablespace={space}={scratch}/new-space", "--set=random_page_cost=2")
        moving.run("source", "UPDATE spaced SET n = 2")
        moving.run("new", "SELECT pg_switch_wal()", options="-c session_preload_libraries=")
        archived = "SELECT archived_count FROM pg_stat_archiver"
        wait_until(lambda: moving.run("new", archived, options="-c session_preload_libraries=")[0][0])
        assert not list(archive.glob("new-*"))
        moving.move("switch")
        shutil.rmtree(outside)
        query = "SELECT n, current_setting('work_mem'), current_setting('random_page_cost') FROM spaced"
        assert moving.run("new", query) == [(2, "7MB", "2")]
        moving.run("new", "UPDATE spaced SET n = 3; SELECT pg_switch_wal()")
        wait_until(lambda: list(archive.glob("new-*")))


def test_an_upgrade_keeps_stored_composite_values_readable(bindir, scratch):
    """Either both releases version them, or neither does, or the upgrade is refused."""
    schema = "CREATE TYPE pair AS (a int, b int); CREATE TABLE pairs AS SELECT ARRAY[(1, 2)::pair] AS pairs"
    knows = "SELECT count(*) FROM pg_settings WHERE name = 'composite_type_mismatch'"
    with Production(bindir("8k"), scratch / "target") as target, target.connect() as link:
        [target_knows] = link.execute(knows).fetchone()
    with Moving(bindir("8k,pg=15"), scratch, databases=ONE_DATABASE, schema=schema) as moving:
        if moving.run("source", knows)[0][0] > target_knows:
            [blocker] = moving.move("start", "--pg=18", status=2)["blockers"]
            assert "column public.pairs.pairs" in blocker["reason"]
        else:
            moving.move("start", "--pg=18")
            assert moving.move("switch")["compared_rows"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "nowhere"], "no move to"),
        (["start", "host=/nowhere", "new"], "cannot connect"),
        (["start", "host=/nowhere", "new", "--block-size=3k"], "no block size"),
        (["start", "host=/nowhere", "new", "--accept=no-way"], 'Did you mean "no-way-back"'),
        (["switch", "nowhere", "--max-pause=soon"], "is not a time"),
    ],
)
def test_bad_input_is_refused(pagelab, scratch, arguments, message):
    assert message in pagelab("move", *arguments, status=2, cwd=scratch).stderr
    assert not list(scratch.glob("n*"))


def test_the_users_own_subscriber_of_all_tables_goes_on(bindir, scratch):
    table = "CREATE TABLE items (id int PRIMARY KEY)"
    with (
        Moving(bindir("8k"), scratch, databases=ONE_DATABASE, schema=table) as moving,
        Production(bindir("8k"), scratch / "subscriber") as subscriber,
        subscriber.connect() as link,
    ):
        moving.run("source", "CREATE PUBLICATION everything FOR ALL TABLES")
        link.execute(table)
        subscribe = psycopg.sql.SQL("CREATE SUBSCRIPTION own CONNECTION {} PUBLICATION everything")
        link.execute(subscribe.format(moving.conninfo("source")))
        wait_until(lambda: link.execute("SELECT srsubstate = 'r' FROM pg_subscription_rel").fetchone()[0])
        moving.move("start", "--accept=lost-slots", "--max-wal=1GB")
        moving.move("switch")
        moving.run("new", "INSERT INTO items VALUES (1)")
        wait_until(lambda: link.execute("SELECT * FROM items").fetchall() == [(1,)])
        moving.source.__exit__()
        assert "The new server is cleaned up" in moving.move("finish", status=1)
        assert moving.leftovers("new") == ["everything"]
        moving.source.__enter__()
        assert moving.move("finish")["phase"] == "finished"
        assert sorted(moving.leftovers("source")) == ["everything", "own"]


def test_check_warns_of_what_would_stop_applying(bindir, scratch):
    schema = """
        CREATE FUNCTION twice(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 2 * $1';
        CREATE TABLE numbers (n int PRIMARY KEY CHECK (twice(n) > 0));
        CREATE DOMAIN positive int; ALTER DOMAIN positive ADD CHECK (VALUE > 0) NOT VALID;
    """
    with Moving(bindir("8k"), scratch, databases=ONE_DATABASE, schema=schema) as moving:
        assert [one["kind"] for one in moving.move("check", "--quick")["warnings"]] == [
            "not-valid",
            "search-path",
        ]
        moving.run("source", "CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1")
        moving.run("source", 'CREATE DATABASE "café"', dbname="latin", client_encoding="UTF8")
        [blocker] = moving.move("check", "--quick", status=2)["blockers"]
        assert blocker["reason"] == r'the name of database "caf\xe9" cannot be used to connect'


def test_a_source_over_ssl(bindir, scratch):
    key, certificate = scratch / "key.pem", scratch / "certificate.pem"
    subject = ["-subj", "/CN=localhost", "-keyout", key, "-out", certificate]
    output_of("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject)
    settings = {"listen_addresses": "127.0.0.1", "ssl": "on", "ssl_cert_file": str(certificate)}
    moving = Moving(bindir("8k"), scratch, settings, ONE_DATABASE)
    server_account().give(shutil.copy(key, moving.source.directory / "server.key"))
    moving.address = {"host": "localhost", "sslmode": "verify-full", "sslrootcert": str(certificate)}
    with moving:
        with Writers(moving) as writers:
            moving.move("start")
            moving.move("switch")
            assert moving.run(
                "new", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()", **moving.address
            ) == [(True,)]
            writers.wait_for_more()
            moving.move("back")
        writers.assert_all_on("source")
