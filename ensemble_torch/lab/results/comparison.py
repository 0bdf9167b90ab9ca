"""Groups the agents of run folders by the problem that they played, and compares them."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ensemble_torch.gaussian import student_quantile
from ensemble_torch.lab.experiments import folder
from ensemble_torch.lab.experiments.describing import brief, label
from ensemble_torch.lab.experiments.sweep import agent_values
from ensemble_torch.lab.results.reading import Outcome, cells, read_cell

CONFIDENCE = 0.95
_SHARED = ("steps", "runs", "seed", "delay", "device")


@dataclass
class Problem:
    """Agents whose runs, one by one, met the same draws of one environment."""

    settings: dict[str, Any]
    title: str = ""
    agents: dict[str, Outcome] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """Why each of the experiment's other agents has no result."""


@dataclass(frozen=True)
class Difference:
    """An agent's mean regret less a baseline's, and the half-width of its interval."""

    mean: float
    margin: float
    paired: bool

    @property
    def verdict(self) -> str:
        if math.isnan(self.margin):
            return "one run"
        if abs(self.mean) <= self.margin:
            return "within noise"
        return "worse" if self.mean > 0 else "better"


def difference(agent: Outcome, baseline: Outcome, runs: int) -> Difference:
    """Run by run, which cancels the luck of the draw. Without each run's result, it is unpaired."""
    paired, mean = bool(agent.runs and baseline.runs), agent.regret - baseline.regret
    if runs < 2:
        return Difference(mean, math.nan, paired)
    error = math.hypot(agent.regret_se, baseline.regret_se)
    if paired:
        error = (agent.runs["regret"] - baseline.runs["regret"]).std(ddof=1) / math.sqrt(runs)
    return Difference(mean, student_quantile(CONFIDENCE, runs - 1) * error, paired)


def problems(folders: Iterable[Path]) -> list[Problem]:
    found: dict[str, Problem] = {}
    places: dict[str, int] = {}
    entries = []
    for out in folders:
        for path, values in cells(out):
            record = folder.read_json(path / folder.RECORD)
            settings = _settings(record)
            problem = found.setdefault(json.dumps(settings, sort_keys=True), Problem(settings))
            names = list(record["experiment"]["agents"])
            outcomes, failed = read_cell(path), folder.read_summary(path).get("failed", {})
            for name in names:
                place = places.setdefault(name, len(places))
                own = label(agent_values(values, name, names)).removeprefix(f"{name}=")
                shown = f"{name} ({own})" if own else name
                if name in outcomes:
                    entries.append((place, problem, shown, outcomes[name], out))
                else:
                    problem.missing[shown] = "failed" if name in failed else "not finished"
    # An agent's swept variants stand together.
    for _, problem, name, outcome, out in sorted(entries, key=lambda entry: entry[0]):
        _add(problem.agents, name, outcome, out)
        problem.missing.pop(name, None)
    _give_titles(every := list(found.values()))
    return every


def _settings(record: dict[str, Any]) -> dict[str, Any]:
    """All that decides which problems are drawn. A table is known by its content."""
    experiment = record["experiment"]
    environment = dict(experiment["environment"])
    if digest := record["tables"].get(str(environment.get("path")), "")[:8]:
        environment["path"] = Path(environment["path"]).name
    return {key: experiment[key] for key in _SHARED} | {
        "environment": environment,
        "chunk": min(record["chunk_runs"][0], experiment["runs"]),
        "table": digest,
    }


def _add(agents: dict[str, Outcome], name: str, outcome: Outcome, out: Path) -> None:
    """An agent that several cells or folders share is kept once. A namesake gets its folder."""
    for free in (name, f"{name} [{out.resolve().name}]", f"{name} [{out}]"):
        if agents.setdefault(free, outcome).regret == outcome.regret:
            return


def _give_titles(found: list[Problem]) -> None:
    """The environment's kind, and whatever tells it from the others of that kind."""
    flat = [{**p.settings["environment"], **p.settings, "environment": None} for p in found]
    for problem, own in zip(found, flat, strict=True):
        kin = [other for other in flat if other["kind"] == own["kind"]]
        telling = {
            key: value
            for key, value in own.items()
            if key in ("kind", "path") or any(other.get(key) != value for other in kin)
            if key != "table" and len(brief(value, key)) <= 40
        }
        if all(other["chunk"] == other["runs"] for other in kin):
            telling.pop("chunk", None)
        problem.title = brief(telling)[:70]
    counts = Counter(problem.title for problem in found)
    for number, problem in enumerate(found, 1):
        problem.title += f" #{number}" * (counts[problem.title] > 1)
