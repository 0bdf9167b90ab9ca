"""Regret beside time, for the default agent and for other libraries' bandits.

    python experiments/peers.py [--steps 3000] [--runs 5]

Each library plays one stream of decisions at a time, on one thread. A peer that is not installed
is left out.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import importlib.util
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from speed import largest_of_seven
from speed_baselines import perceptron

import ensemble_torch as et

Player = Callable[[np.ndarray, np.ndarray, int], Iterator[int]]
"""From contexts, each arm's rewards and a seed to the arms played. It sees only their rewards."""


def ours(xs: np.ndarray, rewards: np.ndarray, seed: int, **settings: int) -> Iterator[int]:
    agent = et.EnsembleSampling(et.MLPHead(xs.shape[1], rewards.shape[1]), seed=seed, **settings)
    for x, paid in zip(xs, rewards, strict=True):
        decision = agent.act(x)
        agent.update(decision, paid[decision.action])
        yield decision.action


def vowpal(xs: np.ndarray, rewards: np.ndarray, seed: int, options: str) -> Iterator[int]:
    from vowpalwabbit import Workspace

    model = Workspace(f"--cb_explore_adf --quiet -q sa --random_seed {seed} {options}")
    random, arms = np.random.default_rng(seed), rewards.shape[1]
    for x, paid in zip(xs, rewards, strict=True):
        shared = "shared |s " + " ".join(f"x{n}:{value:.6g}" for n, value in enumerate(x))
        lines = [shared, *(f"|a arm{arm}" for arm in range(arms))]
        chances = np.array(model.predict(lines))
        arm = int(random.choice(arms, p=chances / chances.sum()))
        lines[1 + arm] = f"0:{-paid[arm]}:{chances[arm]} {lines[1 + arm]}"
        model.learn(lines)
        yield arm


def calvera(xs: np.ndarray, rewards: np.ndarray, seed: int, batch: int = 32) -> Iterator[int]:
    """It learns through a Lightning trainer, which is too slow to start for every row."""
    import lightning
    from calvera.bandits import NeuralLinearBandit
    from calvera.utils import AllDataRetrievalStrategy, TensorDataBuffer

    for name in ("lightning.pytorch", "calvera"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.manual_seed(seed)
    arms = rewards.shape[1]
    network = torch.nn.Sequential(perceptron(arms * xs.shape[1], 64), torch.nn.ReLU())
    store = TensorDataBuffer(AllDataRetrievalStrategy())
    bandit = NeuralLinearBandit(network, store, 64, min_samples_required_for_training=128)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    for start in range(0, len(xs), batch):
        x, paid = (torch.tensor(a[start : start + batch]).float() for a in (xs, rewards))
        blocks = (torch.eye(arms)[:, :, None] * x[:, None, None]).flatten(2)
        rows, played = range(len(x)), bandit(blocks)[0].argmax(1)
        bandit.record_feedback(blocks[rows, played, None], paid[rows, played, None])
        with warnings.catch_warnings(action="ignore"):
            lightning.Trainer(max_epochs=1, enable_checkpointing=False, **quiet).fit(bandit)
        yield from played.tolist()


PLAYERS: dict[str, tuple[str, Player]] = {
    "The default MLP agent": ("ensemble_torch", ours),
    "The same with one network": ("ensemble_torch", partial(ours, networks=1)),
    "calvera's neural-linear": ("calvera", calvera),
    "Vowpal Wabbit, SquareCB": (
        "vowpalwabbit",
        partial(vowpal, options="--squarecb --gamma_scale 1000"),
    ),
    "Vowpal Wabbit, a bag of 5": ("vowpalwabbit", partial(vowpal, options="--bag 5")),
}


def problems(steps: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Contexts, expected rewards and rewards: exact classes, noisy lines and noisy folds."""
    order, random = np.s_[seed * steps : (seed + 1) * steps], np.random.default_rng([seed, 1])
    xs, classes = (part[order] for part in largest_of_seven((seed + 1) * steps))
    yield xs, classes, classes
    lines = xs @ random.normal(size=(9, 7)) / 3
    for means in (lines, np.abs(lines)):
        yield xs, means, means + random.normal(0, 0.5, means.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--runs", type=int, default=5)
    flags = parser.parse_args()
    print("| Agent | Classes | Noisy lines | Noisy folds | µs a step |\n|---|---:|---:|---:|---:|")
    for name, (library, player) in PLAYERS.items():
        if importlib.util.find_spec(library) is None:
            continue
        regrets, seconds = [], []
        for seed in range(flags.runs):
            for xs, means, rewards in problems(flags.steps, seed):
                start, arms = time.process_time(), [*player(xs, rewards, seed)]
                seconds.append(time.process_time() - start)
                regrets.append((means.max(1) - means[range(len(arms)), arms]).sum())
        columns = np.reshape(regrets, (flags.runs, -1)).T
        cells = [f"{r.mean():,.0f} ± {r.std(ddof=1) / len(r) ** 0.5:.0f}" for r in columns]
        step = 1e6 * np.median(seconds) / flags.steps
        print(f"| {name} | {' | '.join(cells)} | {step:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
