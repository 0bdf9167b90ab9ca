"""A table's columns: their values as text or numbers, and their names."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.tables.schema import Kind, Schema

MISSING = frozenset(["?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])
"""What means missing besides an empty cell, unless the user says otherwise."""

DRESSED_NUMBER = re.compile(r"[-+−(]?[$€£]?\s?\d+([.,'’\s]\d{3})*([.,]\d+)?\s?[%$€£)]?")
"""Meant as numbers, though `float` refuses them: 7,4  1,234.50  12%  $5  (3)"""

_TRUTH = {"true": 1.0, "false": 0.0}
_LARGEST = 1e150  # Its square is still finite.


class Column:
    """A column as its distinct `texts`, and `codes` (rows,) that index them.

    Going through text makes 3, 3.0 and " 3" one value, whether they came from a file, a
    DataFrame or a dict. A value that is absent or in `missing` is "". `rows` names the rows in
    messages.
    """

    def __init__(
        self, name: Any, values: Any, rows: Any = None, missing: frozenset[str] = MISSING
    ) -> None:
        self.name, self.rows, self._values = str(name), rows, values
        self.is_categorical = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
        try:
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
        except (TypeError, NotImplementedError) as error:
            raise ValueError(f"column {self.name!r} must hold numbers or text: {error}") from error
        spelled = _blank([_text(value) for value in distinct.tolist()], missing)
        merged, texts = pd.factorize(np.array(spelled, dtype=object))
        self.codes: NDArray[np.intp] = merged[codes]
        self.texts: list[str] = texts.tolist()

    @classmethod
    def of(cls, frame: pd.DataFrame, name: Any) -> "Column":
        missing = Schema.of(frame).missing
        return cls(name, frame[name], frame.index, MISSING if missing is None else missing)

    def each(self, per_text: Iterable[Any]) -> NDArray[Any]:
        """(rows,): one result for each of `texts`, spread over the rows."""
        return np.array(list(per_text))[self.codes]

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Raises an error that names the first of the `wrong` (rows,), if there is one."""
        if wrong.any():
            first = int(wrong.argmax())
            row = "" if self.rows is None else f", row {self.rows[first]}"
            text = _text(np.asarray(self._values, dtype=object)[first])
            value = repr(text[:60]) if text else "an empty or missing value"
            raise ValueError(f"column {self.name!r}{row}: {value} {problem}")

    def numbers(
        self, advice: str = "correct it, or leave the column out with --ignore (in Python, ignore=)"
    ) -> NDArray[np.float64]:
        """(rows,), with NaN for missing values. Stray text and infinities are refused."""
        values = self.each(map(to_number, self.texts))
        stray = np.isnan(values) & self.each(map(bool, self.texts))
        if stray.any():
            text = self.texts[self.codes[stray.argmax()]]
            if DRESSED_NUMBER.fullmatch(text):
                advice = "save it plainly, with no currency sign, % or thousands separators"
            if re.fullmatch(r"[-+]?\d*,\d+", text):
                advice = "for decimal commas pass --decimal ','; remove thousands separators"
            self.refuse(stray, f"is not a number; {advice}")
        self.refuse(np.abs(values) > _LARGEST, "is infinite or too large")
        return values


def to_number(text: str) -> float:
    """NaN if `text` is not a number. True and false are 1 and 0."""
    try:
        return math.nan if "_" in text else float(text)
    except ValueError:
        return _TRUTH.get(text.lower(), math.nan)


def plain_name(text: str) -> str:
    """The same for "Cat", "cat." and "c at", and for "5" and "5.00"."""
    letters = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"\.$|(?<=\d)\.0+$", "", "".join(letters.split()))


def lookalikes(texts: Iterable[str]) -> list[list[str]]:
    """The groups of texts that have one plain name."""
    groups = defaultdict(list)
    for text in texts:
        groups[plain_name(text)].append(text)
    return [group for group in groups.values() if len(group) > 1]


def find_columns(names: Iterable[Any], columns: Iterable[Any], advice: str = "") -> list[Any]:
    """The column for each name, in any letter case if none has exactly that name."""
    exact, loose = dict.fromkeys(columns), defaultdict(list)
    for column in exact:
        loose[str(column).strip().casefold()].append(column)
    found = []
    for name in names:
        is_exact = isinstance(name, Hashable) and name in exact
        matches = [name] if is_exact else loose[str(name).strip().casefold()]
        if len(matches) != 1:
            raise ValueError(f"no column {name!r}; the columns are {listing(list(exact))}{advice}")
        found.append(matches[0])
    return found


def find_column(name: Any, columns: Iterable[Any]) -> Any:
    return find_columns([name], columns)[0]


def declared_kinds(columns: Iterable[Any], numbers: Any, categories: Any) -> dict[str, Kind]:
    """The kind of each column that the user named. Either list of names may be None."""
    kinds: dict[str, Kind] = {}
    given: dict[Kind, Any] = {"numbers": numbers, "categories": categories}
    for kind, names in given.items():
        for name in find_columns(() if names is None else column_names(names), columns):
            if kinds.setdefault(str(name), kind) != kind:
                raise ValueError(f"column {name!r} cannot be both numbers and categories")
    return kinds


def missing_texts(given: Any) -> frozenset[str] | None:
    """The user's values for missing, one or several, spelled as `Column` spells its texts."""
    if given is None:
        return None
    values = column_names(given)
    if not all(pd.api.types.is_scalar(v) and not isinstance(v, bool) for v in values):
        raise ValueError(f"missing must be a list of texts or numbers, not {given!r}")
    return frozenset(map(_text, values)) - {""}


def column_names(given: Any) -> list[Any]:
    """A list of names, from one name or several."""
    return list(given) if pd.api.types.is_list_like(given) else [given]


def check_unique(what: str, names: Iterable[Any]) -> None:
    texts = pd.Index([str(name) for name in names])
    if texts.has_duplicates:
        raise ValueError(f"the {what} name {texts[texts.duplicated()][0]!r} appears twice")


def listing(names: Sequence[Any], most: int = 30) -> str:
    """Names for a message, quoted so that odd characters show."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(str(name)[:60]) for name in names[:most]) + more


def _text(value: Any) -> str:
    if not isinstance(value, str) and pd.isna(value) is True:
        return ""
    text = unicodedata.normalize("NFC", str(value).strip())
    if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal():
        return text[:-2]
    return text


def _blank(texts: list[str], missing: frozenset[str]) -> list[str]:
    """Makes the missing texts empty. A number such as -999 matches however it is written."""
    if numbers := _finite_numbers(missing):
        texts = ["" if not t.isalpha() and to_number(t) in numbers else t for t in texts]
    return ["" if text in missing else text for text in texts]


@lru_cache(maxsize=16)
def _finite_numbers(texts: frozenset[str]) -> frozenset[float]:
    return frozenset(filter(math.isfinite, map(to_number, texts)))
