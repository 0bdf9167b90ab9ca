"""The paper's exact update, on features that networks learn."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _locks
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights, played
from ensemble_torch.model.loss import Loss, widen
from ensemble_torch.model.settings import Settings
from ensemble_torch.model.solvers.base import CAPACITY, Solver
from ensemble_torch.model.solvers.exact import ExactSolver, as_table, readout_names, readout_prior
from ensemble_torch.model.solvers.gradient import Adam
from ensemble_torch.model.solvers.iterative import ReplaySolver
from ensemble_torch.model.solvers.recursions import Potter
from ensemble_torch.model.tuning.condensed import Block, condense, cross_products
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.posterior import inverse_root
from ensemble_torch.model.tuning.priors import main_directions
from ensemble_torch.storage.state import replaced

_RATE = 0.02
_CHUNK = 2**20  # Numbers in the features that a refit holds at once.
_DAMPING = 0.1  # Its decay for each Newton step. Full damping would underestimate the variance.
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
    _saved = {"network_loss": "network_loss", "network": "network", "hidden_layers": "snapshot"}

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
        loss, head = self.loss, self.loss.head
        may_project = head.traits.is_users_network and loss.constants.adds_features
        is_solvable = loss.likelihood.squared_error or loss.likelihood.family
        if not (readout_names(loss) or may_project) or not is_solvable:
            raise ValueError(
                'the "last-layer" solver needs a head that ends in a linear layer, and perturbed '
                'targets; use "adam"'
            )
        super().setup()
        self.weighs_rows = self.network.weighs_rows
        self.steps_to_minimum = 2 if loss.likelihood.family else 1
        self.network_loss = loss.of_networks()
        self.network.start(self.network_loss, self.random)
        self.snapshot = self._new_snapshot()

        row = loss.scaler.embed(loss.scaler.encode(head.example_row(loss.runs, loss.device)))
        features, inputs = self.feature_map, self.feature_map.inputs(row).shape[2]
        if may_project and not 0 < self.own_width <= _WIDEST + 1:
            features.projection = self._projection(features.with_outputs(self.snapshot, row))
            self.restored()
        features.sees_inputs = bool(
            loss.constants.adds_features and self.hidden and head.standardize
        )
        # A module that takes several tensors decides how they combine, as when one masks another.
        if features.sees_inputs and any(len(each.leaves) > 1 for each in head.traits.layouts):
            features.directions = row.new_zeros(loss.runs, inputs, 0, dtype=loss.dtype)
        else:
            features.directions = self._random_directions(inputs)
        self.start_at_prior(self.features(row).shape[2])

    def restored(self) -> None:
        super().restored()
        self.hidden = [name for name in self.loss.priors if name not in self.names]
        projection = self.feature_map.projection
        self.hidden_width = self.own_width if projection is None else projection.shape[1]
        self.hidden_width *= bool(self.hidden)

    @property
    def weights(self) -> Weights:
        return self.snapshot | super().weights

    @property
    def stepping(self) -> Solver:
        return self.network

    def current_anchors(self) -> Weights:
        hidden = {name: self.network_loss.anchors[name] for name in self.hidden}
        return super().current_anchors() | hidden

    def add(self, rows: Rows) -> None:
        self.network.add(self._to_store(rows))
        super().add(rows)

    def learn(self, rows: Rows, passes: int = 1) -> None:
        if not self.hidden:
            return self.add(rows)
        super().add(rows)
        with _locks.released():  # The members have only a snapshot of the networks.
            self.network.learn(self._to_store(rows), passes)

    def read_settings(self, settings: Settings) -> None:
        super().read_settings(settings)
        self.network_loss.likelihood.apply(settings.network_noise_std, settings)

    def converge(self) -> None:
        if self._former:  # A refit has just fitted the prior to these features, so they must stay.
            return
        with _locks.released():
            if self.hidden:
                self.network.converge()
            successor = replaced(self)
            for _ in range(3 if self.loss.likelihood.family else 1):
                successor._solve_again()
        self._become(successor)

    def condensed(self, step: int, mean: Tensor | None = None) -> list[Block]:
        size, designs = self.repeats**0.5, self._stored(step, mean)
        pieces = ((as_table(rows).mul_(size), rows.arm) for rows in designs)
        return condense(pieces, self.loss.head.outputs)

    def grow(self) -> None:
        self.network_loss.widen_anchors(self.loss.of_networks().anchors)
        self.network.grow()
        self.snapshot = widen(self.snapshot, self.network.weights)
        super().grow()

    def keep_arms(self, kept: Tensor) -> None:
        self.network_loss.keep_arms(kept)
        self.network.keep_arms(kept)
        self.snapshot = self.loss.of_arms(self.snapshot, kept)
        super().keep_arms(kept)

    def bytes_per_run(self, steps: int) -> int:
        features = 48 * self.networks * self.recursion.state.shape[2] * min(steps, 256)
        return super().bytes_per_run(steps) + self.network.bytes_per_run(steps) + features

    @property
    def repeats(self) -> float:
        """How many rows a stored one stands for, on average."""
        return self.network.replay.seen / self.network.replay.stored

    def inflation(self) -> Tensor | None:
        if self.repeats == 1:
            return None
        return self.stacked(self.network.replay.inflation(self.loss.head.outputs))

    def _drafter(self, new: Rows) -> Callable[[Loss], ExactSolver]:
        start, sample = self.feature_map.directions, None
        if start is None or start.shape[2]:
            start = self._random_directions(self.feature_map.inputs(new.x).shape[2])
            sample = None if start is None else self.network.replay.sample(_SAMPLE)
        return partial(self._with_features, self._new_snapshot(), start, sample)

    def _with_features(self, snapshot: Weights, start: Any, sample: Any, loss: Loss) -> ExactSolver:
        """Returns a copy on this snapshot, and on the main directions of any `sample` of rows."""
        if sample is not None:
            x = loss.scaler.stored_rows(sample.raw, sample.arm, sample.noise).x
            start = main_directions(self.feature_map.inputs(x), start)
        features = replaced(self.feature_map, directions=start)
        return replaced(self, loss=loss, snapshot=snapshot, feature_map=features)

    def _stored(self, step: int, at: Tensor | None = None) -> Iterator[Rows]:
        """Yields the `design` of all the rows in replay, in chunks, for this step of Newton's."""
        loss, replay = self.loss, self.network.replay
        size = max(256, _CHUNK // self.recursion.state[:, 0, :, 0].numel())
        for start in range(0, replay.stored, size):
            rows = replay.span(start, start + size, loss.scaler)
            if (share := rows.share) is not None:  # Its copies would all have one perturbation.
                weight = share if rows.weight is None else share * rows.weight
                rows = rows._replace(weight=weight, noise=rows.noise * share.sqrt().unsqueeze(2))
            # The members suit the old features, so the first step starts at the networks' outputs.
            if loss.likelihood.family and self.hidden and not step:
                at = played(loss.head.forward(self.snapshot, rows.x), rows.arm)
            yield self.design(rows, at, damping=_DAMPING**step)

    def _solve_again(self) -> None:
        self.snapshot = self._new_snapshot()
        for step in range(self.steps_to_minimum):
            self._solve(step)

    def _solve(self, step: int) -> None:
        """Solves the last layers from all the stored rows, under the head's own prior.

        θₘ = (ΦᵀΦ + Λ)⁻¹ (Λθ₀ₘ + Φᵀy + σ Φᵀwₘ), where Λ = σ² Σ₀⁻¹ and wₘ is unit noise.
        """
        std, (outputs, width) = self.loss.likelihood.std, self.recursion.state.shape[1:3]
        sums: Tensor = self.repeats * sum(  # type: ignore[assignment]
            cross_products(torch.cat([as_table(rows), rows.noise], 2), rows.arm, outputs, width)
            for rows in self._stored(step)
        )
        ridge = std**2 * torch.cholesky_inverse(readout_prior(self.loss, self.names).root())
        gram, phi_y, noise = sums.tensor_split([width, width + 1], 3)
        root = inverse_root(gram + ridge)
        members = root @ (root.mT @ (ridge @ self._given_anchors(width) + phi_y + std * noise))
        self.recursion = Potter(std * root, members)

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
        if not self.feature_map.sees_inputs:
            return None
        for_one_arm, least = loss.constants.most_inputs
        if width <= (most := max(least, int(for_one_arm / loss.head.outputs**0.5))):
            return None
        draws = self.random.normal(loss.runs, width, most)
        return (draws / width**0.5).to(loss.dtype)

    def _new_snapshot(self) -> Weights:
        return {name: weight.clone() for name, weight in self.network.weights.items()}

    def _to_store(self, rows: Rows) -> Rows:
        """Returns the rows as replay keeps them.

        If a refit will rescale them, only the networks' perturbations are kept, since the members
        get new ones then.
        """
        return rows if rows.raw is None else rows._replace(noise=rows.noise[..., : self.networks])
