"""Questions about what the rows have not shown: far-off values, and columns that never varied."""

import numpy as np
import pytest
import torch

import ensemble_torch as et

HEADS = {"linear": et.LinearHead, "mlp": lambda features: et.MLPHead(features, None, (16,))}
both_heads = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


def fitted(head, x, reward, **settings):
    agent = et.EnsembleSampling(head(x.shape[1]), seed=0, **settings)
    return agent.fit(x[:, None], np.zeros(len(x)), reward)


def line(rows=400):
    rng = np.random.default_rng(0)
    x = rng.random((rows, 1))
    return x, 2 * x[:, 0] + 0.1 * rng.normal(size=rows)


def widths(agent, x):
    low, high = agent.interval(x)
    return (high - low).tolist()


@pytest.mark.parametrize("wild", [None, 99_999])
def test_a_linear_head_extrapolates_as_least_squares_does(wild):
    (x, reward), far = line(), np.array([[-3.0], [2.0], [3.0], [5.0]])
    design, probe = (np.c_[part, np.ones(len(part))] for part in (x, far))
    mean = probe @ np.linalg.lstsq(design, reward)[0]
    std = 0.1 * np.sqrt(np.diag(probe @ np.linalg.inv(design.T @ design) @ probe.T))
    if wild:  # It is learned at 1.5, the edge of the others' margin.
        x, reward = np.r_[x, [[wild]]], np.r_[reward, 3]
    agent = fitted(et.LinearHead, x, reward, members=2000)
    members = agent.predict(far).numpy()
    assert (np.abs(members.mean(0) - mean) < std).all()
    # The noise is measured on about half of the rows.
    assert members.std(0) == pytest.approx(std, rel=4 / np.sqrt(400))
    assert agent.probabilities(far).tolist() == [0, 0, 0, 1]


@both_heads
def test_an_interval_widens_with_the_distance_from_the_rows(head):
    near, far, farther = widths(fitted(head, *line()), [[0.5], [5.0], [50.0]])
    assert farther > 5 * far > 15 * near


@both_heads
@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "poisson"])
def test_the_farthest_question_has_an_answer(head, likelihood):
    x, reward = line(100)
    agent = fitted(head, x, reward > 1, likelihood=likelihood)
    far = [[-1e30], [0.5], [1e30]]
    assert agent.predict(far).isfinite().all()
    assert agent.probabilities(far).sum() == pytest.approx(1)


@both_heads
@pytest.mark.parametrize(("usual", "new"), [(0, 1e-9), (0.5, 0), (1.7e9, 1.7e9 + 60)])
def test_a_new_value_in_a_column_that_never_varied_widens_the_interval(head, usual, new):
    x, reward = line()
    agent = fitted(head, np.c_[x, np.full(len(x), usual)], reward, members=200)
    known, unknown = widths(agent, [[0.5, usual], [0.5, new]])
    assert unknown > 3 * known


@pytest.mark.parametrize("code", [99_999.0, -999.0])
def test_a_code_that_repeats_is_read_as_it_was_learned_and_other_values_are_not(code, tmp_path):
    x, reward = line()
    x[::50] = code
    fitted(et.LinearHead, x, reward).save(tmp_path / "agent")
    agent = et.load(tmp_path / "agent")
    at_code, at_5, at_9 = agent.predict([[code], [5.0], [9.0]]).mean(0)
    assert -1 < at_code < 3 < at_5 < at_9 - 3
    member = agent.member(0)(torch.tensor([[code]], dtype=torch.float64))
    torch.testing.assert_close(member, agent.predict([[code]])[0])


@both_heads
@pytest.mark.parametrize(("likelihood", "most"), [("bernoulli", 0.99), ("poisson", 100)])
def test_two_rows_that_happen_to_lie_close_do_not_make_a_rate_extreme(head, likelihood, most):
    x, reward = np.array([[0.5], [0.501]]), np.array([0.0, 1.0])
    rates = fitted(head, x, reward, likelihood=likelihood, members=200).predict([[0.0], [1.0]])
    assert ((rates > 0.01) & (rates < most)).double().mean() > 0.2


def test_the_log_odds_of_many_rows_are_extrapolated():
    x, rng = line()[0], np.random.default_rng(1)
    agent = fitted(et.LinearHead, x, rng.random(400) < 0.3 + 0.4 * x[:, 0], likelihood="bernoulli")
    steps = agent.predict([[0.0], [3.0], [6.0]]).logit().diff()
    assert steps[:, 1].tolist() == pytest.approx(steps[:, 0].tolist(), rel=1e-3)
