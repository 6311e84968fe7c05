"""In simulated runs, the interval that is reported holds the truth at least 95% of the time."""

import math

import numpy as np
import pytest

from pagelab.lab.analysis.looks import LEAST_ROUNDS, is_decided, moments_passed, share_of_errors
from pagelab.lab.analysis.statistics import Ratios, Total, ratios_of_totals

RUNS, ROUNDS, MARGIN_PERCENT = 1500, 64, 2
LEAST_COVERAGE = 0.95 - 2 * math.sqrt(0.95 * 0.05 / RUNS)


def reported(ratios_after):
    """Stop as a run does. Return the estimate, and whether it ended early."""
    looks = moments = 0
    for rounds in range(1, ROUNDS):
        was, moments = moments, moments_passed(rounds, ROUNDS)
        if moments > was and rounds >= LEAST_ROUNDS:
            looks += 1
            found = ratios_after(rounds).estimate(1 / share_of_errors(0, is_at_a_look=True), MARGIN_PERCENT)
            if is_decided(found, MARGIN_PERCENT):
                return found, True
    return ratios_after(ROUNDS).estimate(
        1 / share_of_errors(looks, is_at_a_look=False), MARGIN_PERCENT
    ), False


def coverage(outcomes, true_percent):
    return np.mean([found.low <= true_percent <= found.high for found, _ in outcomes])


@pytest.mark.parametrize("true_percent", [0, 2, 5])
def test_stopping_early_keeps_the_coverage(true_percent):
    rng = np.random.default_rng(true_percent)
    runs = (math.log1p(true_percent / 100) + 0.01 * rng.standard_t(5, (RUNS, ROUNDS))).tolist()
    outcomes = [reported(lambda rounds, run=run: Ratios(run[:rounds], keeps_outliers=False)) for run in runs]
    assert coverage(outcomes, true_percent) >= LEAST_COVERAGE
    # A change that lies on the margin can never be decided.
    assert (np.mean([is_early for _, is_early in outcomes]) > 0.5) == (true_percent != MARGIN_PERCENT)


@pytest.mark.parametrize(("stall_seconds", "seconds_apart"), [(0.2, 5), (0.5, 10)])
def test_rare_stalls_on_one_side_keep_the_coverage(stall_seconds, seconds_apart):
    rng, round_seconds, outcomes = np.random.default_rng(1), 0.75, []
    for _ in range(RUNS):
        speeds = np.exp(0.1 * rng.standard_normal(ROUNDS) + 0.02 * rng.standard_normal((2, ROUNDS)))
        stalls = stall_seconds * rng.poisson(round_seconds / seconds_apart, ROUNDS)
        old = [Total(round_seconds, speed) for speed in speeds[0].tolist()]
        new = list(map(Total, (round_seconds + stalls).tolist(), speeds[1].tolist()))
        outcomes.append(
            reported(lambda rounds, old=old, new=new: ratios_of_totals(old[:rounds], new[:rounds]))
        )
    assert coverage(outcomes, 100 * stall_seconds / seconds_apart) >= LEAST_COVERAGE
