"""The result rows that `stillme evaluate` prints, and the helpers that the modalities compute them with.

A split is one division of the data into enrollments and probes. A row's EER is the mean over its splits.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain
from typing import cast

import numpy as np

from ..core.arrays import Floats
from ..core.dataset import GENUINE, Dataset, Session
from ..core.modality import Modality
from ..scoring.embedding import Embedding
from ..scoring.model import Model
from ..scoring.trials import EmbeddingsBySubject, ScoredTrials, Trials
from .metrics import compute_cllr, compute_eer, compute_eer_interval, compute_error_curve, compute_min_cllr
from .protocols import create_ordered_trials, create_paper_trials

HEADLINE_TABLE = "Error rates"
SWEEP_SIZES = (1, 2, 3, 5, 7, 10)

type SizeLabel = int | str
"""The size of an enrollment or a probe: a number of windows, or a description such as "1 line"."""
type EmbeddedItem = list[Embedding]
"""The embeddings of the windows of one utterance, line of text or handwritten signature."""
type ItemsBySubject = Mapping[str, Sequence[Sequence[EmbeddedItem]]]
"""Embedded items by subject ID and session index."""
type EvaluationFunction = Callable[[Model, Dataset], Iterator[ErrorRateRow | MetricRow]]


@dataclass(frozen=True)
class ErrorRateRow:
    """The error rates in percent under one protocol on one data set. The field names are JSON keys."""

    table: str
    dataset: str
    protocol: str
    enrol: SizeLabel
    test: SizeLabel
    score: str
    people: int
    eer: float
    eer_interval: tuple[float, float] | None = None
    cllr: float | None = None
    minimum_cllr: float | None = None
    curve: tuple[Floats, Floats] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class MetricRow:
    """A result other than a verifier error rate, such as the percentage of items that gave no window."""

    table: str
    dataset: str
    name: str
    value: float
    unit: str


@dataclass(frozen=True)
class Evaluator:
    """Computes result rows for one model on one data set. Rows that lack enough data are omitted."""

    model: Model
    dataset_name: str

    def compute_headline_rows(
        self, protocol: str, splits: Sequence[Trials], enrollment_size: SizeLabel, probe_size: SizeLabel
    ) -> Iterator[ErrorRateRow]:
        """Yields the row of the headline table for `splits`, or nothing if they have no impostor trials."""
        if splits[0].has_impostors:
            scored = [trials.label_scores(trials.compute_llrs(self.model)) for trials in splits]
            yield compute_detailed_row(self.dataset_name, protocol, scored, enrollment_size, probe_size)

    def compute_paper_tables(self, subjects: EmbeddingsBySubject) -> Iterator[ErrorRateRow]:
        """Yields the experiments of Baldwin et al., and headline rows for the ordered protocol too."""
        for probe_size in (1, 5):
            yield from self.compute_headline_rows(
                "paper", create_paper_trials(subjects, probe_size=probe_size), 5, probe_size
            )
            yield from self.compute_headline_rows(
                "ordered", [create_ordered_trials(subjects, probe_size=probe_size)], 5, probe_size
            )
        yield from self.compute_per_score_rows("paper", create_paper_trials(subjects), 5, 1)
        for size in SWEEP_SIZES:
            yield from self._compute_sweep_rows("Enrolment size", subjects, size, 1)
        for size in SWEEP_SIZES:
            yield from self._compute_sweep_rows("Test size", subjects, 5, size)

    def compute_per_score_rows(
        self, protocol: str, splits: Sequence[Trials], enrollment_size: SizeLabel, probe_size: SizeLabel
    ) -> Iterator[ErrorRateRow]:
        """Yields the EER of each uncalibrated score and of the LLR, omitting scores that are always zero."""
        if not splits[0].has_impostors:
            return
        verifier = self.model.verifier
        scores_by_split = [
            verifier.compute_scores(verifier.prepare_signatures(trials.signatures), trials.probes)
            for trials in splits
        ]
        scores_by_name = dict(zip(verifier.score_names, zip(*scores_by_split, strict=True), strict=True))
        scores_by_name["verifier"] = tuple(trials.compute_llrs(self.model) for trials in splits)
        for name, matrices in scores_by_name.items():
            if matrices[0].any():
                scored = [
                    trials.label_scores(scores) for scores, trials in zip(matrices, splits, strict=True)
                ]
                yield compute_eer_row(
                    "Each score alone", self.dataset_name, protocol, scored, enrollment_size, probe_size, name
                )

    def _compute_sweep_rows(
        self, table: str, subjects: EmbeddingsBySubject, enrollment_size: int, probe_size: int
    ) -> Iterator[ErrorRateRow]:
        splits = create_paper_trials(subjects, enrollment_size, probe_size)
        if splits[0].has_impostors:
            scored = [trials.label_scores(trials.compute_llrs(self.model)) for trials in splits]
            yield compute_eer_row(table, self.dataset_name, "paper", scored, enrollment_size, probe_size)


def load_evaluation(modality: str) -> EvaluationFunction:
    """Imports and returns the `evaluate` function of `modality`."""
    return cast(EvaluationFunction, import_module(f"..{modality}.evaluation", __package__).evaluate)


def compute_eer_row(
    table: str,
    dataset_name: str,
    protocol: str,
    splits: Sequence[ScoredTrials],
    enrollment_size: SizeLabel,
    probe_size: SizeLabel,
    score_name: str = "verifier",
) -> ErrorRateRow:
    """Returns a row with only the mean EER of `splits`."""
    eer = np.mean([compute_eer(split.scores, split.is_target) for split in splits])
    subject_count = len(np.unique(splits[0].reference_subject_ids))
    return ErrorRateRow(
        table,
        dataset_name,
        protocol,
        enrollment_size,
        probe_size,
        score_name,
        subject_count,
        round(100 * float(eer), 2),
    )


def compute_detailed_row(
    dataset_name: str,
    protocol: str,
    splits: Sequence[ScoredTrials],
    enrollment_size: SizeLabel,
    probe_size: SizeLabel,
) -> ErrorRateRow:
    """Returns a row of the headline table: the EER, its confidence interval, Cllr and the DET curve."""
    lower_bound, upper_bound = compute_eer_interval(splits)
    llrs = np.concatenate([split.scores for split in splits])
    is_target = np.concatenate([split.is_target for split in splits])
    return replace(
        compute_eer_row(HEADLINE_TABLE, dataset_name, protocol, splits, enrollment_size, probe_size),
        eer_interval=(round(100 * lower_bound, 2), round(100 * upper_bound, 2)),
        cllr=round(compute_cllr(llrs, is_target), 3),
        minimum_cllr=round(compute_min_cllr(llrs, is_target), 3),
        curve=compute_error_curve(llrs, is_target),
    )


def embed_items(modality: Modality, dataset: Dataset, model: Model, label: str = GENUINE) -> ItemsBySubject:
    """Embeds each subject's items that have `label`. Sessions with no such item are omitted."""

    def embed_session(session: Session) -> list[EmbeddedItem]:
        spans = (span for span in session.get_items() if span.activity == label)
        return [list(map(model.embed, modality.segment_streams([span.read()]))) for span in spans]

    return {
        subject_id: list(filter(None, map(embed_session, sessions)))
        for subject_id, sessions in dataset.subjects.items()
    }


def concatenate_items(items: Iterable[EmbeddedItem]) -> EmbeddedItem:
    return list(chain.from_iterable(items))


def flatten_sessions(sessions: Iterable[Sequence[EmbeddedItem]]) -> list[EmbeddedItem]:
    return list(chain.from_iterable(sessions))


def compute_unscored_rate(dataset_name: str, subjects: ItemsBySubject, row_name: str) -> MetricRow:
    """Returns the percentage of items that gave no window. The error rates omit those items."""
    items = [item for sessions in subjects.values() for item in flatten_sessions(sessions)]
    return MetricRow(
        "Gave no window", dataset_name, row_name, round(100 * items.count([]) / max(len(items), 1), 2), "%"
    )
