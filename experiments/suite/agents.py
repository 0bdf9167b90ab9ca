"""The agents by name. None is told a problem's noise or its true model."""

from typing import Any, NamedTuple

from ensemble_torch.model.tuning.constants import Constants


class Entry(NamedTuple):
    choices: list[dict[str, Any]]
    """Settings for `build_agent`. Each is played, and the best on each problem counts."""
    baseline: bool = False
    constants: Constants = Constants()


DEFAULT = {"kind": "es", "head": "mlp"}
_LINUCB = [{"kind": "ucb", "head": "linear", "alpha": alpha} for alpha in (0.25, 0.5, 1.0, 3.0)]
_VW = [{"kind": "vw", "options": text} for text in ("--squarecb --gamma_scale 1000", "--bag 5")]

USUAL = {
    "default": Entry([DEFAULT]),
    "linear": Entry([{"kind": "es", "head": "linear"}]),
    "adam": Entry([DEFAULT | {"solver": "adam"}]),
    "greedy": Entry([{"kind": "greedy", "head": "mlp"}], baseline=True),
    "neural-linear": Entry([{"kind": "neural-linear", "temperature": "auto"}], baseline=True),
    "linucb": Entry(_LINUCB, baseline=True),
}
ON_REQUEST = {
    "vw": Entry(_VW, baseline=True),
    "forest": Entry([{"kind": "forest"}], baseline=True),  # Only for classification tables.
    "thompson": Entry([{"kind": "ts"}]),  # Beta-Bernoulli on "abn", and linear elsewhere.
    "linear-greedy": Entry([{"kind": "greedy", "head": "linear"}]),
}
