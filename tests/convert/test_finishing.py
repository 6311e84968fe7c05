"""The new server rebuilds and verifies in several sessions at once, and nothing else happens in it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from judging import blockers_of, checked_and_converted, one, one_of, serve, through_index

from pagelab import PagelabError, Step, convert_cluster
from pagelab.base.accounts import server_account
from pagelab.base.processes import run_program, start_process
from pagelab.convert import phases
from pagelab.server import SingleUser
from pagelab.server.private_server import create_private_cluster
from support import wait_until

# In the new cluster this function returns only once it has been called in two databases, by sessions that
# are both still there. Then it tells what else is going on.
MEETING = """
    create function meeting(n int) returns point immutable language plpgsql as $$
    declare others text;
    begin
        if n <> 7777 or current_setting('block_size') <> '4096' then return point(n, n); end if;
        perform pg_advisory_lock_shared(1);
        for attempt in 1..3000 loop
            exit when (select count(distinct database) from pg_locks where locktype = 'advisory') = 2;
            if attempt = 3000 then raise 'no other rebuild has started'; end if;
            perform pg_sleep(0.01);
        end loop;
        select string_agg(backend_type, ', ') into others from pg_stat_activity where backend_type
            not in ('client backend', 'checkpointer', 'background writer', 'walwriter', 'io worker');
        if others is not null then raise 'these are running: %', others; end if;
        if current_setting('maintenance_work_mem') <> '32MB' then raise 'the memory is not shared'; end if;
        if current_setting('listen_addresses') <> '' then raise 'the server listens on TCP'; end if;
        if current_setting('archive_mode') <> 'off' then raise 'the server archives'; end if;
        return point(n, current_setting('app.y')::int);
    end$$;
    create table t as select 7777 n; alter table t owner to app;
    create index met on t using gist (meeting(n))"""
TRIGGER = """
    create function refuse() returns event_trigger language plpgsql as $$begin
        if current_setting('block_size') = '4096' then raise 'an event trigger has fired'; end if; end$$;
    create event trigger always on ddl_command_start execute function refuse();
    alter event trigger always enable always;
    create event trigger usual on ddl_command_end execute function refuse()"""
STATE = (
    "select datname, datallowconn, datconnlimit, datfrozenxid::text from pg_database",
    "select rolname, rolsuper, rolcanlogin from pg_authid",
    "select setdatabase, setrole, setconfig::text from pg_db_role_setting",
    "select evtname, evtenabled from pg_event_trigger",
)
STOPPED_WHILE_REBUILDING = """
import pagelab, sys
pagelab.convert_cluster(*sys.argv[1:], block_size="4k", jobs=2)
"""


def state_of(bindir, directory):
    with SingleUser(bindir, directory, "postgres", {"track_commit_timestamp": "on"}) as server:
        return [sorted(server.run(query)) for query in STATE]


def age(bindir, directory):
    """Skip so many transactions that a postmaster would start autovacuum even if that is off."""
    run_program([bindir / "pg_resetwal", "-x", str(256 << 20), directory], server_account())
    (directory / "pg_xact/0100").write_bytes(bytes(256 << 10))
    server_account().give(directory / "pg_xact/0100")


@pytest.mark.parametrize("major", [15, 18])
def test_rebuilds_run_at_once_and_nothing_else_runs(scratch, bindir, major):
    old, new, before, after = (
        scratch / "old",
        scratch / "new",
        *(bindir(size if major == 18 else f"{size},pg={major}") for size in ("8k", "4k")),
    )
    create_private_cluster(before, old, ["--wal-segsize=1"])
    age(before, old)
    unhurried = {"track_commit_timestamp": "on", "autovacuum_freeze_max_age": 2_000_000_000}
    with serve(before, old, **unhurried) as server, server.connect() as connection:
        connection.execute("create role app login superuser; create role admin login superuser")
        connection.execute("create database closed connection limit 0")
        with server.connect("closed") as closed:
            closed.execute(f"{MEETING}; {TRIGGER}")
        connection.execute(f"{MEETING}; {TRIGGER}")
        if major >= 17:
            connection.execute("create event trigger entry on login execute function refuse()")
        connection.execute("""
            create subscription feed connection 'host=/nowhere' publication p with (connect = false);
            update pg_subscription set subenabled = true;
            alter database closed allow_connections false; alter database closed set app.y = 1;
            alter database closed set default_transaction_read_only = on;
            alter database closed set role = pg_monitor; alter role all set statement_timeout = 1;
            alter role app in database postgres set app.y = 2; alter role postgres nologin connection limit 0;
            alter role postgres set app.y = 3""")
    (old / "postmaster.opts").unlink()
    with (old / "postgresql.conf").open("a") as file:
        file.write("""
            archive_mode = on\narchive_command = 'touch archived'\narchive_timeout = 1
            autovacuum_naptime = 1\nshared_preload_libraries = pg_prewarm\ntrack_commit_timestamp = on
            listen_addresses = localhost\nmax_connections = 4\n""")
    wanted, sockets = state_of(before, old), set()

    def progress(event):
        if isinstance(event, Step) and event.label.startswith("Rebuilding"):
            recorded = (scratch / ".new.pagelab-partial/postmaster.pid").read_text().splitlines()
            sockets.add((Path(recorded[4]).stat().st_mode & 0o777, recorded[5]))

    convert_cluster(old, new, bindir=after, jobs=2, work_mem="64MB", verify=True, progress=progress)
    assert sockets == {(0o700, "")}
    assert not {"postmaster.opts", "autoprewarm.blocks", "archived"} & set(os.listdir(new))
    assert state_of(after, new) == wanted
    for database, y in (("closed", 1), ("postgres", 2)):
        with SingleUser(after, new, database, {"track_commit_timestamp": "on"}) as server:
            server.run("set enable_seqscan = off")
            found = f"select count(*) from public.t where public.meeting(n) ~= point(7777, {y})"
            assert server.run(found) == [["1"]]
            assert server.run("select evtenabled from pg_event_trigger where evtname = 'always'") == [["A"]]
            assert major < 17 or server.run("select datname from pg_database where dathasloginevt") == [
                ["postgres"]
            ]


def test_the_largest_index_of_any_database_goes_first(old_with, scratch, bindir):
    table = "create table {0} as select point(g, g) p from generate_series(1, {1}) g"
    index = "create index {0}_p on {0} using gist (p)"
    old = old_with(
        "create database other", *(f"{table}; {index}".format(*one) for one in [("a", 9), ("b", 9)])
    )
    with serve(bindir("8k"), old) as server, server.connect("other") as connection:
        connection.execute(f"{table}; {index}".format("large", 30_000))
    events = []
    convert_cluster(old, scratch / "new", block_size="4k", jobs=2, progress=events.append)
    labels = [one.label for one in events if isinstance(one, Step) and one.label.startswith("Rebuilding")]
    assert labels[0] == 'Rebuilding index "large_p" in database "other"'


def test_functions_that_read_each_others_tables_do_not_deadlock(old_with, scratch, bindir):
    function = """create function from_{0}(n int) returns point immutable language plpgsql as $$begin
        if n = 7777 and current_setting('block_size') = '4096' then perform pg_sleep(0.2); end if;
        return point(n, (select count(*) from public.{0}));
        exception when others then return '(0,0)'; end$$"""
    old = old_with(
        "create table a as select 7777 n; create table b as table a",
        *map(function.format, "ab"),
        "create index a_n on a using gist (from_b(n)); create index b_n on b using gist (from_a(n))",
    )
    convert_cluster(old, scratch / "new", block_size="4k", jobs=2)
    with serve(bindir("4k"), scratch / "new") as server:
        for table, other in ("ab", "ba"):
            query = f"select count(*) from {table} where from_{other}(n) ~= '(7777,1)'"
            assert through_index(server, query, f"{table}_n") == 1


def test_each_failed_rebuild_is_a_blocker_in_the_same_words_with_any_number_of_jobs(old_with, scratch):
    old = old_with(
        """create function picky(n int) returns point immutable language plpgsql as $$begin
           if n = 7777 and current_setting('block_size') = '4096' then
               raise E'not\\nhere' using detail = 'It is too small.';
           end if; return point(n, n); end$$""",
        "create table t as select 7777 n; create index fine on t using brin (n)",
        "create index one on t using gist (picky(n)); create index two on t using spgist (picky(n))",
    )
    assert blockers_of(old, scratch / "new", block_size="4k", jobs=2) == [
        ("rebuild", "one"),
        ("rebuild", "two"),
    ]
    for jobs in (1, 2):
        with pytest.raises(PagelabError) as refusal:
            convert_cluster(old, scratch / "new", block_size="4k", jobs=jobs)
        assert refusal.value.detail == "Not here. It is too small."


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_server_outlives_an_interrupted_rebuild(old_with, scratch, number):
    old = old_with(
        """create function slow(n int) returns point immutable language plpgsql as $$begin
           if n = 7777 and current_setting('block_size') = '4096' then perform pg_sleep(600); end if;
           return point(n, n); end$$""",
        "create table t as select 7777 n; create index on t using gist (slow(n))",
        "create index on t using spgist (slow(n))",
    )
    staging = scratch / ".new.pagelab-partial"

    def servers():
        """Return the title of each process that works in the new cluster."""
        titles = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(process / "cwd").startswith(str(staging)):
                    titles.append((process / "cmdline").read_bytes())
        return titles

    command = [sys.executable, "-c", STOPPED_WHILE_REBUILDING, old, scratch / "new"]
    with start_process(command, stderr=subprocess.DEVNULL) as run:
        try:
            wait_until(lambda: any(b"REINDEX" in title for title in servers()))
        finally:
            run.send_signal(number)
    if number == signal.SIGKILL:
        wait_until(lambda: not servers())
    assert (servers(), staging.exists()) == ([], number == signal.SIGKILL)


def test_brin_ranges_keep_their_bytes_there_and_back(old_with, scratch, bindir):
    old = old_with(
        "create table t (n int) partition by list ((n > 0)); create table part partition of t default",
        "insert into t select generate_series(1, 50000); create index usual on t using brin (n)",
        "create index half on part using brin (n) with (pages_per_range = 64, autosummarize = on)",
        "create index tiny on part using brin (n) with (autosummarize = on, pages_per_range = 1)",
        "create index bloom on part using brin (n int4_bloom_ops)",
    )
    options = "select relname, reloptions from pg_class where relam = 3580"
    with serve(bindir("8k"), old) as server, server.connect() as connection:
        before = dict(connection.execute(options))
    checked_and_converted(old, scratch / "new", block_size="4k")
    convert_cluster(scratch / "new", scratch / "back", block_size="8k")
    with serve(bindir("4k"), scratch / "new") as server, server.connect() as connection:
        assert dict(connection.execute(options)) == {
            "usual": ["pages_per_range=256"],
            "part_n_idx": ["pages_per_range=256"],
            "half": ["autosummarize=on"],
            "tiny": ["autosummarize=on", "pages_per_range=2"],
            "bloom": None,
        }
        connection.execute("create extension pageinspect")
        built = "select pagesperrange from brin_metapage_info(get_raw_page(%s, 0))"
        assert [one(connection, built, name) for name in ("part_n_idx", "half", "tiny")] == [256, 128, 2]
    with serve(bindir("8k"), scratch / "back") as server, server.connect() as connection:
        assert dict(connection.execute(options)) == before


def with_harm(monkeypatch, harm):
    """Have `harm` called on the new cluster between the writing of its pages and the new server's steps."""
    real = phases.finish_cluster

    def finish_cluster(plan, staging, *others):
        harm(staging.path)
        return real(plan, staging, *others)

    monkeypatch.setattr(phases, "finish_cluster", finish_cluster)


@pytest.mark.parametrize("jobs", [1, 2])
def test_verify_notices_rows_that_did_not_arrive(old_with, scratch, bindir, monkeypatch, jobs):
    old = old_with(
        "create table t as select generate_series(1, 1000) n; delete from t where n > 900",
        "create materialized view unfilled as table t with no data",
    )
    with serve(bindir("8k"), old) as server:
        file = one_of(server, "select pg_relation_filepath('t')")
    with_harm(monkeypatch, lambda new: os.truncate(new / file, 4096))
    with pytest.raises(PagelabError, match='finds fault with table "t"') as failure:
        convert_cluster(old, scratch / "new", block_size="4k", verify=True, jobs=jobs)
    assert failure.value.detail == "It counts 113 rows, and the old cluster gave 900."
    assert not (scratch / "new").exists()
