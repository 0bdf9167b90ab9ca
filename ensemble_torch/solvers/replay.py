"""A bounded store of past rows."""

import math

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.model.loss import Loss
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream


class Replay(Stateful):
    """Up to `capacity` rows for each run, with their perturbations.

    Past that it is a uniform sample of all the rows seen (Vitter's reservoir) or, with
    forgetting, the latest rows. `table` is (slots, runs, columns), so that a batch is one gather.
    One more slot, the first, always holds the newest row, even if the reservoir did not keep it.
    """

    transient = ("run", "newest", "rows")

    def __init__(self, loss: Loss, capacity: int, random: Stream) -> None:
        self.capacity = capacity
        self.members, self.retention, self.random = loss.members, loss.retention, random
        self.count = 0
        self.table = torch.empty(1, loss.runs, 0, dtype=loss.dtype, device=loss.device)
        self.run = torch.arange(loss.runs, device=loss.device).unsqueeze(1)
        self.restored()

    def restored(self) -> None:
        self.newest = self.table[0].unsqueeze(1)
        self.rows = self.table.flatten(0, 1)

    @property
    def stored(self) -> int:
        return min(self.count, self.capacity)

    @property
    def seen(self) -> int:
        """How many rows of the loss the stored ones stand for."""
        return self.count if self.retention == 1 else self.stored

    def add(self, rows: Rows) -> None:
        parts = [rows.x, rows.arm.unsqueeze(2), rows.reward.unsqueeze(2), rows.noise]
        if rows.x.shape[1] == 1 and 0 < self.count < self.table.shape[0] - 1:  # The usual case.
            self.count += 1
            self.table[self.count] = torch.cat(parts, 2, out=self.newest).squeeze(1)
            return
        packed = torch.cat(parts, 2).transpose(0, 1)
        count = packed.shape[0]
        fitting = min(count, self.capacity - self.stored)
        if fitting:
            self._reserve(1 + self.count + fitting, packed.shape[2])
            self.table[1 + self.count : 1 + self.count + fitting] = packed[:fitting]
            self.count += fitting
        for row in range(fitting, count):
            self._replace(packed[row])
        self.table[0] = packed[-1]

    def sample(self, size: int, newest: bool = False) -> Rows:
        """`size` rows drawn with replacement, or all if there are no more than that.

        With `newest`, the first is the newest row.
        """
        if self.stored <= size:
            return self.everything()
        runs = self.table.shape[1]
        slot = self.random.integers(self.stored, runs, size).add_(1)
        if newest:
            slot.select(1, 0).zero_()
        index = slot if runs == 1 else slot * runs + self.run
        packed = self.rows.index_select(0, index.view(-1))
        return self._unpack(packed.view(runs, size, -1), slot)

    def everything(self) -> Rows:
        slot = torch.arange(1, 1 + self.stored, device=self.table.device).expand(len(self.run), -1)
        return self._unpack(self.table[1 : 1 + self.stored].transpose(0, 1).contiguous(), slot)

    def _unpack(self, packed: Tensor, slot: Tensor) -> Rows:
        width = packed.shape[2] - 2 - self.members
        x, arm, reward, noise = packed.split_with_sizes([width, 1, 1, self.members], 2)
        weight = None
        if self.retention < 1:
            age = (self.count - slot) % self.capacity * (slot > 0)
            weight = torch.exp(math.log(self.retention) * age.to(packed.dtype))
        return Rows(x, arm.squeeze(2).long(), reward.squeeze(2), noise, weight)

    def _replace(self, row: Tensor) -> None:
        if self.retention < 1:
            self.table[1 + self.count % self.capacity] = row
        else:
            slot = self.random.integers(self.count + 1, len(row)) + 1
            self.table[slot * (slot <= self.capacity), self.run[:, 0]] = row
        self.count += 1

    def _reserve(self, slots: int, columns: int) -> None:
        old = self.table
        if slots > old.shape[0]:
            size = min(max(slots, 2 * len(old)), 1 + self.capacity)
            self.table = old.new_zeros(size, old.shape[1], columns)
            self.table[: len(old), :, : old.shape[2]] = old
            self.restored()
