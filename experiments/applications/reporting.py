"""What the programs share: their flags, tables, figures and TensorBoard charts.

The programs' settings were chosen on seeds from 100 upwards. The manual's figures start at seed 0.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from torch.utils.tensorboard import SummaryWriter


def count(text: str) -> int:
    """The type of a flag that must be at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def make_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--out", type=Path, default=Path("runs", name), help="the results' folder")
    return parser


def standard_error(values: ArrayLike) -> float:
    """Of the mean; NaN for fewer than two values."""
    values = np.asarray(values)
    return values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def mean_and_error(values: ArrayLike, digits: int = 0) -> str:
    values = np.asarray(values)
    if len(values) < 2:
        return f"{values[0]:,.{digits}f}" if len(values) else "-"
    return f"{values.mean():,.{digits}f} ± {standard_error(values):,.{digits}f}"


def print_row(name: str, *cells: object) -> None:
    print(f"{name:20}" + "".join(f"{cell!s:>21}" for cell in cells), flush=True)


def write_chart(folder: Path, tag: str, curve: ArrayLike, steps: ArrayLike | None = None) -> None:
    """Charts up to 200 points of a curve, whose steps count from 1 unless they are given."""
    values = np.asarray(curve)
    steps = np.arange(1, len(values) + 1) if steps is None else np.asarray(steps)
    # With purge_step, a second run in the same folder replaces the first one's points.
    with SummaryWriter(folder, purge_step=0) as writer:
        for point in np.unique(np.linspace(0, len(values) - 1, 200).astype(int)):
            writer.add_scalar(tag, values[point], steps[point])


def make_figure(x_label: str, y_label: str, panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5 * panels, 3.5), layout="constrained")
    figure.subplots(1, panels, subplot_kw={"xlabel": x_label, "ylabel": y_label})
    return figure, figure.axes


def show_runs(axes: Axes, folder: Path, tag: str, steps: ArrayLike, runs: ArrayLike) -> None:
    """Plots and charts the mean of (runs, steps) curves, under the folder's name."""
    runs = np.asarray(runs)
    mean, error = runs.mean(0), np.array([standard_error(column) for column in runs.T])
    axes.plot(steps, mean, label=folder.name)
    axes.fill_between(steps, mean - error, mean + error, alpha=0.2)
    write_chart(folder, tag, mean, steps)


def save_figure(figure: Figure, out: Path) -> None:
    for axes in figure.axes:
        axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "figure.png", dpi=110, bbox_inches="tight")
    print(f"\nThe figure is {out / 'figure.png'}. For the charts:")
    print(f"tensorboard --logdir {out} --host 127.0.0.1")
