"""Without `noise_std`, the units of rewards and of input columns do not matter."""

import functools

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import ES
from ensemble_torch.environments import Environment, Round
from ensemble_torch.simulation import Result

COLUMNS = {"gains": [1e6, 1.0, 1e-6, 30.0], "shifts": [0.0, 1e7, 0.0, -2000.0]}
UNITS = {
    "times 1000": {"scale": 1000.0},
    "times 0.001": {"scale": 0.001},
    "offset": {"offset": -1e9},
    "columns": COLUMNS,
}
HEADS = {"linear": et.LinearHead(4, 3), "mlp": et.MLPHead(4, 3, (16,))}


class InUnits(Environment):
    """Arm i pays feature i and noise. Regret stays in these units, whatever the agent is shown."""

    task = et.Task(features=4, actions=3)
    noise_std = 0.3

    def __init__(self, scale=1.0, offset=0.0, gains=1.0, shifts=0.0):
        self.scale, self.offset = scale, offset
        self.gains, self.shifts = (torch.tensor(v, dtype=torch.float64) for v in (gains, shifts))

    def next_round(self):
        x = self.random.normal(self.runs, 4)
        return Round(x * self.gains + self.shifts, x[:, :3])

    def reward(self, action, mean):
        return self.offset + self.scale * super().reward(action, mean)


def regrets(head, units=None, noise_std=None):
    agent = ES(5, head=HEADS[head], noise_std=noise_std)
    return et.simulate(InUnits(**UNITS.get(units, {})), agent, 200, 24).regrets


plain_regrets = functools.cache(regrets)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("units", UNITS)
def test_other_units_do_not_raise_regret(head, units):
    plain = Result(plain_regrets(head))
    assert plain.regret < 0.4 * 200 * 0.846  # A uniform policy loses E max of three normals.
    assert Result(regrets(head, units)).regret < plain.regret + 4 * 2**0.5 * plain.regret_se


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("units", ["times 0.001", "offset", "columns"])
def test_they_do_raise_it_for_an_agent_that_rescales_nothing(head, units):
    plain = Result(plain_regrets(head))
    assert Result(regrets(head, units, 0.3)).regret > plain.regret + 4 * 2**0.5 * plain.regret_se


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("units", UNITS)
def test_every_members_predictions_follow_the_units(head, units):
    rng = np.random.default_rng(0)
    x, arms = rng.normal(size=(70, 4)), rng.integers(3, size=70)
    rewards = x[np.arange(70), arms] + 0.3 * rng.normal(size=70)

    def predictions(scale=1.0, offset=0.0, gains=1.0, shifts=0.0):
        agent, shown = et.EnsembleSampling(HEADS[head], 5, seed=0), x * gains + shifts
        agent.observe(shown, arms, offset + scale * rewards)
        return (agent.predict(shown[:6]) - offset) / scale

    torch.testing.assert_close(predictions(**UNITS[units]), predictions(), rtol=0, atol=0.02)
