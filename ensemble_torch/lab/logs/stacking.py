"""Checks that single decisions belong to one problem, and stacks them into a log."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ensemble_torch import _checks
from ensemble_torch.lab.logs.estimators import Array
from ensemble_torch.lab.logs.json_lines import Entry
from ensemble_torch.lab.logs.log import Flags, Log, check_probabilities, check_rewards, check_size
from ensemble_torch.online.decision import Columns, Decision
from ensemble_torch.tables import limits
from ensemble_torch.tables.classes import Classes


def stack(source: Iterable[Entry], columns: Columns) -> Log:
    """Labelled features come in the order of `columns`, or else of the first labelled line."""
    entries, width = _gather(source, columns)
    lines = np.array([entry.line for entry in entries])
    decisions = [entry.decision for entry in entries]
    rewards = np.array([entry.reward for entry in entries])
    chances = np.array([decision.probability for decision in decisions])
    actions = np.array([decision.action for decision in decisions])
    mask, offsets, candidates = _padded(decisions, width)
    return Log(
        np.stack([decision.x[_own_features(decision) :] for decision in decisions]),
        Classes(_names(entries, width), actions, []),
        check_rewards("the reward", rewards, partial(_refuse, lines, rewards)),
        check_probabilities(chances, partial(_refuse, lines, chances)),
        mask,
        offsets,
        candidates,
        lines,
        has_names=any(decision.arm is not None for decision in decisions),
    )


def _gather(source: Iterable[Entry], columns: Columns) -> tuple[list[Entry], int]:
    """The entries, once checked, and the most actions that any of them had."""
    entries: list[Entry] = []
    width = 0
    for entry in source:
        try:
            decision = entry.decision.in_order_of(columns)
            columns = decision.columns or columns
            entries.append(entry._replace(decision=decision))
            _check_like(decision, entries[0])
            width = max(width, _count_actions(decision))
            check_size(len(entries), len(decision.x) + width * max(1, _own_features(decision)))
        except ValueError as error:
            raise ValueError(f"line {entry.line}: {error}") from error
    if not entries:
        raise ValueError("the log has no decisions")
    return entries, width


def _own_features(decision: Decision) -> int:
    """How many of x's features are the chosen candidate's. The rest are the context."""
    return 0 if decision.candidates is None else decision.candidates.shape[1]


def _check_like(decision: Decision, first: Entry) -> None:
    limits.check("features", len(decision.x), limits.MAX_FEATURES, "keep the useful ones")
    for what, count, wanted in [
        ("x has", len(decision.x), len(first.decision.x)),
        ("its kept candidates have", _own_features(decision), _own_features(first.decision)),
    ]:
        if count != wanted:
            raise ValueError(f"{what} {count} features, but {wanted} on line {first.line}")


def _count_actions(decision: Decision) -> int:
    """How many actions there were, as far as the decision shows."""
    action, mask, candidates = decision.action, decision.mask, decision.candidates
    counts = {len(part) for part in (candidates, mask, decision.offsets) if part is not None}
    if len(counts) > 1:
        raise ValueError("its candidates, mask and offsets differ in length")
    count = counts.pop() if counts else action + 1
    if not 0 <= action < count or (mask is not None and not mask[action]):
        raise ValueError(f"its action, {action}, was not on offer")
    if candidates is None:
        limits.check("arms", count, limits.MAX_CLASSES, "for candidates, keep_candidates=True")
    elif not np.array_equal(decision.x[: candidates.shape[1]], candidates[action]):
        raise ValueError(f"x does not begin with the chosen candidate, number {action}")
    return count


def _padded(decisions: list[Decision], width: int) -> tuple[Flags, Array | None, Array | None]:
    """The mask, offsets and candidates. Actions beyond those that a row lists are masked."""
    shape = len(decisions), width
    mask, offsets = np.ones(shape, bool), np.zeros(shape)
    candidates = np.zeros((*shape, _own_features(decisions[0])))
    for row, decision in enumerate(decisions):
        parts = decision.mask, decision.offsets, decision.candidates
        for whole, part in zip((mask, offsets, candidates), parts, strict=True):
            if part is not None:
                whole[row, : len(part)], mask[row, len(part) :] = part, False
    return mask, offsets if offsets.any() else None, candidates if candidates.size else None


def _names(entries: list[Entry], width: int) -> list[str]:
    """Each index's name. A line gives only that of the arm that it took."""
    names: dict[int, str] = {}
    indices: dict[str, int] = {}
    for line, decision, _ in entries:
        if decision.arm is not None:
            name, index = _checks.spelling(decision.arm), decision.action
            if (names.setdefault(index, name), indices.setdefault(name, index)) != (name, index):
                raise ValueError(
                    f"line {line}: action {index} is {name!r}, which disagrees with an earlier "
                    "line; evaluate the logs of agents with different arms apart"
                )
    if not names:
        return list(map(str, range(width)))
    # An agent that had no names and gains a named arm calls the others by their indices.
    unnamed = {decision.action for _, decision, _ in entries if str(decision.action) not in indices}
    return [names.get(i, str(i) if i in unnamed else f"arm {i}") for i in range(width)]


def _refuse(lines: NDArray[Any], values: Array, wrong: Flags, problem: str) -> None:
    if wrong.any():
        raise ValueError(f"line {lines[wrong.argmax()]}: {values[wrong.argmax()]} {problem}")
