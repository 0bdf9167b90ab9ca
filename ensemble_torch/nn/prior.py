"""Reads the prior, and where each member starts, from several builds of a factory's module.

A weight's `builds` are its values in all of them, as (builds, *shape).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ensemble_torch.nn.replica import Tensors

# Torch's default initialisation has a variance of 1 / (3 fan-in), so a ReLU network's outputs
# shrink at every layer, and its members agree before they have seen a row. He's has 2 / fan-in.
HE_GAIN = 6**0.5
# A deep residual network would have huge outputs at He's scale, and never recover. So the members
# themselves are widened only by the gain of two layers in all, and the anchors by the rest.
MEMBERS_GAIN = HE_GAIN**2
_SCALED_BY_FAN_IN = nn.Linear, nn.modules.conv._ConvNd


class Prior(NamedTuple):
    """One trained weight's prior, and the members' draws from it."""

    start: Tensor
    """(members, *shape): the weight before any training."""
    anchors: Tensor
    """(members, *shape): the points towards which the loss pulls the members."""
    std: float
    """The deviation that the initialisation implies."""
    is_centred: bool
    """Whether the anchors are random draws around zero, which a change of width multiplies."""
    is_pretrained: bool
    growth: float = 1.0
    """The factor by which the anchors have yet to grow to have that deviation."""


def find_priors(
    module: nn.Module, builds: Tensors, members: int, prior_std: float | None
) -> dict[str, Prior]:
    """Returns the prior of each of the module's trained weights. Call it under `seeded`."""
    if prior_std is None:
        narrow = _initialised_by_default(module, builds)
        return {
            name: _widened(own, members) if name in narrow else _as_built(own, members)
            for name, own in builds.items()
        }
    pretrained = {_layer_of(name) for name, own in builds.items() if _is_pretrained(own)}
    return {
        name: _as_built(own, members)
        if _layer_of(name) in pretrained and _fixed(own).all()
        else _redrawn(own, members, prior_std)
        for name, own in builds.items()
    }


def members_gain(growths: dict[str, float]) -> float:
    """Returns the factor by which the members' own weights are widened, of those that grow."""
    layers = {_layer_of(name) for name, growth in growths.items() if growth > 1}
    return min(max(1.0, *growths.values()), MEMBERS_GAIN ** (1 / max(1, len(layers))))


def initial_law(builds: Tensor) -> tuple[Tensor, float]:
    """Returns the mean and the one deviation of a weight's initialisation.

    A weight that starts at given values has a deviation of about their own size.
    """
    if _fixed(builds).all():
        return builds[0], _root_mean_square(builds[0]) or 1.0
    # A mean inside the spread is sampling noise, which would favour some outputs for good.
    return builds.mean(0) * (not _is_centred(builds)), _spread(builds)


def _as_built(builds: Tensor, members: int) -> Prior:
    """Returns a prior in which each member starts at its own build, and is anchored there."""
    start = builds[:members].clone()
    std = initial_law(builds)[1]
    return Prior(start, start.clone(), std, _is_centred(builds), _is_pretrained(builds))


def _widened(builds: Tensor, members: int) -> Prior:
    """Returns the prior of a weight with torch's default initialisation, which is He's.

    The members start at the default, since a wider start would need a lower learning rate.
    """
    prior = _as_built(builds, members)
    return prior._replace(std=prior.std * HE_GAIN, growth=HE_GAIN)


def _redrawn(builds: Tensor, members: int, prior_std: float) -> Prior:
    """Draws the anchors with this deviation, around the place where the factory puts the weight."""
    prior, fixed = _as_built(builds, members), _fixed(builds)
    anchors = prior_std * torch.randn_like(prior.anchors)
    anchors += initial_law(builds)[0]
    if not fixed.all():  # Entries that were singled out, such as a padding row, stay.
        anchors = torch.where(fixed, builds[0], anchors)
    return prior._replace(
        start=anchors.clone() if prior.is_centred else prior.start, anchors=anchors
    )


def _initialised_by_default(module: nn.Module, builds: Tensors) -> set[str]:
    """Names the weights and biases of the linear and convolutional layers that torch drew."""
    names = set()
    for path, layer in module.named_modules():
        weight, bias = (f"{path}.{part}".lstrip(".") for part in ("weight", "bias"))
        if isinstance(layer, _SCALED_BY_FAN_IN) and weight in builds and builds[weight].numel():
            bound = builds[weight].shape[2:].numel() ** -0.5
            if _is_uniform(builds[weight], bound):
                names |= {
                    n for n in (weight, bias) if n in builds and _is_uniform(builds[n], bound)
                }
    return names


def _is_uniform(builds: Tensor, bound: float) -> bool:
    """Returns whether the values look like uniform draws between −bound and bound."""
    rounding, six_errors = 0.01, 2.7 / builds.numel() ** 0.5
    size = _root_mean_square(builds) * 3**0.5 / bound
    fits = builds.abs().max() < (1 + rounding) * bound and abs(size - 1) < rounding + six_errors
    return bool(fits) and not _fixed(builds).any()


def _is_centred(builds: Tensor) -> bool:
    """Returns whether the weight is drawn around zero, as far as so few builds can tell."""
    has_own_values = builds[0][_fixed(builds)].any()
    return not has_own_values and _root_mean_square(builds.mean(0)) < 2 * _spread(builds)


def _is_pretrained(builds: Tensor) -> bool:
    """Returns whether the weight is the same in every build, and is not one number throughout."""
    return bool(_fixed(builds).all() and not _fixed(builds.flatten()))


def _fixed(builds: Tensor) -> Tensor:
    """Marks the entries in which all the builds agree."""
    return (builds == builds[0]).all(0)


def _spread(builds: Tensor) -> float:
    return float(builds.to(torch.promote_types(builds.dtype, torch.float32)).var(0).mean().sqrt())


def _root_mean_square(values: Tensor) -> float:
    return float(values.abs().float().square().sum().div(values.numel() or 1).sqrt())


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]
