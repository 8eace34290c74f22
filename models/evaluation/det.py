"""The detection error trade-off (DET) plot."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtr, ndtri

from .report import ErrorRateRow, MetricRow

TICKS_PERCENT = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 40)


def plot_det(rows: Iterable[ErrorRateRow | MetricRow], title: str, path: Path) -> None:
    """Plots the DET curve of each of `rows` that has one, and saves the plot to `path`."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        if isinstance(row, ErrorRateRow) and row.curve is not None:
            label = f"{row.dataset}, {row.protocol}, {row.enrol} / {row.test}: {row.eer}%"
            axes.plot(
                *np.clip(row.curve, 1e-6, 1 - 1e-6),
                linestyle="-" if row.test == 1 else "--",
                label=label.replace("$", r"\$"),
            )
    ticks = np.array(TICKS_PERCENT) / 100
    axes.plot(ticks, ticks, color="gray", linewidth=0.5)
    axes.set(xlim=ticks[[0, -1]], ylim=ticks[[0, -1]], title=title)
    axes.set_xscale("function", functions=(ndtri, ndtr))
    axes.set_yscale("function", functions=(ndtri, ndtr))
    for axis, label in ((axes.xaxis, "False accepts (%)"), (axes.yaxis, "False rejects (%)")):
        axis.set_ticks(ticks, [f"{tick:g}" for tick in TICKS_PERCENT])
        axis.set_label_text(label)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", title="Data, protocol, windows to enroll / test: EER")
    figure.savefig(path)
