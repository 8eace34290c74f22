"""The evaluation protocols for gait models."""

from collections.abc import Iterator

from ..core.dataset import Dataset
from ..evaluation.protocols import embed_subjects
from ..evaluation.report import ErrorRateRow, Evaluator, MetricRow
from ..scoring.model import Model
from ..scoring.trials import Trials
from . import MODALITY
from .quality import RATE_HZ

WALKING_ACTIVITY = "walk"


def evaluate(model: Model, dataset: Dataset) -> Iterator[ErrorRateRow | MetricRow]:
    """Yields the paper's tables, cross-session error rates, and the segmenter's coverage per activity."""
    evaluator, walking_dataset = Evaluator(model, dataset.name), dataset.select_activity(WALKING_ACTIVITY)
    walking_dataset = walking_dataset if walking_dataset.has_spans else dataset
    yield from evaluator.compute_paper_tables(embed_subjects(MODALITY, walking_dataset, model.embed))

    # Model-generated activity labels would bias the result upward, so continuous sessions are not filtered.
    is_continuous = all(
        session.is_continuous for sessions in dataset.subjects.values() for session in sessions
    )
    splits = (
        (dataset if is_continuous else walking_dataset).select_sessions(session_slice)
        for session_slice in (slice(1), slice(1, None))
    )
    references, probes = (embed_subjects(MODALITY, split, model.embed) for split in splits)
    protocol = f"across sessions, {'unlabelled' if is_continuous else 'walking'}"
    for probe_size in (1, 5):
        yield from evaluator.compute_headline_rows(
            protocol, [Trials.from_windows(references, probes, probe_size)], "session", probe_size
        )
    yield from _measure_coverage(dataset)


def _measure_coverage(dataset: Dataset) -> Iterator[MetricRow]:
    """Yields, for each activity, the percentage of recorded time that the segmenter emits as windows."""
    spans = [span for sessions in dataset.subjects.values() for session in sessions for span in session.spans]
    for activity in sorted({span.activity for span in spans}):
        recorded_seconds = covered_seconds = 0.0
        for samples in (list(span.read()) for span in spans if span.activity == activity):
            recorded_seconds += samples[-1].t - samples[0].t if samples else 0
            covered_seconds += (
                sum(len(window.data) for window in MODALITY.segment_streams([samples])) / RATE_HZ
            )
        if recorded_seconds:
            yield MetricRow(
                "Time that ends up in windows",
                dataset.name,
                activity,
                round(100 * covered_seconds / recorded_seconds, 2),
                "%",
            )
