"""A user's torch module, as a function of stacked weights and flat rows."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map

from ensemble_torch.heads.base import Weights
from ensemble_torch.heads.layout import Layout
from ensemble_torch.nn.calls import Each, Inputs
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.modes import differentiable_recurrence
from ensemble_torch.nn.replica import Replica, dense_buffers
from ensemble_torch.nn.stack import Stack
from ensemble_torch.storage.state import Stateful, replaced
from ensemble_torch.streams import Stream

Factory = Callable[[], nn.Module] | str
"""A function of no arguments that returns a new module, or its name as "file.py:name"."""


class UserModule(Stateful):
    """Calls a user's module on flat rows, with its own weights or with the members'.

    `module` is a copy in evaluation mode. Its tensors never change, so copies of this object share
    them. `layouts` are those of x and of any context. The tensors named in `given` are frozen, and
    the user passes them to `load` again, so a file has only their `checksum`.
    """

    _saved = {"checksum": "checksum", "tensors": "stored", "dropout_stream": "random"}
    _saved |= {"has_training_mode": "has_training_mode"}

    def __init__(self, module: nn.Module, layouts: list[Layout], given: set[str]) -> None:
        self.module, self.layouts, self.given = _twin(module, Tensor.clone).eval(), layouts, given
        self.has_training_mode, self.is_training, self.random = True, False, None
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # The anchors' term makes every gradient dense.
        self._edits_weights = any(getattr(each, "max_norm", None) for each in module.modules())
        self._digest = _digest({name: self.tensors[name] for name in sorted(given)})
        self._ways: dict[str | None, dict[Any, Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "UserModule":
        random, known = copy.deepcopy((self.random, self._ways), memo)
        module = _twin(self.module, lambda tensor: memo.get(id(tensor), tensor))
        return replaced(self, module=module, random=random, _ways=known)

    @property
    def tensors(self) -> Weights:
        return dict(self.module.named_parameters()) | dense_buffers(self.module)

    @property
    def checksum(self) -> str | None:
        return self._digest if self.given else None

    @checksum.setter
    def checksum(self, saved: str | None) -> None:
        if saved not in (None, self.checksum):
            raise ValueError(
                "the head's frozen weights are not those that the agent was saved with; the file "
                "holds only their checksum, so load the same weights into the module first"
            )

    @property
    def stored(self) -> Weights:
        return {name: t.detach() for name, t in self.tensors.items() if name not in self.given}

    @stored.setter
    def stored(self, saved: Weights) -> None:
        """Loads saved tensors into the module.

        If the file holds `given` ones, later files hold them too, since the user's may differ.
        """
        tensors = self.tensors
        for name in saved.keys() & tensors.keys():
            if (shape := saved[name].shape) != tensors[name].shape:
                raise ValueError(f"the module's {name!r} was saved with the shape {tuple(shape)}")
            tensors[name].data = saved[name].to(tensors[name])
        if not self.given.isdisjoint(saved):
            self.given = set()

    def copy_of_module(self) -> nn.Module:
        """Returns a copy of the module that a trial run may change, or add hooks to."""
        shares = not self._edits_weights
        return _twin(
            self.module, lambda t: t if isinstance(t, nn.Parameter) and shares else t.clone()
        )

    def start(self, random: Stream, dtype: torch.dtype | None) -> None:
        self.module.to(random.device, dtype)
        self.random = random  # type: ignore[assignment]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Opens a context in which a gradient step runs in training mode, with seeded dropout.

        Only calls on weights that require gradients are in that mode.
        """
        assert self.random is not None
        self.is_training = self.has_training_mode
        try:
            with seeded(int(self.random.numpy.integers(2**32))):
                yield
        finally:
            self.is_training = False

    @torch.no_grad()
    def try_rows(self, rows: Tensor, module: nn.Module | None = None) -> Tensor:
        """Runs `plain` on a copy or on another build, and explains any failure in a ValueError."""
        try:
            return self.plain(rows, self.copy_of_module() if module is None else module)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            shapes = [tree_map(lambda t: tuple(t.shape), each.example) for each in self.layouts]
            raise ValueError(
                f"the module does not take rows of shape {' and '.join(map(str, shapes))}: "
                f"{error}. For other inputs, pass one row, without a batch axis, as example="
            ) from error

    def plain(self, rows: Tensor, module: nn.Module | None = None) -> Tensor:
        """Runs the module with its own weights, from (rows, features) to (rows, width)."""
        module = self.module if module is None else module
        like = next((w for w in module.parameters() if w.is_floating_point()), rows.float())
        args, kwargs = self._arguments(module, rows.to(like.device), like.dtype)
        with differentiable_recurrence(module.modules()):
            output = module(*args, **kwargs)
        if not isinstance(output, Tensor) or output.shape[:1] != rows.shape[:1]:
            raise ValueError(
                "it must return one tensor with a row for each row of input, so pool a sequence"
            )
        return output.reshape(len(rows), -1)

    def __call__(self, weights: Weights, x: Tensor, tap: str | None = None) -> Tensor:
        """Runs all the members, from (runs, rows, features) to (runs, members, rows, width).

        Buffers may be among the weights, and a call in training mode updates those. With `tap`, the
        result is the input of the layer of that name, followed by the outputs.
        """
        first = next(iter(weights.values()))
        (runs, members), rows = first.shape[:2], x.shape[1]
        trains = self.is_training and any(weight.requires_grad for weight in weights.values())
        own = {name: weight.flatten(0, 1) for name, weight in weights.items()}
        stacked = [name for name, _ in self.module.named_parameters() if name in own]
        if self._edits_weights and not trains:
            own = {name: weight.clone() for name, weight in own.items()}
        for name, buffer in dense_buffers(self.module).items():
            if not (trains and name in own):
                own[name] = own.get(name, buffer).expand(runs * members, *buffer.shape).clone()
        module = Replica(self.module, own, {}).module
        if trains:
            _train(module, has_statistics=rows > 1)
        if tap is not None:
            module, stacked = _Tapped(module, tap), [f"module.{name}" for name in stacked]
        stack = Stack(module, stacked, [{}] * (runs * members), self._ways.setdefault(tap, {}))
        x = x[0] if runs == 1 else x.repeat_interleave(members, 0)
        inputs = self._arguments(self.module, x, first.dtype)
        args, kwargs = inputs if runs == 1 else tree_map(Each, inputs)
        return stack(*args, **kwargs).reshape(runs, members, rows, -1)

    def _arguments(self, module: nn.Module, rows: Tensor, dtype: torch.dtype) -> Inputs:
        """Turns flat rows into the module's positional and keyword arguments.

        A dict gives keywords and a tuple gives arguments. Any context follows the candidate.
        """
        is_plain = all(each.is_real.all() and not each.is_nested for each in self.layouts)
        if len(self.layouts) > 1 and is_plain and not _takes_two_arguments(module):
            return (rows.to(dtype, copy=True),), {}
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        parts = rows.split([layout.size for layout in self.layouts], -1)
        for layout, part in zip(self.layouts, parts, strict=True):
            value = layout.unflatten(part, dtype)
            if isinstance(value, dict) or kwargs:
                kwargs |= value if isinstance(value, dict) else {"context": value}
            else:
                args += value if isinstance(value, tuple) else (value,)
        return args, kwargs


