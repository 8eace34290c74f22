"""The batch sampler and data augmentation for pen training, and simulated signatures for calibration.

Handwritten signatures are short and text-dependent: the owner and a forger write the same text every time.
A fictitious name that all subjects write several times has the same properties. The only real signatures and
forgeries available are reserved for testing.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from ..core.arrays import Floats, Ints
from ..core.dataset import GENUINE, Dataset, LabeledSpan, Session
from ..core.samples import Pen, Sample, concatenate_streams
from ..training.recipe import CropSampler, WindowsBySubject
from .segmenter import ALTITUDE, AZIMUTH, CONTACT, PRESSURE

_CROP_SAMPLES = (120, 200, 300)
_CROP_COUNT = 3

# Each DigiLeTs subject wrote the digits, then lowercase, then uppercase letters, each five times in a row.
_CHARACTER_COUNT = 62
_REPETITION_COUNT = 5
_NAME_CHARACTER_INDICES = ((36, 23, 24, 27), (48, 10, 21, 14, 28), (45, 30, 17), (54, 18, 22, 13, 34, 20))
_CHARACTER_GAP_SECONDS = 0.12


class AugmentedWritingSampler(CropSampler):
    """Draws three crops per subject, with random changes of slant, shape, speed and direction."""

    def __init__(self, windows_by_subject: WindowsBySubject) -> None:
        super().__init__(
            [[_compute_normalized_deltas(window) for window in windows] for windows in windows_by_subject]
        )

    def __call__(self, subject_ids: Ints, rng: Generator) -> Floats:
        """Returns [subjects, crops, samples, 3], with the columns x, y and contact."""

        def draw_offsets(subject_std: float, crop_std: float, *shape: int) -> Floats:
            """Draws Gaussian offsets [subjects, crops, *shape]: a per-subject term plus a per-crop term."""
            subject_offsets = rng.normal(0, subject_std, (len(subject_ids), 1, *shape))
            crop_offsets = rng.normal(0, crop_std, (len(subject_ids), _CROP_COUNT, *shape))
            return np.asarray(subject_offsets + crop_offsets, np.float32)

        crop_length = int(rng.choice(_CROP_SAMPLES))
        batch = self.draw_crops(
            subject_ids, rng, crop_count=_CROP_COUNT, crop_length=3 * crop_length // 2 + 2
        )
        # Time reversal and a linear transform (slant and shape) create a synthetic subject.
        is_reversed = rng.random(len(subject_ids)) < 0.2
        batch[is_reversed] = batch[is_reversed, :, ::-1]
        batch[..., :2] = batch[..., :2].cumsum(axis=2) @ (
            np.eye(2, dtype=np.float32) + draw_offsets(0.09, 0.05, 2, 2)
        )
        speed_factors = np.exp(draw_offsets(0.09, 0.06, 1, 1)).clip(max=1.5)
        positions = speed_factors * np.arange(crop_length, dtype=np.float32)[:, None]
        left, right = (np.take_along_axis(batch, positions.astype(int) + offset, axis=2) for offset in (0, 1))
        return np.asarray(left + (right - left) * (positions % 1))


def augment_grip(window: Floats, rng: Generator) -> Floats:
    """Returns a copy of a raw window [samples, 6] with random pressure gain and pen angle offsets.

    The only training set with these columns used a single tablet, and the UBM must generalize to others.
    """
    augmented = window.copy()
    augmented[:, PRESSURE] = (augmented[:, PRESSURE] * rng.lognormal(0, 0.25)).clip(max=1)
    augmented[:, AZIMUTH] += rng.normal(0, 50)
    augmented[:, ALTITUDE] += rng.normal(0, 6)
    return augmented


def simulate_signature_datasets(dataset: Dataset) -> Iterator[Dataset]:
    """Yields one data set per fictitious name, in which every DigiLeTs subject writes that name."""
    characters_by_subject = {
        subject: [item for session in sessions for item in session.get_items()]
        for subject, sessions in dataset.subjects.items()
    }
    complete_subjects = {
        subject: characters
        for subject, characters in characters_by_subject.items()
        if len(characters) == _CHARACTER_COUNT * _REPETITION_COUNT
    }
    for character_indices in _NAME_CHARACTER_INDICES if complete_subjects else ():
        yield Dataset(
            dataset.name,
            {
                subject: [_create_signature_session(characters, character_indices)]
                for subject, characters in complete_subjects.items()
            },
        )


def _compute_normalized_deltas(window: Floats) -> Floats:
    """Maps a raw window [samples, 6] to [samples, 3]: dx, dy and contact, at a mean pen-down speed of 1.

    Windows with different origins and scales can then be concatenated.
    """
    deltas = np.diff(window[:, :2], axis=0, prepend=window[:1, :2])
    mean_speed = np.average(np.hypot(*deltas.T), weights=window[:, CONTACT] + 1e-3)
    return np.column_stack([deltas / mean_speed, window[:, CONTACT]]).astype(np.float32)


def _create_signature_session(characters: Sequence[LabeledSpan], character_indices: Sequence[int]) -> Session:
    """Creates a session with one signature for each repetition of the characters at `character_indices`."""
    signatures = (
        [characters[_REPETITION_COUNT * index + repetition] for index in character_indices]
        for repetition in range(_REPETITION_COUNT)
    )
    return Session.from_spans(
        [LabeledSpan(GENUINE, partial(_concatenate_characters, signature)) for signature in signatures]
    )


def _concatenate_characters(characters: Sequence[LabeledSpan]) -> Iterable[Sample]:
    """Arranges `characters` from left to right and consecutively in time."""
    right_edge, shifted_characters = 0.0, []
    for character in characters:
        points = [sample for sample in character.read() if isinstance(sample, Pen)]
        dx = right_edge - min(point.x for point in points)
        shifted_characters.append([replace(point, x=point.x + dx) for point in points])
        right_edge = max(point.x for point in shifted_characters[-1])
    return concatenate_streams(shifted_characters, _CHARACTER_GAP_SECONDS)
