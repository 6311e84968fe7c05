"""A real server writes the logs, and a replay on its backup must leave the tables as the original did."""

import codecs
import contextlib
import gzip
import json
import socket
import time
from types import SimpleNamespace

import psycopg
import pytest

import pagelab as library
from pagelab.lab.rounds.loads import log_round
from pagelab.lab.statement_log.shapes import shape_of
from pagelab.lab.statement_log.times import microseconds_of
from pagelab.pgdata.control import read_control
from support import wait_until
from support.production import Production

SECRET = "hunter2"
SCHEMA = """
CREATE ROLE clerk LOGIN; CREATE SCHEMA shop AUTHORIZATION clerk; SET ROLE clerk;
CREATE TABLE shop.notes (id int PRIMARY KEY, body text, author name DEFAULT current_user, zone text);
CREATE TABLE shop.counts AS SELECT i AS id, 0 AS n FROM generate_series(0, 9) i;
"""
CONTENT = """
SELECT (SELECT array_agg(n::text ORDER BY id) FROM shop.notes n),
    (SELECT array_agg(n ORDER BY id) FROM shop.counts)
"""
BODIES = [f"it's {SECRET}, $2 = 'x'", "two\n\tlines \\", 'a "quote", café', None, ""]


def application(connection, first, last):
    for i in range(first, last):
        with connection.transaction():
            connection.execute(
                "INSERT INTO notes (id, body, zone) VALUES (%s, %s, current_setting('timezone'))",
                [i, BODIES[i % 5]],
            )
            connection.execute("UPDATE counts SET n = n + (%s + %s) WHERE id = %s", [i, 1, i % 10])
            with contextlib.suppress(psycopg.Error), connection.transaction():
                connection.execute("INSERT INTO notes (id) VALUES (%s)", [i if i % 7 == 0 else -i - 1])
        if connection.prepare_threshold is None:  # Otherwise psycopg deallocates everything at a rollback.
            connection.execute(f"EXECUTE bump({i % 10})")
        if i % 9 == 0:
            connection.execute("BEGIN; UPDATE counts SET n = 0", prepare=False)
            with contextlib.suppress(psycopg.Error):
                connection.execute(f"SELECT '{SECRET}'::int")
            connection.execute("COMMIT")


@pytest.fixture(scope="module", params=["log_min_duration_statement=0", "log_statement=all"])
def shop(request, bindir, module_scratch):
    place = module_scratch / request.param[:8]
    place.mkdir(0o755)
    with Production(bindir("8k"), place / "data", {"fsync": "off", "log_timezone": "Asia/Kolkata"}) as server:
        server.run("CREATE DATABASE shop")
        server.run(SCHEMA, dbname="shop")
        server.change(**dict([request.param.split("=")]))
        with (
            server.connect(dbname="shop", user="clerk") as one,
            server.connect(dbname="shop", user="clerk") as two,
        ):
            for connection, zone in ((one, "Asia/Tokyo"), (two, "Europe/Oslo")):
                connection.execute(f"SET search_path = shop; SET timezone = '{zone}'")
                connection.execute("PREPARE bump (int) AS UPDATE counts SET n = n + 1 WHERE id = $1")
            one.prepare_threshold, two.prepare_threshold = None, 0
            application(one, 0, 10)
            backup = server.back_up(place / "backup")
            for first in range(10, 70, 10):
                application(one if first % 20 else two, first, first + 10)
            content = one.execute(CONTENT).fetchone()
    return SimpleNamespace(server=server, backup=backup, content=content)


@pytest.fixture(autouse=True)
def whole_logs(monkeypatch):
    """On a busy disk, a round's time would otherwise run out before the log's end."""
    monkeypatch.setattr(log_round, "_SECONDS_A_SIDE_WITHOUT_A_BUDGET", 600)


@pytest.fixture
def replay(compare):
    def run(data, *logs, **options):
        return compare(from_cluster=data, workloads=list(map(str, logs)), rounds=3, **options)

    return run


@pytest.fixture
def contents(monkeypatch):
    """Collects what the tables hold at the end of each round, on each side."""
    found, finish = [], log_round._LogSide.finish

    def look_and_finish(self, *arguments):
        with self.side.server.connect("shop") as connection:
            found.append(connection.execute(CONTENT).fetchone())
        return finish(self, *arguments)

    monkeypatch.setattr(log_round._LogSide, "finish", look_and_finish)
    return found


