"""Adapts torch's functions to vmap: it makes autocast's casts, and picks the plain attention.

vmap splits a layer into parts before autocast sees it, so their types would differ. And which
functions autocast casts depends on the device and on torch's version. So a `Recorder` notes the
types that one member gets under the real autocast, and an `Adapter` gives all the members those.
"""

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Beyond this, the members' attention matrices would take much memory, which a fused kernel saves.
_LONGEST = 256
_LONGEST_ON_A_CPU = 32  # Its fused kernel is quicker from here on, but has no dropout.
# They take an input of lower precision than their weights, except under vmap.
_NORMS = {
    *(functional.batch_norm, functional.instance_norm, functional.group_norm),
    *(functional.layer_norm, functional.rms_norm),
}
Signature = tuple[Any, ...]


class Needs(NamedTuple):
    """What a module needs in order to run under vmap."""

    types: dict[Signature, tuple[torch.dtype, ...]] | None = None
    """The types of each call's real results, if any call was under autocast."""
    has_attention: bool = False

    def any(self) -> bool:
        return self.types is not None or self.has_attention


class Recorder(TorchFunctionMode):
    """Finds a module's `Needs` while one member runs."""

    def __init__(self) -> None:
        super().__init__()
        self._types: dict[Signature, tuple[torch.dtype, ...]] = {}
        self._has_autocast = self._has_attention = False

    @property
    def needs(self) -> Needs:
        return Needs(self._types if self._has_autocast else None, self._has_attention)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        self._has_attention |= function in _PLAIN_ATTENTION
        if signature := _signature(function, args, kwargs):
            self._has_autocast = True
            self._types[signature] = tuple(tensor.dtype for tensor in _reals([result]))
        return result


class Adapter(TorchFunctionMode):
    """Meets a module's `Needs` while the members run under vmap.

    A call that was not recorded raises RuntimeError, as vmap's own refusals do.
    """

    def __init__(self, needs: Needs) -> None:
        super().__init__()
        self._types = needs.types

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, run = kwargs or {}, _PLAIN_ATTENTION.get(function, function)
        if self._types is None or not (signature := _signature(function, args, kwargs)):
            return run(*args, **kwargs)
        if (types := self._types.get(signature)) is None:
            raise RuntimeError(f"the trial did not see what autocast does to {function}")
        if types and any(tensor.dtype != types[0] for tensor in _reals([*args, *kwargs.values()])):
            # Autocast casts a function's inputs to the type of its result.
            dtype = torch.promote_types(types[0], torch.float32) if function in _NORMS else types[0]
            cast = _applied(lambda tensor: tensor.to(dtype) if tensor.ndim else tensor)
            args, kwargs = map(cast, args), {name: cast(value) for name, value in kwargs.items()}
        # It is off only here, so that the module's own code still sees that it is on.
        with torch._C._DisableAutocast():
            result = run(*args, **kwargs)
        if all(tensor.dtype == own for tensor, own in zip(_reals([result]), types, strict=False)):
            return result
        wanted = iter(types)
        return _applied(lambda tensor: tensor.to(next(wanted)))(result)


def _signature(function: Any, args: Any, kwargs: dict[str, Any]) -> Signature | None:
    """Returns all that decides the types of a call's results, or None if autocast has no part."""
    values = [*args, *kwargs.values()]
    if not (reals := _reals(values)):
        return None
    device = max(reals, key=Tensor.dim).device.type  # A single number may be on the host.
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return None
    named = (value for value in values if isinstance(value, torch.dtype))
    kinds = dict.fromkeys((tensor.dtype, not tensor.ndim) for tensor in reals)
    return function, torch.get_autocast_dtype(device), *kinds, *named


def _reals(values: Iterable[Any]) -> list[Tensor]:
    """Returns the floating-point tensors among these values, and in their lists and tuples."""
    parts = (part for v in values for part in (v if isinstance(v, list | tuple) else (v,)))
    return [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]


def _applied(change: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    """Returns a function that changes the `_reals` in one value."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple) and _reals([value]):
            return type(value)([changed(part) for part in value])
        return change(value) if isinstance(value, Tensor) and value.is_floating_point() else value

    return changed


def _plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Attends by the plain kernel, which is made of operations that vmap knows on every device.

    The fused kernels take four axes at most, so this adds two. `sdpa_kernel` would be simpler, but
    it changes the choice for every thread.
    """
    if key.shape[-2] > (_LONGEST_ON_A_CPU if key.is_cpu and not dropout_p else _LONGEST):
        raise RuntimeError("the sequence is so long that the members are better run in turn")
    query, key, value = (part[None, None] for part in (query, key, value))
    attend = functional.scaled_dot_product_attention
    return attend(query, key, value, attn_mask, dropout_p, *args, **kwargs)[0, 0]


def _with_plain_attention(function: Any) -> FunctionType:
    """Copies a function of torch's that attends inside, where no mode can see its calls."""
    names = function.__globals__ | {"scaled_dot_product_attention": _plain_attention}
    names[function.__name__] = FunctionType(function.__code__, names, None, function.__defaults__)
    return names[function.__name__]  # It passes itself by name to any other mode.


_PLAIN_ATTENTION: dict[Any, Any] = {
    functional.scaled_dot_product_attention: _plain_attention,
    (_MULTI_HEAD := functional.multi_head_attention_forward): _with_plain_attention(_MULTI_HEAD),
}
