"""The members' anchors: how they change with the prior's width, and how they pull on the weights.

Each step here is one `_foreach` operation, however many weight tensors there are.
"""

import inspect
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ensemble_torch.nn import host, prior
from ensemble_torch.nn.buffers import Memo, Setting
from ensemble_torch.nn.building import Members
from ensemble_torch.nn.evidence import Estimates
from ensemble_torch.nn.replica import Tensors
from ensemble_torch.nn.stack import Stack

WIDENING_STEPS = 250
"""The training steps over which a wider draw is added to the members' weights."""


class Trained(NamedTuple):
    """The trained weights and their draws from the prior, each as (members, ...), in order."""

    weights: list[Tensor]
    draws: list[Tensor]


class Distance(NamedTuple):
    """How far the members are from their anchors, in units of the initial prior."""

    gaps: list[Tensor]
    """θ − θ₀, in the weights' own units and with no gradient."""
    weights: list[Tensor]
    stds: list[float]
    """Each weight's deviation under the initial prior."""
    parameters: int
    """The number of parameters in all the members."""
    mean_square: Any
    """The mean of (gap / std)² over those."""
    moved: Any
    """The same without any lag behind growing anchors, or None unless the prior is being found."""


class Anchored(Stack):
    """Members that are each anchored to their own draw from the prior."""

    _spreads: Tensor
    """(weights,): each trained weight's initial prior deviation."""
    _growths: Tensor
    """(weights,): each one's `Prior.growth`, or 0 if its anchors never change."""
    _scales: Tensor
    """(weights,): each one's anchors, as a multiple of its draws in `_anchors`."""

    def __init__(self, built: Members, prior_std: float | None) -> None:
        module, attributes, priors = built
        super().__init__(module, priors, attributes, {})
        self._anchors = _holder({name: own.anchors for name, own in priors.items()})
        paths = (name.rpartition(".") for name in priors)
        self._places = [(self._anchors.get_submodule(path), name) for path, _, name in paths]
        device = next(iter(priors.values())).start.device
        spreads = torch.tensor([own.std for own in priors.values()], device=device)
        self.register_buffer("_spreads", spreads)
        # One member has no spread to widen, and no way to tell how wide it should be.
        can_grow = self.members > 1 and prior_std is None
        growths = [own.growth * (own.is_centred and can_grow) for own in priors.values()]
        self.register_buffer("_growths", torch.tensor(growths, device=device))
        self.register_buffer("_scales", torch.ones_like(spreads))
        self._prior_std = Setting(prior_std).to(device)
        self._known_spreads, self._known_growths = Memo(list, spreads), Memo(list, self._growths)
        self._size = sum(own.start[0].numel() for own in priors.values())
        """The number of trained parameters in one member."""

    @property
    def prior_std(self) -> float | None:
        """The deviation of every weight's prior, if one was given."""
        return self._prior_std.number

    @property
    def anchors(self) -> Tensors:
        """Each trained weight's (members, ...) anchors, by its name in the factory's module."""
        each = zip(self._stacked, self._draws(), self._scales, strict=True)
        grows = self._known_growths(self._growths)
        return {
            name: draw * scale if grows[n] else draw for n, (name, draw, scale) in enumerate(each)
        }

    def _draws(self) -> list[Any]:
        return [holder._buffers[name] for holder, name in self._places]

    def _trained(self) -> Trained:
        weights: dict[str, Any] = dict.fromkeys(self._stacked)
        for name, weight in self.module.named_parameters():
            if name in weights:
                weights[name] = weight
            elif weight.requires_grad:
                raise ValueError(
                    f"{name!r} was frozen in the factory, so the members share it and it has no "
                    "anchor; to train it later, leave it trainable there and freeze it afterwards"
                )
        return Trained(list(weights.values()), self._draws())

    def _initial_stds(self) -> list[float]:
        """Returns each trained weight's prior deviation at a width of 1."""
        given = self.prior_std
        return [given or spread for spread in self._known_spreads(self._spreads)]

    def _typical_std(self, found: Estimates) -> Any:
        return found.prior_width * geometric_mean(self._initial_stds())

    def _move_anchors(self, width: Any, rate: Any) -> None:
        """Moves the anchors by the share `rate` of the way to this width."""
        scales = self._scales
        scales.lerp_(self._growths * host.as_tensor(width, scales), host.as_tensor(rate, scales))

    def _widen_members(self, trained: Trained, width: Any, steps: Any) -> None:
        """Adds one step's share of a wider draw to the members, as far as the prior's `width` asks.

        The members start as the factory built them, so that a learning rate that suits one network
        suits them too. The anchors' pull alone would widen them far too slowly. A draw that is
        added a little at a time is cancelled where there are rows, and stays everywhere else.
        """
        growths = dict(zip(self._stacked, self._known_growths(self._growths), strict=True))
        each = zip(*trained, growths.values(), strict=True)
        # Through `data`, since the outputs still await their backward pass.
        pairs = [(own.data, draw) for own, draw, growth in each if growth > 1 and own.requires_grad]
        if pairs:
            weights, draws = zip(*pairs, strict=True)
            gain = (host.clip(width, 1, prior.members_gain(growths)) - 1) * (steps < WIDENING_STEPS)
            draws, factor = host.scaled(draws, gain)
            if factor:
                torch._foreach_add_(weights, draws, alpha=factor / WIDENING_STEPS)

    def _distance(self, trained: Trained, as_array: bool) -> Distance:
        weights, draws = ([_real(tensor) for tensor in part] for part in trained)
        stds, growths = self._initial_stds(), self._known_growths(self._growths)
        finds, count = self.training and not self.prior_std, self.members * self._size
        scales, gaps, factors = self._scales.tolist() if as_array else self._scales, [*draws], {}
        with torch.no_grad():
            for growth in set(growths):  # Weights of the same growth have the same scale.
                group = [index for index, own in enumerate(growths) if own == growth]
                scale = scales[group[0]] if growth else 1.0
                anchors, factors[growth] = host.scaled([draws[n] for n in group], scale)
                own = torch._foreach_sub(
                    [weights[n] for n in group], anchors, alpha=factors[growth]
                )
                for index, anchor, gap in zip(group, anchors, own, strict=True):
                    draws[index], gaps[index] = anchor, gap
            norms = torch._foreach_norm([*gaps, *weights, *draws] if finds else gaps)
        units = [std * count**0.5 for std in stds]
        if finds:
            units += units + [unit / factors[own] for unit, own in zip(units, growths, strict=True)]
        squares = host.ratios(norms, units, as_array).reshape(-1, len(stds)) ** 2
        moved = _moved(squares, growths) if finds else None
        return Distance(gaps, weights, stds, count, squares[0].sum(), moved)