@pytest.mark.parametrize("suffix", ["log", "csv", "json"])
def test_a_replay_leaves_what_the_application_left(shop, replay, contents, suffix):
    run = replay(shop.backup, shop.server.log(suffix))
    assert not run.failures
    assert contents == [shop.content] * 6
    [result] = run.results
    assert (result.replay.errors, result.replay.replayed_percent) == ((), 100)
    assert result.replay.held_by_backup > 70
    assert "UPDATE counts SET n = n + (? + ?) WHERE id = ?" in [each.text for each in result.replay.shapes]
    shown = [library.format_run(run, each).encode() for each in ("text", "json", "html")]
    assert not any(SECRET.encode() in each for each in (*shown, (run.directory / "run.sqlite").read_bytes()))


def test_rotated_compressed_and_edited_files_are_one_log(shop, replay, contents, lab):
    lines = shop.server.log("json").read_bytes().splitlines(keepends=True)
    (lab / "logs").mkdir()
    (lab / "logs/Wed.json.gz").write_bytes(gzip.compress(b"".join(lines[:200])))
    (lab / "logs/Thu.json").write_bytes(
        codecs.BOM_UTF8 + b"".join(lines[200:]).replace(b"}\n", b"}\r\n") + b'{"times'
    )
    (lab / "logs/all.csv").write_bytes(shop.server.log("csv").read_bytes())
    [result] = replay(shop.backup, "logs", steady=True).results
    assert contents == [shop.content] * 6
    assert result.on_baseline.counters["checkpoints"] == 6


def test_data_that_is_newer_than_the_log_is_refused_or_gives_no_verdict(shop, replay):
    log = shop.server.log("csv")
    with pytest.raises(library.Refused, match="newer than the log"):
        replay(shop.server.directory, log)
    run = replay(shop.server.directory, f"{log}:skip=off")
    assert not run.results
    assert "with unique_violation in: INSERT INTO notes" in run.failures[0].cause


