"""Learns a reward model from comparisons, and chooses which pairs a person should compare.

    python experiments/applications/duels.py [--jester jester.csv.gz] [--runs 10]

The choice is by double Thompson sampling (Dwaracherla, Asghari, Hao and Van Roy, 2024). A person
is a row of the file, whose columns reward_* rate the answers, and whose others are the context.
They prefer the answer that they rated higher. Without a file, the people are synthetic.

In Jester, each of 10,000 people has rated 32 jokes that serve as the context, and eight that serve
as answers. The loss is Bradley and Terry's. The greedy pair is the best two by the members' mean.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import reporting
import torch
from torch import Tensor, nn

import ensemble_torch as et

BATCH, GRADIENT_STEPS, MEMBERS = 64, 10, 10
PRIOR = 0.3  # The deviation of each weight.


def double_thompson(values: Tensor) -> Tensor:
    """(people, 2) from (members, people, answers): one member's best, and another's other best.

    If all the members agree, the second answer is a random member's runner-up.
    """
    people = torch.arange(values.shape[1])
    shuffled = values[torch.rand(values.shape[:2]).argsort(0), people]
    best = shuffled.argmax(2)
    differs = best != best[0]
    runner_up = shuffled[-1].topk(2).indices[:, 1]
    second = best[differs.int().argmax(0), people].where(differs.any(0), runner_up)
    return torch.stack([best[0], second], 1)


PAIRS = {
    "double-thompson": double_thompson,
    "greedy": lambda values: values.mean(0).topk(2).indices,
    "random": lambda values: torch.rand(values.shape[1:]).topk(2).indices,
}


def bradley_terry(values: Tensor, ranked: Tensor) -> Tensor:
    """(rows,) from one member's (rows, answers) values, and the (rows, 2) winners and losers."""
    winner, loser = values.gather(1, ranked).T
    return -nn.functional.logsigmoid(winner - loser)


def learn(x: Tensor, ratings: Tensor, name: str, rounds: int, seed: int) -> np.ndarray:
    """(rounds,): the rating of the model's first choice, for a fifth of the people, held out."""
    torch.manual_seed(seed)
    order = torch.randperm(len(x))
    unseen, judges = order[: len(x) // 5], order[len(x) // 5 :]
    people = judges[torch.randint(len(judges), (rounds * BATCH,))]

    def network() -> nn.Module:
        return nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, ratings.shape[1]))

    ensemble = et.nn.Ensemble(network, MEMBERS, prior_std=PRIOR, seed=seed)
    optimizer, quality = torch.optim.Adam(ensemble.parameters(), 0.003), []
    ranked = torch.empty(0, 2, dtype=torch.long)
    for batch in people.split(BATCH):
        pairs = PAIRS[name](ensemble(x[batch]).detach())
        opinions = ratings[batch].gather(1, pairs) + 1e-4 * torch.rand(BATCH, 2)  # It breaks ties.
        ranked = torch.cat([ranked, pairs.gather(1, opinions.argsort(1, descending=True))])
        for ids in torch.randint(len(ranked), (GRADIENT_STEPS, 256)):
            optimizer.zero_grad()
            values = ensemble(x[people[ids]])
            ensemble.loss(values, ranked[ids], ids, len(ranked), nll=bradley_terry).backward()
            optimizer.step()
        first = ensemble(x[unseen]).mean(0).argmax(1)
        quality.append(ratings[unseen, first].mean().item())
    return np.array(quality)


def people(path: Path | None) -> tuple[Tensor, Tensor]:
    """The (people, features) contexts, of length about 1, and the (people, answers) ratings."""
    if path is None:
        random = np.random.default_rng(0)
        x = random.normal(size=(5000, 8))
        ratings = x @ random.normal(size=(8, 20)) + 2 * random.normal(size=20)
        ratings += random.normal(size=ratings.shape)
    else:
        table = pd.read_csv(path, dtype=float)
        answers = table.filter(regex="^reward_")
        x, ratings = table.drop(columns=answers.columns).to_numpy(), answers.to_numpy()
    x = (x - x.mean(0)) / x.std(0) / x.shape[1] ** 0.5
    return torch.tensor(x).float(), torch.tensor(ratings).float()


def comparisons_to_reach(runs: np.ndarray, target: np.ndarray) -> np.ndarray:
    """For (runs, rounds) qualities and (runs,) targets. A run that never does counts in full."""
    reached = runs >= target[:, None]
    return BATCH * np.where(reached.any(1), reached.argmax(1) + 1, runs.shape[1])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = reporting.make_parser(__doc__, "duels")
    parser.add_argument("--jester", type=Path, help="a CSV file")
    parser.add_argument("--runs", type=reporting.count, default=5)
    parser.add_argument("--rounds", type=reporting.count, default=100, help=f"of {BATCH} pairs")
    flags = parser.parse_args(arguments)
    x, ratings = people(flags.jester)
    seeds, counts = (
        range(flags.seed, flags.seed + flags.runs),
        BATCH * np.arange(1, flags.rounds + 1),
    )
    found = {n: np.array([learn(x, ratings, n, flags.rounds, s) for s in seeds]) for n in PAIRS}

    # Runs with one seed have the same people, so each has its own target.
    target = found["random"][:, flags.rounds // 2 :].mean(1)
    print("The target is the quality that random pairs give over the second half of the rounds.\n")
    figure, (axes,) = reporting.make_figure("Comparisons", "Rating of the first choice")
    reporting.print_row("Pairs", "Final rating", "Comparisons needed", "Runs that got there")
    for name, runs in found.items():
        reporting.show_runs(axes, flags.out / name, "rating_of_first_choice", counts, runs)
        final = reporting.mean_and_error(runs[:, -1], 2)
        needed = reporting.mean_and_error(comparisons_to_reach(runs, target))
        reporting.print_row(name, final, needed, f"{(runs.max(1) >= target).sum()} of {flags.runs}")
    reporting.save_figure(figure, flags.out)


if __name__ == "__main__":
    main()
