"""Searches that find an arm within ε of the best, except with chance δ, on Bernoulli arms.

Both are from Even-Dar, Mannor and Mansour (2002). They fix their pulls in advance of each round,
so a round is one binomial draw an arm, however many pulls it stands for.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_torch import _checks
from ensemble_torch.environments import Bernoulli
from ensemble_torch.streams import Streams


@dataclass(frozen=True)
class SearchResult:
    """`pulls` is what each run used. A run fails if its arm is more than ε below the best."""

    pulls: int
    failures: int
    runs: int

    @property
    def failure_rate(self) -> float:
        return self.failures / self.runs


def naive_search(
    means: Any, epsilon: float, delta: float, runs: int = 1000, seed: int = 0
) -> SearchResult:
    """Pulls each of N arms (2/ε²) log(2N/δ) times, and takes the best average."""
    arms = _checked_arms(means, epsilon, delta)
    pulls = math.ceil(2 / epsilon**2 * math.log(2 * arms / delta))
    return search(means, [(pulls, 1)], epsilon, runs, seed)


def median_elimination(
    means: Any, epsilon: float, delta: float, runs: int = 1000, seed: int = 0
) -> SearchResult:
    """Pulls each remaining arm (4/ε²) log(3/δ) times and drops the worse half, until one is left.

    It starts at ε/4 and δ/2, and each round takes ¾ of the last ε and ½ of the last δ.
    """
    arms = _checked_arms(means, epsilon, delta)
    rounds, accuracy, risk = [], epsilon / 4, delta / 2
    while arms > 1:
        arms = math.ceil(arms / 2)
        rounds.append((math.ceil(4 / accuracy**2 * math.log(3 / risk)), arms))
        accuracy, risk = 0.75 * accuracy, risk / 2
    return search(means, rounds, epsilon, runs, seed)


def search(
    means: Any, rounds: list[tuple[int, int]], epsilon: float, runs: int, seed: int
) -> SearchResult:
    """Plays rounds of (pulls of each remaining arm, arms to keep)."""
    random = Streams(_checks.whole("seed", seed, 0)).open("environment").numpy
    values = Bernoulli(means).means
    remaining, used = np.tile(values, (_checks.whole("runs", runs), 1)), 0
    for pulls, keep in rounds:
        used += pulls * remaining.shape[1]
        wins = random.binomial(pulls, remaining)
        best_first = np.lexsort((random.random(wins.shape), -wins))  # Ties fall at random.
        remaining = np.take_along_axis(remaining, best_first[:, :keep], 1)
    # The margin keeps a gap of exactly ε from failing by rounding.
    failed = values.max() - remaining[:, 0] > epsilon + 1e-12
    return SearchResult(used, int(failed.sum()), runs)


def _checked_arms(means: Any, epsilon: float, delta: float) -> int:
    # The lower limits keep the pulls within 64 bits.
    _checks.number("epsilon", epsilon, 1e-5, 1)
    _checks.number("delta", delta, 1e-15, 1)
    return len(Bernoulli(means).means)
