"""The problems by name, with the length and number of their runs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import from_files
import synthetic
import traps

from ensemble_torch.environments import H1, H2, H3, Bernoulli, Environment, Wheel


class Problem(NamedTuple):
    make: Callable[..., Environment]
    """It takes the path of `file`, if there is one."""
    steps: int = 10_000
    runs: int = 6
    file: str | None = None
    stuck_at: float | None = None
    """A run is stuck if it loses more than this in a step, on average over its last quarter."""

    def environment(self, data: Path | None) -> Environment:
        return self.make(data / self.file) if data and self.file else self.make()


SCORED = {
    "mushroom": Problem(from_files.table, file="mushroom.csv"),
    "shuttle": Problem(from_files.table, file="shuttle.csv.gz"),
    "magic": Problem(from_files.table, file="magic.csv.gz"),
    "adult": Problem(from_files.table, file="adult.csv.gz"),
    "letter": Problem(from_files.table, file="letter.csv.gz"),
    "pendigits": Problem(from_files.table, file="pendigits.csv"),
    "covertype": Problem(from_files.table, file="covertype_sample.csv.gz"),
    "routing": Problem(from_files.routing, 3_080, file="banking77.npz"),
    "jester": Problem(from_files.jester, file="jester.csv.gz"),
    "risky-mushroom": Problem(from_files.risky_mushroom, file="mushroom.csv"),
    "wheel": Problem(partial(Wheel, delta=0.95)),
    "h1": Problem(H1, 5_000),
    "h2": Problem(H2, 5_000),
    "h3": Problem(H3, 5_000),
    "linear": Problem(partial(synthetic.Projections, 20, arms=8, noise_std=1.0), 5_000),
    "quadratic": Problem(partial(synthetic.Quadratic, 10, arms=4, noise_std=0.5), 5_000),
    "heavy-tails": Problem(partial(synthetic.HeavyTails, 5, arms=5), 5_000),
    "wild-reward": Problem(partial(synthetic.WildReward, 5, arms=5, noise_std=0.5), 5_000),
    "wild-input": Problem(partial(synthetic.WildInput, 5, arms=5, noise_std=0.5), 5_000),
    "revenue": Problem(partial(synthetic.Revenue, 10, arms=5)),
    "clicks": Problem(partial(synthetic.Clicks, 5, arms=6, offset=0)),
    "rare-clicks": Problem(partial(synthetic.Clicks, 5, arms=6, offset=-3)),
    # In these two a few runs that lock on decide the mean, so it takes more runs to see them.
    "segments": Problem(synthetic.Segments, 12_000, runs=48),
    "useless-context": Problem(
        partial(synthetic.UselessContext, 3, rates=[0.5, 0.45, 0.4, 0.55]), runs=48
    ),
}

# Other shapes and scales, to show whether a setting was fitted to the problems above.
EXTRA = {
    "stars": Problem(partial(synthetic.Stars, 12, arms=10), 6_000),
    "candidate-clicks": Problem(synthetic.CandidateClicks, 8_000),
    "unequal-noise": Problem(partial(synthetic.UnequalNoise, 6, [0.1, 0.5, 2.0, 8.0]), 6_000),
    "do-nothing": Problem(synthetic.DoNothing, 4_000, runs=48),
    "odd-units": Problem(partial(synthetic.OddUnits, 30, arms=3, noise_std=50.0), 6_000),
    "wheel-0.8": Problem(partial(Wheel, delta=0.8), 4_000),
    "abn": Problem(partial(Bernoulli, [0.02, 0.0225, 0.025, 0.03]), 50_000, runs=200),
}

# A mean over a few runs hides those that settle on a mistake, so these have many.
_SALES, _MAILING = ([3, 60], [0.15, 0.02]), ([0, 25], [0, 0.05], 0.6)
TRAPS = {
    "dear-offer": Problem(partial(traps.Offers, *_SALES), 8_000, 100, stuck_at=0.25),
    "dear-offer-ids": Problem(partial(traps.OffersAsIds, *_SALES), 8_000, 100, stuck_at=0.25),
    "mailing": Problem(partial(traps.Offers, *_MAILING), 4_000, 100, stuck_at=0.2),
    "mailing-context": Problem(partial(traps.Offers, *_MAILING, 3), 4_000, 100, stuck_at=0.2),
    "rare-segment": Problem(traps.RareSegment, 8_000, 100, stuck_at=0.02),
    "item-ids": Problem(partial(traps.Catalogue, 16), 6_000, 100, stuck_at=0.1),
    "new-item": Problem(partial(traps.Catalogue, 16, launch=1_000), 4_000, 100, stuck_at=0.3),
    "fixed-pool": Problem(partial(traps.FixedPool, 16, 80), 8_000, 100, stuck_at=0.1),
}

# The protocol of Zhang et al., "Neural Thompson Sampling", which other papers' tables follow.
PUBLISHED = {
    f"{name}-coded": Problem(from_files.coded_table, steps, runs=8, file=SCORED[name].file)
    for name, steps in {
        "adult": 10_000,
        "magic": 10_000,
        "mushroom": 8_124,
        "shuttle": 10_000,
    }.items()
}

# For reporting only: never choose a default on these. A run is 3,000 rows at most.
_HELD_OUT_STEPS = {
    "banknote_authentication": 1372,
    "cardiotocography": 2126,
    "churn": 3000,
    "cmc": 1473,
    "coil2000": 3000,
    "credit_g": 1000,
    "eeg_eye_state": 3000,
    "first_order_theorem_proving": 3000,
    "jm1": 3000,
    "kr_vs_kp": 3000,
    "mammography": 3000,
    "mfeat_zernike": 2000,
    "mozilla4": 3000,
    "musk": 3000,
    "optdigits": 3000,
    "phoneme": 3000,
    "qsar_biodeg": 1055,
    "segment": 2310,
    "steel_plates_fault": 1941,
    "titanic": 2201,
    "yeast": 1484,
}
HELD_OUT = {
    name: Problem(from_files.table, steps, file=f"tables/{name}.csv.gz")
    for name, steps in _HELD_OUT_STEPS.items()
}

GROUPS = {"scored": SCORED, "extra": EXTRA, "traps": TRAPS, "published": PUBLISHED}
GROUPS |= {"held-out": HELD_OUT}
PROBLEMS = SCORED | EXTRA | TRAPS | PUBLISHED | HELD_OUT
