"""One member of an agent, as an ordinary module."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ensemble_torch._arrays import Array
from ensemble_torch.heads.layout import Layout
from ensemble_torch.heads.recent import Recent
from ensemble_torch.heads.user_module import UserModule
from ensemble_torch.model.model import Model
from ensemble_torch.nn.buffers import Uncast


class Member(nn.Module):
    """A copy, which later updates do not change. It is differentiable in x and in its parameters.

    It maps (..., features) to (..., arms) expected rewards, or (..., actions, features) candidates
    to (..., actions). An x that is a dict or a tuple may also be given as the arguments themselves.
    If the model has freed some arms, `slots` has each arm's place in it, or −1.
    """

    def __init__(self, model: Model, index: int, slots: Array | None) -> None:
        super().__init__()
        self.slots = slots
        weights, function = model.solver.member(index)
        self.parts: Any = copy.deepcopy((function, model.scaler, model.likelihood))
        """What `forward` needs besides the weights. `fixed` has its tensors as they now are."""
        self.dtypes = {name: weight.dtype for name, weight in weights.items()}
        scaler: Any = self.parts[1]
        own, context = scaler.head.features, scaler.head.traits.context
        self.layouts = scaler.head.traits.layouts or [
            Layout("x", torch.zeros(size)) for size in (own - context, context)[: 1 + bool(context)]
        ]
        is_trained = model.loss.priors.keys() | {"last_layer"}
        for name, weight in weights.items():
            values = weight[0, 0].clone(memory_format=torch.contiguous_format)
            self.register_buffer(_flat(name), values)
            if name in is_trained:
                setattr(self, _flat(name), nn.Parameter(values))
        if scaler.initial:  # Every state of the member must have the same keys.
            none = torch.full_like(scaler.columns.low, torch.inf)
            scaler.codes = (*scaler.codes, none, none.clone())[:2]
        self.fixed = Uncast()
        self.originals: dict[str, Tensor] = {}
        self._hold(scaler=scaler, likelihood=self.parts[2], features=self.parts[0].__self__)  # type: ignore[attr-defined]
        head: Any = scaler.head
        while head is not None:
            self._hold_head(head, f"head{len(self.originals)}")
            head = getattr(head, "inner", None)
        self._bound: tuple[list[Tensor], Any] = [], None
        self._present_parts()

    def forward(self, *args: Any, context: Any = None, **kwargs: Any) -> Tensor:
        x = kwargs or (args[0] if len(args) == 1 else args or torch.empty(0))
        rows, (function, scaler, likelihood) = self._rows(x, context), self._present_parts()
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

    def _hold(self, **owners: Any) -> None:
        """Makes buffers of these objects' tensors, such as the scales. A cast leaves them whole."""
        for owner, part in owners.items():
            for name, value in vars(part).items():
                for place, leaf in enumerate(tree_leaves(value)):
                    if isinstance(leaf, Tensor) and leaf.is_floating_point():
                        own = leaf.clone(memory_format=torch.contiguous_format)
                        self._hold_tensor(f"{owner}/{name}/{place}", leaf, own)

    def _hold_head(self, head: Any, name: str) -> None:
        # It is built, and its factory may be a lambda, which cannot be saved.
        vars(head).update(factory=None, _arguments={})
        self._hold(**{name: head})
        if isinstance(module := getattr(head, "module", None), UserModule):
            # Frozen weights may be large and never change, so they are shared and not saved.
            for key, tensor in module.tensors.items():
                self._hold_tensor(f"{name}/{_flat(key)}", tensor, tensor.detach(), False)
        if hasattr(head, "recent"):
            head.recent = Recent()

    def _hold_tensor(self, key: str, original: Tensor, own: Tensor, is_saved: bool = True) -> None:
        if all(original is not other for other in self.originals.values()):
            self.fixed.register_buffer(key, own, persistent=is_saved)
            self.originals[key] = original

    def _present_parts(self) -> Any:
        """Returns `parts` with the buffers in them, which moving or loading may have replaced."""
        buffers, (known, parts) = [*map(self.fixed.get_buffer, self.originals)], self._bound
        if parts is None or any(map(operator.is_not, buffers, known)):
            memo = dict(zip(map(id, self.originals.values()), buffers, strict=True))
            self._bound = buffers, (parts := copy.deepcopy(self.parts, memo))
        return parts

    def _rows(self, x: Any, context: Any) -> Tensor:
        """(..., features): any context follows each of its candidates."""
        if (context is None) != (len(self.layouts) == 1):
            raise ValueError("context= must be given if, and only if, the head was built with one")
        rows = self.layouts[0].rows("x", x)
        if context is None:
            return rows
        context = self.layouts[1].rows("context", context).to(rows.device)
        context = context.unsqueeze(-2) if context.ndim > 1 else context
        axes = torch.broadcast_shapes(rows.shape[:-1], context.shape[:-1])
        return torch.cat([part.expand(*axes, -1) for part in (rows, context)], -1)


def _flat(name: str) -> str:
    """A module's own tensors cannot have dots in their names."""
    return name.replace(".", "/")
