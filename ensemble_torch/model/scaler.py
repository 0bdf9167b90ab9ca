"""What lies between the user's inputs and rewards, and a head's."""

import math
from typing import Any

import torch
from torch import Tensor

from ensemble_torch._arrays import cast, clamp, library, like
from ensemble_torch.data import Rows
from ensemble_torch.heads import Head
from ensemble_torch.model.tuning.scales import Scales, for_questions, for_rows
from ensemble_torch.storage.state import Stateful


class Scaler(Stateful):
    """Changes no units. Inputs are (runs, rows, features), and rewards (runs, rows)."""

    _saved = {}

    def __init__(self, head: Head, dtype: torch.dtype) -> None:
        self.head, self.dtype = head, dtype
        self.has_integers = any(not layout.is_real.all() for layout in head._layouts)
        self.input_dtype = dtype if head._real_columns() is None else torch.float64
        """An id needs all its digits."""

    def encode(self, x: Tensor) -> Tensor:
        """The part of the way to the head that never changes."""
        return self.head.encode(x)

    def embed(self, encoded: Tensor) -> Tensor:
        """The rest of the way, for a question."""
        return self.head.embed(cast(encoded, self.input_dtype))

    def embed_played(self, encoded: Tensor) -> Tensor:
        """The rest of the way, for inputs as they are learned."""
        return self.embed(encoded)

    def rows(self, encoded: Tensor, arm: Tensor, reward: Tensor, noise: Tensor) -> Rows:
        return Rows(self.embed(encoded), arm, cast(reward, self.dtype), cast(noise, self.dtype))

    def stored_rows(self, table: Tensor, arm: Tensor, noise: Tensor) -> Rows:
        """The rows whose `table` was kept."""
        return Rows(table[..., :-1], arm, cast(table[..., -1], self.dtype), cast(noise, self.dtype))

    def to_reward(self, output: Tensor) -> Tensor:
        """Float64 rewards for (runs, members, rows) outputs."""
        return cast(output, torch.float64)

    def unit(self) -> Tensor | float:
        """The size of one unit of output, in rewards: a number, or (runs, 1)."""
        return 1.0


class FollowingScaler(Scaler):
    """Applies `scales` to the encoded inputs and the reward. A refit replaces them.

    Rows are stored as they came, so they are always read in the scales of the moment. The rows of
    some saved agents exist only embedded, and `fixed` then holds the scales that led to them.

    A row's outliers are clipped. A question's are not, unless they equal one of the `codes`, or lie
    more than `reach` deviations away.
    """

    _saved = {"scales": "scales", "fixed_scales": "fixed"}

    def __init__(
        self, head: Head, dtype: torch.dtype, runs: int, device: torch.device, scales_rewards: bool
    ) -> None:
        super().__init__(head, dtype)
        row = head.encode(head._any_row(runs, device))
        zeros = row.new_zeros(runs, 1, row.shape[2] + 1)
        self.scales = Scales(zeros - math.inf, zeros + math.inf, zeros, zeros + 1)
        self.follows = torch.full_like(row, head.standardize, dtype=torch.bool)
        """The input columns that are scaled."""
        if (is_real := head._real_columns()) is not None:
            self.follows &= is_real.to(device)
        self.scales.gain[..., :-1] = ~self.follows
        self.scales_rewards, self.fixed = scales_rewards, ()
        self.codes: tuple[Tensor, ...] = ()
        self.reach: Tensor | float = math.inf
        self.restored()

    def restored(self) -> None:
        self.of_rows = for_rows(self.scales)
        self.columns = Scales(*(part[..., :-1] for part in self.of_rows))
        questions = for_questions(self.scales, self.reach)
        self.of_questions = Scales(*(part[..., :-1] for part in questions))
        self.offset, self.size = self.scales.centre[..., -1:], 1 / self.scales.gain[..., -1:]

    def limit_questions(self, codes: tuple[Tensor, ...], reach: Tensor | float) -> None:
        self.codes, self.reach = codes, reach
        self.restored()

    def follow(self, found: Scales, columns_too: bool) -> None:
        """Takes on those of the scales that it may change."""
        takes = torch.full_like(found.gain, self.scales_rewards, dtype=torch.bool)
        takes[..., :-1] = columns_too and not self.fixed and self.follows
        self.scales = Scales(*map(torch.where, [takes] * 4, found, self.scales))
        self.restored()

    def encode(self, x: Tensor) -> Tensor:
        encoded = super().encode(x)
        if self.fixed:
            return cast(super().embed(scaled(encoded, self.fixed)), torch.float64)
        return encoded

    def embed(self, encoded: Tensor) -> Tensor:
        for code in self.codes:
            clipped = clamp(encoded, *(like(limit, encoded) for limit in self.columns[:2]))
            encoded = library(encoded).where(encoded == like(code, encoded), clipped, encoded)
        return self._embed_scaled(cast(scaled(encoded, self.of_questions), self.input_dtype))

    def embed_played(self, encoded: Tensor) -> Tensor:
        return self._embed_scaled(cast(scaled(encoded, self.columns), self.input_dtype))

    def rows(self, encoded: Tensor, arm: Tensor, reward: Tensor, noise: Tensor) -> Rows:
        table = library(encoded).concatenate([encoded, reward[..., None]], 2)
        return self.stored_rows(table, arm, noise)

    def stored_rows(self, table: Tensor, arm: Tensor, noise: Tensor) -> Rows:
        own = cast(scaled(table, self.of_rows), self.input_dtype)
        x, reward = self._embed_scaled(own[..., :-1]), cast(own[..., -1], self.dtype)
        return Rows(x, arm, reward, cast(noise, self.dtype), raw=table)

    def to_reward(self, output: Tensor) -> Tensor:
        return like(self.offset, output) + like(self.size, output) * output

    def unit(self) -> Tensor:
        return self.size[:, 0]

    def _embed_scaled(self, x: Tensor) -> Tensor:
        return x if self.fixed else self.head.embed(x)


def scaled(table: Any, scales: tuple[Tensor, ...]) -> Any:
    low, high, centre, gain = (like(part, table) for part in scales)
    result = clamp(table, low, high)
    result -= centre
    result *= gain
    return result
