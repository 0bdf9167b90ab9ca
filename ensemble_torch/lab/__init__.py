"""Experiment files, tables, logs, TensorBoard and the command line."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ensemble_torch.lab.runner import run_experiment

__all__ = ["run_experiment"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `ensemble-torch --help` does not wait for torch.
    if name == "run_experiment":
        from ensemble_torch.lab.runner import run_experiment

        return run_experiment
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
