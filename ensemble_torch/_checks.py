"""Checks on settings. Each returns the value in its plain form or raises ValueError."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, MappingView
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy import ndarray, vdot
from numpy.typing import NDArray

_DOUBLE = np.dtype(np.float64)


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
    is_ready = type(value) is ndarray and value.dtype is _DOUBLE
    result: NDArray[np.float64] = value.copy() if is_ready else numbers(name, value)
    # For one decision's numbers, a sum of squares is the quickest test. `dot` would warn of ∞.
    if result.size < 4096 and vdot(result, result) <= limit * limit:
        return result
    within = np.abs(result) <= limit
    if np.count_nonzero(within) != result.size:
        where = np.argwhere(~within)[0].tolist()
        found = f"{result[tuple(where)]}" + (f" at index {where}" if where else "")
        raise ValueError(f"{name} must be finite and within ±{limit:g}, but is {found}")
    return result


def unwrapped(name: str, value: Any) -> Any:
    """What NumPy can read: no tensor, sparse matrix or mask, even inside lists."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()  # An Apple GPU cannot make the cast itself.
        return (value if value.is_complex() else value.double()).numpy()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them in, or leave out their rows")
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float}:
        return [unwrapped(name, item) for item in value]
    is_sparse = hasattr(value, "toarray") and not hasattr(value, "iloc")
    return value.toarray() if is_sparse else value


def numbers(name: str, value: Any) -> NDArray[np.float64]:
    """As `array`, but the entries need not be finite."""
    value = unwrapped(name, value)
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "biufO":
            raise TypeError("found text" if given.dtype.kind in "SU" else f"found {given.dtype}")
        return given.astype(np.float64, order="C")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{name} must be real numbers in a regular shape: {error}") from error


def indices(name: str, value: Any, count: int) -> NDArray[np.int64]:
    """Whole numbers from 0 to count − 1."""
    if type(value) is int and 0 <= value < count:
        return np.array(value)
    given = array(name, value)
    wrong = (given < 0) | (given >= count) | (given % 1 != 0)
    if wrong.any():
        found = given[wrong].flat[0]
        raise ValueError(f"{name} must be a whole number from 0 to {count - 1}, not {found:g}")
    return given.astype(np.int64)


def plain(value: Any) -> Any:
    """A Python value in place of NumPy's or torch's."""
    return value.item() if isinstance(value, np.generic | torch.Tensor) else value


def spelling(name: Any) -> str:
    """A name as text, which is the same for 3, 3.0, "3" and "3.0"."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(name))


def names(given: Iterable[Any]) -> list[Any]:
    """The names of arms: texts or numbers, all different."""
    arms = [plain(name) for name in given]
    if not arms or not all(isinstance(name, str | int | float) and name == name for name in arms):
        raise ValueError(f"arms must be a count, or a list of texts or numbers, not {arms!r}")
    for name, count in Counter(map(spelling, arms)).items():
        if count > 1:
            raise ValueError(f"two arms would have the name {name!r}")
    return arms


def shape(features: Any, arms: Any, context: Any) -> tuple[int, int | None, list[Any] | None, int]:
    """A problem's features, its number of arms and their names, and its context's features."""
    if isinstance(arms, set | frozenset):
        raise ValueError("a set of arms has no fixed order; pass sorted(arms)")
    is_list = isinstance(arms, Mapping | MappingView) or np.ndim(arms) == 1
    labels = names(arms) if is_list else None
    count = len(labels) if labels else None if arms is None else whole("arms", arms)
    if whole("context", context, 0) and count:
        raise ValueError("context= goes with candidates; with arms, x itself is the context")
    return whole("features", features, 0 if count else 1), count, labels, int(context)


def device(value: Any) -> torch.device:
    try:
        result = torch.device("cpu" if value is None else value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"unknown device {value!r}; choose from: cpu, cuda, cuda:N") from error
    if result.type == "mps":
        raise ValueError('device "mps" lacks the float64 that agents need; use "cpu"')
    if result.type == "cuda" and (result.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {value!r} is not available to this installation of torch")
    return result
