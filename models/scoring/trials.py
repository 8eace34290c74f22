"""Verification trials: signatures and probes to score against each other, for calibration and evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.arrays import Bools, Floats, Ints
from .embedding import Embedding, sum_window_counts
from .model import Model
from .verifier import EmbeddingGroups

type EmbeddingsBySubject = Mapping[str, Sequence[Embedding]]
"""The embeddings of each subject's non-overlapping windows, oldest first."""


class ScoredTrials(NamedTuple):
    """Scored trials, as parallel arrays [trial]. A forgery has the ID of the subject whom it imitates."""

    scores: Floats
    is_target: Bools
    reference_subject_ids: Ints
    probe_subject_ids: Ints


@dataclass(frozen=True)
class Trials:
    """Signatures and probes, to be scored in all pairs. A subject's ID here is its index in the data set."""

    signatures: EmbeddingGroups
    probes: EmbeddingGroups
    reference_subject_ids: Ints
    probe_subject_ids: Ints

    @classmethod
    def from_windows(
        cls, enrollment: EmbeddingsBySubject, probe_windows: EmbeddingsBySubject, probe_size: int = 1
    ) -> Trials:
        """Creates trials in which each probe is `probe_size` consecutive windows of `probe_windows`."""
        return cls.from_groups(
            enrollment,
            {subject: split_into_chunks(windows, probe_size) for subject, windows in probe_windows.items()},
        )

    @classmethod
    def from_groups(cls, enrollment: EmbeddingsBySubject, probes: Mapping[str, EmbeddingGroups]) -> Trials:
        """Creates trials from `probes` that are already groups of windows.

        Empty probes are omitted, and so are subjects who have no enrollment or no probe.
        """
        subjects = [
            (index, signature, list(filter(None, probes.get(subject, ()))))
            for index, (subject, signature) in enumerate(enrollment.items())
        ]
        subjects = [
            (index, signature, groups) for index, signature, groups in subjects if signature and groups
        ]
        return cls(
            signatures=[signature for _, signature, _ in subjects],
            probes=[group for _, _, groups in subjects for group in groups],
            reference_subject_ids=np.array([index for index, _, _ in subjects], dtype=int),
            probe_subject_ids=np.array([index for index, _, groups in subjects for _ in groups], dtype=int),
        )

    @property
    def has_impostors(self) -> bool:
        return len(self.signatures) > 1

    @property
    def is_target(self) -> Bools:
        """[signature, probe]; True where both come from the same subject."""
        return np.asarray(self.reference_subject_ids[:, None] == self.probe_subject_ids)

    def label_scores(self, scores: Floats) -> ScoredTrials:
        """Flattens `scores` [signature, probe], and labels each score with its two subject IDs."""
        reference_ids, probe_ids = np.broadcast_arrays(
            self.reference_subject_ids[:, None], self.probe_subject_ids
        )
        return ScoredTrials(scores.ravel(), self.is_target.ravel(), reference_ids.ravel(), probe_ids.ravel())

    def compute_llrs(self, model: Model) -> Floats:
        """Returns the LLR of every trial, as [signature, probe]."""
        return model.verifier.compute_llrs(model.verifier.prepare_signatures(self.signatures), self.probes)


def split_into_chunks[Item](items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Splits `items` into consecutive chunks of `size`, and drops an incomplete last chunk."""
    return [items[start : start + size] for start in range(0, len(items) - size + 1, size)]


def take_first_windows(subjects: EmbeddingsBySubject, window_count: float) -> EmbeddingsBySubject:
    """Returns each subject's shortest prefix of total size `window_count`; empty if there is too little."""
    prefixes = {
        subject: embeddings[: _find_prefix_length(embeddings, window_count)]
        for subject, embeddings in subjects.items()
    }
    return {
        subject: prefix if sum_window_counts(prefix) >= window_count else []
        for subject, prefix in prefixes.items()
    }


def skip_first_windows(subjects: EmbeddingsBySubject, window_count: float) -> EmbeddingsBySubject:
    """Returns each subject's embeddings after the shortest prefix of total size `window_count`."""
    return {
        subject: embeddings[_find_prefix_length(embeddings, window_count) :]
        for subject, embeddings in subjects.items()
    }


def _find_prefix_length(embeddings: Sequence[Embedding], window_count: float) -> int:
    """Returns how many leading `embeddings` are needed for their total size to reach `window_count`."""
    cumulative_sizes = np.cumsum([embedding.window_count for embedding in embeddings])
    return int(np.searchsorted(cumulative_sizes, window_count - 1e-6)) + 1