class _Tapped(nn.Module):
    """Wraps a module, so that it returns one layer's input followed by its own output.

    The hook lasts for one call, since a module that always has one cannot run under vmap.
    """

    def __init__(self, module: nn.Module, layer: str) -> None:
        super().__init__()
        self.module, self.layer = module, layer

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        seen: list[Tensor] = []
        layer = self.module.get_submodule(self.layer)
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            output = self.module(*args, **kwargs)
        return torch.cat([part.reshape(len(output), -1) for part in (seen[-1], output)], 1)


def _train(module: nn.Module, has_statistics: bool) -> None:
    """Sets training mode, except in frozen parts, and in BatchNorm if the batch has one row."""
    for layer in module.train().modules():
        weights = [weight.requires_grad for weight in layer.parameters()]
        if (weights and not any(weights)) or (isinstance(layer, _BatchNorm) and not has_statistics):
            layer.eval()


def _twin(module: nn.Module, convert: Callable[[Tensor], Tensor] = Tensor.detach) -> nn.Module:
    """Copies a module, with new tensors that by default share the memory of the original's."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        return copy.deepcopy(module)
    own = {name: convert(buffer).detach() for name, buffer in dense_buffers(module).items()}
    for name, weight in module.named_parameters():
        own[name] = nn.Parameter(convert(weight).detach(), weight.requires_grad)
    return Replica(module, own, {}).module


def _takes_two_arguments(module: nn.Module) -> bool:
    try:
        inspect.signature(module.forward).bind(None, None)
    except (TypeError, ValueError):  # A scripted method has no signature.
        return False
    return True


def _digest(tensors: Weights) -> str:
    """Hashes the tensors' values in float32, so that a cast to float64 changes nothing."""
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()
