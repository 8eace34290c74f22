"""The evaluation protocols for mouse models."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core.dataset import ENROLLMENT, FORGERY, Dataset, Session
from ..evaluation.protocols import embed_subjects
from ..evaluation.report import ErrorRateRow, Evaluator, compute_detailed_row
from ..scoring.embedding import Embedding
from ..scoring.model import Model
from ..scoring.trials import ScoredTrials, Trials
from . import MODALITY
from .channels import normalize_pointer_speed, simulate_slow_polling


def has_intruders(dataset: Dataset) -> bool:
    """Whether any session is labeled as an intruder's use of a subject's account."""
    return any(session.has_label(FORGERY) for sessions in dataset.subjects.values() for session in sessions)


def evaluate(model: Model, dataset: Dataset) -> Iterator[ErrorRateRow]:
    """Yields error rates per session if `dataset` has intruders, otherwise across subjects at equal speed."""
    if has_intruders(dataset):
        yield _evaluate_intruder_sessions(model, dataset)
        return
    dataset, evaluator = normalize_pointer_speed(dataset), Evaluator(model, dataset.name)
    (references, probes), (slow_references, slow_probes) = (
        [
            embed_subjects(MODALITY, variant.select_sessions(session_slice), model.embed)
            for session_slice in (slice(1), slice(1, None))
        ]
        for variant in (dataset, dataset.transform_samples(simulate_slow_polling))
    )
    embeddings_by_protocol = {
        "same desk": (references, probes),
        "same desk, polled every 100 ms": (slow_references, slow_probes),
        "same desk, only the test polled so": (references, slow_probes),
    }
    for protocol, embeddings in embeddings_by_protocol.items():
        for probe_size in (1, 3):
            yield from evaluator.compute_headline_rows(
                protocol,
                [Trials.from_windows(*embeddings, probe_size)],
                "session",
                f"{MODALITY.count_units(probe_size)} s",
            )


def _evaluate_intruder_sessions(model: Model, dataset: Dataset) -> ErrorRateRow:
    """Enrolls each subject from the ENROLLMENT sessions, and computes one LLR for every other session.

    A session without a usable window gets an LLR of 0.
    """

    def embed_sessions(sessions: Sequence[Session]) -> list[Embedding]:
        return list(map(model.embed, MODALITY.segment_streams(sessions, MODALITY.create_filtered_segmenter)))

    rows = []
    for subject_id, sessions in enumerate(dataset.subjects.values()):
        if references := embed_sessions([session for session in sessions if session.has_label(ENROLLMENT)]):
            signature = model.verifier.prepare_signatures([references])
            for test_session in (session for session in sessions if not session.has_label(ENROLLMENT)):
                probe = embed_sessions([test_session])
                llr = model.verifier.compute_llrs(signature, [probe]).item() if probe else 0
                rows.append((llr, not test_session.has_label(FORGERY), subject_id))
    scores, is_target, subject_ids = map(np.array, zip(*rows, strict=True))
    return compute_detailed_row(
        dataset.name,
        "each test session",
        [ScoredTrials(scores, is_target, subject_ids, subject_ids)],
        "own sessions",
        "session",
    )
