"""Members of any module, with their anchors and their perturbed-target loss."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import checks, draws
from ensemble_torch.nn.building import build_members
from ensemble_torch.nn.joining import own_part
from ensemble_torch.nn.replica import Tensors
from ensemble_torch.nn.stack import Stack

NLL = Callable[[Any, Any], Tensor]
"""From one member's output and the targets to each row's negative log likelihood, (batch,)."""


class Ensemble(Stack):
    """`members` modules from `factory`, each anchored to its own draw from the prior.

    Call it as you would call the module, and minimise `loss` with any optimiser. `noise_std` is the
    deviation of the targets' noise. With `prior_std=None` each weight's prior is the module's own
    initialisation, and a number means N(0, prior_std²). A pretrained weight is anchored where it
    came from in either case, and all members share the frozen ones.
    """

    _keys: Tensor
    _spreads: Tensor

    @_modes.ordinary()
    def __init__(
        self,
        factory: Callable[[], nn.Module],
        members: int = 10,
        noise_std: float = 0.5,
        prior_std: float | None = None,
        seed: int = 0,
    ) -> None:
        members, seed = _checks.whole("members", members), _checks.whole("seed", seed, 0)
        noise_std = _checks.positive("noise_std", checks.plain(noise_std))
        if prior_std is not None:
            prior_std = _checks.positive("prior_std", checks.plain(prior_std))
        module, attributes, spreads = build_members(factory, members, prior_std, seed)
        trained = {n: w.detach() for n, w in module.named_parameters() if w.requires_grad}
        super().__init__(module, trained, attributes)
        self.noise_std, self.prior_std = noise_std, prior_std
        self._anchors = _holder({name: weight.clone() for name, weight in trained.items()})
        device = next(iter(trained.values())).device
        self.register_buffer("_keys", draws.member_keys(seed, members).to(device))
        self.register_buffer("_spreads", spreads.to(device))

    @property
    def anchors(self) -> Tensors:
        """Each trained weight's (members, ...) anchors, by its name in the factory's module."""
        return dict(self._anchors.named_buffers())

    def perturbations(self, ids: Any, outputs: int | None = None) -> Tensor:
        """(members, batch): what each member adds to the targets of the rows with these ids.

        For targets with several `outputs` in a row, it is (members, batch, outputs).
        """
        width = 1 if outputs is None else _checks.whole("outputs", outputs)
        weight = next(iter(self._weights().values()))
        noise = _placed(self._noise(_row_ids(ids), width), weight)
        return noise.squeeze(2) if outputs is None else noise

    def loss(
        self, outputs: Any, targets: Any, ids: Any, rows: int, nll: NLL | None = None
    ) -> Tensor:
        """Σₘ Lₘ / rows, estimated from a minibatch out of `rows` rows.

        Lₘ(θ) = Σₛ (yₛ + wₛₘ − f_θ(xₛ))² / σ² + (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ). `outputs` is (members,
        batch, ...), `targets` is (batch, ...), and `ids` has the rows' (batch,) integer keys. With
        `nll`, a row's term is instead 2 · nll, times a fixed Exp(1) weight for each member.
        """
        ids, rows = _row_ids(ids), _checks.whole("rows", checks.plain(rows))
        if not len(ids):
            raise ValueError("ids must name at least one row")
        if nll is None:
            terms = self._squared_errors(outputs, targets, ids)
        else:
            terms = self._weighted_nlls(outputs, targets, ids, nll)
        return terms.sum() / len(ids) + self._anchor_term() / rows

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, noise_std={self.noise_std}, prior_std={self.prior_std}"

    def _noise(self, ids: Tensor, outputs: int) -> Tensor:
        """(members, batch, outputs): w, drawn on the host so that every device gets the same."""
        return self.noise_std * draws.normal(self._keys.cpu().unsqueeze(1), ids, outputs)

    def _squared_errors(self, outputs: Any, targets: Any, ids: Tensor) -> Tensor:
        """(members, batch, ...): (y + w − f)² / σ²."""
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            raise ValueError("without nll, outputs must be one tensor of floating-point numbers")
        if outputs.shape[:2] != (self.members, len(ids)):
            raise ValueError(
                f"outputs must begin with the axes (members, number of ids) = "
                f"{(self.members, len(ids))}, but have the shape {tuple(outputs.shape)}"
            )
        targets = checks.real("targets", targets, outputs.device, _precision(outputs))
        targets = checks.shaped("targets", targets, outputs.shape[1:], "of one member's outputs")
        noise = _placed(self._noise(ids, targets[0].numel()), targets).view(outputs.shape)
        return ((targets + noise - outputs) / self.noise_std).square()

    def _weighted_nlls(self, outputs: Any, targets: Any, ids: Tensor, nll: NLL) -> Tensor:
        """(members, batch). Twice a Gaussian's nll is (y − f)² / σ², and the weights average 1."""
        if not callable(nll):
            raise ValueError(f"nll must be a function of an output and the targets, not {nll!r}")
        shapes = [tuple(out.shape) for out in tree_leaves(outputs) if isinstance(out, Tensor)]
        has_rows = not shapes or any(len(ids) in shape[1:] for shape in shapes)
        if not has_rows or any(shape[:1] != (self.members,) for shape in shapes):
            raise ValueError(
                f"outputs must begin with an axis of {self.members} members, and have a row for "
                f"each of the {len(ids)} ids, but have the shape {', '.join(map(str, shapes))}"
            )
        for target in _numbers_in(targets):
            if target.ndim and len(ids) not in target.shape:  # Sequences may put time first.
                raise ValueError(
                    f"targets must have a row for each of the {len(ids)} ids, "
                    f"but have the shape {tuple(target.shape)}"
                )
            if target.is_floating_point():
                checks.real("targets", target, target.device, _precision(target))
        each = (own_part(outputs, member) for member in range(self.members))
        values = [checks.tensor("nll's result", nll(output, targets)) for output in each]
        nlls = torch.stack([checks.shaped("nll's result", v, ids.shape, "of ids") for v in values])
        return 2 * _placed(draws.exponential(self._keys.cpu().unsqueeze(1), ids), nlls) * nlls

    def _anchor_term(self) -> Tensor:
        """Σₘ (θₘ − θ₀ₘ)ᵀ Σ₀⁻¹ (θₘ − θ₀ₘ), where Σ₀ has one variance for each weight tensor."""
        anchors, squares = self.anchors, []
        for name, weight in self.module.named_parameters():
            if name in anchors:
                squares.append(_squared_distance(weight, anchors[name]))
            elif weight.requires_grad:
                raise ValueError(
                    f"{name!r} was frozen in the factory, so the members share it and it has no "
                    "anchor; to train it later, leave it trainable there and freeze it afterwards"
                )
        std = self._spreads if self.prior_std is None else self.prior_std
        return (torch.stack(squares) / std / std).sum()


