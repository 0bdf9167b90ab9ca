"""The figures of run folders and reports. They use no pyplot, so they need no display."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ensemble_torch.lab.experiments.describing import brief, label
from ensemble_torch.lab.experiments.sweep import own_values
from ensemble_torch.lab.results import style
from ensemble_torch.lab.results.reading import Columns
from ensemble_torch.lab.tensorboard.charts import BAND_ERRORS
from ensemble_torch.theory.calibration import LEVEL

Tables = dict[str, Columns]
"""Each agent's columns of curves.csv."""

MAX_LEGEND = 28
PANELS = {"regret": "Cumulative regret", "coverage": "Coverage of the 90% interval"}
_BOUNDS = {
    "regret_bound_theorem_1": ("Theorem 1", "--"),
    "regret_bound_theorem_2": ("Theorem 2", ":"),
    "regret_bound_two_arm_ts": ("bound", "--"),
    "regret_bound_ucb1": ("bound", "--"),
}


def regret(path: Path, tables: Tables, names: list[str], with_bounds: bool) -> None:
    axes = _axes("step", "cumulative regret (mean, 95% band)")
    for name, table in tables.items():
        _curve(axes, table, "regret", name, names.index(name))
        for key, (title, dashes) in _BOUNDS.items():
            if with_bounds and key in table:
                _curve(axes, table, key, f"{name}: {title}", names.index(name), dashes)
                # The bounds are very loose, and on these axes a slope is a rate of growth.
                axes.set(xscale="log", yscale="log")
    _save(axes, path)


def mismatch(path: Path, tables: Tables, names: list[str]) -> None:
    axes = _axes("step", "KL mismatch with the posterior's action law")
    for name, table in tables.items():
        _curve(axes, table, "kl", name, index := names.index(name))
        _curve(axes, table, "kl_floor", f"{name}: floor", index, ":")
        _curve(axes, table, "kl_bound_lemma_4", f"{name}: Lemma 4", index, "--")
    axes.set(xscale="log", yscale="log")
    _save(axes, path)


def sweep(
    path: Path, points: list[tuple[str, dict[str, Any], float, float]], names: list[str]
) -> None:
    """Final regret against the key with most values: a line per agent and other swept values.

    A point is an agent's name, its cell's values, its regret and that regret's standard error.
    """
    choices = {key: {brief(p[1][key], key): p[1][key] for p in points} for key in points[0][1]}
    across = max(choices, key=lambda key: len(choices[key]))
    numeric = all(type(value) in (int, float) for value in choices[across].values())
    places = {text: v if numeric else n for n, (text, v) in enumerate(choices[across].items())}
    lines: dict[str, dict[float, tuple[float, float]]] = {}
    for name, values, mean, error in points:
        others = label({k: v for k, v in own_values(values, name, names).items() if k != across})
        x = places[brief(values[across], across)]
        lines.setdefault(f"{name} {others}".strip(), {})[x] = mean, BAND_ERRORS * error
    axes = _axes(across, "final regret (mean, 95% interval)")
    for index, (name, line) in enumerate(lines.items()):
        xs, look = sorted(line), style.line(index, "" if numeric else "none")
        means, margins = zip(*map(line.__getitem__, xs), strict=True)
        axes.plot(xs, means, marker="o", label=f" {name}", **look)
        axes.errorbar(xs, means, margins, fmt="none", color=look["color"], capsize=3)
    if numeric and 0 < 20 * min(places.values()) <= max(places.values()):
        axes.set_xscale("log")
    if not numeric or len(places) <= 12:
        axes.set_xticks(list(places.values()), [text[:30] for text in places])
        axes.minorticks_off()
    _save(axes, path, axes.get_xticklabels() if not numeric else [])


def panels(folder: Path, key: str, problems: dict[str, Tables], names: list[str]) -> None:
    """<key>.pdf and <key>.png, with a panel for each problem that has this figure."""
    problems = {title: p for title, p in problems.items() if any(key in t for t in p.values())}
    if not problems:
        return
    files = [folder / f"{key}.{ending}" for ending in ("pdf", "png")]
    shown = [name for name in names if any(key in p.get(name, ()) for p in problems.values())]
    columns = 2 if len(problems) == 4 else min(3, len(problems))
    rows, width = math.ceil(len(problems) / columns), 3.5 if columns == 1 else 7.0
    entries = max(1, min(len(shown), int(width / (0.6 + 0.065 * max(map(len, shown))))))
    height = 2.3 * rows + 0.19 * math.ceil(len(shown) / entries)
    figure, titles = Figure((width, height), layout="constrained"), []
    for place, (title, tables) in enumerate(problems.items()):
        axes = figure.add_subplot(rows, columns, place + 1)
        for name, table in tables.items():
            _curve(axes, table, key, name, names.index(name))
        if key == "coverage":
            axes.axhline(LEVEL, color="grey", linewidth=0.8, zorder=0)
            axes.set_ylim(0, 1.02)
        _dress(axes, "Step", "" if place % columns else PANELS[key], fontsize=8)
        axes.tick_params(labelsize=7)
        axes.margins(x=0)
        titles.append(axes.set_title(title, fontsize=9, wrap=True))
    handles = [Line2D([], [], **style.line(names.index(name))) for name in shown]
    labels = [f" {name}" for name in shown]
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=entries, frameon=False, fontsize=8
    )
    style.save(figure, [*titles, *legend.get_texts()], *files, dpi=200)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure().add_axes((0, 0, 1, 1))
    _dress(axes, x_label, y_label)
    return axes


def _dress(axes: Axes, x_label: str, y_label: str, **font: Any) -> None:
    axes.set_xlabel(x_label, **font)
    axes.set_ylabel(y_label, **font)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def _curve(axes: Axes, table: Columns, key: str, name: str, index: int, dashes: str = "") -> None:
    """Draws a column where it was measured. It has a band unless it is given `dashes`."""
    if key not in table or not (shown := np.isfinite(table[key])).any():
        return
    steps, mean = table["step"][shown], table[key][shown]
    look = style.line(index, dashes)
    # The space keeps in the legend a name that starts with an underscore.
    axes.plot(steps, mean, label=f" {name}", **look)
    if not dashes:
        margin = BAND_ERRORS * table[f"{key}_se"][shown]
        band = mean - margin, mean + margin
        axes.fill_between(steps, *band, color=look["color"], alpha=0.2, linewidth=0)


def _save(axes: Axes, path: Path, ticks: Any = ()) -> None:
    """Margins are worked out in inches, since matplotlib's own layouts draw everything twice."""
    figure, labels = axes.figure, axes.get_legend_handles_labels()[1]
    assert isinstance(figure, Figure)
    width, height, names = 7.2, 4.5, [axes.xaxis.label, *ticks]
    if 0 < len(labels) <= MAX_LEGEND:
        names += axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts()
        width += 0.5 + 0.09 * min(max(map(len, labels)), 100)
        height = max(height, 0.9 + 0.22 * len(labels))
    figure.set_size_inches(width, height)
    axes.set_position((1 / width, 0.6 / height, 6 / width, 1 - 0.85 / height))
    style.save(figure, names, path)
