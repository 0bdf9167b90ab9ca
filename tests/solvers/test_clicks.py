"""The Bernoulli likelihood when about one decision in a hundred is clicked."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import ES
from ensemble_torch.data import Rows
from ensemble_torch.environments import Bernoulli
from ensemble_torch.model import likelihoods
from ensemble_torch.model.draws import Draws


@pytest.mark.parametrize("head", ["linear", {"kind": "mlp", "hidden": [16]}], ids=["linear", "mlp"])
def test_the_better_arm_is_found(head):
    rates, steps = np.array([0.002, 0.026, 0.002]), 1200
    result = et.simulate(Bernoulli(rates), ES(8, head=head, likelihood="bernoulli"), steps, 20)
    assert result.regret + 4 * result.regret_se < steps * (rates.max() - rates.mean())


def posterior_z_scores(members):
    """The members' log-odds against those of each arm's Beta posterior, in standard errors.

    The log-odds of Beta(a, b) have mean log((a − ½) / (b − ½)) and variance 1/(a − ½) + 1/(b − ½).
    """
    row = np.arange(4000)
    arms = row % 2
    clicks = np.where(arms, row // 2 % 80 == 0, row // 2 % 125 == 60)
    options = {"solver": "newton", "likelihood": "bernoulli"}
    agent = et.EnsembleSampling(et.LinearHead(1, 2), members, seed=0, **options)
    found = agent.fit(np.ones((4000, 1)), arms, clicks).predict([1]).logit().numpy()
    a, b = (np.bincount(arms, outcome) - 0.5 for outcome in (clicks, ~clicks))
    unit = (found - np.log(a / b)) / np.sqrt(1 / a + 1 / b)
    return np.abs([unit.mean(0) * members**0.5, (unit.std(0) - 1) * (2 * members) ** 0.5]).max()


def test_members_are_draws_from_the_beta_posterior():
    assert posterior_z_scores(80) < 4


def test_the_posterior_check_rejects_unperturbed_clicks(monkeypatch):
    monkeypatch.setattr(likelihoods.Weighted, "_weight", lambda self, rows: 1.0)
    assert posterior_z_scores(20) > 4


@pytest.mark.parametrize("scale", [1.0, 0.5, 2.0])
@pytest.mark.parametrize("kept", [1.0, 0.5, 0.05])
def test_a_partly_forgotten_click_counts_as_that_share_of_one(kept, scale):
    """Weights of mean u and variance u are those of u rows under the Bayesian bootstrap."""
    members = 40_000
    model = et.Model(
        et.LinearHead(1),
        1,
        et.Streams(0),
        members,
        likelihood="bernoulli",
        draws=Draws(perturbation_scale=scale),
    )
    one, output = torch.ones(1, 1), torch.zeros(1, members, 1)
    rows = Rows(one[None], one.long() - 1, one, model.loss.randomness.noise(1), kept * one)
    weights = model.loss.likelihood.loss(output, rows).flatten() / (2 * np.log(2))
    errors = torch.stack([weights - kept, (weights - kept) ** 2 - scale**2 * kept])
    assert (errors.mean(1).abs() < 4 * errors.std(1) / members**0.5).all()


@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
def test_an_arm_that_is_never_clicked_keeps_a_small_positive_rate(head):
    agent = et.EnsembleSampling(head(4, 3), 5, seed=0, likelihood="bernoulli")
    x = np.random.default_rng(0).normal(size=(300, 4))
    agent.observe(x, np.arange(300) % 3, np.zeros(300))
    rates = agent.predict(x)
    assert rates.min() > 0 and rates.median() < 0.02 and rates.std(1).min() > 0
    with pytest.raises(ValueError, match="between 0 and 1"):
        agent.observe(x[0], 0, 2.0)


def test_a_prior_is_on_the_log_odds_of_the_inputs_as_they_are():
    head, members = et.LinearHead(1, prior_mean=-2.0, prior_cov=0.25), 2000
    agent = et.EnsembleSampling(head, members, seed=0, likelihood="bernoulli")
    unit = (agent.predict([[2.0]]).logit()[:, 0] + 4) / 1.0
    assert abs(unit.mean()) < 4 / members**0.5 and abs(unit.std() - 1) < 4 / (2 * members) ** 0.5

    # With no perturbations or anchors, a member is the posterior's mode: 4 (θ + 2) = s − n σ(θ).
    still = {"prior_scale": 0, "perturbation_scale": 0, "solver": "newton"}
    agent = et.EnsembleSampling(head, 1, seed=0, likelihood="bernoulli", **still)
    theta = agent.fit(np.ones((10, 1, 1)), np.zeros(10), np.arange(10) < 7).weights[0, 0]
    assert 4 * (theta + 2) == pytest.approx(7 - 10 * theta.sigmoid())
