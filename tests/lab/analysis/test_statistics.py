"""Seeded simulations of real rounds' noise: a bias for each round, heavy tails, stalls and drift."""

import math

import numpy as np
import pytest

from pagelab.lab.analysis.statistics import estimate, paired_log_ratio


def simulate(rng, change_percent, rounds, round_spread=0.045, turns=8):
    bias = round_spread * rng.standard_t(5, (rounds, 1)) / math.sqrt(5 / 3)
    drift = rng.lognormal(0, 0.2, (rounds, turns))
    noise = rng.lognormal(0, 0.03, (2, rounds, turns)) * np.where(rng.random((2, rounds, turns)) < 0.03, 3, 1)
    baseline, variant = drift * noise[0], drift * noise[1] * np.exp(bias) * (1 + change_percent / 100)
    return [paired_log_ratio(*pair) for pair in zip(baseline.tolist(), variant.tolist(), strict=True)]


@pytest.mark.parametrize("rounds", [3, 10, 40])
def test_the_interval_covers_the_truth_95_times_in_100(rounds):
    rng = np.random.default_rng(rounds)
    found = [estimate(simulate(rng, 3, rounds), 1, 2) for _ in range(1500)]
    assert 0.935 <= np.mean([each.low <= 3 <= each.high for each in found]) <= 0.975


@pytest.mark.parametrize("comparisons", [1, 7])
def test_a_run_without_a_change_raises_an_alarm_at_most_one_time_in_20(comparisons):
    rng = np.random.default_rng(comparisons)
    runs = 1500
    alarms = sum(
        any(
            estimate(simulate(rng, 0, 6), comparisons, 0.01).verdict in ("slower", "faster")
            for _ in range(comparisons)
        )
        for _ in range(runs)
    )
    sampling_error = 2 * math.sqrt(0.05 * 0.95 / runs)
    assert 0.02 < alarms / runs <= 0.05 + sampling_error


def test_one_freak_server_start_does_not_spoil_a_run():
    rounds = [*simulate(np.random.default_rng(0), 0, 30, round_spread=0.005), 0.3]
    assert (estimate(rounds, 1, 2).verdict, estimate(rounds, 1, 2, keep_outliers=True).verdict) == (
        "same",
        "unsure",
    )


def test_three_percent_is_found_through_layout_noise():
    rng = np.random.default_rng(0)
    assert sum(estimate(simulate(rng, 3, 120), 1, 2).verdict == "slower" for _ in range(200)) >= 180


def test_the_rounds_that_an_unsure_verdict_asks_for_usually_settle_it():
    rng = np.random.default_rng(1)
    first = [estimate(simulate(rng, 4, 5), 1, 2) for _ in range(150)]
    again = [
        estimate(simulate(rng, 4, min(each.rounds_needed, 300)), 1, 2) for each in first if each.rounds_needed
    ]
    assert np.mean([each.verdict == "slower" for each in again]) > 0.7


@pytest.mark.parametrize(
    ("percents", "verdict"),
    [
        ([4.9, 5, 5.1], "slower"),
        ([-4.9, -5, -5.1], "faster"),
        ([0.9, 1, 1.1], "same"),
        ([0, 0, 0], "same"),
        ([1.7, 1.9, 2.0], "unsure"),
        ([-5, 5, 15], "unsure"),
        ([-99.9, 1e6], "unsure"),
    ],
)
def test_verdicts(percents, verdict):
    assert estimate([math.log1p(percent / 100) for percent in percents], 1, 2).verdict == verdict
