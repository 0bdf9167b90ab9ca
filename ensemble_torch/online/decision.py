"""What `act` returns and `update` takes back."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ensemble_torch import _checks
from ensemble_torch._arrays import Array

_VERSION = 1
_AXES = {"member": 0, "candidates": 2, "mask": 1, "offsets": 1}
"""The optional fields that all the places of a top-k list share, and their axes outside a batch."""
Columns = dict[str, list[str]]


@dataclass(frozen=True, eq=False)
class Decision:
    """Records a choice, with all that is needed to learn from its reward at any later time.

    `action` and `probability` are an int and a float for one choice. They are CPU tensors when
    there is a batch axis (first) or a top-k axis (last); `decision[i]` indexes the first axis.
    In a top-k decision, `probability` is the chance of that action in that place. With
    `member="each"`, it is that chance given the actions in the earlier places.
    """

    action: Any
    probability: Any
    x: Array
    """(*action's shape, features): the context, or the chosen candidate followed by any context."""
    member: Any = None
    """The member whose turn it was, or a tensor of them for rows or places. None if not drawn."""
    arm: Any = None
    """Where the arms have names: the action's, or lists of them in the shape of `action`."""
    candidates: Array | None = None
    """(actions, features), after any batch axis. This and the next two are kept on request."""
    mask: Array | None = None
    offsets: Array | None = None
    top_k: int | None = None
    """The length of the list that this decision is, or that it was taken from."""
    columns: Columns | None = None
    """The labels of "x" and of any "context", so that another agent can find its own order."""

    def __getitem__(self, index: Any) -> "Decision":
        if self.x.ndim == 1:
            raise TypeError("a single decision cannot be indexed")
        index = index.numpy() if isinstance(index, torch.Tensor) else index
        row = index[0] if isinstance(index, tuple) else index
        others: dict[str, Any] = {"top_k": self.top_k, "columns": self.columns}
        for name, axes in _AXES.items():
            if (value := getattr(self, name)) is not None:
                others[name] = np.asarray(value)[row] if np.ndim(value) > axes else value
        if np.ndim(self.member) == 2:  # Each place of each row has its own.
            others["member"] = self.member.numpy()[index]
        if self.arm is not None:
            others["arm"] = self.arm[index] if type(index) is int else _pick(self.arm, index)
        action, probability = self.action.numpy()[index], self.probability.numpy()[index]
        return from_arrays(action, probability, self.x[index].copy(), **others)

    def __eq__(self, other: object) -> bool:
        """Compares the actions, the probabilities and the features, and nothing else."""
        return isinstance(other, Decision) and all(
            np.array_equal(getattr(self, name), getattr(other, name))
            for name in ("action", "probability", "x")
        )

    def to_json(self, reward: Any = None) -> str:
        """Writes the decision as one line. With a `reward`, `evaluate` can read it in a log."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        if reward is not None:
            fields["reward"] = rewards_in_shape(reward, self.x.shape[:-1])
        return json.dumps({"format_version": _VERSION, **fields}, default=lambda a: a.tolist())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Decision":
        """Reads a line that `to_json` wrote, and raises ValueError for anything else."""
        try:
            return cls.from_fields(json.loads(text))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"not a decision that can be read: {cause}") from error

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Decision":
        """Builds a decision from parsed JSON, after checking that its fields agree."""
        if _checks.whole("format_version", fields["format_version"]) > _VERSION:
            raise ValueError("its format is newer than this release; upgrade ensemble_torch")
        action, probability, x = (
            _checks.array(name, fields[name]) for name in ("action", "probability", "x")
        )
        x = x.reshape(0, 0) if action.shape == (0,) else x  # JSON has no shape for an empty batch.
        others: dict[str, Any] = {
            name: _checks.array(name, fields[name])
            for name in _AXES
            if fields.get(name) is not None
        }
        agree = x.ndim and action.shape == probability.shape == x.shape[:-1]
        for name, value in others.items():
            batch = value.shape[: value.ndim - _AXES[name]]
            allowed = (), action.shape[:1], action.shape if name == "member" else ()
            agree = agree and value.ndim >= _AXES[name] and batch in allowed
        if fields.get("arm") is not None:
            others["arm"] = fields["arm"]
            agree = agree and np.array(fields["arm"], dtype=object).shape == action.shape
        if not agree:
            raise ValueError("the shapes of its fields disagree")
        if (action % 1).any():
            raise ValueError("its action is not a whole number")
        if fields.get("top_k") is not None:
            others["top_k"] = _checks.whole("top_k", fields["top_k"])
        if fields.get("columns") is not None and action.size:
            others["columns"] = _checked_columns(fields["columns"], x.shape[-1])
        for name, kind in (("member", np.int64), ("mask", bool)):
            if name in others:
                others[name] = others[name].astype(kind)
        return from_arrays(action.astype(np.int64), probability, x, **others)

    def in_order_of(self, columns: Columns) -> "Decision":
        """Returns the decision with its features in the order of these labels, if it has any."""
        if not self.columns or (wanted := self.columns | columns) == self.columns:
            return self
        order = np.arange(self.x.shape[-1])
        for part, own in self.columns.items():
            if sorted(own) != sorted(wanted[part]):
                raise ValueError(f"the decision's columns are {own}, and not {wanted[part]}")
            start = 0 if part == "x" else len(order) - len(own)
            places = {label: place for place, label in enumerate(own, start)}
            order[start : start + len(own)] = [places[label] for label in wanted[part]]
        kept = self.candidates
        kept = None if kept is None else kept[..., order[: kept.shape[-1]]]
        return replace(self, x=self.x[..., order], candidates=kept, columns=wanted)


def rewards_in_shape(value: Any, shape: tuple[int, ...], name: str = "reward") -> Array:
    """Checks that there is a reward for each action of this shape. They may come as a column."""
    rewards = _checks.array(name, value)
    if rewards.shape not in (shape, (*shape, 1)) and (rewards.size or 0 not in shape):
        raise ValueError(f"{name} must have the action's shape, {shape}, not {rewards.shape}")
    return rewards.reshape(shape)


def _checked_columns(columns: Any, features: int) -> Columns:
    if not (
        isinstance(columns, dict)
        and columns.keys() <= {"x", "context"}
        and all(isinstance(part, list) for part in columns.values())
        and all(isinstance(label, str) for part in columns.values() for label in part)
        and sum(map(len, columns.values())) <= features
    ):
        raise ValueError("its columns are not the labels of its features")
    return columns


def _pick(names: list[Any], index: Any) -> Any:
    return np.asarray(np.array(names, dtype=object)[index], dtype=object).tolist()


def from_arrays(action: Any, probability: Any, x: Array, **others: Any) -> Decision:
    """Builds a decision, with Python's numbers for a single one and tensors for several."""
    if (member := others.get("member")) is not None:
        others["member"] = torch.from_numpy(np.array(member)) if np.ndim(member) else int(member)
    if x.ndim == 1:
        return Decision(int(action), float(probability), x, **others)
    return Decision(torch.from_numpy(action), torch.from_numpy(probability), x, **others)
