"""Reads a column of classes or actions as arms."""

import math
import shlex
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.tables import limits
from ensemble_torch.tables.columns import (
    MISSING,
    Column,
    listing,
    lookalikes,
    plain_name,
    to_number,
)
from ensemble_torch.tables.guessing import FEW, is_mostly_distinct, is_numeric
from ensemble_torch.tables.schema import Schema


@dataclass(frozen=True)
class Classes:
    names: list[str]
    """In arm order: by value if all are numbers, and otherwise alphabetical."""
    arms: NDArray[np.int64]
    """(rows,): each row's place in `names`."""
    merged: list[list[str]]
    """The groups of spellings that were read as one class."""

    def describe(self, what: str, most: int = 30) -> str:
        counts = zip(self.names[:most], np.bincount(self.arms), strict=False)
        shown = ", ".join(f"{name!r} ({count:,})" for name, count in counts)
        lines = [f"{what} ({len(self.names)}): {shown}{', ...' * (len(self.names) > most)}"]
        lines += [
            f"warning: {listing(group)} differ only in case, spaces or a final period, "
            "and are read as one; rename them if they are not"
            for group in self.merged[:most]
        ]
        return "\n".join(lines)


def read_classes(frame: pd.DataFrame, name: str) -> Classes:
    """Refuses a column that has gaps, is constant, or holds measurements or identifiers."""
    column = Column.of(frame, name)
    _check_complete(column, frame, name)
    if Schema.of(frame).kinds.get(column.name) != "categories":
        _check_discrete(column)
    spellings = defaultdict(list)
    for code in np.argsort(-np.bincount(column.codes), kind="stable"):
        spellings[plain_name(column.texts[code])].append(column.texts[code])
    if len(spellings) < 2:
        raise ValueError(f"column {name!r} is constant: every row has {column.texts[0]!r}")
    limits.check("classes or actions", len(spellings), limits.MAX_CLASSES, f"see column {name!r}")
    numeric = not any(math.isnan(to_number(key)) for key in spellings)
    keys = sorted(spellings, key=lambda key: (to_number(key) if numeric else 0, key))
    places = {key: place for place, key in enumerate(keys)}
    return Classes(
        names=[spellings[key][0] for key in keys],
        arms=column.each(places[plain_name(text)] for text in column.texts),
        # Column has trimmed the ends of each text, so the file's own spellings are looked up.
        merged=lookalikes(map(str, frame[name].unique())),
    )


def _check_complete(column: Column, frame: pd.DataFrame, name: str) -> None:
    if not (absent := column.each(not text for text in column.texts)).any():
        return
    advice = (
        f"cannot name a class or action, and {absent.sum():,} of {len(frame):,} rows have none. To "
        f"go on without those rows, pass --drop-missing {shlex.quote(column.name)} (in Python or "
        f"an experiment file, drop_missing=[{column.name!r}])"
    )
    if marks := _missing_marks(frame[[name]]):
        # The list holds for the whole table, so it must keep the marks that other columns use.
        others = sorted(_missing_marks(frame.drop(columns=name)))
        flags = " ".join(f"--missing {shlex.quote(mark)}" for mark in others or [""])
        keep = f"pass {flags} (missing={others})" if marks.isdisjoint(others) else "rename it"
        advice += f". If {min(marks)!r} is a real name and does not mean missing, {keep} instead"
    column.refuse(absent, advice)


def _missing_marks(frame: pd.DataFrame) -> set[str]:
    """The texts in these columns, such as "NA", that are read as missing."""
    missing = Schema.of(frame).missing
    texts = {str(value).strip() for name in frame for value in frame[name].dropna().unique()}
    return texts & (MISSING if missing is None else missing)


def _check_discrete(column: Column) -> None:
    fractions = any(to_number(text.replace(",", ".")) % 1 > 0 for text in column.texts)
    if is_mostly_distinct(column) or (fractions and len(column.texts) > 2 * FEW):
        kind = "is continuous" if is_numeric(column) else "looks like an identifier"
        raise ValueError(
            f"column {column.name!r} {kind}, with {len(column.texts):,} different values in "
            f"{len(column.codes):,} rows; name a column of classes or actions"
        )
