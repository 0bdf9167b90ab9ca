"""Without arms, a log may have only the candidates that were played."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import ensemble_torch as et

X, CONTEXT = np.random.default_rng(0).normal(size=(2, 30, 3))
REWARDS = X[:, 0] * CONTEXT[:, 0]


def pair(head):
    return [et.EnsembleSampling(head, 3, seed=0) for _ in "ab"]


@pytest.mark.parametrize("method", ["fit", "observe"])
@pytest.mark.parametrize("context", [None, CONTEXT])
def test_each_row_is_a_list_of_one_candidate(method, context):
    agents = pair(et.LinearHead(3, context=0 if context is None else 3))
    weight = 1.0 + np.arange(30) % 2
    getattr(agents[0], method)(X, None, REWARDS, context=context, weight=weight)
    getattr(agents[1], method)(X[:, None], [0] * 30, REWARDS, context=context, weight=weight)
    assert torch.equal(agents[0].weights, agents[1].weights)
    assert agents[0].diagnostics()["rewards"] == 30


@pytest.mark.parametrize("head", [et.MLPHead(3), et.ModuleHead(lambda: torch.nn.Linear(3, 1), 3)])
def test_a_single_row_and_a_data_set_are_taken_too(head):
    agent, plain = pair(head)
    agent.observe(X[0], None, 1.0)
    plain.observe(X[:1], 0, 1.0)
    assert torch.equal(agent.predict(X), plain.predict(X))
    agent, plain = pair(et.LinearHead(3))
    agent.fit(TensorDataset(torch.tensor(X), torch.tensor(REWARDS)))
    assert torch.equal(agent.weights, plain.fit(X, None, REWARDS).weights)


def test_a_tables_rewards_may_be_named_or_given():
    table = pd.DataFrame({"base": ["K", "Cs"] * 15, "heat": 100 + 10 * X[:, 0]})
    table["yield"] = table.heat / 2 + 10 * (table.base == "K")
    encoding = et.TableEncoding.fit(table, ignore=["yield"])
    for rewards in ("yield", table["yield"]):
        agent = et.EnsembleSampling(et.LinearHead(encoding.features), seed=0, encoding=encoding)
        agent.fit(table, None, rewards)
        np.testing.assert_allclose(agent.predict(table).mean(0), table["yield"], atol=1)


@pytest.mark.parametrize(
    ("head", "x", "rewards", "message"),
    [
        (et.LinearHead(3, 2), X, REWARDS, "needs the action"),
        (et.LinearHead(3), X, REWARDS[:5], "reward"),
        (et.LinearHead(3), X.reshape(10, 3, 3), REWARDS[:10], "shape"),
        (et.LinearHead(3), X.reshape(10, 3, 3), REWARDS, "shape"),
        (et.LinearHead(3, context=3), X, REWARDS, "needs context="),
    ],
)
def test_a_log_that_needs_more_is_refused(head, x, rewards, message):
    agent = et.EnsembleSampling(head, seed=0)
    with pytest.raises(ValueError, match=message):
        agent.fit(x, None, rewards)
    assert agent.diagnostics()["rewards"] == 0
