"""`ensemble-torch evaluate`"""

import argparse
from dataclasses import asdict

from ensemble_torch.tables.options import add_read_flags, read_options

HELP = "estimate what a policy would have earned on a log of decisions"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", metavar="LOG", help="a table with one decision a row, or a .jsonl file")
    add("--action", metavar="COLUMN", help="what was done (needed for a table)")
    add("--reward", metavar="COLUMN", help="what it earned (needed for a table)")
    add("--probability", metavar="COLUMN", help="the logger's chance of that action")
    add("--ignore", action="append", default=[], metavar="COLUMN", help="a column to leave out")
    add("--agent", metavar="FILE", help="a saved agent (default: fit one on other rows)")
    add("--policy", metavar="ACTION", help="score always taking this action, in place of an agent")
    add("--head", help="of the ensemble that is fitted: mlp (default) or linear")
    add("--seed", type=int, metavar="N", help="of the split into folds and the fitting")
    add_read_flags(parser)


def run(args: argparse.Namespace) -> int:
    from ensemble_torch.lab.logs import evaluate

    given = {key: getattr(args, key) for key in ("head", "seed") if getattr(args, key) is not None}
    given |= asdict(read_options(args))
    columns = args.action, args.reward, args.probability, args.ignore
    print(evaluate(args.log, *columns, args.agent, policy=args.policy, **given).describe())
    return 0
