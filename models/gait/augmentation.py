"""Batch samplers and data augmentation for gait training. A batch is [subjects, crops, samples, 6]."""

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from ..core.arrays import Floats, Ints
from ..training.recipe import WindowsBySubject
from .quality import RATE_HZ

_CROP_SAMPLES = 140
_FREQUENCIES_HZ = np.fft.rfftfreq(_CROP_SAMPLES, 1 / RATE_HZ)[:, None]


class CyclicCropSampler:
    """Draws crops from gait windows with wraparound indexing.

    A window holds a whole number of strides, so it is periodic and can be resampled at any offset and speed.
    """

    def __init__(self, windows_by_subject: WindowsBySubject) -> None:
        all_windows = [window for windows in windows_by_subject for window in windows]
        self._rows = np.concatenate(all_windows)
        self._window_lengths = np.array([len(window) for window in all_windows])
        self._window_starts = self._window_lengths.cumsum() - self._window_lengths
        self._window_counts = np.array([len(windows) for windows in windows_by_subject])
        self._first_window_indices = self._window_counts.cumsum() - self._window_counts

    def draw_crops(
        self, subject_ids: Ints, rng: Generator, speed_factors: Floats, crop_length: int
    ) -> Floats:
        """Draws crops [subjects, crops, crop_length, 6], evenly spaced over each subject's windows.

        `speed_factors` is [subjects, crops, 1], in input samples per output sample.
        """
        crop_count = speed_factors.shape[1]
        fractions = rng.random((len(subject_ids), 1, 1)) + np.arange(crop_count)[:, None] / crop_count
        fractions += rng.random(speed_factors.shape) / (2 * crop_count)
        window_offsets = (fractions % 1 * self._window_counts[subject_ids, None, None]).astype(int)
        window_indices = self._first_window_indices[subject_ids, None, None] + window_offsets
        lengths, starts = self._window_lengths[window_indices], self._window_starts[window_indices]
        positions = rng.random(speed_factors.shape) * lengths + speed_factors * np.arange(crop_length)
        left, right = (self._rows[starts + (positions.astype(int) + offset) % lengths] for offset in (0, 1))
        return np.asarray(left + (right - left) * (positions % 1).astype(np.float32)[..., None])


class PlainGaitSampler(CyclicCropSampler):
    """Draws four crops per subject, without augmentation."""

    def __call__(self, subject_ids: Ints, rng: Generator) -> Floats:
        return self.draw_crops(subject_ids, rng, np.ones((len(subject_ids), 4, 1)), crop_length=160)


class AugmentedGaitSampler(CyclicCropSampler):
    """Draws four crops per subject, with random changes of speed, rotation and spectrum."""

    def __call__(self, subject_ids: Ints, rng: Generator) -> Floats:
        def draw_offsets(subject_std: float, crop_std: float, size: int) -> Floats:
            """Draws Gaussian offsets [subjects, 4, 1, size], as a per-subject term plus a per-crop term.

            The first term creates a synthetic subject, and the second simulates another session.
            """
            subject_offsets = rng.normal(0, subject_std, (len(subject_ids), 1, 1, size))
            crop_offsets = rng.normal(0, crop_std, (len(subject_ids), 4, 1, size))
            return (subject_offsets + crop_offsets).astype(np.float32)

        batch = self.draw_crops(subject_ids, rng, np.exp(draw_offsets(0.12, 0.03, 1))[..., 0], _CROP_SAMPLES)
        gravity = batch.mean(axis=2, keepdims=True)
        gravity[..., 3:] = 0
        motion = batch - gravity
        is_reversed = rng.random(len(subject_ids)) < 0.3
        motion[is_reversed] = motion[is_reversed, :, ::-1]
        # Some phones sample at only 20 Hz.
        lowpass_gain = np.where(
            rng.random((len(subject_ids), 4, 1, 1)) < 0.15, np.sinc(_FREQUENCIES_HZ / 20) ** 2, 1
        )
        for sensor in (motion[..., :3], motion[..., 3:]):
            tilt = draw_offsets(0.35, 0.12, 1) * np.tanh(_FREQUENCIES_HZ / 6 - 0.4)
            ripple = (draw_offsets(0.1, 0.03, 4) * np.cos(_FREQUENCIES_HZ * [0.5, 0.9, 1.4, 2.0])).sum(
                axis=3, keepdims=True
            )
            gain = (lowpass_gain * np.exp(draw_offsets(0.25, 0.09, 1) + tilt + ripple)).astype(np.float32)
            rotated = sensor @ _create_rotation_matrices(draw_offsets(0.3, 0.13, 3))
            sensor[:] = np.fft.irfft(np.fft.rfft(rotated, axis=2) * gain, axis=2)
        return np.asarray(motion + gravity)


def _create_rotation_matrices(rotation_vectors: Floats) -> Floats:
    """Converts rotation vectors [subjects, crops, 1, 3], in radians, to matrices [subjects, crops, 3, 3]."""
    matrices = Rotation.from_rotvec(rotation_vectors.reshape(-1, 3)).as_matrix()
    return np.asarray(matrices.reshape(*rotation_vectors.shape[:2], 3, 3), dtype=np.float32)
