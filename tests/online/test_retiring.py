"""An agent whose arms come and go does not grow."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import ensemble_torch as et
from ensemble_torch.solvers import LastLayer, Newton

X = np.random.default_rng(0).normal(size=(600, 2))
AGENTS = {
    "linear": lambda arms: (et.LinearHead(2, arms), {}),
    "known": lambda arms: (et.LinearHead(2, arms), {"noise_std": 0.5}),
    "known-forgetting": lambda arms: (et.LinearHead(2, arms), {"noise_std": 1, "forgetting": 0.01}),
    "newton": lambda arms: (et.LinearHead(2, arms), {"solver": Newton()}),
    "mlp": lambda arms: (et.MLPHead(2, arms, (8,)), {}),
    "thinned": lambda arms: (et.MLPHead(2, arms, (8,)), {"solver": LastLayer(capacity=100)}),
    "forgetting": lambda arms: (et.MLPHead(2, arms, (8,)), {"forgetting": 0.02}),
    "clicks": lambda arms: (et.MLPHead(2, arms, (8,)), {"likelihood": "bernoulli"}),
    "adam": lambda arms: (et.MLPHead(2, arms, (8,)), {"solver": "adam"}),
    "optimizer": lambda arms: (et.MLPHead(2, arms, (8,)), {"optimizer": "RMSprop"}),
    "prior-network": lambda arms: (et.PriorNetworkHead(2, arms), {}),
    "module": lambda arms: (et.ModuleHead(lambda: network(arms), 2, arms), {}),
}


def network(arms):
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, arms))


def taught(name, arms, rows=150):
    head, settings = AGENTS[name](arms)
    agent, played = et.EnsembleSampling(head, seed=0, **settings), np.arange(rows) % arms
    agent.observe(X[:rows], played, (X[:rows, 0] > 0) * played / arms)
    return agent


def saved(agent):
    agent.save(file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize("name", AGENTS)
def test_freeing_arms_leaves_the_others_as_they_were_and_survives_a_save(name):
    agent, retired = taught(name, 16), [9, 0, 4, 1, 2, 3, 5, 6, 7, 10, 11, 12, 14]
    before, is_freed = agent.predict(X[:3]), np.isin(range(16), retired[:3])
    agent.retire_arm(retired)
    after = agent.predict(X[:3])
    assert after[..., is_freed].isnan().all() and agent.arms == 16 and "arms=16" in repr(agent)
    torch.testing.assert_close(after[..., ~is_freed], before[..., ~is_freed], atol=1e-5, rtol=0)
    own = agent.member(1)(torch.from_numpy(X[:3]))
    torch.testing.assert_close(own, after[:, 1], equal_nan=True, atol=1e-5, rtol=0)

    assert agent.add_arm() == 16
    twin = et.load(saved(agent), head=AGENTS[name](16)[0] if name == "module" else None)
    for each in (agent, twin):
        for x in X[150:].reshape(-1, 15, 2)[:4]:
            decision = each.act(x)
            assert set(decision.action.tolist()) <= {8, 13, 15, 16}
            each.update(decision, decision.action == 13)
    assert torch.equal(agent.predict(X).nan_to_num(), twin.predict(X).nan_to_num())


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_the_rows_of_the_arms_that_stay_are_still_theirs_at_the_next_refit(name):
    agent = et.EnsembleSampling(AGENTS[name](30)[0], seed=0)
    agent.observe(X[:510], np.arange(510) % 30, np.arange(510) % 30)
    agent.retire_arm([arm for arm in range(30) if arm % 6 != 5])
    agent.observe(X[:4], [5, 0, 11, 1], [5, 1000, 11, -1000])  # A refit is due at 512 rows.
    means = agent.predict(X).mean((0, 1))[5::6]
    assert means.tolist() == pytest.approx([5, 11, 17, 23, 29], abs=0.5)


def test_a_freed_arm_keeps_its_index_and_its_name_and_its_late_rewards_count():
    names = [f"offer {n}" for n in range(14)]
    agent = et.EnsembleSampling(et.LinearHead(0, names), noise_std=0.1, seed=0)
    late = agent.act(mask=["offer 0"])
    agent.retire_arm(names[:12])
    before = agent.weights
    agent.update(late, 1.0)
    assert agent.arm_names == tuple(names) and agent.diagnostics()["rewards/offer 0"] == 1
    assert before[:, :2].isnan().all() and torch.equal(agent.weights[:, 2:], before[:, 2:])
    agent.observe(None, "offer 2", 7.0)  # One of the ten latest, which is still learned.
    assert agent.predict()[:, 2].mean() == pytest.approx(7, abs=0.3)

    offsets = 100.0 * (np.arange(14) == 12)
    decision = agent.act(offsets=offsets, keep_candidates=True)
    assert (decision.action, decision.arm, decision.probability) == (12, "offer 12", 1)
    assert decision.mask.tolist() == [False] * 12 + [True] * 2
    assert decision.offsets.tolist() == offsets.tolist()
    assert agent.probabilities(mask=names[::13]).tolist() == [0] * 13 + [1]
    assert agent.act(top_k=2, offsets=offsets).arm == ["offer 12", "offer 13"]


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_three_hundred_retired_arms_do_not_make_the_file_five_times_as_large(name):
    agent = taught(name, 10)
    size = len(saved(agent).getvalue())
    for arm in range(300):
        agent.observe(X[arm], agent.add_arm(), X[arm, 1])
        agent.retire_arm(arm)
    assert len(saved(agent).getvalue()) < 5 * size and agent._model.head.outputs == 20


def test_a_head_of_the_users_keeps_every_arm_where_it_is():
    class Own(et.LinearHead):
        def priors(self):
            return {"weight": et.Gaussian(torch.arange(self.outputs)[:, None].repeat(1, 3) / 9, 1)}

    agent = et.EnsembleSampling(Own(2, 14), seed=0)
    agent.retire_arm(range(13))
    assert agent.predict(X[0]).isfinite().all() and agent.act(X[0]).action == 13


@pytest.mark.parametrize("base", [et.LinearHead, et.MLPHead])
def test_a_subclass_that_changes_nothing_frees_arms_and_is_as_quick(base):
    class Mine(base):
        label = "mine"

        def __init__(self):
            super().__init__(2, 14)

        def describe(self):
            return self.label

    class Squashing(base):
        def embed(self, x):
            return super().embed(x.tanh())  # An array has no such method.

    mine, plain = (et.EnsembleSampling(head, seed=0) for head in (Mine(), base(2, 14)))
    squashing = et.EnsembleSampling(Squashing(2, 14), seed=0)
    for agent in mine, plain, squashing:
        agent.retire_arm(range(13))
        agent.update(agent.act(X[0]), 1.0)
    assert mine._model.takes_arrays and mine._model.head.outputs == 11
    torch.testing.assert_close(mine.predict(X), plain.predict(X), equal_nan=True, rtol=0, atol=0)
    assert not squashing._model.takes_arrays
