"""Checks a whole experiment before any work, and decides how many runs to play at once."""

import hashlib
import json
import pickle
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ensemble_torch import _checks, _memory
from ensemble_torch.agents import Agent, ModelAgent
from ensemble_torch.lab.experiments import building, sweep
from ensemble_torch.lab.experiments.describing import described
from ensemble_torch.lab.experiments.experiment import Experiment, blame
from ensemble_torch.simulation import Simulation
from ensemble_torch.streams import Streams

# A chunk's size decides its random draws, so on a CPU it does not follow the machine's memory.
# The size for "cuda" is for a cluster's GPUs, which cannot be asked from here.
CHUNK_BYTES = {"cpu": 2**29, "cuda": 2**33}
_GPU_SHARE = 0.8
CHUNK_RUNS = {"cpu": 1000, "cuda": 100_000}
MAX_JOBS = 1_000_000


@dataclass
class Plan:
    """An experiment that is known to be valid and to fit in memory."""

    experiment: Experiment
    cells: list[sweep.Cell]
    workers: int
    remote: bool
    command: str = field(default_factory=lambda: uuid.uuid4().hex)
    run_bytes: list[int] = field(default_factory=list)
    """For each cell, the memory that one run needs."""
    chunk_runs: list[int] = field(default_factory=list)
    """For each cell, how many runs are played at once."""
    tables: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each table, by path."""
    descriptions: list[str] = field(default_factory=list)
    """What was understood of the tables."""

    def use_chunks(self, sizes: list[int]) -> None:
        """Raises ValueError if chunks of these sizes would be too many or too large."""
        experiments = [cell.experiment for cell in self.cells]
        jobs = sum(len(e.agents) * -(-e.runs // n) for e, n in zip(experiments, sizes, strict=True))
        if jobs > MAX_JOBS:
            raise ValueError(f"this needs {jobs:,} chunks of runs, and the limit is {MAX_JOBS:,}")
        for experiment, size, per_run in zip(experiments, sizes, self.run_bytes, strict=True):
            if not self.remote:
                at_once = min(experiment.runs, size) * min(self.workers, jobs)
                _memory.require(f"{self.workers} worker(s)", per_run * at_once, experiment.device)
        self.chunk_runs = sizes


def make_plan(experiment: Experiment, workers: int = 1, remote: bool = False) -> Plan:
    """With `remote`, the device is a cluster's, so the checks here use the CPU."""
    workers = _checks.whole("workers", workers)
    plan = Plan(experiment, sweep.cells(experiment), workers, remote)
    building.serve(plan.command)
    # Cells with one environment get one chunk size, and so face the same problems.
    groups: dict[str, list[sweep.Cell]] = {}
    problems = [_problem(cell) for cell in plan.cells]
    for problem, cell in zip(problems, plan.cells, strict=True):
        groups.setdefault(problem, []).append(cell)
    needs = {}
    for problem, cells in groups.items():
        needs[problem] = max(_check(cell, remote) for cell in cells)
        _note_table(plan, cells[0].experiment)
    plan.run_bytes = [needs[problem] for problem in problems]
    devices = [torch.device(cell.experiment.device) for cell in plan.cells]
    room = {device: _chunk_bytes(device, workers, remote) for device in set(devices)}
    pairs = zip(plan.run_bytes, devices, strict=True)
    plan.use_chunks([_chunk_runs(room[device] // max(size, 1), device) for size, device in pairs])
    if workers > 1:
        _require_picklable(experiment)
    return plan


def _problem(cell: sweep.Cell) -> str:
    return json.dumps([described(cell.experiment.environment), cell.experiment.device])


def _check(cell: sweep.Cell, remote: bool) -> int:
    """Starts one run of each agent, which checks every setting. Returns the most bytes a run."""
    experiment, largest = cell.experiment, 0
    device = _checks.device("cpu" if remote else experiment.device)
    where = f" with {cell.label}" if cell.values else ""
    with blame("" if "path" in described(experiment.environment) else f"[environment]{where}"):
        environment = building.environment(experiment)
    if experiment.mismatch:
        from ensemble_torch.theory.monitor import MismatchMonitor

        if not MismatchMonitor.applies(environment):
            raise ValueError(
                'mismatch = true needs an exact posterior, as in kind = "linear" with no theta'
            )
    for name in experiment.agents:
        with blame(f"[agents.{name}]{where}"):
            agent = building.agent(experiment, name)
            per_run = _bytes_per_run(experiment, agent, device)
            Simulation(environment, agent, 1, Streams(0, device))
        largest = max(largest, per_run)
    return largest


def _bytes_per_run(experiment: Experiment, agent: Agent, device: torch.device) -> int:
    """An upper bound on one run's memory. Raises ValueError if even one run would not fit."""
    environment = building.environment(experiment)
    task = environment.task
    members = agent.members if isinstance(agent, ModelAgent) else 0
    needed = environment.bytes_per_run() * (1 + min(experiment.delay, experiment.steps))
    # An agent makes its own estimate by building one run, which must be safe to try. So its
    # members' scores and first weights must fit.
    _memory.require("one run", needed + members * (24 * task.actions + 32 * task.features), device)
    needed += agent.bytes_per_run(agent.own_task or task, experiment.steps)
    _memory.require("one run", needed, device)
    return needed


def _require_picklable(experiment: Experiment) -> None:
    try:
        pickle.dumps(experiment)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"workers get the experiment's objects by pickle, which failed ({error}); "
            "define classes and functions at the top level of a module, or use one worker"
        ) from error


def _chunk_bytes(device: torch.device, workers: int, remote: bool) -> int:
    if device.type == "cuda" and not remote:
        return int(_GPU_SHARE * _memory.free_on_gpu(device) / workers)
    return CHUNK_BYTES[device.type]


def _chunk_runs(fitting: int, device: torch.device) -> int:
    """A round number, so that a small change of settings seldom changes the problems drawn."""
    most = min(CHUNK_RUNS[device.type], fitting)
    return max((n * 10**k for k in range(6) for n in (1, 2, 5) if n * 10**k <= most), default=1)


def _note_table(plan: Plan, experiment: Experiment) -> None:
    """Adds the checksum of the environment's file and its description, if it has them."""
    spec = experiment.environment
    path = spec.get("path") if isinstance(spec, dict) else None
    if isinstance(path, str) and Path(path).is_file():
        with open(path, "rb") as file:
            plan.tables[path] = hashlib.file_digest(file, "sha256").hexdigest()
    if describe := getattr(building.environment(experiment), "describe", None):
        plan.descriptions.append(describe())
