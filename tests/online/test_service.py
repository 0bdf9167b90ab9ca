"""An agent in a service: copies that serve, threads, torch's modes and bounded memory."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
import scipy.sparse
import torch

import ensemble_torch as et
from ensemble_torch.online import chooser

AGENTS = {
    "linear": lambda: et.EnsembleSampling(et.LinearHead(2, 3), seed=0),
    "mlp": lambda: et.EnsembleSampling(et.MLPHead(2, 3, hidden=[4]), seed=0),
    "adam": lambda: et.EnsembleSampling(et.MLPHead(2, 3, hidden=[4]), noise_std=1.0, seed=0),
    "langevin": lambda: et.OnlineAgent(et.agents.Langevin(), 2, 3, seed=0, draws=5),
}
X = np.random.default_rng(0).normal(size=(24, 2))


def play(agent):
    decisions = []
    for x in X:
        decisions.append(agent.act(x))
        agent.update(decisions[-1], float(x[0]))
    return decisions


def calibration_of_a_reloaded_worker(learner, path, cycles=120):
    """How many standard errors each arm's count is from the sum of its stated chances."""
    counts, expected, variance = np.zeros((3, 3))
    for _ in range(cycles):
        learner.save(path)
        worker = et.load(path)
        law = worker.probabilities().numpy()
        decisions = [worker.act() for _ in range(4)]  # Repeating four cannot be even.
        counts += np.bincount([decision.action for decision in decisions], minlength=3)
        expected, variance = expected + 4 * law, variance + 4 * law * (1 - law)
        for decision in decisions[:3]:  # One reward never comes.
            learner.update(decision, 0.5)
    return np.abs(counts - expected).max() / np.sqrt(variance.max())


@pytest.mark.parametrize("kind", ["members", "ties"])
@pytest.mark.parametrize("planted", [False, True])
def test_a_worker_that_reloads_plays_as_often_as_it_says(tmp_path, monkeypatch, kind, planted):
    if planted:
        monkeypatch.setattr(et.Stream, "jump", lambda self, key: None)
    learner = et.OnlineAgent(et.agents.Uniform(), 0, 3, seed=3)
    if kind == "members":  # With this much noise they learn next to nothing, and keep their votes.
        learner = et.EnsembleSampling(et.LinearHead(0, 3), noise_std=1e4, seed=3)
    assert (calibration_of_a_reloaded_worker(learner, tmp_path / "agent") > 4) == planted


def test_a_seed_gives_the_same_learning_and_other_choices(tmp_path):
    agent = AGENTS["linear"]()
    play(agent)
    agent.save(tmp_path / "agent")
    plain, first, again, second = (et.load(tmp_path / "agent", seed=s) for s in (None, 1, 1, 2))
    assert torch.equal(first.predict(X), agent.predict(X))
    members = [one.act(X).member.tolist() for one in (agent, plain, first, again, second)]
    assert members[0] == members[1] != members[2] == members[3] != members[4]


def test_probabilities_are_those_of_the_next_act_after_a_jump_and_in_chunks(monkeypatch):
    monkeypatch.setattr(chooser, "_CHUNK", 15)
    agent = et.OnlineAgent(et.agents.LinearTS(), 2, 3, seed=0)
    agent.observe(X, np.arange(len(X)) % 3, X[:, 0])
    law, decision = agent.probabilities(X), agent.act(X)
    assert torch.allclose(law[range(len(X)), decision.action], decision.probability)


def test_chunks_do_not_change_a_batch(monkeypatch):
    items = np.random.default_rng(0).normal(size=(9, 7, 2))
    agents = [et.EnsembleSampling(et.MLPHead(2, hidden=[4]), seed=0) for _ in range(2)]
    whole, predictions = agents[0].act(items, top_k=2), agents[0].predict(items)
    monkeypatch.setattr(chooser, "_CHUNK", 15)
    monkeypatch.setattr("ensemble_torch.model.members._AT_ONCE", 4)
    assert agents[1].act(items, top_k=2) == whole
    assert torch.allclose(agents[1].predict(items), predictions, atol=1e-6)


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_torch_mode_never_reaches_the_agent(tmp_path, kind, mode):
    plain = AGENTS[kind]()
    expected = play(plain), play(plain)
    with mode():
        agent = AGENTS[kind]()
        assert play(agent) == expected[0]
        agent.save(tmp_path / "agent")
        copies = [et.load(tmp_path / "agent"), copy.deepcopy(agent)]
        copies.append(pickle.loads(pickle.dumps(agent)))
    for one in (agent, *copies):
        assert play(one) == expected[1]


def test_threads_lose_no_update():
    """Without perturbations the exact members do not depend on the order of the rows."""
    shared, alone = (
        et.EnsembleSampling(et.LinearHead(2, 3), noise_std=1.0, seed=0, perturbation_scale=0)
        for _ in range(2)
    )

    def work(agent):
        for _ in range(10):
            for row, x in enumerate(X):
                agent.act(x)
                agent.observe([x, x], [row % 3] * 2, [x[0]] * 2)

    threads = [threading.Thread(target=work, args=[shared]) for _ in range(4)]
    for thread in threads:
        thread.start()
        work(alone)
    for thread in threads:
        thread.join()
    assert shared.diagnostics()["rewards"] == 4 * 10 * 2 * len(X)
    assert torch.allclose(shared.weights, alone.weights, atol=1e-10)


def test_a_second_learner_waits_for_the_first_ones_listeners():
    agent, order = AGENTS["linear"](), []
    other = threading.Thread(target=lambda: order.append(agent.fit(X[0], 0, 1.0)))

    def listener(actions, rewards, weights):
        other.start()
        other.join(0.1)
        order.append("update")

    agent.listeners.append(listener)
    agent.observe(X[0], 0, 1.0)
    other.join()
    assert order[0] == "update"


@pytest.mark.parametrize("noise_std", [None, 1.0])
def test_a_model_that_cannot_fit_is_refused_with_the_estimate(noise_std):
    with pytest.raises(ValueError, match=r"would need about [\d,.]+ GB of memory"):
        et.EnsembleSampling(et.LinearHead(50_000, 1000), noise_std=noise_std)


@pytest.mark.parametrize("sparse", [scipy.sparse.csr_matrix, lambda x: torch.tensor(x).to_sparse()])
def test_sparse_input_is_read_as_dense(sparse):
    assert AGENTS["linear"]().act(sparse(X)) == AGENTS["linear"]().act(X)


def test_an_apple_gpu_is_refused_by_name():
    with pytest.raises(ValueError, match="float64"):
        et.EnsembleSampling(et.LinearHead(2), device="mps")


def test_saving_into_a_missing_folder_names_the_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no such folder: '.*missing'$"):
        AGENTS["linear"]().save(tmp_path / "missing" / "agent")


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_a_save_syncs_the_file_and_then_its_folder(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    AGENTS["linear"]().save(tmp_path / "agent")
    assert synced == [(tmp_path / "agent").stat().st_ino, tmp_path.stat().st_ino]
