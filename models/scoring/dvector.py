"""D-vector scoring: mean-vector references, cohort normalization (AS-norm) and outlier detection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.arrays import Bools, Floats
from .embedding import Embedding

# A variance estimated from a few windows is unreliable, so it is smoothed with the population's variance,
# weighted as this many windows.
VARIANCE_PRIOR_WINDOWS = 8.0
SPREAD_PRIOR_WINDOWS = 2.0
AS_NORM_TOP_N = 20

# Longer windows are more similar regardless of content, so the threshold on the mean cosine between windows
# rises with their size. These values separate the validation subjects' free text from their repeated names.
TEXT_DEPENDENT_COSINE_THRESHOLD, THRESHOLD_INCREASE_PER_DOUBLING = 0.72, 0.15
MAX_TEXT_DEPENDENT_SIZE = 2.0
"""The limit on the mean window size, in standard windows."""
MAX_TEXT_DEPENDENT_SIZE_VARIATION = 0.3
"""The limit on the size's coefficient of variation: a repeated name has a nearly constant duration."""

MIN_WINDOWS_FOR_OUTLIER_DETECTION = 6
# Squared distances from the dominant subject's mean, in units of the within-subject variance.
OUTLIER_DISTANCE, ADJACENT_OUTLIER_DISTANCE = 5.5, 3.5


class PooledStatistics(NamedTuple):
    """The weighted statistics of several groups of embeddings (signatures or probes)."""

    mean: Floats
    """[group, dimension]"""
    variance: Floats
    """[group, dimension]"""
    window_count: Floats
    """The total weight of each group, in standard windows: [group]."""


def pool_embeddings(groups: Sequence[Sequence[Embedding]]) -> PooledStatistics:
    vectors = np.array([embedding.vector for group in groups for embedding in group])
    weights = np.array([[embedding.weight] for group in groups for embedding in group], dtype=vectors.dtype)
    start_indices = np.cumsum([0, *map(len, groups[:-1])])
    total_weights = np.add.reduceat(weights, start_indices)
    mean = np.add.reduceat(weights * vectors, start_indices) / total_weights
    variance = np.add.reduceat(weights * vectors**2, start_indices) / total_weights - mean**2
    return PooledStatistics(mean, np.maximum(variance, 0), total_weights[:, 0])


def l2_normalize(vectors: Floats) -> Floats:
    """Scales each row of `vectors` [vector, dimension] to unit length."""
    return np.asarray(vectors / np.sqrt(np.vecdot(vectors, vectors)[:, None] + 1e-12))


class SimilarityScorer:
    """Compares probes with fixed signatures. Terms that depend only on the signatures are precomputed."""

    def __init__(self, signatures: PooledStatistics, population_variance: Floats) -> None:
        means, window_counts = signatures.mean, signatures.window_count[:, None]
        self._means, self._squared_norms = means, np.vecdot(means, means)[:, None]
        variance = (window_counts * signatures.variance + VARIANCE_PRIOR_WINDOWS * population_variance) / (
            window_counts + VARIANCE_PRIOR_WINDOWS
        )
        self._precision = 1 / (variance * means.shape[1])
        self._z_offsets = np.vecdot(self._precision * means, means)[:, None]
        self._z_slopes = 2 * self._precision * means

    def __call__(self, probes: Floats) -> list[Floats]:
        """Returns the cosine, L2 and z-score of `probes` [probe, dimension], each as [signature, probe].

        The two distances are negated, so that a higher score always means more similar.
        """
        probe_squared_norms, dot_products = np.vecdot(probes, probes), self._means @ probes.T
        squared_l2 = self._squared_norms + probe_squared_norms - 2 * dot_products
        squared_z = self._z_offsets + self._precision @ (probes * probes).T - self._z_slopes @ probes.T
        cosine = dot_products / np.sqrt(self._squared_norms * probe_squared_norms + 1e-12)
        squared_distances = np.maximum([squared_l2, squared_z], 0)
        return [cosine, *-np.sqrt(squared_distances)]


@dataclass(frozen=True)
class VectorReferences:
    """The precomputed d-vector data of several signatures."""

    pooled: PooledStatistics
    scorer: SimilarityScorer
    cohort_statistics: tuple[Floats, Floats] | None
    """The mean and standard deviation [signature] of the top cohort cosines; None without a cohort."""


