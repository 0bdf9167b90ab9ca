"""The user's own `torch.optim` optimiser, in place of a solver's step."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ensemble_torch import _kinds
from ensemble_torch.heads import Weights
from ensemble_torch.storage.state import Stateful

_KINDS = {n: c for n, c in vars(torch.optim).items() if isinstance(c, type) and c is not Optimizer}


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


class Optimizers(Stateful):
    """Holds a `torch.optim` optimiser for each member of each run.

    They are separate so that no norm or line search couples the members.

    `spec` is a function from a list of (name, parameter) to an optimiser, or to an optimiser and a
    scheduler. It may also be a class's name in `torch.optim`, or a table of that and its settings.
    """

    _saved = {"states": "states"}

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
            losses: list[Tensor] = []
            own.read()
            own.optimizer.step(partial(_closure, own, first, evaluate, losses))
            own.write()
            if isinstance(own.scheduler, ReduceLROnPlateau):
                own.scheduler.step(losses[0])
            elif own.scheduler is not None and not _has_ended(own.scheduler):
                own.scheduler.step()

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


def _has_ended(scheduler: LRScheduler) -> bool:
    """Returns whether a schedule of fixed length is over. An agent learns on at its last rate."""
    return scheduler.last_epoch + 1 >= getattr(scheduler, "total_steps", math.inf)


def _closure(
    own: _Own,
    first: tuple[Tensor, Weights],
    evaluate: Callable[[], tuple[Tensor, Weights]],
    losses: list[Tensor],
) -> Any:
    """Sets one member's gradients and returns its loss, as the closure of an optimiser's step.

    The first call uses `first`. Only an optimiser that searches, such as L-BFGS, calls it again.
    """
    if losses:
        own.write()
    values, gradients = evaluate() if losses else first
    is_sparse = isinstance(own.optimizer, torch.optim.SparseAdam)
    for name, parameter in own.parameters.items():
        gradient = gradients[name][own.run, own.member].contiguous()
        parameter.grad = gradient.to_sparse() if is_sparse else gradient
    losses.append(values[own.run, own.member])
    return losses[-1]
