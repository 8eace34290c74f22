"""Plots the intruder detection rate against the false alarm rate, for each sensitivity."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .typing_protocol import TypingTakeoverResult


def plot_trade_off(results: Sequence[TypingTakeoverResult], path: Path) -> None:
    """Plots one curve per data set, with one point per sensitivity, and saves the plot to `path`."""
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    for dataset_name in dict.fromkeys(result.dataset for result in results):
        dataset_results = [result for result in results if result.dataset == dataset_name]
        false_alarm_rates = [result.false_alarms.per_100k for result in dataset_results]
        detection_rates = [result.after_a_pause.caught_within_250 for result in dataset_results]
        axes.plot(false_alarm_rates, detection_rates, "o-", label=dataset_name.replace("$", r"\$"))
        points = zip(false_alarm_rates, detection_rates, strict=True)
        for result, point in zip(dataset_results, points, strict=True):
            axes.annotate(
                f"{result.sensitivity}, median {result.after_a_pause.median_keystrokes}",
                point,
                (6, -10),
                textcoords="offset points",
            )
    axes.set(
        xlabel="False alarms per 100,000 owner keystrokes",
        ylabel="Intruders caught within 250 keystrokes, after a 30 s pause (%)",
    )
    axes.margins(0.2)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)
