"""Verification error metrics, with one threshold for all subjects. A higher score means the same subject.

`scores`, `llrs` and `is_target` may have any shape, provided that it is the same one. Rates are fractions.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.isotonic import IsotonicRegression

from ..core.arrays import Bools, Floats
from ..scoring.trials import ScoredTrials

BOOTSTRAP_SAMPLE_COUNT = 200


def compute_error_curve(scores: Floats, is_target: Bools) -> tuple[Floats, Floats]:
    """Returns the false accept and false reject rates, each as [threshold] in order of rising threshold."""
    return _RankedTrials(scores, is_target).compute_error_curve(np.ones(scores.size))


def compute_eer(scores: Floats, is_target: Bools) -> float:
    """Returns the equal error rate."""
    return _interpolate_eer(*compute_error_curve(scores, is_target))


def compute_eer_interval(splits: Sequence[ScoredTrials], seed: int = 0) -> tuple[float, float]:
    """Returns the 95% confidence interval of the mean EER of `splits`, by bootstrapping over subjects."""
    subject_ids = np.unique(splits[0].reference_subject_ids)
    resamples = np.zeros((BOOTSTRAP_SAMPLE_COUNT, subject_ids.max() + 1))
    probabilities = np.full(len(subject_ids), 1 / len(subject_ids))
    resamples[:, subject_ids] = np.random.default_rng(seed).multinomial(
        len(subject_ids), probabilities, BOOTSTRAP_SAMPLE_COUNT
    )
    resamples = resamples[np.count_nonzero(resamples, axis=1) > 1]
    eers = []
    for scores, is_target, reference_ids, probe_ids in splits:
        ranked, pair_indices = (
            _RankedTrials(scores, is_target),
            reference_ids * resamples.shape[1] + probe_ids,
        )
        # A non-target trial's weight is the product of its subjects' counts; a target trial's is the count.
        pair_weights = (np.outer(counts, counts) + np.diag(counts - counts**2) for counts in resamples)
        eers.append(
            [
                _interpolate_eer(*ranked.compute_error_curve(weights.ravel()[pair_indices]))
                for weights in pair_weights
            ]
        )
    lower_bound, upper_bound = np.percentile(np.mean(eers, axis=0), [2.5, 97.5])
    return float(lower_bound), float(upper_bound)


def compute_cllr(llrs: Floats, is_target: Bools) -> float:
    """Returns the log-likelihood-ratio cost in bits: 0 is perfect, and a constant LLR of 0 costs 1."""
    return float(
        (np.logaddexp(0, -llrs[is_target]).mean() + np.logaddexp(0, llrs[~is_target]).mean()) / np.log(4)
    )


def compute_min_cllr(llrs: Floats, is_target: Bools) -> float:
    """Returns the Cllr in bits after the optimal monotonic recalibration on the same trials."""
    weights = np.where(is_target, 1 / is_target.sum(), 1 / (~is_target).sum()).ravel()
    posterior = IsotonicRegression().fit_transform(
        llrs.ravel().astype(float), is_target.ravel(), sample_weight=weights
    )
    posterior = posterior.clip(1e-12, 1 - 1e-12)
    return compute_cllr(np.log(posterior / (1 - posterior)), is_target.ravel())


class _RankedTrials:
    """Trials that are binned by score once, so that the error curve for each weighting takes linear time."""

    def __init__(self, scores: Floats, is_target: Bools) -> None:
        # The curve has vertices only at target scores, so use one bin for each and one for each gap.
        target_scores = np.unique(scores[is_target])
        flat_scores = scores.ravel()
        bin_indices = np.searchsorted(target_scores, flat_scores, "left") + np.searchsorted(
            target_scores, flat_scores, "right"
        )
        self._bins_per_class = 2 * len(target_scores) + 1
        self._bin_indices = bin_indices + self._bins_per_class * is_target.ravel()

    def compute_error_curve(self, weights: Floats) -> tuple[Floats, Floats]:
        """Returns the false accept and false reject rates [threshold], given one weight per trial."""
        counts = np.bincount(self._bin_indices, weights.ravel(), 2 * self._bins_per_class).reshape(2, -1)
        cumulative_counts = np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0)))
        true_reject_rates, false_reject_rates = cumulative_counts / cumulative_counts[:, -1:]
        return 1 - true_reject_rates, false_reject_rates


def _interpolate_eer(false_accept_rates: Floats, false_reject_rates: Floats) -> float:
    return float(np.interp(0, false_reject_rates - false_accept_rates, false_reject_rates))
