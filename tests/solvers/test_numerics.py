"""Data that breaks careless arithmetic, and paths that must give the same numbers."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from peek import head_weights

import ensemble_torch as et
from ensemble_torch.model.draws import Draws
from ensemble_torch.solvers import Adam


def ill_conditioned_errors(method, forgetting=0.0, dtype=None):
    """How far the members are from a batch solve after 20,000 rows.

    First each member's own error, in posterior deviations; then the error of their mean and
    covariance, in standard errors.
    """
    rows, members, std, variance = 20_000, 100, 0.5, 4.0
    rng = np.random.default_rng(0)
    large, gap, small = rng.normal(size=(3, rows))
    x = np.stack([1e5 * large, 1e5 * large + 1e-2 * gap, 1e-3 * small], 1)
    rewards = x @ [1.5, -0.5, 2.0] + std * rng.normal(size=rows)
    head = et.LinearHead(3, prior_cov=variance)
    agent = et.EnsembleSampling(head, members, std, seed=0, dtype=dtype, forgetting=forgetting)
    getattr(agent, method)(x[:, None], np.zeros(rows), rewards)

    root_weight = (1 - forgetting) ** (np.arange(rows)[::-1, None] / 2)
    q, r = np.linalg.qr(np.vstack([root_weight * x / std, np.eye(3) / variance**0.5]))
    exact = q[:rows].T @ (root_weight * rewards[:, None] / std)
    draws = np.vstack([agent.perturbations.numpy() / std, agent.anchors.numpy().T / variance**0.5])
    white = r @ agent.weights.numpy().T - exact
    second = (white @ white.T / members - np.eye(3)) / np.sqrt(1 + np.eye(3))
    moments = np.abs(np.append(white.mean(1), second)).max() * members**0.5
    return np.abs(white - q.T @ draws).max(), moments


@pytest.mark.parametrize(
    ("method", "forgetting"), [("observe", 0.0), ("fit", 0.0), ("fit", 0.0001)]
)
def test_ill_conditioned_updates_match_a_batch_solve(method, forgetting):
    each_member, moments = ill_conditioned_errors(method, forgetting)
    assert each_member < 0.01
    assert moments < 4


@pytest.mark.filterwarnings("ignore::ensemble_torch.EnsembleWarning")
def test_the_ill_conditioned_check_rejects_single_precision():
    each_member, moments = ill_conditioned_errors("fit", dtype="float32")
    assert not each_member < 0.01 and not moments < 4


@pytest.mark.parametrize("head", [et.LinearHead, et.RandomFeaturesHead, et.MLPHead])
@pytest.mark.parametrize("noise_std", [None, 0.5])
@pytest.mark.parametrize("rewards", [[0.0, 0.0, 0.0], [1.0, -2.0, 4.0]])
def test_one_observation_per_arm_with_a_constant_column(head, noise_std, rewards):
    agent = et.EnsembleSampling(head(4, arms=3), 7, noise_std, seed=0)
    x = np.array([[0.1, 0.0, 1.0, -2.0], [0.1, 0.0, 3.0, 0.5], [0.1, 0.0, -1.0, 0.5]])
    agent.observe(x, [0, 1, 2], rewards)
    # The first two columns vary for the first time here.
    scores = agent.predict(np.vstack([x, [0.2, 1.0, 0.0, 0.0], [0.1 + 1e-15, 0.0, 0.0, 0.0]]))
    assert scores.abs().max() < 100
    assert scores.std(1).min() > 0


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("forgetting", [0.0, 0.1])
def test_one_run_many_runs_and_a_batch_get_the_same_update(outputs, forgetting):
    def members(runs, size):
        head = et.LinearHead(4, outputs, [1, 0, -1, 2], 2 * np.eye(4) + 0.5)
        draws = Draws(given_anchors=np.random.default_rng(0).normal(size=(7, 5 * outputs)))
        model = et.Model(head, runs, et.Streams(0), 7, 0.6, forgetting=forgetting, draws=draws)
        for piece in zip(*(part[:runs].split(size, 1) for part in rows), strict=True):
            model.learn(*piece)
        return model.solver.weights["weight"][0], model.solver.layers.recursion.root[0]

    random = et.Streams(1).open("rows")
    rows = [random.normal(2, 30, 4), random.integers(outputs, 2, 30)]
    rows += [random.normal(2, 30), random.normal(2, 30, 7)]
    weights, root = members(1, 1)
    for other_weights, other_root in [members(2, 1), members(1, 3), members(1, 30), members(2, 20)]:
        torch.testing.assert_close(other_weights, weights, rtol=0, atol=1e-11)
        torch.testing.assert_close(other_root @ other_root.mT, root @ root.mT, rtol=0, atol=1e-11)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
@pytest.mark.parametrize(
    ("head", "options"),
    [
        (et.LinearHead(4, 3), {"noise_std": 0.5}),
        (et.LinearHead(4, 3), {}),
        (et.LinearHead(4, 3), {"forgetting": 0.05}),
        (et.MLPHead(4, 3, (6,)), {}),
        (et.MLPHead(4, 3, (6,)), {"solver": Adam(batch_size=8)}),
        (et.MLPHead(4, 3, (6,)), {"solver": Adam(batch_size=8, capacity=15), "forgetting": 0.05}),
        (et.MLPHead(4, 3, (6,)), {"likelihood": "bernoulli"}),
    ],
    ids=["paper", "own units", "forgetting", "last layer", "mlp", "full replay", "clicks"],
)
def test_a_copy_continues_identically_and_apart(clone, head, options):
    def play(agent, seed):
        rng, decisions = np.random.default_rng(seed), []
        for x in rng.normal(size=(20, 4)):
            decisions.append(agent.act(x))
            agent.update(decisions[-1], rng.random())
        return decisions

    agent = et.EnsembleSampling(head, 5, seed=0, **options)
    play(agent, 0)
    twin, before = clone(agent), head_weights(agent)
    decisions = play(twin, 1)
    assert torch.equal(head_weights(agent), before) and not torch.equal(head_weights(twin), before)
    assert play(agent, 1) == decisions
    assert torch.equal(head_weights(agent), head_weights(twin))


def test_a_copy_for_another_process_shares_no_memory():
    agent = et.EnsembleSampling(et.LinearHead(1, 2), noise_std=0.5, seed=0)
    before = agent.weights
    twin = pickle.loads(ForkingPickler.dumps(agent))
    twin.observe([1.0], 0, 100.0)
    assert torch.equal(agent.weights, before) and not torch.equal(twin.weights, before)
