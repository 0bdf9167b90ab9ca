"""Tables and figures for a paper, from finished run folders."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ensemble_torch import _paths
from ensemble_torch._paths import PathLike
from ensemble_torch.lab.experiments.folder import RECORD
from ensemble_torch.lab.results import comparison, typesetting
from ensemble_torch.storage.files import write_atomically

MAX_PANELS = 60
_CHECKSUMS = ".ensemble_torch-report"
_NOTE = "Regret is the final cumulative regret: its mean over the runs and its standard error."


def write_report(
    folders: PathLike | Sequence[PathLike], baseline: str | None = None, out: PathLike | None = None
) -> str:
    """What `ensemble-torch report` does. Returns the table, in Markdown.

    `baseline` is the agent to compare with, by default the first with a result. `out` is by
    default the folder "report" inside the first of the run folders.
    """
    from ensemble_torch.lab.results import plots

    given = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = [_paths.local(folder) for folder in given]
    problems = comparison.problems(paths)
    if not any(problem.agents for problem in problems):
        raise ValueError("a report needs a run folder in which an agent has finished")
    if len(problems) > MAX_PANELS:
        raise ValueError(
            f"these folders hold {len(problems):,} problems, and the limit is {MAX_PANELS}; "
            "name some of a sweep's cells, or use load_results"
        )
    names = list(dict.fromkeys(name for problem in problems for name in problem.agents))
    baseline = names[0] if baseline is None else baseline
    if baseline not in names:
        is_missing = any(baseline in problem.missing for problem in problems)
        cause = "there is no result for the" if is_missing else "unknown"
        raise ValueError(f"{cause} baseline {baseline!r}; choose from: {'; '.join(names)}")
    table = [row for problem in problems for row in typesetting.rows(problem, baseline)]
    note = (
        f"{_NOTE} Differences are from {baseline}, paired run by run unless marked, with Student's "
        "t intervals that are not corrected for multiple comparisons."
    )
    target = default_folder(paths[0]) if out is None else _paths.local(out)
    if (target / RECORD).exists():
        raise ValueError(f"{target} is a run folder; choose another place for the report")
    markdown = typesetting.markdown(table, note)
    contents = {"table.md": markdown.encode(), "table.tex": typesetting.latex(table, note).encode()}
    panels = {p.title: {name: one.curves for name, one in p.agents.items()} for p in problems}
    with tempfile.TemporaryDirectory() as scratch:
        for figure in plots.PANELS:
            plots.panels(Path(scratch), figure, panels, names)
        contents |= {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
    figures = [f"{figure}.{ending}" for figure in plots.PANELS for ending in ("pdf", "png")]
    _replace_report(target, contents, figures)
    return markdown


def default_folder(first: PathLike) -> Path:
    return _paths.local(first) / "report"


def _replace_report(folder: Path, contents: dict[str, bytes], figures: list[str]) -> None:
    """Writes `contents` in place of an earlier report, which may have had any of the `figures`.

    A user's file may have such a name too, so the folder lists the checksums of ours.
    """
    names = {*contents, *figures}
    present = {n: _checksum((folder / n).read_bytes()) for n in names if (folder / n).is_file()}
    if (record := folder / _CHECKSUMS).exists():
        known = record.read_text("utf-8").split()
    else:  # A run folder from before release 0.5.0 may hold a report that has no list.
        is_default = folder.name == "report" and (folder.parent / RECORD).exists()
        table = (folder / "table.md").read_bytes() if is_default and "table.md" in present else b""
        known = [present.get(name, "") for name in contents if _NOTE.encode() in table]
    ours = {name: checksum for name, checksum in present.items() if checksum in known}
    if others := sorted(contents.keys() & present.keys() - ours.keys()):
        raise ValueError(
            f"{folder / others[0]} is not from an earlier report, or has been edited since; move "
            "it, or choose another folder with --out (in Python, out=)"
        )
    folder.mkdir(parents=True, exist_ok=True)
    # The old files stay listed, in case this is cut short.
    listed = *ours.values(), *map(_checksum, contents.values())
    write_atomically(record, "\n".join(listed).encode())
    for name, content in contents.items():
        write_atomically(folder / name, content)
    for name in ours.keys() - contents.keys():  # An earlier figure would pass for this report's.
        (folder / name).unlink()


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
