"""Moves from start to end under writers, judged by their journal."""

import itertools
import os

import psycopg
import pytest

from support.moving import PASSWORD, WRITE, Moving, PgBouncer, Writers


def test_every_acknowledged_write_survives_the_switch_and_the_way_back(moving, monkeypatch):
    monkeypatch.setenv("PAGELAB_LOG", str(moving.scratch / "debug.log"))
    moving.run("source", "ALTER SYSTEM SET log_statement = 'ddl'")
    moving.run("source", "SELECT pg_reload_conf()")
    with Writers(moving) as writers:
        started = moving.move("start")
        assert 'REPLICA IDENTITY FULL for table public."key%less"' in moving.notices
        assert (started["phase"], started["port"]) == ("following", moving.ports["new"])
        assert (started["socket_directory"], started["stopped_because"]) == (str(moving.source.sockets), None)
        assert started["lag_bytes"] >= 0
        with pytest.raises(psycopg.OperationalError, match="closed by pagelab move"):
            moving.connect("new")
        assert not [error for error in writers.errors if "connection failed" not in str(error)]
        own_password = (moving.scratch / "new.move/new.pgpass").read_text().strip().rpartition(":")[2]

        switched = moving.move("switch")
        assert (switched["phase"], switched["leader"]) == ("switched", "new")
        assert switched["compared_rows"] > 0
        assert 0 < switched["pause_seconds"] < 5
        assert moving.run("new", "SHOW block_size") == [("4096",)]
        writers.wait_for_more()
        moving.restart_source()
        assert not moving.is_open("source")

        assert moving.move("back")["phase"] == "returned"
        writers.wait_for_more()
        assert not moving.is_open("new")
    writers.assert_all_on("source")
    with Writers(moving) as more:
        more.acknowledged = {
            name: more.acknowledged[name] + old for name, old in writers.acknowledged.items()
        }
        more.in_doubt |= writers.in_doubt
        assert moving.move("switch")["phase"] == "switched"
        more.wait_for_more()
    more.assert_all_on("new")
    assert [side for side, _ in itertools.groupby(writers.sides)] == ["source", "new", "source"]

    logs = [moving.scratch / "debug.log", moving.scratch / "new.move/move.json", moving.source.log("log")]
    for text in (path.read_text() for path in logs):
        assert "s3cret" not in text.partition("SET log_statement")[2]
        assert own_password not in text
    assert moving.move("finish")["phase"] == "finished"
    moving.run("source", "ALTER SYSTEM RESET log_statement", options="-c session_preload_libraries=")
    moving.run("new", "ALTER SYSTEM RESET log_statement")
    assert moving.leftovers("source") == moving.leftovers("new") == []
    assert (moving.is_open("source"), moving.is_open("new")) == (False, True)
    assert os.listdir(moving.scratch / "new.move") == ["move.json"]
    assert "pagelab" not in (moving.new / "pg_hba.conf").read_text()
    moving.run("new", "CREATE TABLE later ()")


def test_clients_of_pgbouncer_see_no_error_across_an_upgrade_and_back(bindir, scratch):
    with Moving(bindir("8k,pg=15"), scratch) as moving, PgBouncer(moving) as pooler:
        configured = pooler.file.read_text()
        with Writers(moving, lambda database: {"pooler": pooler.conninfo(database)}) as writers:
            moving.move("start", "--pg=18")
            moving.move("switch", "--pgbouncer", pooler.conninfo())
            writers.wait_for_more()
            with psycopg.connect(pooler.conninfo("postgres")) as client:
                query = (
                    "SELECT current_setting('server_version_num')::int / 10000, current_setting('block_size')"
                )
                assert client.execute(query).fetchone() == (18, "4096")
            moving.move("back")
            writers.wait_for_more()
        assert writers.errors == []
        writers.assert_all_on("source")
        assert pooler.file.read_text() == configured
        assert moving.move("abort")["phase"] == "aborted"
        assert moving.leftovers("source") == []
        assert not (moving.new / "postmaster.pid").exists()


def test_transactions_that_span_the_copy_arrive_once(moving):
    """They begin once the slots exist, and end after the backup, one of them prepared."""
    tokens = ["spans", "prepared"]
    with Writers(moving) as writers:
        start = moving.launch("start")
        while (
            len(
                moving.run("source", "SELECT 1 FROM pg_replication_slots WHERE confirmed_flush_lsn > '0/0'")
                or ()
            )
            < 2
        ):
            assert start.poll() is None, start.communicate()
        links = [
            psycopg.connect(moving.conninfo("source"), cursor_factory=psycopg.ClientCursor) for _ in tokens
        ]
        write = WRITE.rpartition(";")[0]  # Without the counter, for which the others would wait.
        for link, token in zip(links, tokens, strict=True):
            link.execute(write, {"token": token})
        links[1].execute("PREPARE TRANSACTION 'two phases'")
        assert start.wait() == 0, start.communicate()
        assert "'two phases'" in moving.move("switch", "--max-pause=1s", status=2)
        assert moving.is_open("source")
        links[0].commit()
        moving.run("source", "COMMIT PREPARED 'two phases'; ")
        moving.run("source", "UPDATE counter SET writes = writes + 2")
        writers.acknowledged["postgres"] += tokens
        moving.move("switch")
    writers.assert_all_on("new")
    assert PASSWORD not in (moving.scratch / "new.move/move.json").read_text()
