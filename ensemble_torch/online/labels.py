"""Puts the entries of a DataFrame, a Series or a dict in order by their labels."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ensemble_torch import _checks


def labels_of(value: Any) -> list[Any] | None:
    """Returns a table's column labels or a mapping's keys, or None for plain numbers."""
    if hasattr(value, "columns"):
        return list(value.columns)
    is_dict = isinstance(value, Mapping) and not hasattr(value, "toarray")  # One sparse kind is.
    return list(value.keys()) if is_dict or hasattr(value, "iloc") else None


def has_labels_inside(value: Any) -> bool:
    """Returns whether this is a list, or a list of lists, of labelled things."""
    if not (isinstance(value, list | tuple) and value):
        return False
    return labels_of(value[0]) is not None or has_labels_inside(value[0])


def are_positions(labels: list[Any]) -> bool:
    """Returns whether these are 0, 1, 2, ... in any order, as pandas gives unlabelled data."""
    return set(labels) == set(range(len(labels)))


def select(what: str, value: Any, wanted: Sequence[Any]) -> Any:
    """Selects the entries or columns with the `wanted` labels, in that order."""
    given = labels_of(value) or []
    found = {_checks.spelling(label): label for label in given}
    if len(found) < len(given):
        raise ValueError(f"{what} has the same label twice")
    if missing := [name for name in wanted if _checks.spelling(name) not in found]:
        raise ValueError(
            f"{what} is matched by name, and lacks {', '.join(map(repr, missing[:10]))}; "
            "to match by position, pass an array"
        )
    labels = [found[_checks.spelling(name)] for name in wanted]
    if hasattr(value, "columns"):
        return value[labels]
    entries = [value[label] for label in labels]
    if any(getattr(entry, "ndim", isinstance(entry, list | tuple)) for entry in entries):
        raise ValueError(f"{what} as a dict is one row of numbers; for columns, pass a DataFrame")
    return entries


def aligned(what: str, value: Any, index: Sequence[Any] | None) -> Any:
    """Orders a dict, or a Series with the labels of `index`, like that. Others stay as they are."""
    if index is None or hasattr(value, "columns") or (given := labels_of(value)) is None:
        return value
    if isinstance(value, Mapping):
        return select(what, value, index)
    if given == (index := list(index)) or set(given) != set(index) or len(set(index)) < len(index):
        return value
    if list(range(len(index))) not in (given, index):
        return select(what, value, index)
    # pandas numbers the rows of whatever it was given no labels for, so these may mean nothing.
    warnings.warn(
        f"{what} has the same index as its rows in another order, and is matched by position; "
        "reindex it to match by label, or pass an array",
        stacklevel=2,
    )
    return value


def index_of(x: Any) -> Any:
    """Returns the labels of a DataFrame's rows, or None for anything else."""
    return x.index if hasattr(x, "columns") else None
