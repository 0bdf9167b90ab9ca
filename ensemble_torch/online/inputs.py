"""Checks what users hand to an agent, before anything is changed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch._arrays import Array, as_array
from ensemble_torch.agents import Agent, ModelAgent
from ensemble_torch.heads.layout import Layout
from ensemble_torch.online import labels
from ensemble_torch.online.arms import Arms
from ensemble_torch.online.decision import Columns, Decision, rewards_in_shape
from ensemble_torch.online.observation import Observation
from ensemble_torch.storage.state import Stateful

_LARGE = 2**17  # Numbers in a pool of candidates.
_HEAVIEST = 1e12


class Log(NamedTuple):
    """Holds checked rows to learn from. Each part begins with an axis of rows."""

    played: Array
    """(rows, features): the contexts, or the chosen candidates."""
    actions: Array
    rewards: Array
    weights: Array | None = None
    perturbations: Array | None = None

    def only(self, rows: Array | slice) -> "Log":
        """Selects rows by a mask, by their indices or by a slice."""
        return Log(*(part if part is None else part[rows] for part in self))  # type: ignore[arg-type]


class Inputs(Stateful):
    """Turns tensors, arrays, lists and table rows into float64 arrays that suit one agent.

    `shape` is that of one row of x. No number may be beyond ±`limit`, and no reward outside
    `bounds`. `columns` has the labels that x and the context first came with. If `rounds`, x
    reaches a module in float32, as it is.
    """

    _saved = {"columns": "columns", "arms": "arms"}

    def __init__(self, agent: Agent, names: Sequence[Any] | None) -> None:
        task, self.context = agent.task, agent.task.context
        self.arms = None if task.arms is None else Arms(task.arms, names)
        self.shape: tuple[int, ...] = (task.features - task.context,)
        self.layouts: dict[str, Layout] = {}
        self.limit, self.rounds = 1e30, False
        if isinstance(agent, ModelAgent):
            model, head, traits = agent.model, agent.model.head, agent.model.head.traits
            self.layouts = dict(zip(("x", "context"), traits.layouts, strict=False))
            self.shape = self.shape if task.context and not self.layouts else head.input_shape
            is_single = model.dtype is torch.float32
            is_scaled = head.standardize and not model.user_units
            is_rounded = not traits.is_users_network or (is_single and not is_scaled)
            self.rounds = bool(self.layouts and traits.layouts[0].is_real.all() and is_rounded)
            # Unless the agent rescales them, the squares of inputs and rewards must stay finite.
            self.limit = 1e15 if model.user_units and is_single else self.limit
        self.features, (lowest, highest) = math.prod(self.shape), agent.reward_bounds()
        self.lowest, self.highest = max(lowest, -self.limit), min(highest, self.limit)
        self.columns: Columns = {}
        self.new_columns: Columns = {}

    def observation(self, x: Any, context: Any, encoding: Any) -> Observation:
        """Checks x and any context, and gives them a batch axis."""
        self.new_columns = {}
        if x is None and self.features:
            raise ValueError(f"this agent needs x, with {self.features} features")
        x = self._in_order("x", np.empty(0) if x is None else x, encoding)
        if self.arms:
            x = self._rows(x, axes=0)
            seen = Observation(x.ndim > 1, x if x.ndim > 1 else x[None])
        else:
            x, present = self._padded(x) if _is_ragged(x) else (self._rows(x, axes=1), None)
            seen = Observation(x.ndim > 2, None, x if x.ndim > 2 else x[None], present)
        return self._with_context(seen, context)

    def keep_columns(self) -> None:
        """Holds all later input to the labels of this one, which was found good."""
        if self.new_columns:
            self.columns = self.columns | self.new_columns  # Decisions hold the old dict.

    def restrict(
        self, seen: Observation, x: Any, mask: Any, offsets: Any, members: Array | None, least: int
    ) -> Observation:
        """Adds all that bears on the choice, for the arms that the model holds.

        Each row must allow at least `least` actions.
        """
        arms = self.arms
        held = arms.held if arms and arms.freed else slice(None)
        if offsets is not None:
            offsets = self._by_action("offsets", offsets, x, seen)
            offsets = self._for_each_action("offsets", offsets, seen, "number")
            seen = seen._replace(offsets=offsets[:, held])
        if seen.rows and (mask is not None or (arms and arms.retired) or least > 1):
            allowed = arms.is_live if arms else np.ones(self.actions(seen), bool)
            allowed = allowed[None].repeat(seen.rows, 0)
            if seen.mask is not None:
                allowed &= seen.mask
            if mask is not None:
                mask = self._by_action("mask", arms.allowed(mask) if arms else mask, x, seen)
                mask = self._for_each_action("mask", mask, seen, "true or false")
                allowed &= as_mask(mask)[:, held]
            require_allowed(allowed.sum(1).min(), least)
            seen = seen._replace(mask=allowed)
        if members is not None:
            if members.shape not in ((), (seen.rows,)):
                raise ValueError("member must be one index, or one for each row of a batch")
            seen = seen._replace(members=np.broadcast_to(members, seen.rows))
        return seen

    def actions(self, seen: Observation) -> int:
        """Returns the number of actions, retired arms included."""
        return len(self.arms.rewards) if self.arms else seen.candidates.shape[1]  # type: ignore[union-attr]

    def decided(self, decision: Any, reward: Any, weight: Any) -> Log:
        """Checks a decision together with its reward and its weight."""
        if not isinstance(decision, Decision):
            raise ValueError("update takes the Decision that act returned; for other data, observe")
        features, arms, x = self.features + self.context, self.arms, decision.x
        if 0 in x.shape[:-1] and not (none := self.rewards(reward, (0,))).size:
            return Log(none.reshape(0, features), none.astype(int), none)
        if x.shape[-1] != features:
            raise ValueError(f"the decision has {x.shape[-1]} features, not {features}")
        if decision.columns:
            x = (decision := decision.in_order_of(self.columns)).x
        index = decision.arm if decision.top_k and x.ndim == 2 else None
        reward = reward if index is None else labels.aligned("reward", reward, index)
        rewards = self.rewards(reward, x.shape[:-1])
        weights = None if weight is None else self.weights(weight, x.shape[:-1], index)
        actions = _checks.indices("action", decision.action, len(arms.rewards) if arms else 2**53)
        if decision.arm is not None and arms and arms.named(actions) not in (None, decision.arm):
            raise ValueError("the decision was made by an agent whose arms have other names")
        played = _checks.array("x", x, self.limit).reshape(len(rewards), features)
        self.new_columns = decision.columns or {}
        return Log(played, actions.ravel(), rewards, weights)

    def logged(
        self, batch: tuple[Any, ...], encoding: Any, prefer_names: bool
    ) -> tuple[Array, ...]:
        """Checks (x, context, actions, rewards), and returns the first three parts of a `Log`."""
        x, context, action, reward = batch
        if action is None and self.arms:
            raise ValueError("an agent with arms needs the action of each row")
        if action is None:  # Each row of x is the candidate that was played.
            reward, self.new_columns = labels.aligned("reward", reward, labels.index_of(x)), {}
            rows = self._rows(self._in_order("x", x, encoding), axes=0)
            seen = Observation(rows.ndim > 1, None, rows.reshape(-1, 1, self.features))
            seen = self._with_context(seen, context)
            action = np.zeros(seen.rows, int) if seen.batched else 0
        elif not self.arms:
            seen = self.observation(x, context, encoding)
        else:
            action = labels.aligned("action", action, labels.index_of(x))
            reward = labels.aligned("reward", reward, labels.index_of(x))
            actions = self.arms.find("action", action, prefer_names)
            if not self.features and (x is None or hasattr(x, "columns")):
                x = np.empty((*actions.shape[:1], 0))
            seen = self.observation(x, context, encoding)
        if not self.arms:
            actions = _checks.indices("action", action, self.actions(seen))
        shape = (seen.rows,) if seen.batched else ()
        if actions.shape not in (shape, (*shape, 1)):
            raise ValueError(f"action must have shape {shape}, one for each x, not {actions.shape}")
        actions = actions.reshape(-1)
        if seen.mask is not None and not seen.mask[np.arange(seen.rows), actions].all():
            raise ValueError("an action is beyond the number of candidates in its row")
        return seen.played(actions[:, None])[:, 0], actions, self.rewards(reward, shape)

    def rewards(self, value: Any, shape: tuple[int, ...]) -> Array:
        """Checks that there is a reward for each action of this shape, and flattens them."""
        if isinstance(value, float) and not shape and self.lowest <= value <= self.highest:
            return np.array([value])
        rewards = rewards_in_shape(_checks.array("reward", value, self.limit), shape)
        if not ((rewards >= self.lowest) & (rewards <= self.highest)).all():
            bounds = f"between {self.lowest:g} and {self.highest:g}"
            raise ValueError(f"with this agent's likelihood, a reward must be {bounds}")
        return rewards.reshape(-1)

    def weights(self, value: Any, shape: tuple[int, ...], index: Any = None) -> Array | None:
        """Returns a weight for each of the rewards of this shape, flattened. One may serve all."""
        if value is None:
            return None
        weights = _checks.array("weight", labels.aligned("weight", value, index), _HEAVIEST)
        if (weights < 0).any():
            raise ValueError(f"a weight must not be negative, but one is {weights.min():g}")
        if weights.ndim:
            return rewards_in_shape(weights, shape, "weight").ravel()
        return np.full(math.prod(shape), weights)

    def perturbations(self, value: Any, rows: int, members: int) -> Array:
        """Checks the caller's perturbations, and returns them as (rows, members)."""
        given = _checks.array("perturbations", value, self.limit)
        if given.shape[-1:] != (members,) or given.size != rows * members:
            raise ValueError(f"perturbations must be {members} for each of {rows} rewards")
        return given.reshape(rows, -1)

    def _in_order(self, what: str, value: Any, encoding: Any = None) -> Any:
        """Converts labelled input, or a list of such, to numbers in the agent's order."""
        if (layout := self.layouts.get(what)) and encoding is None:
            value = _flattened(layout, what, value)
        if type(value) is np.ndarray:
            return value
        if labels.has_labels_inside(value) or _has_sparse_inside(value):
            return [self._in_order(what, item, encoding) for item in value]
        if (given := labels.labels_of(value)) is None:
            return value.toarray() if hasattr(value, "toarray") else value
        if encoding is not None:
            return encoding.transform(value)
        wanted: Any = range(len(given))
        if not labels.are_positions(given):
            wanted = self.columns.get(what) or self.new_columns.setdefault(what, [*map(str, given)])
        return _without_categories(what, labels.select(what, value, wanted))

    def _rows(self, value: Any, axes: int) -> Array:
        """Checks x, which has this many axes before its features, or one more in a batch."""
        shape, x = self.shape, _as_pool(value, self.limit) if axes else None
        x = _checks.array("x", value, self.limit) if x is None else x
        if len(shape) > 1 and x.shape[-len(shape) :] == shape:
            x = x.reshape(*x.shape[: -len(shape)], self.features)
        if x.shape == (0,) and self.features and not axes:  # An empty list.
            x = x.reshape(0, self.features)
        has_axes = x.ndim - axes in (1, 2)
        if not has_axes or x.shape[-1] != self.features or (axes and not x.shape[-2]):
            form = "actions, " * axes + ", ".join(map(str, shape))
            raise ValueError(f"x must have shape ({form}) or (batch, {form}), not {x.shape}")
        if "x" in self.layouts:
            self.layouts["x"].check("x", x)
        if self.rounds and (x.astype(np.float32) != x).any() and _are_integers(value):
            raise ValueError(
                "x has integers that float32 would round, so that different ids become one; give "
                "the head an example= of integers"
            )
        return x

    def _padded(self, batch: Any) -> tuple[Array, Array]:
        """Pads a ragged batch to (batch, actions, features), and marks the real candidates."""
        rows = [self._rows(candidates, axes=1) for candidates in batch]
        if any(candidates.ndim != 2 for candidates in rows):
            raise ValueError("each row of a ragged batch must be (actions, features)")
        counts = np.array([len(candidates) for candidates in rows])
        present = np.arange(counts.max()) < counts[:, None]
        x = np.zeros((*present.shape, self.features))
        if self.layouts:  # A module may refuse a row of zeros.
            x[:] = rows[0][0]
        x[present] = np.concatenate(rows)
        return x, present

    def _with_context(self, seen: Observation, value: Any) -> Observation:
        """Adds any context. One may serve a batch, and so may one set of candidates."""
        if value is None and not self.context:
            return seen
        if value is None:
            raise ValueError(f"this agent needs context=, of {self.context} numbers")
        if not self.context or seen.candidates is None:
            raise ValueError("context= is for candidates, with a head that was built with context=")
        context = _checks.array("context", self._in_order("context", value), self.limit)
        rows = len(context) if context.ndim == 2 and not seen.batched else seen.rows
        if context.shape not in ((self.context,), (rows, self.context)):
            form = f"({self.context},) or ({rows if seen.batched else 'batch'}, {self.context})"
            raise ValueError(f"context must have shape {form}, not {context.shape}")
        if "context" in self.layouts:
            self.layouts["context"].check("context", context)
        return seen._replace(
            batched=seen.batched or context.ndim == 2,
            context=np.broadcast_to(context, (rows, self.context)),
            candidates=np.broadcast_to(seen.candidates, (rows, *seen.candidates.shape[1:])),
        )

    def _by_action(self, what: str, value: Any, x: Any, seen: Observation) -> Any:
        """Orders labelled values, or a list of such, like the arms or like x's candidates."""
        if labels.has_labels_inside(value):
            each = x if isinstance(x, list | tuple) and len(x) == len(value) else [x] * len(value)
            return [self._by_action(what, *pair, seen) for pair in zip(value, each, strict=True)]
        if (given := labels.labels_of(value)) is None:
            return value
        if (index := None if self.arms else labels.index_of(x)) is not None:
            return labels.aligned(what, value, index)
        names = self.arms.names if self.arms else None
        if names and (_has_all(given, names) or not labels.are_positions(given)):
            return labels.select(what, value, names)
        if isinstance(value, Mapping):
            return labels.select(what, value, range(self.actions(seen)))
        is_by_index = self.arms and labels.are_positions(given)
        return labels.select(what, value, range(len(given))) if is_by_index else value

    def _for_each_action(self, what: str, value: Any, seen: Observation, kind: str) -> Array:
        """Returns (batch, actions) values, from one row for all or from a row for each."""
        shape = seen.rows, self.actions(seen)
        if isinstance(value, list | tuple) and len(set(lengths := _lengths(value))) > 1:
            if seen.mask is None or lengths != seen.mask.sum(1).tolist():
                raise ValueError(f"{what} must be one {kind} for each action in each row")
            value = [[*row, *[0] * (shape[1] - len(row))] for row in value]
        numbers = _checks.array(what, value, self.limit)
        if numbers.shape not in (shape, shape[1:]):
            raise ValueError(f"{what} must be one {kind} for each of the {shape[1]} actions")
        return np.broadcast_to(numbers, shape)


