"""Names the cause after a text file has been refused. Nothing here changes what is read."""

import csv
import re
from pathlib import Path

import pandas as pd

from ensemble_torch.tables import limits
from ensemble_torch.tables.files import DAMAGED, QuotingError
from ensemble_torch.tables.options import ReadOptions

_ENDINGS = {
    "a Weka ARFF file": ".arff",
    "a Vowpal Wabbit file": ".vw",
    "a LIBSVM file": ".libsvm .svm .svmlight",
    "a JSON file": ".json .jsonl .ndjson",
    "a spreadsheet other than .xlsx": ".xls .xlsb .xlsm .ods .numbers",
    "a file of arrays or Python objects": ".npy .npz .pt .pkl .pickle .mat .h5 .hdf5",
    "a database or a statistics program's file": ".db .sqlite .feather .arrow .dta .sav .rds",
}
_FIRST_LINES = {
    "a Weka ARFF file": r"(?i)@relation\s",
    "a Vowpal Wabbit file": r"(shared|[-\d.:,]+( [\d.]+)?) \|(?!.* \| )",
    "a LIBSVM file": r"[-+\d.]+ \d+:[-\d.]+ \d+:",
    "a JSON file": r'\[?\{"|[\[{]$',
}
_ROWS_TO_COMPARE = 20


def explain(error: ValueError, path: Path, options: ReadOptions) -> str:
    """A message that names the cause of `error`, or else its own."""
    if not path.stat().st_size:
        return f"cannot read {str(path)!r}: the file is empty"
    misquoted = isinstance(error, QuotingError)
    lines = _lines(path, options, limits.MAX_ROWS if misquoted else _ROWS_TO_COMPARE)
    filled = [line for line in lines if line.strip()]
    if other := _other_format(path, filled[0] if filled else ""):
        return (
            f"{str(path)!r} looks like {other}, which is not read. The formats that are read "
            "are CSV and other delimited text, Parquet (.parquet) and Excel (.xlsx)"
        )
    if filled and (stated := re.fullmatch('\ufeff?"?sep=(.)"?', filled[0], re.IGNORECASE)):
        mark = "tab" if stated[1] == "\t" else repr(stated[1])
        return (
            f"the first line, sep={stated[1]}, is Excel's note of the separator and no header; "
            f"pass --skip-rows {options.skip_rows + 1} --separator {mark}"
        )
    if misquoted:
        odd = (row for row, line in enumerate(lines, options.skip_rows + 1) if line.count('"') % 2)
        row = next(odd, None)
        return f"{error}" + (f". Row {row} is the first with an unmatched mark" if row else "")
    if options.separator is None and (message := _wrong_separator(filled)):
        return message
    return str(error)


def _lines(path: Path, options: ReadOptions, most: int) -> list[str]:
    try:
        return pd.read_csv(
            path,
            sep="\x1f",
            names=["line"],
            quoting=csv.QUOTE_NONE,
            encoding=str(options.encoding),
            skiprows=options.skip_rows,
            nrows=most,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
        )["line"].tolist()
    except (ValueError, LookupError, *DAMAGED):
        return []


def _other_format(path: Path, first_line: str) -> str | None:
    own = {suffix.lower() for suffix in path.suffixes}
    named = [name for name, endings in _ENDINGS.items() if own.intersection(endings.split())]
    named += [name for name, start in _FIRST_LINES.items() if re.match(start, first_line)]
    return named[0] if named else None


def _wrong_separator(lines: list[str]) -> str | None:
    """pandas takes the separator from the first line alone, where a name can mislead it."""
    if len(lines) < 2:
        return None
    try:
        taken = csv.Sniffer().sniff(lines[0]).delimiter
    except csv.Error:
        return None
    for mark, flag in {"\t": "tab", ";": "';'", "|": "'|'", ",": "','"}.items():
        if mark in lines[0] and len({line.count(mark) for line in lines}) == 1:
            if mark == taken:
                return None
            return (
                f"the first row, {lines[0][:80]!r}, was split at {taken!r}, but the rows are "
                f"separated by {mark!r}; pass --separator {flag}"
            )
    return None
