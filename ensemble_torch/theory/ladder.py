"""How many members a problem needs, by simulation."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ensemble_torch import _checks
from ensemble_torch.simulation import Result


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
    play: Callable[[dict[str, object]], Result], ladder: Iterable[int], margin: float
) -> Iterator[Rung]:
    """Tries each size from the smallest up. `play` runs any agent on one set of problems."""
    _checks.number("margin", margin, 0)
    thompson = play({"kind": "ts"})
    for members in sorted(set(ladder)):
        yield Rung(members, play({"kind": "es", "members": members}), thompson, margin)
