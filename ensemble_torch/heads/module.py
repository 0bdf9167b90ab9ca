"""A head from the user's own torch module."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _modes
from ensemble_torch._arrays import append_one
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import builds
from ensemble_torch.heads.base import OUTPUT_STD, Arms, Head, Weights
from ensemble_torch.heads.user_module import Factory, UserModule
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.prior import own_size
from ensemble_torch.streams import Stream

_BUILDS = 8  # From which the prior is measured.


class ModuleHead(Head):
    """Each of an agent's networks is a module from `factory`, which gives (rows, outputs).

    `features` is the count or the shape of the real numbers in a row. For other inputs, `example`
    is one row: a tensor, or a tuple or dict of the module's arguments. `context` is a count, a
    shape or an example too. Real inputs are standardised unless `standardize` is false.

    Each weight's prior is a Gaussian with the mean and spread of the module's own initialisation.
    If the agent finds its own units, a final `nn.Linear` has a prior that is rescaled to suit them.
    """

    _saved = {"module": "module"}
    transient = ("factory", "last_linear", "drawn", "buffer_names")
    _is_users_network = True

    @_modes.on_the_cpu()
    def __init__(
        self,
        factory: Factory,
        features: Any = None,
        arms: Arms = None,
        standardize: bool = True,
        *,
        example: Any = None,
        context: Any = 0,
    ) -> None:
        layouts = builds.layouts_of(features, example, context)
        super().__init__(layouts[0].size, arms, sum(layout.size for layout in layouts[1:]))
        self._use_layouts(layouts)
        self.factory, self.standardize = factory, _checks.flag("standardize", standardize)
        with seeded(0):  # If the factory starts CUDA, only later builds can be seeded.
            other = builds.build(factory, layouts)
        with seeded(1):
            trial, first = builds.trial_rows(layouts, standardize), builds.build(factory, layouts)
            common, own = builds.common_names(first, other), builds.own_tensors(first)
            self.module = UserModule(first, layouts, given=common - own.keys())
            if (width := builds.require_repeatable(self.module, trial).shape[1]) != self.outputs:
                raise ValueError(
                    f"with arms={arms} the module must give {self.outputs} outputs for each "
                    f"row, not {width}"
                )
            builds.require_trainable(self.module, trial)
            if standardize:
                builds.require_finite_at_the_centre(self.module)
                self._channels = builds.image_channels(self.module, trial)
            self.last_linear, self.per_arm = builds.last_linear(self.module, trial)
            weights = builds.trainable(first)
            self.centred = tuple(name for name in weights if name in common)
            draws = self._build(_BUILDS, [name for name in weights if name not in common])
        if not draws:
            raise ValueError(
                "the factory returns the same weights every time, which leaves no prior to draw "
                "members from; build a new module in it, or use BackboneHead for a trained one"
            )
        self.prior = {
            name: _prior_like(draws[name].double()) if name in draws else prior_around(weight)
            for name, weight in weights.items()
        }
        if any(weights[name].min() < weights[name].max() for name in self.centred):
            self._pretrained = self.centred  # Otherwise they are constants, such as a norm's gains.
        self.buffer_names = [name for name in own if name not in weights]
        self.drawn = [name for name in own if name not in common and name not in self.per_arm]
        self._has_intercept = len(self.per_arm) == 2
        if self.per_arm:
            stacked = {
                n: draws.get(n, w.expand(_BUILDS, *w.shape)).to(w) for n, w in weights.items()
            }
            with torch.no_grad():
                rows = trial[None].to(next(iter(weights.values())).device)
                hidden = self.last_hidden({n: w[None] for n, w in stacked.items()}, rows)
            self.hidden_norm = float(hidden.square().sum(3).mean().sqrt())

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        self.module.start(random, dtype)
        if user_units:
            return
        # Default initialisations shrink the output at every layer, and members would agree.
        for name in self.per_arm:
            zeros = torch.zeros_like(self.prior[name].mean)
            self.prior[name] = Gaussian(zeros, OUTPUT_STD / (self.hidden_norm or 1.0))
        self.centred = tuple(name for name in self.centred if name not in self.per_arm)

    def priors(self) -> dict[str, Gaussian]:
        return {
            name: _for_outputs(prior, self.outputs) if name in self.per_arm else prior
            for name, prior in self.prior.items()
        }

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return self.module(weights, x)

    def last_hidden(self, weights: Weights, x: Tensor) -> Tensor:
        """With no final linear layer: the last one's inputs, if there is one, and the outputs."""
        both = self.module(weights, x, self.last_linear)
        if not self.per_arm:
            return both
        hidden = both[..., : weights[self.per_arm[0]].shape[3]]
        return append_one(hidden) if self._has_intercept else hidden

    def _default_solver(self, user_units: bool) -> str:
        is_plain = type(self).forward is ModuleHead.forward
        return "last-layer" if is_plain and not user_units else "adam"

    def _builds(self, runs: int, networks: int, random: Stream) -> Weights:
        with seeded(int(random.numpy.integers(2**32))):
            drawn = self._build(runs * networks, self.drawn)
        tensors = self.module.tensors
        common = {
            name: tensors[name].expand(runs, networks, *tensors[name].shape)
            for name in self.buffer_names
        }
        return common | {
            name: draw.unflatten(0, (runs, networks)).to(tensors[name])
            for name, draw in drawn.items()
        }

    def _training(self) -> AbstractContextManager[None]:
        return self.module.training()

    def _build(self, count: int, names: list[str]) -> Weights:
        """(count, ...): these tensors of new builds, only one of which is ever in memory."""
        each = (builds.build(self.factory, self.module.layouts) for _ in range(count * bool(names)))
        kept = [[own[name].cpu() for name in names] for own in map(builds.own_tensors, each)]
        return dict(zip(names, map(torch.stack, zip(*kept, strict=True)), strict=True))


def prior_around(weight: Tensor) -> Gaussian:
    """For a weight that starts at given values."""
    return Gaussian(weight.double().cpu(), own_size(weight))


def _prior_like(draws: Tensor) -> Gaussian:
    """One mean and one deviation for all the entries of a weight's (builds, *shape) draws."""
    # A mean inside the spread is sampling noise, which would favour some arms for good.
    mean = float(draws.mean()) if draws.mean().abs() > draws.std() else 0.0
    return Gaussian(torch.full_like(draws[0], mean), float((draws - mean).square().mean().sqrt()))


def _for_outputs(prior: Gaussian, outputs: int) -> Gaussian:
    """An output layer's prior, in which any added arm is like the last."""
    index = torch.arange(outputs).clamp(max=len(prior.mean) - 1)
    return Gaussian(prior.mean[index], prior.std)
