"""The problems that papers compare on, against their formulas."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import stats

import ensemble_torch as et
from ensemble_torch import agents
from ensemble_torch.environments import H1, H2, H3, Linear, Logistic, RewardTable
from ensemble_torch.environments.kinds import KINDS

CONTEXTS = np.random.default_rng(0).normal(size=(50, 2))


def started(environment, runs=1):
    environment.start(runs, et.Streams(0))
    return environment


@pytest.mark.parametrize(
    ("kind", "weights", "expected"),
    [
        ("h1", [[0.5], [-0.25]], [10 * 0.25**2, 10 * 0.1**2]),
        ("h2", [[1.0, 3.0], [2.0, -1.0]], [1.0**2 + 1.6**2, 0.8**2 + 0.4**2]),
        ("h3", [[0.5], [-0.25]], [math.cos(0.75), math.cos(-0.3)]),
    ],
)
def test_the_unit_balls_functions_on_hand_worked_values(kind, weights, expected):
    environment = started(KINDS[kind](features=2, actions=2))
    environment.weights = torch.tensor([weights], dtype=torch.float64)
    environment._points = lambda count: torch.tensor([[[0.6, 0.2], [0, 0.4]]], dtype=torch.float64)
    assert environment.next_round().means[0].tolist() == approx(expected)


def test_points_fill_the_ball_evenly():
    environment = started(H1(), runs=3000)
    for points in environment.next_round().x[:, 0], environment.weights[..., 0]:
        radius = points.norm(dim=1).numpy()
        assert stats.kstest(radius**20, "uniform").pvalue > 1e-4
        assert stats.kstest(radius**15, "uniform").pvalue < 1e-4


def test_a_click_has_the_logistic_chance():
    environment = started(Logistic(actions=[[1, 0], [-1, 2]], theta=[math.log(3), 0]), runs=4000)
    means = environment.next_round().means
    assert means[0].tolist() == approx([0.75, 0.25])
    clicks = environment.reward(torch.zeros(4000).long(), means[:, 0])
    assert set(clicks.tolist()) == {0, 1}
    error = math.sqrt(0.75 * 0.25 / 4000)
    assert abs(clicks.mean() - 0.75) < 4 * error < abs(clicks.mean() - stats.norm.cdf(math.log(3)))


@pytest.mark.parametrize("agent", [agents.ES(likelihood="bernoulli"), agents.LogisticTS()])
def test_agents_for_clicks_get_the_logistic_bandits_prior(agent):
    environment = Logistic(2, prior_mean=[1, -2], prior_cov=[4, 9])
    model = et.Simulation(environment, agent, 1, et.Streams(0)).agent.model
    prior = model.loss.priors["weight"]
    assert prior.mean.tolist() == [[1, -2]] and prior.std.tolist() == [2, 3]
    assert model.loss.likelihood.gain == 1 and model.user_units


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Logistic, {}),
        (Logistic, {"likelihood": "bernoulli", "noise_std": "auto"}),
        (Linear, {"likelihood": "bernoulli"}),
    ],
)
def test_a_prior_in_other_units_is_left_out(kind, settings):
    simulation = et.Simulation(kind(2, prior_mean=5), agents.ES(**settings), 1, et.Streams(0))
    assert not simulation.agent.model.loss.priors["weight"].mean.any()


def test_a_reward_table_pays_each_rows_own_rewards_once_in_a_pass():
    rows = np.arange(6.0)[:, None]
    environment = started(RewardTable(rows, rows * [10, -1]), runs=2)
    rounds = [environment.next_round() for _ in range(12)]
    x = torch.stack([one.x for one in rounds])
    assert torch.equal(torch.stack([one.means for one in rounds]), x * torch.tensor([10, -1]))
    passes = x.view(2, 6, 2).mT.flatten(0, 1)
    assert passes.sort(1).values.tolist() == [list(range(6))] * 4
    assert len(passes.unique(dim=0)) == 4
    mean = rounds[0].means[:, 0]
    assert torch.equal(environment.reward(torch.zeros(2).long(), mean), mean)


@pytest.mark.parametrize("rewards", [[1, 2], [[1, 2]], [[], []], [[1, math.nan], [1, 2]]])
def test_a_reward_table_refuses_rewards_that_do_not_fit(rewards):
    with pytest.raises(ValueError, match="rewards"):
        RewardTable([[0], [1]], rewards)


@pytest.mark.parametrize(
    "environment", [H1(2, 4, 0.1), H2(2, 4, 0.1), H3(2, 4, 0.1), RewardTable(CONTEXTS, CONTEXTS)]
)
def test_the_problems_can_be_learned(environment):
    agent = agents.ES(head={"kind": "random-features", "width": 16})
    learned, uniform = (et.simulate(environment, a, 80, 40) for a in (agent, agents.Uniform()))
    gain = uniform.regrets - learned.regrets
    assert gain.mean() > 4 * gain.std() / math.sqrt(len(gain))
