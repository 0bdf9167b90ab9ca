"""A bounded store of past rows."""

import math

import torch
from torch import Tensor

from ensemble_torch._arrays import cast, library, like
from ensemble_torch.data import Rows
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.scaler import Scaler
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream

_FIELDS = ("x_and_reward", "arm", "perturbations")


class Replay(Stateful):
    """Stores up to `capacity` rows for each run, with their perturbations.

    Past that it is a uniform sample of all the rows seen (Vitter's reservoir) or, with forgetting,
    the latest rows. `table` is (slots, runs, columns), so that a batch is one gather. One more
    slot, the first, always holds the newest row, even if the reservoir did not keep it.
    """

    _saved = {"rows_seen": "count", "rows": "fields"}
    transient = ("run", "rows")

    def __init__(self, loss: Loss, capacity: int, random: Stream) -> None:
        self.capacity = capacity
        self.members, self.retention, self.random = loss.members, loss.retention, random
        self.trained = loss.members
        """The number of members that `sample` and `everything` serve. The table may hold more."""
        self.scaler, self.dtype, self.count = loss.scaler, loss.dtype, 0
        dtype = loss.scaler.stored_dtype
        self.table = torch.empty(1, loss.runs, 0, dtype=dtype, device=loss.device)
        self.run = torch.arange(loss.runs, device=loss.device).unsqueeze(1)
        self.restored()

    def restored(self) -> None:
        self.rows = self.table.flatten(0, 1)

    @property
    def stored(self) -> int:
        return min(self.count, self.capacity)

    @property
    def seen(self) -> int:
        """How many rows of the loss the stored ones stand for."""
        return self.count if self.retention == 1 else self.stored

    def add(self, rows: Rows) -> None:
        self.members = rows.noise.shape[2]
        own = [rows.x, rows.reward[..., None]] if rows.raw is None else [rows.raw]
        parts = [*own, cast(rows.arm[..., None], self.table.dtype), rows.noise]
        packed = library(rows.x).concatenate(parts, 2).swapaxes(0, 1)
        if packed.shape[0] == 1 and 0 < self.count < self.table.shape[0] - 1:  # The usual case.
            self.count += 1
            table = like(self.table, packed)
            table[0] = table[self.count] = packed[0]
            return
        packed = torch.as_tensor(packed, dtype=self.table.dtype)
        count = packed.shape[0]
        fitting = min(count, self.capacity - self.stored)
        if fitting:
            self._reserve(1 + self.count + fitting, packed.shape[2])
            self.table[1 + self.count : 1 + self.count + fitting] = packed[:fitting]
            self.count += fitting
        if count > fitting:
            self._replace(packed[fitting:])
        self.table[0] = packed[-1]

    @property
    def fields(self) -> dict[str, Tensor]:
        """The slots in use, as (slots, runs, ...) for each field."""
        if not self.table.shape[2]:
            return {}
        return dict(zip(_FIELDS, self._split(self.table[: 1 + self.stored]), strict=True))

    @fields.setter
    def fields(self, parts: dict[str, Tensor]) -> None:
        if parts:
            self.members = parts["perturbations"].shape[2]
            self.table = torch.cat([parts[name] for name in _FIELDS], 2)

    def sample(self, size: int, newest: bool = False) -> Rows:
        """Draws `size` rows with replacement, or returns all if there are no more than that.

        With `newest`, the first is the newest row.
        """
        if self.stored <= size:
            return self.everything()
        runs = self.table.shape[1]
        slot = self.random.integers(self.stored, runs, size).add_(1)
        if newest:
            slot.select(1, 0).zero_()
        index = slot if runs == 1 else self.run.add(slot, alpha=runs)
        packed = self.rows.index_select(0, index.view(-1))
        return self._for_training(self._unpack(packed.view(runs, size, -1), slot))

    def everything(self) -> Rows:
        return self._for_training(self.span(0, self.stored))

    def span(self, start: int, stop: int, scaler: Scaler | None = None) -> Rows:
        """Returns the rows from `start` up to `stop`, in the order of their slots.

        They are in the present scales, or in those of another `scaler`.
        """
        first, last = 1 + start, 1 + min(stop, self.stored)
        slot = torch.arange(first, last, device=self.table.device).expand(len(self.run), -1)
        return self._unpack(self.table[first:last].transpose(0, 1).contiguous(), slot, scaler)

    def _for_training(self, rows: Rows) -> Rows:
        if self.members == self.trained:
            return rows
        return rows._replace(noise=rows.noise[..., : self.trained])

    def _split(self, packed: Tensor) -> tuple[Tensor, ...]:
        return packed.split_with_sizes([packed.shape[2] - 1 - self.members, 1, self.members], 2)

    def _unpack(self, packed: Tensor, slot: Tensor, scaler: Scaler | None = None) -> Rows:
        table, arm, noise = self._split(packed)
        rows = (scaler or self.scaler).stored_rows(table, arm.squeeze(2).long(), noise)
        if self.retention == 1:
            return rows
        age = (self.count - slot) % self.capacity * (slot > 0)
        return rows._replace(weight=torch.exp(math.log(self.retention) * age.to(self.dtype)))

    def _replace(self, rows: Tensor) -> None:
        """Puts (rows, runs, columns) into a full store, as if one at a time."""
        count, runs, _ = rows.shape
        order = torch.arange(count, device=rows.device).unsqueeze(1).expand(-1, runs)
        if self.retention < 1:
            slot = 1 + (self.count + order) % self.capacity
        else:
            slot = (self.random.uniform(count, runs) * (self.count + 1 + order)).long() + 1
            slot *= slot <= self.capacity
        if count > 1:  # Of the rows that draw one slot, only the last is written there.
            last = order.new_zeros(1 + self.capacity, runs).scatter_reduce_(0, slot, order, "amax")
            slot = slot * (last.gather(0, slot) == order)
        self.table[slot, self.run.T] = rows
        self.count += count

    def _reserve(self, slots: int, columns: int) -> None:
        old = self.table
        if slots > old.shape[0]:
            size = min(max(slots, 2 * len(old)), 1 + self.capacity)
            self.table = old.new_zeros(size, old.shape[1], columns)
            self.table[: len(old), :, : old.shape[2]] = old
            self.restored()
