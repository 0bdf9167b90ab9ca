"""What is given is used as given, and what is left out is found."""

import numpy as np
import pytest
import torch
from torch import nn

import ensemble_torch as et


def network():
    return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))


class Own(et.MLPHead):
    def embed(self, x):
        return super().embed(x / 100)


def trained(head, unit, rows=60):
    random = np.random.default_rng(0)
    x, arms = random.normal(size=(rows, 2)), random.integers(2, size=rows)
    agent = et.EnsembleSampling(head, 4, 0.5 * unit, seed=0, dtype="float64")
    anchors = agent.anchors
    agent.observe(x * unit, arms, unit * (7 + x[:, 0] + 0.5 * random.normal(size=rows)))
    assert torch.equal(agent.anchors, anchors)
    return agent, agent.predict(x[:5] * unit) / unit


@pytest.mark.parametrize("head", [et.MLPHead(2, 2), et.ModuleHead(network, 2, 2)])
def test_a_network_with_only_its_noise_given_learns_alike_in_any_units(head):
    (agent, predictions), (_, others) = trained(head, 1), trained(head, 1024)
    torch.testing.assert_close(predictions, others)
    assert "solver='adam'" in repr(agent) and agent.diagnostics()["temperature"] < 1


def test_its_perturbations_have_exactly_that_noise():
    drawn = trained(et.MLPHead(2, 2), 1000, rows=500)[0].perturbations
    assert abs(drawn.std() / 500 - 1) < 4 / (2 * drawn.numel()) ** 0.5


@pytest.mark.parametrize(
    "head",
    [
        et.MLPHead(2, 2, prior_cov=0.5),
        et.LinearHead(2, 2),
        et.ModuleHead(network, 2, 2, standardize=False),
        Own(2, 2),
    ],
)
def test_a_model_that_the_user_chose_keeps_the_users_units(head):
    (agent, predictions), (_, others) = trained(head, 1), trained(head, 1024)
    assert not torch.allclose(predictions, others, atol=0.1)
    assert agent.diagnostics()["temperature"] == 1
