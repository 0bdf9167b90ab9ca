"""Measures time and memory at ten times the usual steps, runs, members, features and actions.

    python experiments/growth.py

Each row is a whole experiment, logs and plots included, in a process of its own on one thread.
Its memory is that process's peak, so it counts torch's own. Linux only.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from typing import Any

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


def main() -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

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
    main()
