"""How one setting of one agent is played on one problem, and kept."""

import hashlib
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ablations import ABLATIONS
from agents import ON_REQUEST, USUAL
from forest import Forests
from problems import PROBLEMS
from vowpal import VowpalWabbit

import ensemble_torch as et
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.simulation import Simulation

AGENTS = USUAL | ON_REQUEST | ABLATIONS


class Outcome(NamedTuple):
    result: et.Result
    late: torch.Tensor
    """(runs,): the mean regret of a step in the last quarter."""


def outcome_of(environment: Any, agent: Any, steps: int, runs: int, seed: int) -> Outcome:
    """The very runs that `et.simulate` plays."""
    simulation, quarter = Simulation(environment, agent, runs, et.Streams(seed)), -(-steps // 4)
    for step in range(steps):
        if step == steps - quarter:
            before = simulation.regret.clone()
        simulation.step()
    return Outcome(et.Result(simulation.regret), (simulation.regret - before) / quarter)


@dataclass(frozen=True)
class Cell:
    """It holds names, so that it can go to another process."""

    problem: str
    agent: str
    settings: dict[str, Any]
    steps: int
    runs: int
    seed: int

    def path(self, out: Path) -> Path:
        key = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()
        return out / f"{self.problem}-{self.agent}-{key[:12]}.json"

    def outcome(self, out: Path) -> Outcome:
        kept = json.loads(self.path(out).read_text())
        regrets, late = torch.tensor([kept["regrets"], kept["late"]], dtype=torch.float64)
        return Outcome(et.Result(regrets), late)

    def play(self, data: Path | None, out: Path) -> str:
        """Writes the cell, its outcome and the CPU seconds. Returns a line to show."""
        torch.set_num_threads(1)  # Rounding depends on the number of threads, and results must not.
        environment, start = PROBLEMS[self.problem].environment(data), time.process_time()
        if self.settings["kind"] == "vw":
            agent = VowpalWabbit(self.settings["options"], environment)
        elif self.settings["kind"] == "forest":
            agent = Forests(environment.x)
        else:
            agent = build_agent(self.settings, environment.task)
            if isinstance(agent, et.agents.ModelAgent):
                agent._constants = AGENTS[self.agent].constants
        result, late = outcome_of(environment, agent, self.steps, self.runs, self.seed)
        seconds = time.process_time() - start
        # A cell that is stopped half written must not pass for a finished one.
        draft = self.path(out).with_suffix(f".{os.getpid()}")
        outcome = {"regrets": result.regrets.tolist(), "late": late.tolist(), "seconds": seconds}
        draft.write_text(json.dumps(asdict(self) | outcome))
        draft.replace(self.path(out))
        return f"{self.problem} {self.agent}: {result.regret:,.0f} in {seconds:.1f} s"
