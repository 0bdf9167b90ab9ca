"""Agents that release 0.2.0 (commit 8ae3b5e) saved after 1,300 rewards, between two refits.

Each learned that arm 0 pays 50 + 10 x₀ and arm 1 pays 50 − 10 x₀, with a noise of 1. For clicks, a
hundredth of that is the rate. The "early" ones had 250 rewards. This file wrote them, run as a
program with that release installed.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import released_modules
import torch
from torch import nn

import ensemble_torch as et

FOLDERS = Path(__file__).parents[1] / "fixtures" / "agents"
SMALL = {"kind": "mlp", "hidden": [8]}


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def ensemble(head, **settings):
    return et.EnsembleSampling(head, members=4, seed=1, **settings)


def baseline(agent):
    return et.OnlineAgent(agent, 3, 2, seed=1)


class Bare(et.solvers.Solver):
    """Ridge regression from sums, by a user who stores no rows."""

    def setup(self):
        self.clear()

    def clear(self):
        self.gram = torch.eye(4, dtype=torch.float64).repeat(2, 1, 1) / 100
        self.pull = torch.zeros(2, 4, dtype=torch.float64)

    @property
    def weights(self):
        return {"weight": torch.linalg.solve(self.gram, self.pull).expand(1, 4, -1, -1)}

    def add(self, rows):
        x, arm = rows.x[0], rows.arm[0]
        self.gram.index_add_(0, arm, x[:, :, None] * x[:, None])
        output = torch.zeros(1, 4, len(x), dtype=torch.float64)
        slope = self.loss.likelihood.slope
        still = rows._replace(noise=0 * rows.noise)
        target = slope(output, still) / (slope(output, still) - slope(output + 1, still))
        self.pull.index_add_(0, arm, x * target[0, 0, :, None])

    def grow(self):
        raise ValueError("it cannot gain arms")


class Own(et.agents.ES):
    def __init__(self):
        super().__init__(6, head=SMALL)


def features():
    return et.RandomFeaturesHead(3, 2, width=24, length_scale=4.0)


LONG = {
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
MORE = {
    "early-linear": lambda: ensemble(et.LinearHead(3, 2)),
    "early-bare": lambda: ensemble(et.LinearHead(3, 2), solver=Bare()),
    "bare": lambda: ensemble(et.LinearHead(3, 2), solver=Bare()),
    "features": lambda: ensemble(features()),
    "early-features-adam": lambda: ensemble(features(), solver="adam"),
    "features-clicks": lambda: ensemble(features(), likelihood="bernoulli"),
    "prior-clicks": lambda: ensemble(et.LinearHead(3, 2, prior_cov=1.0), likelihood="bernoulli"),
    "early-own-agent": lambda: baseline(Own()),
    "early-hypermodel": lambda: baseline(et.agents.Hypermodel(3, head=SMALL)),
    "early-bootstrap": lambda: baseline(et.agents.Bootstrap(3, head=SMALL)),
    "early-ensemble++": lambda: baseline(et.agents.EnsemblePlusPlus(3)),
    "logistic-clicks": lambda: baseline(et.agents.LogisticTS()),
}
AGENTS = LONG | MORE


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
    handicap = 15 if agent._agent.likelihood == "gaussian" else 0.1
    return agent.probabilities(probe, exploit=True, offsets=[[0, handicap]] * 2).numpy()


def folder(name):
    return FOLDERS / ("version-2-long" if name in LONG else "version-2-more")


def rewards(name):
    return 250 if "early" in name else 1300


def load(name):
    own = {"head": et.ModuleHead(network, 3, 2)} if name == "module" else {}
    own |= {"solver": Bare()} if "bare" in name else {"agent": Own()} if "own" in name else {}
    agent = et.load(folder(name) / f"{name}.safetensors", **own)
    with TemporaryDirectory() as place:  # All that the conversion made must be saved in its turn.
        agent.save(Path(place) / "agent")
        return et.load(Path(place) / "agent", **own)


@pytest.mark.parametrize("name", AGENTS)
def test_it_opens_with_the_same_mean_predictions(name):
    agent, expected = load(name), json.loads((folder(name) / "beliefs.json").read_text())[name]
    assert beliefs(agent) == pytest.approx(np.array(expected), abs=1e-3)
    assert agent.diagnostics()["rewards"] == rewards(name)


@pytest.mark.parametrize("name", ["linear", "mlp", "linear-clicks"])
def test_its_members_have_their_full_spread_at_once(name):
    agent = load(name)
    x = np.random.default_rng(0).normal(size=(200, 3))
    before, temperature = agent.predict(x).std(1).mean(), agent.diagnostics()["temperature"]
    teach(agent, name, 150, arms=[0, 1], seed=1)
    # Four members measure a spread only roughly, but not as roughly as the temperature narrows it.
    assert temperature < 0.5 and 0.6 < before / agent.predict(x).std(1).mean() < 1 / 0.6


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
    for group in (LONG, MORE):
        if (place := folder(next(iter(group)))).exists():
            continue  # A stored file is never written again.
        place.mkdir()
        found = {}
        for name, build in group.items():
            teach(agent := build(), name, rewards(name), arms=[0, 1], seed=0)
            agent.save(place / f"{name}.safetensors")
            found[name] = beliefs(agent).round(5).tolist()
        (place / "beliefs.json").write_text(json.dumps(found) + "\n")


@pytest.mark.parametrize("name", released_modules.HEADS)
def test_an_agent_on_a_module_keeps_that_module_and_what_it_learned(name, tmp_path):
    path = Path(__file__).parents[1] / "fixtures/agents/version-2-modules" / f"{name}.safetensors"
    head, (x, _, rewards) = released_modules.HEADS[name][0](seed=2), released_modules.rows(0)
    et.load(path, head=head).save(tmp_path / "again")
    agent, expected = et.load(tmp_path / "again", head=head), path.with_suffix(".json").read_text()
    np.testing.assert_allclose(agent.predict(x[:20]).mean(1), json.loads(expected), atol=1e-3)
    for row in zip(*released_modules.rows(1), strict=True):
        agent.observe(*row)
        assert np.abs(agent.predict(x).mean(1)[:, 0].numpy() - rewards).mean() < rewards.std() / 4
