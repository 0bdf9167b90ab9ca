"""The run folder: its names, its record of the settings, and its CSV and JSON files."""

import csv
import glob
import io
import json
import math
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ensemble_torch.lab.experiments.describing import described
from ensemble_torch.lab.experiments.experiment import Experiment, flatten
from ensemble_torch.lab.experiments.plan import Plan
from ensemble_torch.storage.files import write_atomically

FORMAT_VERSION = 1
RECORD = "experiment.json"
SUMMARY = "summary.json"
CURVES = "curves.csv"
RUNS = "runs.csv"

# What file systems refuse, and the dots that would make "..", a hidden file or a result's name.
_UNSAFE = re.compile(
    r'[\x00-\x1f/\\:*?"<>|%]|^[. ]|[. ]$|\.(?=(csv|json|png)$)'
    r"|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$)).",  # Windows keeps these names for devices.
    re.IGNORECASE,
)


def safe_name(text: str) -> str:
    """One folder name, different for different texts."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", text)


def default_path(name: str, resume: bool = False) -> Path:
    """runs/<name>-<time>: a new one or, to resume, the latest."""
    stem = safe_name(name or "run")
    if resume:
        earlier = sorted(Path("runs").glob(f"{glob.escape(stem)}-{'[0-9]' * 8}-[0-9]*"))
        if not earlier:
            raise ValueError(f"there is no runs/{stem}-<time> to resume; name a folder with --out")
        return earlier[-1]
    while (path := Path("runs", f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}")).exists():
        time.sleep(0.2)
    return path


def cell_paths(out: Path, plan: Plan) -> list[Path]:
    if not plan.experiment.sweep:
        return [out]
    digits = len(str(len(plan.cells)))
    # A cell is known by its number, since another release may have named it otherwise.
    begun = {path.parent.name.split("-")[0]: path.parent for path in out.glob(f"*/{RECORD}")}
    numbers = (f"{n + 1:0{digits}}" for n in range(len(plan.cells)))
    return [
        begun.get(number, out / safe_name(f"{number}-{cell.label}"[:60]))
        for number, cell in zip(numbers, plan.cells, strict=True)
    ]


def require_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.glob("[!.]*"))):
        resumable = ", or continue it with --resume" if (out / RECORD).exists() else ""
        raise ValueError(f"{out} already exists and is not empty; choose another --out{resumable}")


def begin(out: Path, plan: Plan, resume: bool) -> None:
    """Records the plan, after checking it against any folder that is to be resumed."""
    if resume and (out / RECORD).exists():
        _match(out, plan, read_json(out / RECORD))
    else:
        require_unused(out)
    write_record(out, plan.experiment, plan.chunk_runs, plan.tables)


def _match(out: Path, plan: Plan, record: dict[str, Any]) -> None:
    """Agents may have been added, and those that failed changed or removed, but nothing else."""
    old, new = {"calibration": False} | record["experiment"], described(vars(plan.experiment))
    failed = _only_failed(out)
    redone = [name for name in failed if old["agents"].get(name) != new["agents"].get(name)]
    old["agents"] = {name: spec for name, spec in old["agents"].items() if name not in failed}
    new["agents"] = {name: spec for name, spec in new["agents"].items() if name in old["agents"]}
    before, now = flatten(old), flatten(new)
    for key in before | now:
        if before.get(key) != now.get(key):
            raise ValueError(
                f"cannot resume {out} with changed settings: "
                f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            )
    if list(record["experiment"]["sweep"]) != list(plan.experiment.sweep):
        raise ValueError(f"cannot resume {out}: the order of the sweep's keys has changed")
    for path, digest in plan.tables.items():
        if record["tables"].get(path) != digest:
            raise ValueError(f"cannot resume {out}: {path} has changed since the run began")
    # Another release or a new agent might choose other sizes, and so draw other problems.
    plan.use_chunks(record["chunk_runs"])
    for name in redone:
        for agent in out.glob(f"**/{glob.escape(safe_name(name))}/"):
            remove_chunks(agent)


def remove_chunks(agent: Path) -> None:
    """Removes the checkpoints and the unmerged results from an agent's folder."""
    for file in agent.glob("chunk-*"):
        if re.fullmatch(r"chunk-\d+\.(checkpoint|curves)", file.name):
            file.unlink(missing_ok=True)


def _only_failed(out: Path) -> set[str]:
    """The agents that have failed in some cell, and have finished in none."""
    summaries = [read_json(path) for path in (*out.glob(SUMMARY), *out.glob(f"*/{SUMMARY}"))]
    failed = {name for summary in summaries for name in summary.get("failed", ())}
    return failed - {name for summary in summaries for name in summary.get("agents", ())}


def write_record(
    out: Path, experiment: Experiment, chunk_runs: list[int], tables: dict[str, str]
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    record = {"experiment": described(vars(experiment)), "chunk_runs": chunk_runs, "tables": tables}
    write_json(out / RECORD, record)


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False)
    write_atomically(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not from a run folder") from error
    if newer:
        raise ValueError(f"{path} is from a newer release; upgrade ensemble_torch")
    return content


def read_summary(cell: Path) -> dict[str, Any]:
    """A cell's summary. Until that is written, the cell has no agents."""
    return read_json(cell / SUMMARY) if (cell / SUMMARY).exists() else {"agents": {}}


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """The columns are the rows' keys. A missing value is left empty."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines: list[Iterable[Any]] = [columns, *(map(row.get, columns) for row in rows)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(csv_field, line) for line in lines)
    write_atomically(path, text.getvalue().encode())


def csv_field(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return None if isinstance(value, float) and math.isnan(value) else value