@dataclass
class AnchorTerm:
    """strength × factor × Σₘ (θₘ − θ₀ₘ)ᵀ Σ₀⁻¹ (θₘ − θ₀ₘ), where Σ₀ is the initial prior."""

    distance: Distance
    strength: Any
    """A number, or a tensor with no gradient."""
    factor: float

    def added_to(self, term: Tensor, divisor: Any) -> Tensor:
        """Returns (term + this) / divisor, with its gradient."""
        return _WithAnchorTerm.apply(term, self, divisor, *self.distance.weights)

    def value(self, plus: Tensor) -> Tensor:
        """Returns `plus` + this, with no gradient for the weights."""
        factor = self.factor * self.distance.parameters
        return host.plus_product(plus, self.strength, self.distance.mean_square, factor)


class _WithAnchorTerm(torch.autograd.Function):
    """Autograd's own backward pass would take several operations for each weight tensor."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        term, own, divisor = inputs[:3]
        return own.value(plus=term) / divisor

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, own, ctx.divisor, *weights = inputs
        ctx.strength = own.strength
        ctx.slopes = [2 * own.factor / std / std for std in own.distance.stds]
        ctx.save_for_backward(*own.distance.gaps, *weights)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        saved, count, slope = ctx.saved_tensors, len(ctx.slopes), slope / ctx.divisor
        gaps, weights = saved[:count], saved[count:]
        strength = slope * ctx.strength
        if torch.is_grad_enabled():  # For a second derivative, the gaps must follow the weights.
            each = zip(gaps, weights, ctx.slopes, strict=True)
            pulls = [strength * factor * (gap + (w - w.detach())) for gap, w, factor in each]
        else:
            gaps, rest = host.scaled(gaps, float(strength) if host.is_readable(slope) else strength)
            pulls = list(torch._foreach_mul(gaps, [rest * factor for factor in ctx.slopes]))
        return slope, None, None, *pulls


# `apply` would otherwise work the signature out at each call, which takes as long as the rest.
vars(_WithAnchorTerm.forward)["__signature__"] = inspect.signature(_WithAnchorTerm.forward)


def _moved(squares: Any, growths: list[float]) -> Any:
    """Sums the squared gaps, less the part that rescaled anchors would remove.

    The optimiser needs time to follow anchors that widen. If that lag counted as evidence for a
    wide prior, they would widen without end. `squares` is (3, weights): the squared norms of each
    tensor's gap, weight and anchor.
    """
    gap, weight, anchor = squares
    along = weight - anchor - gap  # By the law of cosines, this is 2 (θ − θ₀) · θ₀.
    rest = host.plus_product(gap, along, along / anchor, -1 / 4)
    if not all(growths):
        rest = host.stack([rest[n] if growth else gap[n] for n, growth in enumerate(growths)])
    return rest.sum()


def _holder(tensors: Tensors) -> nn.Module:
    """Returns a module whose buffers have these dotted names."""
    root = nn.Module()
    for full_name, tensor in tensors.items():
        *path, name = full_name.split(".")
        layer = root
        for step in path:
            if not hasattr(layer, step):
                layer.add_module(step, nn.Module())
            layer = layer.get_submodule(step)
        layer.register_buffer(name, tensor)
    return root


def _real(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor if tensor.itemsize >= 4 else tensor.float()
