"""Plays agents on the regret suite, and prints their regrets and scores.

An agent's score is the geometric mean, over a group's problems, of its regret divided by that of
the best baseline played. The "traps" also show the share of runs that are stuck.

Without DATA_FOLDER, only the synthetic problems are played; problems.py
names the files. Finished cells are kept in --out, so the same command continues a stopped one.
After changing the library, a problem or an ablation, delete the cells that it affects.
"""

import argparse
import importlib.util
import multiprocessing
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from agents import USUAL
from cells import AGENTS, Cell, Outcome
from problems import GROUPS, PROBLEMS
from report import report


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        print(compare(args))
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ninterrupted; the same command continues", file=sys.stderr)
        return 130
    return 0


def compare(args: argparse.Namespace) -> str:
    """Plays the cells that are not yet in `args.out`, and returns the report."""
    problems, agents = _problems(args.problems, args.data), list(dict.fromkeys(args.agents))
    if "vw" in agents and importlib.util.find_spec("vowpalwabbit") is None:
        raise ValueError("vw is not installed: pip install vowpalwabbit")

    def cells(problem: str, agent: str) -> list[Cell]:
        steps, runs = args.steps or PROBLEMS[problem].steps, args.runs or PROBLEMS[problem].runs
        return [Cell(problem, agent, c, steps, runs, args.seed) for c in AGENTS[agent].choices]

    def best(problem: str, agent: str) -> Outcome:
        outcomes = (cell.outcome(args.out) for cell in cells(problem, agent))
        return min(outcomes, key=lambda outcome: outcome.result.regret)

    _play([cell for p in problems for agent in agents for cell in cells(p, agent)], args)
    return report({p: {agent: best(p, agent) for agent in agents} for p in problems}, agents)


def _problems(wanted: list[str], data: Path | None) -> list[str]:
    """Opens the groups, and checks the files now rather than hours into the work."""
    names = []
    for word in wanted:
        group = GROUPS.get(word, {})
        names += [name for name in group if data or not group[name].file] if group else [word]
    for name in names:
        if (file := PROBLEMS[name].file) and not (data and (data / file).is_file()):
            raise ValueError(f"{name} needs {file} in {data or 'a DATA_FOLDER'}")
    return list(dict.fromkeys(names))


def _play(cells: list[Cell], args: argparse.Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    waiting = [cell for cell in cells if not cell.path(args.out).exists()]
    with ExitStack() as stack:
        play = partial(Cell.play, data=args.data, out=args.out)
        lines = map(play, waiting)
        if args.workers > 1 and waiting:
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(args.workers))
            lines = pool.imap_unordered(play, waiting)
        for count, line in enumerate(lines, 1):
            print(f"{count}/{len(waiting)} {line}", file=sys.stderr)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="?", metavar="DATA_FOLDER")
    add("--out", type=Path, default=Path("runs/suite"), metavar="DIR", help="(%(default)s)")
    names = partial(add, nargs="+", metavar="NAME", help="of: %(choices)s; by default %(default)s")
    names("--problems", choices=[*GROUPS, *PROBLEMS], default=["scored"])
    names("--agents", choices=list(AGENTS), default=list(USUAL))
    count = partial(add, type=_count, metavar="N")
    count("--steps", help="in a run (each problem's own)")
    count("--runs", help="behind each figure (each problem's own)")
    count("--workers", default=1, help="processes, of one thread each (1)")
    add("--seed", type=int, default=0, metavar="N", help="(0)")
    return parser


if __name__ == "__main__":
    sys.exit(main())
