"""The agents that papers compare with, against their formulas."""

import itertools
import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import optimize, special

import ensemble_torch as et
from ensemble_torch import agents
from ensemble_torch.agents import ids, known_law, square_cb
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import Classification, Linear, Logistic

KINDS = ["neural-ucb", "logistic-ts", "phe", "square-cb", "ids"]
PLAIN = {"kind": "linear", "prior_cov": 1.0, "bias": False}
CONTEXTS = np.random.default_rng(0).normal(size=(200, 3))


def tensor(values):
    """One run's values."""
    return torch.tensor(np.array([values], dtype=float))


def shown(agent, rows, rewards, actions=2, arms=None):
    """The agent, started for one run, after these candidates, or these contexts of `arms`."""
    rows = np.array(rows, dtype=float)
    agent.start(et.Task(rows.shape[1], actions, candidates=arms is None), 1, et.Streams(0))
    for row, arm, reward in zip(rows, arms or [0] * len(rows), rewards, strict=True):
        x = row if arms else [row] * actions
        agent.learn(tensor(x), torch.tensor([arm]), tensor(reward))
    return agent


def draws(agent, x, count):
    return agent.score_samples(tensor(x), agent.random, count)[0].numpy()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "environment",
    [Logistic(3, 6, prior_cov=4.0), Classification(CONTEXTS, CONTEXTS.argmax(1))],
    ids=["candidates", "arms"],
)
def test_each_agent_learns_with_its_defaults(kind, environment):
    def gain_in_errors(agent):
        gain = uniform.regrets - et.simulate(environment, agent, 80, 40).regrets
        return gain.mean() / gain.std() * math.sqrt(len(gain))

    uniform = et.simulate(environment, agents.Uniform(), 80, 40)
    agent = build_agent({"kind": kind}, environment.task)
    assert gain_in_errors(agent) > 5
    agent.learn = lambda x, action, reward: None
    assert not gain_in_errors(agent) > 3


@pytest.mark.parametrize(("diagonal", "variances"), [(False, [5 / 9, 2 / 9]), (True, [0.2, 0.4])])
def test_neural_ucb_adds_the_gradients_norm_under_the_inverse_design(diagonal, variances):
    """Z = I + (2, 2)(2, 2)ᵀ = [[5, 4], [4, 5]], and θ = Z⁻¹ (1, 1) 4.5 / σ² = (2, 2)."""
    agent = agents.NeuralUCB(3.0, diagonal, head=PLAIN, noise_std=0.5, solver="closed-form")
    scores = shown(agent, [[1, 1]], [4.5]).scores(tensor([[1, 0], [1, 1]]))
    assert scores[0].numpy() == approx([2, 4] + 3 * np.sqrt(variances))


def test_neural_ucb_is_one_deviation_above_neural_ts_on_a_network():
    data = CONTEXTS[:9], CONTEXTS[:9, 0], 2, [0, 1, 1] * 3
    upper = shown(agents.NeuralUCB(), *data).scores(tensor(CONTEXTS[9]))[0].numpy()
    sampled = draws(shown(agents.Laplace(temperature=1), *data), CONTEXTS[9], 20_000)
    above, error = (upper - sampled.mean(0)) / sampled.std(0), math.sqrt(1.5 / 20_000)
    assert np.abs(above - 1).max() < 4 * error < np.abs(above - 1.1).min()


def test_logistic_ts_on_a_hand_worked_mode():
    """At θ = log 3, p is ¾, and a click's pull of ¼ balances a prior of variance 4 log 3."""
    agent = agents.LogisticTS(head=PLAIN | {"prior_cov": 4 * math.log(3)})
    solver = shown(agent, [[1]], [1]).model.solver
    assert solver.weights["weight"].item() == approx(math.log(3))
    assert solver.layers.recursion.root.item() ** -2 == approx(
        1 / (4 * math.log(3)) + 3 / 16, rel=1e-4
    )


def laplace_approximation(x, clicks, mean, cov):
    precision = np.linalg.inv(cov)

    def loss(theta):
        away = theta - mean
        return (
            np.logaddexp(0, x @ theta) - clicks * (x @ theta)
        ).sum() + away @ precision @ away / 2

    mode = optimize.minimize(loss, mean, method="Powell", tol=1e-12).x
    chance = special.expit(x @ mode)
    return mode, precision + (x.T * chance * (1 - chance)) @ x


