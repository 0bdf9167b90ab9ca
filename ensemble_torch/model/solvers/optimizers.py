"""The user's own `torch.optim` optimiser, in place of a solver's step."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau, SequentialLR

from ensemble_torch import _kinds
from ensemble_torch.heads import Weights
from ensemble_torch.storage.state import Stateful

_KINDS = {n: c for n, c in vars(torch.optim).items() if isinstance(c, type) and c is not Optimizer}
_SHORTEST_WINDOW, _WINDOW_SHARE = 100, 0.2  # In steps, and of all the steps so far.


class _Own(NamedTuple):
    """One member's optimiser and scheduler in one run, with the parameters that they step."""

    run: int
    member: int
    views: Weights
    parameters: dict[str, nn.Parameter]
    """Copies of the views: PyTorch can add a sparse step to a view at twice its offset."""
    optimizer: Optimizer
    scheduler: LRScheduler | None

    @property
    def stateful(self) -> list[Any]:
        return [part for part in (self.optimizer, self.scheduler) if part is not None]

    def read(self) -> None:
        for name, view in self.views.items():
            self.parameters[name].detach().copy_(view)

    def write(self) -> None:
        for name, view in self.views.items():
            view.copy_(self.parameters[name].detach())

    def has_moved(self) -> bool:
        return not all(view.equal(self.parameters[name]) for name, view in self.views.items())

    def set_gradients(self, gradients: Weights) -> None:
        is_sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        for name, parameter in self.parameters.items():
            own = gradients[name][self.run, self.member].contiguous()
            own = own.to_sparse() if is_sparse else own
            parameter.grad = own if parameter.requires_grad else None