def split_frame(x: Any, *parts: Any) -> tuple[Any, ...]:
    """Takes the columns that any of `parts` name out of a DataFrame, and returns it with them."""
    columns = {str(label): label for label in getattr(x, "columns", [])}
    named = [columns[_checks.choice("column", c, columns)] for c in parts if isinstance(c, str)]
    if not named:
        return x, *parts
    return x.drop(columns=named), *(x[columns[c]] if isinstance(c, str) else c for c in parts)


def _flattened(layout: Layout, what: str, value: Any) -> Any:
    """Flattens a module's inputs, or lists of them, to rows. Anything else stays as it is."""
    if layout.matches(value) or (what == "context" and len(layout.shape) > 1):
        return as_array(layout.rows(what, value))
    is_number = not (layout.is_nested or layout.example.ndim)
    is_uneven = is_number and len(set(_lengths(value))) > 1
    if (layout.is_nested or is_uneven) and isinstance(value, list | tuple):
        return [_flattened(layout, what, item) for item in value]
    if is_number:
        return _checks.array(what, value)[..., None]
    return value


def _without_categories(what: str, table: Any) -> Any:
    """Refuses a categorical column, since shops 10, 20 and 30 are not amounts.

    One with two values passes, because it is the same as its one-hot code.
    """
    for name, kind in table.dtypes.items() if hasattr(table, "columns") else ():
        if len(getattr(kind, "categories", ())) > 2:
            raise ValueError(
                f"column {name!r} of {what} is categorical; give the agent an encoding=, or use "
                "pandas.get_dummies"
            )
    return table


