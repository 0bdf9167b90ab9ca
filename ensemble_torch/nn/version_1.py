"""Brings a state dict of release 0.3.0 up to date as it is loaded."""

from typing import Any

from torch import nn

from ensemble_torch.nn.buffers import Constant


def upgrade(state: dict[str, Any], prefix: str, **lacking: nn.Module) -> bool:
    """Converts the integer keys in place, and adds the state of the parts that version 1 lacks.

    That version did not hold the noise or the prior, so the module that loads it supplies its own.
    It returns whether the state was of that version.
    """
    if (keys := state.pop(f"{prefix}_keys", None)) is None:
        return False
    for name, part in (lacking | {"_keys": Constant(keys.numpy(force=True))}).items():
        own = part.state_dict(prefix=f"{prefix}{name}.")
        state |= {key: tensor.to(keys.device, copy=True) for key, tensor in own.items()}
    return True