class Optimizers(Stateful):
    """Holds a `torch.optim` optimiser for each member of each run.

    They are separate so that no norm or line search couples the members.

    `spec` is a function from a list of (name, parameter) to an optimiser, or to an optimiser and a
    scheduler. It may also be a class's name in `torch.optim`, or a table of that and its settings.
    """

    _saved = {"states": "states", "window": "window"}

    def __init__(self, spec: _kinds.Spec) -> None:
        if isinstance(spec, str | Mapping):
            kind, settings = _kinds.split(spec)
            spec = partial(_kinds.find("optimizer", kind, _KINDS), **settings)
        if not callable(spec):
            raise ValueError(
                "optimizer must be a function of the parameters, such as "
                f"lambda parameters: torch.optim.AdamW(parameters, 1e-3), not {spec!r}"
            )
        self.make = spec
        self.each: list[_Own] = []
        self.waiting: list[list[Any]] = []
        """States to load at the next `attach`."""
        self.window: tuple[int, int, Any] = 0, 0, 0.0
        """All the steps; those since a plateau was last looked for; and their summed losses."""

    def __getstate__(self) -> dict[str, Any]:
        """Keeps the optimisers' states in a copy, from which `attach` builds them again.

        A copied optimiser would lose its scheduler's hook, and some of them their settings.
        """
        return vars(self) | {"each": [], "waiting": self.states}

    @property
    def states(self) -> list[list[Any]]:
        return self.waiting or [[part.state_dict() for part in own.stateful] for own in self.each]

    @states.setter
    def states(self, states: list[list[Any]]) -> None:
        self.waiting = states

    def attach(self, weights: Weights) -> None:
        """Builds the optimisers on (runs, members, ...) weights, and loads any earlier states.

        A weight that the members share goes to the first member's optimiser.
        """
        states, self.waiting = self.states, []
        runs, members = (max(weight.shape[axis] for weight in weights.values()) for axis in (0, 1))
        self.each = [self._own(weights, run, m) for run in range(runs) for m in range(members)]
        for own, saved in zip(self.each, states, strict=False):
            if len(saved) != len(own.stateful):
                raise ValueError("the optimizer must have a scheduler if, and only if, it had one")
            for part, state in zip(own.stateful, saved, strict=True):
                if isinstance(part, Optimizer) and not state["state"]:  # Some start with a state.
                    state = state | {"state": part.state_dict()["state"]}
                part.load_state_dict(state)

    def forget(self) -> None:
        """Drops the moments, whose shapes are about to change. The rates stay."""
        for own in self.each:
            own.optimizer.state.clear()

    def step(self, evaluate: Callable[[], tuple[Tensor, Weights]]) -> None:
        """Takes one step with each optimiser and scheduler.

        `evaluate` returns the (runs, members) losses and their gradients, at the present weights.
        """
        first = evaluate()
        for own in self.each:
            own.read()
            own.set_gradients(first[1])  # A hook may clip them before the closure is called.
            own.optimizer.step(partial(_closure, own, first[0], evaluate, []))
            own.write()
            _advance(own.scheduler)
        if isinstance(self.each[0].scheduler, ReduceLROnPlateau):
            self._look_for_plateaus(first[0])

    def _look_for_plateaus(self, losses: Tensor) -> None:
        """Steps each `ReduceLROnPlateau` on the mean loss of a window of steps, as after an epoch.

        New rows keep the loss from falling for long, so the windows must grow with the steps.
        Otherwise the rate would fall to nothing while there is still much to learn.
        """
        steps, count, total = self.window
        steps, count, total = self.window = steps + 1, count + 1, total + losses
        if count >= max(_SHORTEST_WINDOW, _WINDOW_SHARE * steps):
            for own in self.each:
                own.scheduler.step(float(total[own.run, own.member]) / count)  # type: ignore[union-attr, arg-type]
            self.window = steps, 0, 0.0

    def _own(self, weights: Weights, run: int, member: int) -> _Own:
        views = {name: w[run, member] for name, w in weights.items() if member < w.shape[1]}
        own = {name: nn.Parameter(view.clone()) for name, view in views.items()}
        try:
            made = self.make([*own.items()])
        except (TypeError, AttributeError) as error:
            raise ValueError(f"optimizer is given a list of (name, parameter): {error}") from error
        made = (made.optimizer, made) if isinstance(made, LRScheduler) else made
        optimizer, scheduler = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not (isinstance(optimizer, Optimizer) and isinstance(scheduler, LRScheduler | None)):
            raise ValueError(f"optimizer must return one, or one and a scheduler, not {made!r}")
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        if not held <= set(own.values()):
            raise ValueError("optimizer must be built on the parameters that it is given")
        return _Own(run, member, views, own, optimizer, scheduler)


def _advance(scheduler: Any) -> None:
    """Steps a scheduler, but for any part of it that has ended. That part keeps its last rate."""
    if isinstance(scheduler, ChainedScheduler):
        for part in scheduler._schedulers:
            _advance(part)
    elif not (
        scheduler is None or isinstance(scheduler, ReduceLROnPlateau) or _has_ended(scheduler)
    ):
        scheduler.step()


def _has_ended(scheduler: Any) -> bool:
    """Returns whether a schedule of fixed length is over."""
    if isinstance(scheduler, SequentialLR):
        starts, last = scheduler._milestones, scheduler._schedulers[-1]
        return scheduler.last_epoch >= max(starts, default=0) and _has_ended(last)
    return getattr(scheduler, "last_epoch", 0) + 1 >= getattr(scheduler, "total_steps", math.inf)


def _closure(
    own: _Own, losses: Tensor, evaluate: Callable[[], tuple[Tensor, Weights]], calls: list[None]
) -> Any:
    """Returns one member's loss, and sets its gradients, as the closure of an optimiser's step.

    A first call has the `losses` and the gradients already. Only an optimiser that looks elsewhere,
    such as L-BFGS or SAM, needs them evaluated again.
    """
    is_cleared = all(parameter.grad is None for parameter in own.parameters.values())
    if calls or is_cleared or own.has_moved():
        own.write()
        losses, gradients = evaluate()
        own.set_gradients(gradients)
    calls.append(None)
    return losses[own.run, own.member]
