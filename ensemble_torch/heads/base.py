"""What a member is: its weights' priors, and a forward pass over stacked weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch._arrays import library
from ensemble_torch._kinds import Described
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.layout import Layout
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream

Weights = dict[str, Tensor]
"""Each weight by name, stacked as (runs, members, *shape)."""

Arms = int | Sequence[Any] | None
"""A number of arms or their names, or None for candidates."""

OUTPUT_STD = 0.3
"""A default prior's deviation of the output, as a share of the rewards' learned scale."""


class Backprop(ABC):
    """A head's forward and backward passes, without autograd."""

    @abstractmethod
    def forward(self, x: Tensor, arm: Tensor) -> Tensor:
        """(runs, members, rows): the played outputs."""

    @abstractmethod
    def backward(self, slope: Tensor, scale: float) -> None:
        """Adds scale · Σ slope · ∂output/∂weight to each weight's gradient."""


@dataclass
class Traits:
    """What the library needs to know about its built-in heads. A user's head can ignore it."""

    context: int = 0
    """How many of the features, at the end of a row, are a context."""
    arm_names: list[Any] | None = None
    has_prior: bool = False
    """Whether the user gave a prior, in their own units."""
    has_intercept: bool = False
    """Whether the last column of `last_hidden` is a constant."""
    layouts: Sequence[Layout] = ()
    """Those of x and of any context, where a user's module takes them."""
    channels: Sequence[Tensor] = ()
    """The encoded columns of each channel of an image."""
    is_users_network: bool = False
    """Its `last_hidden` may then be very wide, or have no `per_arm` weights above it."""
    keeps_initialisation: bool = False
    """Whether its networks must start exactly as they were built."""
    untrained: tuple[str, ...] = ()
    """The weights that no gradient reaches."""
    pretrained: tuple[str, ...] = ()
    """The weights that steps at the usual rate would spoil."""


class Head(Stateful, Described, ABC):
    """A model class for the members. A new one needs `priors` and `forward`.

    With `arms`, a row of input is a context and there is an output for each arm. Without, a row
    is one candidate action, followed by any `context`, and there is one output. The attribute
    `features` is the width of that whole row. A head holds no weights, and an agent works on its
    own copy, so one head can serve many agents.

    A row passes through `encode`, then standardisation (if the agent finds its own units), then
    `embed`, all once; and through `forward` whenever the weights are used.
    """

    linear = False
    """True if the output is `embed(x)` times the only weight, "weight", of (outputs, width)."""
    standardize = True
    """False if inputs must reach the head as they are."""
    per_arm: tuple[str, ...] = ()
    """The weights with a first axis of arms. A head that names none cannot gain arms."""
    shared: tuple[str, ...] = ()
    """The weights that all members have in common, stacked as (runs, 1, *shape)."""
    centred: tuple[str, ...] = ()
    """The weights whose anchor is their prior's mean, and not a draw from it."""

    _saved = {}
    transient: ClassVar[tuple[str, ...]] = ("traits",)

    def __init__(self, features: int, arms: Arms = None, context: int = 0) -> None:
        own, self.arms, names, context = _checks.shape(features, arms, context)
        self.features, self.traits = own + context, Traits(context, names)
        self.input_shape: tuple[int, ...] = (self.features,)

    @property
    def outputs(self) -> int:
        return self.arms or 1

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        """Draws whatever stays fixed. Without `user_units`, inputs and outputs are of order 1."""

    @abstractmethod
    def priors(self) -> dict[str, Gaussian]:
        """Each weight's prior, which also gives its shape in one member."""

    @abstractmethod
    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        """(runs, members, rows, outputs) from (runs, rows, width) embedded rows."""

    def default_solver(self) -> str:
        """Returns the name of the solver that suits it when the model finds its own settings."""
        return "closed-form" if self.linear else "adam"

    def encode(self, x: Tensor) -> Tensor:
        """A fixed map of raw float64 rows, (runs, rows, features) to (runs, rows, any)."""
        return x if self.features else x[..., :0]  # A simulation offers a context to any agent.

    def embed(self, x: Tensor) -> Tensor:
        """A fixed map of standardised rows to (runs, rows, width)."""
        return x

    def last_hidden(self, weights: Weights, x: Tensor) -> Tensor:
        """(runs, members, rows, width): what an arm's `per_arm` weights, joined, multiply."""
        if self.linear:
            members = weights["weight"].shape[1]
            return library(x).broadcast_to(x[:, None], (x.shape[0], members, *x.shape[1:]))
        raise ValueError(f"this agent needs a last hidden layer, which {type(self).__name__} lacks")

    def backprop(self, weights: Weights, gradient: Weights, rows: int) -> Backprop | None:
        """Hand-written passes over batches of `rows` rows, or None to use autograd.

        The tensors in `weights` and `gradient` are changed in place between steps.
        """
        return None

    def draw_builds(self, runs: int, networks: int, random: Stream) -> Weights:
        """(runs, networks, ...): a module's buffers, and the weights that it draws for itself."""
        return {}

    def training_mode(self) -> AbstractContextManager[None]:
        """What a gradient step's forward pass runs in."""
        return nullcontext()

    def real_columns(self) -> Tensor | None:
        """Which encoded columns are not integers, which stay exactly as they are. None is all."""
        is_real = np.concatenate([[True], *(layout.is_real for layout in self.traits.layouts)])[1:]
        return None if is_real.all() else torch.from_numpy(is_real)

    def example_row(self, runs: int, device: torch.device) -> Tensor:
        """(runs, 1, features) for finding shapes. A module may refuse zeros, not its example."""
        parts = [layout.flatten(layout.name, layout.example) for layout in self.traits.layouts]
        row = torch.cat(parts) if parts else torch.zeros(self.features, dtype=torch.float64)
        return row.to(device).repeat(runs, 1, 1)

    def _use_layouts(self, layouts: Sequence[Layout]) -> None:
        self.traits.layouts, self.input_shape = layouts, layouts[0].shape


def played(outputs: Tensor, arm: Tensor) -> Tensor:
    """(runs, members, rows): the outputs of the (runs, rows) arms that were played."""
    if outputs.shape[-1] == 1:
        return outputs[..., 0]
    return outputs.gather(-1, arm[:, None, :, None].expand(*outputs.shape[:-1], 1))[..., 0]


def pick(weights: Weights, member: Tensor | None) -> Weights:
    """The weights of each run's (runs,) `member` alone, or those of all the members."""
    if member is None:
        return weights
    run = torch.arange(len(member), device=member.device)
    return {n: w if w.shape[1] == 1 else w[run, member].unsqueeze(1) for n, w in weights.items()}
