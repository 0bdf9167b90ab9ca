"""What every solver provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ensemble_torch._kinds import Described, Spec
from ensemble_torch.data import Rows
from ensemble_torch.heads.base import Weights, pick, played
from ensemble_torch.model.loss import Loss, widen
from ensemble_torch.model.settings import Settings
from ensemble_torch.model.solvers.buffer import Buffer
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream

CAPACITY = 100_000
"""The most rows that a solver keeps, unless it is told otherwise."""
_LATEST = 256  # Rows on which the members' variance is measured.


class Evidence(NamedTuple):
    """What a refit finds new settings from. It is only read."""

    loss: Loss
    rows: Rows
    """Those that have come since the last refit, in the scales that it found."""
    adjustable: Tensor | bool
    """Marks the columns whose scales may still change."""
    forecasts: list[Tensor]
    """(runs, any, rows) outputs for them: as of the last refit, as of now, and under any trial
    priors. There are none before the first refit."""
    variance: Tensor | None
    """(runs, latest rows): that of the members' expected rewards, unless a posterior gives it."""
    draft: Callable[[Loss], Any] | None
    """Returns a copy of an exact solver, with its rows as a loss with new scales reads them."""


class Solver(Stateful, Described, ABC):
    """Keeps `weights` at, or on the way to, the minimum of a `Loss`.

    `__init__` takes and checks the settings, and `setup` builds the state. An agent works on its
    own copy, so one solver can serve many agents.
    """

    dtype = torch.float64
    """The precision that agents use with this solver unless told otherwise."""
    refreshes = 0
    """Refits for each doubling of the data, if the solver needs them for itself."""
    is_exact = False
    """Whether it keeps each member's last layer at its exact minimum."""
    _saved = {"stream": "random", "held_rows": "_held"}
    _saved |= {"unseen_rows": "_unseen", "former_weights": "_former"}
    transient: ClassVar[tuple[str, ...]] = ("loss",)

    def start(self, loss: Loss, random: Stream) -> None:
        """Gives it its loss and its random stream, and calls `setup`."""
        self.loss, self.random = loss, random
        self._held: Buffer | None = Buffer()
        self._unseen = Buffer()
        self._former: Weights = {}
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

    def weights_are_whole(self) -> bool:
        """Returns whether the head's `forward` on `weights` gives the members' `outputs`."""
        return True

    def current_anchors(self) -> Weights:
        """Returns the anchors, laid out like `weights`."""
        return self.loss.anchors

    @property
    def stepping(self) -> "Solver":
        """The solver that trains the hidden layers."""
        return self

    def use_optimizer(self, spec: Spec) -> None:
        """Lets the user's optimiser take the steps."""
        raise ValueError('optimizer= replaces the steps of "last-layer", "adam" or "sgd"')

    def has_strayed(self) -> Tensor:
        """Returns for each run whether steps have carried the weights far from any minimum."""
        return torch.zeros(self.loss.runs, dtype=torch.bool, device=self.loss.device)

    def add_arms(self) -> None:
        """Calls `grow`, and gives the new arms a place in what the last refit saw."""
        self.grow()
        self._former = widen(self._former, self._weights_to_judge())

    # The steps of a refit.

    def refits_per_doubling(self) -> int:
        """Returns how often the model is refitted while its rows double, which may be never."""
        return self.refreshes or self.loss.constants.refits[self.is_exact]

    def shortest_refit_gap(self) -> int:
        """Returns the fewest rows that are worth a refit."""
        return 0

    def note_unseen(self, rows: Rows) -> None:
        """Keeps rows whose scales may change, for the next refit."""
        if rows.raw is not None:
            self._unseen.append((rows.raw, rows.arm, rows.noise))

    def evidence(self) -> Evidence | None:
        """Returns what the rows since the last refit show, or None if the settings were given."""
        if not self._unseen.count:
            return None
        rows = self.loss.scaler.stored_rows(*self._unseen.rows)
        adjustable = self.loss.scaler.adjustable(self.can_rescale())
        forecasts = self._forecasts(rows) if self._former else []
        return Evidence(self.loss, rows, adjustable, forecasts, self._variance(rows), None)

    def apply(self, settings: Settings) -> None:
        """Makes these the loss's settings, and brings the members into line with them."""
        self.read_settings(settings)
        if self._unseen.count:
            self.refit(self.loss.scaler.stored_rows(*self._unseen.rows))
        self._unseen.rows = ()
        self._former = {name: w.detach().clone() for name, w in self._weights_to_judge().items()}

    def read_settings(self, settings: Settings) -> None:
        """Hands the settings to each loss that it has, and changes nothing else."""
        self.loss.apply(settings)

    def refit(self, new: Rows) -> None:
        """Learns all its rows again in the loss's new scales. `new` has the latest ones."""
        if new.raw is None or self._held is None:
            return
        self._held.append((new.raw, new.arm, new.noise))
        self.clear()
        self.add(self.loss.scaler.stored_rows(*self._held.rows))
        if self._held.count >= CAPACITY:
            self._held = None

    def can_rescale(self) -> bool:
        """Returns whether the inputs' scales may still change."""
        return self._held is not None

    def _weights_to_judge(self) -> Weights:
        """What the next refit will make its `_forecasts` with."""
        return self.weights

    def _forecasts(self, rows: Rows) -> list[Tensor]:
        """Gradient steps leave no posterior to correct for, so the later ones are the same."""
        return 2 * [played(self.loss.head.forward(self._former, rows.x), rows.arm)]

    def _variance(self, rows: Rows) -> Tensor | None:
        outputs = played(self.outputs(rows.x[:, -_LATEST:]), rows.arm[:, -_LATEST:]).double()
        return self.loss.scaler.to_reward(self.loss.likelihood.mean(outputs)).var(1, correction=0)
