"""Rows that wait to be used together."""

from collections import deque
from typing import Any

from torch import Tensor

from ensemble_torch.data import Kept, join, of_arms
from ensemble_torch.storage.state import Stateful


class Buffer(Stateful):
    """Collects tuples of (runs, rows, ...) tensors, and joins them only when they are read.

    With `limit`, only that many of the latest rows are kept. A tuple that lacks the last tensor,
    the rows' weights, or that has None there, has ones for it.
    """

    _saved = {"rows": "rows"}

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.rows = limit, ()

    def append(self, rows: tuple[Any, ...]) -> None:
        count, rows = rows[0].shape[1], rows[:-1] if rows[-1] is None else rows
        if self.limit and count > self.limit:  # A copy, so as not to hold on to a whole batch.
            rows = tuple(part[:, -self.limit :].clone() for part in rows)
        self.pieces.append(rows)
        self.count += count

    @property
    def rows(self) -> tuple[Tensor, ...]:
        pieces = list(self.pieces)  # Another thread may append meanwhile.
        size = max(map(len, pieces), default=0)
        whole = (p if len(p) == size else (*p, p[1] * 0 + 1.0) for p in pieces)
        return tuple(part[:, -(self.limit or 0) :] for part in join(whole))

    @rows.setter
    def rows(self, rows: tuple[Tensor, ...]) -> None:
        self.pieces: deque[tuple[Tensor, ...]] = deque(maxlen=self.limit)
        self.count = 0
        if rows:
            self.append(rows)

    def take_arms(self, kept: Kept) -> None:
        """Drops the rows of all but these arms."""
        self.rows = of_arms(self.rows, kept)
