"""Arithmetic for a training step, in NumPy on the host and in tensors on any other device.

Reading a tensor makes a GPU wait, and stops a step from being captured. But on the CPU, a step's
many small sums are several times quicker in NumPy. So they are written once, for either type.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _modes


def is_readable(tensor: Tensor) -> bool:
    """Returns whether its values can be read for free, without being missed by a trace."""
    return tensor.is_cpu and not _modes.is_traced()


def values(tensor: Tensor, as_array: bool) -> Any:
    """Returns a tensor's memory with no gradient, and as an array if so asked."""
    return tensor.detach().numpy() if as_array else tensor.detach()


def as_tensor(value: Any, like: Tensor) -> Tensor:
    """Returns numbers, an array or a tensor in the dtype and on the device of `like`."""
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def stack(parts: Any) -> Any:
    """Stacks tensors, or else arrays or numbers, along a new first axis."""
    return torch.stack(tuple(parts)) if isinstance(parts[0], Tensor) else np.array(parts)


def ratios(numbers: Any, divisors: list[float], as_array: bool) -> Any:
    """Divides tensors of one number each, and returns the results as one vector."""
    if as_array:
        return np.array([number.item() for number in numbers]) / divisors
    return torch.stack(torch._foreach_div(numbers, divisors))


def scaled(tensors: Any, factor: Any) -> tuple[Any, float]:
    """Returns tensors and a number whose product is tensors × factor.

    A factor on the host is left for the next operation, which saves a pass over the tensors.
    """
    if isinstance(factor, Tensor):
        return torch._foreach_mul(tensors, factor), 1.0
    return tensors, float(factor)


def mean(rows: Any) -> Any:
    """Averages over the first axis, several times quicker than NumPy's own `mean`."""
    return rows.mean(0) if isinstance(rows, Tensor) else np.add.reduce(rows) / len(rows)


def extremes(rows: Any) -> tuple[Any, Any]:
    """Returns the least and the most along the first axis."""
    return rows.aminmax(dim=0) if isinstance(rows, Tensor) else (rows.min(0), rows.max(0))


def larger(one: Any, other: Any) -> Any:
    """Returns the entrywise maximum. If either is a tensor, `one` must be."""
    return one.clamp(min=other) if isinstance(one, Tensor) else np.maximum(one, other)


def smaller(one: Any, other: Any) -> Any:
    return one.clamp(max=other) if isinstance(one, Tensor) else np.minimum(one, other)


def clip(value: Any, least: Any, most: Any) -> Any:
    if isinstance(value, Tensor) and isinstance(least, Tensor) is isinstance(most, Tensor):
        return value.clamp(least, most)
    return smaller(larger(value, least), most)


def divided(top: Any, bottom: Any) -> Any:
    """Returns top / bottom. Torch's operator would take two operations if `top` is a number."""
    return torch.div(top, bottom) if isinstance(bottom, Tensor) else top / bottom


def plus_product(value: Any, one: Any, other: Any, factor: float = 1.0) -> Any:
    """Returns value + factor × one × other."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.addcmul(value, one, other, value=factor)
    return value + one * (factor * other)


def dot(matrix: Any, vector: Any, factor: float) -> Any:
    """Returns factor × matrix @ vector, in the operands' precision even under autocast."""
    if not isinstance(matrix, Tensor):
        return factor * (matrix @ vector)
    with torch._C._DisableAutocast():
        return torch.addmv(matrix[:, 0], matrix, vector, beta=0, alpha=factor)


def median_with_one(pair: Any) -> Any:
    """Returns the number between these two that is nearest to 1."""
    if isinstance(pair, Tensor):
        return torch.constant_pad_nd(pair, (0, 1), 1.0).sort().values[1]
    return sorted([*pair, 1.0])[1]


def mix(old: Any, new: Any, rate: Any) -> Any:
    """Moves a running mean by the share `rate` of the way to a new value."""
    return torch.lerp(old, new, rate) if isinstance(old, Tensor) else old + rate * (new - old)


def store_if_finite(
    buffers: list[Tensor], parts: list[Any], pooled: Callable[[Tensor], Tensor] | None
) -> None:
    """Fills the buffers with these parts, one after another, unless a value has overflowed.

    `pooled`, if it is given, is first applied to all the values as one vector.
    """
    if isinstance(parts[0], Tensor):
        parts = [p if isinstance(p, Tensor) else parts[0].new_full((), p) for p in parts]
        new: Any = torch.cat([part.reshape(-1) for part in parts])
    else:
        new = np.concatenate(parts, axis=None)
    new, start = pooled(as_tensor(new, buffers[0])) if pooled else new, 0
    if isinstance(new, Tensor):
        is_finite = torch.linalg.vector_norm(new, torch.inf) < torch.inf
        for buffer, part in zip(buffers, new.split([b.numel() for b in buffers]), strict=True):
            torch.where(is_finite, part.view(buffer.shape), buffer, out=buffer)
    elif abs(new).max() <= torch.finfo(buffers[0].dtype).max:
        for buffer in buffers:
            buffer.numpy()[...] = new[start : (start := start + buffer.numel())].reshape(
                buffer.shape
            )
