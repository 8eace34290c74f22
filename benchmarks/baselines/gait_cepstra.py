"""Lu et al.'s gait verification as Baldwin et al. describe it: cepstra of two magnitudes, and a GMM-UBM.

They give no hyperparameters, so the values below were chosen on validation subjects.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import dct
from scipy.ndimage import median_filter, uniform_filter1d

from stillme.models.core.arrays import Floats
from stillme.models.scoring.gmm import ClientModels, compute_sufficient_statistics, map_adapt_means, train_gmm
from stillme.models.scoring.trials import Trials

FRAME_LENGTH, HOP_LENGTH, FILTER_COUNT, COEFFICIENT_COUNT = 32, 4, 26, 20
COMPONENT_COUNT, RELEVANCE_FACTOR = 64, 16.0
FFT_SIZE = 256


def compute_cepstra(window: Floats) -> Floats:
    """Converts an IMU `window` of shape [sample, 6] to cepstra of shape [frame, 2 * COEFFICIENT_COUNT].

    The mel scale is linear below 25 Hz, so the filters are evenly spaced over the whole spectrum.
    """
    magnitudes = np.linalg.norm(window.reshape(-1, 2, 3), axis=2)
    smoothed = uniform_filter1d(median_filter(magnitudes, (3, 1)), 3, axis=0)
    frames = sliding_window_view(smoothed - smoothed.mean(axis=0), FRAME_LENGTH, axis=0)[::HOP_LENGTH]
    power = np.abs(np.fft.rfft(frames * np.hamming(FRAME_LENGTH), FFT_SIZE)) ** 2
    bin_positions = np.linspace(0, FILTER_COUNT + 1, power.shape[2])[:, None]
    filterbank = (1 - np.abs(bin_positions - np.arange(1, FILTER_COUNT + 1))).clip(0)
    coefficients = dct(np.log(power @ filterbank + 1e-6), norm="ortho")[..., :COEFFICIENT_COUNT]
    return np.asarray(coefficients.reshape(len(frames), -1), np.float32)


class GaitGmm:
    def __init__(self, training_cepstra: Sequence[Floats]) -> None:
        self._ubm = train_gmm([np.concatenate(training_cepstra)], COMPONENT_COUNT)

    def score_trials(self, trials: Trials) -> dict[str, Floats]:
        """Returns the mean log-likelihood ratio per frame, with shape [subject, probe]."""
        ubm = self._ubm
        signatures, probes = (
            [ubm.align_frames(np.concatenate([window.vector for window in group])) for group in groups]
            for groups in (trials.signatures, trials.probes)
        )
        subject_models = ClientModels(
            ubm,
            map_adapt_means(
                ubm,
                [compute_sufficient_statistics(ubm, signature) for signature in signatures],
                RELEVANCE_FACTOR,
            ),
        )
        return {
            "GMM": np.stack(
                [subject_models.compute_log_ratios(probe) / probe.frame_count for probe in probes], axis=1
            )
        }
