"""Evaluation protocols, which split each subject's windows into an enrollment and probes."""

from collections.abc import Callable

import numpy as np

from ..core.dataset import Dataset
from ..core.modality import Modality
from ..core.windows import Segmenter, Window
from ..scoring.embedding import Embedding
from ..scoring.trials import EmbeddingsBySubject, Trials

PAPER_SPLIT_COUNT = 10


def embed_subjects(
    modality: Modality,
    dataset: Dataset,
    embed: Callable[[Window], Embedding],
    create_segmenter: Callable[[], Segmenter] | None = None,
) -> EmbeddingsBySubject:
    """Segments all sessions of each subject into windows, and applies `embed` to each window."""
    return {
        subject_id: list(map(embed, modality.segment_streams(sessions, create_segmenter)))
        for subject_id, sessions in dataset.subjects.items()
    }


def create_ordered_trials(
    subjects: EmbeddingsBySubject, enrollment_size: int = 5, probe_size: int = 1
) -> Trials:
    """Creates trials that enroll on the first `enrollment_size` windows and probe with the later ones."""
    return Trials.from_windows(
        {subject_id: embeddings[:enrollment_size] for subject_id, embeddings in subjects.items()},
        {subject_id: embeddings[enrollment_size:] for subject_id, embeddings in subjects.items()},
        probe_size,
    )


def create_paper_trials(
    subjects: EmbeddingsBySubject, enrollment_size: int = 5, probe_size: int = 1, seed: int = 0
) -> list[Trials]:
    """Creates PAPER_SPLIT_COUNT splits, each enrolling on random windows and probing with the rest."""
    rng = np.random.default_rng(seed)
    shuffles = [
        {
            subject_id: [embeddings[index] for index in rng.permutation(len(embeddings)).tolist()]
            for subject_id, embeddings in subjects.items()
        }
        for _ in range(PAPER_SPLIT_COUNT)
    ]
    return [create_ordered_trials(shuffled, enrollment_size, probe_size) for shuffled in shuffles]
