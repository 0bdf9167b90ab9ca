"""Measures what grows with an experiment's size, or with the months that an agent serves.

    python experiments/growth.py [experiments] [serving]

In the first table, each row is a whole experiment, logs and plots included, in a process of its
own on one thread. Its memory is that process's peak, so it counts torch's own. Linux only.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from typing import Any

import numpy as np

import ensemble_torch as et

Sizes = dict[str, int]

USUAL = {
    "linear": {"steps": 1000, "runs": 1000, "members": 30, "features": 10, "actions": 100},
    "network": {"steps": 500, "runs": 10, "members": 10, "features": 100, "actions": 100},
}


def experiment(kind: str, sizes: Sizes) -> dict[str, Any]:
    return {
        "steps": sizes["steps"],
        "runs": sizes["runs"],
        "environment": {"kind": kind, "features": sizes["features"], "actions": sizes["actions"]},
        "agents": {"es": {"kind": "es", "members": sizes["members"]}},
    }


def measure(kind: str, sizes: Sizes) -> tuple[float, float]:
    """CPU microseconds for one step of one run, and peak megabytes."""
    with tempfile.TemporaryDirectory() as out, open(os.devnull, "w") as sink, redirect_stderr(sink):
        et.lab.run_experiment(experiment(kind, USUAL[kind]), f"{out}/imports", steps=2, runs=2)
        start = time.process_time()
        et.lab.run_experiment(experiment(kind, sizes), f"{out}/timed")
        seconds = time.process_time() - start
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1e6 * seconds / (sizes["steps"] * sizes["runs"]), kilobytes / 1e3


def cell(kind: str, sizes: Sizes) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        microseconds, megabytes = pool.submit(measure, kind, sizes).result()
    return f"{microseconds:,.1f} | {megabytes:,.0f}"


def row(label: str, cells: list[str]) -> None:
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def file_growth(head: et.heads.Head) -> float:
    """The factor by which the file grows as 300 arms, of 20 rows each, replace the oldest."""
    agent, rng, sizes = et.EnsembleSampling(head, seed=0), np.random.default_rng(0), []
    for arm in range(310):
        if arm >= 10:
            agent.add_arm()
            agent.retire_arm(arm - 10)
        agent.observe(rng.normal(size=(20, 9)), [arm] * 20, rng.normal(size=20))
        if arm in (9, 309):
            agent.save(file := io.BytesIO())
            sizes.append(file.tell())
    return sizes[1] / sizes[0]


def rate_error(head: et.heads.Head, seed: int) -> float:
    """The largest relative gap between an arm's rate and its counts, after a million rows."""
    agent, rng = (
        et.EnsembleSampling(head, seed=0, likelihood="bernoulli"),
        np.random.default_rng(seed),
    )
    x, arms = rng.normal(size=(10**6, 9)), rng.integers(3, size=10**6)
    clicks = rng.random(10**6) < np.array([0.0008, 0.001, 0.0015])[arms]
    for rows in np.arange(10**6).reshape(-1, 10_000):
        agent.observe(x[rows], arms[rows], clicks[rows])
    rates = agent.predict(x[:20_000]).mean((0, 1)).numpy()
    return float(abs(rates * np.bincount(arms) / np.bincount(arms, clicks) - 1).max())


def serving() -> None:
    heads = et.LinearHead, et.MLPHead
    row("", ["Linear head", "MLP head"])
    row("---", ["---:"] * 2)
    row("The file, after 300 arms were retired", [f"{file_growth(h(9, 10)):.1f}×" for h in heads])
    errors = (max(rate_error(head(9, 3), seed) for seed in range(3)) for head in heads)
    row("Click rates near 0.1%, against the counts", [f"{error:.1%}" for error in errors])


def experiments() -> None:
    row("", [f'`"{kind}"`, µs | MB' for kind in USUAL])
    row("---", ["---: | ---:"] * len(USUAL))
    row("Usual", [cell(kind, usual) for kind, usual in USUAL.items()])
    for name in USUAL["linear"]:
        row(
            f"10 × {name}",
            [cell(k, usual | {name: 10 * usual[name]}) for k, usual in USUAL.items()],
        )
    many = {"actions": 100_000, "runs": 2, "steps": 200}
    row("100,000 actions", [cell(kind, usual | many) for kind, usual in USUAL.items()])


if __name__ == "__main__":
    for table in (experiments, serving):
        if table.__name__ in sys.argv[1:] or not sys.argv[1:]:
            table()
