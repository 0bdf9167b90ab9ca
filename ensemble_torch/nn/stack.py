"""Runs many members of one module: together where that gives the same result, or else in turn."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import calls, checks, host, perceptron
from ensemble_torch.nn.adapting import Needs
from ensemble_torch.nn.calls import Inputs, Result
from ensemble_torch.nn.joining import joined, own_part, stacked_shapes
from ensemble_torch.nn.replica import Attributes, Replica, Survey, Tensors, dense_buffers
from ensemble_torch.nn.trial import needs_for_stacking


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
        ways: dict[Any, Needs | None],
    ) -> None:
        super().__init__()
        self.module, self.members, self._stacked = module, len(attributes), tuple(stacked)
        self._ways = ways
        """For each set of modes that has been tried, how the members run together, if they can."""
        self._common: tuple[Any, list[str]] = None, []
        """The buffers' `_versions` after the latest call, and those on which the members agreed."""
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
        rows = None if self._differing or kwargs else perceptron.rows(args, self.members)
        if rows is not None and perceptron.suits(self.module):
            return perceptron.outputs(self.module, rows)
        return self._call_members((args, kwargs))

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
        fresh: dict[str, Any] = {"_ways": {}, "_common": (None, [])}
        return super().__getstate__() | fresh | {"_modules": self._modules | {"module": module}}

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

    def _call_members(self, inputs: Inputs) -> Any:
        survey, common = Survey(self.module), list[str]()
        # Under vmap, a hook would be handed tensors that it cannot keep. An export would record
        # the trial.
        if self._differing or survey.hooked or _modes.is_exporting():
            outputs, buffers = self._in_turn(survey, inputs)
        else:
            (outputs, buffers), common = self._together_if_possible(survey, inputs)
        self._keep_buffers(survey, buffers)
        if buffers and not _modes.is_exporting():
            vars(self)["_common"] = _versions(survey.dense_buffers()), common
        return outputs

    def _together_if_possible(self, survey: Survey, inputs: Inputs) -> tuple[Result, list[str]]:
        """Returns the members' result, and the buffers on which they are sure to agree after it."""
        weights, common = self._weights(), self._common_buffers(survey)
        modes = (layer.training for layer in survey.layers.values())
        case = torch.is_grad_enabled(), _modes.autocast_types(), bool(common), *modes
        is_new = case not in self._ways
        needs = needs_for_stacking(survey, weights, common, inputs) if is_new else self._ways[case]
        if needs is not None:
            self._ways[case] = needs
            # These arguments may take another branch than the trial's. Other exceptions are not
            # vmap's refusals: a checkpoint ends its second pass with one.
            with suppress(RuntimeError, ValueError, TypeError):
                return calls.together(survey, weights, common, {}, inputs, needs), common
        result = self._in_turn(survey, inputs)
        # Only now is it certain that stacking was at fault, and not the input.
        self._ways[case] = None
        return result, []

    def _common_buffers(self, survey: Survey) -> list[str]:
        """Names the frozen layers' buffers if the members agree on them, so those layers run once.

        It is all or none, since vmap misses a BatchNorm's update if only one statistic is stacked.
        A GPU's buffers are compared only if something else has written to them since the last call.
        """
        if not (buffers := survey.dense_buffers()):
            return []
        versions, common = self._common
        if versions == _versions(buffers) and not host.is_readable(next(iter(buffers.values()))):
            return common
        names = [name for name in buffers if self._is_in_frozen_layer(name)]
        own = [buffers[name] for name in names if not buffers[name].is_meta]
        return names if all(torch.equal(buffer[1:], buffer[:-1]) for buffer in own) else []

    def _is_in_frozen_layer(self, name: str) -> bool:
        path = name.rpartition(".")[0]
        own = [name for name, _ in self.module.get_submodule(path).named_parameters(path)]
        return bool(own) and set(own).isdisjoint(self._stacked)

    def _in_turn(self, survey: Survey, inputs: Inputs) -> Result:
        weights = self._weights()
        buffers = {name: buffer.clone() for name, buffer in survey.dense_buffers().items()}
        parts = {name: _unbound(own) for name, own in (weights | buffers).items()}
        outputs, replicas, left, is_in_place = [], [], [], True
        for index in range(self.members):
            own = {name: part[index] for name, part in parts.items()}
            places = _addresses(own)
            output, replica = calls.alone(survey, own, self._attributes_of(index), inputs, index)
            outputs.append(output)
            replicas.append(replica)
            left.append(after := replica.dense_buffers())
            is_in_place &= bool(places) and after.keys() == buffers.keys()
            is_in_place &= all(buffer is own.get(name) for name, buffer in after.items())
            for name, _ in _addresses(own).items() - places.items():
                # The layer has assigned to `.data`, as it may to constrain a weight.
                is_in_place &= name in weights
                if name in weights:
                    weights[name].data[index].copy_(own[name].data)
        changed = {key for replica in replicas for key in replica.changes()} | set(self._differing)
        self._keep_attributes([replica.attributes(changed) for replica in replicas])
        return joined(outputs), buffers if is_in_place else joined(left)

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

    def _keep_buffers(self, survey: Survey, buffers: Tensors) -> None:
        """Stores the buffers that a call has left.

        Members work on copies of the buffers, so that a call that fails changes nothing.
        """
        olds, news = [], []
        for full_name, new in buffers.items():
            path, _, name = full_name.rpartition(".")
            if name not in (held := survey.layers[path]._buffers):
                survey.layers[path].register_buffer(name, None, persistent=False)
            if (old := held[name]) is not None and old.shape == new.shape:
                olds.append(old)
                news.append(new.detach())
            else:
                held[name] = new.detach().clone()
        try:
            if olds:
                torch._foreach_copy_(olds, news)
        except RuntimeError:  # Inside a transform such as `torch.func.grad`, a buffer is read-only.
            if not all(map(torch.equal, olds, news)):
                raise


def _unbound(stacked: Tensor) -> Sequence[Tensor]:
    """Returns each member's part. Unlike `unbind`, it lets `max_norm` and the like edit them."""
    # This takes no operation for each member, but fails on an embedding's sparse gradient.
    if stacked.ndim not in (1, 3) and stacked.numel() and stacked.is_contiguous():
        return stacked.flatten(0, 1).unsafe_split(stacked.shape[1])
    return [part.squeeze(0) for part in stacked.unsafe_split(1)]


def _versions(tensors: Tensors) -> list[tuple[int, int]]:
    """Returns what changes when one of these tensors is replaced or written to."""
    return [(id(own), 0 if own.is_inference() else own._version) for own in tensors.values()]


def _addresses(tensors: Tensors) -> dict[str, int]:
    with suppress(RuntimeError):  # A tensor that is being traced has no address.
        return {name: own.data_ptr() for name, own in tensors.items() if type(own) is Tensor}
    return {}


def _leave_unpacked() -> None:
    pass
