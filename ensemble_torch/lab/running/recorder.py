"""Plays a simulation and measures it, without changing what happens in it."""

import copy
import re
import time

import numpy as np
import torch
from torch import Tensor

from ensemble_torch.agents import ModelAgent
from ensemble_torch.lab.experiments.experiment import Experiment
from ensemble_torch.lab.results.curves import Curves
from ensemble_torch.lab.running.checkup import Checkup
from ensemble_torch.online.health import Health
from ensemble_torch.simulation import Simulation
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams
from ensemble_torch.theory.calibration import calibration

_DRAWS = 20  # They stand for the members of an agent that has none.
_TAKEN = re.compile(
    r"agent|step|cell|regret|step_regret|reward|optimal|speed|actions|coverage|member_variance"
    r"|squared_error|spread_to_error|(hellinger|kl)(_floor)?|.*_se"
)


class Recorder(Stateful):
    """A simulation with its curves so far: everything that a checkpoint holds."""

    transient = ("clock", "ones")

    def __init__(self, simulation: Simulation, experiment: Experiment, streams: Streams) -> None:
        task, runs = simulation.environment.task, len(simulation.regret)
        self.simulation = simulation
        self.curves = Curves(experiment.steps, runs, task.actions)
        self.monitor = None
        self.checkup = Checkup(simulation.agent)
        self.calibration = streams.open("calibration") if experiment.calibration else None
        if experiment.mismatch:
            from ensemble_torch.theory.monitor import MismatchMonitor

            self.monitor = MismatchMonitor(simulation, streams)
        self.totals = self._totals()
        self.counts = simulation.regret.new_zeros(self.curves.actions[0].size * self.bin_width)
        self.ones = torch.ones_like(simulation.regret)
        self.clock = (0, time.perf_counter())

    @property
    def bin_width(self) -> int:
        return self.curves.bin_width

    def restored(self) -> None:
        self.clock = (self.simulation.steps, time.perf_counter())

    def step(self) -> bool:
        """Plays one step, and says whether that added a point to the curves."""
        is_due = (self.simulation.steps + 1) % Health.interval == 0
        self.simulation.step(self.checkup.examine if is_due else None)
        self.counts.scatter_add_(0, self.simulation.action, self.ones)
        if self.monitor is not None:
            self.monitor.observe(self.simulation)
        point = self.curves.filled
        if self.simulation.steps < self.curves.steps[point]:
            return False
        figures = self._figures(point)
        if self.curves.sparse[point]:
            figures |= self._costly_figures()
            self.curves.actions[point] = self.counts.view(-1, self.bin_width).sum(1).cpu().numpy()
            self.counts.zero_()
        self.curves.append(figures)
        return True

    def finish(self) -> Curves:
        self.simulation.agent.refuse_nan()
        regret, reward, optimal = self._totals().cpu().numpy()
        steps = self.simulation.steps
        totals = {"regret": regret, "reward": reward / steps, "optimal": optimal / steps}
        self.curves.totals = totals | self.checkup.verdicts(self.simulation)
        return self.curves

    def _totals(self) -> Tensor:
        simulation = self.simulation
        return torch.stack([simulation.regret, simulation.reward, simulation.optimal])

    def _figures(self, point: int) -> dict[str, Tensor]:
        """Cumulative regret, and averages over the steps since the previous point."""
        elapsed = self.simulation.steps - (int(self.curves.steps[point - 1]) if point else 0)
        before, self.totals = self.totals, self._totals()
        regret, reward, optimal = (self.totals - before) / elapsed
        if not np.isfinite(float(reward.sum() + regret.sum())):
            raise ValueError(f"a reward was not finite by step {self.simulation.steps}")
        return {
            "regret": self.totals[0],
            "step_regret": regret,
            "reward": reward,
            "optimal": optimal,
        }

    def _costly_figures(self) -> dict[str, Tensor]:
        simulation, x = self.simulation, self.simulation.round.x
        (then, began), self.clock = self.clock, (simulation.steps, time.perf_counter())
        speed = len(x) * (simulation.steps - then) / (self.clock[1] - began)
        figures = _checked(simulation.agent.diagnostics(x), len(x))
        # Otherwise the agent would play its first action for ever, and look merely bad.
        if "data_loss" in figures and not figures["data_loss"].isfinite().all():
            raise ValueError(
                f"training diverged by step {simulation.steps}: lower learning_rate, "
                "or check that the likelihood suits the rewards"
            )
        mismatch = {} if self.monitor is None else self.monitor.measure(simulation)
        return figures | mismatch | self._calibration() | {"speed": self.ones * speed}

    def _calibration(self) -> dict[str, Tensor]:
        """The calibration figures, or none for an agent that does not draw its actions' values."""
        agent, seen = self.simulation.agent, self.simulation.round
        if self.calibration is None or not agent.scores_are_values:
            return {}
        twin = copy.copy(agent)  # Its draws leave the agent's own stream where it is.
        twin.random = self.calibration
        if isinstance(twin, ModelAgent):  # What is judged is the full spread.
            twin.fixed_temperature = 1.0
        samples = twin.samples_of_step(seen.x, _DRAWS).detach()
        if samples.shape[1] < 2 or not samples.isfinite().all():
            return {}
        return calibration(samples.double(), seen.means)


def _checked(figures: dict[str, Tensor], runs: int) -> dict[str, Tensor]:
    """An agent's own figures, which become columns of curves.csv beside the others."""
    for name, figure in figures.items():
        if not isinstance(figure, Tensor) or figure.shape != (runs,):
            raise ValueError(f"the figure {name!r} of diagnostics must be a (runs,) tensor")
    return {f"own_{name}" if _TAKEN.fullmatch(name) else name: f for name, f in figures.items()}
