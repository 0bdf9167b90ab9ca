"""Reads a table or log with pandas, then checks that the result is a table."""

import csv
import lzma
import math
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from ensemble_torch import _checks
from ensemble_torch.tables import limits
from ensemble_torch.tables.columns import (
    Column,
    check_unique,
    column_names,
    find_column,
    listing,
    to_number,
)
from ensemble_torch.tables.options import ReadOptions

_SEPARATORS = {"tab": "\t", r"\t": "\t", "space": r"\s+", " ": r"\s+"}
_LAYOUT_ADVICE = (
    "If there is a title or an empty line above the header, pass --skip-rows N; if there is no "
    "header, --no-header; if the columns are split wrongly, --separator (a character, tab or space)"
)
_DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


def read_table(
    path: str | Path, options: ReadOptions, needed: Iterable[str], ignore: Iterable[str] = ()
) -> pd.DataFrame:
    """The file's cells, less the columns in `ignore`, indexed by their row in the file.

    The `needed` columns are known to exist. Cells of a text file stay text.
    """
    _check_options(options)
    if not isinstance(path, str | Path):
        raise ValueError(f"path must be the name of a file, not a {type(path).__name__}")
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    if path.suffix.lower() == ".parquet":
        return select_columns(_read_parquet(path), needed, ignore)
    cells = _read_cells(path, options)
    frame = _name_columns(cells, options.no_header)
    advice = "" if options.no_header else f". {_LAYOUT_ADVICE}"
    frame = select_columns(frame, needed, ignore, advice)
    return _with_decimal_points(frame) if options.decimal == "," else frame


def select_columns(
    frame: pd.DataFrame, needed: Iterable[str], ignore: Iterable[str], advice: str = ""
) -> pd.DataFrame:
    """`frame` less the columns in `ignore`. `advice` ends the message if a needed one is absent."""
    _check_size(frame)
    check_unique("column", frame.columns)
    if not len(frame):
        raise ValueError("the table has no rows of data")
    kept = [find_column(name, frame.columns, advice) for name in needed]
    dropped = [find_column(name, frame.columns) for name in column_names(ignore)]
    if both := [name for name in kept if name in dropped]:
        raise ValueError(f"column {both[0]!r} is needed, so it cannot be ignored")
    return frame.drop(columns=dropped)


def _check_options(options: ReadOptions) -> None:
    separator = options.separator
    one_character = isinstance(separator, str) and len(separator) == 1
    if separator is not None and not one_character and str(separator) not in _SEPARATORS:
        raise ValueError(f"the separator must be one character, tab or space, not {separator!r}")
    if options.decimal not in (".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {options.decimal!r}")
    _checks.number("skip_rows", _checks.whole("skip_rows", options.skip_rows, 0), 0, 10_000)
    _checks.flag("no_header", options.no_header)


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(path)
    except ImportError as error:
        raise ValueError("reading Parquet needs pyarrow: pip install pyarrow") from error
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot read {str(path)!r}: {error}") from error
    return frame.set_axis(range(1, len(frame) + 1))


def _read_cells(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Every row that is not blank, the header too. A cell that a short row lacks is NaN."""
    layout: dict[str, Any] = {
        "sep": _SEPARATORS.get(options.separator or "", options.separator),
        "engine": "python",
        "encoding": str(options.encoding),
        "skiprows": options.skip_rows,
        "header": None,
        "dtype": object,
        "na_filter": False,
        "skipinitialspace": True,
        "skip_blank_lines": False,  # Keeps the row numbers true.
    }
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            cells: pd.DataFrame = pd.read_csv(
                path, nrows=limits.MAX_ROWS + 2, on_bad_lines=_drop_trailing_separator, **layout
            )
            # Given a function for bad lines, pandas silently skips a misquoted second row.
            pd.read_csv(path, nrows=2, usecols=[0], **layout)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"cannot read {str(path)!r} as text ({error}). Name its encoding, such as "
            "--encoding cp1252 or --encoding utf-16, or save it as UTF-8 CSV"
        ) from error
    except (ValueError, csv.Error, pd.errors.ParserWarning) as error:
        cause = str(error).strip().removeprefix("Skipping ").split(" from bad_lines")[0]
        if cause.endswith(("expected after '\"'", "unexpected end of data")):
            cause = 'a quoted value is not closed properly; inside quotes, write " as ""'
        else:
            cause += f". {_LAYOUT_ADVICE}"
        raise ValueError(f"cannot read {str(path)!r}: {cause}") from error
    except _DAMAGED as error:
        raise ValueError(f"cannot read {str(path)!r}: {error}") from error
    _check_size(cells.iloc[1:])
    cells.index += options.skip_rows + 1
    blank = cells.isna() | cells.isin([""])
    return cells.loc[~blank.all(axis=1), ~blank.all(axis=0)]


def _drop_trailing_separator(row: list[str]) -> list[str]:
    if row[-1].strip():
        raise ValueError(f"the row {listing(row, 12)} has more values than the first row")
    return row[:-1] if any(row) else []


def _check_size(frame: pd.DataFrame) -> None:
    limits.check("rows", len(frame), limits.MAX_ROWS, "use a sample")
    limits.check("columns", frame.shape[1], limits.MAX_FEATURES, "keep the useful ones")


def _name_columns(cells: pd.DataFrame, no_header: bool) -> pd.DataFrame:
    if len(cells) < 2:
        raise ValueError("the file has no rows of data")
    short = cells.isna().any(axis=1)
    if short.any():
        raise ValueError(
            f"row {short.idxmax()} has fewer values than the first row. {_LAYOUT_ADVICE}"
        )
    numbers = [str(place + 1) for place in map(int, cells.columns)]
    if no_header:
        return cells.set_axis(numbers, axis=1)
    header, body = cells.iloc[0], cells.iloc[1:]
    if _looks_like_data(header, body):
        raise ValueError(
            f"the first row ({listing(header.tolist(), 6)}) is data, not a header. Pass "
            f"--no-header, and name columns by their number, from 1 to {numbers[-1]}"
        )
    repeats = (body == header).all(axis=1)
    if repeats.any():
        raise ValueError(f"row {repeats.idxmax()} repeats the header; remove it")
    names = pd.Index([name.strip() or n for name, n in zip(header, numbers, strict=True)])
    if names.has_duplicates:
        twice = names[names.duplicated()][0]
        raise ValueError(f"the column name {twice!r} appears twice. {_LAYOUT_ADVICE}")
    return body.set_axis(names, axis=1)


def _looks_like_data(header: pd.Series, body: pd.DataFrame) -> bool:
    """Whether every name is a number, or one of its own column's values."""
    if header.tolist() == [str(place) for place in range(len(header))]:
        return False  # pandas writes this header for columns that have no names.
    return not (body == header).all(axis=1).any() and all(
        not math.isnan(to_number(name.replace(",", "."))) or (body[place] == name).any()
        for place, name in header.items()
    )


def _with_decimal_points(frame: pd.DataFrame) -> pd.DataFrame:
    """Rewrites 7,4 as 7.4. Under decimal commas, 1.234 could be a thousand, so it is refused."""
    for name in frame.columns:
        column = Column.of(frame, name)
        pointed = column.each("." in t and not math.isnan(to_number(t)) for t in column.texts)
        column.refuse(pointed, "has a point, but the decimal mark is ','; remove the points")
    return frame.replace(r"^([-+]?\d*),(\d+(?:[eE][-+]?\d+)?)\s*$", r"\1.\2", regex=True)
