import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from sklearn.metrics import roc_curve

from stillme.models.evaluation.metrics import (
    compute_cllr,
    compute_eer,
    compute_eer_interval,
    compute_min_cllr,
)
from stillme.models.evaluation.protocols import create_ordered_trials, create_paper_trials
from stillme.models.scoring.embedding import Embedding
from stillme.models.scoring.trials import ScoredTrials


def generate_gaussian_trials(seed, subject_count, probes_per_subject):
    """Returns the scores and the target mask [signature, probe], and the subject IDs [probe].

    The true LLR is 4 * (score - 1), and the true EER is 7.9%.
    """
    probe_subject_ids = np.repeat(np.arange(subject_count), probes_per_subject)
    is_target = np.arange(subject_count)[:, None] == probe_subject_ids
    return np.random.default_rng(seed).normal(2 * is_target, 0.5**0.5), is_target, probe_subject_ids


def create_indexed_embeddings():
    """Returns subjects with 16, 5 and 11 windows. Each embedding's vector is the index of its window."""
    return {
        subject_id: [Embedding(np.array([index]), 1) for index in range(window_count)]
        for subject_id, window_count in zip("abc", (16, 5, 11), strict=True)
    }


def get_window_indices(groups):
    return [[int(embedding.vector[0]) for embedding in group] for group in groups]


@given(st.integers(0, 1000), st.sampled_from([1, 2, 8]))
def test_the_eer_matches_scikit_learn_with_and_without_tied_scores(seed, decimals):
    scores, is_target, _ = generate_gaussian_trials(seed, 8, 25)
    scores = scores.round(decimals)
    false_accept_rates, true_accept_rates, _ = roc_curve(is_target.ravel(), scores.ravel())
    expected = brentq(lambda rate: 1 - rate - np.interp(rate, false_accept_rates, true_accept_rates), 0, 1)
    assert compute_eer(scores, is_target) == pytest.approx(expected, abs=1e-6)


def test_the_confidence_interval_contains_the_true_eer_and_narrows_with_more_subjects():
    def compute_interval(subject_count):
        scores, is_target, probe_subject_ids = generate_gaussian_trials(0, subject_count, 20)
        arrays = np.broadcast_arrays(scores, is_target, np.arange(subject_count)[:, None], probe_subject_ids)
        return compute_eer_interval([ScoredTrials(*(array.ravel() for array in arrays))])

    (wide_lower, wide_upper), (lower, upper) = compute_interval(10), compute_interval(100)
    assert lower < 0.0786 < upper
    assert upper - lower < (wide_upper - wide_lower) / 2


def test_cllr_is_near_its_minimum_only_for_calibrated_llrs():
    scores, is_target, _ = generate_gaussian_trials(0, 20, 200)
    llrs = 4 * (scores - 1)
    assert compute_cllr(np.zeros_like(llrs), is_target) == pytest.approx(1)
    assert 0 < compute_cllr(llrs, is_target) - compute_min_cllr(llrs, is_target) < 0.02
    assert compute_cllr(llrs + 3, is_target) - compute_min_cllr(llrs + 3, is_target) > 0.2


def test_the_ordered_protocol_probes_with_later_windows_and_omits_subjects_without_a_probe():
    trials = create_ordered_trials(create_indexed_embeddings(), enrollment_size=5, probe_size=5)
    assert get_window_indices(trials.signatures) == [[0, 1, 2, 3, 4]] * 2
    assert get_window_indices(trials.probes) == [[5, 6, 7, 8, 9], [10, 11, 12, 13, 14], [5, 6, 7, 8, 9]]
    assert trials.is_target.tolist() == [[True, True, False], [False, False, True]]


def test_the_paper_protocol_has_ten_distinct_splits_and_never_probes_with_an_enrolled_window():
    splits = create_paper_trials(create_indexed_embeddings())
    assert len({tuple(get_window_indices(trials.signatures)[0]) for trials in splits}) == 10
    for trials in splits:
        probe_indices = [
            indices[0]
            for indices, subject_id in zip(
                get_window_indices(trials.probes), trials.probe_subject_ids, strict=True
            )
            if subject_id == 0
        ]
        assert sorted(get_window_indices(trials.signatures)[0] + probe_indices) == list(range(16))
