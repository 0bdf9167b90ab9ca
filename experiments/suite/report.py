"""The results as Markdown. Each group of problems has its own table and its own scores."""

from statistics import geometric_mean

from ablations import ABLATIONS
from cells import AGENTS, Outcome
from problems import GROUPS, PROBLEMS

Results = dict[str, dict[str, Outcome]]
"""By problem, and then by agent."""


def report(results: Results, agents: list[str]) -> str:
    parts = []
    for group, problems in GROUPS.items():
        if played := {problem: row for problem, row in results.items() if problem in problems}:
            parts += [f"{group.capitalize()} problems: {len(played)} of {len(problems)}."]
            parts += _tables(played, agents)
    return "\n\n".join(parts)


def _tables(results: Results, agents: list[str]) -> list[str]:
    baselines = [name for name in agents if AGENTS[name].baseline]
    # Without a baseline there are no scores, and a column is all that an ablation can get.
    shown = [name for name in agents if name not in ABLATIONS or not baselines]
    columns = {"Regret": list(results)}
    columns |= {name: [_figure(p, row[name]) for p, row in results.items()] for name in shown}
    if not baselines:
        return [_markdown(columns)]

    ratios = {name: [_ratio(row, name, baselines) for row in results.values()] for name in agents}
    if "default" in agents:
        columns["default / best baseline"] = [f"{ratio:.2f}" for ratio in ratios["default"]]
    worst = [max(zip(ratios[name], results, strict=True)) for name in agents]
    scores = {
        "Agent": agents,
        "Score": [f"{geometric_mean(ratios[name]):.2f}" for name in agents],
        "Worst problem": [f"{ratio:.2f} ({problem})" for ratio, problem in worst],
    }
    return [_markdown(columns), _markdown(scores)]


def _ratio(row: dict[str, Outcome], name: str, baselines: list[str]) -> float:
    tiny = 1e-9  # A very short run can have no regret at all.
    best = min(row[other].result.regret for other in baselines)
    return (row[name].result.regret + tiny) / (best + tiny)


def _figure(problem: str, outcome: Outcome) -> str:
    (result, late), limit = outcome, PROBLEMS[problem].stuck_at
    stuck = "" if limit is None else f", {(late > limit).double().mean():.0%}"
    digits = 1 if result.regret < 100 else 0
    error = f" ± {result.regret_se:,.{digits}f}" if len(result.regrets) > 1 else ""
    return f"{result.regret:,.{digits}f}{error}{stuck}"


def _markdown(columns: dict[str, list[str]]) -> str:
    rule = ["---", *["---:"] * (len(columns) - 1)]
    rows = [columns, rule, *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
