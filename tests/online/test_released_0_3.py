"""Agents that release 0.3.0 (commit 0763db1) saved, with parts that a new agent builds otherwise.

This file wrote them, run as a program with that release installed.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ensemble_torch as et

FOLDER = Path(__file__).parents[1] / "fixtures" / "agents" / "version-3-own"
X = np.random.default_rng(0).normal(size=(160, 2))


class TwoTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.out = nn.Linear(2, 4), nn.Linear(4, 1)

    def forward(self, first, second):
        return self.out(self.parts(torch.cat([first, second], 1)).tanh())


def bounded():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1), nn.Softplus())


def plateau(parameters):
    optimizer = torch.optim.Adam(parameters, 0.01)
    return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


def own(name):
    if name == "two-tensors":
        return {"head": et.ModuleHead(TwoTensors, arms=1, example=(torch.zeros(1), torch.zeros(1)))}
    if name == "plateau":
        return {"optimizer": plateau}
    return {"head": et.ModuleHead(bounded, 2, 1), "likelihood": nn.MSELoss(reduction="none")}


SOLVERS = {"two-tensors": None, "plateau": "adam", "bounded": None, "bounded-adam": "adam"}


def teach(agent):
    for rows in np.split(X, 16):
        agent.observe(rows, [0] * 10, np.abs(rows[:, 0]) + rows[:, 1])


@pytest.mark.parametrize("name", SOLVERS)
def test_it_opens_with_its_predictions_and_learns_on(name, tmp_path):
    et.load(FOLDER / f"{name}.safetensors", **own(name)).save(tmp_path / "again")
    agent = et.load(tmp_path / "again", **own(name))
    expected = np.array(json.loads((FOLDER / f"{name}.json").read_text()))
    np.testing.assert_allclose(agent.predict(X[:20]), expected, atol=1e-3)
    teach(agent)
    truth = np.abs(X[:20, :1]) + X[:20, 1:]
    errors = [
        np.square(p.mean(1) - truth).mean() for p in (agent.predict(X[:20]).numpy(), expected)
    ]
    assert errors[0] < 1.5 * errors[1]


if __name__ == "__main__":
    assert et.__version__ == "0.3.0" and not hasattr(et, "Model")
    FOLDER.mkdir()  # A stored file is never written again.
    for name, solver in SOLVERS.items():
        parts = {"head": et.MLPHead(2, 1, (4,))} | own(name)
        teach(agent := et.EnsembleSampling(members=2, solver=solver, seed=0, **parts))
        agent.save(FOLDER / f"{name}.safetensors")
        found = agent.predict(X[:20]).numpy().round(5).tolist()
        (FOLDER / f"{name}.json").write_text(json.dumps(found) + "\n")
