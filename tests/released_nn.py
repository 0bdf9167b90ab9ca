"""The modules and rows of the `et.nn` state dicts in fixtures/nn.

Run as a program, it adds the present release's fixtures to the folder that it is given.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import ensemble_torch as et
from ensemble_torch.nn.global_random import seeded

X = torch.arange(24.0).view(8, 3).sin()
Y, IDS = X.sum(1), torch.arange(8) * 7 - 9


def network():
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))


def fine_tuned():
    with seeded(5):
        frozen, pretrained = nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4)
    return lambda: nn.Sequential(frozen, pretrained, nn.ReLU(), nn.Linear(4, 1))


MODULES = {
    "default": lambda seed: et.nn.Ensemble(network, 3, seed=seed),
    "given-noise": lambda seed: et.nn.Ensemble(network, 3, noise_std=0.3, seed=seed),
    "given": lambda seed: et.nn.Ensemble(network, 3, 0.3, 0.7, seed),
    "fine-tuned": lambda seed: et.nn.Ensemble(fine_tuned(), 3, 0.3, 0.2, seed),
    "exact-linear": lambda seed: et.nn.ExactLinear(3, 1, 4, 0.3, 0.7, seed),
}


def deep():
    return nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))


TWO_TARGETS = {
    "two-targets": lambda seed: et.nn.Ensemble(deep, 3, seed=seed),
    "two-targets-given-prior": lambda seed: et.nn.Ensemble(deep, 3, prior_std=0.4, seed=seed),
}
"""Their fixtures are in the folders whose names end in -more."""


def targets(outputs):
    return Y if outputs.shape[2] == 1 else torch.stack([Y, 5 + 3 * X[:, 0]], 1)


def learn(module):
    if isinstance(module, et.nn.ExactLinear):
        return module.update(X, Y)
    optimizer = torch.optim.SGD(module.train().parameters(), 0.003)
    for _ in range(5):
        optimizer.zero_grad()
        module.loss(outputs := module(X), targets(outputs), IDS, rows=8).backward()
        optimizer.step()


def behaviour(module):
    """What it computes now, and after it has learned more."""
    found = {"outputs": module.eval()(X)}
    if isinstance(module, et.nn.Ensemble):
        y = targets(found["outputs"])
        found["perturbations"] = module.perturbations(IDS, *y.shape[1:])
        found["loss"] = module.loss(module(X), y, IDS, rows=8)
    learn(module)
    found["later outputs"] = module.eval()(X)
    return {name: tensor.detach().contiguous() for name, tensor in found.items()}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    for name, build in (TWO_TARGETS if folder.name.endswith("-more") else MODULES).items():
        learn(module := build(1))
        safetensors.torch.save_file(module.state_dict(), folder / f"{name}.safetensors")
        safetensors.torch.save_file(behaviour(module), folder / f"{name}-behaviour.safetensors")
