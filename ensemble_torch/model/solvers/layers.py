"""The members' exact last layers, and the features on which they are solved."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from numpy import ndarray
from torch import Tensor

from ensemble_torch._arrays import append_one, as_array, as_tensor, cast, library, like
from ensemble_torch.data import Kept, Rows
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import OUTPUT_STD, Head, Weights, pick
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.solvers.recursions import Discounted, Potter
from ensemble_torch.model.tuning.condensed import Block
from ensemble_torch.model.tuning.posterior import Posterior
from ensemble_torch.nn import recursion
from ensemble_torch.storage.state import Stateful, replaced


class Features(Stateful):
    """Computes a last layer's inputs: a network's hidden units, any inputs, and any constant.

    Wide inputs pass through their main `directions`, (runs, inputs, fewer). Where a network has no
    last layer that can be solved as it is, its hidden units and its own outputs pass through
    `projection`, (both, fewer).
    """

    _saved = {"directions": "directions", "projection": "projection"}

    def __init__(self, head: Head, dtype: torch.dtype, needs_constant: bool) -> None:
        self.head, self.dtype, self.needs_constant = head, dtype, needs_constant
        self.sees_inputs, self.columns = False, head.real_columns()
        self.directions: Tensor | None = None
        self.projection: Tensor | None = None

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """Returns the features of embedded rows, as (runs × networks, rows, width)."""
        if self.head.linear:
            return append_one(x) if self.needs_constant else x
        arrays = library(x)
        if self.projection is None:
            hidden = self.head.last_hidden(weights, x)
        else:  # Arms that were added later have no place in the projection.
            hidden = self.with_outputs(weights, x)[..., : len(self.projection)] @ self.projection
        if self.sees_inputs:
            inputs = self.inputs(x)
            inputs = inputs if self.directions is None else inputs @ like(self.directions, x)
            inputs = arrays.concatenate([append_one(inputs)[:, None]] * hidden.shape[1], 1)
            hidden = arrays.concatenate([hidden, inputs], 3)
        elif self.needs_constant:
            hidden = append_one(hidden)
        return hidden.reshape(-1, *hidden.shape[2:])

    def inputs(self, x: Tensor) -> Tensor:
        """Returns the real-valued columns of x. Integers, such as ids, are not quantities."""
        return x if self.columns is None else cast(x[..., self.columns], self.dtype)

    def with_outputs(self, weights: Weights, x: Tensor) -> Tensor:
        """Returns the last hidden units and then the outputs, as (runs, networks, rows, both)."""
        hidden = self.head.last_hidden(weights, x)
        if not (own := [weights[name] for name in self.head.per_arm]):
            return hidden
        layer = torch.cat([weight.reshape(*weight.shape[:3], -1) for weight in own], 3)
        return torch.cat([hidden, hidden @ layer.mT], 3)

    def outputs(self, weights: Weights, x: Tensor) -> Tensor:
        """Evaluates one member, whose weights include "last_layer", as (runs, 1, rows, outputs)."""
        hidden = {name: weight for name, weight in weights.items() if name != "last_layer"}
        layer = weights["last_layer"]
        return linear_outputs(layer, cast(self(hidden, x), layer.dtype))


class Drawn(NamedTuple):
    """What is kept of the latest `redraw`. Each is (stack, 1 or outputs, width, any)."""

    anchors: Tensor
    """The members' anchors, as (stack, outputs, width, columns)."""
    shared: Tensor
    """The members' shared weights."""
    own_root: Tensor
    """A root of the prior's covariance for an arm's own weights."""
    coupling: Tensor
    """An arm's covariance times this is a root of the covariance that the shared weights add."""


