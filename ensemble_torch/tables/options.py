"""How a table or log was saved. Free of torch and pandas, so that `--help` is quick."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields

SEPARATORS = {"tab": "\t", r"\t": "\t", "space": r"\s+", " ": r"\s+"}
"""The names that `separator` takes besides a character, as pandas spells them."""


@dataclass(frozen=True)
class ReadOptions:
    """The settings of `add_read_flags`, under the names that experiment files use."""

    separator: str | None = None
    decimal: str = "."
    encoding: str = "utf-8-sig"
    skip_rows: int = 0
    no_header: bool = False
    numbers: Sequence[str] | None = None
    categories: Sequence[str] | None = None
    missing: Sequence[str | float] | None = None
    drop_missing: Sequence[str] | None = None


def add_read_flags(parser: ArgumentParser) -> None:
    """Flags that were not given stay None, so that `ReadOptions` alone holds the defaults."""
    add = parser.add_argument_group("reading the file").add_argument
    add("--separator", metavar="CHAR", help="one character, 'tab' or 'space' (default: found)")
    add("--decimal", metavar="CHAR", help="the decimal mark, '.' (default) or ','")
    add("--encoding", metavar="NAME", help="such as cp1252 or utf-16 (default: UTF-8)")
    add("--skip-rows", metavar="N", type=int, help="lines to skip above the header")
    add(
        "--no-header",
        action="store_true",
        default=None,
        help="the first row is data; the columns are then named 1, 2, 3, ...",
    )
    add = parser.add_argument_group("what the columns hold (each may be repeated)").add_argument
    add("--numbers", action="append", metavar="COLUMN", help="a column to read as quantities")
    add("--categories", action="append", metavar="COLUMN", help="a column to one-hot encode")
    add(
        "--missing",
        action="append",
        metavar="VALUE",
        help="a value that means missing, in place of ?, NA, null and the like; '' for none",
    )
    add(
        "--drop-missing",
        action="append",
        metavar="COLUMN",
        help="leave out the rows in which this column, such as the label, is missing",
    )


def read_options(args: Namespace) -> ReadOptions:
    given = {field.name: getattr(args, field.name) for field in fields(ReadOptions)}
    return ReadOptions(**{name: value for name, value in given.items() if value is not None})