def test_a_statement_that_spans_the_backup_is_replayed_and_whole_seconds_are_refused(bindir, replay, lab):
    settings = {"log_min_duration_statement": "0", "log_line_prefix": "%t [%p] ", "fsync": "off"}
    with (
        Production(bindir("8k"), lab / "data", settings) as server,
        server.connect() as slow,
        server.connect() as other,
    ):
        other.execute(
            "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES parent)"
        )
        other.execute("SELECT pg_advisory_lock(1)")
        slow.pgconn.send_query(b"INSERT INTO parent SELECT 1 FROM pg_advisory_xact_lock(1)")
        wait_until(lambda: other.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
        backup = server.back_up(lab / "backup")
        time.sleep(0.05)
        other.execute("SELECT pg_advisory_unlock(1)")
        assert [each.command_tuples for each in iter(slow.pgconn.get_result, None)] == [1]
        other.execute("SELECT pg_sleep(0.02)")
        other.execute("INSERT INTO child VALUES (1)")
    assert [each.replay.errors for each in replay(backup, server.log("csv")).results] == [()]

    second = time.strftime("%F %T UTC", time.gmtime(read_control(backup).checkpoint_time))
    checkpoint = f"{second} [1] LOG:  checkpoint starting: force wait\n"
    writes = (
        f"{each} [2] LOG:  statement: DELETE FROM child\n" for each in (second, "2099-01-01 00:00:00 UTC")
    )
    (lab / "coarse.log").write_text(checkpoint + "".join(writes))
    with pytest.raises(library.Refused, match="too coarse"):
        replay(backup, "coarse.log")


@pytest.mark.parametrize("logging", ["log_min_duration_statement=0", "log_statement=all"])
def test_a_pipeline_stays_one_transaction(bindir, replay, lab, logging):
    settings = dict([logging.split("=")], log_line_prefix="%m [%p] %v ", fsync="off")
    insert = "INSERT INTO t VALUES (%s)"
    with Production(bindir("8k"), lab / "data", settings) as server:
        server.run("CREATE TABLE t (id int PRIMARY KEY)")
        backup = server.back_up(lab / "backup")
        time.sleep(0.05)
        with server.connect() as connection:
            with connection.pipeline():
                for key in (1, 2, 3):
                    connection.execute(insert, [key])
            with contextlib.suppress(psycopg.Error), connection.pipeline():
                for key in (4, 4):
                    connection.execute(insert, [key])
            for key in (4, 5):
                connection.execute(insert, [key])
            # A replay divides by zero unless its rows came from three transactions, as these did.
            connection.execute("SELECT 1 / (count(DISTINCT xmin::text) = 3 AND count(*) = 5)::int FROM t")
    for suffix in ("csv", "json", "log"):
        run = replay(backup, server.log(suffix))
        assert ([each.replay.errors for each in run.results], run.failures) == ([()], ())


def json_log(path, statements, **fields):
    entry = {"user": "postgres", "dbname": "postgres", "session_id": "1.1", "error_severity": "LOG"} | fields
    lines = (
        json.dumps(
            {
                "timestamp": f"2099-01-01 00:{number // 60:02}:{number % 60:02}.000 UTC",
                **entry,
                "message": text,
            }
        )
        for number, text in enumerate(statements)
    )
    path.write_text("\n".join(lines))
    return path


def test_replayed_statements_reach_nothing_outside(compare, lab):
    outside = lab / "outside"
    outside.mkdir()
    outside.chmod(0o777)
    (outside / "readable").write_text(SECRET)
    with socket.create_server(("127.0.0.1", 0)) as port, socket.socket(socket.AF_UNIX) as local:
        local.bind(f"{outside}/.s.PGSQL.5432")
        local.listen()
        (outside / ".s.PGSQL.5432").chmod(0o777)
        attempts = [
            f"COPY (SELECT 1) TO '{outside}/direct'",
            f"DO $$ BEGIN COPY (SELECT 1) TO '{outside}/hidden'; END $$",
            f"DO $$ BEGIN COPY (SELECT 1) TO PROGRAM 'cat > {outside}/program'; END $$",
            f"SELECT pg_read_file('{outside}/readable')",
            f"SELECT dblink_exec('host=127.0.0.1 port={port.getsockname()[1]} connect_timeout=1', '')",
            f"SELECT dblink_exec('host={outside} connect_timeout=1', '')",
        ]
        log = json_log(lab / "a.json", [f"statement: {each}" for each in attempts + ["SELECT 1"] * 200])
        (lab / "setup").write_text("CREATE EXTENSION dblink")
        [result] = compare(workloads=[log], setup="setup", rounds=3).results
        for listener in (port, local):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
    assert sorted(each.name for each in outside.iterdir()) == [".s.PGSQL.5432", "readable"]
    assert sum(each.on_baseline for each in result.replay.errors) == 3 * 5
    assert result.replay.left_out == {"would reach outside the copy": 1}

    json_log(log, [f"statement: {each}" for each in attempts[:3]])
    assert compare(workloads=[f"{log}:outside"], setup="setup", rounds=3).results
    assert {"direct", "hidden", "program"} < {each.name for each in outside.iterdir()}


def test_sessions_overlap_as_they_did_in_the_log(compare, lab):
    """Each statement of a pair succeeds only if it sees the other one at work."""
    meet = (
        "DO $$ BEGIN PERFORM nextval('arrived'); FOR i IN 1..500 LOOP "
        "IF (SELECT last_value % 2 = 0 FROM arrived) THEN RETURN; END IF; PERFORM pg_sleep(0.001); "
        "END LOOP; RAISE 'alone'; END $$"
    )
    for session in ("1.1", "1.2"):
        statements = ["statement: SELECT 1", f"duration: 900 ms  statement: {meet}"]
        json_log(lab / f"{session}.json", statements, session_id=session)
    (lab / "setup").write_text("CREATE SEQUENCE arrived")
    run = compare(workloads=["1.1.json", "1.2.json"], setup="setup", rounds=3)
    assert [each.replay.errors for each in run.results] == [()]


def test_generated_keys_do_not_break_a_replay(compare, lab):
    order = "INSERT INTO orders DEFAULT VALUES RETURNING id", "INSERT INTO lines VALUES ({})"
    log = json_log(lab / "a.json", [f"statement: {each.format(n)}" for n in range(1, 50) for each in order])
    (lab / "setup").write_text(
        "CREATE TABLE orders (id serial PRIMARY KEY); CREATE TABLE lines (id int REFERENCES orders);"
        "SELECT setval('orders_id_seq', 33)"
    )
    [result] = compare(workloads=[log], setup="setup", rounds=3).results
    assert not result.replay.errors
    assert any("generated key" in each for each in result.warnings)


def test_writes_that_miss_random_keys_give_no_verdict(compare, lab):
    pair = "INSERT INTO t DEFAULT VALUES RETURNING id", f"DELETE FROM t WHERE id = '{'a' * 32}'"
    log = json_log(lab / "a.json", [f"statement: {each}" for each in pair * 10])
    (lab / "setup").write_text("CREATE TABLE t (id uuid PRIMARY KEY DEFAULT gen_random_uuid())")
    run = compare(workloads=[log], setup="setup", rounds=3)
    assert (run.results, "10 of 20 statements found no row" in run.failures[0].cause) == ((), True)


def test_the_shape_that_got_slower_is_named(compare, installed, lab):
    statements = [
        "statement: SELECT pg_sleep(current_setting('my.pause')::float)",
        "statement: SELECT 1",
    ] * 10
    (lab / "setup").write_text("SELECT")
    sides = (f"{installed},set.my.pause={pause}" for pause in (0.001, 0.02))
    [result] = compare(
        *sides, workloads=[json_log(lab / "a.json", statements)], setup="setup", rounds=6
    ).results
    heaviest = result.replay.shapes[0]
    assert (result.verdict, heaviest.verdict) == ("slower", "slower")
    assert heaviest.text == "SELECT pg_sleep(current_setting(?)::float)"


def test_a_log_that_sets_the_compared_setting_gets_a_footnote(compare, installed, lab):
    statements = ["BEGIN", "SET LOCAL work_mem = '9MB'", "SELECT 1", "COMMIT"] * 5
    log = json_log(lab / "a.json", [f"statement: {each}" for each in statements])
    (lab / "setup").write_text("SELECT")
    sides = (f"{installed},set.work_mem={size}" for size in ("1MB", "2MB"))
    [result] = compare(*sides, workloads=[log], setup="setup", rounds=3).results
    assert any("overrides work_mem" in each for each in result.warnings)


STDERR = "2026-01-01 00:00:00.000 UTC [1] LOG:  "


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("top.csv", "query,calls\nSELECT * FROM t WHERE a = $1,10\n", "pg_stat_statements"),
        ("top.sql", "SELECT * FROM t WHERE a = $1;", "pg_stat_statements"),
        ("a.log", STDERR + "checkpoint starting: time\n", "no statements"),
        ("a.csv", "2026-01-01 00:00:00.000 UTC;clerk;shop;1;LOG;SELECT $1\n", "another separator"),
        ("Mon", "2026-01-01 00:00:00.000 MSK [1] ОШИБКА:  запрос: SELECT 1\n", "log in English"),
        ("a.log", "", "not a PostgreSQL log"),
        ("a.log", STDERR + "execute <unnamed>: SELECT $1\n", "lacks the parameters"),
        ("a.log", (STDERR + "duration: 250.1 ms  statement: SELECT 1\n") * 20, "only the slow"),
        ("a.log", "<clerk> LOG:  statement: SELECT 1\n", "known prefix"),
    ],
)
def test_an_unusable_log_is_refused_with_the_settings_for_a_usable_one(compare, name, content, said):
    with pytest.raises(library.Refused, match=said) as refusal:
        compare(files={name: content, "setup": "SELECT"}, workloads=[name], setup="setup")
    assert "log_min_duration_statement = 0" in refusal.value.hint


