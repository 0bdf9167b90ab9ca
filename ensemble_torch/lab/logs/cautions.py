"""The reasons to distrust an evaluation, in words."""

import re
from collections.abc import Iterator

import numpy as np

from ensemble_torch.lab.logs.estimators import Array, effective_sample_size, standard_error
from ensemble_torch.lab.logs.reading import Log
from ensemble_torch.tables.columns import listing

_FEWEST_ROWS = 100
_FEWEST_EVENTS = 50  # A rate estimated from this many clicks is known to ±28%.
_PROBABILITY_NAME = re.compile(r"propensity|probability|pscore|(^|[\W_])prob($|[\W_])", re.I)


def about_thinness(log: Log, weights: Array) -> Iterator[str]:
    size, rows = effective_sample_size(weights), len(weights)
    values, counts = np.unique(log.rewards, return_counts=True)
    events = rows - int(counts.max())
    if size < _FEWEST_ROWS:
        yield (
            f"the log is too thin to tell: its effective sample size is {size:,.0f}, "
            f"and the intervals need at least {_FEWEST_ROWS}"
        )
    elif size * events / rows < _FEWEST_EVENTS:
        yield (
            f"the log is too thin to tell: only {events:,} rewards differ from "
            f"{values[counts.argmax()]:g}, and about {size * events / rows:.0f} of them bear on "
            f"this policy, where {_FEWEST_EVENTS} are needed"
        )


def about_overlap(chances: Array, weights: Array) -> Iterator[str]:
    """If the logger could do all that the policy does, the weights' expectation is exactly 1."""
    logged = chances.sum(1).mean()
    if logged < 0.999:
        yield (
            f"{1 - logged:.1%} of the agent's choices are actions that the log never took; "
            "the IPS and doubly robust estimates count them as earning 0"
        )
    if abs(weights.mean() - logged) > max(4 * standard_error(weights), 0.01):
        yield (
            f"the weights average {weights.mean():.3g} instead of {logged:.3g}, so the estimates "
            "may be biased: the probabilities are wrong, or the policy does what the logger "
            "seldom or never did"
        )


def about_unused_probabilities(log: Log) -> Iterator[str]:
    """As a feature, the logged probability would tell the policy which action was taken."""
    if names := [name for name in log.context.columns if _PROBABILITY_NAME.search(str(name))]:
        yield (
            f"{listing(names)} is read as context; if it is the logged action's probability, "
            "name it with --probability"
        )
