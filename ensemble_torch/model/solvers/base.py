"""What every solver provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ensemble_torch._kinds import Described
from ensemble_torch.data import Rows
from ensemble_torch.heads.base import Weights, pick
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.solvers.buffer import Buffer
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream

CAPACITY = 100_000
"""The most rows that a solver keeps, unless it is told otherwise."""


class Solver(Stateful, Described, ABC):
    """Keeps `weights` at, or on the way to, the minimum of a `Loss`.

    `__init__` takes and checks the settings, and `setup` builds the state. An agent works on its
    own copy, so one solver can serve many agents.
    """

    dtype = torch.float64
    """The precision that agents use with this solver unless told otherwise."""
    refreshes = 0
    """Refits for each doubling of the data, if the solver needs them for itself."""
    _saved = {"stream": "random", "held_rows": "_held"}
    transient: ClassVar[tuple[str, ...]] = ("loss",)

    def start(self, loss: Loss, random: Stream) -> None:
        self.loss = loss
        self.random = random
        self._held: Buffer | None = Buffer()
        self.setup()

    @abstractmethod
    def setup(self) -> None:
        """Puts the members at `self.loss.anchors`. Raises ValueError if the loss does not suit."""

    @property
    @abstractmethod
    def weights(self) -> Weights:
        """The members as they stand."""

    @abstractmethod
    def add(self, rows: Rows) -> None:
        """Takes in new rows, oldest first."""

    @abstractmethod
    def clear(self) -> None:
        """Drops all rows, which are about to be added again with their inputs rescaled."""

    def train(self) -> None:
        """One round's work, after a row was added."""

    def converge(self) -> None:
        """All the work that it takes to reach the minimum, after many rows were added."""
        self.train()

    @abstractmethod
    def grow(self) -> None:
        """Follows `self.loss.anchors`, which have gained arms."""

    def bytes_per_run(self, steps: int) -> int:
        """An upper bound on the memory that a run will need by then."""
        return 14 * sum(anchor[0].nbytes for anchor in self.loss.anchors.values())

    def learn(self, rows: Rows, passes: int = 1) -> None:
        """`add` and a round of `train` for each row. `passes` may multiply the training."""
        count = rows.x.shape[1]
        for row in range(count):
            parts = (part if part is None else part[:, row : row + 1] for part in rows)
            self.add(rows if count == 1 else Rows(*parts))  # type: ignore[arg-type]
            self.train()

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """(runs, members, rows, outputs) for embedded rows; only (runs,) `member`'s if given."""
        return self.loss.head.forward(pick(self.weights, member), x)

    def member(self, index: int) -> tuple[Weights, Callable[[Weights, Tensor], Tensor]]:
        """One member's weights in one run, and what makes outputs of those and of embedded rows."""
        return pick(self.weights, torch.tensor([index])), self.loss.head.forward

    def refit(self, new: Rows | None) -> None:
        """Follows a change of scales and noise. If those are found, `new` has the latest rows."""
        if new is None or new.raw is None or self._held is None:
            return
        self._held.append((new.raw, new.arm, new.noise))
        self.clear()
        self.add(self.loss.scaler.stored_rows(*self._held.rows))
        if self._held.count >= CAPACITY:
            self._held = None

    def can_rescale(self) -> bool:
        """Whether the inputs' scales may still change."""
        return self._held is not None
