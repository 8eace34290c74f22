"""The verifier, which combines d-vector and GMM scores into a calibrated log-likelihood ratio (LLR)."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType

from ..core.arrays import Bools, Floats
from .dvector import VectorBackend, VectorReferences, is_text_dependent
from .embedding import Embedding, sum_window_counts
from .gmm import ClientModels, Mixture, compute_sufficient_statistics, map_adapt_means

T_NORM_TOP_N = 15

type EmbeddingGroups = Sequence[Sequence[Embedding]]
"""Signatures or probes, each the embeddings of one or more windows."""


class StoredMixture(Struct, frozen=True):
    """A serialized GMM. `means` and `variances` are little-endian 32-bit floats, as [component, feature]."""

    weights: list[float]
    means: bytes
    variances: bytes

    @classmethod
    def from_mixture(cls, mixture: Mixture) -> StoredMixture:
        means, variances = (array.astype("<f4").tobytes() for array in (mixture.means, mixture.variances))
        return cls(mixture.weights.tolist(), means, variances)

    def to_mixture(self) -> Mixture:
        arrays = (
            np.frombuffer(data, "<f4").reshape(len(self.weights), -1) for data in (self.means, self.variances)
        )
        return Mixture(np.array(self.weights), *arrays)


class MixtureParameters(Struct, frozen=True):
    """The GMM part of a bundle: its universal background models (UBMs), MAP relevance factor and cohort."""

    ubms: list[StoredMixture] = msgspec.field(name="worlds")
    """In order of size. Scoring uses the last; `stillme evaluate` compares the others with it."""
    relevance: float
    cohort: bytes = b""
    """Training subjects' mean shifts, as little-endian 16-bit floats: [component, subject, feature]."""
    has_optional_features: bool = msgspec.field(name="optional_features", default=False)
    """Whether some devices do not measure all of the features."""


class VerifierParameters(Struct, frozen=True):
    """The stored parameters of a verifier: those of its back ends, and the calibration weights."""

    population_variance: list[float]
    """The within-subject variance of each vector dimension; empty if the model has no encoder."""
    cohort: bytes
    """Training subjects' mean vectors, as little-endian 16-bit floats: [subject, dimension]."""
    window_count_range: tuple[float, float] = msgspec.field(name="amount_range")
    """The minimum and maximum size of the signatures and probes used in calibration, in standard windows."""
    weights: list[float]
    mixture: MixtureParameters | None = None
    # Unset fields are not encoded, so that a bundle without them keeps its hash.
    text_dependent_calibration: tuple[float, float] | UnsetType = msgspec.field(
        name="if_repeated", default=UNSET
    )
    """The scale and the offset that are applied to the LLRs of a text-dependent signature."""
    llr_scale: float | UnsetType = msgspec.field(name="caution", default=UNSET)
    """If set, each LLR is multiplied by llr_scale * min(signature valid fraction, probe valid fraction)."""


class MixtureBackend:
    """Adapts client models from the UBM, and scores probes against them."""

    def __init__(self, parameters: MixtureParameters) -> None:
        self.ubm = ubm = parameters.ubms[-1].to_mixture()
        self._parameters = parameters
        mean_shifts = np.frombuffer(parameters.cohort, "<f2").reshape(len(ubm.means), -1, ubm.means.shape[1])
        self._cohort = ClientModels(ubm, mean_shifts) if mean_shifts.size else None
        base_names = ["GMM", *(["GMM, cohort"] if self._cohort else [])]
        self.score_names = base_names + [
            f"{name}, with all features" for name in base_names if parameters.has_optional_features
        ]

    def sum_statistics(self, embeddings: Sequence[Embedding]) -> Floats:
        """Returns the total sufficient statistics of `embeddings`, as [2, component, feature]."""
        window_statistics = (
            compute_sufficient_statistics(self.ubm, embedding.alignment)
            if embedding.alignment
            else embedding.statistics
            for embedding in embeddings
        )
        return np.asarray(sum(statistics for statistics in window_statistics if statistics is not None))

    def compute_mean_shifts(self, groups: EmbeddingGroups) -> Floats:
        """Returns each group's MAP-adapted means minus the UBM's, as [component, group, feature]."""
        return map_adapt_means(self.ubm, list(map(self.sum_statistics, groups)), self._parameters.relevance)

    def create_client_models(self, groups: EmbeddingGroups) -> ClientModels:
        return ClientModels(self.ubm, self.compute_mean_shifts(groups))

    def compute_scores(self, clients: ClientModels, probes: EmbeddingGroups) -> Floats:
        """Returns the scores in `score_names`, as [score, client, probe]."""
        return np.stack([self._score_probe(clients, probe) for probe in probes], axis=2)

    def _score_probe(self, clients: ClientModels, probe: Sequence[Embedding]) -> Floats:
        """Returns the scores in `score_names` for one probe, as [score, client]."""
        alignments = [embedding.alignment for embedding in probe if embedding.alignment]
        frame_count = sum(alignment.frame_count for alignment in alignments)

        def compute_mean_log_ratios(models: ClientModels) -> Floats:
            return np.asarray(sum(map(models.compute_log_ratios, alignments)) / frame_count)

        scores = [compute_mean_log_ratios(clients)]
        if self._cohort:
            cohort_scores = np.sort(compute_mean_log_ratios(self._cohort))[-T_NORM_TOP_N:]
            scores.append((scores[0] - cohort_scores.mean()) / np.sqrt(cohort_scores.var() + 0.01**2))
        if self._parameters.has_optional_features:
            # A ratio over more features is stronger evidence, so it gets a separate calibration weight.
            has_all_features = clients.has_all_features & all(
                alignment.block.feature_mask.all() for alignment in alignments
            )
            scores += [score * has_all_features for score in scores]
        return np.array(scores)


