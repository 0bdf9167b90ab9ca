"""What every solver provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ensemble_torch._kinds import Described, Spec
from ensemble_torch.data import Rows, of_arms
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
    """The data from which a refit finds new settings. The refit only reads it."""

    loss: Loss
    rows: Rows
    """The rows that have come since the last refit, in the scales that it found."""
    adjustable: Tensor | bool
    """Marks the columns whose scales may still change."""
    forecasts: list[Tensor]
    """The outputs for those rows as of the last refit, as of now, and under any trial priors.

    Each is (runs, any, rows). There are none before the first refit.
    """
    variance: Tensor | None
    """The variance between the members' expected rewards, as (runs, latest rows).

    It is None if an exact posterior gives it.
    """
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
    """The number of refits for each doubling of the data, if the solver needs them for itself."""
    is_exact = False
    """Whether it keeps each member's last layer at its exact minimum."""
    weighs_rows = False
    """Whether it heeds the rows' `weight` and `share`, as it does if it only minimises `loss`."""
    _saved = {"stream": "random", "held_rows": "_held"}
    _saved |= {"unseen_rows": "_unseen", "former_weights": "_former"}
    transient: ClassVar[tuple[str, ...]] = ("loss",)

    def start(self, loss: Loss, random: Stream) -> None:
        """Attaches the solver to a model, and calls `setup`.

        Args:
            loss: the loss to minimise, which becomes `self.loss`.
            random: the stream for the solver's own draws, which becomes `self.random`.
        """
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
        """The members' present weights by name, each as (runs, members, *shape)."""

    @abstractmethod
    def add(self, rows: Rows) -> None:
        """Takes in new rows. Any training on them is left to `train`.

        Args:
            rows: the rows, oldest first. Each of their tensors begins with (runs, rows).
        """

    @abstractmethod
    def clear(self) -> None:
        """Drops all rows, which are about to be added again with their inputs rescaled."""

    def train(self) -> None:
        """Does one round of training, after a row was added."""

    def converge(self) -> None:
        """Trains for as long as it takes to reach the minimum, after many rows were added."""
        self.train()

    @abstractmethod
    def grow(self) -> None:
        """Extends the state to the arms that `self.loss.anchors` has just gained."""

    def bytes_per_run(self, steps: int) -> int:
        """Bounds the memory that one run will need.

        Args:
            steps: the number of rows that the run will have seen.

        Returns:
            An upper bound, in bytes.
        """
        return 14 * sum(anchor[0].nbytes for anchor in self.loss.anchors.values())

    def learn(self, rows: Rows, passes: int = 1) -> None:
        """Adds rows and trains on them: by default, with `add` and `train` for each in turn.

        Args:
            rows: the rows, oldest first.
            passes: a factor on the amount of training, which a solver may ignore.
        """
        count = rows.x.shape[1]
        for row in range(count):
            parts = (part if part is None else part[:, row : row + 1] for part in rows)
            self.add(rows if count == 1 else Rows(*parts))  # type: ignore[arg-type]
            self.train()

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """Evaluates the members.

        Args:
            x: (runs, rows, width): embedded rows.
            member: (runs,): the only one of each run's members to evaluate.

        Returns:
            (runs, members, rows, outputs), with 1 for the members if `member` is given.
        """
        return self.loss.head.forward(pick(self.weights, member), x)

    def member(self, index: int) -> tuple[Weights, Callable[[Weights, Tensor], Tensor]]:
        """Extracts one member, from a model that has one run.

        Args:
            index: the member's number.

        Returns:
            Its weights, each as (1, 1, *shape), and a function that maps those and embedded rows to
            (1, 1, rows, outputs).
        """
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
        """Lets the user's optimiser take the steps, or raises ValueError if it cannot.

        Args:
            spec: a function from named parameters to an optimiser, a class's name in `torch.optim`,
                or a table of that name and its settings.
        """
        raise ValueError('optimizer= replaces the steps of "last-layer", "adam" or "sgd"')

    def has_strayed(self) -> Tensor:
        """Returns for each run whether steps have carried the weights far from any minimum."""
        return torch.zeros(self.loss.runs, dtype=torch.bool, device=self.loss.device)

    def add_arms(self) -> None:
        """Calls `grow`, and extends to the new arms the weights that the last refit kept."""
        self.grow()
        self._former = widen(self._former, self._weights_to_score())

    def keep_arms(self, kept: Tensor) -> None:
        """Frees all that it holds of the arms that the loss has just lost.

        It is called only for the built-in solvers, and only with one run.

        Args:
            kept: the former indices of the remaining arms, in rising order.
        """
        self._unseen.rows = of_arms(self._unseen.rows, kept)
        self._former = self.loss.of_arms(self._former, kept)

    # The steps of a refit.

    def refits_per_doubling(self) -> int:
        """Returns how often the model is refitted while its rows double, which may be never."""
        return self.refreshes or self.loss.constants.refits[self.is_exact]

    def shortest_refit_gap(self) -> int:
        """Returns the fewest rows that are worth a refit."""
        return 0

    def note_unseen(self, rows: Rows) -> None:
        """Keeps new rows, on which the next refit will measure the errors.

        It keeps none if the settings were given.

        Args:
            rows: the rows that were just learned.
        """
        if rows.raw is not None:
            self._unseen.append(rows.unscaled())

    def evidence(self) -> Evidence | None:
        """Returns what the rows since the last refit show, or None if the settings were given."""
        if not self._unseen.count:
            return None
        rows = self.loss.scaler.stored_rows(*self._unseen.rows)
        adjustable = self.loss.scaler.adjustable(self.can_rescale())
        forecasts = self._forecasts(rows) if self._former else []
        return Evidence(self.loss, rows, adjustable, forecasts, self._variance(rows), None)

    def apply(self, settings: Settings) -> None:
        """Hands new settings to the loss, and updates the members to suit them.

        Args:
            settings: what the refit has found from `evidence`.
        """
        self.read_settings(settings)
        if self._unseen.count:
            self.refit(self.loss.scaler.stored_rows(*self._unseen.rows))
        self._unseen.rows = ()
        self._former = {name: w.detach().clone() for name, w in self._weights_to_score().items()}

    def read_settings(self, settings: Settings) -> None:
        """Hands settings to each loss that the solver has, and leaves the members as they are.

        Args:
            settings: the model's settings.
        """
        self.loss.apply(settings)

    def refit(self, new: Rows) -> None:
        """Learns all the rows again, in the loss's new scales.

        Args:
            new: the rows since the last refit.
        """
        if new.raw is None or self._held is None:
            return
        self._held.append(new.unscaled())
        self.clear()
        self.add(self.loss.scaler.stored_rows(*self._held.rows))
        if self._held.count >= CAPACITY:
            self._held = None

    def can_rescale(self) -> bool:
        """Returns whether the inputs' scales may still change."""
        return self._held is not None

    def _weights_to_score(self) -> Weights:
        """Returns the weights to keep, whose `_forecasts` the next refit will score."""
        return self.weights

    def _forecasts(self, rows: Rows) -> list[Tensor]:
        """Returns the outputs for `Evidence.forecasts`.

        Gradient steps leave no posterior to correct for, so both are those of the last refit.
        """
        return 2 * [played(self.loss.head.forward(self._former, rows.x), rows.arm)]

    def _variance(self, rows: Rows) -> Tensor | None:
        outputs = played(self.outputs(rows.x[:, -_LATEST:]), rows.arm[:, -_LATEST:]).double()
        return self.loss.scaler.to_reward(self.loss.likelihood.mean(outputs)).var(1, correction=0)
