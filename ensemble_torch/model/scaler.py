"""Converts between the user's units and those of a head."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch._arrays import append_one, cast, clamp, library, like
from ensemble_torch.data import Rows
from ensemble_torch.heads import Head
from ensemble_torch.model.settings import Found
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.scales import Scales, find_codes, for_queries, for_rows
from ensemble_torch.storage.state import Stateful


class Scaler(Stateful):
    """Leaves inputs and rewards in the user's units.

    Inputs are (runs, rows, features), and rewards are (runs, rows).
    """

    _saved = {}
    offset: Tensor | float = 0.0
    size: Tensor | float = 1.0
    """A reward is offset + size · output. Each is a number, or (runs, 1, 1)."""
    initial: Scales | None = None
    """The scales before any rows, if they are to follow the rows."""

    def __init__(self, head: Head, dtype: torch.dtype) -> None:
        self.head, self.dtype = head, dtype
        self.input_dtype = dtype if head.real_columns() is None else torch.float64
        """The precision of the head's inputs. It is float64 if any is an id, to keep its digits."""
        self.stored_dtype = self.input_dtype
        """The precision of the rows in replay."""

    def encode(self, x: Tensor) -> Tensor:
        """Applies the head's fixed map of raw inputs, which comes before any scaling."""
        return self.head.encode(x)

    def embed(self, encoded: Tensor) -> Tensor:
        """Returns the head's input for the encoded rows of a query."""
        return self.head.embed(cast(encoded, self.input_dtype))

    def embed_played(self, encoded: Tensor) -> Tensor:
        """Returns the head's input for encoded rows that it learns, whose outliers are clipped."""
        return self.embed(encoded)

    def rows(
        self, encoded: Tensor, arm: Tensor, reward: Tensor, noise: Tensor, weight: Any = None
    ) -> Rows:
        """Returns new rows as a solver takes them."""
        return self._rows(self.embed(encoded), arm, reward, noise, weight)

    def stored_rows(self, table: Tensor, arm: Tensor, noise: Tensor, weight: Any = None) -> Rows:
        """Turns a stored (runs, rows, inputs + 1) table into `Rows`, in the present scales."""
        return self._rows(table[..., :-1], arm, table[..., -1], noise, weight)

    def to_reward(self, output: Tensor) -> Tensor:
        """Returns float64 rewards for (runs, members, rows) outputs."""
        return cast(output, torch.float64)

    def _rows(
        self, x: Tensor, arm: Tensor, reward: Tensor, noise: Tensor, weight: Any, raw: Any = None
    ) -> Rows:
        weight = weight if weight is None else cast(weight, self.dtype)
        return Rows(x, arm, cast(reward, self.dtype), cast(noise, self.dtype), weight, raw)


class FollowingScaler(Scaler):
    """Standardises the encoded inputs and the reward, by scales that each refit replaces.

    Rows are stored as they came, so they are always read in the present scales.

    An agent that was saved before format 3 may have kept its rows only after `embed`. To load such
    an agent, `fixed` holds the scales that led to those rows.
    """

    _saved = {"fixed_scales": "fixed"}
    offset: Tensor
    size: Tensor

    def __init__(
        self, head: Head, dtype: torch.dtype, runs: int, device: torch.device, scales_rewards: bool
    ) -> None:
        super().__init__(head, dtype)
        self.stored_dtype = torch.float64  # A timestamp needs all its digits.
        self.scales_rewards, self.fixed = scales_rewards, ()
        row = head.encode(head.example_row(runs, device))
        self.follows = torch.full_like(row, head.standardize, dtype=torch.bool)
        """The input columns that are scaled."""
        if (is_real := head.real_columns()) is not None:
            self.follows &= is_real.to(device)
        gain = append_one((~self.follows).double())
        self.initial = Scales(gain - math.inf, gain + math.inf, torch.zeros_like(gain), gain)

    def apply(self, settings: Found, is_rate: bool, constants: Constants) -> None:
        """Adopts the settings' scales, and finds how the inputs of a query are clipped.

        `is_rate` says that the expected reward is bounded, as that of a click or a count is.
        """
        history, self.scales = settings.history, settings.scales
        self.codes = find_codes(history.summary, self.scales, constants)
        """Sentinel values, such as 99999, that are clipped in a query as in a learned row."""
        self.is_numeric = (history.summary.weights[..., :-1] > 0).sum(1, keepdim=True) > 2
        """Marks the (runs, 1, inputs) columns that have had more than two values."""
        # A few rows may understate a column's scale many times over. A rate would then be
        # extrapolated to its bound, so it is followed for only one deviation for each row.
        reach = history.record.plays.sum(1)[:, None, None] if is_rate else math.inf
        self.of_rows = for_rows(self.scales)
        self.columns = Scales(*(part[..., :-1] for part in self.of_rows))
        self.of_queries = Scales(*(part[..., :-1] for part in for_queries(self.scales, reach)))
        self.offset, self.size = self.scales.centre[..., -1:], 1 / self.scales.gain[..., -1:]

    def adjustable(self, inputs_too: bool) -> Tensor:
        """Marks the columns, of which the reward is the last, whose scales may change."""
        marks = torch.full_like(self.scales.gain, self.scales_rewards, dtype=torch.bool)
        marks[..., :-1] = inputs_too and not self.fixed and self.follows
        return marks

    def encode(self, x: Tensor) -> Tensor:
        encoded = super().encode(x)
        if self.fixed:
            return cast(super().embed(scaled(encoded, self.fixed)), torch.float64)
        return encoded

    def embed(self, encoded: Tensor) -> Tensor:
        for code in self.codes:
            clipped = clamp(encoded, *(like(limit, encoded) for limit in self.columns[:2]))
            encoded = library(encoded).where(encoded == like(code, encoded), clipped, encoded)
        return self._embed_scaled(cast(scaled(encoded, self.of_queries), self.input_dtype))

    def embed_played(self, encoded: Tensor) -> Tensor:
        return self._embed_scaled(cast(scaled(encoded, self.columns), self.input_dtype))

    def rows(
        self, encoded: Tensor, arm: Tensor, reward: Tensor, noise: Tensor, weight: Any = None
    ) -> Rows:
        table = library(encoded).concatenate([encoded, reward[..., None]], 2)
        return self.stored_rows(table, arm, noise, weight)

    def stored_rows(self, table: Tensor, arm: Tensor, noise: Tensor, weight: Any = None) -> Rows:
        own = cast(scaled(table, self.of_rows), self.input_dtype)
        x = self._embed_scaled(own[..., :-1])
        return self._rows(x, arm, own[..., -1], noise, weight, table)

    def to_reward(self, output: Tensor) -> Tensor:
        return like(self.offset, output) + like(self.size, output) * output

    def _embed_scaled(self, x: Tensor) -> Tensor:
        return x if self.fixed else self.head.embed(x)


def scaled(table: Any, scales: tuple[Tensor, ...]) -> Any:
    """Clips, centres and scales the columns of a tensor or an array, by `Scales`."""
    low, high, centre, gain = (like(part, table) for part in scales)
    result = clamp(table, low, high)
    result -= centre
    result *= gain
    return result
