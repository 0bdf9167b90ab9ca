"""Writes one agent's TensorBoard run."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as summaries

from ensemble_torch.lab import charts
from ensemble_torch.lab.curves import Curves
from ensemble_torch.lab.experiment import flatten
from ensemble_torch.lab.sweep import as_text

EVENT_FILES = "events.out.tfevents.*"


class Board:
    """Opens the folder's next event file, and has TensorBoard drop points from `first_step` on.

    `SummaryWriter` orders files by the second and the process id, which is wrong when one process
    takes over from another. It also spends an event and a thread switch on every scalar.
    """

    def __init__(self, folder: Path, first_step: int = 1) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        number = len(list(folder.glob(EVENT_FILES)))
        path = folder / EVENT_FILES.replace("*", f"{number:06}")
        self._records = RecordWriter(path.open("xb", buffering=0))
        self._described: set[str] = set()
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def close(self) -> None:
        self._records.close()

    def settings(self, settings: Mapping[str, Any], run: str) -> None:
        """Fills the HParams and Text pages."""
        values = {
            key: value if isinstance(value, int | float) else as_text(value)[:200]
            for key, value in flatten(settings).items()
        }
        self._write(summary=hparams_pb(values, trial_id=run).SerializeToString())
        # The page renders Markdown, in which indented lines are plain text.
        lines = [f"    {key} = {json.dumps(value)}" for key, value in values.items()]
        self._write(summary=summaries.text("settings", "\n".join(lines)))

    def bands(self) -> None:
        """Lays out the Custom Scalars page."""
        self._write(summary=summaries.custom_scalars(charts.BAND_LAYOUT))

    def scalars(self, step: int, figures: Mapping[str, float]) -> None:
        summary = Summary()
        for name, figure in figures.items():
            if not math.isnan(figure):
                tag, description = charts.chart(name)
                value = summary.value.add(tag=tag, simple_value=figure)
                if name not in self._described:
                    self._described.add(name)
                    value.metadata.summary_description = description
        self._write(step=step, summary=summary)

    def actions(self, step: int, counts: NDArray[Any], bin_width: int = 1) -> None:
        edges = bin_width * np.arange(len(counts) + 1) - 0.5
        centres = (edges[:-1] + edges[1:]) / 2
        moments = counts.sum(), counts @ centres, counts @ centres**2
        histogram = summaries.histogram_raw(
            charts.ACTIONS, edges[0], edges[-1], *moments, edges[1:].tolist(), counts.tolist()
        )
        self._write(step=step, summary=histogram)

    def point(self, curves: Curves, index: int, **extra: float) -> None:
        step = int(curves.steps[index])
        figures = {name: mean[index] for name, mean in curves.mean.items()}
        for name in charts.BANDED:
            margin = charts.BAND_ERRORS * curves.error(name)[index]
            figures[f"{name}_lower"] = figures[name] - margin
            figures[f"{name}_upper"] = figures[name] + margin
        self.scalars(step, figures | extra)
        if curves.sparse[index]:
            self.actions(step, curves.actions[index], curves.bin_width)

    def _write(self, summary: Any = None, **fields: Any) -> None:
        if isinstance(summary, bytes):
            summary = Summary.FromString(summary)
        event = Event(wall_time=time.time(), summary=summary, **fields)
        self._records.write(event.SerializeToString())
