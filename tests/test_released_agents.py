"""Agents that release 0.2.0 (commit 8ae3b5e) saved after 1,300 rewards, between two refits.

Each learned that arm 0 pays 50 + 10 x₀ and arm 1 pays 50 − 10 x₀, with a noise of 1. For clicks, a
hundredth of that is the rate. This file wrote them, run as a program with that release installed.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import ensemble_torch as et

FOLDER = Path(__file__).parent / "fixtures" / "agents" / "version-2-long"
SMALL = {"kind": "mlp", "hidden": [8]}


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def ensemble(head, **settings):
    return et.EnsembleSampling(head, members=4, seed=1, **settings)


def baseline(agent):
    return et.OnlineAgent(agent, 3, 2, seed=1)


AGENTS = {
    "linear": lambda: ensemble(et.LinearHead(3, 2)),
    "linear-forgetting": lambda: ensemble(et.LinearHead(3, 2), forgetting=0.001),
    "linear-clicks": lambda: ensemble(et.LinearHead(3, 2), likelihood="bernoulli"),
    "mlp": lambda: ensemble(et.MLPHead(3, 2, (8,))),
    "mlp-adam": lambda: ensemble(et.MLPHead(3, 2, (8,)), solver="adam"),
    "mlp-clicks": lambda: ensemble(et.MLPHead(3, 2, (8,)), likelihood="bernoulli"),
    "mlp-forgetting": lambda: ensemble(et.MLPHead(3, 2, (8,)), forgetting=0.001),
    "mlp-past-capacity": lambda: ensemble(et.MLPHead(3, 2, (8,)), solver={"capacity": 500}),
    "mlp-projected": lambda: ensemble(et.MLPHead(34, 2, (8,)), solver={"capacity": 500}),
    "module": lambda: ensemble(et.ModuleHead(network, 3, 2)),
    "ts": lambda: baseline(et.agents.LinearTS()),
    "linucb": lambda: baseline(et.agents.LinUCB()),
    "phe": lambda: baseline(et.agents.PHE()),
    "neural-linear": lambda: baseline(et.agents.NeuralLinear(head=SMALL)),
}


def teach(agent, name, rows, arms, seed):
    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=(rows, agent.features)), rng.choice(arms, rows)
    mean = 50 + 10 * x[:, 0] * (1 - 2 * arm)
    paid = rng.random(rows) < mean / 100 if "clicks" in name else mean + rng.normal(size=rows)
    for piece in np.arange(rows).reshape(-1, 50):
        agent.observe(x[piece], arm[piece], paid[piece])


def beliefs(agent):
    """(2, arms) at x₀ = 1 and −1: the mean predictions or, for a baseline, its best guesses."""
    probe = np.outer([1.0, -1.0], np.eye(agent.features)[0])
    if isinstance(agent, et.EnsembleSampling):
        return agent.predict(probe).mean(1).numpy()
    # With this handicap, arm 0 wins only if its own slope is known.
    return agent.probabilities(probe, exploit=True, offsets=[[0, 15]] * 2).numpy()


def load(name):
    head = et.ModuleHead(network, 3, 2) if name == "module" else None
    return et.load(FOLDER / f"{name}.safetensors", head=head)


@pytest.mark.parametrize("name", AGENTS)
def test_it_opens_with_the_same_mean_predictions(name):
    agent, expected = load(name), json.loads((FOLDER / "beliefs.json").read_text())[name]
    assert beliefs(agent) == pytest.approx(np.array(expected), abs=1e-3)
    assert agent.diagnostics()["rewards"] == 1300


@pytest.mark.parametrize("name", AGENTS)
def test_it_keeps_its_rows_through_later_refits(name):
    """Only arm 1 gets new rows, so what is known of arm 0 afterwards comes from the old ones."""
    agent = load(name)
    before = beliefs(agent)[:, 0]
    teach(agent, name, 400, arms=[1], seed=1)
    # An arm that had lost its rows would no longer tell the two probes apart.
    assert beliefs(agent)[:, 0] == pytest.approx(before, abs=0.25 * np.ptp(before))
    assert before[0] > before[1]


if __name__ == "__main__":
    assert et.__version__ == "0.2.0" and not hasattr(et, "nn")
    FOLDER.mkdir()  # It fails if they exist: a stored file is never written again.
    found = {}
    for name, build in AGENTS.items():
        teach(agent := build(), name, 1300, arms=[0, 1], seed=0)
        agent.save(FOLDER / f"{name}.safetensors")
        found[name] = beliefs(agent).round(5).tolist()
    (FOLDER / "beliefs.json").write_text(json.dumps(found) + "\n")
