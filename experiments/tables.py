"""Compares untuned ensemble sampling with tuned rivals on seven tables and two hard problems.

    python experiments/tables.py DATA_FOLDER

The folder holds mushroom, shuttle, magic, adult, letter, pendigits and covertype_sample, each as
.csv or .csv.gz with its class in the column "label". Finished cells are kept in --out, so the same
command continues a stopped one. Empty that folder after changing the library or the data.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tables_cells import AGENTS, FILES, PEERS, REWARD_RANGES, Cell, Settings, find_table

from ensemble_torch.simulation import Result

Place = tuple[str, str]
"""An agent's name, and a problem's."""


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
    """Plays the cells that are not yet in `args.out`, and returns the Markdown report."""
    agents = _installed(args.agents)
    tables = {problem: find_table(args.data, problem) for problem in args.problems}
    args.out.mkdir(parents=True, exist_ok=True)

    def final(name: str, problem: str, settings: Settings) -> Cell:
        return Cell(problem, tables[problem], settings, args.steps, _runs(name, args), args.seed)

    def trial(name: str, problem: str, settings: Settings) -> Cell:
        # Another seed, so that luck in the search is not carried into the figure.
        steps, runs = args.search_steps or args.steps, args.search_runs
        return Cell(problem, tables[problem], settings, steps, runs, args.seed + 1)

    places = [(name, problem) for problem in tables for name in agents]
    trials = {
        place: [trial(*place, settings) for settings in AGENTS[place[0]].choices()]
        for place in places
        if AGENTS[place[0]].values
    }
    searched = [cell for cells in trials.values() for cell in cells]
    _play(searched, args.out, args.workers)
    picks = {place: _best(cells, args.out) for place, cells in trials.items()}
    finals = {p: final(*p, AGENTS[p[0]].choices()[picks.get(p, 0)]) for p in places}
    yardsticks = [_uniform(cell) for cell in finals.values() if cell.problem in REWARD_RANGES]
    _play([*finals.values(), *yardsticks], args.out, args.workers)

    minutes = sum(cell.read(args.out)["seconds"] for cell in [*searched, *finals.values()]) / 60
    parts = [_results(finals, args.out), _method(args, agents, minutes)]
    return "\n\n".join([*parts, _picks(picks, args)] if picks else parts)


def _installed(wanted: list[str] | None) -> list[str]:
    missing = [name for name in PEERS if importlib.util.find_spec(name) is None]
    for name in missing:
        if wanted is None:
            print(f"{name} is not installed, so it is left out", file=sys.stderr)
        elif name in wanted:
            raise ValueError(f"{name} is not installed: pip install {name}")
    return [name for name in dict.fromkeys(wanted or AGENTS) if name not in missing]


def _runs(name: str, args: argparse.Namespace) -> int:
    if name in PEERS and args.peer_runs:
        return args.peer_runs
    return args.rival_runs if AGENTS[name].values and args.rival_runs else args.runs


def _play(cells: list[Cell], out: Path, workers: int) -> None:
    waiting = list({cell.path(out): cell for cell in cells if not cell.path(out).exists()}.values())
    with ExitStack() as stack:
        play = partial(Cell.play, out=out)
        finished: Iterable[Cell] = map(play, waiting)
        if workers > 1 and waiting:
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(workers))
            finished = pool.imap_unordered(play, waiting)
        for count, cell in enumerate(finished, 1):
            kept = cell.read(out)
            figures = f"{statistics.mean(kept['regrets']):,.0f} in {kept['seconds']:.1f} s"
            print(f"{count}/{len(waiting)} {cell.problem} {cell.agent}: {figures}", file=sys.stderr)


def _best(cells: list[Cell], out: Path) -> int:
    regrets = [statistics.mean(cell.read(out)["regrets"]) for cell in cells]
    return regrets.index(min(regrets))


def _uniform(cell: Cell) -> Cell:
    return replace(cell, agent={"kind": "uniform"})


def _figure(cell: Cell, out: Path) -> Result:
    """Each run's mistakes, or its regret as a percentage of a uniform policy's mean."""
    regrets = torch.tensor(cell.read(out)["regrets"], dtype=torch.float64)
    if cell.problem in REWARD_RANGES:
        regrets = 100 * regrets / statistics.mean(_uniform(cell).read(out)["regrets"])
    return Result(regrets)


def _results(finals: dict[Place, Cell], out: Path) -> str:
    figures = {place: _figure(cell, out) for place, cell in finals.items()}
    texts = {}
    for (name, problem), figure in figures.items():
        digits, unit = (1, "%") if problem in REWARD_RANGES else (0, "")
        mean = f"{figure.regret:,.{digits}f}{unit}"
        if figure.regret == min(f.regret for place, f in figures.items() if place[1] == problem):
            mean = f"**{mean}**"
        error = f" ± {figure.regret_se:,.{digits}f}" if len(figure.regrets) > 1 else ""
        texts[name, problem] = mean + error
    return _markdown(texts)


def _method(args: argparse.Namespace, agents: list[str], minutes: float) -> str:
    others: dict[int, list[str]] = {}
    for name in agents:
        if _runs(name, args) != args.runs:
            others.setdefault(_runs(name, args), []).append(name)
    fewer = "".join(f"; {runs} for {', '.join(names)}" for runs, names in others.items())
    return (
        f"Mistakes in {args.steps:,} steps; a percentage is a share of a uniform policy's regret. "
        f"Means ± standard errors of {args.runs} runs{fewer}. The lowest is in bold. "
        f"All the cells took {minutes:.1f} CPU-minutes."
    )


def _picks(picks: dict[Place, int], args: argparse.Namespace) -> str:
    """The values tried are listed once, and the table gives each problem's pick among them."""
    texts, grids = {}, {}
    for (name, problem), index in picks.items():
        grid = AGENTS[name]
        labels = [f"`{value}`" for value in grid.values]
        grids[name] = f"- {name}, `{grid.setting}`: {', '.join(labels)}"
        texts[name, problem] = f"#{index + 1}" if isinstance(grid.values[0], str) else labels[index]
    how = (
        f"These agents were tuned for each problem, on {args.search_runs} other runs of "
        f"{args.search_steps or args.steps:,} steps. The rest have their defaults everywhere."
    )
    return "\n\n".join([how, "\n".join(grids.values()), _markdown(texts)])


