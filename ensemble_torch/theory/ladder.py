"""How many members a problem needs, by simulation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ensemble_torch import _checks
from ensemble_torch.agents import ES
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import Environment
from ensemble_torch.simulation import Result, simulate


@dataclass(frozen=True)
class Rung:
    """Ensemble sampling with `members` members, and Thompson sampling on the same problems."""

    members: int
    ensemble: Result
    thompson: Result
    margin: float

    @property
    def excess(self) -> Result:
        """Each run's regret beyond (1 + margin) times Thompson sampling's."""
        return Result(self.ensemble.regrets - (1 + self.margin) * self.thompson.regrets)

    @property
    def within(self) -> bool:
        return self.excess.regret <= 0

    @property
    def close(self) -> bool:
        """Whether `within` rests on less than two standard errors."""
        return abs(self.excess.regret) < 2 * self.excess.regret_se


def climb(
    environment: Environment,
    ladder: Sequence[int],
    steps: int,
    runs: int,
    margin: float,
    seed: int = 0,
    device: str | None = None,
) -> Iterator[Rung]:
    """Simulates each ensemble size in `ladder`, from the smallest up."""
    sizes = sorted({_checks.whole("members", size) for size in ladder})
    _checks.whole("runs", runs, 2)
    _checks.number("margin", margin, 0)
    exact = build_agent({"kind": "ts"}, environment.task)
    thompson = simulate(environment, exact, steps, runs, seed, device=device)
    for members in sizes:
        ensemble = simulate(environment, ES(members), steps, runs, seed, device=device)
        yield Rung(members, ensemble, thompson, margin)
