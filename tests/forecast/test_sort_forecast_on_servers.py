"""Real servers judge the sort forecast, through trace_sort."""

import itertools
import re
from functools import partial
from typing import NamedTuple

import pytest

from pagelab.base.files import remove_tree
from pagelab.forecast import forecast_sort
from pagelab.server.private_server import Server, create_private_cluster

WIDTHS = (24, 56, 64, 65, 72, 136, 500)
BUDGETS_KB = (64, 100, 256, 1000, 2500)

# The types as the forecast takes them, and a row of those types.
TYPED_ROWS = {
    "6*bigint": "1::int8, 2::int8, 3::int8, 4::int8, 5::int8, 6::int8",
    "bool, bigint, smallint, int, bool, timestamptz": "true, 1::int8, 1::int2, 1, true, now()",
    "smallint, uuid, date, interval": "1::int2, gen_random_uuid(), current_date, '1 day'::interval",
    "bool, tid, macaddr, bool, macaddr8": "true, '(1,1)'::tid, '1:2:3:4:5:6'::macaddr, true, "
    "'0102030405060708'::macaddr8",
    'int, time(3) with time zone, "char", name': "1, current_time, 'c'::\"char\", 'n'::name",
    "bool, point, real, money, oid, pg_lsn": "true, point(1, 1), 1::real, 1::money, 1::oid, '0/1'::pg_lsn",
    "bool, text(126), int": "true, repeat('x', 126), 1",
    "bool, text(127), char(3)": "true, repeat('x', 127), 'x'::char(3)",
    "numeric(12,2), numeric(5), numeric(3,9)": "1234567891.23, 12345::numeric, 0.000000123",
    "int, numeric(70,64)": f"1, 123456.{'1' * 64}",
    "int, null, 6*int": "1, null::int8, 1, 1, 1, 1, 1, 1",
    "int, null, 7*int": "1, null::int8, 1, 1, 1, 1, 1, 1, 1",
    "int": "1",
    "bigint": "1::int8",
    "uuid": "gen_random_uuid()",
    "text(40)": "repeat('x', 40)",
}


class Traced(NamedTuple):
    runs: int
    merge_passes: int
    merge_order: int | None
    temp_bytes: int
    memory_kb: int | None


class Judge:
    def __init__(self, connection, release):
        self.connection = connection
        minor = connection.info.server_version % 10_000
        self.forecast = partial(
            forecast_sort, major=release.major, minor=minor, block_size=release.block_size
        )
        self._log = []
        connection.add_notice_handler(lambda notice: self._log.append(notice.message_primary))

    def use_width(self, tuple_bytes):
        """Rows of a scattered int and a text that no table has had the chance to compress."""
        padding = tuple_bytes - 20 - (1 if tuple_bytes <= 147 else 4)
        self._source = f"(SELECT repeat('x', {padding}) AS padding) AS one_row"
        self._output = "hashint4(n), padding"

    def use_row(self, values):
        """Copies of one row of a table."""
        count = len(self.connection.execute(f"SELECT {values}").description)
        self._source, self._output = "one_row", ", ".join(f"c{number}" for number in range(count))
        self.connection.execute("DROP TABLE IF EXISTS one_row")
        self.connection.execute(f"CREATE TABLE one_row ({self._output}) AS SELECT {values}")

    def query(self, rows, allocator=None):
        source = f"SELECT *, generate_series(1, {rows}) AS n FROM {self._source} OFFSET 0"
        limit = "LIMIT 1000000000" if allocator == "aset" else ""
        return f"SELECT {self._output} FROM ({source}) AS source ORDER BY 1 {limit}"

    def check(self, rows, **options):
        forecast = self.forecast(rows, **options)
        traced = self._trace(forecast, options.get("allocator"))
        expected = Traced(
            forecast.runs,
            forecast.merge_passes,
            forecast.merge_order if forecast.runs else None,
            forecast.temp_bytes,
            None if forecast.runs else -(-forecast.memory_bytes // 1024),
        )
        if forecast.merge_passes > 1:
            # How many part-filled blocks are in use at the worst moment of a pass depends on the keys.
            excess = traced.temp_bytes - forecast.temp_bytes
            assert 0 <= excess <= forecast.merge_order * forecast.block_size, forecast
            traced = traced._replace(temp_bytes=forecast.temp_bytes)
        assert traced == expected, forecast
        return traced

    def _trace(self, forecast, allocator):
        self._log.clear()
        scroll = "SCROLL" if forecast.random_access else "NO SCROLL"
        self.connection.execute(
            f"BEGIN; SET LOCAL work_mem = {forecast.work_mem_kb}; SET LOCAL trace_sort = on;"
            f"DECLARE sorted {scroll} CURSOR FOR {self.query(forecast.rows, allocator)};"
            "MOVE 1 IN sorted; CLOSE sorted; COMMIT"
        )
        log = "\n".join(self._log)

        def number(pattern):
            return int(match[1]) if (match := re.search(pattern, log)) else None

        return Traced(
            log.count("finished writing run"),
            log.count("starting merge pass"),
            number(r"external sort with (\d+) tapes"),
            (number(r"(\d+) disk blocks used") or 0) * forecast.block_size,
            number(r"(\d+) KB used"),
        )


@pytest.fixture(scope="module")
def judge(release, bindir, module_scratch):
    directory = module_scratch / release.spec
    create_private_cluster(bindir(release.spec), directory)
    settings = {"client_min_messages": "log", "log_min_messages": "panic", "jit": "off", "fsync": "off"}
    with Server(bindir(release.spec), directory, settings) as server, server.connect() as connection:
        yield Judge(connection, release)
    remove_tree(directory)


@pytest.mark.parametrize("allocator", [None, "aset"])
@pytest.mark.parametrize("tuple_bytes", WIDTHS)
def test_one_row_more_starts_a_run(judge, tuple_bytes, allocator):
    judge.use_width(tuple_bytes)
    for work_mem_kb in BUDGETS_KB:
        options = {"tuple_bytes": tuple_bytes, "work_mem_kb": work_mem_kb, "allocator": allocator}
        plan = judge.forecast(0, **options)
        first, three_runs = plan.tuples_in_first_run, plan.tuples_in_first_run + 2 * plan.tuples_per_run
        rows = (first - 1, first, three_runs, three_runs + 1)
        assert [judge.check(count, **options).runs for count in rows] == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("rows", "tuple_bytes", "random_access"), [(20_000, 64, False), (9_000, 136, True), (600, 9000, False)]
)
def test_both_sides_of_every_threshold(judge, rows, tuple_bytes, random_access):
    judge.use_width(tuple_bytes)
    for allocator in (None, "aset"):
        options = {"tuple_bytes": tuple_bytes, "allocator": allocator, "random_access": random_access}
        thresholds = judge.forecast(rows, **options).thresholds
        assert len(thresholds) >= 3
        for below, at in itertools.pairwise(thresholds):
            passes = [
                judge.check(rows, work_mem_kb=kb, **options).merge_passes
                for kb in (at.work_mem_kb - 1, at.work_mem_kb)
            ]
            assert passes == [below.merge_passes, at.merge_passes]


