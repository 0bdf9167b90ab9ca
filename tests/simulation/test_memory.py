"""The estimates of memory, against the tensors that are really alive."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ensemble_torch as et
from ensemble_torch import _memory
from ensemble_torch.agents import ES
from ensemble_torch.environments import Classification, Linear, Network
from ensemble_torch.lab.experiments import plan


class Peak(TorchDispatchMode):
    """The most bytes in tensors that torch has read or made, and that were alive together."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves((args, result)):
            if isinstance(tensor, torch.Tensor):
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


TABLE = Classification(np.random.default_rng(0).normal(size=(20, 9)), np.arange(20) % 7)
CASES = {
    "paper": (Linear(20, 50), ES(30)),
    "forgetting": (Linear(20, 10), ES(30, forgetting=0.01)),
    "many candidates": (Linear(10, 2000), ES(head="mlp", noise_std="auto")),
    "last layer": (TABLE, ES(head="mlp")),
    "adam": (Network(40, 20, 10), ES(30)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_experiments_estimate_is_an_upper_bound_and_no_wild_one(name):
    environment, agent = CASES[name]
    estimate = 4 * (environment.bytes_per_run() + agent.bytes_per_run(environment.task, 3))
    with Peak() as peak:
        et.simulate(environment, agent, steps=3, runs=4)
    # The allocator, and the libraries' own scratch space, add up to half as much again.
    assert 1.5 * peak.bytes < estimate < 20 * peak.bytes


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (et.LinearHead(200, 2), {}),
        (et.LinearHead(200, 2), {"noise_std": 1.0}),
        (et.MLPHead(9, 40), {}),
        (et.MLPHead(500, 2), {"solver": "adam"}),
    ],
)
def test_so_is_one_agents(head, settings, monkeypatch):
    estimates = []
    monkeypatch.setattr(_memory, "require", lambda what, needed, device: estimates.append(needed))
    with Peak() as peak:
        agent = et.EnsembleSampling(head, **settings)
        agent.observe(torch.randn(2, head.features), [0, 1], [0.0, 1.0])
    assert peak.bytes < estimates[0] < 20 * peak.bytes


@pytest.mark.parametrize(("free", "workers", "runs"), [(70e9, 1, 50_000), (3e9, 2, 1000)])
def test_chunks_on_a_gpu_follow_its_free_memory(free, workers, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free), int(80e9)))
    gpu = torch.device("cuda", 0)
    assert plan._chunk_runs(plan._chunk_bytes(gpu, workers, False) // 10**6, gpu) == runs
    with pytest.raises(ValueError, match="would need"):
        _memory.require("this", int(75e9), gpu)