class Layers:
    """Holds each member's last layer, and moves it by the paper's update on fixed features.

    It stores no rows. The first axis of its tensors is a `stack` of runs × networks, and member m
    is column m // networks of network m % networks. The first features are those that the head's
    weights `names` multiply. Where the settings are found, the last feature is the constant 1.
    """

    recursion: Potter | Discounted
    _latest: tuple[Any, Any, Any] = None, None, None

    def __init__(self, loss: Loss, has_refits: bool) -> None:
        self.loss, self.has_refits, self.networks = loss, has_refits, loss.randomness.networks
        self.snapshot: Weights = {}
        """The networks' weights, from which the features come."""
        places = torch.arange(-(-loss.members // self.networks) * self.networks, device=loss.device)
        places = places.view(-1, self.networks).T
        is_member = places < loss.members  # A spare column copies the one before it.
        self.places = places - self.networks * ~is_member
        self.shares = is_member.double() / is_member.sum(1, keepdim=True)
        """Each column's share in its network's mean."""
        has_constant = loss.head.linear and loss.head.traits.has_intercept
        needs_constant = loss.constants.adds_features and not has_constant
        self.feature_map = Features(loss.head, loss.dtype, needs_constant)

    def start_at_prior(self, width: int) -> None:
        """Starts the recursion with no rows, for a last layer with `width` features."""
        loss, anchors = self.loss, self.given_anchors(width)
        root = OUTPUT_STD * torch.eye(width, dtype=torch.float64, device=loss.device)
        if own := self.own_width:
            root[:own, :own] = readout_prior(loss, self.names).root()
        else:
            root /= width**0.5
            anchors = root @ self.by_network(loss.randomness.unit_anchors(loss.head.outputs, width))
        if loss.retention < 1 and not self.has_refits:
            self.recursion = Discounted(root.to(anchors), anchors, loss.retention)
        else:
            self.recursion = Potter(root.to(anchors), anchors)
        self.drawn = Drawn(*4 * [anchors[:, :0]])

    def frozen(self) -> Self:
        """Returns a copy that later updates do not change."""
        copy = replaced(self.recursion, state=self.recursion.state.clone())
        copy.restored()
        return replaced(self, recursion=copy)

    @property
    def names(self) -> tuple[str, ...]:
        """The head's weights that are in the last layer."""
        return readout_names(self.loss) if self.feature_map.projection is None else ()

    @property
    def own_width(self) -> int:
        """The number of an arm's weights among those."""
        return sum(self.loss.priors[name].mean[0].numel() for name in self.names)

    @property
    def width(self) -> int:
        """The number of features."""
        return self.recursion.state.shape[2]

    @property
    def weights(self) -> Weights:
        """The head's own weights. Those of any features that the solver adds are left out."""
        return self.snapshot | self.as_weights(self.recursion.solutions)

    def features(self, x: Tensor) -> Tensor:
        """Returns the last layers' inputs for embedded rows, as (stack, rows, width).

        A context is as a rule learned right after it was acted on, so a network's last result for a
        single row is kept.
        """
        snapshot, (own, key, phi) = self.snapshot, self._latest
        is_kept = x.shape[1] == 1 and snapshot and (isinstance(x, ndarray) or x.is_cpu)
        wanted = (type(x), as_array(x).tobytes()) if is_kept else None
        if not (is_kept and own is snapshot and key == wanted):
            phi = cast(self.feature_map(snapshot, x), self.recursion.state.dtype)
        if is_kept:
            self._latest = snapshot, wanted, phi
        return phi

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """Evaluates the members, as `Solver.outputs` does."""
        solutions, phi = self.recursion.solutions, self.features(x)
        if self.networks == 1:
            own = solutions if member is None else pick({"all": solutions}, member)["all"]
            return linear_outputs(own, phi)
        return pick({"all": self.by_member(linear_outputs(solutions, phi))}, member)["all"]

    def member(self, index: int) -> tuple[Weights, Callable[[Weights, Tensor], Tensor]]:
        """Extracts one member, as `Solver.member` does."""
        weights = pick(self.snapshot, torch.tensor([index % self.networks]))
        weights["last_layer"] = self.by_member(self.recursion.solutions)[:, index, None]
        return weights, self.feature_map.outputs

    def mean(self) -> Tensor:
        """Returns the mean of each network's last layers, as (stack, 1, outputs, width)."""
        shares = self.shares.repeat(self.loss.runs, 1)[..., None, None]
        return (shares * self.recursion.solutions).sum(1, keepdim=True)

    def played(self, mean: Tensor, phi: Tensor, arm: Tensor) -> Tensor:
        """Returns the (runs, networks, rows) outputs of weights like `mean` for the played arms."""
        return played_outputs(mean, phi, self.stacked(arm)).view(len(arm), self.networks, -1)

    def loadings(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the factors that turn unit normals into the posterior's deviations in output.

        Args:
            x: (runs, rows, width): embedded rows.

        Returns:
            Two (stack, outputs, rows, any) tensors. The first multiplies normals that each arm has
            to itself, and the second multiplies normals that all the arms share.
        """
        root = self.recursion.root
        own = self.features(x).unsqueeze(1) @ root
        if not self.drawn.coupling.numel() or root.shape[1] == 1:
            return own, own[..., :0]
        return own, own @ root.mT @ self.drawn.coupling

    def own_variance(self, x: Tensor) -> Tensor:
        """Returns the variance of each arm's output given the shared weights, on the first network.

        Args:
            x: (runs, rows, width): embedded rows.

        Returns:
            (runs, rows, outputs).
        """
        first = slice(None, None, self.networks)
        own = self.features(x)[first, None] @ like(self.recursion.root, x)[first]
        return library(x).einsum("saij,saij->sia", own, own)

    def update(self, rows: Rows) -> None:
        """Moves the members, in place, to the minimum of their loss with these rows added."""
        if isinstance(rows.x, ndarray):
            return self._update_one(rows)
        rows, std = self.design(rows), self.stacked(self.loss.likelihood.std_of(rows.arm))
        if rows.weight is not None:
            std = std * rows.weight.rsqrt().unsqueeze(1)
        self.recursion.update(rows.x, rows.arm, rows.reward, rows.noise, std)

    def _update_one(self, row: Rows) -> None:
        """Does `update` for one row of one agent, which is in NumPy arrays."""
        likelihood, arm = self.loss.likelihood, row.arm.item()
        stack = slice(None) if self.networks > 1 or likelihood.family else 0
        block, phi = like(self.recursion.state, row.x)[stack, arm], self.features(row.x)[stack]
        target: Any = row.reward.item()
        std: Any = likelihood.std
        if likelihood.family:
            outputs = phi @ block[..., self.width :] @ like(self.shares, phi)[..., None]
            at = as_tensor(outputs.reshape(1, -1, 1)), as_tensor(row.reward)
            target, precision = (part.numpy()[0, :, None] for part in likelihood.linearised(*at, 1))
            std = precision**-0.5
        elif not isinstance(std, float):
            std = like(std, phi).item(arm)
        target = target + likelihood.spread * std * self.by_network(row.noise)[stack]
        recursion.potter_update(block, phi, target, std)

    def design(self, rows: Rows, at: Any = None, damping: float = 1.0) -> Rows:
        """Returns the rows as features and Gaussian targets, for the stack.

        Other likelihoods are linearised at the members' mean, or at the (runs, networks, rows)
        outputs that the function `at` gives for the features.
        """
        phi, arm, weight = self.features(rows.x), self.stacked(rows.arm), self.stacked(rows.weight)
        noise = cast(rows.noise, phi.dtype)
        noise = self.by_network(noise) if noise.shape[2] == self.loss.members else phi[..., :0]
        if not (likelihood := self.loss.likelihood).family:
            return Rows(phi, arm, self.stacked(rows.reward), noise, weight)
        outputs = self.played(self.mean(), phi, rows.arm) if at is None else at(phi)
        target, precision = likelihood.linearised(outputs.double(), rows.reward, damping)
        precision = precision.flatten(0, 1) * (1 if weight is None else weight)
        return Rows(phi, arm, target.flatten(0, 1), likelihood.spread * noise, precision)

    def start_at_posterior(self, posterior: Posterior) -> None:
        """Starts a new recursion with this covariance, whose members `redraw` must then draw."""
        plain, shape = posterior.data.uncentre, posterior.own.shape[:3]
        zeros = posterior.own.new_zeros(()).expand(*shape, self.places.shape[1])
        self.recursion = Potter(zeros[..., :1], zeros)
        for arms, root in posterior.roots():
            self.recursion.root[:, arms] = plain(root)

    def unit_noise(self, blocks: Sequence[Block]) -> list[Tensor]:
        """Draws new (stack, arms, rows, columns) perturbations for each block of condensed rows."""
        shapes = [block.table.shape[1:3] for block in blocks]
        sizes, loss = [shape.numel() for shape in shapes], self.loss
        unit = self.by_network(loss.likelihood.spread * loss.randomness.noise(sum(sizes), True))
        return [part.unflatten(1, s) for part, s in zip(unit.split(sizes, 1), shapes, strict=True)]

    def redraw(self, posterior: Posterior, noise: Sequence[Tensor]) -> None:
        """Draws new members, with new anchors and these perturbations of the condensed rows."""
        data, randomness = posterior.data, self.loss.randomness
        outputs, width = data.outputs, data.mean.shape[1]
        own = posterior.own.sqrt() * self.by_network(randomness.unit_anchors(outputs, width))
        shared = posterior.shared.sqrt() * self.by_network(randomness.unit_anchors(1, width))
        if randomness.draws.given_anchors is not None:
            own, shared = self.given_anchors(width), 0 * shared
        members, shared = posterior.members(noise, own, shared)

        plain = data.uncentre
        self.recursion.state[..., width:] = plain(members.add_(shared))
        coupling = own[:, :0]
        if self.loss.members == 1:  # Only a baseline that draws from the posterior itself needs it.
            coupling = posterior.shared_root() / posterior.own
            coupling = coupling + data.mean[:, None, :, None] * coupling[..., -1:, :]
        own_root = torch.diag_embed(posterior.usual.sqrt()).unsqueeze(1)
        self.drawn = Drawn(plain(shared + own), plain(shared), plain(own_root), coupling)

    def take_arms(self, kept: Kept) -> None:
        """Keeps these arms exactly as they are, and appends the head's new arms at their prior."""
        drawn, state = self.drawn, self.recursion.state[:, kept]
        known, width = state.shape[1:3]
        if isinstance(self.recursion, Potter) and drawn.anchors.numel():
            unit = self.loss.randomness.unit_anchors(self.loss.head.outputs - known, width)
            anchors = drawn.shared + drawn.own_root @ self.by_network(unit)
            self.drawn = drawn._replace(anchors=torch.cat([drawn.anchors[:, kept], anchors], 1))
            self.recursion.extend(state, drawn.own_root, anchors)
        else:
            self.start_at_prior(width)
            self.recursion.state[:, :known] = state
            self.recursion.restored()

    def by_network(self, values: Any) -> Any:
        """Rearranges (runs, ..., members) values as (stack, ..., columns)."""
        if self.networks == 1:
            return values
        values = values[..., like(self.places, values)]
        for axis in range(values.ndim - 2, 1, -1):  # NumPy's `moveaxis` costs more than these.
            values = values.swapaxes(axis, axis - 1)
        return values.reshape(len(values) * self.networks, *values.shape[2:])

    def by_member(self, values: Any) -> Any:
        """Rearranges (stack, columns, ...) values as (runs, members, ...)."""
        shape = values.shape[2:]
        values = values.reshape(self.loss.runs, self.networks, -1, *shape).swapaxes(1, 2)
        return values.reshape(self.loss.runs, -1, *shape)[:, : self.loss.members]

    def stacked(self, values: Any) -> Any:
        """Repeats a (runs, ...) tensor for each network, which gives (stack, ...)."""
        if self.networks == 1 or not isinstance(values, Tensor):
            return values
        return values.repeat_interleave(self.networks, 0)

    def given_anchors(self, width: int) -> Tensor:
        """Returns the loss's anchors for the last layer, as (stack, outputs, width, columns).

        Any features beyond the head's own get zeros.
        """
        loss = self.loss
        shape = loss.runs, loss.members, loss.head.outputs, -1
        none = torch.empty(*shape[:3], 0, dtype=loss.dtype, device=loss.device)
        anchors = torch.cat([none, *(loss.anchors[name].reshape(shape) for name in self.names)], 3)
        anchors = anchors.double() if self.has_refits else anchors
        anchors = torch.constant_pad_nd(anchors, (0, width - anchors.shape[3]))
        return self.by_network(anchors.permute(0, 2, 3, 1))

    def as_weights(self, solutions: Tensor) -> Weights:
        """Splits (stack, columns, outputs, width) last layers into the head's weights."""
        shapes = [self.loss.priors[name].mean.shape for name in self.names]
        own = self.by_member(solutions)[..., : self.own_width].to(self.loss.dtype)
        parts = own.split([shape[1:].numel() for shape in shapes], 3) if shapes else ()
        return {
            name: part.reshape(*part.shape[:2], *shape)
            for name, part, shape in zip(self.names, parts, shapes, strict=True)
        }


def readout_names(loss: Loss) -> tuple[str, ...]:
    """Returns the names of the weights in a head's linear last layer, if it has such a layer."""
    if loss.head.linear:
        return ("weight",)
    return tuple(name for name in loss.head.per_arm if name in loss.priors)


def readout_prior(loss: Loss, names: tuple[str, ...]) -> Gaussian:
    """Returns the prior of the (outputs, width) weights that multiply a head's `last_hidden`."""
    priors = loss.head.priors()
    parts = [priors[name].to(loss.device, torch.float64) for name in names]
    means = [part.mean.reshape(loss.head.outputs, -1) for part in parts]
    stds = [(part.std * torch.ones_like(part.mean))[0].reshape(-1) for part in parts]
    return Gaussian(torch.cat(means, 1), torch.cat(stds), parts[0].correlation_root)


def played_outputs(weights: Tensor, phi: Tensor, arm: Tensor) -> Tensor:
    """Computes only the played arms' outputs, as (runs, any, rows).

    `weights` is (runs, any, outputs, width), and `phi` is (runs, rows, width).
    """
    return (weights.take_along_dim(arm[:, None, :, None], 2) * phi.unsqueeze(1)).sum(3)


def as_table(rows: Rows) -> Tensor:
    """Joins rows whose x is Φ into √weight · [Φ | y], as (runs, rows, width + 1) in float64."""
    table = torch.cat([rows.x.double(), rows.reward.unsqueeze(2)], 2)
    return table if rows.weight is None else table.mul_(rows.weight.sqrt().unsqueeze(2))
