"""The evaluation protocols for pen models."""

from collections.abc import Iterator

import numpy as np

from ..core.dataset import FORGERY, Dataset
from ..evaluation.gmm_comparisons import compare_client_models
from ..evaluation.report import (
    EmbeddedItem,
    ErrorRateRow,
    Evaluator,
    ItemsBySubject,
    MetricRow,
    compute_detailed_row,
    compute_unscored_rate,
    concatenate_items,
    embed_items,
    flatten_sessions,
)
from ..scoring.embedding import sum_window_counts
from ..scoring.model import Model
from ..scoring.trials import ScoredTrials, Trials, split_into_chunks
from . import MODALITY

ENROLLMENT_LINE_COUNT = 6
_ENROLLMENT_SIGNATURE_COUNT = 5


def evaluate(model: Model, dataset: Dataset) -> Iterator[ErrorRateRow | MetricRow]:
    """Yields error rates on handwritten signatures if `dataset` has forgeries, otherwise on lines of text."""
    evaluator = Evaluator(model, dataset.name)
    genuine_items = embed_items(MODALITY, dataset, model)
    forged_items = embed_items(MODALITY, dataset, model, FORGERY)
    if any(forged_items.values()):
        yield from _evaluate_signatures(evaluator, genuine_items, forged_items)
        yield compute_unscored_rate(dataset.name, forged_items, "forgeries")
    else:
        enrollment_label, trials = f"{ENROLLMENT_LINE_COUNT} lines", create_line_trials(genuine_items, 1)
        yield from evaluator.compute_headline_rows("ordered", [trials], enrollment_label, "1 line")
        yield from evaluator.compute_headline_rows(
            "ordered", [create_line_trials(genuine_items, 5)], enrollment_label, "5 lines"
        )
        yield from evaluator.compute_per_score_rows("ordered", [trials], enrollment_label, "1 line")
        yield from compare_client_models(evaluator, "ordered", trials, enrollment_label, "1 line")
    yield compute_unscored_rate(dataset.name, genuine_items, "genuine samples")


def create_line_trials(items_by_subject: ItemsBySubject, lines_per_probe: int) -> Trials:
    """Creates trials that enroll each subject's first ENROLLMENT_LINE_COUNT lines and probe with the rest."""
    lines_by_subject = {name: flatten_sessions(sessions) for name, sessions in items_by_subject.items()}
    return Trials.from_groups(
        {
            name: _discard_short_enrollment(concatenate_items(lines[:ENROLLMENT_LINE_COUNT]))
            for name, lines in lines_by_subject.items()
        },
        {
            name: list(
                map(concatenate_items, split_into_chunks(lines[ENROLLMENT_LINE_COUNT:], lines_per_probe))
            )
            for name, lines in lines_by_subject.items()
        },
    )


def _discard_short_enrollment(embeddings: EmbeddedItem) -> EmbeddedItem:
    """Returns `embeddings`, or an empty list if `stillme enroll` would reject them as too short."""
    return embeddings if sum_window_counts(embeddings) >= MODALITY.fewest_windows_to_enrol else []


def _evaluate_signatures(
    evaluator: Evaluator, genuine_items: ItemsBySubject, forged_items: ItemsBySubject
) -> Iterator[ErrorRateRow]:
    """Yields error rates against random forgeries (other subjects' signatures) and skilled forgeries."""
    references = {
        name: concatenate_items(flatten_sessions(sessions[:1])[:_ENROLLMENT_SIGNATURE_COUNT])
        for name, sessions in genuine_items.items()
    }
    genuine_trials = Trials.from_groups(
        references, {name: flatten_sessions(sessions[1:]) for name, sessions in genuine_items.items()}
    )
    forgery_trials = Trials.from_groups(
        references, {name: flatten_sessions(sessions) for name, sessions in forged_items.items()}
    )
    size_labels = (f"{_ENROLLMENT_SIGNATURE_COUNT} signatures", "1 signature")
    yield from evaluator.compute_headline_rows("random forgeries", [genuine_trials], *size_labels)
    if genuine_trials.has_impostors and forgery_trials.has_impostors:
        scores = [
            trials.compute_llrs(evaluator.model)[trials.is_target]
            for trials in (genuine_trials, forgery_trials)
        ]
        claimed_ids = np.concatenate([genuine_trials.probe_subject_ids, forgery_trials.probe_subject_ids])
        is_genuine = np.arange(len(claimed_ids)) < len(genuine_trials.probe_subject_ids)
        skilled_trials = ScoredTrials(np.concatenate(scores), is_genuine, claimed_ids, claimed_ids)
        yield compute_detailed_row(
            evaluator.dataset_name, "skilled forgeries", [skilled_trials], *size_labels
        )
    yield from evaluator.compute_per_score_rows("random forgeries", [genuine_trials], *size_labels)