def _markdown(texts: dict[Place, str]) -> str:
    names, problems = (list(dict.fromkeys(column)) for column in zip(*texts, strict=True))
    rows = [["", *problems], ["---", *["---:"] * len(problems)]]
    rows += [[name, *(texts[name, problem] for problem in problems)] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count = parser.add_argument, partial(parser.add_argument, type=_count, metavar="N")
    add("data", type=Path, metavar="DATA_FOLDER")
    add("--out", type=Path, default=Path("runs/tables"), metavar="DIR", help="(runs/tables)")
    names = partial(add, nargs="+", metavar="NAME", help="of: %(choices)s")
    names("--problems", choices=list(FILES), default=list(FILES))
    names("--agents", choices=list(AGENTS))
    count("--steps", default=10_000, help="in a run (10,000)")
    count("--runs", default=10, help="behind each figure (10)")
    count("--rival-runs", help="the same for the tuned agents (--runs)")
    count("--peer-runs", help="the same for other libraries, which are slow (--rival-runs)")
    count("--search-steps", help="in a run of the grid search (--steps)")
    count("--search-runs", default=3, help="for each setting of the grid search (3)")
    count("--workers", default=1, help="processes, of one thread each (1)")
    add("--seed", type=int, default=0, metavar="N", help="of the figures; the search has the next")
    return parser


if __name__ == "__main__":
    sys.exit(main())
