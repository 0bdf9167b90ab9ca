"""The Bernoulli likelihood when about one decision in a hundred is clicked."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents import ES
from ensemble_torch.data import Rows
from ensemble_torch.environments import Bernoulli
from ensemble_torch.model import likelihoods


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
    monkeypatch.setattr(likelihoods.Bernoulli, "_weight", lambda self, rows: 1.0)
    assert posterior_z_scores(20) > 4


@pytest.mark.parametrize("kept", [1.0, 0.5, 0.05])
def test_a_partly_forgotten_click_counts_as_that_share_of_one(kept):
    """Weights of mean u and variance u are those of u rows under the Bayesian bootstrap."""
    members = 40_000
    model = et.Ensemble(et.LinearHead(1), 1, et.Streams(0), members, likelihood="bernoulli")
    one, output = torch.ones(1, 1), torch.zeros(1, members, 1)
    rows = Rows(one[None], one.long() - 1, one, model.draw_noise(1), kept * one)
    weights = model.likelihood.loss(output, rows).flatten() / (2 * np.log(2))
    errors = torch.stack([weights - kept, (weights - kept) ** 2 - kept])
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
