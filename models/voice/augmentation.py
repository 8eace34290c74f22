"""The batch sampler and data augmentation for voice training.

Augmentation works on mel energies, which is much cheaper than on waveforms.
"""

import numpy as np
from numpy.random import Generator

from ..core.arrays import Floats, Ints
from ..training.recipe import CropSampler
from .network import MEL_BAND_COUNT

_CROP_FRAMES = (100, 140, 200)
_NOISE_PROBABILITY = 0.5
_MAX_MASK_BANDS = 8


class AugmentedSpeechSampler(CropSampler):
    """Draws three crops per subject, with random warping, equalization, reverberation, noise and masking."""

    def __call__(self, subject_ids: Ints, rng: Generator) -> Floats:
        """Returns log mel energies [subjects, crops, frames, MEL_BAND_COUNT]."""
        batch = self.draw_crops(subject_ids, rng, crop_count=3, crop_length=int(rng.choice(_CROP_FRAMES)))
        shape = batch.shape[:2]
        power = add_reverberation(
            np.exp(warp_spectrum(batch, rng, 0.14) + draw_spectral_gains(shape, rng, 0.5)), rng, 0.3
        )
        noise = rng.standard_exponential(power.shape[2:], dtype=np.float32) + 0.7
        log_snr = rng.uniform(3, 9, (*shape, 1, 1)) + 30 * (rng.random((*shape, 1, 1)) > _NOISE_PROBABILITY)
        noise_power = power.mean(axis=(2, 3), keepdims=True) * np.exp(
            draw_spectral_gains(shape, rng, 1.0) - log_snr.astype(np.float32)
        )
        batch = np.log(power + noise_power * noise)
        mask_starts = rng.integers(0, MEL_BAND_COUNT, (*shape, 1, 1))
        is_masked = (np.arange(MEL_BAND_COUNT) >= mask_starts) & (
            np.arange(MEL_BAND_COUNT) < mask_starts + rng.integers(0, _MAX_MASK_BANDS, mask_starts.shape)
        )
        return np.asarray(np.where(is_masked, batch.mean(axis=2, keepdims=True), batch))


def warp_spectrum(batch: Floats, rng: Generator, max_warp: float) -> Floats:
    """Applies vocal tract length perturbation to log mel energies [subjects, ..., MEL_BAND_COUNT].

    Each subject's frequency axis is scaled by a random relative amount in [-max_warp, max_warp].
    """
    bands = np.arange(MEL_BAND_COUNT)
    # The mel scale is linear at low frequencies and logarithmic above, so the upper bands shift most.
    shifts = rng.uniform(-max_warp, max_warp, (len(batch), 1)) * 20 * (1 - np.exp(-(bands + 3) / 20))
    weights = np.maximum(
        1 - np.abs((bands + shifts).clip(0, MEL_BAND_COUNT - 1)[:, None] - bands[:, None]), 0
    )
    return np.asarray(
        (batch.reshape(len(batch), -1, MEL_BAND_COUNT) @ weights.astype(np.float32)).reshape(batch.shape)
    )


def draw_spectral_gains(shape: tuple[int, ...], rng: Generator, std: float) -> Floats:
    """Draws smooth random frequency responses, in log power, as [*shape, 1, MEL_BAND_COUNT]."""
    cosine_basis = (
        np.cos(np.pi * np.arange(1, 7)[:, None] * np.arange(MEL_BAND_COUNT) / MEL_BAND_COUNT)
        / np.sqrt(np.arange(1, 7))[:, None]
    )
    return np.asarray(rng.normal(0, std, (*shape, 1, 6)) @ cosine_basis, dtype=np.float32)


def add_reverberation(power: Floats, rng: Generator, probability: float) -> Floats:
    """Adds exponential decay to each clip of mel `power` [..., frames, MEL_BAND_COUNT] with `probability`."""
    per_clip_shape = (*power.shape[:-2], 1, 1)
    frame_indices = np.arange(power.shape[-2], dtype=np.float32)
    lags = frame_indices[:, None] - frame_indices
    decay_matrix = np.where((lags > 0) & (lags < 60), np.exp(-np.abs(lags) / rng.uniform(2, 6)), 0)
    gains = rng.uniform(0, 0.25, per_clip_shape) * (rng.random(per_clip_shape) < probability)
    return np.asarray(power + gains.astype(np.float32) * (decay_matrix @ power))
