"""The GMM experiments of Humm et al.: the number of components, and EM against MAP client models."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core.arrays import Floats
from ..scoring.embedding import Embedding
from ..scoring.gmm import (
    ClientModels,
    FrameBlock,
    Mixture,
    compute_sufficient_statistics,
    map_adapt_means,
    train_gmm,
)
from ..scoring.trials import Trials
from .report import ErrorRateRow, Evaluator, SizeLabel, compute_eer_row

# An EM-trained client model evaluates every component on every frame, so the probe frames are subsampled.
MAX_PROBE_FRAMES = 40_000


def compare_client_models(
    evaluator: Evaluator, protocol: str, trials: Trials, enrollment_size: SizeLabel, probe_size: SizeLabel
) -> Iterator[ErrorRateRow]:
    """Yields the EER of MAP adaptation at each UBM size, then of MAP and of EM at the largest size."""
    parameters = evaluator.model.bundle.verifier.mixture
    if not parameters or not trials.has_impostors:
        return
    enrollments, probes = (
        [_concatenate_frames(group) for group in groups] for groups in (trials.signatures, trials.probes)
    )

    def compute_row(table: str, score_name: str, scores: Floats) -> ErrorRateRow:
        return compute_eer_row(
            table,
            evaluator.dataset_name,
            protocol,
            [trials.label_scores(scores)],
            enrollment_size,
            probe_size,
            score_name,
        )

    for ubm in (stored.to_mixture() for stored in parameters.ubms):
        scores = _compute_map_scores(ubm, enrollments, probes, parameters.relevance)
        yield compute_row("Number of components", f"MAP, {len(ubm.weights)}", scores)
    stride = max(1, sum(map(len, probes)) // MAX_PROBE_FRAMES)
    subsampled = [frames[::stride] for frames in probes]
    table = f"EM against MAP, on one probe frame in {stride}" if stride > 1 else "EM against MAP"
    yield compute_row(table, "MAP", _compute_map_scores(ubm, enrollments, subsampled, parameters.relevance))
    yield compute_row(table, "EM", _compute_em_scores(ubm, enrollments, subsampled))


def _concatenate_frames(embeddings: Sequence[Embedding]) -> Floats:
    """Returns all frames as [frame, feature], with NaN for each feature that any window lacks."""
    blocks = [embedding.alignment.block for embedding in embeddings if embedding.alignment]
    feature_mask = np.all([block.feature_mask for block in blocks], axis=0)
    return np.where(feature_mask, np.concatenate([block.frames for block in blocks]), np.float32(np.nan))


def _compute_map_scores(
    ubm: Mixture, enrollments: Sequence[Floats], probes: Sequence[Floats], relevance: float
) -> Floats:
    """Returns the mean log ratio per frame, as [client, probe], for client models adapted from `ubm`."""
    statistics = [compute_sufficient_statistics(ubm, ubm.align_frames(frames)) for frames in enrollments]
    clients = ClientModels(ubm, map_adapt_means(ubm, statistics, relevance))
    return np.stack(
        [clients.compute_log_ratios(ubm.align_frames(frames)) / len(frames) for frames in probes], axis=1
    )


def _compute_em_scores(ubm: Mixture, enrollments: Sequence[Floats], probes: Sequence[Floats]) -> Floats:
    """Returns the mean log ratio per frame, as [client, probe], for client models trained from scratch."""
    blocks = list(map(FrameBlock.from_frames, probes))

    def compute_log_likelihoods(mixture: Mixture) -> Floats:
        return np.array([mixture.compute_posteriors(block)[1].mean() for block in blocks])

    return np.asarray(
        [compute_log_likelihoods(train_gmm([frames], len(ubm.weights))) for frames in enrollments]
        - compute_log_likelihoods(ubm)
    )
