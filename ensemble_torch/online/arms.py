"""An agent's arms: their names, and the one rule that matches logged actions to them."""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from ensemble_torch import _checks
from ensemble_torch._arrays import Array
from ensemble_torch.storage.state import Stateful

_RECENT = 10  # Retired arms that the model holds on to, however few the live ones are.


class Arms(Stateful):
    """Keeps every arm that an agent has had, and knows which of them its model still holds.

    `names` is None if the arms have only their indices. `rewards` counts each arm's rows, and
    `plays` sums their weights. `retired` is oldest first, and the model has let go of the first
    `freed` of those. So the model's arms are those in `held`, and an arm's place there is its
    *slot*.
    """

    _saved = {"names": "names", "retired": "retired", "rewards": "rewards", "freed": "freed"}
    _saved |= {"plays": "plays"}

    def __init__(self, count: int, names: Sequence[Any] | None) -> None:
        self.names = None if names is None else list(names[:count])
        if self.names is not None:
            self.names += map(_placeholder, range(len(self.names), count))
        self.retired: list[int] = []
        self.rewards, self.plays, self.freed = [0] * count, [0.0] * count, 0
        self.restored()

    def restored(self) -> None:
        self.held = np.delete(np.arange(len(self.rewards)), self.retired[: self.freed])
        self.is_live = ~np.isin(self.held, self.retired[self.freed :])
        """A mask of the slots."""

    def add(self, names: list[Any] | None) -> None:
        """Appends an arm, given the `with_name` of all the arms."""
        self.names, self.rewards, self.plays = names, [*self.rewards, 0], [*self.plays, 0.0]
        self.restored()

    def retire(self, arms: Array) -> None:
        """Marks these arms as retired, in this order."""
        self.retired = [*dict.fromkeys([*self.retired, *arms.ravel().tolist()])]
        self.restored()

    def free_oldest(self) -> Array | None:
        """Frees the retired arms that outnumber the live ones.

        It returns the slots that stay, or None if all do.
        """
        before, spared = self.held, max(_RECENT, int(self.is_live.sum()))
        self.freed = max(self.freed, len(self.retired) - spared)
        self.restored()
        return np.searchsorted(before, self.held) if len(self.held) < len(before) else None

    def spread(self, values: Array, fill: Any) -> Array:
        """Turns (..., slots) values into (..., arms), with `fill` for the arms that were freed."""
        if not self.freed:
            return values
        wide = np.full((*values.shape[:-1], len(self.rewards)), fill, values.dtype)
        wide[..., self.held] = values
        return wide

    @property
    def labels(self) -> list[Any]:
        """The arms' names or, if they have none, their indices."""
        return self.names or list(range(len(self.rewards)))

    def with_name(self, name: Any) -> list[Any] | None:
        """Returns the names that the arms would have with one more, or None if none has a name."""
        if name is None and self.names is None:
            return None
        name = _placeholder(len(self.labels)) if name is None else name
        return _checks.names([*self.labels, name])

    def named(self, action: Array) -> Any:
        """Returns a name, or nested lists of names, for an array of indices."""
        if self.names is None or not action.ndim:
            return self.names and self.names[action]
        return np.array(self.names, dtype=object)[action].tolist()

    def allowed(self, mask: Any) -> Any:
        """Turns a list of the allowed arms' names, or lists of such, into a mask."""
        if self.names is None or not isinstance(mask, list | tuple | Set | np.ndarray):
            return mask
        if getattr(mask, "ndim", 1) != 1 or not (items := list(mask)):
            return mask
        if not np.isscalar(items[0]):
            return [self.allowed(row) for row in items]
        if len(items) == len(self.names) and all(item in (0, 1) for item in items):
            return mask
        places = {_checks.spelling(name): arm for arm, name in enumerate(self.names)}
        if not any(isinstance(item, str) or _checks.spelling(item) in places for item in items):
            return mask
        arms = [places[_checks.choice("arm", _checks.spelling(item), places)] for item in items]
        return np.isin(range(len(places)), arms)

    def find(self, what: str, given: Any, prefer_names: bool = False) -> Array:
        """Returns the indices of arms that are given either all by name or all by index.

        Numbers can be both. If both readings fit and they disagree, the input is refused. With
        `prefer_names` they are names, and one stray number does not turn the rest into indices.
        """
        count = len(self.rewards)
        if self.names is None:
            return _checks.indices(what, given, count)
        distinct, inverse = _distinct(given)
        places = {_checks.spelling(name): arm for arm, name in enumerate(self.names)}
        by_name = [places.get(_checks.spelling(value)) for value in distinct]
        by_index = [_as_index(value, count) for value in distinct]
        disagree = any(a not in (None, b) for a, b in zip(by_name, by_index, strict=True))
        if None in by_name and (None in by_index or (prefer_names and disagree)):
            raise ValueError(
                f"unknown {what} {distinct[by_name.index(None)]!r}; choose from: "
                f"{', '.join(map(str, self.names))}, or pass indices from 0 to {count - 1}"
            )
        if None not in by_name + by_index and disagree and not prefer_names:
            value = next(v for v, a, b in zip(distinct, by_name, by_index, strict=True) if a != b)
            raise ValueError(
                f"{what} {value!r} could be an arm's name or another arm's index; give the names "
                f"as text, such as '{_checks.spelling(value)}'"
            )
        return np.array(by_index if None in by_name else by_name, np.int64)[inverse]


def _placeholder(index: int) -> str:
    return f"arm {index}"


def _distinct(given: Any) -> tuple[list[Any], Array]:
    """Returns the distinct values, and each entry's place among them."""
    values = np.asarray(given.tolist() if hasattr(given, "tolist") else given, dtype=object)
    places: dict[Any, int] = {}
    try:
        inverse = [places.setdefault(_checks.plain(value), len(places)) for value in values.flat]
    except TypeError as error:
        raise ValueError("arms must be names or indices, in a regular shape") from error
    return list(places), np.array(inverse, np.int64).reshape(values.shape)


def _as_index(value: Any, count: int) -> int | None:
    return int(value) if isinstance(value, int | float) and value in range(count) else None