def _squared_distance(weight: Tensor, anchor: Tensor) -> Tensor:
    if weight.is_complex():
        weight, anchor = torch.view_as_real(weight), torch.view_as_real(anchor)
    dtype = _precision(weight)
    return nn.functional.mse_loss(weight.to(dtype), anchor.to(dtype), reduction="sum")


def _row_ids(ids: Any) -> Tensor:
    """(batch,)"""
    keys = checks.integers("ids", ids)
    return checks.shaped("ids", keys, keys.shape[:1] or (1,), "(batch,)")


def _numbers_in(targets: Any) -> list[Tensor]:
    """Of whatever an nll takes."""
    numbers = (t for t in tree_leaves(targets) if isinstance(t, Tensor | np.ndarray | float))
    return [t if isinstance(t, Tensor) else checks.tensor("targets", t) for t in numbers]


def _precision(tensor: Tensor) -> torch.dtype:
    """At least float32, since half precision would round a perturbation or overflow a sum."""
    return torch.promote_types(tensor.dtype, torch.float32).to_real()


def _placed(draws: Tensor, like: Tensor) -> Tensor:
    """The cast comes first, because an Apple GPU has no float64."""
    return draws.to(_precision(like)).to(like.device)


def _holder(tensors: Tensors) -> nn.Module:
    """A module whose buffers have these dotted names."""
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
