"""A head from the user's own torch module."""

from collections.abc import Sequence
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
from ensemble_torch.nn.building import FEWEST_BUILDS, Builds, build_many
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.streams import Stream


class ModuleHead(Head):
    """Makes each of an agent's networks from your own torch module.

    Each weight's prior is a Gaussian with the mean and spread of the module's own initialisation.
    If the agent finds its own units, a final `nn.Linear` has a prior that is rescaled to suit them.

    Args:
        factory: a function of no arguments, or its name as "file.py:name". It returns a new module,
            which maps a batch of rows to (rows, outputs).
        features: the count or the shape of the real numbers in a row.
        arms: the number of arms or their names, or None for candidates.
        standardize: whether an agent that finds its own units standardises the real inputs.
        example: one row, for inputs that `features` cannot describe: a tensor, or a tuple or dict
            of the module's arguments.
        context: the count, the shape or an example of a context that follows each candidate.
    """

    _saved = {"module": "module"}
    transient = ("factory", "last_linear")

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
        self.traits.is_users_network = self.traits.keeps_initialisation = True
        self.factory, self.standardize = factory, _checks.flag("standardize", standardize)
        with seeded(0):  # If the factory starts CUDA, only later builds can be seeded.
            builds.require_independent(factory)
            first, draws, common = self._build(range(1, 1 + FEWEST_BUILDS))
            trial, weights = builds.trial_rows(layouts, standardize), builds.trainable(first)
            self.module = UserModule(first, layouts, given=common - draws.keys())
            if (width := builds.require_repeatable(self.module, trial).shape[1]) != self.outputs:
                raise ValueError(
                    f"with arms={arms} the module must give {self.outputs} outputs for each "
                    f"row, not {width}"
                )
            builds.require_trainable(self.module, trial)
            if standardize:
                builds.require_finite_at_the_centre(self.module)
                self.traits.channels = builds.image_channels(self.module, trial)
            self.last_linear, self.per_arm = builds.last_linear(self.module, trial)
        if common >= weights.keys():
            raise ValueError(
                "the factory returns the same weights every time, which leaves no prior to draw "
                "members from; build a new module in it, or use BackboneHead for a trained one"
            )
        self.prior = {name: builds.prior_of(draws[name]) for name in weights}
        self.centred = tuple(name for name in weights if name in common)
        # Otherwise they are constants, such as a norm's gains.
        if any(weights[name].min() < weights[name].max() for name in self.centred):
            self.traits.pretrained = self.centred
        self.traits.has_intercept = len(self.per_arm) == 2
        if self.per_arm:
            with torch.no_grad():
                stacked = {name: draws[name][None] for name in weights}
                hidden = self.last_hidden(stacked, trial[None].to(draws[self.per_arm[0]].device))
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
        """Computes the last layer's inputs, as `Head.last_hidden` does.

        If the module does not end in a linear layer, the result is instead the inputs of its last
        `nn.Linear`, if it has one, followed by the module's outputs.
        """
        both = self.module(weights, x, self.last_linear)
        if not self.per_arm:
            return both
        hidden = both[..., : weights[self.per_arm[0]].shape[3]]
        return append_one(hidden) if self.traits.has_intercept else hidden

    def default_solver(self) -> str:
        return "last-layer" if type(self).forward is ModuleHead.forward else "adam"

    def draw_builds(self, runs: int, networks: int, random: Stream) -> Weights:
        seeds = random.numpy.integers(2**32, size=runs * networks).tolist()
        tensors, from_prior = self.module.tensors, {*self.per_arm, *self.centred}
        return {
            name: draws.unflatten(0, (runs, networks)).to(tensors[name])
            for name, draws in self._build(seeds).tensors.items()
            if name not in from_prior
        }

    def training_mode(self) -> AbstractContextManager[None]:
        return self.module.training()

    def _build(self, seeds: Sequence[int]) -> Builds:
        return build_many(lambda: builds.build(self.factory, list(self.traits.layouts)), seeds)


def _for_outputs(prior: Gaussian, outputs: int) -> Gaussian:
    """Extends an output layer's prior to this many outputs. An added arm copies the last one's."""
    index = torch.arange(outputs).clamp(max=len(prior.mean) - 1)
    return Gaussian(prior.mean[index], prior.std)
