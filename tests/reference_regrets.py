"""Works out the regrets that the tests expect, in NumPy alone and from the papers' formulas.

    python tests/reference_regrets.py

rewrites fixtures/reference_regrets.json, in about a minute. It imports nothing from the package,
so the two cannot share a mistake in code.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

FILE = Path(__file__).parent / "fixtures" / "reference_regrets.json"

Array = NDArray[np.float64]


def times(matrix: Array, vector: Array) -> Array:
    """(runs, m): the products of (runs, m, n) matrices and (runs, n) vectors."""
    return (matrix @ vector[..., None])[..., 0]


def linear(random: Generator, runs: int, members: int | None = None) -> Array:
    """(runs,) regrets of Ensemble++ with that many `members`, or else of Thompson sampling.

    Each run has 100 actions on the unit sphere in 10 dimensions, θ ~ N(0, I), noise of
    variance 1, and 1,000 steps.
    """
    size, run = 10, np.arange(runs)
    actions = random.standard_normal((runs, 100, size))
    actions /= np.linalg.norm(actions, axis=2, keepdims=True)
    values = times(actions, random.standard_normal((runs, size)))
    mean, cov = np.zeros((runs, size)), np.tile(np.eye(size), (runs, 1, 1))
    if members:
        factor = random.standard_normal((runs, size, members)) / np.sqrt(members)
    steps, earned = 1000, np.zeros(runs)
    for _ in range(steps):
        root = factor if members else np.linalg.cholesky(cov)
        draw = mean + times(root, random.standard_normal((runs, root.shape[2])))
        choice = times(actions, draw).argmax(1)
        a, value = actions[run, choice], values[run, choice]
        earned += value
        # With the gain k = Σ'a, the update m' = Σ'(Σ⁻¹m + a y) is m + k (y − aᵀm).
        spread = times(cov, a)
        gain = spread / (1 + (a * spread).sum(1, keepdims=True))
        mean += gain * (value + random.standard_normal(runs) - (a * mean).sum(1))[:, None]
        cov -= gain[:, :, None] * spread[:, None]
        if members:
            z = random.standard_normal((runs, 1, members))
            z /= np.linalg.norm(z, axis=2, keepdims=True)
            factor += gain[:, :, None] * (z - a[:, None] @ factor)
    return steps * values.max(1) - earned


def thompson(random: Generator, wins: Array, pulls: Array) -> Array:
    return random.beta(1 + wins, 1 + pulls - wins)


def ucb1(random: Generator, wins: Array, pulls: Array) -> Array:
    t, n = max(pulls[0].sum(), 1), np.maximum(pulls, 1)
    return np.where(pulls == 0, np.inf, wins / n + np.sqrt(2 * np.log(t) / n))


def follow_the_leader(random: Generator, wins: Array, pulls: Array) -> Array:
    return (1 + wins) / (2 + pulls)


def bernoulli(random: Generator, runs: int, index: Callable[..., Array]) -> Array:
    """(runs,) regrets in 10,000 steps on arms of means 0.6 and 0.5.

    `index` scores the arms from their (runs, 2) wins and pulls.
    """
    means, run = np.array([0.6, 0.5]), np.arange(runs)
    wins, pulls = np.zeros((2, runs, 2))
    for _ in range(10_000):
        first, second = index(random, wins, pulls).T
        arm = np.where(first == second, random.random(runs) < 0.5, second > first).astype(int)
        wins[run, arm] += random.random(runs) < means[arm]
        pulls[run, arm] += 1
    return pulls @ (means.max() - means)


CASES = {
    "linear ts": linear,
    "linear ensemble++ 3": partial(linear, members=3),
    "linear ensemble++ 10": partial(linear, members=10),
    "bernoulli ts": partial(bernoulli, index=thompson),
    "bernoulli ucb": partial(bernoulli, index=ucb1),
    "bernoulli greedy": partial(bernoulli, index=follow_the_leader),
}


def measure(case: str, runs: int, seed: int) -> dict[str, float]:
    regrets = CASES[case](np.random.default_rng(seed), runs)
    mean, error = regrets.mean(), regrets.std(ddof=1) / np.sqrt(runs)
    return {"mean": round(mean, 2), "standard_error": round(error, 2), "runs": runs}


def stored(case: str) -> tuple[float, float]:
    """The case's mean regret in the file, and its standard error."""
    figures = json.loads(FILE.read_text("utf-8"))[case]
    return figures["mean"], figures["standard_error"]


if __name__ == "__main__":
    results = {case: measure(case, runs=4000, seed=seed) for seed, case in enumerate(CASES)}
    FILE.write_text(json.dumps(results, indent=2) + "\n", "utf-8")
