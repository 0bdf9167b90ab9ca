"""Checks what users hand to an agent, before anything is changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ensemble_torch import _checks
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.model.likelihoods import Bernoulli, KnownNoise
from ensemble_torch.online.voting import Array


class Inputs:
    """Turns tensors, arrays, lists and table rows into float64 arrays that suit one model."""

    def __init__(self, model: Ensemble) -> None:
        self.head = model.head
        self.clicks = isinstance(model.likelihood, Bernoulli)
        # Unless the agent rescales them, the squares of inputs and rewards must stay finite.
        unscaled = model.dtype.itemsize == 4 and type(model.likelihood) is KnownNoise
        self.limit = 1e15 if unscaled else 1e30
        self.lowest: float = 0 if self.clicks else -self.limit
        self.highest: float = 1 if self.clicks else self.limit
        self.members = model.members

    def x(self, value: Any, encoding: Any) -> tuple[Array, bool]:
        """(batch, rows, features), and whether the batch axis was given.

        The rows are the candidates, or the one context.
        """
        if encoding is not None and (isinstance(value, Mapping) or hasattr(value, "iloc")):
            value = encoding.transform(value)
        x = _checks.array("x", value, self.limit)
        shape, head = self.head.input_shape, self.head
        if len(shape) > 1 and x.shape[-len(shape) :] == shape:
            x = x.reshape(*x.shape[: -len(shape)], head.features)
        single = 1 if head.arms else 2
        if x.ndim not in (single, single + 1) or x.shape[-1] != head.features or not x.size:
            form = ("" if head.arms else "actions, ") + ", ".join(map(str, shape))
            raise ValueError(f"x must have shape ({form}) or (batch, {form}), not {x.shape}")
        return x.reshape(-1, 1 if head.arms else x.shape[-2], head.features), x.ndim > single

    def rewards(self, value: Any, shape: tuple[int, ...]) -> Array:
        """One reward for each of the actions of this shape, flattened."""
        if isinstance(value, float) and not shape and self.lowest <= value <= self.highest:
            return np.array([value])
        rewards = _checks.array("reward", value, self.limit)
        if rewards.shape != shape and (shape or rewards.shape != (1,)):
            raise ValueError(f"reward must have the action's shape, {shape}, not {rewards.shape}")
        if self.clicks and not ((rewards >= 0) & (rewards <= 1)).all():
            raise ValueError("with the Bernoulli likelihood, a reward must be between 0 and 1")
        return rewards.reshape(-1)

    def perturbations(self, value: Any, rows: int) -> Array:
        """(rows, members)"""
        given = _checks.array("perturbations", value, self.limit)
        if given.shape[-1:] != (self.members,) or given.size != rows * self.members:
            raise ValueError(f"perturbations must be {self.members} for each of {rows} rewards")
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
