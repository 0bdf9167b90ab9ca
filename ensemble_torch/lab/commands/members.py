"""`ensemble-torch members`: the smallest ensemble that does about as well as Thompson sampling."""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ensemble_torch.lab.experiments.experiment import Experiment
    from ensemble_torch.simulation import Result

HELP = "find how many members come within a margin of Thompson sampling's regret"

_LADDER = [1, 2, 3, 5, 10, 20, 30, 50, 100]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="an experiment whose problem to use")
    add("--features", type=int, metavar="D", help="without a file, a linear problem's dimension")
    add("--actions", type=int, metavar="K", help="its number of actions")
    add("--noise-std", type=float, metavar="S", help="its noise level")
    add("--steps", type=int, metavar="N", help="the horizon (default: the file's, or 1000)")
    add("--runs", type=int, metavar="N", help="runs to average over (default: the file's, or 500)")
    add(
        "--margin", type=float, default=0.1, help="the extra regret allowed (default: 0.1, or 10%%)"
    )
    add("--ladder", type=int, nargs="+", default=_LADDER, metavar="M", help="the sizes to try")
    add("--seed", type=int, metavar="N", help="the seed of everything random")
    add("--device", help="cpu, cuda or cuda:N")


def run(args: argparse.Namespace) -> int:
    from ensemble_torch.lab.experiments.plan import make_plan
    from ensemble_torch.theory.ladder import Rung, climb

    experiment = _experiment(args)
    # Planning refuses what Thompson sampling cannot play, and what would not fit in memory.
    play = partial(_play, experiment, make_plan(experiment).chunk_runs[0])
    steps, runs = experiment.steps, experiment.runs
    rungs: list[Rung] = []
    for rung in climb(play, args.ladder, args.margin):
        if not rungs:
            print(f"Regret after {steps:,} steps, ± standard error over {runs:,} runs\n")
            print(_row("TS", rung.thompson))
        rungs.append(rung)
        verdict = ("within" if rung.within else "outside") + " (too close to call)" * rung.close
        print(f"{_row(f'M = {rung.members}', rung.ensemble)}  {verdict}", flush=True)
    smallest = next((rung.members for rung in rungs if rung.within), "none of these")
    print(f"\nSmallest M within {100 * args.margin:g}% of Thompson sampling: {smallest}")
    if any(rung.close for rung in rungs):
        print("More --runs would settle the sizes that are too close to call.")
    print(_theorem(experiment))
    return 0


def _experiment(args: argparse.Namespace) -> "Experiment":
    from ensemble_torch import _checks
    from ensemble_torch.lab.experiments.experiment import load

    problem = _given(args, "features", "actions", "noise_std")
    if args.file and problem:
        raise ValueError(
            "give an experiment file or --features, --actions and --noise-std, not both"
        )
    source = args.file or {"environment": {"kind": "linear", **problem}, "runs": 500}
    largest = max(_checks.whole("each size in --ladder", size) for size in args.ladder)
    agents = {"ts": {"kind": "ts"}, "es": {"kind": "es", "members": largest}}
    replaced = {"agents": agents, "sweep": {}, "mismatch": False}
    experiment = load(source, replaced | _given(args, "steps", "runs", "seed", "device"))
    _checks.whole("runs", experiment.runs, 2)  # One run has no standard error.
    return experiment


def _play(experiment: "Experiment", chunk_runs: int, spec: dict[str, Any]) -> "Result":
    """Keeps every run's regret, so that agents can be compared problem by problem."""
    import torch

    from ensemble_torch.agents.kinds import build_agent
    from ensemble_torch.lab.experiments import building
    from ensemble_torch.simulation import Result, Simulation

    environment, regrets = building.environment(experiment), []
    agent = build_agent(spec, environment.task)
    for chunk, first in enumerate(range(0, experiment.runs, chunk_runs)):
        runs = min(chunk_runs, experiment.runs - first)
        streams = building.streams(experiment, chunk)
        simulation = Simulation(environment, agent, runs, streams, experiment.delay)
        for _ in range(experiment.steps):
            simulation.step()
        regrets.append(simulation.regret.cpu())
    return Result(torch.cat(regrets))


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _row(name: str, result: "Result") -> str:
    return f"{name:<10}{result.regret:>10,.2f} ± {result.regret_se:<7,.2f}"


def _theorem(experiment: "Experiment") -> str:
    from ensemble_torch.environments import Linear
    from ensemble_torch.lab.experiments import building
    from ensemble_torch.theory.applicable import problem_constants
    from ensemble_torch.theory.linear_bounds import matching_members
    from ensemble_torch.theory.monitor import MismatchMonitor

    environment, steps = building.environment(experiment), experiment.steps
    if not (isinstance(environment, Linear) and MismatchMonitor.applies(environment)):
        return "Theorem 1 does not cover this problem: it needs a linear one drawn from its prior."
    if experiment.delay:
        return "Theorem 1 does not cover delayed rewards."
    problem = problem_constants(environment)
    order = problem.actions * steps / problem.features
    matching = matching_members(problem, steps)
    exact = f"; its two terms are equal at M = {matching:,}" if matching else ""
    return f"Theorem 1 asks for M of order KT/d = {order:,.0f}{exact}."
