"""Noisy rows, standouts and heavy counts must not leave an interval narrow and wrong."""

import numpy as np
import pytest
import torch
from peek import plant

import ensemble_torch as et
from ensemble_torch.model.solvers import closed_form
from ensemble_torch.model.solvers.expansion import Expansion
from ensemble_torch.model.tuning import priors
from ensemble_torch.model.tuning.sandwich import Sandwich


def spread_over_whites(solver=None, members=1000, days=8):
    """The members' deviation far out, where the noise is large, over White's standard error."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2048, 1))
    y = 100 * (x[:, 0] + x[:, 0] ** 2 * rng.normal(size=2048))
    agent = et.EnsembleSampling(et.LinearHead(1, 1), members, solver=solver, seed=0)
    for day in np.arange(2048).reshape(days, -1):
        agent.observe(x[day], 0 * day, y[day])
    phi, query = np.c_[x, np.ones(2048)], np.array([3.0, 1.0])
    influence = query @ np.linalg.pinv(phi)
    errors = y - phi @ np.linalg.lstsq(phi, y)[0]
    return float(agent.predict([3.0]).std() / np.linalg.norm(influence * errors))


@pytest.mark.parametrize("solver", ["closed-form", "last-layer"])
def test_the_members_follow_whites_covariance(solver, monkeypatch):
    monkeypatch.setattr(closed_form, "_FEWEST_KEPT", 50)  # So most rows have been folded.
    margin = 1 - (1 - 0.5 / 5) ** 0.5  # What is put down to chance, of five times the mean noise.
    assert -margin - 4 / 2000**0.5 < spread_over_whites(solver) - 1 < 4 / 2000**0.5
    plant(monkeypatch, Sandwich, "widened", "- chance", "* 0")
    assert spread_over_whites(solver) < 0.6


def test_gradient_steps_widen_for_noisy_rows_too():
    """Large errors count twice there, since they are in σ as well."""
    assert 1 - 4 / 200**0.5 < spread_over_whites("adam", 100) < 2


def test_equal_noise_leaves_the_posteriors_spread():
    rng = np.random.default_rng(0)
    x, arms = rng.normal(size=(2000, 3)), np.arange(2000) % 2
    agent = et.EnsembleSampling(et.LinearHead(3, 2), 1000, seed=0)
    spreads = agent.fit(x, arms, 3 * arms + rng.normal(size=2000)).predict([0, 0, 0]).std(0)
    assert (abs(spreads * 1000**0.5 - 1) < 4 * (2 / 2000) ** 0.5).all()


class NoisiestIsBest(et.environments.Environment):
    task = et.Task(features=3, actions=3, candidates=True)

    def next_round(self):
        means = torch.tensor([1.0, 1.5, 0.5], dtype=torch.float64).repeat(self.runs, 1)
        return et.environments.Round(torch.eye(3).double().repeat(self.runs, 1, 1), means)

    def reward(self, action, mean):
        return mean + torch.tensor([0.5, 3, 0.5])[action] * self.random.normal(self.runs)


def test_the_noisiest_candidate_is_seldom_given_up(monkeypatch):
    def share():
        return (
            (et.simulate(NoisiestIsBest(), et.agents.ES(), 1000, 200).regrets > 480).double().mean()
        )

    error = (0.25 / 200) ** 0.5
    assert share() < 0.05 + 4 * error
    plant(monkeypatch, Sandwich, "widened", "- chance", "* 0")
    assert share() > 0.05 + 4 * error


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("form", ["arms", "candidates"])
def test_one_winner_among_many_keeps_its_counted_rate(form, likelihood, monkeypatch):
    clicks = np.random.default_rng(0).binomial(1000, 0.02, 100)
    clicks[7], item = 100, np.tile(np.arange(100), 2)

    def shortfall():
        """In standard errors of the winner's own count."""
        head = et.LinearHead(0, 100) if form == "arms" else et.LinearHead(100)
        agent = et.EnsembleSampling(head, seed=0, likelihood=likelihood)
        rows = (None, item) if form == "arms" else (np.eye(100)[item], None)
        agent.fit(*rows, np.arange(200) < 100, weight=np.r_[clicks, 1000 - clicks])
        found = agent.predict(None if form == "arms" else np.eye(100)).mean(0)[7]
        return (0.1 - found) / (0.09 / 1000) ** 0.5

    assert abs(shortfall()) < 0.5
    plant(monkeypatch, priors, "_standouts", "return chance", "return 0")
    assert shortfall() > 1


def test_one_lucky_reward_makes_no_standout():
    agent, arms = (
        et.EnsembleSampling(et.LinearHead(0, 50), seed=0),
        np.r_[0, 1 + np.arange(4900) % 49],
    )
    agent.fit(None, arms, np.r_[1, np.random.default_rng(0).random(4900) < 0.02])
    assert agent.predict().mean(0)[0] < 0.3


def far_counts_error(likelihood, prior):
    """How far the log-odds or log rates of very heavy rows lie from their own, at most."""
    rates = np.array([1e-4, 0.3, 0.9]) * (1e4 if likelihood == "poisson" else 1)
    agent = et.EnsembleSampling(et.LinearHead(0, 3, prior_cov=prior), seed=0, likelihood=likelihood)
    found = agent.fit(None, [0, 1, 2], rates, weight=1e9).predict().mean(0).numpy()
    return np.abs(np.log(found / rates)).max()


@pytest.mark.parametrize("prior", [None, 25.0])
@pytest.mark.parametrize("likelihood", ["bernoulli", "poisson"])
def test_newtons_steps_reach_rates_that_lie_far_apart(likelihood, prior):
    assert far_counts_error(likelihood, prior) < 4 * (1e-4 * 1e9) ** -0.5


def test_a_fixed_number_of_steps_would_not(monkeypatch):
    plant(monkeypatch, Expansion, "note", "self.error +", "0 *")
    assert far_counts_error("bernoulli", 25.0) > 0.1
