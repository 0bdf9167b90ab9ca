"""Random numbers that are a function of a member's key and a row's id, and so are never stored.

The (members,) keys and the (rows,) ids are int64, both as arrays or both as tensors. The draws are
float64 tensors on their device. Saved modules rely on these values, so they must never change.
"""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ensemble_torch._arrays import library

# SplitMix64's constants (Steele, Lea and Flood, 2014), as the signed integers that torch has.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_BITS = 52
_HALF_A_STEP = torch.tensor(0.5 ** (_BITS + 1), dtype=torch.float64, device="cpu")
Bits = TypeVar("Bits", Tensor, np.ndarray)


def member_keys(seed: int, members: int) -> np.ndarray:
    """Returns a key for each member, which does not depend on how many others there are."""
    return np.random.SeedSequence(seed).generate_state(members, np.uint64).view(np.int64)


def normal(keys: Bits, ids: Bits, outputs: int = 1) -> Tensor:
    """Returns (members, rows, outputs) draws from N(0, 1)."""
    return torch.special.ndtri(_uniform(keys, ids, outputs))


def exponential(keys: Bits, ids: Bits) -> Tensor:
    """Returns (members, rows) draws from Exp(1), whose mean and variance are both 1."""
    return -_uniform(keys, ids, 1).squeeze(-1).log()


def with_moments(exponential: Tensor, mean: Tensor, ratio: float) -> Tensor:
    """Turns Exp(1) draws into draws of at least 0, with this mean and a variance of ratio · mean.

    A draw is above −log p with chance p, and its excess is then Exp(1) again, which gives any
    variance from mean² up. A shift gives the smaller ones.
    """
    thinned = (exponential + torch.log(2 * mean / (ratio + mean))).clamp(min=0) * (ratio + mean) / 2
    shifted = mean + math.sqrt(ratio) * mean.sqrt() * (exponential - 1)
    return torch.where(mean <= ratio, thinned, shifted)


def _uniform(keys: Any, ids: Any, outputs: int) -> Tensor:
    """Returns (members, rows, outputs) uniform draws, strictly between 0 and 1.

    Each pair of a key and an id starts a SplitMix64 sequence.
    """
    # Without the inner mixing, one member's draws would be another's at shifted ids.
    start = keys[:, None] ^ mixed(ids * _STEP)
    places = library(ids).arange(1, outputs + 1, device=ids.device) if outputs > 1 else 1
    bits = _shifted(mixed(start[..., None] + places * _STEP), 64 - _BITS)
    return torch.add(_HALF_A_STEP, torch.as_tensor(bits, device=ids.device), alpha=2.0**-_BITS)


def row_keys(table: Tensor) -> Tensor:
    """Returns a 64-bit hash of each row of a (..., columns) table, with the shape (...)."""
    places = mixed(torch.arange(table.shape[-1], device=table.device))
    return mixed(table.double().contiguous().view(torch.int64) + places).sum(-1)


def mixed(bits: Bits) -> Bits:
    """Scrambles 64-bit integers by SplitMix64's mixing function, whose products wrap around.

    The map is one to one, and each bit of the input flips about half of the output's.
    """
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        bits = (bits ^ _shifted(bits, shift)) * multiplier
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Bits, places: int) -> Bits:
    """Shifts the bits to the right, and fills in zeros where `>>` would copy the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)
