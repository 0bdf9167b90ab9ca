"""Charts the training of an `nn.Ensemble`."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ensemble_torch.lab.experiments.experiment import flatten
from ensemble_torch.lab.tensorboard.watcher import Watcher
from ensemble_torch.nn.ensemble import Ensemble
from ensemble_torch.nn.objective import Step

_POINTS = 1000  # TensorBoard shows no more, so later points each average several calls.
_EVALUATION = "nn/evaluation_loss"
_CHARTED = "data_loss", "anchor_loss", "noise_std", "prior_std"


class TrainingWatcher(Watcher):
    """A listener that averages the rows of the calls of `loss` since its previous point.

    It reads from the device only to write a point, or to find the step after a load.
    """

    def __init__(self, ensemble: Ensemble, folder: Path) -> None:
        settings = {name: value or "found" for name, value in ensemble.given.items()}
        module = type(ensemble.module).__name__.removeprefix("Standardised")  # Once it has trained.
        settings |= {"module": module, "members": ensemble.members}
        notes = {"ensemble.perturbation_scale": ensemble.perturbation_scale}
        super().__init__(ensemble, folder, flatten(settings, "ensemble."), notes)
        self._ensemble, self._spacing = ensemble, 1
        self._latest: Step | None = None
        self._trained: Step | None = None
        """The latest call in training mode."""
        self._figures: defaultdict[str, list[tuple[Tensor, int]]] = defaultdict(list)
        """Each call's value and its number of rows."""
        ensemble.listeners.append(self)

    def __call__(self, step: Step) -> None:
        if self._is_forked():
            return self._detach()
        spread, step = _spread(step.outputs), step._replace(outputs=None)
        with self._writing():
            if self._latest and self._latest.loads != step.loads:
                self._write_point()
            if self._ensemble.training:
                return self._note_training(step, spread)
            # All the calls between two training steps make one point.
            self._latest = step
            self._figures[_EVALUATION].append((step.data_loss, step.size))

    def _note_training(self, step: Step, spread: Tensor | None) -> None:
        if not self._trained or self._trained.loads != step.loads:
            before = int(step.steps) - 1
            if not self._trained or int(self._trained.steps) != before:
                self._folder.start(before)
        if _EVALUATION in self._figures:
            self._write_point()
        self._latest = self._trained = step
        figures = {name: getattr(step, name) for name in _CHARTED} | {"spread": spread}
        for name, figure in figures.items():
            if figure is not None:
                self._figures[f"nn/{name}"].append((figure, step.size))
        if len(self._figures["nn/data_loss"]) >= self._spacing:
            self._write_point()

    def _write_point(self) -> None:
        if not (self._figures and self._latest):
            return
        means = {name: _mean_of_rows(calls) for name, calls in self._figures.items()}
        self._figures.clear()
        step = int(self._latest.steps)
        self._spacing = (step + 1) // _POINTS
        # Only training takes the charts back, since a user may just be scoring an old checkpoint.
        is_loaded = _EVALUATION in means and not (self._trained and self._trained.steps == step)
        if is_loaded and self._folder.last_step(_EVALUATION) >= step:
            del means[_EVALUATION]
        if means:
            self._folder.board().scalars(step, means)


def _mean_of_rows(calls: list[tuple[Tensor, int]]) -> float:
    values, sizes = zip(*calls, strict=True)
    return fmean(torch.stack(values).tolist(), sizes)


def _spread(outputs: object) -> Tensor | None:
    """The members' mean deviation in the first output that has one, if any does."""
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.is_floating_point() and len(output) > 1:
            return output.detach().float().std(0).mean()
    return None
