"""What a table's column holds: numbers, categories, or nothing that a model can use."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MAX_CATEGORIES = 256
FEW = 10
"""Up to this many distinct values are never taken for identifiers or measurements."""

_MISSING = frozenset(["?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])
_TRUTH = {"true": 1.0, "false": 0.0}
_LARGEST = 1e150  # Its square is still finite.
# Meant as numbers, though `float` refuses them: 7,4  1,234.50  12%  $5  (3)
_DRESSED_NUMBER = re.compile(r"[-+−(]?[$€£]?\s?\d+([.,'’\s]\d{3})*([.,]\d+)?\s?[%$€£)]?")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-.]\d\d?[-.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?:\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d|{_MONTH} \d\d?, \d{{4}}",
    re.IGNORECASE,
)
_ID_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$")


class Column:
    """A column as its distinct `texts`, and `codes` (rows,) that index them.

    Going through text makes 3, 3.0 and " 3" one value, whether they came from a file, a
    DataFrame or a dict. A missing value is "". `rows` names the rows in messages.
    """

    def __init__(self, name: Any, values: Any, rows: Any = None) -> None:
        self.name, self.rows = str(name), rows
        try:
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
        except (TypeError, NotImplementedError) as error:
            raise ValueError(f"column {self.name!r} must hold numbers or text: {error}") from error
        merged, texts = pd.factorize(np.array([_text(v) for v in distinct.tolist()], dtype=object))
        self.codes: NDArray[np.intp] = merged[codes]
        self.texts: list[str] = texts.tolist()

    @classmethod
    def of(cls, frame: pd.DataFrame, name: Any) -> "Column":
        return cls(name, frame[name], frame.index)

    def each(self, per_text: Iterable[Any]) -> NDArray[Any]:
        """(rows,): one result for each of `texts`, spread over the rows."""
        return np.array(list(per_text))[self.codes]

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        """Raises an error that names the first of the `wrong` (rows,), if there is one."""
        if wrong.any():
            first = int(wrong.argmax())
            row = "" if self.rows is None else f", row {self.rows[first]}"
            text = self.texts[self.codes[first]]
            value = repr(text[:60]) if text else "an empty or missing value"
            raise ValueError(f"column {self.name!r}{row}: {value} {problem}")

    def numbers(
        self, advice: str = "correct it, or leave the column out with --ignore"
    ) -> NDArray[np.float64]:
        """(rows,), with NaN for missing values. Stray text and infinities are refused."""
        values = self.each(map(to_number, self.texts))
        stray = np.isnan(values) & self.each(map(bool, self.texts))
        if stray.any():
            if re.fullmatch(r"[-+]?\d*,\d+", self.texts[self.codes[stray.argmax()]]):
                advice = "for decimal commas pass --decimal ','; remove thousands separators"
            self.refuse(stray, f"is not a number; {advice}")
        self.refuse(np.abs(values) > _LARGEST, "is infinite or too large")
        return values

    def is_numeric(self) -> bool:
        """Whether the column is meant to hold numbers, be there stray text in it or not."""
        numeric = [
            not math.isnan(to_number(t)) or bool(_DRESSED_NUMBER.fullmatch(t)) for t in self.texts
        ]
        # A short list such as 2, 3, 4, "5 or more" is a set of categories.
        return self._share(numeric) > (0.9 if len(self.texts) <= FEW else 0.5)

    def is_mostly_distinct(self) -> bool:
        return len(self.texts) > max(FEW, np.count_nonzero(self.each(map(bool, self.texts))) / 2)

    def why_useless(self) -> str | None:
        """The reason to leave the column out, if there is one."""
        if len(self.texts) == 1:
            return "constant" if self.texts[0] else "empty"
        if self.is_numeric():
            return "an identifier or row number" if self._numbers_the_rows() else None
        if self._share(bool(_DATE.match(text)) for text in self.texts) > 0.5:
            return "dates or times"
        if self.is_mostly_distinct() or len(self.texts) > MAX_CATEGORIES:
            return f"an identifier or free text, with {len(self.texts):,} different values"
        return None

    def _numbers_the_rows(self) -> bool:
        if not self.is_mostly_distinct() or not all(text.isdecimal() for text in self.texts):
            return False
        values = self.each(map(float, self.texts))
        counts_up = (np.diff(values) > 0).all() or (np.diff(np.sort(values)) == 1).all()
        return bool(counts_up or _ID_NAME.search(self.name))

    def _share(self, per_text: Iterable[bool]) -> float:
        """The share of rows that pass a test, among those that have a value."""
        return self.each(per_text).sum() / max(1, self.each(map(bool, self.texts)).sum())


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


def find_column(name: Any, columns: Iterable[Any], advice: str = "") -> Any:
    """The column called `name`, in any letter case if none has exactly that name."""
    columns = list(columns)
    if name in columns:
        return name
    matches = [c for c in columns if str(c).strip().casefold() == str(name).strip().casefold()]
    if len(matches) != 1:
        raise ValueError(f"no column {name!r}; the columns are {listing(columns)}{advice}")
    return matches[0]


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
    return "" if text in _MISSING else text
