"""The paper's exact update, on features that networks learn."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights, played
from ensemble_torch.model.loss import carried
from ensemble_torch.model.settings import Settings
from ensemble_torch.model.solvers.base import CAPACITY, Solver
from ensemble_torch.model.solvers.exact import ExactSolver
from ensemble_torch.model.solvers.expansion import Expansion
from ensemble_torch.model.solvers.gradient import Adam
from ensemble_torch.model.solvers.iterative import ReplaySolver
from ensemble_torch.model.solvers.layers import (
    Layers,
    as_table,
    readout_names,
    readout_prior,
)
from ensemble_torch.model.solvers.recursions import Potter
from ensemble_torch.model.tuning.condensed import Block, ForEachArm, condense, cross_products
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.posterior import inverse_root
from ensemble_torch.model.tuning.priors import main_directions
from ensemble_torch.storage.state import replaced

_RATE = 0.02
_CHUNK = 2**20  # Numbers in the features that a refit computes at once.
_HELD = 2**22  # Up to this many are kept for its second pass, and not computed again.
_SAMPLE = 2048  # Rows from which the inputs' main directions are found.
_WIDEST = 256  # Solving a last layer costs the cube of its width at each refit.
_PROJECTED = 128, 64  # What is left of more hidden units than that, and of a network's outputs.


class LastLayer(ExactSolver):
    """Solves each member's last layer exactly, on hidden layers that Adam trains.

    The members are spread over the agent's networks, and each network is trained on the anchor and
    the perturbations of its first member. The last layers use a `snapshot` of the networks, and are
    solved again on a new one at each refit. Where the settings are found, they also see the inputs
    themselves, or their main directions. For a likelihood other than the Gaussian, they minimise
    the loss's quadratic expansion around their mean.

    Args:
        learning_rate: Adam's first rate, which by default is 0.02.
        batch_size: the number of rows in a minibatch.
        steps: the number of steps in a round of training.
        interval: the number of new rows between rounds.
        decay: whether the rate falls as the inverse square root of the steps taken.
        autograd: whether to use autograd even if the head has a hand-written backward pass.
        capacity: the most rows to store.
        refreshes: the number of refits for each doubling of the rows.
    """

    dtype = torch.float32
    _saved = {"network_loss": "network_loss", "network": "network"}
    _saved |= {"hidden_layers": "layers.snapshot"}

    def __init__(
        self,
        learning_rate: float | None = None,
        batch_size: int = 128,
        steps: int = 1,
        interval: int = 4,
        decay: bool = True,
        autograd: bool = False,
        capacity: int = CAPACITY,
        refreshes: int = Constants.refits[1],
    ) -> None:
        settings = learning_rate, batch_size, steps, interval, decay, autograd
        network = Adam(*settings, capacity=capacity)
        network.learning_rate, network.finds_features = learning_rate or _RATE, True
        self.network: ReplaySolver = network
        self.refreshes = _checks.whole("refreshes", refreshes)

    def setup(self) -> None:
        loss, head, is_found = self.loss, self.loss.head, self.loss.constants.adds_features
        may_project = head.traits.is_users_network and is_found
        is_solvable = loss.likelihood.squared_error or loss.likelihood.family
        if not (readout_names(loss) or may_project) or not is_solvable:
            raise ValueError(
                'the "last-layer" solver needs a head that ends in a linear layer, and perturbed '
                'targets; use "adam"'
            )
        super().setup()
        self.weighs_rows = self.network.weighs_rows
        self.network_loss = loss.of_networks()
        self.network.start(self.network_loss, self.random)
        layers, features = self.layers, self.layers.feature_map
        layers.snapshot = self._new_snapshot()

        row = loss.example_row()
        if may_project and not 0 < layers.own_width <= _WIDEST + 1:
            features.projection = self._projection(features.with_outputs(layers.snapshot, row))
        self.restored()
        features.sees_inputs = is_found and head.standardize and bool(self.hidden)
        inputs = features.inputs(row).shape[2]
        # A module that takes several tensors decides how they combine, as when one masks another.
        if features.sees_inputs and any(len(each.leaves) > 1 for each in head.traits.layouts):
            features.directions = row.new_zeros(loss.runs, inputs, 0, dtype=loss.dtype)
        else:
            features.directions = self._random_directions(inputs)
        layers.start_at_prior(features(layers.snapshot, row).shape[2])

    def restored(self) -> None:
        layers, projection = self.layers, self.layers.feature_map.projection
        self.hidden = [name for name in self.loss.priors if name not in layers.names]
        self.hidden_width = layers.own_width if projection is None else projection.shape[1]
        self.hidden_width *= bool(self.hidden)

    @property
    def stepping(self) -> Solver:
        return self.network

    def current_anchors(self) -> Weights:
        hidden = {name: self.network_loss.anchors[name] for name in self.hidden}
        return super().current_anchors() | hidden

    def add(self, rows: Rows) -> None:
        self.learn(rows, passes=0)

    def learn(self, rows: Rows, passes: int = 1) -> None:
        self.layers.update(rows)
        self.store(rows, passes)

    def store(self, rows: Rows, passes: int = 1) -> None:
        if rows.raw is not None:  # The members get new perturbations at each refit.
            rows = rows._replace(noise=rows.noise[..., : self.layers.networks])
        self.network.learn(rows, passes) if passes and self.hidden else self.network.add(rows)

    def read_settings(self, settings: Settings) -> None:
        super().read_settings(settings)
        self.network_loss.scaler = self.loss.scaler
        self.network_loss.likelihood.apply(settings.noise.network_std, settings.noise)

    def converge(self) -> None:
        if self._former:  # A refit has just fitted the prior to these features, so they must stay.
            return
        if self.hidden:
            self.network.converge()
        self.refresh()

    def refit(self, new: Rows) -> None:
        """Takes a new snapshot of the networks, and finds the inputs' main directions again."""
        layers, features = self.layers, self.layers.feature_map
        if (start := features.directions) is None or start.shape[2]:
            start = self._random_directions(features.inputs(new.x).shape[2])
        if start is not None and start.shape[2]:
            start = main_directions(features.inputs(self.network.replay.sample(_SAMPLE).x), start)
        self.network.refit(new)
        layers.snapshot = self._new_snapshot()
        layers.feature_map = replaced(features, directions=start)

    def refresh(self) -> None:
        """Solves the last layers on a new snapshot, from all the rows and the head's own prior.

        θₘ = (ΦᵀΦ + Λ)⁻¹ (Λθ₀ₘ + Φᵀy + σ Φᵀwₘ), where Λ = σ² Σ₀⁻¹ and wₘ is unit noise.
        """
        layers = replaced(self.layers, snapshot=self._new_snapshot())
        std, outputs, width = self.loss.likelihood.std, self.loss.head.outputs, layers.width
        ridge = std**2 * torch.cholesky_inverse(readout_prior(self.loss, layers.names).root())
        for _ in (expansion := Expansion(self.loss)):
            sums: Tensor = self.repeats * sum(  # type: ignore[assignment]
                cross_products(torch.cat([as_table(rows), rows.noise], 2), rows.arm, outputs, width)
                for rows in self._stored(layers, expansion)
            )
            gram, phi_y, noise = sums.tensor_split([width, width + 1], 3)
            root, pull = inverse_root(gram + ridge), ridge @ layers.given_anchors(width) + phi_y
            layers.recursion = Potter(std * root, root @ (root.mT @ (pull + std * noise)))
        self.layers = layers

    def condensed(self, expansion: Expansion, mean: Tensor | None = None) -> list[Block]:
        pieces: Any = self._pieces(expansion, mean)
        if self.widens and self.network.replay.stored * self._numbers_in_a_row() <= _HELD:
            pieces = self._held_pieces = list(pieces)
        return condense(pieces, self.loss.head.outputs)

    def condensed_errors(self, times_errors: ForEachArm) -> list[Block]:
        pieces = vars(self).pop("_held_pieces", None) or self._pieces(Expansion(self.loss))
        return condense(pieces, self.loss.head.outputs, each=times_errors)

    def grow(self) -> None:
        layers, kept = self.layers, self.loss.kept
        self.network_loss.take_arms(kept, self.loss.of_networks().anchors)
        self.network.take_arms(kept)
        layers.snapshot = carried(layers.snapshot, self.network.weights, kept)
        layers.take_arms(kept)

    def bytes_per_run(self, steps: int) -> int:
        features = 48 * self.layers.networks * self.layers.width * min(steps, 256)
        return super().bytes_per_run(steps) + self.network.bytes_per_run(steps) + features

    @property
    def repeats(self) -> float:
        """How many rows a stored one stands for, on average."""
        return self.network.replay.seen / self.network.replay.stored

    def inflation(self) -> Tensor | None:
        if self.repeats == 1:
            return None
        return self.layers.stacked(self.network.replay.inflation(self.loss.head.outputs))

    def _numbers_in_a_row(self) -> int:
        return self.loss.runs * self.layers.networks * self.layers.width

    def _pieces(self, expansion: Expansion, mean: Any = None) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in self._stored(self.layers, expansion, mean):
            yield as_table(rows).mul_(self.repeats**0.5), rows.arm

    def _stored(self, layers: Layers, expansion: Expansion, mean: Any = None) -> Iterator[Rows]:
        """Yields the `design` of all the rows in replay, in chunks, for a step of Newton's."""
        loss, replay = self.loss, self.network.replay

        def points(phi: Tensor) -> Tensor:
            # The members suit the old features, so the first step starts at the networks' outputs.
            if self.hidden and not expansion.step:
                outputs = played(loss.head.forward(layers.snapshot, rows.x), rows.arm)
            else:
                outputs = layers.played(layers.mean() if mean is None else mean, phi, rows.arm)
            return expansion.move(start, outputs.double())

        size = max(256, _CHUNK // self._numbers_in_a_row())
        for start in range(0, replay.stored, size):
            rows = replay.span(start, start + size)
            if (share := rows.share) is not None:  # Its copies would all have one perturbation.
                weight = share if rows.weight is None else share * rows.weight
                rows = rows._replace(weight=weight, noise=rows.noise * share.sqrt().unsqueeze(2))
            # Damping helps a first step from far away, but would underestimate the variance.
            yield (design := layers.design(rows, points, damping=not expansion.step))
            if loss.likelihood.family and design.weight is not None:
                expansion.note(self.repeats * design.weight)

    def _projection(self, both: Tensor) -> Tensor:
        """Draws the matrix that narrows a network's hidden units and outputs, if they are many.

        The two are projected separately, since the outputs keep all that a network has learned.
        """
        loss, blocks = self.loss, []
        widths = both.shape[3] - loss.head.outputs, loss.head.outputs
        for width, limit, kept in zip(widths, (_WIDEST, _PROJECTED[1]), _PROJECTED, strict=True):
            mixing = self.random.normal(width, kept) / width**0.5
            blocks.append(mixing if width > limit else torch.eye(width).to(mixing))
        return torch.block_diag(*blocks).to(loss.dtype)

    def _random_directions(self, width: int) -> Tensor | None:
        """Draws directions on which to project the inputs, or None if they need no projection."""
        loss = self.loss
        if not self.layers.feature_map.sees_inputs:
            return None
        for_one_arm, least = loss.constants.most_inputs
        if width <= (most := max(least, int(for_one_arm / loss.head.outputs**0.5))):
            return None
        draws = self.random.normal(loss.runs, width, most)
        return (draws / width**0.5).to(loss.dtype)

    def _new_snapshot(self) -> Weights:
        return {name: weight.clone() for name, weight in self.network.weights.items()}
