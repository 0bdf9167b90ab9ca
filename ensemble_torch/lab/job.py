"""The unit of work: one agent playing one chunk of runs, with checkpoints."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from ensemble_torch import _state, _storage
from ensemble_torch.lab import building
from ensemble_torch.lab.board import Board
from ensemble_torch.lab.curves import Curves
from ensemble_torch.lab.experiment import Experiment
from ensemble_torch.lab.folder import FORMAT_VERSION, safe_name
from ensemble_torch.lab.recorder import Recorder
from ensemble_torch.simulation import Simulation
from ensemble_torch.streams import Streams

CHECKPOINT_SECONDS = 10.0
CHECKPOINT_SHARE = 0.05
"""Large states are saved less often, so that saving takes at most this share of the time."""
REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    cell_path: Path
    agent: str
    chunk: int
    runs: int

    @property
    def folder(self) -> Path:
        return self.cell_path / safe_name(self.agent)

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"chunk-{self.chunk}.checkpoint"

    @property
    def result(self) -> Path:
        return self.folder / f"chunk-{self.chunk}.curves"

    def play(self, report: Callable[[int], None]) -> None:
        """Goes on from any checkpoint and writes `result`, telling `report` the steps played."""
        report(0)
        if self.result.exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        recorder = self._recorder()
        if self.checkpoint.exists():
            _load(self.checkpoint, recorder, self.experiment.device)
        with ExitStack() as stack:
            # The first chunk is shown live. The report draws them all together.
            board = None if self.chunk else stack.enter_context(closing(Board(self.folder)))
            if board:
                self._catch_up(board, recorder.curves)
            self._advance(recorder, board, report)
        _save(self.result, recorder.curves)
        self.checkpoint.unlink(missing_ok=True)

    def curves(self) -> Curves:
        """The finished result."""
        curves = Curves(1, 1, 1)
        _load(self.result, curves, "cpu")
        return curves

    def _recorder(self) -> Recorder:
        experiment = self.experiment
        streams = Streams(experiment.seed, torch.device(experiment.device))
        if self.chunk:  # The first chunk is the very simulation that `simulate` plays.
            streams = streams.branch(f"chunk {self.chunk}")
        environment = building.environment(experiment)
        agent = building.agent(experiment, self.agent)
        simulation = Simulation(environment, agent, self.runs, streams, experiment.delay)
        return Recorder(simulation, experiment.steps, streams, experiment.mismatch)

    def _catch_up(self, board: Board, curves: Curves) -> None:
        settings = asdict(self.experiment)
        agent = {"name": self.agent} | settings["agents"][self.agent]
        shared = {key: settings[key] for key in ("environment", "steps", "runs", "seed", "delay")}
        board.settings({"agent": agent} | shared, f"{self.cell_path.name}/{self.folder.name}")
        board.bands()
        for index in range(curves.filled):
            board.point(curves, index)

    def _advance(
        self, recorder: Recorder, board: Board | None, report: Callable[[int], None]
    ) -> None:
        simulation, curves = recorder.simulation, recorder.curves
        report_at, save_at = 0.0, time.monotonic() + CHECKPOINT_SECONDS
        while simulation.steps < self.experiment.steps:
            if recorder.step() and board:
                board.point(curves, curves.filled - 1)
            now = time.monotonic()
            if now >= report_at:
                report(simulation.steps)
                report_at = now + REPORT_SECONDS
            if now >= save_at:
                _save(self.checkpoint, recorder)
                cost = time.monotonic() - now
                save_at = now + max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE)


def _save(path: Path, state: _state.Stateful) -> None:
    _storage.write(path, "checkpoint", FORMAT_VERSION, *_state.capture(state))


def _load(path: Path, state: _state.Stateful, device: str) -> None:
    _state.restore(state, *_storage.read(path, "checkpoint", FORMAT_VERSION), torch.device(device))
