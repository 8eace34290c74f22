"""Evaluates the Bayesian fusion of two modalities of the same subjects, which is the sum of their LLRs."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core import registry
from ..core.dataset import Dataset
from ..core.errors import StillmeError
from ..scoring.model import Model
from ..scoring.trials import ScoredTrials, Trials
from .protocols import create_ordered_trials, create_paper_trials, embed_subjects
from .report import ErrorRateRow, compute_detailed_row, compute_eer_row


def evaluate_fusion(
    models_and_datasets: Sequence[tuple[Model, Dataset]], dataset_name: str
) -> Iterator[ErrorRateRow]:
    """Yields the error rates of two modalities fused, and of each alone on the same trials.

    A probe is one window of each modality. Windows are paired in order until either modality has no more.
    """
    subject_ids = sorted(set.intersection(*(set(dataset.subjects) for _, dataset in models_and_datasets)))
    models = [model for model, _ in models_and_datasets]
    embeddings_by_modality = []
    for model, dataset in models_and_datasets:
        embeddings = embed_subjects(
            registry.get_modality(model.bundle.card.modality),
            dataset.select_subjects(subject_ids),
            model.embed,
        )
        embeddings_by_modality.append({subject_id: embeddings[subject_id] for subject_id in subject_ids})
    protocols = {
        "paper": map(create_paper_trials, embeddings_by_modality),
        "ordered": ([create_ordered_trials(embeddings)] for embeddings in embeddings_by_modality),
    }
    for protocol, splits_by_modality in protocols.items():
        pairs = [_score_paired_trials(models, trials) for trials in zip(*splits_by_modality, strict=True)]
        fused = [first._replace(scores=first.scores + second.scores) for first, second in pairs]
        yield compute_detailed_row(dataset_name, protocol, fused, 5, "1 of each")
        for model, unfused in zip(models, zip(*pairs, strict=True), strict=True):
            yield compute_eer_row(
                "Each alone", dataset_name, protocol, unfused, 5, 1, model.bundle.card.modality
            )


def _score_paired_trials(models: Sequence[Model], trials_by_modality: Sequence[Trials]) -> list[ScoredTrials]:
    """Scores each modality on only the subjects and probe counts that both have, so that the arrays align."""
    subject_ids = np.intersect1d(
        trials_by_modality[0].reference_subject_ids, trials_by_modality[1].reference_subject_ids
    )
    if len(subject_ids) < 2:
        raise StillmeError(
            f"fusion needs at least 2 subjects with 6 windows in both modalities, got {len(subject_ids)}"
        )
    probe_counts = np.min(
        [
            [np.sum(trials.probe_subject_ids == subject_id) for subject_id in subject_ids]
            for trials in trials_by_modality
        ],
        axis=0,
    )
    reference_ids, probe_ids = (
        ids.ravel() for ids in np.broadcast_arrays(subject_ids[:, None], subject_ids.repeat(probe_counts))
    )
    scored_trials = []
    for model, trials in zip(models, trials_by_modality, strict=True):
        probe_indices = [
            np.flatnonzero(trials.probe_subject_ids == subject_id)[:count]
            for subject_id, count in zip(subject_ids, probe_counts, strict=True)
        ]
        is_shared = np.isin(trials.reference_subject_ids, subject_ids)
        llrs = trials.compute_llrs(model)[is_shared][:, np.concatenate(probe_indices)]
        scored_trials.append(ScoredTrials(llrs.ravel(), reference_ids == probe_ids, reference_ids, probe_ids))
    return scored_trials
