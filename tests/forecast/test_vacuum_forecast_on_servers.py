"""Real servers judge the vacuum forecast. Each VACUUM gets its own copy of the pages that were forecast."""

import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import partial

import pytest

from pagelab.base.files import remove_tree
from pagelab.base.units import parse_size
from pagelab.forecast import forecast_vacuum, forecast_vacuum_of_rows
from pagelab.forecast.vacuum.local_tree import LocalTree
from pagelab.forecast.vacuum.real_table import dead_pages
from pagelab.server.private_server import Server, create_private_cluster
from pagelab.storage import open_cluster, scan_dead_items

SETTINGS = {"autovacuum": "off", "fsync": "off", "wal_level": "minimal", "max_wal_senders": 0, "jit": "off"}
SHAPES = ("sparse", "dense", "clustered", "hot")


def one_in(number, salt=0):
    return f"hashint4(id + {salt}) % {number} = 0"


def history(shape, release):
    """The rows of a table, its options, and what happens to it."""
    has_array = release.major < 17  # Whose least setting holds 174,000 rows.
    rows = 500_000 if has_array else 25 * min(release.block_size, 16384)
    return {
        "sparse": (
            rows * (4 if has_array else 1),
            "",
            [f"DELETE FROM sparse WHERE {one_in(10 if has_array else 70)}"],
        ),
        "dense": (rows, "", [f"DELETE FROM dense WHERE NOT {one_in(8)}"]),
        "clustered": (rows * 2, "", [f"DELETE FROM clustered WHERE hashint4(id / {rows // 50}) % 3 = 0"]),
        "hot": (
            rows if has_array else rows // 3,
            "WITH (fillfactor = 60)",
            [
                f"UPDATE hot SET version = 1 WHERE {one_in(3, 1)}",
                f"UPDATE hot SET version = 2 WHERE {one_in(4, 2)}",
                f"DELETE FROM hot WHERE {one_in(2 if has_array else 20, 3)}",
                f"UPDATE hot SET id = -id WHERE {one_in(50, 4)}",
                f"BEGIN; UPDATE hot SET version = 3 WHERE {one_in(9, 5)}; ROLLBACK",
                "BEGIN; INSERT INTO hot SELECT generate_series(-5000, -1); ROLLBACK",
                f"UPDATE hot SET version = 4 WHERE {one_in(5, 6)}",
            ],
        ),
    }[shape]


def create_table(connection, name, rows, options, statements):
    connection.execute(f"CREATE TABLE {name} (id int, version int) {options}")
    connection.execute(f"ALTER TABLE {name} SET (vacuum_truncate = off)")  # It would wait for a lock.
    connection.execute(f"INSERT INTO {name} SELECT generate_series(1, {rows}), 0")
    connection.execute(f"CREATE INDEX ON {name} (id) WHERE id = 0")  # Empty, so that a pass is quick.
    for statement in statements:
        connection.execute(statement)


def vacuum(connection, table, setting_kb, options=", PARALLEL 0, INDEX_CLEANUP ON"):
    """The index passes, the dead rows and pages, and the pages of each pass."""
    messages = []

    def listen(notice):
        messages.append(notice.message_primary)

    connection.execute(f"SET maintenance_work_mem = {setting_kb}; SET client_min_messages = debug2")
    connection.add_notice_handler(listen)
    connection.execute(f"VACUUM (VERBOSE{options}) {table}")
    connection.remove_notice_handler(listen)
    log = "\n".join(messages)
    pages, rows = re.search(r"(\d+) pages from table .* ha(?:d|ve) (\d+) dead item identifiers", log).groups()
    totals = int(re.search(r"index scans: (\d+)", log)[1]), int(rows), int(pages)
    return totals, [
        int(pages) for pages in re.findall(r"removed \d+ dead item identifiers in (\d+) pages", log)
    ]


def totals(forecast):
    return forecast.index_passes, forecast.dead_rows, forecast.dead_pages


class Judge:
    def __init__(self, bindir, directory):
        self.directory = directory
        self.forecast = partial(forecast_vacuum, directory, database="seed")
        self.server = partial(Server, bindir, directory, SETTINGS)

    def check(self, forecasts, *options):
        """Rounds of forecasts, in which no table comes twice. Returns each VACUUM's pages per pass."""
        passes = []
        with self.server() as server:
            for batch in forecasts:
                with copy_of_seed(server) as connection:
                    for forecast in batch:
                        seen, pages = vacuum(
                            connection, forecast.relation, forecast.maintenance_work_mem_kb, *options
                        )
                        assert seen == totals(forecast), forecast
                        passes.append(pages)
        return passes


@contextmanager
def copy_of_seed(server):
    with server.connect() as admin:
        admin.execute("CREATE DATABASE copy TEMPLATE seed STRATEGY FILE_COPY")
        try:
            with server.connect("copy") as connection:
                yield connection
        finally:
            admin.execute("DROP DATABASE copy WITH (FORCE)")


