"""The problems and agents of `tables.py`, and how one cell of its table is played and kept."""

import hashlib
import json
import os
import time
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tables_peers import MABWiser, VowpalWabbit

import ensemble_torch as et
from ensemble_torch.agents.kinds import build_agent
from ensemble_torch.environments import Environment, Wheel
from ensemble_torch.lab.tables import RiskyMushroomEnvironment, TableEnvironment

Settings = dict[str, Any]

FILES = {
    "mushroom": "mushroom",
    "shuttle": "shuttle",
    "magic": "magic",
    "adult": "adult",
    "letter": "letter",
    "pendigits": "pendigits",
    "covertype": "covertype_sample",
    "wheel": None,
    "risky-mushroom": "mushroom",
}
REWARD_RANGES = {"wheel": 49.0, "risky-mushroom": 40.0}
"""The problems whose regret is not a count of mistakes."""

PEERS: dict[str, Any] = {"vowpalwabbit": VowpalWabbit, "mabwiser": MABWiser}
"""By the name of the package that each needs."""


class Grid(NamedTuple):
    """An agent's fixed settings, and the values to try for one more."""

    fixed: Settings
    setting: str = ""
    values: tuple[Any, ...] = ()

    def choices(self) -> list[Settings]:
        if self.setting == "learning_rate":
            return [self.fixed | {"solver": {self.setting: value}} for value in self.values]
        return [self.fixed | {self.setting: value} for value in self.values] or [self.fixed]


def _on_mlp(kind: str, setting: str, *values: Any) -> Grid:
    return Grid({"kind": kind, "head": "mlp"}, setting, values)


_SQUARE_CB = "-q sa --squarecb --gamma_scale 1000"
AGENTS = {
    "es-mlp": Grid({"kind": "es", "head": "mlp"}),
    "es-random-features": Grid({"kind": "es", "head": "random-features"}),
    "es-linear": Grid({"kind": "es", "head": "linear"}),
    "greedy": Grid({"kind": "greedy", "head": "mlp"}),
    "epsilon-greedy": _on_mlp("epsilon-greedy", "anneal", 3, 30, 300),
    "neural-linear": _on_mlp("neural-linear", "scale", 0.5, 1.0, 2.0),
    "laplace": _on_mlp("laplace", "scale", 0.3, 0.7, 1.5),
    "langevin": _on_mlp("langevin", "temperature", 0.01, 0.1, 1.0),
    "bootstrap": _on_mlp("bootstrap", "learning_rate", 0.005, 0.015, 0.04),
    "hypermodel": _on_mlp("hypermodel", "scale", 0.5, 1.0, 2.0),
    "vowpalwabbit": Grid(
        {"kind": "vowpalwabbit"},
        "options",
        (_SQUARE_CB, f"{_SQUARE_CB} --cubic ssa", "-q sa --bag 5"),
    ),
    "mabwiser": Grid({"kind": "mabwiser"}, "alpha", (0.1, 0.3, 1.0)),
}


def find_table(folder: Path, problem: str) -> str | None:
    """The problem's file, or None if it needs none."""
    name = FILES[problem]
    if name is None:
        return None
    for path in (folder / f"{name}.csv", folder / f"{name}.csv.gz"):
        if path.is_file():
            return str(path.resolve())
    raise ValueError(f"{problem} needs {name}.csv or {name}.csv.gz in {folder}")


@dataclass(frozen=True)
class Cell:
    """One setting of one agent, on one problem."""

    problem: str
    table: str | None
    agent: Settings
    steps: int
    runs: int
    seed: int

    def path(self, out: Path) -> Path:
        key = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()
        return out / f"{self.problem}-{self.agent['kind']}-{key[:12]}.json"

    def read(self, out: Path) -> dict[str, Any]:
        """What `play` kept: the cell itself, each run's "regrets", and its CPU "seconds"."""
        return json.loads(self.path(out).read_text())

    def play(self, out: Path) -> "Cell":
        torch.set_num_threads(1)  # Rounding depends on the number of threads, and results must not.
        environment = _environment(self.problem, self.table)
        agent, start = self._agent(environment.task), time.process_time()
        result = et.simulate(environment, agent, self.steps, self.runs, self.seed)
        outcome = {"regrets": result.regrets.tolist(), "seconds": time.process_time() - start}
        # A cell that is stopped half written must not pass for a finished one.
        partial = self.path(out).with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(asdict(self) | outcome))
        partial.replace(self.path(out))
        return self

    def _agent(self, task: et.Task) -> et.agents.Agent:
        settings = dict(self.agent)
        if peer := PEERS.get(settings.pop("kind")):
            return peer(**settings, reward_range=REWARD_RANGES.get(self.problem, 1.0))
        return build_agent(self.agent, task)


@cache
def _environment(problem: str, table: str | None) -> Environment:
    if table is None:
        return Wheel(delta=0.95)
    kind = RiskyMushroomEnvironment if problem == "risky-mushroom" else TableEnvironment
    return kind(table, "label")
