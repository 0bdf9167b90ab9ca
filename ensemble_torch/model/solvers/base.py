"""What every solver provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from ensemble_torch._kinds import Described, Spec
from ensemble_torch.data import Kept, Rows
from ensemble_torch.heads.base import Weights, pick, played
from ensemble_torch.model.finding import Evidence, Measured
from ensemble_torch.model.loss import Loss, carried
from ensemble_torch.model.scaler import FollowingScaler
from ensemble_torch.model.settings import Found, Settings
from ensemble_torch.model.solvers.buffer import Buffer
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream

CAPACITY = 100_000
"""The most rows that a solver keeps, unless it is told otherwise."""
_LATEST = 256  # Rows on which the members' variance is measured.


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
    _saved |= {"unseen_rows": "unseen", "former_weights": "_former"}
    transient: ClassVar[tuple[str, ...]] = ("loss",)

    def start(self, loss: Loss, random: Stream) -> None:
        """Attaches the solver to a model, and calls `setup`.

        Args:
            loss: the loss to minimise, which becomes `self.loss`.
            random: the stream for the solver's own draws, which becomes `self.random`.
        """
        self.loss, self.random = loss, random
        self._held: Buffer | None = Buffer()
        self.unseen = Buffer()
        """The rows since the last refit, on which the next one measures the errors."""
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
        """Fits the state to the arms that `self.loss.anchors` now has.

        A solver of your own only ever gains arms. The built-in ones may lose some, too.
        """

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

    def frozen(self) -> Any:
        """Returns a copy to act on while this solver learns, or None if other threads must wait."""
        return None

    def member(self, index: int) -> tuple[Weights, Callable[[Weights, Tensor], Tensor]]:
        """Extracts one member, from a model that has one run.

        Args:
            index: the member's number.

        Returns:
            Its weights, each as (1, 1, *shape), and a function that maps those and embedded rows to
            (1, 1, rows, outputs).
        """
        return pick(self.weights, torch.tensor([index])), self.loss.head.forward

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

    def take_arms(self, kept: Kept) -> None:
        """Follows a change in the loss's arms: it drops the freed arms' rows, and calls `grow`.

        Args:
            kept: the arms that stayed. Any new ones come after them.
        """
        self.unseen.take_arms(kept)
        self.grow()
        self._former = carried(self._former, self._weights_to_score(), kept)

    # The steps of a refit.

    def refits_per_doubling(self) -> int:
        """Returns how often the model is refitted while its rows double, which may be never."""
        return self.refreshes or self.loss.constants.refits[self.is_exact]

    def shortest_refit_gap(self) -> int:
        """Returns the fewest rows that are worth a refit."""
        return 0

    def successor(self) -> Self:
        """Returns the solver on which a refit works: a copy, if half a refit would spoil it."""
        return self

    def evidence(self) -> Evidence:
        """Returns what the rows since the last refit show."""
        scaler, (table, arm, *others) = cast(FollowingScaler, self.loss.scaler), self.unseen.rows
        rows = scaler.stored_rows(table, arm, *others)
        weight = torch.ones_like(table[..., 0]) if rows.weight is None else rows.weight.double()
        forecasts = self._forecasts(rows) if self._former else []
        adjustable = scaler.adjustable(self.can_rescale())
        return Evidence(table, arm, weight, adjustable, forecasts, self._variance(rows))

    def apply(self, measured: Measured) -> tuple[Found, Tensor]:
        """Adopts new scales and a new noise, and updates the members to suit them.

        Args:
            measured: what the refit has found from `evidence`.

        Returns:
            The settings, with any prior that the solver has found, and each arm's (runs, outputs)
            effective number of parameters.
        """
        self.read_settings(measured.settings)
        self.refit(self.loss.scaler.stored_rows(*self.unseen.rows))
        self.unseen = Buffer()
        return self._solve_with(measured)

    def refresh(self) -> None:
        """Does the refit of a model whose settings were given, if the solver has `refreshes`."""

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
        if self._held is None:
            return
        self._held.append((new.raw, new.arm, new.noise, new.weight))
        self.clear()
        self.add(self.loss.scaler.stored_rows(*self._held.rows))
        if self._held.count >= CAPACITY:
            self._held = None

    def can_rescale(self) -> bool:
        """Returns whether the inputs' scales may still change."""
        return self._held is not None

    def _solve_with(self, measured: Measured) -> tuple[Found, Tensor]:
        """Ends `apply`, once the solver has all its rows in the new scales."""
        self._former = {name: w.detach().clone() for name, w in self.weights.items()}
        parameters = torch.full_like(measured.own, self.loss.constants.assumed_parameters)
        return measured.settings, parameters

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
