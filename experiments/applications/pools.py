"""Chooses batches of experiments from a pool: here, variants of a protein.

    python experiments/applications/pools.py [--gb1 gb1.csv.gz] [--runs 70]

The protocol is that of ALDE (Yang et al., 2025): one-hot inputs, 96 random variants, and then four
batches of 96. The file has the columns `variant` and `fitness`. Without it, the pool is synthetic.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import reporting

import ensemble_torch as et

CHOICES = {"ensemble": {"member": "each"}, "greedy": {"exploit": True}, "random": None}


def one_hot(letters: np.ndarray) -> np.ndarray:
    """(variants, sites × alphabet) from (variants, sites)."""
    return (letters[..., None] == np.unique(letters)).reshape(len(letters), -1)


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    table = pd.read_csv(path, usecols=["variant", "fitness"], keep_default_na=False)
    return one_hot(np.array([*map(list, table.variant)])), table.fitness.to_numpy(float)


def synthetic() -> tuple[np.ndarray, np.ndarray]:
    """Four sites of ten letters, with effects of letters and of pairs. Most variants are poor."""
    pool = one_hot(np.array([*itertools.product(range(10), repeat=4)]))
    random = np.random.default_rng(0)
    pairs = (pool @ random.normal(size=(40, 40)) * pool).sum(1) / 6
    return pool, np.exp(0.5 * (pool @ random.normal(size=40) + pairs))


def search(pool: np.ndarray, fitness: np.ndarray, name: str, size: int, seed: int) -> np.ndarray:
    """(5,): the best fitness found after each batch, over the best there is."""
    agent = et.EnsembleSampling(et.MLPHead(pool.shape[1]), seed=seed)
    random, free, best = np.random.default_rng(seed), np.ones(len(pool), bool), []
    for number in range(5):
        if number and CHOICES[name]:
            batch = agent.act(pool, mask=free, top_k=size, **CHOICES[name]).action.numpy()
        else:
            batch = random.choice(np.flatnonzero(free), size, replace=False)
        free[batch] = False  # A pending experiment would be masked in the same way.
        best.append(fitness[~free].max() / fitness.max())
        if number < 4 and CHOICES[name]:  # Each variant is a step with one candidate.
            agent.observe(pool[batch, None], np.zeros(size), fitness[batch])
    return np.array(best)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = reporting.make_parser(__doc__, "pools")
    parser.add_argument("--gb1", type=Path, help="a CSV file")
    parser.add_argument("--runs", type=reporting.count, default=10)
    parser.add_argument("--batch", type=reporting.count, help="its size: 96, or 16 with no file")
    flags = parser.parse_args(arguments)
    pool, fitness = read(flags.gb1) if flags.gb1 else synthetic()
    size, seeds = (
        flags.batch or (96 if flags.gb1 else 16),
        range(flags.seed, flags.seed + flags.runs),
    )

    figure, (axes,) = reporting.make_figure(
        "Variants measured", "Best fitness, over the best there is"
    )
    reporting.print_row("Choice", "Best fitness", "Runs at the best")
    for name in CHOICES:
        runs = np.array([search(pool, fitness, name, size, seed) for seed in seeds])
        reporting.show_runs(axes, flags.out / name, "best_fitness", size * np.arange(1, 6), runs)
        count = f"{(runs[:, -1] == 1).sum()} of {flags.runs}"
        reporting.print_row(name, reporting.mean_and_error(runs[:, -1], 3), count)
    reporting.save_figure(figure, flags.out)


if __name__ == "__main__":
    main()
