"""`ensemble-torch run`: an experiment file, or the default comparison on a table."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ensemble_torch import _paths
from ensemble_torch.tables.options import ReadOptions, add_read_flags, read_options

HELP = "run an experiment file, or compare agents on a table"

_TABLE_AGENTS = {
    "es-mlp": {"kind": "es", "head": "mlp"},
    "es-linear": {"kind": "es", "head": "linear"},
    "greedy": {"kind": "greedy", "head": "linear"},
}
_OVERRIDES = ("steps", "runs", "seed", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="an experiment (.toml), or a table")
    add("--out", metavar="DIR", help="the run folder (default: runs/<name>-<time>)")
    add("--steps", type=int, metavar="N", help="steps in a run")
    add("--runs", type=int, metavar="N", help="independent runs to average over")
    add("--seed", type=int, metavar="N", help="the seed of everything random")
    add("--device", help="cpu, cuda or cuda:N")
    add("--resume", action="store_true", help="continue --out, or this file's latest run")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--workers", type=int, default=1, metavar="N", help="processes, of one thread each")
    where("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    outcome = parser.add_mutually_exclusive_group().add_argument
    outcome("--label", metavar="COLUMN", help="the table's column of right answers")
    outcome(
        "--rewards",
        action="extend",
        nargs="+",
        metavar="COLUMN",
        help="or a column of rewards for each action; * matches any text",
    )
    add("--ignore", action="append", default=[], metavar="COLUMN", help="a column to leave out")
    add_read_flags(parser)


def run(args: argparse.Namespace) -> int:
    from ensemble_torch.lab.commands import console
    from ensemble_torch.lab.experiments import experiment, folder

    overrides = {key: getattr(args, key) for key in _OVERRIDES if getattr(args, key) is not None}
    args.file = _paths.local(args.file)
    settings = experiment.load(_source(args), overrides)
    out = _paths.local(args.out or folder.default_path(args.file.name.split(".")[0], args.resume))
    try:
        succeeded = console.run(settings, out, args.workers, args.scheduler, args.resume)
    except KeyboardInterrupt as interrupt:
        if (out / folder.RECORD).exists():
            interrupt.add_note(f"to continue {out}, repeat the command with --resume")
        raise
    console.print_hint(out)
    return 0 if succeeded else 1


def _source(args: argparse.Namespace) -> Path | dict[str, Any]:
    options = read_options(args)
    if args.file.suffix.lower() == ".toml":
        if args.label is not None or args.rewards or args.ignore or options != ReadOptions():
            raise ValueError(
                "--label, --rewards, --ignore and the reading flags are for a table; "
                "in an experiment file, set them under [environment]"
            )
        return args.file
    if args.label is None and not args.rewards:
        raise ValueError(
            f"{args.file} does not end in .toml, so it is read as a table: "
            "name its column of right answers with --label COLUMN, or its actions' columns of "
            "rewards with --rewards"
        )
    table = {"kind": "table", "path": str(args.file), "label": args.label, "ignore": args.ignore}
    if args.rewards:
        table |= {"kind": "reward-table", "rewards": args.rewards}
        del table["label"]
    given = {key: value for key, value in asdict(options).items() if value is not None}
    return {"environment": table | given, "agents": _TABLE_AGENTS}
