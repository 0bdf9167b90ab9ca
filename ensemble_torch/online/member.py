"""One member of an agent, as an ordinary module."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ensemble_torch._arrays import Array
from ensemble_torch.heads.layout import Layout
from ensemble_torch.model.model import Model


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
        parts = copy.deepcopy((function, model.scaler, model.likelihood))
        self.function, self.scaler, self.likelihood = parts
        self.device, self.dtypes = model.device, {name: w.dtype for name, w in weights.items()}
        head: Any = self.scaler.head
        self.layouts = head.traits.layouts or [
            Layout("x", torch.zeros(size))
            for size in (head.features - head.traits.context, head.traits.context)[
                : 1 + bool(head.traits.context)
            ]
        ]
        is_trained = model.loss.priors.keys() | {"last_layer"}
        for name, weight in weights.items():
            own = weight[0, 0].clone()
            self.register_buffer(_flat(name), own)
            if name in is_trained:
                setattr(self, _flat(name), nn.Parameter(own))
        self._expose(scaler=self.scaler, likelihood=self.likelihood, features=parts[0].__self__)  # type: ignore[attr-defined]
        while (
            head is not None
        ):  # It is built, and its factory may be a lambda, which cannot be saved.
            vars(head).update(factory=None, _arguments={})
            head = getattr(head, "inner", None)

    def forward(self, *args: Any, context: Any = None, **kwargs: Any) -> Tensor:
        x = kwargs or (args[0] if len(args) == 1 else args or torch.empty(0))
        rows = self._rows(x, context)
        weights = {
            name: getattr(self, _flat(name)).to(self.device, dtype)[None, None]
            for name, dtype in self.dtypes.items()
        }
        table = rows.reshape(1, rows.shape[:-1].numel(), rows.shape[-1]).to(self.device)
        outputs = self.function(weights, self.scaler.embed(self.scaler.encode(table)))
        rewards = self.scaler.to_reward(self.likelihood.mean(outputs[0].double()))
        if self.slots is not None:
            rewards = torch.constant_pad_nd(rewards, (0, 1), torch.nan)[..., self.slots]
        arms = () if self.scaler.head.arms is None else rewards.shape[2:]
        return rewards.reshape((*rows.shape[:-1], *arms)).to(rows.device)

    def _expose(self, **parts: Any) -> None:
        """Their tensors, such as the scales, belong in the `state_dict` too."""
        for owner, part in parts.items():
            for name, value in vars(part).items():
                for place, leaf in enumerate(tree_leaves(value)):
                    if isinstance(leaf, Tensor) and leaf.is_floating_point():
                        self.register_buffer(f"{owner}/{name}/{place}", leaf)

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
