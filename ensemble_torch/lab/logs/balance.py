"""Finds the columns of a log that say more about the action than a context could.

Take an action k, and any set of rows that was fixed before the actions were drawn. In that set,
z = 1{action = k} / probability has a mean of 1 where k was on offer, and of 0 elsewhere. So however
the logger used the context, the mean is at most 1. A column that picks out rows with a larger mean
either describes the action, or shows that the probabilities are wrong.

The test bets on z > 1. If the mean is at most 1, the wealth Π (1 + λ (z − 1)) has an expectation of
at most 1 too, and so has any average of such wealths. Markov's inequality then bounds the false
alarms for any number of rows, any probabilities, and a logger that learns as it goes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.lab.logs.estimators import Array
from ensemble_torch.lab.logs.log import Log
from ensemble_torch.tables import guessing
from ensemble_torch.tables.columns import Column, to_number
from ensemble_torch.tables.schema import Schema

_FALSE_ALARMS = 0.01  # For the whole log. It is a bound, and the real rate is far lower.
_STAKES = 0.9 / 3.0 ** np.arange(6)  # The λs: large for a rule, and small for a slight leaning.
_BINS = 32  # For a column with more values than a categorical one may have.
Codes = NDArray[np.intp]


class Suspect(NamedTuple):
    """A column that contradicts the probabilities."""

    name: Any
    """A table's column, or the index of a feature in x."""
    is_fixed: bool
    """Whether it has only one value for each action, as an offer's discount does."""


def suspects(log: Log) -> list[Suspect]:
    """Returns the columns that contradict the log's probabilities, whether stated or assumed."""
    actions = log.actions.arms
    gains = 1 / log.probabilities
    # Probabilities that are too small throughout are no one column's fault.
    gains /= np.maximum(1, np.bincount(actions, gains) / len(actions))[actions]
    payoffs = np.log1p(np.outer(_STAKES / (1 - _STAKES), gains))
    enough = math.log(max(1, log.context.shape[1]) / _FALSE_ALARMS)
    return [
        Suspect(name, _is_fixed_by(actions, ranks))
        for name, ranks in _ranked_columns(log)
        if _log_wealth(_groups(ranks), actions, payoffs) > enough
    ]


def _log_wealth(groups: Codes, actions: Codes, payoffs: Array) -> float:
    """Returns the logarithm of the mean wealth over all the stakes, actions and sets of rows.

    The sets are each of the ordered groups, and all the groups up to it or from it on. A row loses
    the stake, and wins its (stakes, rows) `payoffs` back if it took the action.
    """
    shape = groups.max() + 1, actions.max() + 1
    cells = np.ravel_multi_index((groups, actions), shape)
    won = np.stack([np.bincount(cells, row, math.prod(shape)).reshape(shape) for row in payoffs])
    each = won + np.outer(np.log1p(-_STAKES), np.bincount(groups))[..., None]
    wealths = np.hstack([each, each.cumsum(1), each[:, ::-1].cumsum(1)])
    return float(wealths.max() + np.log(np.exp(wealths - wealths.max()).mean()))


def _groups(ranks: Codes) -> Codes:
    """Gives each value a group of its own if there are few, and otherwise groups by quantiles."""
    if len(counts := np.bincount(ranks)) <= guessing.MAX_CATEGORIES:
        return ranks
    return ((2 * counts.cumsum() - counts) * _BINS // (2 * len(ranks)))[ranks]


def _is_fixed_by(actions: Codes, ranks: Codes) -> bool:
    one_of_each = np.zeros(actions.max() + 1, int)
    one_of_each[actions] = ranks
    return bool((one_of_each[actions] == ranks).all())


def _ranked_columns(log: Log) -> Iterator[tuple[Any, Codes]]:
    """Lists the columns, each with the (rows,) ranks of its values among the distinct ones.

    Row numbers and ids are passed over, since an export may have been sorted by action before it
    got them. Dates are not, as a test of before against after is a common mistake.
    """
    if not isinstance(frame := log.context, pd.DataFrame):
        yield from enumerate(np.unique(values, return_inverse=True)[1] for values in frame.T)
        return
    for name in frame.columns:
        column = Column.of(frame, name)
        is_context = column.name in Schema.of(frame).kinds or not guessing.why_useless(column)
        if is_context or guessing.is_time(column):
            keys: list[Any] = [column.texts, list(map(to_number, column.texts))]
            yield name, np.lexsort(keys).argsort()[column.codes]
