"""What every solver provides."""

from abc import ABC, abstractmethod

import torch

from ensemble_torch._kinds import Described
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights
from ensemble_torch.model.loss import Loss
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream


class Solver(Stateful, Described, ABC):
    """Keeps `weights` at, or on the way to, the minimum of a `Loss`.

    `__init__` takes and checks the settings, and `setup` builds the state. An agent works on its
    own copy, so one solver can serve many agents.
    """

    dtype = torch.float64
    """The precision that agents use with this solver unless told otherwise."""

    def start(self, loss: Loss, random: Stream) -> None:
        self.loss = loss
        self.random = random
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
        """A rough count of the memory that a run will need by then."""
        return 8 * sum(anchor[0].nbytes for anchor in self.loss.anchors.values())
