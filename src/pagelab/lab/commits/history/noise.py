"""Estimate how far each commit's level may be from the truth.

A commit has few rounds, so its own spread says little. It is given the typical spread of all commits, or its
own where that is wider. Times can also scatter from commit to commit by more than their rounds explain, as
when a build cannot be relinked. That scatter then takes the place of the spread.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

Numbers = NDArray[np.float64]

_LEAST_LEVELS_FOR_SCATTER = 10
_MEAN_SPIKE = 0.564  # In standard deviations of independent normal noise.
_LARGEST_SPIKE_IN_UPPER_QUARTILES = 4  # A larger one is a change that the next commit reverted.
_LEVELS_FOR_EACH_FREEDOM = 3.5


class Level(NamedTuple):
    """A commit against the reference, as the logarithm of their ratio."""

    position: int  # The reference is at 0.
    value: float
    error: float  # The standard error, from this commit's own rounds.
    rounds: int


class Noise(NamedTuple):
    errors: Numbers  # The first is the reference's.
    freedom: float  # The degrees of freedom of this estimate.


def noise_of(levels: Sequence[Level], *, least_error: float, may_scatter: bool) -> Noise:
    """Return a standard error for the reference and for each level.

    The reference is zero by definition. It gets an error too, since a bias of its own would be in every level
    and look like a step at the first commit.
    """
    own, rounds = np.array([(each.error, each.rounds) for each in levels]).T
    # The median of sample variances is below the true variance by this factor, and wastes half the rounds.
    shortfall = chdtri(rounds - 1, 0.5) / (rounds - 1)
    variance_of_a_round = float(np.median(own**2 * rounds / shortfall))
    freedom = max(float((rounds - 1).sum()) / 2, float(rounds.min()) - 1)
    errors = np.maximum(own, np.sqrt(variance_of_a_round / rounds))
    typical = float(np.median(errors))
    if may_scatter and typical > 0 and len(levels) >= _LEAST_LEVELS_FOR_SCATTER:
        scatter = _scatter(np.array([each.value for each in levels]))
        if scatter > typical:
            errors, typical = np.maximum(errors, scatter), scatter
            freedom = min(freedom, len(levels) / _LEVELS_FOR_EACH_FREEDOM)
    return Noise(np.hypot([typical, *errors], least_error), freedom)


def _scatter(values: Numbers) -> float:
    """Estimate a standard deviation from how far values stick out beyond both their neighbours.

    Steps and drift in one direction stick out nowhere, however many there are.
    """
    spikes = np.abs(values[1:-1] - np.median([values[:-2], values[1:-1], values[2:]], axis=0))
    largest = _LARGEST_SPIKE_IN_UPPER_QUARTILES * np.quantile(spikes, 0.75)
    return float(np.minimum(spikes, largest).mean()) / _MEAN_SPIKE
