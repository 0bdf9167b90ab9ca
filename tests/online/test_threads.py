"""Acting while another thread learns, and forking meanwhile."""

import copy
import math
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import ensemble_torch as et
from ensemble_torch.model import finding
from ensemble_torch.model.solvers.last_layer import LastLayer
from ensemble_torch.model.solvers.layers import Layers
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.solvers import Adam

X = np.random.default_rng(0).normal(size=(512, 3))
ROWS = X, np.arange(512) % 2, X[:, 0]
PATIENCE = 60  # Seconds, after which a thread counts as hung.
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def rows(start, stop):
    return [part[start:stop] for part in ROWS]


@contextmanager
def stopped_after(monkeypatch, owner, name, work):
    """Runs `work` in another thread, and holds it up once that function has returned."""
    real, arrived, may_go = getattr(owner, name), threading.Event(), threading.Event()

    def held_up(*arguments):
        result = real(*arguments)
        arrived.set()
        assert may_go.wait(PATIENCE)
        return result

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(owner, name, held_up)
        done = pool.submit(work)
        try:
            assert arrived.wait(PATIENCE)
            yield pool
        finally:
            may_go.set()
        done.result()


@pytest.mark.parametrize(
    ("head", "settings", "step"),
    [
        (et.LinearHead(3, 2), {}, (finding, "measure")),
        (et.LinearHead(3, 2), {}, (Layers, "redraw")),
        (et.MLPHead(3, 2), {"likelihood": "bernoulli"}, (Layers, "redraw")),
        (
            et.MLPHead(3, 2, prior_cov=1),
            {"noise_std": 1, "solver": "last-layer"},
            (LastLayer, "refresh"),
        ),
        (et.ModuleHead(network, 3, 2), {}, (Layers, "redraw")),
    ],
)
def test_act_has_the_old_members_until_the_new_ones_are_whole(monkeypatch, head, settings, step):
    agent, clicks = et.EnsembleSampling(head, seed=0, **settings), X[:64, 0] > 0
    agent.observe(*rows(0, 63)[:2], clicks[:63])
    unrefitted, alone, last = copy.deepcopy(agent), copy.deepcopy(agent), (X[63], 1, clicks[63])
    unrefitted._model._next_refit = math.inf
    unrefitted.observe(*last), alone.observe(*last)
    with stopped_after(monkeypatch, *step, lambda: agent.observe(*last)) as pool:
        during = pool.submit(agent.predict, X[:5]).result(PATIENCE)
        pool.submit(agent.act, X[0]).result(PATIENCE)
    torch.testing.assert_close(during, unrefitted.predict(X[:5]))
    assert torch.equal(agent.predict(X[:5]), alone.predict(X[:5]))
    assert not torch.allclose(during, alone.predict(X[:5]))


def test_a_second_learner_and_a_save_wait_for_the_refit(monkeypatch, tmp_path):
    agent = et.EnsembleSampling(et.LinearHead(3, 2), seed=0)
    with stopped_after(monkeypatch, Layers, "redraw", lambda: agent.fit(*rows(0, 8))) as pool:
        saving = pool.submit(agent.save, tmp_path / "agent")
        with pytest.raises(TimeoutError):
            saving.result(0.2)
    assert et.load(tmp_path / "agent").diagnostics()["rewards"] == 8


@pytest.mark.parametrize(
    ("head", "solver"),
    [
        (et.MLPHead(3, 2), None),
        (et.MLPHead(3, 2), Adam()),
        (et.ModuleHead(network, 3, 2), None),
        (et.BackboneHead(network, 3, 2, trained=True), None),
    ],
)
def test_what_is_learned_does_not_depend_on_the_threads_that_act(head, solver):
    agent, alone = (et.EnsembleSampling(head, solver=solver, seed=0) for _ in range(2))

    def teach(learner):
        for start, stop in ((0, 1), (1, 40), (40, 41), (41, 200)):
            learner.observe(*rows(start, stop))

    with ThreadPoolExecutor(1) as pool:
        learning, decisions = pool.submit(teach, agent), 0
        while not learning.done():
            decisions += len(agent.act(X[:4]).action) // 4
    learning.result(), teach(alone)
    assert decisions > 10 and torch.equal(agent.predict(X), alone.predict(X))


def exits_well(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


@contextmanager
def repeating(work):
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [work() for _ in iter(done.is_set, True)])
        try:
            yield
        finally:
            done.set()
    running.result()


@forks
@pytest.mark.parametrize("head", [et.MLPHead(3, 2), et.ModuleHead(network, 3, 2)])
def test_a_child_that_is_forked_during_learning_has_a_whole_agent(head):
    other, agent, newer = (et.EnsembleSampling(head, seed=0) for _ in range(3))
    agent.listeners.append(lambda *_: newer.act(X[0]))  # Locks that are taken in the wrong order.

    def check():
        model = agent._model
        assert model.count == model.solver.network.replay.count == agent.diagnostics()["rewards"]
        agent.update(agent.act(X[0]), 1.0), other.observe(*rows(0, 4))

    with repeating(lambda: agent.observe(*rows(0, 8))):
        assert all(exits_well(check) for _ in range(4))


@forks
def test_a_child_can_build_modules_whoever_had_the_global_generators():
    def borrow():
        with seeded(0):
            threading.Event().wait(0.01)

    with repeating(borrow):
        assert all(exits_well(lambda: et.nn.Ensemble(network, 2)) for _ in range(3))


@forks
def test_a_data_loader_forks_within_fit_while_another_agent_learns():
    agent, busy = map(et.EnsembleSampling, (et.LinearHead(3, 2), et.ModuleHead(network, 3, 2)))
    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, rows(0, 20)))
    with repeating(lambda: busy.observe(*rows(0, 8))):
        agent.fit(torch.utils.data.DataLoader(data, 5, num_workers=1))
    assert agent.diagnostics()["rewards"] == 20


def test_act_goes_on_while_the_networks_take_a_step(monkeypatch):
    agent = et.EnsembleSampling(et.ModuleHead(network, 3, 2), seed=0)
    agent.observe(*rows(0, 67))
    with stopped_after(monkeypatch, Adam, "step", lambda: agent.observe(*rows(67, 68))) as pool:
        during = pool.submit(agent.predict, X[:5]).result(PATIENCE)
    assert torch.equal(during, agent.predict(X[:5]))


@pytest.mark.parametrize("agent", [et.agents.ES(head="mlp", solver="adam"), et.agents.Hypermodel()])
def test_whole_networks_act_as_they_were_until_their_training_ends(monkeypatch, agent):
    agent = et.OnlineAgent(agent, 3, 2, seed=0)
    agent.observe(*rows(0, 40))
    before = agent.probabilities(X)
    with stopped_after(monkeypatch, Adam, "converge", lambda: agent.fit(*rows(40, 99))) as pool:
        during = pool.submit(agent.probabilities, X).result(PATIENCE)
    assert torch.equal(during, before) and not torch.equal(agent.probabilities(X), before)
