"""Thompson sampling, LinUCB, ε-greedy and Ensemble++ against a posterior worked out in NumPy."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from reference_regrets import stored

from ensemble_torch import Streams, simulate
from ensemble_torch.agents import ES, EnsemblePlusPlus, EpsilonGreedy, Greedy, LinearTS, LinUCB
from ensemble_torch.environments import Linear

ACTIONS = np.array([[1.0, 0.0], [0.0, 1.0], [0.8, 0.8], [-1.0, 0.5]])
MEAN, COV, NOISE = np.array([0.5, -0.3]), np.array([[2.0, 0.6], [0.6, 1.0]]), 1.5
HISTORY = [(0, 1.0), (2, -0.5), (0, 2.0), (3, 0.7)]
RUNS = 20_000


def posterior(history):
    rows = ACTIONS[[action for action, _ in history]] / NOISE
    rewards = np.array([reward for _, reward in history]) / NOISE
    cov = np.linalg.inv(np.linalg.inv(COV) + rows.T @ rows)
    return cov @ (np.linalg.solve(COV, MEAN) + rows.T @ rewards), cov


def taught(agent, history=HISTORY, runs=RUNS):
    """The started agent after these (action, reward) pairs, and the actions that it is shown."""
    task = Linear(actions=ACTIONS, prior_mean=MEAN, prior_cov=COV, noise_std=NOISE).task
    agent.start(task, runs, Streams(0))
    x = torch.from_numpy(ACTIONS).expand(runs, -1, -1)
    for action, reward in history:
        agent.learn(x, torch.full((runs,), action), torch.full((runs,), reward, dtype=x.dtype))
    return agent, x


def has_moments(draws, mean, cov):
    """Whether the (runs, 2) draws' mean and covariance are within four standard errors."""
    centred = draws.numpy() - mean
    products = (centred[:, :, None] * centred[:, None] - cov).reshape(len(draws), -1)
    errors = np.hstack([centred, products])
    return (abs(errors.mean(0)) < 4 * errors.std(0) / math.sqrt(len(draws))).all()


@pytest.mark.parametrize("make", [LinearTS, lambda: EnsemblePlusPlus(3)], ids=["ts", "ensemble++"])
def test_draws_have_the_posteriors_moments_on_a_fixed_design(make):
    agent, x = taught(make())
    theta = agent.scores(x)[:, :2]  # The first two actions read θ off.
    assert has_moments(theta, *posterior(HISTORY))
    assert not has_moments(theta, posterior(HISTORY)[0], posterior(HISTORY[:-1])[1])


def test_greedy_and_linucb_scores():
    mean, cov = posterior(HISTORY)
    deviation = np.sqrt(np.diag(ACTIONS @ cov @ ACTIONS.T))
    for agent, alpha in [(Greedy(), 0), (LinUCB(), 1), (LinUCB(alpha=2.5), 2.5)]:
        agent, x = taught(agent, runs=1)
        assert agent.scores(x)[0].numpy() == approx(ACTIONS @ mean + alpha * deviation)


@pytest.mark.parametrize(
    ("settings", "chance"),
    [
        ({}, 0.05),
        ({"epsilon": 0.3}, 0.3),
        ({"anneal": 6}, 0.6),
        ({"epsilon": 0.5, "anneal": 1}, 0.1),
    ],
)
def test_epsilon_greedy_explores_at_its_rate(settings, chance):
    agent, x = taught(EpsilonGreedy(**settings), runs=1)
    expected = np.full(4, chance / 4)
    expected[(ACTIONS @ posterior(HISTORY)[0]).argmax()] += 1 - chance
    assert agent.law(x, Streams(1).open("test"))[0].numpy() == approx(expected)


@pytest.mark.parametrize(
    "agent",
    [LinearTS(), LinUCB(), EpsilonGreedy(anneal=6), EnsemblePlusPlus(2)],
    ids=lambda agent: type(agent).__name__,
)
def test_an_agent_acts_by_its_stated_law(agent):
    agent, x = taught(agent, runs=40)
    law = agent.law(x, Streams(1).open("test")).numpy()
    shares = np.mean([np.eye(4)[agent.act(x).numpy()] for _ in range(250)], 0)
    # A sampled law has the error of its own 2,000 draws.
    error = np.sqrt((law * (1 - law)).sum(0) * (1 / 250 + 1 / 2000))
    assert (abs((shares - law).sum(0)) <= 4 * error).all()


def test_ensemble_plus_plus_updates_its_factor_along_the_unit_sphere():
    def mean_and_factor(history):
        agent, x = taught(EnsemblePlusPlus(5), history, runs=3)
        weights = agent.outputs(x).numpy()[..., :2]
        return weights[:, 0], (weights[:, 1:] - weights[:, :1]).mT / math.sqrt(5)

    (_, before), (mean, after) = mean_and_factor(HISTORY[:-1]), mean_and_factor(HISTORY)
    assert mean == approx(np.tile(posterior(HISTORY)[0], (3, 1)))
    # Σ'⁻¹F' − Σ⁻¹F = a zᵀ / σ.
    solve, a = np.linalg.solve, ACTIONS[HISTORY[-1][0]]
    change = solve(posterior(HISTORY)[1], after) - solve(posterior(HISTORY[:-1])[1], before)
    z = NOISE * a @ change / (a @ a)
    assert change == approx(a[:, None] * z[:, None] / NOISE)
    assert np.linalg.norm(z, axis=1) == approx(1)


@pytest.mark.parametrize(
    ("agent", "regret", "error", "agrees"),
    [
        (LinearTS(), *stored("linear ts"), True),
        (EnsemblePlusPlus(3), *stored("linear ensemble++ 3"), True),
        (EnsemblePlusPlus(10), *stored("linear ensemble++ 10"), True),
        (
            ES(3),
            *stored("linear ensemble++ 3"),
            False,
        ),  # Picking one member instead of mixing them.
    ],
    ids=["ts", "ensemble++ 3", "ensemble++ 10", "planted fault"],
)
def test_regret_agrees_with_an_independent_program(agent, regret, error, agrees):
    result = simulate(Linear(features=10, actions=100), agent, 1000, 250)
    assert (abs(result.regret - regret) < 4 * math.hypot(result.regret_se, error)) == agrees


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LinUCB(alpha=-1), "alpha"),
        (lambda: EpsilonGreedy(epsilon=1.5), "epsilon"),
        (lambda: EpsilonGreedy(anneal=0), "anneal"),
        (lambda: EnsemblePlusPlus(0), "members"),
        (lambda: EnsemblePlusPlus(head="mlp"), "linear head"),
        (lambda: LinearTS(head="mlp"), "linear head"),
        (lambda: LinUCB(solver="adam"), "closed-form"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        taught(make(), [], runs=1)
