"""Minibatch gradient solvers over replay."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.rows import Rows
from ensemble_torch.solvers.iterative import ReplaySolver
from ensemble_torch._tune import T


class GradientSolver(ReplaySolver):
    """Takes `steps` steps on batches of `batch_size` rows, after every `interval` new rows.

    A new optimiser needs only `step`. With `decay`, the rate falls from `learning_rate` as
    1/√steps. `autograd` turns off the heads' hand-written backward passes.
    """

    dtype = torch.float32
    faintest = 0.01
    transient = ("gradient", "gradients", "anchor", "curvature", "scratch")

    def __init__(
        self,
        learning_rate: float = 0.01,
        batch_size: int = 32,
        steps: int = 1,
        interval: int = 1,
        decay: bool = True,
        autograd: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.learning_rate = _checks.positive("learning_rate", learning_rate)
        self.batch_size = _checks.whole("batch_size", batch_size)
        self.steps = _checks.whole("steps", steps)
        self.interval = _checks.whole("interval", interval)
        self.decay = _checks.flag("decay", decay)
        self.autograd = _checks.flag("autograd", autograd)
        self.taken = 0

    @abstractmethod
    def step(self, rate: float) -> None:
        """Moves `self.flat` in place, given `self.gradient` of the loss per row seen."""

    def restored(self) -> None:
        super().restored()
        self.gradient, self.scratch = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self.gradients = self.unpack(self.gradient)
        self.anchor = self.pack(self.loss.anchors)
        self.curvature = self._anchor_curvature()

    def train(self) -> None:
        if self.replay.count % self.interval:
            return
        for step in range(self.steps):
            # Forcing the newest row into every batch would bias the minimum towards it.
            rows = self.replay.sample(self.batch_size, newest=step == 0 and self.batch_size > 1)
            self._descend(rows, self._rate())

    def converge(self) -> None:
        """Ten passes over the rows, and at least 2,000 steps, with a rate that falls to zero."""
        size = max(self.batch_size, 256)
        steps, taken = max(2_000, 10 * self.replay.stored // size), self.taken
        for step in range(steps):
            self._descend(self.replay.sample(size), self.learning_rate * (1 - step / steps))
        self.taken = max(taken, self.replay.count)

    def _rate(self) -> float:
        if not self.decay:
            return self.learning_rate
        # With forgetting the minimum keeps moving, so the rate must not fall for ever.
        memory = math.inf if self.loss.retention == 1 else self.steps / (1 - self.loss.retention)
        return self.learning_rate / math.sqrt(1 + min(self.taken, memory) / T.get("t0", 100))

    def _descend(self, rows: Rows, rate: float) -> None:
        loss, seen = self.loss, self.replay.seen
        by_hand = None
        if not self.autograd and self.curvature is not None:
            by_hand = loss.head.forward_and_backward(self.weights, rows.x, rows.arm)
        if by_hand is None or self.curvature is None:
            self.gradient.copy_(self.pack(loss.gradient(self.weights, rows, seen)))
        else:
            output, backward = by_hand
            backward(loss.likelihood.slope(output, rows).div_(rows.x.shape[1]), self.gradients)
            torch.sub(self.flat, self.anchor, out=self.scratch)
            self.gradient.addcmul_(self.scratch, self.curvature, value=1 / seen)
        self.taken += 1
        self.step(rate)

    def _anchor_curvature(self) -> Tensor | None:
        """The anchor term's second derivative in each weight; None if it is not that simple."""
        priors, anchors = self.loss.priors, self.loss.anchors
        if self.loss.head.shared or any(p.correlation_root is not None for p in priors.values()):
            return None
        return self.pack({n: 2 * torch.ones_like(anchors[n]) / p.std**2 for n, p in priors.items()})


class Adam(GradientSolver):
    """Adam (Kingma and Ba, 2015), in one fused call for all runs, members and layers."""

    def setup(self) -> None:
        super().setup()
        self.momentum, self.second_moment = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self.clock = torch.zeros((), dtype=torch.float32, device=self.flat.device)

    def step(self, rate: float) -> None:
        # The kernel behind torch.optim.Adam(fused=True), whose wrapper costs more than our step.
        torch._fused_adam_(
            [self.flat],
            [self.gradient],
            [self.momentum],
            [self.second_moment],
            [],
            [self.clock.add_(1)],
            lr=rate,
            beta1=T.get("b1", 0.9),
            beta2=T.get("b2", 0.999),
            weight_decay=0.0,
            eps=T.get("eps", 1e-8),
            amsgrad=False,
            maximize=False,
        )

    def grow(self) -> None:
        zeros = {name: torch.zeros_like(anchor) for name, anchor in self.loss.anchors.items()}
        self.momentum = self.widen(self.momentum, zeros)
        self.second_moment = self.widen(self.second_moment, zeros)
        super().grow()


class SGD(GradientSolver):
    """Plain gradient descent on the loss divided by the number of rows seen."""

    def step(self, rate: float) -> None:
        self.flat.sub_(self.gradient, alpha=rate)
