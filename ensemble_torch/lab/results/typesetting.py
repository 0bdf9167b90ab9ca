"""A comparison of agents as a table: for a terminal, in Markdown and in LaTeX."""

import math
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from ensemble_torch.lab.results.comparison import Problem, difference

_IN_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After a line break, these would be its arguments.
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "-": "-{}"},
    **{
        letter: f"$\\{case(unicodedata.name(letter).split()[-1].replace('LAMDA', 'LAMBDA'))}$"
        for letters, case in (("αβγδεζηθικλμνξπρστυφχψω", str.lower), ("ΓΔΘΛΞΠΣΦΨΩ", str.title))
        for letter in letters
    },
    **{"ϵ": r"$\epsilon$", "≤": r"$\le$", "≥": r"$\ge$"},
}


class Row(NamedTuple):
    problem: str
    agent: str
    regret: str
    difference: str
    interval: str
    verdict: str
    head: str = ""
    solver: str = ""
    temperature: str = ""


_HEADER = Row("Problem", "Agent", "Regret", "Difference", "95% interval", "Verdict")
_HEADER = _HEADER._replace(head="Head", solver="Solver", temperature="Temperature")


def rows(problem: Problem, baseline: str | None, digits: int | None = None) -> list[Row]:
    """By default, with as many decimals as give the smallest standard error two digits."""
    if digits is None:
        sizes = [a.regret_se for a in problem.agents.values() if a.regret_se > 0] or [0.1]
        digits = min(max(0, 1 - math.floor(math.log10(min(sizes)))), 6)

    def number(value: float, sign: str = "") -> str:
        return f"{value:{sign}z,.{digits}f}"

    table: list[Row] = []
    for name, agent in problem.agents.items():
        error = "" if math.isnan(agent.regret_se) else f" ± {number(agent.regret_se)}"
        row = Row(problem.title, name, number(agent.regret) + error, "", "", "", **agent.resolved)
        if name == baseline:
            row = row._replace(verdict="baseline")
        elif baseline in problem.agents:
            gap = difference(agent, problem.agents[baseline], problem.settings["runs"])
            ends = ", ".join(number(gap.mean + side * gap.margin, "+") for side in (-1, 1))
            verdict = gap.verdict + ("" if gap.paired else " (unpaired)")
            interval = f"[{ends}]" if error else ""
            row = row._replace(difference=number(gap.mean, "+"), interval=interval, verdict=verdict)
        else:
            row = row._replace(verdict="no baseline here")
        table.append(row)
    table += [Row(problem.title, name, "", "", "", why) for name, why in problem.missing.items()]
    return [row._replace(problem="") if place else row for place, row in enumerate(table)]


def plain(table: list[Row]) -> str:
    lines = [_HEADER, *table]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map("{:{}{}}".format, line, "<<>>><<<<", widths)).rstrip() for line in lines
    )


def markdown(table: list[Row], note: str) -> str:
    def text(name: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", name)

    body = [_escaped(row, text, str) for row in table]
    lines = [_HEADER, ("---", "---", "---:", "---:", "---:", *["---"] * 4), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{text(note)}\n"


def latex(table: list[Row], note: str) -> str:
    """A tabular for `\\input`, which needs the package booktabs."""

    def text(name: str) -> str:
        return re.sub(r"-\{\}(?!-)", "-", name.translate(str.maketrans(_IN_LATEX)))

    def math_mode(figures: str) -> str:
        figures = re.sub(r",(?=\d)", "{,}", figures).replace("±", r"\pm")
        return figures and f"${figures}$"

    comments = [r"% Needs \usepackage{booktabs}.", f"% {note}"]
    lines = [r"\begin{tabular}{llrrrllll}", r"\toprule", " & ".join(map(text, _HEADER)) + r" \\"]
    for row in table:
        lines += [r"\midrule"] * bool(row.problem)
        lines.append(" & ".join(_escaped(row, text, math_mode)) + r" \\")
    return "\n".join([*comments, *lines, r"\bottomrule", r"\end{tabular}", ""])


def _escaped(row: Row, text: Callable[[str], str], figures: Callable[[str], str]) -> list[str]:
    return [*map(text, row[:2]), *map(figures, row[2:5]), *map(text, row[5:])]
