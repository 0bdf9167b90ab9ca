"""The base of solvers that work on stored rows."""

import math
from typing import ClassVar, Self, cast

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights
from ensemble_torch.model.loss import carried
from ensemble_torch.model.scaler import FollowingScaler
from ensemble_torch.model.solvers.base import CAPACITY, Solver
from ensemble_torch.model.solvers.replay import Replay
from ensemble_torch.model.tuning.scales import horizon
from ensemble_torch.storage.state import replaced


class ReplaySolver(Solver):
    """The base of solvers that train on the rows in `replay`. A subclass needs only `train`.

    `weights` are views of the one contiguous vector `flat`; change either in place. They also hold
    the `buffers` of a user's module.

    Args:
        capacity: the most rows to store. Beyond that, the store is a sample of the rows or, with
            forgetting, the latest ones. The sample is uniform unless the solver `weighs_rows`.
    """

    _saved = {"weights": "flat", "replay": "replay", "buffers": "buffers"}
    transient: ClassVar[tuple[str, ...]] = ("views",)
    _negligible_weight = 1e-16
    """With forgetting, rows are dropped when their weight falls below this."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity = _checks.whole("capacity", capacity)

    def setup(self) -> None:
        self.shapes = {name: list(anchor.shape) for name, anchor in self.loss.anchors.items()}
        self.flat = self.pack(self._starting_weights())
        built = self.loss.prior_draws.items()
        self.buffers = {n: own.contiguous().clone() for n, own in built if n not in self.shapes}
        self.clear()
        self.restored()

    def restored(self) -> None:
        self.views = self.unpack(self.flat) | self.buffers

    @property
    def weights(self) -> Weights:
        return self.views

    def add(self, rows: Rows) -> None:
        self.replay.add(rows)

    def clear(self) -> None:
        remembered = horizon(self.loss.retention, self._negligible_weight)
        capacity = int(min(self.capacity, remembered))
        self.replay = Replay(self.loss, capacity, self.random, self.weighs_rows)

    def refit(self, new: Rows) -> None:
        """Only tells the head about the columns, since rows are read in the present scales."""
        self.loss.head.note_columns(
            self.buffers, cast(FollowingScaler, self.loss.scaler).is_numeric
        )

    def frozen(self) -> Self:
        return replaced(self, views={name: weight.clone() for name, weight in self.views.items()})

    def grow(self) -> None:
        self.replay.take_arms(self.loss.kept)
        self.flat = self.widen(self.flat, self.loss.anchors)
        self.shapes = {name: list(anchor.shape) for name, anchor in self.loss.anchors.items()}
        self.restored()

    def bytes_per_run(self, steps: int) -> int:
        head, anchors = self.loss.head, self.loss.anchors
        width = anchors["weight"].shape[-1] if head.linear else head.features + 1
        row = self.replay.table.element_size() * (width + 4 + self.loss.members)
        return super().bytes_per_run(steps) + 3 * row * min(steps, self.replay.capacity)

    def pack(self, weights: Weights) -> Tensor:
        """Joins weights into one vector.

        Args:
            weights: tensors with the names and the shapes of the solver's own.

        Returns:
            A new vector, laid out like `flat`.
        """
        return torch.cat([weights[name].flatten() for name in self.shapes])

    def unpack(self, vector: Tensor) -> Weights:
        """Splits a vector into named weights, without copying it.

        Args:
            vector: laid out like `flat`.

        Returns:
            Views of it by name, each as (runs, members, *shape).
        """
        parts = vector.split([math.prod(shape) for shape in self.shapes.values()])
        return {n: p.view(shape) for (n, shape), p in zip(self.shapes.items(), parts, strict=True)}

    def widen(self, vector: Tensor, fill: Weights) -> Tensor:
        """Extends a vector, such as an optimiser's momentum, to new arms.

        Args:
            vector: laid out like `flat` before `grow`.
            fill: weights with all the arms, from which the new arms' entries come.

        Returns:
            A new vector, laid out like `flat` after `grow`.
        """
        return self.pack(carried(self.unpack(vector), fill, self.loss.kept))

    def _starting_weights(self) -> Weights:
        """Returns the weights at which the members start, which as a rule are their anchors.

        If the anchors are all the prior's mean, which hidden units could not leave, the hidden
        layers start from a draw instead.
        """
        loss, draws = self.loss, self.loss.randomness.draws
        if draws.prior_scale != 0 or loss.head.linear or draws.given_anchors is not None:
            return loss.anchors
        hidden = {n: w for n, w in loss.prior_draws.items() if n not in loss.head.per_arm}
        return {name: hidden.get(name, own).expand_as(own) for name, own in loss.anchors.items()}
