"""Reads a table or log, and selects its columns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ensemble_torch import _checks, _paths
from ensemble_torch.tables import causes, cells, files, limits
from ensemble_torch.tables.columns import (
    Column,
    check_unique,
    column_names,
    declared_kinds,
    find_columns,
    listing,
    missing_texts,
)
from ensemble_torch.tables.options import SEPARATORS, ReadOptions
from ensemble_torch.tables.schema import Schema

Names = Iterable[str]


def read_table(
    path: str | Path, options: ReadOptions, needed: Names, ignore: Names = ()
) -> pd.DataFrame:
    """The file's cells, less the columns in `ignore`, indexed by their row in the file.

    The `needed` columns are known to exist. Cells stay text, except those of a Parquet file.
    The result carries a `Schema`, which `Column.of` and `TableEncoding` follow.
    """
    _check_options(options)
    path = _paths.local(path)
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    readers = {".parquet": _read_parquet, ".xlsx": _read_workbook}
    return readers.get(path.suffix.lower(), _read_text)(path, options, needed, ignore)


def select_columns(
    frame: pd.DataFrame,
    needed: Names,
    ignore: Names,
    options: ReadOptions,
    index: Sequence[str] = (),
    advice: str = "",
) -> pd.DataFrame:
    """`frame` less the columns in `ignore`, with what `options` say of its columns as a `Schema`.

    The `index` columns are left out too, unless they are needed or their kind is given.
    `advice` ends the message if a needed column is absent.
    """
    _check_size(frame)
    check_unique("column", frame.columns)
    if not len(frame):
        raise ValueError("the table has no rows of data")
    kept = find_columns(needed, frame.columns, advice)
    dropped = find_columns(column_names(ignore), frame.columns)
    if both := [name for name in kept if name in dropped]:
        raise ValueError(f"column {both[0]!r} is needed, so it cannot be ignored")
    kinds = declared_kinds(frame.columns, options.numbers, options.categories)
    missing = missing_texts(options.missing)
    if missing and options.decimal == ",":
        missing |= missing_texts([cells.with_decimal_point(text) for text in missing]) or set()
    named = {*kept, *dropped, *kinds}
    left_out = {name: "the file's index" for name in index if name not in named}
    frame = Schema(kinds, missing, left_out).attach(frame)
    for name in find_columns(column_names(options.drop_missing or ()), frame.columns):
        frame = _without_missing(frame, name)
    return frame.drop(columns=[*dropped, *left_out])


def _without_missing(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """The rows that have a value in this column, with a warning that counts the others."""
    column, schema = Column.of(frame, name), Schema.of(frame)
    if not (has_value := column.each(map(bool, column.texts))).any():
        raise ValueError(f"column {column.name!r} is missing in every row")
    if has_value.all():
        return frame
    count = f"{(~has_value).sum():,} of {len(frame):,} rows"
    warning = f"{count} are left out, because {column.name!r} is missing in them"
    return replace(schema, warnings=(*schema.warnings, warning)).attach(frame[has_value])


def _check_options(options: ReadOptions) -> None:
    separator = options.separator
    one_character = isinstance(separator, str) and len(separator) == 1
    if separator is not None and not one_character and str(separator) not in SEPARATORS:
        raise ValueError(f"the separator must be one character, tab or space, not {separator!r}")
    if options.decimal not in (".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {options.decimal!r}")
    _checks.number("skip_rows", _checks.whole("skip_rows", options.skip_rows, 0), 0, 10_000)
    _checks.flag("no_header", options.no_header)


def _check_size(frame: pd.DataFrame) -> None:
    limits.check("rows", len(frame), limits.MAX_ROWS, "use a sample")
    limits.check("columns", frame.shape[1], limits.MAX_FEATURES, "keep the useful ones")


def _read_parquet(path: Path, options: ReadOptions, needed: Names, ignore: Names) -> pd.DataFrame:
    frame = files.read_parquet(path)
    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index) if index else frame
    frame = frame.set_axis(range(1, len(frame) + 1)).rename(columns=str)
    return select_columns(frame, needed, ignore, options, [str(name) for name in index])


def _read_workbook(path: Path, options: ReadOptions, needed: Names, ignore: Names) -> pd.DataFrame:
    grid, sheets = files.read_workbook(path, options)
    unread = [f"only the first sheet is read, not {listing(sheets[1:], 5)}"] if sheets[1:] else []
    try:
        frame = _as_table(grid, options, needed, ignore)
    except ValueError as error:
        raise ValueError("; ".join([str(error), *unread])) from error
    return _check_numbers(frame, options, unread)


def _read_text(path: Path, options: ReadOptions, needed: Names, ignore: Names) -> pd.DataFrame:
    try:
        grid = files.read_text(path, options)
        warnings = list(cells.about_line_breaks(grid))
        frame = _as_table(grid, options, needed, ignore)
    except ValueError as error:
        raise ValueError(causes.explain(error, path, options)) from error
    return _check_numbers(frame, options, warnings)


def _as_table(
    grid: pd.DataFrame, options: ReadOptions, needed: Names, ignore: Names
) -> pd.DataFrame:
    _check_size(grid.iloc[1:])
    frame, index = cells.name_columns(cells.without_blanks(grid), options.no_header)
    advice = "" if options.no_header else f". {files.LAYOUT_ADVICE}"
    return select_columns(frame, needed, ignore, options, index, advice)


def _check_numbers(frame: pd.DataFrame, options: ReadOptions, warnings: list[str]) -> pd.DataFrame:
    """The frame with decimal points, and with these warnings and its own in its `Schema`."""
    if options.decimal == ",":
        frame = cells.with_decimal_points(frame)
    else:
        warnings = [*warnings, *cells.about_thousands(frame)]
    schema = Schema.of(frame)
    return replace(schema, warnings=(*warnings, *schema.warnings)).attach(frame)
