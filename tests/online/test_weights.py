"""A row of weight w counts as w rows."""

import io
import math

import numpy as np
import pandas as pd
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.solvers import SGD, ReplaySolver

STILL = {"prior_scale": 0, "perturbation_scale": 0}


def log(rows, seed=0):
    rng = np.random.default_rng(seed)
    x, arms = rng.normal(size=(rows, 2)), rng.integers(2, size=rows)
    return x, arms, x[range(rows), arms] + rng.normal(size=rows), rng.integers(0, 5, rows)


def saved(agent):
    agent.save(file := io.BytesIO())
    file.seek(0)
    return file


def learned(agent):
    return agent.predict(np.eye(2)).tolist(), agent.diagnostics()


@pytest.mark.parametrize("solver", ["closed-form", "last-layer", "newton"])
@pytest.mark.parametrize("batch", [1, 5, 200])
def test_an_exact_solver_gives_the_mean_of_the_repeated_rows(solver, batch):
    *rows, weights = log(200 if batch > 5 else 20)
    weighed, repeated = (
        et.EnsembleSampling(et.LinearHead(2, 2), 2, 0.7, solver, 0, "float64", **STILL)
        for _ in range(2)
    )
    for part in np.arange(len(weights)).reshape(-1, batch):
        weighed.observe(*(column[part] for column in rows), weight=weights[part])
    repeated.observe(*(column.repeat(weights, 0) for column in rows))
    torch.testing.assert_close(weighed.weights, repeated.weights)


@pytest.mark.parametrize("weight", [0.1, 25])
@pytest.mark.parametrize("solver", ["closed-form", "last-layer", "newton"])
def test_the_members_have_the_posteriors_spread(solver, weight):
    agent = et.EnsembleSampling(et.LinearHead(0, 1), 2000, 0.5, solver, 0)
    for _ in range(4):
        agent.observe(None, 0, 1.0, weight=weight)
    error = agent.predict().std() * math.sqrt(1 + 4 * weight / 0.25) - 1
    assert abs(error) < 4 / math.sqrt(2 * 2000)


def test_supplied_perturbations_are_added_to_the_reward_as_they_are():
    agent = et.EnsembleSampling(et.LinearHead(0, 1), 2, 1.0, anchors=[[0.0], [0.0]])
    agent.observe(np.empty((2, 0)), [0, 0], [9, 1], [[5, 5], [1, -1]], weight=[0, 3])
    assert agent.weights.flatten().tolist() == pytest.approx([1.5, 0])
    assert agent.perturbations.flatten().tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize("method", ["observe", "fit"])
@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
def test_a_subsampled_log_gives_the_rates_and_the_noise_of_the_whole(head, method):
    rng = np.random.default_rng(0)
    arms = rng.integers(2, size=20_000)
    clicks = rng.random(20_000) < np.array([0.02, 0.05])[arms]
    kept = clicks | (rng.random(20_000) < 0.05)
    rows = rng.normal(size=(kept.sum(), 2)), arms[kept], clicks[kept]
    agent = et.EnsembleSampling(head(2, 2), seed=0)
    getattr(agent, method)(*rows, weight=np.where(clicks[kept], 1, 20))
    rates = agent.predict(rng.normal(size=(2000, 2))).mean((0, 1)).numpy()
    errors = np.array([0.02, 0.05]) * np.sqrt(1 / np.array([200, 500]) + 1 / 500)
    assert (abs(rates - [0.02, 0.05]) < 4 * errors).all()
    assert agent.diagnostics()["noise_std"] == pytest.approx(clicks.std(), rel=0.15)


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("at_once", [True, False])
def test_four_aggregated_rows_give_the_intervals_of_their_counts(likelihood, at_once):
    agent = et.EnsembleSampling(et.LinearHead(0, 2), 400, seed=0, likelihood=likelihood)
    rows = [0, 0, 1, 1], [1, 0, 1, 0], [500, 9500, 700, 9300]
    for arm, reward, count in [rows] if at_once else zip(*rows, strict=True):
        (agent.fit if at_once else agent.observe)(None, arm, reward, weight=count)
    rates, error = agent.predict(), math.sqrt(0.06 * 0.94 / 10_000)
    assert rates.mean(0).tolist() == pytest.approx([0.05, 0.07], abs=error)
    assert rates.std(0).tolist() == pytest.approx([error, error], rel=0.3)


@pytest.mark.parametrize("solver", ["adam", SGD(learning_rate=0.05)])
def test_gradient_steps_reach_the_weighted_mean_however_heavy_the_rows(solver):
    agent = et.EnsembleSampling(et.LinearHead(0, 1), 2, 1.0, solver, 0, **STILL)
    agent.fit(None, [0, 0], [1.0, 0.0], weight=[1000, 3000])
    assert agent.predict().mean() == pytest.approx(0.25, abs=0.002)


