"""The search on simulated histories, whose rounds are as noisy as those of relinked servers."""

import math
import random

import pytest

from pagelab.lab.analysis.statistics import estimate
from pagelab.lab.commits.search import FIRST_ROUNDS, CommitRange, StoppingRule, UnusableCommit, search

RULE = StoppingRule(FIRST_ROUNDS, margin_percent=2, budget_seconds=math.inf)


class History:
    """`steps` has, for each workload, the percent that some commits add."""

    def __init__(self, seed, steps, broken=(), noise=0.045):
        self.rng, self.steps, self.broken, self.noise = random.Random(seed), steps, broken, noise
        self.built, self.rounds = set(), {}

    def compare(self, stretch, rule, purpose, middle):
        self.built |= {stretch.old, stretch.new}
        if middle in self.broken:
            raise UnusableCommit
        assert not {stretch.old, stretch.new} & set(self.broken)
        ratios, seconds = {label: [] for label in stretch.workloads}, []

        def judge(rounds):
            return [
                estimate(each[:rounds], rule.comparisons, rule.margin_percent) for each in ratios.values()
            ]

        while more := rule.rounds_wanted(judge, seconds) - len(seconds):
            seconds += [1] * more
            for label, values in ratios.items():
                inside = [step for at, step in self.steps[label].items() if stretch.old < at <= stretch.new]
                truth = sum(math.log1p(percent / 100) for percent in inside)
                values += [self.rng.gauss(truth, self.noise) for _ in range(more)]
        self.rounds[purpose, stretch.old, stretch.new] = len(seconds)
        return dict(zip(ratios, judge(len(seconds)), strict=True))

    def culprits(self, commits, rule=RULE):
        self.findings = search(CommitRange(0, commits, tuple(self.steps)), self, rule)
        return {
            (stretch.old, stretch.new, label): found
            for stretch, estimates in self.findings.confirmations
            for label, found in estimates.items()
            if found.verdict == "slower"
        }


def test_three_steps_and_a_broken_commit_are_all_named():
    right = covered = 0
    for seed in range(100):
        steps = dict(zip(random.Random(seed).sample(range(22, 41), 2), (15, 8), strict=True)) | {
            seed % 19 + 1: 4
        }
        found = History(seed, {"w": steps}, broken=[20]).culprits(40)
        right += set(found) == {(at - 1, at, "w") for at in steps}
        covered += all(each.low <= steps.get(new, 0) <= each.high for (_, new, _), each in found.items())
    assert (right >= 95, covered >= 95) == (True, True)


@pytest.mark.parametrize("noise", [0.045, 0.3])
def test_no_culprit_is_made_up(noise):
    assert sum(bool(History(seed, {"w": {}}, noise=noise).culprits(30)) for seed in range(200)) <= 5


def test_an_innocent_commit_is_not_blamed_beside_a_guilty_one():
    found = [History(seed, {"w": {9: 30}}, noise=0.15).culprits(16) for seed in range(100)]
    assert sum(bool(set(each) - {(8, 9, "w")}) for each in found) <= 5


def test_rounds_go_where_it_is_unsure_and_builds_grow_with_the_logarithm():
    history = History(1, {"w": {100: 3, 900: 40}})
    assert list(history.culprits(1024)) == [(99, 100, "w"), (899, 900, "w")]
    assert history.rounds["confirm", 899, 900] == 2 * FIRST_ROUNDS < history.rounds["confirm", 99, 100]
    assert len(history.built) <= 2 * 10 + 5


def test_each_workload_has_its_own_culprit_and_a_gain_is_none():
    history = History(1, {"a": {3: 10}, "b": {12: 20, 5: -6}, "c": {}}, noise=0.01)
    assert list(history.culprits(16)) == [(2, 3, "a"), (11, 12, "b")]


def test_a_culprit_among_broken_commits_is_narrowed_to_them():
    history = History(1, {"w": {50: 10}}, broken=range(45, 56), noise=0.01)
    assert list(history.culprits(100)) == [(44, 56, "w")]
    away = History(1, {"w": {90: 10}}, broken=range(30, 70), noise=0.01)
    assert (list(away.culprits(100)), len(away.built) < 14) == ([(89, 90, "w")], True)


def test_the_budget_ends_a_comparison_and_the_doubt_is_kept():
    history = History(3, {"w": {}}, noise=0.08)
    assert history.culprits(8, StoppingRule(FIRST_ROUNDS, 2, budget_seconds=20)) == {}
    assert max(history.rounds.values()) == 16
    assert history.findings.undecided
