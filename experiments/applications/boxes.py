"""Bayesian optimisation over a box: each new point maximises one member, by gradient ascent.

    python experiments/applications/boxes.py [--runs 5] [--evaluations 1000]

The search begins with 20 random points. It goes on in batches of 10, and of 50 after the first 100.
Each ascent takes 30 steps from eight starts. With `pip install '.[botorch]'`, the same search also
runs on draws from BoTorch's `SingleTaskGP`.
"""

import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np
import reporting
import torch
from torch import Tensor

import ensemble_torch as et

Function = Callable[[Tensor], Tensor]
STARTS, ASCENT_STEPS = 8, 30

_HEIGHTS = torch.tensor([1.0, 1.2, 3.0, 3.2])
_SHARPNESS = torch.tensor(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_PEAKS = 1e-4 * torch.tensor(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann(x: Tensor) -> Tensor:
    """Like `ackley`, it maps (points, dimensions) in the unit box to values whose highest is 0."""
    return (_HEIGHTS * (-_SHARPNESS * (x[:, None] - _PEAKS) ** 2).sum(2).exp()).sum(1) - 3.32237


def ackley(x: Tensor) -> Tensor:
    """On [−5, 10], so that the best point is not the centre."""
    z = 15 * x - 5
    bowl, ripples = -0.2 * z.square().mean(1).sqrt(), (2 * torch.pi * z).cos().mean(1)
    return 20 * bowl.exp() + ripples.exp() - 20 - torch.e


PROBLEMS = {"hartmann-6": (hartmann, 6), "ackley-20": (ackley, 20)}


def ascend(draws: Function, starts: Tensor) -> Tensor:
    """(draws, dimensions): each draw's best point, from (draws, starts, dimensions) starts."""
    x = starts.clone().requires_grad_()
    optimizer = torch.optim.Adam([x], 0.05, maximize=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, ASCENT_STEPS)
    for _ in range(ASCENT_STEPS):
        (x.grad,) = torch.autograd.grad(draws(x).sum(), x)
        optimizer.step()
        scheduler.step()
        x.data.clamp_(0, 1)
    return x.detach()[range(len(x)), draws(x).argmax(1)]


class Ensemble:
    """Like the others, it takes all the points so far, and gives `count` draws as one function."""

    def __init__(self, dimensions: int, seed: int, greedy: bool = False) -> None:
        settings = {"prior_scale": 0, "perturbation_scale": 0, "networks": 1} if greedy else {}
        self.agent = et.EnsembleSampling(et.MLPHead(dimensions), 50, seed=seed, **settings)
        self.learned = 0

    def __call__(self, x: Tensor, y: Tensor, count: int) -> Function:
        new, self.learned = slice(self.learned, None), len(x)
        self.agent.fit(x[new, None], torch.zeros_like(y[new]), y[new])
        members = [self.agent.member(int(m)) for m in torch.randperm(50)[:count]]
        return lambda x: torch.stack([m(own) for m, own in zip(members, x, strict=True)])


def gaussian_process(x: Tensor, y: Tensor, count: int) -> Function:
    from botorch import fit_gpytorch_mll, models, sampling
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = models.SingleTaskGP(x, y[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return sampling.pathwise.draw_matheron_paths(model, torch.Size([count]))


def search(problem: str, name: str, evaluations: int, seed: int) -> np.ndarray:
    """(rounds, 3): the evaluations so far, the best one's regret, and the seconds taken."""
    torch.manual_seed(seed)
    (function, dimensions), began = PROBLEMS[problem], time.process_time()
    model = gaussian_process if name == "gp" else Ensemble(dimensions, seed, name == "greedy")
    x, history = torch.empty(0, dimensions, dtype=torch.float64), []
    while len(x) < evaluations:
        count = min(10 if len(x) < 100 else 50, evaluations - len(x))
        starts = torch.rand(count, STARTS, dimensions, dtype=torch.float64)
        if name == "random" or len(x) < 20:
            new = starts[:, 0]
        else:
            y = function(x)
            starts[:, : STARTS // 2] = x[
                y.topk(20).indices[torch.randint(20, (count, STARTS // 2))]
            ]
            new = ascend(model(x, y, count), starts)
        x = torch.cat([x, new])
        history.append((len(x), -function(x).max().item(), time.process_time() - began))
    return np.array(history)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = reporting.make_parser(__doc__, "boxes")
    parser.add_argument("--runs", type=reporting.count, default=3)
    parser.add_argument("--evaluations", type=reporting.count, default=100)
    flags = parser.parse_args(arguments)
    names = ["ensemble", "greedy", "random", *["gp"] * bool(find_spec("botorch"))]
    seeds = range(flags.seed, flags.seed + flags.runs)

    figure, panels = reporting.make_figure("Evaluations", "Regret of the best point", 2)
    reporting.print_row("Problem", "Model", "Evaluations", "Regret", "Seconds")
    for axes, problem in zip(panels, PROBLEMS, strict=True):
        axes.set(title=problem, xscale="log")
        for name in names:
            runs = np.array([search(problem, name, flags.evaluations, seed) for seed in seeds])
            counts, regrets, seconds = runs[0, :, 0].astype(int), runs[..., 1], runs[..., 2]
            reporting.show_runs(axes, flags.out / problem / name, "regret", counts, regrets)
            for row in np.flatnonzero(np.isin(counts, [100, flags.evaluations])):
                figures = [
                    reporting.mean_and_error(regrets[:, row], 2),
                    f"{seconds[:, row].mean():.1f}",
                ]
                reporting.print_row(problem, name, counts[row], *figures)
    reporting.save_figure(figure, flags.out)


if __name__ == "__main__":
    main()