@pytest.mark.parametrize("forgetting", [0, 0.01])
@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
@pytest.mark.parametrize("weight", [1e-20, 1e-3, 1e12])
def test_extreme_weights_leave_an_agent_that_saves_and_goes_on(head, forgetting, weight):
    agent, rows = et.EnsembleSampling(head(2, 2), seed=0, forgetting=forgetting), log(150)[:3]
    agent.observe(*(part[:3] for part in rows))
    agent.observe(*rows, weight=weight)
    twin = et.load(saved(agent))
    for each in (agent, twin):
        each.observe(*rows, weight=weight)
        each.update(each.act([0.5, 1.0]), 1.0)
    assert learned(agent) == learned(twin) and agent.predict([1, 1]).isfinite().all()


def test_a_weight_of_zero_and_a_bad_weight_change_nothing():
    agent, twin = (et.EnsembleSampling(et.MLPHead(2, 2), seed=0) for _ in range(2))
    rows, decision = log(20)[:3], twin.act([1, 2])
    agent.update(agent.act([1, 2]), 1.0, weight=0)
    agent.fit(*rows, weight=0)
    for bad in (-1, math.nan, math.inf, 1e13, [1, 2], "heavy"):
        for learn, given in ((agent.update, (decision, 1.0)), (agent.observe, rows)):
            with pytest.raises(ValueError, match="weight"):
                learn(*given, weight=bad)
    agent.observe(*rows, weight=np.ones(20)), twin.observe(*rows)
    assert learned(agent) == learned(twin)


def test_weights_may_be_a_column_and_follow_a_slates_places():
    x, arms, rewards, weights = log(30)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "arm": arms, "paid": rewards, "n": weights})
    named, plain = (et.EnsembleSampling(et.LinearHead(2, 2), 2, 1.0, seed=0) for _ in range(2))
    named.fit(table, "arm", "paid", weight="n"), plain.fit(x, arms, rewards, weight=weights)
    slate = named.act(x[0], top_k=2)
    named.update(slate, [1, 2], weight=[0, 3]), plain.update(slate[1], 2, weight=3)
    assert torch.equal(named.weights, plain.weights)


def test_whatever_would_ignore_weights_refuses_them():
    class Own(ReplaySolver):
        def train(self):
            pass

    own = et.EnsembleSampling(et.LinearHead(2, 2), solver=Own())
    for agent in (own, et.OnlineAgent(et.agents.UCB1(), 2, 2)):
        with pytest.raises(ValueError, match="cannot weigh rows"):
            agent.observe([1, 2], 0, 1.0, weight=2)
        assert agent.diagnostics()["rewards"] == 0
    rival = et.OnlineAgent(et.agents.LinUCB(alpha=0, noise_std=1.0), 0, 2)
    rival.observe(np.empty((2, 0)), [0, 1], [1.0, 0.9], weight=[1, 9])
    assert rival.act().action == 1


@pytest.mark.parametrize("likelihood", ["bernoulli", "poisson"])
@pytest.mark.parametrize(
    ("prior", "method", "forgetting"),
    [(None, "fit", 0), (4.0, "observe", 0), (None, "observe", 1e-4)],
)
def test_heavy_rows_between_refits_reach_their_rates(prior, method, forgetting, likelihood):
    """One Newton step from the rate of 5% would leave the second arm several times too high."""
    head = et.LinearHead(0, 2, prior_cov=prior)
    agent = et.EnsembleSampling(head, seed=0, likelihood=likelihood, forgetting=forgetting)
    for arm, reward, weight in [(0, 1, 5_000), (0, 0, 95_000), (1, 1, 1_000), (1, 0, 99_000)]:
        getattr(agent, method)(None, [arm], [reward], weight=[weight])
    rates = np.array([0.05, 0.01])
    assert (np.abs(agent.predict().mean(0).numpy() - rates) < 2 * (rates / 100_000) ** 0.5).all()


def test_heavy_candidates_between_refits_reach_their_rates_too():
    agent, items = et.EnsembleSampling(et.LinearHead(2), seed=0, likelihood="bernoulli"), np.eye(2)
    for item, reward, weight in [(0, 1, 5_000), (0, 0, 95_000), (1, 1, 1_000), (1, 0, 99_000)]:
        agent.fit(items[[item]], None, [reward], weight=[weight])
    rates = np.array([0.05, 0.01])
    assert (
        np.abs(agent.predict(items).mean(0).numpy() - rates) < 2 * (rates / 100_000) ** 0.5
    ).all()
