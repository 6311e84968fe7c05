import itertools
import json
import random
import subprocess
import sys

import pytest

from pagelab.errors import Refused
from pagelab.forecast import forecast_sort
from pagelab.forecast.columns import minimal_tuple_bytes, parse_columns
from pagelab.forecast.sort.tapes import Runs, merge_inputs, written_bytes
from pagelab.forecast.sort.tuplesort import SortMemory
from pagelab.geometry import BLOCK_SIZES


@pytest.mark.parametrize(
    ("tuple_bytes", "allocator", "tuples_per_run", "runs", "merge_passes"),
    [
        (64, "aset", 620_702, 226, 1),
        (64, "generation", 576_845, 244, 2),
        (72, "aset", 385_805, 364, 2),
        (72, "generation", 538_761, 261, 2),
    ],
)
def test_figures_published_by_david_rowley(
    pagelab, tuple_bytes, allocator, tuples_per_run, runs, merge_passes
):
    case = f"--pg 15 --rows 140247142 --work-mem 64MB --tuple-bytes {tuple_bytes} --allocator {allocator}"
    result = json.loads(pagelab("forecast", "sort", *case.split(), "--json").stdout)
    assert (result["tuples_per_run"], result["runs"]) == (tuples_per_run, runs)
    assert result["merge_passes"] == merge_passes
    assert result["in_memory_work_mem_kb"] == result["thresholds"][-1]["work_mem_kb"]


