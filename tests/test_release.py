"""Programs written for release 0.1.0 still run, and with `noise_std` make the same choices.

The fixtures are the `python` blocks of that release's manual, and what `trajectories` gave there.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import ensemble_torch as et

RELEASE = Path(__file__).parent / "fixtures" / "release-0.1.0"
TINY = {"kind": "mlp", "hidden": [5]}


def online(head, **options):
    agent, rng = et.EnsembleSampling(head, 4, 0.5, seed=3, **options), np.random.default_rng(0)
    for _ in range(40):
        x = rng.normal(size=3) if head.arms else rng.normal(size=(4, 3))[[0, 1, 2, 3, 0]]
        decision = agent.act(x)
        agent.update(decision, decision.x[0] * decision.action + rng.normal())
        yield decision.action + decision.probability / 2


def simulated(name, **options):
    environment = et.environments.Linear(features=3, actions=6)
    return et.simulate(environment, getattr(et.agents, name)(**options), 40, 3, seed=1).regrets


PLAYS = {
    "candidates": lambda: online(et.LinearHead(3)),
    "floor": lambda: online(et.LinearHead(3, 3), exploration_floor=0.3),
    "forgetting": lambda: online(et.LinearHead(3, 3), forgetting=0.1),
    "mlp": lambda: online(et.MLPHead(3, 3, [5]), solver={"batch_size": 8, "capacity": 20}),
    "random features": lambda: online(et.RandomFeaturesHead(3, 3, width=8)),
}
for name in ["ES", "LinearTS", "LinUCB", "Greedy", "EpsilonGreedy", "EnsemblePlusPlus"]:
    PLAYS[name] = lambda name=name: simulated(name)
for name in ["NeuralLinear", "Laplace", "Langevin", "Bootstrap", "Hypermodel"]:
    PLAYS[name] = lambda name=name: simulated(name, head=TINY, dtype="float64")


def trajectories():
    return {name: [round(float(value), 6) for value in play()] for name, play in PLAYS.items()}


@pytest.mark.parametrize("name", PLAYS)
def test_a_seed_gives_the_released_trajectory(name):
    expected = json.loads((RELEASE / "trajectories.json").read_text())[name]
    assert [float(value) for value in PLAYS[name]()] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("page", sorted(RELEASE.glob("*.txt")), ids=lambda page: page.stem)
def test_the_released_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(page.read_text("utf-8"), page, "exec"), {"__name__": "__main__"})
