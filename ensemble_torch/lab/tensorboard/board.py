"""Writes one agent's TensorBoard run."""

import json
import math
import os
import shutil
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as summaries

from ensemble_torch.lab.experiments.describing import as_text
from ensemble_torch.lab.experiments.experiment import flatten
from ensemble_torch.lab.results.curves import Curves
from ensemble_torch.lab.tensorboard import charts

_PREFIX = "events.out.tfevents."
OWN_FILES = _PREFIX + 6 * "[0-9]"
"""The pattern of our event files. Other writers put the time and the host in their names."""


class Board:
    """Opens the folder's next event file, and has TensorBoard drop points from `first_step` on.

    With None for `first_step`, it drops nothing. `SummaryWriter` orders files by the second and the
    process id, which is wrong when one process takes over from another. It also queues points,
    which a kill then loses.
    """

    def __init__(self, folder: Path, problem: str = "", first_step: int | None = 1) -> None:
        # In any other mode, a write after `wipe` would leave a gap of zeros before it.
        self._records = RecordWriter(_next_file(folder).open("ab", buffering=0))
        self._problem, self._first_step = problem, first_step or 1
        self._described: set[str] = set()
        try:
            self._write(0, file_version="brain.Event:2")
            if first_step is not None:
                self._write(first_step, session_log=SessionLog(status=SessionLog.START))
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._records.close()

    def settings(self, settings: Mapping[str, Any]) -> None:
        """Fills the HParams and Text pages."""
        values = {
            key: value if isinstance(value, int | float) else as_text(value)[:200]
            for key, value in flatten(settings).items()
        }
        # HParams averages the runs that share an id. With none, each has a row under its own path.
        hparams = hparams_pb(values, trial_id="").SerializeToString()
        self._write(self._first_step, summary=Summary.FromString(hparams))
        lines = [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in values.items()]
        self._text(self._first_step, "settings", lines)

    def result(self, step: int, regret: float, error: float, warnings: list[str]) -> None:
        self.scalars(step, {"final_regret": regret, "final_regret_se": error})
        if warnings:
            lines = [line for warning in warnings for line in textwrap.wrap(warning)]
            self._text(step, "health warnings", lines)

    def bands(self) -> None:
        """Lays out the Custom Scalars page."""
        layout = summaries.custom_scalars(charts.band_layout(self._problem))
        self._write(self._first_step, summary=layout)

    def scalars(self, step: int, figures: Mapping[str, float]) -> None:
        summary = Summary()
        for name, figure in figures.items():
            if not math.isnan(figure) and name not in charts.UNCHARTED:
                tag, description = charts.chart(name, self._problem)
                value = summary.value.add(tag=tag, simple_value=figure)
                if name not in self._described:
                    self._described.add(name)
                    _describe(value, "scalars", description)
        self._write(step, summary=summary)

    def actions(self, step: int, counts: NDArray[Any], bin_width: int) -> None:
        """A histogram, with `bin_width` neighbouring actions to each count."""
        edges = bin_width * np.arange(len(counts) + 1.0) - 0.5
        centres = (edges[:-1] + edges[1:]) / 2
        moments = counts.sum(), counts @ centres, counts @ centres**2
        tag, description = charts.chart("actions", self._problem)
        histogram = summaries.histogram_raw(
            tag, edges[0], edges[-1], *moments, edges[1:].tolist(), counts.tolist()
        )
        _describe(histogram.value[0], "histograms", description)
        self._write(step, summary=histogram)

    def point(self, curves: Curves, index: int, **extra: float) -> None:
        step = int(curves.steps[index])
        figures = {name: mean[index] for name, mean in (curves.mean | curves.ratios()).items()}
        for name in charts.BANDED:
            # One run has no band, but the chart needs both edges to draw its line.
            margin = charts.BAND_ERRORS * curves.error(name)[index] if curves.runs > 1 else 0
            figures[f"{name}_lower"] = figures[name] - margin
            figures[f"{name}_upper"] = figures[name] + margin
        self.scalars(step, figures | extra)
        if curves.sparse[index]:
            self.actions(step, curves.actions[index], curves.bin_width)

    def _text(self, step: int, tag: str, lines: list[str]) -> None:
        """The page renders Markdown, in which indented lines are plain text."""
        self._write(step, summary=summaries.text(tag, textwrap.indent("\n".join(lines), "    ")))

    def _write(self, step: int, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())


def _describe(value: Any, plugin: str, description: str) -> None:
    """TensorBoard's `EventAccumulator` complains of a description that names no plugin."""
    value.metadata.summary_description = description
    value.metadata.plugin_data.plugin_name = plugin


def wipe(folder: Path) -> None:
    """Empties our event files, so that no reader finds a step twice.

    They are not deleted, because a running TensorBoard would stop at the missing file.
    """
    for path in folder.glob(OWN_FILES):
        os.truncate(path, 0)


def move(folder: Path, target: Path) -> None:
    """Moves the contents of our event files into another folder."""
    for path in sorted(folder.glob(OWN_FILES)):
        if path.stat().st_size:
            shutil.copyfile(path, _next_file(target))
            os.truncate(path, 0)


def last_step(folder: Path, name: str) -> int:
    """Returns the step of a chart's last point, or −1 if it has none."""
    reader, tag = EventAccumulator(str(folder)).Reload(), charts.chart(name)[0]
    points = reader.Scalars(tag) if tag in reader.Tags()["scalars"] else []
    return max((point.step for point in points), default=-1)


def _next_file(folder: Path) -> Path:
    """Makes an empty event file, which TensorBoard reads after all our others."""
    folder.mkdir(parents=True, exist_ok=True)
    number = 1 + max((int(path.suffix[1:]) for path in folder.glob(OWN_FILES)), default=-1)
    (path := folder / f"{_PREFIX}{number:06}").touch(exist_ok=False)
    return path
