"""Gunetti and Picardi's distance between two typing samples, in its usual form: R(2,3) + A(2)."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from stillme.models.core.arrays import Floats
from stillme.models.keystroke.layout import GAP, KEY
from stillme.models.scoring.trials import Trials

MAX_SIMILAR_RATIO = 1.25
MAX_GAP_SECONDS = 0.5
NgraphDurations = dict[tuple[float, ...], float]


def _compute_ngraph_durations(windows: Sequence[Floats], length: int) -> NgraphDurations:
    """Returns the mean seconds from the first press to the last, for each sequence of `length` keys."""
    durations_by_ngraph = defaultdict(list)
    for window in windows:
        keys, gaps = window[:, KEY].tolist(), window[:, GAP].tolist()
        for start in range(len(keys) - length + 1):
            inner_gaps = gaps[start + 1 : start + length]
            if max(inner_gaps) <= MAX_GAP_SECONDS:
                durations_by_ngraph[tuple(keys[start : start + length])].append(max(sum(inner_gaps), 0.001))
    return {ngraph: fmean(durations) for ngraph, durations in durations_by_ngraph.items()}


def _compare_ngraphs(
    references: Sequence[NgraphDurations], probes: Sequence[NgraphDurations]
) -> tuple[Floats, Floats, Floats]:
    """Returns disorder (R), dissimilarity (A) and shared n-graph count, each of shape [reference, probe]."""
    ngraphs = {ngraph for durations in (*references, *probes) for ngraph in durations}
    column_indices = {ngraph: index for index, ngraph in enumerate(ngraphs)}
    probe_table = np.full((len(probes), len(column_indices)), np.inf, np.float32)
    for row, probe in zip(probe_table, probes, strict=True):
        row[[column_indices[ngraph] for ngraph in probe]] = list(probe.values())
    results = []
    for reference in references:
        sorted_ngraphs = sorted(reference, key=reference.__getitem__)
        probe_durations = probe_table[:, [column_indices[ngraph] for ngraph in sorted_ngraphs]]
        reference_durations = np.array([reference[ngraph] for ngraph in sorted_ngraphs])
        is_shared = np.isfinite(probe_durations)
        shared_counts = is_shared.sum(axis=1)
        rank_shifts = np.abs(is_shared.cumsum(axis=1) - 1 - probe_durations.argsort(axis=1).argsort(axis=1))
        max_total_shifts = np.maximum(shared_counts**2 // 2, 1)
        disorder = np.where(shared_counts > 1, (rank_shifts * is_shared).sum(axis=1) / max_total_shifts, 1)
        ratios = np.maximum(probe_durations / reference_durations, reference_durations / probe_durations)
        similar_counts = (ratios <= MAX_SIMILAR_RATIO).sum(axis=1)
        results.append((disorder, 1 - similar_counts / np.maximum(shared_counts, 1), shared_counts))
    disorders, dissimilarities, counts = map(np.array, zip(*results, strict=True))
    return disorders, dissimilarities, counts


def _compute_distances(references: Sequence[Sequence[Floats]], probes: Sequence[Sequence[Floats]]) -> Floats:
    """Returns distances of shape [reference, probe]. A reference or probe is one or more windows."""
    (r2, a2, digraph_counts), (r3, _, trigraph_counts) = (
        _compare_ngraphs(
            [_compute_ngraph_durations(windows, length) for windows in references],
            [_compute_ngraph_durations(windows, length) for windows in probes],
        )
        for length in (2, 3)
    )
    return np.asarray(r2 + r3 * trigraph_counts / np.maximum(digraph_counts, 1) + a2)


def score_trials(trials: Trials) -> dict[str, Floats]:
    """Returns two scores of shape [subject, probe], from the mean distance to a subject's enrolled windows.

    One is the negated distance. The other applies the authors' acceptance rule, which also requires that no
    other enrolled subject be nearly as close. Every impostor is enrolled here, which favors that rule; no
    other method has information about the impostors.
    """
    signatures = [[[window.vector] for window in signature] for signature in trials.signatures]
    probes = [[window.vector for window in probe] for probe in trials.probes]
    distances = _compute_distances([reference for signature in signatures for reference in signature], probes)
    mean_distances = distances.reshape(len(signatures), -1, len(probes)).mean(axis=1)
    intra_subject_distances = np.array(
        [
            [_compute_distances(signature, signature)[np.triu_indices(len(signature), 1)].mean()]
            for signature in signatures
        ]
    )
    nearest, second_nearest = np.sort(mean_distances, axis=0)[:2]
    nearest_other = np.where(mean_distances == nearest, second_nearest, nearest)
    return {
        "distance": -mean_distances,
        "acceptance rule": (nearest_other + intra_subject_distances) / 2 - mean_distances,
    }
