"""Runs both baselines on the subjects, windows and trials of `stillme evaluate`. Needs STILLME_DATA."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from stillme.daemon.cli.training import load_labeled_data, select_evaluation_subjects
from stillme.models.core import registry
from stillme.models.core.arrays import Floats
from stillme.models.core.dataset import Dataset
from stillme.models.evaluation.protocols import create_ordered_trials, create_paper_trials, embed_subjects
from stillme.models.evaluation.report import compute_eer_row
from stillme.models.gait.evaluation import WALKING_ACTIVITY
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.embedding import Embedding
from stillme.models.scoring.trials import EmbeddingsBySubject, Trials

from ..common import print_measurement
from . import typing_distance
from .gait_cepstra import GaitGmm, compute_cepstra


def extract_features(
    modality: str, dataset: Dataset, transform: Callable[[Floats], Floats]
) -> EmbeddingsBySubject:
    return embed_subjects(
        registry.get_modality(modality),
        dataset,
        lambda window: Embedding(transform(window.data), window.window_count),
    )


def measure_eer(
    name: str, subjects: EmbeddingsBySubject, score_trials: Callable[[Trials], dict[str, Floats]]
) -> None:
    """Prints the EER of each score that `score_trials` returns, for each protocol and probe size."""
    for windows_per_probe in (1, 5):
        protocols = {
            "paper": create_paper_trials(subjects, 5, windows_per_probe),
            "ordered": [create_ordered_trials(subjects, 5, windows_per_probe)],
        }
        for protocol, trial_sets in protocols.items():
            results = list(map(score_trials, trial_sets)) if trial_sets[0].has_impostors else [{}]
            for score_name in results[0]:
                labeled_scores = [
                    trials.label_scores(result[score_name])
                    for trials, result in zip(trial_sets, results, strict=True)
                ]
                row = compute_eer_row("", name, protocol, labeled_scores, 5, windows_per_probe)
                print_measurement(
                    f"{name}, {protocol}, {windows_per_probe}: {score_name} ({row.people} subjects)",
                    row.eer,
                    "% EER",
                )


def measure_typing(arguments: Namespace) -> None:
    data, card = (
        load_labeled_data(arguments, "keystroke", ["bbmas", "cmu_free"]),
        read_bundle("keystroke").card,
    )
    for dataset in data.datasets:
        subjects = extract_features(
            "keystroke", select_evaluation_subjects(arguments, dataset, data, card), lambda rows: rows
        )
        measure_eer(f"typing, {dataset.name}", subjects, typing_distance.score_trials)


def measure_gait(arguments: Namespace) -> None:
    data, card = load_labeled_data(arguments, "gait", ["bbmas", "hapt"]), read_bundle("gait").card
    walking_datasets = [dataset.select_activity(WALKING_ACTIVITY) for dataset in data.datasets]
    training_subjects = extract_features(
        "gait", walking_datasets[0].select_subjects(card.sources["bbmas"].training), compute_cepstra
    )
    model = GaitGmm([window.vector for windows in training_subjects.values() for window in windows])
    for dataset in walking_datasets:
        subjects = extract_features(
            "gait", select_evaluation_subjects(arguments, dataset, data, card), compute_cepstra
        )
        measure_eer(f"gait, {dataset.name}", subjects, model.score_trials)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("STILLME_DATA"))
    parser.add_argument("--people", choices=("test", "validation"), default="test")
    # `load_labeled_data` reads the --columns option, which the public data sets do not need.
    parser.set_defaults(columns=None)
    measure_typing(parser.parse_args())
    measure_gait(parser.parse_args())
