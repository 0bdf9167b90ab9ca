"""A large batch does less work than its rows would one at a time, and learns as much."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.schedule import LARGE_BATCH, Schedule

NOISE = 0.3


def log(rows, seed=0):
    """Arm 0 pays |x₀| and arm 1 pays x₁. The last result is both arms' expected rewards."""
    rng = np.random.default_rng(seed)
    x, arms = rng.normal(size=(rows, 3)), rng.integers(2, size=rows)
    means = np.stack([np.abs(x[:, 0]), x[:, 1]], 1)
    return x, arms, means[range(rows), arms] + NOISE * rng.normal(size=rows), means


def in_batches(agent, size, rows, seed=0):
    x, arms, rewards, _ = log(rows, seed)
    for start in range(0, rows, size):
        agent.observe(*(part[start : start + size] for part in (x, arms, rewards)))
    return agent


@pytest.mark.parametrize(("noise_std", "rows"), [(NOISE, 3 * LARGE_BATCH), (None, LARGE_BATCH - 1)])
def test_an_exact_batch_equals_its_rows_one_at_a_time(noise_std, rows):
    batched, single = (
        in_batches(et.EnsembleSampling(et.LinearHead(3, 2), 4, noise_std, seed=0), size, rows)
        for size in (rows, 1)
    )
    torch.testing.assert_close(batched.weights, single.weights, rtol=0, atol=1e-8)


@pytest.mark.parametrize("noise_std", [None, NOISE])
def test_a_network_learns_from_large_batches_what_no_linear_model_can(noise_std):
    """The best line leaves a variance of 1 − 2/π in |x₀|."""
    agent = in_batches(et.EnsembleSampling(et.MLPHead(3, 2), 4, noise_std, seed=0), 500, 1000)
    x, *_, means = log(500, seed=1)
    error = (agent.predict(x).mean(1).numpy() - means)[:, 0] ** 2
    assert error.mean() + 4 * error.std() / len(error) ** 0.5 < (1 - 2 / np.pi) / 4


def test_the_noise_is_measured_within_one_large_batch():
    rng, rows = np.random.default_rng(0), 2000
    x = rng.normal(size=(rows, 3))
    agent = et.EnsembleSampling(et.LinearHead(3, 1), seed=0)
    agent.observe(x, np.zeros(rows), 5 * x[:, 0] + NOISE * rng.normal(size=rows))
    error = NOISE / rows**0.5  # That of a deviation, if as few as half of the rows count.
    assert agent.diagnostics()["noise_std"] == pytest.approx(NOISE, abs=4 * error)


def test_refits_are_left_out_only_where_nothing_needs_them(monkeypatch):
    def refits(head, **options):
        counts = []
        monkeypatch.setattr(et.Model, "refit", lambda own: (counts.append(own.count), refit(own)))
        in_batches(et.EnsembleSampling(head, seed=0, **options), 300, 300)
        return counts

    refit, (of_steps, every) = (
        et.Model.refit,
        (Schedule(n).between(0, 300) for n in Constants.refits),
    )
    assert refits(et.LinearHead(3, 2), solver=et.solvers.SGD(0.003)) == of_steps
    assert refits(et.LinearHead(3, 2)) == [37, 300]
    some = refits(et.MLPHead(3, 2))
    assert set(some) <= set(every) and some[-1] == every[-1] and len(some) <= 0.7 * len(every)


def test_a_solver_that_trains_once_for_each_batch_loses_no_step():
    def agent():
        solver = et.solvers.Adam(steps=8, interval=LARGE_BATCH)
        return et.EnsembleSampling(et.MLPHead(3, 2), 4, NOISE, solver, seed=0)

    batched, single = (in_batches(agent(), size, LARGE_BATCH) for size in (LARGE_BATCH, 1))
    torch.testing.assert_close(batched.weights, single.weights)
    assert not torch.allclose(batched.weights, agent().weights)