@pytest.mark.parametrize("rows", [128, 135], ids=["at a refresh", "just before the next"])
@pytest.mark.parametrize("prior_scale", [1, 1000])
def test_logistic_ts_draws_from_laplaces_approximation(rows, prior_scale):
    mean, cov = np.array([0.5, -1, 0]), prior_scale * (np.eye(3) + 0.5)
    x = CONTEXTS[:rows] + 1
    clicks = np.random.default_rng(1).random(rows) < special.expit(x @ [1, -2, -1])
    agent = agents.LogisticTS(head={"prior_mean": mean, "prior_cov": cov})
    thetas = special.logit(draws(shown(agent, x, clicks, actions=3), np.eye(3), 2000))
    mode, curvature = laplace_approximation(x, clicks, mean, cov)

    def largest_error(curvature):
        white = (thetas - mode) @ np.linalg.cholesky(curvature)
        second = (white.T @ white / len(white) - np.eye(3)) / np.sqrt(1 + np.eye(3))
        return max(np.abs(white.mean(0)).max(), np.abs(second).max()) * math.sqrt(len(white))

    assert largest_error(curvature) < 4
    assert largest_error(np.diag(curvature.diagonal())) > 8
    assert largest_error(1.3 * curvature) > 4


def test_logistic_ts_fits_each_arm_to_its_own_rows_and_discounts_old_ones():
    agent = et.OnlineAgent(agents.LogisticTS(head=PLAIN, forgetting=0.5), 1, 3)
    agent.fit([[1.0], [2.0], [1.0]], [0, 1, 0], [1, 0, 1])
    first, second, unplayed = agent._agent.model.solver.weights["weight"].flatten().tolist()
    assert first == approx(1.25 * special.expit(-first), rel=1e-4)
    assert second == approx(-0.5 * 2 * special.expit(2 * second), rel=1e-4)
    assert unplayed == 0


def test_phe_has_the_papers_estimates():
    """θ = G⁻¹ Σ x (y + Σ Z), with G = (a + 1)(Σ x xᵀ + λI) and a coins Z of 0 or 1 for each row."""
    x, y, a = np.array([[1.0, 0], [1, 2]]), np.array([1.0, 0]), 2
    gram = (a + 1) * (x.T @ x + 0.25 * np.eye(2))
    heads = np.array(list(itertools.product([0, 1, 1, 2], repeat=2)))
    # Ours leave out the coins' mean and the factor of a + 1.
    papers = (a + 1) * np.linalg.solve(gram, x.T @ (y + heads - a / 2).T).T
    expected, ways = np.unique(papers.round(8), axis=0, return_counts=True)
    agent = shown(agents.PHE(a, head=PLAIN, noise_std=0.5), x, y)
    found, counts = np.unique(draws(agent, np.eye(2), 4000).round(8), axis=0, return_counts=True)
    assert found == approx(expected)
    errors = np.sqrt(ways / 16 * (1 - ways / 16) / 4000)
    assert (np.abs(counts / 4000 - ways / 16) < 4 * errors).all()
    assert (np.abs(counts / 4000 - 1 / 9) > 4 * errors).any()


def test_phe_perturbs_each_arm_by_its_own_history_and_plays_new_arms_first():
    agent = agents.PHE(head=PLAIN, noise_std=1.0)
    scores = draws(shown(agent, [[1]] * 3, [4, 1, 2], 3, arms=[0, 1, 1]), [1], 200).round(8)
    assert np.unique(scores[:, 0]) == approx([3 / 2, 5 / 2])
    assert np.unique(scores[:, 1]) == approx([1 / 3, 3 / 3, 5 / 3])
    assert (scores[:, 2] == math.inf).all()


def test_inverse_gap_weights_on_hand_worked_values():
    chances = square_cb.inverse_gap_weights(tensor([0.2, 0.9, 0.7]), 10.0)
    assert chances[0].tolist() == approx([1 / 10, 7 / 10, 1 / 5])
    tied = square_cb.inverse_gap_weights(tensor([0.9, 0.9, 0.7]), 10.0)
    assert tied[0].tolist() == approx([2 / 5, 2 / 5, 1 / 5])


def test_square_cbs_rate_grows_with_the_root_of_the_rewards_seen():
    """θ = 6 / (3 + σ²) = 6/7, and γ = 7 √(3 × 3) / 2, so a unit of x is a γ gap of 9."""
    agent = shown(agents.SquareCB(7.0, head=PLAIN, noise_std=2.0), [[1]] * 3, [1, 2, 3], 3)
    law = agent.law(tensor([[0], [2], [1]]), agent.random)
    assert law[0].tolist() == approx([1 / 21, 1 - 1 / 21 - 1 / 12, 1 / 12])


