"""The rule that chooses a size, on results with known intervals."""

from types import SimpleNamespace

import pytest

from pagelab.advice.alternatives import alternatives_for
from pagelab.advice.candidates import BlockSizes, parse_candidates
from pagelab.advice.decision import decide
from pagelab.errors import Refused
from pagelab.lab.analysis.result_types import Failure, Measured, Result
from pagelab.lab.analysis.statistics import estimate
from pagelab.lab.load.answers import ROWS_DIFFER

PRESENT = BlockSizes(8192, 8192)
SIZES = {
    "8k": PRESENT,
    "4k": BlockSizes(4096, 8192),
    "32k": BlockSizes(32768, 8192),
    "8k, WAL 4k": BlockSizes(8192, 4096),
}
SIDE = Measured(1, {}, {}, "", {})
SURE, NOISY = 0.001, 0.2


def decided(changes, failures=()):
    """`changes` has, for each candidate and workload, the log ratio and its spread between rounds."""
    results = []
    for variant, workloads in changes.items():
        for number, (centre, spread) in enumerate(workloads):
            found = estimate([centre - spread, centre + spread] * 3, 1, 2)
            figures = found.change, found.low, found.high, found.verdict, 6, found.rounds_needed
            results.append(
                Result(f"w{number}", "", variant, "8k", {}, *figures, "seconds", SIDE, SIDE, 1, ())
            )
    run = SimpleNamespace(results=results, failures=failures, margin_percent=2)
    alternatives = [each for each in alternatives_for({}, is_steady=True) if each.label in changes]
    return decide(run, PRESENT, [SIZES[name] for name in changes if name in SIZES], alternatives)


@pytest.mark.parametrize(
    ("changes", "chosen"),
    [
        ({"4k": [(-0.10, SURE)]}, "4k"),
        ({"4k": [(-0.015, SURE)]}, "8k"),
        ({"4k": [(-0.10, NOISY)]}, "8k"),
        ({"4k": [(-0.30, SURE), (0.01, SURE)]}, "4k"),
        ({"4k": [(-0.30, SURE), (0.03, SURE)]}, "8k"),
        ({"4k": [(-0.30, SURE), (0, NOISY)]}, "8k"),
        ({"4k": [(-0.05, SURE)], "32k": [(-0.20, SURE)]}, "32k"),
        ({"4k": [(-0.11, SURE)], "8k, WAL 4k": [(-0.10, SURE)]}, "8k, WAL 4k"),
        ({"4k": [(-0.20, SURE)], "8k, WAL 4k": [(-0.10, SURE)]}, "4k"),
    ],
)
def test_only_a_clear_win_moves_it(changes, chosen):
    decision = decided(changes)
    assert decision.sizes == SIZES[chosen]
    assert all(any(reason.startswith(f"{name}: w0") for reason in decision.reasons) for name in changes)


@pytest.mark.parametrize(
    ("changes", "is_open"),
    [
        ({"4k": [(-0.10, NOISY)]}, True),
        ({"4k": [(0.015, 0.02)]}, True),
        ({"4k": [(-0.30, SURE), (0, NOISY)]}, True),
        ({"4k": [(0.10, SURE)], "32k": [(0, NOISY)]}, True),
        ({"4k": [(-0.10, NOISY), (0.10, SURE)]}, False),
        ({"4k": [(0, SURE)]}, False),
        ({"4k": [(-0.10, SURE)]}, False),
    ],
)
def test_an_open_question_names_the_budget_that_would_decide_it(changes, is_open):
    assert decided(changes).what_would_decide.startswith("measure again with --budget ") == is_open


@pytest.mark.parametrize(
    ("candidates", "failed_on", "next_step"),
    [
        (["4k"], "4k", ""),
        (["4k"], "8k", "fix the workload that fails, and measure again"),
        (["4k", "32k"], "4k", "measure again with --candidate block=32k,wal-block=8k"),
    ],
)
def test_nothing_wins_while_a_workload_fails(candidates, failed_on, next_step):
    changes = {name: [(-0.50, SURE)] for name in candidates}
    decision = decided(changes, [Failure("load", "", failed_on, "row is too big", "")])
    assert (decision.sizes, decision.what_would_decide) == (PRESENT, next_step)
    assert decision.reasons[1] == f"load failed on {failed_on}."


def test_a_workload_that_could_not_be_compared_leaves_the_question_open():
    differs = Failure("report", "", "4k", f"{ROWS_DIFFER}: report.sql:1 has other rows", "")
    too_big = Failure("load", "", "4k", "row is too big", "")
    assert decided({"4k": [(0, NOISY)]}, [differs]).what_would_decide == (
        "make report give the same rows at every size or add --ignore-rows, and measure again"
    )
    assert decided({"4k": [(0, NOISY)]}, [differs, too_big]).what_would_decide == ""
    assert decided({"4k": [(0.10, SURE)]}, [differs]).what_would_decide == ""


def test_candidates_are_sizes_and_nothing_else():
    named = parse_candidates(["4 KiB", "wal-block=4k", "8k", "4096"], PRESENT)
    assert named == [SIZES["4k"], SIZES["8k, WAL 4k"]]
    for text in ("4k,pg=15", "set.fsync=off", "8k", "5k"):
        with pytest.raises(Refused):
            parse_candidates([text], PRESENT)


@pytest.mark.parametrize(
    ("size", "setting", "outcome"),
    [
        ((-0.11, SURE), (-0.10, SURE), "setting"),
        ((0.10, SURE), (-0.10, SURE), "setting"),
        ((0, 0.03), (-0.10, SURE), "setting"),
        ((-0.20, SURE), (-0.10, SURE), "size"),
        ((-0.20, SURE), (0, NOISY), "size"),
        ((-0.10, SURE), (-0.10, NOISY), "open"),
        ((-0.10, NOISY), (-0.10, SURE), "open"),
        ((0.10, SURE), (0, NOISY), "stay"),
    ],
)
def test_a_setting_that_gains_as_much_is_preferred_to_a_size(size, setting, outcome):
    decision = decided({"4k": [size], "wal_compression": [setting]})
    found = {
        "setting": decision.alternative,
        "size": decision.sizes != PRESENT,
        "open": decision.what_would_decide,
    }
    assert [name for name, holds in found.items() if holds] == ([] if outcome == "stay" else [outcome])
