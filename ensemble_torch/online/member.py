"""One member of an agent, as an ordinary module."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ensemble_torch._arrays import Array
from ensemble_torch.heads.layout import Layout
from ensemble_torch.heads.recent import Recent
from ensemble_torch.heads.user_module import UserModule
from ensemble_torch.model.model import Model
from ensemble_torch.nn.buffers import Uncast


class Member(nn.Module):
    """Copies one member, as a module that is differentiable in x and in its parameters.

    It maps (..., features) to (..., arms) expected rewards, or (..., actions, features) candidates
    to (..., actions). An x that is a dict or a tuple may also be given as the arguments themselves.
    If the model has freed some arms, `slots` has each arm's place in it, or −1.
    """

    def __init__(self, model: Model, index: int, slots: Array | None) -> None:
        super().__init__()
        self.slots = slots
        weights, function = model.acting.predictor.member(index)
        parts: Any = copy.deepcopy((function, model.acting.scaler, model.acting.likelihood))
        self.parts = _, scaler, likelihood = parts
        """What `forward` needs besides the weights. Their tensors are the buffers of `fixed`."""
        self.dtypes = {name: weight.dtype for name, weight in weights.items()}
        own, context = scaler.head.features, scaler.head.traits.context
        self.layouts = scaler.head.traits.layouts or [
            Layout("x", torch.zeros(size)) for size in (own - context, context)[: 1 + bool(context)]
        ]
        is_trained = model.loss.priors.keys() | {"last_layer"}
        for name, weight in weights.items():
            self.register_buffer(_flat(name), values := _compact(weight[0, 0]))
            if name in is_trained:
                setattr(self, _flat(name), nn.Parameter(values))
        # Every state of the member must have the same keys, however much the agent had learned.
        if scaler.initial:
            none = torch.full_like(scaler.columns.low, torch.inf)
            scaler.codes = (*scaler.codes, none, none)[:2]
        base = torch.as_tensor(likelihood.base, dtype=model.loss.dtype, device=model.device)
        likelihood.std, likelihood.base = 1.0, base.reshape(1, 1, 1)
        for part in _owners(parts):
            _make_portable(part)
        self.fixed = Uncast()
        for key, tensor, is_saved in _tensors(parts):
            self.fixed.register_buffer(key, tensor.detach(), is_saved)
        self.register_load_state_dict_post_hook(_use_buffers)
        _use_buffers(self)

    def forward(self, *args: Any, context: Any = None, **kwargs: Any) -> Tensor:
        """Returns the expected rewards for x, in the user's units."""
        x = kwargs or (args[0] if len(args) == 1 else args or torch.empty(0))
        rows, (function, scaler, likelihood) = self._rows(x, context), self.parts
        weights = {
            name: getattr(self, _flat(name)).to(dtype)[None, None]
            for name, dtype in self.dtypes.items()
        }
        table = rows.reshape(1, rows.shape[:-1].numel(), rows.shape[-1])
        table = table.to(next(iter(weights.values())).device)
        outputs = function(weights, scaler.embed(scaler.encode(table)))
        rewards = scaler.to_reward(likelihood.mean(outputs[0].double()))
        if self.slots is not None:
            rewards = torch.constant_pad_nd(rewards, (0, 1), torch.nan)[..., self.slots]
        arms = () if scaler.head.arms is None else rewards.shape[2:]
        rewards = rewards.reshape((*rows.shape[:-1], *arms))
        return rewards if rewards.is_meta else rewards.to(rows.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        _use_buffers(super()._apply(fn, recurse))
        return self

    def _rows(self, x: Any, context: Any) -> Tensor:
        """Flattens x to (..., features) rows, in which any context follows each candidate."""
        if (context is None) != (len(self.layouts) == 1):
            raise ValueError("context= must be given if, and only if, the head was built with one")
        rows = self.layouts[0].rows("x", x)
        if context is None:
            return rows
        context = self.layouts[1].rows("context", context).to(rows.device)
        context = context.unsqueeze(-2) if context.ndim > 1 else context
        axes = torch.broadcast_shapes(rows.shape[:-1], context.shape[:-1])
        return torch.cat([part.expand(*axes, -1) for part in (rows, context)], -1)


def _use_buffers(member: Member, *_: Any) -> None:
    """Puts the buffers into the member's parts, after moving or loading may have replaced them."""
    memo = {id(old): member.fixed.get_buffer(key) for key, old, _ in _tensors(member.parts)}
    member.parts = copy.deepcopy(member.parts, memo)


def _owners(parts: Any) -> list[Any]:
    """Returns the objects that hold tensors: the features, scaler, likelihood and nested heads."""
    function, scaler, likelihood = parts
    owners = [function.__self__, scaler, likelihood, scaler.head]
    while hasattr(owners[-1], "inner"):
        owners.append(owners[-1].inner)
    return list(dict.fromkeys(owners))


def _make_portable(part: Any) -> None:
    """Drops what cannot be saved, and gives each tensor its own memory, as safetensors demands."""
    own = vars(part)
    own |= {name: None for name in ("factory", "_arguments") if name in own}  # Perhaps a lambda.
    own |= {"recent": Recent()} if "recent" in own else {}
    for name, value in own.items():
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            own[name] = tree_map_only(Tensor, _compact, value)


def _tensors(parts: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """Yields a name for each of the parts' tensors, the tensor, and whether it is to be saved."""
    for index, part in enumerate(_owners(parts)):
        for name, value in vars(part).items():
            path = f"{type(part).__name__}{index}/{name}"
            if isinstance(value, UserModule):  # Its frozen weights may be large, and never change.
                yield from ((f"{path}/{_flat(key)}", t, False) for key, t in value.tensors.items())
            for place, leaf in enumerate(tree_leaves(value)):
                if isinstance(leaf, Tensor):
                    yield f"{path}/{place}", leaf, leaf.is_floating_point()


def _compact(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _flat(name: str) -> str:
    """Replaces the dots in a name, which a module's own tensors cannot have."""
    return name.replace(".", "/")