class VectorBackend:
    """Scores probes against signatures by cosine, L2, z-score and, with a cohort, normalized cosine."""

    def __init__(self, population_variance: Sequence[float], cohort: bytes) -> None:
        self._variance = np.array(population_variance, dtype=np.float32)
        self._cohort = np.frombuffer(cohort, "<f2").astype(np.float32).reshape(-1, len(self._variance))
        self.score_names = ["cosine", "L2", "z-score", *(["cosine, cohort"] if cohort else [])]

    def prepare_references(self, signatures: Sequence[Sequence[Embedding]]) -> VectorReferences:
        pooled = pool_embeddings(signatures)
        statistics = _compute_cohort_statistics(pooled.mean, self._cohort) if len(self._cohort) else None
        return VectorReferences(pooled, SimilarityScorer(pooled, self._variance), statistics)

    def compute_spreads(self, references: VectorReferences) -> Floats:
        """Returns the log of each signature's variance relative to the population's, as [signature]."""
        window_counts, population_variance = references.pooled.window_count, self._variance.sum()
        relative_scatter = window_counts * references.pooled.variance.sum(axis=1) / population_variance
        # One window has no variance and a few underestimate it, hence the n - 1 and the prior.
        degrees_of_freedom = np.maximum(window_counts - 1, 0)
        return np.asarray(
            np.log((relative_scatter + SPREAD_PRIOR_WINDOWS) / (degrees_of_freedom + SPREAD_PRIOR_WINDOWS))
        )

    def compute_scores(
        self, references: VectorReferences, probes: Sequence[Sequence[Embedding]]
    ) -> list[Floats]:
        """Returns one [signature, probe] array for each of `score_names`."""
        vectors = _compute_mean_vectors(probes)
        scores = references.scorer(vectors)
        if references.cohort_statistics:
            (reference_mean, reference_std), cosine = references.cohort_statistics, scores[0]
            probe_mean, probe_std = _compute_cohort_statistics(vectors, self._cohort)
            z_norm = (cosine - reference_mean[:, None]) / reference_std[:, None]
            t_norm = (cosine - probe_mean) / probe_std
            scores.append((z_norm + t_norm) / 2)
        return scores


def is_text_dependent(embeddings: Sequence[Embedding]) -> bool:
    """Returns whether a signature was enrolled by repeating one short text, such as a name.

    An impostor who copies that text matches it closely, so a high score is then much weaker evidence.
    """
    count, vectors = len(embeddings), np.array([embedding.vector for embedding in embeddings])
    sizes = np.array([embedding.window_count for embedding in embeddings])
    if (
        count < 2
        or (mean_size := sizes.mean()) > MAX_TEXT_DEPENDENT_SIZE
        or sizes.std(ddof=1) > MAX_TEXT_DEPENDENT_SIZE_VARIATION * mean_size
    ):
        return False
    mean_cosine = ((vectors.sum(axis=0) ** 2).sum() - (vectors**2).sum()) / (count * (count - 1))
    threshold = TEXT_DEPENDENT_COSINE_THRESHOLD + THRESHOLD_INCREASE_PER_DOUBLING * np.log2(mean_size)
    return bool(mean_cosine > threshold)


def find_outliers(embeddings: Sequence[Embedding], variance: float) -> Bools:
    """Returns a mask [embedding] of the time-ordered `embeddings` that seem to come from a guest.

    The most tightly clustered half is taken to be the dominant subject's. `variance` is the within-subject
    variance, summed over the dimensions.
    """
    if len(embeddings) < MIN_WINDOWS_FOR_OUTLIER_DETECTION:
        return np.zeros(len(embeddings), dtype=bool)
    vectors = np.array([embedding.vector for embedding in embeddings])
    center = np.median(vectors, axis=0)
    for _ in range(3):
        distances = ((vectors - center) ** 2).sum(axis=1) / variance
        is_inlier = distances <= np.median(distances)
        center = vectors[is_inlier].mean(axis=0)
    is_distant = (distances > OUTLIER_DISTANCE) & ~is_inlier
    # The windows at either end of a guest's interval mix both users, so they get a lower threshold.
    is_candidate = np.convolve(is_distant, [1, 1, 1], "same") > 0
    return np.asarray(is_candidate & (distances > ADJACENT_OUTLIER_DISTANCE) & ~is_inlier)


def compute_median_distance(
    references: Sequence[Embedding], embeddings: Sequence[Embedding], variance: float
) -> float:
    """Returns the median squared distance of `embeddings` from the mean of `references`, over `variance`."""
    center = np.mean([reference.vector for reference in references], axis=0)
    return float(np.median([((embedding.vector - center) ** 2).sum() for embedding in embeddings]) / variance)


def _compute_mean_vectors(groups: Sequence[Sequence[Embedding]]) -> Floats:
    """Returns the weighted mean vector of each group, as [group, dimension]."""
    if all(len(group) == 1 for group in groups):
        return np.array([group[0].vector for group in groups])
    return pool_embeddings(groups).mean


def _compute_cohort_statistics(vectors: Floats, cohort: Floats) -> tuple[Floats, Floats]:
    """Returns the mean and standard deviation [vector] of each vector's highest cosines with `cohort`.

    `vectors` is [vector, dimension], and `cohort` is [subject, dimension] with rows of unit length.
    """
    top_n = min(AS_NORM_TOP_N, max(len(cohort) // 3, 1))
    # One matrix-vector product per vector: for a matrix product, BLAS would first copy the whole cohort.
    cosines = np.matmul(cohort, l2_normalize(vectors)[..., None])[..., 0]
    cosines.partition(-top_n)
    top_cosines = cosines[:, -top_n:]
    mean = top_cosines.sum(axis=1) / top_n
    deviations = top_cosines - mean[:, None]
    # The variance floor keeps normalized scores bounded when the cohort is very small.
    return mean, np.sqrt(np.vecdot(deviations, deviations) / top_n + 0.02**2)
