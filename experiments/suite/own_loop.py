"""The regret of the manual's `et.nn` bandit, beside the agent's and a greedy network's.

python experiments/suite/own_loop.py [PROBLEM ...] [--steps 1500] [--runs 6]
"""

import argparse

import torch
from problems import PROBLEMS
from torch import Tensor, nn

import ensemble_torch as et

USUAL = "linear", "quadratic", "h1", "clicks", "odd-units", "do-nothing"
BATCH = 32


class Loop:
    """One run's loop, with an Adam step after each reward. `how` is its way of choosing."""

    def __init__(self, task: et.Task, how: str, seed: int) -> None:
        def factory() -> nn.Module:
            return nn.Sequential(
                nn.Linear(task.features, 64), nn.ReLU(), nn.Linear(64, task.arms or 1)
            )

        self.model = factory() if how == "greedy" else et.nn.Ensemble(factory, seed=seed)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01, fused=True)
        self.how, self.has_arms, self.rows = how, bool(task.arms), []

    @torch.no_grad()
    def choose(self, x: Tensor) -> int:
        scores = self.model.eval()(x.view(-1, x.shape[-1])).flatten(-2)
        if self.how == "greedy":
            return int(scores.argmax())
        scores = self.model.tempered(scores) if self.how == "tempered" else scores
        return et.decide(scores, generator=torch.default_generator).action

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        self.rows.append((x, action, reward) if self.has_arms else (x[action], 0 * action, reward))
        ids = torch.randint(len(self.rows), (BATCH,))
        played, arms, rewards = map(
            torch.stack, zip(*(self.rows[n] for n in ids.tolist()), strict=True)
        )
        outputs = self.model.train()(played)[..., range(BATCH), arms]
        self.optimizer.zero_grad()
        if self.how == "greedy":
            nn.functional.mse_loss(outputs, rewards).backward()
        else:
            self.model.loss(outputs, rewards, ids, len(self.rows)).backward()
        self.optimizer.step()


class Loops(et.agents.Agent):
    def __init__(self, how: str) -> None:
        self.how = how

    def setup(self) -> None:
        self.loops = [Loop(self.task, self.how, run) for run in range(self.runs)]

    def scores(self, x: Tensor) -> Tensor:
        chosen = [loop.choose(own.float()) for loop, own in zip(self.loops, x, strict=True)]
        return torch.eye(self.task.actions)[chosen]

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        for loop, *row in zip(self.loops, x.float(), action, reward.float(), strict=True):
            loop.learn(*row)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", default=USUAL)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--runs", type=int, default=6)
    flags = parser.parse_args(arguments)
    torch.set_num_threads(1)
    print("| Problem | `tempered` | `decide` alone | One greedy network | The agent |")
    for name in flags.problems:
        torch.manual_seed(0)
        agents = *map(Loops, ("tempered", "alone", "greedy")), et.agents.ES(head="mlp")
        environment = PROBLEMS[name].environment(None)
        results = [et.simulate(environment, a, flags.steps, flags.runs) for a in agents]
        cells = (f"{each.regret:,.0f} ± {each.regret_se:,.0f}" for each in results)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
