"""`ensemble-torch best-arm`: the pulls and the failure rate of two (ε, δ) searches."""

import argparse

HELP = "search Bernoulli arms for one within epsilon of the best"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("means", type=float, nargs="+", metavar="MEAN", help="each arm's chance of paying 1")
    add("--epsilon", type=float, default=0.1, help="how far from the best is fine (default: 0.1)")
    add("--delta", type=float, default=0.05, help="the chance of failure allowed (default: 0.05)")
    add("--runs", type=int, default=10_000, metavar="N", help="searches to count failures over")
    add("--seed", type=int, default=0, metavar="N", help="the seed of everything random")


def run(args: argparse.Namespace) -> int:
    from ensemble_torch import theory

    searches = {"naive": theory.naive_search, "median elimination": theory.median_elimination}
    settings = args.means, args.epsilon, args.delta, args.runs, args.seed
    results = {name: search(*settings) for name, search in searches.items()}
    print(f"{'search':<20}{'pulls':>14}  failure rate (allowed: {args.delta:g})")
    for name, result in results.items():
        rate = f"{result.failure_rate:.4f} ({result.failures:,} of {result.runs:,} runs)"
        print(f"{name:<20}{result.pulls:>14,}  {rate}")
    return 0
