"""Tests whether the members of a module give the same results together as one at a time."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ensemble_torch.nn import calls
from ensemble_torch.nn.adapting import Needs, Recorder
from ensemble_torch.nn.calls import Inputs
from ensemble_torch.nn.global_random import other_states, seeded, torch_states
from ensemble_torch.nn.replica import Survey, Tensors

_ROUNDING = 0.01  # A GPU's quick float32 products differ between kernels by about a tenth of this.
_HALF_ROUNDING = 0.04  # One ReLU that rounding has switched can move a small network's gradient so.


def needs_for_stacking(
    survey: Survey, weights: Tensors, common: list[str], inputs: Inputs
) -> Needs | None:
    """Returns what the members need to run together, or None if they would then go wrong.

    Under vmap a module can go wrong without an error: for one, `requires_grad` is always false
    there. Nothing is changed, and no random number is used up.
    """
    # An enclosing checkpoint must not count the trial's tensors, which its second pass would lack.
    uncounted = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with seeded(0), warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop itself.
        try:
            with uncounted:
                return _trial(survey, weights, common, inputs)
        except Exception:  # If the fault is the module's own, the loop will raise it.
            return None


def _trial(survey: Survey, weights: Tensors, common: list[str], inputs: Inputs) -> Needs | None:
    """Compares the first member's outputs, buffers and gradients with and without vmap.

    Dropout is turned off. If the results are still random, only shapes and types are compared.
    """
    no_dropout: dict[tuple[str, str], Any] = {
        (path, "training"): False
        for path, layer in survey.layers.items()
        if isinstance(layer, nn.modules.dropout._DropoutNd)
    }
    no_dropout |= {
        (path, "dropout"): layer.dropout and 1e-12  # At 0, it might choose another kernel.
        for path, layer in survey.layers.items()
        if isinstance(layer, nn.MultiheadAttention)
    }
    weights = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}

    def alone(given: Inputs, mode: Any = None) -> list[Tensor]:
        first = {name: own[0].clone() for name, own in (weights | survey.dense_buffers()).items()}
        output, replica = calls.alone(survey, first, no_dropout, given, 0, mode)
        return _with_gradient(_tensors((output, replica.dense_buffers())), weights)

    torch_before, others_before = torch_states(), other_states()
    expected, needs = alone(inputs, recorder := Recorder()), recorder.needs
    if other_states() != others_before:  # All the members would get the same draws.
        return None
    has_drawn = torch_states() != torch_before
    is_random = has_drawn and not _agree(alone(inputs), expected, [0.0] * len(expected))
    if needs.has_attention and not has_drawn:  # Under a mode, a transformer has no fast path.
        expected = alone(inputs)
    stacked = calls.together(survey, weights, common, no_dropout, inputs, needs)
    found = _with_gradient([tensor[0] for tensor in _tensors(stacked)], weights)
    if [(t.dtype, t.shape) for t in found] != [(t.dtype, t.shape) for t in expected]:
        return None
    if is_random or _agree(found, expected, [0.0] * len(found)):
        return needs
    if needs.types is None:
        return None
    # Half precision changes a deep network's gradient by far more. A run without it shows how much.
    with torch._C._DisableAutocast():
        exact = alone(tree_map_only(Tensor, _at_least_float32, inputs))
    slack = [_HALF_ROUNDING + 2 * _gap(*pair) for pair in zip(exact, expected, strict=True)]
    return needs if _agree(found, expected, slack) else None


def _with_gradient(outputs: list[Tensor], weights: Tensors) -> list[Tensor]:
    """Appends, as one vector, the first member's gradient of a random projection of the outputs.

    The projection is fixed. A plain sum would not do, since a sum of probabilities is flat.
    """
    if not (ends := [output for output in outputs if output.requires_grad]):
        return [*outputs, torch.zeros(0, device="cpu")]
    with seeded(0):
        direction = [torch.randn(end.shape, device=end.device).to(end.dtype) for end in ends]
    with torch._C._DisableAutocast():  # As in a user's own backward pass.
        parts = torch.autograd.grad(ends, list(weights.values()), direction, materialize_grads=True)
    return [*outputs, torch.cat([part.to_dense()[0].flatten() for part in parts])]


def _agree(found: list[Tensor], expected: list[Tensor], slack: list[float]) -> bool:
    each = zip(found, expected, slack, strict=True)
    return all(_gap(one, other) <= _ROUNDING + own for one, other, own in each)


def _gap(found: Tensor, expected: Tensor) -> float:
    """Returns the distance between two tensors, as a share of the second's size."""
    found, expected = (_at_least_float32(own.detach() + 0.0) for own in (found, expected))
    gap, size = (part.nan_to_num(0, 0, 0).norm() for part in (found - expected, expected))
    return 0.0 if gap.is_meta else float(gap / (size + _ROUNDING**2))


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if leaf is not None]
