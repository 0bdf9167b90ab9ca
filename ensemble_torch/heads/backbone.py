"""One network that all members share, under a head of their own."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_torch import _checks, _kinds, _modes
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import builds
from ensemble_torch.heads.base import Arms, Backprop, Weights
from ensemble_torch.heads.recent import Recent
from ensemble_torch.heads.user_module import Factory, UserModule
from ensemble_torch.heads.wrapper import Wrapper, build_inner
from ensemble_torch.nn.building import build_many
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.replica import dense_buffers
from ensemble_torch.streams import Stream

_PREFIX = "backbone."
_CENTRE, _SPREAD = "/centre", "/spread"  # Buffers of a trained backbone's output.
_MOMENTUM = 0.1


class BackboneHead(Wrapper):
    """Gives each member a head of its own, on the output of one network that they all share.

    Args:
        backbone: a module, which is copied, or a factory. It gets its inputs as they are.
        features: the count or the shape of the real numbers in a row.
        arms: the number of arms or their names, or None for candidates.
        head: the members' own head, by name or as a table of settings.
        trained: whether the backbone learns, from all the members together and anchored to where it
            started. A frozen one runs once for each row, and a linear head on it is solved exactly.
        example: one row, in place of `features`, as in `ModuleHead`.
        context: the count, the shape or an example of a context that follows each candidate.
    """

    _saved = {"module": "module", "recent_outputs": "recent"}

    @_modes.on_the_cpu()
    def __init__(
        self,
        backbone: nn.Module | Factory,
        features: Any = None,
        arms: Arms = None,
        head: _kinds.Spec = "linear",
        trained: bool = False,
        *,
        example: Any = None,
        context: Any = 0,
    ) -> None:
        layouts = builds.layouts_of(features, example, context)
        self.trained, self.recent = _checks.flag("trained", trained), Recent()
        with seeded(0):
            if not isinstance(backbone, nn.Module):
                builds.require_independent(backbone)
            first, own, common = build_many(lambda: _as_module(backbone, layouts), [0, 1])
            self.module = UserModule(first, layouts, common - own.keys() if trained else common)
            trial = builds.trial_rows(layouts, False)
            width = builds.require_repeatable(self.module, trial).shape[1]
            if trained:
                builds.require_trainable(self.module, trial)
        super().__init__(build_inner(head, width, arms))
        self.traits.context = _checks.shape(1, arms, sum(layout.size for layout in layouts[1:]))[3]
        self.features = layouts[0].size + self.traits.context
        self._use_layouts(layouts)
        if trained and common >= own.keys():
            self.traits.pretrained += tuple(self._own_priors())
        self.linear, self.traits.is_users_network = self.inner.linear and not trained, trained
        self.traits.keeps_initialisation |= trained
        # It is a frozen backbone's output that is standardised. A trained one's keeps moving.
        self.standardize = self.inner.standardize and not trained

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        super().setup(runs, members, random, dtype, user_units)
        self.module.start(random, dtype if self.trained else None)
        self.normalises = not user_units
        own = tuple(self._own_priors())
        self.shared, self.centred = self.shared + own, self.centred + own

    def priors(self) -> dict[str, Gaussian]:
        return self._own_priors() | self.inner.priors()

    def encode(self, x: Tensor) -> Tensor:
        if self.trained:
            return x
        rows = x.flatten(0, 1)
        is_traced = x.requires_grad or _modes.hides_values()
        output = self.module.plain(rows) if is_traced else self.recent(self.module.plain, rows)
        return self.inner.encode(output.unflatten(0, x.shape[:2]).double())

    def embed(self, x: Tensor) -> Tensor:
        return x if self.trained else self.inner.embed(x)

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return self.inner.forward(*self._for_inner(weights, x))

    def last_hidden(self, weights: Weights, x: Tensor) -> Tensor:
        return self.inner.last_hidden(*self._for_inner(weights, x))

    def backprop(self) -> Backprop | None:
        return None if self.trained else self.inner.backprop()

    def default_solver(self) -> str:
        own = self.inner.default_solver()
        return "last-layer" if self.trained and own != "adam" else own

    def real_columns(self) -> Tensor | None:
        return super().real_columns() if self.trained else None

    def draw_builds(self, runs: int, networks: int, random: Stream) -> Weights:
        buffers = dense_buffers(self.module.module) if self.trained else {}
        if self.trained:
            like = next(iter(builds.trainable(self.module.module).values()))
            buffers |= {_CENTRE: like.new_zeros(self.inner.features), _SPREAD: like.new_ones(1)}
        own = {
            _PREFIX + name: buffer.expand(runs, 1, *buffer.shape)
            for name, buffer in buffers.items()
        }
        return own | super().draw_builds(runs, networks, random)

    def training_mode(self) -> AbstractContextManager[None]:
        return self.module.training() if self.trained else super().training_mode()

    def _for_inner(self, weights: Weights, x: Tensor) -> tuple[Weights, Tensor]:
        """Returns the inner head's weights, and its (runs, rows, width) embedded rows."""
        if not self.trained:
            return weights, x
        rest = {name: weight for name, weight in weights.items() if not name.startswith(_PREFIX)}
        own = {n.removeprefix(_PREFIX): w[:, :1] for n, w in weights.items() if n not in rest}
        centre, spread = own.pop(_CENTRE, None), own.pop(_SPREAD, None)
        output = self.module(own, x).squeeze(1)
        if self.normalises and centre is not None and spread is not None:
            learns = self.module.is_training and output.requires_grad  # Another thread may act.
            output = _normalised(output, centre, spread, learns)
        return rest, self.inner.embed(self.inner.encode(output))

    def _own_priors(self) -> dict[str, Gaussian]:
        weights = builds.trainable(self.module.module) if self.trained else {}
        return {_PREFIX + name: builds.prior_of(weight[None]) for name, weight in weights.items()}


def _normalised(output: Tensor, centre: Tensor, spread: Tensor, learns: bool) -> Tensor:
    """Normalises (runs, rows, width) outputs like BatchNorm, with one deviation for all units.

    A large output would otherwise drive the backbone to switch its units off.
    """
    if not learns or output.shape[1] == 1:
        return (output - centre) / spread
    variance, mean = torch.var_mean(output, 1, keepdim=True)
    deviation = (variance.mean(2, keepdim=True) + 1e-12).sqrt()
    centre.lerp_(mean.detach(), _MOMENTUM)
    spread.lerp_(deviation.detach(), _MOMENTUM)
    return (output - mean) / deviation


def _as_module(backbone: nn.Module | Factory, layouts: list[Any]) -> nn.Module:
    if not isinstance(backbone, nn.Module):
        return builds.build(backbone, layouts)
    if builds.is_lazy(backbone):
        return builds.build(lambda: copy.deepcopy(backbone), layouts)
    return backbone