def _as_pool(value: Any, limit: float) -> Array | None:
    """Returns a large array or tensor of good numbers without a copy, and None for all else."""
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    if is_dense and value.dtype != torch.bfloat16:
        value = as_array(value) if value.numel() > _LARGE else None
    if type(value) is not np.ndarray or value.size <= _LARGE or value.dtype.kind not in "biuf":
        return None
    return value if -limit <= float(value.min()) and float(value.max()) <= limit else None


def _are_integers(value: Any) -> bool:
    return np.asarray(value.cpu().detach() if hasattr(value, "cpu") else value).dtype.kind in "iu"


def _has_all(given: list[Any], names: list[Any]) -> bool:
    return set(map(_checks.spelling, names)) <= set(map(_checks.spelling, given))


def _has_sparse_inside(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and hasattr(value[0], "toarray")


def _is_ragged(x: Any) -> bool:
    """Returns whether this is a list of tables of candidates, of different lengths."""
    if not isinstance(x, (list, tuple)) or len(set(_lengths(x))) < 2:
        return False
    return any(hasattr(row, "columns") or any(_lengths(row)) for row in x)


def _lengths(rows: Any) -> list[int]:
    """Returns the length of each item, with 0 for an item that is a number."""
    if not getattr(rows, "ndim", hasattr(rows, "__len__")):
        return []
    return [len(row) if getattr(row, "ndim", hasattr(row, "__len__")) else 0 for row in rows]


def as_mask(given: Array) -> Array:
    """Converts numbers that must each be 0 or 1 to booleans."""
    if ((given != 0) & (given != 1)).any():
        raise ValueError("mask must be one true or false for each action")
    return given == 1


def require_allowed(fewest: int, least: int) -> None:
    """Refuses a batch whose row with the `fewest` allowed actions has fewer than `least`."""
    if fewest == 0:
        raise ValueError("every action is masked or retired")
    if fewest < least:
        raise ValueError(f"top_k is {least}, but only {fewest} actions are allowed")
