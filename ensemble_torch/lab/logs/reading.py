"""Reads a table as a log of decisions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.tables import limits
from ensemble_torch.tables.classes import Classes, read_classes
from ensemble_torch.tables.columns import Column, find_column
from ensemble_torch.tables.options import ReadOptions
from ensemble_torch.tables.reading import read_table, select_columns

# Within these, rewards fit in float32 and the squares of weighted rewards in float64.
_LARGEST_REWARD = 1e30
_SMALLEST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Log:
    context: pd.DataFrame
    """The columns that have no other role."""
    actions: Classes
    rewards: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    """The logger's chance of each row's action: as logged, or else the action's share of rows."""


def read_log(
    source: str | Path | pd.DataFrame,
    action: str,
    reward: str,
    probability: str | None,
    ignore: Sequence[str],
    options: ReadOptions,
) -> Log:
    roles = [action, reward] + ([] if probability is None else [probability])
    if isinstance(source, pd.DataFrame):
        frame = select_columns(source, roles, ignore)
    else:
        frame = read_table(source, options, roles, ignore)
    roles = [find_column(name, frame.columns) for name in roles]
    if len(set(roles)) < len(roles):
        raise ValueError("the action, the reward and the probability must be different columns")
    actions = read_classes(frame, roles[0])
    size = len(frame) * len(actions.names)
    limits.check("values (rows × actions)", size, limits.MAX_CELLS, "use a sample")
    rewards = _rewards(Column.of(frame, roles[1]))
    if probability is None:
        chances = np.bincount(actions.arms)[actions.arms] / len(frame)
    else:
        chances = _probabilities(Column.of(frame, roles[2]))
    return Log(frame.drop(columns=roles), actions, rewards, chances)


def _rewards(column: Column) -> NDArray[np.float64]:
    values = column.numbers("a reward is a number, true or false")
    column.refuse(np.isnan(values), "is not a reward; write 0 if the decision earned nothing")
    column.refuse(np.abs(values) > _LARGEST_REWARD, "is too large for a reward")
    if values.min() == values.max():
        raise ValueError(
            f"column {column.name!r} is constant: every reward is {values[0]:g}, "
            "so the log is too thin to tell one policy from another"
        )
    return values


def _probabilities(column: Column) -> NDArray[np.float64]:
    values = column.numbers("a probability is a number in (0, 1]")
    column.refuse(~((values > 0) & (values <= 1)), "is not a probability in (0, 1]")
    column.refuse(values < _SMALLEST_PROBABILITY, "is too small a probability to divide by")
    return values
