"""Tables and figures for a paper, from finished run folders."""

import os
from collections.abc import Sequence
from pathlib import Path

from ensemble_torch.lab.results import comparison, typesetting
from ensemble_torch.storage.files import PathLike, write_atomically

MAX_PANELS = 60


def write_report(
    folders: PathLike | Sequence[PathLike], baseline: str | None = None, out: PathLike | None = None
) -> str:
    """What `ensemble-torch report` does. Returns the table, in Markdown.

    `baseline` is the agent to compare with, by default the first with a result. `out` is by
    default the folder "report" inside the first of the run folders.
    """
    from ensemble_torch.lab.results import plots

    paths = [Path(p) for p in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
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
        "Regret is the final cumulative regret: its mean over the runs and its standard error. "
        f"Differences are from {baseline}, paired run by run unless marked, with Student's t "
        "intervals that are not corrected for multiple comparisons."
    )
    target = default_folder(paths[0]) if out is None else Path(out)
    if (target / "experiment.json").exists():
        raise ValueError(f"{target} is a run folder; choose another place for the report")
    target.mkdir(parents=True, exist_ok=True)
    markdown = typesetting.markdown(table, note)
    write_atomically(target / "table.md", markdown.encode())
    write_atomically(target / "table.tex", typesetting.latex(table, note).encode())
    panels = {p.title: {name: one.curves for name, one in p.agents.items()} for p in problems}
    for figure in plots.PANELS:
        plots.panels(target, figure, panels, names)
    return markdown


def default_folder(first: Path) -> Path:
    return first / "report"