@dataclass(frozen=True)
class PreparedSignatures:
    """The precomputed data of several signatures. A field is None if the verifier does not use it."""

    noise_factors: Floats
    """[signature, 1]"""
    vectors: VectorReferences | None
    spreads: Floats | None
    clients: ClientModels | None
    is_text_dependent: Bools | None
    valid_fractions: Floats | None


class Verifier:
    """Scores probes against signatures with each back end, and combines the scores into an LLR."""

    def __init__(self, parameters: VerifierParameters, *, uses_spread: bool = True) -> None:
        """`uses_spread` must be False for a format 1 bundle, which has no weights for the spread feature."""
        variance, mixture = parameters.population_variance, parameters.mixture
        self._vector_backend = VectorBackend(variance, parameters.cohort) if variance else None
        self.mixture = MixtureBackend(mixture) if mixture else None
        self.score_names = [
            name
            for backend in (self._vector_backend, self.mixture)
            if backend
            for name in backend.score_names
        ]
        self._uses_spread = uses_spread and bool(variance)
        self._text_dependent_calibration = parameters.text_dependent_calibration if variance else UNSET
        self._llr_scale = parameters.llr_scale
        self._window_count_range = parameters.window_count_range
        self._weights = np.array(parameters.weights, dtype=np.float32)
        expected_count = 3 * (len(self.score_names) + 1 + self._uses_spread)
        # A verifier has no weights until it is calibrated.
        if len(self._weights) not in (0, expected_count):
            raise ValueError(f"expected {expected_count} calibration weights, got {len(self._weights)}")

    def prepare_signatures(self, signatures: EmbeddingGroups) -> PreparedSignatures:
        vectors = self._vector_backend.prepare_references(signatures) if self._vector_backend else None
        return PreparedSignatures(
            self._compute_noise_factors(signatures)[:, None],
            vectors,
            self._vector_backend.compute_spreads(vectors)
            if self._vector_backend and vectors and self._uses_spread
            else None,
            self.mixture.create_client_models(signatures) if self.mixture else None,
            np.array(list(map(is_text_dependent, signatures))) if self._text_dependent_calibration else None,
            _compute_valid_fractions(signatures) if self._llr_scale else None,
        )

    def compute_scores(self, signatures: PreparedSignatures, probes: EmbeddingGroups) -> Floats:
        """Returns the back ends' uncalibrated scores, as [score, signature, probe]."""
        scores = (
            self._vector_backend.compute_scores(signatures.vectors, probes)
            if self._vector_backend and signatures.vectors
            else []
        )
        if self.mixture and signatures.clients:
            scores.extend(self.mixture.compute_scores(signatures.clients, probes))
        return np.array(scores)

    def compute_calibration_features(self, signatures: PreparedSignatures, probes: EmbeddingGroups) -> Floats:
        """Returns the inputs of the logistic regression, as [feature, signature, probe].

        A score is stronger evidence when the signature or the probe is larger, so each score and the
        constant 1 also appear multiplied by each side's noise factor. A low score is weaker evidence for a
        subject whose windows vary widely, so the signature's spread is a second offset feature.
        """
        scores = self.compute_scores(signatures, probes)
        features = np.ones((3, len(scores) + 1 + self._uses_spread, *scores.shape[1:]), scores.dtype)
        features[:, : len(scores)] = scores
        if signatures.spreads is not None:
            features[:, -1] = signatures.spreads[:, None]
        features[1] *= signatures.noise_factors
        features[2] *= self._compute_noise_factors(probes)
        return features.reshape(-1, *scores.shape[1:])

    def compute_llrs(self, signatures: PreparedSignatures, probes: EmbeddingGroups) -> Floats:
        """Returns the natural-log likelihood ratios of same against different subject: [signature, probe]."""
        llrs = np.einsum("f,fsp->sp", self._weights, self.compute_calibration_features(signatures, probes))
        if self._text_dependent_calibration and signatures.is_text_dependent is not None:
            scale, offset = self._text_dependent_calibration
            llrs = np.where(signatures.is_text_dependent[:, None], scale * llrs + offset, llrs)
        if self._llr_scale and signatures.valid_fractions is not None:
            valid_fractions = np.minimum.outer(signatures.valid_fractions, _compute_valid_fractions(probes))
            llrs = llrs * self._llr_scale * valid_fractions
        return np.asarray(llrs)

    def _compute_noise_factors(self, groups: EmbeddingGroups) -> Floats:
        """Returns 1 / sqrt(size) as [group], with the size clamped to the range used in calibration."""
        min_count, max_count = self._window_count_range
        return np.array(
            [min(max(_sum_weights(group), min_count), max_count) ** -0.5 for group in groups], np.float32
        )


def _sum_weights(embeddings: Sequence[Embedding]) -> float:
    return sum(embedding.weight for embedding in embeddings)


def _compute_valid_fractions(groups: EmbeddingGroups) -> Floats:
    """Returns the valid fraction of each group's windows, as [group]."""
    return np.array([_sum_weights(group) / sum_window_counts(group) for group in groups], np.float32)