@pytest.fixture(scope="module")
def judge(release, bindir, module_scratch):
    judge = Judge(bindir(release.spec), module_scratch / release.spec)
    create_private_cluster(bindir(release.spec), judge.directory)
    with judge.server() as server, server.connect() as admin:
        admin.execute("CREATE DATABASE seed STRATEGY FILE_COPY")
        with server.connect("seed") as connection:
            for shape in SHAPES:
                create_table(connection, shape, *history(shape, release))
            create_table(connection, "clean", 1000, "", [])
            create_table(connection, "empty", 0, "", [])
            slight = ["DELETE FROM slight WHERE id = 7", "CREATE INDEX ON slight (version)"]
            create_table(
                connection, "slight", 20_000, "WITH (fillfactor = 10, vacuum_index_cleanup = off)", slight
            )
            create_table(
                connection, "few", 20_000, "WITH (fillfactor = 10)", ["DELETE FROM few WHERE id = 7"]
            )
            connection.execute("CREATE TABLE bare AS SELECT generate_series(1, 1000) AS id; DELETE FROM bare")
    yield judge
    remove_tree(judge.directory)


def test_both_sides_of_the_least_setting_for_one_pass(judge):
    least_kb = {shape: judge.forecast(shape).one_pass_setting_kb for shape in SHAPES}
    enough, short = (
        [judge.forecast(shape, maintenance_work_mem_kb=least_kb[shape] - less) for shape in SHAPES]
        for less in (0, 1)
    )
    assert all(one.index_passes == 1 < more.index_passes for one, more in zip(enough, short, strict=True))
    judge.check([enough, short])


def test_many_passes_begin_at_the_forecast_pages(judge, release):
    settings_kb = (1024, 1100) if release.major < 17 else (64, 100, 220)
    rounds = [[judge.forecast(shape, maintenance_work_mem_kb=kb) for shape in SHAPES] for kb in settings_kb]
    assert max(forecast.index_passes for forecast in rounds[0]) > 2
    if release.major < 17:
        judge.check(rounds)
    else:
        expected = [pages_of_each_pass(judge, release, shape, kb) for kb in settings_kb for shape in SHAPES]
        assert judge.check(rounds) == expected


def pages_of_each_pass(judge, release, table, setting_kb):
    cluster = open_cluster(judge.directory)
    tree, passes = LocalTree(release.major, setting_kb * 1024), Counter()
    for pages in map(dead_pages, scan_dead_items(cluster, cluster.find_relation(table, "seed"))):
        for page in range(len(pages.blocks)):
            tree.add(*(column[page : page + 1] for column in pages))
            passes[tree.passes] += 1
    return list(passes.values())


def test_bytes_are_those_in_the_progress_view(judge, release):
    forecasts = [judge.forecast(shape) for shape in SHAPES]
    figure = "6 * num_dead_tuples" if release.major < 17 else "dead_tuple_bytes"
    waiting = "pg_stat_progress_vacuum JOIN pg_stat_activity USING (pid) WHERE wait_event = 'transactionid'"
    with (
        judge.server() as server,
        copy_of_seed(server) as connection,
        server.connect() as watcher,
        ThreadPoolExecutor(1) as pool,
        server.connect("copy") as blocker,
    ):
        for forecast in forecasts:
            # VACUUM waits for this transaction when it comes to record the table's statistics.
            blocker.execute(f"BEGIN; GRANT SELECT ON {forecast.relation} TO PUBLIC")
            running = pool.submit(vacuum, connection, forecast.relation, forecast.maintenance_work_mem_kb)
            while not (seen := watcher.execute(f"SELECT {figure} FROM {waiting}").fetchone()):
                assert not running.done(), running.result()
                time.sleep(0.005)
            blocker.execute("ROLLBACK")
            running.result()
            assert seen == (forecast.bytes,), forecast


def test_tables_with_little_or_nothing_to_do(judge):
    clean, empty, bare, slight, few = map(judge.forecast, ("clean", "empty", "bare", "slight", "few"))
    assert [forecast.index_passes for forecast in (clean, empty, bare, slight, few)] == [0] * 5
    assert (clean.bytes, clean.warnings, empty.blocks) == (0, (), 0)
    assert "no index" in bare.warnings[0]
    assert "Index cleanup is off" in slight.warnings[0]
    assert "Under 2%" in few.warnings[0]
    judge.check([[clean, empty, slight, few]], "")
    forced = [judge.forecast(table, index_cleanup="on") for table in ("slight", "few")]
    assert [forecast.index_passes for forecast in forced] == [1, 1]
    judge.check([forced])
    with judge.server() as server, copy_of_seed(server) as connection:
        assert vacuum(connection, "bare", 1024)[0][0] == 0


