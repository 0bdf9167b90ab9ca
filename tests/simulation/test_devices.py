"""Device placement. A "meta" tensor has no values, so any read by the host fails there."""

import numpy as np
import pytest
import torch

import ensemble_torch as et
from ensemble_torch import _modes
from ensemble_torch.agents import ES, LinearTS, Uniform
from ensemble_torch.environments import Classification, Drifting, Linear, Network, Wheel
from ensemble_torch.model.solvers.recursions import Discounted
from ensemble_torch.nn.recursion import by_output
from ensemble_torch.solvers import Adam, LastLayer
from ensemble_torch.theory.posterior import RewardLaw

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

LINEAR = {"features": 3, "actions": 7, "noise_std": 0.5, "prior_cov": np.eye(3) + 0.5}
TABLE = Classification(np.random.default_rng(0).normal(size=(11, 4)), np.arange(11) % 3)
# Enough steps to fill a batch and the replay, refit the scales, and reshuffle the table.
STEPS, SMALL = 21, Adam(batch_size=6, capacity=12)
CASES = {
    "linear": (Linear(**LINEAR), ES(4)),
    "thompson": (Linear(**LINEAR), LinearTS()),
    "drifting": (Drifting(**LINEAR), ES(4, forgetting=0.05)),
    "wheel": (Wheel(), ES(4, head="mlp", solver=SMALL)),
    "last layer": (Wheel(), ES(4, head="mlp", solver=LastLayer(batch_size=6, capacity=12))),
    "thinning": (Wheel(), ES(4, head="mlp", solver=LastLayer(batch_size=6, capacity=16))),
    "table": (TABLE, ES(4)),
    "clicks": (TABLE, ES(4, head="mlp", solver=SMALL, likelihood="bernoulli", forgetting=0.05)),
    "network": (Network(features=3, hidden=8, actions=7), ES(4, solver=SMALL)),
}


def start(environment, agent, device):
    return et.Simulation(environment, agent, 5, et.Streams(0, torch.device(device)), delay=1)


def devices(value, seen):
    """The device types of all the non-empty tensors that can be reached from `value`."""
    if isinstance(value, torch.Tensor):
        return {value.device.type} if value.numel() else set()
    if id(value) in seen:
        return set()
    seen.add(id(value))
    if isinstance(value, list | tuple):
        return set().union(*(devices(item, seen) for item in value))
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    # A head keeps its prior on the host, as a setting.
    return set().union(*(devices(item, seen) for key, item in items.items() if key != "head"))


@pytest.mark.parametrize("name", CASES)
def test_a_simulation_reads_nothing_from_its_device(name):
    simulation = start(*CASES[name], "meta")
    for _ in range(STEPS):
        simulation.step()
    assert simulation.regret.is_meta and simulation.action.is_meta and simulation.paid.is_meta
    assert devices(simulation.agent.model, set()) == {"meta"}


@pytest.mark.parametrize("name", CASES)
def test_a_default_device_does_not_move_a_simulations_tensors_off_its_own(name):
    with torch.device("meta"), _modes.on_the_cpu():  # As within `simulate`, or an agent's call.
        simulation = start(*CASES[name], "meta")
        for _ in range(STEPS):
            simulation.step()
        assert simulation.agent.law(simulation.round.x, simulation.agent.random).is_meta
    assert devices(simulation.agent.model, set()) == {"meta"}


@needs_cuda
@pytest.mark.parametrize("head", [et.LinearHead, et.MLPHead])
def test_an_agent_on_the_gpu_learns_with_that_as_the_default_device(head):
    x = np.random.default_rng(0).normal(size=(600, 4))
    with torch.device("cuda"):
        agent = et.EnsembleSampling(head(4, 20), seed=0, device="cuda")
        agent.fit(x, np.arange(600) % 20, x[:, 0])
        agent.update(agent.act(x[0]), x[0, 0])
        found = agent.predict(x).mean((1, 2))
    assert found.is_cuda and np.abs(found.cpu().numpy() - x[:, 0]).mean() < 0.2


