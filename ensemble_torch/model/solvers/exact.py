"""The base of the solvers that keep each member's last layer at its exact minimum."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ensemble_torch import _locks
from ensemble_torch._arrays import cast, library, like
from ensemble_torch.data import Rows
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import OUTPUT_STD, Weights, pick
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.settings import Settings, Solution
from ensemble_torch.model.solvers.base import Evidence, Solver
from ensemble_torch.model.solvers.features import Features
from ensemble_torch.model.solvers.recursions import Discounted, Potter
from ensemble_torch.model.tuning import schedule
from ensemble_torch.model.tuning.condensed import Block
from ensemble_torch.model.tuning.posterior import Posterior
from ensemble_torch.storage.state import replaced


class Drawn(NamedTuple):
    """What is kept of the latest `redraw`. Each is (stack, 1, width, any), except the anchors."""

    anchors: Tensor
    """The members' anchors, as (stack, outputs, width, columns)."""
    shared: Tensor
    """The members' shared weights."""
    own_root: Tensor
    """A root of the prior's covariance for an arm's own weights."""
    coupling: Tensor
    """An arm's covariance times this is a root of the covariance that the shared weights add."""


class ExactSolver(Solver):
    """Keeps each member's last layer at the exact minimum of its loss.

    Between refits this is the paper's update, on fixed features with a fixed prior and noise.

    The first axis of its tensors is a `stack` of runs × networks, and member m is column m //
    networks of network m % networks. The first features are those that the head's weights `names`
    multiply. Where the settings are found, the last feature is the constant 1.
    """

    is_exact = weighs_rows = True
    _saved = {"members": "recursion", "drawn": "drawn", "features": "feature_map"}
    recursion: Potter | Discounted
    snapshot: Weights
    """The networks' weights, from which the features come."""
    hidden_width = 0
    """How many of the features, at the start, are hidden units."""
    steps_to_minimum = 1
    """How many of Newton's steps a refit takes, each on newly `condensed` rows."""

    def setup(self) -> None:
        loss = self.loss
        self.networks, self.snapshot = loss.randomness.networks, {}
        places = torch.arange(-(-loss.members // self.networks) * self.networks, device=loss.device)
        places = places.view(-1, self.networks).T
        self.is_member = places < loss.members  # A spare column copies the one before it.
        self.places = places - self.networks * ~self.is_member
        has_constant = loss.head.linear and loss.head.traits.has_intercept
        needs_constant = loss.constants.adds_features and not has_constant
        self.feature_map = Features(loss.head, loss.dtype, needs_constant)
        self.restored()

    def restored(self) -> None:
        self.names = readout_names(self.loss) if self.feature_map.projection is None else ()
        self.own_width = sum(self.loss.priors[name].mean[0].numel() for name in self.names)
        if isinstance(old := getattr(self, "recursion", None), Discounted):  # The file has anchors.
            old.anchor(old.prior[:, :1, :, : old.width], self._given_anchors(old.width))

    def start_at_prior(self, width: int) -> None:
        """Starts the recursion with no rows, for a last layer with `width` features."""
        loss, anchors = self.loss, self._given_anchors(width)
        root = OUTPUT_STD * torch.eye(width, dtype=torch.float64, device=loss.device)
        if own := self.own_width:
            root[:own, :own] = readout_prior(loss, self.names).root()
        else:
            root /= width**0.5
            anchors = root @ self.by_network(loss.randomness.unit_anchors(loss.head.outputs, width))
        if loss.retention < 1 and not self.refits_per_doubling():
            self.recursion = Discounted(root.to(anchors), anchors, loss.retention)
        else:
            self.recursion = Potter(root.to(anchors), anchors)
        none = anchors[:, :0]
        self.drawn = Drawn(none, none, none, none)

    def features(self, x: Tensor) -> Tensor:
        """Returns the last layers' inputs for embedded rows, as (stack, rows, width)."""
        return self.feature_map(self.snapshot, x)

    @abstractmethod
    def condensed(self, step: int, mean: Tensor | None = None) -> list[Block]:
        """Compresses all the rows that the solver has, for a refit.

        Args:
            step: the number of this Newton step, from 0. A Gaussian likelihood needs only one.
            mean: (stack, 1, outputs, width): the weights at which to linearise any other.

        Returns:
            Blocks of arms, with each arm's features and targets.
        """

    def inflation(self) -> Tensor | None:
        """Returns the (stack, outputs) factor by which dropping rows has raised the variance."""
        return None

    def evidence(self) -> Evidence | None:
        found = super().evidence()
        return found and found._replace(draft=self._drafter(found.rows))

    def apply(self, settings: Settings) -> None:
        with _locks.released() as is_shared:
            successor = self._successor(settings.solution, is_shared)
        self.read_settings(settings)
        self._become(successor)
        self._unseen.rows = ()

    def shortest_refit_gap(self) -> int:
        return schedule.shortest_gap(self.loss.head.outputs)

    @property
    def weights(self) -> Weights:
        """The head's own weights. Those of any features that the solver adds are left out."""
        return self._as_weights(self.recursion.solutions)

    def weights_are_whole(self) -> bool:
        return self.own_width == self.recursion.state.shape[2]

    def current_anchors(self) -> Weights:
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
        """Returns the factors that turn unit normals into the posterior's deviations in output.

        Args:
            x: (runs, rows, width): embedded rows.

        Returns:
            Two (stack, outputs, rows, any) tensors. The first multiplies normals that each arm has
            to itself, and the second multiplies normals that all the arms share.
        """
        root = self.recursion.root
        own = self._phi(x).unsqueeze(1) @ root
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
        root, phi = like(self.recursion.root, x)[:: self.networks], self._phi(x)[:: self.networks]
        own = phi[:, None] @ root
        return library(x).einsum("saij,saij->sia", own, own)

    def add(self, rows: Rows) -> None:
        if rows.x.shape[1] < schedule.LARGE_BATCH:
            return self._update(self.recursion, rows)
        with _locks.released() as is_shared:
            recursion = self._copy_of_recursion() if is_shared else self.recursion
            self._update(recursion, rows)
        self.recursion = recursion

    def design(self, rows: Rows, at: Tensor | None = None, damping: float = 1.0) -> Rows:
        """Returns the rows as features and Gaussian targets, for the stack.

        Other likelihoods are linearised `at` (runs, networks, rows) outputs, or at those of weights
        that are laid out like `mean`, which is the default.
        """
        phi, arm, weight = self._phi(rows.x), self.stacked(rows.arm), self.stacked(rows.weight)
        noise = cast(rows.noise, self.recursion.state.dtype)
        noise = self.by_network(noise) if noise.shape[2] == self.loss.members else phi[..., :0]
        if not (likelihood := self.loss.likelihood).family:
            return Rows(phi, arm, self.stacked(rows.reward), noise, weight)
        if (at := self.mean() if at is None else at).ndim == 4:
            at = played_outputs(at, phi, arm).view(len(rows.x), self.networks, -1)
        target, precision = likelihood.linearised(at.double(), rows.reward, damping)
        precision = precision.flatten(0, 1) * (1 if weight is None else weight)
        return Rows(phi, arm, target.flatten(0, 1), likelihood.spread * noise, precision)

    def mean(self) -> Tensor:
        """Returns the mean of each network's last layers, as (stack, 1, outputs, width)."""
        shares = self.is_member.double() / self.is_member.sum(1, keepdim=True)
        shares = shares.repeat(self.loss.runs, 1)[..., None, None]
        return (shares * self.recursion.solutions).sum(1, keepdim=True)

    def redraw(self, posterior: Posterior) -> None:
        """Draws the members again, with new anchors and new perturbations of the condensed rows.

        A row that stands for several has one perturbation for them all, since it tells no more
        than one row does.
        """
        data, randomness = posterior.data, self.loss.randomness
        outputs, width = data.outputs, data.mean.shape[1]
        shapes = [block.table.shape[1:3] for block in data.blocks]
        sizes = [shape.numel() for shape in shapes]
        spread = self.loss.likelihood.spread
        unit = spread * self.by_network(randomness.noise(sum(sizes), afresh=True))
        noise = [w.unflatten(1, s) for w, s in zip(unit.split(sizes, 1), shapes, strict=True)]
        if (inflation := self.inflation()) is not None:
            for block, part in zip(data.blocks, noise, strict=True):
                part *= inflation[:, block.arms, None, None].sqrt()
        own = posterior.own.sqrt() * self.by_network(randomness.unit_anchors(outputs, width))
        shared = posterior.shared.sqrt() * self.by_network(randomness.unit_anchors(1, width))
        if randomness.draws.given_anchors is not None:
            own, shared = self._given_anchors(width), 0 * shared
        members, shared = posterior.members(noise, own, shared)

        plain = data.uncentre
        if width != self.recursion.state.shape[2]:  # The inputs' directions have changed in number.
            self.recursion = Potter(members.new_zeros(()), members)
        self.recursion.state[..., width:] = plain(members.add_(shared))
        for arms, root in posterior.roots():
            self.recursion.root[:, arms] = plain(root)
        coupling = posterior.shared_root() / posterior.own
        coupling = coupling + data.mean[:, None, :, None] * coupling[..., -1:, :]
        own_root = torch.diag_embed(posterior.own[..., 0].sqrt())
        self.drawn = Drawn(plain(shared + own), plain(shared), plain(own_root), coupling)

    def grow(self) -> None:
        """Appends the new arms at their prior. The old arms stay exactly as they are."""
        old, drawn = self.recursion, self.drawn
        known, width = old.state.shape[1:3]
        if drawn.anchors.numel():
            unit = self.loss.randomness.unit_anchors(self.loss.head.outputs - known, width)
            anchors = drawn.shared + drawn.own_root @ self.by_network(unit)
            self.drawn = drawn._replace(anchors=torch.cat([drawn.anchors, anchors], 1))
            old.extend(drawn.own_root, anchors)  # type: ignore[union-attr]
        else:
            self.start_at_prior(width)
            self.recursion.state[:, :known] = old.state
            self.recursion.restored()

    def keep_arms(self, kept: Tensor) -> None:
        super().keep_arms(kept)
        self._former = {name: mean[:, :, kept] for name, mean in self._former.items()}
        self.recursion.keep(kept)
        if self.drawn.anchors.numel():
            self.drawn = self.drawn._replace(anchors=self.drawn.anchors[:, kept])

    def clear(self) -> None:
        self.setup()

    def bytes_per_run(self, steps: int) -> int:
        copies = 16 if self.refits_per_doubling() or self.loss.retention < 1 else 4
        return copies * self.recursion.state.nbytes // self.loss.runs

    def by_network(self, values: Any) -> Any:
        """Rearranges (runs, ..., members) values as (stack, ..., columns)."""
        if self.networks == 1:
            return values
        values = library(values).moveaxis(values[..., like(self.places, values)], -2, 1)
        return values.reshape(-1, *values.shape[2:])

    def by_member(self, values: Any) -> Any:
        """Rearranges (stack, columns, ...) values as (runs, members, ...)."""
        shape = values.shape[2:]
        values = values.reshape(self.loss.runs, self.networks, -1, *shape).swapaxes(1, 2)
        return values.reshape(self.loss.runs, -1, *shape)[:, : self.loss.members]

    @abstractmethod
    def _drafter(self, new: Rows) -> Callable[[Loss], "ExactSolver"]:
        """Returns `Evidence.draft`, given the rows since the last refit."""

    def _successor(self, solution: Solution | None, is_shared: bool) -> "ExactSolver":
        """Returns a copy that has the members after a refit. If shared, these ones stay."""
        if solution is None:
            successor = replaced(self)
            successor._solve_again()
            return successor
        successor = solution.draft
        if is_shared:
            successor.recursion = self._copy_of_recursion()
        successor.redraw(solution.posterior)
        successor._former = {"mean": successor.mean()} | solution.trials
        return successor

    def _copy_of_recursion(self) -> Potter | Discounted:
        recursion = replaced(self.recursion, state=self.recursion.state.clone())
        recursion.restored()
        return recursion

    def _become(self, successor: "ExactSolver") -> None:
        """Takes a copy's features, rows and members."""
        vars(self).update(vars(successor), loss=self.loss)

    def _update(self, recursion: Potter | Discounted, rows: Rows) -> None:
        rows, std = self.design(rows), self.stacked(self.loss.likelihood.std_of(rows.arm))
        if rows.weight is not None:
            std = std * rows.weight.rsqrt().unsqueeze(1)
        recursion.update(rows.x, rows.arm, rows.reward, rows.noise, std)

    def _solve_again(self) -> None:
        """Solves the last layers on a new snapshot of the networks, with the settings unchanged.

        It is the refit under given settings, which only a solver with `refreshes` has.
        """

    def _weights_to_score(self) -> Weights:
        mean, trials = self.mean(), len(self.loss.constants.hidden_variances)
        return {"mean": mean, "trials": mean[:: self.networks].expand(-1, trials, -1, -1)}

    def _forecasts(self, rows: Rows) -> list[Tensor]:
        phi, arm, count = self.features(rows.x), self.stacked(rows.arm), self.networks
        means = (played_outputs(mean, phi, arm) for mean in (self._former["mean"], self.mean()))
        forecasts = [outputs.view(len(rows.x), count, -1) for outputs in means]
        if "trials" in self._former:  # Only the first network has them.
            forecasts.append(played_outputs(self._former["trials"], phi[::count], rows.arm))
        return forecasts

    def _variance(self, rows: Rows) -> Tensor | None:
        return super()._variance(rows) if self.loss.likelihood.family else None

    def _phi(self, x: Tensor) -> Tensor:
        return cast(self.features(x), self.recursion.state.dtype)

    def stacked(self, values: Any) -> Any:
        """Repeats (runs, ...) values for each network, which gives (stack, ...).

        A number or one agent's array is returned as it is, since it broadcasts.
        """
        if self.networks == 1 or not isinstance(values, Tensor):
            return values
        return values.repeat_interleave(self.networks, 0)

    def _given_anchors(self, width: int) -> Tensor:
        """Returns the loss's anchors for the last layer, as (stack, outputs, width, columns).

        Any features beyond the head's own get zeros.
        """
        loss = self.loss
        shape = loss.runs, loss.members, loss.head.outputs, -1
        none = torch.empty(*shape[:3], 0, dtype=loss.dtype, device=loss.device)
        anchors = torch.cat([none, *(loss.anchors[name].reshape(shape) for name in self.names)], 3)
        anchors = anchors.double() if self.refits_per_doubling() else anchors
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