def runs_tuple_by_tuple(rows, budget, charge, block_size):
    """The lengths of the runs on 16 and later."""
    slots, growing, held, runs = 1024, True, 0, []
    available = budget - 24 * slots - 8
    for _ in range(rows):
        available -= charge
        if not runs and growing and held >= slots - 1:
            used = budget - available
            growing = used <= available
            wanted = 2 * slots if growing else int(slots * (budget / used))
            if 0 < 24 * (wanted - slots) <= available:
                available, slots = available - 24 * (wanted - slots), wanted
        held += 1
        if held == slots or available < 0:
            buffers = min(max(budget // (34 * block_size), 6), 500) * block_size
            if not runs and buffers + 24 * slots + 8 < budget:
                available -= buffers
            runs.append(held)
            available, held = available + held * charge, 0
    return [*runs, held] if runs and held else runs


def lengths(runs):
    return [runs.tuples_in(range(run, run + 1)) for run in range(runs.number)]


@pytest.mark.parametrize("seed", range(4))
def test_the_ledger_and_tapes_agree_with_a_naive_sort(seed):
    chance = random.Random(seed)
    for _ in range(25):
        rows, budget = chance.randrange(30_000), 1024 * int(2 ** chance.uniform(6, 11))
        charge, block_size = 8 * int(2 ** chance.uniform(-1, 8)), chance.choice(BLOCK_SIZES)
        memory = SortMemory(18, block_size, charge, budget)
        runs, order = Runs.cut(rows, memory.first_run, memory.later_runs), memory.merge_order
        expected = runs_tuple_by_tuple(rows, budget, charge, block_size)
        assert lengths(runs) == expected
        written = written_bytes(runs, order, 50, block_size, random_access=False)
        for stage, size in zip(merge_inputs(runs, order), written, strict=True):
            assert lengths(stage) == expected
            tapes = [sum(50 * length + 4 for length in expected[tape::order]) for tape in range(order)]
            assert size == block_size * sum(-(-tape // (block_size - 16)) for tape in tapes)
            expected = [sum(expected[at : at + order]) for at in range(0, len(expected), order)]
        assert len(expected) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_are_those_found_by_trying_every_setting(seed):
    chance = random.Random(seed)
    last_kb = 3000
    for _ in range(8):
        rows, block_size = int(10 ** chance.uniform(3, 8)), chance.choice(BLOCK_SIZES)
        width = chance.choice(
            [{"columns": "int"}, {"columns": "uuid"}, *[{"tuple_bytes": 2**n + 9} for n in range(3, 14)]]
        )
        major = chance.choice([15, 16, 17, 18])
        forecast = forecast_sort(rows, major=major, block_size=block_size, **width)

        def passes(kb, forecast=forecast):
            memory = SortMemory(
                forecast.major, forecast.block_size, forecast.charged_bytes_per_tuple, kb * 1024
            )
            runs = Runs.cut(forecast.rows, memory.first_run, memory.later_runs)
            return len(merge_inputs(runs, memory.merge_order))

        expected = [(next(kbs), count) for count, kbs in itertools.groupby(range(64, last_kb), passes)]
        found = [(at.work_mem_kb, at.merge_passes) for at in forecast.thresholds if at.work_mem_kb < last_kb]
        assert found == expected


def test_more_memory_can_add_passes():
    passes = [at.merge_passes for at in forecast_sort(20_000, tuple_bytes=64).thresholds]
    assert passes != sorted(passes, reverse=True)


def test_the_slot_array_limits_a_sort_in_memory():
    fits, spills = (forecast_sort(rows, tuple_bytes=24) for rows in (2**31 - 2, 2**31 - 1))
    assert fits.in_memory_work_mem_kb == pytest.approx(2**31 * 48 / 1024, abs=2)
    assert not fits.warnings
    assert spills.in_memory_work_mem_kb is None
    assert "No work_mem" in spills.warnings[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rows": 10**15, "tuple_bytes": 64, "work_mem_kb": 64}, "will fail"),
        ({"rows": 10**6, "tuple_bytes": 64, "major": 15, "allocator": "bump"}, "never sorts with bump"),
        ({"minor": 6, "rows": 10**6, "columns": "text(100)"}, "another 16.8 MB"),
    ],
)
def test_warnings(options, words):
    assert words in " ".join(forecast_sort(**options).warnings)


@pytest.mark.parametrize(
    ("text", "tuple_bytes"),
    [
        (" 6 * BIGINT ", 64),
        ("int,double  precision", 32),
        ("timestamp (3) without time zone, character varying(7)", 32),
        ("decimal( 12 , 2 ),bool", 28),
    ],
)
def test_spellings_of_columns(text, tuple_bytes):
    assert minimal_tuple_bytes(parse_columns(text)) == tuple_bytes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "width of a row is missing"),
        ({"tuple_bytes": 64, "columns": "int"}, "given twice"),
        ({"tuple_bytes": 15}, "cannot take 15 bytes"),
        ({"columns": "2*text(999999999)"}, "under 1 GB"),
        ({"columns": ""}, "not a column type"),
        ({"columns": "int,,int"}, "not a column type"),
        ({"columns": "int(4)"}, "not a column type"),
        ({"columns": "text(4,2)"}, "not a column type"),
        ({"columns": "int with time zone"}, "not a column type"),
        ({"columns": "0*int"}, "not a column type"),
        ({"columns": "1665*int"}, "at most 1664"),
        ({"columns": "bigitn"}, 'Did you mean "bigint"'),
        ({"columns": "text"}, r"like text\(20\)"),
        ({"columns": "null"}, "every column is null"),
        ({"tuple_bytes": 64, "work_mem_kb": 63}, "from 64kB"),
        ({"tuple_bytes": 64, "work_mem_kb": 2**31}, "does not accept work_mem = 2TB"),
        ({"tuple_bytes": 64, "major": 14}, "15 to 18"),
        ({"tuple_bytes": 64, "block_size": 8}, "no block size"),
        ({"tuple_bytes": 64, "allocator": "slab"}, "no allocator"),
        ({"tuple_bytes": 64, "rows": -1}, "-1 rows"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(Refused, match=words):
        forecast_sort(**{"rows": 1} | options)


def test_the_command_reads_numbers_as_people_type_them(pagelab):
    def run(rows, work_mem, **options):
        arguments = ["--rows", rows, "--work-mem", work_mem, "--columns", "6*bigint"]
        return pagelab("forecast", "sort", *arguments, **options)

    shown = run("2,500,000", "64MB").stdout
    assert "2,500,000 tuples of 64 bytes spills to disk" in shown
    assert run("2.5M", "65536").stdout == shown
    assert "stays in memory" in run("1e3", "1 MiB").stdout
    assert '"1.5" is not a number of rows' in run("1.5", "64MB", status=2).stderr


def test_the_sort_forecast_loads_no_compiler():
    script = (
        "import sys; from pagelab.cli.app import run;"
        "run('forecast sort --rows 9e12 --tuple-bytes 64 --json'.split());"
        "sys.exit(any(name in sys.modules for name in ('numba', 'numpy')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["rows"] == 9 * 10**12


@pytest.mark.parametrize(
    ("release", "charge"), [("16.1", 24), ("17.11", 0), ("17.12", 16), ("18.6", 0), ("18", 16)]
)
def test_a_single_values_charge_depends_on_the_minor_release(pagelab, release, charge):
    shown = pagelab("forecast", "sort", "--rows=1M", "--columns=uuid", "--pg", release, "--json").stdout
    assert json.loads(shown)["charged_bytes_per_tuple"] == charge
