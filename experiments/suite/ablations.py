"""The default with one mechanism taken out. `--agents` can name these."""

import math
from typing import Any

from agents import DEFAULT, Entry

from ensemble_torch.model.tuning.constants import Constants


def _with(**constants: Any) -> Entry:
    return Entry([DEFAULT], constants=Constants(**constants))


ABLATIONS = {
    "one-network": Entry([DEFAULT | {"networks": 1}]),
    "full-spread": Entry([DEFAULT | {"temperature": 1.0}]),
    "fixed-trust": _with(hidden_variances=(2.0,)),
    "no-clipping": _with(clipping_base=math.inf, code_distance=math.inf),
    "no-neglect": _with(temperature_slope=0.0),
    "no-room": _with(unexplained=0.0),
    "no-prize": _with(rare_weight=0.0),
}
