"""The unit of work: one agent playing one chunk of runs, with checkpoints."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ensemble_torch import __version__
from ensemble_torch.lab.experiments import building
from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.lab.experiments.folder import FORMAT_VERSION, remove_chunks, safe_name
from ensemble_torch.lab.results.curves import Curves
from ensemble_torch.lab.running.recorder import Recorder
from ensemble_torch.lab.tensorboard.board import Board, wipe
from ensemble_torch.simulation import Simulation
from ensemble_torch.storage import files, state, trees

CHECKPOINT_SECONDS = 10.0
CHECKPOINT_SHARE = 0.05
"""Large states are saved less often, so that saving takes at most this share of the time."""
REPORT_SECONDS = 0.25

Report = Callable[[int], None]
"""Is told how many steps a job has played, and may stop the job by raising."""


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    home: Path
    agent: str
    chunk: int
    runs: int
    problem: str = ""
    """What TensorBoard's charts are named after."""
    command: str = ""
    """The same for all the jobs of one invocation."""

    @property
    def folder(self) -> Path:
        return self.home / safe_name(self.agent)

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"chunk-{self.chunk}.checkpoint"

    @property
    def result(self) -> Path:
        return self.folder / f"chunk-{self.chunk}.curves"

    def fail(self, account: str) -> None:
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "error.txt").write_text(account, encoding="utf-8")

    def saved_at(self) -> int:
        """When the checkpoint was written, or 0."""
        with suppress(FileNotFoundError):
            return self.checkpoint.stat().st_mtime_ns
        return 0

    def play(self, report: Report) -> None:
        """Goes on from any checkpoint and writes `result`, telling `report` the steps played.

        It reports before every write, so that `report` can stop it by raising.
        """
        report(0)
        with suppress(ValueError, FileNotFoundError):  # A damaged result is played again.
            Curves.load(self.result)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        recorder = self._recorder()
        built = state.needs(recorder)
        self._restore(recorder)
        report(recorder.simulation.steps)
        # Only the first chunk is shown live. `writing.finish` draws them all together.
        with nullcontext() if self.chunk else closing(self.draw(recorder.curves, {})) as board:
            self._advance(recorder, built, board, report)
        report(recorder.simulation.steps)
        recorder.finish().save(self.result)
        self.checkpoint.unlink(missing_ok=True)

    def draw(self, curves: Curves, bounds: dict[str, NDArray[Any]]) -> Board:
        """Starts the agent's TensorBoard run afresh, with the points so far."""
        wipe(self.folder)
        board = Board(self.folder, self.problem)
        board.settings(building.settings(self.experiment, self.agent))
        board.bands()
        for index in range(curves.filled):
            board.point(curves, index, **{name: bound[index] for name, bound in bounds.items()})
        return board

    def reopen(self) -> Board:
        """To add to the agent's finished TensorBoard run."""
        return Board(self.folder, self.problem, first_step=None)

    def clean_up(self) -> None:
        """Removes the files of all the agent's chunks, once their results are written."""
        remove_chunks(self.folder)
        for leftover in self.folder / "error.txt", *self.folder.glob(files.DRAFTS):
            leftover.unlink(missing_ok=True)

    def _recorder(self) -> Recorder:
        experiment, streams = self.experiment, building.streams(self.experiment, self.chunk)
        environment = building.environment(experiment)
        agent = building.agent(experiment, self.agent)
        simulation = Simulation(environment, agent, self.runs, streams, experiment.delay)
        return Recorder(simulation, experiment, streams)

    def _restore(self, recorder: Recorder) -> None:
        """A checkpoint that is damaged or another release's only costs playing the chunk again."""
        release = None
        with suppress(ValueError, FileNotFoundError):
            (release, tree), tensors, _ = files.read(self.checkpoint, "checkpoint", FORMAT_VERSION)
        if release == __version__:
            saved = trees.decode(tree, tensors)
            state.restore(recorder, saved, torch.device(self.experiment.device))

    def _save(self, recorder: Recorder, built: state.Needs) -> None:
        recorder.simulation.agent.refuse_nan()
        try:
            tree, tensors = trees.encode(state.capture(recorder, built), "state")
        except ValueError:
            return  # Part of a user's class cannot be saved, so a resumed chunk starts over.
        files.write(self.checkpoint, "checkpoint", FORMAT_VERSION, [__version__, tree], tensors)

    def _advance(
        self, recorder: Recorder, built: state.Needs, board: Board | None, report: Report
    ) -> None:
        simulation, curves = recorder.simulation, recorder.curves
        report_at, save_at = 0.0, time.monotonic() + CHECKPOINT_SECONDS
        while simulation.steps < self.experiment.steps:
            has_point, now = recorder.step() and board, time.monotonic()
            if has_point or now >= min(report_at, save_at):
                report(simulation.steps)
                report_at = now + REPORT_SECONDS
            if has_point and board:
                board.point(curves, curves.filled - 1)
            if now >= save_at:
                self._save(recorder, built)
                cost = time.monotonic() - now
                save_at = now + max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE)
