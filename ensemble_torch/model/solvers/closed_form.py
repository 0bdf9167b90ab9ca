"""The exact solver for linear heads."""

from typing import Any, cast

import torch
from torch import Tensor

from ensemble_torch._arrays import append_one
from ensemble_torch.data import Rows, join, of_arms
from ensemble_torch.heads.linear import with_products
from ensemble_torch.model.scaler import FollowingScaler
from ensemble_torch.model.solvers.base import CAPACITY
from ensemble_torch.model.solvers.exact import ExactSolver
from ensemble_torch.model.solvers.expansion import Expansion
from ensemble_torch.model.solvers.layers import as_table
from ensemble_torch.model.tuning import schedule
from ensemble_torch.model.tuning.condensed import Block, ForEachArm, condense, cross_products
from ensemble_torch.model.tuning.scales import Scales, fading, horizon, remembered

_FEWEST_KEPT = 1024


class ClosedForm(ExactSolver):
    """Solves a linear head exactly, by the paper's update in a square-root form.

    With `noise_std` it stores no rows. Without, a refit needs them in its new scales. The latest
    rows are then `kept` as a table, arms and weights, and so are the outliers, which later scales
    may no longer clip. The others are `folded` into each arm's Gram matrix, in the scales
    `folded_in`. `folded_errors` is the same, with each row multiplied by its error.
    """

    _saved = {"kept_rows": "kept", "folded": "folded", "folded_in": "folded_in"}
    _saved |= {"folded_errors": "folded_errors"}
    _just_folded: tuple[Tensor, Tensor] | None = None

    def setup(self) -> None:
        loss = self.loss
        if not loss.head.linear or not loss.likelihood.squared_error:
            raise ValueError(
                'the "closed-form" solver needs a linear head and the Gaussian likelihood; '
                'use "adam" or "newton"'
            )
        super().setup()
        self.own_width = self.layers.own_width
        self.layers.start_at_prior(self.own_width + self.layers.feature_map.needs_constant)
        self.kept: tuple[Tensor, ...] = ()
        self.folded: Tensor | None = None
        self.folded_errors: Any = None
        self.folded_in: tuple[Tensor, ...] = ()
        traits = loss.head.traits
        self.context = 0 if traits.layouts else traits.context  # Or a backbone takes it.
        self.is_affine = bool(self.refits_per_doubling()) and self._embeds_affinely()

    def learn(self, rows: Rows, passes: int = 1) -> None:
        self.add(rows)
        self.train()

    def can_rescale(self) -> bool:
        return self.is_affine or self.folded is None

    def shortest_refit_gap(self) -> int:
        return max(super().shortest_refit_gap(), schedule.shortest_gap(self.own_width))

    def condensed(self, expansion: Expansion, mean: Tensor | None = None) -> list[Block]:
        return condense([self._embedded(*self.kept)], self.loss.head.outputs, self.folded)

    def condensed_errors(self, times_errors: ForEachArm) -> list[Block]:
        outputs = self.loss.head.outputs
        if old := self._just_folded:  # Only now are their errors known.
            products = cross_products(*old, outputs, each=times_errors)
            self.folded_errors, self._just_folded = self.folded_errors + products, None
        return condense([self._embedded(*self.kept)], outputs, self.folded_errors, times_errors)

    def grow(self) -> None:
        self.layers.take_arms(kept := self.loss.kept)
        self.kept = of_arms(self.kept, kept)
        if self.folded is not None:
            both = torch.stack([self.folded, self.folded_errors])[:, :, kept]
            added = self.loss.head.outputs - both.shape[2]
            self.folded, self.folded_errors = torch.constant_pad_nd(both, (0, 0, 0, 0, 0, added))

    def bytes_per_run(self, steps: int) -> int:
        rows = min(steps, self._most_kept() + steps // 8) if self.refits_per_doubling() else 0
        return super().bytes_per_run(steps) + 48 * rows * (self.own_width + self.loss.members)

    def refit(self, new: Rows) -> None:
        """Keeps the `new` rows, folds any surplus, and brings `folded` to the new scales."""
        assert new.raw is not None
        loss = self.loss
        scales, fade = cast(FollowingScaler, loss.scaler).scales, loss.retention ** new.arm.shape[1]
        given = torch.ones_like(new.reward) if new.weight is None else new.weight
        weight = given * fading(new.arm.shape[1], loss.retention, loss.device)
        older = [(*self.kept[:2], fade * self.kept[2])] if self.kept else []
        table, arm, weight = join([*older, (new.raw, new.arm, weight)])
        weight = weight * remembered(weight, given, loss.retention, loss.constants)
        kept, folded, errors = (table, arm, weight), self.folded, self.folded_errors
        if folded is not None:
            before = Scales(*self.folded_in)
            folded, errors = (fade * self._rescaled(p, before, scales) for p in (folded, errors))
            errors *= (scales.gain / before.gain)[..., -1:, None].square()
        if (surplus := arm.shape[1] - self._most_kept()) > 0:
            oldest, kept = _split(kept, surplus, scales)
            self._just_folded = old = self._embedded(*oldest)
            products = cross_products(*old, loss.head.outputs)
            folded, errors = (
                (products, 0 * products) if folded is None else (products + folded, errors)
            )
        self.kept, self.folded, self.folded_errors = kept, folded, errors
        self.folded_in = tuple(scales)

    def _most_kept(self) -> int:
        """Returns how many rows are kept whole before the oldest are folded.

        With forgetting, it is all that are remembered, so that each can be dropped in its turn.
        """
        memory = horizon(self.loss.retention, self.loss.constants.negligible)
        if memory <= CAPACITY:
            return int(memory)
        # Fewer rows than weights take less room than their products, and less work.
        weights = self.loss.head.outputs * self.own_width
        return min(max(_FEWEST_KEPT, weights), CAPACITY) if self.is_affine else CAPACITY

    def _embedded(self, table: Tensor, arm: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.loss.scaler.stored_rows(table, arm, table[..., :0])
        return as_table(self.layers.design(rows._replace(weight=weight))), arm

    def _rescaled(self, products: Tensor, old: Scales, new: Scales) -> Tensor:
        """Converts Gram matrices of [Φ | y] from the `old` scales to the `new`.

        Each scaled value z becomes gain · z + shift, which is linear in [Φ | y].
        """
        gain = torch.where(old.gain > 0, new.gain / old.gain, 0).unsqueeze(1)
        shift = ((old.centre - new.centre) * new.gain).unsqueeze(1)

        def moved(rows: Tensor) -> Tensor:
            phi, target = rows[..., :-1], gain[..., -1:] * rows[..., -1:]
            target = target + shift[..., -1:] * phi[..., -1:]
            if self.is_affine:  # Otherwise the inputs' scales no longer change.
                phi = _moved_features(phi, gain[..., :-1], shift[..., :-1], self.context)
            return torch.cat([phi, target], 3)

        return moved(moved(products).mT)

    def _embeds_affinely(self) -> bool:
        """Returns whether the features are the inputs, any products with the context, and 1."""
        loss, context = self.loss, self.context
        row = loss.head.encode(loss.head.example_row(loss.runs, loss.device))
        x = torch.ones_like(row, dtype=loss.dtype).cumsum(2).sin()
        found = self.layers.feature_map({}, loss.head.embed(x))
        plain = with_products(x, context) if context else x
        same_width = found.shape[2] == plain.shape[2] + 1
        return same_width and (x.is_meta or torch.equal(found, append_one(plain)))


def _split(kept: tuple[Tensor, ...], count: int, scales: Scales) -> tuple[Any, Any]:
    """Returns the `count` oldest rows that the scales clip least, and the other rows."""
    table, _, weight = kept
    clipped = (table < scales.low) | (table > scales.high)
    order = ((clipped.any(2).long() + clipped[..., -1]) * (weight > 0)).argsort(dim=1, stable=True)
    parts = [table.take_along_dim(order[..., None], 1), *(p.gather(1, order) for p in kept[1:])]
    return [part[:, :count] for part in parts], tuple(part[:, count:].clone() for part in parts)


def _moved_features(phi: Tensor, gain: Tensor, shift: Tensor, context: int) -> Tensor:
    """Computes the features of gain · z + shift from the features `phi` of z.

    The map is linear, so `phi` may also be a weighted sum of rows, as in a Gram matrix.
    """
    inputs, one = gain * phi[..., : gain.shape[3]], phi[..., -1:]
    moved = inputs + shift * one
    if not context:
        return torch.cat([moved, one], 3)

    def pairs(candidate: Tensor, of_context: Tensor) -> Tensor:
        return (candidate[..., :-context, None] * of_context[..., None, -context:]).flatten(3)

    products = pairs(gain, gain) * phi[..., gain.shape[3] : -1]
    return torch.cat([moved, products + pairs(inputs, shift) + pairs(shift, moved), one], 3)
