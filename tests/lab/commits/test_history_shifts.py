"""The step finder, on simulated histories whose truth is known."""

import numpy as np
import pytest

from pagelab.lab.commits.history.noise import Level
from pagelab.lab.commits.history.shifts import find_shifts

PLANTED = (4, 11, 12, 25, 40)


def truth(commits=40, steps=(), drift=0.0):
    """Return each commit's true level in percent, the reference first."""
    levels = drift * np.arange(commits + 1) / commits
    for position, percent in steps:
        levels[position:] += percent
    return levels


def measured(levels, rng, *, spread=3.0, rounds=10, scatter=0.0, tails=None, busy=0.0, every=1):
    """`spread` is between rounds and `scatter` between commits. A share `busy` is 5 times as noisy."""
    biased = levels + rng.normal(0, scatter, len(levels))
    found = []
    for position in range(every, len(levels), every):
        noise = rng.standard_t(tails, rounds) if tails else rng.normal(size=rounds)
        ratios = (biased[position] - biased[0] + noise * spread * (5 if rng.random() < busy else 1)) / 100
        found.append(Level(position, ratios.mean(), ratios.std(ddof=1) / rounds**0.5, rounds))
    return found


def simulate(levels, trials, margin=2.0, **noise):
    rng = np.random.default_rng(18)
    return [find_shifts(measured(levels, rng, **noise), margin) for _ in range(trials)]


def counted(levels, seed=0, **options):
    found = measured(levels, np.random.default_rng(seed), spread=0.01, rounds=3, **options)
    return find_shifts(found, 0.1, least_error=1e-4, may_scatter=False)


@pytest.mark.parametrize(
    ("commits", "noise"),
    [
        (1, {"rounds": 3}),
        (5, {"rounds": 3}),
        (40, {}),
        (40, {"rounds": 3}),
        (40, {"tails": 3}),
        (40, {"busy": 0.2}),
        (40, {"spread": 1, "scatter": 2}),
        (40, {"scatter": 1}),
        pytest.param(300, {}, marks=pytest.mark.wide),
    ],
    ids=str,
)
def test_a_history_without_a_change_raises_few_alarms_even_without_a_margin(commits, noise):
    found = simulate(truth(commits), 200, margin=0.001, **noise)
    assert np.mean([bool(each.steps or each.drifts) for each in found]) <= 0.05


def test_five_steps_of_one_percent_are_found_by_counts_and_none_is_invented():
    for seed in range(50):
        found = counted(truth(steps=[(position, 1) for position in PLANTED]), seed)
        assert [(each.first, each.shift.new, each.last) for each in found.steps] == [
            (p, p, p) for p in PLANTED
        ]
        assert [each.shift.change for each in found.steps] == pytest.approx([1] * 5, abs=0.04)
        assert found.drifts == []


def test_steps_in_time_that_no_single_commit_shows_are_found_with_their_ranges():
    """One commit's interval is 2.1% to either side, and that of a difference between two is 2.8%."""
    planted = {14: 4, 28: -4}
    found = simulate(truth(steps=planted.items()), 200)
    steps = [step for each in found for step in each.steps]
    right = [(step, size) for step in steps for at, size in planted.items() if step.first <= at <= step.last]
    assert len(right) >= 0.9 * len(planted) * len(found)
    assert len(steps) - len(right) <= 0.05 * len(found)
    assert np.mean([step.shift.low < size < step.shift.high for step, size in right]) >= 0.95
    assert np.median([step.last - step.first for step in steps]) <= 1


@pytest.mark.parametrize("drift", [4, 8])
def test_drift_in_time_is_found_and_not_blamed_on_a_commit(drift):
    found = simulate(truth(drift=drift), 200)
    assert np.mean([bool(each.drifts) for each in found]) >= 0.9
    assert np.mean([bool(each.steps) for each in found]) <= 0.05


def test_counts_tell_drift_from_steps_and_say_where_it_began_and_ended():
    rise, fall = [(at, 0.05) for at in range(6, 16)], [(at, -0.06) for at in range(26, 36)]
    found = counted(truth(steps=[*rise, (20, 1), *fall]))
    assert [each.shift.new for each in found.steps] == [20]
    assert [each.change for each in found.drifts] == pytest.approx([0.5, -0.6], abs=0.03)
    assert [end for each in found.drifts for end in each[:2]] == pytest.approx([5, 15, 25, 35], abs=1)


def test_a_change_that_is_reverted_is_two_steps():
    found = counted(truth(steps=[(7, 3), (8, -3)]))
    assert [(each.shift.new, round(each.shift.change)) for each in found.steps] == [(7, 3), (8, -3)]


def test_equal_steps_between_all_measured_commits_are_ranges_and_not_drift():
    found = counted(truth(steps=[(position, 1) for position in (3, 12, 20, 30, 37)]), every=8)
    assert [(each.first, each.last) for each in found.steps] == [(at - 7, at) for at in range(8, 41, 8)]
    assert found.drifts == []
