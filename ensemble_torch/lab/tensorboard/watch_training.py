"""Charts the training of an `nn.Ensemble`."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ensemble_torch.lab.experiments.experiment import flatten
from ensemble_torch.lab.tensorboard.watcher import Watcher
from ensemble_torch.nn.ensemble import Ensemble, Step

_POINTS = 1000  # TensorBoard shows no more, so later points each average several calls.
_EVALUATION = "nn/evaluation_loss"


class TrainingWatcher(Watcher):
    """A listener that averages the rows of the calls of `loss` since its previous point."""

    def __init__(self, ensemble: Ensemble, folder: Path) -> None:
        settings = {name: value or "found" for name, value in ensemble.given.items()}
        settings |= {"module": type(ensemble.module).__name__, "members": ensemble.members}
        super().__init__(ensemble, folder, flatten(settings, "ensemble."), {})
        self._ensemble, self._step = ensemble, ensemble.steps
        self._trained: int | None = None
        """The step of the latest training call. After any other, a checkpoint has been loaded."""
        self._figures: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
        """Each call's value and its number of rows."""
        ensemble.listeners.append(self)

    def __call__(self, step: Step) -> None:
        if self._is_forked():
            return self._detach()
        with self._writing():
            self._note_training(step) if self._ensemble.training else self._note_evaluation(step)

    def _note_evaluation(self, step: Step) -> None:
        """All the calls between two training steps make one point."""
        if self._ensemble.steps != self._step:
            self._write_point()
        self._step = self._ensemble.steps
        self._figures[_EVALUATION].append((float(step.data_loss), step.size))

    def _note_training(self, step: Step) -> None:
        before = self._ensemble.steps - 1
        if before != self._trained:
            if before != self._step:
                self._write_point()
            self._folder.start(before)
        if _EVALUATION in self._figures:
            self._write_point()
        self._step = self._trained = before + 1
        figures: dict[str, Tensor | float] = {"nn/data_loss": step.data_loss}
        figures |= {"nn/anchor_loss": step.anchor_loss}
        figures |= {"nn/prior_std": geometric_mean(step.prior_stds)}
        figures |= {"nn/noise_std": step.noise_std} if step.noise_std else {}
        for name, figure in (figures | _spread(step.outputs)).items():
            self._figures[name].append((float(figure), step.size))
        if len(self._figures["nn/data_loss"]) >= self._step // _POINTS:
            self._write_point()

    def _write_point(self) -> None:
        means = {name: fmean(*zip(*calls, strict=True)) for name, calls in self._figures.items()}
        self._figures.clear()
        # Only training takes the charts back, since a user may just be scoring an old checkpoint.
        is_loaded = _EVALUATION in means and self._step != self._trained
        if is_loaded and self._folder.last_step(_EVALUATION) >= self._step:
            del means[_EVALUATION]
        if means:
            self._folder.board().scalars(self._step, means)


def _spread(outputs: object) -> dict[str, Tensor]:
    """The members' mean deviation in the first output that has one, if any does."""
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.is_floating_point() and len(output) > 1:
            return {"nn/spread": output.detach().float().std(0).mean()}
    return {}
