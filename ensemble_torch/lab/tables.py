"""A table in a file, as a bandit."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_torch.environments import Classification, RewardTable, RiskyMushroom
from ensemble_torch.tables import limits
from ensemble_torch.tables.classes import Classes, read_classes
from ensemble_torch.tables.columns import (
    Column,
    column_names,
    find_column,
    listing,
    plain_name,
    to_number,
)
from ensemble_torch.tables.encoding import TableEncoding
from ensemble_torch.tables.options import ReadOptions
from ensemble_torch.tables.reading import read_table
from ensemble_torch.tables.schema import Schema

__all__ = ["RewardTableEnvironment", "RiskyMushroomEnvironment", "TableEnvironment"]

_MOST_SCATTERED_CLASSES = 100


class TableEnvironment(Classification):
    """Each row is a context, each class of the `label` column is an arm, and the right one pays 1.

    The settings after `ignore` say how the file was saved and what its columns hold, like the
    flags of the same names.
    """

    def __init__(
        self,
        path: str | Path,
        label: str,
        ignore: Sequence[str] = (),
        separator: str | None = ReadOptions.separator,
        decimal: str = ReadOptions.decimal,
        encoding: str = ReadOptions.encoding,
        skip_rows: int = ReadOptions.skip_rows,
        no_header: bool = ReadOptions.no_header,
        numbers: Sequence[str] | None = ReadOptions.numbers,
        categories: Sequence[str] | None = ReadOptions.categories,
        missing: Sequence[str | float] | None = ReadOptions.missing,
        drop_missing: Sequence[str] | None = ReadOptions.drop_missing,
    ) -> None:
        ignore = column_names(ignore)
        layout = separator, decimal, encoding, skip_rows, no_header
        options = ReadOptions(*layout, numbers, categories, missing, drop_missing)
        frame = read_table(path, options, [label], ignore)
        label = find_column(label, frame.columns)
        classes = read_classes(frame, label)
        if Schema.of(frame).kinds.get(label) != "categories":
            _refuse_quantity(label, classes)
        labels, arms = self._arrange(classes)
        self.encoding = TableEncoding.fit(frame, ignore=[label], arms=arms, quiet=True)
        if not self.encoding.features:
            described = self.encoding.describe()
            raise ValueError(f"the table has no usable column besides {label!r}\n{described}")
        super().__init__(limits.encode(self.encoding, frame), labels)
        outcome = f"label {label!r}\n{classes.describe('classes')}"
        self._description = _description(frame, self.encoding, outcome, ignore)

    def describe(self) -> str:
        """What was understood: rows, classes, column kinds, and what was left out and why."""
        return self._description

    def _arrange(self, classes: Classes) -> tuple[Any, list[str]]:
        """The (rows,) labels for the base class, and the arms' names."""
        return classes.arms, classes.names


class RiskyMushroomEnvironment(TableEnvironment, RiskyMushroom):
    """A table of two classes with the payoffs of `RiskyMushroom`. `edible` names the safe class."""

    def __init__(self, path: str | Path, label: str, *, edible: str = "e", **settings: Any) -> None:
        self.edible = str(edible)
        super().__init__(path, label, **settings)

    def _arrange(self, classes: Classes) -> tuple[Any, list[str]]:
        poisonous = [plain_name(name) != plain_name(self.edible) for name in classes.names]
        if sorted(poisonous) != [False, True]:
            raise ValueError(
                f"risky mushroom needs two classes, one of them edible = {self.edible!r}; "
                f"found {listing(classes.names)}"
            )
        return np.array(poisonous)[classes.arms], ["pass", "eat"]


class RewardTableEnvironment(RewardTable):
    """Each row is a context, and each of the `rewards` columns is what one arm pays for it.

    A name in `rewards` may be a pattern, such as "reward_*". The other settings are those of
    `TableEnvironment`.
    """

    def __init__(
        self,
        path: str | Path,
        rewards: Sequence[str],
        ignore: Sequence[str] = (),
        separator: str | None = ReadOptions.separator,
        decimal: str = ReadOptions.decimal,
        encoding: str = ReadOptions.encoding,
        skip_rows: int = ReadOptions.skip_rows,
        no_header: bool = ReadOptions.no_header,
        numbers: Sequence[str] | None = ReadOptions.numbers,
        categories: Sequence[str] | None = ReadOptions.categories,
        missing: Sequence[str | float] | None = ReadOptions.missing,
        drop_missing: Sequence[str] | None = ReadOptions.drop_missing,
    ) -> None:
        ignore, patterns = column_names(ignore), column_names(rewards)
        layout = separator, decimal, encoding, skip_rows, no_header
        options = ReadOptions(*layout, numbers, categories, missing, drop_missing)
        frame = read_table(path, options, [p for p in patterns if "*" not in str(p)], ignore)
        arms = list(dict.fromkeys(name for p in patterns for name in _matching(p, frame.columns)))
        if len(arms) < 2:
            raise ValueError(f"rewards must name a column for each of two or more arms, not {arms}")
        payoffs = np.stack([_rewards(Column.of(frame, name)) for name in arms], 1)
        self.encoding = TableEncoding.fit(frame, ignore=arms, arms=arms, quiet=True)
        super().__init__(limits.encode(self.encoding, frame), payoffs)
        outcome = f"{len(arms)} arms\nrewards: {listing(arms)}"
        self._description = _description(frame, self.encoding, outcome, ignore)

    def describe(self) -> str:
        return self._description


def _matching(pattern: Any, columns: pd.Index) -> list[Any]:
    """The columns that fit a pattern. Only * is special, as names may hold brackets or a ?."""
    if "*" not in str(pattern) or pattern in columns:
        return [find_column(pattern, columns)]
    shape = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
    matches = [name for name in columns if shape.fullmatch(str(name))]
    return matches or [find_column(pattern, columns)]


def _rewards(column: Column) -> Any:
    values = column.numbers("a reward is a number, true or false")
    column.refuse(np.isnan(values), "is not a reward; every arm needs one in every row")
    return values


def _description(
    frame: pd.DataFrame, encoding: TableEncoding, outcome: str, ignore: list[Any]
) -> str:
    lines = [f"{len(frame):,} rows, {encoding.features:,} features, {outcome}", encoding.describe()]
    return "\n".join(lines + [f"left out: {listing(ignore)} (as asked)"] * bool(ignore))


def _refuse_quantity(label: str, classes: Classes) -> None:
    """Refuses many whole numbers with gaps between them, which are a price or a count."""
    gaps = np.diff([to_number(name) for name in classes.names]) > 1
    if len(classes.names) > _MOST_SCATTERED_CLASSES and gaps.any():
        raise ValueError(
            f"column {label!r} is continuous, with {len(classes.names):,} different numbers; "
            "name a column of classes"
        )