@pytest.mark.parametrize("columns", TYPED_ROWS)
def test_column_types(judge, columns):
    judge.use_row(TYPED_ROWS[columns])
    rows = 20_000  # Enough that one byte too many in a row shows in the temporary blocks.
    for allocator in (None, "aset"):
        options = {"columns": columns, "allocator": allocator}
        in_memory_kb = judge.forecast(rows, **options).in_memory_work_mem_kb
        assert judge.check(rows, work_mem_kb=in_memory_kb, **options).runs == 0
        assert judge.check(rows, work_mem_kb=in_memory_kb - 1, **options).runs > 0


@pytest.mark.parametrize("work_mem_kb", [64, 300, 2000])
def test_bytes_written_are_what_explain_counts(judge, work_mem_kb):
    judge.use_width(72)
    forecast = judge.forecast(60_000, tuple_bytes=72, work_mem_kb=work_mem_kb)
    judge.connection.execute(f"SET work_mem = {work_mem_kb}")
    explain = f"EXPLAIN (ANALYZE, BUFFERS, TIMING OFF, FORMAT JSON) {judge.query(forecast.rows)}"
    blocks = judge.connection.execute(explain).fetchone()[0][0]["Plan"]["Temp Written Blocks"]
    # The server also writes zeros over the place of a block that a tape has yet to finish.
    excess = blocks - forecast.temp_bytes_written // forecast.block_size
    assert 0 <= excess <= forecast.runs + forecast.merge_order


@pytest.mark.wide
def test_runs_at_64_megabytes(judge):
    judge.use_width(500)
    options = {"tuple_bytes": 500, "work_mem_kb": 65536}
    plan = judge.forecast(0, **options)
    rows = plan.tuples_in_first_run + plan.tuples_per_run
    assert [judge.check(count, **options).runs for count in (rows, rows + 1)] == [2, 3]


@pytest.mark.wide
def test_a_wide_merge_gains_a_pass_with_one_row(judge, release):
    judge.use_width(136)
    order = 12
    options = {"tuple_bytes": 136, "work_mem_kb": order * 34 * release.block_size // 1024}
    plan = judge.forecast(0, **options)
    rows = plan.tuples_in_first_run + (order - 1) * plan.tuples_per_run
    assert judge.check(rows, **options)[:3] == (order, 1, order)
    assert judge.check(rows + 1, **options)[:3] == (order + 1, 2, order)
