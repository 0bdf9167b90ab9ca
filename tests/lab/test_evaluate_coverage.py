"""The estimators on hand-worked values, and their intervals on logs whose truth is known."""

import numpy as np
import pandas as pd
import pytest

import ensemble_torch as et
from ensemble_torch.lab.logs import estimators, evaluate
from ensemble_torch.lab.logs.crossfit import FOLDS, split

ARMS = 3


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


# A labelled table, and a logger that looks at the context and favours the right class.
random = np.random.default_rng(0)
X = random.normal(size=(2000, 2))
SCORES = X @ [[2, -1, -1], [0, 2, -2]]
LABELS = (SCORES + random.gumbel(size=SCORES.shape)).argmax(1)
LOGGER = 0.7 * softmax(SCORES) + 0.1


def draw_log(random, size):
    """Rows of the table, with the logger's actions, their probabilities and their rewards."""
    rows = random.integers(len(X), size=size)
    actions = (LOGGER[rows].cumsum(1)[:, :-1] < random.random((size, 1))).sum(1)
    return rows, actions, LOGGER[rows, actions], 1.0 * (actions == LABELS[rows])


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def shortfall(hits):
    """How many standard errors the coverage is below 95%."""
    return (0.95 - np.mean(hits, axis=0)) / np.sqrt(0.95 * 0.05 / len(hits))


def test_hand_worked_values():
    weights, rewards = np.array([2.0, 0, 4, 0]), np.array([1.0, 1, 4, 0])
    assert estimators.inverse_propensity(weights, rewards).value == 18 / 4
    assert estimators.self_normalized(weights, rewards).value == 18 / 6
    model = np.array([2.0, 9, 3, 9]), np.array([1.0, 2, 3, 4])
    assert estimators.doubly_robust(weights, rewards, *model).value == (10 - 2 + 4) / 4
    assert estimators.effective_sample_size(weights) == 36 / 20


def test_intervals_cover_the_truth_95_times_in_100():
    random, policy = np.random.default_rng(1), softmax(0.3 * SCORES)
    truth = policy[np.arange(len(X)), LABELS].mean()
    model = 0.5 * softmax(SCORES) + 0.4  # Wrong on purpose, which must do no harm.
    hits, planted = [], []
    for _ in range(1000):
        rows, actions, chances, rewards = draw_log(random, 1500)
        for found, believed in [(hits, chances), (planted, 1 / ARMS)]:
            weights = policy[rows, actions] / believed
            expected = model[rows, actions], (policy[rows] * model[rows]).sum(1)
            estimates = [
                estimators.inverse_propensity(weights, rewards),
                estimators.self_normalized(weights, rewards),
                estimators.doubly_robust(weights, rewards, *expected),
            ]
            found.append([covers(estimate, truth) for estimate in estimates])
    assert (np.abs(shortfall(hits)) < 4).all()
    assert (shortfall(planted) > 4).all()


def test_intervals_hold_when_clicks_are_rare():
    random, rate = np.random.default_rng(2), 0.005
    hits, planted = [], []
    for _ in range(500):
        weights = 20.0 * (random.random(5000) < 1 / 20)
        rewards = 1.0 * (random.random(5000) < rate)
        hits.append(covers(estimators.self_normalized(weights, rewards), rate))
        terms = weights * rewards
        planted.append(abs(terms.mean() - rate) <= 1.96 * estimators.standard_error(terms))
    assert shortfall(hits) < 4 < shortfall(planted)


def test_the_folds_keep_intervals_honest_when_the_policy_learns_only_noise():
    """Two arms that both pay 0 on average, and a policy that takes the luckier in training."""
    random, size = np.random.default_rng(3), 1000
    hits, planted = [], []
    for _ in range(2000):
        arms, rewards = random.choice([-1, 1], size), random.choice([-1.0, 1.0], size)
        trained, scored = split(size, random)
        lead = arms * rewards
        all_other_folds = lead.sum() - lead[scored].sum(1)
        for found, leads in [(hits, lead[trained].sum(1)), (planted, all_other_folds)]:
            weights = 2.0 * (arms[scored] == np.sign(leads + 0.5)[:, None])
            estimate = estimators.inverse_propensity(weights.ravel(), rewards[scored].ravel())
            found.append(covers(estimate, 0))
    assert shortfall(hits) < 4 < shortfall(planted)


@pytest.mark.parametrize("rows", [FOLDS, 23, 100])
def test_every_row_is_scored_in_one_fold_and_not_trained_on_there(rows):
    trained, scored = split(rows, np.random.default_rng(0))
    assert sorted(row for fold in scored for row in set(fold)) == list(range(rows))
    assert not any(set(a) & set(b) for a, b in zip(trained, scored, strict=True))


def test_evaluate_covers_a_saved_agents_true_value(monkeypatch):
    random = np.random.default_rng(4)
    rows, actions, _, rewards = draw_log(random, 100)
    agent = et.EnsembleSampling(et.LinearHead(2, ARMS), seed=0, exploration_floor=0.7)
    agent.fit(X[rows], actions, rewards)
    truth = agent.probabilities(X).numpy()[np.arange(len(X)), LABELS].mean()

    def coverage(probability, logs):
        hits = []
        for seed in range(logs):
            rows, actions, chances, rewards = draw_log(random, 400)
            log = pd.DataFrame(X[rows]).assign(a=actions, r=rewards, p=chances)
            ignore = [] if probability else ["p"]
            result = evaluate(log, "a", "r", probability, ignore, agent, head="linear", seed=seed)
            estimates = result.ips, result.self_normalized, result.doubly_robust
            hits.append([covers(estimate, truth) for estimate in estimates])
        return shortfall(hits)

    assert (coverage("p", 60) < 4).all()
    # This logger looks at the context, so its actions' shares are the wrong probabilities.
    assert (coverage(None, 5) < 4).all()
    monkeypatch.setattr("ensemble_torch.lab.logs.balance.suspects", lambda log: [])  # Planted.
    assert (coverage(None, 10)[:2] > 4).all()
