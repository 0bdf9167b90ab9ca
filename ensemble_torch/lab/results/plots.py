"""The figures of a run folder. They use no pyplot, so they set no state and need no display."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ensemble_torch.lab.experiments.sweep import label
from ensemble_torch.lab.tensorboard.charts import BAND_ERRORS

# Each agent's columns of curves.csv.
Tables = dict[str, dict[str, NDArray[Any]]]

MAX_LEGEND = 24
_BOUNDS = {
    "regret_bound_theorem_1": ("Theorem 1", "--"),
    "regret_bound_theorem_2": ("Theorem 2", ":"),
    "regret_bound_two_arm_ts": ("bound", "--"),
    "regret_bound_ucb1": ("bound", "--"),
}


def regret(path: Path, tables: Tables, with_bounds: bool) -> None:
    axes = _axes("step", "cumulative regret (mean, 95% band)")
    for index, (name, table) in enumerate(tables.items()):
        _curve(axes, table, "regret", name, index)
        for key, (title, style) in _BOUNDS.items():
            if with_bounds and key in table:
                _curve(axes, table, key, f"{name}: {title}", index, style)
                # The bounds are very loose, and on these axes a slope is a rate of growth.
                axes.set(xscale="log", yscale="log")
    _save(axes, path)


def mismatch(path: Path, tables: Tables) -> None:
    axes = _axes("step", "KL mismatch with the posterior's action law")
    for index, (name, table) in enumerate(tables.items()):
        _curve(axes, table, "kl", name, index)
        _curve(axes, table, "kl_floor", f"{name}: floor", index, ":")
        _curve(axes, table, "kl_bound_lemma_4", f"{name}: Lemma 4", index, "--")
    axes.set(xscale="log", yscale="log")
    _save(axes, path)


def sweep(path: Path, rows: list[dict[str, Any]], keys: list[str]) -> None:
    """Final regret against the key with most values: a line per agent and other swept values."""
    across = max(keys, key=lambda key: len({row[key] for row in rows}))
    numeric = all(not isinstance(row[across], str) for row in rows)
    places = {value: n for n, value in enumerate(dict.fromkeys(row[across] for row in rows))}
    lines: dict[str, list[tuple[float, float, float]]] = {}
    for row in rows:
        others = label({key: row[key] for key in keys if key != across})
        x = row[across] if numeric else places[row[across]]
        point = x, row["regret"], BAND_ERRORS * (row["regret_se"] or math.nan)
        lines.setdefault(f"{row['agent']} {others}".strip(), []).append(point)
    axes = _axes(across, "final regret (mean, 95% interval)")
    for index, (name, points) in enumerate(lines.items()):
        xs, means, margins = zip(*sorted(points), strict=True)
        axes.plot(xs, means, "o-" if numeric else "o", color=f"C{index}", label=f" {name}")
        axes.errorbar(xs, means, margins, fmt="none", color=f"C{index}", capsize=3)
    if numeric and places and 0 < 20 * min(places) <= max(places):
        axes.set_xscale("log")
    if not numeric or len(places) <= 12:
        ticks = list(places if numeric else places.values())
        axes.set_xticks(ticks, [str(value)[-30:] for value in places], parse_math=False)
        axes.minorticks_off()
    _save(axes, path)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure().add_axes((0, 0, 1, 1))
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    return axes


def _curve(
    axes: Axes, table: dict[str, NDArray[Any]], key: str, name: str, index: int, style: Any = "-"
) -> None:
    """Draws a column where it was measured, with a band if it is a solid line."""
    if key not in table or not (shown := np.isfinite(table[key])).any():
        return
    steps, mean, color = table["step"][shown], table[key][shown], f"C{index}"
    # The space keeps in the legend a name that starts with an underscore.
    axes.plot(steps, mean, linestyle=style, color=color, label=f" {name}")
    if style == "-":
        margin = BAND_ERRORS * table[f"{key}_se"][shown]
        axes.fill_between(steps, mean - margin, mean + margin, color=color, alpha=0.2, linewidth=0)


def _save(axes: Axes, path: Path) -> None:
    """Margins are worked out in inches, since matplotlib's own layouts draw everything twice."""
    figure, labels = axes.figure, axes.get_legend_handles_labels()[1]
    assert isinstance(figure, Figure)
    width, height = 7.2, 4.5
    if 0 < len(labels) <= MAX_LEGEND:
        legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        width += 0.5 + 0.09 * min(max(map(len, labels)), 100)
        height = max(height, 0.9 + 0.22 * len(labels))
    figure.set_size_inches(width, height)
    axes.set_position((1 / width, 0.6 / height, 6 / width, 1 - 0.85 / height))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Data has no positive")
        figure.savefig(path, dpi=120)
