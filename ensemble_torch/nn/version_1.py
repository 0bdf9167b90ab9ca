"""Brings a state dict of release 0.3.0 up to date as it is loaded."""

from typing import Any

from torch import nn

from ensemble_torch.nn.buffers import Constant


def upgrade(state: dict[str, Any], prefix: str, **lacking: nn.Module) -> bool:
    """Converts a state dict of version 1 in place, and returns whether it was of that version.

    The members' integer keys become a `Constant`. Version 1 did not hold the noise or the prior, so
    the module that loads it supplies its own, as the parts in `lacking`.
    """
    if (keys := state.pop(f"{prefix}_keys", None)) is None:
        return False
    for name, part in (lacking | {"_keys": Constant(keys.numpy(force=True))}).items():
        own = part.state_dict(prefix=f"{prefix}{name}.")
        state |= {key: tensor.to(keys.device, copy=True) for key, tensor in own.items()}
    return True
