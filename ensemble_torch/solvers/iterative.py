"""The base of solvers that work on stored rows."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights
from ensemble_torch.solvers.base import Solver
from ensemble_torch.solvers.replay import Replay


class ReplaySolver(Solver):
    """A solver with a `replay` store of up to `capacity` rows. A new one needs only `train`.

    `weights` are views of the one contiguous vector `flat`; change either in place.
    """

    transient: ClassVar[tuple[str, ...]] = ("views",)
    faintest = 1e-16
    """With forgetting, rows are dropped when their weight falls below this."""

    def __init__(self, capacity: int = 100_000) -> None:
        self.capacity = _checks.whole("capacity", capacity)

    def setup(self) -> None:
        self.shapes = {name: list(anchor.shape) for name, anchor in self.loss.anchors.items()}
        self.flat = self.pack(self.loss.anchors)
        self.clear()
        self.restored()

    def restored(self) -> None:
        self.views = self.unpack(self.flat)

    @property
    def weights(self) -> Weights:
        return self.views

    def add(self, rows: Rows) -> None:
        self.replay.add(rows)

    def clear(self) -> None:
        capacity = self.capacity
        if self.loss.retention < 1:
            capacity = min(capacity, math.ceil(math.log(self.faintest, self.loss.retention)))
        self.replay = Replay(self.loss, capacity, self.random)

    def grow(self) -> None:
        self.flat = self.widen(self.flat, self.loss.anchors)
        self.shapes = {name: list(anchor.shape) for name, anchor in self.loss.anchors.items()}
        self.restored()

    def bytes_per_run(self, steps: int) -> int:
        head, anchors = self.loss.head, self.loss.anchors
        width = anchors["weight"].shape[-1] if head.linear else head.features + 1
        row = self.flat.element_size() * (width + 2 + self.loss.members)
        return super().bytes_per_run(steps) + 3 * row * min(steps, self.replay.capacity)

    def pack(self, weights: Weights) -> Tensor:
        """A new vector laid out like `flat`."""
        return torch.cat([weight.flatten() for weight in weights.values()])

    def unpack(self, vector: Tensor) -> Weights:
        """Views of a vector laid out like `flat`."""
        parts = vector.split([math.prod(shape) for shape in self.shapes.values()])
        return {n: p.view(shape) for (n, shape), p in zip(self.shapes.items(), parts, strict=True)}

    def widen(self, vector: Tensor, fill: Weights) -> Tensor:
        """`vector`, laid out for more arms, whose entries come from `fill`."""
        old = self.unpack(vector)
        return self.pack(
            {n: torch.cat([w, fill[n][:, :, w.shape[2] :]], 2) for n, w in old.items()}
        )
