"""Charts the training of an `nn.Ensemble`."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ensemble_torch.lab.tensorboard.watcher import Watcher
from ensemble_torch.nn.ensemble import Ensemble, Step

_POINTS = 1000  # TensorBoard shows no more, so later points each average several calls.


class TrainingWatcher(Watcher):
    """A listener that averages the calls of `loss` since its previous point."""

    def __init__(self, ensemble: Ensemble, folder: Path) -> None:
        self._ensemble, self._step = ensemble, ensemble.steps
        self._figures: defaultdict[str, list[float]] = defaultdict(list)
        settings = {name: value or "found" for name, value in ensemble.given.items()}
        settings |= {"module": type(ensemble.module).__name__, "members": ensemble.members}
        super().__init__(ensemble, folder, settings, self._step + 1)
        self._board.settings({"ensemble": settings})
        ensemble.listeners.append(self)

    def __call__(self, step: Step) -> None:
        ensemble = self._ensemble
        if self._is_forked():
            return self._detach()
        if not ensemble.training:  # All the calls between two training steps make one point.
            return self._figures["nn/evaluation_loss"].append(float(step.data_loss))
        if "nn/evaluation_loss" in self._figures:
            self._write_point()
        self._step = ensemble.steps
        figures: dict[str, Tensor | float] = {"nn/data_loss": step.data_loss}
        figures |= {"nn/anchor_loss": step.anchor_loss}
        figures |= {"nn/prior_std": geometric_mean(step.prior_stds)}
        for name, figure in (figures | _spread(step.outputs)).items():
            self._figures[name].append(float(figure))
        if step.noise_std:
            self._figures["nn/noise_std"].append(step.noise_std)
        if len(self._figures["nn/data_loss"]) >= self._step // _POINTS:
            self._write_point()

    def _write_point(self) -> None:
        means = {name: fmean(values) for name, values in self._figures.items()}
        self._figures.clear()
        if means:
            with self._writing() as board:
                board.scalars(self._step, means)


def _spread(outputs: object) -> dict[str, Tensor]:
    """The members' mean deviation in the first output that has one, if any does."""
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.is_floating_point() and len(output) > 1:
            return {"nn/spread": output.detach().float().std(0).mean()}
    return {}
