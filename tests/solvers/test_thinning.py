"""A full store keeps the rows that say most, and stays unbiased."""

import numpy as np
import pytest
import torch
from peek import plant

import ensemble_torch as et
from ensemble_torch.model.solvers import thinning
from ensemble_torch.solvers import Adam, LastLayer, ReplaySolver, Rows


def replay_after(rewards, arms, solver, runs, weights=None, chunk=100):
    model = et.Model(et.LinearHead(1, 2), runs, et.Streams(0), 1, 1.0, solver)
    columns = [torch.arange(len(arms)).float()[:, None], arms, rewards, torch.zeros(len(arms), 1)]
    for part in torch.arange(len(arms)).split(chunk):
        own = columns + ([] if weights is None else [weights])
        model.solver.add(Rows(*(column[part].expand(runs, *column[part].shape) for column in own)))
    return model.solver.replay


def largest_bias(chunk=100):
    """That of any tenth of the rows' total weight, in standard errors."""
    rewards, arms = (torch.arange(300) % 50 == 3).float(), (torch.arange(300) % 7 == 0).long()
    weights = 1.0 + torch.arange(300) % 3
    replay = replay_after(rewards, arms, Adam(capacity=48), 1000, weights, chunk)
    rows, groups = replay.everything(), torch.arange(300) // 30
    number = rows.x[..., 0].long()
    assert torch.equal(rows.reward, rewards[number])
    assert torch.equal(rows.weight, weights[number]) and torch.equal(rows.arm, arms[number])
    mass = rows.weight * rows.share * replay.seen / replay.stored
    totals = torch.zeros(1000, 10).scatter_add_(1, groups[number], mass)
    return ((totals.mean(0) - 60).abs() / (totals.std(0) / 1000**0.5)).max()


@pytest.mark.parametrize("chunk", [1, 100])
def test_sums_over_a_thinned_store_are_unbiased(chunk):
    assert largest_bias(chunk) < 4.5


def test_that_check_rejects_a_store_that_forgets_what_its_rows_stood_for(monkeypatch):
    plant(monkeypatch, thinning, "thin", "importance * stands_for /", "importance /")
    assert largest_bias() > 4.5


def test_a_solver_that_cannot_weigh_rows_gets_a_uniform_sample():
    class Own(ReplaySolver):
        def train(self):
            pass

    rewards = (torch.arange(1000) % 100 == 0).float()
    rows = replay_after(rewards, torch.zeros(1000).long(), Own(100), 400).everything()
    assert rows.share is None and abs(rows.reward.mean() - 0.01) < 4 * (0.01 / 40_000) ** 0.5


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_rare_clicks_give_the_rates_and_the_spread_of_their_counts(likelihood, monkeypatch):
    """The store holds a twentieth of the rows, and so a uniform sample only a few of the clicks."""
    rng = np.random.default_rng(0)
    arms = rng.choice(3, 2**17, p=[0.6, 0.3, 0.1])
    clicks = rng.random(2**17) < np.array([0.001, 0.002, 0.004])[arms]
    counts, plays = np.bincount(arms, clicks), np.bincount(arms)

    def errors():
        solver = LastLayer(capacity=6400)
        agent = et.EnsembleSampling(
            et.LinearHead(0, 3), 200, None, solver, 0, likelihood=likelihood
        )
        agent.observe(None, arms, clicks)
        rates = agent.predict().numpy()
        return abs(rates.mean(0) * plays / counts - 1), rates.std(0) * plays / np.sqrt(counts)

    bias, spread = errors()
    assert (bias < 4 / np.sqrt(1000)).all() and (abs(np.log(spread)) < np.log(1.6)).all()
    monkeypatch.setattr(thinning, "importance", lambda reward, *_: torch.ones_like(reward))
    assert errors()[1].min() > 2


def test_gradient_steps_on_a_thinned_store_find_the_mean_of_all_the_rows():
    rewards = (np.arange(4000) % 20 == 0).astype(float)
    for autograd in (False, True):
        solver, head = Adam(capacity=1000, autograd=autograd), et.MLPHead(1, 1, (2,))
        agent = et.EnsembleSampling(head, 2, 0.2, solver, 0, perturbation_scale=0)
        agent.fit(np.zeros((4000, 1)), np.zeros(4000), rewards)
        assert agent._model.solver.replay.everything().reward.mean() > 0.1
        assert agent.predict([0]).mean() == pytest.approx(0.05, abs=4 * 0.05 / 800**0.5)


def test_each_arm_keeps_rows_in_proportion_to_the_root_of_its_plays():
    """With equal noise, that is Neyman's allocation for the play-weighted error of arms' means."""
    arms = (torch.arange(5000) % 10 == 0).long()
    stored = replay_after((torch.arange(5000) % 20 < 10).float(), arms, Adam(capacity=400), 50)
    shares = stored.everything().arm.double().mean(1)
    expected = 0.1**0.5 / (0.1**0.5 + 0.9**0.5)
    newest = (expected - 0.1) / 16  # Up to a sixteenth of the rows have not been thinned yet.
    assert abs(shares.mean() - expected) < 4 * shares.std() / 50**0.5 + newest
