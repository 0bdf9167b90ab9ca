"""The reasons to distrust an evaluation, in words."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.lab.logs.balance import Suspect
from ensemble_torch.lab.logs.estimators import Array, effective_sample_size, standard_error
from ensemble_torch.lab.logs.log import Log
from ensemble_torch.tables.columns import listing, plain_name

_FEWEST_ROWS = 100
_FEWEST_EVENTS = 50  # A rate estimated from this many clicks is known to ±28%.
_VOID = "the intervals are the rewards' whole range"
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


def about_arms(log: Log, arms: list[Any], found: NDArray[Any], chances: Array) -> Iterator[str]:
    """`found` has the arm of each logged action, or −1. `chances` is (rows, arms)."""
    names, shares, parts = np.array(log.actions.names), chances.mean(0), []
    untried = np.setdiff1d(np.flatnonzero(shares), found[log.tried])
    if (share := shares[untried].sum()) > 0.001:
        parts.append(
            f"{share:.1%} of the agent's choices are actions that the log never took "
            f"({listing([arms[arm] for arm in untried], 5)}), and the IPS and doubly robust "
            "estimates count them as earning 0"
        )
    if (unknown := log.tried & (found < 0)).any():
        parts.append(
            f"the agent has no arm for {listing(names[unknown].tolist(), 5)}, so it is scored as "
            f"never choosing what {unknown[log.actions.arms].mean():.1%} of the log's rows did"
        )
    if parts:
        yield "; ".join(parts)
    for name, arm in zip(log.actions.names, found, strict=True):
        if log.is_table and arm >= 0 and name.isdecimal() and plain_name(str(arms[arm])) != name:
            yield f"the log's numbers are read as indices of arms, so {name} is {arms[arm]!r}"
            return


def about_overlap(chances: Array, weights: Array) -> Iterator[str]:
    """If the logger could do all that the policy does, the weights' expectation is exactly 1."""
    logged = chances.sum(1).mean()
    if abs(weights.mean() - logged) > max(4 * standard_error(weights), 0.01):
        yield (
            f"the weights average {weights.mean():.3g} instead of {logged:.3g}, so the estimates "
            "may be biased: the probabilities are wrong, or the policy does what the logger "
            "seldom or never did"
        )


def about_blindness(rows: int) -> Iterator[str]:
    if rows:
        yield (
            f"in {rows:,} rows the logger was certain and the policy does something else, so the "
            "log cannot say what that earns. The intervals allow for any reward in the log's "
            "range there; to narrow them, log with an exploration_floor"
        )


def about_suspects(suspects: list[Suspect], is_stated: bool) -> Iterator[str]:
    """`is_stated` says whether the log has probabilities of its own."""
    fixed, others = ([s.name for s in suspects if s.is_fixed is kind] for kind in (True, False))
    if fixed:
        yield (
            f"{_columns(fixed)} has one value for each action, so it is taken to describe the "
            "action, and is left out of the context. A policy that reads it cannot be scored"
        )
    if is_stated and others:
        yield (
            f"{_columns(others)} says more about the action than the probabilities allow, so it is "
            f"left out of the context, and {_VOID}. If it describes the action or was not known "
            "before it, confirm that with --ignore; otherwise the probabilities are wrong"
        )
    if not is_stated and suspects:
        yield (
            f"the actions were not assigned at random: they depend on {_columns(fixed + others)}. "
            f"So the estimates may be far off, and {_VOID}. If it describes the action or was not "
            "known before it, leave it out with --ignore; if the logger looked at it, name the "
            "logger's probabilities with --probability"
        )


def _columns(names: list[Any]) -> str:
    return f"{'each of the columns' if names[1:] else 'column'} {listing(names, 10)}"


def about_totals(log: Log) -> Iterator[str]:
    """Warns of a last row that is a spreadsheet's total, which would pass for a decision."""
    arms, rewards = log.actions.arms, log.rewards
    is_sum = np.isclose(rewards[-1], rewards[:-1].sum(), rtol=1e-3, atol=0)
    if log.is_table and is_sum and arms[-1] not in arms[:-1]:
        yield (
            f"{log.place(len(arms) - 1)} looks like a total: no other row has the action "
            f"{log.actions.names[arms[-1]]!r}, and its reward is their sum. If so, remove it"
        )


def about_unused_probabilities(context: pd.DataFrame) -> Iterator[str]:
    """Warns of a probability column in the context, where it gives away the logged action."""
    if names := [name for name in context.columns if _PROBABILITY_NAME.search(str(name))]:
        yield (
            f"{listing(names)} is read as context; if it is the logged action's probability, "
            "name it with --probability"
        )
