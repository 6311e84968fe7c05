"""`advise` on a running server, under loads whose answers are known."""

import contextlib
import json
import subprocess

import pytest

import pagelab as library
from support.production import Production

PASSWORD = "s3cr3t"
SCHEMA = f"""
CREATE ROLE watcher LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_monitor;
CREATE EXTENSION citext;
CREATE TABLE small AS SELECT i AS id, 0 AS n FROM generate_series(1, 5000) i;
CREATE TABLE large AS SELECT i AS id, 0 AS n, repeat('x', 400) FROM generate_series(1, 60000) i;
CREATE TABLE "wide'" AS SELECT i AS id,
    (SELECT string_agg(sha512((i * 100 + j)::text::bytea), '') FROM generate_series(1, 94) j) AS body
    FROM generate_series(1, 100) i;
CREATE TABLE keys AS SELECT substr(body, 1, 1500) AS key FROM "wide'";
CREATE INDEX long_keys ON keys (key);
CREATE INDEX ON small (id); CREATE INDEX ON large (id); CREATE INDEX ON "wide'" (id);
ANALYZE
"""
CACHED = "\\set i random(1, 5000)\nSELECT n FROM small WHERE id = :i"


@pytest.fixture(scope="module")
def server(bindir, module_scratch):
    rules = "local all watcher scram-sha-256\nlocal all all trust\n"
    settings = {"shared_buffers": "4MB", "fsync": "off", "autovacuum": "off", "wal_keep_size": "1GB"}
    with Production(bindir("8k"), module_scratch / "data", settings, rules) as running:
        running.run(SCHEMA)
        yield running


@contextlib.contextmanager
def load(server, script):
    (server.sockets / "script").write_text(script + "\n")
    server.pgbench("-n", "-t300", "-f", server.sockets / "script")
    command = server.pgbench_command("-n", "-T600", "-R2000", "-f", server.sockets / "script")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_cached_load_stays_and_the_password_is_nowhere(pagelab, server, scratch):
    uri = f"postgresql://watcher:{PASSWORD}@/postgres?host={server.sockets}"
    with load(server, CACHED):
        done = pagelab("advise", uri, "--window=2s", "--json", env={"PAGELAB_LOG": str(scratch / "log")})
    advice = json.loads(done.stdout)
    assert (advice["recommendation"]["headline"], advice["server"]["extensions"]) == ("Stay at 8k.", [])
    assert "pg_read_all_data" in advice["server"]["notes"][0]
    assert PASSWORD not in done.stdout + done.stderr + (scratch / "log").read_text()
    assert "ERROR" not in server.log("log").read_text()


@pytest.mark.parametrize(
    ("script", "candidate"),
    [
        ("\\set i random(1, 60000)\nUPDATE large SET n = n + 1 WHERE id = :i", "4k"),
        ('\\set i random(1, 100)\nSELECT md5(body) FROM "wide\'" WHERE id = :i', "32k"),
        ("SELECT sum(n) FROM small", "32k"),
        ("SET enable_seqscan = off; SELECT sum(n) FROM large WHERE id < 4000", "32k"),
    ],
)
def test_other_loads_get_the_size_to_measure(server, script, candidate):
    with load(server, script):
        advice = library.advise(server.conninfo(), window=2)
    chosen = advice.recommendation
    assert (chosen.is_decided, chosen.is_change) == (False, False)
    assert chosen.next_steps[-1].endswith(f"SERVER_LOG --candidate {candidate}")
    over = {each.block_size: each.indexes_over_limit for each in advice.server.widths}
    assert (over[4096], over[8192]) == (("public.long_keys",), ())
    page = library.format_advice(advice, "html")
    assert page.index(chosen.headline) < page.index("<svg") < page.index("A sample of the busiest")


def test_a_transaction_that_outlasts_the_window_keeps_it_from_saying_stay(server):
    with load(server, CACHED), server.connect() as connection:
        connection.pgconn.send_query(b"SELECT pg_sleep(60) FROM large LIMIT 1")
        advice = library.advise(server.conninfo(), window=2)
        connection.cancel_safe()
        connection.close()
    assert advice.recommendation.headline.startswith("Undecided: a long transaction")


def test_a_cache_that_is_only_cold_is_no_reason_to_measure(bindir, scratch):
    with Production(bindir("8k"), scratch / "cold", {"fsync": "off"}) as cold:
        cold.pgbench("--initialize", "--scale=2")
    lookups = "\\set i random(1, 200000)\nSELECT bid FROM pgbench_accounts WHERE aid = :i"
    with Production(bindir("8k"), scratch / "cold") as cold, load(cold, lookups):
        advice = library.advise(cold.conninfo(), window=2)
    assert (advice.server.window.read_percent > 1, advice.recommendation.headline) == (True, "Stay at 8k.")


def test_a_server_that_counts_nothing_is_not_called_idle_and_an_ended_session_is_opened_again(server):
    conninfo = server.conninfo(options="-c track_counts=off -c idle_session_timeout=300ms")
    assert "track_counts is off" in library.advise(conninfo, window=2).recommendation.headline


def test_a_standby_is_read_and_an_idle_server_decides_nothing(bindir, server, scratch):
    backup = server.back_up(scratch / "standby", "--write-recovery-conf")
    with Production(bindir("8k"), backup) as standby:
        advice = library.advise(standby.conninfo(), window=2, wal=server.directory)
    assert (advice.server.is_standby, advice.server.window.image_percent) == (True, None)
    assert advice.recommendation.headline.endswith("idle, so ask its primary.")
    assert "public.large" in [each.name for each in advice.wal.relations]


@pytest.mark.parametrize(
    "conninfo",
    [
        f"host={{}} user=watcher password=wrong{PASSWORD}",
        f"host={{}} password='{PASSWORD}",
        f"postgresql://watcher:a@{PASSWORD}@/postgres?host={{}}&x",
    ],
)
def test_a_refusal_does_not_show_the_password(pagelab, server, scratch, conninfo):
    done = pagelab("--verbose", "advise", conninfo.format(server.sockets), status=2)
    assert PASSWORD not in done.stdout + done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "advise postgresql+psycopg://watcher:{}@/shop",
        "advise jdbc:postgresql:///shop?user=watcher&password={}",
        "advise host=/nowhere password={}",
        "forecast wal postgresql://watcher:{}@/shop",
        "compare 8k 4k --workload seq-scan --from-cluster postgresql://watcher:{}@/shop",
    ],
)
def test_nor_does_a_connection_string_in_the_wrong_form_or_place(pagelab, scratch, command):
    done = pagelab(*command.format(PASSWORD).split(), status=2, cwd=scratch)
    assert PASSWORD not in done.stdout + done.stderr
