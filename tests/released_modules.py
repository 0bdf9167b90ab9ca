"""The heads and rows of the agents in fixtures/agents/version-2-modules, which 0.2.0 saved."""

import numpy as np
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import ensemble_torch as et
from ensemble_torch.nn.global_random import seeded


def backbone(seed):
    with seeded(seed):
        return nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Tanh())


def spectral():
    return nn.Sequential(spectral_norm(nn.Linear(2, 8)), nn.Tanh(), nn.Linear(8, 1))


def wide():
    return nn.Sequential(nn.Linear(2, 258), nn.ReLU(), nn.Linear(258, 1))


HEADS = {
    "frozen": (lambda seed: et.BackboneHead(backbone(seed), 2, 1), {}),
    "trained": (lambda seed: et.BackboneHead(backbone(seed), 2, 1, trained=True), {}),
    "spectral": (lambda seed: et.ModuleHead(spectral, 2, 1), {"noise_std": 0.3}),
    "wide": (lambda seed: et.ModuleHead(wide, 2, 1), {"solver": "last-layer"}),
}


def rows(seed):
    x = np.random.default_rng(seed).normal(size=(150, 2))
    return x, np.zeros(150, int), 2 * np.tanh(x[:, 0])
