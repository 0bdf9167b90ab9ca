"""With more arms than members, each arm draws a deviation of its own."""

import copy
import itertools

import numpy as np
import pytest
import scipy.stats
import torch

import ensemble_torch as et
from ensemble_torch.agents import levels
from ensemble_torch.model import members

X = np.random.default_rng(0).normal(size=(100, 2))


def taught(head=et.LinearHead, **settings):
    agent = et.EnsembleSampling(head(2, 25), seed=0, **settings)
    agent.observe(X, np.arange(100) % 25, (X[:, 0] + X[::-1, 1] > 0).astype(float))
    return agent


def largest_error(actions, law):
    """In standard errors of the counts."""
    expected = len(actions) * law
    return np.max(abs(np.bincount(actions, minlength=len(law)) - expected) / np.sqrt(expected + 1))


def test_the_probabilities_are_those_of_every_combination_of_levels():
    scores = -np.sort(-np.random.default_rng(0).integers(12, size=(11, 4)), 0).astype(float)
    scores[:, 1], chances, exact = -np.inf, levels._CHANCES, np.zeros((3, 4))
    for drawn in itertools.product(range(11), repeat=3):
        own = scores[[drawn[0], 0, *drawn[1:]], range(4)]
        exact[range(3), np.argsort(-own, kind="stable")[:3]] += chances[list(drawn)].prod()
    np.testing.assert_allclose(levels.law(scores[None])[0], exact[0], atol=1e-14)
    for ranking in itertools.permutations([0, 2, 3]):
        share = levels.place_share(scores[None], np.array([ranking]))[0]
        np.testing.assert_allclose(share, exact[range(3), ranking], atol=1e-14)


@pytest.mark.parametrize(
    ("head", "settings"),
    [(et.LinearHead, {"exploration_floor": 0.2}), (et.MLPHead, {"likelihood": "bernoulli"})],
)
def test_act_plays_each_arm_as_often_as_it_says(head, settings):
    agent, mask, x = taught(head, **settings), np.arange(25) % 5 > 0, X[:1].repeat(10_000, 0)
    law, slates = agent.probabilities(X[0], mask).numpy(), agent.act(x, mask, top_k=2)
    actions, chances = slates.action.numpy(), slates.probability.numpy()
    assert law.sum() == pytest.approx(1) and (law > 1e-3).sum() > 10 and not law[~mask].any()
    np.testing.assert_allclose(chances[:, 0], law[actions[:, 0]], rtol=1e-6)
    second = np.zeros(25)
    second[actions[:, 1]] = chances[:, 1]
    assert largest_error(actions[:, 0], law) < 4.5 and largest_error(actions[:, 1], second) < 4.5
    assert largest_error(actions[:, 1], law) > 4.5


def test_single_choices_are_those_of_a_batch():
    agent = taught()
    batch = copy.deepcopy(agent).act(X[:20])
    singles = [agent.act(x) for x in X[:20]]
    assert [each.action for each in singles] == batch.action.tolist()
    assert [each.probability for each in singles] == pytest.approx(batch.probability.tolist())


@pytest.mark.parametrize(
    "settings", [{"members": 10}, {"noise_std": 1}, {"temperature": 0}, {"solver": "adam"}]
)
def test_members_play_whole_where_the_user_has_set_them_or_no_posterior_is_known(settings):
    votes = 10 * taught(**settings).probabilities(X[0])
    torch.testing.assert_close(votes, votes.round())


def test_a_member_that_is_held_or_has_its_turn_plays_its_own_best():
    agent = taught(temperature=1)
    best = agent.predict(X[0]).argmax(1).tolist()
    assert [agent.act(X[0], member=m).action for m in range(10)] == best
    slate = agent.act(X[0], top_k=2, member="each")
    assert slate.action[0] == best[slate.member[0]]


def test_the_members_deviation_stands_in_for_the_posteriors_where_that_is_dear(monkeypatch):
    own, x = taught(members=2000)._model.acting, torch.from_numpy(X[None, :3])
    exact = own.forecast(x)[1]
    monkeypatch.setattr(members, "_CHEAP", 0)
    assert 0 < (own.forecast(x)[1] / exact - 1).abs().max() < 0.15


def test_a_simulation_draws_from_the_law_that_it_reports():
    agent, x = taught()._agent, torch.from_numpy(X[:1])
    law = agent.law(x, None)[0].numpy()
    actions = agent.score_samples(x, et.Streams(0).open("test"), 10_000)[0].argmax(1)
    assert largest_error(actions.numpy(), law) < 4.5 < largest_error(actions.numpy(), law[::-1])
    assert len({int(agent.act(x)) for _ in range(200)}) > 10


def test_a_level_has_the_normal_laws_mass_nearest_to_it():
    edges = [np.inf, *(3.25 - 0.5 * np.arange(10)), -np.inf]
    expected = -np.diff(scipy.stats.norm.cdf(edges))
    drawn = levels.draw((np.arange(10**6) + 0.5) / 10**6)
    np.testing.assert_allclose(np.bincount(drawn) / 10**6, expected, atol=2e-6)
    assert levels.DEVIATIONS[drawn].mean() == pytest.approx(0, abs=0.04)  # The tail is cut.
