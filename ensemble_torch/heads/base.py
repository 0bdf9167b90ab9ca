"""The base class of heads, which give the members' priors and their forward pass.

The first axis of every tensor is *runs*: independent copies of an agent that are computed together,
as in an experiment. An ordinary agent has one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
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

Backprop = Callable[[Weights, Weights, Tensor, Tensor, Callable[[Tensor], Tensor]], None]
"""Adds to the gradients, as `MLPHead._add_gradient` does."""

OUTPUT_STD = 0.3
"""A default prior's deviation of the output, as a share of the rewards' learned scale."""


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
    """The layouts of x and of any context, where a user's module takes them."""
    channels: Sequence[Tensor] = ()
    """The encoded columns of each channel of an image."""
    is_users_network: bool = False
    """Whether the head trains a user's module.

    Its `last_hidden` may then be very wide, or have no `per_arm` weights above it.
    """
    keeps_initialisation: bool = False
    """Whether its networks must start exactly as they were built."""
    untrained: tuple[str, ...] = ()
    """The weights that no gradient reaches."""
    pretrained: tuple[str, ...] = ()
    """The weights that steps at the usual rate would spoil."""


class Head(Stateful, Described, ABC):
    """The members' model class. A subclass needs to define only `priors` and `forward`.

    With `arms`, a row of input is a context and there is an output for each arm. Without, a row is
    one candidate action, followed by any `context`, and there is one output. The attribute
    `features` is the width of that whole row. A head holds no weights, and an agent works on its
    own copy, so one head can serve many agents.

    A row passes through `encode`, then standardisation (if the agent finds its own units), then
    `embed`, all once; and through `forward` whenever the weights are used.

    Args:
        features: the number of inputs in a row, not counting `context`.
        arms: the number of arms or their names, or None for candidates.
        context: the number of context features that follow each candidate.
    """

    linear = False
    """True if the output is `embed(x)` times the only weight, "weight", of (outputs, width)."""
    standardize = True
    """False if inputs must reach the head as they are."""
    per_arm: tuple[str, ...] = ()
    """The names of the weights with a first axis of arms. Without any, a head cannot gain arms."""
    shared: tuple[str, ...] = ()
    """The names of the weights that all members have in common, stacked as (runs, 1, *shape)."""
    centred: tuple[str, ...] = ()
    """The names of the weights whose anchor is their prior's mean, and not a draw from it."""

    _saved = {}
    transient: ClassVar[tuple[str, ...]] = ("traits",)

    def __init__(self, features: int, arms: Arms = None, context: int = 0) -> None:
        own, self.arms, names, context = _checks.shape(features, arms, context)
        self.features, self.traits = own + context, Traits(context, names)
        self.input_shape: tuple[int, ...] = (self.features,)

    @property
    def outputs(self) -> int:
        """The number of outputs: one for each arm, or 1 for candidates."""
        return self.arms or 1

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        """Prepares the head for one model, and draws whatever then stays fixed.

        Args:
            runs: the number of independent runs, which is 1 for an ordinary agent.
            members: the number of members in each run.
            random: the stream to draw from.
            dtype: the precision of the weights.
            user_units: whether inputs and outputs are in the user's units. If not, they are
                standardised, and so of order 1.
        """

    @abstractmethod
    def priors(self) -> dict[str, Gaussian]:
        """Returns each weight's prior by name. Its mean has the weight's shape in one member."""

    @abstractmethod
    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        """Evaluates every member on every row.

        Args:
            weights: each weight by name, as (runs, members, *shape).
            x: (runs, rows, width): rows that have passed through `embed`.

        Returns:
            (runs, members, rows, outputs).
        """

    def default_solver(self) -> str:
        """Returns the name of the solver that suits it when the model finds its own settings."""
        return "closed-form" if self.linear else "adam"

    def encode(self, x: Tensor) -> Tensor:
        """Applies a fixed map to raw rows, before any standardisation.

        Args:
            x: (runs, rows, features), in float64.

        Returns:
            (runs, rows, columns), with any number of columns.
        """
        # A simulation offers a context to every agent, even to one whose head has no features.
        return x if self.features else x[..., :0]

    def embed(self, x: Tensor) -> Tensor:
        """Applies a fixed map to encoded rows, after any standardisation.

        Args:
            x: (runs, rows, columns).

        Returns:
            (runs, rows, width): the rows as `forward` takes them.
        """
        return x

    def last_hidden(self, weights: Weights, x: Tensor) -> Tensor:
        """Computes the last layer's inputs, which an arm's `per_arm` weights, joined, multiply.

        Args:
            weights: each weight by name, as (runs, members, *shape).
            x: (runs, rows, width): rows that have passed through `embed`.

        Returns:
            (runs, members, rows, units), including the constant for any bias.
        """
        if self.linear:
            members = weights["weight"].shape[1]
            return library(x).broadcast_to(x[:, None], (x.shape[0], members, *x.shape[1:]))
        raise ValueError(f"this agent needs a last hidden layer, which {type(self).__name__} lacks")

    def backprop(self) -> Backprop | None:
        """Returns a hand-written backward pass to use in place of autograd, if the head has one."""
        return None

    def draw_builds(self, runs: int, networks: int, random: Stream) -> Weights:
        """Draws the tensors that a user's module initialises for itself, once for each network.

        Args:
            runs: the number of independent runs.
            networks: the number of networks in each run.
            random: the stream to draw from.

        Returns:
            The module's buffers, and the weights that are not drawn from `priors`, each as (runs,
            networks, *shape). A head without a module has none.
        """
        return {}

    def note_columns(self, buffers: Weights, is_numeric: Tensor) -> None:
        """Tells the head, at a refit, which columns have had more than two values.

        Args:
            buffers: those from `draw_builds`, which it may change in place.
            is_numeric: a (runs, 1, columns) mask of the encoded columns.
        """

    def training_mode(self) -> AbstractContextManager[None]:
        """Returns the context manager in which a gradient step runs its forward pass."""
        return nullcontext()

    def real_columns(self) -> Tensor | None:
        """Returns a mask of the encoded columns that hold real numbers, or None if all do.

        The others hold integers, such as ids, which stay exactly as they are.
        """
        is_real = np.concatenate([[True], *(layout.is_real for layout in self.traits.layouts)])[1:]
        return None if is_real.all() else torch.from_numpy(is_real)

    def example_row(self, runs: int, device: torch.device) -> Tensor:
        """Returns a valid raw row, as (runs, 1, features), with which to find shapes.

        It is the user's example if there is one, since a module may refuse zeros.
        """
        parts = [layout.flatten(layout.name, layout.example) for layout in self.traits.layouts]
        row = torch.cat(parts) if parts else torch.zeros(self.features, dtype=torch.float64)
        return row.to(device).repeat(runs, 1, 1)

    def _use_layouts(self, layouts: Sequence[Layout]) -> None:
        self.traits.layouts, self.input_shape = layouts, layouts[0].shape


def played(outputs: Tensor, arm: Tensor) -> Tensor:
    """Selects the output of the arm that was played in each row.

    Args:
        outputs: (runs, members, rows, outputs).
        arm: (runs, rows) indices.

    Returns:
        (runs, members, rows).
    """
    if outputs.shape[-1] == 1:
        return outputs[..., 0]
    return outputs.gather(-1, arm[:, None, :, None].expand(*outputs.shape[:-1], 1))[..., 0]


def pick(weights: Weights, member: Tensor | None) -> Weights:
    """Selects one member's weights in each run, by (runs,) indices. With None, it keeps all."""
    if member is None:
        return weights
    run = torch.arange(len(member), device=member.device)
    return {n: w if w.shape[1] == 1 else w[run, member].unsqueeze(1) for n, w in weights.items()}
