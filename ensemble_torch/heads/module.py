"""A head from the user's own torch module."""

import math

import torch
from torch import Tensor, nn

from ensemble_torch import _checks
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import stacking
from ensemble_torch.heads.base import OUTPUT_STD, Head, Weights
from ensemble_torch.nn.building import own_size
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.streams import Stream

_BUILDS = 8
_TRIAL_ROWS = 16
_WIDEST = 256  # Solving a last layer exactly costs the cube of its width at each refit.

_UNSTACKABLE = {
    nn.modules.batchnorm._BatchNorm: "it mixes the rows of a batch; use GroupNorm or LayerNorm",
    nn.modules.dropout._DropoutNd: "it draws from global random state; remove it or set p=0",
}


class ModuleHead(Head):
    """Every member is a module from `factory`, which maps (rows, *features) to (rows, outputs).

    `features` is a count or a shape such as (1, 8, 8). Each weight's prior is a Gaussian with the
    mean and spread of the module's own initialisation. If the agent finds its own units and the
    module ends in `nn.Linear`, that layer's prior is rescaled to suit them. `standardize=False`
    hands inputs to the module as they are.
    """

    _saved = {"module": "module"}

    def __init__(
        self,
        factory: stacking.Factory,
        features: stacking.Shape,
        arms: int | None = None,
        standardize: bool = True,
    ) -> None:
        shape = stacking.input_shape(features)
        super().__init__(math.prod(shape), arms)
        self.input_shape, self.standardize = shape, _checks.flag("standardize", standardize)
        with seeded(0):  # If the factory starts CUDA, only later builds can be seeded.
            stacking.build(factory)
        with seeded(0):
            trial = (torch.randn if standardize else torch.rand)(_TRIAL_ROWS, *shape)
            builds = [stacking.build(factory) for _ in range(_BUILDS)]
            self.module = builds[0]
            stacking.refuse_layers(self.module, _UNSTACKABLE)
            for module in builds:  # This also gives lazy layers their weights.
                if (width := stacking.try_rows(module, trial).shape[1]) != self.outputs:
                    raise ValueError(
                        f"with arms={arms} the module must give {self.outputs} outputs for each "
                        f"row, not {width}"
                    )
            stacking.make_stackable(self.module, shape)
        weights = [stacking.trainable(module) for module in builds]
        draws = {n: torch.stack([w[n] for w in weights]).double().cpu() for n in weights[0]}
        self.centred = tuple(name for name, draw in draws.items() if (draw == draw[0]).all())
        if len(self.centred) == len(draws):
            raise ValueError(
                "the factory returns the same weights every time, which leaves no prior to draw "
                "members from; build a new module in it, or use BackboneHead for a trained one"
            )
        self.prior = {
            name: prior_around(draw[0]) if name in self.centred else _prior_like(draw)
            for name, draw in draws.items()
        }
        self.per_arm = _output_layer(self.module, trial)
        self._has_intercept = len(self.per_arm) == 2
        if self.per_arm:
            stacked = {name: draw[None].to(weights[0][name]) for name, draw in draws.items()}
            rows = stacking.like_weights(self.module, trial.flatten(1)[None])
            self.hidden_norm = float(self.last_hidden(stacked, rows).square().sum(3).mean().sqrt())

    def setup(
        self, runs: int, members: int, random: Stream, dtype: torch.dtype, user_units: bool
    ) -> None:
        self.module.to(random.device, dtype)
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
        return stacking.call_stacked(self.module, weights, x, self.input_shape)

    def _default_solver(self, user_units: bool) -> str:
        if user_units or not self.per_arm or type(self).forward is not ModuleHead.forward:
            return "adam"
        return "last-layer" if self.prior[self.per_arm[0]].mean.shape[1] <= _WIDEST else "adam"

    def last_hidden(self, weights: Weights, x: Tensor) -> Tensor:
        if not self.per_arm:
            raise ValueError("this agent needs a module whose output is that of an nn.Linear")
        # With the identity for its weights, the output layer hands on its inputs.
        weight, *biases = self.per_arm
        runs, members, _, width = weights[weight].shape
        identity = torch.eye(width, dtype=x.dtype, device=x.device).expand(runs, members, -1, -1)
        passing = {weight: identity} | {bias: x.new_zeros(runs, members, width) for bias in biases}
        return torch.constant_pad_nd(self.forward(weights | passing, x), (0, len(biases)), 1.0)


def prior_around(weight: Tensor) -> Gaussian:
    """For a weight that starts at given values."""
    return Gaussian(weight.double(), own_size(weight))


def _prior_like(draws: Tensor) -> Gaussian:
    """One mean and one deviation for all the entries of a weight's (builds, *shape) draws."""
    # A mean inside the spread is sampling noise, which would favour some arms for good.
    mean = float(draws.mean()) if draws.mean().abs() > draws.std() else 0.0
    return Gaussian(torch.full_like(draws[0], mean), float((draws - mean).square().mean().sqrt()))


def _for_outputs(prior: Gaussian, outputs: int) -> Gaussian:
    """An output layer's prior, in which any added arm is like the last."""
    index = torch.arange(outputs).clamp(max=len(prior.mean) - 1)
    return Gaussian(prior.mean[index], prior.std)


def _output_layer(module: nn.Module, trial: Tensor) -> tuple[str, ...]:
    """The weight's and bias's names in the `nn.Linear` that gives the module's output, if any."""
    calls: list[tuple[nn.Module, Tensor]] = []
    names: dict[nn.Module, str]
    names = {layer: name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: calls.append((layer, output.clone())))
        for layer in names
    ]
    output = stacking.try_rows(module, trial)
    for hook in hooks:
        hook.remove()
    if not calls or not torch.equal(calls[-1][1], output):
        return ()
    last = calls[-1][0]
    own = tuple(f"{names[last]}.{name}".lstrip(".") for name, _ in last.named_parameters())
    used_once = sum(layer is last for layer, _ in calls) == 1
    is_plain = own[0].endswith("weight") and set(own) <= set(stacking.trainable(module))
    return own if used_once and is_plain else ()
