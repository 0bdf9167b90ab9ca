"""Each formula against a value worked by hand or in closed form."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import stats

from ensemble_torch import Gaussian, Streams, theory
from ensemble_torch.theory import linear_bounds
from ensemble_torch.theory.applicable import every_step
from ensemble_torch.theory.mismatch import smoothed
from ensemble_torch.theory.posterior import RewardLaw

# The actions' prior variances are 2, 4 and 5, and their means 1, −4 and −1. σ is 2.
SKEWED = [[1, 0], [0, 2], [1, 1]], [1, -2], [[2, 1], [1, 1]], 2.0
# The best corner has θ's signs, so the entropy and η have closed forms.
CORNERS = [[1, 1], [1, -1], [-1, 1], [-1, -1]], [1.0, -1.5], [4.0, 1.0], 0.5


def prior_law(actions, mean, cov):
    actions = torch.tensor(actions, dtype=torch.float64)[None]
    return RewardLaw.of_prior(actions, Gaussian.parse(mean, cov, actions.shape[2]))


def test_iota_and_kappa():
    bound = theory.ensemble_bound(*SKEWED, members=50, steps=20)
    assert bound.iota == approx(math.sqrt(2 * (5 + 4)))
    assert bound.kappa == approx(2 * math.sqrt((4 * math.log(3) + 5) * 5 + 16 + 4))


def test_entropy_and_eta_match_their_closed_forms():
    bound = theory.ensemble_bound(*CORNERS, members=50, steps=20)
    entropy = sum(stats.bernoulli(stats.norm.cdf(z)).entropy() for z in (0.5, 1.5))
    cross = stats.foldnorm(0.5, scale=2).mean() * stats.foldnorm(1.5).mean()
    eta = 2 * math.sqrt((1 + 4) + (2.25 + 1) + 2 * cross + 0.25)
    assert abs(bound.entropy - entropy) < 4 * bound.entropy_error < 0.02 * entropy
    assert abs(bound.eta - eta) < 4 * bound.eta_error < 0.02 * eta


def test_duplicate_actions_share_their_chance():
    bound = theory.ensemble_bound([[1], [1], [-1]], 0, 1, 1, members=1, steps=1)
    assert abs(bound.entropy - 1.5 * math.log(2)) < 4 * bound.entropy_error


@pytest.mark.parametrize("name", ["eta", "entropy"])
def test_a_reported_error_is_the_spread_of_repeated_estimates(name):
    prior, random, repeats = prior_law(*CORNERS[:3]), Streams(0).open("test"), 200
    estimate = {
        "eta": lambda: linear_bounds.eta(prior, 0.5, 4000, random),
        "entropy": lambda: linear_bounds.entropy(prior, 4000, random),
    }[name]
    values, errors = np.array([estimate() for _ in range(repeats)]).T
    assert values.std() / errors.mean() == approx(1, abs=4 / math.sqrt(2 * repeats))


def test_theorem_1():
    bound = theory.ensemble_bound(*SKEWED, members=50, steps=20)
    assert bound.thompson_term == approx(math.sqrt(18 * 2 * 20 * bound.entropy))
    assert bound.mismatch_term == approx(16.3673 * 20 * math.sqrt(3 * math.log(6000) / 50), 1e-5)
    assert bound.total == bound.thompson_term + bound.mismatch_term


def test_theorem_2():
    bound = theory.mismatch_bound(*SKEWED, mismatch=[1, 0.25, 0.04, 0, 0.01])
    assert bound.thompson_term == approx(math.sqrt(18 * 2 * 5 * bound.entropy))
    assert bound.mismatch_term == approx(bound.eta * (1 + 0.5 + 0.2 + 0.1))


def test_constants_of_several_action_sets_are_root_mean_squares():
    sets = [[[1.0], [-1.0]], [[3.0], [-3.0]]]
    bound = theory.ensemble_bound(sets, 2, 1, 1, members=1, steps=1)
    assert bound.iota == approx(math.sqrt(2 * (5 + 1)))
    assert bound.kappa == approx(2 * math.sqrt((4 * math.log(2) + 5) * 5 + 20 + 1))


def test_lemma_4_and_its_sanov_step():
    assert theory.kl_bound(actions=3, members=50, steps=9) == approx(0.06 * math.log(3000))
    assert theory.sanov_bound(2, members=99, steps=9, epsilon=0.2) == approx(1e6 * math.exp(-19.8))
    assert theory.sanov_bound(1000, members=99, steps=9, epsilon=0.2) == 1


def test_matching_members_is_the_smallest_size_whose_term_is_no_larger():
    problem = linear_bounds.constants(*SKEWED)
    members = linear_bounds.matching_members(problem, 100)
    terms = [linear_bounds.ensemble_term(problem, size, 100) for size in (members, members - 1)]
    assert terms[0] <= linear_bounds.thompson_term(problem, 100) < terms[1]
    assert linear_bounds.matching_members(linear_bounds.constants([[1]], 0, 1, 1), 100) is None


@pytest.mark.parametrize(
    ("count", "features", "mean"), [(1, 1, 0), (1, 3, 30), (2, 5, 1), (20, 3, 0), (20, 3, 30)]
)
def test_eta_is_at_most_kappa(count, features, mean):
    random = np.random.default_rng(count)
    actions, root = random.normal(size=(count, features)), random.normal(size=(features, features))
    prior = mean * random.normal(size=features), root @ root.T + np.eye(features)
    problem = linear_bounds.constants(actions, *prior, 0.5)
    assert problem.eta <= problem.kappa + 4 * problem.eta_error


def test_divergences():
    p, q = [0.64, 0.36, 0], [0.25, 0.25, 0.5]
    forward = 0.64 * math.log(2.56) + 0.36 * math.log(1.44)
    assert theory.hellinger(p, q) == approx(0.3**2 + 0.1**2 + 0.5)
    assert theory.hellinger([1, 0], [0, 1]) == 2
    assert theory.kl(p, q) == approx(forward)
    assert theory.kl(q, p) == math.inf
    assert theory.min_kl([p, q], [q, p]).tolist() == approx([forward, forward])


def test_hellinger_is_at_most_either_kl():
    p, q = np.random.default_rng(0).dirichlet([0.5] * 4, (2, 1000))
    assert (theory.hellinger(p, q) <= theory.min_kl(p, q)).all()


def test_a_count_of_zero_gives_a_finite_kl():
    estimate = smoothed(torch.tensor([1.0, 0.0]), draws=9)
    assert theory.kl([0, 1], estimate) == approx(math.log(20))


def test_regret_split():
    # Action 0 is best in 3 draws of 4. The means are 3 and 1, or 11/3 and 2 given that it is best.
    split = theory.regret_split([0.25, 0.75], [[3, 0], [1, 2], [5, 1], [3, 1]])
    root = math.sqrt(3)
    assert split.g == approx(5 * root / 12)
    assert split.d == approx((root - 1) / 2 * (4 * root / 3 + 0.5))


def test_g_plus_d_is_the_expected_regret():
    random = np.random.default_rng(0)
    law = random.dirichlet([1] * 4, 6)
    # Whole numbers make ties, and the last action is never the best.
    rewards = random.integers(0, 5, (6, 200, 4)) + np.array([0, 1, 0, -10])
    split = theory.regret_split(law, rewards)
    regret = rewards.max(2).mean(1) - (law * rewards.mean(1)).sum(1)
    assert (split.g + split.d).numpy() == approx(regret)


def test_thompson_sampling_pays_g_alone_within_the_reported_errors():
    theta = np.random.default_rng(0).normal(size=(400, 1000, 1))
    split = theory.regret_split(np.full((400, 2), 0.5), theta * [1, -1])
    for estimates, errors, truth in [
        (split.g, split.g_error, math.sqrt(2 / math.pi)),
        (split.d, split.d_error, 0),
    ]:
        assert abs(estimates.mean() - truth) < 4 * estimates.std() / math.sqrt(400) + 1 / 1000
        assert 0.5 < errors.mean() / estimates.std() < 5


def test_the_posterior_follows_bayes_rule_one_reward_at_a_time():
    actions, mean, cov, noise_std = (np.array(part, float) for part in SKEWED)
    for action, reward in [(0, 3.0), (2, -1.0), (0, 0.5)]:
        a, precision = actions[action], np.linalg.inv(cov)
        cov = np.linalg.inv(precision + np.outer(a, a) / noise_std**2)
        mean = cov @ (precision @ mean + reward * a / noise_std**2)
    pulls, totals = torch.tensor([[[2, 0, 1]], [[3.5, 0, -1]]], dtype=torch.float64)
    law = prior_law(*SKEWED[:3]).given(pulls, totals, 2.0)
    assert law.mean[0].numpy() == approx(actions @ mean)
    assert (law.root @ law.root.mT)[0].numpy() == approx(actions @ cov @ actions.T)


def test_unmeasured_steps_take_the_larger_neighbour():
    steps, measured = np.array([1, 2, 3, 5, 7]), np.array([0.5, 0.1, np.nan, 0.3, np.nan])
    assert every_step(steps, measured).tolist() == [2, 0.5, 0.1, 0.3, 0.3, 0.3, 2]


def test_arm_bounds():
    log = math.log(100)
    assert theory.two_arm_bound([0.2, 0.7], 100) == approx(0.5 * (160 * log + 768 + 18))
    expected = 8 * log * (2 + 10) + (1 + math.pi**2 / 3) * 0.6
    assert theory.ucb1_bound([0.2, 0.7, 0.6, 0.7], 100) == approx(expected)
    assert theory.two_arm_bound([0.5, 0.5], 100) == 0


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.ensemble_bound, (*SKEWED, 0, 10), "members"),
        (theory.ensemble_bound, (*SKEWED, 10, 2.5), "steps"),
        (theory.ensemble_bound, ([1, 2], 0, 1, 1, 10, 10), "actions"),
        (theory.ensemble_bound, ([[1, 2]], [0, 0, 0], 1, 1, 10, 10), "prior_mean"),
        (theory.ensemble_bound, ([[1, 2]], 0, [[1, 2], [2, 1]], 1, 10, 10), "prior_cov"),
        (theory.ensemble_bound, ([[1, 2]], 0, 1, 0, 10, 10), "noise_std"),
        (theory.mismatch_bound, (*SKEWED, [0.1, -0.1]), "mismatch"),
        (theory.kl_bound, (2, 10, -1), "steps"),
        (theory.sanov_bound, (2, 10, 1, -0.1), "epsilon"),
        (theory.hellinger, ([1, 0], [1, 0, 0]), "one shape"),
        (theory.kl, ([3, 1], [0.5, 0.5]), "sum to 1"),
        (theory.regret_split, ([0.5, 0.5], [1, 2]), "axis of draws"),
        (theory.two_arm_bound, ([0.1, 0.2, 0.3], 10), "two arms"),
        (theory.ucb1_bound, ([0.1, 1.2], 10), "means"),
        (theory.naive_search, ([0.1, 0.2], 0, 0.1), "epsilon"),
        (theory.median_elimination, ([0.1, 0.2], 0.1, 0), "delta"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