def test_the_meta_device_rejects_a_planted_read():
    class Peeking(Uniform):
        def learn(self, x, action, reward):
            self.best = float(reward.max())

    simulation = start(Wheel(), Peeking(), "meta")
    simulation.step()
    with pytest.raises(RuntimeError, match="meta"):
        simulation.step()


@needs_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", CASES)
def test_a_step_never_waits_for_the_gpu(name):
    simulation, before = start(*CASES[name], "cuda"), torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(STEPS):
            simulation.step()
        with pytest.raises(RuntimeError, match="synchroniz"):
            simulation.regret.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode(before)
    assert simulation.regret.isfinite().all()
    assert devices(simulation.agent.model, set()) == {"cuda"}


@needs_cuda
def test_regret_on_the_gpu_agrees_with_the_cpu():
    cpu, gpu = (et.simulate(*CASES["linear"], 100, 2000, device=d) for d in ("cpu", "cuda"))
    assert abs(cpu.regret - gpu.regret) < 4 * np.hypot(cpu.regret_se, gpu.regret_se)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("cpu", "cpu"),
        pytest.param("cpu", "cuda", marks=needs_cuda),
        pytest.param("cuda", "cpu", marks=needs_cuda),
    ],
)
@pytest.mark.parametrize("head", [et.LinearHead, et.RandomFeaturesHead, et.MLPHead])
@pytest.mark.parametrize("noise_std", [None, 0.5])
def test_a_saved_agent_moves_between_devices(source, target, head, noise_std, tmp_path):
    # Devices draw different minibatches, so a batch here holds every row.
    solver = Adam(batch_size=64) if head is et.MLPHead else None
    agent = et.EnsembleSampling(head(4, 3), 5, noise_std, solver, 0, torch.float64, source)
    x, arms = np.random.default_rng(0).normal(size=(20, 4)), np.arange(20) % 3
    agent.observe(x, arms, x[:, 0])
    agent.save(tmp_path / "agent")
    moved = et.load(tmp_path / "agent", device=target)
    # A refit of exact layers draws them again, on their own device and so from other numbers.
    is_redrawn = noise_std is None and solver is None
    if is_redrawn:
        moved._model.loss.randomness.anchor_stream.jump(1)
    for each in (agent, moved):
        each.update(each.act(x), x[:, 1])
    assert devices(moved._model, set()) == {target} == {moved.predict(x).device.type}
    found, expected = (each.predict(x).cpu() for each in (moved, agent))
    torch.testing.assert_close(found.mean(1), expected.mean(1), rtol=0, atol=1e-4)
    assert torch.allclose(found, expected, rtol=0, atol=1e-4) != is_redrawn


def test_no_factorisation_on_a_gpu_is_taller_than_cuda_can_batch(monkeypatch):
    heights, qr = [], torch.linalg.qr

    def noted(matrix, **options):
        heights.append(matrix.shape[-2])
        return qr(matrix, **options)

    def results():
        random = et.Streams(0).open("test")
        x, y = random.normal(2, 700, 5), random.normal(2, 700)
        law = RewardLaw(y, x).given(y.abs(), y, 0.5)
        solver = Discounted(torch.eye(5).double(), random.normal(2, 1, 5, 3), 0.999)
        solver.update(x, torch.zeros(2, 700).long(), y, random.normal(2, 700, 3), 0.5)
        return law.mean, law.root @ law.root.mT, solver.solutions

    on_the_cpu = results()
    monkeypatch.setattr(torch.linalg, "qr", noted)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.testing.assert_close(results(), on_the_cpu)
    assert max(heights) == 256


@pytest.mark.parametrize("runs", [1, 3])
def test_many_arms_on_a_gpu_each_get_only_their_own_rows(runs, monkeypatch):
    table, arm = torch.ones(runs, 600, 2), torch.arange(600).repeat(runs, 1) % 300
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert [own.shape[1] for _, own in by_output(table, arm, 300)] == [2] * 300
