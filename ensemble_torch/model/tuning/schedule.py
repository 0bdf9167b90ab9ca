"""When a model is refitted."""

LARGE_BATCH = 128
"""From this many rows on, a batch does less work than its rows would one at a time."""
REFITS_IN_A_BATCH = 2
"""No decision is made within a batch, so its refits only have to measure the noise."""
_SPARSE, _FIRST = 8, 8  # The growth between a linear batch's refits, and the rows at the first.
_LONGEST_GAP = 2**14
_SHORTEST_FORGETFUL_GAP = 8
_SIZE_FOR_A_ROW = 8


def shortest_gap(size: int) -> int:
    """Returns how many rows cost as much as a refit with this many features or arms."""
    return size // _SIZE_FOR_A_ROW


def next_refit(count: int, refits: int, retention: float, shortest: int = 0) -> int:
    """Returns the count of rows at the first refit after `count` rows.

    Gaps grow with the data, so that refits cost a constant time for each row. Every power of two is
    due, and otherwise a gap is at least `shortest` rows. With forgetting, `refits` of them fall
    within the rows that are remembered, or one every eight rows.
    """
    power = 1 << max(0, count.bit_length() - 1)
    gap = min(-(-power // refits), _LONGEST_GAP)
    if retention < 1:
        gap = min(gap, max(_SHORTEST_FORGETFUL_GAP, int(1 / (1 - retention) / refits)))
    gap = max(gap, shortest)
    return min(count + gap - (count - power) % gap, 2 * power)


def refits_in(count: int, rows: int, refits: int, retention: float, shortest: int = 0) -> list[int]:
    """Returns the counts at which a refit is due, among the `rows` rows after the first `count`."""
    due, end = [], count + rows
    while refits and (count := next_refit(count, refits, retention, shortest)) <= end:
        due.append(count)
    return due


def sparse_refits(count: int, rows: int) -> list[int]:
    """Returns the refits in a linear head's large batch, which follows `count` earlier rows.

    With no features to learn, a few are enough to measure the noise. The last is at its end.
    """
    due = [count + rows]
    while due[0] // _SPARSE >= max(count + 1, _FIRST):
        due.insert(0, due[0] // _SPARSE)
    return due
