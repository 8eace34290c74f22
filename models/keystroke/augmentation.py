"""Batch samplers and data augmentation for keystroke training.

A batch is [subjects, crops, keystrokes, 3]. The augmentation functions modify it in place.
"""

from itertools import compress

import numpy as np
from numpy.random import Generator

from ..core.arrays import Floats, Ints
from ..training.recipe import CropSampler
from .channels import HOME_ROW_CODES, SPACE_CODES, simulate_dual_role_rows
from .layout import GAP, HOLD, KEY, KEY_CODES, get_key_index

# Short crops fit more subjects into a batch, and the encoder's pooling generalizes to longer windows.
_CROP_KEYSTROKES = (15, 25, 25, 40, 65, 100, 125)
_CLOCK_TICKS_SECONDS = (0.001, 0.001, 0.008, 0.015625)
_DUAL_ROLE_TICKS_SECONDS = (0.001, 0.001, 0.004, 0.008)
_SHIFT_INDICES = [get_key_index(code) for code in ("Shift", "ShiftLeft", "ShiftRight")]


class AugmentedKeystrokeSampler(CropSampler):
    """Draws four crops per subject, with random changes of timing, clock resolution and keyboard."""

    def __call__(self, subject_ids: Ints, rng: Generator) -> Floats:
        crop_length = int(rng.choice(_CROP_KEYSTROKES))
        batch = self.draw_crops(subject_ids, rng, crop_count=4, crop_length=crop_length)
        _augment_identities(batch, rng)
        # A subject's typing speed varies between sessions.
        batch[..., GAP:] *= rng.lognormal(0, 0.04, (*batch.shape[:2], 1, 2))
        _quantize_timestamps(batch, rng)
        _augment_keyboards(batch, rng)
        return batch


class WholeWindowSampler(CropSampler):
    """Draws one standard-length crop per subject, without augmentation."""

    def __call__(self, subject_ids: Ints, rng: Generator) -> Floats:
        return self.draw_crops(subject_ids, rng, crop_count=1, crop_length=125)


def _augment_identities(batch: Floats, rng: Generator) -> None:
    """Scales per-key timings identically in all crops of a subject, which creates a synthetic subject."""
    subject_count = len(batch)
    subject_indices = np.arange(subject_count)[:, None, None]
    key_indices = batch[..., KEY].astype(int)
    key_scales = rng.lognormal(0, 0.08, (subject_count, len(KEY_CODES), 2))
    batch[..., GAP:] *= key_scales[subject_indices, key_indices] * rng.lognormal(
        0, 0.04, (subject_count, 1, 1, 2)
    )
    # Some data sets do not record which Shift key was used. Permute them so that this reveals no data set.
    key_mapping = np.tile(np.arange(len(KEY_CODES)), (subject_count, 1))
    key_mapping[:, _SHIFT_INDICES] = rng.permuted(key_mapping[:, _SHIFT_INDICES], axis=1)
    batch[..., KEY] = key_mapping[subject_indices, key_indices]


def _quantize_timestamps(batch: Floats, rng: Generator) -> None:
    """Rounds each crop to a random clock resolution, so that the resolution cannot identify a subject."""
    tick_seconds = rng.choice(_CLOCK_TICKS_SECONDS, (*batch.shape[:2], 1))
    press_times = batch[..., GAP].cumsum(axis=2, dtype=np.float64)
    release_times = np.round((press_times + batch[..., HOLD]) / tick_seconds) * tick_seconds
    press_times = np.round(press_times / tick_seconds) * tick_seconds
    batch[..., GAP] = np.diff(press_times, axis=2, prepend=0)
    batch[..., HOLD] = release_times - press_times


def _augment_keyboards(batch: Floats, rng: Generator) -> None:
    """Gives 20% of subjects the same random dual-role keyboard, then swaps the keyboard in 6% of all crops.

    The keyboard type then indicates neither that two crops share a subject nor that they do not.
    """
    is_dual_role = rng.random(len(KEY_CODES)) < rng.choice([0, 0, 0.25])
    for codes in (HOME_ROW_CODES, SPACE_CODES):
        is_dual_role[list(map(get_key_index, codes))] |= rng.random() < 0.5
    crop_mask = (rng.random((len(batch), 1)) < 0.2) ^ (rng.random(batch.shape[:2]) < 0.06)
    batch[crop_mask] = simulate_dual_role_rows(
        batch[crop_mask], compress(KEY_CODES, is_dual_role), rng.choice(_DUAL_ROLE_TICKS_SECONDS)
    )