def test_a_plain_vacuum_of_a_table_with_two_large_indexes_is_parallel(release, bindir, scratch):
    judge = Judge(bindir(release.spec), scratch / "data")
    create_private_cluster(bindir(release.spec), judge.directory)
    deletions = {"thick": "id % 6 = 0", "thin": f"{one_in(9)} AND hashint4(id / 900) % 3 <> 0"}
    with judge.server() as server, server.connect() as admin:
        admin.execute("CREATE DATABASE seed STRATEGY FILE_COPY")
        with server.connect("seed") as connection:
            for name, condition in deletions.items():
                indexes = [f"CREATE INDEX ON {name} (id) WHERE id < 30000"] * 2
                statements = [*indexes, f"DELETE FROM {name} WHERE {condition}"]
                create_table(connection, name, 400_000, "WITH (fillfactor = 30)", statements)
    assert judge.forecast("thick").parallel
    assert not judge.forecast("thick", parallel="off").parallel
    least_kb = {table: judge.forecast(table).one_pass_setting_kb for table in deletions}
    smallest_kb = 64 if release.major >= 17 else 1024
    rounds = [
        [
            judge.forecast(table, maintenance_work_mem_kb=max(least_kb[table] - less_kb, smallest_kb))
            for table in deletions
        ]
        for less_kb in (0, 1, 257)
    ]
    if release.major >= 17:
        assert all(one.index_passes == 1 < more.index_passes for one, more in zip(*rounds[:2], strict=True))
    judge.check(rounds, "")


def test_a_described_table_is_forecast_like_a_real_one(judge, release):
    rows, share = 50_001, Fraction(3, 70)
    with judge.server() as server, server.connect() as connection:
        create_table(connection, "even", rows, "", ["DELETE FROM even WHERE id * 3 / 70 > (id - 1) * 3 / 70"])
        create_table(connection, "oldest", rows, "", [f"DELETE FROM oldest WHERE id <= {int(rows * share)}"])
    for table, spread in (("even", "even"), ("oldest", "clustered")):
        real = judge.forecast(table, database="postgres", major=18, maintenance_work_mem_kb=64)
        described = forecast_vacuum_of_rows(
            rows,
            share,
            columns="int, int",
            spread=spread,
            block_size=release.block_size,
            maintenance_work_mem_kb=64,
        )
        assert described == replace(real, relation=None, indexes=None)


@pytest.mark.parametrize("release", ["4k"], indirect=True)
def test_the_command(judge, pagelab, release):
    command = ("forecast", "vacuum", judge.directory, "--database", "seed", "--relation", "dense")
    expected = judge.forecast("dense", maintenance_work_mem_kb=1024)
    with judge.server():
        assert "running" in pagelab(*command, status=2).stderr
        done = pagelab(*command, "--maintenance-work-mem", "1MB", "--approximate", "--json")
    result = json.loads(done.stdout)
    assert (result["index_passes"], result["dead_rows"], result["dead_pages"]) == totals(expected)
    assert (result["bytes"], result["major"]) == (expected.bytes, release.major)
    assert "approximate" in result["warnings"][0]


@pytest.mark.wide
@pytest.mark.parametrize(("spec", "major", "passes"), [("8k", 18, 2), ("stock=16", 16, 6)])
def test_five_million_rows_without_a_cluster(bindir, scratch, spec, major, passes):
    forecast = forecast_vacuum_of_rows(5_000_000, 0.2, major=major, maintenance_work_mem_kb=1024)
    create_private_cluster(bindir(spec), scratch / "data")
    with Server(bindir(spec), scratch / "data", SETTINGS) as server, server.connect() as connection:
        create_table(connection, "fifths", 5_000_000, "", ["DELETE FROM fifths WHERE id % 5 = 0"])
        assert vacuum(connection, "fifths", 1024)[0] == totals(forecast) == (passes, 1_000_000, 22_124)


@pytest.mark.wide
def test_a_tree_of_three_levels_and_a_setting_that_brings_a_pass_back(bindir, scratch):
    judge = Judge(bindir("1k"), scratch / "data")
    create_private_cluster(bindir("1k"), judge.directory)
    with judge.server() as server, server.connect() as admin:
        admin.execute("CREATE DATABASE seed")
        with server.connect("seed") as connection:
            deletion = "DELETE FROM tall WHERE id < 200000 OR id % 1000 = 0"
            create_table(connection, "tall", 500_000, "WITH (fillfactor = 25)", [deletion])
    plan = judge.forecast("tall")
    assert plan.blocks > 1 << 16
    first, last = re.search(r"From (\w+) to (\d+)kB", plan.warnings[0]).groups()
    first_kb, last_kb = parse_size(first) // 1024, int(last)
    settings_kb = (
        plan.one_pass_setting_kb - 1,
        plan.one_pass_setting_kb,
        first_kb - 1,
        first_kb,
        last_kb,
        last_kb + 1,
    )
    forecasts = [judge.forecast("tall", maintenance_work_mem_kb=kb) for kb in settings_kb]
    assert [forecast.index_passes for forecast in forecasts] == [2, 1, 1, 2, 2, 1]
    judge.check([forecast] for forecast in forecasts)
