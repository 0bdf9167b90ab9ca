"""Checks the modules of `nn` against the paper's update, through their public interface."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _modes, nn, reference
from ensemble_torch._arrays import Array
from ensemble_torch.streams import Streams

# No setting is 0 or 1, and no two sizes are equal, so that a mistake has nothing to hide behind.
_ROWS, _FEATURES, _OUTPUTS, _MEMBERS, _NOISE_STD, _PRIOR_STD = 60, 5, 2, 7, 0.7, 1.3


class Gaps(NamedTuple):
    """The largest differences from the reference, over all members."""

    weights: float
    predictions: float


def exact_linear(seed: int) -> Gaps:
    """After single rows, a small batch and a large one, which take different paths."""
    random = Streams(seed).open("environment")
    x, y = random.normal(_ROWS, _FEATURES), random.normal(_ROWS)
    output, noise = random.integers(_OUTPUTS, _ROWS), _NOISE_STD * random.normal(_MEMBERS, _ROWS)
    layer = nn.ExactLinear(_FEATURES, _OUTPUTS, _MEMBERS, _NOISE_STD, _PRIOR_STD, seed)
    anchors = layer.weight.clone()
    for rows in (0, 1, 2, slice(3, 8), slice(8, _ROWS)):
        layer.update(x[rows], y[rows], output[rows], noise[:, rows])
    expected = [
        _closed_form(anchors[:, n], x[output == n], y[output == n], noise[:, output == n])
        for n in range(_OUTPUTS)
    ]
    return _gaps(layer.weight, layer(x), np.stack(expected, 1), x)


@_modes.on_the_cpu()
def trained_ensemble(seed: int) -> Gaps:
    """After plain gradient descent, with each step's gradient summed over shuffled minibatches."""
    random = Streams(seed).open("environment")
    x, y = random.normal(_ROWS, _FEATURES), random.normal(_ROWS, _OUTPUTS)
    ensemble = nn.Ensemble(_linear_module, _MEMBERS, _NOISE_STD, _PRIOR_STD, seed)
    optimizer = torch.optim.SGD(ensemble.parameters(), lr=0.05, momentum=0.3)
    for _ in range(300):
        optimizer.zero_grad()
        for ids in random.uniform(_ROWS).argsort().chunk(2):
            ensemble.loss(ensemble(x[ids]), y[ids], ids, rows=_ROWS).backward()
        optimizer.step()
    anchors, noise = ensemble.anchors["weight"], ensemble.perturbations(range(_ROWS), _OUTPUTS)
    expected = [_closed_form(anchors[:, n], x, y[:, n], noise[..., n]) for n in range(_OUTPUTS)]
    return _gaps(ensemble.get_parameter("module.weight"), ensemble(x), np.stack(expected, 1), x)


def _linear_module() -> torch.nn.Module:
    return torch.nn.Linear(_FEATURES, _OUTPUTS, bias=False, dtype=torch.float64)


def _closed_form(anchors: Tensor, x: Tensor, y: Tensor, noise: Tensor) -> Array:
    """(members, features), from such anchors and (members, rows) perturbations."""
    thetas, cov = anchors.numpy(), _PRIOR_STD**2 * np.eye(_FEATURES)
    for row in zip(x.numpy(), y.numpy(), noise.numpy().T, strict=True):
        thetas, cov = reference.ensemble_update(thetas, cov, *row, _NOISE_STD)
    return thetas


def _gaps(weights: Tensor, predictions: Tensor, expected: Array, x: Tensor) -> Gaps:
    """Weights are (members, outputs, features), and predictions (members, rows, outputs)."""
    pairs = (weights, expected), (predictions, x.numpy() @ expected.mT)
    return Gaps(*(float(np.abs(found.detach().numpy() - right).max()) for found, right in pairs))
