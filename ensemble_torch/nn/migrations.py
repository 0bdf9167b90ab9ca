"""Brings the state dicts of earlier releases up to date, in place, as they are loaded."""

from typing import Any

import torch
from torch import nn

from ensemble_torch.nn.buffers import Constant, Setting
from ensemble_torch.nn.evidence import Evidence
from ensemble_torch.nn.units import Targets


def from_version_1(state: dict[str, Any], prefix: str, **lacking: nn.Module) -> bool:
    """Converts a state dict of release 0.3.0, and returns whether it was of that version.

    The members' integer keys become a `Constant`. Version 1 did not hold the noise or the prior, so
    the module that loads it supplies its own, as the parts in `lacking`.
    """
    if (keys := state.pop(f"{prefix}_keys", None)) is None:
        return False
    _add(state, prefix, keys.device, _keys=Constant(keys.numpy(force=True)), **lacking)
    return True


def of_ensemble(state: dict[str, Any], prefix: str, ensemble: Any) -> None:
    """Converts an `Ensemble`'s state dict of version 1 or 2, with the same outputs and draws.

    Its members were trained in the targets' own units, and they stay in those.
    """
    given = {"_noise_std": ensemble._noise_std, "_prior_std": ensemble._prior_std}
    noise = Targets()
    if from_version_1(state, prefix, _evidence=Evidence(), **given):
        state[f"{prefix}_growths"] = ensemble._growths.sign()  # Its anchors had none ahead of them.
        state[f"{prefix}_scales"] = torch.ones_like(ensemble._scales)
    elif f"{prefix}_units.table" not in state and (key := f"{prefix}_evidence.running") in state:
        seen, leverage, error, variance, noise_std, *widths, grown = state[key].tolist()
        ratio = variance / (_given(state, f"{prefix}_noise_std") or noise_std) ** 2
        state[key] = state[key].new_tensor([leverage, ratio, seen, 0, *widths, 0, 1 - grown])
        # The anchors were stored with their scales in them.
        for name, scale in zip(ensemble._stacked, state[f"{prefix}_scales"], strict=False):
            if (key := f"{prefix}_anchors.{name}") in state:
                state[key] = state[key] / scale
        noise = Targets(squared_error=error, noise_std=noise_std)
    else:
        return
    if _given(state, f"{prefix}_prior_std"):
        state[f"{prefix}_growths"] = 0 * state[f"{prefix}_growths"]
    device = state[f"{prefix}_keys.bytes"].device
    _add(state, prefix, device, _perturbation_scale=Setting(1.0))
    table = torch.tensor(noise, device=device)[:, None].repeat(1, ensemble._units.table.shape[1])
    state[f"{prefix}_units.table"] = table
    state[f"{prefix}_units.flags"] = torch.zeros(len(ensemble._units.flags), device=device)


def _given(state: dict[str, Any], name: str) -> float | None:
    (setting := Setting(None)).bytes.copy_(state[f"{name}.bytes"])
    return setting.number


def _add(state: dict[str, Any], prefix: str, device: torch.device, **parts: nn.Module) -> None:
    for name, part in parts.items():
        own = part.state_dict(prefix=f"{prefix}{name}.")
        state |= {key: tensor.to(device, copy=True) for key, tensor in own.items()}
