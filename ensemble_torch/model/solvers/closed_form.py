"""The exact solver for linear heads."""

import torch
from torch import Tensor

from ensemble_torch._arrays import append_one
from ensemble_torch.data import Rows, join
from ensemble_torch.heads.linear import with_products
from ensemble_torch.model.scaler import FollowingScaler
from ensemble_torch.model.solvers.base import CAPACITY
from ensemble_torch.model.solvers.exact import ExactSolver, as_table
from ensemble_torch.model.tuning.evidence import Block, condense, cross_products
from ensemble_torch.model.tuning.scales import Scales, fading, horizon

_FEWEST_KEPT = 1024


class ClosedForm(ExactSolver):
    """The paper's recursion, in a square-root form.

    With `noise_std` it stores no rows. Without, a refit needs them in its new scales. Some are
    `kept` as a table, arms and weights: the outliers, which may yet be believed, and the latest.
    Of the others only their `folded` products are left, in the scales `folded_in`.
    """

    _saved = {"kept_rows": "kept", "folded": "folded", "folded_in": "folded_in"}

    def setup(self) -> None:
        loss = self.loss
        if not loss.head.linear or not loss.likelihood.squared_error:
            raise ValueError(
                'the "closed-form" solver needs a linear head and the Gaussian likelihood; '
                'use "adam" or "newton"'
            )
        super().setup()
        self.start_at_prior(self.own_width + self.feature_map.needs_constant)
        self.kept: tuple[Tensor, ...] = ()
        self.folded: Tensor | None = None
        self.folded_in: tuple[Tensor, ...] = ()
        self.context = 0 if loss.head._layouts else loss.head._context  # Or a backbone takes it.
        self.is_affine = bool(loss.tuning) and self._embeds_affinely()

    def learn(self, rows: Rows, passes: int = 1) -> None:
        self.add(rows)
        self.train()

    def refit(self, new: Rows | None) -> None:
        loss, scaler = self.loss, self.loss.scaler
        assert new is not None and new.raw is not None and loss.tuning is not None
        assert isinstance(scaler, FollowingScaler)
        fade = loss.retention ** new.arm.shape[1]
        weight = fading(new.arm.shape[1], loss.retention, loss.device).expand(loss.runs, -1)
        older = [(*self.kept[:2], fade * self.kept[2])] if self.kept else []
        table, arm, weight = join([*older, (new.raw, new.arm, weight)])
        self.kept = table, arm, weight * (weight > loss.tuning.negligible)
        if self.folded is not None:
            self.folded = fade * self._rescaled(self.folded, Scales(*self.folded_in), scaler.scales)
        self.folded_in = tuple(scaler.scales)
        if (surplus := arm.shape[1] - self._most_kept()) > 0:
            self._fold(surplus, scaler.scales)

    def can_rescale(self) -> bool:
        return self.is_affine or self.folded is None

    def condensed(self, step: int) -> tuple[list[Block], float]:
        return condense([self._embedded(*self.kept)], self.loss.head.outputs, self.folded), 1.0

    def grow(self) -> None:
        super().grow()
        if self.folded is not None:
            added = self.loss.head.outputs - self.folded.shape[1]
            self.folded = torch.constant_pad_nd(self.folded, (0, 0, 0, 0, 0, added))

    def bytes_per_run(self, steps: int) -> int:
        rows = min(steps, self._most_kept() + steps // 8) if self.loss.tuning else 0
        return super().bytes_per_run(steps) + 48 * rows * (self.own_width + self.loss.members)

    def _most_kept(self) -> int:
        """With forgetting, all that are remembered, so that each can be dropped in its turn."""
        assert self.loss.tuning is not None
        remembered = horizon(self.loss.retention, self.loss.tuning.negligible)
        if remembered <= CAPACITY:
            return int(remembered)
        # Fewer rows than weights take less room than their products, and less work.
        weights = self.loss.head.outputs * self.own_width
        return min(max(_FEWEST_KEPT, weights), CAPACITY) if self.is_affine else CAPACITY

    def _fold(self, count: int, scales: Scales) -> None:
        table, _, weight = self.kept
        clipped = (table < scales.low) | (table > scales.high)
        urgency = (clipped.any(2).long() + clipped[..., -1]) * (weight > 0)
        order = urgency.argsort(dim=1, stable=True)
        parts = [table.take_along_dim(order[..., None], 1)]
        parts += [part.gather(1, order) for part in self.kept[1:]]
        rows = self._embedded(*(part[:, :count] for part in parts))
        products = cross_products(*rows, self.loss.head.outputs)
        self.folded = products if self.folded is None else products + self.folded
        self.kept = tuple(part[:, count:].clone() for part in parts)

    def _embedded(self, table: Tensor, arm: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.loss.scaler.stored_rows(table, arm, table[..., :0])
        return as_table(self.design(rows._replace(weight=weight))), arm

    def _rescaled(self, products: Tensor, old: Scales, new: Scales) -> Tensor:
        """Each scaled value z becomes gain · z + shift, which is linear in [Φ | y]."""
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
        """Whether the features are the inputs, any products with the context, and 1."""
        loss, context = self.loss, self.context
        assert isinstance(loss.scaler, FollowingScaler)
        x = torch.ones_like(loss.scaler.columns.gain, dtype=loss.dtype).cumsum(2).sin()
        found = self.features(loss.head.embed(x))
        plain = with_products(x, context) if context else x
        same_width = found.shape[2] == plain.shape[2] + 1
        return same_width and (x.is_meta or torch.equal(found, append_one(plain)))


def _moved_features(phi: Tensor, gain: Tensor, shift: Tensor, context: int) -> Tensor:
    """The features of gain · z + shift from those of z, or a sum of multiples of such."""
    inputs, one = gain * phi[..., : gain.shape[3]], phi[..., -1:]
    moved = inputs + shift * one
    if not context:
        return torch.cat([moved, one], 3)

    def pairs(candidate: Tensor, of_context: Tensor) -> Tensor:
        return (candidate[..., :-context, None] * of_context[..., None, -context:]).flatten(3)

    products = pairs(gain, gain) * phi[..., gain.shape[3] : -1]
    return torch.cat([moved, products + pairs(inputs, shift) + pairs(shift, moved), one], 3)
