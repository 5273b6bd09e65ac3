"""Draw a run's losses."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_POINTS_IN_MEAN = 50


def plot_losses(steps: int, training: Sequence[float], evaluations: Sequence[Mapping[str, Any]], path: Path) -> None:
    """`training` ends at the last step. A loss that is not finite is left out."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    points = np.array([np.arange(steps - len(training), steps) + 1, training])
    points = points[:, np.isfinite(points[1])]
    if points.shape[1] > 2 * _POINTS_IN_MEAN:
        axes.plot(*points, color="C0", alpha=0.25, linewidth=0.7)
        points = np.array([part.mean(1) for part in np.array_split(points, _POINTS_IN_MEAN, axis=1)]).T
    axes.plot(*points, ".-", color="C0", label="training")
    if held_out := [(entry["step"], entry["loss"]) for entry in evaluations if entry["loss"] is not None]:
        axes.plot(*zip(*held_out, strict=True), "o-", color="C1", label="held out")
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=120)
