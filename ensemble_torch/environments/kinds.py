"""The environments' names in experiment files."""

from ensemble_torch import environments

KINDS: dict[str, type[environments.Environment]] = {
    "linear": environments.Linear,
    "drifting": environments.Drifting,
    "wheel": environments.Wheel,
    "network": environments.Network,
}
