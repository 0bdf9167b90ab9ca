"""Checks what users hand to an agent, before anything is changed."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ensemble_torch import _checks
from ensemble_torch._arrays import Array

ROUNDING = 1e-4
"""Scores that differ by less than this share may differ by rounding alone."""


class Observation(NamedTuple):
    """What an agent is shown, for a batch of decisions."""

    context: Array | None
    """(batch, features), where the actions are arms."""
    candidates: Array | None
    """(batch, actions, features), where each action has features of its own."""
    mask: Array | None
    """(batch, actions): true for the allowed actions. None allows them all."""
    batched: bool
    """Whether the caller gave the batch axis."""

    @property
    def x(self) -> Array:
        """The context or the candidates, as an `Agent` takes them."""
        return self.context if self.candidates is None else self.candidates  # type: ignore[return-value]

    def played(self, action: Array) -> Array:
        """(batch, k, features): what is learned from, for (batch, k) actions."""
        rows = self.x[:, None] if self.candidates is None else self.candidates
        return rows[np.arange(len(rows))[:, None], action * (self.candidates is not None)]

    def masked(self, samples: Array) -> Array:
        """(batch, samples, actions) scores, with −∞ for the actions that are not allowed."""
        return samples if self.mask is None else np.where(self.mask[:, None], samples, -np.inf)


class Inputs:
    """Turns tensors, arrays, lists and table rows into float64 arrays that suit one agent.

    `shape` is that of one row's features. No number may be beyond ±`limit`, and no reward outside
    `bounds`.
    """

    def __init__(
        self, shape: tuple[int, ...], candidates: bool, limit: float, bounds: tuple[float, float]
    ) -> None:
        self.shape, self.features, self.candidates = shape, math.prod(shape), candidates
        self.limit = limit
        self.lowest, self.highest = max(bounds[0], -limit), min(bounds[1], limit)

    def observation(self, value: Any, encoding: Any) -> Observation:
        if encoding is not None and (isinstance(value, Mapping) or hasattr(value, "iloc")):
            value = encoding.transform(value)
        x, shape = _checks.array("x", value, self.limit), self.shape
        if len(shape) > 1 and x.shape[-len(shape) :] == shape:
            x = x.reshape(*x.shape[: -len(shape)], self.features)
        single = 2 if self.candidates else 1
        if x.ndim not in (single, single + 1) or x.shape[-1] != self.features or not x.size:
            form = ("actions, " if self.candidates else "") + ", ".join(map(str, shape))
            raise ValueError(f"x must have shape ({form}) or (batch, {form}), not {x.shape}")
        x = x if (batched := x.ndim > single) else x[None]
        if self.candidates:
            return Observation(None, x, None, batched)
        return Observation(x, None, None, batched)

    def rewards(self, value: Any, shape: tuple[int, ...]) -> Array:
        """One reward for each of the actions of this shape, flattened."""
        if isinstance(value, float) and not shape and self.lowest <= value <= self.highest:
            return np.array([value])
        rewards = _checks.array("reward", value, self.limit)
        if rewards.shape != shape and (shape or rewards.shape != (1,)):
            raise ValueError(f"reward must have the action's shape, {shape}, not {rewards.shape}")
        if not ((rewards >= self.lowest) & (rewards <= self.highest)).all():
            bounds = f"between {self.lowest:g} and {self.highest:g}"
            raise ValueError(f"with this agent's likelihood, a reward must be {bounds}")
        return rewards.reshape(-1)

    def perturbations(self, value: Any, rows: int, members: int) -> Array:
        """(rows, members)"""
        given = _checks.array("perturbations", value, self.limit)
        if given.shape[-1:] != (members,) or given.size != rows * members:
            raise ValueError(f"perturbations must be {members} for each of {rows} rewards")
        return given.reshape(rows, -1)


def indices(name: str, value: Any, count: int) -> Array:
    """Whole numbers from 0 to count − 1, as int64."""
    if type(value) is int and 0 <= value < count:
        return np.array(value)
    numbers = _checks.array(name, value)
    wrong = (numbers < 0) | (numbers >= count) | (numbers % 1 != 0)
    if wrong.any():
        found = numbers[wrong].flat[0]
        raise ValueError(f"{name} must be a whole number from 0 to {count - 1}, not {found:g}")
    return numbers.astype(np.int64)


def allowed_actions(mask: Any, retired: list[int], shape: tuple[int, int], least: int) -> Array:
    """(batch, actions) booleans, with at least `least` true in each row."""
    allowed = np.ones(shape, dtype=bool)
    if mask is not None:
        given = _checks.array("mask", mask)
        if given.shape not in (shape, shape[1:]) or ((given != 0) & (given != 1)).any():
            raise ValueError(f"mask must be one true or false for each of the {shape[1]} actions")
        allowed &= given == 1
    allowed[:, retired] = False
    fewest = allowed.sum(1).min()
    if fewest == 0:
        raise ValueError("every action is masked or retired")
    if fewest < least:
        raise ValueError(f"top_k is {least}, but only {fewest} actions are allowed")
    return allowed


def split_frame(x: Any, actions: Any, rewards: Any, encoding: Any) -> tuple[Any, Any, Any]:
    """Takes the columns that `actions` and `rewards` name out of a DataFrame.

    If the encoding knows the arms' names, a named column holds those, and so does any text.
    """
    is_named = isinstance(actions, str)
    named = [column for column in (actions, rewards) if isinstance(column, str)]
    for column in named:
        _checks.choice("column", column, [str(name) for name in getattr(x, "columns", [])])
    if named:
        actions, rewards = (x[c] if isinstance(c, str) else c for c in (actions, rewards))
        x = x.drop(columns=named)
    if getattr(encoding, "arms", None) and (is_named or np.asarray(actions).dtype.kind in "OUT"):
        index = {name: arm for arm, name in enumerate(encoding.arms)}
        actions = [index[_checks.choice("action", str(name), index)] for name in actions]
    return x, actions, rewards


def finite_scores(samples: Array, allow_infinite: bool) -> Array:
    """An agent's scores as floats, leaving −∞ free to stand for a masked action."""
    if samples.dtype.kind == "f" and math.isfinite(np.vdot(samples, samples)):
        return samples
    if np.isnan(samples).any() or (not allow_infinite and np.isinf(samples).any()):
        raise ValueError("training has diverged: the scores are not finite")
    return samples.astype(np.float64).clip(-1e300, 1e300)


def equalise_twins(samples: Array, candidates: Array) -> None:
    """Gives equal (batch, actions, features) candidates equal scores, where rounding parts them.

    A matrix product may round a row differently according to where it stands.
    """
    sums = np.sort((candidates * np.sqrt(np.arange(2, candidates.shape[2] + 2))).sum(2))
    for row in np.flatnonzero((sums[:, 1:] == sums[:, :-1]).any(1)):
        _, first, twin = np.unique(candidates[row], True, True, axis=0)
        own, twins = samples[row], samples[row][:, first[twin.ravel()]]
        np.copyto(own, twins, where=np.abs(own - twins) <= ROUNDING * np.abs(own).max())
