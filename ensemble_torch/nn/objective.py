"""The loss of anchored members, and the estimates that each call of it updates."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import (
    checks,
    draws,
    evidence,
    host,
    readout,
    terms,
    units,
)
from ensemble_torch.nn.anchors import WIDENING_STEPS, Anchored, AnchorTerm, Trained
from ensemble_torch.nn.buffers import Constant, Setting
from ensemble_torch.nn.building import Members
from ensemble_torch.nn.calls import Inputs
from ensemble_torch.nn.evidence import Estimates, Rates
from ensemble_torch.nn.terms import NLL, Fit
from ensemble_torch.nn.units import Plan

_RECENT_CALLS = 16  # The first loss may join the outputs of this many calls.
_LARGE_OUTPUT = 2**20  # A call with more numbers than this is kept alone.


class Step(NamedTuple):
    """What `Ensemble.listeners` are told about one call of `Ensemble.loss`.

    Its tensors are on the ensemble's device, so reading one waits for that.
    """

    data_loss: Tensor
    anchor_loss: Tensor
    outputs: Any
    noise_std: Tensor | None
    """The noise's deviation, or None if the loss was given an `nll`."""
    prior_std: Tensor
    """The geometric mean of the trained weights' prior deviations."""
    size: int
    """The number of rows in the batch."""
    steps: Tensor
    """The number of calls in training mode so far."""
    loads: int
    """The number of state dicts that the ensemble has loaded, after which `steps` may jump."""


