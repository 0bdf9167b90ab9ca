"""Recommendation with an ensemble of low-rank models (after Lu, Wen and Kveton, 2018).

    python experiments/applications/factorization.py [--jester jester.csv.gz] [--runs 20]
    python experiments/applications/factorization.py --time 1000 100000

At each step a random user arrives, is shown one item, and rates it with noise. The Jester ratings
are those of Goldberg, Roeder, Gupta and Perkins, "Eigentaste" (2001).

The ratings have a variance of 1, and the noise has a deviation of 0.5. The greedy agents are one
unperturbed member. Unlike the paper's agent, ours does not choose the user.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import reporting
import torch
from low_rank import AlternatingLeastSquares, LowRank
from torch import Tensor

import ensemble_torch as et

ITEMS = 40
NOISE_STD = 0.5

# Each agent has the best of the settings that were tried on seed 100.
SETTINGS: dict[str, dict[str, dict]] = {
    "synthetic": {
        "ensemble": {},
        "greedy": {"members": 1, "std": 4.0},
        "epsilon-greedy": {"members": 1, "std": 2.0, "epsilon": 0.05},
    },
    "jester": {
        "ensemble": {"std": 0.3, "scale": 0.5},
        "greedy": {"members": 1, "scale": 0.3},
        "epsilon-greedy": {"members": 1, "scale": 0.3, "epsilon": 0.02},
        "ensemble-untuned": {},
    },
}


class Visits(et.environments.Environment):
    """Users return at random. `ratings` are the expected ones, as (runs, users, items)."""

    noise_std = NOISE_STD

    def __init__(self, ratings: Tensor) -> None:
        self.ratings = ratings
        # What the counter for each item assumes: to it, the users' differences are noise too.
        family = {"kind": "gaussian", "noise_std": (1 + NOISE_STD**2) ** 0.5}
        self.task = et.Task(features=1, actions=ratings.shape[2], conjugate=family)

    def next_round(self) -> et.environments.Round:
        user = self.random.integers(self.ratings.shape[1], self.runs)
        return et.environments.Round(user[:, None].double(), self.ratings[range(self.runs), user])


def synthetic(runs: int, users: int, items: int, seed: int, rank: int = 4) -> Tensor:
    """(runs, users, items): a matrix of this rank for each run, with entries of variance 1."""
    random = np.random.default_rng(seed)
    tastes = random.normal(size=(runs, users, rank))
    tastes[..., 0] += 1  # Some items are more popular than others.
    return torch.tensor(tastes @ random.normal(size=(runs, rank, items)) / (rank + 1) ** 0.5)


def jester(path: Path, runs: int, users: int, seed: int) -> Tensor:
    """(runs, users, items): standardised rows of a full table of ratings, drawn for each run."""
    # pandas writes its index as a column with no name, which would pass for a joke.
    table = pd.read_csv(path, usecols=lambda name: not name.startswith("Unnamed")).to_numpy(float)
    if len(table) < users or not np.isfinite(table).all():
        raise ValueError(f"{path} must have at least {users} rows, and no missing rating")
    random = np.random.default_rng(seed)
    rows = np.stack([random.choice(table, users, replace=False) for _ in range(runs)])
    return torch.tensor((rows - table.mean()) / table.std())


def recommender(
    users: int,
    items: int,
    members: int = 10,
    std: float = 0.5,
    scale: float = 1,
    epsilon: float = 0,
) -> et.EnsembleSampling:
    """`std` is the factors' prior deviation, and `scale` multiplies the members' randomness."""
    return et.EnsembleSampling(
        LowRank(users, items, std=std),
        members,
        NOISE_STD,
        AlternatingLeastSquares(),
        seed=0,  # A simulation uses its own seed instead.
        # A lone member keeps its random anchors, without which most factors would stay at zero.
        prior_scale=scale,
        perturbation_scale=scale if members > 1 else 0,
        exploration_floor=epsilon,
    )


def time_updates(users: int, steps: int) -> np.ndarray:
    """(steps, 2): the microseconds that each `act` and each `update` took."""
    agent, random = recommender(users, ITEMS), np.random.default_rng(0)
    clock = []
    for user, rating in zip(
        random.integers(users, size=steps), random.normal(size=steps), strict=True
    ):
        start = time.perf_counter()
        decision = agent.act([user])
        middle = time.perf_counter()
        agent.update(decision, rating)
        clock.append([start, middle, time.perf_counter()])
    return 1e6 * np.diff(clock)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = reporting.make_parser(__doc__, "factorization")
    parser.add_argument("--jester", type=Path, help="a CSV of ratings, with a row for each user")
    parser.add_argument("--users", type=reporting.count, default=200)
    parser.add_argument("--steps", type=reporting.count, default=10_000)
    parser.add_argument("--runs", type=reporting.count, default=8)
    parser.add_argument(
        "--time", type=reporting.count, nargs="+", metavar="USERS", help="only time"
    )
    flags = parser.parse_args(arguments)
    if flags.time:
        reporting.print_row("Users", "act (µs)", "update (µs)")
        for users in flags.time:
            times = time_updates(users, flags.steps)
            reporting.print_row(f"{users:,}", *map(reporting.mean_and_error, times.T))
        return

    problems = {"synthetic": synthetic(flags.runs, flags.users, ITEMS, flags.seed)}
    if flags.jester:
        try:
            problems["jester"] = jester(flags.jester, flags.runs, flags.users, flags.seed)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    figure, panels = reporting.make_figure("Step", "Cumulative regret", len(problems))
    colors: dict[str, str] = {}
    reporting.print_row("Agent", "Ratings", "Regret", "Less the ensemble's")
    for axes, (problem, ratings) in zip(panels, problems.items(), strict=True):
        agents = {n: recommender(*ratings.shape[1:], **s) for n, s in SETTINGS[problem].items()}
        regrets = {}
        for name, agent in (agents | {"item-counter": et.agents.ConjugateTS()}).items():
            result = et.simulate(Visits(ratings), agent, flags.steps, flags.runs, flags.seed)
            regrets[name], curve = result.regrets, result.curve
            # All the agents meet the same users and noise, so the differences are paired.
            columns = regrets[name], regrets[name] - regrets["ensemble"]
            reporting.print_row(name, problem, *map(reporting.mean_and_error, columns))
            reporting.write_chart(flags.out / problem / name, "regret", curve.regret, curve.step)
            color = colors.setdefault(name, f"C{len(colors)}")
            axes.plot(curve.step, curve.regret, color=color, label=name)
        axes.set_title(problem)
    reporting.save_figure(figure, flags.out)


if __name__ == "__main__":
    main()
