"""`ensemble-torch demo`: three small experiments that come with the package."""

import argparse
import os
from pathlib import Path

from ensemble_torch import _paths

HELP = "watch ensemble sampling learn, in under a minute and with no files"

_EXPERIMENTS = {
    "linear": "Linear bandit: with more members, ensemble sampling approaches Thompson sampling.",
    "wheel": "Wheel bandit: a neural ensemble finds the rare big rewards that greedy misses.",
    "noisy": "Noisy rewards: the default measures the noise, and beats a greedy network.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="where to write (default: runs/demo-<time>)")


def run(args: argparse.Namespace) -> int:
    from ensemble_torch.lab.commands import console
    from ensemble_torch.lab.experiments import experiment, folder

    out = _paths.local(args.out or folder.default_path("demo"))
    folder.require_unused(out)
    succeeded = True
    for name, lesson in _EXPERIMENTS.items():
        print(lesson)
        settings = experiment.load(Path(__file__).parent / "demos" / f"{name}.toml")
        succeeded &= console.run(settings, out / name, workers=min(2, os.cpu_count() or 1))
    console.print_hint(out)
    return 0 if succeeded else 1
