"""The batch sampler and data augmentation for mouse training.

A batch is [subjects, crops, steps, 3]. The augmentation functions modify it in place.
"""

import numpy as np
from numpy.random import Generator

from ..core.arrays import Floats, Ints
from ..training.recipe import CropSampler
from .segmenter import DX, DY, HELD, STEP_SECONDS

_CROP_STEPS = (200, 300, 400, 500)
_POLL_INTERVALS_SECONDS = (0.02, 0.02, 0.02, 0.033, 0.06, 0.11, 0.11)
_CLICK_KEEP_PROBABILITIES = (1, 1, 1, 0.5)
_AXIS_SWAP_PROBABILITY = 0.25
_TIME_REVERSAL_PROBABILITY = 0.25


class AugmentedMouseSampler(CropSampler):
    """Draws four crops per subject, each with a simulated session and device of its own."""

    def __call__(self, subject_ids: Ints, rng: Generator) -> Floats:
        batch = self.draw_crops(subject_ids, rng, crop_count=4, crop_length=int(rng.choice(_CROP_STEPS)))
        _augment_identities(batch, rng)
        _augment_sessions(batch, rng)
        _augment_devices(batch, rng)
        _drop_clicks(batch, rng)
        return batch


def _augment_identities(batch: Floats, rng: Generator) -> None:
    """Mirrors, swaps the axes of, or reverses all crops of a subject, which creates a synthetic subject."""
    batch[..., :HELD] *= rng.choice([-1, 1], (len(batch), 1, 1, 2))
    is_swapped, is_reversed = (
        rng.random(len(batch)) < probability
        for probability in (_AXIS_SWAP_PROBABILITY, _TIME_REVERSAL_PROBABILITY)
    )
    batch[is_swapped] = batch[is_swapped][..., [DY, DX, HELD]]
    batch[is_reversed] = batch[is_reversed][:, :, ::-1]


def _augment_sessions(batch: Floats, rng: Generator) -> None:
    """Slightly varies each crop's aspect ratio (screen shape), rotation (grip) and click duration."""
    per_crop_shape = (*batch.shape[:2], 1)
    movement = batch[..., DX] * rng.lognormal(0, 0.1, per_crop_shape) + 1j * batch[..., DY]
    movement *= np.exp(1j * rng.normal(0, 0.06, per_crop_shape))
    batch[..., DX], batch[..., DY] = movement.real, movement.imag
    held, extra_steps = batch[..., HELD], rng.normal(0, 0.3, per_crop_shape).clip(-1, 1)
    releases = np.maximum(-np.diff(held, prepend=held[..., :1]), 0)
    held[:] = (held + extra_steps * np.where(extra_steps > 0, releases, np.roll(releases, -1, axis=2))).clip(
        0, 1
    )


def _augment_devices(batch: Floats, rng: Generator) -> None:
    """Gives each crop a random acceleration curve, pointer speed and polling rate."""
    per_crop_shape = (*batch.shape[:2], 1, 1)
    movement = batch[..., :HELD]
    speed = np.linalg.norm(movement, axis=3, keepdims=True)
    movement *= (speed / 15 + 0.1) ** rng.normal(0, 0.12, per_crop_shape)
    movement *= rng.lognormal(0, 0.5, per_crop_shape)

    poll_steps = rng.choice(_POLL_INTERVALS_SECONDS, per_crop_shape[:3]) / STEP_SECONDS
    phase_steps = rng.random(poll_steps.shape) * poll_steps * (poll_steps > 1)
    poll_indices, steps_since_poll = np.divmod(np.arange(batch.shape[2] + 1) + phase_steps, poll_steps)
    # Devices report only whole pixels.
    previous_positions, next_positions = (
        _interpolate_cumulative_sum(movement, (poll_indices + offset) * poll_steps - phase_steps).round()
        for offset in (0, 1)
    )
    weights = (steps_since_poll / poll_steps)[..., None]
    movement[:] = np.diff(previous_positions + (next_positions - previous_positions) * weights, axis=2)


def _drop_clicks(batch: Floats, rng: Generator) -> None:
    """Removes random clicks, because the click rate depends on the task and not on the subject."""
    held = batch[..., HELD]
    click_indices = (np.diff(held > 0.02, prepend=False) & (held > 0.02)).cumsum(axis=2)
    keep_mask = rng.random(held.shape) < rng.choice(_CLICK_KEEP_PROBABILITIES, (*held.shape[:2], 1))
    held *= np.take_along_axis(keep_mask, click_indices, axis=2)


def _interpolate_cumulative_sum(rows: Floats, step_counts: Floats) -> Floats:
    """Returns the sum of the first `step_counts` steps of `rows`, where a count may be fractional.

    `rows` is [subjects, crops, steps, columns], `step_counts` is [subjects, crops, points], and the result
    is [subjects, crops, points, columns].
    """
    step_counts = step_counts.clip(0, rows.shape[2] - 1e-3)
    crop_offsets = np.arange(0, rows[..., 0].size, rows.shape[2]).reshape(*rows.shape[:2], 1)
    indices = step_counts.astype(int) + crop_offsets
    flat_rows, flat_sums = (array.reshape(-1, rows.shape[3]) for array in (rows, rows.cumsum(axis=2) - rows))
    fractions = (step_counts % 1).astype(np.float32)[..., None]
    return np.asarray(flat_sums.take(indices, axis=0) + flat_rows.take(indices, axis=0) * fractions)
