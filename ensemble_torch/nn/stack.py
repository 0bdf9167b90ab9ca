"""Runs many members of one module: together where that gives the same result, or else in turn."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import calls, checks, perceptron
from ensemble_torch.nn.calls import Inputs, Result, dense_buffers
from ensemble_torch.nn.joining import joined, own_part, stacked_shapes
from ensemble_torch.nn.replica import Attributes, Replica, Tensors, hooks


class Stack(nn.Module):
    """Runs the members of a module whose tensors are stacked along a first axis.

    `module` has that axis on its buffers and on the parameters named in `stacked`. It is never
    called itself. It holds the tensors, the modes and the hooks, so that whatever torch does to a
    module reaches all the members. It also holds, joined, the plain attributes in which they
    differ, which are at first the given `attributes`.
    """

    def __init__(
        self,
        module: nn.Module,
        stacked: Collection[str],
        attributes: list[Attributes],
        can_stack: dict[Any, bool],
    ) -> None:
        super().__init__()
        self.module, self.members, self._stacked = module, len(attributes), tuple(stacked)
        self._can_stack = can_stack
        """For each set of modes that has been tried, whether the members can run together."""
        self._differing: dict[tuple[str, str], set[Any]] = {}
        """For each attribute in which the members differ, the shapes of its stacked tensors.

        The shapes tell them from a tensor that the user has put there since, to reset it.
        """
        self._keep_attributes(attributes)
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN would pack the weights as if they were one's.
                vars(layer)["flatten_parameters"] = _leave_unpacked

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls every member with these arguments, and stacks the results along a first axis."""
        layers = list(self.module.modules())
        # Under vmap, a hook would be handed tensors that it cannot keep.
        alike = not self._differing and not any(map(hooks, layers))
        rows = perceptron.rows(args, self.members) if alike and not kwargs else None
        if rows is not None and all(map(perceptron.suits, layers)):
            return perceptron.outputs(self.module, rows)
        # Autocast has no effect under vmap, and an export would record the trial.
        if alike and not (_modes.is_autocasting() or torch.compiler.is_exporting()):
            outputs, buffers = self._together_if_possible((args, kwargs))
        else:
            outputs, buffers = self._in_turn((args, kwargs))
        self._keep_buffers(buffers)
        return outputs

    def member(self, index: int) -> nn.Module:
        """Returns one member, with copies of the frozen weights and views of its other tensors."""
        if (index := _checks.whole("member", checks.plain(index), 0)) >= self.members:
            raise ValueError(f"member must be from 0 to {self.members - 1}, not {index}")
        own = {name: buffer[index] for name, buffer in dense_buffers(self.module).items()}
        for name, weight in self.module.named_parameters():
            values = weight.detach()[index] if name in self._stacked else weight.detach().clone()
            own[name] = nn.Parameter(values, weight.requires_grad)
        attributes = tree_map_only(Tensor, Tensor.detach, self._attributes_of(index))
        return Replica(self.module, own, attributes).module

    def extra_repr(self) -> str:
        return f"members={self.members}"

    def __getstate__(self) -> dict[str, Any]:
        """Detaches any tensor that `forward` kept, since it cannot be copied with its graph."""
        module = Replica(self.module, {}, {}).module if self._differing else self.module
        return super().__getstate__() | {"_modules": self._modules | {"module": module}}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts the tensors, as for `to`, but ignores a memory format such as `channels_last`.

        A memory format would take the axis of members for the batch's.
        """

        def convert(tensor: Tensor) -> Tensor:
            return fn(tensor.flatten()).view(tensor.shape) if tensor.ndim > 3 else fn(tensor)

        return super()._apply(convert, recurse)

    def _tensors_of(self, index: int) -> tuple[Tensors, Attributes]:
        """Returns copies of a member's own tensors and attributes, for a trial."""
        stacked = self._weights() | dense_buffers(self.module)
        own = {name: tensor[index].clone() for name, tensor in stacked.items()}
        return own, self._attributes_of(index)

    def _weights(self) -> Tensors:
        weights = dict(self.module.named_parameters())
        return {name: weights[name] for name in self._stacked}

    def _together_if_possible(self, inputs: Inputs) -> Result:
        weights, common = self._weights(), self._common_buffers()
        modes = (layer.training for layer in self.module.modules())
        known = self._can_stack.get(case := (torch.is_grad_enabled(), bool(common), *modes))
        if known or (known is None and calls.can_stack(self.module, weights, common, inputs)):
            self._can_stack[case] = True
            # These arguments may take another branch than the trial's. Other exceptions are not
            # vmap's refusals: a checkpoint ends its second pass with one.
            with suppress(RuntimeError, ValueError, TypeError):
                return calls.together(self.module, weights, common, {}, inputs)
        result = self._in_turn(inputs)
        # Only now is it certain that stacking was at fault, and not the input.
        self._can_stack[case] = False
        return result

    def _common_buffers(self) -> list[str]:
        """Names the frozen layers' buffers if the members agree on them, so those layers run once.

        It is all or none, since vmap misses a BatchNorm's update if only one statistic is stacked.
        """
        buffers = dense_buffers(self.module)
        names = [name for name in buffers if self._is_in_frozen_layer(name)]
        own = [buffers[name] for name in names if not buffers[name].is_meta]
        return names if all(torch.equal(buffer[1:], buffer[:-1]) for buffer in own) else []

    def _is_in_frozen_layer(self, name: str) -> bool:
        path = name.rpartition(".")[0]
        own = [name for name, _ in self.module.get_submodule(path).named_parameters(path)]
        return bool(own) and set(own).isdisjoint(self._stacked)

    def _in_turn(self, inputs: Inputs) -> Result:
        # Unlike `unbind`, this lets a layer edit its weights in place, as `max_norm` does.
        parts = {name: weight.unsafe_split(1) for name, weight in self._weights().items()}
        buffers, outputs, replicas = dense_buffers(self.module), [], []
        for index in range(self.members):
            weights = {name: part[index].squeeze(0) for name, part in parts.items()}
            own = weights | {name: buffer[index].clone() for name, buffer in buffers.items()}
            output, replica = calls.alone(
                self.module, own, self._attributes_of(index), inputs, index
            )
            outputs.append(output)
            replicas.append(replica)
            for name, weight in weights.items():
                _follow_new_data(parts[name][index], weight)
        changed = {key for replica in replicas for key in replica.changes()} | set(self._differing)
        self._keep_attributes([replica.attributes(changed) for replica in replicas])
        return joined(outputs), joined([dense_buffers(replica.module) for replica in replicas])

    def _attributes_of(self, index: int) -> Attributes:
        found = {
            (path, name): own_part(vars(layer)[name], index, shapes)
            for (path, name), shapes in self._differing.items()
            if name in vars(layer := self.module.get_submodule(path))
        }
        return tree_map_only(Tensor, Tensor.clone, found)

    def _keep_attributes(self, attributes: list[Attributes]) -> None:
        """Joins the members' attributes, and stores them on `module`."""
        differing = {}
        for path, name in attributes[0]:
            held = vars(self.module.get_submodule(path))
            value = joined([own[path, name] for own in attributes])
            if shapes := stacked_shapes(value):
                differing[path, name] = shapes
            # A hook may hold the same container.
            if type(old := held.get(name)) is type(value) is list:
                old[:] = value
            elif isinstance(old, dict) and type(old) is type(value):
                old.clear()
                old.update(value)
            else:
                held[name] = value
        self._differing = differing

    def _keep_buffers(self, buffers: Tensors) -> None:
        """Stores the buffers that a call has left.

        Members work on copies of the buffers, so that a call that fails changes nothing.
        """
        for full_name, new in buffers.items():
            path, _, name = full_name.rpartition(".")
            layer = self.module.get_submodule(path)
            if name not in (held := layer._buffers):
                layer.register_buffer(name, None, persistent=False)
            if (old := held[name]) is not None and old.shape == new.shape:
                _overwrite(old, new.detach())
            else:
                held[name] = new.detach().clone()


def _overwrite(buffer: Tensor, values: Tensor) -> None:
    try:
        buffer.copy_(values)
    except RuntimeError:  # Inside a transform such as `torch.func.grad`, a buffer is read-only.
        if not torch.equal(buffer, values):
            raise


def _follow_new_data(stored: Tensor, used: Tensor) -> None:
    """Copies a weight back into the stack if a layer has constrained it by assigning to `.data`."""
    with suppress(RuntimeError):  # A tensor that is being traced has no address.
        if type(used) is Tensor and used.data_ptr() != stored.data_ptr():
            stored.data.copy_(used.data)


def _leave_unpacked() -> None:
    pass
