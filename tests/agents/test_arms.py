"""Independent arms: their rewards, their conjugate posteriors and the agents that play them."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from pytest import approx
from reference_regrets import stored
from scipy import stats

from ensemble_torch import Streams, simulate
from ensemble_torch.agents import ES, UCB1, ConjugateTS, FollowTheLeader
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import (
    Bernoulli,
    Categorical,
    Exponential,
    GaussianMean,
    GaussianVariance,
    Linear,
    Poisson,
)

DRAWS = 20_000
# By the Dvoretzky–Kiefer–Wolfowitz inequality, a true sample's distribution function strays
# further than this with chance 1e-5.
STRAY = math.sqrt(math.log(2 / 1e-5) / (2 * DRAWS))

VALUES = [-1.0, 0.0, 3.0]
# Arm 1 is the best of each.
ARMS = {
    "bernoulli": Bernoulli([0.3, 0.7, 0.2]),
    "poisson": Poisson([1.0, 2.5, 0.0]),
    "categorical": Categorical([[0.5, 0.4, 0.1], [0.2, 0.3, 0.5], [0, 1, 0]], VALUES),
    "gaussian": GaussianMean([0.0, 1.0, -0.5], noise_std=1.5),
    "gaussian-variance": GaussianVariance([4.0, 0.5, 3.0], means=[1.5, 1.0, 0.0], risk=0.5),
    "exponential": Exponential([0.5, 2.0, 1.0]),
}
BEST_ARM_CDF = {
    "bernoulli": stats.bernoulli(0.7).cdf,
    "poisson": stats.poisson(2.5).cdf,
    "categorical": lambda r: (r[:, None] >= VALUES) @ np.array([0.2, 0.3, 0.5]),
    "gaussian": stats.norm(1, 1.5).cdf,
    "gaussian-variance": lambda r: stats.chi2(1).sf((1 - r) / 0.25),
    "exponential": stats.expon(scale=2).cdf,
}


def distance(sample, cdf):
    points = np.sort(sample.numpy())
    return np.abs(np.searchsorted(points, points, "right") / len(points) - cdf(points)).max()


def taught(agent, environment, history, runs=1):
    """The started agent after these (arm, reward) pairs, and its constant context."""
    agent.start(environment.task, runs, Streams(0))
    x = torch.ones(runs, 1, dtype=torch.float64)
    for arm, reward in history:
        agent.learn(x, torch.full((runs,), arm), reward * x[:, 0])
    return agent, x


@pytest.mark.parametrize("kind", ARMS)
def test_rewards_have_the_stated_law_and_means(kind):
    environment = ARMS[kind]
    environment.start(DRAWS, Streams(0))
    means = environment.next_round().means
    paid = [environment.reward(torch.full((DRAWS,), arm), means[:, arm]) for arm in range(3)]
    for arm, rewards in enumerate(paid):
        assert abs(rewards.mean() - means[0, arm]) <= 4 * rewards.std() / math.sqrt(DRAWS)
    assert distance(paid[1], BEST_ARM_CDF[kind]) < STRAY < distance(paid[0], BEST_ARM_CDF[kind])


def midpoints(low, high, count=40_000):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def grid_model(kind):
    """A prior, arm 1's rewards and, on a grid: the arm's value, prior density and likelihood."""
    if kind == "bernoulli":
        p = midpoints(0, 1)
        return [2, 3], [1, 1, 0, 1], p, stats.beta(2, 3).pdf(p), stats.bernoulli(p).pmf
    if kind == "poisson":
        rate = midpoints(0, 30)
        density = stats.gamma(2, scale=1 / 3).pdf(rate)
        return [2, 3], [4, 0, 5], rate, density, stats.poisson(rate).pmf
    if kind == "categorical":
        # Unequal spacings keep the grid's values from falling on a few points.
        a, b = (axis.ravel() for axis in np.meshgrid(midpoints(0, 1, 499), midpoints(0, 1, 601)))
        p = np.stack([a, b, 1 - a - b])[:, a + b < 1]
        density = stats.dirichlet([2, 1, 3]).pdf(p)
        return [2, 1, 3], [3, -1, 0, 3], VALUES @ p, density, lambda r: p[VALUES.index(r)]
    if kind == "gaussian":
        mean = midpoints(-15, 15)
        density = stats.norm(-1, 2).pdf(mean)
        return [-1, 4], [0.3, 2.0, 4.0], mean, density, stats.norm(mean, 1.5).pdf
    if kind == "gaussian-variance":
        variance = midpoints(0, 300, 200_000)
        outcome = stats.norm(1, np.sqrt(variance))
        density = stats.invgamma(3, scale=2).pdf(variance)
        value = 1 - 0.5 * variance
        return [3, 2], [0.5, 0.9, -2], value, density, lambda r: outcome.pdf(1 + (2 - 2 * r) ** 0.5)
    rate = midpoints(0, 15)
    density = stats.gamma(3, scale=1 / 2).pdf(rate)
    return [3, 2], [0.2, 1.0, 4.0], 1 / rate, density, stats.expon(scale=1 / rate).pdf


@pytest.mark.parametrize("kind", ARMS)
def test_each_conjugate_update_equals_a_numerical_posterior(kind):
    prior, rewards, values, density, likelihood = grid_model(kind)
    weights = density * np.prod([likelihood(reward) for reward in rewards], 0)
    weights /= weights.sum()
    order = values.argsort()
    # The reward of arm 0 must not reach arm 1.
    history = [(0, rewards[0])] + [(1, reward) for reward in rewards]

    def stray(history):
        agent, x = taught(ConjugateTS(prior), ARMS[kind], history, DRAWS)
        draws = agent.scores(x)[:, 1]
        return distance(draws, lambda v: np.interp(v, values[order], weights[order].cumsum()))

    leader, x = taught(FollowTheLeader(prior), ARMS[kind], history)
    assert float(leader.scores(x)[0, 1]) == approx(weights @ values, abs=1e-3)
    assert stray(history) < STRAY < stray(history[:-1])


def test_tiny_dirichlet_weights_still_give_draws():
    agent, x = taught(ConjugateTS([1e-4] * 3), ARMS["categorical"], [], 1000)
    assert set(agent.scores(x).round().unique().tolist()) >= set(VALUES)
    assert agent.scores(x).isfinite().all()


def test_ucb1_index():
    agent, x = taught(UCB1(), ARMS["bernoulli"], [(0, 1), (0, 0), (1, 1), (0, 0), (0, 0)])
    bonus = math.sqrt(2 * math.log(5))
    assert agent.scores(x)[0].tolist() == approx([0.25 + bonus / 2, 1 + bonus, math.inf])


def first_if(a, b):
    return 0.5 if a == b else float(a > b)


def thompson_rule(first, second):
    p = midpoints(0, 1, 400)
    mine, other = (p**wins * (1 - p) ** losses for wins, losses in (first, second))
    return mine @ (other.cumsum() - other / 2) / (mine.sum() * other.sum())


def leader_rule(*arms):
    return first_if(*((wins + 1) / (wins + losses + 2) for wins, losses in arms))


def ucb1_rule(*arms):
    t, pulls = np.sum(arms), [sum(arm) for arm in arms]
    if not all(pulls):
        return first_if(pulls[1], pulls[0])
    return first_if(*(arm[0] / sum(arm) + math.sqrt(2 * math.log(t) / sum(arm)) for arm in arms))


def exact_regret(rule, means, steps):
    """Sums over all histories. `rule` gives arm 0's chance from both arms' (wins, losses)."""

    @cache
    def to_come(*arms):
        if np.sum(arms) == steps:
            return 0
        total, first = 0, rule(*arms)
        for arm, chance in enumerate([first, 1 - first]):
            (wins, losses), mean = arms[arm], means[arm]
            for odds, record in [(mean, (wins + 1, losses)), (1 - mean, (wins, losses + 1))]:
                later = to_come(*arms[:arm], record, *arms[arm + 1 :])
                total += chance * odds * (max(means) - mean + later)
        return total

    return to_come((0, 0), (0, 0))


def test_short_runs_have_their_exactly_computed_regret():
    rules = {"ts": thompson_rule, "greedy": leader_rule, "ucb": ucb1_rule}
    environment = Bernoulli([0.8, 0.4])
    exact = {kind: exact_regret(rule, [0.8, 0.4], 9) for kind, rule in rules.items()}
    for kind in rules:
        result = simulate(environment, build_agent({"kind": kind}, environment.task), 9, 100_000)
        fits = [name for name in rules if abs(result.regret - exact[name]) < 4 * result.regret_se]
        assert fits == [kind]


@pytest.mark.parametrize("kind", ["ts", "ucb", "greedy"])
def test_long_runs_agree_with_an_independent_programs_figure_and_no_other(kind):
    figures = {name: stored(f"bernoulli {name}") for name in ("ts", "ucb", "greedy")}
    environment = Bernoulli([0.6, 0.5])
    result = simulate(environment, build_agent({"kind": kind}, environment.task), 10_000, 300)
    for name, (regret, error) in figures.items():
        agrees = abs(result.regret - regret) < 4 * math.hypot(result.regret_se, error)
        assert agrees == (name == kind)


@pytest.mark.parametrize(
    ("agent", "share"),
    [(ES(30), 1), (ES(30, noise_std=1.0), 0.5), (ConjugateTS(), 0.5)],
    ids=["es", "es told a noise level", "ts"],
)
@pytest.mark.parametrize("kind", ARMS)
def test_sampling_agents_beat_a_uniform_policy_in_every_family(kind, agent, share):
    environment, steps = ARMS[kind], 200
    uniform = steps * (environment.means.max() - environment.means.mean())
    result = simulate(environment, agent, steps, 100)
    assert result.regret + 4 * result.regret_se < share * uniform


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Bernoulli([0.5, 1.1]), "means"),
        (lambda: Bernoulli([]), "means"),
        (lambda: Poisson([-1]), "means"),
        (lambda: Exponential(2.0), "list of numbers"),
        (lambda: GaussianMean([0, 1], noise_std=0), "noise_std"),
        (lambda: GaussianVariance([1, 2], means=[0, 0, 0]), "means"),
        (lambda: GaussianVariance([1, 2], risk=0), "risk"),
        (lambda: Categorical([[0.5, 0.4]], [0, 1]), "sum to 1"),
        (lambda: Categorical([[0.5, 0.5]], [0, 1, 2]), "row of 3"),
        (lambda: Categorical([[0.5, 0.5]], [1, 1]), "differ"),
        (lambda: taught(ConjugateTS([1, 0]), ARMS["bernoulli"], []), "above 0"),
        (lambda: taught(ConjugateTS([0, 0]), ARMS["gaussian"], []), "variance"),
        (lambda: taught(ConjugateTS([1, 1]), ARMS["categorical"], []), "3 numbers"),
        (lambda: taught(ConjugateTS(), Linear(), []), "independent arms only"),
        (lambda: taught(UCB1(), Linear(), []), "independent arms only"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
