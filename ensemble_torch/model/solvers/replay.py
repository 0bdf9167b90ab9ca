"""A bounded store of past rows."""

import math

import torch
from torch import Tensor

from ensemble_torch._arrays import append_one, as_tensor, cast, library, like
from ensemble_torch.data import Kept, Rows
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.solvers import thinning
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Stream

_FIELDS = ("x_and_reward", "arm", "weight", "stands_for", "perturbations")
_THINNED = 16  # A full store drops one row in this many, so that it seldom has to choose.


class Replay(Stateful):
    """Stores up to `capacity` rows for each run, with their weights and their perturbations.

    Past that, it keeps the latest rows if the loss forgets. Otherwise it keeps those that say most,
    each of which then stands for several. If the solver cannot weigh rows, it keeps a uniform
    sample (Vitter's reservoir).

    `table` is (slots, runs, columns), so that a batch is one gather. One more slot, the first,
    always holds the newest row, even if the sample has not kept it.
    """

    _saved = {"rows_seen": "count", "rows": "fields"}

    def __init__(self, loss: Loss, capacity: int, random: Stream, weighs_rows: bool) -> None:
        self.capacity = capacity
        self.members, self.retention, self.random = loss.members, loss.retention, random
        self.trained = loss.members
        """The number of members that `sample` and `everything` serve. The table may hold more."""
        self.loss, self.dtype, self.count, self.stored = loss, loss.dtype, 0, 0
        self.thins = weighs_rows and loss.retention == 1 and capacity >= _THINNED
        self.has_weights = False
        dtype = loss.scaler.stored_dtype
        self.table = torch.empty(1, loss.runs, 0, dtype=dtype, device=loss.device)
        self.run = torch.arange(loss.runs, device=loss.device).unsqueeze(1)

    @property
    def seen(self) -> int:
        """How many rows of the loss the stored ones stand for."""
        return self.count if self.retention == 1 else self.stored

    def mean_weight(self) -> float:
        """Returns the mean of the weights that the rows came with."""
        if not self.has_weights:
            return 1.0
        _, _, weight, stands_for = self._columns()
        return float((weight * stands_for).sum() / stands_for.sum())

    def inflation(self, arms: int) -> Tensor:
        """Returns the (runs, arms) factor by which dropping rows has raised an arm's variance."""
        if self._is_thinned:
            return thinning.inflation(*self._columns(), arms).T
        return self.table.new_full((len(self.run), arms), self.seen / self.stored)

    def add(self, rows: Rows) -> None:
        self.members = rows.noise.shape[2]
        own = [rows.x, rows.reward[..., None]] if rows.raw is None else [rows.raw]
        marks = append_one(append_one(cast(rows.arm[..., None], self.table.dtype)))
        if rows.weight is not None:
            marks[..., 1], self.has_weights = rows.weight, True
        packed = library(rows.x).concatenate([*own, marks, rows.noise], 2).swapaxes(0, 1)
        if packed.shape[0] == 1 and 0 < self.stored < self.table.shape[0] - 1:  # The usual case.
            table = like(self.table, packed)
            table[0] = table[self.stored + 1] = packed[0]
            self.count, self.stored = self.count + 1, self.stored + 1
            return
        packed = cast(as_tensor(packed), self.table.dtype)
        rest = self._append(packed)
        while len(rest) and self.thins:
            self._thin()
            rest = self._append(rest)
        if len(rest):
            self._replace(rest)
        self.table[0] = packed[-1]

    def take_arms(self, kept: Kept) -> None:
        """Drops the rows of all but these arms, and numbers those from 0. There is one run."""
        if isinstance(kept, slice) or not self.stored:
            return
        _, arm, weight, stands_for, _ = self._split(self.table[1 : 1 + self.stored])
        is_dropped = ~torch.isin(arm[..., 0].long(), kept)
        arm.copy_(torch.searchsorted(kept, arm.long()).clamp(max=len(kept) - 1))
        if self.retention < 1:  # A row's slot gives its age, so these stay until they are old.
            weight[is_dropped], self.has_weights = 0, True
            return
        self.count = math.ceil(stands_for[~is_dropped].double().sum())
        self._drop(is_dropped, int(is_dropped.sum()))

    @property
    def fields(self) -> dict[str, Tensor]:
        """The slots in use, as (slots, runs, ...) for each field that says anything."""
        if not self.table.shape[2]:
            return {}
        parts = zip(_FIELDS, self._split(self.table[: 1 + self.stored]), strict=True)
        is_used = {"weight": self.has_weights, "stands_for": self._is_thinned}
        return {name: part for name, part in parts if is_used.get(name, True)}

    @fields.setter
    def fields(self, parts: dict[str, Tensor]) -> None:
        if parts:
            self.members, self.stored = parts["perturbations"].shape[2], len(parts["arm"]) - 1
            self.has_weights, ones = "weight" in parts, torch.ones_like(parts["arm"])
            share = self.seen / max(1, self.stored) if self.thins else 1
            parts = {"weight": ones, "stands_for": share * ones} | parts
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
        packed = self.table.flatten(0, 1).index_select(0, index.view(-1))
        return self._for_training(self._unpack(packed.view(runs, size, -1), slot))

    def everything(self) -> Rows:
        return self._for_training(self.span(0, self.stored))

    def span(self, start: int, stop: int) -> Rows:
        """Returns the rows from `start` up to `stop`, in the order of their slots."""
        first, last = 1 + start, 1 + min(stop, self.stored)
        slot = torch.arange(first, last, device=self.table.device).expand(len(self.run), -1)
        return self._unpack(self.table[first:last].transpose(0, 1).contiguous(), slot)

    @property
    def _is_thinned(self) -> bool:
        return self.thins and self.count > self.stored

    def _for_training(self, rows: Rows) -> Rows:
        if self.members == self.trained:
            return rows
        return rows._replace(noise=rows.noise[..., : self.trained])

    def _split(self, packed: Tensor) -> tuple[Tensor, ...]:
        sizes = [packed.shape[2] - 3 - self.members, 1, 1, 1, self.members]
        return packed.split_with_sizes(sizes, 2)

    def _columns(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns each stored row's reward, arm, weight and what it stands for, as (rows, runs)."""
        own = self.table[1 : 1 + self.stored, :, -4 - self.members : -self.members]
        reward, arm, weight, stands_for = own.permute(2, 0, 1).double().contiguous()
        return reward, arm.long(), weight, stands_for

    def _unpack(self, packed: Tensor, slot: Tensor) -> Rows:
        table, arm, own, stands_for, noise = self._split(packed)
        weight = own.squeeze(2) if self.has_weights else None
        if self.retention < 1:
            age = (self.count - slot) % self.capacity * (slot > 0)
            faded = torch.exp(math.log(self.retention) * age.to(self.dtype))
            weight = faded if weight is None else weight * faded
        rows = self.loss.scaler.stored_rows(table, arm.squeeze(2).long(), noise, weight)
        if not self._is_thinned:
            return rows
        share = stands_for.squeeze(2) * (self.stored / self.count)
        # The newest row is a fair draw from all the rows, and not one from the store.
        return rows._replace(share=cast(share.where(slot > 0, 1), self.dtype))

    def _append(self, rows: Tensor) -> Tensor:
        """Stores as many of (rows, runs, columns) as there is room for, and returns the rest."""
        fitting, old = min(len(rows), self.capacity - self.stored), self.table
        if (slots := 1 + self.stored + fitting) > len(old):
            size = min(max(slots, 2 * len(old)), 1 + self.capacity)
            longer = old.new_zeros(size, *rows.shape[1:])
            longer[: len(old), :, : old.shape[2]] = old
            self.table = longer
        self.table[1 + self.stored : slots] = rows[:fitting]
        self.count, self.stored = self.count + fitting, self.stored + fitting
        return rows[fitting:]

    def _thin(self) -> None:
        columns = self._columns()
        importance = thinning.importance(*columns, self.loss.head.outputs)
        uniform, count = self.random.uniform(*importance.shape), self.capacity // _THINNED
        is_dropped, stands_for = thinning.thin(importance, columns[3], uniform, count)
        self.table[1:, :, -1 - self.members] = stands_for
        self._drop(is_dropped, count)

    def _drop(self, is_dropped: Tensor, count: int) -> None:
        """Removes the `count` rows of a (rows, runs) mask, and moves the last into their slots."""
        rows, size, marks = self.table[1:], self.stored - count, is_dropped.byte()
        holes = marks.argsort(dim=0, descending=True, stable=True)[:count]
        rows[holes, self.run.T] = rows[size + marks[size:].argsort(dim=0, stable=True), self.run.T]
        self.stored = size

    def _replace(self, rows: Tensor) -> None:
        """Puts (rows, runs, columns) into a full ring or reservoir, as if one at a time."""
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
