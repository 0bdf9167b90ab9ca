"""Checks on settings. Each returns the value in its plain form or raises ValueError."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be between {least:g} and {most:g}, not {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from: {', '.join(choices)}")
    return value


def array(name: str, value: Any, limit: float = 1e100) -> NDArray[np.float64]:
    """A float64 copy of a tensor, array, list or number with no entry beyond ±limit."""
    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", None if value.is_complex() else torch.float64).numpy()
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "biufO":
            raise TypeError("found text" if given.dtype.kind in "SU" else f"found {given.dtype}")
        result = given.astype(np.float64, order="C")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{name} must be real numbers in a regular shape: {error}") from error
    # For one decision's numbers, a sum of squares is the quickest test.
    if result.size < 4096 and np.vdot(result, result) <= limit * limit:
        return result
    within = np.abs(result) <= limit
    if np.count_nonzero(within) != result.size:
        where = np.argwhere(~within)[0].tolist()
        found = f"{result[tuple(where)]}" + (f" at index {where}" if where else "")
        raise ValueError(f"{name} must be finite and within ±{limit:g}, but is {found}")
    return result


def device(value: Any) -> torch.device:
    try:
        result = torch.device("cpu" if value is None else value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"unknown device {value!r}; choose from: cpu, cuda, cuda:N") from error
    if result.type == "cuda" and (result.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {value!r} is not available to this installation of torch")
    return result
