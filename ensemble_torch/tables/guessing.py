"""Guesses from a column's values whether it holds numbers, categories, or nothing of use."""

import math
import re
from collections.abc import Iterable

import numpy as np

from ensemble_torch.tables.columns import DRESSED_NUMBER, Column, to_number

MAX_CATEGORIES = 256
FEW = 10
"""Up to this many distinct values are never taken for identifiers or measurements."""

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-.]\d\d?[-.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d|{_MONTH} \d\d?, \d{{4}}",
    re.IGNORECASE,
)
_JSON = re.compile(r"""\{\s*["']""")
JSON_HINT = "JSON, whose fields need columns of their own"
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_ID_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$|^(index|level_0)$")
_PANDAS_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*")
_UNIX_TIME = 1e9  # September 2001, in seconds.


def is_numeric(column: Column) -> bool:
    """Whether the column is meant to hold numbers, be there stray text in it or not."""
    if column.is_categorical:
        return False
    numeric = np.array(
        [not math.isnan(to_number(t)) or bool(DRESSED_NUMBER.fullmatch(t)) for t in column.texts]
    )
    # A mark such as "-" stands in for a value, so it is no sign of text.
    words = ~numeric & [any(map(str.isalnum, text)) for text in column.texts]
    rows = np.bincount(column.codes)
    if len(column.texts) <= FEW:  # A short list such as 2, 3, 4, "5 or more" is categories.
        return bool(rows[numeric].sum() > 9 * rows[words].sum())
    return bool(rows[numeric].sum() > rows[words].sum() or numeric.sum() > max(FEW, words.sum()))


def is_mostly_distinct(column: Column) -> bool:
    return len(column.texts) > max(FEW, _rows(column, map(bool, column.texts)) / 2)


def why_useless(column: Column) -> str | None:
    """The reason to leave the column out, if there is one."""
    if len(column.texts) == 1:
        return "constant" if column.texts[0] else "empty"
    if column.is_categorical and len(column.texts) <= MAX_CATEGORIES:
        return None
    if _PANDAS_INDEX_NAME.fullmatch(column.name):
        return "an index that pandas wrote"
    if is_numeric(column):
        return "an identifier or row number" if _numbers_the_rows(column) else None
    if _mostly(column, _DATE):
        return "dates or times"
    if is_mostly_distinct(column) or len(column.texts) > MAX_CATEGORIES:
        # Unlike dates, times of day recur in new rows, so a few of them are categories.
        what = "times" if _mostly(column, _TIME_OF_DAY) else "an identifier or free text"
        what = JSON_HINT if is_json(column) else what
        return f"{what}, with {len(column.texts):,} different values"
    return None


def is_time(column: Column) -> bool:
    """Whether the column holds dates, times of day, or Unix times under a name that is no id's."""
    is_unix = all(to_number(text) > _UNIX_TIME for text in column.texts if text)
    is_written = _mostly(column, _DATE) or _mostly(column, _TIME_OF_DAY)
    return is_written or (is_unix and not _ID_NAME.search(column.name))


def is_json(column: Column) -> bool:
    return _mostly(column, _JSON)


def rises(column: Column) -> bool:
    """Whether the column holds whole numbers, each larger than the one above it."""
    if len(column.texts) <= FEW or not all(text.isdecimal() for text in column.texts):
        return False
    return bool((np.diff(column.each(map(float, column.texts))) > 0).all())


def _numbers_the_rows(column: Column) -> bool:
    if not is_mostly_distinct(column) or not all(text.isdecimal() for text in column.texts):
        return False
    values = column.each(map(float, column.texts))
    consecutive = np.diff(np.sort(values)) == 1
    # Sorted measurements rise too, but by uneven steps.
    counts_up = rises(column) and (consecutive.mean() > 0.5 or values[0] > _UNIX_TIME)
    return bool(consecutive.all() or counts_up or _ID_NAME.search(column.name))


def _mostly(column: Column, pattern: re.Pattern[str]) -> bool:
    """Whether over half of the rows that have a value begin with the pattern."""
    matches = (bool(pattern.match(text)) for text in column.texts)
    return _rows(column, matches) > _rows(column, map(bool, column.texts)) / 2


def _rows(column: Column, per_text: Iterable[bool]) -> int:
    return int(np.count_nonzero(column.each(per_text)))
