"""Runs many members of one module: together under `torch.vmap`, or else one after another."""

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import perceptron
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.replica import Attributes, Replica, Tensors

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's positional and keyword arguments."""
Result = tuple[Any, Tensors]
"""The outputs of a call, and the buffers after it. Both have a first axis of members."""


class PerMember(list[Any]):
    """An output that is not a tensor, such as a distribution, once for each member."""


class Stack(nn.Module):
    """`module` has a first axis of members on its buffers and on the parameters named in `stacked`.

    It is never called itself. It holds the tensors, the modes and the hooks, so that whatever torch
    does to a module reaches all the members. `attributes` has what else each member keeps.
    """

    def __init__(
        self, module: nn.Module, stacked: Collection[str], attributes: list[Attributes]
    ) -> None:
        super().__init__()
        self.module, self.members = module, len(attributes)
        self._stacked, self._attributes = tuple(stacked), attributes
        self._can_stack: dict[tuple[bool, ...], bool] = {}
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN would pack the weights as if they were one's.
                vars(layer)["flatten_parameters"] = _leave_unpacked

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns for these arguments, with a first axis of members."""
        return self._run((args, kwargs))

    def member(self, index: int) -> nn.Module:
        """One member as a module of the factory's own class, which shares the ensemble's memory."""
        if _checks.whole("member", index := _checks.plain(index), 0) >= self.members:
            raise ValueError(f"member must be from 0 to {self.members - 1}, not {index}")
        own: Tensors = {name: buffer[index] for name, buffer in self.module.named_buffers()}
        for name, weight in self._weights().items():
            own[name] = nn.Parameter(weight.detach()[index], weight.requires_grad)
        return Replica(self.module, own, _detached(self._attributes[index])).module

    def extra_repr(self) -> str:
        return f"members={self.members}"

    def __getstate__(self) -> dict[str, Any]:
        """A tensor that `forward` kept cannot be copied together with its graph."""
        return super().__getstate__() | {"_attributes": _detached(self._attributes)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A memory format would take the axis of members for the batch's, so it is kept out."""

        def convert(tensor: Tensor) -> Tensor:
            return fn(tensor.flatten()).view(tensor.shape) if tensor.ndim > 3 else fn(tensor)

        return super()._apply(convert, recurse)

    def _weights(self) -> Tensors:
        weights = dict(self.module.named_parameters())
        return {name: weights[name] for name in self._stacked}

    def _run(self, inputs: Inputs, each: bool = False) -> Any:
        """With `each`, input tensors have a first axis of members, as separate runs' rows do."""
        layers, (args, kwargs) = list(self.module.modules()), inputs
        # Under vmap, a hook would be handed tensors that it cannot keep.
        alike = not any(self._attributes) and not any(map(_has_hooks, layers))
        x = args[0] if len(args) == 1 and not kwargs else None
        is_table = isinstance(x, Tensor) and x.layout is torch.strided and x.ndim == 2 + each
        if alike and is_table and all(map(perceptron.suits, layers)):
            return perceptron.outputs(self.module, args[0].expand(self.members, -1, -1))
        # Autocast has no effect under vmap, and an export would record the trial.
        if alike and not (_modes.is_autocasting() or torch.compiler.is_exporting()):
            mode = (torch.is_grad_enabled(), *(layer.training for layer in layers))
            outputs, buffers = self._together_if_possible(mode, inputs, each)
        else:
            outputs, buffers = self._in_turn(inputs, each)
        self._keep(buffers)
        return outputs

    def _together_if_possible(self, mode: tuple[bool, ...], inputs: Inputs, each: bool) -> Result:
        if self._can_stack.get(mode) or (
            mode not in self._can_stack and self._passes_trial(inputs, each)
        ):
            self._can_stack[mode] = True
            with suppress(Exception):  # These arguments may take another branch than the trial's.
                return self._together(self._weights(), inputs, each)
        result = self._in_turn(inputs, each)
        # Only now is it certain that stacking was at fault, and not the input.
        self._can_stack[mode] = False
        return result

    def _passes_trial(self, inputs: Inputs, each: bool) -> bool:
        """Whether a stacked pass works, backward too, with no operation that vmap must emulate."""
        with seeded(0), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")
            try:
                weights = {n: w.detach().requires_grad_() for n, w in self._weights().items()}
                outputs = tree_leaves(self._together(weights, inputs, each)[0])
                if ends := [end for end in outputs if end is not None and end.requires_grad]:
                    ones = [torch.ones_like(end) for end in ends]
                    torch.autograd.grad(ends, list(weights.values()), ones, allow_unused=True)
            except Exception:  # If the fault is the module's own, the loop will raise it.
                return False
        return True

    def _together(self, weights: Tensors, inputs: Inputs, each: bool) -> Result:
        leaves, layout = tree_flatten(inputs)
        own_inputs = {n: leaf for n, leaf in enumerate(leaves) if each and isinstance(leaf, Tensor)}
        shown: list[Any] = []

        def one_member(tensors: Tensors, own: dict[int, Tensor]) -> tuple[list[Tensor], Tensors]:
            given = [own.get(place, leaf) for place, leaf in enumerate(leaves)]
            output, replica = self._call(tensors, {}, tree_unflatten(given, layout))
            if replica.changes():
                raise RuntimeError("the module keeps something, so each member needs its own call")
            shown[:] = tree_flatten(output)
            tensors_out = [leaf for leaf in shown[0] if leaf is not None]  # vmap refuses None.
            return tensors_out, dict(replica.module.named_buffers())

        stacked = weights | {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        outputs, buffers = torch.vmap(one_member, randomness="different")(stacked, own_inputs)
        filled = [None if leaf is None else outputs.pop(0) for leaf in shown[0]]
        return tree_unflatten(filled, shown[1]), buffers

    def _in_turn(self, inputs: Inputs, each: bool) -> Result:
        # Unlike `unbind`, this lets a layer edit its weights in place, as `max_norm` does.
        parts = {name: weight.unsafe_split(1) for name, weight in self._weights().items()}
        results, attributes = [], []
        for index, kept in enumerate(self._attributes):
            own = {name: part[index].squeeze(0) for name, part in parts.items()}
            own |= {name: buffer[index].clone() for name, buffer in self.module.named_buffers()}
            given = own_part(inputs, index) if each else inputs
            output, replica = self._call(own, kept, given)
            results.append((output, dict(replica.module.named_buffers())))
            attributes.append(replica.changes())
        joined: Result = tree_map(_joined, *results)
        self._attributes = attributes
        return joined

    def _call(self, tensors: Tensors, kept: Attributes, inputs: Inputs) -> tuple[Any, Replica]:
        """A layer may work in place, so the member gets a copy of the inputs."""
        replica, (args, kwargs) = Replica(self.module, tensors, kept), _copied(inputs)
        return replica.module(*args, **kwargs), replica

    def _keep(self, buffers: Tensors) -> None:
        """Members work on copies of the buffers, so that a call that fails changes nothing."""
        for full_name, new in buffers.items():
            path, _, name = full_name.rpartition(".")
            layer = self.module.get_submodule(path)
            if name not in layer._buffers:
                layer.register_buffer(name, None, persistent=False)
            if (old := layer._buffers[name]) is not None and old.shape == new.shape:
                _overwrite(old, new.detach())
            else:
                layer._buffers[name] = new.detach().clone()


def own_part(stacked: Any, member: int) -> Any:
    """One member's share of nested values that have a first axis of members."""
    return tree_map_only((Tensor, PerMember), itemgetter(member), stacked)


def _joined(*values: Any) -> Any:
    if isinstance(values[0], Tensor):
        return torch.stack(values)
    return None if all(value is None for value in values) else PerMember(values)


def _overwrite(buffer: Tensor, values: Tensor) -> None:
    try:
        buffer.copy_(values)
    except RuntimeError:  # Inside a transform such as `torch.func.grad`, a buffer is read-only.
        if not torch.equal(buffer, values):
            raise


def _copied(inputs: Inputs) -> Inputs:
    return tree_map_only(Tensor, Tensor.clone, inputs)


def _detached(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, tree)


def _has_hooks(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )


def _leave_unpacked() -> None:
    pass