class Objective(Anchored):
    """Computes `Ensemble.loss`, and holds what that finds: the units, the noise and the prior."""

    def __init__(
        self,
        built: Members,
        noise_std: float | None,
        prior_std: float | None,
        scale: float,
        seed: int,
    ) -> None:
        super().__init__(built, prior_std)
        start = next(iter(built.priors.values())).start
        device, dtype = start.device, checks.precision(start)
        self._keys = Constant(draws.member_keys(seed, self.members)).to(device)
        self._noise_std = Setting(noise_std).to(device)
        self._perturbation_scale = Setting(scale).to(device)
        self._evidence = evidence.Evidence(dtype).to(device)
        layers = readout.linear_layers(self.module, built.priors)
        self._units = units.Units(layers, dtype).to(device)
        self._candidates = [] if prior_std else readout.candidates(self.module, built.priors)
        self.listeners: list[Callable[[Step], None]] = []
        """Functions that are called with a `Step` after each call of `loss`."""
        self._replicas: Any = None
        """The process group, if DistributedDataParallel made the latest training call."""
        self._recent: deque[readout.Call] = deque(maxlen=_RECENT_CALLS)
        self._plan, self._loads = Plan(), 0
        self._calls = 0
        """The training calls since the latest load. A captured step adds to `steps` alone."""
        self._skip_plan_if_exact()

    @property
    def perturbation_scale(self) -> float:
        """The factor on the deviation of the perturbations and of the row weights."""
        return self._perturbation_scale.number or 0.0

    @property
    def steps(self) -> int:
        """The number of calls of `loss` in training mode."""
        return int(self._evidence.steps)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the listeners, the process group and the latest calls in a copy.

        A copy must not write into the original's charts, or wait for its replicas.
        """
        state: dict[str, Any] = super().__getstate__() | {"listeners": [], "_replicas": None}
        return state | {"_recent": deque(maxlen=_RECENT_CALLS)}

    def _loss(self, outputs: Any, targets: Any, ids: Any, rows: Any, nll: NLL | None) -> Tensor:
        if not (size := len(ids := row_ids(ids))):
            raise ValueError("ids must name at least one row")
        running, trained = self._evidence.running, self._trained()
        rows, as_array = _row_count(rows, running), host.is_readable(running)
        if nll is None:
            targets = terms.checked_targets(outputs, targets, self.members, size)
        else:
            nlls = terms.nlls(outputs, targets, nll, self.members, size)
        found, rates = Estimates.of(host.values(running, as_array)), None
        if self.training and not self._is_exact():
            if not self._units.plan.is_made:
                self._make_plan(trained, outputs, None if nll else targets, ids)
            rates = evidence.rates(size * self._replica_count(), found.seen, rows)
            self._adapt_prior(trained, found, as_array)
        with np.errstate(all="ignore"):  # A step that overflows is left out of the estimates.
            if nll is None:
                fit = self._squared_errors(outputs, targets, ids, rates, as_array)
            else:
                fit = self._weighted_nlls(outputs, nlls, ids, rows, as_array)
            anchor = self._anchor_term(trained, fit, found.prior_width, rows, as_array)
            total = anchor.added_to(fit.term, self._divisor(fit, anchor, self.training))
            if rates:
                self._learn(found._replace(rows=rows), fit, anchor.distance.moved, rates, size)
        if self.training:
            vars(self)["_calls"] += 1
            with suppress(RuntimeError):  # Inside `torch.func.grad`, a buffer is read-only.
                self._evidence.steps.add_(1)
        if self.listeners and not _modes.is_capturing():
            self._tell_listeners(fit, anchor, outputs, size)
        return total

    def _note_load(self) -> None:
        self._skip_plan_if_exact()
        self._follow_plan()
        self._units.used, self._calls, self._loads = None, 0, self._loads + 1

    def _skip_plan_if_exact(self) -> None:
        if self._is_exact() and not self._units.plan.is_made:
            self._units.follow(Plan(is_made=True), None)

    def _remember_call(self, inputs: Inputs, outputs: Any) -> None:
        """Keeps a call from before the first training step, for `_make_plan`."""
        if self._candidates:
            call = readout.Call.of(inputs, outputs)
            if sum(output.numel() for output in call.outputs) > _LARGE_OUTPUT:
                self._recent.clear()
            self._recent.append(call)

    def _follow_plan(self) -> Plan:
        """Returns the plan in the buffers, after making its readout work in standardised units."""
        if (plan := self._units.plan) != self._plan:
            for name, own in (self._plan.readout, None), (plan.readout, self._units):
                if name is not None:
                    units.standardise(self.module.get_submodule(name), own)
            if plan.readout != self._plan.readout:
                self._ways.clear()  # The module now makes other calls.
            self._plan = plan
        return plan

    def _measured_stds(self) -> Tensor:
        """Returns each target's measured noise, in float64 on the host."""
        return self._units.noise_stds(self._units.table.cpu().double())

    def _is_exact(self) -> bool:
        return bool(self._noise_std.number and self.prior_std)

    def _make_plan(
        self, trained: Trained, outputs: Any, targets: Tensor | None, ids: Tensor
    ) -> None:
        """Looks at the first training step. Under an nll, there are no `targets`."""
        recent, self._recent = self._recent, deque(maxlen=_RECENT_CALLS)
        if trained.weights[0].is_meta:
            return
        # A weight that the user has loaded or set since is in the units that they chose.
        each = zip(self._stacked, *trained, strict=True)
        edited = {name.rpartition(".")[0] for name, *pair in each if not torch.equal(*pair)}
        plan = Plan(is_made=True, widens=not (edited or self.steps or self.prior_std))
        if targets is not None:
            layers = [name for name in self._candidates if not (name in edited or self.prior_std)]
            trial = (
                self.module,
                self._tensors_of(0),
                layers,
                recent,
                outputs,
                len(ids.unique()) == 1,
            )
            if found := layers and readout.find(*trial):
                plan = plan._replace(readout=found[0], columns=found[1])
            elif targets.ndim > 1 and targets.shape[-1] <= self._units.table.shape[1]:
                plan = plan._replace(columns=slice(0, targets.shape[-1]))
        self._units.follow(plan, None if targets is None else targets.detach())
        self._follow_plan()

    def _adapt_prior(self, trained: Trained, found: Estimates, as_array: bool) -> None:
        if not self.prior_std:
            self._move_anchors(found.anchor_width, found.anchor_rate)
        if self._units.plan.widens and self._calls < WIDENING_STEPS:
            steps = host.values(self._evidence.steps, as_array)
            self._widen_members(trained, found.prior_width, steps)

    def _squared_errors(
        self, outputs: Tensor, targets: Tensor, ids: Tensor, rates: Rates | None, as_array: bool
    ) -> Fit:
        (keys, ids), given = self._keyed(ids, outputs.device), self._noise_std.number
        outputs, y, size, noise_std, own = self._units.compare(
            outputs, targets, ids, rates, as_array
        )
        unit = placed(draws.normal(keys, ids, y.shape[1] * y.shape[2]), outputs).view(outputs.shape)
        noise_std = host.divided(given, size) if given else noise_std
        fit, errors = terms.squared_errors(outputs, y, unit, noise_std, self.perturbation_scale)
        if rates:
            own = own._replace(squared_error=host.mix(own.squared_error, errors, rates.recent))
        return fit._replace(targets=own)

    def _weighted_nlls(
        self, outputs: Any, nlls: Tensor, ids: Tensor, rows: Any, as_array: bool
    ) -> Fit:
        weights, scale = draws.exponential(*self._keyed(ids, nlls.device)), self.perturbation_scale
        if scale != 1:
            weights = draws.with_moments(weights, weights.new_ones(()), scale**2)
        weights, most = placed(weights, self._evidence.running), 1 + self._size / rows
        return terms.weighted_nlls(nlls, weights, outputs, scale, most, as_array)

    def _anchor_term(
        self, trained: Trained, fit: Fit, width: Any, rows: Any, as_array: bool
    ) -> AnchorTerm:
        """Returns the anchors' part of Σₘ Lₘ / rows, on the scale of the fit's term."""
        strength, factor = (fit.unit / width) ** 2, 1 / (self.members * fit.width)
        strength = float(strength) if as_array else strength
        scaling = (
            (strength / rows, factor) if isinstance(rows, Tensor) else (strength, factor / rows)
        )
        return AnchorTerm(self._distance(trained, as_array), *scaling)

    def _divisor(self, fit: Fit, anchor: AnchorTerm, is_limited: bool) -> Any:
        """Returns what to divide the two terms by, so that their sum is the documented loss."""
        if self._is_exact():
            return fit.unit**2 / (self.members * fit.width)
        if not is_limited:
            return 1 / self.members
        # With few rows, the anchor term would curve more than a plain loss, and SGD would diverge.
        curvature = anchor.strength * (anchor.factor / min(anchor.distance.stds) ** 2)
        return host.larger(curvature, 1 / self.members)

    def _learn(self, old: Estimates, fit: Fit, moved: Any, rates: Rates, size: int) -> None:
        """Updates the estimates of whatever the user did not give."""
        new = old._replace(shares=host.mix(old.shares, fit.shares, rates.recent), seen=rates.seen)
        if moved is not None:
            has_ratio = fit.targets is not None and self.perturbation_scale == 1
            new = evidence.with_prior(new, moved, rates.slow, self._size, has_ratio)
        buffers, parts = [self._evidence.running], [*new]
        if (own := fit.targets) is not None:
            noise_std = evidence.noise_std(own.squared_error, new.shares[0], fit.width)
            buffers.append(self._units.table[:, self._units.plan.columns])
            parts += own._replace(noise_std=noise_std)
        pooled = partial(_pooled, self._replicas, size) if self._replica_count() > 1 else None
        host.store_if_finite(buffers, parts, pooled)

    def _replica_count(self) -> int:
        is_pooled = self._replicas is not None and torch.is_grad_enabled()
        return distributed.get_world_size(self._replicas) if is_pooled else 1

    def _keyed(self, ids: Tensor, device: torch.device) -> tuple[Any, Any]:
        """Returns the members' keys and the ids, in the form in which to draw for this device."""
        device = torch.device("cpu") if device.type == "mps" else device  # It has no float64.
        if device.type == "cpu" and not _modes.is_traced():
            return self._keys.value, ids.numpy(force=True)
        return self._keys.on(device), ids.to(device, non_blocking=ids.is_cpu)

    def _tell_listeners(self, fit: Fit, anchor: AnchorTerm, outputs: Any, size: int) -> None:
        divisor, data = self._divisor(fit, anchor, is_limited=False), fit.term.detach()
        losses = data / divisor, anchor.value(plus=torch.zeros_like(data)) / divisor
        noise_std = root_mean_square(self._units.noise_stds(self._units.table))
        noise_std = noise_std.fill_(given) if (given := self._noise_std.number) else noise_std
        prior_std = self._typical_std(Estimates.of(self._evidence.running))
        found = None if fit.targets is None else noise_std, prior_std
        step = Step(*losses, outputs, *found, size, self._evidence.steps.clone(), self._loads)
        for listener in self.listeners:
            listener(step)


def _pooled(group: Any, size: int, own: Tensor) -> Tensor:
    """Averages the replicas' estimates, each by the number of rows in its batch."""
    sums = size * torch.constant_pad_nd(own, (1, 0), 1.0)
    distributed.all_reduce(sums, group=group)
    return sums[1:] / sums[0]


def root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _row_count(rows: Any, running: Tensor) -> Any:
    """Returns `rows` as a number, unless it is a tensor that cannot be read for free."""
    if not isinstance(rows, Tensor) or (host.is_readable(running) or rows.device != running.device):
        return _checks.whole("rows", checks.plain(rows))
    return checks.shaped("rows", checks.tensor("rows", rows), (), "of one number").to(running.dtype)


def row_ids(ids: Any) -> Tensor:
    """Returns the ids as a (batch,) int64 tensor."""
    keys = checks.integers("ids", ids)
    return checks.shaped("ids", keys, keys.shape[:1] or (1,), "(batch,)")


def placed(draws: Tensor, like: Tensor) -> Tensor:
    """Moves draws to the device of `like`, in its precision or at least float32.

    The cast comes first, because an Apple GPU has no float64.
    """
    return draws.to(checks.precision(like)).to(like.device)
