"""What an agent is shown, and how its scores are made comparable."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ensemble_torch._arrays import Array
from ensemble_torch.online.decision import Decision, from_arrays

ROUNDING = 1e-4
"""Scores that differ by less than this share may differ by rounding alone."""


class Observation(NamedTuple):
    """Holds a batch of decisions to make. It has a context, candidates or both."""

    batched: bool
    """Whether the caller gave the batch axis."""
    context: Array | None
    """(batch, features)"""
    candidates: Array | None = None
    """(batch, actions, features), where each action has features of its own.

    A large pool is the caller's own array, in whatever type that has.
    """
    mask: Array | None = None
    """(batch, actions): true for the allowed actions. None allows them all."""
    offsets: Array | None = None
    """(batch, actions): known amounts that are added to the actions' values."""
    members: Array | None = None
    """(batch,): who must choose."""
    in_turns: bool = False
    """Whether each place of a list goes to a member of its own."""

    @property
    def rows(self) -> int:
        """The number of decisions."""
        return len(self.context if self.candidates is None else self.candidates)  # type: ignore[arg-type]

    @property
    def x(self) -> Array:
        """The input as an `Agent` takes it: the context, or each candidate and then any context."""
        return self.context if self.candidates is None else self._with_context(self.candidates)  # type: ignore[return-value]

    def played(self, action: Array) -> Array:
        """Returns the (batch, k, features) rows that are learned from, for (batch, k) actions."""
        if self.candidates is None:
            return self.x[:, None].repeat(action.shape[1], 1)
        return self._with_context(self.candidates[np.arange(self.rows)[:, None], action])

    def decision(
        self, ranking: Array, chances: Array, top_k: int | None, kept: dict[str, Any], **others: Any
    ) -> Decision:
        """Builds a decision without the axes that the caller did not ask for.

        Args:
            ranking, chances: the (batch, k) actions and their probabilities.
            top_k: the length of the list, or None for one action.
            kept: optional fields that begin with the batch axis. Those that are None are left out.
            others: further fields, as they are.
        """
        rows = slice(None) if self.batched else 0
        index = rows, 0 if top_k is None else slice(None)
        others |= {name: part[rows].copy() for name, part in kept.items() if part is not None}
        played = self.played(ranking)[index]
        return from_arrays(ranking[index], chances[index], played, top_k=top_k, **others)

    def row(self, action: int) -> Array:
        """Does `played` for one action in a batch of one."""
        if self.candidates is not None and self.context is not None:
            return np.concatenate([self.candidates[0, action], self.context[0]])
        return (self.x[0] if self.candidates is None else self.candidates[0, action]).astype(float)

    def chunks(self, rows: int) -> Iterator["Observation"]:
        """Splits the batch into parts with at most this many rows."""
        if 0 < self.rows <= rows:
            yield self
            return
        for start in range(0, self.rows, rows):
            parts = (None if part is None else part[start : start + rows] for part in self[1:-1])
            yield Observation(self.batched, *parts, self.in_turns)  # type: ignore[arg-type, call-arg]

    def slices(self, actions: int) -> Iterator["Observation"]:
        """Splits the candidates into parts with at most this many, which serve only for scoring."""
        if self.candidates is None or self.candidates.shape[1] <= actions:
            yield self
            return
        for start in range(0, self.candidates.shape[1], actions):
            part = np.s_[:, start : start + actions]
            offsets = None if self.offsets is None else self.offsets[part]
            yield Observation(self.batched, self.context, self.candidates[part], None, offsets)

    def masked(self, samples: Array) -> Array:
        """Sets (batch, samples, actions) scores to −∞ for the actions that are not allowed."""
        return samples if self.mask is None else np.where(self.mask[:, None], samples, -np.inf)

    def comparable(self, samples: Array) -> Array:
        """Masks the scores, and makes those of equal candidates equal where rounding parts them.

        A matrix product may round a row differently according to where it stands.
        """
        if self.candidates is None:
            return self.masked(samples)
        keys = np.concatenate([_keys(part) for part in self.slices(2**12)], 1)
        ordered = np.sort(keys if self.mask is None else np.where(self.mask, keys, np.nan))
        samples = samples.copy()
        for row in np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).any(1)):
            _, first, twin = np.unique(keys[row], True, True)
            own, twins = samples[row], samples[row][:, first[twin]]
            np.copyto(own, twins, where=np.abs(own - twins) <= ROUNDING * np.abs(own).max())
        return self.masked(samples)

    def _with_context(self, rows: Array) -> Array:
        if self.context is None:
            return rows.astype(np.float64, copy=False)
        return np.concatenate([rows, self.context[:, None].repeat(rows.shape[1], 1)], 2)


def _keys(seen: Observation) -> Array:
    """Returns (batch, actions) sums that are equal for equal candidates, and seldom for others."""
    assert seen.candidates is not None
    keys = (seen.candidates * np.sin(np.arange(1, seen.candidates.shape[2] + 1))).sum(2)
    return keys if seen.offsets is None else keys + seen.offsets


def finite_scores(samples: Array, allow_infinite: bool) -> Array:
    """Checks an agent's scores, and makes them finite so that −∞ can stand for a masked action."""
    if samples.dtype.kind == "f" and math.isfinite(np.vdot(samples, samples)):
        return samples
    if np.isnan(samples).any() or (not allow_infinite and np.isinf(samples).any()):
        raise ValueError("training has diverged: the scores are not finite")
    return samples.astype(np.float64).clip(-1e300, 1e300)
