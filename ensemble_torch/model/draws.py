"""What makes members differ: the laws of their anchors and of their perturbations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch._arrays import Array
from ensemble_torch.heads import Head, Weights
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream, Streams

Law = Callable[[Stream, tuple[int, ...]], Tensor]
"""Makes draws of the given shape, as a rule with mean 0 and variance 1."""


def gaussian(random: Stream, shape: tuple[int, ...]) -> Tensor:
    return random.normal(*shape)


def signs(random: Stream, shape: tuple[int, ...]) -> Tensor:
    """−1 or 1 with equal chance."""
    return 2.0 * random.integers(2, *shape) - 1


def sphere(random: Stream, shape: tuple[int, ...]) -> Tensor:
    """Uniform along the last axis on the sphere whose entries have a mean square of 1."""
    z = random.normal(*shape)
    return z * z.square().mean(-1, keepdim=True).rsqrt()


LAWS: dict[str, Law] = {"gaussian": gaussian, "signs": signs, "sphere": sphere}


@dataclass(frozen=True)
class Draws:
    """An ensemble's settings for its random draws."""

    perturbation: Law = gaussian
    """Draws (runs, rows, members), in units of the noise."""
    perturbation_scale: float = 1.0
    anchor: Law = gaussian
    """Draws (runs, members, *a weight's shape), in units of its prior's deviation."""
    prior_scale: float | None = 1.0
    """None is for a point estimate: 0, except in a network, whose units would all be the same."""
    given_anchors: Array | None = None
    """(members, size): anchors to use in place of draws."""
    weigh_rows: bool = False
    """Whether a perturbation is added to a row's weight of 1, and not to its target."""


class Randomness(Stateful):
    """Makes the draws for `members` members in each of `runs` runs.

    With `renews`, the exact solvers draw the anchors and perturbations afresh at a refit. With
    `centres`, such Gaussian draws sum to zero over the members, whose mean is then the posterior's.
    """

    _saved = {"anchor_stream": "anchor_stream", "perturbation_stream": "noise_stream"}

    def __init__(
        self,
        draws: Draws,
        runs: int,
        members: int,
        streams: Streams,
        renews: bool,
        centres: bool = False,
    ) -> None:
        self.draws, self.runs, self.members, self.device = draws, runs, members, streams.device
        self.renews = renews
        self.centres = centres and members > 1 and draws.perturbation is draws.anchor is gaussian
        self.anchor_stream = streams.open("anchors")
        # One run draws on the host, and so goes on in the same way on any device.
        host = replace(streams, device=torch.device("cpu")) if runs == 1 else streams
        self.noise_stream = host.open("perturbations")

    def noise(self, rows: int, afresh: bool = False, as_array: bool = False) -> Any:
        """(runs, rows, members) perturbations in units of the noise.

        Those for old rows come from the anchors' stream, and so do not shift those of new rows.
        """
        shape, scale = (self.runs, rows, self.members), self.draws.perturbation_scale
        if not scale:
            return (
                np.zeros(shape)
                if as_array
                else torch.zeros(shape, dtype=torch.float64, device=self.device)
            )
        unit: Any
        stream = self.anchor_stream if afresh else self.noise_stream
        if as_array and self.draws.perturbation is gaussian:
            unit = stream.numpy.standard_normal(shape)
        else:
            unit = torch.as_tensor(self.draws.perturbation(stream, shape))
            is_users = self.draws.perturbation not in LAWS.values()
            if unit.shape != shape or (is_users and unit.is_cpu and not unit.isfinite().all()):
                raise ValueError(f"a perturbation law must return finite numbers of shape {shape}")
            unit = unit.double().numpy() if as_array else unit.to(self.device, torch.float64)
        unit = _centred(unit, 2) if self.centres else unit
        return unit if scale == 1 else scale * unit

    def unit_anchors(self, *shape: int) -> Tensor:
        """(runs, members, *shape) deviations from a prior's mean, in units of its own."""
        unit = self.draws.anchor(self.anchor_stream, (self.runs, self.members, *shape))
        return (_centred(unit, 1) if self.centres else unit) * (self.draws.prior_scale or 0.0)

    def anchors(self, head: Head, dtype: torch.dtype) -> tuple[Weights, Weights]:
        """The members' anchors, and the first one's as it was before `prior_scale`."""
        anchors, first = {}, {}
        for name, given in head.priors().items():
            members = 1 if name in head.shared else self.members
            unit = self.draws.anchor(self.anchor_stream, (self.runs, members, *given.mean.shape))
            unit, prior = unit * (name not in head.centred), given.to(self.device, torch.float64)
            anchors[name] = prior.draw(unit * (self.draws.prior_scale or 0.0)).to(dtype)
            first[name] = prior.draw(unit[:, :1]).to(dtype)
        return anchors, first


def _centred(unit: Any, axis: int) -> Any:
    """Each entry is still a standard normal draw."""
    members = unit.shape[axis]
    mean = unit.sum(axis, keepdims=True) / members
    return (unit - mean) * math.sqrt(members / (members - 1))
