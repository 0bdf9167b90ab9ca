"""Draws what makes the members differ: their anchors and their perturbations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ensemble_torch._arrays import Array, as_tensor, like
from ensemble_torch._arrays import as_array as to_array
from ensemble_torch.heads import Head, Weights
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream, Streams

Law = Callable[[Stream, tuple[int, ...]], Tensor]
"""A distribution: a function that draws this shape, as a rule with mean 0 and variance 1."""


def gaussian(random: Stream, shape: tuple[int, ...]) -> Tensor:
    return random.normal(*shape)


def signs(random: Stream, shape: tuple[int, ...]) -> Tensor:
    """Draws −1 or 1 with equal chance."""
    return 2.0 * random.integers(2, *shape) - 1


def sphere(random: Stream, shape: tuple[int, ...]) -> Tensor:
    """Draws vectors along the last axis, uniformly on the sphere where their mean square is 1."""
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
    """The factor on the anchors' deviations from the prior's mean.

    None is for a point estimate. It means 0, but 1 for a network that only gradient steps train,
    whose units would otherwise all be the same.
    """
    given_anchors: Array | None = None
    """(members, size): anchors to use in place of draws."""
    weigh_rows: bool = False
    """Whether a perturbation is added to a row's weight of 1, and not to its target."""


class Randomness(Stateful):
    """Makes the draws for `members` members in each of `runs` runs.

    Member m has the hidden layers of network m % `networks`. With `groups`, Gaussian draws sum to
    zero over the members with the same m % `groups`, whose mean is then the posterior's.
    """

    _saved = {"anchor_stream": "anchor_stream", "perturbation_stream": "noise_stream"}

    def __init__(
        self, draws: Draws, runs: int, members: int, networks: int, groups: int, streams: Streams
    ) -> None:
        self.draws, self.runs, self.device = draws, runs, streams.device
        self.members, self.networks = members, networks
        self.anchor_stream = streams.open("anchors")
        # One run draws on the host, and so goes on in the same way on any device.
        host = replace(streams, device=torch.device("cpu")) if runs == 1 else streams
        self.noise_stream = host.open("perturbations")
        is_unit = draws.perturbation is gaussian and draws.perturbation_scale == 1
        self._is_plain = is_unit and self.device.type == "cpu"
        self.centring: tuple[Tensor, ...] = ()
        if 0 < groups < members and draws.perturbation is draws.anchor is gaussian:
            self.centring = _centring(members, groups, self.device)

    def noise(self, rows: int, afresh: bool = False, as_array: bool = False) -> Any:
        """Draws (runs, rows, members) perturbations, in units of the noise.

        `afresh` is for redrawing those of old rows. It uses a separate stream, so that their number
        shifts no other draws.
        """
        shape, scale = (self.runs, rows, self.members), self.draws.perturbation_scale
        stream = self.anchor_stream.fork() if afresh else self.noise_stream
        if as_array and self._is_plain:
            return self._centred(stream.numpy.standard_normal(shape))
        if not scale:
            unit = torch.zeros(shape, dtype=torch.float64, device=self.device)
        else:
            unit = as_tensor(self.draws.perturbation(stream, shape))
            is_users = self.draws.perturbation not in LAWS.values()
            if unit.shape != shape or (is_users and unit.is_cpu and not unit.isfinite().all()):
                raise ValueError(f"a perturbation law must return finite numbers of shape {shape}")
            unit = self._centred(unit.to(self.device, torch.float64))
        unit = unit if scale == 1 else scale * unit
        return to_array(unit) if as_array else unit

    def unit_anchors(self, *shape: int) -> Tensor:
        """Draws (runs, *shape, members) anchors for a prior of N(0, 1), times `prior_scale`."""
        unit = self.draws.anchor(self.anchor_stream, (self.runs, self.members, *shape))
        return self._centred(unit.movedim(1, -1)) * (self.draws.prior_scale or 0.0)

    def anchors(self, head: Head, dtype: torch.dtype) -> tuple[Weights, Weights]:
        """Draws the members' anchors, and returns them with each network's draw from the prior.

        The latter are not multiplied by `prior_scale`, but at a scale of 0 all the networks have
        the same. A user's module draws its own hidden weights, and its buffers come with the
        networks' draws.
        """
        anchors, scale = {}, self.draws.prior_scale or 0.0
        drawn = head.draw_builds(self.runs, self.networks, self.anchor_stream)
        drawn = {name: own if scale else own[:, :1].expand_as(own) for name, own in drawn.items()}
        for name, given in head.priors().items():
            count = self.members if head.linear or name in head.per_arm else self.networks
            count = 1 if name in head.shared else count
            unit = self.draws.anchor(self.anchor_stream, (self.runs, count, *given.mean.shape))
            unit, prior = unit * (name not in head.centred), given.to(self.device, torch.float64)
            unit = prior.whiten(drawn[name] - prior.mean) if name in drawn else unit
            anchors[name] = prior.draw(unit * scale).to(dtype)
            unit = unit[:, : self.networks]
            drawn[name] = prior.draw(unit if scale else unit[:, :1].expand_as(unit)).to(dtype)
        return anchors, drawn

    def _centred(self, unit: Any) -> Any:
        """Subtracts each group's mean along the last axis, and restores each entry's variance."""
        if not self.centring:
            return unit
        belongs, shares, gain = (like(part, unit) for part in self.centring)
        return (unit - unit @ belongs @ shares) * gain


def _centring(members: int, groups: int, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the membership matrix, the averaging weights, and the correction √(n/(n−1)).

    A group of one member is left as it is.
    """
    group = torch.arange(members, device=device) % groups
    belongs = (group[:, None] == torch.arange(groups, device=device)).double()
    size = belongs.sum(0)[group]
    gain = torch.where(size > 1, size / (size - 1), 1).sqrt()
    return belongs, belongs.T * (size > 1) / size, gain
