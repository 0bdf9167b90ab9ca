"""Agents that release 0.4.0 (commit 5bfea23) saved between two refits.

Each learned that its last arm pays 5 − x₀ and its others 5 + x₀, with a noise of 0.3. For clicks, a
tenth of that is the rate. This file wrote them, run as a program with that release installed.
"""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ensemble_torch as et

FOLDER = Path(__file__).parents[1] / "fixtures" / "agents" / "version-4-long"
SMALL = {"kind": "mlp", "hidden": [6]}


def network():
    return nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 2))


class Momentum(et.solvers.GradientSolver):
    def setup(self):
        super().setup()
        self.velocity = torch.zeros_like(self.flat)

    def step(self, rate):
        self.velocity.lerp_(self.gradient, 0.1)
        self.flat.sub_(self.velocity, alpha=rate)


def mlp(**settings):
    return et.MLPHead(2, 2, (6,), **settings)


AGENTS = {
    "linear": lambda: {"head": et.LinearHead(2, 2)},
    "linear-given": lambda: {"head": et.LinearHead(2, 2), "noise_std": 0.3},
    "linear-weighted": lambda: {"head": et.LinearHead(2, 2)},
    "linear-forgetting": lambda: {"head": et.LinearHead(2, 2), "forgetting": 0.002},
    "linear-freed": lambda: {"head": et.LinearHead(2, 26)},
    "linear-clicks": lambda: {"head": et.LinearHead(2, 2), "likelihood": "bernoulli"},
    "prior-clicks": lambda: {"head": et.LinearHead(2, 2, prior_cov=1), "likelihood": "bernoulli"},
    "linear-counts": lambda: {"head": et.LinearHead(2, 2), "likelihood": "poisson"},
    "mlp": lambda: {"head": mlp()},
    "mlp-weighted-clicks": lambda: {"head": mlp(), "likelihood": "bernoulli"},
    "mlp-thinned": lambda: {"head": mlp(), "solver": {"capacity": 200}},
    "mlp-adam": lambda: {"head": mlp(), "solver": "adam"},
    "mlp-given": lambda: {"head": mlp(), "noise_std": 0.3},
    "mlp-prior": lambda: {"head": mlp(prior_cov=1.0), "noise_std": 0.3},
    "mlp-given-last-layer": lambda: {"head": mlp(), "noise_std": 0.3, "solver": "last-layer"},
    "mlp-given-optimizer": lambda: {"head": mlp(), "noise_std": 0.3, "optimizer": "Adam"},
    "module": lambda: {"head": et.ModuleHead(network, 2, 2)},
    "module-given": lambda: {"head": et.ModuleHead(network, 2, 2), "noise_std": 0.3},
    "prior-network-given": lambda: {"head": et.PriorNetworkHead(2, 2, SMALL), "noise_std": 0.3},
    "own-solver": lambda: {"head": mlp(), "solver": Momentum(learning_rate=0.001)},
    "es-given": lambda: et.agents.ES(4, head=SMALL, noise_std=0.3),
    "ts": et.agents.LinearTS,
    "laplace-given": lambda: et.agents.Laplace(head=SMALL, noise_std=0.3),
    "hypermodel-given": lambda: et.agents.Hypermodel(3, head=SMALL, noise_std=0.3),
    "neural-linear-given": lambda: et.agents.NeuralLinear(head=SMALL, noise_std=0.3),
}


def teach(agent, name, rows, arms, seed):
    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=(rows, 2)), agent.arms - 1 - rng.choice(arms, rows)
    mean = 5 + x[:, 0] * np.where(arm == agent.arms - 1, -1, 1)
    paid = rng.poisson(mean) if "counts" in name else mean + 0.3 * rng.normal(size=rows)
    paid = rng.random(rows) < mean / 10 if "clicks" in name else paid
    weight = 1 + ("weighted" in name) * (np.arange(rows) % 3)
    for piece in np.arange(rows).reshape(-1, 50):
        agent.observe(x[piece], arm[piece], paid[piece], weight=weight[piece])


def beliefs(agent):
    """The last two arms' mean predictions at x₀ = 2 and −2 or, for a baseline, its best guesses."""
    probe = [[2.0, 0.0], [-2.0, 0.0]]
    if isinstance(agent, et.EnsembleSampling):
        return agent.predict(probe).mean(1)[:, -2:].numpy()
    return agent.probabilities(probe, exploit=True).numpy()


def load(name):
    given = AGENTS[name]()
    own = {"head": given["head"]} if "module" in name else {}
    own |= {"solver": given["solver"]} if "own" in name else {}
    et.load(FOLDER / f"{name}.safetensors", **own).save(file := io.BytesIO())
    return et.load(io.BytesIO(file.getvalue()), **own)


@pytest.mark.parametrize("name", AGENTS)
def test_it_opens_with_its_predictions_and_keeps_its_rows_through_later_refits(name):
    agent, before = load(name), np.array(json.loads((FOLDER / "beliefs.json").read_text())[name])
    np.testing.assert_allclose(beliefs(agent), before, atol=1e-4)
    # Only the last arm gets new rows, so what is known of the other comes from the old ones.
    teach(agent, name, 300, arms=[0], seed=1)
    assert agent.diagnostics()["rewards"] == 1600 and before[0, 0] > before[1, 0]
    assert beliefs(agent)[:, 0] == pytest.approx(before[:, 0], abs=0.3 * np.ptp(before[:, 0]))


if __name__ == "__main__":
    assert et.__version__ == "0.4.0" and not hasattr(et, "exploration")
    FOLDER.mkdir()  # A stored file is never written again.
    found = {}
    for name, build in AGENTS.items():
        if isinstance(given := build(), dict):
            agent = et.EnsembleSampling(members=4, seed=1, **given)
        else:
            agent = et.OnlineAgent(given, 2, 2, seed=1)
        teach(agent, name, 1300, arms=range(agent.arms), seed=0)
        agent.retire_arm(range(agent.arms - 2))
        agent.save(FOLDER / f"{name}.safetensors")
        found[name] = beliefs(agent).round(6).tolist()
    (FOLDER / "beliefs.json").write_text(json.dumps(found) + "\n")
