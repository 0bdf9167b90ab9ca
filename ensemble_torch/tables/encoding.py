"""Turns rows of a table into feature vectors, the same way for old and new rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.tables.columns import (
    Column,
    check_unique,
    column_names,
    find_column,
    listing,
    lookalikes,
)


@dataclass(frozen=True)
class _Numbers:
    """Standardised. A missing value becomes the mean, and is flagged if the fit saw any."""

    name: str
    mean: float
    std: float
    flags_missing: bool

    @classmethod
    def fit(cls, column: Column) -> "_Numbers":
        values = column.numbers()
        mean, std = float(np.nanmean(values)), float(np.nanstd(values))
        varies = np.nanmin(values) < np.nanmax(values) and std > 0
        return cls(column.name, mean, std if varies else 1.0, bool(np.isnan(values).any()))

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def encode(self, column: Column) -> NDArray[Any]:
        scores = (column.numbers() - self.mean) / self.std
        return np.stack([np.nan_to_num(scores), np.isnan(scores)][: self.width], axis=1)


@dataclass(frozen=True)
class _Categories:
    """One-hot. Missing is a category like any other, and an unseen one is all zeros."""

    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def encode(self, column: Column) -> NDArray[Any]:
        places = {category: place for place, category in enumerate(self.categories)}
        return column.each(places.get(t, -1) for t in column.texts)[:, None] == range(self.width)


@dataclass(frozen=True)
class TableEncoding:
    """Standardises numeric columns and one-hot codes text. Made by `fit` or `from_dict`."""

    _coders: list[_Numbers | _Categories] = field(repr=False)
    _left_out: dict[str, str] = field(repr=False)
    arms: tuple[str, ...] | None = None
    """The names of the classes or actions, in arm order."""

    @classmethod
    def fit(
        cls, frame: pd.DataFrame, ignore: Iterable[str] = (), arms: Sequence[Any] | None = None
    ) -> "TableEncoding":
        """Learns from every column of `frame` but those in `ignore`.

        Constant, identifier, date and free-text columns are left out, as `describe` reports.
        """
        if not isinstance(frame, pd.DataFrame) or not len(frame):
            raise ValueError("an encoding is fitted on a DataFrame with at least one row")
        check_unique("column", frame.columns)
        if arms is not None:
            check_unique("arm", arms)
        ignore = column_names(ignore)
        coders: list[_Numbers | _Categories] = []
        left_out = {}
        for name in frame.columns.drop([find_column(name, frame.columns) for name in ignore]):
            column = Column.of(frame, name)
            if reason := column.why_useless():
                left_out[column.name] = reason
            elif column.is_numeric():
                coders.append(_Numbers.fit(column))
            else:
                coders.append(_Categories(column.name, sorted(column.texts)))
        return cls(coders, left_out, None if arms is None else tuple(map(str, arms)))

    @property
    def features(self) -> int:
        return sum(coder.width for coder in self._coders)

    def transform(self, rows: Any) -> NDArray[np.float64]:
        """(rows, features) for a DataFrame; (features,) for one row, as a dict or a Series.

        Columns are found by name, and other columns are passed over.
        """
        if isinstance(rows, pd.DataFrame):
            check_unique("column", rows.columns)
        elif not isinstance(rows, Mapping | pd.Series):
            raise ValueError(f"expected a DataFrame or a dict, not {type(rows).__name__}")
        batched = isinstance(rows, pd.DataFrame)
        x = np.zeros((len(rows) if batched else 1, self.features))
        start = 0
        for coder in self._coders if len(x) else ():
            name = find_column(coder.name, rows.keys())
            column = Column.of(rows, name) if batched else _one_value(name, rows[name])
            x[:, start : start + coder.width] = coder.encode(column)
            start += coder.width
        return x if batched else x[0]

    def describe(self) -> str:
        """How each column was understood, in a few lines."""
        numeric = [coder for coder in self._coders if isinstance(coder, _Numbers)]
        text = [coder for coder in self._coders if isinstance(coder, _Categories)]
        gaps = [c.name for c in numeric if c.flags_missing]
        groups = {
            "numeric, standardised": [coder.name for coder in numeric],
            "text, one-hot": [coder.name for coder in text],
            "with missing values": gaps + [c.name for c in text if "" in c.categories],
        }
        lines = [f"{k} ({len(names)}): {listing(names)}" for k, names in groups.items() if names]
        lines += [f"left out: {name!r} ({reason})" for name, reason in self._left_out.items()]
        lines += [
            f"warning: in column {coder.name!r}, {listing(group)} are separate categories, "
            "though they differ only in case, spaces or a final period"
            for coder in text
            for group in lookalikes(coder.categories)[:1]
        ]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, for `from_dict`."""
        return {
            "columns": [asdict(coder) for coder in self._coders],
            "left_out": dict(self._left_out),
            "arms": None if self.arms is None else list(self.arms),
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "TableEncoding":
        try:
            coders = [
                _Categories(**column) if "categories" in column else _Numbers(**column)
                for column in saved["columns"]
            ]
            arms = None if saved["arms"] is None else tuple(saved["arms"])
            return cls(coders, dict(saved["left_out"]), arms)
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a saved table encoding: {error!r}") from error


def _one_value(name: str, value: Any) -> Column:
    if not pd.api.types.is_scalar(value):
        raise ValueError(f"column {name!r} must hold one value; pass a DataFrame for many rows")
    return Column(name, np.array([value], dtype=object))