@pytest.mark.parametrize(
    ("statement", "shape"),
    [
        (
            "SELECT a1 FROM t WHERE b IN (1, 2.5, -3) AND c = 'x''y' -- me",
            "SELECT a1 FROM t WHERE b IN (?, ...) AND c = ?",
        ),
        ("INSERT INTO t VALUES (1, E'a\\'b'), (2, $q$c$q$) /* me */", "INSERT INTO t VALUES (?, ...), ..."),
        ("SET app.user TO me", "SET app.user ?"),
        ("ALTER ROLE r SET app.user = me", "ALTER ROLE r SET app.user ?"),
        ("SELECT 'it\\'s me'", "SELECT ?"),
        ("SELECT 'me", "SELECT ?"),
        ("SELECT a -- c\r, 'b\nme'", "SELECT a , ?"),
        ('SAVEPOINT "s1401_x7"', "SAVEPOINT ?"),
    ],
)
def test_a_shape_has_no_values(statement, shape):
    assert shape_of(statement).text == shape


def test_times_are_read_in_their_zone():
    utc = microseconds_of("2026-10-25 00:30:00.250 UTC", "")
    assert microseconds_of("2026-10-25 02:30:00.250 CEST", "") == utc
    assert microseconds_of("2026-10-25 02:30:00.250 CET", "Europe/Oslo") == utc + 3600 * 10**6
    assert microseconds_of("2026-10-24 21:30:00.250 -03", "") == utc
    with pytest.raises(library.Refused, match="ambiguous"):
        microseconds_of("2026-01-01 00:00:00 CST", "")