def test_ids_on_hand_worked_values():
    """Members 0 and 1 find action 0 best, and expect (3, 1); member 2 expects (0, 4)."""
    rewards = tensor([[4, 0], [2, 2 - 1e-12], [0, 4]])
    assert ids.expected_regret(rewards)[0].tolist() == approx([4 / 3, 4 / 3])
    assert ids.information(rewards)[0].tolist() == approx([2, 2])
    # (1 + 2q)² / (1 + 9q) is least at q = 5/18. The third action is worse than a mixture.
    law = ids.best_mixture(tensor([1, 3, 2]), tensor([1, 10, 4]))
    assert law[0].tolist() == approx([13 / 18, 5 / 18, 0])
    assert ids.best_mixture(tensor([1, 0, 0]), tensor([0, 0, 0]))[0].tolist() == [0, 0.5, 0.5]


def test_no_law_has_a_lower_information_ratio_than_ids():
    rng = np.random.default_rng(0)
    regret, gain = rng.random((2, 100, 4))
    gain = gain**4
    law = ids.best_mixture(torch.tensor(regret), torch.tensor(gain)).numpy()
    others = np.concatenate([rng.dirichlet([0.2] * 4, 3000), np.eye(4)]).T
    ratio = (law * regret).sum(1) ** 2 / (law * gain).sum(1)
    assert (ratio <= ((regret @ others) ** 2 / (gain @ others)).min(1) * (1 + 1e-12)).all()
    assert set((law > 0).sum(1)) == {1, 2}


def test_ids_pays_for_an_action_that_no_member_finds_best():
    """Members expect (1, 0, 0.9) and (0, 1, −2.1), so Δ = (½, ½, 1.6) and v = (¼, ¼, 2.25).

    The ratio (0.5 + 1.1q)² / (0.25 + 2q) is least at q = 9/44.
    """
    agent = shown(agents.IDS(2, head=PLAIN, noise_std=1.0), np.empty((0, 2)), [], 3)
    agent.model.solver.weights["weight"][0, :, 0] = torch.eye(2)
    law = agent.law(tensor([[1, 0], [0, 1], [0.9, -2.1]]), agent.random)
    assert law[0].tolist() == approx([35 / 88, 35 / 88, 9 / 44])


@pytest.mark.parametrize("kind", [agents.SquareCB, agents.IDS])
def test_actions_are_drawn_from_the_law(kind):
    simulation = et.Simulation(Linear(2, 4), kind(), 3000, et.Streams(0))
    agent, x = simulation.agent, simulation.environment.x
    for _ in range(2):
        simulation.step()
    agent.uniform_floor = 0.1
    law = agent.law(x, agent.random)
    favourite = law.amax(1)
    hits = (agent.act(x) == law.argmax(1)).sum()
    error = (favourite * (1 - favourite)).sum().sqrt()
    without_floor = (favourite - 0.1 / 4) / 0.9
    assert abs(hits - favourite.sum()) < 4 * error < abs(hits - without_floor.sum())


def test_systematic_draws_follow_the_chances_closely():
    chances = tensor([0.0, 0.123, 0.0, 0.877, 0.0]).expand(3, -1).contiguous()
    uniform = torch.tensor([[0.0], [0.5], [1 - 2**-53]], dtype=torch.float64)
    counts = [
        row.bincount(minlength=5) for row in known_law.systematic_draws(chances, uniform, 100)
    ]
    assert (torch.stack(counts) / 100 - chances).abs().max() < 0.01


def test_a_masked_draw_of_square_cb_falls_to_the_best_allowed_action():
    agent = et.OnlineAgent(agents.SquareCB(7.0, head=PLAIN, noise_std=2.0), 1, draws=10_000)
    agent.observe([[[1]]] * 3, [0] * 3, [1, 2, 3])
    law = agent.probabilities([[0], [2], [1]], mask=[True, False, True])
    assert law.tolist() == approx([1 / 21, 0, 20 / 21], abs=1e-4)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"kind": "logistic-ts"}, "between 0 and 1"),
        ({"kind": "logistic-ts", "head": "mlp"}, "linear head"),
        ({"kind": "logistic-ts", "solver": "adam"}, "newton"),
        ({"kind": "logistic-ts", "likelihood": "gaussian"}, "Bernoulli"),
        ({"kind": "phe", "forgetting": 0.1}, "cannot forget"),
        ({"kind": "phe", "head": "mlp"}, "linear head"),
        ({"kind": "phe", "pseudo_rewards": 0.5}, "whole number"),
        ({"kind": "square-cb", "gamma_scale": 0}, "above 0"),
        ({"kind": "ids", "members": 1}, "at least 2"),
    ],
)
def test_unsuitable_settings_are_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        et.simulate(Linear(2, 3), build_agent(spec, Linear(2, 3).task), 5, 4)
