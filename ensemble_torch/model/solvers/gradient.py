"""The solvers that take minibatch gradient steps over the stored rows."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.data import Rows
from ensemble_torch.heads.base import Weights
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.solvers.iterative import ReplaySolver
from ensemble_torch.model.solvers.optimizers import Optimizers
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.schedule import LARGE_BATCH

_RATE = 0.01
_PRETRAINED_SHARE = 0.02  # The share of a default rate that pretrained weights get.
_PLATEAU = 300  # Steps before the rate has fallen by √2.
_CONVERGING = 2000  # The fewest steps that `converge` takes.
_MERGED, _WIDER = 4, 2  # The rounds that a large batch merges, and the factor on their minibatches.
_WIDE = 4  # The features for each row beyond which SGD's default rate would be unstable.
_STRAYED = 10.0  # A mean squared distance from the anchors, in units of the prior's variance.
# (factor, value, target, 0) gives 2 · factor · (value − target), in one pass over the memory.
_squared_error_slope = torch.ops.aten.mse_loss_backward.grad_input


class GradientSolver(ReplaySolver):
    """Trains the members by minibatch steps over the stored rows. A subclass needs only `step`.

    If the agent has an `optimizer`, that takes the place of `step` and of the rate.

    Args:
        learning_rate: the first rate. By default it is 0.01, and pretrained weights get a fiftieth
            of it.
        batch_size: the number of rows in a minibatch. By default it is 128, or 32 in a model that
            keeps the user's units.
        steps: the number of steps in a round of training.
        interval: the number of new rows between rounds.
        decay: whether the rate falls as the inverse square root of the steps taken.
        autograd: whether to use autograd even if the head has a hand-written backward pass.
        **settings: those of `ReplaySolver`, such as `capacity`.
    """

    dtype = torch.float32
    weighs_rows = True
    _negligible_weight = Constants.negligible
    _normalises_steps = False
    _saved = {"steps_taken": "taken", "optimizers": "optimizers"}
    optimizers: Optimizers | None = None
    finds_features = False
    """Whether it trains the networks under an exact last layer, which sets its own rate."""
    transient = ("gradient", "gradients", "precisions")

    def __init__(
        self,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        steps: int = 1,
        interval: int = 1,
        decay: bool = True,
        autograd: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        rate = _RATE if learning_rate is None else learning_rate
        self.learning_rate, self._has_rate = _checks.positive("learning_rate", rate), learning_rate
        self.batch_size = 0 if batch_size is None else _checks.whole("batch_size", batch_size)
        self.steps = _checks.whole("steps", steps)
        self.interval = _checks.whole("interval", interval)
        self.decay = _checks.flag("decay", decay)
        self.autograd = _checks.flag("autograd", autograd)
        self.taken = 0

    @abstractmethod
    def step(self, rate: float) -> None:
        """Takes one step, by changing the weights `self.flat` in place.

        `self.gradient` is laid out like them. It holds the minibatch's estimate of the gradient of
        the loss, divided by the number of rows seen.

        Args:
            rate: the learning rate for this step.
        """

    def setup(self) -> None:
        self.batch_size = self.batch_size or self.loss.constants.batch_size
        super().setup()

    def restored(self) -> None:
        super().restored()
        self.gradient = torch.zeros_like(self.flat)
        self.gradients = self.unpack(self.gradient)
        self.precisions = {} if self.autograd else _prior_precisions(self.loss)
        if self.optimizers:
            trained = (name for name in self.shapes if name not in self.loss.head.traits.untrained)
            self.optimizers.attach({name: self.weights[name] for name in trained})

    def use_optimizer(self, spec: _kinds.Spec) -> None:
        if _kinds.acts_as(self) not in (Adam, SGD):  # Another's own step would silently be lost.
            super().use_optimizer(spec)
        self.optimizers = Optimizers(spec)

    def grow(self) -> None:
        if self.optimizers:
            self.optimizers.forget()
        super().grow()

    def train(self) -> None:
        self._train_rounds(not self.replay.count % self.interval, may_merge=False)

    def converge(self) -> None:
        """Trains for ten passes, and at least 2,000 steps, at a rate that falls to zero."""
        size = max(self.batch_size, 256)
        steps, taken = max(_CONVERGING, 10 * self.replay.stored // size), self.taken
        for step in range(steps):
            self._descend(self.replay.sample(size), self.learning_rate * (1 - step / steps))
        self.taken = max(taken, self.replay.count)

    def learn(self, rows: Rows, passes: int = 1) -> None:
        before = self.replay.count
        self.add(rows)
        rounds = passes * (self.replay.count // self.interval - before // self.interval)
        is_large = passes * rows.x.shape[1] >= LARGE_BATCH
        self._train_rounds(rounds, may_merge=is_large and not self.optimizers)

    def _train_rounds(self, rounds: int, may_merge: bool) -> None:
        for _ in range(rounds):
            for step in range(self.steps):
                # Forcing the newest row into every batch would bias the minimum towards it.
                newest = step == 0 and self.batch_size > 1
                self._descend(self.replay.sample(self.batch_size, newest), self._rate())

    def has_strayed(self) -> Tensor:
        """Returns for each run whether the weights are implausibly far from their anchors.

        The anchor term must exceed both ten times the number of weights and the number of rows.
        """
        weights = sum(prior.mean.numel() for prior in self.loss.priors.values())
        distance = self.loss.anchor(self.weights).mean(1)
        # Networks that only find features go far by design, so only a user's steps are judged.
        is_judged = bool(self._has_rate or self.optimizers or not self.finds_features)
        rows = self.replay.seen * self.replay.mean_weight()
        return (distance > max(_STRAYED * weights, rows)) & is_judged

    def _rate(self) -> float:
        if not self.decay:
            return self.learning_rate
        # With forgetting the minimum keeps moving, so the rate must not fall for ever.
        memory = math.inf if self.loss.retention == 1 else self.steps / (1 - self.loss.retention)
        return self.learning_rate / math.sqrt(1 + min(self.taken, memory) / _PLATEAU)

    def _descend(self, rows: Rows, rate: float) -> None:
        """Takes one step on this minibatch."""
        self.taken += 1
        if self.optimizers:
            return self.optimizers.step(lambda: self._evaluate(rows))
        loss, seen = self.loss, self.replay.seen
        if self.precisions and (backprop := loss.head.backprop()):
            for name, precision in self.precisions.items():
                factor = self.flat.new_full((), precision / seen)
                pair = self.weights[name], loss.anchors[name]
                _squared_error_slope(factor, *pair, 0, grad_input=self.gradients[name])
            backprop(self.weights, self.gradients, rows.x, rows.arm, partial(loss.slope, rows=rows))
        else:
            with loss.head.training_mode():
                self.gradient.copy_(self.pack(loss.gradient(self.weights, rows, seen)))
        if not self._normalises_steps:
            self._scale_for_noise([*self.gradients.values()])
        names = () if self._has_rate else loss.head.traits.pretrained
        before = {name: self.weights[name].clone() for name in names}
        self.step(rate)
        for name, weight in before.items():
            self.weights[name].lerp_(weight, 1 - _PRETRAINED_SHARE)

    def _evaluate(self, rows: Rows) -> tuple[Tensor, Weights]:
        with self.loss.head.training_mode():
            values, gradients = self.loss.value_and_gradient(self.weights, rows, self.replay.seen)
        self._scale_for_noise([values, *gradients.values()])
        return values, gradients

    def _scale_for_noise(self, figures: list[Tensor]) -> None:
        """Shrinks gradients as a measured σ falls or rows grow heavier, to keep a rate stable."""
        shrink: Any = 1 / max(1.0, self.replay.mean_weight())
        if isinstance(std := self.loss.likelihood.std, Tensor):
            # The default rate suits the squared error of standardised rewards.
            constants, is_given = self.loss.constants, self._has_rate or self.optimizers
            stable = constants.first_noise if is_given else 1 / constants.deviations
            shrink = shrink * (std.amin(1) / stable).square().clamp(max=1)
        elif shrink == 1:
            return
        for figure in figures:
            figure.movedim(0, -1).mul_(shrink)


def _prior_precisions(loss: Loss) -> dict[str, float]:
    """Returns each weight's prior precision 1 / std², for a hand-written backward pass.

    The result is empty if the members share weights, or if any precision is not one number.
    """
    priors = loss.head.priors()
    is_simple = all(np.ndim(p.std) == 0 and p.correlation_root is None for p in priors.values())
    if loss.head.shared or not is_simple:
        return {}
    return {name: float(prior.std) ** -2 for name, prior in priors.items()}


class Adam(GradientSolver):
    """Trains the members by Adam (Kingma and Ba, 2015). It takes `GradientSolver`'s arguments.

    One fused call steps all the runs, members and layers.
    """

    _saved = {"first_moment": "momentum", "second_moment": "second_moment", "moment_steps": "clock"}
    _normalises_steps = True

    def setup(self) -> None:
        super().setup()
        self.momentum, self.second_moment = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self.clock = torch.zeros((), dtype=torch.float32, device=self.flat.device)

    def _train_rounds(self, rounds: int, may_merge: bool) -> None:
        """Runs these rounds of training, and for a large batch merges every four into one.

        A merged round has larger minibatches and a higher rate. Rounds that are left over stay as
        they are, so a solver that was set to train rarely loses none while it has fewer than four.
        """
        merged, plain = divmod(rounds, _MERGED) if may_merge else (0, rounds)
        for _ in range(merged * self.steps):
            rows = self.replay.sample(_WIDER * self.batch_size)
            self._descend(rows, math.sqrt(_WIDER) * self._rate())
            self.taken += _MERGED - 1
        super()._train_rounds(plain, may_merge)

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
            beta1=0.9,
            beta2=0.99,  # With the usual 0.999, large early gradients slow the steps for too long.
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def grow(self) -> None:
        zeros = {name: torch.zeros_like(anchor) for name, anchor in self.loss.anchors.items()}
        self.momentum = self.widen(self.momentum, zeros)
        self.second_moment = self.widen(self.second_moment, zeros)
        super().grow()


class SGD(GradientSolver):
    """Trains the members by plain gradient steps. It takes `GradientSolver`'s arguments.

    The gradient is that of the loss divided by the number of rows seen.
    """

    def step(self, rate: float) -> None:
        if not self._has_rate:  # The curvature grows as a batch's features over its distinct rows.
            rows = min(self.replay.seen, self.batch_size)
            rate /= max(1.0, self.loss.head.features / rows / _WIDE)
        self.flat.sub_(self.gradient, alpha=rate)
