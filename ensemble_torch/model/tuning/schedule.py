"""When a model is refitted."""

import sys
from typing import NamedTuple

LARGE_BATCH = 128
"""From this many rows on, a batch does less work than its rows would one at a time."""
_REFITS_IN_A_BATCH = 2  # No decision is made within one, so they only have to measure the noise.
_SPARSE, _FIRST = 8, 8  # The growth between a linear batch's refits, and the rows at the first.
_LONGEST_GAP = 2**14
_SHORTEST_FORGETFUL_GAP = 8
_SIZE_FOR_A_ROW = 8


def shortest_gap(size: int) -> int:
    """Returns how many rows cost as much as a refit with this many features or arms."""
    return size // _SIZE_FOR_A_ROW


class Schedule(NamedTuple):
    """Gives the counts of rows at which a refit is due.

    Gaps grow with the data, so that refits cost a constant time for each row. Every power of two is
    due, and otherwise a gap is at least `shortest` rows. With forgetting, `refits` of them fall
    within the rows that are remembered, or one every eight rows.
    """

    refits: int
    """Their number for each doubling of the rows, which may be 0."""
    retention: float = 1.0
    shortest: int = 0

    def after(self, count: int) -> int:
        """Returns the count at the first refit after `count` rows."""
        if not self.refits:
            return sys.maxsize
        power = 1 << max(0, count.bit_length() - 1)
        gap = min(-(-power // self.refits), _LONGEST_GAP)
        if self.retention < 1:
            memory = 1 / (1 - self.retention)
            gap = min(gap, max(_SHORTEST_FORGETFUL_GAP, int(memory / self.refits)))
        gap = max(gap, self.shortest)
        return min(count + gap - (count - power) % gap, 2 * power)

    def between(self, start: int, stop: int) -> list[int]:
        """Returns the counts after `start`, and up to `stop`, at which a refit is due."""
        due = []
        while (start := self.after(start)) <= stop:
            due.append(start)
        return due

    def few(self, start: int, last: int) -> list[int]:
        """Returns a thinner schedule for a batch, which ends with a refit at `last` rows."""
        fewer = self._replace(refits=min(self.refits, _REFITS_IN_A_BATCH))
        return [*fewer.between(start, last - 1), last]


def sparse_refits(start: int, stop: int) -> list[int]:
    """Returns the refits in a linear head's large batch, which follows `start` earlier rows.

    With no features to learn, a few are enough to measure the noise. The last is at its end.
    """
    due = [stop]
    while due[0] // _SPARSE >= max(start + 1, _FIRST):
        due.insert(0, due[0] // _SPARSE)
    return due
