"""Fits the verifier's logistic regression on validation subjects, who were held out from training."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from msgspec.structs import replace
from sklearn.linear_model import LogisticRegression

from ..core.arrays import Bools, Floats
from ..core.errors import StillmeError
from .dvector import pool_embeddings
from .embedding import sum_window_counts
from .trials import EmbeddingsBySubject, Trials, skip_first_windows, take_first_windows
from .verifier import Verifier, VerifierParameters

# Both in windows.
ENROLLMENT_SIZES = (1, 2, 5, 12)
POOLED_PROBE_SIZES = (3, 8)
MAX_TRIALS_PER_CLASS = 20_000


@dataclass(frozen=True)
class ValidationSet:
    """The embeddings of one data set's validation subjects.

    Subjects are enrolled on their first windows and probed on later ones, as in real use. They are
    compared only within the data set, because an impostor on different equipment is too easy to reject.
    """

    enrollment: EmbeddingsBySubject
    probes: Sequence[EmbeddingsBySubject]
    """One entry per window length, with the standard length last."""
    probes_include_enrollment: bool
    """Whether the probes begin with the enrollment samples, rather than in a later session."""

    def create_trials(self, enrollment_size: int, length_index: int = -1, probe_size: int = 1) -> Trials:
        """Creates trials from `probes[length_index]`. Both sizes are in windows."""
        probes = (
            skip_first_windows(self.probes[length_index], enrollment_size)
            if self.probes_include_enrollment
            else self.probes[length_index]
        )
        return Trials.from_windows(take_first_windows(self.enrollment, enrollment_size), probes, probe_size)

    def iter_conditions(self) -> Iterator[Trials]:
        """Yields the trials for each combination of enrollment size and probe size."""
        probe_options = [
            *((length_index, 1) for length_index in range(len(self.probes))),
            *((-1, probe_size) for probe_size in POOLED_PROBE_SIZES),
        ]
        return (
            self.create_trials(enrollment_size, *options)
            for enrollment_size, options in product(ENROLLMENT_SIZES, probe_options)
        )


def calibrate_verifier(
    parameters: VerifierParameters,
    validation_sets: Sequence[ValidationSet],
    seed: int,
    uses_spread: bool = True,
) -> VerifierParameters:
    """Returns `parameters` with the population variance, window count range and weights fitted."""
    conditions = _collect_conditions(validation_sets)
    if not conditions:
        raise StillmeError("too little data to calibrate: each subject needs at least two full windows")
    subject_embeddings = [
        embeddings
        for validation_set in validation_sets
        for embeddings in validation_set.probes[-1].values()
        if embeddings
    ]
    variance = pool_embeddings(subject_embeddings).variance.mean(axis=0)
    window_counts = [
        sum_window_counts(group) for trials in conditions for group in (*trials.signatures, *trials.probes)
    ]
    parameters = replace(
        parameters,
        population_variance=(variance + 0.01 * variance.mean() + 1e-9).tolist() if variance.size else [],
        window_count_range=(min(window_counts), max(window_counts)),
    )
    verifier = Verifier(parameters)

    def compute_features(trials: Trials) -> Floats:
        signatures = verifier.prepare_signatures(trials.signatures)
        if signatures.spreads is not None:
            signatures.spreads[:] *= uses_spread
        return verifier.compute_calibration_features(signatures, trials.probes)

    weights = _fit_weights(((compute_features(trials), trials.is_target) for trials in conditions), seed)
    return replace(parameters, weights=weights)


def calibrate_text_dependent(
    parameters: VerifierParameters, validation_sets: Sequence[ValidationSet], seed: int
) -> VerifierParameters:
    """Returns calibrated `parameters` with a scale and an offset for text-dependent signatures.

    In each of `validation_sets`, all subjects repeat the same text.
    """
    verifier = Verifier(parameters)
    conditions = _collect_conditions(validation_sets)
    if not conditions:
        return parameters

    def compute_features(trials: Trials) -> Floats:
        llrs = verifier.compute_llrs(verifier.prepare_signatures(trials.signatures), trials.probes)
        return np.stack([llrs, np.ones_like(llrs)])

    scale, offset = _fit_weights(
        ((compute_features(trials), trials.is_target) for trials in conditions), seed
    )
    return replace(parameters, text_dependent_calibration=(scale, offset))


def fit_logistic_regression(features: Floats, labels: Bools, sample_weights: Floats) -> Floats:
    """Returns the coefficients [feature] for `features` [trial, feature]. No intercept is fitted."""
    scale = np.sqrt((features.astype(float) ** 2).mean(axis=0)) + 1e-9
    regression = LogisticRegression(alpha=1e-4, fit_intercept=False, solver="newton-cholesky")
    regression.fit(features / scale, labels, sample_weight=sample_weights / sample_weights.sum())
    return np.asarray(regression.coef_[0] / scale)


def _collect_conditions(validation_sets: Sequence[ValidationSet]) -> list[Trials]:
    return [
        trials
        for validation_set in validation_sets
        for trials in validation_set.iter_conditions()
        if trials.has_impostors
    ]


def _fit_weights(conditions: Iterable[tuple[Floats, Bools]], seed: int) -> list[float]:
    """Fits one weight per feature.

    Each condition is its features [feature, signature, probe] and its target mask [signature, probe].
    """
    inputs, labels, sample_weights, rng = [], [], [], np.random.default_rng(seed)
    for features, is_target in conditions:
        for label in (True, False):
            rows = rng.permutation(features[:, is_target == label].T)[:MAX_TRIALS_PER_CLASS]
            inputs.append(rows)
            labels.append(np.full(len(rows), label))
            # Equal class priors in every condition make the regression's logit a log-likelihood ratio.
            sample_weights.append(np.full(len(rows), 1 / len(rows)))
    weights = fit_logistic_regression(
        np.concatenate(inputs), np.concatenate(labels), np.concatenate(sample_weights)
    )
    return list(weights.tolist())
