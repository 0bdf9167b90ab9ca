"""The base of the solvers that keep each member's last layer at its exact minimum."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ensemble_torch._arrays import cast, library, like
from ensemble_torch.data import Rows
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import OUTPUT_STD, Weights, pick
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.model.likelihoods import Weighted
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.features import Features
from ensemble_torch.model.solvers.recursions import Discounted, Potter
from ensemble_torch.model.tuning.evidence import Block
from ensemble_torch.model.tuning.posterior import Posterior
from ensemble_torch.model.tuning.priors import HIDDEN, INPUTS, INTERCEPT


class Drawn(NamedTuple):
    """What is kept of the latest `redraw`. Each is (stack, 1, width, any) but the anchors."""

    anchors: Tensor
    """(stack, outputs, width, columns)"""
    shared: Tensor
    """The members' shared weights."""
    own_root: Tensor
    """A root of the prior's covariance for an arm's own weights."""
    coupling: Tensor
    """Times an arm's covariance, this is a root of what the shared weights add to that."""


class ExactSolver(Solver):
    """Between refits this is the paper's update, on fixed features with a fixed prior and noise.

    The first axis of its tensors is a `stack` of runs × networks, and member m is column
    m // networks of network m % networks. The first features are those that the head's weights
    `names` multiply. Where the settings are found, the last feature is the constant 1.
    """

    _saved = {"members": "recursion", "drawn": "drawn", "features": "feature_map"}
    recursion: Potter | Discounted
    snapshot: Weights
    """The networks' weights, from which the features come."""
    hidden_width = 0
    """How many of the features, at the start, are hidden units."""
    steps_to_minimum = 1
    """How often a refit must take the `condensed` rows and solve them."""

    def setup(self) -> None:
        loss = self.loss
        self.networks, self.snapshot = loss.randomness.networks, {}
        self.weighted = loss.likelihood if isinstance(loss.likelihood, Weighted) else None
        places = torch.arange(-(-loss.members // self.networks) * self.networks, device=loss.device)
        places = places.view(-1, self.networks).T
        self.is_member = places < loss.members  # A spare column copies the one before it.
        self.places = places - self.networks * ~self.is_member
        has_constant = loss.head.linear and loss.head._has_intercept
        self.feature_map = Features(loss.head, loss.dtype, bool(loss.tuning) and not has_constant)
        self.restored()

    def restored(self) -> None:
        self.names = readout_names(self.loss) if self.feature_map.projection is None else ()
        self.own_width = sum(self.loss.priors[name].mean[0].numel() for name in self.names)

    def start_at_prior(self, width: int) -> None:
        loss, anchors = self.loss, self._given_anchors(width)
        root = OUTPUT_STD * torch.eye(width, dtype=torch.float64, device=loss.device)
        if own := self.own_width:
            root[:own, :own] = readout_prior(loss, self.names).root()
        else:
            root /= width**0.5
            anchors = root @ self.by_network(loss.randomness.unit_anchors(loss.head.outputs, width))
        if loss.retention < 1 and not (loss.tuning or self.refreshes):
            self.recursion = Discounted(root.to(anchors), anchors, loss.retention)
        else:
            self.recursion = Potter(root.to(anchors), anchors)
        none = anchors[:, :0]
        self.drawn = Drawn(none, none, none, none)

    def features(self, x: Tensor) -> Tensor:
        """(stack, rows, width): what the last layers multiply, for embedded rows."""
        return self.feature_map(self.snapshot, x)

    @abstractmethod
    def condensed(self, step: int) -> tuple[list[Block], float]:
        """All the rows, and how many rows each of the stored ones stands for."""

    @property
    def weights(self) -> Weights:
        """The head's own weights. Those on the inputs themselves have no place among them."""
        return self._as_weights(self.recursion.solutions)

    @property
    def anchors(self) -> Weights:
        """Laid out like `weights`."""
        if not self.drawn.anchors.numel() or self.loss.randomness.draws.given_anchors is not None:
            return self.loss.anchors
        return self.loss.anchors | self._as_weights(self.drawn.anchors.permute(0, 3, 1, 2))

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        solutions, phi = self.recursion.solutions, self._phi(x)
        if self.networks == 1:
            own = solutions if member is None else pick({"all": solutions}, member)["all"]
            return linear_outputs(own, phi)
        return pick({"all": self.by_member(linear_outputs(solutions, phi))}, member)["all"]

    def member(self, index: int) -> tuple[Weights, Callable[[Weights, Tensor], Tensor]]:
        weights = pick(self.snapshot, torch.tensor([index % self.networks]))
        weights["last_layer"] = self.by_member(self.recursion.solutions)[:, index, None]
        return weights, self.feature_map.outputs

    def loadings(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's deviations are these (stack, outputs, rows, any) times unit normals.

        Each arm has normals of its own for the first. For the second, all arms have the same.
        """
        root = self.recursion.root
        own = self._phi(x).unsqueeze(1) @ root
        if not self.drawn.coupling.numel() or root.shape[1] == 1:
            return own, own[..., :0]
        return own, own @ root.mT @ self.drawn.coupling

    def add(self, rows: Rows) -> None:
        rows, std = self.design(rows), self.stacked(self.loss.likelihood.std_of(rows.arm))
        if rows.weight is not None:  # These rows were linearised.
            std = rows.weight.rsqrt().unsqueeze(1)
        self.recursion.update(rows.x, rows.arm, rows.reward, rows.noise, std)

    def design(self, rows: Rows, output: Tensor | None = None, damping: float = 1.0) -> Rows:
        """Gaussian rows of features for the stack.

        Others are linearised at the (runs, networks, rows) `output`, or each network's `mean`.
        """
        phi, arm, weight = self._phi(rows.x), self.stacked(rows.arm), self.stacked(rows.weight)
        noise = cast(rows.noise, self.recursion.state.dtype)
        noise = self.by_network(noise) if noise.shape[2] == self.loss.members else phi[..., :0]
        if not self.weighted:
            return Rows(phi, arm, self.stacked(rows.reward), noise, weight)
        if output is None:
            output = played_outputs(self.mean(), phi, arm).view(len(rows.x), self.networks, -1)
        target, precision = self.weighted.linearised(output.double(), rows.reward, damping)
        precision = precision.flatten(0, 1) * (1 if weight is None else weight)
        return Rows(phi, arm, target.flatten(0, 1), self.weighted.spread * noise, precision)

    def mean(self) -> Tensor:
        """(stack, 1, outputs, width): the mean of each network's members."""
        shares = self.is_member.double() / self.is_member.sum(1, keepdim=True)
        shares = shares.repeat(self.loss.runs, 1)[..., None, None]
        return (shares * self.recursion.solutions).sum(1, keepdim=True)

    def groups(self, width: int) -> Tensor:
        """(width, groups): a 1 for the group of each feature."""
        groups = self.recursion.state.new_zeros(width, 3)
        groups[: self.hidden_width, HIDDEN] = groups[self.hidden_width : -1, INPUTS] = 1
        groups[-1, INTERCEPT] = 1
        return groups

    def redraw(self, posterior: Posterior, repeats: float) -> None:
        """New members, with new anchors and new perturbations of the condensed rows.

        A row that stands for `repeats` has one perturbation for them all, since it tells no more
        than one row does.
        """
        evidence, randomness = posterior.evidence, self.loss.randomness
        outputs, width = evidence.outputs, evidence.mean.shape[1]
        shapes = [block.table.shape[1:3] for block in evidence.blocks]
        sizes = [shape.numel() for shape in shapes]
        spread = repeats**0.5 * (self.weighted.spread if self.weighted else 1)
        unit = spread * self.by_network(randomness.noise(sum(sizes), afresh=True))
        noise = [w.unflatten(1, s) for w, s in zip(unit.split(sizes, 1), shapes, strict=True)]
        own = posterior.own.sqrt() * self.by_network(randomness.unit_anchors(outputs, width))
        shared = posterior.shared.sqrt() * self.by_network(randomness.unit_anchors(1, width))
        if randomness.draws.given_anchors is not None:
            own, shared = self._given_anchors(width), 0 * shared
        members, shared = posterior.members(noise, own, shared)

        plain = evidence.uncentre
        if width != self.recursion.state.shape[2]:  # The inputs' directions have changed in number.
            self.recursion = Potter(members.new_zeros(()), members)
        self.recursion.state[..., width:] = plain(members.add_(shared))
        for arms, root in posterior.roots():
            self.recursion.root[:, arms] = plain(root)
        coupling = posterior.shared_root() / posterior.own
        coupling = coupling + evidence.mean[:, None, :, None] * coupling[..., -1:, :]
        own_root = torch.diag_embed(posterior.own[..., 0].sqrt())
        self.drawn = Drawn(plain(shared + own), plain(shared), plain(own_root), coupling)

    def grow(self) -> None:
        """The old arms stay exactly as they are."""
        old, drawn = self.recursion, self.drawn
        known, width = old.state.shape[1:3]
        if drawn.anchors.numel():
            unit = self.loss.randomness.unit_anchors(self.loss.head.outputs - known, width)
            anchors = drawn.shared + drawn.own_root @ self.by_network(unit)
            self.drawn = drawn._replace(anchors=torch.cat([drawn.anchors, anchors], 1))
            assert isinstance(old, Potter)
            old.extend(drawn.own_root, anchors)
        else:
            self.start_at_prior(width)
            self.recursion.state[:, :known] = old.state
            self.recursion.restored()

    def clear(self) -> None:
        self.setup()

    def bytes_per_run(self, steps: int) -> int:
        copies = 16 if self.loss.tuning or self.refreshes or self.loss.retention < 1 else 4
        return copies * self.recursion.state.nbytes // self.loss.runs

    def by_network(self, values: Any) -> Any:
        """(runs, ..., members) as (stack, ..., columns)."""
        if self.networks == 1:
            return values
        values = library(values).moveaxis(values[..., like(self.places, values)], -2, 1)
        return values.reshape(-1, *values.shape[2:])

    def by_member(self, values: Any) -> Any:
        """(stack, columns, ...) as (runs, members, ...)."""
        shape = values.shape[2:]
        values = values.reshape(self.loss.runs, self.networks, -1, *shape).swapaxes(1, 2)
        return values.reshape(self.loss.runs, -1, *shape)[:, : self.loss.members]

    def _phi(self, x: Tensor) -> Tensor:
        return cast(self.features(x), self.recursion.state.dtype)

    def stacked(self, values: Any) -> Any:
        """(runs, ...) as (stack, ...). A number or one agent's array broadcasts as it is."""
        if self.networks == 1 or not isinstance(values, Tensor):
            return values
        return values.repeat_interleave(self.networks, 0)

    def _given_anchors(self, width: int) -> Tensor:
        """(stack, outputs, width, columns): the loss's, and zeros for any further features."""
        loss = self.loss
        shape = loss.runs, loss.members, loss.head.outputs, -1
        none = torch.empty(*shape[:3], 0, dtype=loss.dtype, device=loss.device)
        anchors = torch.cat([none, *(loss.anchors[name].reshape(shape) for name in self.names)], 3)
        anchors = anchors.double() if loss.tuning or self.refreshes else anchors
        anchors = torch.constant_pad_nd(anchors, (0, width - anchors.shape[3]))
        return self.by_network(anchors.permute(0, 2, 3, 1))

    def _as_weights(self, solutions: Tensor) -> Weights:
        shapes = [self.loss.priors[name].mean.shape for name in self.names]
        own = self.by_member(solutions)[..., : self.own_width].to(self.loss.dtype)
        parts = own.split([shape[1:].numel() for shape in shapes], 3) if shapes else ()
        return {
            name: part.reshape(*part.shape[:2], *shape)
            for name, part, shape in zip(self.names, parts, shapes, strict=True)
        }


def readout_names(loss: Loss) -> tuple[str, ...]:
    """The weights of a head's linear last layer; none if it has no such layer."""
    if loss.head.linear:
        return ("weight",)
    return tuple(name for name in loss.head.per_arm if name in loss.priors)


def readout_prior(loss: Loss, names: tuple[str, ...]) -> Gaussian:
    """The prior of the (outputs, width) weights that multiply a head's `last_hidden`."""
    priors = loss.head.priors()
    parts = [priors[name].to(loss.device, torch.float64) for name in names]
    means = [part.mean.reshape(loss.head.outputs, -1) for part in parts]
    stds = [(part.std * torch.ones_like(part.mean))[0].reshape(-1) for part in parts]
    return Gaussian(torch.cat(means, 1), torch.cat(stds), parts[0].correlation_root)


def played_outputs(weights: Tensor, phi: Tensor, arm: Tensor) -> Tensor:
    """(runs, any, rows) from (runs, any, outputs, width) weights, without the other arms' work."""
    return (weights.take_along_dim(arm[:, None, :, None], 2) * phi.unsqueeze(1)).sum(3)


def as_table(rows: Rows) -> Tensor:
    """(runs, rows, width + 1): [Φ | y] in float64, for rows whose x is Φ, times √weight."""
    table = torch.cat([rows.x.double(), rows.reward.unsqueeze(2)], 2)
    return table if rows.weight is None else table.mul_(rows.weight.sqrt().unsqueeze(2))
