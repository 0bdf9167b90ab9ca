"""Turns rows of a table into feature vectors, the same way for old and new rows."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.tables import guessing
from ensemble_torch.tables.coders import Categories, Numbers
from ensemble_torch.tables.columns import (
    MISSING,
    Column,
    check_unique,
    column_names,
    declared_kinds,
    find_columns,
    listing,
    lookalikes,
    missing_texts,
)
from ensemble_torch.tables.schema import Schema

_RISES = "column {!r} rises from each row to the next; ignore it if it only numbers the rows"
_JSON = "column {!r} is read as categories, but holds " + guessing.JSON_HINT


@dataclass(frozen=True)
class TableEncoding:
    """Standardises numeric columns and one-hot codes text. Made by `fit` or `from_dict`."""

    _coders: list[Numbers | Categories] = field(repr=False)
    _left_out: dict[str, str] = field(repr=False)
    arms: tuple[str, ...] | None = None
    """The names of the classes or actions, in arm order."""
    _missing: frozenset[str] = field(default=MISSING, repr=False)
    _warnings: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        ignore: Iterable[str] = (),
        arms: Sequence[Any] | None = None,
        numbers: Iterable[str] = (),
        categories: Iterable[str] = (),
        missing: Iterable[str | float] | None = None,
        quiet: bool = False,
    ) -> "TableEncoding":
        """Learns from every column of `frame` but those in `ignore`.

        Constant, identifier, date and free-text columns are left out, with a warning.

        Args:
            frame: the rows that give the means, scales and categories.
            ignore: the columns that are not features.
            arms: the names of the classes or actions, in arm order.
            numbers, categories: columns to keep and read in that way, whatever they look like.
            missing: the values that mean missing, in place of "?", "NA" and the like. None,
                NaN and empty text always do.
            quiet: whether to leave the warnings to `describe`.
        """
        if not isinstance(frame, pd.DataFrame) or not len(frame):
            raise ValueError("an encoding is fitted on a DataFrame with at least one row")
        check_unique("column", frame.columns)
        if arms is not None:
            check_unique("arm", arms)
        schema = Schema.of(frame)
        kinds = {**schema.kinds, **declared_kinds(frame.columns, numbers, categories)}
        said = schema.missing if missing is None else missing_texts(missing)
        absent = MISSING if said is None else said
        coders: list[Numbers | Categories] = []
        left_out, cautions = dict(schema.left_out), list(schema.warnings)
        for name in frame.columns.drop(find_columns(column_names(ignore), frame.columns)):
            column = Column(name, frame[name], frame.index, absent)
            kind = kinds.get(column.name)
            if kind == "numbers" and not any(column.texts):
                raise ValueError(f"column {column.name!r} is empty, so it has no mean or scale")
            if kind:
                coders.append((Numbers if kind == "numbers" else Categories).fit(column))
            elif reason := guessing.why_useless(column):
                left_out[column.name] = reason
            else:
                coders.append((Numbers if guessing.is_numeric(column) else Categories).fit(column))
                if not column.is_categorical and guessing.rises(column):
                    cautions.append(_RISES.format(column.name))
                if guessing.is_json(column):
                    cautions.append(_JSON.format(column.name))
        if not quiet:
            for message in [*_about_left_out(left_out), *cautions]:
                warnings.warn(message, stacklevel=2)
        names = None if arms is None else tuple(map(str, arms))
        return cls(coders, left_out, names, absent, tuple(cautions))

    @property
    def features(self) -> int:
        return sum(coder.width for coder in self._coders)

    def transform(self, rows: Any) -> NDArray[np.float64]:
        """(rows, features) for a DataFrame; (features,) for one row, as a dict or a Series.

        Columns are found by name, and other columns are passed over. A category that the fit
        did not see becomes all zeros, with a warning the first time.
        """
        return self.encode(rows, warn=True)

    def encode(self, rows: Any, warn: bool) -> NDArray[np.float64]:
        if not isinstance(rows, pd.DataFrame | Mapping | pd.Series):
            raise ValueError(f"expected a DataFrame or a dict, not {type(rows).__name__}")
        batched = isinstance(rows, pd.DataFrame)
        x = np.zeros((len(rows) if batched else 1, self.features))
        start = 0
        for coder, column in self._columns(rows) if len(x) else ():
            x[:, start : start + coder.width] = coder.encode(column)
            start += coder.width
            if warn and isinstance(coder, Categories):
                coder.warn_of_unseen(column)
        return x if batched else x[0]

    def unseen_categories(self, frame: pd.DataFrame) -> list[str]:
        """A message for each column with unseen categories, whatever `transform` has reported."""
        return [
            coder.describe_unseen(texts)
            for coder, column in self._columns(frame)
            if isinstance(coder, Categories) and (texts := coder.unseen(column))
        ]

    def _columns(self, rows: Any) -> Iterator[tuple[Numbers | Categories, Column]]:
        """Each coder with its column of a DataFrame, or of one row."""
        names = find_columns((coder.name for coder in self._coders), rows.keys())
        if isinstance(rows, pd.DataFrame):
            check_unique("column", rows.columns)
            missing = self._missing.union(Schema.of(rows).missing or ())
            columns = (Column(name, rows[name], rows.index, missing) for name in names)
        else:
            columns = (_one_value(name, rows[name], self._missing) for name in names)
        return zip(self._coders, columns, strict=True)

    def describe(self) -> str:
        """How each column was understood, in a few lines."""
        numeric = [coder for coder in self._coders if isinstance(coder, Numbers)]
        text = [coder for coder in self._coders if isinstance(coder, Categories)]
        gaps = [c.name for c in numeric if c.flags_missing]
        groups = {
            "numeric, standardised": [coder.name for coder in numeric],
            "text, one-hot": [coder.name for coder in text],
            "with missing values": gaps + [c.name for c in text if "" in c.categories],
        }
        lines = [f"{k} ({len(names)}): {listing(names)}" for k, names in groups.items() if names]
        lines += [f"left out: {name!r} ({reason})" for name, reason in self._left_out.items()]
        lines += [f"warning: {warning}" for warning in self._warnings]
        lines += [
            f"warning: in column {coder.name!r}, {listing(group)} are separate categories, "
            "though they differ only in case, spaces or a final period"
            for coder in text
            for group in lookalikes(coder.categories)[:1]
        ]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, for `from_dict`."""
        saved: dict[str, Any] = {
            "columns": [asdict(coder) for coder in self._coders],
            "left_out": dict(self._left_out),
            "arms": None if self.arms is None else list(self.arms),
        }
        if self._missing != MISSING:
            saved["missing"] = sorted(self._missing)
        if self._warnings:
            saved["warnings"] = list(self._warnings)
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "TableEncoding":
        try:
            coders = [
                Categories(**column) if "categories" in column else Numbers(**column)
                for column in saved["columns"]
            ]
            arms = None if saved["arms"] is None else tuple(saved["arms"])
            missing = frozenset(saved.get("missing", MISSING))
            cautions = tuple(saved.get("warnings", ()))
            return cls(coders, dict(saved["left_out"]), arms, missing, cautions)
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a saved table encoding: {error!r}") from error


def _about_left_out(left_out: Mapping[str, str], most: int = 10) -> Iterator[str]:
    if left_out:
        shown = ", ".join(f"{name!r} ({reason})" for name, reason in list(left_out.items())[:most])
        yield (
            f"left out of the encoding: {shown}{', ...' * (len(left_out) > most)}. Name a column "
            "in numbers= or categories= to keep it, or in ignore= to leave it out without a warning"
        )


def _one_value(name: str, value: Any, missing: frozenset[str]) -> Column:
    if not pd.api.types.is_scalar(value):
        raise ValueError(f"column {name!r} must hold one value; pass a DataFrame for many rows")
    return Column(name, np.array([value], dtype=object), missing=missing)
