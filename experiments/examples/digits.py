"""Small convolutional ensembles against the default MLP, on scikit-learn's 8×8 digits.

    python experiments/examples/digits.py [--steps N] [--runs N]

Each step shows an image. The agent names a digit, and hears only whether it was right.
"""

import argparse
from collections.abc import Sequence

from sklearn.datasets import load_digits
from torch import nn

import ensemble_torch as et
from ensemble_torch.environments import Classification


def network() -> nn.Module:
    body = nn.Conv2d(1, 8, 4, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*body, nn.Dropout(0.2), nn.Linear(72, 10))


def compare(steps: int, runs: int) -> dict[str, et.Result]:
    """Each agent's mistakes, on the same images in the same orders."""
    digits = load_digits()
    environment = Classification(digits.data, digits.target)
    head = et.ModuleHead(network, features=(1, 8, 8), arms=10)
    shared = et.BackboneHead(lambda: network()[:-1], (1, 8, 8), arms=10, trained=True)
    agents = {
        "CNN": et.agents.ES(head=head),
        "CNN, greedy": et.agents.Greedy(head=head),
        "shared CNN": et.agents.ES(head=shared),
        "default MLP": et.agents.ES(head="mlp"),
    }
    return {name: et.simulate(environment, agent, steps, runs) for name, agent in agents.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args(argv)
    try:
        results = compare(args.steps, args.runs)
    except ValueError as error:
        parser.error(str(error))
    print(f"Mistakes in {args.steps:,} steps: mean ± standard error of {args.runs} runs")
    for name, result in results.items():
        print(f"{name:16} {result.regret:7.1f} ± {result.regret_se:.1f}")


if __name__ == "__main__":
    main()
